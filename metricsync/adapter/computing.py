"""`compute()` on a bound metric, wrapper or collection: capture, exchange, and compute on the result.

A metric goes through `compute_metric`. A collection or a wrapper first goes through `compute_together`, which
makes one exchange for all its members. Each member's own `compute_metric` then finds its result waiting.

A rank that calls `compute` again with no new data is either idle in this step, or reading again on its own. A
call from the same call site as an earlier sync may be the loop's next step, so it joins the other ranks
unless they have gone past it, which `exchange/rereads.py` decides. Any other call, such as `plot()` on rank
0, reads the cache. That is noted, and the next exchange fails if another rank synced in that very call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar, cast

from metricsync.adapter.bound import BoundMetric, ComputeCall
from metricsync.adapter.syncing import CachedValueStands, as_our_traffic, empty_window
from metricsync.callsite import CallStack, find_call_stack
from metricsync.comm import Channel, run_eagerly
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import SyncError
from metricsync.exchange import fetch_results
from metricsync.matching import Loans, Merged, Request, Result, Snapshot, TrackedMetric, Unchanged, Value
from metricsync.state import shared_draws

_Value = TypeVar("_Value")
Compute = Callable[..., object]
Results = dict[BoundMetric, Result]
_GetResults = Callable[[Channel, Request[TrackedMetric]], Mapping[TrackedMetric, Result]]


def compute_metric(bound: BoundMetric, wrapped_compute: Compute) -> object:
    """`metric.compute()`. `wrapped_compute` is the class's `compute` inside torchmetrics' wrapper.

    The exchange comes first, and leaves its result in `bound.call`. The wrapper then does what it does on
    stock:

    1. It returns the cached value, if the exchange has left one.
    2. It calls `sync()`, in which `syncing.take_result` swaps the merged states in.
    3. It calls the class's `compute`, through `compute_or_replay`.
    4. It calls `unsync()`, which puts this rank's states back, and it caches the value.
    """
    metric, call, outer_call = bound.metric, ComputeCall(), bound.call
    bound.call = call
    try:
        if bound.leaves_sync_to_us():
            _fetch_ahead(bound, call)
        else:
            _prepare_own_sync(bound, call)
        if isinstance(call.result, Merged) and call.result.generator_state is not None:
            with shared_draws(call.result.generator_state):
                value = wrapped_compute()
        else:
            value = wrapped_compute()
    except CachedValueStands as outcome:
        tm.set_cached_value(metric, outcome.value)
        return outcome.value
    finally:
        if call.pretends_update:
            bound.end_pretended_update(call)
        bound.call = outer_call
    return tm.finish_compute(metric, value.value) if type(value) is _Uncopied else value


def _fetch_ahead(bound: BoundMetric, call: ComputeCall) -> None:
    """Give the call its result, unless the cached value will do or there is no other rank.

    A member of a collection holds its result already. Any other metric makes its exchange here.
    """
    result = bound.held_result()
    if result is None and bound.would_sync():
        result = _fetch_one(bound)
    if result is not None:
        call.result = result
        if bound.has_patched_compute:
            call.fingerprint = Snapshot(bound)
        else:
            call.sync_takes_result = not isinstance(result, Unchanged)
    # The wrapper starts by warning if the metric has had no update, which is untrue if another rank's has.
    if bound.history.any_rank_had_data and not bound.updates:
        call.pretends_update = True
        tm.add_to_update_count(bound.metric, 1)


def _fetch_one(bound: BoundMetric) -> Result | None:
    """Exchange one metric as a batch of one. None if it reads its cache, or has no other rank."""
    try:
        result = _fetch_unless_cached([bound]).get(bound)
    except (SyncError, KeyboardInterrupt):
        empty_window(bound)
        raise
    reads_cache = result is None and tm.has_cached_value(bound.metric)
    if reads_cache and bound.history.updates_at_exchange is not None:
        bound.history.note_cached_read(find_call_stack())
    return result


class _Uncopied:
    """Hides a value from torchmetrics' wrapper, which would clone each of its tensors."""

    def __init__(self, value: object) -> None:
        self.value = value


