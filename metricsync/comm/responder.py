"""A thread on each rank that tells waiting ranks where this one is, and the end of the job.

It sleeps in the store's `wait`, on a connection of its own, so it costs a healthy job nothing. It has to end
before the store does, or torch prints a warning: a rank that hosts the store first stops all the reporters.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.util import Finalize, is_exiting

import torch.distributed as dist

from metricsync import settings
from metricsync.callsite import user_frames
from metricsync.comm.connections import ends_within, wait_for_key
from metricsync.comm.group import WITHOUT_STORE, backends_of
from metricsync.comm.progress import Progress, own_progress
from metricsync.comm.store import JobStore, job_store, read_key
from metricsync.compat.python_names import thread_frame
from metricsync.compat.torch_names import default_group_lifetime

STACK, PROGRESS = "stack", "progress"  # what a rank can be asked for
_STOP = b"stop\n"
_STOP_SECONDS = 1.0
_POLL_SECONDS = 0.2
_FRAMES_SHOWN = 3


def question_key(store: JobStore, rank: int) -> str:
    """Each line under this key is `_STOP`, or `STACK` or `PROGRESS` and the key to append the answer to."""
    return f"{store.prefix}question {rank}"


def tombstone_key(store: JobStore, rank: int) -> str:
    return f"{store.prefix}farewell {rank}"


class StackReporter:
    def __init__(self, store: JobStore, rank: int, world: int) -> None:
        self._store, self._rank, self._world = store, rank, world
        self._connection = store.root
        self._opening: Future[dist.Store] | None = None
        self._stopping = threading.Event()
        self._has_ended = False  # from then on, the store may have gone
        self._lock = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="metricsync reporter", daemon=True)

    def stop(self) -> None:
        store, deadline = self._store, time.monotonic() + _STOP_SECONDS
        is_host = store.is_in_rank_zero and self._rank == 0
        with contextlib.suppress(RuntimeError):
            with self._lock:
                self._stopping.set()
                if not self._has_ended and store.run_ids and not store.is_deleted():
                    store.set(tombstone_key(store, self._rank), " ".join(store.run_ids).encode())
                if not self._has_ended and not store.is_file:  # one that polls has seen the event
                    for rank in range(self._world) if is_host else [self._rank]:
                        store.append(question_key(store, rank), _STOP)
            self.thread.join(_STOP_SECONDS)
            while is_host and self._count_listeners(store.root, 0) > 0 and time.monotonic() < deadline:
                time.sleep(0.002)

    def _run(self) -> None:
        try:
            key = question_key(self._store, self._rank)
            self._connection.delete_key(key)  # an earlier life of the job may have left it
            self._count_listeners(self._connection, 1)
            while self._await_question(key):
                questions = (read_key(self._connection, key) or b"").splitlines(keepends=True)
                self._connection.delete_key(key)
                if _STOP in questions:
                    self._store.is_closing = True
                    break
                self._answer(questions)
            self._end()
            if self._opening:
                ends_within(self._opening, _STOP_SECONDS / 2)
            self._count_listeners(self._connection, -1)
        except RuntimeError:  # the store has gone
            self._end()

    def _count_listeners(self, connection: dist.Store, change: int) -> int:
        return connection.add(self._store.prefix + "listening", change) if self._store.is_in_rank_zero else 0

    def _await_question(self, key: str) -> bool:
        """It polls for as long as it has only the shared connection."""
        store = self._store
        while not (self._stopping.is_set() or store.is_deleted()):
            store.learn_allowance()
            if self._opening is None and store.connections.reserve():
                self._opening = store.connections.open()
            if (
                self._opening
                and ends_within(self._opening, _POLL_SECONDS / 4)
                and not self._opening.exception()
            ):
                self._connection = self._opening.result()
                wait_for_key(self._connection, key)
            elif not self._connection.check([key]):
                self._stopping.wait(_POLL_SECONDS)
                continue
            return not self._stopping.is_set()
        return False

    def _answer(self, questions: list[bytes]) -> None:
        asked = [question.decode().strip().split(" ", 1) for question in set(questions)]
        answers: dict[str, object] = {}
        for subject, key in asked:
            if subject not in answers:
                answers[subject] = _progress() if subject == PROGRESS else _describe_training()
            self._connection.append(key, json.dumps([self._rank, answers[subject]]) + "\n")  # type: ignore[attr-defined]

    def _end(self) -> None:
        with self._lock:
            self._has_ended = True


_training_thread = threading.main_thread()


def note_training_thread() -> None:
    """The training runs on the thread that last used a metric. Under Ray Train that is not the main one."""
    global _training_thread
    if not (thread := threading.current_thread()).name.startswith("metricsync"):
        _training_thread = thread


def _progress() -> Progress:
    try:
        return own_progress()
    except (KeyError, RuntimeError, ValueError):  # the training's thread is making or destroying a group
        return Progress()


def _describe_training() -> str:
    """Where the user's code is: file, line and function only, and never a value."""
    if not settings.current.stacks:
        return "does not send its stack."
    for innermost in filter(None, map(thread_frame, (_training_thread, threading.main_thread()))):
        if stacks := [
            f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"
            for frame in itertools.islice(user_frames(innermost), _FRAMES_SHOWN)
        ]:
            return "is in " + ", called from ".join(stacks)
    return "is in none of the program's own code."


_started: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_starting = threading.Lock()
_watcher: threading.Thread | None = None


def start_stack_reporter() -> None:
    """Start this rank's reporter unless it has one: now, or as soon as there is a process group."""
    global _watcher
    note_training_thread()
    group = dist.group.WORLD
    if group is None:
        may_be_a_rank = "WORLD_SIZE" in os.environ or multiprocessing.parent_process() is not None
        if may_be_a_rank and not (_watcher and _watcher.is_alive()):
            _watcher = threading.Thread(target=_start_with_group, name="metricsync watcher", daemon=True)
            _watcher.start()
    elif group not in _started:
        with _starting:
            if group not in _started:
                _start_for(group)
                _started.add(group)


def _start_with_group() -> None:
    while dist.group.WORLD is None:
        time.sleep(0.5)
    with contextlib.suppress(RuntimeError, ValueError):  # the group has been destroyed again
        start_stack_reporter()


def _start_for(group: dist.ProcessGroup) -> None:
    if group.size() > 1 and not WITHOUT_STORE & set(backends_of(group).values()):
        reporter = StackReporter(job_store(group), group.rank(), group.size())
        reporter.thread.start()
        _at_end_of_job(reporter.stop)


def before_job_ends(callback: Callable[[], object]) -> None:
    """Call this once, when the present default group is destroyed or else when the process exits.

    The store, the reporters and the background channels still work then.
    """
    if dist.group.WORLD is not None:
        start_stack_reporter()
    _at_end_of_job(callback)


def _at_end_of_job(callback: Callable[[], object]) -> None:
    """The callbacks run in the reverse order of these calls."""

    def run() -> None:
        try:
            callback()
        except KeyboardInterrupt:  # Python drops a finalizer's exception, so send it again from outside
            if not is_exiting():
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

    # Unlike atexit, this also runs in multiprocessing's children, and never in a forked loader worker.
    Finalize(default_group_lifetime(), run, exitpriority=0)
