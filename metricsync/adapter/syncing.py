"""A bound metric's `sync`: fetch the merged states, and swap them in for the local ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.comm import Group, channel_for
from metricsync.exchange import fetch_results, merge_alone
from metricsync.matching import Purpose, Request, TrackedMetric
from metricsync.private import torchmetrics_names as tm

GatherFunction = Callable[..., Any]  # what torchmetrics calls `dist_sync_fn`
_SYNC_PARAMETERS = ("dist_sync_fn", "process_group", "should_sync", "distributed_available")


class _GatherAfterMeeting:
    """`dist_sync_fn` for a class's own sync. Gathers are anonymous, so the ranks first meet on the metric."""

    def __init__(self, tracked: TrackedMetric) -> None:
        self._tracked, self._has_met = tracked, False

    def __call__(self, result: Tensor, group: Group = None) -> list[Tensor]:
        if not self._has_met and (channel := channel_for(group)):
            fetch_results(channel, Request({self._tracked: ""}, _purpose(self._tracked), with_states=False))
            self._has_met = True
        return dist_sync_fn.forward(result, group)


def is_ours(function: GatherFunction | None) -> bool:
    """Whether we stand in for this `dist_sync_fn`, or must leave the sync to it."""
    return function in (None, tm.stock_gather, dist_sync_fn) or isinstance(function, _GatherAfterMeeting)


def merged_states(tracked: TrackedMetric, group: Group) -> dict[str, object]:
    """The values that the metric holds while it is synced. A `group` of None stands for the metric's own."""
    if not tracked.reader.states:
        return {}
    own_group = tracked.metric.process_group
    group = own_group if group is None else group
    if group is own_group and (result := tracked.prefetched_result()):
        return result.merge()
    if (channel := channel_for(group)) is None:
        return merge_alone(tracked)
    return fetch_results(channel, Request({tracked: ""}, _purpose(tracked)))[tracked].merge()


def _purpose(tracked: TrackedMetric) -> Purpose:
    return Purpose.STEP if tm.in_forward(tracked.metric) else Purpose.TOTAL


def run_class_sync(tracked: TrackedMetric, *arguments: Any) -> None:
    """Call the class's `sync`, and put the local states back if it fails halfway."""
    metric = tracked.metric
    saved_before = tm.saved_state(metric)
    try:
        type(metric).sync(metric, **dict(zip(_SYNC_PARAMETERS, arguments)))
    except Exception:
        if tm.saved_state(metric) is not saved_before:
            tm.leave_sync(metric)
        raise


def sync_dist(
    tracked: TrackedMetric, dist_sync_fn: GatherFunction | None = None, process_group: Group = None
) -> None:
    """Stands in for `_sync_dist`, which a class's `sync` calls. It honours an override."""
    metric = tracked.metric
    if not is_ours(dist_sync_fn):
        getattr(type(metric), tm.SYNC_DIST)(metric, dist_sync_fn, process_group=process_group)
    elif not tm.has_own_sync_dist(type(metric)):
        tm.assign(metric, merged_states(tracked, process_group))
    else:
        with tm.exchange_beneath_override(metric) as override:
            override(_GatherAfterMeeting(tracked), process_group=process_group)
