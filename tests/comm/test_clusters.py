"""What real launchers, stores and networks do: file limits, NATs, lazy connections and shared stores."""

import contextlib
import os
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from comm_helpers import SMALL, check_gather, eventually, start_again
from helpers import on_ranks, ours, rank, refusal, short_waits
from torchmetrics import SumMetric

import metricsync
from metricsync import SyncTimeoutError
from metricsync.comm import background_channel_for, store, watchdog
from metricsync.comm.store import JobStore
from metricsync.compat import torch_names


def take_turns_to_be_late(turns, seconds=0.05):
    for turn in range(turns):
        time.sleep(seconds * (rank() == turn % 2))
        assert metricsync.all_gather(turn) == [turn] * dist.get_world_size()


def counted_clones():
    return mock.patch.object(store, "clone_store", wraps=torch_names.clone_store)


@short_waits()
def wait_on_lazy_groups(stays_set):
    """Only one side of a pair dials, so a probe blocks on one rank or the other."""
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    groups = [dist.new_group(timeout=timedelta(seconds=60)) for _ in range(2)]
    if not stays_set:
        del os.environ["TORCH_GLOO_LAZY_INIT"]
    metricsync.configure(timeout=0.3)
    with mock.patch.object(torch_names, "send_probe", wraps=torch_names.send_probe) as probe:
        message = refusal(SyncTimeoutError, metricsync.all_gather, None, groups[rank()])
    dist.barrier()
    assert "Gave up after 0.3 s" in message and probe.called != stays_set


@pytest.mark.parametrize("stays_set", [True, False])
def test_the_timeout_holds_where_gloo_connects_lazily(ranks, stays_set):
    ranks.run(wait_on_lazy_groups, stays_set, deadline=15)
    ranks.close()  # a probe may still be waiting


@on_ranks(world=3)
def test_a_host_with_few_files_to_spare_keeps_them():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if rank() == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 3, limits[1]))
    try:
        with counted_clones() as clone:
            take_turns_to_be_late(4)
            check_gather(background_channel_for(None), SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not clone.called


@pytest.mark.parametrize(("world", "is_host", "each"), [(8, True, 4), (128, False, 3), (500, False, 0)])
def test_the_ranks_take_at_most_half_of_the_hosts_spare_files(world, is_host, each):
    with mock.patch.object(store, "spare_files", return_value=1000):
        assert store.affordable_connections(world, is_host) == each


@on_ranks()
def test_threads_that_come_and_go_share_one_connection():
    with counted_clones() as clone:
        take_turns_to_be_late(4)
        eventually(lambda: clone.call_count >= 2)  # the reporter's, and the one for waiting
        before = clone.call_count
        for _ in range(4):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(take_turns_to_be_late, 2, 0.02).result()
    assert clone.call_count == before


class Relay:
    """Forwards connections to a store. After `forget`, all but torch's own fall silent, as behind a NAT."""

    def connect(self, port):
        self._server, self._accepted, self._silent = socket.create_server(("127.0.0.1", 0)), 0, ()
        threading.Thread(target=self._accept, args=[port], daemon=True).start()
        return dist.TCPStore(*self._server.getsockname())

    def forget(self):
        self._silent = range(1, self._accepted)

    def _accept(self, port):
        while True:
            near, far = self._server.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in ((near, far), (far, near)):
                ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(self._accepted, *ends), daemon=True).start()
            self._accepted += 1

    def _pump(self, number, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if number not in self._silent:
                    sink.sendall(data)


@short_waits()
def lose_idle_connections():
    start_again((relay := Relay()).connect)
    take_turns_to_be_late(6)
    check_gather(channel := background_channel_for(None), SMALL)
    if rank():
        relay.forget()
    # Only the first ranks to arrive read the log while they wait. The others rely on their connection.
    with mock.patch("metricsync.comm.rollcall._keeps_watch", return_value=False):
        take_turns_to_be_late(4)
        time.sleep(0.1)
        with mock.patch.object(store, "_IDLE_SECONDS", 0.1):
            check_gather(channel, SMALL)
    dist.barrier()


def test_a_connection_that_was_silently_dropped_stalls_nobody(ranks):
    ranks.run(lose_idle_connections, deadline=30)
    ranks.close()  # the relay's threads remain


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="needs torch 2.8")
def test_connections_are_clones_so_that_they_keep_the_stores_options():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=123))
    assert JobStore(server).connections.open().result().timeout == timedelta(seconds=123)


def test_jobs_that_share_a_store_do_not_ask_each_others_reporters():
    shared = dist.HashStore()
    first, again, other = (
        watchdog.question_key(JobStore(dist.PrefixStore(job, shared)), 1) for job in ("a", "a", "b")
    )
    assert first == again != other


def test_a_wait_outlasts_the_longest_that_the_store_allows():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    threading.Timer(0.25, server.set, ("late", "1")).start()
    with mock.patch.object(store, "_LONGEST_WAIT", timedelta(seconds=0.1)):
        store.wait_for_key(torch_names.clone_store(server), "late")
    assert server.check(["late"])


@on_ranks()
@short_waits()
def test_a_rank_that_trains_on_a_thread_says_where_that_thread_is():
    metricsync.configure(timeout=0.3)

    def training():
        total = ours(SumMetric)
        total.update(1)
        dist.barrier()
        message = None if rank() else refusal(SyncTimeoutError, total.compute)
        dist.barrier()
        return message

    with ThreadPoolExecutor(1) as thread:
        message = thread.submit(training).result()
    assert rank() or "rank 1: is in training" in message