def compute_or_replay(
    bound: BoundMetric, class_compute: Compute, /, *args: object, **kwargs: object
) -> object:
    """What torchmetrics' wrapper calls as the class's `compute`.

    If the metric was computed in shards, the value is known already, and only has to be handed over.
    """
    if (call := bound.call) is None:
        return class_compute(*args, **kwargs)
    value = call.result.replay() if isinstance(call.result, Value) else class_compute(*args, **kwargs)
    return _Uncopied(value) if "computes_copies" in vars(type(bound.metric)) else value


def compute_together(members: list[BoundMetric], compute: Callable[[], _Value]) -> _Value:
    """Run a collection's or a wrapper's `compute`, after one exchange for all its members."""
    with holding(_fetch_unless_cached(members)):
        return compute()


def _fetch_unless_cached(metrics: list[BoundMetric]) -> Results:
    """Exchange the metrics, once for each process group. Those that read their caches get no result."""
    results: Results = {}
    for channel, members in by_channel(metrics):
        call = find_call_stack() if any(bound.metric.compute_with_cache for bound in members) else None
        loans = channel.state(Loans)
        cached = frozenset(bound for bound in members if _reads_cache(bound, call) and bound not in loans)
        if asked := {bound: bound.capture(call) for bound in members if bound not in cached}:
            results |= fetch(channel, Request(asked, cached=cached))
        if call:
            for bound in results.keys() & members:
                bound.history.sync_call_stacks.add(call)
    return results


def _reads_cache(bound: BoundMetric, call: CallStack | None) -> bool:
    """True if there is a cached value, and the metric has never synced at this call site."""
    return tm.has_cached_value(bound.metric) and call not in bound.history.sync_call_stacks


def _prepare_own_sync(bound: BoundMetric, call: ComputeCall) -> None:
    """Nothing can be fetched ahead for a class that syncs in its own way, so only the cache is decided."""
    metric = bound.metric
    if metric.compute_with_cache and metric.distributed_available_fn():
        bound.note_channel(bound.channel())
        if _reads_cache(bound, call_stack := find_call_stack()):
            bound.history.note_cached_read(call_stack)
        else:
            call.stack, call.cached_value = call_stack, tm.cached_value(metric)
            tm.drop_cached_value(metric)  # or the wrapper would return it without syncing
            bound.history.sync_call_stacks.add(call_stack)


def by_channel(metrics: Iterable[BoundMetric]) -> list[tuple[Channel, list[BoundMetric]]]:
    """The metrics that have another rank to sync with, by process group, and ready to be captured."""
    groups: dict[Channel, list[BoundMetric]] = {}
    channels: dict[int, Channel | None] = {}  # so that each process group is looked up once
    for bound in metrics:
        key = id(bound if bound.is_snapshot else bound.metric.process_group)  # a snapshot brings its channel
        if key not in channels:
            channels[key] = bound.channel()
        bound.note_channel(channel := channels[key])
        if channel:
            channel.transport.note_device(bound.metric.device)  # which its states hide under compute_on_cpu
            groups.setdefault(channel, []).append(bound)
    return sorted(groups.items(), key=lambda group: group[0].sort_key)


def fetch(channel: Channel, request: Request[BoundMetric], get: _GetResults = fetch_results) -> Results:
    """Get the results of a request for a `compute`, and drop the cached values that they outdate."""
    results = cast(Results, as_our_traffic(run_eagerly, get, channel, request))
    for bound, result in results.items():
        if not isinstance(result, Unchanged):
            tm.drop_cached_value(bound.metric)
    return results


@contextlib.contextmanager
def holding(results: Mapping[BoundMetric, Result]) -> Iterator[None]:
    """During the block, each metric's `compute` takes its result and needs no exchange.

    The merged states are not swapped in at once, since a collection's compute groups would overwrite them.
    """
    for bound, result in results.items():
        bound.hold(result)
    try:
        yield
    finally:
        for bound in results:
            bound.hold(None)
