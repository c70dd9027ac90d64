"""Finds this rank's copy of a metric that another rank asks for, and judges whether it may be lent.

For siblings, the evidence is weighed like this:

| Evidence | Result |
|---|---|
| The containers' keys match across the ranks, and agree with each other | By key, in any order |
| Two containers contradict each other. A list that holds all the metrics counts. | Refused |
| A container whose keys differ between the ranks | Refused, but for calls under one key in one order |
| The same, beside a container that matches | Ignored |
| No keys, and the order of the calls is the order of creation | Paired, as on stock |
| No keys, and the two orders disagree | Refused |

The last row refuses because a list that was sorted after it was built, and a list that is read in another
order, make the same calls and need different answers.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence

from metricsync.comm import Channel
from metricsync.matching.decision import Availability, MetricRef
from metricsync.matching.identity import ContainerKey, Identity, KeptUnder, keys_differ
from metricsync.matching.keys import find_keys
from metricsync.matching.loans import Loans
from metricsync.matching.registry import TrackedMetric, live_metrics


def find_copy(
    ref: MetricRef, asked_here: Collection[TrackedMetric], same_class: Sequence[TrackedMetric]
) -> TrackedMetric | Availability:
    """This rank's copy of `ref` among the live metrics of its class, or why there is no certain one."""
    theirs = ref.identity()
    siblings = [metric for metric in same_class if metric.identity.family == theirs.family]
    if ref.has_a_name and siblings:
        return _find_by_name(ref, siblings, asked_here)

    look_alikes = [metric for metric in same_class if metric.identity.likeness == theirs.likeness]
    if matching := _keys_in_matching_containers(theirs, look_alikes):
        under_same_keys = [
            metric for metric in look_alikes if _containers_agree(matching, theirs, metric.identity)
        ]
        if not under_same_keys:
            return Availability.CONTRADICTED
        siblings = [metric for metric in under_same_keys if metric.identity.family == theirs.family]

    candidates = [
        metric for metric in siblings if not keys_differ(theirs.kept_under, metric.identity.kept_under)
    ]
    outermost = max(matching, key=lambda key: key.size, default=None)
    if candidates and (copy := _find_by_order(ref, outermost, candidates, asked_here)):
        return copy if _is_confirmed(copy, siblings, asked_here) else Availability.NEEDS_SAME_ORDER
    if any(_awaits_sync(metric, asked_here) for metric in candidates):
        return Availability.NEEDS_SAME_ORDER
    # It has no copy here, so the decision may pair it by call order: but not if another metric fits better.
    return Availability.AMBIGUOUS if _has_better_fit(ref, asked_here, same_class) else Availability.UNKNOWN


def _keys_in_matching_containers(
    theirs: Identity, look_alikes: Sequence[TrackedMetric]
) -> list[ContainerKey]:
    """Those of another rank's keys whose container has a counterpart here, with just the same keys.

    `{"cat": ..., "dog": ...}` matches `{"dog": ..., "cat": ...}`, and not `{"cat": ..., "fox": ...}`.
    """
    if theirs.keys:
        find_keys(metric for metric in look_alikes if metric.identity.kept_under is None)
    containers_here = {key.container for metric in look_alikes for key in metric.identity.keys}
    return [key for key in theirs.keys if key.container in containers_here]


def _is_confirmed(
    copy: TrackedMetric, siblings: Sequence[TrackedMetric], asked_here: Collection[TrackedMetric]
) -> bool:
    """True if more than the order of creation says that `copy` is the one among these siblings.

    Either this rank asks for it too, or no other is left. So this epoch's metric may be lent beside those of
    earlier epochs, but the first of a list may not while the second has yet to be computed.
    """
    others = (metric for metric in siblings if metric is not copy)
    return copy in asked_here or not any(_awaits_sync(metric, asked_here) for metric in others)


