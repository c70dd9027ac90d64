"""A value that some ranks read more often than others, from one line, is answered from the cache.

A rank that is only idle makes the same call, and must still get the other ranks' news.
"""

import os
import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import group_works, on_ranks, ours, rank, refusal, world
from torchmetrics import MaxMetric, MetricCollection, SumMetric

import metricsync
from metricsync.comm import channel_for
from metricsync.comm.watchdog import Progress, find_ahead
from metricsync.compat import torch_names

needs_flight_recorder = pytest.mark.skipif(
    not torch_names.RECORDS_GLOO_COLLECTIVES, reason="before torch 2.8, gloo does not show a later collective"
)


class OwnSync(SumMetric):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)


class OwnGather(SumMetric):
    def _sync_dist(self, dist_sync_fn=None, process_group=None):
        self.sum_value = sum(dist_sync_fn(self.sum_value, group=process_group))


def read(metric, times):
    return [metric.compute() for _ in range(times)]


@needs_flight_recorder
@pytest.mark.parametrize("cls", [SumMetric, OwnSync, OwnGather])
@on_ranks(world=3)
def test_rereads_end_when_another_rank_has_started_a_collective(cls):
    metricsync.configure(timeout=20)
    total = ours(cls)
    for step in (1, 2):
        total.update(1)
        times = (40, 1, 2)[rank()]
        assert read(total, times) == [3 * step] * times
        group_works()
    assert channel_for(None).roll_call._next_round < 20  # one fact served all of a step's rereads


@needs_flight_recorder
@on_ranks()
def test_a_collection_is_reread_while_another_rank_waits_in_another_group():
    metricsync.configure(timeout=20)
    other_group = dist.new_group()
    metrics = metricsync.wrap(MetricCollection({"sum": SumMetric(), "max": MaxMetric()}))
    for step in (1, 2):
        metrics.update(step + rank())
        assert read(metrics, 1 + rank())[-1] == {"sum": (3, 8)[step - 1], "max": step + 1}
        dist.barrier(other_group)


@pytest.mark.parametrize("next_call", ["metric", "gather", "metric of another group", "reset"])
@on_ranks(world=3)
def test_rereads_end_when_another_rank_has_come_for_something_else(next_call):
    metricsync.configure(timeout=20)
    total = ours(SumMetric)
    other = ours(SumMetric, process_group=dist.new_group() if "group" in next_call else None)
    for step in (1, 2, 3):
        total.update(1)
        times = (3, 1, 2)[rank()]
        assert read(total, times) == [3 if next_call == "reset" else 3 * step] * times
        if next_call == "reset" and step < 3:
            total.reset()
        elif next_call == "gather":
            assert metricsync.all_gather(step) == [step] * 3
        else:
            other.update(10)
            assert other.compute() == (30 if next_call == "reset" else 30 * step)


@on_ranks()
def test_an_extra_pass_over_several_metrics():
    metricsync.configure(timeout=20)
    metrics, last = {"a": ours(SumMetric), "b": ours(SumMetric)}, ours(SumMetric)
    for step in (1, 2):
        for size, metric in enumerate((*metrics.values(), last), 1):
            metric.update(size)
        for _ in range(1 + rank()):
            assert {name: metric.compute() for name, metric in metrics.items()} == {
                "a": 2 * step,
                "b": 4 * step,
            }
        assert last.compute() == 6 * step


@pytest.mark.parametrize("before", ["nothing", "sends", "a collective that a third rank holds up"])
@on_ranks(world=3)
def test_a_slow_rank_has_not_gone_past(before):
    """gloo counts sends among its collectives, and one rank may finish a collective long before another."""
    metricsync.configure(timeout=20)
    total = ours(SumMetric)
    for step in (1, 2):
        if step == 2 and before == "sends":
            dist.monitored_barrier()  # rank 0 sends and receives twice as often as the others
        if step == 2 and "third rank" in before:
            time.sleep(0.8 if rank() == 2 else 0)
            dist.gather(torch.ones(1), list(torch.empty(3, 1)) if rank() == 0 else None)
        if step == 1 or rank() == 0:
            time.sleep(0.8 if step == 2 and "third rank" not in before else 0)
            total.update(1)
        assert total.compute() == 2 + step


@on_ranks()
def test_an_idle_rank_waits_for_one_that_is_still_rereading_an_earlier_metric():
    metricsync.configure(timeout=20)
    first, second = ours(SumMetric), ours(SumMetric)
    for step in (1, 2, 3):
        first.update(1)
        assert read(first, 1 + rank())[-1] == 2 * step
        if step == 1 or rank() == 1:
            second.update(1)
        assert second.compute() == 1 + step


