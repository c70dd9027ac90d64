"""Tells this job's keys from those of an earlier job on the same store.

Under torchrun the store outlives restarts, and nothing that the ranks know in common tells the lives apart.
So each rank takes a seat in the newest generation. A rank that finds its seat taken retires the generation.
Once all seats are taken, every rank confirms. A dead job's rank cannot have confirmed a generation that still
had a free seat, so a generation with every confirmation holds only this job's keys.
"""

from __future__ import annotations

from torch.distributed import Store

# Three counts share one key, so that one store operation reads them all.
_SEATED, _CONFIRMED, _RETIRED = 1, 1 << 21, 1 << 42
_FIELD = 1 << 21


class Generation:
    def __init__(self, store: Store, rank: int, world: int) -> None:
        self._store, self._rank, self._world = store, rank, world
        self._pointer = f"metricsync/3/{world}"
        self._confirmed = False
        self.prefix = ""
        self.trusted = False

    def advance(self) -> None:
        """Take the handshake as far as it goes without waiting. This may change `prefix`."""
        while True:
            counts = self._store.add(self.prefix + "counts", 0) if self.prefix else self._take_seat()
            if not self._confirmed and counts == counts % _RETIRED and counts % _FIELD == self._world:
                self._confirmed = True
                counts = self._store.add(self.prefix + "counts", _CONFIRMED)
            self.trusted = self._confirmed and counts // _CONFIRMED % _FIELD == self._world
            if not self.trusted and counts < _RETIRED:
                return
            # From here on, the counts alone turn a later job away.
            self._store.delete_key(f"{self.prefix}seat{self._rank}")
            if self.trusted:
                return
            self.prefix, self._confirmed = "", False

    def _take_seat(self) -> int:
        number = int(self._store.compare_set(self._pointer, "", "0"))
        self.prefix = f"{self._pointer}/{number}/"
        if self._store.add(f"{self.prefix}seat{self._rank}", 1) == 1:
            counts = self._store.add(self.prefix + "counts", _SEATED)
            if counts % _FIELD <= self._world:
                return counts
        self._store.compare_set(self._pointer, str(number), str(number + 1))
        return self._store.add(self.prefix + "counts", _RETIRED)
