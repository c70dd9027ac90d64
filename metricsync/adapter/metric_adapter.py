"""Takes over one Metric instance's sync, and follows it through copies and pickles."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from metricsync.adapter.batch import is_plain_wrapper
from metricsync.adapter.caching import following_cache_rule
from metricsync.adapter.computing import Compute, compute_metric, compute_together, empty_window
from metricsync.adapter.overrides import GatherFunction, is_ours, run_class_sync, sync_dist
from metricsync.adapter.syncing import enter_sync, merged_states
from metricsync.comm import Group, run_eagerly, start_responder
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import SyncError, VersionError
from metricsync.matching import (
    CreationRun,
    Identity,
    Nesting,
    Origin,
    TrackedMetric,
    find_origin,
    live_metrics,
)
from metricsync.sharded import corrected_compute

_PICKLE_FORMAT = 2


def bind(metric: Metric, nesting: Nesting) -> MetricAdapter:
    """Put our methods on this one instance, where they shadow its class's."""
    tm.verify()
    adapter = MetricAdapter(TrackedMetric(metric, nesting))
    methods = {
        "sync": _InstanceMethod(adapter.sync),
        "reset": _InstanceMethod(adapter.reset),
        tm.SYNC_DIST: _InstanceMethod(sync_dist, adapter.tracked),
        tm.STEP_FORWARD: _InstanceMethod(adapter.forward_with_step_sync),
    }
    for name in (tm.LOAD_STATES, "merge_state"):
        if hasattr(type(metric), name):
            methods[name] = _InstanceMethod(adapter.load, getattr(type(metric), name))
    if type(metric).sync_context is Metric.sync_context:
        methods["sync_context"] = _InstanceMethod(_sync_context, metric)
    vars(metric).update(methods, **{tm.WRAP_COMPUTE: adapter})
    start_responder()
    return adapter


def unshare(metric: Metric) -> None:
    """Spawning puts CPU tensors in shared memory, where every rank would add into the same one."""
    for name in tm.defaults(metric):
        value = getattr(metric, name)
        if isinstance(value, Tensor) and value.is_cpu and not value.is_sparse and value.is_shared():
            setattr(metric, name, value.clone())


