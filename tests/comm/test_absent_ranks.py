"""A rank that does not come is named soon if it is dead, waited for if it is slow, and otherwise located."""

import ctypes
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import logged, on_ranks, ours, rank, refusal, short_waits
from torchmetrics import SumMetric

import metricsync
from metricsync import SyncError, SyncTimeoutError, TransportError
from metricsync.comm import channel_for, watchdog
from metricsync.comm.job import current_job


def total_of_one():
    total = ours(SumMetric)
    total.update(1)
    return total


@short_waits()
def outlive_rank_one(warm, late):
    total = total_of_one()
    if warm:
        metricsync.all_gather(None)
    dist.barrier()
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.4 * (late and rank() == 2))
    message = refusal(SyncTimeoutError, total.compute)
    return message, total.sum_value.item()


@pytest.mark.parametrize(("warm", "late"), [(True, False), (False, True)])
def test_a_dead_rank_is_named_long_before_the_timeout(ranks, warm, late):
    first, dead, last = ranks.attempt(outlive_rank_one, warm, late, world=3, deadline=20)
    assert dead.status == "crashed" and first.value == last.value, (first.detail, last.detail)
    assert "rank 1, which has died" in first.value[0] and first.value[1] == 1


@on_ranks(deadline=20)
@short_waits()
def test_without_gloo_a_rank_that_leaves_says_so():
    total, store = total_of_one(), current_job().store
    channel_for(None).transport.can_probe = False
    store.set(watchdog.tombstone_key(store, 1), b"metricsync/an earlier life/")
    time.sleep(0.3 * rank())
    assert total.compute() == 2
    total.update(1)
    if rank():
        dist.destroy_process_group()
    else:
        assert "rank 1, which has died or left" in refusal(SyncTimeoutError, total.compute)


@on_ranks()
@short_waits(warning=0.1, answer=0.1)
def test_a_rank_that_holds_the_interpreter_lock_is_only_slow():
    total = total_of_one()
    metricsync.all_gather(None)
    with logged(30) as lines:
        if rank():
            ctypes.PyDLL(None).usleep(700_000)
        assert total.compute() == 2
    assert rank() or "rank 1: did not say where it is" in lines[0]


@on_ranks()
@short_waits()
def test_a_long_wait_does_not_upset_torchs_detailed_debug_mode():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
        time.sleep(0.3 * rank())
        assert metricsync.all_gather(rank(), group) == [0, 1]
        dist.all_reduce(torch.ones(1), group=group)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


def reading_a_slow_disk(secret):
    dist.barrier()


@pytest.mark.parametrize(("stacks", "store"), [(True, "tcp"), (True, "file"), (False, "tcp")])
def test_the_warning_and_the_error_say_where_the_absent_ranks_are(ranks, stacks, store):
    texts = ranks.run(wait_for_two_ranks, stacks, world=3, store=store)[2]
    for text in texts:
        assert text.count("ranks 0-1: is in reading_a_slow_disk (test_absent_ranks.py:") == stacks
        assert ("called from wait_for_two_ranks" in text) == stacks and "password" not in text
    assert len(texts) == 2


@short_waits()
def wait_for_two_ranks(stacks):
    metricsync.configure(timeout=0.4, stacks=stacks)
    total = total_of_one()
    dist.barrier()
    if rank() < 2:
        return reading_a_slow_disk("password")
    with logged(30) as lines:
        lines.append(refusal(SyncTimeoutError, total.compute))
    dist.barrier()
    return lines


@pytest.mark.parametrize("asks", [False, True])
@on_ranks()
@short_waits()
def test_stacks_can_be_turned_off_on_either_side(asks):
    metricsync.configure(timeout=0.3, stacks=asks == (rank() == 0))
    total = total_of_one()
    dist.barrier()
    if rank() == 0:
        message = refusal(SyncTimeoutError, total.compute)
        assert ("rank 1: does not send its stack" in message) == asks and "is in test" not in message
    dist.barrier()


@short_waits()
def built_before_the_group(path):
    me = rank()
    dist.destroy_process_group()
    total = total_of_one()
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=me, world_size=2)
    metricsync.configure(timeout=0.4)
    message = None if me else refusal(SyncTimeoutError, total.compute)
    dist.barrier()
    return message


def test_a_rank_whose_metrics_are_older_than_its_group_answers(ranks, tmp_path):
    assert "rank 1: is in built_before_the_group" in ranks.run(built_before_the_group, tmp_path / "store")[0]


@on_ranks()
def test_threads_and_connections_do_not_grow_with_the_groups_and_end_with_the_job():
    earlier = set(threading.enumerate())

    def our_threads():
        names = (thread.name for thread in set(threading.enumerate()) - earlier)
        return sorted(name for name in names if name in ("metricsync stack reporter", "metricsync wait"))

    for turn in range(6):
        group = dist.new_group()
        time.sleep(0.02 * (rank() == turn % 2))
        metricsync.all_gather(None, group)
    assert our_threads() == ["metricsync stack reporter", "metricsync wait"]
    del group
    dist.barrier()
    dist.destroy_process_group()
    deadline = time.monotonic() + 10
    while our_threads():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_ranks()
def test_a_wait_and_an_idle_reporter_do_not_poll_the_store():
    total = total_of_one()
    for turn in range(4):  # by when both threads have a connection of their own
        time.sleep(0.1 * (rank() == turn % 2))
        metricsync.all_gather(None)
    with mock.patch.object(dist.Store, "check", return_value=False) as check:
        time.sleep(0.6 * rank())
        assert total.compute() == 2
    assert not check.called


def host_leaves_first(folder):
    me, store = rank(), dist.FileStore(str(folder / "port"), -1)
    dist.destroy_process_group()
    if me == 0:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store.set("port", str(server.port))
    else:
        server = dist.TCPStore("127.0.0.1", int(store.get("port")))
    dist.init_process_group("gloo", store=server, rank=me, world_size=2)
    del server
    errors = os.dup(2)
    with open(folder / f"errors {me}", "w+") as file:
        os.dup2(file.fileno(), 2)
        assert total_of_one().compute() == 2
        time.sleep(0.25 * me)
        dist.destroy_process_group()
        os.dup2(errors, 2)
        file.seek(0)
        return file.read()


def test_a_healthy_job_whose_host_leaves_first_prints_nothing(ranks, tmp_path):
    assert ranks.run(host_leaves_first, tmp_path) == ["", ""]


@short_waits()
def miss_a_death():
    """Rank 1 dies in a collective that never ends on rank 0, as gloo's sometimes does not."""
    metricsync.all_gather(None)
    never = mock.Mock(**{"is_completed.return_value": False, "wait.side_effect": RuntimeError})
    start = (lambda *_, **__: os._exit(1)) if rank() else lambda *_, **__: time.sleep(0.3) or never
    with mock.patch.object(dist, "all_to_all_single", start):
        return refusal(TransportError, metricsync.all_cat, torch.ones(10**5))


def test_a_death_that_gloo_misses_is_noticed(ranks):
    assert "connection to rank 1 is closed" in ranks.attempt(miss_a_death, deadline=20)[0].value


@short_waits()
def killed_during_a_transfer(delay):
    rows = torch.ones(10_000_000)
    metricsync.all_cat(rows)
    if rank() == 2:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    return refusal(SyncError, lambda: [len(metricsync.all_cat(rows)) for _ in range(1000)])


def test_every_survivor_of_a_kill_during_a_transfer_raises(ranks):
    outcomes = ranks.attempt(killed_during_a_transfer, 0.05, world=3, deadline=40)
    assert [outcome.status for outcome in outcomes] == ["returned", "returned", "crashed"]
