"""Takes over one Metric instance's sync, and follows it through copies and pickles."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from metricsync import identity
from metricsync.batch import compute_together, is_plain_wrapper
from metricsync.errors import SyncError, VersionError
from metricsync.exchange import eagerly
from metricsync.identity import Identity, Origin, Run, find_origin
from metricsync.participant import WINDOWED, Participant
from metricsync.private import torchmetrics_names as tm
from metricsync.replay import replaying
from metricsync.sync_fn import dist_sync_fn

_FORMAT = 1


class _Shadow(functools.partial):  # type: ignore[type-arg]
    """A method of one instance. A copy gets a placeholder, which binding the copy replaces."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class _SyncContext(contextlib.ContextDecorator):
    """Unlike stock's, it unsyncs after an error too, or the next update would add to everyone's data."""

    def __init__(
        self,
        metric: Metric,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        should_unsync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        self._metric, self._should_unsync = metric, should_unsync
        self._arguments = dist_sync_fn, process_group, should_sync, distributed_available

    def __enter__(self) -> None:
        self._metric.sync(*self._arguments)

    def __exit__(self, *_: object) -> None:
        self._metric.unsync(self._should_unsync and tm.is_synced(self._metric))


def bind(metric: Metric, origin: Origin, path: tuple[str, ...], nesting: str) -> Binding:
    binding = Binding(metric, nesting)
    identity.register.enrol(binding, origin, path, type(metric).__qualname__)
    return binding


def unshare(metric: Metric) -> None:
    """Spawning puts CPU tensors in shared memory, where every rank would add into the same one."""
    for name in tm.defaults(metric):
        value = getattr(metric, name)
        if isinstance(value, Tensor) and value.is_cpu and not value.is_sparse and value.is_shared():
            setattr(metric, name, value.clone())


class Binding(Participant):
    """Lives in the metric, as the method that torchmetrics calls on every new or restored instance."""

    def __init__(self, metric: Metric, nesting: str) -> None:
        tm.verify()
        super().__init__(metric, nesting)
        self._step_errors: list[SyncError] | None = None
        self._gathers: Callable[..., Any] | None = None
        shadows: dict[str, Callable[..., Any]] = {
            "sync": self._sync,
            "reset": self._reset,
            tm.SYNC_DIST: self._sync_dist,
            tm.STEP_FORWARD: self._step_forward,
        }
        if type(metric).unsync is Metric.unsync:
            shadows["unsync"] = self._unsync
        vars(metric).update({name: _Shadow(method) for name, method in shadows.items()})
        if type(metric).sync_context is Metric.sync_context:
            vars(metric)["sync_context"] = _Shadow(_SyncContext, metric)
        vars(metric)[tm.WRAP_COMPUTE] = self

    def __call__(self, compute: Any) -> Any:
        if compute.__self__ is not self.metric:  # copy.copy hands the copy this very object
            return _Stored(self.identity, self.nesting, keep=False)(compute)
        return self.around(getattr(type(self.metric), tm.WRAP_COMPUTE)(self.metric, compute))

    def around(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of `compute`, which torchmetrics has wrapped."""
        if not is_plain_wrapper(self.metric):
            return replaying(self, compute)
        return functools.update_wrapper(functools.partial(compute_together, self.metric, compute), compute)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Stored:
        copied = memo.get(id(self.collection())) if self.collection else None
        return _Stored(self.identity, self.nesting, keep=False, collection=copied)

    def __reduce__(self) -> tuple[Any, ...]:
        found = self.identity
        fields = (*found.origin, found.path, found.cls, found.ordinal, found.run.start, found.run.length)
        return restore, (_FORMAT, *fields, self.nesting)

    def _reset(self, *args: Any, **kwargs: Any) -> Any:
        self.epochs.note_reset(self.metric.update_count)
        return type(self.metric).reset(self.metric, *args, **kwargs)

    def _step_forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = getattr(type(self.metric), tm.STEP_FORWARD)
        if not self.metric.dist_sync_on_step:
            return forward(self.metric, *args, **kwargs)
        # The running total is in a local variable of `forward`, so let it finish before raising.
        errors = self._step_errors = []
        try:
            value = forward(self.metric, *args, **kwargs)
        finally:
            self._step_errors = None
        if errors:
            raise errors.pop()
        return value

    def _unsync(self, should_unsync: bool = True) -> None:
        metric = self.metric
        if should_unsync and tm.is_synced(metric) and tm.saved_state(metric) is not None:
            tm.leave_sync(metric)
        elif should_unsync:
            Metric.unsync(metric)  # raises

    def _sync(
        self,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        metric = self.metric
        if tm.in_forward(metric):  # the reset that `forward` has just made ends no epoch
            self.epochs.forget_reset()
        if tm.is_synced(metric) and should_sync:
            raise TorchMetricsUserError("The Metric has already been synced.")
        try:
            if self.overrides_sync or not self._is_ours(dist_sync_fn):
                eagerly(self._class_sync, dist_sync_fn, process_group, should_sync, distributed_available)
            elif should_sync and (distributed_available or metric.distributed_available_fn or bool)():
                eagerly(self._enter_sync, process_group)
        except SyncError as error:
            if self._step_errors is not None:
                self._step_errors.append(error)
                return
            if self.nesting == WINDOWED:  # Running would pour its window in again on top
                type(metric).reset(metric)
            raise

    def _class_sync(self, dist_sync_fn: Any, process_group: Any, should_sync: bool, available: Any) -> None:
        metric = self.metric
        stale = tm.saved_state(metric)
        try:
            type(metric).sync(
                metric,
                dist_sync_fn=dist_sync_fn,
                process_group=process_group,
                should_sync=should_sync,
                distributed_available=available,
            )
        except Exception:
            if tm.saved_state(metric) is not stale:
                tm.leave_sync(metric)
            raise

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        metric = self.metric
        if not self._is_ours(dist_sync_fn):
            getattr(type(metric), tm.SYNC_DIST)(metric, dist_sync_fn, process_group=process_group)
        elif not tm.has_own_sync_dist(type(metric)):
            tm.assign(self.metric, self._merged_on(process_group))
        else:
            self._gathers = self._checked_gather()
            with tm.exchange_beneath_override(metric) as override:
                override(self._gathers, process_group=process_group)

    def beneath_override(self, dist_sync_fn: Any, process_group: Any) -> None:
        """Stands in for the stock sync when a class's own calls `super()`."""
        if self._is_ours(dist_sync_fn):
            tm.assign(self.metric, self._merged_on(process_group))
        else:
            tm.stock_sync_dist(self.metric, dist_sync_fn, process_group)

    def _checked_gather(self) -> Callable[..., Any]:
        """`dist_sync_fn` for a class's own sync. Gathers are anonymous, so ranks first meet on the metric."""
        met: list[Any] = []

        def gather(result: Any, group: Any = None) -> Any:
            if not met:
                self.meet(group)
                met.append(group)
            return dist_sync_fn(result, group)

        return gather

    def _is_ours(self, function: Any) -> bool:
        return function is dist_sync_fn or function in (None, tm.stock_gather, self._gathers)

    def _merged_on(self, process_group: Any) -> dict[str, Any]:
        return self.merged(self.metric.process_group if process_group is None else process_group)

    def _enter_sync(self, process_group: Any) -> None:
        tm.enter_sync(self.metric, self._merged_on(process_group))


class _Stored:
    """A binding on its way into a copy. The copy's `__setstate__` calls it, and so is bound."""

    def __init__(self, stored: Identity, nesting: str, keep: bool, collection: Any = None) -> None:
        self._identity, self._nesting, self._keep, self._collection = stored, nesting, keep, collection

    def __call__(self, compute: Any) -> Any:
        stored, binding = self._identity, Binding(compute.__self__, self._nesting)
        if not (self._keep and identity.register.readmit(binding, stored)):
            origin = find_origin()._replace(name=stored.origin.name)
            identity.register.enrol(binding, origin, stored.path, stored.cls)
        if self._collection is not None:
            binding.collection = weakref.ref(self._collection)
        unshare(binding.metric)
        return binding(compute)


def restore(version: int, *fields: Any) -> _Stored:
    """Pickles name this function."""
    if version != _FORMAT:
        raise VersionError(
            f"This metric was pickled by a newer metricsync (format {version}). Upgrade metricsync."
        )
    name, frames, place, path, cls, ordinal, start, length, nesting = fields
    return _Stored(
        Identity(Origin(name, frames, place), path, cls, ordinal, Run(start, length)), nesting, keep=True
    )
