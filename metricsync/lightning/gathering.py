"""Gathers rows from the ranks, however many each has: for `self.all_gather`, and for `predict`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from metricsync.comm import Group, channel_for, own_rank, resolve_group
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import Trainer, data_parallel_group
from metricsync.compat.python_names import Patches, replaced
from metricsync.compat.torch_names import pytree
from metricsync.data import predict as predict_batches
from metricsync.errors import MismatchError, by_rank, name_some
from metricsync.gather import all_gather
from metricsync.tensors import describe_tensor


def route_all_gather(trainer: Trainer, patches: Patches) -> None:
    """Make Lightning's `all_gather` accept unequal rows.

    Both methods are patched. The strategy's sees one tensor at a time, and the module's sees all of them with
    their keys, so that it can send them in one exchange.
    """
    module_class = names.module_class(trainer)
    stock = module_class.all_gather

    @functools.wraps(stock)
    def all_gather(module: object, data: object, group: Group = None, sync_grads: bool = False) -> object:
        gather_leaf = functools.partial(stock, module, group=group, sync_grads=sync_grads)
        if not names.is_run_by(module, trainer):
            return gather_leaf(data)
        return _gather_collection(names.as_tensors(trainer, data), gather_leaf, group, sync_grads)

    # On Lightning's class, because a patch on the module would go into its copies and pickles.
    patches.replace(module_class, "all_gather", all_gather)
    patches.replace(trainer.strategy, "all_gather", _gather_tensor)


def _gather_tensor(tensor: Tensor, group: Group = None, sync_grads: bool = False) -> Tensor:
    return _gather({"data": tensor}, group, sync_grads)["data"]


def _gather_collection(
    data: object, stock: Callable[[object], object], group: Group, sync_grads: bool
) -> object:
    leaves, structure = pytree.tree_flatten_with_path(data)
    named = {f"data{pytree.keystr(path)}": leaf for path, leaf in leaves}
    tensors = {name: leaf for name, leaf in named.items() if isinstance(leaf, Tensor)}
    gathered = _gather(tensors, group, sync_grads)
    # Lightning passes text on as it is, and looks into containers that pytree does not, like dataclasses.
    results = [gathered[name] if name in gathered else stock(leaf) for name, leaf in named.items()]
    return pytree.tree_unflatten(results, structure)


def _gather(tensors: dict[str, Tensor], group: Group, sync_grads: bool) -> dict[str, Tensor]:
    channel = channel_for(group)
    ranks = channel.transport.ranks if channel else [own_rank()]
    tensors_by_rank: dict[int, dict[str, Tensor]] = dict(
        zip(ranks, all_gather(tensors, group, sync_grads=sync_grads))
    )
    all_names = sorted({name for own in tensors_by_rank.values() for name in own})
    if any(len(own) < len(all_names) for own in tensors_by_rank.values()):
        lacking = {
            rank: [name for name in all_names if name not in own] for rank, own in tensors_by_rank.items()
        }
        facts = by_rank((rank, f"lacks {name_some(absent)}") for rank, absent in lacking.items() if absent)
        raise MismatchError(
            f"self.all_gather got other tensors on some ranks:\n{facts}\nGive it the same keys and list "
            "lengths on every rank, or use metricsync.all_gather."
        )
    return {
        name: _join(name, {rank: own[name] for rank, own in tensors_by_rank.items()}) for name in all_names
    }


def _join(name: str, parts: Mapping[int, Tensor]) -> Tensor:
    """Equal shapes are stacked by rank. Unequal rows are joined, under a leading dimension of one."""
    tensors = list(parts.values())
    if len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1:
        return torch.stack(tensors)
    # torch.tensor([]) is what a rank without data has to give, whatever the others' rows are like.
    shaped = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
    if len({(tensor.shape[1:], tensor.dtype) for tensor in shaped}) > 1 or not all(
        tensor.ndim for tensor in shaped
    ):
        facts = by_rank(
            (rank, describe_tensor(tuple(tensor.shape), tensor.dtype)) for rank, tensor in parts.items()
        )
        raise MismatchError(
            f"self.all_gather cannot join {name}:\n{facts}\nOnly dim 0 may differ between ranks. Pad or "
            "cast the tensors, or use metricsync.all_gather."
        )
    return torch.cat([tensor.to(shaped[0].dtype) for tensor in tensors])[None]


def predict(
    trainer: Trainer,
    module: nn.Module,
    loader: object,
    *,
    dst: int | None = None,
    pad_value: float | None = None,
    **options: object,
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

    def check_trainer(self, options: Mapping[str, object]) -> None:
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
            group = dist.ProcessGroup(0, 1)  # type: ignore[call-arg]
            dst = own_rank() if dst == 0 else dst
        elif group is not None and dst is not None and 0 <= dst < self._trainer.world_size:
            # Each data-parallel group predicts everything, and only the group of `dst` keeps it.
            ranks = dist.get_process_group_ranks(group)
            is_elsewhere = dst not in ranks
            dst = ranks[0] if is_elsewhere else dst
        outputs = predict_batches(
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
