"""One copy of a metric does the work for every key. A key keeps only what its updates have changed.

That is its `Slice`. An update works on a copy and makes a new slice, so that a failed one loses nothing. The
exception is a long list state, which is appended to in place, and cut back if the update fails.

Some of torchmetrics' classes decide in each call how to read their input, such as whether it holds logits.
One key's few rows are too little to go by, so the metric first sees the whole batch, and each key follows.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, classification
from torchmetrics.retrieval.base import RetrievalMetric
from torchmetrics.wrappers import BootStrapper

from metricsync import sharded
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children
from metricsync.search import copy_metrics, is_built_in, items_of, metrics_in, walk
from metricsync.state import quirks_of
from metricsync.state.keyed import Key, KeyedMetric
from metricsync.tensors import CPU

# For each Metric in the sliced one: its states, its count of updates, and any attribute that has changed.
Slice = list[dict[str, Any]]
_ABSENT = object()
_LONGEST_COPIED_LIST = 1024  # copying longer ones in each update would take time quadratic in the steps
_HOOK = "_update_for_one_key"


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def values(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()

    def with_values(self, values: Iterable[object]) -> Arguments:
        """The same call with other values, given in the order of `values()`."""
        values, count = tuple(values), len(self.args)
        return Arguments(values[:count], dict(zip(self.kwargs, values[count:])))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """This blocks unless the device is CUDA, since MPS may read a temporary after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def make_template(metric: Metric | MetricCollection) -> Any:
    """A copy without data that never syncs. It shares networks and other plain objects with the original."""
    template, _ = copy_metrics(metric)
    for place in walk({"": template}):
        if isinstance(place.module, MetricCollection):
            # They are guessed from the first batch, and a few rows often give unlike metrics equal states.
            tm.switch_off_compute_groups(place.module)
        elif isinstance(member := place.module, Metric):
            if type(member).sync is not Metric.sync or tm.has_own_sync_dist(type(member)):
                raise TypeError(
                    f"{type(member).__name__} has its own sync, so ByKey cannot tell how to merge its "
                    "states. Declare each state's reduction in add_state, and remove the override."
                )
            tm.never_sync(member)
            tm.replace_state(member, {}, {}, 0)
    return template


def all_metrics_in(module: nn.Module) -> Iterator[Metric]:
    """Unlike `metrics_in`, this goes on into the template of a ByKey."""
    for member in metrics_in(module):
        yield member
        if isinstance(member, KeyedMetric) and (template := getattr(member, "template", None)) is not None:
            yield from all_metrics_in(template)


class SliceRunner:
    """A private copy of the template, into which one slice after another is loaded.

    With `names_keys`, an error says which key it arose for. That is of no use if the keys are not the user's.
    """

    def __init__(self, template: Any, names_keys: bool = True) -> None:
        self._names_keys = names_keys
        self._root, _ = copy_metrics(template)
        self.members = metrics_in(self._root)
        for member in self.members:
            self._patch(member)
            tm.wrap_methods(member)
        self._blank = [dict(vars(member)) for member in self.members]
        self._start = [
            {name: vars(member)[name] for name in tm.own_defaults(member)} for member in self.members
        ]
        self._own_objects = list(map(_own_objects, self.members))
        self._left_by_compute = [quirks_of(member).set_by_compute for member in self.members]

    def compute(self, key: object, slice_: Slice, known: Mapping[int, Callable[[], Any]] = {}) -> Any:
        """`known` gives the values of some members, by their position."""
        self.load(slice_)
        for index, replay in known.items():
            vars(self.members[index])["compute"] = functools.partial(_finish, self.members[index], replay)
        try:
            return self._root.compute()
        except Exception as error:
            if self._names_keys:
                raise naming_the_key(key, "compute", error) from error
            raise

    def compute_batch(self, key: object, slice_: Slice) -> Any:
        """The value that `forward` returns. A member can tell by `in_forward` that it has one batch."""
        return self.compute(key, [member | tm.IN_FORWARD for member in slice_])

    def left_by_compute(self) -> Slice:
        """What the `compute` that has just run leaves for the next, as MinMaxMetric's does."""
        pairs = zip(self.members, self._left_by_compute)
        return [{name: getattr(member, name) for name in names} for member, names in pairs]

    def load(self, slice_: Slice | None) -> None:
        """Give the members a copy of the slice. With None, they are as new."""
        for member, blank, start, objects, changed in zip(
            self.members, self._blank, self._start, self._own_objects, slice_ or self._start
        ):
            attributes = blank | start | changed
            for name in start.keys() | changed.keys():
                if type(value := attributes[name]) is Tensor:
                    attributes[name] = value.clone()
                elif type(value) is list:
                    attributes[name] = self._load_list(value) if name in start else value.copy()
            for name in objects:
                attributes[name] = copy.deepcopy(attributes[name])
            object.__setattr__(member, "__dict__", attributes)

    def _patch(self, member: Metric) -> None:
        """Replace methods of the member, before torchmetrics wraps them."""
        if corrected := sharded.corrected_compute(member):
            vars(member)["compute"] = functools.update_wrapper(corrected, member.compute)

    def _load_list(self, state: list[Any]) -> list[Any]:
        return state.copy()


