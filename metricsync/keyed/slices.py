"""One copy of a metric does the work for every key. A key keeps only what its updates have changed.

That is its `Slice`. No slice is ever changed: an update works on a copy, and makes a new one. So a failed
update loses nothing, and a copy of a dict of slices is a snapshot.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from metricsync import sharded
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.search import is_built_in, items_of, leading_to_metrics, metrics_in, walk
from metricsync.state import quirks_of

# For each Metric in the sliced one: its states, its count of updates, and any attribute that has changed.
Slice = list[dict[str, Any]]
_ABSENT = object()


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def make_template(metric: Metric | MetricCollection) -> Any:
    """A copy without data that never syncs. It shares networks and other plain objects with the original."""
    template = _copy_metrics(metric)
    for place in walk({"": template}):
        if isinstance(place.module, MetricCollection):
            # They are guessed from the first batch, and a few rows often give unlike metrics equal states.
            tm_state.switch_off_compute_groups(place.module)
        elif isinstance(member := place.module, Metric):
            if type(member).sync is not Metric.sync or tm.has_own_sync_dist(type(member)):
                raise TypeError(
                    f"{type(member).__name__} has its own sync, so ByKey cannot tell how to merge its "
                    "states. Declare each state's reduction in add_state, and remove the override."
                )
            tm_state.never_sync(member)
            tm_state.replace_state(member, {}, {}, 0)
    return template


class SliceRunner:
    """A private copy of the template, into which one slice after another is loaded."""

    def __init__(self, template: Any) -> None:
        self._root = _copy_metrics(template)
        self.members = metrics_in(self._root)
        for member in self.members:
            if corrected := sharded.corrected_compute(member):
                vars(member)["compute"] = functools.update_wrapper(corrected, member.compute)
            tm.wrap_methods(member)
        self._blank = [dict(vars(member)) for member in self.members]
        self._state_names = [set(tm.state_names(member)) for member in self.members]
        self._start = [
            {name: vars(member)[name] for name in tm_state.own_defaults(member)} for member in self.members
        ]
        self._own_objects = list(map(_own_objects, self.members))
        self._left_by_compute = [quirks_of(member).set_by_compute for member in self.members]

    def update(
        self, slices: Mapping[Any, Slice], calls: Mapping[Any, Arguments], whole: Arguments
    ) -> dict[Any, Slice]:
        """The new slice of each key that has a call. `whole` is the call that they were split from."""
        if len(calls) > 2:
            self._validate_once(whole)
        updated = {}
        for key, (args, kwargs) in calls.items():
            self.load(slices.get(key))
            try:
                self._root.update(*args, **kwargs)
            except Exception as error:
                raise naming_the_key(key, "update", error) from error
            updated[key] = self._changes()
        for member, names in zip(self.members, self._state_names):
            if late := sorted(set(tm.state_names(member)) - names):
                raise TypeError(
                    f"{type(member).__name__} declares {late} in its update, so ByKey cannot tell how to "
                    "merge them. Arguments add_state in __init__."
                )
        return updated

    def compute(self, key: object, one: Slice, known: Mapping[int, Callable[[], Any]] = {}) -> Any:
        """`known` gives the values of some members, by their position."""
        self.load(one)
        for index, replay in known.items():
            vars(self.members[index])["compute"] = functools.partial(_finish, self.members[index], replay)
        try:
            return self._root.compute()
        except Exception as error:
            raise naming_the_key(key, "compute", error) from error

    def left_by_compute(self) -> Slice:
        """What the `compute` that has just run leaves for the next, as MinMaxMetric's does."""
        pairs = zip(self.members, self._left_by_compute)
        return [{name: getattr(member, name) for name in names} for member, names in pairs]

    def load(self, one: Slice | None) -> None:
        """Give the members a copy of the slice. With None, they are as new."""
        for member, blank, start, objects, changed in zip(
            self.members, self._blank, self._start, self._own_objects, one or self._start
        ):
            attributes = blank | start | changed
            for name in start.keys() | changed.keys():
                if (copy_of := _COPIERS.get(type(attributes[name]))) is not None:
                    attributes[name] = copy_of(attributes[name])
            for name in objects:
                attributes[name] = copy.deepcopy(attributes[name])
            object.__setattr__(member, "__dict__", attributes)

    def _changes(self) -> Slice:
        return [
            {name: value for name, value in vars(member).items() if blank.get(name, _ABSENT) is not value}
            for member, blank in zip(self.members, self._blank)
        ]

    def _validate_once(self, whole: Arguments) -> None:
        """Checking its input is most of a classification metric's update, and one check serves all keys."""
        if not all(map(_validates_labels, self.members)):
            return
        self.load(None)
        with contextlib.suppress(Exception):  # then each key's update checks its rows, and names the key
            self._root.update(*whole.args, **whole.kwargs)
            for blank in self._blank:
                blank["validate_args"] = False


_COPIERS: dict[type, Callable[[Any], Any]] = {Tensor: Tensor.clone, list: list.copy}


def naming_the_key(key: object, method: str, error: Exception) -> Exception:
    """An error of the nearest built-in class, so that it can be raised on another rank too."""
    text = f"ByKey could not {method} the slice {key!r}. {type(error).__name__}: {error}"
    return next((cls for cls in SLICE_ERRORS if isinstance(error, cls)), RuntimeError)(text)


SLICE_ERRORS = (ValueError, TypeError, IndexError, ZeroDivisionError, NotImplementedError, RuntimeError)


def _finish(member: Metric, replay: Callable[[], Any]) -> Any:
    return tm.finish_compute(member, replay())


def _validates_labels(member: Metric) -> bool:
    is_stock = type(member).__module__.startswith("torchmetrics.classification.")
    return is_stock and vars(member).get("validate_args") is True


def _own_objects(member: Metric) -> list[str]:
    """The plain attributes that a user's `update` may change in place, so that each key needs its own."""
    kinds = (dict, list, set, Tensor, np.ndarray)
    items = [] if is_built_in(member) else items_of(member)
    return [str(name) for name, value in items if isinstance(value, kinds) and not metrics_in(value)]


def _copy_metrics(root: nn.Module) -> Any:
    """Unbound copies of the metrics, and of the modules and containers that lead to them."""
    holders = leading_to_metrics(walk({"": root}))
    copies: dict[int, Any] = {}

    def copy_of(value: Any) -> Any:
        kind = type(value)
        if id(value) in copies:
            return copies[id(value)]
        if id(value) in holders:
            duplicate = copies[id(value)] = object.__new__(kind)
            vars(duplicate).update({name: copy_of(item) for name, item in _unshadowed(value)})
            return duplicate
        if kind in (dict, OrderedDict):
            return copies.setdefault(id(value), kind([(key, copy_of(item)) for key, item in value.items()]))
        if kind in (list, tuple):
            return kind(map(copy_of, value))
        return MethodType(value.__func__, copy_of(value.__self__)) if kind is MethodType else value

    duplicate = copy_of(root)
    if shared := [member for member in metrics_in(duplicate) if id(member) in holders]:
        raise TypeError(
            f"ByKey cannot copy the {type(shared[0]).__name__} inside {type(root).__name__}. Keep it as an "
            "attribute, or in a list or a dict."
        )
    return duplicate


def _unshadowed(module: nn.Module) -> Iterator[tuple[str, object]]:
    return ((name, value) for name, value in vars(module).items() if name not in tm.SHADOWED)
