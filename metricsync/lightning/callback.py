"""The callback. It only decides when things happen; the modules beside it do them."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import nn

from metricsync import settings
from metricsync.adapter import install, wrap
from metricsync.checkpoint import StagedLoad
from metricsync.comm import resolve_group
from metricsync.compat import lightning_names
from metricsync.lightning import checkpoints
from metricsync.lightning.discovery import bind_new_metrics
from metricsync.lightning.evaluation_loop import EvaluationSync
from metricsync.lightning.logged import settle
from metricsync.lightning.shadows import Shadows

_PACKAGES = [
    importlib.import_module(f"{name}.callbacks")
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ImportError("metricsync.lightning needs Lightning. Install it with `pip install lightning`.")

# Each package's Trainer looks for its own Callback class.
_Callback: Any = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
_MONITORS = tuple(cls for package in _PACKAGES for cls in (package.Checkpoint, package.EarlyStopping))
_EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")


class MetricSyncCallback(_Callback):  # type: ignore[misc]
    """Binds the Trainer's metrics, and settles logged values on all ranks before any rank reads them.

    It works at any position among the callbacks.

    Args:
        drop_padding: In validation and test, count every sample once and give every rank as many steps.
        save_states: Put every rank's metric state in checkpoints, and restore it when `fit` resumes.
        timeout: Seconds to wait for the other ranks while the Trainer runs, as in `metricsync.configure`.
    """

    def __init__(
        self, drop_padding: bool = False, save_states: bool = False, timeout: float | timedelta | None = None
    ) -> None:
        for name, value in (("drop_padding", drop_padding), ("save_states", save_states)):
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r}: give True or False.")
        self.drop_padding, self.save_states = drop_padding, save_states
        self.timeout = None if timeout is None else settings.checked_timeout(timeout)
        self._shadows = Shadows()
        self._evaluation: EvaluationSync | None = None
        self._loading: StagedLoad | None = None
        self._undo: list[Callable[[], object]] = []
        self._warned: set[str] = set()

    @property
    def in_filler_step(self) -> bool:
        """Whether the running step is on a filler batch, whose outputs your own lists should leave out."""
        return self._evaluation is not None and self._evaluation.in_filler_step

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._end_run()
        if self.timeout is not None:
            self._undo.append(functools.partial(settings.configure, timeout=settings.current.timeout))
            settings.configure(timeout=self.timeout)
        self._undo.append(install().uninstall)  # for metrics that are made and used between two searches
        wrap(pl_module)
        bind_new_metrics(trainer)
        checkpoints.keep_bindings_out_of_checkpoints(trainer)

        connector, shadows = lightning_names.logger_connector(trainer), self._shadows
        shadows.around(
            connector, lightning_names.EPOCH_END_REACHED, functools.partial(self._end_epoch, trainer)
        )
        shadows.before(connector, lightning_names.EPOCH_END, self._settle, trainer, "after an epoch's hooks")
        # Earlier callbacks may log more, and only rank 0's bar reads it. A rank without a bar settles here.
        for hook in _EPOCH_END_HOOKS:
            shadows.before(trainer.progress_bar_callback or self, hook, self._settle, trainer, f"in {hook}")
        if monitors := [callback for callback in trainer.callbacks if isinstance(callback, _MONITORS)]:
            shadows.before(
                monitors[0], _EPOCH_END_HOOKS[0], self._settle, trainer, "before they are monitored"
            )
        loop = lightning_names.evaluation_loop(trainer, stage)
        if loop is not None and trainer.world_size > 1 and resolve_group(None) is not None:
            self._evaluation = EvaluationSync(trainer, loop, self.drop_padding, self._warned)
            self._evaluation.attach(shadows)

    def teardown(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        self._end_run()

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        bind_new_metrics(trainer)  # the module's own `setup` runs after ours

    on_validation_start = on_test_start = on_predict_start = on_predict_epoch_end = on_fit_start

    def on_validation_batch_start(
        self, trainer: Any, pl_module: nn.Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:  # every hook of the epoch's start has run
            bind_new_metrics(trainer)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_train_batch_start(self, trainer: Any, pl_module: nn.Module, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 or self._loading:
            bind_new_metrics(trainer)
        if self._loading:
            loading, self._loading = self._loading, None
            checkpoints.finish_loading(trainer, loading)

    def on_save_checkpoint(self, trainer: Any, pl_module: nn.Module, checkpoint: dict[str, Any]) -> None:
        if self.save_states:
            checkpoints.add_states(trainer, checkpoint, self.timeout)

    def on_load_checkpoint(self, trainer: Any, pl_module: nn.Module, checkpoint: dict[str, Any]) -> None:
        # `validate` and `test` take the weights from a checkpoint, and must count their own data alone.
        if self.save_states and trainer.state.fn == "fit":
            self._loading = checkpoints.start_loading(trainer, checkpoint)

    def _end_epoch(self, trainer: Any, method: Callable[[], None]) -> None:
        method()
        if trainer.training:
            bind_new_metrics(trainer)
            settle(trainer, "at the end of a training epoch")

    def _settle(self, trainer: Any, moment: str) -> None:
        if self._evaluation is not None and not trainer.training:
            self._evaluation.settle(moment)
        else:
            settle(trainer, moment)

    def _end_run(self) -> None:
        self._shadows.restore()
        self._evaluation = self._loading = None
        while self._undo:
            self._undo.pop()()
