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

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import BootStrapper

from metricsync.adapter.bound import BoundMetric, InstanceMethod, Nesting, is_plain_wrapper
from metricsync.adapter.computing import (
    Compute,
    compute_metric,
    compute_or_replay,
    compute_together,
    empty_window,
    sync_states,
)
from metricsync.adapter.fillers import skip_fillers
from metricsync.adapter.own_sync import run_class_sync, sync_dist
from metricsync.adapter.recounts import refusing_recounts
from metricsync.adapter.sync_function import GatherFunction, is_ours
from metricsync.comm import Channel, Group, run_eagerly
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import SyncError, VersionError
from metricsync.matching import Identity, Origin, find_origin, live_metrics
from metricsync.search import is_built_in, metrics_in
from metricsync.sharded import corrected_compute
from metricsync.state import independent_draws

_PICKLE_FORMAT = 2


def bind(bound: BoundMetric) -> MetricAdapter:
    """Put our methods on this one instance, where they shadow its class's."""
    metric, adapter = bound.metric, MetricAdapter(bound)
    methods = {
        "add_state": InstanceMethod(adapter.add_state),
        "sync": InstanceMethod(adapter.sync),
        "reset": InstanceMethod(adapter.reset),
        tm.SYNC_DIST: InstanceMethod(sync_dist, bound),
        tm.STEP_FORWARD: InstanceMethod(adapter.forward_with_step_sync),
    }
    for name in (tm.LOAD_STATES, "merge_state"):
        if hasattr(type(metric), name):
            methods[name] = InstanceMethod(adapter.load, getattr(type(metric), name))
    if type(metric).sync_context is Metric.sync_context:
        methods["sync_context"] = InstanceMethod(_sync_context, metric)
    vars(metric).update(methods, **{tm.WRAP_COMPUTE: adapter})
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

    def __init__(self, bound: BoundMetric) -> None:
        self.bound, self._metric = bound, bound.metric
        self._is_built_in = is_built_in(bound.metric)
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
        if isinstance(self._metric, BootStrapper):
            update = self._metric.update
            vars(self._metric)["update"] = functools.update_wrapper(
                InstanceMethod(_resample_independently, self._metric, update), update
            )
        skip_fillers(self.bound)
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
            self.bound.has_patched_compute = True
        else:
            inner = functools.partial(compute_or_replay, self.bound, corrected_compute(self._metric) or own)
            compute = self._in_stock_wrapper(functools.update_wrapper(inner, own))
        return functools.update_wrapper(functools.partial(self._compute, compute), compute)

    def _compute(self, wrapped_compute: Compute, /, *args: Any, **kwargs: Any) -> Any:
        if not tm.compute_would_sync(self._metric):
            return wrapped_compute(*args, **kwargs)
        if args or kwargs:
            wrapped_compute = functools.partial(wrapped_compute, *args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._compute)(wrapped_compute)
        if not self._is_built_in:
            self.bound.bind_plain_members()
            if self.bound.local is None:
                return refusing_recounts(self.bound, compute_metric, self.bound, wrapped_compute)
        return compute_metric(self.bound, wrapped_compute)

    def add_state(self, name: str, *args: Any, **kwargs: Any) -> None:
        type(self._metric).add_state(self._metric, name, *args, **kwargs)
        self.bound.note_state(name)

    def sync(
        self,
        dist_sync_fn: GatherFunction | None = None,
        process_group: Group = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        metric, bound = self._metric, self.bound
        bound.end_pretended_update()
        if tm.in_forward(metric):  # the reset that `forward` has just made ends no epoch
            bound.history.forget_latest_reset()
        if tm.is_synced(metric) and should_sync:
            raise TorchMetricsUserError("The Metric has already been synced.")
        try:
            if bound.overrides_sync or not is_ours(dist_sync_fn):
                run_eagerly(
                    run_class_sync, bound, dist_sync_fn, process_group, should_sync, distributed_available
                )
            elif should_sync and (distributed_available or metric.distributed_available_fn or bool)():
                run_eagerly(sync_states, bound, process_group)
        except (SyncError, KeyboardInterrupt) as error:
            if self._step_errors is not None:
                self._step_errors.append(error)
                return
            empty_window(bound)
            raise

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self.bound.history.note_reset(self._metric.update_count)
        self.bound.item_copies = {}
        return type(self._metric).reset(self._metric, *args, **kwargs)

    def load(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the methods that bring data without an update."""
        before = self.bound.values()
        result = method(self._metric, *args, **kwargs)
        if any(map(operator.is_not, before, self.bound.values())):
            self.bound.history.note_load()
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
        bound = self.bound
        collection = memo.get(id(bound.collection())) if bound.collection else None
        group = self._metric.process_group
        memo[id(group)] = group  # a process group cannot be copied, so the copy shares it
        return _Placeholder(
            bound.identity,
            bound.nesting,
            bound.local,
            keeps_identity=False,
            collection=collection,
            cached_on=bound.cached_on,
        )

    def __reduce__(self) -> tuple[object, ...]:
        identity = self.bound.identity
        position = identity.ordinal, identity.ordinal, 1  # the format has two fields that are no longer read
        fields = *identity.origin, identity.path, identity.cls, *position, self.bound.nesting.value
        return restore, (_PICKLE_FORMAT, *fields, self.bound.local)


def _resample_independently(
    bootstrap: BootStrapper, update: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    with independent_draws(metrics_in(bootstrap.metrics[0])[-1]):  # a wrapper's members come after it
        update(*args, **kwargs)


@dataclass
class _Placeholder:
    """Stands for the adapter in a pickled or copied metric. `__setstate__` calls it, which binds the copy."""

    identity: Identity
    nesting: Nesting
    local: tuple[str, ...] | None
    keeps_identity: bool
    collection: MetricCollection | None = None
    cached_on: weakref.ref[Channel] | None = None

    def __call__(self, compute: MethodType) -> Compute:
        metric = compute.__self__
        assert isinstance(metric, Metric)
        for name in tm.SHADOWED:
            if type(vars(metric).get(name)) is tuple:  # what an `InstanceMethod` has left
                del vars(metric)[name]
        adapter, identity = bind(BoundMetric(metric, self.nesting)), self.identity
        if not (self.keeps_identity and live_metrics.add_as(adapter.bound, identity)):
            origin = find_origin()._replace(name=identity.origin.name)
            live_metrics.add(adapter.bound, origin, identity.path, identity.cls)
            adapter.bound.has_inherited_path = True
        adapter.bound.keep_local(self.local)
        adapter.bound.cached_on = self.cached_on
        if self.collection is not None:
            adapter.bound.collection = weakref.ref(self.collection)
        unshare(metric)
        return adapter(compute)


def restore(version: int, *fields: Any) -> _Placeholder:
    """Unpickles an adapter."""
    if version > _PICKLE_FORMAT:
        raise VersionError(
            f"This metric was pickled by a newer metricsync (format {version}). Upgrade metricsync."
        )
    name, frames, place, path, cls, ordinal, _, _, nesting = fields[:9]
    local = fields[9] if version >= 2 else None
    identity = Identity(Origin(name, frames, place), path, cls, ordinal)
    return _Placeholder(identity, Nesting(nesting), local, keeps_identity=True)


restore.__module__ = "metricsync.binding"  # the path that pickles store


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
            tm.unsync(metric)
