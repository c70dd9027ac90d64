"""The roll call: ranks meet on a store, and either all get every rank's record or all get one error.

It knows no process group, so giving up leaves the group usable, and tests can run it on any `Store`.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed import Store

from metricsync import advice
from metricsync.errors import SyncError, SyncTimeoutError, TransportError, by_rank, name_ranks
from metricsync.generation import Generation
from metricsync.rounds import ABORT, ARRIVAL, KEYS, NOTE, Log, Round

logger = logging.getLogger(__name__)

_WARN_SECONDS = 30.0
_HOST_SECONDS = 1.0  # how long the store's host stays for a reader that may have died
_LONGEST_LABEL = 1000


class Request(NamedTuple):
    """What a rank came for. Equal requests have equal tags. The label is needed only if it goes wrong."""

    tag: bytes
    label: Callable[[], str]


def make_tag(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()


@dataclass(slots=True)
class _Wait:
    request: Request
    timeout: float
    start: float
    warned: bool = False

    @property
    def warn_at(self) -> float:
        return self.start + min(_WARN_SECONDS, self.timeout / 3)

    @property
    def deadline(self) -> float:
        return self.start + self.timeout


class RollCall:
    """One rank's end of a group's rounds.

    Args:
        ranks: The global rank of each member, for messages.
        host: The member whose process serves the store, if any. It leaves each round last.
        clock: Has `monotonic` and `sleep`.
    """

    def __init__(
        self, store: Store, rank: int, ranks: Sequence[int], host: int | None, clock: Any = time
    ) -> None:
        self._store, self._rank, self._ranks, self._host, self._clock = store, rank, ranks, host, clock
        self._generation = Generation(store, rank, len(ranks))
        self._number = 0  # the next round
        self._committed = 0  # every rank has reached this round, so none reads an earlier one
        self._swept = 0

    def call(self, request: Request, record: bytes, timeout: float) -> Log:
        """Post a record, and return the log of the round that committed."""
        wait = _Wait(request, timeout, self._clock.monotonic())
        try:
            if not self._generation.trusted:
                self._join(wait)
            while True:
                log = self._attend(wait, record)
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

    def _round(self, number: int) -> Round:
        return Round(self._store, f"{self._generation.prefix}{number}/", self._rank, len(self._ranks))

    def _attend(self, wait: _Wait, record: bytes) -> Log:
        number = self._number
        self._number += 1
        this = self._round(number)
        this.append(ARRIVAL, wait.request.tag, record)
        if this.count_in():
            this.signal("bell")
            self._sweep(spare=2)  # everyone is waiting for this rank, so it tidies up only when far behind
        else:
            self._sweep(spare=0)
            if not self._await_bell(this, wait):
                self._give_up(this, wait)
        log = this.read()
        if log.abort is None:
            self._committed = number
        self._leave(this, log)
        return log

    def _await_bell(self, this: Round, wait: _Wait) -> bool:
        # Two waits at most: torch prints a warning for each one that times out.
        if not wait.warned:
            if this.await_signal("bell", wait.warn_at - self._clock.monotonic()):
                return True
            self._warn(this, wait)
        return this.await_signal("bell", wait.deadline - self._clock.monotonic())

    def _join(self, wait: _Wait) -> None:
        """Wait until the generation is trusted. Until then a rank leaves notes, which commit nothing."""
        prefix, pause = self._generation.prefix, 0.001
        this: Round | None = None
        doubted: str | None = None  # an abort from before this rank came: it may be a dead job's
        while True:
            try:
                self._generation.advance()
            except RuntimeError:
                if doubted is None:
                    raise
                raise SyncTimeoutError(doubted) from None  # the host gave up and left
            if self._generation.prefix != prefix:
                prefix, this, self._number = self._generation.prefix, None, 0
            if self._generation.trusted:
                return
            if this is None:
                this, doubted = self._leave_note(wait.request.tag)
            now = self._clock.monotonic()
            if doubted is None and now >= wait.deadline:
                self._give_up(this, wait)
            if now >= wait.deadline or (doubted is None and this.has_signal("bell")):
                log = this.read()
                self._number += 1
                self._leave(this, log)
                raise SyncTimeoutError(log.abort)
            if not wait.warned and now >= wait.warn_at:
                self._warn(this, wait)
            self._clock.sleep(pause)
            pause = min(2 * pause, 0.02 + len(self._ranks) / 4000)

    def _leave_note(self, tag: bytes) -> tuple[Round, str | None]:
        while True:
            this = self._round(self._number)
            this.append(NOTE, tag)
            log = this.read()
            if log.abort is None or self._rank in log.tags:
                return this, None
            if tag in log.tags.values():
                return this, log.abort
            self._number += 1

    def _absent(self, log: Log) -> str:
        absent = [rank for index, rank in enumerate(self._ranks) if index not in log.tags]
        return name_ranks(absent) if absent else "a rank that arrived and then stopped"

    def _warn(self, this: Round, wait: _Wait) -> None:
        wait.warned = True
        log, label = this.read(), wait.request.label()
        if wait.request.tag not in log.labels:  # whoever gives up first can then say what we wanted
            this.append(NOTE, wait.request.tag, label[:_LONGEST_LABEL].encode(errors="backslashreplace"))
        waited = self._clock.monotonic() - wait.start
        logger.warning(
            "%s has waited %.3g s for %s, and gives up at %g s.",
            label,
            waited,
            self._absent(log),
            wait.timeout,
        )

    def _give_up(self, this: Round, wait: _Wait) -> None:
        log = this.read()
        if log.abort is None:
            labels = {**log.labels, wait.request.tag: wait.request.label()[:_LONGEST_LABEL]}
            asked = by_rank(
                (self._ranks[index], "asked for " + labels.get(tag, "something else"))
                for index, tag in sorted(log.tags.items())
            )
            text = f"Gave up after {wait.timeout:g} s of waiting for {self._absent(log)}.\n{asked}\n"
            this.append(
                ABORT, wait.request.tag, (text + advice.on_timeout()).encode(errors="backslashreplace")
            )
        this.signal("bell")

    def _leave(self, this: Round, log: Log) -> None:
        """Keep the host until the others have read the verdict: it may exit as soon as it returns."""
        if self._host is None:
            return
        readers = len(log.tags) - (self._host in log.tags)
        if self._rank == self._host:
            if readers:
                this.await_signal("read", _HOST_SECONDS)
        elif self._rank in log.tags:
            with contextlib.suppress(RuntimeError):  # the verdict stands even if the host has gone
                this.count_out(readers)

    def _sweep(self, spare: int) -> None:
        """Delete this rank's share of the keys that nobody reads any more."""
        if self._committed - self._swept > spare:
            for number in range(self._swept, self._committed):
                for key in KEYS[self._rank :: len(self._ranks)]:
                    self._store.delete_key(f"{self._generation.prefix}{number}/{key}")
            self._swept = self._committed


def store_lost(label: str) -> TransportError:
    return TransportError(
        f"Lost the job's store while syncing {label}. The process that hosts it, usually rank 0, has exited "
        "or destroyed its process group. Look for an earlier error on that rank, and keep it alive until "
        "every rank has computed."
    )
