"""The few connections to a TCPStore that a process opens beside torch's own, and their threads.

torch's own `wait` ignores Ctrl-C, locks the connection that the whole process shares, and prints warnings
whenever it times out. So a helper thread makes that call, on a connection of its own and with no time limit.
Each connection costs the store's host an open file, so their number is limited. Ranks that have none poll.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from metricsync.compat.torch_names import clone_store

_MOST_CONNECTIONS = 4  # the reporter's, a helper's, and two for the background
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 60.0  # NATs drop a connection that has been idle for a few minutes

_T = TypeVar("_T")


def spare_files() -> int:
    """How many more files and sockets this process may open."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit - len(os.listdir("/dev/fd"))
    except OSError:  # not even one for the listing
        return 0


def affordable_connections(world: int, is_host: bool) -> int:
    """How many each rank may open, so that together they take half of the host's spare files at most."""
    spare = spare_files() - (0 if is_host else world)  # the host has this limit too, and serves every rank
    return max(0, min(spare // 2 // world, _MOST_CONNECTIONS))


def in_thread(name: str, function: Callable[[], _T]) -> Future[_T]:
    """Make a call of torch's that may block for long. Unlike an executor, this does not delay the exit."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error.with_traceback(None))  # its frames would keep the store alive

    try:
        threading.Thread(target=run, name=f"metricsync {name}", daemon=True).start()
    except RuntimeError:  # from 3.12 on, Python starts no thread while it exits
        run()
    return future


def ends_within(future: Future[_T], seconds: float) -> bool:
    return bool(concurrent.futures.wait([future], seconds).done)


def wait_for_key(connection: dist.Store, key: str) -> None:
    """Block for as long as it takes. Raises RuntimeError if the store goes."""
    while True:
        start = time.monotonic()
        try:
            return connection.wait([key], _LONGEST_WAIT)
        except RuntimeError:
            if time.monotonic() - start < _LONGEST_WAIT.total_seconds() / 2:
                raise


class Connections:
    """A process's share of connections. Its threads end when this is dropped, and never hold the store.

    If they did, rank 0 would keep the store's port after the end of the job.
    """

    def __init__(self, store: dist.Store) -> None:
        self.allowance: int | None = None  # how many may be opened, once rank 0 has said
        self.connect: Callable[[], dist.Store] = lambda: clone_store(store)
        self._opened = 0
        self._lock = threading.Lock()
        self._helpers = _Helpers()
        weakref.finalize(self, self._helpers.wanted.put, None)

    def reserve(self, assumed_allowance: int = 0) -> bool:
        """Whether one more connection may be opened. If so, it is counted."""
        with self._lock:
            if self._opened >= (assumed_allowance if self.allowance is None else self.allowance):
                return False
            self._opened += 1
            return True

    def open(self) -> Future[dist.Store]:
        """On a thread, since a name lookup can stall for seconds, and a host that has gone for minutes."""
        return in_thread("connect", self.connect)

    def watch(self, key: str) -> queue.SimpleQueue[bool] | None:
        """A queue that gets True when the key appears, or False on an error. None if no helper is free."""
        helpers = self._helpers
        if found := helpers.watched.get(key):
            return found
        with self._lock:
            has_helper = len(helpers.watched) < helpers.count
            if has_helper:
                found = helpers.watched[key] = queue.SimpleQueue()
        if has_helper:
            helpers.wanted.put(key)
        elif not helpers.is_connecting and self.reserve():
            helpers.is_connecting = True
            thread = threading.Thread(target=helpers.serve, args=[self.open()], name="metricsync wait")
            thread.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is exiting
                thread.start()
        return found


class _Helpers:
    """What the helper threads share. One whose connection was dropped simply watches its key for ever."""

    def __init__(self) -> None:
        self.wanted: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.watched: dict[str, queue.SimpleQueue[bool]] = {}
        self.count = 0  # of those that have connected, each of which watches one key at a time
        self.is_connecting = False

    def serve(self, opening: Future[dist.Store]) -> None:
        if opening.exception():
            return  # and no other helper tries
        connection = opening.result()
        self.count += 1
        self.is_connecting = False
        while key := self.wanted.get():
            try:
                wait_for_key(connection, key)
            except RuntimeError:
                self.count -= 1
                self.watched.pop(key).put(False)
                return
            self.watched.pop(key).put(True)
        self.wanted.put(None)  # for the next helper


class BackgroundConnection:
    """Stands for the store, on a connection of its own if the host has room for that.

    The training locks the shared one while it waits for a peer, as in `new_group`. That peer may in turn be
    waiting for a value from the background.
    """

    def __init__(self, connections: Connections, shared: dist.Store, assumed_allowance: int) -> None:
        self._connections, self._shared, self._store = connections, shared, shared
        self._may_connect = connections.reserve(assumed_allowance)
        self._last_use = -math.inf

    def __getattr__(self, name: str) -> object:
        if self._may_connect and time.monotonic() - self._last_use > _IDLE_SECONDS:
            self._store = self._shared  # which closes the old connection
            opening = self._connections.open()
            if ends_within(opening, _CONNECT_SECONDS) and not opening.exception():
                self._store = opening.result()
        self._last_use = time.monotonic()
        return getattr(self._store, name)
