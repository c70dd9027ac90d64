"""`predict`: a Trainer's predictions, one row for each sample, in the data set's order."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from metricsync import data
from metricsync.comm import own_rank, resolve_group
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import Trainer
from metricsync.compat.python_names import Patches, replaced
from metricsync.lightning.discovery import data_parallel_group


def predict(
    trainer: Trainer,
    module: nn.Module,
    loader: object,
    *,
    dst: int | None = None,
    pad_value: float | None = None,
    **options: Any,
) -> Any:
    """Run `trainer.predict`, and return what `metricsync.predict` would. Every rank must call this.

    Args:
        loader: One loader, or a data module whose `predict_dataloader` gives one.
        dst: The one global rank that gets the result. The others get None.
        pad_value: What fills up rows of unequal width.
        options: They go to `trainer.predict`, such as `ckpt_path`.
    """
    run = _Prediction(trainer, dst, pad_value)
    run.check_trainer(options)
    with Patches() as patches:
        run.attach(patches)
        trainer.predict(module, loader, **options | {"return_predictions": True})
    return run.outputs


class _Prediction:
    """Lightning's loop is given no batches. Once it has started, `metricsync.predict` drives its steps."""

    def __init__(self, trainer: Trainer, dst: int | None, pad_value: float | None) -> None:
        self._trainer, self._dst, self._pad_value = trainer, dst, pad_value
        self._loop = names.PredictionLoop(trainer)
        self.outputs: object = None

    def check_trainer(self, options: dict[str, Any]) -> None:
        if self._loop.runs_in_other_processes():
            raise ValueError(
                "This strategy spawns or forks its ranks, and cannot return their predictions. Use "
                "strategy='ddp', or call trainer.predict with a BasePredictionWriter."
            )
        if options.get("return_predictions") is False:
            raise ValueError("return_predictions=False leaves nothing to return. Call trainer.predict.")
        limit = self._trainer.limit_predict_batches
        if not (isinstance(limit, float) and limit == 1):
            raise ValueError(
                f"limit_predict_batches={limit} would leave samples out. Remove it, or fast_dev_run, and "
                "give predict a Subset of the data."
            )

    def attach(self, patches: Patches) -> None:
        patches.around(self._loop.data_connector, names.ADD_SAMPLER, _add_evaluation_sampler)
        patches.around(self._loop.raw, names.SET_UP_LOADERS, self._set_up_loaders)
        patches.around(self._loop.raw, names.OPEN_LOADERS, self._open_no_loader)
        patches.after(self._loop.raw, names.START_PASS, self._run_steps)

    def _set_up_loaders(self, method: Callable[[], None]) -> None:
        with replaced(self._trainer.lightning_module, **{names.ALLOW_EMPTY_LOADERS: True}):
            method()
        if len(self._loop.loaders) != 1:
            raise ValueError(f"predict got {len(self._loop.loaders)} loaders. Call it once for each.")
        if self._loop.takes_iterator():
            raise ValueError("predict_step takes dataloader_iter, which hides its samples. Take a batch.")
        if self._loop.has_writer():
            raise ValueError(
                "A BasePredictionWriter would write fillers. Remove it, and write what predict returns."
            )
        # Or Lightning would skip the loop on a rank whose loader is empty.
        self._loop.raw.max_batches = [self._loop.raw.max_batches[0] or 1]

    def _open_no_loader(self, method: Callable[[], None]) -> None:
        with self._loop.reading([()]):
            method()

    def _run_steps(self) -> None:
        indices, group, dst = itertools.count(), data_parallel_group(self._trainer), self._dst
        is_elsewhere = False
        if self._trainer.world_size == 1 and resolve_group(None) is not None:  # one device of a larger job
            # Every rank may have to join `new_group`. This one has no backend, and is never asked to send.
            group = dist.ProcessGroup(0, 1)  # type: ignore[arg-type, call-arg]
            dst = own_rank() if dst == 0 else dst
        elif group is not None and dst is not None and 0 <= dst < self._trainer.world_size:
            # Each data-parallel group predicts everything, and only the group of `dst` keeps it.
            ranks = dist.get_process_group_ranks(group)
            is_elsewhere = dst not in ranks
            dst = ranks[0] if is_elsewhere else dst
        outputs = data.predict(
            lambda batch: self._loop.step(batch, next(indices)),
            self._loop.loaders[0],
            group=group,
            dst=dst,
            pad_value=self._pad_value,
        )
        self.outputs = None if is_elsewhere else outputs


def _add_evaluation_sampler(
    method: Callable[..., object], loader: object, shuffle: bool, mode: object
) -> object:
    """Lightning's sampler for prediction fails on a rank that gets no sample."""
    return method(loader, shuffle, None)
