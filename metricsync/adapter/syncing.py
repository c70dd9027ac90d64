"""`sync()` on a bound metric: puts all the ranks' states in the place of this rank's.

Inside an ordinary `compute`, `take_result` does that with the result that has been fetched already. Any other
`sync()` goes to `sync_states`. The rest of the file is for classes that do some of the syncing themselves.

Stock torchmetrics leaves the plain Python items of a list state on their rank, so such classes
often gather them. We gather them too, and no item may be counted twice:

- A class may override `sync` or `_sync_dist`. `run_class_sync` runs its method, with our exchange in the
  place of the stock one beneath it. Plain items stay out of that exchange. If the class turns out to leave
  them alone, we gather them afterwards.
- A class may communicate in its `compute`. If it does so after we have gathered plain items for it, we cannot
  tell whether it gathers them again, so `refusing_recounts` raises. `wrap(local=...)` settles the question.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torchmetrics.wrappers import Running

from metricsync.adapter.bound import BoundMetric, ComputeCall, Nesting
from metricsync.callsite import stack
from metricsync.comm import Channel, Group, channel_for, communication_count
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import OrderError, StateError
from metricsync.exchange import fetch_results, merge_alone
from metricsync.gather import all_gather
from metricsync.matching import (
    Captured,
    History,
    Merged,
    Purpose,
    Request,
    Result,
    Unchanged,
    share,
)
from metricsync.search import is_built_in
from metricsync.state import Cat, holds_plain_items
from metricsync.sync_fn import GatherFunction, OurGather, dist_sync_fn, is_ours
from metricsync.wire import record

_T = TypeVar("_T")


def take_result(bound: BoundMetric, call: ComputeCall) -> None:
    """The `sync()` inside an ordinary `compute`, which has made the exchange already."""
    call.sync_takes_result = False  # the class's own `compute` may sync again, and with other arguments
    if isinstance(call.result, Merged):  # a value that was computed in shards needs no states
        _swap_in(bound, call.result)


def sync_states(bound: BoundMetric, group: Group) -> None:
    """Any other `sync()`, such as the user's own, or that of a `forward` with dist_sync_on_step."""
    call = bound.call
    if call and call.result is None and is_built_in(bound.metric) and bound.channel() is None:
        return  # there is no other rank, and this `compute` does not depend on the form of synced states
    _swap_in(bound, _merge_for_sync(bound, group))


def _merge_for_sync(bound: BoundMetric, group: Group, withheld: frozenset[str] = frozenset()) -> Merged:
    """The merged states: those that were fetched ahead if they still hold, and else from an exchange.

    A `group` of None means the metric's own. The list states in `withheld` are sent as empty.
    """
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
    result = as_our_traffic(_fetch_for_sync, bound, channel, captured._replace(values=values))
    if isinstance(result, Merged):
        return result
    raise OrderError(
        f"{bound.identity.label} was computed in shards for another rank's compute(), so sync() has no "
        "states to give. Make the same call on every rank, or use "
        "metricsync.configure(shard_above=math.inf)."
    )


def _fetch_for_sync(bound: BoundMetric, channel: Channel, captured: Captured) -> Result:
    """Exchange one metric from inside its `sync`. Only a call's first exchange can keep the cached value."""
    cached_value = None
    if call := bound.call:
        cached_value, call.cached_value = call.cached_value, None
    captured = captured._replace(has_cached_value=cached_value is not None)
    result = fetch_results(channel, Request({bound: captured}, _purpose_of(bound)))[bound]
    if isinstance(result, Unchanged) and cached_value is not None:
        raise CachedValueStands(cached_value)
    return result


class CachedValueStands(BaseException):
    """Leaves a class's own sync once its exchange has shown that the cached value still holds."""

    def __init__(self, value: object) -> None:
        self.value = value


def _purpose_of(bound: BoundMetric) -> Purpose:
    return Purpose.STEP if tm.in_forward(bound.metric) else Purpose.TOTAL


def _swap_in(bound: BoundMetric, merged: Merged) -> None:
    """Swap the merged states in. An idle rank counts as updated meanwhile, if any rank has data."""
    states = merged.states()
    if len(merged.window_updates) > 1:
        _warn_if_windows_overflow(bound, sum(merged.window_updates))
    if merged.plain_states:
        _note_gathered_items(bound, merged.plain_states)
    lacks_updates = bound.history.any_rank_had_data and not bound.updates
    tm.enter_sync(bound.metric, states | tm.UPDATED if lacks_updates else states)
    is_for_built_in_compute = bound.call is not None and is_built_in(bound.metric)
    if not (is_for_built_in_compute or bound.layout.is_elementwise):
        _fill_empty_cat_states(bound, bound.layout.reductions)


