"""The roll call: ranks meet on a store, and either all get every rank's record or all get one error.

Each round has a `log`, to which ranks append; a `bell`, set by the last to arrive or the first to give up;
and a `read` key for each other rank. The roll call knows no process group, so giving up leaves the group
usable, and tests can run it on any store.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import operator
import os
import struct
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from metricsync import advice
from metricsync.errors import SyncError, SyncTimeoutError, TransportError, by_rank, name_ranks
from metricsync.generation import Generation
from metricsync.rounds import ABORT, ARRIVAL, NOTE, Log, alike_records, entry, parse_log

logger = logging.getLogger(__name__)

_WARN_SECONDS = 30.0
_HOST_STAY = timedelta(seconds=1.5)  # how long the store's host waits for a reader that may have died
_SPARE_KEYS = 2  # that a rank leaves for later when others are waiting for it
_LONGEST_LABEL = 1000

# Where ranks outnumber cores, this lets the store's thread and the others get on first, which spares a wait.
_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


class Request(NamedTuple):
    """What a rank came for. Equal requests have equal tags. The label is needed only if it goes wrong."""

    tag: bytes
    label: Callable[[], str]


def make_tag(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()


class RollCall:
    """One rank's end of a group's rounds.

    Args:
        store: A torch Store, whose type stubs lack `append`.
        ranks: The global rank of each member, for messages.
        host: The member whose process serves the store, if any. It leaves each round last.
        clock: Has `monotonic` and `sleep`.
    """

    def __init__(
        self, store: Any, rank: int, ranks: Sequence[int], host: int | None, clock: Any = time
    ) -> None:
        self._store, self._rank, self._ranks, self._host, self._clock = store, rank, ranks, host, clock
        self._world = len(ranks)
        self._in_rank_order = operator.itemgetter(*range(self._world))
        self._generation = Generation(store, rank, self._world)
        self._number = 0  # the next round
        self._made: list[str] = []  # keys that this rank is to delete, once a later round has committed
        self._stale: list[str] = []
        self._start = 0.0
        self._warned = False

    def call(self, request: Request, record: bytes, timeout: float) -> tuple[Sequence[bytes], bool]:
        """Post a record. Return every rank's, in rank order, and whether all came with the same request."""
        self._start, self._warned = self._clock.monotonic(), False
        arrival, patience = entry(ARRIVAL, self._rank, request.tag, record), _patience(timeout)
        try:
            if not self._generation.trusted:
                self._join(request, timeout)
                patience = self._left_of(patience.total_seconds())
            while True:
                this = f"{self._generation.prefix}{self._number}/"
                self._number += 1
                data = self._append(this, arrival)
                records, alike = alike_records(data, arrival, self._world), True
                if not records and (data.count(ARRIVAL) < self._world or not self._is_full(data)):
                    self._sweep()  # there is time: a rank is missing
                    if self._warned or not self._await([this + "bell"], patience):
                        self._wait_out(this, request, timeout)
                    data = self._read(this)
                    records = alike_records(data, arrival, self._world)
                elif len(self._stale) > _SPARE_KEYS:
                    self._sweep()
                if not records:
                    log = parse_log(data, self._world)
                    if log.abort is not None:
                        self._leave_aborted(this, log, request)
                        patience = self._left_of(_patience(timeout).total_seconds())
                        continue
                    records, alike = log.records, len(set(log.tags.values())) == 1
                self._leave_committed(this, records)
                return self._in_rank_order(records), alike
        except SyncError:
            raise
        except (RuntimeError, OSError, struct.error) as error:
            raise store_lost(request.label()) from error

    def _append(self, this: str, new_entry: bytes) -> bytes:
        """Add an entry, and return the log with it."""
        self._store.append(this + "log", new_entry)
        _give_way()
        return self._read(this)

    def _read(self, this: str) -> bytes:
        # A compare_set that cannot match reads in one round trip, where get takes two.
        data: bytes = self._store.compare_set(this + "log", "?", "?")
        return data

    def _log(self, this: str) -> Log:
        return parse_log(self._read(this), self._world)

    def _is_full(self, data: bytes) -> bool:
        return len(parse_log(data, self._world).records) == self._world

    def _left_of(self, seconds: float) -> timedelta:
        return _wait_of(self._start + seconds - self._clock.monotonic())

    def _await(self, keys: list[str], wait: timedelta) -> bool:
        try:
            self._store.wait(keys, wait)
        except RuntimeError:  # a timeout; if the store is gone, the next operation says so
            return False
        return True

    def _wait_out(self, this: str, request: Request, timeout: float) -> None:
        """The second and last wait for a bell: torch prints a warning for each one that times out."""
        if not self._warned:
            self._warn(this, request, timeout)
        if not self._await([this + "bell"], self._left_of(timeout)):
            self._give_up(this, request, timeout)

    def _join(self, request: Request, timeout: float) -> None:
        """Wait until the generation is trusted. Until then a rank leaves notes, which commit nothing."""
        prefix, this = self._generation.prefix, ""
        pause = self._world / 4000  # all ranks together poll the store a few thousand times a second at most
        doubted: str | None = None  # an abort from before this rank came: it may be a dead job's
        while True:
            try:
                self._generation.advance()
            except RuntimeError:
                if doubted is None:
                    raise
                raise SyncTimeoutError(doubted) from None  # the host gave up and left
            if self._generation.prefix != prefix:
                prefix, this, self._number = self._generation.prefix, "", 0
            if self._generation.trusted:
                return
            if not this:
                this, doubted = self._leave_note(request.tag)
            waited = self._clock.monotonic() - self._start
            if doubted is None and waited >= timeout:
                self._give_up(this, request, timeout)
            if waited >= timeout or (doubted is None and self._store.check([this + "bell"])):
                log = self._log(this)
                self._number += 1
                self._leave_aborted(this, log, request)
                raise SyncTimeoutError(log.abort)
            if not self._warned and waited >= _patience(timeout).total_seconds():
                self._warn(this, request, timeout)
            self._clock.sleep(pause)
            pause = min(2 * pause, 0.02 + self._world / 4000)

    def _leave_note(self, tag: bytes) -> tuple[str, str | None]:
        while True:
            this = f"{self._generation.prefix}{self._number}/"
            data = self._append(this, entry(NOTE, self._rank, tag))
            log = parse_log(data, self._world) if ABORT in data else None
            if log is None or log.abort is None or self._rank in log.tags:
                return this, None
            if tag in log.tags.values():
                return this, log.abort
            self._number += 1

    def _absent(self, log: Log) -> str:
        absent = [rank for index, rank in enumerate(self._ranks) if index not in log.tags]
        if not absent and log.records:
            absent = [rank for index, rank in enumerate(self._ranks) if index not in log.records]
        return name_ranks(absent) if absent else "a rank that arrived and then stopped"

    def _warn(self, this: str, request: Request, timeout: float) -> None:
        self._warned = True
        log, label = self._log(this), request.label()
        if request.tag not in log.labels:  # whoever gives up first can then say what we wanted
            self._say(this, NOTE, request, label[:_LONGEST_LABEL])
        waited = self._clock.monotonic() - self._start
        whom = self._absent(log) if log.abort is None else "ranks that gave up before it came"
        logger.warning("%s has waited %.3g s for %s, and gives up at %g s.", label, waited, whom, timeout)

    def _give_up(self, this: str, request: Request, timeout: float) -> None:
        log = self._log(this)
        if log.abort is None:
            labels = {**log.labels, request.tag: request.label()[:_LONGEST_LABEL]}
            asked = by_rank(
                (self._ranks[index], "asked for " + labels.get(tag, "something else"))
                for index, tag in sorted(log.tags.items())
            )
            text = f"Gave up after {timeout:g} s of waiting for {self._absent(log)}.\n{asked}\n"
            self._say(this, ABORT, request, text + advice.on_timeout())
        self._store.set(this + "bell", "1")

    def _say(self, this: str, mark: bytes, request: Request, text: str) -> None:
        self._append(this, entry(mark, self._rank, request.tag, text.encode(errors="backslashreplace")))

    def _leave_committed(self, this: str, records: dict[int, bytes]) -> None:
        """Say that this rank has read the verdict. The host waits for all to, as it may exit on returning."""
        me, host = self._rank, self._host
        first, *_, last = records
        self._stale += self._made  # every rank has got this far, so none will read an earlier round
        self._made = [this + "log"] if me == first else []
        if me == last:
            self._signal(this + "bell")
        elif host not in (None, me):
            self._signal(f"{this}read{me}")
        if me == host:
            keys = [this + "bell" if rank == last else f"{this}read{rank}" for rank in records if rank != me]
            self._await(keys, _HOST_STAY)

    def _leave_aborted(self, this: str, log: Log, request: Request) -> None:
        """If the others gave up on this very request, fail as they did. Else they have moved on, as we do."""
        me, host = self._rank, self._host
        self._made += this + "log", this + "bell"
        if host not in (None, me):
            self._signal(f"{this}read{me}")
        if request.tag in log.tags.values():
            if me == host:
                self._await([f"{this}read{rank}" for rank in log.tags if rank != me], _HOST_STAY)
            raise SyncTimeoutError(log.abort)

    def _signal(self, key: str) -> None:
        self._made.append(key)
        try:
            self._store.set(key, "1")
        except RuntimeError:  # the verdict stands even if the host has gone
            return
        _give_way()

    def _sweep(self) -> None:
        while self._stale:
            self._store.delete_key(self._stale.pop())


@functools.lru_cache(maxsize=8)
def _patience(timeout: float) -> timedelta:
    """The time after which a wait is logged."""
    return _wait_of(min(_WARN_SECONDS, timeout / 3))


def _wait_of(seconds: float) -> timedelta:
    return timedelta(seconds=max(seconds, 0.005))  # a FileStore reads zero as for ever


def store_lost(label: str) -> TransportError:
    return TransportError(
        f"Lost the job's store while syncing {label}. The process that hosts it, usually rank 0, has exited "
        "or destroyed its process group. Look for an earlier error on that rank, and keep it alive until "
        "every rank has computed."
    )
