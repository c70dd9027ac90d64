"""Time the roll call of many simulated ranks on a real TCPStore, and count the store's traffic."""

from __future__ import annotations

import contextlib
import logging
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import NamedTuple, cast

import torch.distributed as dist

from metricsync.comm.messages import HEADER
from metricsync.comm.rollcall import RollCall, make_tag
from metricsync.comm.store import JobStore, RunId
from metricsync.comm.transport import Transport
from metricsync.comm.watchdog import Watchdog
from metricsync.errors import SyncTimeoutError
from metricsync.testing import RankPool

_PROCESSES = 2
_ROUNDS = 5  # after the first, and before the one with a rank absent


class Cost(NamedTuple):
    """Of one round, over all the ranks."""

    seconds: float
    store_seconds: float  # of the CPU, in the store's own process
    requests: int
    bytes: int
    typical_bytes: int  # that one rank reads and writes: the median


def run(ranks: int) -> int:
    with RankPool() as pool:
        first, *later, absent = measure(ranks, pool)
    typical = Cost(*(statistics.median_low(column) for column in zip(*later)))
    print(f"{ranks} ranks:{'seconds':>32}{'store CPU':>11}{'requests':>10}{'bytes':>13}{'a rank':>8}")
    rows = {
        "first round, with the handshake": first,
        "later rounds, the median": typical,
        "one rank absent": absent,
    }
    for name, (seconds, store_seconds, requests, size, own) in rows.items():
        print(f"{name:35}{seconds:8.2f}{store_seconds:11.3f}{requests:10,}{size:13,}{own:8,}")
    print(f"With a rank absent, the others give up after {_timeout(ranks):g} s.")
    return 0


def measure(ranks: int, pool: RankPool) -> list[Cost]:
    import resource  # here, because Windows lacks it and the other commands must run there

    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(most_files, 3 * ranks + 1024)), most_files))
    # torch looks up a name for each connection, and a name server may drop so many queries.
    os.environ["RES_OPTIONS"] = "attempts:0"
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with ThreadPoolExecutor(1) as thread:
        finished = threading.Event()
        thread.submit(_tell_cpu_time, server.port, finished)
        try:
            reports = pool.run(_simulate, server.port, ranks, world=_PROCESSES, deadline=900)
        finally:
            finished.set()
            server.set("clock asked", "1")
    return [_combine(*rounds) for rounds in zip(*reports)]


def _timeout(ranks: int) -> float:
    return max(0.5, ranks / 500)


def _tell_cpu_time(port: int, finished: threading.Event) -> None:
    """The store's thread is the only one in this process that works, so the process's time is the store's."""
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(hours=1))
    while (key := store.get("clock asked").decode()) and not finished.is_set():
        store.delete_key("clock asked")
        store.set(key, str(time.process_time()))


class _Report(NamedTuple):
    """One process's part of one round."""

    start: float
    end: float
    store_seconds: float
    requests: list[int]
    bytes: list[int]


def _combine(*parts: _Report) -> Cost:
    sizes = [size for part in parts for size in part.bytes]
    seconds = max(part.end for part in parts) - min(part.start for part in parts)
    requests = sum(sum(part.requests) for part in parts)
    return Cost(seconds, parts[0].store_seconds, requests, sum(sizes), statistics.median_low(sizes))


class _CountingStore:
    """A connection that counts its requests, and the bytes of their keys and values."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self.requests, self.bytes = store, 0, 0

    def __getattr__(self, name: str) -> Callable[..., object]:
        def call(*args: object) -> object:
            result = getattr(self._store, name)(*args)
            parts = [
                part for item in (*args, result) for part in (item if isinstance(item, list) else [item])
            ]
            self.requests += 1
            self.bytes += sum(
                len(part) if isinstance(part, (str, bytes)) else 8 for part in parts if part is not None
            )
            return result

        return call


class _Rank:
    """A simulated rank. It has no process group, so the ranks that it waits for are silent and alive."""

    can_probe = True

    def __init__(self, port: int, rank: int, world: int) -> None:
        self.rank, self.ranks = rank, range(world)
        self.connections = [_CountingStore(dist.TCPStore("127.0.0.1", port)) for _ in range(2)]
        shared, for_waiting = cast(list[dist.Store], self.connections)
        store = JobStore(shared, rank, world)
        store.connections.allowance, store.connections.connect = 1, lambda: for_waiting
        run_id = RunId(store, shared, rank, self.ranks)
        self.roll_call = RollCall(store, run_id, Watchdog(store, run_id, cast(Transport, self)), rank, host=0)

    def is_connected_to(self, rank: int) -> bool:
        return True

    def take_counts(self) -> tuple[int, int]:
        counts = (
            sum(store.requests for store in self.connections),
            sum(store.bytes for store in self.connections),
        )
        for store in self.connections:
            store.requests = store.bytes = 0
        return counts


@contextlib.contextmanager
def _as_separate_processes() -> Iterator[None]:
    """Real ranks share no interpreter lock. Each thread that waits for ours would wake every 5 ms for it."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(10)
    logging.disable(logging.WARNING)  # the rank that is absent is so on purpose
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        logging.disable(logging.NOTSET)


def _simulate(port: int, world: int) -> list[_Report]:
    """Runs this process's share of the ranks, each as a thread."""
    members = [_Rank(port, rank, world) for rank in range(dist.get_rank(), world, _PROCESSES)]
    tag, record = make_tag("crowd", lambda: "a simulated metric"), bytes(2 + HEADER.size)
    clock = dist.TCPStore("127.0.0.1", port)
    reports: list[_Report] = []
    marks: list[tuple[float, float]] = []

    def between_rounds() -> None:
        end = time.time()
        dist.barrier()
        store_time = 0.0
        if dist.get_rank() == 0:
            clock.set("clock asked", key := f"clock {len(marks)}")
            store_time = float(clock.get(key))
        requests, sizes = zip(*(member.take_counts() for member in members))
        if marks:
            reports.append(_Report(marks[-1][0], end, store_time - marks[-1][1], list(requests), list(sizes)))
        dist.barrier()
        marks.append((time.time(), store_time))

    gate = threading.Barrier(len(members), between_rounds, timeout=600)

    def take_part(member: _Rank) -> None:
        for _ in range(1 + _ROUNDS):
            gate.wait()
            member.roll_call.call(tag, record, lambda: 300)
        gate.wait()
        if member.rank != world - 1:
            with contextlib.suppress(SyncTimeoutError):
                member.roll_call.call(tag, record, lambda: _timeout(world))
        gate.wait()

    with _as_separate_processes(), ThreadPoolExecutor(len(members)) as threads:
        list(threads.map(take_part, members))
    return reports
