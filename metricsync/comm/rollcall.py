"""The roll call: ranks meet on the store, and either all get every rank's record or all get one error.

It starts no collective, so giving up leaves the process group usable. The file builds it up in five steps:

1. A `Tag` says what a rank has come for.
2. Each rank appends an `Entry` to a log. The order of the entries decides the `RoundResult`.
3. A `Round` keeps one log and its result under keys on the store.
4. A `Wait` decides when a rank that is kept waiting warns, and when it gives up.
5. `RollCall.call` takes part in rounds until one of them commits, or fails for this call.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import itertools
import logging
import struct
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from metricsync.comm.store import JobStore, RunId, intervals, probe_seconds
from metricsync.comm.watchdog import Watchdog
from metricsync.errors import SyncTimeoutError, TransportError, VersionError, by_rank, name_ranks

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0  # that the other ranks give those that keep watch to publish the error
_LONGEST_LABEL = 1000
_OPTIONAL_TICK_SECONDS = 0.025  # a loop may make an optional call in every step
_LONGEST_PAUSE_BETWEEN_QUESTIONS = 0.5
_CAUSES = """Likely causes:
  - The missing rank is slow or is in another collective. If it is only slow, raise \
metricsync.configure(timeout=...).
  - It does not make this call. Call it on every rank."""

# Ranks compare this in the handshake. Change the number whenever what they exchange afterwards changes.
PROTOCOL = f"protocol 6, {sys.byteorder}-endian"
_OTHER_RELEASE = "The ranks run different releases of metricsync. Install the same one on every rank."
_SPARE_KEYS = 8  # that a rank leaves undeleted when others are waiting for it


Label = Callable[[], str]  # says in words what a rank came for; called only if something goes wrong


class CallKind(enum.Enum):
    """How a call pairs with the other ranks' calls. The value is a mark in the rank's record."""

    IN_ORDER = b"+"  # every rank must make it next, as with a gather
    ANY_ORDER = b"~"  # every rank must make it, but may first come for something else
    OPTIONAL = b"="  # this rank has an answer already, which stands if the others do not make the call


def is_optional(record: bytes) -> bool:
    """A channel starts each record with the kind of its round, and then the kind of its call."""
    return record[1:2] == CallKind.OPTIONAL.value


class OthersHaveGonePast(Exception):
    """Ends an optional call that the other ranks will not make. It never reaches the user."""


class Tag(NamedTuple):
    """What a rank comes to a roll call for. Only the digest is sent; the rest is for messages."""

    digest: bytes  # equal on ranks that came for the same thing
    label: Label
    advice: Callable[[], str] = str  # further likely causes of a timeout, one to a line
    kind: CallKind = CallKind.IN_ORDER


def make_tag(subject: Hashable, label: Label, advice: Callable[[], str] = str) -> Tag:
    """The subject is text, or a tuple of values that print alike on every rank."""
    return Tag(_digest_of(subject), label, advice)


@functools.lru_cache(maxsize=256)
def _digest_of(subject: Hashable) -> bytes:
    return hashlib.blake2b(ascii(subject).encode(), digest_size=8).digest()


ARRIVAL, LABEL, ABORT = b"A", b"L", b"X"
_ENTRY_HEADER = struct.Struct("<c8sII")  # kind, digest, number, length of the content


class Entry(NamedTuple):
    """One item in a round's log, or in its encoded result."""

    kind: bytes
    digest: bytes  # of the tag that the rank came for
    number: int  # in a log, the rank; in a result, how many ranks the entry stands for
    content: bytes = b""  # the rank's record, its tag's label, or the reason for an abort

    def encode(self) -> bytes:
        return _ENTRY_HEADER.pack(self.kind, self.digest, self.number, len(self.content)) + self.content


def _decode_entries(data: bytes) -> Iterator[Entry]:
    position = 0
    while position < len(data):
        kind, digest, number, length = _ENTRY_HEADER.unpack_from(data, position)
        position += _ENTRY_HEADER.size + length
        yield Entry(kind, digest, number, data[position - length : position])


