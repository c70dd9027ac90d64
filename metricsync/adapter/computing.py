"""`compute` on a bound metric, wrapper or collection: capture, exchange, and compute on the result.

A rank that calls `compute` again with no new data is either idle in this step, or reading again on its own.
A call from the very place of an earlier sync is the loop's next step, and joins the other ranks. Any other
call, such as `plot()` on rank 0, reads the cache. That is noted, and the next exchange fails if another rank
synced in that very call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

from metricsync.adapter.bound import BoundMetric, Nesting, members_to_prefetch
from metricsync.adapter.recounts import note_gathered_items, our_own_traffic
from metricsync.callsite import CallStack, find_call_stack, stack
from metricsync.comm import Channel, Group, channel_for, run_eagerly
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children
from metricsync.errors import OrderError, SyncError
from metricsync.exchange import fetch_results, merge_alone
from metricsync.matching import Loans, Merged, Purpose, Request, Result, Unchanged, Value
from metricsync.search import is_built_in
from metricsync.state import Cat, shared_draws

Compute = Callable[..., Any]
Results = dict[BoundMetric, Result]


def compute_metric(bound: BoundMetric, own_compute: Compute, stock_compute: Compute) -> Any:
    """`own_compute` is the class's method. `stock_compute` is the same inside torchmetrics' wrapper."""
    metric = bound.metric
    if (result := bound.held_result()) is None:  # else it was exchanged together with others
        if not bound.would_sync():
            return stock_compute()
        try:
            result = _fetch_unless_cached([bound]).get(bound)
        except (SyncError, KeyboardInterrupt):
            empty_window(bound)
            raise
    if tm.has_cached_value(metric):
        if result is None and bound.history.updates_at_exchange is not None:
            bound.history.note_cached_read(find_call_stack())
        # Stock's wrapper returns the cached value too, but first warns a rank that has had no update.
        return tm.cached_value(metric) if bound.history.any_rank_had_data else stock_compute()

    with shared_draws(result.generator_state if isinstance(result, Merged) else None):
        return _compute_from(result, bound, own_compute, stock_compute)


def _compute_from(
    result: Result | None, bound: BoundMetric, own_compute: Compute, stock_compute: Compute
) -> Any:
    metric = bound.metric
    match result:
        case Value(replay):
            return tm.finish_compute(metric, replay())
        case Merged() if bound.has_patched_compute or not (bound.updates or bound.history.any_rank_had_data):
            # The wrapper has more to do: the user's own code, or stock's warning that there was no update.
            with contextlib.nullcontext() if bound.held_result() else holding({bound: result}):
                return stock_compute()
        case Merged():
            enter_sync(bound, result)
            try:
                value = own_compute()
            finally:
                tm.leave_sync(metric)
            return tm.finish_compute(metric, value)
        # There is no other rank. Only a user's class may rely on the form that a sync gives its states.
        case None if is_built_in(metric) and bound.updates and not bound.has_patched_compute:
            return tm.finish_compute(metric, own_compute())
        case _:
            return stock_compute()


def compute_together(container: nn.Module, compute: Compute, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a collection's or a wrapper's members, after one exchange for them all."""
    with holding(_fetch_unless_cached(members_to_prefetch(container))):
        return compute(*args, **kwargs)