class MetricAdapter:
    """Our methods for one metric.

    It is stored on the metric as `_wrap_compute`, which torchmetrics calls with the bound `compute` from both
    `__init__` and `__setstate__`. That is how copies and unpickled metrics come to be bound.
    """

    def __init__(self, tracked: TrackedMetric) -> None:
        self.tracked, self._metric = tracked, tracked.metric
        self._step_errors: list[BaseException] | None = None  # a list while `forward` must not be interrupted

    def __call__(self, compute: MethodType) -> Compute:
        if compute.__self__ is not self._metric:  # copy.copy hands the copy this very object
            return self.__deepcopy__({})(compute)
        return self.around(self._in_stock_wrapper(compute))

    def _in_stock_wrapper(self, compute: Compute) -> Compute:
        wrapped: Compute = getattr(type(self._metric), tm.WRAP_COMPUTE)(self._metric, compute)
        return wrapped

    def around(self, compute: Compute) -> Compute:
        """What to call in place of `compute`, which torchmetrics has wrapped."""
        if is_plain_wrapper(self._metric):
            return functools.update_wrapper(
                functools.partial(compute_together, self._metric, compute), compute
            )
        own = getattr(compute, "__wrapped__", None)
        if (
            own is None
            or getattr(own, "__self__", None) is not self._metric
            or not tm.has_stock_wrapper(self._metric)
        ):
            self.tracked.has_patched_compute, own = True, compute
        elif corrected := corrected_compute(self._metric):
            own = functools.update_wrapper(corrected, own)
            compute = self._in_stock_wrapper(own)
        return functools.update_wrapper(functools.partial(self._compute, own, compute), compute)

    def _compute(self, own: Compute, stock: Compute, /, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self._metric)
        is_still_ours = (
            type(attributes.get("sync")) is type(attributes.get("sync_context")) is _InstanceMethod
        )
        if self.tracked.overrides_sync or not (is_still_ours and is_ours(attributes.get("dist_sync_fn"))):
            with following_cache_rule(self.tracked):
                return stock(*args, **kwargs)
        return compute_metric(
            self.tracked, functools.partial(own, *args, **kwargs), functools.partial(stock, *args, **kwargs)
        )

    def sync(
        self,
        dist_sync_fn: GatherFunction | None = None,
        process_group: Group = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        metric, tracked = self._metric, self.tracked
        if tm.in_forward(metric):  # the reset that `forward` has just made ends no epoch
            tracked.history.forget_latest_reset()
        if tm.is_synced(metric) and should_sync:
            raise TorchMetricsUserError("The Metric has already been synced.")
        try:
            if tracked.overrides_sync or not is_ours(dist_sync_fn):
                run_eagerly(
                    run_class_sync, tracked, dist_sync_fn, process_group, should_sync, distributed_available
                )
            elif should_sync and (distributed_available or metric.distributed_available_fn or bool)():
                enter_sync(tracked, run_eagerly(merged_states, tracked, process_group))
        except (SyncError, KeyboardInterrupt) as error:
            if self._step_errors is not None:
                self._step_errors.append(error)
                return
            empty_window(tracked)
            raise

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self.tracked.history.note_reset(self._metric.update_count)
        return type(self._metric).reset(self._metric, *args, **kwargs)

    def load(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the methods that bring data without an update."""
        before = self.tracked.reader.values()
        result = method(self._metric, *args, **kwargs)
        if any(map(operator.is_not, before, self.tracked.reader.values())):
            self.tracked.history.note_load()
        return result

    def forward_with_step_sync(self, *args: Any, **kwargs: Any) -> Any:
        forward = getattr(type(self._metric), tm.STEP_FORWARD)
        if not self._metric.dist_sync_on_step:
            return forward(self._metric, *args, **kwargs)
        # The running total is in a local variable of `forward`, so let it finish before raising.
        errors = self._step_errors = []
        try:
            value = forward(self._metric, *args, **kwargs)
        finally:
            self._step_errors = None
        if errors:
            raise errors.pop()
        return value

    def __deepcopy__(self, memo: dict[int, Any]) -> _Placeholder:
        tracked = self.tracked
        collection = memo.get(id(tracked.collection())) if tracked.collection else None
        group = self._metric.process_group
        memo[id(group)] = group  # a process group cannot be copied, so the copy shares it
        return _Placeholder(
            tracked.identity,
            tracked.nesting,
            tracked.reader.local,
            keeps_identity=False,
            collection=collection,
        )

    def __reduce__(self) -> tuple[object, ...]:
        identity = self.tracked.identity
        position = identity.ordinal, identity.run.start, identity.run.length
        fields = *identity.origin, identity.path, identity.cls, *position, self.tracked.nesting.value
        return restore, (_PICKLE_FORMAT, *fields, self.tracked.reader.local)


@dataclass
class _Placeholder:
    """Stands for the adapter in a pickled or copied metric. `__setstate__` calls it, which binds the copy."""

    identity: Identity
    nesting: Nesting
    local: tuple[str, ...] | None
    keeps_identity: bool
    collection: MetricCollection | None = None

    def __call__(self, compute: MethodType) -> Compute:
        metric = compute.__self__
        assert isinstance(metric, Metric)
        if vars(metric).get("unsync") == ():  # format 1 has a placeholder for a method of ours there
            del vars(metric)["unsync"]
        adapter, identity = bind(metric, self.nesting), self.identity
        if not (self.keeps_identity and live_metrics.add_unpickled(adapter.tracked, identity)):
            origin = find_origin()._replace(name=identity.origin.name)
            live_metrics.add(adapter.tracked, origin, identity.path, identity.cls)
            adapter.tracked.has_inherited_path = True
        adapter.tracked.reader.keep_local(self.local)
        if self.collection is not None:
            adapter.tracked.collection = weakref.ref(self.collection)
        unshare(metric)
        return adapter(compute)


def restore(version: int, *fields: Any) -> _Placeholder:
    """Unpickles an adapter."""
    if version > _PICKLE_FORMAT:
        raise VersionError(
            f"This metric was pickled by a newer metricsync (format {version}). Upgrade metricsync."
        )
    name, frames, place, path, cls, ordinal, start, length, nesting = fields[:9]
    local = fields[9] if version >= 2 else None
    identity = Identity(Origin(name, frames, place), path, cls, ordinal, CreationRun(start, length))
    return _Placeholder(identity, Nesting(nesting), local, keeps_identity=True)


restore.__module__ = "metricsync.binding"  # the path that pickles store


class _InstanceMethod(functools.partial[Any]):
    """A method of one instance. A copy holds an empty tuple in its place until it is bound."""

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()


@contextlib.contextmanager
def _sync_context(
    metric: Metric,
    dist_sync_fn: GatherFunction | None = None,
    process_group: Group = None,
    should_sync: bool = True,
    should_unsync: bool = True,
    distributed_available: Callable[[], bool] | None = None,
) -> Iterator[None]:
    """Unlike stock's, it unsyncs after an error too, or the next update would add to everyone's data."""
    metric.sync(dist_sync_fn, process_group, should_sync, distributed_available)
    try:
        yield
    finally:
        if should_unsync and tm.is_synced(metric):
            metric.unsync()