@dataclass
class Log:
    """A round's entries, up to the one that decides it.

    A round commits if every rank's arrival comes before the first abort. The log only grows, so all ranks
    that find a result in it find the same one.
    """

    arrivals: dict[int, Entry] = field(default_factory=dict)  # by rank
    labels: dict[bytes, str] = field(default_factory=dict)  # by digest
    abort: Entry | None = None


def parse_log(data: bytes, world: int) -> Log:
    log = Log()
    for entry in _decode_entries(data):
        if entry.kind == ARRIVAL:
            log.arrivals[entry.number] = entry
        elif entry.kind == LABEL:
            log.labels[entry.digest] = entry.content.decode(errors="replace")
        else:
            log.abort = entry
        if log.abort or len(log.arrivals) == world:
            break
    return log


class RoundResult(NamedTuple):
    """The summary of a log that has decided its round. It is all that most ranks read."""

    digests: set[bytes]  # of every tag that a rank came for in time
    arrived: int  # how many ranks came in time
    records: list[bytes]  # in rank order; none if the round was aborted
    abort: str | None  # the reason; empty if a rank only withdrew, so that the others can meet again


def encode_result(log: Log, world: int) -> bytes | None:
    """The result as bytes, or None if the round is undecided.

    Neighbouring ranks with equal records share one entry, so the result of a large job stays short.
    """
    if log.abort:
        digests = {entry.digest for entry in log.arrivals.values()}
        entries = [Entry(LABEL, digest, 0) for digest in sorted(digests)] + [
            log.abort._replace(number=len(log.arrivals))
        ]
    elif len(log.arrivals) == world:
        runs = itertools.groupby(
            (log.arrivals[rank].digest, log.arrivals[rank].content) for rank in range(world)
        )
        entries = [Entry(ARRIVAL, digest, len(list(run)), record) for (digest, record), run in runs]
    else:
        return None
    return b"".join([entry.encode() for entry in entries])


def parse_result(data: bytes) -> RoundResult:
    digests, records = set(), []
    for kind, digest, count, content in _decode_entries(data):
        digests.add(digest)
        if kind == ABORT:
            return RoundResult(digests, count, [], content.decode(errors="replace"))
        records += [content] * count
    return RoundResult(digests, len(records), records, None)


