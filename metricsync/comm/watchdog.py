"""Finds out what has become of the ranks that have not come to a roll call.

The `Watchdog` runs on the rank that waits. It checks whether the others have died, and posts questions to
them on the store. Each rank's `StackReporter` thread answers two questions: where in the user's code the rank
is, which goes into warnings and errors, and what `Progress` it has made, which can end an optional call.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import torch.distributed as dist

from metricsync import settings
from metricsync.callsite import user_frames
from metricsync.comm.store import JobStore, OwnThread, RunId, ends_within, intervals, read_key, wait_for_key
from metricsync.comm.transport import Transport
from metricsync.compat import torch_names
from metricsync.compat.python_names import thread_frame
from metricsync.errors import by_rank

_random = random.Random()  # of our own, since the program's must not advance
_POLL_SECONDS = 0.02
_RANKS_PER_QUESTION = 8
_NO_ANSWER = "did not say where it is. It may be frozen, hold the interpreter lock, or have no metric yet."

STACK, PROGRESS = "stack", "progress"  # what a rank can be asked for
_STOP = b"stop\n"
_STOP_SECONDS = 1.0
_FRAMES_SHOWN = 3


class Watchdog:
    """Finds out whether ranks have gone, and if not, where they are. Silence is never taken for death.

    All ranks here are global ranks.
    """

    def __init__(self, store: JobStore, run_id: RunId, transport: Transport) -> None:
        self.ranks = transport.ranks
        self._store, self._run_id, self._info = store, run_id, transport

    @property
    def others(self) -> list[int]:
        return [rank for member, rank in enumerate(self.ranks) if member != self._info.rank]

    def find_gone(self, ranks: Sequence[int]) -> list[int]:
        """Those of the ranks that have surely died or left the job.

        On gloo, a closed connection shows any death. On other backends, only the tombstone that a rank
        writes when it leaves does.
        """
        closed = [rank for rank in ranks if not self._info.is_connected_to(rank)]
        if closed or self._info.can_probe:
            return closed
        return self.find_left(ranks)

    def find_left(self, ranks: Sequence[int]) -> list[int]:
        """Those of the ranks that have destroyed their process group or exited, rather than been killed."""
        # A tombstone lists the rank's run ids, so that one from an earlier life of the job is ignored.
        prefix = self._run_id.prefix.encode()
        return [
            rank for rank in ranks if prefix in (self._store.read(tombstone_key(self._store, rank)) or b"")
        ]

    def ask_for_progress(self, ranks: Sequence[int]) -> None:
        """Ask some of these ranks how far they have got. It does not wait for their answers."""
        for rank in _random.sample(ranks, min(len(ranks), _RANKS_PER_QUESTION)):
            self._store.append(question_key(self._store, rank), f"{PROGRESS} {self._answer_key}\n".encode())

    def find_ahead(self) -> set[int]:
        """The ranks whose answers since the last look show them to be further on than this one."""
        if not (lines := self._store.read(self._answer_key)):
            return set()
        self._store.root.delete_key(self._answer_key)  # an answer that this loses is asked for again
        answers = {rank: Progress(*fields) for rank, fields in map(json.loads, lines.splitlines())}
        return find_ahead(answers, self._run_id.prefix)

    @property
    def _answer_key(self) -> str:
        return f"{self._run_id.prefix}progress for {self._info.rank}"

    def locate(self, ranks: Sequence[int], round_prefix: str) -> str:
        """Lines to add to a message, with the innermost frames of the user's code on each of these ranks."""
        if not settings.current.stacks:
            return ""
        store = self._store
        key, deadline = f"{round_prefix}stacks {store.now()}", store.now() + intervals.answer
        for rank in ranks:
            store.append(question_key(store, rank), f"{STACK} {key}\n".encode())
        store.delete_later(key)
        answers: dict[int, str] = {}
        while len(answers) < len(ranks) and store.now() < deadline:
            store.sleep(_POLL_SECONDS * (1 + len(ranks) / 200))
            answers = dict(map(json.loads, (store.read(key) or b"").splitlines()))
        return "\n" + by_rank((rank, answers.get(rank, _NO_ANSWER)) for rank in ranks)


def question_key(store: JobStore, rank: int) -> str:
    """Each line under this key is `_STOP`, or `STACK` or `PROGRESS` and the key to append the answer to."""
    return f"{store.prefix}question {rank}"


def tombstone_key(store: JobStore, rank: int) -> str:
    """A rank that leaves the job writes its run ids under this key."""
    return f"{store.prefix}farewell {rank}"