class SliceUpdater(SliceRunner):
    """Applies one batch to its keys' slices."""

    def __init__(self, template: Any, names_keys: bool = True) -> None:
        self._originals = metrics_in(template)
        super().__init__(template, names_keys)
        self._state_names = [set(tm.state_names(member)) for member in self.members]
        self._lengths_before: list[tuple[list[Any], int]] = []  # of the lists that are appended to in place

    def update(
        self, slices: Mapping[Key, Slice], calls: Mapping[Key, Arguments], whole: Arguments
    ) -> dict[Key, Slice]:
        """The new slice of each key that has a call. `whole` is the call that they were split from."""
        decisions = _decisions.get()  # those of another ByKey, if this one is inside it
        if decisions and decisions.is_recording:
            self._update_with_whole_batch(whole)
            return {}
        if decisions is None and len(calls) > 1:
            decisions = self.decide(whole)
        return self._apply(slices, {key: [call] for key, call in calls.items()}, decisions)

    def update_checked(
        self, slices: Mapping[Key, Slice], calls: Mapping[Key, list[Arguments]], has_logits: Sequence[bool]
    ) -> dict[Key, Slice]:
        """The same for rows that a `BatchChecker` has passed. `has_logits` is what it found."""
        found = {
            id(member): torch.tensor(flag, device=CPU) for member, flag in zip(self._originals, has_logits)
        }
        _speed_up_assignments(self.members)
        for blank in self._blank:
            if "validate_args" in blank:
                blank["validate_args"] = False
        return self._apply(slices, calls, Decisions(found, is_recording=False))

    def _apply(
        self, slices: Mapping[Key, Slice], calls: Mapping[Key, list[Arguments]], decisions: Decisions | None
    ) -> dict[Key, Slice]:
        try:
            with _following(decisions):
                updated = {key: self._update_slice(key, slices.get(key), own) for key, own in calls.items()}
            self._refuse_late_states()
            if decisions and decisions.error and decisions.was_missed:
                raise RuntimeError(
                    f"ByKey runs {type(self._root).__name__} on the whole batch to tell logits from "
                    f"probabilities, which raised {decisions.error!r}. Call update once for each key."
                ) from decisions.error
        except BaseException:
            for state, length in self._lengths_before:
                del state[length:]
            raise
        return updated

    def decide(self, whole: Arguments) -> Decisions | None:
        """Run the metric on the whole batch, and note how its members read it. None if none has a choice.

        Checking its input is most of a classification metric's update, and this check serves all keys too.
        """
        validates = all(map(_validates_labels, self.members))
        if not (validates or _holds_deciding_metric(self._root)):
            return None
        with _following(decisions := Decisions()):
            try:
                self._update_with_whole_batch(whole, every_member=validates)
            except Exception as error:  # each key's update then checks its own rows, and names the key
                decisions.error = error
        decisions.is_recording = False
        if validates and decisions.error is None:
            for blank in self._blank:
                blank["validate_args"] = False
        return decisions

    def _update_with_whole_batch(self, whole: Arguments, every_member: bool = False) -> None:
        self.load(None)  # the next load drops the states, and the methods that are replaced here
        for member in self.members:
            if type(member).update is BootStrapper.update:  # which would draw, and show each copy only a part
                vars(member)["update"] = functools.partial(_update_every_copy, member)
        for member in () if every_member else _members_without_a_part_in_decisions(self._root):
            vars(member)["update"] = lambda *args, **kwargs: None
        self._root.update(*whole.args, **whole.kwargs)

    def _update_slice(self, key: Key, slice_: Slice | None, calls: list[Arguments]) -> Slice:
        self.load(slice_)
        try:
            for call in calls:
                self._root.update(*call.args, **call.kwargs)
        except Exception as error:
            if self._names_keys:
                raise naming_the_key(key, "update", error) from error
            raise
        return [
            {name: value for name, value in vars(member).items() if blank.get(name, _ABSENT) is not value}
            for member, blank in zip(self.members, self._blank)
        ]

    def _refuse_late_states(self) -> None:
        for member, names in zip(self.members, self._state_names):
            if late := sorted(set(tm.state_names(member)) - names):
                raise TypeError(
                    f"{type(member).__name__} declares {late} in its update, so ByKey cannot tell how to "
                    "merge them. Call add_state in __init__."
                )

    def _patch(self, member: Metric) -> None:
        if not self._names_keys and _drops_ignored_documents(member):
            vars(member)["update"] = functools.partial(_update_unless_all_ignored, member)
        if (base := _deciding_base(type(member))) is None:
            return
        original = next(old for old, new in zip(self._originals, self.members) if new is member)
        hook = functools.partial(_update_as_decided, id(original), member, base)
        if type(member).update is base.update:
            vars(member)["update"] = hook
        else:  # a user's subclass, which may change the arguments before it calls `super().update`
            vars(member)[_HOOK] = hook
            object.__setattr__(member, "__class__", _with_hook_above(type(member), base))

    def _load_list(self, state: list[Any]) -> list[Any]:
        if len(state) <= _LONGEST_COPIED_LIST:
            return state.copy()
        self._lengths_before.append((state, len(state)))
        return state


