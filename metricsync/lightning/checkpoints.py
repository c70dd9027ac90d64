"""Metrics in Lightning's checkpoints: every rank's states, and never a class of ours."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from metricsync.adapter import bound_of, without_bindings
from metricsync.checkpoint import StagedLoad, save_states
from metricsync.comm import channel_for, resolve_group
from metricsync.compat import lightning_names as names
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.lightning_names import Trainer, containers_of
from metricsync.errors import StateError, SyncError, name_some
from metricsync.matching import share
from metricsync.search import Found, find_metrics, metrics_in

STATES_KEY = "metric_states"
RESETS_KEY = "metrics_reset_between_epochs"
_SECONDS_AFTER_AN_EXCEPTION = 3.0  # the other ranks may not be saving at all

Checkpoint = dict[str, Any]  # as Lightning types it


class SavedStates:
    """Saves and restores the states of the persistent metrics, or with `every_metric` those of all.

    A run that resumes from an epoch's last batch skips the hooks between that epoch and the next. So this
    watches which metrics those hooks reset, and on a last batch saves them empty.
    """

    def __init__(self, every_metric: bool, timeout: float | None) -> None:
        self._every_metric, self._timeout = every_metric, timeout
        # These are sets of paths.
        self._reset_between_epochs: set[str] = set()
        self._had_data: set[str] = set()  # after the latest epoch's last batch
        self._saved_with_data: set[str] = set()  # on that batch
        self._epoch_has_ended = False
        self._loading: StagedLoad | None = None

    def attach(self, trainer: Trainer) -> None:
        """Patch the Trainer to add the states to every checkpoint, also to those saved after the run.

        The hook `on_save_checkpoint` would not do, because Lightning skips it with weights_only=True.
        """
        connector = names.checkpoint_connector(trainer)
        dump = getattr(connector, names.DUMP_CHECKPOINT)
        if getattr(dump, "func", None) is SavedStates._dump:  # that of an earlier run
            dump = dump.args[-1]
        vars(connector)[names.DUMP_CHECKPOINT] = functools.partial(SavedStates._dump, self, trainer, dump)

    def note_last_batch(self, trainer: Trainer) -> None:
        self._had_data = _paths_with_data(_metrics(trainer, self._every_metric))

    def note_hook(self, callback_key: str | None) -> None:
        """Once the module's `on_train_epoch_end` has run, a resumed run skips no hook of the next epoch."""
        self._epoch_has_ended |= callback_key is None

    def note_resets(self, trainer: Trainer, next_epoch_has_begun: bool) -> None:
        reset = self._had_data - _paths_with_data(_metrics(trainer, self._every_metric))
        if next_epoch_has_begun:  # or else the hooks of an epoch's start have not had their turn
            self._reset_between_epochs -= self._had_data
        self._reset_between_epochs |= reset
        if carried := sorted(reset & self._saved_with_data):
            warnings.warn(
                f"The checkpoint of this epoch's last batch holds {name_some(list(map(repr, carried)))}, "
                "which was reset afterwards. A run that resumes from it skips that reset. Resume from a "
                "later checkpoint, or save at the epoch's end.",
                stacklevel=2,
            )
        self._had_data, self._saved_with_data, self._epoch_has_ended = set(), set(), False

    def _dump(
        self, trainer: Trainer, dump: Callable[..., Checkpoint], *args: object, **kwargs: object
    ) -> object:
        checkpoint = dump(*args, **kwargs)
        is_weights_only = "optimizer_states" not in checkpoint
        every_metric = self._every_metric and not is_weights_only
        found = _metrics(trainer, every_metric)
        # A Trainer on one device of a larger job saves without the other ranks.
        spans_the_job = trainer.world_size > 1 or resolve_group(None) is None
        if every_metric or (found and spans_the_job):
            try:
                checkpoint |= self._gather(trainer, found)
            except SyncError as error:
                every_rank_came = isinstance(error, StateError) and not trainer.interrupted
                if every_rank_came:
                    raise
                warnings.warn(
                    "This checkpoint is saved without the metrics' states, because not every rank could add "
                    f"its own: {str(error).splitlines()[0]}",
                    stacklevel=2,
                )
        # A metric among the hyperparameters is pickled whole, and must load without metricsync.
        return without_bindings(checkpoint)

    def _gather(self, trainer: Trainer, found: list[Found]) -> Checkpoint:
        timeout, label = self._timeout, "saving a checkpoint"
        if trainer.interrupted:
            timeout = min(timeout or _SECONDS_AFTER_AN_EXCEPTION, _SECONDS_AFTER_AN_EXCEPTION)
        with contextlib.ExitStack() as stack:
            for group in {None, *(getattr(entry.module, "process_group", None) for entry in found)}:
                if channel := channel_for(group):
                    stack.enter_context(channel.exchanging(lambda: label, timeout))
            # A rank on which a metric had no data has not seen that it is reset.
            gathered = share(channel_for(None), label, lambda: self._reset_between_epochs)
            reset_between_epochs = set[str]().union(*gathered.values())
            # Lightning saves before it resets the logged metrics of a finished epoch, and not on resuming.
            logged = names.metrics_about_to_be_reset(trainer)
            as_if_reset = {id(inner) for metric in logged for inner in metrics_in(metric)}
            if trainer.training and trainer.is_last_batch and not self._epoch_has_ended:
                as_if_reset |= {id(entry.module) for entry in found if entry.path in reset_between_epochs}
                kept = [entry for entry in found if id(entry.module) not in as_if_reset]
                self._saved_with_data |= _paths_with_data(kept)
            states = save_states(containers_of(trainer), as_if_reset, {id(entry.module) for entry in found})
        return {STATES_KEY: states, RESETS_KEY: sorted(reset_between_epochs)}

    @property
    def is_loading(self) -> bool:
        return self._loading is not None

    def start_loading(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Load the states of the metrics that exist by now. The others' are kept for when they are made."""
        if STATES_KEY in checkpoint:
            self._reset_between_epochs = set(checkpoint.get(RESETS_KEY, ()))
            self._loading = StagedLoad(checkpoint[STATES_KEY])
            self._load(trainer, self._loading)
        elif self._every_metric or (trainer.world_size > 1 and _metrics(trainer, every_metric=False)):
            warnings.warn(
                "The checkpoint has no metric states, so the metrics start from what they hold now. For a "
                "persistent metric that is rank 0's state, on every rank. The checkpoint was saved without "
                "this callback, without save_states=True, or by one rank alone.",
                stacklevel=2,
            )

    def finish_loading(self, trainer: Trainer) -> None:
        load, self._loading = self._loading, None
        if load is None:
            return
        loaded, facts = self._load(trainer, load), []
        if self._every_metric and (unclaimed := load.unclaimed()):
            facts.append(f"its states of {name_some(unclaimed)} are dropped, as no such metric exists yet")
        if unsaved := load.unsaved(containers_of(trainer), loaded):
            facts.append(f"it has no state for {name_some(unsaved)}")
        if facts:
            warnings.warn(f"The checkpoint is of other metrics: {', and '.join(facts)}.", stacklevel=2)

    def _load(self, trainer: Trainer, load: StagedLoad) -> set[int] | None:
        """Returns the ids of the metrics that it has loaded into, or None if that is all of them."""
        if self._every_metric:
            load.load_into(containers_of(trainer))
            return None
        metrics = [
            entry.module
            for entry in _metrics(trainer, every_metric=False)
            if isinstance(entry.module, Metric)
        ]
        others = [
            (metric, name, getattr(metric, name))
            for metric in metrics
            for name in tm.own_defaults(metric).keys() - tm.persistent_states(metric)
        ]
        load.load_into(containers_of(trainer), only := set(map(id, metrics)))
        for metric, name, value in others:  # as on stock, a state that is not persistent stays as it was
            setattr(metric, name, value)
        return only


def keep_pickles_plain(module: nn.Module) -> None:
    """Call this before the callback binds a metric or collection, so that it still pickles as stock's.

    A module that is saved whole then loads where metricsync is not installed. What the user has bound is
    left alone.
    """
    package = type(module).__module__.partition(".")[0]
    if isinstance(module, Metric):
        is_plain = not bound_of(module) and module.dist_sync_fn is None
    else:
        is_plain = isinstance(module, MetricCollection) and "compute" not in vars(module)
    if is_plain and package not in ("metricsync", *names.PACKAGES):
        vars(module)["__getstate__"] = functools.partial(_StateOfBound, module)


class _StateOfBound(dict[str, object]):
    """What `__getstate__` returns. A deep copy keeps the binding, and a pickle leaves it out."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(type(module).__getstate__(module))
        self._own_method = self.pop("__getstate__")
        self._has_options = bool((bound := bound_of(module)) and bound.local is not None)

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, object]:
        return copy.deepcopy({**self, "__getstate__": self._own_method}, memo)

    def __reduce__(self) -> tuple[object, ...]:
        if self._has_options:  # the user has since given it to `wrap`
            return dict, (dict(self),)
        plain = {name: value for name, value in self.items() if not _is_metricsyncs(value)}
        if "dist_sync_fn" in self:
            plain.setdefault("dist_sync_fn", None)
        return dict, (plain,)


def _is_metricsyncs(attribute: object) -> bool:
    owners = type(attribute), attribute.func if isinstance(attribute, functools.partial) else None
    return any(str(getattr(owner, "__module__", "")).startswith("metricsync.") for owner in owners)


def restore_persistent_states(trainer: Trainer) -> None:
    """`validate`, `test` and `predict` restore only the weights, of which persistent states are a part."""
    if checkpoint := names.loaded_checkpoint(trainer):
        SavedStates(every_metric=False, timeout=None).start_loading(trainer, checkpoint)


def _metrics(trainer: Trainer, every_metric: bool) -> list[Found]:
    """All that the search finds, or only the persistent metrics and the collections that hold one."""
    found = find_metrics(containers_of(trainer))
    return found if every_metric else [entry for entry in found if _is_persistent(entry.module)]


def _is_persistent(module: object) -> bool:
    if isinstance(module, MetricCollection):
        return any(map(_is_persistent, metrics_in(module)))
    return isinstance(module, Metric) and bool(tm.persistent_states(module))


def _paths_with_data(found: list[Found]) -> set[str]:
    for entry in found:
        if isinstance(entry.module, MetricCollection):
            tm.link_compute_groups(entry.module)
    return {
        entry.path for entry in found if isinstance(entry.module, Metric) and tm.count_updates(entry.module)
    }
