"""Absent, late and dead ranks, and bad state: one clear error in bounded time, and nothing lost."""

import gc
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    Holder,
    exactly,
    group_works,
    logged,
    on_ranks,
    ours,
    rank,
    refusal,
    same_error,
    short_waits,
)
from torchmetrics import MaxMetric, SumMetric
from torchmetrics.wrappers import Running

import metricsync
from metricsync import MismatchError, StateError, SyncError, SyncTimeoutError, TransportError
from metricsync.comm import channel_for, messages
from metricsync.comm.store import JobStore
from metricsync.compat.torch_names import group_store


def total_of_one(warm=False):
    if warm:  # the first round of a job has a handshake of its own
        metricsync.all_gather(None)
    total = ours(SumMetric)
    total.update(1)
    return total


@short_waits()
def refusal_in_time(cls, function, *args, timeout=0.2):
    metricsync.configure(timeout=timeout)
    start = time.monotonic()
    message = refusal(cls, function, *args)
    assert time.monotonic() - start < 3
    metricsync.configure(timeout=None)
    return message


def late_rank(warm):
    total = total_of_one(warm)
    dist.barrier()
    if rank() == 1:
        dist.barrier()
    with logged(30) as lines:
        message = refusal_in_time(SyncTimeoutError, total.compute, timeout=0.5)
    if rank() != 1:
        assert len(lines) == 1 and "SumMetric" in lines[0] and "rank 1" in lines[0]
        dist.barrier()
    group_works()
    assert total.sum_value == 1 and total.compute() == 3
    return message


@pytest.mark.parametrize(("warm", "store"), [(False, "tcp"), (True, "tcp"), (False, "file"), (True, "file")])
def test_a_late_rank_gets_the_same_error_and_a_retry_works(ranks, warm, store):
    words = [
        "waiting for rank 1.",
        "ranks 0, 2: asked for SumMetric",
        "test_failures.py:",
        "Call it on every rank",
    ]
    same_error(ranks, late_rank, warm, words=words, world=3, store=store)


@on_ranks()
def test_one_rank_gives_up_alone_and_the_job_goes_on():
    total, private = total_of_one(), ours(MaxMetric)
    private.update(1)
    if rank() == 0:
        refusal_in_time(SyncTimeoutError, private.compute)
    dist.barrier()
    assert total.compute() == 2


@pytest.mark.parametrize("warm", [False, True])
@on_ranks()
def test_a_rank_that_swallows_an_error_cannot_run_an_epoch_ahead(warm):
    total, other = total_of_one(warm), total_of_one()
    if rank() == 0:
        refusal_in_time(SyncTimeoutError, total.compute)
        total.reset()
        total.update(100)
    dist.barrier()
    other.compute()
    assert "different epochs" in refusal(MismatchError, total.compute)


@pytest.mark.parametrize("kind", ["step", "running"])
@on_ranks()
def test_a_failed_sync_keeps_the_total(kind):
    metric = ours(SumMetric, dist_sync_on_step=True) if kind == "step" else Running(ours(SumMetric))
    metric(100.0)
    if rank() == 0:
        refusal_in_time(SyncTimeoutError, *([metric, 0.0] if kind == "step" else [metric.compute]))
    dist.barrier()
    metricsync.all_gather(None)
    assert metric.compute() == 200


def survive(victim):
    total = total_of_one(warm=True)
    dist.barrier()
    if rank() == victim:
        time.sleep(0.2)
        os._exit(3)
    return refusal_in_time(SyncError, total.compute, timeout=1), total.sum_value.item()


@pytest.mark.parametrize(("victim", "words"), [(1, "waiting for rank 1"), (0, "Lost the job's store")])
def test_a_dead_rank_or_host(ranks, victim, words):
    outcomes = ranks.attempt(survive, victim)
    assert outcomes.pop(victim).status == "crashed"
    assert outcomes[0].status == "returned", outcomes[0].detail
    assert words in outcomes[0].value[0] and outcomes[0].value[1] == 1


def die_after_the_roll_call():
    if rank():
        dist.all_to_all_single = lambda *_, **__: os._exit(1)
    return refusal(TransportError, metricsync.all_cat, torch.ones(10**6))


def test_a_rank_that_dies_in_the_collective(ranks):
    assert "A collective failed" in ranks.attempt(die_after_the_roll_call)[0].value


def host_leaves_at_once():
    total, read = total_of_one(warm=True), JobStore.read
    if rank():  # it arrives first, and is slow to read the result
        JobStore.read = lambda store, key: time.sleep(0.4) or read(store, key)
    else:
        time.sleep(0.2)
    value = total.compute().item()
    return value if rank() else os._exit(0)


