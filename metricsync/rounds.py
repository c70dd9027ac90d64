"""One round's keys on the store, and the log whose order is the round's verdict.

A round commits if every rank's arrival comes before the first abort. The log only grows, so every reader
who finds a verdict finds the same one.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from datetime import timedelta

from torch.distributed import Store

ARRIVAL, NOTE, ABORT = range(3)
KEYS = ("log", "count", "bell", "read")
_FRAME = struct.Struct("<IB8sI")  # rank, kind, tag, length of the text or record that follows
_ACKNOWLEDGED = 1 << 32  # arrivals and acknowledgements share one counter


@dataclass
class Log:
    """A round's entries up to its verdict."""

    records: dict[int, bytes] = field(default_factory=dict)  # of the ranks that arrived
    tags: dict[int, bytes] = field(default_factory=dict)  # of those, and of any that left only a note
    labels: dict[bytes, str] = field(default_factory=dict)
    abort: str | None = None


class Round:
    def __init__(self, store: Store, prefix: str, rank: int, world: int) -> None:
        self._store, self._prefix, self._rank, self._world = store, prefix, rank, world

    def append(self, kind: int, tag: bytes, content: bytes = b"") -> None:
        self._store.append(self._prefix + "log", _FRAME.pack(self._rank, kind, tag, len(content)) + content)  # type: ignore[arg-type]

    def count_in(self) -> bool:
        """Whether this rank is the last to arrive."""
        return self._store.add(self._prefix + "count", 1) % _ACKNOWLEDGED == self._world

    def count_out(self, readers: int) -> None:
        if self._store.add(self._prefix + "count", _ACKNOWLEDGED) // _ACKNOWLEDGED == readers:
            self.signal("read")

    def signal(self, key: str) -> None:
        self._store.set(self._prefix + key, "1")

    def has_signal(self, key: str) -> bool:
        return self._store.check([self._prefix + key])

    def await_signal(self, key: str, seconds: float) -> bool:
        try:
            # A FileStore reads zero as for ever.
            self._store.wait([self._prefix + key], timedelta(seconds=max(seconds, 0.005)))
        except RuntimeError:  # a timeout; if the store is gone, the next operation says so
            return False
        return True

    def read(self) -> Log:
        """The log, to which this rank must have appended."""
        # A compare_set that cannot match reads in one round trip, where get takes two.
        data = self._store.compare_set(self._prefix + "log", "?", "?")
        log, position, end = Log(), 0, len(data)
        records, tags, unpack, header = log.records, log.tags, _FRAME.unpack_from, _FRAME.size
        while position < end:
            rank, kind, tag, length = unpack(data, position)
            start = position + header
            position = start + length
            tags[rank] = tag
            if kind == ARRIVAL:
                records[rank] = data[start:position]
            elif kind == ABORT:
                if len(records) < self._world:
                    log.abort = data[start:position].decode(errors="replace")
                break
            elif length:
                log.labels[tag] = data[start:position].decode(errors="replace")
        return log
