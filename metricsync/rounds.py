"""A round's log, whose order is the round's verdict.

A round commits if every rank's arrival comes before the first abort. The log only grows, so every reader
who finds a verdict finds the same one.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

# Each kind of entry starts with its own mark, so that counting marks tells cheaply that a log is not full.
ARRIVAL, NOTE, ABORT = b"\xfeA", b"\xfeN", b"\xfeX"
_FRAME = struct.Struct("<2sI8sI")  # mark, rank, tag, length of the record or text that follows


class Log(NamedTuple):
    """A round's entries up to its verdict, each by rank."""

    records: dict[int, bytes]  # of the ranks that arrived
    tags: dict[int, bytes]  # of those, and of any that left only a note
    labels: dict[bytes, str]  # by tag
    abort: str | None


def entry(mark: bytes, rank: int, tag: bytes, content: bytes = b"") -> bytes:
    return _FRAME.pack(mark, rank, tag, len(content)) + content


def parse_log(data: bytes, world: int) -> Log:
    length = _FRAME.unpack_from(data)[3]
    if len(data) == world * (_FRAME.size + length):  # the usual log, which is read in bulk
        fields = struct.unpack("<" + f"{_FRAME.format[1:]}{length}s" * world, data)
        if fields[0::5].count(ARRIVAL) == fields[3::5].count(length) == world:
            ranks = fields[1::5]
            return Log(dict(zip(ranks, fields[4::5])), dict(zip(ranks, fields[2::5])), {}, None)
    records, tags, labels, abort = {}, {}, {}, None
    position, end, unpack, header = 0, len(data), _FRAME.unpack_from, _FRAME.size
    while position < end:
        mark, rank, tag, length = unpack(data, position)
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
