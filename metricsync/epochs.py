"""What has happened to a metric since its last exchange, so that ranks never merge two epochs."""

from __future__ import annotations

from metricsync import offer


class Epochs:
    """`flags` is this history in the form that an offer carries."""

    def __init__(self) -> None:
        self.flags = 0
        self.updates_at_exchange: int | None = None
        self._had_data = False
        self.resets = self._resets_before = 0
        self._attempted = False
        self._failed_at: tuple[int, int] | None = None  # resets and updates

    def has_news(self, updates: int) -> bool:
        return updates > 0 and (self.resets > 0 or updates != self.updates_at_exchange)

    def has_just_failed(self, updates: int) -> bool:
        return self._failed_at == (self.resets, updates)

    def note_exchange(self, updates: int, idle: bool) -> None:
        self.updates_at_exchange, self._had_data = updates, not idle
        self.resets, self._failed_at = 0, None
        self.flags = 0 if idle else offer.HOLDS_OLD_DATA

    def note_failure(self, updates: int, everywhere: bool) -> None:
        self._attempted = True
        if not everywhere:
            self._failed_at = self.resets, updates
            self._refresh()

    def note_reset(self, updates: int) -> None:
        """Counts epochs, so a reset straight after another is the same one."""
        self._resets_before = self.resets
        if self._attempted or not self.resets or updates:
            self.resets += 1
        self._attempted = False
        self._refresh()

    def forget_reset(self) -> None:
        self.resets = self._resets_before
        self._refresh()

    def _refresh(self) -> None:
        self.flags = offer.FAILED * bool(self._failed_at) + offer.RESETS * self.resets
        if self.updates_at_exchange is not None:
            self.flags |= offer.WAS_RESET if self.resets else offer.HOLDS_OLD_DATA * self._had_data
