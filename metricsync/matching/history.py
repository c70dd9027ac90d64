"""What has happened to a metric since its last exchange, so that ranks never merge two epochs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metricsync.errors import by_rank, name_ranks


class History(NamedTuple):
    """What a rank tells the others about the time since the metric's last exchange."""

    holds_old_data: bool = False  # it had data then, and has not been reset
    was_reset: bool = False
    failed: bool = False  # an exchange raised on this rank, and perhaps not on the others
    resets: int = 0


class SyncHistory:
    """Keeps one metric's `History` on one rank. `updates` is always the metric's update count."""

    def __init__(self) -> None:
        self.updates_at_exchange: int | None = None
        self.resets = 0
        self._had_data = False
        self._resets_before_latest = 0
        self._failed_since_reset = False
        self._failed_at: tuple[int, int] | None = None  # resets and updates

    def summary(self) -> History:
        exchanged = self.updates_at_exchange is not None
        return History(
            holds_old_data=self._had_data and not self.resets,
            was_reset=exchanged and self.resets > 0,
            failed=self._failed_at is not None,
            resets=self.resets,
        )

    def has_new_data(self, updates: int) -> bool:
        return updates > 0 and (self.resets > 0 or updates != self.updates_at_exchange)

    def has_just_failed(self, updates: int) -> bool:
        return self._failed_at == (self.resets, updates)

    def note_exchange(self, updates: int, idle: bool) -> None:
        self.updates_at_exchange, self._had_data = updates, not idle
        self.resets, self._failed_at = 0, None

    def note_failure(self, updates: int, on_every_rank: bool) -> None:
        self._failed_since_reset = True
        if not on_every_rank:
            self._failed_at = self.resets, updates

    def note_reset(self, updates: int) -> None:
        """`resets` counts epochs, so a reset straight after another does not add to it."""
        self._resets_before_latest = self.resets
        if self._failed_since_reset or not self.resets or updates:
            self.resets += 1
        self._failed_since_reset = False

    def forget_latest_reset(self) -> None:
        self.resets = self._resets_before_latest


def find_epoch_conflict(histories: Sequence[tuple[int, History]]) -> str | None:
    """Why ranks with these histories may be in different epochs, if they may."""
    old = [rank for rank, history in histories if history.holds_old_data]
    new = [rank for rank, history in histories if history.was_reset]
    if old and new:
        return (
            f"since its last sync it was reset on {name_ranks(new)} but not on {name_ranks(old)}, "
            "so a merge would mix two epochs. Call reset() on every rank."
        )
    # A rank that swallowed the error and went on may be an epoch ahead of one that never saw it.
    if any(history.failed for _, history in histories) and len({h.resets for _, h in histories}) > 1:
        facts = by_rank((rank, f"reset {history.resets} times") for rank, history in histories)
        return (
            f"an earlier sync failed, and the ranks may be in different epochs:\n{facts}\nAfter an error, "
            "retry on every rank. To go on, call reset() on the ranks that are behind."
        )
    return None
