"""The roll call: ranks meet on a store, and either all get every rank's record or all get one error.

Each round has a `log`, to which ranks append; a `bell`, set by the last to arrive or the first to give up;
and a `read` key for each other rank. The roll call knows no process group, so giving up leaves the group
usable, and tests can run it on any store.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import struct
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from metricsync.comm import advice
from metricsync.comm.generation import Generation
from metricsync.comm.log import ABORT, ARRIVAL, NOTE, Log, entry, parse_log
from metricsync.errors import SyncError, SyncTimeoutError, TransportError, by_rank, name_ranks

logger = logging.getLogger(__name__)

_WARN_SECONDS = 30.0
_HOST_STAY = timedelta(seconds=1.5)  # how long the store's host waits for a reader that may have died
_SPARE_KEYS = 2  # that a rank leaves for later when others are waiting for it
_LONGEST_LABEL = 1000

Label = Callable[[], str]  # says what a rank came for; called only if something goes wrong


class Topic(NamedTuple):
    """What a rank came to a round for. Ranks that came for the same thing have equal tags."""

    tag: bytes
    label: Label


def make_topic(text: str, label: Label) -> Topic:
    return Topic(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest(), label)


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

    def call(self, topic: Topic, record: bytes, timeout: float) -> tuple[Sequence[bytes], bool]:
        """Post a record. Return every rank's, in rank order, and whether all came with the same topic."""
        self._start, self._warned = self._clock.monotonic(), False
        arrival, patience = entry(ARRIVAL, self._rank, topic.tag, record), _patience(timeout)
        try:
            if not self._generation.trusted:
                self._join(topic, timeout)
                patience = self._left_of(patience.total_seconds())
            while True:
                this = f"{self._generation.prefix}{self._number}/"
                self._number += 1
                data = self._append(this, arrival)
                if (
                    data.count(ARRIVAL) < self._world
                    or len(parse_log(data, self._world).records) < self._world
                ):
                    self._sweep()  # there is time: a rank is missing
                    if self._warned or not self._await([this + "bell"], patience):
                        self._wait_out(this, topic, timeout)
                    data = self._read(this)
                elif len(self._stale) > _SPARE_KEYS:
                    self._sweep()
                log = parse_log(data, self._world)
                if log.abort is None:
                    self._leave_committed(this, log.records)
                    return [log.records[r] for r in range(self._world)], len(set(log.tags.values())) == 1
                self._leave_aborted(this, log, topic)
                patience = self._left_of(_patience(timeout).total_seconds())
        except SyncError:
            raise
        except (RuntimeError, OSError, struct.error) as error:
            raise store_lost(topic.label()) from error

    def _append(self, this: str, new_entry: bytes) -> bytes:
        """Add an entry, and return the log with it."""
        self._store.append(this + "log", new_entry)
        return self._read(this)

    def _read(self, this: str) -> bytes:
        # A compare_set that cannot match reads in one round trip, where get takes two.
        data: bytes = self._store.compare_set(this + "log", "?", "?")
        return data

    def _log(self, this: str) -> Log:
        return parse_log(self._read(this), self._world)

    def _left_of(self, seconds: float) -> timedelta:
        return _wait_of(self._start + seconds - self._clock.monotonic())

    def _await(self, keys: list[str], wait: timedelta) -> bool:
        try:
            self._store.wait(keys, wait)
        except RuntimeError:  # a timeout; if the store is gone, the next operation says so
            return False
        return True

    def _wait_out(self, this: str, topic: Topic, timeout: float) -> None:
        """The second and last wait for a bell: torch prints a warning for each one that times out."""
        if not self._warned:
            self._warn(this, topic, timeout)
        if not self._await([this + "bell"], self._left_of(timeout)):
            self._give_up(this, topic, timeout)

    def _join(self, topic: Topic, timeout: float) -> None:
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
                this, doubted = self._leave_note(topic.tag)
            waited = self._clock.monotonic() - self._start
            if doubted is None and waited >= timeout:
                self._give_up(this, topic, timeout)
            if waited >= timeout or (doubted is None and self._store.check([this + "bell"])):
                log = self._log(this)
                self._number += 1
                self._leave_aborted(this, log, topic)
                raise SyncTimeoutError(log.abort)
            if not self._warned and waited >= _patience(timeout).total_seconds():
                self._warn(this, topic, timeout)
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

    def _warn(self, this: str, topic: Topic, timeout: float) -> None:
        self._warned = True
        log, label = self._log(this), topic.label()
        if topic.tag not in log.labels:  # whoever gives up first can then say what we wanted
            self._say(this, NOTE, topic, label[:_LONGEST_LABEL])
        waited = self._clock.monotonic() - self._start
        whom = self._absent(log) if log.abort is None else "ranks that gave up before it came"
        logger.warning("%s has waited %.3g s for %s, and gives up at %g s.", label, waited, whom, timeout)

    def _give_up(self, this: str, topic: Topic, timeout: float) -> None:
        log = self._log(this)
        if log.abort is None:
            labels = {**log.labels, topic.tag: topic.label()[:_LONGEST_LABEL]}
            asked = by_rank(
                (self._ranks[index], "asked for " + labels.get(tag, "something else"))
                for index, tag in sorted(log.tags.items())
            )
            text = f"Gave up after {timeout:g} s of waiting for {self._absent(log)}.\n{asked}\n"
            self._say(this, ABORT, topic, text + advice.on_timeout())
        self._store.set(this + "bell", "1")

    def _say(self, this: str, mark: bytes, topic: Topic, text: str) -> None:
        self._append(this, entry(mark, self._rank, topic.tag, text.encode(errors="backslashreplace")))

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

    def _leave_aborted(self, this: str, log: Log, topic: Topic) -> None:
        """If the others gave up on this very topic, fail as they did. Else they have moved on, as we do."""
        me, host = self._rank, self._host
        self._made += this + "log", this + "bell"
        if host not in (None, me):
            self._signal(f"{this}read{me}")
        if topic.tag in log.tags.values():
            if me == host:
                self._await([f"{this}read{rank}" for rank in log.tags if rank != me], _HOST_STAY)
            raise SyncTimeoutError(log.abort)

    def _signal(self, key: str) -> None:
        self._made.append(key)
        with contextlib.suppress(RuntimeError):  # the verdict stands even if the host has gone
            self._store.set(key, "1")

    def _sweep(self) -> None:
        while self._stale:
            self._store.delete_key(self._stale.pop())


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
