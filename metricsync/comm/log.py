"""A round's log, whose order is the round's verdict.

A round commits if every rank's arrival comes before the first abort. The log only grows, so every reader
who finds a verdict finds the same one.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

# Each kind of entry starts with its own mark, so that counting marks tells cheaply that a log is not full.
ARRIVAL, NOTE, ABORT = b"\xfeA", b"\xfeN", b"\xfeX"
_FRAME = struct.Struct("<2s8sII")  # mark, tag, length of the record or text that follows, rank


class Log(NamedTuple):
    """A round's entries up to its verdict, each by rank, in the order of their coming."""

    records: dict[int, bytes]  # of the ranks that arrived
    tags: dict[int, bytes]  # of those, and of any that left only a note
    labels: dict[bytes, str]  # by tag
    abort: str | None


def entry(mark: bytes, rank: int, tag: bytes, content: bytes = b"") -> bytes:
    return _FRAME.pack(mark, tag, len(content), rank) + content


def parse_log(data: bytes, world: int) -> Log:
    records, tags, labels, abort = {}, {}, {}, None
    position, end, unpack, header = 0, len(data), _FRAME.unpack_from, _FRAME.size
    while position < end:
        mark, tag, length, rank = unpack(data, position)
        tags[rank] = tag
        start = position + header
        position = start + length
        if mark == ARRIVAL:
            records[rank] = data[start:position]
        elif mark == ABORT:
            if len(records) < world:
                abort = data[start:position].decode(errors="replace")
            break
        elif length:
            labels[tag] = data[start:position].decode(errors="replace")
    return Log(records, tags, labels, abort)
