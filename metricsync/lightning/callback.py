"""The callback. It only decides when things happen; the modules beside it do them."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from datetime import timedelta
from typing import Any

from torch import nn

from metricsync import settings
from metricsync.adapter import install, is_uncounted, wrap
from metricsync.comm import resolve_group
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import Trainer
from metricsync.compat.python_names import Patches
from metricsync.compat.torchmetrics_names import after_construction
from metricsync.lightning.checkpoints import SavedStates, restore_persistent_states
from metricsync.lightning.discovery import bind_new_metrics, data_parallel_group, give_group
from metricsync.lightning.epoch_values import settle
from metricsync.lightning.evaluation import EvaluationSync
from metricsync.lightning.gathering import route_all_gather
from metricsync.lightning.step_values import StepValues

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
    """Makes a Trainer's metrics and logged values those of one process, on any number of devices.

    It works at any position among the callbacks.

    Args:
        drop_padding: In validation and test, count every sample once and give every rank as many steps.
        save_states: Put the states of every metric in checkpoints, and not only those of persistent ones.
        timeout: Seconds to wait for the other ranks while the Trainer runs, as in `metricsync.configure`.
    """

    def __init__(
        self, drop_padding: bool = True, save_states: bool = False, timeout: float | timedelta | None = None
    ) -> None:
        for name, value in (("drop_padding", drop_padding), ("save_states", save_states)):
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r}: give True or False.")
        self.drop_padding, self.save_states = drop_padding, save_states
        self.timeout = None if timeout is None else settings.checked_timeout(timeout)
        self._patches = Patches()
        self._evaluation: EvaluationSync | None = None
        self._states = SavedStates(save_states, self.timeout)

    @property
    def in_filler_step(self) -> bool:
        """Whether the running step's samples do not count, so that your own lists should leave them out.

        A program that reads this looks after its own state, so the callback stops undoing its extra steps.
        """
        if self._evaluation is not None:
            self._evaluation.user_skips_fillers = True
        return is_uncounted()

    def setup(self, trainer: Trainer, pl_module: nn.Module, stage: str) -> None:
        self._end_run()
        names.logger_connector(trainer)  # checks Lightning's names, on one device too
        if self.timeout is not None:  # it is meant for the user's own computes too, on any group
            self._patches.callback(settings.configure, timeout=settings.current.timeout)
            settings.configure(timeout=self.timeout)
        self._patches.callback(install().uninstall)  # for metrics that are made and used between two searches
        if (group := data_parallel_group(trainer)) is not None:
            self._patches.callback(after_construction(functools.partial(give_group, group)))
        wrap(pl_module)
        bind_new_metrics(trainer)
        if stage == "fit":
            self._states = SavedStates(self.save_states, self.timeout)
            if monitor := _first_monitor(trainer):
                self._patches.before(monitor, "on_train_epoch_end", self._states.note_epoch_end)
        else:
            connector = names.checkpoint_connector(trainer)
            self._patches.after(connector, names.RESTORE_WEIGHTS, restore_persistent_states, trainer)
        self._states.attach(trainer)
        if trainer.world_size > 1 and resolve_group(None) is not None:
            route_all_gather(trainer, self._patches)
            if stage != "predict":
                self._settle_logged_values(trainer, stage)

    def teardown(self, trainer: Trainer, pl_module: nn.Module, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Trainer, pl_module: nn.Module, exception: BaseException) -> None:
        self._end_run()

    def on_fit_start(self, trainer: Trainer, pl_module: nn.Module) -> None:
        bind_new_metrics(trainer)  # the module's own `setup` runs after ours

    on_validation_start = on_test_start = on_predict_start = on_predict_epoch_end = on_fit_start

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: nn.Module, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:  # every hook of the epoch's start has run
            bind_new_metrics(trainer)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: nn.Module, batch: object, batch_idx: int
    ) -> None:
        if batch_idx == 0 or self._states.is_loading:
            bind_new_metrics(trainer)
            self._states.finish_loading(trainer)
            self._states.note_resets(trainer, next_epoch_has_begun=True)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: nn.Module, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.is_last_batch:
            self._states.note_last_batch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: nn.Module) -> None:
        self._states.note_resets(trainer, next_epoch_has_begun=False)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: nn.Module, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._states.start_loading(trainer, checkpoint)

    def _settle_logged_values(self, trainer: Trainer, stage: str) -> None:
        """Arrange for it to happen before any rank reads them."""
        connector, patches = names.logger_connector(trainer), self._patches
        self._evaluation = EvaluationSync(trainer, stage, self.drop_padding)
        self._evaluation.attach(patches)
        if stage == "fit":
            steps = StepValues(trainer, trainer.fit_loop.epoch_loop, "train")
            steps.attach(patches)
            patches.after(connector, names.EPOCH_END_REACHED, _end_training_epoch, trainer, steps)
        patches.before(connector, names.EPOCH_END, self._settle, trainer, "after an epoch's hooks")
        # Earlier callbacks may log more, and only rank 0's bar reads it. A rank without a bar settles here.
        for hook in _EPOCH_END_HOOKS:
            patches.before(trainer.progress_bar_callback or self, hook, self._settle, trainer, f"in {hook}")
        if monitor := _first_monitor(trainer):
            patches.before(monitor, "on_train_epoch_end", self._settle, trainer, "before they are monitored")

    def _settle(self, trainer: Trainer, moment: str) -> None:
        if self._evaluation is not None and not trainer.training:
            self._evaluation.settle(moment)
        else:
            settle(trainer, moment)

    def _end_run(self) -> None:
        self._patches.close()
        self._evaluation = None


def _first_monitor(trainer: Trainer) -> object:
    """The hooks of these callbacks end a training epoch, after the module's."""
    return next((callback for callback in trainer.callbacks if isinstance(callback, _MONITORS)), None)


def _end_training_epoch(trainer: Trainer, steps: StepValues) -> None:
    if trainer.training:
        steps.finish()
        bind_new_metrics(trainer)
        settle(trainer, "at the end of a training epoch")
