"""The states that a bound metric holds while it is synced."""

from __future__ import annotations

from metricsync.comm import Group, channel_for
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import OrderError
from metricsync.exchange import fetch_results, merge_alone
from metricsync.matching import Need, Purpose, Request, TrackedMetric


def merged_states(
    tracked: TrackedMetric, group: Group, withheld: frozenset[str] = frozenset()
) -> dict[str, object]:
    """A `group` of None stands for the metric's own. The list states in `withheld` are sent as empty."""
    if not tracked.reader.states:
        return {}
    own_group = tracked.metric.process_group
    group = own_group if group is None else group
    if group is own_group and (result := tracked.prefetched_result()) and result.merge:
        return result.merge()
    if (channel := channel_for(group)) is None:
        return merge_alone(tracked)
    request = Request(
        {tracked: ""}, purpose_of(tracked), Need.STATES, withheld=withheld, call_site=tracked.call_site
    )
    if merge := fetch_results(channel, request)[tracked].merge:
        return merge()
    raise OrderError(
        f"{tracked.identity.label} was computed in shards for another rank's compute(), so sync() has no "
        "states to give. Make the same call on every rank, or use "
        "metricsync.configure(shard_above=math.inf)."
    )


def purpose_of(tracked: TrackedMetric) -> Purpose:
    return Purpose.STEP if tm.in_forward(tracked.metric) else Purpose.TOTAL


def enter_sync(tracked: TrackedMetric, merged: dict[str, object]) -> None:
    """Swap the merged states in.

    A rank that had no update counts as updated meanwhile, if any rank had one.
    """
    lacks_updates = tracked.history.any_rank_had_data and not tracked.updates
    tm.enter_sync(tracked.metric, merged | tm.UPDATED if lacks_updates else merged)