def _fill_empty_cat_states(bound: BoundMetric, names: Iterable[str]) -> None:
    """Stock's sync turns a cat state that is empty on every rank into an empty tensor.

    Users' code may rely on that. A built-in `compute` is left with the list, so that it does what it would in
    one process.
    """
    metric, reductions = bound.metric, bound.layout.reductions
    for name in names:
        if isinstance(reductions[name], Cat) and _is_empty_list(getattr(metric, name)):
            setattr(metric, name, torch.empty(0, dtype=metric.dtype, device=metric.device))


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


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


# Classes with their own `sync` or `_sync_dist`.


class _GatherAfterMeeting(OurGather):
    """`dist_sync_fn` for a class's own sync. Gathers are anonymous, so the ranks first meet on the metric."""

    def __init__(self, bound: BoundMetric) -> None:
        self._bound, self._has_met = bound, False

    def __call__(self, result: Tensor, group: Group = None) -> list[Tensor]:
        if not self._has_met and (channel := channel_for(group)):
            bound = self._bound
            channel.transport.note_device(bound.metric.device)
            whole = bound.history.summary(bound.call.stack if bound.call else None)
            without_states = Captured(
                bound.identity, History(call_stack=whole.call_stack, cached_reads=whole.cached_reads)
            )
            _fetch_for_sync(bound, channel, without_states)
            bound.history.forget_cached_reads()
            self._has_met = True
        return dist_sync_fn.forward(result, group)


def run_class_sync(
    bound: BoundMetric,
    function: GatherFunction | None,
    group: Group,
    should_sync: bool,
    distributed_available: Callable[[], bool] | None,
) -> None:
    """Call the class's `sync`, and put the local states back if it fails halfway."""
    metric = bound.metric
    saved_before = tm.saved_state(metric)
    try:
        with _exchanging_beneath(bound):
            type(metric).sync(
                metric,
                dist_sync_fn=function,
                process_group=group,
                should_sync=should_sync,
                distributed_available=distributed_available,
            )
    except BaseException:
        if tm.saved_state(metric) is not saved_before:
            tm.leave_sync(metric)
        raise


def sync_dist(
    bound: BoundMetric, dist_sync_fn: GatherFunction | None = None, process_group: Group = None
) -> None:
    """Replaces `_sync_dist`, which a class's `sync` calls."""
    function = _GatherAfterMeeting(bound) if is_ours(dist_sync_fn) else dist_sync_fn
    with _exchanging_beneath(bound):
        getattr(type(bound.metric), tm.SYNC_DIST)(bound.metric, function, process_group=process_group)


@contextlib.contextmanager
def _exchanging_beneath(bound: BoundMetric) -> Iterator[None]:
    if tm.is_stock_sync_replaced(bound.metric):  # `sync` has called `_sync_dist`
        yield
        return
    own_sync, watch = _OwnSync(bound), _TrafficWatch()
    try:
        with tm.replacing_stock_sync(bound.metric, own_sync.exchange):
            yield
    finally:
        has_communicated = watch.stop()
    own_sync.gather_what_is_left(has_communicated)
    _fill_empty_cat_states(bound, own_sync.untouched_states())


@record
class ListReport(NamedTuple):
    """What became of one list state during a class's own sync, on one rank."""

    has_plain_items: bool
    has_changed: bool
    has_communicated: bool  # the class has, beside our exchange


def _on_any_rank(reports: Sequence[ListReport]) -> ListReport:
    """Each field is true if it is true on some rank."""
    return ListReport(*map(any, zip(*reports)))


