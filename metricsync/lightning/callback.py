"""The callback. It binds a Trainer's metrics, and decides when the modules beside it do their work."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from metricsync import settings
from metricsync.adapter import bound_of, install, is_uncounted, metrics_computed_with, wrap
from metricsync.adapter.bound import live_bound_metrics
from metricsync.comm import channel_for, resolve_group
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import Trainer, containers_of, data_parallel_group
from metricsync.compat.python_names import Patches
from metricsync.compat.torchmetrics_names import after_construction, own_defaults
from metricsync.lightning.checkpoints import SavedStates, keep_pickles_plain, restore_persistent_states
from metricsync.lightning.evaluation import EvaluationSync
from metricsync.lightning.gathering import route_all_gather
from metricsync.lightning.logged_values import StepValues, sync_epoch_values
from metricsync.matching import share
from metricsync.search import find_metrics, metrics_in

_handled: Any = WeakIdKeyDictionary()  # the metrics and collections seen so far, as a set
_groups_given: Any = WeakIdKeyDictionary()  # by metric, to tell them from groups that the user gave
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
if not _INSTALLED:
    raise ImportError("metricsync.lightning needs Lightning. Install it with `pip install lightning`.")


class _NoPackageYet:
    """Python cannot change the bases of a class whose only base is `object`."""


_Callback: Any = type("Callback", (_NoPackageYet,), {})


def derive_from_imported_packages(import_one: bool = False) -> None:
    """Make the callback a Callback of each Lightning package that the program has imported by now.

    Each package's Trainer looks for its own class. Importing a package that the program does not use would
    move the Trainer's messages to that package's logger.
    """
    imported = [name for name in _PACKAGES if name in sys.modules] or _INSTALLED[:import_one]
    bases = (*(importlib.import_module(f"{name}.callbacks").Callback for name in imported), _NoPackageYet)
    if _Callback.__bases__ != bases:
        _Callback.__bases__ = bases


derive_from_imported_packages()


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
        derive_from_imported_packages(import_one=True)
        for name, value in (("drop_padding", drop_padding), ("save_states", save_states)):
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r}: give True or False.")
        self.drop_padding, self.save_states = drop_padding, save_states
        self.timeout = None if timeout is None else settings.checked_timeout(timeout)
        self._patches = Patches()
        self._evaluation: EvaluationSync | None = None
        self._states = SavedStates(save_states, self.timeout)

    def __getstate__(self) -> dict[str, object]:
        """A copy that is made during a run takes no part in that run."""
        states = SavedStates(self.save_states, self.timeout)
        return vars(self) | {"_patches": Patches(), "_evaluation": None, "_states": states}

    def __setstate__(self, state: dict[str, object]) -> None:
        derive_from_imported_packages(import_one=True)  # as in a rank that Lightning has spawned
        self.__dict__.update(state)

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
        self._patches.callback(after_construction(keep_pickles_plain))
        for found in find_metrics(containers_of(trainer)):
            keep_pickles_plain(found.module)
        self._patches.callback(install().uninstall)  # for metrics that are made and used between two searches
        if (group := data_parallel_group(trainer)) is not None:
            self._patches.callback(after_construction(functools.partial(_give_group, group)))
        if trainer.precision in ("16-true", "bf16-true"):
            self._patches.around(trainer.precision_plugin, "convert_module", _cast_all_but_running_totals)
        wrap(pl_module)
        _bind_new_metrics(trainer)
        if stage == "fit":
            self._states = SavedStates(self.save_states, self.timeout)
            names.watch_hooks(trainer, self._patches, "on_train_epoch_end", after=self._states.note_hook)
        else:
            connector = names.checkpoint_connector(trainer)
            self._patches.after(connector, names.RESTORE_WEIGHTS, restore_persistent_states, trainer)
        self._states.attach(trainer)
        if trainer.world_size > 1 and resolve_group(None) is not None:
            route_all_gather(trainer, self._patches)
            if stage != "predict":
                self._attach_value_syncs(trainer, stage)

    def teardown(self, trainer: Trainer, pl_module: nn.Module, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Trainer, pl_module: nn.Module, exception: BaseException) -> None:
        self._end_run()

    def on_fit_start(self, trainer: Trainer, pl_module: nn.Module) -> None:
        _bind_new_metrics(trainer)  # the module's own `setup` runs after ours

    on_validation_start = on_test_start = on_predict_start = on_predict_epoch_end = on_fit_start

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: nn.Module, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:  # every hook of the epoch's start has run
            _bind_new_metrics(trainer)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: nn.Module, batch: object, batch_idx: int
    ) -> None:
        if batch_idx == 0 or self._states.is_loading:
            _bind_new_metrics(trainer)
            self._states.finish_loading(trainer)
            self._states.note_resets(trainer, next_epoch_has_begun=True)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: nn.Module, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.is_last_batch:
            self._states.note_last_batch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: nn.Module) -> None:
        self._states.note_resets(trainer, next_epoch_has_begun=False)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: nn.Module, checkpoint: dict[str, object]
    ) -> None:
        if trainer.state.fn == "fit":
            self._states.start_loading(trainer, checkpoint)

    def _attach_value_syncs(self, trainer: Trainer, stage: str) -> None:
        """Patch Lightning so that logged values are synced before any rank reads them."""
        connector, patches = names.logger_connector(trainer), self._patches
        self._evaluation = EvaluationSync(trainer, stage, self.drop_padding, _bind_new_metrics)
        self._evaluation.attach(patches)
        if stage == "fit":
            steps = StepValues(trainer, trainer.fit_loop.epoch_loop, "train")
            steps.attach(patches)
            patches.after(connector, names.EPOCH_END_REACHED, _end_training_epoch, trainer, steps)
        patches.before(connector, names.EPOCH_END, self._sync_epoch_values, trainer, "after an epoch's hooks")
        self._sync_after_each(trainer, "on_test_epoch_end" if stage == "test" else "on_validation_epoch_end")
        if stage == "fit":
            self._sync_after_each(trainer, "on_train_epoch_end")

    def _sync_after_each(self, trainer: Trainer, hook: str) -> None:
        """Sync after each call of the hook, as it may log a value that the next one reads on rank 0 alone.

        The ranks sync only after the callbacks that all of them have, since rank 0 may have more.
        """
        own = names.callbacks_with_hook(trainer, hook)
        by_rank = share(channel_for(None), f"Lightning's callbacks with {hook}", lambda: own)
        common = {key for key in own if len({keys.count(key) for keys in by_rank.values()}) == 1}

        def sync_after(callback_key: str | None) -> None:
            # In training, checkpointing and early stopping read the values right after the module's hook.
            monitors_are_next = callback_key is None and trainer.training
            if callback_key in common or monitors_are_next:
                self._sync_epoch_values(trainer, f"in {hook}")

        names.watch_hooks(trainer, self._patches, hook, after=sync_after)

    def _sync_epoch_values(self, trainer: Trainer, moment: str) -> None:
        if self._evaluation is not None and not trainer.training:
            self._evaluation.sync_epoch_values(moment)
        else:
            sync_epoch_values(trainer, moment)

    def _end_run(self) -> None:
        self._patches.close()
        self._evaluation = None


def _cast_all_but_running_totals(convert: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
    """A sum in half precision soon stops growing: in bfloat16, 256 + 1 is 256."""
    totals = [
        (metric, name, value, default)
        for metric in metrics_in(module)
        for name, default in own_defaults(metric).items()
        if isinstance(value := getattr(metric, name), Tensor) and isinstance(default, Tensor)
        if value.is_floating_point() and default.is_floating_point()
    ]
    converted = convert(module)
    for metric, name, value, default in totals:
        dtype = torch.promote_types(value.dtype, torch.float32)  # `configure_model` builds in half precision
        setattr(metric, name, value.to(dtype))
        own_defaults(metric)[name] = default.to(dtype)
    return converted


def _end_training_epoch(trainer: Trainer, steps: StepValues) -> None:
    if trainer.training:
        steps.finish()
        _bind_new_metrics(trainer)
        sync_epoch_values(trainer, "at the end of a training epoch")


def _give_group(group: ProcessGroup | None, metric: nn.Module) -> None:
    """Make a bound metric sync on the group, unless it has one of its own."""
    if not (isinstance(metric, Metric) and bound_of(metric)):
        return
    if metric.process_group is None or metric.process_group is _groups_given.get(metric):
        metric.process_group = _groups_given[metric] = group


def _bind_new_metrics(trainer: Trainer) -> None:
    """Bind the metrics that are not submodules, and name each after the path at which it is kept.

    With such names, the ranks may create them in any order and on any line.
    """
    outermost = (entry for entry in find_metrics(containers_of(trainer)) if not entry.is_inner)
    found = [entry for entry in outermost if entry.module not in _handled]
    submodules = set(map(id, trainer.lightning_module.modules())) if found else set()
    for path, module, _ in found:
        _handled[module] = True
        members = metrics_computed_with(module)
        if not any(bound.identity.origin.name or id(bound.metric) in submodules for bound in members):
            wrap(module, name=f"{type(trainer.lightning_module).__name__}:{path}")
    if (group := data_parallel_group(trainer)) is not None or _groups_given:
        for bound in live_bound_metrics():  # including those that the search cannot reach
            _give_group(group, bound.metric)
