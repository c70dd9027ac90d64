"""The roll call: ranks meet on a store, and either all get every rank's record or all get one error.

Each round has a `log`, to which ranks append; a `bell`, set by the last to arrive or the first to give up;
and a `read` key for each other rank. The roll call knows no process group, so giving up leaves the group
usable, and tests can run it on any store.
"""

from __future__ import annotations

import hashlib
import logging
import struct
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from metricsync import advice
from metricsync.errors import SyncError, SyncTimeoutError, TransportError, by_rank, name_ranks
from metricsync.generation import Generation
from metricsync.rounds import ABORT, ARRIVAL, NOTE, Log, entry, parse_log

logger = logging.getLogger(__name__)

_WARN_SECONDS = 30.0
_HOST_SECONDS = 1.5  # how long the store's host stays for a reader that may have died
_SPARE_KEYS = 2  # that a rank leaves for later when others are waiting for it
_LONGEST_LABEL = 1000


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
        self._generation = Generation(store, rank, self._world)
        self._number = 0  # the next round
        self._made: list[str] = []  # keys that this rank is to delete, once a later round has committed
        self._stale: list[str] = []
        self._start = 0.0
        self._warned = False

    def call(self, request: Request, record: bytes, timeout: float) -> Log:
        """Post a record, and return the log of the round that committed."""
        self._start, self._warned = self._clock.monotonic(), False
        try:
            if not self._generation.trusted:
                self._join(request, timeout)
            while True:
                log = self._attend(request, record, timeout)
                if log.abort is None:
                    return log
                # The others gave up on this very request, so fail as they did. If it was on another,
                # they have moved on, and so do we.
                if request.tag in log.tags.values():
                    raise SyncTimeoutError(log.abort)
        except SyncError:
            raise
        except (RuntimeError, OSError, struct.error) as error:
            raise store_lost(request.label()) from error

    def _attend(self, request: Request, record: bytes, timeout: float) -> Log:
        this = f"{self._generation.prefix}{self._number}/"
        self._number += 1
        data = self._append(this, ARRIVAL, request.tag, record)
        log = parse_log(data, self._world) if data.count(ARRIVAL) >= self._world else None
        if log is None or len(log.records) < self._world:
            self._sweep()  # there is time: a rank is missing
            if not self._await_bell(this, request, timeout):
                self._give_up(this, request, timeout)
            log = self._read(this)
        elif len(self._stale) > _SPARE_KEYS:
            self._sweep()
        self._leave(this, log, request)
        return log

    def _append(self, this: str, mark: bytes, tag: bytes, content: bytes = b"") -> bytes:
        """Add an entry, and return the log with it."""
        self._store.append(this + "log", entry(mark, self._rank, tag, content))
        # A compare_set that cannot match reads in one round trip, where get takes two.
        data: bytes = self._store.compare_set(this + "log", "?", "?")
        return data

    def _read(self, this: str) -> Log:
        return parse_log(self._store.compare_set(this + "log", "?", "?"), self._world)

    def _await(self, keys: list[str], seconds: float) -> bool:
        try:
            self._store.wait(keys, timedelta(0, max(seconds, 0.005)))  # a FileStore reads zero as for ever
        except RuntimeError:  # a timeout; if the store is gone, the next operation says so
            return False
        return True

    def _await_bell(self, this: str, request: Request, timeout: float) -> bool:
        # Two waits at most: torch prints a warning for each one that times out.
        if not self._warned:
            if self._await([this + "bell"], self._start + _patience(timeout) - self._clock.monotonic()):
                return True
            self._warn(this, request, timeout)
        return self._await([this + "bell"], self._start + timeout - self._clock.monotonic())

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
                log = self._read(this)
                self._number += 1
                self._leave(this, log, request)
                raise SyncTimeoutError(log.abort)
            if not self._warned and waited >= _patience(timeout):
                self._warn(this, request, timeout)
            self._clock.sleep(pause)
            pause = min(2 * pause, 0.02 + self._world / 4000)

    def _leave_note(self, tag: bytes) -> tuple[str, str | None]:
        while True:
            this = f"{self._generation.prefix}{self._number}/"
            data = self._append(this, NOTE, tag)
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
        log, label = self._read(this), request.label()
        if request.tag not in log.labels:  # whoever gives up first can then say what we wanted
            self._append(this, NOTE, request.tag, label[:_LONGEST_LABEL].encode(errors="backslashreplace"))
        waited = self._clock.monotonic() - self._start
        whom = self._absent(log) if log.abort is None else "ranks that gave up before it came"
        logger.warning("%s has waited %.3g s for %s, and gives up at %g s.", label, waited, whom, timeout)

    def _give_up(self, this: str, request: Request, timeout: float) -> None:
        log = self._read(this)
        if log.abort is None:
            labels = {**log.labels, request.tag: request.label()[:_LONGEST_LABEL]}
            asked = by_rank(
                (self._ranks[index], "asked for " + labels.get(tag, "something else"))
                for index, tag in sorted(log.tags.items())
            )
            text = f"Gave up after {timeout:g} s of waiting for {self._absent(log)}.\n{asked}\n"
            self._append(
                this, ABORT, request.tag, (text + advice.on_timeout()).encode(errors="backslashreplace")
            )
        self._store.set(this + "bell", "1")

    def _leave(self, this: str, log: Log, request: Request) -> None:
        """Say that this rank has read the verdict. The host waits for all to, as it may exit on returning."""
        me, host, last = self._rank, self._host, None
        if log.abort is None:  # every rank has got this far, so none will read an earlier round
            self._stale += self._made
            first, *_, last = log.records
            self._made = [this + "log"] if me == first else []
        else:
            self._made += this + "log", this + "bell"
        if me == last or host not in (None, me):
            self._made.append(this + ("bell" if me == last else f"read{me}"))
            try:  # noqa: SIM105 - `suppress` is slower, and this runs in every round
                self._store.set(self._made[-1], "1")
            except RuntimeError:  # the verdict stands even if the host has gone
                pass
        if me == host and request.tag in log.tags.values():  # else it is only passing through
            keys = [this + ("bell" if rank == last else f"read{rank}") for rank in log.tags if rank != me]
            self._await(keys, _HOST_SECONDS)

    def _sweep(self) -> None:
        while self._stale:
            self._store.delete_key(self._stale.pop())


def _patience(timeout: float) -> float:
    """The seconds after which a wait is logged."""
    return min(_WARN_SECONDS, timeout / 3)


def store_lost(label: str) -> TransportError:
    return TransportError(
        f"Lost the job's store while syncing {label}. The process that hosts it, usually rank 0, has exited "
        "or destroyed its process group. Look for an earlier error on that rank, and keep it alive until "
        "every rank has computed."
    )
