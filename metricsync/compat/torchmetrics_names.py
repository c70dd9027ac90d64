"""torchmetrics' private names. Only instances are changed, unless the user calls `install`.

The file has three parts: the names for a sync, those for reading and replacing all that a metric has
accumulated, and those for computing in shards.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn
from torch.nn import Module
from torchmetrics import Metric, MetricCollection, SumMetric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities import data, prints
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import MetricTracker, Running

from metricsync.compat import require
from metricsync.compat.torch_names import children

# Methods that we shadow on an instance.
WRAP_COMPUTE = "_wrap_compute"  # `__init__` and `__setstate__` call it with the bound `compute`
SYNC_DIST = "_sync_dist"
STEP_FORWARD = "_forward_full_state_update"  # the `forward` that dist_sync_on_step selects
LOAD_STATES = "_load_from_state_dict"
SHADOWED = frozenset({
    WRAP_COMPUTE, SYNC_DIST, STEP_FORWARD, LOAD_STATES, "add_state", "compute", "forward", "merge_state",
    "reset", "sync", "sync_context", "unsync", "update", "__getstate__",
})  # fmt: skip
COMPUTE_MEMBERS = "_compute_and_reduce"  # a collection's `compute` calls it with "compute"

CHILDREN, BUFFERS = "_modules", "_buffers"  # the attributes in which a module keeps those
UPDATE_COUNT = "_update_count"  # missing while the metric's constructor is still running
UPDATED = {UPDATE_COUNT: 1}  # to assign with the merged states of a rank that had no update itself
IN_FORWARD = {"_should_unsync": False}  # to assign to a copy that computes one batch's value
StockSyncReplacement = Callable[[Any, Any], bool]  # takes `dist_sync_fn` and `process_group`

_ATTRIBUTES = (
    "_cache", "_computed", "_defaults", "_is_synced", "_reductions", "_should_unsync", "_to_sync",
    "_update_count",
)  # fmt: skip
# What torchmetrics keeps on every metric for its own use, and what we put beside that.
BOOKKEEPING = frozenset({*_ATTRIBUTES, "_forward_cache", "_persistent", "_update_signature", "dist_sync_fn"})
SETTINGS = frozenset({
    "_device", "_dtype", "_dtype_convert", "_enable_grad", "compute_on_cpu", "compute_with_cache",
    "dist_sync_on_step", "distributed_available_fn", "process_group", "sync_on_compute",
})  # fmt: skip
_RULES = {getattr(data, f"dim_zero_{rule}"): rule for rule in ("sum", "mean", "min", "max", "cat")}
# These overrides add nothing to our exchange: one does nothing, and one gathers the masks again.
_NEEDLESS_OVERRIDES = ("CompositionalMetric._sync_dist", "MeanAveragePrecision._sync_dist")

stock_gather = gather_all_tensors

# Each of these reads one private attribute of a metric.
declared: Callable[[Metric], dict[str, Any]] = attrgetter("_reductions")  # each state's reduction
cached_value: Callable[[Metric], object] = attrgetter("_computed")
is_synced: Callable[[Metric], bool] = attrgetter("_is_synced")
saved_state: Callable[[Metric], dict[str, Any] | None] = attrgetter("_cache")  # what `unsync` would put back


def verify() -> None:
    require(Metric, [WRAP_COMPUTE, SYNC_DIST, STEP_FORWARD, LOAD_STATES], "torchmetrics")
    require(MetricCollection, [COMPUTE_MEMBERS], "torchmetrics")
    require(data, ["_squeeze_scalar_element_tensor"], "torchmetrics")
    _verify_instance()


@functools.cache
def _verify_instance() -> None:
    require(SumMetric(), _ATTRIBUTES, "torchmetrics")


def is_built(metric: Metric) -> bool:
    return "_is_synced" in vars(metric)


def update_count(metric: Metric) -> int:
    """Zero while the metric's constructor is still running."""
    return getattr(metric, "_update_count", 0)


def add_to_update_count(metric: Metric, change: int) -> None:
    vars(metric)["_update_count"] = max(metric._update_count + change, 0)


