"""The job's key-value store, with a wait that can be interrupted and that blocks no other thread."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import queue
import secrets
import threading
import time
import weakref
from collections import deque
from typing import cast

import torch.distributed as dist

from metricsync.comm.connections import BackgroundConnection, Connections, affordable_connections
from metricsync.compat import torch_names

_ABSENT = "?"
_SHORTEST_PAUSE = 0.001


class _Checks(threading.local):
    """When a thread has checked for the key that it waits for. One wait may span many calls."""

    key = ""
    first = latest = 0.0

    def follow(self, key: str, now: float) -> None:
        if key != self.key:
            self.key, self.first, self.latest = key, now, now


class JobStore:
    """All of a job's process groups share one. Its keys have no prefix of torch's.

    `store`, `rank` and `world` are those of the default group.
    """

    def __init__(self, store: dist.Store, rank: int = 0, world: int = 1) -> None:
        self._prefixed, self._rank, self._world = store, rank, world
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self.root = store
        self.is_file = isinstance(store, dist.FileStore)
        self.address = (store.host, store.port) if isinstance(store, dist.TCPStore) else None
        # Under torchrun the store is in the launcher. Otherwise it lives and dies with rank 0.
        in_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.is_in_rank_zero = self.address is not None and not in_launcher
        self.is_closing = False  # its host has said that it is leaving, so its loss is no failure
        self.connections = Connections(store)
        self.run_ids: deque[str] = deque(maxlen=256)  # the latest that this rank has joined
        self._garbage: deque[str] = deque()
        self._checks = _Checks()

    @functools.cached_property
    def prefix(self) -> str:
        """For keys that belong to the whole job. Jobs that share a store differ only in torch's prefix."""
        return self._prefixed.compare_set("metricsync/job", "", random_prefix()).decode()

    @functools.cached_property
    def background(self) -> JobStore:
        """The same store on a connection that the training cannot lock. That is opened on first use."""
        self.learn_allowance()
        twin = copy.copy(self)
        twin.prefix, twin._garbage = self.prefix, deque()
        if self.address:
            twin.root = cast(
                dist.Store, BackgroundConnection(self.connections, self.root, self._affordable())
            )
        return twin

    def learn_allowance(self) -> None:
        """Rank 0 is on the store's machine, so it tells the others how many connections they may open."""
        if self.connections.allowance is None and self.address:
            key = self.prefix + "connections"
            if self._rank == 0:
                self.connections.allowance = self._affordable()
                self.set(key, b"%d" % self.connections.allowance)
            elif published := self.read(key):
                self.connections.allowance = int(published)

    def _affordable(self) -> int:
        return affordable_connections(self._world, is_host=self.is_in_rank_zero and self._rank == 0)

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
        """Whether the key appears in that time. Someone must set it in the end, to free the helper thread.

        Without a helper the store is polled, less and less often. With one it is still polled now and then,
        since a NAT may have dropped the helper's connection without a word.
        """
        self.learn_allowance()
        found, start = self.connections.watch(key), self.now()
        if found is not None:
            try:
                return found.get(timeout=seconds) or self.root.check([key])  # raises if the store has gone
            except queue.Empty:
                pass
        checks, slow, end = self._checks, probe_seconds(self._world), start + seconds
        checks.follow(key, start)
        while True:
            backoff = min(max((checks.latest - checks.first) / 2, _SHORTEST_PAUSE), slow / 10)
            due = checks.latest + (backoff if found is None else slow)
            self.sleep(max(min(due, end) - self.now(), 0))
            if due > end:
                return False
            checks.latest = self.now()
            if self.root.check([key]):
                return True

    def delete_later(self, *keys: str) -> None:
        self._garbage.extend(keys)

    def delete_garbage(self, keep: int = 0) -> None:
        with contextlib.suppress(IndexError, RuntimeError):  # another thread was first, or the store is gone
            while len(self._garbage) > keep:
                self.root.delete_key(self._garbage.popleft())

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)


def probe_seconds(world: int) -> float:
    """How often a waiting rank may check on things. A large job takes seconds just to arrive."""
    return min(max(world / 1000, 1.0), 5.0)


def random_prefix() -> str:
    return f"metricsync/{secrets.token_hex(8)}/"


def read_key(store: dist.Store, key: str) -> bytes | None:
    # A compare_set that cannot match reads in one round trip, and does not wait for the key as `get` does.
    # On a missing key it also wakes those who wait for that key, so never poll one that is being waited for.
    data = store.compare_set(key, _ABSENT, _ABSENT)
    return None if data == _ABSENT.encode() else data


_job_stores: weakref.WeakKeyDictionary[dist.ProcessGroup, JobStore] = weakref.WeakKeyDictionary()


def job_store(default_group: dist.ProcessGroup) -> JobStore:
    """It lasts only as long as the group, or the store would keep its port after the group's end."""
    if default_group not in _job_stores:
        store = JobStore(torch_names.group_store(default_group), default_group.rank(), default_group.size())
        _job_stores.setdefault(default_group, store)
    return _job_stores[default_group]