class StackReporter:
    """A thread on each rank that tells waiting ranks where this one is.

    It sleeps in the store's `wait`, on a connection of its own, so it costs a healthy job nothing. It has
    to end before the store does, or torch prints a warning. So a rank that hosts the store first stops all
    the ranks' reporters.
    """

    def __init__(self, store: JobStore, rank: int, world: int) -> None:
        self._store, self._rank, self._world = store, rank, world
        self._connection = store.root
        self._opening: Future[dist.Store] | None = None
        self._stopping = threading.Event()
        self._has_ended = False  # from then on, the store may have gone
        self._lock = threading.RLock()
        self.thread = OwnThread("stack reporter", self._run)

    def stop(self) -> None:
        """Write this rank's tombstone and end the thread. The store's host ends every rank's thread."""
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
        """Block until there is a question, and return False if the reporter is to stop instead.

        It polls for as long as it has only the shared connection.
        """
        store = self._store
        while not (self._stopping.is_set() or store.is_deleted()):
            store.learn_allowance()
            if self._opening is None and store.connections.reserve():
                self._opening = store.connections.open()
            if connection := self._own_connection():
                self._connection = connection
                wait_for_key(self._connection, key)
            elif not self._connection.check([key]):
                self._stopping.wait(intervals.reporter_poll)
                continue
            return not self._stopping.is_set()
        return False

    def _own_connection(self) -> dist.Store | None:
        """None while the connection is still being opened, and if it was not allowed or has failed."""
        opening = self._opening
        if opening is None or not ends_within(opening, intervals.reporter_poll / 4) or opening.exception():
            return None
        return opening.result()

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
    if not isinstance(thread := threading.current_thread(), OwnThread):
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


class TrackedRollCall(Protocol):
    """What this module reads of the roll call of a blocking channel."""

    commits: int
    is_waiting: bool  # in a call that every rank must make
    thread: threading.Thread | None  # that made the latest call

    @property
    def prefix(self) -> str:
        """Of its keys on the store. It is the same on all its ranks."""

    @property
    def ranks(self) -> Sequence[int]: ...


_roll_calls: weakref.WeakSet[TrackedRollCall] = weakref.WeakSet()


def track(roll_call: TrackedRollCall) -> None:
    """Count this roll call in the rank's `Progress`, for as long as it exists."""
    _roll_calls.add(roll_call)


class Progress(NamedTuple):
    """One rank's answer to the question of how far it has got. It travels as JSON.

    Ranks make their collectives and roll calls in one order. So a rank that has started one which this
    rank has yet to start, in any group that both belong to, is further on in the program. Being slow or
    silent shows nothing.
    """

    collectives: Mapping[str, int] = {}  # how many it has started, by process group and backend
    waiting_in: Sequence[tuple[str, int, Sequence[int]]] = ()  # a roll call's prefix, commits and ranks


def own_progress() -> Progress:
    if _several_threads_communicate():
        return Progress()
    # The count is read first, so that a call that commits meanwhile is not taken for the next one.
    states = [((call.prefix, call.commits, call.ranks), call.is_waiting) for call in list(_roll_calls)]
    return Progress(
        torch_names.device_collectives_by_group() | torch_names.gloo_collectives_by_group(if_unfinished=True),
        [position for position, is_waiting in states if is_waiting],
    )


def device_progress() -> dict[str, int]:
    """The counts that can differ between ranks that are in one roll call, since a device runs them later."""
    counts = torch_names.device_collectives_by_group()
    return {} if counts and _several_threads_communicate() else counts


def _several_threads_communicate() -> bool:
    """Two threads' calls have no common order, so one's progress says nothing about the other's."""
    threads = {call.thread for call in list(_roll_calls) if call.thread and call.thread.is_alive()}
    return len(threads.union(filter(_is_in_a_collective, threading.enumerate()))) > 1


def _is_in_a_collective(thread: threading.Thread) -> bool:
    frame = thread_frame(thread)
    return frame is not None and frame.f_globals is vars(dist.distributed_c10d)


def find_ahead(answers: Mapping[int, Progress], own_prefix: str) -> set[int]:
    """The ranks that are further on than this one, which is waiting in the roll call with that prefix."""
    commits = {call.prefix: call.commits for call in list(_roll_calls)}
    collectives = torch_names.device_collectives_by_group()
    if any(answer.collectives.keys() - collectives.keys() for answer in answers.values()):
        collectives |= torch_names.gloo_collectives_by_group(if_unfinished=False)  # tens of milliseconds

    def waits_for_this_rank(answer: Progress) -> bool:
        """For example, rank 1 has skipped a reread on the default group, and waits for us in a subgroup."""
        return any(
            prefix != own_prefix and dist.get_rank() in ranks and count >= commits.get(prefix, 0)
            for prefix, count, ranks in answer.waiting_in
        )

    return {
        rank
        for rank, answer in answers.items()
        if waits_for_this_rank(answer) or has_more_collectives(answer.collectives, collectives)
    }


def has_more_collectives(theirs: Mapping[str, int], own: Mapping[str, int]) -> bool:
    return any(count > own.get(group, count) for group, count in theirs.items())