def state_names(metric: nn.Module) -> Iterable[str]:
    """None while the metric's constructor has yet to declare any."""
    names: Iterable[str] = vars(metric).get("_defaults", ())
    return names


def rule_of(reduction: Any) -> Any:
    return next((rule for function, rule in _RULES.items() if function is reduction), reduction)


def has_cached_value(metric: Metric) -> bool:
    return metric._computed is not None


def set_cached_value(metric: Metric, value: object) -> None:
    vars(metric)["_computed"] = value


def drop_cached_value(metric: Metric) -> None:
    vars(metric)["_computed"] = None


def set_forward_value(metric: Metric, value: object) -> None:
    """Where `forward` leaves the batch's value, for Lightning to log."""
    vars(metric)["_forward_cache"] = value


def in_forward(metric: Metric) -> bool:
    return not metric._should_unsync


def compute_would_sync(metric: Metric) -> bool:
    """Whether `compute` would sync and then unsync, which the one inside `forward` does not."""
    return metric._to_sync and metric._should_unsync and not metric._is_synced


def assign(metric: Metric, values: dict[str, Any]) -> None:
    attributes = vars(metric)
    # `Module.__setattr__` costs more than a small state's whole exchange.
    if type(metric).__setattr__ is Metric.__setattr__ and values.keys() <= attributes.keys():
        attributes.update(values)
    else:
        for name, value in values.items():
            setattr(metric, name, value)


def prepare_copy(copy: Metric, device: torch.device, copies: dict[int, Any]) -> None:
    """Cut a shallow copy loose from its original's declarations, to compute afresh on this device.

    ClasswiseWrapper shares its child's declarations. Their copies share them too, through `copies`.
    """
    attributes = vars(copy)
    for name in ("_defaults", "_reductions"):
        attributes[name] = copies.setdefault(id(attributes[name]), dict(attributes[name]))
    attributes.update(_computed=None, _forward_cache=None, _device=device, compute_with_cache=False)


def wrap_methods(copy: Metric) -> None:
    """What `__setstate__` does to an instance that has its class's own `update` and `compute`."""
    vars(copy).update(update=copy._wrap_update(copy.update), compute=copy._wrap_compute(copy.compute))


def enter_sync(metric: Metric, merged: dict[str, Any]) -> None:
    """Stock clones the local state first. No merged value shares its storage, so we need not."""
    local = {name: getattr(metric, name) for name in merged if hasattr(metric, name)}
    assign(metric, dict(merged, _cache=local, _is_synced=True))


def leave_sync(metric: Metric) -> None:
    """Put back the local state, if any is saved."""
    if metric._cache is not None:
        assign(metric, dict(metric._cache, _cache=None, _is_synced=False))


def unsync(metric: Metric) -> None:
    """`metric.unsync()`, but without stock's slow assignments if the user has not replaced the method."""
    if getattr(metric.unsync, "__func__", None) is Metric.unsync and metric._cache is not None:
        leave_sync(metric)
    else:
        metric.unsync()


def follow_leader(metric: Metric, collection: MetricCollection) -> None:
    """Give the metric what its compute group's first member has seen since they were last linked.

    torchmetrics 1.9 links them on each update; 1.4 waits until the collection is read.
    """
    members = children(collection)
    for first, *others in collection.compute_groups.values():
        leader = members.get(first)
        if leader is None or leader._is_synced or leader.update_count <= metric.update_count:
            continue
        if any(members.get(name) is metric for name in others):
            assign(metric, dict(leader.metric_state, _update_count=leader.update_count, _computed=None))


def syncs_in_compute(cls: type[Metric]) -> bool:
    """False for wrappers, whose `compute` leaves the syncing to their children."""
    owner = next(base for base in cls.__mro__ if WRAP_COMPUTE in vars(base))
    return owner is not CompositionalMetric and not owner.__module__.startswith("torchmetrics.wrappers")


def has_own_sync_dist(cls: type[Metric]) -> bool:
    method = cls._sync_dist
    known = method.__module__.startswith("torchmetrics.") and method.__qualname__ in _NEEDLESS_OVERRIDES
    return method is not Metric._sync_dist and not known


