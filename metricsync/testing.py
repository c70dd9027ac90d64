"""Real gloo ranks for anyone's tests, which run one function after another, each time under a deadline.

With `pytest_plugins = ["metricsync.testing"]` in conftest.py:

>>> def test_total(ranks):
...     assert ranks.run(evaluate, world=3) == [expected] * 3
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from metricsync.compat.torch_names import collectives_started
from metricsync.errors import name_ranks
from metricsync.matching import live_metrics
from metricsync.settings import configure

_START_SECONDS = 120.0
_Result = TypeVar("_Result")
Rendezvous = Literal["tcp", "file"]


@dataclass(frozen=True)
class Outcome:
    """How one rank's call ended. `detail` holds the traceback or the exit code."""

    rank: int
    status: Literal["returned", "raised", "crashed", "hung"]
    value: Any = None
    detail: str = ""


class RanksFailed(AssertionError):
    def __init__(self, outcomes: list[Outcome]) -> None:
        self.outcomes = outcomes
        failed = (outcome for outcome in outcomes if outcome.status != "returned")
        super().__init__(
            "\n".join(f"rank {outcome.rank} {outcome.status}: {outcome.detail}" for outcome in failed)
        )


class RankPool:
    """Starts processes as needed and reuses them. Each call gets a new process group and default settings.

    The function and its arguments are pickled, so define it at the top of a module. It takes its rank from
    `torch.distributed`.

    Args:
        start_method: "forkserver" starts ranks far sooner, given `multiprocessing.set_forkserver_preload`.
    """

    def __init__(self, start_method: Literal["spawn", "forkserver", "fork"] = "spawn") -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self._workers: list[tuple[BaseProcess, Connection]] = []
        # Also at exit, and before multiprocessing starts to wait for its children there.
        Finalize(self, _kill_workers, args=(self._workers,), exitpriority=10)

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        function: Callable[..., _Result],
        *args: object,
        world: int = 2,
        deadline: float = 60,
        store: Rendezvous = "tcp",
    ) -> list[_Result]:
        """Each rank's return value. Raises `RanksFailed`, with the tracebacks, unless every rank returns."""
        outcomes = self.attempt(function, *args, world=world, deadline=deadline, store=store)
        if any(outcome.status != "returned" for outcome in outcomes):
            raise RanksFailed(outcomes)
        return [outcome.value for outcome in outcomes]

    def attempt(
        self,
        function: Callable[..., object],
        *args: object,
        world: int = 2,
        deadline: float = 60,
        store: Rendezvous = "tcp",
    ) -> list[Outcome]:
        """Each rank's `Outcome`. The deadline, in seconds, starts once the ranks are up."""
        if world < 1 or not deadline > 0 or store not in ("tcp", "file"):
            raise ValueError(
                f"world={world!r}, deadline={deadline!r}, store={store!r}: give at least one rank, seconds "
                "above 0, and 'tcp' or 'file'."
            )
        try:
            job = pickle.dumps((function, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"Cannot send {function!r} to the ranks ({error}). Define it at the top of a module, and "
                "pass arguments that can be pickled."
            ) from error
        try:
            with tempfile.TemporaryDirectory() as folder:
                self._launch(job, world, Path(folder, "store") if store == "file" else None)
                outcomes = self._receive(world, deadline)
                if any(outcome.status in ("crashed", "hung") for outcome in outcomes):
                    self.close()
                else:
                    self._send(world, "leave")
                    self._require_replies(world, "leave the group")
        except BaseException:
            self.close()
            raise
        return outcomes

    def close(self) -> None:
        """End the processes. The pool starts new ones if it is used again."""
        _kill_workers(self._workers)

    def _launch(self, job: bytes, world: int, file: Path | None) -> None:
        if not all(process.is_alive() for process, _ in self._workers):
            self.close()
        while len(self._workers) < world:
            ours, theirs = self._context.Pipe()
            # Not a daemon, so that it may start processes of its own, such as a DataLoader's.
            process = self._context.Process(target=_serve, args=(len(self._workers), theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        self._send(world, (sys.path, job, world, file))
        self._send(world, self._require_replies(world, "start")[0])  # rank 0's port
        self._require_replies(world, "form a group")

    def _send(self, world: int, message: object) -> None:
        for _, pipe in self._workers[:world]:
            pipe.send(message)

    def _require_replies(self, world: int, step: str) -> list[object]:
        outcomes = self._receive(world, _START_SECONDS)
        if failed := [outcome for outcome in outcomes if outcome.status != "returned"]:
            who = name_ranks(outcome.rank for outcome in failed)
            raise RuntimeError(f"{who} could not {step}: {failed[0].status}: {failed[0].detail}")
        return [outcome.value for outcome in outcomes]

    def _receive(self, world: int, seconds: float) -> list[Outcome]:
        end = time.monotonic() + seconds
        outcomes = [Outcome(rank, "hung", detail=f"no answer within {seconds:g} s") for rank in range(world)]
        waiting: dict[Any, int] = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:world])}
        while waiting and (ready := wait(list(waiting), max(0, end - time.monotonic()))):
            for rank in map(waiting.pop, ready):
                process, pipe = self._workers[rank]
                try:
                    outcomes[rank] = Outcome(rank, *pickle.loads(pipe.recv_bytes()))
                except (EOFError, ConnectionError):
                    process.join(5)
                    outcomes[rank] = Outcome(rank, "crashed", detail=f"exit code {process.exitcode}")
        return outcomes


