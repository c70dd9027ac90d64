"""What has happened to a metric since its last exchange, so that ranks never merge two epochs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metricsync.callsite import CallStack, find_call_stack
from metricsync.errors import by_rank, name_ranks
from metricsync.wire import record


@record
class History(NamedTuple):
    """What a rank tells the others about the time since the metric's last exchange."""

    holds_old_data: bool = False  # it had data then, and has not been reset
    was_reset: bool = False
    failed: bool = False  # an exchange raised on this rank, and perhaps not on the others
    resets: int = 0
    # These two place a rank that has missed an exchange. Running counts would make every manifest a new one.
    exchanges_modulo_3: int = 0
    resets_before_exchange: int = 0  # what `resets` was when the latest exchange set it to zero
    call_stack: str = ""  # the frames of the `compute` that asks now, if its value would be cached
    # How often `compute` answered from the cache, by the frames in which that call differs from this one.
    cached_reads: tuple[tuple[str, int], ...] = ()


class SyncHistory:
    """Keeps one metric's `History` on one rank. `updates` is always the metric's update count."""

    def __init__(self) -> None:
        self.updates_at_exchange: int | None = None
        self.resets = 0
        self.total_resets = self.total_loads = 0  # which no exchange sets back
        self.any_rank_had_data = False  # at the latest exchange, unless the metric has been reset since
        self.sync_places: set[CallStack] = set()  # the calls of `compute` in which it has synced
        self._cached_reads: dict[str, int] = {}
        self._exchanges = self._resets_before_exchange = 0
        self._had_data = False
        self._resets_before_latest = 0
        self._failed_since_reset = False
        self._failed_at: tuple[int, int] | None = None  # resets and updates

    def summary(self, call: CallStack | None = None) -> History:
        exchanged = self.updates_at_exchange is not None
        return History(
            holds_old_data=self._had_data and not self.resets,
            was_reset=exchanged and self.resets > 0,
            failed=self._failed_at is not None,
            resets=self.resets,
            exchanges_modulo_3=self._exchanges % 3,
            resets_before_exchange=self._resets_before_exchange,
            call_stack=call.frames if call else "",
            cached_reads=self._reads_beside(call or find_call_stack()) if self._cached_reads else (),
        )

    def _reads_beside(self, call: CallStack) -> tuple[tuple[str, int], ...]:
        """Leaves out the outer frames that a read shares with the call, since launchers differ by rank."""
        reads = []
        for frames, count in self._cached_reads.items():
            inner, outer = frames.split(), call.frames.split()
            while inner and outer and inner[-1] == outer[-1]:
                del inner[-1], outer[-1]
            reads.append((" ".join(inner), count))
        return tuple(reads)

    def has_new_data(self, updates: int) -> bool:
        return updates > 0 and (self.resets > 0 or updates != self.updates_at_exchange)

    def has_just_failed(self, updates: int) -> bool:
        return self._failed_at == (self.resets, updates)

    def note_exchange(self, updates: int, idle: bool, any_rank_had_data: bool) -> None:
        self.updates_at_exchange, self._had_data, self.any_rank_had_data = (
            updates,
            not idle,
            any_rank_had_data,
        )
        self._exchanges, self._resets_before_exchange = self._exchanges + 1, self.resets
        self.resets, self._failed_at = 0, None
        self.forget_cached_reads()

    def note_cached_read(self, call: CallStack) -> None:
        self._cached_reads[call.frames] = self._cached_reads.get(call.frames, 0) + 1

    def forget_cached_reads(self) -> None:
        self._cached_reads.clear()

    def note_load(self) -> None:
        """A loaded state may be from any epoch, as in a rollback, so there is nothing left to compare."""
        self.updates_at_exchange, self._had_data, self.resets = None, False, 0
        self.total_loads += 1

    def note_failure(self, updates: int, on_every_rank: bool) -> None:
        self._failed_since_reset = True
        if not on_every_rank:
            self._failed_at = self.resets, updates

    def note_reset(self, updates: int) -> None:
        """`resets` counts epochs, so a reset straight after another does not add to it."""
        self._resets_before_latest, self.any_rank_had_data = self.resets, False
        if self._failed_since_reset or not self.resets or updates:
            self.resets += 1
        self._failed_since_reset = False
        self.total_resets += 1

    def forget_latest_reset(self) -> None:
        self.total_resets -= 1
        self.resets = self._resets_before_latest


def find_epoch_conflict(histories: Sequence[tuple[int, History]]) -> str | None:
    """Why ranks with these histories may be in different epochs or calls, if they may."""
    for stack in sorted({history.call_stack for _, history in histories} - {""}):
        reads = [
            (rank, sum(count for frames, count in history.cached_reads if stack.startswith(frames)))
            for rank, history in histories
        ]
        most = max(count for _, count in reads)
        if behind := [rank for rank, count in reads if count < most]:
            return (
                f"{name_ranks(rank for rank, count in reads if count == most)} answered from the cache the "
                f"compute() call that {name_ranks(behind)} came to sync, and has gone on to a later call. "
                "The cached value may have been stale. Pass compute_with_cache=False, or make both calls "
                "on every rank."
            )
    old = [rank for rank, history in histories if history.holds_old_data]
    new = [rank for rank, history in histories if history.was_reset]
    if old and new:
        return (
            f"since its last sync it was reset on {name_ranks(new)} but not on {name_ranks(old)}, "
            "so a merge would mix two epochs. Call reset() on every rank."
        )
    # A rank that swallowed the error and went on may be an epoch ahead of one that never saw it.
    resets = _resets_since_common_exchange(histories)
    if any(history.failed for _, history in histories) and len(set(resets.values())) > 1:
        facts = by_rank((rank, f"reset {count} times") for rank, count in resets.items())
        return (
            f"an earlier sync failed, and the ranks may be in different epochs:\n{facts}\nAfter an error, "
            "retry on every rank. To go on, call reset() on the ranks that are behind."
        )
    return None


def _resets_since_common_exchange(histories: Sequence[tuple[int, History]]) -> dict[int, int]:
    """An exchange needs every rank, so an interrupted rank has missed one at most."""
    counts = {history.exchanges_modulo_3 for _, history in histories}
    return {
        rank: history.resets
        + history.resets_before_exchange * ((history.exchanges_modulo_3 - 1) % 3 in counts)
        for rank, history in histories
    }