class _OwnSync:
    """One run of a class's own sync."""

    def __init__(self, bound: BoundMetric) -> None:
        self._bound, self._metric = bound, bound.metric
        is_in_doubt = (
            bound.overrides_sync and bound.local is None and not tm.gathers_masks_itself(self._metric)
        )
        # Every rank lists the same states, whether or not it has items in them.
        self._lists = {
            name: list(value) if isinstance(value, list) else []
            for name, value in zip(bound.layout.reductions, bound.values())
            if is_in_doubt and not isinstance(tm.defaults(self._metric).get(name), Tensor)
        }
        self._channel: Channel | None = None  # until the class has called the stock sync
        self._merged: dict[str, object] = {}

    def exchange(self, function: GatherFunction, group: Group) -> bool:
        """Runs where stock's `_sync_dist` would. Returns False to leave the sync to a user's function."""
        if not is_ours(function):
            return False
        withheld = frozenset(name for name in self._lists if holds_plain_items(getattr(self._metric, name)))
        merged = _merge_for_sync(self._bound, group, withheld).states()
        self._channel = channel_for(self._metric.process_group if group is None else group)
        self._merged = {name: value for name, value in merged.items() if name not in withheld}
        tm.assign(self._metric, self._merged)
        return True

    def untouched_states(self) -> list[str]:
        """The states that still are as our exchange left them."""
        names = self._merged.keys() & self._bound.layout.reductions.keys()
        return [name for name in names if getattr(self._metric, name) is self._merged[name]]

    def gather_what_is_left(self, has_communicated: bool) -> None:
        """Gather the plain items that the class has left alone, and raise where that cannot be told.

        A class that changed a list and communicated has gathered it. One that did neither has not. One that
        did only one of the two may have done anything.
        """
        if not (self._channel and self._lists):
            return
        own = {
            name: ListReport(holds_plain_items(items), self._has_changed(name), has_communicated)
            for name, items in self._lists.items()
        }
        reports = share(self._channel, f"the end of {type(self._metric).__name__}'s own sync", lambda: own)
        overall = {name: _on_any_rank([by_state[name] for by_state in reports.values()]) for name in own}
        plain = {name: report for name, report in overall.items() if report.has_plain_items}
        if in_doubt := [
            name for name, report in plain.items() if report.has_changed != report.has_communicated
        ]:
            raise _recount_error(self._bound, "has its own sync", in_doubt)
        if left := [name for name, report in plain.items() if not report.has_changed]:
            for name in left:
                self._gather(name, self._channel)
            _note_gathered_items(self._bound, left)

    def _has_changed(self, name: str) -> bool:
        """True if the list has other items than before the sync. A new order is no change."""
        before, now = self._lists[name], getattr(self._metric, name)
        return not isinstance(now, list) or sorted(map(id, now)) != sorted(map(id, before))

    def _gather(self, name: str, channel: Channel) -> None:
        try:
            lists = all_gather(list(getattr(self._metric, name)), channel.transport.group)
        except StateError as error:
            raise StateError(
                f"{error}\nThat is state {name!r} of {type(self._metric).__name__}. To leave it on its "
                f"rank, use metricsync.wrap(metric, local=[{name!r}])."
            ) from None
        tm.assign(self._metric, {name: [item for items in lists for item in items]})


# Classes that communicate beside our exchange.


class _Watches(threading.local):
    def __init__(self) -> None:
        self.running: list[_TrafficWatch] = []
        self.after_gathering: dict[BoundMetric, tuple[Sequence[str], _TrafficWatch] | None] = {}


_watches = _Watches()


class _TrafficWatch:
    """Tells whether this rank has communicated since it was made, other than to sync a bound metric."""

    def __init__(self) -> None:
        self.count_if_silent = communication_count()
        _watches.running.append(self)

    def stop(self) -> bool:
        _watches.running.remove(self)
        return communication_count() != self.count_if_silent


def as_our_traffic(exchange: Callable[..., _T], *args: object) -> _T:
    """Run an exchange, and keep its collectives from counting as those of a class that is being watched."""
    if not _watches.running:
        return exchange(*args)
    before = communication_count()
    try:
        return exchange(*args)
    finally:
        for watch in _watches.running:
            watch.count_if_silent += communication_count() - before


def _note_gathered_items(bound: BoundMetric, names: Sequence[str]) -> None:
    if _watches.after_gathering.get(bound, ()) is None:
        _watches.after_gathering[bound] = names, _TrafficWatch()


def refusing_recounts(bound: BoundMetric, compute: Callable[..., _T], *args: object) -> _T:
    """Run a `compute`, and raise if it communicates once metricsync has gathered plain items for it."""
    _watches.after_gathering[bound] = None
    try:
        value = compute(*args)
    finally:
        gathered = _watches.after_gathering.pop(bound, None)
        has_communicated = gathered is not None and gathered[1].stop()
    if gathered and has_communicated:
        tm.drop_cached_value(bound.metric)
        raise _recount_error(bound, "communicates in its compute()", gathered[0])
    return value


def _recount_error(bound: BoundMetric, what_it_does: str, names: Sequence[str]) -> StateError:
    return StateError(
        f"{bound.identity.cls} {what_it_does}, and metricsync cannot tell whether that gathers the Python "
        f"items in {list(names)}. If it does, use metricsync.wrap(metric, local={list(names)}). If it does "
        "not, pass local=[]."
    )
