"""What this process keeps for the running job: its store, its threads, and a channel for each group."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize, is_exiting

import torch.distributed as dist

from metricsync.comm.channel import BACKGROUND_THREAD, BackgroundChannel, Channel, blocking_channels
from metricsync.comm.rollcall import RollCall, check_store_file, naming_lost_store
from metricsync.comm.store import JobStore, RunId
from metricsync.comm.transport import (
    WITHOUT_STORE,
    Group,
    GroupTransport,
    PrivateTransport,
    Transport,
    backends_of,
    resolve_group,
)
from metricsync.comm.watchdog import StackReporter, Watchdog, note_training_thread, track
from metricsync.compat import torch_names
from metricsync.compat.torch_names import default_group_lifetime
from metricsync.errors import StateError

_job_stores: weakref.WeakKeyDictionary[dist.ProcessGroup, JobStore] = weakref.WeakKeyDictionary()


def job_store(default_group: dist.ProcessGroup) -> JobStore:
    """It lasts only as long as the group, or the store would keep its port after the group's end."""
    if default_group not in _job_stores:
        store = JobStore(torch_names.group_store(default_group), default_group.rank(), default_group.size())
        _job_stores.setdefault(default_group, store)
    return _job_stores[default_group]


_background_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_for(group: Group) -> Channel | None:
    """The group's channel, or None if there is no other rank to sync with."""
    resolved = resolve_group(group)
    if resolved is None:
        return None
    if threading.current_thread().name == BACKGROUND_THREAD:
        raise StateError(
            "A blocking compute or gather was called on the thread of async_compute, where its order among "
            "the training's collectives is unknown. Make the call on the training's thread."
        )
    note_training_thread()
    return blocking_channels.get(resolved) or blocking_channels.setdefault(resolved, _make_channel(resolved))


def _make_channel(group: dist.ProcessGroup) -> Channel:
    transport, store = GroupTransport(group), job_store(dist.group.WORLD or group)
    run_id = RunId(store, torch_names.group_store(group), transport.rank, transport.ranks)
    track(roll_call := make_roll_call(store, run_id, transport))
    return Channel(transport, roll_call, torch_names.group_name(group))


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
    store, label = job_store(dist.group.WORLD or group), lambda: "metrics in the background"
    check_store_file(store, label)
    with naming_lost_store(label):
        store = store.background
    name = f"{store.prefix}background {torch_names.group_name(group)}/"
    run_id = RunId(store, store.root, transport.rank, transport.ranks, name)
    roll_call = make_roll_call(store, run_id, transport)
    roll_call.waits_only_once = True
    return BackgroundChannel(transport, roll_call)


def make_roll_call(store: JobStore, run_id: RunId, transport: Transport) -> RollCall:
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
