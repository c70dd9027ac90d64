"""`compute` on a bound metric, wrapper or collection: capture, exchange, and compute on the result.

A rank that calls `compute` again with no new data is either idle in this step, or reading again on its own.
A call from the very place of an earlier sync may be the loop's next step, so it joins the other ranks unless
they have gone past it, which `exchange/rereads.py` decides. Any other call, such as `plot()` on rank 0, reads
the cache. That is noted, and the next exchange fails if another rank synced in that very call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torchmetrics.wrappers import Running

from metricsync.adapter.bound import BoundMetric, ComputeCall, Nesting
from metricsync.adapter.recounts import note_gathered_items, our_own_traffic
from metricsync.callsite import CallStack, find_call_stack, stack
from metricsync.comm import Channel, Group, channel_for, run_eagerly
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import OrderError, SyncError
from metricsync.exchange import fetch_results, merge_alone
from metricsync.matching import Captured, Loans, Merged, Purpose, Request, Result, Snapshot, Unchanged, Value
from metricsync.search import is_built_in
from metricsync.state import Cat, shared_draws

_Value = TypeVar("_Value")
Compute = Callable[..., Any]
Results = dict[BoundMetric, Result]


def compute_metric(bound: BoundMetric, wrapped_compute: Compute) -> Any:
    """`metric.compute()`. `wrapped_compute` is the class's `compute` inside torchmetrics' wrapper.

    The wrapper returns the cached value if there is one. Otherwise it calls `sync()`, which reaches
    `sync_states` below, then the class's `compute` through `compute_or_replay`, and then `unsync()`.
    """
    metric, call, outer_call = bound.metric, ComputeCall(), bound.call
    bound.call = call
    try:
        if bound.leaves_sync_to_us():
            _fetch_ahead(bound, call)
        else:
            _prepare_own_sync(bound, call)
        with shared_draws(call.result.generator_state if isinstance(call.result, Merged) else None):
            value = wrapped_compute()
    except _CachedValueStands as outcome:
        tm.set_cached_value(metric, outcome.value)
        return outcome.value
    finally:
        bound.end_pretended_update()
        bound.call = outer_call
    return tm.finish_compute(metric, value.value) if type(value) is _Uncopied else value


def _fetch_ahead(bound: BoundMetric, call: ComputeCall) -> None:
    """Give the call its result, unless the cached value will do or there is no other rank."""
    metric, call.result = bound.metric, bound.held_result()
    if call.result is None and bound.would_sync():
        try:
            call.result = _fetch_unless_cached([bound]).get(bound)  # one metric is a batch of one
        except (SyncError, KeyboardInterrupt):
            empty_window(bound)
            raise
        if (
            call.result is None
            and tm.has_cached_value(metric)
            and bound.history.updates_at_exchange is not None
        ):
            bound.history.note_cached_read(find_call_stack())
    if call.result is not None and bound.has_patched_compute:
        call.snapshot = Snapshot(bound)
    # The wrapper starts by warning if the metric has had no update, which is untrue if another rank's has.
    if bound.history.any_rank_had_data and not bound.updates:
        call.pretends_update = True
        tm.add_to_update_count(metric, 1)


class _CachedValueStands(BaseException):
    """Leaves a class's own sync once its exchange has shown that the cached value still holds."""

    def __init__(self, value: object) -> None:
        self.value = value


class _Uncopied:
    """Hides a value from torchmetrics' wrapper, which would clone each of its tensors."""

    def __init__(self, value: object) -> None:
        self.value = value


def compute_or_replay(bound: BoundMetric, class_compute: Compute, /, *args: Any, **kwargs: Any) -> Any:
    """What torchmetrics' wrapper calls as the class's `compute`. Shards may have given the value already."""
    if (call := bound.call) is None:
        return class_compute(*args, **kwargs)
    value = call.result.replay() if isinstance(call.result, Value) else class_compute(*args, **kwargs)
    return _Uncopied(value) if "computes_copies" in vars(type(bound.metric)) else value


def compute_together(members: list[BoundMetric], compute: Callable[[], _Value]) -> _Value:
    """Run a collection's or a wrapper's `compute`, after one exchange for all its members."""
    with holding(_fetch_unless_cached(members)):
        return compute()


def _fetch_unless_cached(metrics: list[BoundMetric]) -> Results:
    """The results of those that may not answer this call from their caches."""
    results: Results = {}
    for channel, members in by_channel(metrics):
        call = find_call_stack() if any(bound.metric.compute_with_cache for bound in members) else None
        loans = channel.state(Loans)
        cached = frozenset(bound for bound in members if bound not in loans and _reads_cache(bound, call))
        if asked := {bound: bound.capture(call) for bound in members if bound not in cached}:
            results |= fetch(channel, Request(asked, cached=cached))
        for bound in members:
            if call and bound in results:
                bound.history.sync_places.add(call)
    return results


def _reads_cache(bound: BoundMetric, call: CallStack | None) -> bool:
    return tm.has_cached_value(bound.metric) and call not in bound.history.sync_places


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
            bound.history.sync_places.add(call_stack)