def test_the_host_may_exit_as_soon_as_it_has_its_value(ranks):
    assert ranks.attempt(host_leaves_at_once)[1].value == 2


def bad_state(item, cls):
    metric = ours(Holder, [], "cat")
    metric.update(torch.ones(1, 5))
    if rank() == 1:
        metric.value[:] = item
    message = refusal(cls, metric.compute)
    group_works()
    if rank() == 1:
        metric.reset()
        metric.update(torch.ones(1, 5))
    exactly(metric.compute(), torch.ones(3, 5))
    return message


@pytest.mark.parametrize(
    ("item", "cls", "words"),
    [
        ([range(3)], StateError, ["rank 1", "type range", "Convert it"]),
        ([torch.ones(1, 2), torch.ones(1, 3)], StateError, ["rank 1", "(1, 2) and (1, 3)", "Pad"]),
        ([torch.ones(1, 6)], MismatchError, ["ranks 0, 2: shape (1, 5)", "rank 1: shape (1, 6)", "Pad"]),
        (["text"], MismatchError, ["rank 1: a list"]),
    ],
)
def test_bad_state_is_named_everywhere_and_loses_nothing(ranks, item, cls, words):
    same_error(ranks, bad_state, item, cls, words=["Holder", "'value'", *words], world=3)


def different_states():
    metric = ours(Holder, torch.zeros(1), "max" if rank() else "sum")
    metric.update(1)
    return refusal(MismatchError, metric.compute)


def test_different_states_are_refused(ranks):
    same_error(ranks, different_states, words=["rank 0: value (sum)", "rank 1: value (max)"])


def out_of_memory():
    full = mock.patch("metricsync.comm.collectives.allocate", side_effect=MemoryError("no room"))
    if rank() == 1:
        full.start()
    message = refusal(TransportError, metricsync.all_cat, torch.ones(3_000_000))
    mock.patch.stopall()
    group_works()
    return message


def test_a_rank_that_cannot_allocate_fails_everyone(ranks):
    same_error(ranks, out_of_memory, words=["rank 1", "no room", "chunk_bytes"])


@on_ranks()
def test_the_store_stays_bounded():
    total = total_of_one()
    for _ in range(100):
        total.update(1)
        total.compute()
    assert group_store(dist.group.WORLD).num_keys() < 25


def lives_on_one_store(path):
    me, store = rank(), dist.FileStore(path, -1)
    for life in range(4):
        dist.destroy_process_group()
        # Each life meets for gloo under a prefix of its own, and for us under one that stays.
        dist.init_process_group("gloo", store=dist.PrefixStore(str(life), store), rank=me, world_size=2)
        with mock.patch("metricsync.compat.torch_names.group_store", return_value=store):
            total = ours(SumMetric)
            total.update(10**life)
            if life % 2:
                time.sleep(0.2 * (me == 0))
                assert total.compute() == 2 * 10**life
            elif me == 0:
                refusal_in_time(SyncTimeoutError, total.compute)
        dist.barrier()


def test_a_restarted_job_ignores_what_a_failed_one_left(ranks, tmp_path):
    ranks.run(lives_on_one_store, str(tmp_path / "store"))


@on_ranks()
def test_the_default_timeout_is_just_under_the_groups():
    assert channel_for(None).transport.timeout() == 1770
    group = dist.new_group(timeout=timedelta(seconds=50))
    assert channel_for(group).transport.timeout() == 45
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=20), group)
    assert channel_for(group).transport.timeout() == 18


@on_ranks(world=1)
def test_a_backend_without_a_store_is_refused():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    assert "'fake' backend" in refusal(TransportError, total_of_one().compute)


@on_ranks()
def test_a_bad_or_destroyed_group_is_named():
    assert "The group is [0, 1]" in refusal(TypeError, metricsync.all_gather, None, [0, 1])
    group = dist.new_group()
    dist.destroy_process_group(group)
    assert "has been destroyed" in refusal(TransportError, metricsync.all_gather, None, group)
    group = dist.new_group()
    transport = channel_for(group).transport
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert "Sync before destroying it" in refusal(TransportError, transport.timeout)


@on_ranks()
def test_a_manifest_past_the_limit_is_refused_before_room_is_made_for_it():
    header = messages.HEADER.pack(False, 2**20, 2**32 - 1, 0)
    with mock.patch.object(messages, "_record", return_value=header):
        assert "over the limit" in refusal(TransportError, metricsync.all_gather, None)
