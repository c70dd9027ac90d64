"""torchmetrics' private names for reading and replacing everything that a metric has accumulated."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker, Running

from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children

RUNNING_UPDATES = "_num_vals_seen"  # the attribute in which Running counts its updates


class MovesItsOwnStates(Metric):
    """A metric whose states are lists of records. torchmetrics' `to` would take their items for tensors."""

    __hash__ = object.__hash__  # torchmetrics' hashes the items too

    def move_states(self) -> None:
        """Called when the metric's device has changed. A change of dtype leaves the states as they are."""

    def _move_list_states_to_cpu(self) -> None:
        """torchmetrics calls this after each update under compute_on_cpu. The update has seen to that."""

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> Module:
        device = self.device
        super()._apply(fn, exclude_state=list(self._defaults))
        if self.device != device:
            self.move_states()
        return self


def never_sync(metric: Metric) -> None:
    vars(metric).update(
        sync_on_compute=False, _to_sync=False, dist_sync_on_step=False, dist_sync_fn=None, process_group=None
    )
    metric.distributed_available_fn = bool


def switch_off_compute_groups(collection: MetricCollection) -> None:
    vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})


def own_defaults(metric: Metric) -> dict[str, Any]:
    """The default of each state that the metric holds itself. ClasswiseWrapper only shows its child's."""
    defaults = tm.defaults(metric)
    inner = (child for child in children(metric).values() if isinstance(child, Metric))
    return {} if any(tm.defaults(child) is defaults for child in inner) else defaults


def persistent_states(metric: Metric) -> list[str]:
    """The metric's own states that go in a `state_dict`."""
    return [name for name in own_defaults(metric) if metric._persistent.get(name)]


def local_value(metric: Metric, name: str) -> Any:
    """This rank's own value of a state or attribute, even while the metric is synced."""
    saved = tm.saved_state(metric) if tm.is_synced(metric) else None
    return saved[name] if saved and name in saved else getattr(metric, name, None)


def count_updates(metric: Metric) -> int:
    return metric._num_vals_seen if isinstance(metric, Running) else metric.update_count


def awaits_its_size(metric: Metric) -> bool:
    """MeanIoU may declare its states again in its first update, once it has seen how many classes exist."""
    is_mean_iou = any(base.__name__ == "MeanIoU" for base in type(metric).__mro__)
    return is_mean_iou and not vars(metric).get("_is_initialized", True)


def replace_state(
    metric: Metric, states: Mapping[str, Any], attributes: Mapping[str, Any], updates: int
) -> None:
    """States that are not given go back to their defaults."""
    tm.leave_sync(metric)
    if awaits_its_size(metric) and states:
        vars(metric).update(_is_initialized=True)
        tm.defaults(metric).update({name: torch.zeros_like(value) for name, value in states.items()})
    for name, default in own_defaults(metric).items():
        fresh: Any = default.detach().clone().to(metric.device) if isinstance(default, Tensor) else []
        setattr(metric, name, states.get(name, fresh))
    if not awaits_its_size(metric):
        vars(metric).update(attributes)
    counter = RUNNING_UPDATES if isinstance(metric, Running) else "_update_count"
    vars(metric).update({counter: updates}, _computed=None, _forward_cache=None)


@contextlib.contextmanager
def updates_undone(metrics: list[Metric]) -> Iterator[None]:
    """Let the metrics work on copies of their states, and afterwards put back all their attributes."""
    originals = [(metric, dict(vars(metric)), dict(tm.defaults(metric))) for metric in metrics]
    copies: dict[int, Any] = {}  # members of a compute group share their states, and must go on doing so
    for metric in metrics:
        for name in own_defaults(metric):
            if id(value := getattr(metric, name)) not in copies:
                copies[id(value)] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
            setattr(metric, name, copies[id(value)])
    try:
        yield
    finally:
        for metric, attributes, defaults in originals:
            vars(metric).update(attributes, _forward_cache=metric._forward_cache)
            tm.defaults(metric).update(defaults)  # a first update may have declared the states again


def postpone_compute_groups(collection: MetricCollection, undo: contextlib.ExitStack) -> None:
    """A collection's first update groups the members whose states are equal. Stop that for the time being."""
    if not collection._groups_checked and (setting := collection._enable_compute_groups):
        collection._enable_compute_groups = False
        undo.callback(setattr, collection, "_enable_compute_groups", setting)


def window_slots(running: Running) -> list[dict[str, str]]:
    """For each batch that Running keeps: the name of the state that holds each of its base's states."""
    names = tm.defaults(running.base_metric)
    return [{name: f"{name}_{slot}" for name in names} for slot in range(running.window)]


def link_compute_groups(collection: MetricCollection) -> None:
    """Before torchmetrics 1.9, only the first member of a group is up to date until the group is read."""
    collection.items(keep_base=True, copy_state=False)


def forget_compute_groups(collection: MetricCollection) -> None:
    """Groups that were guessed from earlier data need not hold for a loaded state, so guess again."""
    if collection._enable_compute_groups is True:
        collection._groups_checked = False
        collection._init_compute_groups()


@contextlib.contextmanager
def resized(tracker: MetricTracker, steps: int) -> Iterator[None]:
    """Give the tracker so many steps, and undo that if the block raises."""
    members, was_started = dict(children(tracker)), tracker._increment_called
    try:
        while tracker.n_steps < steps:
            tracker.increment()
        while tracker.n_steps > steps:
            children(tracker).popitem()
        tracker._increment_called = steps > 0
        yield
    except BaseException:
        children(tracker).clear()
        children(tracker).update(members)
        tracker._increment_called = was_started
        raise