def compute_collection(collection: MetricCollection, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapped collection's `compute`. A subclass's own code runs first, since it may update the members."""
    if len(children(collection)) < 2:  # one member makes one exchange by itself
        return type(collection).compute(collection, *args, **kwargs)
    compute_members = getattr(collection, tm.COMPUTE_MEMBERS)

    def batched(method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "compute":
            return compute_members(method, *args, **kwargs)
        return compute_together(collection, compute_members, method)

    vars(collection)[tm.COMPUTE_MEMBERS] = batched
    try:
        return type(collection).compute(collection, *args, **kwargs)
    finally:
        vars(collection).pop(tm.COMPUTE_MEMBERS, None)


compute_collection.__module__ = "metricsync.batch"  # the path that pickles store


def _fetch_unless_cached(metrics: list[BoundMetric]) -> Results:
    """The results of those that may not answer this call from their caches."""
    results: Results = {}
    for channel, members in by_channel(metrics):
        call = find_call_stack() if any(bound.metric.compute_with_cache for bound in members) else None
        loans = channel.state(Loans)
        cached = frozenset(bound for bound in members if bound not in loans and _reads_cache(bound, call))
        if asked := {bound: bound.capture(call) for bound in members if bound not in cached}:
            results |= fetch(channel, Request(asked, cached=cached))  # type: ignore[arg-type]
        for bound in members:
            if call and bound in results:
                bound.history.sync_places.add(call)
    return results


def _reads_cache(bound: BoundMetric, call: CallStack | None) -> bool:
    return tm.has_cached_value(bound.metric) and call not in bound.history.sync_places


@contextlib.contextmanager
def following_cache_rule(bound: BoundMetric) -> Iterator[None]:
    """For a `compute` that syncs inside torchmetrics' wrapper. Drops the cached value if it must sync."""
    metric = bound.metric
    if metric.compute_with_cache and tm.compute_would_sync(metric) and metric.distributed_available_fn():
        bound.note_channel(bound.channel())
        if _reads_cache(bound, call := find_call_stack()):
            bound.history.note_cached_read(call)
        else:
            tm.drop_cached_value(metric)
            bound.history.sync_places.add(call)
            bound.running_call = call
    try:
        yield
    finally:
        bound.running_call = None


def by_channel(metrics: Iterable[BoundMetric]) -> list[tuple[Channel, list[BoundMetric]]]:
    """The metrics that have another rank to sync with, by process group, and ready to be captured."""
    groups: dict[Channel, list[BoundMetric]] = {}
    for bound in metrics:
        bound.note_channel(channel := bound.channel())
        if channel:
            _prepare(bound, channel)
            groups.setdefault(channel, []).append(bound)
    # Groups in one order on all ranks, or two ranks could each wait for the other on a different one.
    return sorted(groups.items(), key=lambda group: group[0].info.ranks)


def _prepare(bound: BoundMetric, channel: Channel) -> None:
    bound.settle_identities()
    channel.info.note_device(bound.metric.device)  # which its states do not show, under compute_on_cpu


def fetch(channel: Channel, request: Request, get: Callable[..., Any] = fetch_results) -> Results:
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


def sync_states(bound: BoundMetric, group: Group, for_compute: bool) -> None:
    """What `sync()` does.

    A cat state that is empty on every rank stays a list for `compute`, as in one process. Any other caller
    gets one tensor, as on stock.
    """
    enter_sync(bound, merge_for_sync(bound, group))
    if for_compute:
        return
    metric = bound.metric
    for name, reduction in bound.layout.reductions.items():
        if isinstance(reduction, Cat) and isinstance(value := getattr(metric, name), list) and not value:
            setattr(metric, name, torch.empty(0, dtype=metric.dtype, device=metric.device))


def merge_for_sync(bound: BoundMetric, group: Group, withheld: frozenset[str] = frozenset()) -> Merged:
    """A `group` of None stands for the metric's own. The list states in `withheld` are sent as empty."""
    if not bound.layout.reductions:
        return Merged(dict)
    is_own_group = group is None or group is bound.metric.process_group
    if is_own_group and isinstance(result := bound.held_result(), Merged):
        return result
    if channel := bound.channel() if is_own_group else channel_for(group):
        _prepare(bound, channel)
    captured = bound.capture_states(bound.running_call)
    if channel is None:
        return merge_alone(captured)
    if is_own_group:
        bound.note_channel(channel)
    values = [
        [] if name in withheld else value for name, value in zip(bound.layout.reductions, captured.values)
    ]
    with our_own_traffic():
        result = fetch_results(
            channel, Request({bound: captured._replace(values=values)}, purpose_of(bound))
        )[bound]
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
