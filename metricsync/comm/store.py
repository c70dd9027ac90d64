"""The job's key-value store, with a wait that can be interrupted and that blocks no other thread.

torch's own `wait` ignores Ctrl-C, locks the connection that the whole process shares, and prints warnings
whenever it times out. So a helper thread makes that call, on a connection of its own and with no time limit.
Only a TCPStore has connections. Any other store is polled, as torch's own `wait` polls a FileStore.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from metricsync.compat import torch_names

FOR_EVER = timedelta(days=20)  # the store counts milliseconds in 32 bits
_CONNECT_TIMEOUT = timedelta(seconds=10)
_ABSENT = "?"


class JobStore:
    """All of a job's process groups share one. Its keys have no prefix of torch's."""

    def __init__(self, root: dist.Store) -> None:
        self.root = root
        self.is_file = isinstance(root, dist.FileStore)
        # Under torchrun the store is in the launcher. Otherwise it lives and dies with rank 0.
        in_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.is_in_rank_zero = isinstance(root, dist.TCPStore) and not in_launcher
        self.generations: deque[str] = deque(maxlen=256)  # the latest that this rank has joined
        self._garbage: deque[str] = deque()
        self._per_thread = threading.local()

    def connector(self) -> Callable[[], dist.Store] | None:
        """A function that gives a thread a connection to block on. It does not keep the server alive.

        A thread must not hold the store itself beyond the group's end. If a FileStore is freed while the user
        deletes its folder, its destructor freezes the process for minutes.
        """
        root = self.root
        if not isinstance(root, dist.TCPStore):
            return None
        return functools.partial(
            dist.TCPStore, root.host, root.port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False
        )

    def is_deleted(self) -> bool:
        """Whether a FileStore's file has gone. A request would then wait minutes for it to come back."""
        return self.is_file and not os.path.exists(self.root.path)  # type: ignore[attr-defined]

    def append(self, key: str, data: bytes) -> None:
        self.root.append(key, data)  # type: ignore[attr-defined]

    def set(self, key: str, data: bytes) -> None:
        self.root.set(key, data)  # type: ignore[arg-type]

    def count(self, key: str) -> int:
        """Add one to a counter, and return the sum."""
        return self.root.add(key, 1)

    def read(self, key: str) -> bytes | None:
        return read_key(self.root, key)

    def wait(self, key: str, seconds: float) -> bool:
        """Whether the key appears in that time. Someone must set it in the end, to free the helper thread."""
        if not hasattr(self._per_thread, "waiter"):
            connect = self.connector()
            self._per_thread.waiter = _Waiter(connect) if connect else None
        waiter: _Waiter | None = self._per_thread.waiter
        if waiter and waiter.is_connected.is_set():
            # The helper may be stuck on an earlier key, or have lost the store. In that case `check` raises.
            return waiter.wait(key, seconds) or (not waiter.is_waiting_for(key) and self.root.check([key]))
        # A TCPStore is polled too until the helper has connected, since a name lookup can stall for seconds.
        start = self.now()
        while not (found := self.root.check([key])) and (waited := self.now() - start) < seconds:
            self.sleep(max(waited / 2, 0.001))
        return found

    def delete_later(self, *keys: str) -> None:
        self._garbage.extend(keys)

    def delete_garbage(self, keep: int = 0) -> None:
        with contextlib.suppress(IndexError, RuntimeError):  # another thread was first, or the store is gone
            while len(self._garbage) > keep:
                self.root.delete_key(self._garbage.popleft())

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)


def read_key(store: dist.Store, key: str) -> bytes | None:
    # A compare_set that cannot match reads in one round trip, and does not wait for the key as `get` does.
    # On a missing key it also wakes those who wait for that key, so never poll one that is being waited for.
    data = store.compare_set(key, _ABSENT, _ABSENT)
    return None if data == _ABSENT.encode() else data


class _Waiter:
    """One thread's end of its helper thread, which ends when this is dropped."""

    def __init__(self, connect: Callable[[], dist.Store]) -> None:
        self._wanted: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._found: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._in_progress: set[str] = set()
        self._latest = ""
        self.is_connected = threading.Event()
        arguments = connect, self.is_connected, self._wanted, self._in_progress, self._found
        threading.Thread(target=_wait_for_keys, args=arguments, name="metricsync wait", daemon=True).start()
        weakref.finalize(self, self._wanted.put, None)

    def is_waiting_for(self, key: str) -> bool:
        return key in self._in_progress

    def wait(self, key: str, seconds: float) -> bool:
        if key != self._latest:
            self._latest = key
            self._wanted.put(key)
        try:
            while self._found.get(timeout=seconds) != key:
                pass  # a key that an earlier call gave up on
        except queue.Empty:
            return False
        return True


def _wait_for_keys(
    connect: Callable[[], dist.Store],
    is_connected: threading.Event,
    wanted: queue.SimpleQueue[str | None],
    in_progress: set[str],
    found: queue.SimpleQueue[str],
) -> None:
    with contextlib.suppress(RuntimeError):  # the store has gone, as the waiting thread will find
        store = connect()
        is_connected.set()
        while key := wanted.get():
            in_progress.add(key)
            try:
                store.wait([key], FOR_EVER)
            finally:
                in_progress.clear()
            found.put(key)


_job_stores: weakref.WeakKeyDictionary[dist.ProcessGroup, JobStore] = weakref.WeakKeyDictionary()


def job_store(default_group: dist.ProcessGroup) -> JobStore:
    """It lasts only as long as the group, or the store would keep its port after the group's end."""
    if default_group not in _job_stores:
        root = torch_names.group_store(default_group)
        while isinstance(root, dist.PrefixStore):
            root = root.underlying_store
        _job_stores.setdefault(default_group, JobStore(root))
    return _job_stores[default_group]
