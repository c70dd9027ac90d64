import multiprocessing
import os
import subprocess
import time

import pytest
import torch.distributed as dist
from helpers import rank, world

from metricsync import settings
from metricsync.testing import RankPool, RanksFailed


def report():
    settings_were = settings.current.timeout
    settings.configure(timeout=1)
    return rank(), world(), os.getpid(), settings_were


def misbehave():
    if rank() == 0:
        time.sleep(60)
    return os._exit(7) if rank() == 1 else 1 / 0


def fail_while_awaited():
    assert rank() == 0, "on purpose"
    dist.barrier()


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def test_processes_are_reused_until_one_crashes_or_hangs(ranks):
    first = ranks.run(report, world=3)
    assert [row[:2] for row in first] == [(0, 3), (1, 3), (2, 3)]
    with pytest.raises(RanksFailed, match=r"(?s)rank 1 raised.*on purpose") as failure:
        ranks.run(fail_while_awaited, deadline=20)
    assert "hung" not in str(failure.value)
    assert ranks.run(report, world=3, store="file") == first
    outcomes = ranks.attempt(misbehave, world=3, deadline=2)
    assert [outcome.status for outcome in outcomes] == ["hung", "crashed", "raised"]
    assert "7" in outcomes[1].detail and "ZeroDivisionError" in outcomes[2].detail
    assert all(is_gone(row[2]) for row in first)
    assert ranks.run(rank) == [0, 1]


def test_bad_arguments_start_nothing():
    with pytest.raises(TypeError, match="top of a module"):
        RankPool().run(lambda: 0)
    with pytest.raises(ValueError, match="world=0"):
        RankPool().run(report, world=0)


def start_a_pool_and_end(pipe, abruptly):
    pool = RankPool("fork")
    pipe.send(pool.run(os.getpid, world=1))
    if abruptly:
        os._exit(1)


@pytest.mark.usefixtures("ranks")  # for its fork server
@pytest.mark.parametrize("abruptly", [False, True])
def test_no_rank_outlives_its_parent(abruptly):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    context.Process(target=start_a_pool_and_end, args=(theirs, abruptly)).start()
    assert ours.poll(60)
    (pid,) = ours.recv()
    deadline = time.monotonic() + 10
    while not is_gone(pid):
        assert time.monotonic() < deadline
        time.sleep(0.1)
