"""The bytes of a round: its log, whose order decides the round, and the verdict that sums the log up.

A round commits if every rank's arrival comes before the first abort. The log only grows, so all who find a
verdict in it find the same one. Nothing here communicates.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

ARRIVAL, LABEL, ABORT = b"A", b"L", b"X"
_ENTRY_HEADER = struct.Struct("<c8sII")  # kind, tag, number, length of the content


class Entry(NamedTuple):
    kind: bytes
    tag: bytes  # of the topic that the rank came for
    number: int  # in a log, the rank; in a verdict, how many ranks the entry stands for
    content: bytes = b""  # the rank's record, its topic's label, or the reason for an abort

    def encode(self) -> bytes:
        return _ENTRY_HEADER.pack(self.kind, self.tag, self.number, len(self.content)) + self.content


def _decode_entries(data: bytes) -> Iterator[Entry]:
    position = 0
    while position < len(data):
        kind, tag, number, length = _ENTRY_HEADER.unpack_from(data, position)
        position += _ENTRY_HEADER.size + length
        yield Entry(kind, tag, number, data[position - length : position])


@dataclass
class Log:
    """A round's entries up to the one that decides it."""

    arrivals: dict[int, Entry] = field(default_factory=dict)  # by rank
    labels: dict[bytes, str] = field(default_factory=dict)  # by tag
    abort: Entry | None = None


def parse_log(data: bytes, world: int) -> Log:
    log = Log()
    for entry in _decode_entries(data):
        if entry.kind == ARRIVAL:
            log.arrivals[entry.number] = entry
        elif entry.kind == LABEL:
            log.labels[entry.tag] = entry.content.decode(errors="replace")
        else:
            log.abort = entry
        if log.abort or len(log.arrivals) == world:
            break
    return log


class Verdict(NamedTuple):
    tags: set[bytes]  # of every topic that a rank came for in time
    arrived: int  # how many ranks came in time
    records: list[bytes]  # in rank order; none if the round was aborted
    abort: str | None  # the reason; empty if a rank only withdrew, so that the others can meet again


def encode_verdict(log: Log, world: int) -> bytes | None:
    """None if the round is undecided. Neighbouring ranks with equal records take one entry together."""
    if log.abort:
        tags = {entry.tag for entry in log.arrivals.values()}
        entries = [Entry(LABEL, tag, 0) for tag in sorted(tags)] + [
            log.abort._replace(number=len(log.arrivals))
        ]
    elif len(log.arrivals) == world:
        runs = itertools.groupby(
            (log.arrivals[rank].tag, log.arrivals[rank].content) for rank in range(world)
        )
        entries = [Entry(ARRIVAL, tag, len(list(run)), record) for (tag, record), run in runs]
    else:
        return None
    return b"".join([entry.encode() for entry in entries])


def parse_verdict(data: bytes) -> Verdict:
    tags, records = set(), []
    for kind, tag, count, content in _decode_entries(data):
        tags.add(tag)
        if kind == ABORT:
            return Verdict(tags, count, [], content.decode(errors="replace"))
        records += [content] * count
    return Verdict(tags, len(records), records, None)
