"""What a rank does while a roll call keeps it waiting: look for the others, warn, and in the end give up."""

from __future__ import annotations

import json
import logging
import random
from collections.abc import Callable, Sequence

from metricsync import settings
from metricsync.comm.generation import RunId
from metricsync.comm.group import Transport
from metricsync.comm.progress import Progress, find_ahead
from metricsync.comm.responder import PROGRESS, STACK, question_key, tombstone_key
from metricsync.comm.round import Round
from metricsync.comm.store import JobStore, probe_seconds
from metricsync.comm.topic import CallKind, Tag, is_optional
from metricsync.comm.verdict import LABEL, Log
from metricsync.errors import by_rank, name_ranks

logger = logging.getLogger(__name__)

_random = random.Random()  # of our own, since the program's must not advance

TICK_SECONDS = 0.1
_WARN_SECONDS = 30.0
_GRACE_SECONDS = 5.0  # that the other ranks leave the investigators for publishing the error
_LONGEST_LABEL = 1000
_ANSWER_SECONDS = 0.5
_POLL_SECONDS = 0.02
_OPTIONAL_TICK_SECONDS = 0.025  # a loop may make an optional call in every step
_LONGEST_PAUSE_BETWEEN_QUESTIONS = 0.5
_RANKS_PER_QUESTION = 8
_NO_ANSWER = "did not say where it is. It may be frozen, hold the interpreter lock, or have no metric yet."
_CAUSES = """Likely causes:
  - The missing rank is slow or is in another collective. If it is only slow, raise \
metricsync.configure(timeout=...).
  - It does not make this call. Call it on every rank."""


class Watchdog:
    """Finds out whether ranks have gone, and if not, where they are. Silence is never taken for death.

    All ranks here are global ranks.
    """

    def __init__(self, store: JobStore, run_id: RunId, transport: Transport) -> None:
        self.ranks = transport.ranks
        self._store, self._run_id, self._info = store, run_id, transport

    @property
    def others(self) -> list[int]:
        return [rank for member, rank in enumerate(self.ranks) if member != self._info.rank]

    def find_gone(self, ranks: Sequence[int]) -> list[int]:
        """On gloo, a closed connection shows any death. Elsewhere only a rank's own tombstone does."""
        closed = [rank for rank in ranks if not self._info.is_connected_to(rank)]
        if closed or self._info.can_probe:
            return closed
        return self.find_left(ranks)

    def find_left(self, ranks: Sequence[int]) -> list[int]:
        """Those that have destroyed their process group or exited, rather than been killed."""
        # A tombstone lists the rank's run ids, so that one from an earlier life of the job is ignored.
        prefix = self._run_id.prefix.encode()
        return [
            rank for rank in ranks if prefix in (self._store.read(tombstone_key(self._store, rank)) or b"")
        ]

    def ask_for_progress(self, ranks: Sequence[int]) -> None:
        """Ask some of these ranks how far they have got. It does not wait for their answers."""
        for rank in _random.sample(ranks, min(len(ranks), _RANKS_PER_QUESTION)):
            self._store.append(question_key(self._store, rank), f"{PROGRESS} {self._answer_key}\n".encode())

    def find_ahead(self) -> set[int]:
        """The ranks whose answers since the last look show them to be further on than this one."""
        if not (lines := self._store.read(self._answer_key)):
            return set()
        self._store.root.delete_key(self._answer_key)  # an answer that this loses is asked for again
        answers = {rank: Progress(*fields) for rank, fields in map(json.loads, lines.splitlines())}
        return find_ahead(answers, self._run_id.prefix)

    @property
    def _answer_key(self) -> str:
        return f"{self._run_id.prefix}progress for {self._info.rank}"

    def locate(self, ranks: Sequence[int], round_prefix: str) -> str:
        """Lines to add to a message, with the innermost frames of the user's code on each of these ranks."""
        if not settings.current.stacks:
            return ""
        store = self._store
        key, deadline = f"{round_prefix}stacks {store.now()}", store.now() + _ANSWER_SECONDS
        for rank in ranks:
            store.append(question_key(store, rank), f"{STACK} {key}\n".encode())
        store.delete_later(key)
        answers: dict[int, str] = {}
        while len(answers) < len(ranks) and store.now() < deadline:
            store.sleep(_POLL_SECONDS * (1 + len(ranks) / 200))
            answers = dict(map(json.loads, (store.read(key) or b"").splitlines()))
        return "\n" + by_rank((rank, answers.get(rank, _NO_ANSWER)) for rank in ranks)