class _InterceptedReductions(dict[str, Any]):
    """Stands in for a metric's `_reductions`, which is the first thing that the stock `_sync_dist` reads.

    To that function alone it runs a replacement, and then appears empty, so that stock has nothing left to
    do. No subclass has to be slipped under the user's class, whose `super()` call cannot be redirected
    otherwise.
    """

    def __init__(self, reductions: dict[str, Any], replacement: StockSyncReplacement) -> None:
        super().__init__(reductions)
        self._replacement, self._was_replaced = replacement, False

    def __iter__(self) -> Iterator[str]:
        caller = sys._getframe(1)
        if caller.f_code is Metric._sync_dist.__code__:
            self._was_replaced = self._replacement(
                caller.f_locals["dist_sync_fn"], caller.f_locals["process_group"]
            )
            if self._was_replaced:
                return iter(())
        return super().__iter__()

    def items(self) -> Any:
        hidden = self._was_replaced and sys._getframe(1).f_code is Metric._sync_dist.__code__
        return () if hidden else super().items()


def is_stock_sync_replaced(metric: Metric) -> bool:
    return isinstance(metric._reductions, _InterceptedReductions)


@contextlib.contextmanager
def replacing_stock_sync(metric: Metric, replacement: StockSyncReplacement) -> Iterator[None]:
    """In this block the stock `_sync_dist` calls the replacement, and does no more if that says True."""
    reductions = metric._reductions
    stand_ins: dict[str, Any] = {"_reductions": _InterceptedReductions(reductions, replacement)}
    if gathers_masks_itself(metric):  # they have travelled by then, and in the order of their images
        stand_ins["_gather_tuple_list"] = lambda masks, *_, **__: masks
    vars(metric).update(stand_ins)
    try:
        yield
    finally:
        vars(metric).pop("_gather_tuple_list", None)
        vars(metric)["_reductions"] = reductions


def gathers_masks_itself(metric: Metric) -> bool:
    """True of MeanAveragePrecision and its subclasses."""
    return getattr(getattr(type(metric), "_gather_tuple_list", None), "__module__", "").startswith(
        "torchmetrics."
    )


def has_stock_wrapper(metric: Metric) -> bool:
    """Whether `compute` does no more than sync, call the class's own, unsync and `finish_compute`."""
    return type(metric)._wrap_compute is Metric._wrap_compute and type(metric).unsync is Metric.unsync


def finish_compute(metric: Metric, value: Any) -> Any:
    """What stock's wrapper does with the value of a class's `compute`: squeeze, copy and cache it."""
    if type(value) not in (int, float) and "computes_copies" not in vars(type(metric)):
        value = data.apply_to_collection(
            value, Tensor, lambda x: data._squeeze_scalar_element_tensor(x).clone()
        )
    if metric.compute_with_cache:
        vars(metric)["_computed"] = value
    return value


