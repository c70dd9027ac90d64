"""The background channel keeps out of the training's way, recovers from failures, and outlasts the group."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist
from comm_helpers import LARGE, SMALL, TAG, check_gather, eventually, start_again
from helpers import on_ranks, rank, refusal, short_waits

import metricsync
from metricsync import OrderError, StateError, SyncTimeoutError, TransportError
from metricsync.comm import (
    WorkerThread,
    background_channel_for,
    communication_count,
    current_job,
    make_tag,
    messages,
    post,
    transport,
)
from metricsync.comm import channel as channel_module
from metricsync.comm.watchdog import tombstone_key
from metricsync.compat import torch_names
from metricsync.wire import pack


@on_ranks(world=3)
@short_waits()
def test_it_starts_nothing_on_the_jobs_group_and_needs_gloo_only_for_large_messages():
    channel, before = background_channel_for(None), communication_count()
    time.sleep(0.3 * (rank() == 2))  # long enough for the others to look for dead ranks
    with mock.patch.object(torch_names, "make_gloo", wraps=torch_names.make_gloo) as make_gloo:
        check_gather(channel, SMALL)
        assert not make_gloo.called
        with mock.patch.object(messages, "_MOST_RANKS_WITH_SIZES", 2):
            check_gather(channel, SMALL)
        check_gather(channel, LARGE)
    assert make_gloo.call_count == 1 and communication_count() == before
    refusal(TransportError, lambda: channel.transport.group)


@on_ranks(deadline=20)
def test_each_channel_has_its_own_order():
    channels = [background_channel_for(group) for group in (None, dist.new_group())]
    with ThreadPoolExecutor() as threads:
        first = threads.submit(check_gather, channels[rank()], LARGE + rank())
        time.sleep(0.1)
        assert metricsync.all_gather(rank()) == [0, 1]
        assert not first.done()
        dist.barrier()
        check_gather(channels[1 - rank()], LARGE + 1 - rank())
        first.result()


@on_ranks(deadline=20)
def test_it_goes_on_while_the_training_waits_on_the_store():
    channel, store = background_channel_for(None), torch_names.group_store(dist.group.WORLD)
    with ThreadPoolExecutor() as threads:
        gathering = threads.submit(lambda: time.sleep(0.2) or check_gather(channel, LARGE))
        if rank() == 0:
            gathering.result()
            store.set("has the value", "1")
        store.wait(["has the value"])
        gathering.result()


@on_ranks()
def test_a_blocking_call_is_refused_on_the_workers_thread_and_on_no_thread_of_the_same_name():
    found = []
    worker = WorkerThread("compute", lambda: found.append(refusal(StateError, metricsync.all_gather, None)))
    namesake = threading.Thread(target=lambda: found.append(metricsync.all_gather(rank())), name=worker.name)
    for thread in (worker, namesake):
        thread.start()
        thread.join()
    assert "on the training's thread" in found[0] and found[1] == [0, 1]


def fail_to_listen():
    return mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="nowhere")


def fail_to_connect():
    return mock.patch.object(torch_names, "make_gloo", side_effect=RuntimeError("refused"))


def run_out_of_files():
    return mock.patch.object(transport, "spare_files", return_value=10)


def fail_in_the_collective():
    return mock.patch.object(
        transport.PrivateTransport, "start_all_to_all", side_effect=RuntimeError("reset")
    )


def fail_after_the_collective():
    start = transport.PrivateTransport.start_all_to_all
    return mock.patch.object(
        transport.PrivateTransport,
        "start_all_to_all",
        lambda *arguments: (
            start(*arguments).wait() and mock.Mock(**{"wait.side_effect": RuntimeError("reset")})
        ),
    )


@short_waits()
def fail_once(fault):
    channel = background_channel_for(None)
    with fault() if rank() == 1 else mock.MagicMock():
        message = refusal(TransportError, check_gather, channel, LARGE)
    check_gather(channel, SMALL)
    check_gather(channel, LARGE)
    return message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (fail_to_listen, "Set GLOO_SOCKET_IFNAME"),
        (fail_to_connect, "(refused). Set GLOO_SOCKET_IFNAME"),
        (run_out_of_files, "ulimit -n"),
        (fail_in_the_collective, "reset"),
        (fail_after_the_collective, "reset"),
    ],
)
def test_a_failure_on_one_rank_is_one_error_on_all_and_the_next_call_works(ranks, fault, words):
    (message,) = set(ranks.run(fail_once, fault, world=3, deadline=20))
    assert "rank 1" in message and words in message


@on_ranks(deadline=20)
@short_waits()
def test_a_collective_is_held_to_the_timeout_of_its_own_exchange():
    channel, start = background_channel_for(None), transport.PrivateTransport.start_all_to_all
    can_change = hasattr(dist.ProcessGroupGloo, "set_timeout")  # else gloo keeps its time for connecting
    with mock.patch.object(channel_module, "_CONNECT_SECONDS", 0.5 if can_change else 30):
        check_gather(channel, LARGE)

    def start_late(*arguments):
        time.sleep(0.8 * rank())
        return start(*arguments)

    with mock.patch.object(transport.PrivateTransport, "start_all_to_all", start_late):
        check_gather(channel, LARGE)
        with channel.exchanging(TAG.label, timeout=0.5):
            assert "did not finish within 0.5 s" in refusal(TransportError, check_gather, channel, LARGE)
    check_gather(channel, LARGE)


@on_ranks(deadline=20)
def test_a_rank_that_leaves_a_call_halfway_loses_only_that_call():
    channel = background_channel_for(None)
    with pytest.raises(MemoryError if rank() else OrderError), channel.exchanging(TAG.label):
        post(channel, TAG, pack(None))
        if rank():
            raise MemoryError
        channel.follow_up(make_tag("more", TAG.label))
    check_gather(channel, SMALL)


@on_ranks(deadline=20)
@short_waits()
def test_a_rank_that_has_left_the_job_is_named():
    check_gather(channel := background_channel_for(None), SMALL)
    if rank():
        dist.destroy_process_group()
    else:
        assert "rank 1, which has died or left" in refusal(SyncTimeoutError, check_gather, channel, SMALL)


@on_ranks()
def test_gloo_listens_on_the_address_that_reaches_the_store():
    del os.environ["GLOO_SOCKET_IFNAME"]
    with mock.patch.object(torch_names, "gloo_device", wraps=torch_names.gloo_device) as gloo_device:
        check_gather(background_channel_for(None), LARGE)
    gloo_device.assert_called_once_with("127.0.0.1", "")


def test_the_stores_own_machine_takes_the_address_that_reaches_another(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(transport, "address_towards", lambda host, _: f"towards {host}")
    addresses = [b"127.0.1.1", b"192.0.2.7"]
    assert transport.choose_interface("127.0.1.1", addresses) == ("towards 192.0.2.7", "")
    assert transport.choose_interface("192.0.2.7", addresses) == ("192.0.2.7", "")


def before_job_ends(finish):
    current_job().worker(lambda: mock.Mock(finish=finish))


@pytest.mark.parametrize("is_held", [False, True])
@on_ranks(deadline=30)
def test_pending_work_is_finished_when_the_group_is_destroyed(is_held):
    port, me, done = start_again(), rank(), []
    held, channels = dist.group.WORLD if is_held else None, [background_channel_for(None)]

    def finish():
        with ThreadPoolExecutor(1) as worker:
            done.append(worker.submit(check_gather, channels.pop(), LARGE).result())

    before_job_ends(finish)
    time.sleep(0.2 * me)
    dist.destroy_process_group()
    assert done == [None]
    del held

    def port_is_free():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    eventually(port_is_free)


def register_and_exit(path, has_group):
    if has_group:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before_job_ends(lambda: path.write_text(path.read_text() + "called"))


@pytest.mark.parametrize("has_group", [False, True])
def test_the_worker_is_finished_once_when_a_child_process_exits(ranks, tmp_path, has_group):
    (path := tmp_path / "calls").touch()
    child = multiprocessing.get_context("forkserver").Process(
        target=register_and_exit, args=(path, has_group)
    )
    child.start()
    child.join(60)
    assert path.read_text() == "called"


@on_ranks(world=1, deadline=20)
def test_ctrl_c_while_the_worker_finishes_still_stops_the_program():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before_job_ends(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        dist.destroy_process_group()
        threading.Event().wait(5)


@on_ranks(deadline=20)
def test_a_forked_child_has_a_worker_of_its_own_and_does_not_end_the_job():
    job, finished = current_job(), []
    before_job_ends(lambda: finished.append("parent"))
    check_gather(background_channel_for(None), SMALL)
    if (child := os.fork()) == 0:
        try:
            before_job_ends(lambda: finished.append("child"))
            job.shut_down()
        finally:
            os._exit(finished != ["child"])
    assert os.waitpid(child, 0)[1] == 0
    assert job.store.read(tombstone_key(job.store, rank())) is None
    dist.barrier()
