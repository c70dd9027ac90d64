"""Which copy of a metric a rank finds, and when it may lend it. No other rank is involved."""

from unittest import mock

import pytest
from torchmetrics import SumMetric

import metricsync
from metricsync.adapter import bound, bound_of
from metricsync.matching import Loans, negotiation
from metricsync.matching.availability import availability_to_lend, find_copy
from metricsync.matching.decision import Availability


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


def test_a_copy_is_found_only_if_the_ranks_made_their_siblings_alike():
    first, second = siblings = [made(0) for _ in range(2)]
    ref = _reference(second, "")
    assert find_copy(ref, [first], siblings) is second
    assert find_copy(ref._replace(run=(1, 1)), [], siblings) is Availability.AMBIGUOUS
    assert find_copy(ref._replace(run=(1, 2), family_size=3), [], siblings) is Availability.UNKNOWN


def test_an_unknown_metric_does_not_pair_by_call_order_if_another_fits_it_better():
    rival, asked = made(), made()
    asked.identity = mock.Mock(cls="SumMetric", keys=None, origin=mock.Mock(frames=("elsewhere",)))
    ref = _reference(rival, "")._replace(key="unknown#0", family="unknown")
    assert find_copy(ref, [asked], [rival, asked]) is Availability.AMBIGUOUS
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


def test_a_copy_in_use_is_in_doubt_if_the_ranks_made_different_numbers():
    copy = made()
    ref = _reference(copy, "")._replace(run=(0, 2), family_size=2)
    assert find_copy(ref, [copy], [copy]) is Availability.AMBIGUOUS


def test_only_the_frames_before_the_first_difference_count_as_shared():
    rival, asked = made(), made()
    for metric, frames in ((rival, ("a", "x", "c")), (asked, ("a", "b"))):
        metric.identity = mock.Mock(cls="SumMetric", keys=None, origin=mock.Mock(frames=frames))
    ref = _reference(made(), "")._replace(origin=mock.Mock(frames=("a", "b", "c"), is_a_name=False))
    assert find_copy(ref, [asked], [rival, asked]) is Availability.UNKNOWN