@on_ranks()
def test_a_rank_without_data_gets_the_next_epochs_value_though_it_never_resets():
    metricsync.configure(timeout=20)
    total = ours(SumMetric)
    for epoch in (1, 2, 3):
        if rank() == 0:
            total.reset()
            total.update(epoch)
        assert total.compute() == epoch


@needs_flight_recorder
@on_ranks(world=3)
def test_seeded_mixtures_of_rereads_idle_ranks_and_delays():
    metricsync.configure(timeout=20)
    draws, totals, expected = random.Random(7), [ours(SumMetric), ours(SumMetric)], [0, 0]
    for _ in range(12):
        fed = [draws.sample(range(world()), draws.randint(1, 3)) for _ in totals]
        for index, total in enumerate(totals):
            expected[index] += len(fed[index])
            if rank() in fed[index]:
                total.update(1)
        for index, total in enumerate(totals):
            times, delay = [(draws.randint(1, 3), draws.choice((0, 0, 0.06))) for _ in range(world())][rank()]
            time.sleep(delay)
            assert read(total, times) == [expected[index]] * times
        group_works()


@on_ranks()
def test_a_rank_that_has_queued_a_collective_on_its_device_is_in_the_next_step():
    """NCCL only queues a collective, so the other rank gets as far as its next compute of the same metric."""
    metricsync.configure(timeout=20)
    total, queued = ours(SumMetric), {"a group on a device": 0}
    with mock.patch.object(torch_names, "device_collectives_by_group", queued.copy):
        for step in (1, 2, 3):
            total.update(1)
            assert read(total, 1 + (rank() == 0 and step < 3))[-1] == 2 * step
            queued["a group on a device"] += step < 3


@on_ranks(world=3)
def test_a_rank_that_has_come_for_the_next_step_ends_a_reread_while_a_third_is_held_up():
    metricsync.configure(timeout=20)
    total, queued = ours(SumMetric), {"a group on a device": 0}
    with mock.patch.object(torch_names, "device_collectives_by_group", queued.copy):
        total.update(1)
        assert read(total, 1 + (rank() == 0))[-1] == 3
        if rank() != 1:  # rank 2 gets no further until rank 0 has finished reading
            (dist.recv if rank() else dist.send)(torch.ones(1), 2 - rank())
        queued["a group on a device"] += 1
        total.update(1)
        assert total.compute() == 6


@on_ranks()
def test_a_rank_that_has_yet_to_leave_a_finished_call_is_not_ahead():
    """That lasts for a moment only, so the other rank's answer is made by hand."""
    group = dist.new_group()
    metricsync.all_gather(1, group)
    other, own = channel_for(group).roll_call, channel_for(None).roll_call
    for commits, ahead in ((other.commits - 1, set()), (other.commits, {1 - rank()})):
        answer = Progress(waiting_in=[(other.prefix, commits, [0, 1])])
        assert find_ahead({1 - rank(): answer}, own.prefix) == ahead


@needs_flight_recorder
@on_ranks()
def test_another_threads_collective_says_nothing_about_the_training():
    metricsync.configure(timeout=20)
    total = ours(SumMetric)
    barrier = threading.Thread(target=dist.barrier, args=(dist.new_group(),))
    for step in (1, 2):
        if step == 2 and rank() == 0:
            barrier.start()
            time.sleep(0.8)
        if step == 1 or rank() == 0:
            total.update(1)
        assert total.compute() == 1 + step
    if rank():
        barrier.start()
    barrier.join()


def reread_after_the_other_rank_has_ended(reader, how):
    metricsync.configure(timeout=20)
    total = ours(SumMetric)
    total.update(1)

    def values():
        return [total.compute().item() for _ in range(3 if rank() == reader else 1)]

    if how == "killed" and rank() == reader:
        return refusal(metricsync.SyncTimeoutError, values)
    found = values()
    if how == "killed":
        os._exit(0)
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize("reader", [0, 1])
def test_rereads_end_when_the_other_rank_has_left(ranks, reader):
    assert ranks.run(reread_after_the_other_rank_has_ended, reader, "left")[reader] == [2, 2, 2]


def test_a_rank_that_was_killed_may_have_had_news(ranks):
    reader, _ = ranks.attempt(reread_after_the_other_rank_has_ended, 0, "killed")
    assert "waiting for rank 1" in reader.value
