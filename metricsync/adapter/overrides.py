"""Runs a class's own `sync` or `_sync_dist`, with our exchange in the place of the stock one beneath it.

Stock leaves plain Python items on their rank, so such a class often gathers them itself. They therefore stay
out of the exchange. If the class turns out to leave them alone, we gather them afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.adapter.syncing import merged_states, purpose_of
from metricsync.comm import Channel, Group, channel_for, communication_count
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import StateError
from metricsync.exchange import fetch_results
from metricsync.gather import all_gather
from metricsync.matching import Need, Request, TrackedMetric, share
from metricsync.state import Kind, holds_plain_items

GatherFunction = Callable[..., Any]  # what torchmetrics calls `dist_sync_fn`
_SYNC_PARAMETERS = ("dist_sync_fn", "process_group", "should_sync", "distributed_available")


class _GatherAfterMeeting:
    """`dist_sync_fn` for a class's own sync. Gathers are anonymous, so the ranks first meet on the metric."""

    def __init__(self, tracked: TrackedMetric) -> None:
        self._tracked, self._has_met = tracked, False

    def __call__(self, result: Tensor, group: Group = None) -> list[Tensor]:
        if not self._has_met and (channel := channel_for(group)):
            tracked = self._tracked
            request = Request({tracked: ""}, purpose_of(tracked), Need.MEETING, call_site=tracked.call_site)
            fetch_results(channel, request)
            tracked.history.forget_cached_reads()
            self._has_met = True
        return dist_sync_fn.forward(result, group)


def is_ours(function: GatherFunction | None) -> bool:
    """Whether we stand in for this `dist_sync_fn`, or must leave the sync to it."""
    return function in (None, tm.stock_gather, dist_sync_fn) or isinstance(function, _GatherAfterMeeting)


def run_class_sync(tracked: TrackedMetric, *arguments: Any) -> None:
    """Call the class's `sync`, and put the local states back if it fails halfway."""
    metric = tracked.metric
    saved_before = tm.saved_state(metric)
    try:
        with _exchanging_beneath(tracked):
            type(metric).sync(metric, **dict(zip(_SYNC_PARAMETERS, arguments)))
    except BaseException:
        if tm.saved_state(metric) is not saved_before:
            tm.leave_sync(metric)
        raise


def sync_dist(
    tracked: TrackedMetric, dist_sync_fn: GatherFunction | None = None, process_group: Group = None
) -> None:
    """Stands in for `_sync_dist`, which a class's `sync` calls."""
    function = _GatherAfterMeeting(tracked) if is_ours(dist_sync_fn) else dist_sync_fn
    with _exchanging_beneath(tracked):
        getattr(type(tracked.metric), tm.SYNC_DIST)(tracked.metric, function, process_group=process_group)


@contextlib.contextmanager
def _exchanging_beneath(tracked: TrackedMetric) -> Iterator[None]:
    if tm.is_stock_sync_replaced(tracked.metric):  # `sync` has called `_sync_dist`
        yield
        return
    own_sync = _OwnSync(tracked)
    with tm.replacing_stock_sync(tracked.metric, own_sync.exchange):
        yield
    own_sync.gather_what_is_left()


class _OwnSync:
    """One run of a class's own sync."""

    def __init__(self, tracked: TrackedMetric) -> None:
        self._tracked, self._metric = tracked, tracked.metric
        is_in_doubt = tracked.overrides_sync and tracked.reader.local is None
        # Every rank lists the same states, whether or not it has items in them.
        self._lists = {
            state.name: list(value) if isinstance(value, list) else []
            for state, value in zip(tracked.reader.states, tracked.reader.values())
            if is_in_doubt and state.kind is not Kind.SCALAR and not tm.gathers_masks_itself(self._metric)
        }
        self._channel: Channel | None = None  # until the class has called the stock sync
        self._count_if_silent = communication_count()

    def exchange(self, function: GatherFunction, group: Group) -> bool:
        if not is_ours(function):
            return False
        withheld = frozenset(name for name in self._lists if holds_plain_items(getattr(self._metric, name)))
        before = communication_count()
        merged = merged_states(self._tracked, group, withheld)
        self._count_if_silent += communication_count() - before
        self._channel = channel_for(self._metric.process_group if group is None else group)
        tm.assign(self._metric, {name: value for name, value in merged.items() if name not in withheld})
        return True

    def gather_what_is_left(self) -> None:
        if not (self._channel and self._lists):
            return
        communicated = communication_count() != self._count_if_silent
        own = {
            name: (holds_plain_items(items), self._has_changed(name)) for name, items in self._lists.items()
        }
        everyones = share(
            self._channel, f"the end of {type(self._metric).__name__}'s own sync", lambda: own
        ).values()
        for name in self._lists:
            is_plain, has_changed = map(any, zip(*(one[name] for one in everyones)))
            if is_plain and not has_changed:
                self._gather(name, self._channel)
            if is_plain and has_changed != communicated:
                self._tracked.warn_once(
                    "has its own sync, and metricsync cannot tell whether that gathers the Python items in "
                    f"{name!r}. If it does, use metricsync.wrap(metric, local=[{name!r}]). If it does not, "
                    "pass local=[]."
                )

    def _has_changed(self, name: str) -> bool:
        """A new order is no change. Nor is the empty tensor that an empty 'cat' state turns into."""
        before, now = self._lists[name], getattr(self._metric, name)
        if not isinstance(now, list):
            return bool(before) or not isinstance(now, Tensor) or now.numel() > 0
        return sorted(map(id, now)) != sorted(map(id, before))

    def _gather(self, name: str, channel: Channel) -> None:
        try:
            lists = all_gather(list(getattr(self._metric, name)), channel.info.group)
        except StateError as error:
            raise StateError(
                f"{error}\nThat is state {name!r} of {type(self._metric).__name__}. To leave it on its "
                f"rank, use metricsync.wrap(metric, local=[{name!r}])."
            ) from None
        tm.assign(self._metric, {name: [item for items in lists for item in items]})
