"""Which copy of a metric a rank finds, and when it may lend it. No other rank is involved."""

from unittest import mock

import pytest
from torchmetrics import SumMetric

import metricsync
from metricsync.adapter import bound, bound_of
from metricsync.matching import Identity, Loans, Origin, negotiation
from metricsync.matching.decision import Availability
from metricsync.matching.negotiation import availability_to_lend, find_copy


class Channel:
    def __init__(self):
        self.loans = Loans()

    def state(self, cls):
        return self.loans


def _reference(metric, dict_key):
    return negotiation._reference(metric, metric.capture(dict_key=dict_key))


def made(updates=1, name=None, **options):
    metric = metricsync.wrap(SumMetric(distributed_available_fn=lambda: True, **options), name=name)
    for _ in range(updates):
        metric.update(1)
    return bound_of(metric)


OBSTACLES = {
    "nothing": (lambda copy, channel: None, Availability.READY),
    "lent already": (lambda copy, channel: channel.state(Loans).hold(copy, None), Availability.BUSY),
    "does not sync": (lambda copy, channel: setattr(copy, "overrides_sync", True), Availability.BUSY),
    "other group": (lambda copy, channel: setattr(copy.metric, "process_group", "other"), Availability.BUSY),
    "just failed": (lambda copy, channel: copy.history.note_failure(2, False), Availability.BUSY),
    "no news": (lambda copy, channel: copy.history.note_exchange(2, False, True), Availability.NO_NEW_DATA),
    "too few updates": (lambda copy, channel: copy.metric.reset(), Availability.UNFINISHED),
}


def lend(copy, ref, asked_here, channel):
    with mock.patch.object(bound, "channel_if_open", lambda group: None if group else channel):
        return availability_to_lend(channel, copy, ref, asked_here)


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_stops_a_loan(name):
    copy, channel, (change, expected) = made(2), Channel(), OBSTACLES[name]
    ref = _reference(copy, "")
    change(copy, channel)
    assert lend(copy, ref, [made(3)], channel) is expected


def test_an_empty_metric_is_lent_by_an_idle_rank_unless_its_parent_may_yet_fill_it():
    copy, ref = made(0), _reference(made(1), "")
    assert lend(copy, ref, [made(0)], Channel()) is Availability.READY
    copy.nesting = bound.Nesting.NESTED
    assert lend(copy, ref, [made(0)], Channel()) is Availability.UNFINISHED


def test_a_sibling_without_a_key_is_found_only_if_asked_for_or_the_last_to_be_computed():
    first, second = siblings = [made() for _ in range(2)]
    ref = _reference(second, "")
    assert find_copy(ref, [second], siblings) is second
    assert find_copy(ref, [first], siblings) is find_copy(ref, [], siblings) is Availability.NEEDS_SAME_ORDER
    first.history.note_exchange(1, False, True)
    assert find_copy(ref, [], siblings) is second


def test_ordinals_count_from_the_newest_if_this_rank_has_dropped_more_siblings():
    spare, first, second = siblings = [made(updates) for updates in (0, 1, 1)]
    ref = _reference(spare, "")._replace(family_size=2)  # the first of two on its rank
    assert find_copy(ref, [first], siblings) is first
    assert find_copy(ref, [second], siblings) is Availability.NEEDS_SAME_ORDER
    spare.metric.update(1)
    assert find_copy(ref, [first], siblings) is Availability.NEEDS_SAME_ORDER


def test_an_unknown_metric_does_not_pair_by_call_order_if_another_shares_more_inner_frames():
    rival, asked = made(), made()
    ref = _reference(rival, "")._replace(origin=Origin(frames=("a", "b", "launcher")))
    asked.identity = Identity(Origin(frames=("a", "x", "launcher")), (), "SumMetric")
    rival.identity = Identity(Origin(frames=("a", "b", "other launcher")), (), "SumMetric")
    assert find_copy(ref, [asked], [rival, asked]) is Availability.AMBIGUOUS
    assert find_copy(ref, [rival], [rival, asked]) is Availability.UNKNOWN
    rival.metric.reset()
    assert find_copy(ref, [asked], [rival, asked]) is Availability.UNKNOWN


def test_a_name_stands_for_the_one_metric_in_use():
    old, new = made(0, name="in use"), made(name="in use")
    ref = _reference(new, "")
    assert find_copy(ref, [], [old, new]) is new
    old.metric.update(1)
    assert find_copy(ref, [], [old, new]) is Availability.AMBIGUOUS


def test_a_name_is_in_doubt_if_the_ranks_use_different_ones_of_equally_many():
    old, new = made(name="two of them"), made(0, name="two of them")
    assert find_copy(_reference(old, ""), [], [old, new]) is old
    assert find_copy(_reference(new, ""), [], [old, new]) is Availability.AMBIGUOUS
