"""Time the roll call of many simulated ranks, each a thread with its own connection to a real TCPStore."""

from __future__ import annotations

import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from metricsync.comm.group import inline_limit
from metricsync.comm.log import ARRIVAL, entry
from metricsync.comm.posting import HEADER
from metricsync.comm.rollcall import RollCall, make_topic
from metricsync.testing.pool import RankPool

_PROCESSES = 2
_ROUNDS = 8


def run(ranks: int) -> int:
    import resource  # here, because Windows lacks it and the other commands must run there

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * ranks + 1024), most_files))
    # torch looks up a name for each connection, and a name server may drop so many queries.
    os.environ["RES_OPTIONS"] = "attempts:0"
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    record = bytes(HEADER.size + inline_limit(ranks))  # the largest that any state produces
    with RankPool() as pool:
        spans = pool.run(_simulate, server.port, ranks, record, world=_PROCESSES, deadline=600)
    first, *later = (max(end for _, end in one) - min(start for start, _ in one) for one in zip(*spans))
    posted = len(entry(ARRIVAL, 0, bytes(8), record))
    print(f"{ranks} ranks: {statistics.median(later):.2f} s a round, the median of {len(later)}")
    print(f"slowest round: {max(later):.2f} s")
    print(f"first round, with its handshake: {first:.2f} s")
    print(f"each rank posts {posted} bytes a round, and reads {2 * ranks * posted:,} at most")
    return 0


def _simulate(port: int, world: int, record: bytes) -> list[tuple[float, float]]:
    """When each round started and ended for this process's share of the ranks."""
    # Real ranks share no interpreter lock. Each thread that waits for ours would wake every 5 ms for it.
    sys.setswitchinterval(10)
    mine = range(dist.get_rank(), world, _PROCESSES)
    topic = make_topic("crowd", lambda: "a simulated metric")
    marks: list[float] = []

    def between_rounds() -> None:
        marks.append(time.time())
        dist.barrier()
        marks.append(time.time())

    gate = threading.Barrier(len(mine), between_rounds, timeout=300)

    def take_part(rollcall: RollCall) -> None:
        for _ in range(_ROUNDS):
            gate.wait()
            rollcall.call(topic, record, timeout=120)
        gate.wait()

    members = [RollCall(dist.TCPStore("127.0.0.1", port), rank, range(world), host=0) for rank in mine]
    with ThreadPoolExecutor(len(mine)) as threads:
        list(threads.map(take_part, members))
    return list(zip(marks[1::2], marks[2::2]))
