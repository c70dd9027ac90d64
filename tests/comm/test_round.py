"""One rank's steps in a round, on a store in this process."""

from unittest import mock

import pytest
import torch.distributed as dist

from metricsync.comm.rollcall import ARRIVAL, Round, Wait, make_tag
from metricsync.comm.store import JobStore, RunId, intervals

TAG = make_tag("a metric", lambda: "a metric")


@pytest.fixture
def store():
    return JobStore(dist.HashStore())


def arrive(store, rank, world, tag=TAG):
    round_ = Round(store, "round/", rank, world, host=0)
    round_.append(ARRIVAL, tag.digest, b"")
    round_.count_in()
    return round_


def waiting(store, world, tag=TAG):
    """A wait of ten minutes, for ranks that are alive and silent."""
    watchdog = mock.Mock(ranks=range(world), **{"find_gone.return_value": [], "locate.return_value": ""})
    return Wait(store, watchdog, tag, lambda: 600), watchdog


def test_a_rank_without_a_result_does_not_count_as_having_read_it(store):
    arrive(store, 0, world=2).leave()
    assert store.read("round/left") is None


def test_a_host_that_gives_up_on_a_reader_frees_its_helper_thread(store):
    arrive(store, 1, world=2)
    with mock.patch.object(intervals, "host_stay", 0.05):
        arrive(store, 0, world=2).leave()
    assert store.read("round/all left")


def test_the_last_reader_releases_the_host(store):
    arrive(store, 0, world=2)
    store.count("round/left")  # the host's
    arrive(store, 1, world=2).leave()
    assert store.read("round/all left")


@pytest.mark.parametrize(("position", "probes"), [(1, 3), (16, 3), (9, 0)])
def test_few_ranks_look_for_the_absent_and_only_once_a_second(store, position, probes):
    store.now = mock.Mock(return_value=0)
    *_, round_ = [arrive(store, rank, world=20) for rank in range(position)]
    wait, watchdog = waiting(store, world=20)
    for tick in range(32):
        store.now.return_value = tick / 8
        assert wait.reason_to_give_up(round_) is None
    assert watchdog.find_gone.call_count == probes
    store.now.return_value = 606  # every rank gives up in the end, in case those few have died
    assert "Gave up after 600 s" in wait.reason_to_give_up(round_)


@pytest.mark.parametrize(("world", "probes_at"), [(4000, [4, 8]), (100_000, [5, 10])])
def test_a_large_job_reads_its_log_less_often_and_still_finds_the_dead_in_seconds(store, world, probes_at):
    store.now = mock.Mock(return_value=0)
    round_ = arrive(store, 0, world)
    wait, watchdog = waiting(store, world)
    times = []
    watchdog.find_gone.side_effect = lambda ranks: times.append(store.now())
    for store.now.return_value in range(11):
        assert wait.reason_to_give_up(round_) is None
    assert times == probes_at


def test_the_error_says_what_each_waiting_rank_came_for(store):
    store.now, other = mock.Mock(return_value=0), make_tag("other", lambda: "another metric")
    rounds = arrive(store, 0, world=3), arrive(store, 1, world=3, tag=other)
    (first, _), (second, _) = waiting(store, 3), waiting(store, 3, other)
    store.now.return_value = 31
    assert second.reason_to_give_up(rounds[1]) is None
    store.now.return_value = 600
    assert "rank 1: asked for another metric" in first.reason_to_give_up(rounds[0])


def test_a_rank_makes_a_new_run_id_if_the_stale_ones_pointer_has_just_been_deleted(store):
    dead, live = (RunId(store, store.root, 0, [0, 1]) for _ in range(2))
    dead.take_slot()

    def answers():
        for _ in range(2):
            dead.note_commit()  # the second deletes the pointer
        yield 2  # the slot in the dead run_id is taken
        yield 1

    with mock.patch.object(store, "count", side_effect=answers()):
        live.take_slot()
    assert live.prefix not in ("", dead.prefix)
