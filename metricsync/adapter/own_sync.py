"""Runs a class's own `sync` or `_sync_dist`, with our exchange in the place of the stock one beneath it.

Stock leaves plain Python items on their rank, so such a class often gathers them itself. They therefore stay
out of the exchange. If the class turns out to leave them alone, we gather them afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from metricsync.adapter.bound import BoundMetric
from metricsync.adapter.computing import fetch_for_sync, fill_empty_cat_states, merge_for_sync
from metricsync.adapter.recounts import TrafficWatch, note_gathered_items, recount_error
from metricsync.comm import Channel, Group, channel_for
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import StateError
from metricsync.gather import all_gather
from metricsync.matching import Captured, History, share
from metricsync.state import holds_plain_items
from metricsync.sync_fn import GatherFunction, OurGather, dist_sync_fn, is_ours
from metricsync.wire import record

_SYNC_PARAMETERS = ("dist_sync_fn", "process_group", "should_sync", "distributed_available")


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
            fetch_for_sync(bound, channel, without_states)
            bound.history.forget_cached_reads()
            self._has_met = True
        return dist_sync_fn.forward(result, group)


def run_class_sync(bound: BoundMetric, *arguments: Any) -> None:
    """Call the class's `sync`, and put the local states back if it fails halfway."""
    metric = bound.metric
    saved_before = tm.saved_state(metric)
    try:
        with _exchanging_beneath(bound):
            type(metric).sync(metric, **dict(zip(_SYNC_PARAMETERS, arguments)))
    except BaseException:
        if tm.saved_state(metric) is not saved_before:
            tm.leave_sync(metric)
        raise


def sync_dist(
    bound: BoundMetric, dist_sync_fn: GatherFunction | None = None, process_group: Group = None
) -> None:
    """Stands in for `_sync_dist`, which a class's `sync` calls."""
    function = _GatherAfterMeeting(bound) if is_ours(dist_sync_fn) else dist_sync_fn
    with _exchanging_beneath(bound):
        getattr(type(bound.metric), tm.SYNC_DIST)(bound.metric, function, process_group=process_group)


@contextlib.contextmanager
def _exchanging_beneath(bound: BoundMetric) -> Iterator[None]:
    if tm.is_stock_sync_replaced(bound.metric):  # `sync` has called `_sync_dist`
        yield
        return
    own_sync, watch = _OwnSync(bound), TrafficWatch()
    try:
        with tm.replacing_stock_sync(bound.metric, own_sync.exchange):
            yield
    finally:
        has_communicated = watch.stop()
    own_sync.gather_what_is_left(has_communicated)
    fill_empty_cat_states(bound, own_sync.untouched_states())


@record
class ListReport(NamedTuple):
    """What became of one list state during a class's own sync, on one rank."""

    has_plain_items: bool
    has_changed: bool
    has_communicated: bool  # the class has, beside our exchange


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
        if not is_ours(function):
            return False
        withheld = frozenset(name for name in self._lists if holds_plain_items(getattr(self._metric, name)))
        merged = merge_for_sync(self._bound, group, withheld).states()
        self._channel = channel_for(self._metric.process_group if group is None else group)
        self._merged = {name: value for name, value in merged.items() if name not in withheld}
        tm.assign(self._metric, self._merged)
        return True

    def untouched_states(self) -> list[str]:
        """The states that still are as our exchange left them."""
        names = self._merged.keys() & self._bound.layout.reductions.keys()
        return [name for name in names if getattr(self._metric, name) is self._merged[name]]

    def gather_what_is_left(self, has_communicated: bool) -> None:
        if not (self._channel and self._lists):
            return
        own = {
            name: ListReport(holds_plain_items(items), self._has_changed(name), has_communicated)
            for name, items in self._lists.items()
        }
        reports = share(self._channel, f"the end of {type(self._metric).__name__}'s own sync", lambda: own)
        overall = {name: ListReport(*map(any, zip(*(one[name] for one in reports.values())))) for name in own}
        plain = {name: report for name, report in overall.items() if report.has_plain_items}
        if in_doubt := [
            name for name, report in plain.items() if report.has_changed != report.has_communicated
        ]:
            raise recount_error(self._bound, "has its own sync", in_doubt)
        if left := [name for name, report in plain.items() if not report.has_changed]:
            for name in left:
                self._gather(name, self._channel)
            note_gathered_items(self._bound, left)

    def _has_changed(self, name: str) -> bool:
        """A new order is no change."""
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