def fetch_for_sync(bound: BoundMetric, channel: Channel, captured: Captured) -> Result:
    """Exchange one metric from inside its `sync`. Only a call's first exchange can keep the cached value."""
    cached_value = None
    if call := bound.call:
        cached_value, call.cached_value = call.cached_value, None
    captured = captured._replace(has_cached_value=cached_value is not None)
    result = fetch_results(channel, Request({bound: captured}, purpose_of(bound)))[bound]
    if isinstance(result, Unchanged) and cached_value is not None:
        raise _CachedValueStands(cached_value)
    return result


def by_channel(metrics: Iterable[BoundMetric]) -> list[tuple[Channel, list[BoundMetric]]]:
    """The metrics that have another rank to sync with, by process group, and ready to be captured."""
    groups: dict[Channel, list[BoundMetric]] = {}
    for bound in metrics:
        bound.note_channel(channel := bound.channel())
        if channel:
            channel.transport.note_device(bound.metric.device)  # which its states hide under compute_on_cpu
            groups.setdefault(channel, []).append(bound)
    return sorted(groups.items(), key=lambda group: group[0].sort_key)


def fetch(
    channel: Channel, request: Request[BoundMetric], get: Callable[..., Any] = fetch_results
) -> Results:
    """Get the results of a request for a `compute`, and drop the cached values that they outdate."""
    with our_own_traffic():
        results: Results = run_eagerly(get, channel, request)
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


def sync_states(bound: BoundMetric, group: Group) -> None:
    """`metric.sync()`: put all ranks' states in the place of this rank's."""
    metric, call = bound.metric, bound.call
    is_built_in_compute = call is not None and is_built_in(metric)
    if call and isinstance(call.result, Value):  # it was computed in shards, and needs no states
        return
    if call and is_built_in_compute and call.result is None and bound.channel() is None:  # no other rank
        return
    enter_sync(bound, merge_for_sync(bound, group))
    if not is_built_in_compute:
        fill_empty_cat_states(bound, bound.layout.reductions)


def fill_empty_cat_states(bound: BoundMetric, names: Iterable[str]) -> None:
    """Stock's sync turns a cat state that is empty on every rank into an empty tensor.

    Users' code may rely on that. A built-in `compute` is left with the list, so that it does what it would in
    one process.
    """
    metric, reductions = bound.metric, bound.layout.reductions
    for name in names:
        if (
            isinstance(reductions[name], Cat)
            and isinstance(value := getattr(metric, name), list)
            and not value
        ):
            setattr(metric, name, torch.empty(0, dtype=metric.dtype, device=metric.device))


def merge_for_sync(bound: BoundMetric, group: Group, withheld: frozenset[str] = frozenset()) -> Merged:
    """A `group` of None stands for the metric's own. The list states in `withheld` are sent as empty."""
    if not bound.layout.reductions:
        return Merged(dict)
    is_own_group = group is None or group is bound.metric.process_group
    if is_own_group and isinstance(result := bound.result_for_sync(), Merged):
        return result
    if channel := bound.channel() if is_own_group else channel_for(group):
        channel.transport.note_device(bound.metric.device)
    captured = bound.capture_states()
    if channel is None:
        return merge_alone(captured)
    if is_own_group:
        bound.note_channel(channel)
    values = [
        [] if name in withheld else value for name, value in zip(bound.layout.reductions, captured.values)
    ]
    with our_own_traffic():
        result = fetch_for_sync(bound, channel, captured._replace(values=values))
    if isinstance(result, Merged):
        return result
    raise OrderError(
        f"{bound.identity.label} was computed in shards for another rank's compute(), so sync() has no "
        "states to give. Make the same call on every rank, or use "
        "metricsync.configure(shard_above=math.inf)."
    )


def purpose_of(bound: BoundMetric) -> Purpose:
    return Purpose.STEP if tm.in_forward(bound.metric) else Purpose.TOTAL


def enter_sync(bound: BoundMetric, merged: Merged) -> None:
    """Swap the merged states in. An idle rank counts as updated meanwhile, if any rank has data."""
    states = merged.states()
    if len(merged.window_updates) > 1:
        _warn_if_windows_overflow(bound, sum(merged.window_updates))
    if merged.plain_states:
        note_gathered_items(bound, merged.plain_states)
    lacks_updates = bound.history.any_rank_had_data and not bound.updates
    tm.enter_sync(bound.metric, states | tm.UPDATED if lacks_updates else states)


def _warn_if_windows_overflow(bound: BoundMetric, updates: int) -> None:
    # The parent is found on the stack, because a copy or a pickle of the child does not know it.
    callers = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "compute")
    running = next((caller for caller in callers if isinstance(caller, Running)), None)
    if running is None or updates > running.window:
        bound.warn_once(
            "may differ from its value in one process: Running keeps each rank's own last batches, which "
            "have no common order."
        )


def empty_window(bound: BoundMetric) -> None:
    """After a failed sync, Running would pour its window into its child again, on top of the last time."""
    if bound.nesting is Nesting.WINDOWED:
        type(bound.metric).reset(bound.metric)