def _find_by_name(
    ref: MetricRef, siblings: Sequence[TrackedMetric], asked_here: Collection[TrackedMetric]
) -> TrackedMetric | Availability:
    """A name stands for the one metric that is in use, however many have had it before."""
    in_use = [metric for metric in siblings if metric.has_new_data or metric in asked_here]
    newest = max(in_use or siblings, key=lambda metric: metric.identity.ordinal)
    created_equally_many = live_metrics.created(newest.identity.family) == ref.family_size
    if len(in_use) > 1 or (created_equally_many and newest.identity.ordinal != ref.ordinal):
        return Availability.AMBIGUOUS
    return newest


def _containers_agree(matching: Sequence[ContainerKey], theirs: Identity, ours: Identity) -> bool:
    """True if every container that both ranks have holds the two metrics at the same key or position.

    `{0: a, 1: b}` beside `[a, b]` on one rank, and `{0: b, 1: a}` beside `[a, b]` on another, agree for none.
    """
    containers = {key.container for key in matching}
    our_keys = {(key.container, key.path) for key in ours.keys if key.container in containers}
    if our_keys != {(key.container, key.path) for key in matching}:
        return False
    here, there = ((identity.kept_under or KeptUnder()).positions for identity in (ours, theirs))
    lengths = dict(here).keys() & dict(there).keys()
    return all(length not in lengths for length, _ in set(here) ^ set(there))


def _find_by_order(
    ref: MetricRef,
    key: ContainerKey | None,
    candidates: Sequence[TrackedMetric],
    asked_here: Collection[TrackedMetric],
) -> TrackedMetric | None:
    """The candidate that was created at the same point as `ref`, or whose container with this `key` was.

    One rank may have built and dropped more siblings than another. The two counts then agree from the newest
    and not from the oldest. That is weaker evidence, so it needs the order of the calls to agree too.
    """

    def created_later_by(count: int) -> list[TrackedMetric]:
        if key is None:
            return [metric for metric in candidates if metric.identity.ordinal == ref.ordinal + count]
        expected = key._replace(first_ordinal=key.first_ordinal + count)
        return [metric for metric in candidates if expected in metric.identity.keys]

    surplus = live_metrics.created(candidates[0].identity.family) - ref.family_size
    from_oldest, from_newest = created_later_by(0), created_later_by(surplus)
    if len(from_oldest) > 1:  # two containers with equal keys hold them crosswise
        return next((metric for metric in from_oldest if metric.identity.ordinal == ref.ordinal), None)
    if from_oldest and surplus > 0 and (from_oldest[0].has_new_data or from_oldest[0] in asked_here):
        return from_oldest[0]  # this rank has only gone on to create more
    only_one = candidates if len(candidates) == 1 else []
    asked = [metric for metric in (*from_newest, *from_oldest, *only_one) if metric in asked_here]
    return next(iter(asked + from_oldest), None)


def _awaits_sync(metric: TrackedMetric, asked_here: Collection[TrackedMetric]) -> bool:
    """False for one that has been computed and not touched since, such as an earlier epoch's."""
    return metric in asked_here or metric.has_new_data or metric.history.updates_at_exchange is None


def _has_better_fit(
    ref: MetricRef, asked_here: Collection[TrackedMetric], same_class: Sequence[TrackedMetric]
) -> bool:
    """True if a metric with new data was created more like `ref` than any that this rank asks for.

    Ranks that were launched in different ways differ in their outer frames, so no metric of one has a sibling
    on the other. The inner frames still show when they call in different orders.
    """

    def frames_in_common(metric: TrackedMetric) -> int:
        are_equal = map(operator.eq, ref.origin.frames, metric.identity.origin.frames)
        return sum(itertools.takewhile(bool, are_equal))

    best_asked = max((frames_in_common(metric) for metric in same_class if metric in asked_here), default=0)
    return any(
        frames_in_common(metric) > best_asked
        for metric in same_class
        if metric.has_new_data and not keys_differ(ref.kept_under, metric.identity.kept_under)
    )


def availability_to_lend(
    channel: Channel, copy: TrackedMetric, ref: MetricRef, asked_here: Collection[TrackedMetric]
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