class Round:
    """One rank's view of a round, which is five keys on the store.

    | Key | What it holds |
    |---|---|
    | `log` | The ranks' arrivals, and perhaps an abort. Only the last to arrive need read it. |
    | `arrived` | A count, which tells a rank that it is the last. |
    | `verdict` | The encoded `RoundResult`, for which the other ranks wait. |
    | `left` | A count of those who have read the result. The last of them deletes these keys. |
    | `all left` | Set for the store's host, which must not exit before the others have read the result. |

    As with those of `RunId`, the spelling of these keys must stay the same in every release.

    Args:
        host: The member whose process serves the store, if any does.
    """

    def __init__(self, store: JobStore, prefix: str, rank: int, world: int, host: int | None) -> None:
        self.prefix = prefix
        self.position = 0  # how many ranks had arrived once this one had
        self.result: RoundResult | None = None
        self._store, self._rank, self._world, self._host = store, rank, world, host

    def append(self, kind: bytes, digest: bytes, content: bytes) -> None:
        self._store.append(self.prefix + "log", Entry(kind, digest, self._rank, content).encode())

    def count_in(self) -> None:
        """Count this rank's arrival. The last rank to arrive reads the log, and publishes the result."""
        self.position = self._store.count(self.prefix + "arrived")
        if self.position >= self._world:
            self.read_log()

    def read_log(self) -> Log:
        """Read the log. If it has decided the round, also publish the result."""
        log = parse_log(self._store.read(self.prefix + "log") or b"", self._world)
        if encoded := encode_result(log, self._world):
            self._store.set(self.prefix + "verdict", encoded)
            self.result = parse_result(encoded)
        return log

    def abort(self, digest: bytes, reason: str) -> None:
        """End the round without a commit. It commits all the same if the last rank has arrived meanwhile."""
        self.append(ABORT, digest, reason.encode(errors="backslashreplace"))
        self.read_log()

    def lacks_a_rank(self) -> bool:
        """Whether a rank has yet to come to this round. Once all have come and left, the count is deleted."""
        arrived = self._store.read(self.prefix + "arrived")
        return arrived is not None and int(arrived) < self._world

    def wait(self, seconds: float) -> None:
        """Wait that long at most for another rank to publish the result."""
        key = self.prefix + "verdict"
        if self._store.wait(key, seconds) and (encoded := self._store.read(key)):
            self.result = parse_result(encoded)

    def leave(self) -> None:
        """Say that this rank has read the result. Every rank does so once, however late it comes."""
        if self.result is None:
            return
        store, all_left = self._store, self.prefix + "all left"
        left = store.count(self.prefix + "left")
        if left == self._world:
            store.delete_later(*[self.prefix + name for name in ("log", "arrived", "verdict", "left")])
        is_last_reader = left == self.result.arrived  # of the ranks that came in time
        if self._rank == self._host and not is_last_reader:
            if left < self.result.arrived and not store.wait(all_left, intervals.host_stay):
                store.set(all_left, b"1")  # this frees the helper thread that waits for the key
            store.delete_later(all_left)
        elif is_last_reader and self._host not in (None, self._rank):
            store.set(all_left, b"1")


class Wait:
    """Decides, as one call's wait goes on, when to look for dead ranks, to warn and to give up.

    `timeout` is a function, because users may change a group's timeout.
    """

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
        warn_now = not self._has_warned and waited >= min(intervals.warning, timeout / 3)
        if not (warn_now or waited >= min(timeout, self._next_probe)):
            return None
        log = round_.read_log()
        if round_.result:
            return None
        absent = self._absent(log)
        if gone := self._watchdog.find_gone(absent):
            if self._have_others_finished(log, gone):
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

    def _have_others_finished(self, log: Log, gone: list[int]) -> bool:
        """Whether an optional call may end with this rank's own answer, because ranks have left the job.

        For example, rank 0 reads a cached value for its final report, after rank 1 has exited normally. If
        rank 1 was killed, or if another rank needs this call, it is an error instead.
        """
        if self.tag.kind is not CallKind.OPTIONAL or self._ranks_that_need_it(log):
            return False
        return self._watchdog.find_left(gone) == gone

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
        witnesses = self._ranks_that_need_it(log) or self._absent(log)
        if not ahead.isdisjoint(witnesses):
            return True
        if not self._has_asked:
            watchdog.find_ahead()  # this discards the answers that came too late for an earlier call
        watchdog.ask_for_progress(witnesses)
        self._has_asked, self._next_question = True, waited + min(waited, _LONGEST_PAUSE_BETWEEN_QUESTIONS)
        return False

    def _ranks_that_need_it(self, log: Log) -> list[int]:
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
    """Whether the rank that arrived in this position looks for the missing ranks.

    The first eight do, then the 16th, the 32nd and so on. If all did, they would swamp the store.
    """
    return position <= 8 or position.bit_count() == 1