class BatchChecker(SliceUpdater):
    """Runs the metric on whole batches that are to be held back, and throws its states away."""

    def __init__(self, template: Any) -> None:
        super().__init__(template)
        _speed_up_assignments(self.members)
        self.load(None)

    def check(self, call: Arguments) -> tuple[bool, ...] | None:
        """Whether each member finds logits in the batch. None if the batch must be split at once.

        That is so if the metric raises, since the split then names the key. It is also so for a nan, which
        classes drop with a warning, or take for a logit on some devices and not on others.
        """
        scores = (value for value in call.values() if type(value) is Tensor and value.is_floating_point())
        extremes = [extreme.item() for value in scores for extreme in value.aminmax()]
        if any(map(math.isnan, extremes)):
            return None
        decisions, may_hold_logits = Decisions(), any(not 0 <= extreme <= 1 for extreme in extremes)
        try:
            with torch.inference_mode(), _following(decisions if may_hold_logits else None):
                self._root.update(*call.args, **call.kwargs)
        except Exception:
            return None
        return tuple(bool(decisions.has_logits.get(id(member), False)) for member in self._originals)


def _speed_up_assignments(members: list[Metric]) -> None:
    """`Module.__setattr__` is a fifth of a small update, and a class that is held back assigns no module."""
    for member in members:
        object.__setattr__(member, "__class__", _with_plain_assignment(type(member)))


@functools.cache
def _with_plain_assignment(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "__setattr__": object.__setattr__})


class _LogitRule(NamedTuple):
    """How a class treats its scores if any of them is outside [0, 1]."""

    softmax: bool  # or else a sigmoid
    drops_ignored_first: bool  # so that the scores of targets that equal `ignore_index` do not count


# The classes whose `update` makes that decision. All others that make it inherit one of these methods.
_LOGIT_RULES: dict[type[Metric], _LogitRule] = {
    **dict.fromkeys(
        (
            classification.BinaryFairness,
            classification.BinaryGroupStatRates,
            classification.BinaryStatScores,
            classification.MultilabelConfusionMatrix,
            classification.MultilabelCoverageError,
            classification.MultilabelExactMatch,
            classification.MultilabelPrecisionRecallCurve,
            classification.MultilabelRankingAveragePrecision,
            classification.MultilabelRankingLoss,
            classification.MultilabelStatScores,
        ),
        _LogitRule(softmax=False, drops_ignored_first=False),
    ),
    **dict.fromkeys(
        (
            classification.BinaryCalibrationError,
            classification.BinaryConfusionMatrix,
            classification.BinaryHingeLoss,
            classification.BinaryPrecisionRecallCurve,
        ),
        _LogitRule(softmax=False, drops_ignored_first=True),
    ),
    **dict.fromkeys(
        (
            classification.MulticlassCalibrationError,
            classification.MulticlassHingeLoss,
            classification.MulticlassPrecisionRecallCurve,
        ),
        _LogitRule(softmax=True, drops_ignored_first=True),
    ),
}


@dataclass
class Decisions:
    """How the members have read one whole batch. The dicts go by the id of the member in the template."""

    has_logits: dict[int, Tensor] = field(
        default_factory=dict
    )  # a tensor, as reading it waits for its device
    groups: dict[int, Tensor] = field(default_factory=dict)  # those that a fairness metric has met, sorted
    is_recording: bool = True
    error: Exception | None = None  # from the update with the whole batch
    was_missed: bool = False  # a key's update has reached a member that the whole batch did not


_decisions: ContextVar[Decisions | None] = ContextVar("decisions", default=None)


@contextlib.contextmanager
def _following(decisions: Decisions | None) -> Iterator[None]:
    token = _decisions.set(decisions)
    try:
        yield
    finally:
        _decisions.reset(token)


