"""What this process keeps for the running job.

A `Job` owns the store and the threads that last as long as the default process group, and shuts them down in
the right order. `channel_for` and `background_channel_for` give each of the job's groups its channels.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize, is_exiting
from typing import Protocol, TypeVar, cast

import torch.distributed as dist

from metricsync.comm.channel import BackgroundChannel, Channel, blocking_channels
from metricsync.comm.rollcall import RollCall, check_store_file, naming_lost_store
from metricsync.comm.store import JobStore, OwnThread, RunId, intervals
from metricsync.comm.transport import (
    WITHOUT_STORE,
    Group,
    GroupTransport,
    PrivateTransport,
    Transport,
    backends_of,
    group_sort_key,
    resolve_group,
)
from metricsync.comm.watchdog import StackReporter, Watchdog, note_training_thread, track
from metricsync.compat import torch_names
from metricsync.errors import StateError, TransportError


class Worker(Protocol):
    """Runs `async_compute`'s calls on a `WorkerThread`."""

    def finish(self) -> None:
        """Wait for the pending calls, or fail them, and end the thread."""


class WorkerThread(OwnThread):
    """The one thread that uses the background channels. It may not use the blocking ones."""


_W = TypeVar("_W", bound=Worker)


class Job:
    """The store, the stack reporter and the worker of one default process group.

    Each is started on first use. The job refers to its group weakly, and is itself kept only as long as the
    group is. Otherwise rank 0 would hold the store's port after `destroy_process_group`.

    Args:
        group: The default group. None stands for the time in which the process has none; that job has no
            store, but may have a worker.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = None if group is None else weakref.ref(group)
        self._lock = threading.RLock()
        self._store: JobStore | None = None
        self._has_started_reporter = False
        self._reporter: StackReporter | None = None
        self._group_poller: OwnThread | None = None
        self._worker: Worker | None = None
        self._shutdown: Finalize[None] | None = None

    @property
    def store(self) -> JobStore:
        with self._lock:
            if self._store is None:
                if (group := self._live_group()) is None:
                    raise TransportError("The process group has been destroyed. Sync before destroying it.")
                self._store = JobStore(torch_names.group_store(group), group.rank(), group.size())
            return self._store

    def _live_group(self) -> dist.ProcessGroup | None:
        return None if self._group is None else self._group()

    def start_reporter(self) -> None:
        """Start the stack reporter, unless that has been done or no other rank could ask it anything."""
        if self._has_started_reporter:
            return
        with self._lock:
            if (group := self._live_group()) is None:
                self._poll_for_group()
            elif not self._has_started_reporter:
                if group.size() > 1 and not WITHOUT_STORE & set(backends_of(group).values()):
                    reporter = StackReporter(self.store, group.rank(), group.size())
                    reporter.thread.start()
                    self._reporter = reporter
                    self._schedule_shutdown()
                self._has_started_reporter = True

    def _poll_for_group(self) -> None:
        """A rank may build its metrics before its group, and then get stuck before it calls us again."""
        may_be_a_rank = "WORLD_SIZE" in os.environ or multiprocessing.parent_process() is not None
        if may_be_a_rank and not (self._group_poller and self._group_poller.is_alive()):
            self._group_poller = OwnThread("group poller", _start_reporter_once_there_is_a_group)
            self._group_poller.start()

    def worker(self, start: Callable[[], _W]) -> _W:
        """The job's worker. If it has none yet, `start` makes one."""
        if self._group is not None:
            _job_without_group.finish_worker()  # calls from before `init_process_group` come first
        with self._lock:
            if self._worker is None:
                if self._group is not None:
                    self.start_reporter()
                self._worker = start()
                self._schedule_shutdown()
            return cast(_W, self._worker)

    def finish_worker(self) -> None:
        if worker := self._worker:
            try:
                worker.finish()
            finally:
                self._worker = None

    def _schedule_shutdown(self) -> None:
        """Have `shut_down` run when the default group is destroyed, or else when the process exits."""
        if self._shutdown is None or not self._shutdown.still_active():
            lifetime = None if self._group is None else torch_names.default_group_lifetime()
            # Unlike atexit, this also runs in multiprocessing's children, and never in a loader's worker.
            self._shutdown = Finalize(lifetime, self.shut_down, exitpriority=0)

    def shut_down(self) -> None:
        """The worker ends first, since the reporter's end tells the other ranks that this one has left."""
        with _resending_ctrl_c():
            try:
                self.finish_worker()
            finally:
                reporter, self._reporter = self._reporter, None
                if reporter:
                    reporter.stop()

    def forget_threads(self) -> None:
        """For a forked child, which has none of its parent's threads and must not speak for the rank."""
        self._lock = threading.RLock()
        self._reporter = self._worker = self._shutdown = None