def _kill_workers(workers: list[tuple[BaseProcess, Connection]]) -> None:
    for process, _ in workers:
        process.kill()
    while workers:
        process, pipe = workers.pop()
        process.join()
        pipe.close()


def _serve(rank: int, pipe: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with contextlib.suppress(EOFError):
        while True:
            _serve_one(rank, pipe)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve_one(rank: int, pipe: Connection) -> None:
    sys.path[:], job, world, file = pipe.recv()
    configure(timeout=None, chunk_bytes=None, shard_above=None, stacks=None)
    live_metrics.clear()  # the ranks may have run different numbers of earlier calls
    environment = dict(os.environ)
    held: dict[str, Any] = {}

    def prepare() -> int:
        held["function"], held["args"] = pickle.loads(job)
        if rank or file:
            return 0
        # The system picks the port, so that pools running side by side cannot collide.
        held["store"] = dist.TCPStore("127.0.0.1", 0, world, is_master=True, wait_for_workers=False)
        return int(held["store"].port)

    def form_group(port: int) -> None:
        if "store" not in held:
            held["store"] = dist.FileStore(str(file), -1) if file else dist.TCPStore("127.0.0.1", port, world)
        dist.init_process_group("gloo", store=held["store"], rank=rank, world_size=world)

    def leave_group() -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    _answer(pipe, prepare)
    _answer(pipe, form_group, pipe.recv())
    if not _answer(pipe, held["function"], *held["args"]):
        leave_group()  # peers that wait for this rank in a collective then fail instead of hanging
        gc.collect()
    pipe.recv()
    held.clear()
    os.environ.clear()
    os.environ.update(environment)
    _answer(pipe, leave_group)


def _answer(pipe: Connection, function: Callable[..., object], *args: object) -> bool:
    # Plain pickle: the pipe's own would hand tensors over in shared memory that dies with this process.
    try:
        reply, returned = pickle.dumps(("returned", function(*args))), True
    except BaseException:
        reply, returned = pickle.dumps(("raised", None, traceback.format_exc())), False
    pipe.send_bytes(reply)
    return returned


__all__ = ["Outcome", "RankPool", "RanksFailed", "collectives_started", "run"]


def run(function: Callable[..., _Result], *args: object, **options: Any) -> list[_Result]:
    """`RankPool.run` on ranks that last for this one call."""
    with RankPool() as pool:
        return pool.run(function, *args, **options)


if importlib.util.find_spec("pytest"):
    import pytest

    @pytest.fixture(scope="session")
    def ranks() -> Iterator[RankPool]:
        """A pool for the whole session. Each pytest-xdist worker has its own."""
        with RankPool() as pool:
            yield pool