def _update_as_decided(
    member_id: int,
    member: Metric,
    base: type[Metric],
    /,
    preds: Tensor,
    target: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stands in for `base.update`. It notes the decisions for a whole batch, and follows them for a key."""
    decisions, rule = _decisions.get(), _LOGIT_RULES[base]
    groups = args[0] if args else kwargs.get("groups")
    if decisions is None:
        base.update(member, preds, target, *args, **kwargs)
    elif decisions.is_recording:
        base.update(member, preds, target, *args, **kwargs)
        # A user's class may call a member several times. Unless all those had logits, each call decides.
        found = _has_logits(member, rule, preds, target)
        decisions.has_logits[member_id] = found & decisions.has_logits.get(member_id, True)
        if groups is not None:
            earlier = decisions.groups.get(member_id, groups.new_empty(0))
            decisions.groups[member_id] = torch.cat([earlier, groups.flatten()]).unique()
    elif (has_logits := decisions.has_logits.get(member_id)) is None:
        decisions.was_missed = True
        base.update(member, preds, target, *args, **kwargs)
    else:
        if not has_logits.is_cpu or has_logits:
            # Rows that look like logits are left to the class. It would normalise them twice if one is nan.
            is_misread = has_logits & ~_has_logits(member, rule, preds, target)
            preds = torch.where(is_misread, preds.softmax(1) if rule.softmax else preds.sigmoid(), preds)
        if groups is None:
            base.update(member, preds, target, *args, **kwargs)
        else:
            with _groups_numbered_as(member, groups.unique(), decisions.groups[member_id]):
                base.update(member, preds, target, *args, **kwargs)


def _drops_ignored_documents(member: Metric) -> bool:
    return type(member).update is RetrievalMetric.update and member.ignore_index is not None


def _update_unless_all_ignored(member: Metric, /, preds: Tensor, target: Tensor, indexes: Tensor) -> None:
    """A retrieval metric raises if it ignores every row. That is no fault in a group that we have formed."""
    if (target != vars(member)["ignore_index"]).any():
        type(member).update(member, preds, target, indexes)


def _has_logits(member: Metric, rule: _LogitRule, preds: Tensor, target: Tensor) -> Tensor:
    """Whether torchmetrics would normalise these scores. It takes nan for a logit on the CPU alone."""
    if not preds.is_floating_point() or getattr(member, "normalization", "sigmoid") is None:
        return torch.tensor(False, device="cpu")
    outside = ~((preds >= 0) & (preds <= 1)) if preds.is_cpu else (preds < 0) | (preds > 1)
    if rule.drops_ignored_first and (ignored := vars(member).get("ignore_index")) is not None:
        outside = (outside.any(1) if rule.softmax else outside).flatten() & (target.flatten() != ignored)
    return outside.any()


@contextlib.contextmanager
def _groups_numbered_as(member: Metric, own: Tensor, whole: Tensor) -> Iterator[None]:
    """A fairness metric numbers the groups in a call from zero, so one that is absent shifts the others."""
    totals = {name: vars(member)[name] for name in ("tp", "fp", "tn", "fn")}
    vars(member).update({name: torch.zeros_like(total) for name, total in totals.items()})
    yield
    indices = torch.searchsorted(whole, own).to(member.device)
    for name, total in totals.items():
        vars(member)[name] = total.index_add(0, indices, vars(member)[name][: len(own)])


def _deciding_base(cls: type[Metric]) -> type[Metric] | None:
    return next((base for base in cls.__mro__ if base in _LOGIT_RULES), None)


@functools.lru_cache(maxsize=256)
def _with_hook_above(cls: type[Metric], base: type[Metric]) -> type:
    """A subclass of `cls` in which `super().update` reaches the instance's hook in place of `base.update`."""

    def update(self: Metric, /, *args: Any, **kwargs: Any) -> None:
        vars(self)[_HOOK](*args, **kwargs)

    hooked = type(base.__name__, (base,), {"update": update})
    return type(cls.__name__, (cls, hooked), {"__module__": cls.__module__})


def _holds_deciding_metric(module: nn.Module) -> bool:
    return any(_deciding_base(type(member)) for member in all_metrics_in(module))


def _members_without_a_part_in_decisions(module: nn.Module) -> list[Metric]:
    """They need not see the whole batch. A user's class may need all its members' results, and gets them."""
    if not _holds_deciding_metric(module):
        return metrics_in(module)
    if not (is_built_in(module) or isinstance(module, (nn.ModuleDict, nn.ModuleList))):
        return []
    inner = (child for child in children(module).values() if child is not None)
    return [member for child in inner for member in _members_without_a_part_in_decisions(child)]


def _update_every_copy(bootstrapper: Metric, /, *args: Any, **kwargs: Any) -> None:
    for duplicate in cast(nn.ModuleList, bootstrapper.metrics):
        cast(Metric, duplicate).update(*args, **kwargs)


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