class RollCall:
    """One rank's end of a group's rounds. `host` is the member whose process serves the store, if any is."""

    def __init__(
        self, store: JobStore, run_id: RunId, watchdog: Watchdog, rank: int, host: int | None
    ) -> None:
        self.store, self.run_id, self.watchdog = store, run_id, watchdog
        self.commits = 0  # how many calls have committed, whether or not this rank stayed to see it
        self.is_waiting = False
        self.thread: threading.Thread | None = None
        self._rank, self._host = rank, host
        self._next_round = 0
        # For calls that queue up. After one has timed out, the next ones fail without waiting, until the
        # missing ranks have come to that one. Each still takes a round, so that those ranks fail it too.
        self.waits_only_once = False
        self._timed_out: tuple[Round, str] | None = None  # the round, and the first line of its error
        self._doubts_aborts = True  # whether an abort that this rank finds may be a dead job's
        self._has_left = False

    @property
    def prefix(self) -> str:
        return self.run_id.prefix

    @property
    def ranks(self) -> Sequence[int]:
        return self.watchdog.ranks

    def leave(self) -> None:
        """From any thread: end the present wait and all later ones, and tell the other ranks why."""
        self._has_left = True

    def call(self, tag: Tag, record: bytes, timeout: Callable[[], float]) -> RoundResult:
        """Post a record, and return the result of the round in which every rank did.

        An optional call may raise `OthersHaveGonePast` instead. It has then aborted its round, which a rank
        that comes later skips, so the ranks still meet in the same round next time.
        """
        self.thread, self.is_waiting = threading.current_thread(), tag.kind is not CallKind.OPTIONAL
        try:
            check_store_file(self.store, tag.label)
            wait = Wait(self.store, self.watchdog, tag, timeout)
            while not self.run_id.is_trusted:
                self._shake_hands(wait)
            while (result := self._take_part(wait, record)).abort is not None:
                _raise_if_involved(result, tag)
                if wait.others_have_gone_past:
                    raise OthersHaveGonePast
            return result
        except TransportError:
            if tag.kind is CallKind.OPTIONAL and self.store.is_closing:
                raise OthersHaveGonePast from None
            raise
        finally:
            self.is_waiting = False

    def _shake_hands(self, wait: Wait) -> None:
        """Take part in one of the two rounds that make a run id trusted, and compare releases in it."""
        run_id = self.run_id
        with naming_lost_store(wait.tag.label):
            if not run_id.prefix:
                run_id.take_slot()
                self._next_round, self._timed_out, self._doubts_aborts = 0, None, True
        round_ = self._new_round()
        result = self._take_part(wait, PROTOCOL.encode(), round_)
        if result.abort is None:
            if len(set(result.records)) > 1:
                facts = by_rank(
                    zip(self.watchdog.ranks, (r.decode(errors="replace") for r in result.records))
                )
                raise VersionError(f"{_OTHER_RELEASE}\n{facts}")
            with naming_lost_store(wait.tag.label):
                run_id.note_commit()
        elif self._was_replaced(wait, result, came_late=round_.position > result.arrived):
            run_id.prefix = ""
        else:
            if self.waits_only_once and _is_involved(result, wait.tag):
                self._doubts_aborts = False
            _raise_if_involved(result, wait.tag)

    def _was_replaced(self, wait: Wait, result: RoundResult, came_late: bool) -> bool:
        """Whether an aborted handshake belonged to a dead job's run id, which a live rank has replaced.

        For example, a job times out and torchrun restarts it. A rank of the new run may find the old abort
        before any rank has noticed that the run id is stale. So a rank that came after the abort waits for
        a replacement, until its own timeout, before it takes the error for its own.
        """
        in_doubt = came_late and self._doubts_aborts and _is_involved(result, wait.tag)
        with contextlib.suppress(RuntimeError):  # the host gave up and left, so the abort was real
            while not self.run_id.was_replaced():
                if not in_doubt or self._has_left:
                    return False
                if wait.has_expired() or self.watchdog.find_gone(self.watchdog.others):
                    return False
                self.store.sleep(self._handshake_tick())
            return True
        return False

    def _new_round(self) -> Round:
        prefix = f"{self.run_id.prefix}{self._next_round}/"
        return Round(self.store, prefix, self._rank, len(self.watchdog.ranks), self._host)

    def _take_part(self, wait: Wait, record: bytes, round_: Round | None = None) -> RoundResult:
        """Arrive in the next round, and wait for its result. If the wait is interrupted, abort the round."""
        round_ = round_ or self._new_round()
        try:
            if reason := self._reason_not_to_wait():
                round_.abort(wait.tag.digest, reason)
            else:
                round_.append(ARRIVAL, wait.tag.digest, record)
            round_.count_in()
            self.store.delete_garbage(keep=_SPARE_KEYS if round_.result else 0)
            return self._await_result(round_, wait)
        except BaseException as error:  # Ctrl-C too, or the others would take this arrival for a promise
            with naming_lost_store(wait.tag.label):
                if round_.result is None:
                    round_.abort(wait.tag.digest, self._reason_for_leaving(wait.tag, error))
            raise
        finally:
            self._next_round += 1
            if round_.result and round_.result.abort is None and self.run_id.is_trusted:
                self.is_waiting = False  # first, or it would seem to wait for the next call
                self.commits += 1
            with contextlib.suppress(RuntimeError):  # the result stands even if the host has gone
                round_.leave()

    def _await_result(self, round_: Round, wait: Wait) -> RoundResult:
        while round_.result is None:
            round_.wait(wait.tick(intervals.tick) if self.run_id.is_trusted else self._handshake_tick())
            if round_.result is None and (reason := self._reason_to_abort(round_, wait)) is not None:
                round_.abort(wait.tag.digest, reason)
        return round_.result

    def _reason_to_abort(self, round_: Round, wait: Wait) -> str | None:
        if not self.run_id.is_trusted and self.run_id.was_replaced():
            return ""
        if self._has_left:
            rank = self.watchdog.ranks[self._rank]
            return f"Rank {rank} left the job while it waited to sync {wait.tag.label()}. Look in its log."
        if (reason := wait.reason_to_give_up(round_)) and self.waits_only_once:
            self._timed_out = round_, reason.partition("\n")[0]
        return reason

    def _reason_not_to_wait(self) -> str | None:
        if self._timed_out is None:
            return None
        round_, headline = self._timed_out
        if round_.lacks_a_rank():
            return (
                "Did not wait, because a rank has yet to make an earlier call. Make the same calls on every "
                f"rank. That call failed with: {headline}"
            )
        self._timed_out = None
        return None

    def _reason_for_leaving(self, tag: Tag, error: BaseException) -> str:
        if not self.run_id.is_trusted:  # no record has been posted yet, so the others lose nothing
            return ""
        return (
            f"Rank {self.watchdog.ranks[self._rank]} was interrupted by {type(error).__name__} while it "
            f"waited to sync {tag.label()}. Nothing was synced. To go on, call again on every rank."
        )

    def _handshake_tick(self) -> float:
        # Every rank polls during a handshake. Together they do so a few thousand times a second at most.
        return max(intervals.tick, len(self.watchdog.ranks) / 1000)


def _is_involved(result: RoundResult, tag: Tag) -> bool:
    """Whether the round failed, rather than was withdrawn from, and a rank had come to it with this tag."""
    return bool(result.abort) and tag.digest in result.digests


def _raise_if_involved(result: RoundResult, tag: Tag) -> None:
    """If the others gave up on this very tag, fail as they did. Otherwise they have moved on, as we do."""
    if _is_involved(result, tag):
        raise SyncTimeoutError(result.abort)


def check_store_file(store: JobStore, label: Label) -> None:
    if store.is_deleted():
        raise TransportError(
            f"Cannot sync {label()}, because the job's FileStore has been deleted. Keep the file that "
            "init_process_group was given until every rank has computed."
        )


@contextlib.contextmanager
def naming_lost_store(label: Label) -> Iterator[None]:
    """Turn the store's RuntimeError into a TransportError that says what to look for."""
    try:
        yield
    except RuntimeError as error:
        raise TransportError(
            f"Lost the job's store while syncing {label()}. The process that hosts it, usually rank 0, "
            "has exited or destroyed its process group. Look for an earlier error on that rank, and keep it "
            "alive until every rank has computed."
        ) from error
