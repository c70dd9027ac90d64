"""The roll call: ranks meet on the store, and either all get every rank's record or all get one error.

It starts no collective, so giving up leaves the process group usable.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from metricsync.comm.absence import TICK_SECONDS, Wait, Watchdog
from metricsync.comm.generation import RunId
from metricsync.comm.round import Round
from metricsync.comm.store import JobStore
from metricsync.comm.topic import CallKind, Label, OthersHaveGonePast, Tag
from metricsync.comm.verdict import ARRIVAL, RoundResult
from metricsync.errors import SyncTimeoutError, TransportError, VersionError, by_rank

# Ranks compare this in the handshake. Change the number whenever what they exchange afterwards changes.
PROTOCOL = f"protocol 6, {sys.byteorder}-endian"
_OTHER_RELEASE = "The ranks run different releases of metricsync. Install the same one on every rank."
_SPARE_KEYS = 8  # that a rank leaves undeleted when others are waiting for it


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
        """One round towards trusting the run id."""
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
        """An abort from before this rank came may be a dead job's, which a live rank will replace."""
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
            round_.wait(wait.tick(TICK_SECONDS) if self.run_id.is_trusted else self._handshake_tick())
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
        return max(TICK_SECONDS, len(self.watchdog.ranks) / 1000)


def _is_involved(result: RoundResult, tag: Tag) -> bool:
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
    try:
        yield
    except RuntimeError as error:
        raise TransportError(
            f"Lost the job's store while syncing {label()}. The process that hosts it, usually rank 0, "
            "has exited or destroyed its process group. Look for an earlier error on that rank, and keep it "
            "alive until every rank has computed."
        ) from error