class Wait:
    """The clock of one roll call. `timeout` is a function because users change a group's timeout."""

    def __init__(self, store: JobStore, watchdog: Watchdog, tag: Tag, timeout: Callable[[], float]) -> None:
        self.tag = tag
        self._now, self._watchdog, self._timeout = store.now, watchdog, timeout
        self._start = store.now()
        self._probe_seconds = probe_seconds(len(watchdog.ranks))  # each probe reads every arrival
        self._next_probe = self._probe_seconds
        self._has_warned = False
        self._next_question = 2 * _OPTIONAL_TICK_SECONDS
        self._has_asked = False
        self.others_have_gone_past = False

    def tick(self, usual: float) -> float:
        """The seconds to wait for the result before `reason_to_give_up` is called again."""
        is_quick = self.tag.kind is CallKind.OPTIONAL and self._waited() < _LONGEST_PAUSE_BETWEEN_QUESTIONS
        return _OPTIONAL_TICK_SECONDS if is_quick else usual

    def has_expired(self) -> bool:
        return self._waited() >= self._timeout()

    def reason_to_give_up(self, round_: Round) -> str | None:
        """Called at each tick of the wait. An empty reason withdraws from the round, and fails no rank."""
        waited, timeout = self._waited(), self._timeout()
        if not _keeps_watch(round_.position) and waited < timeout + _GRACE_SECONDS:
            return None
        if self.tag.kind is CallKind.OPTIONAL and self._have_others_gone_past(round_):
            self.others_have_gone_past = True
            return ""
        warn_now = not self._has_warned and waited >= min(_WARN_SECONDS, timeout / 3)
        if not (warn_now or waited >= min(timeout, self._next_probe)):
            return None
        log = round_.read_log()
        if round_.result:
            return None
        absent = self._absent(log)
        if gone := self._watchdog.find_gone(absent):
            is_alone = self.tag.kind is CallKind.OPTIONAL and not self._in_earnest(log)
            if is_alone and self._watchdog.find_left(gone) == gone:
                self.others_have_gone_past = True
                return ""
            return (
                f"Stopped waiting for {name_ranks(gone)}, which has died or left the "
                f"job.\n{self._asked(log)}\nLook for the cause in that rank's log. If it finished early, it "
                "must make this call too."
            )
        # Probing many ranks takes time, which must stay a small part of the wait.
        self._next_probe = waited + max(self._probe_seconds, 10 * (self._waited() - waited))
        if waited >= timeout:
            stacks = self._watchdog.locate(absent, round_.prefix)
            advice = _CAUSES + "".join(f"\n  - {line}" for line in self.tag.advice().splitlines())
            headline = f"Gave up after {timeout:g} s of waiting for {name_ranks(absent)}."
            return f"{headline}\n{self._asked(log)}{stacks}\n{advice}"
        if warn_now:
            self._warn(round_, log, absent)
        return None

    def _have_others_gone_past(self, round_: Round) -> bool:
        """Whether an optional call may end with this rank's own answer.

        One rank that is further on shows that the call is not one that all ranks make. But if a rank has come
        for it without an answer of its own, only that rank's progress counts.
        """
        watchdog, waited = self._watchdog, self._waited()
        ahead = watchdog.find_ahead() if self._has_asked else set()
        if not ahead and waited < self._next_question:
            return False
        log = round_.read_log()
        if round_.result:
            return False
        witnesses = self._in_earnest(log) or self._absent(log)
        if not ahead.isdisjoint(witnesses):
            return True
        if not self._has_asked:
            watchdog.find_ahead()  # this discards the answers that came too late for an earlier call
        watchdog.ask_for_progress(witnesses)
        self._has_asked, self._next_question = True, waited + min(waited, _LONGEST_PAUSE_BETWEEN_QUESTIONS)
        return False

    def _in_earnest(self, log: Log) -> list[int]:
        """The ranks that have come for this tag and cannot do without it."""
        return [
            self._watchdog.ranks[member]
            for member, entry in log.arrivals.items()
            if entry.digest == self.tag.digest and not is_optional(entry.content)
        ]

    def _absent(self, log: Log) -> list[int]:
        return [rank for member, rank in enumerate(self._watchdog.ranks) if member not in log.arrivals]

    def _waited(self) -> float:
        return self._now() - self._start

    def _warn(self, round_: Round, log: Log, absent: list[int]) -> None:
        self._has_warned, label = True, self.tag.label()
        if self.tag.digest not in log.labels:  # whoever gives up first can then say what this rank wanted
            round_.append(LABEL, self.tag.digest, label[:_LONGEST_LABEL].encode(errors="backslashreplace"))
        stacks = self._watchdog.locate(absent, round_.prefix)
        text = "%s has waited %.3g s for %s, and gives up at %g s.%s"
        logger.warning(text, label, self._waited(), name_ranks(absent), self._timeout(), stacks)

    def _asked(self, log: Log) -> str:
        labels = {**log.labels, self.tag.digest: self.tag.label()[:_LONGEST_LABEL]}
        return by_rank(
            (self._watchdog.ranks[member], "asked for " + labels.get(entry.digest, "something else"))
            for member, entry in sorted(log.arrivals.items())
        )


def _keeps_watch(position: int) -> bool:
    """The first eight ranks to arrive, then the 16th, the 32nd and so on. All would swamp the store."""
    return position <= 8 or position.bit_count() == 1
