"""Finds this rank's copy of a metric that another rank asks for, and judges whether it may be lent."""

from __future__ import annotations

from collections.abc import Sequence

from metricsync.comm import Channel, channel_if_open
from metricsync.compat import torchmetrics_names as tm
from metricsync.matching.loans import loans_on
from metricsync.matching.plan import Availability, MetricRef
from metricsync.matching.registry import live_metrics
from metricsync.matching.tracked import Nesting, TrackedMetric


def find_copy(
    ref: MetricRef, asked_here: Sequence[TrackedMetric], same_class: Sequence[TrackedMetric]
) -> TrackedMetric | Availability:
    """This rank's copy of `ref` among the live metrics of its class, or why there is no certain one."""
    siblings = [metric for metric in same_class if metric.identity.family == ref.family]
    in_use = [metric for metric in siblings if metric.has_new_data or metric in asked_here]
    same_family_size = live_metrics.created(ref.family) == ref.family_size
    if ref.key == ref.family and siblings:  # it has a name
        newest = max(in_use or siblings, key=lambda metric: metric.identity.ordinal)
        if len(in_use) > 1 or (same_family_size and newest.identity.ordinal != ref.ordinal):
            return Availability.AMBIGUOUS
        return newest

    copy = next((metric for metric in siblings if metric.identity.key == ref.key), None)
    if copy is not None:
        run = copy.identity.run
        if (run.start, run.length) == ref.run and all(metric.identity.run == run for metric in in_use):
            return copy
        if same_family_size or copy in in_use:
            return Availability.AMBIGUOUS
    # The ordinals say nothing, so the plan may pair by call order: but not if another metric fits better.
    nearest = max((_shared_frames(ref, m) for m in asked_here if m.identity.cls == ref.cls), default=0)
    for metric in same_class:
        is_rival = metric.identity.family == ref.family or _shared_frames(ref, metric) > nearest
        if is_rival and metric.has_new_data and metric not in asked_here:
            return Availability.AMBIGUOUS
    return Availability.UNKNOWN


def _shared_frames(ref: MetricRef, metric: TrackedMetric) -> int:
    for count, (theirs, ours) in enumerate(zip(ref.frames, metric.identity.origin.frames)):
        if theirs != ours:
            return count
    return min(len(ref.frames), len(metric.identity.origin.frames))


def availability_to_lend(
    channel: Channel, copy: TrackedMetric, ref: MetricRef, asked_here: Sequence[TrackedMetric]
) -> Availability:
    """A state is lent only if it looks finished, so that this rank would send the same one later."""
    if copy in loans_on(channel) or not copy.would_sync():
        return Availability.BUSY
    if channel_if_open(copy.metric.process_group) is not channel:
        return Availability.BUSY
    if copy.collection and (collection := copy.collection()) is not None:
        tm.follow_leader(copy.metric, collection)
    if copy.history.has_just_failed(copy.updates):  # the program may never ask for it again
        return Availability.BUSY
    if copy.nesting is not Nesting.FREE and not copy.updates:
        return Availability.UNFINISHED
    if ref.has_new_data and copy.updates and not copy.has_new_data:  # its count is from an earlier epoch
        return Availability.NO_NEW_DATA
    # Shards may be uneven, so fewer updates than the asker's will do if this rank's own request has no more.
    if copy.updates >= ref.updates > 0 or all(copy.updates >= metric.updates for metric in asked_here):
        return Availability.READY
    return Availability.UNFINISHED
