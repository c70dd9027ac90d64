"""Ctrl-C and threads never pair the wrong calls."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import exactly, group_works, on_ranks, ours, rank, refusal, short_waits
from torchmetrics import CatMetric, SumMetric

import metricsync
from metricsync import MismatchError, OrderError, SyncTimeoutError, TransportError
from metricsync.comm import PendingGather, channel_for, make_tag
from metricsync.exchange import flow


def interrupted(function):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        function()
    return time.monotonic() - start


@pytest.mark.parametrize(("size", "warm"), [(1, True), (100_000, True), (1, False)])
@on_ranks()
def test_ctrl_c_stops_a_wait_and_a_retry_gives_the_right_values(size, warm):
    metricsync.configure(timeout=20)
    if warm:
        metricsync.all_gather(None)
    rows = ours(CatMetric)
    for epoch in range(2):
        rows.update(torch.full((size,), float(epoch)))
        if epoch == 0:
            assert rank() == 0 or interrupted(rows.compute) < 10
            dist.barrier()
            if rank() == 0 and warm:
                assert "Rank 1 was interrupted by KeyboardInterrupt" in refusal(
                    SyncTimeoutError, rows.compute
                )
        exactly(rows.compute(), torch.full((2 * size,), float(epoch)))
        rows.reset()


@on_ranks()
def test_a_rank_interrupted_after_the_roll_call_pairs_with_no_later_epoch():
    total = ours(SumMetric)
    for value in (1, 10):
        total.update(value)
        if value == 10 and rank():
            with (
                mock.patch.object(flow, "move_and_merge", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                total.compute()
        else:
            assert total.compute() == 2 * value
            total.reset()
    if rank() == 0:
        total.update(100)
    assert "rank 1: was interrupted" in refusal(OrderError, total.compute)
    assert "epochs" in refusal(MismatchError, total.compute)


@on_ranks()
@short_waits()
def test_a_rank_interrupted_before_a_collective_frees_the_others():
    group, rows = dist.new_group(), torch.ones(100_000)
    if rank():
        with (
            mock.patch.object(PendingGather, "move_into", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            metricsync.all_cat(rows, group)
    else:
        assert "Rank 1 was interrupted" in refusal(TransportError, metricsync.all_cat, rows, group)
    assert "rank 0: left an earlier collective unfinished" in refusal(
        TransportError, metricsync.all_cat, rows, group
    )
    group_works()


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        start = threading.Barrier(len(functions))

        def run(index):
            threading.current_thread().name = f"metricsync {index}"  # named like ours, but still the user's
            start.wait()
            try:
                return functions[index]()
            finally:
                start.wait()  # so that both threads live to the end

        return list(pool.map(run, range(len(functions))))


@on_ranks()
def test_a_thread_that_waits_blocks_no_thread_with_another_group():
    """A rank's second call starts once its first is waiting, which needs the other rank's second."""
    metricsync.configure(timeout=10)
    groups = [None, dist.new_group()]
    for group in groups:
        metricsync.all_gather(None, group)

    def gather(index):
        return lambda: time.sleep(0.3 * (index != rank())) or metricsync.all_gather(index, groups[index])

    assert in_threads(gather(0), gather(1)) == [[0, 0], [1, 1]]


@pytest.mark.parametrize("kind", ["metric", "gather"])
@on_ranks()
def test_two_threads_on_one_group_are_refused_when_they_cross(kind):
    metrics = [ours(SumMetric) for _ in range(2)]
    first_is_done = threading.Event()

    def call(index):
        def refused():
            metrics[index].update(1)
            assert index == rank() or first_is_done.wait(20)
            function = metrics[index].compute if kind == "metric" else lambda: metricsync.all_gather(index)
            try:
                return refusal(OrderError, function)
            finally:
                first_is_done.set()

        return refused

    assert all("different threads" in message for message in in_threads(call(0), call(1)))


@on_ranks()
def test_two_threads_on_one_group_take_turns():
    metricsync.configure(timeout=5)

    def gathers(value):
        def run():
            with contextlib.suppress(OrderError):
                return metricsync.all_cat(torch.full((100_000,), value)).unique().tolist()

        return run

    for _ in range(4):
        assert in_threads(gathers(1), gathers(2)) in ([[1], [2]], [None, None])

    # In this turn the order is certain: the second thread asks while the first is inside its exchange.
    first_is_inside = threading.Event()

    def first():
        with channel_for(None).exchanging(str):
            first_is_inside.set()
            time.sleep(0.1 * rank())
            return gathers(1)()

    assert in_threads(first, lambda: first_is_inside.wait(20) and gathers(2)()) == [[1], [2]]


@on_ranks()
def test_one_worker_thread_may_have_any_name():
    found = []
    worker = threading.Thread(
        target=lambda: found.extend(metricsync.all_gather(rank())), name=f"own {rank()}"
    )
    worker.start()
    worker.join()
    assert found == [0, 1]


@on_ranks()
def test_backward_passes_in_different_orders_are_refused():
    inputs = [torch.ones(3, requires_grad=True) for _ in range(2)]
    losses = [metricsync.all_cat(rows, sync_grads=True).sum() for rows in inputs]
    assert "different gathers" in refusal(MismatchError, losses[rank()].backward)


@pytest.mark.parametrize("opens", [False, True])
@on_ranks()
def test_rounds_of_different_exchanges_never_pair(opens):
    channel, tag = channel_for(None), make_tag("same" if opens else f"own {rank()}", str)
    call = channel.open if opens and rank() else channel.follow_up
    assert "left an exchange halfway" in refusal(OrderError, call, tag, b"")