_job_without_group = Job(None)
_jobs: weakref.WeakKeyDictionary[dist.ProcessGroup, Job] = weakref.WeakKeyDictionary()


def current_job() -> Job:
    if (group := dist.group.WORLD) is None:
        return _job_without_group
    return _jobs.get(group) or _jobs.setdefault(group, Job(group))


def _forget_parents_threads() -> None:
    for job in (_job_without_group, *_jobs.values()):
        job.forget_threads()


os.register_at_fork(after_in_child=_forget_parents_threads)


def start_stack_reporter() -> None:
    """Let the other ranks ask where this one is: from now on, or as soon as there is a process group."""
    note_training_thread()
    current_job().start_reporter()


def _start_reporter_once_there_is_a_group() -> None:
    while dist.group.WORLD is None:
        time.sleep(intervals.group_poll)
    with contextlib.suppress(RuntimeError, ValueError):  # the group has been destroyed again
        current_job().start_reporter()


@contextlib.contextmanager
def _resending_ctrl_c() -> Iterator[None]:
    """Python drops a finalizer's exception. So send the signal again, once the finalizer has returned."""
    try:
        yield
    except KeyboardInterrupt:
        if not is_exiting():
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()


_background_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_for(group: Group) -> Channel | None:
    """The group's channel, or None if there is no other rank to sync with."""
    resolved = resolve_group(group)
    if resolved is None:
        return None
    if isinstance(threading.current_thread(), WorkerThread):
        raise StateError(
            "A blocking compute or gather was called on the thread of async_compute, where its order among "
            "the training's collectives is unknown. Make the call on the training's thread."
        )
    note_training_thread()
    return blocking_channels.get(resolved) or blocking_channels.setdefault(resolved, _make_channel(resolved))


def _make_channel(group: dist.ProcessGroup) -> Channel:
    transport, store = GroupTransport(group), current_job().store
    run_id = RunId(store, torch_names.group_store(group), transport.rank, transport.ranks)
    track(roll_call := _make_roll_call(store, run_id, transport))
    return Channel(transport, roll_call, group_sort_key(group))


def background_channel_for(group: Group) -> Channel | None:
    """The group's background channel, or None if there is no other rank to sync with.

    Call this on the thread that trains. It waits for no rank and opens no connection. The channel is for one
    other thread, and goes on working after `destroy_process_group` for as long as that thread holds it.
    """
    resolved = resolve_group(group)
    if resolved is None:
        return None
    note_training_thread()
    return _background_channels.get(resolved) or _background_channels.setdefault(
        resolved, _make_background_channel(resolved)
    )


def _make_background_channel(group: dist.ProcessGroup) -> Channel:
    transport = PrivateTransport(GroupTransport(group))
    store, label = current_job().store, lambda: "metrics in the background"
    check_store_file(store, label)
    with naming_lost_store(label):
        store = store.background
    name = f"{store.prefix}background {torch_names.group_name(group)}/"
    run_id = RunId(store, store.root, transport.rank, transport.ranks, name)
    roll_call = _make_roll_call(store, run_id, transport)
    roll_call.waits_only_once = True
    return BackgroundChannel(transport, roll_call, group_sort_key(group))


def _make_roll_call(store: JobStore, run_id: RunId, transport: Transport) -> RollCall:
    start_stack_reporter()
    host = transport.ranks.index(0) if store.is_in_rank_zero and 0 in transport.ranks else None
    return RollCall(store, run_id, Watchdog(store, run_id, transport), transport.rank, host)


def channel_if_open(group: Group) -> Channel | None:
    """The group's channel if it has one already. Never raises."""
    try:
        resolved = resolve_group(group)
    except (TypeError, ValueError):
        return None
    return None if resolved is None else blocking_channels.get(resolved)
