"""A thread on each rank that tells waiting ranks where this one is.

It sleeps in the store's `wait`, on a connection of its own, so it costs a healthy job nothing. It has to end
before the store does, or torch prints a warning: a rank that hosts the store first stops all the responders.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import threading
import time
import weakref
from multiprocessing.util import Finalize

import torch.distributed as dist

from metricsync import settings
from metricsync.callsite import describe_main_thread
from metricsync.comm.group import WITHOUT_STORE, backends_of, checks_sequence_numbers
from metricsync.comm.store import FOR_EVER, JobStore, job_store, read_key

_LISTENING = "metricsync/listening"  # counts the responders
_STOP = b"stop\n"
_STOP_SECONDS = 1.0
_POLL_SECONDS = 0.2


def question_key(rank: int) -> str:
    """Each line under this key is `_STOP`, or the key to append an answer to."""
    return f"metricsync/question {rank}"


def farewell_key(rank: int) -> str:
    return f"metricsync/farewell {rank}"


class _Responder:
    def __init__(self, store: JobStore, rank: int, world: int, says_farewell: bool) -> None:
        self._store, self._rank, self._world, self._says_farewell = store, rank, world, says_farewell
        self._connection = store.root
        self._stopping, self._nudge = threading.Event(), threading.Event()
        self._has_ended = False  # from then on, the store may have gone
        self._lock = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="metricsync responder", daemon=True)

    def stop(self) -> None:
        """Runs when the default process group is destroyed, or the process exits."""
        store, deadline = self._store, time.monotonic() + _STOP_SECONDS
        is_host = store.is_in_rank_zero and self._rank == 0
        with contextlib.suppress(RuntimeError):
            with self._lock:
                self._stopping.set()
                self._nudge.set()
                if not self._has_ended and self._says_farewell and not store.is_deleted():
                    store.set(farewell_key(self._rank), " ".join(store.generations).encode())
                if not self._has_ended and not store.is_file:  # one that polls has been nudged
                    for rank in range(self._world) if is_host else [self._rank]:
                        store.append(question_key(rank), _STOP)
            self.thread.join(_STOP_SECONDS)
            while is_host and store.root.add(_LISTENING, 0) > 0 and time.monotonic() < deadline:
                time.sleep(0.002)

    def _run(self) -> None:
        key = question_key(self._rank)
        try:
            self._connection.delete_key(key)  # an earlier life of the job may have left it
            self._count_as_listening(1)
            connecting = threading.Thread(target=self._connect, name="metricsync connect", daemon=True)
            connecting.start()
            while self._await_question(key):
                questions = (read_key(self._connection, key) or b"").splitlines(keepends=True)
                self._connection.delete_key(key)
                if _STOP in questions:
                    break
                self._answer(questions)
            self._end()
            connecting.join(_STOP_SECONDS / 2)
            self._count_as_listening(-1)
        except RuntimeError:  # the store has gone
            self._end()

    def _count_as_listening(self, change: int) -> None:
        if self._store.is_in_rank_zero:
            self._connection.add(_LISTENING, change)

    def _connect(self) -> None:
        with contextlib.suppress(RuntimeError):
            if connect := self._store.connector():
                self._connection = connect()
                self._nudge.set()

    def _await_question(self, key: str) -> bool:
        """It polls while it has only the shared connection, since connecting can stall for seconds."""
        while not self._stopping.is_set():
            if self._store.is_deleted():
                return False
            if self._connection is not self._store.root:
                self._connection.wait([key], FOR_EVER)
                break
            if self._connection.check([key]):
                break
            self._nudge.wait(_POLL_SECONDS)
            self._nudge.clear()
        return not self._stopping.is_set()

    def _answer(self, questions: list[bytes]) -> None:
        place = describe_main_thread() if settings.current.stacks else "does not send its stack."
        for question in questions:
            self._connection.append(question.decode().strip(), json.dumps([self._rank, place]) + "\n")  # type: ignore[attr-defined]

    def _end(self) -> None:
        with self._lock:
            self._has_ended = True


_started: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_starting = threading.Lock()
_watcher: threading.Thread | None = None


def start_responder() -> None:
    """Start this rank's responder unless it has one: now, or as soon as there is a process group."""
    global _watcher
    group = dist.group.WORLD
    if group is None:
        may_be_a_rank = "WORLD_SIZE" in os.environ or multiprocessing.parent_process() is not None
        if may_be_a_rank and not (_watcher and _watcher.is_alive()):
            _watcher = threading.Thread(target=_start_with_group, name="metricsync watcher", daemon=True)
            _watcher.start()
    elif group not in _started:
        with _starting:
            if group not in _started:
                _started.add(group)
                _start_for(group)


def _start_with_group() -> None:
    while dist.group.WORLD is None:
        time.sleep(0.5)
    with contextlib.suppress(RuntimeError, ValueError):  # the group has been destroyed again
        start_responder()


def _start_for(group: dist.ProcessGroup) -> None:
    backends = set(backends_of(group).values())
    if group.size() > 1 and not backends & WITHOUT_STORE:
        says_farewell = backends != {"gloo"} or checks_sequence_numbers()
        responder = _Responder(job_store(group), group.rank(), group.size(), says_farewell)
        responder.thread.start()
        # Unlike atexit, this also runs in multiprocessing's children, and never in a forked loader worker.
        Finalize(group, responder.stop, exitpriority=0)
