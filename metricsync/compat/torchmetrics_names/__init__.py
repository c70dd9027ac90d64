"""torchmetrics' private names: those for syncing here, and the others in `computes` and `states`.

Only instances are changed, unless the user calls `install`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, SumMetric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities import data
from torchmetrics.utilities.distributed import gather_all_tensors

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
defaults: Callable[[Metric], dict[str, Any]] = attrgetter("_defaults")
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
