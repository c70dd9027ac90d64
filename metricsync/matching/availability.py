"""Finds this rank's copy of a metric that another rank asks for, and judges whether it may be lent."""

from __future__ import annotations

from collections.abc import Sequence

from metricsync.comm import Channel
from metricsync.matching.decision import Availability, MetricRef
from metricsync.matching.loans import Loans
from metricsync.matching.registry import TrackedMetric, live_metrics


def find_copy(
    ref: MetricRef, asked_here: Sequence[TrackedMetric], same_class: Sequence[TrackedMetric]
) -> TrackedMetric | Availability:
    """This rank's copy of `ref` among the live metrics of its class, or why there is no certain one."""
    keyed = [
        metric for metric in same_class if ref.paths and metric.identity.keyed_family == ref.keyed_family
    ]
    for metric in keyed:
        if metric.identity.keys is None:
            metric.find_keys()
    if goes_by_key := any(map(_paths_of, keyed)):
        siblings = [metric for metric in keyed if ref.paths & _paths_of(metric)]
    else:
        siblings = [metric for metric in same_class if metric.identity.family == ref.family]
    in_use = [metric for metric in siblings if metric.has_new_data or metric in asked_here]
    same_family_size = live_metrics.created(ref.family) == ref.family_size
    if ref.has_a_name and siblings:
        newest = max(in_use or siblings, key=lambda metric: metric.identity.ordinal)
        if len(in_use) > 1 or (same_family_size and newest.identity.ordinal != ref.ordinal):
            return Availability.AMBIGUOUS
        return newest

    copies = [
        m for m in siblings if (_has_seat_of(ref, m) if goes_by_key else m.identity.ordinal == ref.ordinal)
    ]
    if copies:
        run = copies[0].identity.run
        was_made_alike = goes_by_key or (run.start, run.length) == ref.run
        if len(copies) == 1 and was_made_alike and all(metric.identity.run == run for metric in in_use):
            return copies[0]
        if same_family_size or copies[0] in in_use:
            return Availability.AMBIGUOUS
    # Nothing says which it is, so the decision may pair by call order: but not if another metric fits better.
    nearest = max((_shared_frames(ref, m) for m in asked_here if m.identity.cls == ref.cls), default=0)
    for metric in same_class:
        is_rival = metric.identity.family == ref.family or _shared_frames(ref, metric) > nearest
        has_another_key = ref.paths and _paths_of(metric) and not ref.paths & _paths_of(metric)
        if is_rival and not has_another_key and metric.has_new_data and metric not in asked_here:
            return Availability.AMBIGUOUS
    return Availability.UNKNOWN


def _paths_of(metric: TrackedMetric) -> set[str]:
    return set(metric.identity.keys.paths) if metric.identity.keys else set()


def _has_seat_of(ref: MetricRef, metric: TrackedMetric) -> bool:
    """Whether it is in the holder that `ref` is in on its rank, and at the same place there."""
    ours, theirs = metric.identity.keys, ref.keys
    assert ours and theirs
    return (ours.first_ordinal, ours.earlier_ones) == (theirs.first_ordinal, theirs.earlier_ones)


def _shared_frames(ref: MetricRef, metric: TrackedMetric) -> int:
    for count, (theirs, ours) in enumerate(zip(ref.origin.frames, metric.identity.origin.frames)):
        if theirs != ours:
            return count
    return min(len(ref.origin.frames), len(metric.identity.origin.frames))


def availability_to_lend(
    channel: Channel, copy: TrackedMetric, ref: MetricRef, asked_here: Sequence[TrackedMetric]
) -> Availability:
    """A state is lent only if it looks finished, so that this rank would send the same one later."""
    if copy in channel.state(Loans):
        return Availability.BUSY
    if obstacle := copy.obstacle_to_lending(channel):
        return obstacle
    if copy.history.has_just_failed(copy.updates):  # the program may never ask for it again
        return Availability.BUSY
    if ref.has_new_data and copy.updates and not copy.has_new_data:  # its count is from an earlier epoch
        return Availability.NO_NEW_DATA
    # Shards may be uneven, so fewer updates than the asker's will do if this rank's own request has no more.
    if copy.updates >= ref.updates > 0 or all(copy.updates >= metric.updates for metric in asked_here):
        return Availability.READY
    return Availability.UNFINISHED