def after_construction(callback: Callable[[nn.Module], None]) -> Callable[[], None]:
    """Call this on every Metric and MetricCollection that is built or copied, until the result is called.

    torch has no hook for that, so this alone of our features changes torchmetrics' classes.
    """

    def followed(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def method_and_callback(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            callback(self)

        return method_and_callback

    places = [(Metric, "__init__"), (Metric, "__setstate__"), (MetricCollection, "__init__")]
    originals = [(cls, name, vars(cls)[name]) for cls, name in places]
    for cls, name, method in originals:
        setattr(cls, name, followed(method))

    def undo() -> None:
        for cls, name, method in originals:
            setattr(cls, name, method)

    return undo


# Reading and replacing what a metric has accumulated.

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


def defaults(metric: Metric) -> dict[str, Any]:
    """Each state's default. Not an `attrgetter`, which torch.compile cannot trace in a filler step."""
    return metric._defaults


def own_defaults(metric: Metric) -> dict[str, Any]:
    """The default of each state that the metric holds itself. ClasswiseWrapper only shows its child's."""
    own = defaults(metric)
    inner = (child for child in children(metric).values() if isinstance(child, Metric))
    return {} if any(defaults(child) is own for child in inner) else own


def persistent_states(metric: Metric) -> list[str]:
    """The metric's own states that go in a `state_dict`."""
    return [name for name in own_defaults(metric) if metric._persistent.get(name)]


def local_value(metric: Metric, name: str) -> Any:
    """This rank's own value of a state or attribute, even while the metric is synced."""
    saved = saved_state(metric) if is_synced(metric) else None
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
    leave_sync(metric)
    if awaits_its_size(metric) and states:
        vars(metric).update(_is_initialized=True)
        defaults(metric).update({name: torch.zeros_like(value) for name, value in states.items()})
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
    originals = [(metric, dict(vars(metric)), dict(defaults(metric))) for metric in metrics]
    copies: dict[int, Any] = {}  # members of a compute group share their states, and must go on doing so
    for metric in metrics:
        for name in own_defaults(metric):
            if id(value := getattr(metric, name)) not in copies:
                copies[id(value)] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
            setattr(metric, name, copies[id(value)])
    try:
        yield
    finally:
        for metric, attributes, old_defaults in originals:
            vars(metric).update(attributes, _forward_cache=metric._forward_cache)
            defaults(metric).update(old_defaults)  # a first update may have declared the states again


def postpone_compute_groups(collection: MetricCollection, undo: contextlib.ExitStack) -> None:
    """A collection's first update groups the members whose states are equal. Stop that for the time being."""
    if not collection._groups_checked and (setting := collection._enable_compute_groups):
        collection._enable_compute_groups = False
        undo.callback(setattr, collection, "_enable_compute_groups", setting)


def window_slots(running: Running) -> list[dict[str, str]]:
    """For each batch that Running keeps: the name of the state that holds each of its base's states."""
    names = defaults(running.base_metric)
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


# Computing in shards.

SCORE_QUERY = "_metric"
# The methods that decide what a state holds, and how it is synced.
SYNC_HOOKS = ("update", "sync", "unsync", "sync_context", "_sync_dist", "_wrap_compute")
ON_CPU = {"_device": torch.device("cpu")}  # what makes a copy's `device` say so


def release() -> str:
    return str(torchmetrics.__version__)


def is_own_warning(warning: warnings.WarningMessage) -> bool:
    """Whether it came through `rank_zero_warn`, rather than from torch or from another thread."""
    return warning.filename == prints.__file__


def _function(module: str, name: str) -> Any:
    """Looked up on use: some are missing from older releases, and a newer one may move any of them."""
    return getattr(importlib.import_module(f"torchmetrics.{module}"), name)


def safe_divide(numerator: Tensor, denominator: Tensor) -> Any:
    return _function("utilities.compute", "_safe_divide")(numerator, denominator)


# These take one curve, as `compute` has it, and choose a point or take an area.


def recall_at_precision(precision: Tensor, recall: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.recall_fixed_precision", "_recall_at_precision")
    return choose(precision, recall, thresholds, limit)


def precision_at_recall(precision: Tensor, recall: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.precision_fixed_recall", "_precision_at_recall")
    return choose(precision, recall, thresholds, limit)


def sensitivity_at_specificity(fpr: Tensor, tpr: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.sensitivity_specificity", "_sensitivity_at_specificity")
    return choose(tpr, 1 - fpr, thresholds, limit)


def specificity_at_sensitivity(fpr: Tensor, tpr: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.specificity_sensitivity", "_specificity_at_sensitivity")
    return choose(1 - fpr, tpr, thresholds, limit)


def equal_error_rate(fpr: Tensor, tpr: Tensor, thresholds: Tensor) -> Any:
    return _function("functional.classification.eer", "_binary_eer_compute")(fpr, tpr)


def log_auc(fpr: Tensor, tpr: Tensor, thresholds: Tensor, fpr_range: tuple[float, float]) -> Any:
    return _function("functional.classification.logauc", "_binary_logauc_compute")(fpr, tpr, fpr_range)


def score_query(metric: Any, scores: Tensor, targets: Tensor) -> Tensor:
    """A retrieval metric's own value for one query."""
    value: Tensor = metric._metric(scores, targets)
    return value


def coco_backend_name(metric: Metric) -> str:
    """The `backend` argument. Before torchmetrics 1.7, the metric kept it itself."""
    return str(getattr(metric, "_coco_backend", metric).backend)
