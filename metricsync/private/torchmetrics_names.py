"""torchmetrics' private names. Only instances are changed, never a class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torchmetrics import Metric, MetricCollection, SumMetric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities import data
from torchmetrics.utilities.distributed import gather_all_tensors

from metricsync.private import require
from metricsync.private.torch_names import children

# Methods that we shadow on an instance.
WRAP_COMPUTE = "_wrap_compute"  # `__init__` and `__setstate__` call it with the bound `compute`
SYNC_DIST = "_sync_dist"
STEP_FORWARD = "_forward_full_state_update"  # the `forward` that dist_sync_on_step selects

_ATTRIBUTES = (
    "_cache", "_computed", "_defaults", "_is_synced", "_reductions", "_should_unsync", "_to_sync",
    "_update_count",
)  # fmt: skip
_RULES = {getattr(data, f"dim_zero_{rule}"): rule for rule in ("sum", "mean", "min", "max", "cat")}
# These overrides add nothing to our exchange: one does nothing, and one gathers the masks again.
_NEEDLESS_OVERRIDES = ("CompositionalMetric._sync_dist", "MeanAveragePrecision._sync_dist")

stock_gather = gather_all_tensors


def verify() -> None:
    require(Metric, [WRAP_COMPUTE, SYNC_DIST, STEP_FORWARD], "torchmetrics")
    _verify_instance()


@functools.cache
def _verify_instance() -> None:
    require(SumMetric(), _ATTRIBUTES, "torchmetrics")


def is_built(metric: Metric) -> bool:
    return "_is_synced" in vars(metric)


def declared(metric: Metric) -> dict[str, Any]:
    """Each state's reduction, as torchmetrics holds it."""
    return metric._reductions


def rule_of(reduction: Any) -> Any:
    return next((rule for function, rule in _RULES.items() if function is reduction), reduction)


def defaults(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def has_cached_value(metric: Metric) -> bool:
    return metric._computed is not None


def drop_cached_value(metric: Metric) -> None:
    metric._computed = None


def is_synced(metric: Metric) -> bool:
    return metric._is_synced


def in_forward(metric: Metric) -> bool:
    return not metric._should_unsync


def compute_would_sync(metric: Metric) -> bool:
    return metric._to_sync and not metric._is_synced


def assign(metric: Metric, values: dict[str, Any]) -> None:
    attributes = vars(metric)
    # `Module.__setattr__` costs more than a small state's whole exchange.
    if type(metric).__setattr__ is Metric.__setattr__ and values.keys() <= attributes.keys():
        attributes.update(values)
    else:
        for name, value in values.items():
            setattr(metric, name, value)


def enter_sync(metric: Metric, merged: dict[str, Any]) -> None:
    """Stock clones the local state first. No merged value shares its storage, so we need not."""
    local = {name: getattr(metric, name) for name in merged if hasattr(metric, name)}
    assign(metric, dict(merged, _cache=local, _is_synced=True))


def leave_sync(metric: Metric) -> None:
    """Put back the local state, if any is saved."""
    if metric._cache is not None:
        assign(metric, dict(metric._cache, _cache=None, _is_synced=False))


def saved_state(metric: Metric) -> dict[str, Any] | None:
    """What `unsync` would put back."""
    return metric._cache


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


class _Exchanging(Metric):
    """Sits just above `Metric`, so that a user's `super()._sync_dist(...)` reaches our exchange."""

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        vars(self)[WRAP_COMPUTE].sync_beneath_override(dist_sync_fn, process_group)

    def update(self, *_: Any, **__: Any) -> None: ...

    def compute(self) -> Any: ...


@functools.cache
def _with_exchange(cls: type[Metric]) -> type[Metric]:
    # The masks of MeanAveragePrecision have already travelled by the time that it gathers them.
    extra = {"_gather_tuple_list": staticmethod(lambda masks, *_, **__: masks), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls, _Exchanging), extra)  # type: ignore[misc, no-any-return]


@contextlib.contextmanager
def exchange_beneath_override(metric: Metric) -> Iterator[Callable[..., None]]:
    """Yield the class's own `_sync_dist`, with our exchange in the place of the stock one."""
    cls = type(metric)
    object.__setattr__(metric, "__class__", _with_exchange(cls))
    try:
        yield functools.partial(cls._sync_dist, metric)
    finally:
        object.__setattr__(metric, "__class__", cls)


def stock_sync_dist(metric: Metric, dist_sync_fn: Callable[..., Any], process_group: Any) -> None:
    Metric._sync_dist(metric, dist_sync_fn, process_group)
