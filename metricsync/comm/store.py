"""The job's key-value store, on which the ranks meet before they move any data.

- `JobStore` wraps torch's store, and adds a wait that Ctrl-C can interrupt and that blocks no other thread.
- `RunId` gives each process group a key prefix that no other group and no earlier job has used.
- `Connections` holds the few connections to a TCPStore that a process opens beside torch's own.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import functools
import hashlib
import math
import os
import queue
import secrets
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist

from metricsync.compat.torch_names import clone_store

_ABSENT = "?"
_SHORTEST_PAUSE = 0.001
_COMMITS_TO_TRUST = 2

_MOST_CONNECTIONS = 4  # the reporter's, a helper's, and two for the background
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 60.0  # NATs drop a connection that has been idle for a few minutes

_T = TypeVar("_T")


@dataclass
class Intervals:
    """The seconds between the things that a waiting rank does. None of them changes a result.

    They are not settings. They are gathered here so that a test can shorten the ones that it would sleep
    through, with `mock.patch.multiple(intervals, ...)` on each rank.
    """

    tick: float = 0.1  # between two looks at the clock, in a roll call
    probe: float = 1.0  # between two checks for dead ranks; a large job makes fewer
    warning: float = 30.0  # before the warning, unless a third of the timeout is less
    answer: float = 0.5  # that a missing rank gets to say where it is
    host_stay: float = 1.5  # that the store's host waits for a reader that may have died
    collective_tick: float = 0.5  # between two checks for dead ranks, in a collective
    reporter_poll: float = 0.2  # between two looks for a question, without a connection to wait on
    group_poll: float = 0.5  # between two looks for a process group that has yet to be made


intervals = Intervals()


class JobStore:
    """The store that all of a job's process groups share, without the key prefixes that torch adds.

    Args:
        store, rank, world: The store, this process's rank and the size of the default group.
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
        """The prefix of the keys that belong to the whole job, rather than to one group.

        Several jobs may share a store, and then only torch's prefix tells them apart. So the ranks agree
        on a random name under that prefix.
        """
        return self._prefixed.compare_set("metricsync/job", "", random_prefix()).decode()

    @functools.cached_property
    def background(self) -> JobStore:
        """The same store for the background, on a connection that the training cannot lock.

        The connection is opened on first use.
        """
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
        """Wait that long at most for a key, and return whether it has appeared.

        A helper thread does the waiting if one is free, and stays busy until someone sets the key. Without
        a helper the store is polled, less and less often. With one it is still polled now and then, since
        a NAT may have dropped the helper's connection without a word.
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
        """Mark keys for `delete_garbage`, which a rank calls when it would otherwise only be waiting."""
        self._garbage.extend(keys)

    def delete_garbage(self, keep: int = 0) -> None:
        with contextlib.suppress(IndexError, RuntimeError):  # another thread was first, or the store is gone
            while len(self._garbage) > keep:
                self.root.delete_key(self._garbage.popleft())

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)


class _Checks(threading.local):
    """When a thread has checked for the key that it waits for. One wait may span many calls."""

    key = ""
    first = latest = 0.0

    def follow(self, key: str, now: float) -> None:
        if key != self.key:
            self.key, self.first, self.latest = key, now, now


def probe_seconds(world: int) -> float:
    """How often a waiting rank may check on things. A large job takes seconds just to arrive."""
    return min(max(world / 1000, intervals.probe), 5.0)


def random_prefix() -> str:
    return f"metricsync/{secrets.token_hex(8)}/"


def read_key(store: dist.Store, key: str) -> bytes | None:
    # A compare_set that cannot match reads in one round trip, and does not wait for the key as `get` does.
    # On a missing key it also wakes those who wait for that key, so never poll one that is being waited for.
    data = store.compare_set(key, _ABSENT, _ABSENT)
    return None if data == _ABSENT.encode() else data


class RunId:
    """Gives a group's rounds a prefix on the store that no other group or earlier job has used.

    Under torchrun the store outlives restarts, and nothing that the ranks know in common tells two runs of
    a job apart. So the first rank to come writes a random name, the run id, under a well-known key, and
    each rank takes a slot in it. A rank that finds its slot taken has found a dead job's run id, and
    replaces it.

    A run id is trusted after two rounds have committed in it. A dead rank's arrival can count towards the
    first, but not towards the second, which no rank enters before it has seen the first commit.

    The spelling of these keys must never change. Ranks that run different releases have to meet under
    them, to find out that they differ.

    Args:
        group_store: Holds the well-known key.
        name: Needed if `group_store` has no prefix of its own for this group.
    """

    def __init__(
        self, store: JobStore, group_store: dist.Store, rank: int, ranks: Sequence[int], name: str = ""
    ) -> None:
        self.prefix = ""  # until this rank has a slot
        self._store, self._group_store, self._rank = store, group_store, rank
        # Some torch releases give sibling groups one store prefix, so the key names the members too.
        members = hashlib.blake2b(str(list(ranks)).encode(), digest_size=8).hexdigest()
        self._pointer = f"{name}metricsync/generation/{members}"
        self._commits = 0

    @property
    def is_trusted(self) -> bool:
        return self._commits >= _COMMITS_TO_TRUST

    def take_slot(self) -> None:
        """Join the group's present run id, or replace it if an earlier run has taken this rank's slot."""
        stale = ""
        while True:
            prefix = self._group_store.compare_set(self._pointer, stale, random_prefix()).decode()
            if prefix == stale:  # the pointer has been deleted since
                stale = ""
            elif self._store.count(f"{prefix}seat {self._rank}") > 1:
                stale = prefix
            else:
                self.prefix, self._commits = prefix, 0
                self._store.run_ids.append(prefix)
                return

    def was_replaced(self) -> bool:
        return read_key(self._group_store, self._pointer) not in (None, self.prefix.encode())

    def note_commit(self) -> None:
        self._commits += 1
        if self.is_trusted:
            self._group_store.delete_key(self._pointer)  # first, or a later job could find a free slot
            self._store.delete_later(f"{self.prefix}seat {self._rank}")


class Connections:
    """The connections to a TCPStore that this process opens beside torch's own, and their threads.

    torch's own `wait` ignores Ctrl-C, locks the connection that the whole process shares, and prints
    warnings whenever it times out. So a helper thread makes that call, on a connection of its own and with
    no time limit. Each connection costs the store's host an open file, so their number is limited. Ranks
    that have none poll.

    The threads end when this object is dropped, and never refer to the store. If they did, rank 0 would
    keep the store's port after the end of the job.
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
        """Start to open a connection.

        That happens on a thread, since a name lookup can stall for seconds, and a host that has gone for
        minutes.
        """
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
            thread = OwnThread("wait", functools.partial(helpers.serve, self.open()))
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


class OwnThread(threading.Thread):
    """A thread of ours, as opposed to one of the user's. It does not keep the process from exiting."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(target=target, name=f"metricsync {name}", daemon=True)


def in_thread(name: str, function: Callable[[], _T]) -> Future[_T]:
    """Make a call of torch's that may block for long. Unlike an executor, this does not delay the exit."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error.with_traceback(None))  # its frames would keep the store alive

    try:
        OwnThread(name, run).start()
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
