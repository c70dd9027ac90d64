"""The bytes of a round: its log, whose order decides the round, and the result that sums the log up.

A round commits if every rank's arrival comes before the first abort. The log only grows, so all who find a
result in it find the same one. Nothing here communicates.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

ARRIVAL, LABEL, ABORT = b"A", b"L", b"X"
_ENTRY_HEADER = struct.Struct("<c8sII")  # kind, digest, number, length of the content


class Entry(NamedTuple):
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
    """A round's entries up to the one that decides it."""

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
    digests: set[bytes]  # of every tag that a rank came for in time
    arrived: int  # how many ranks came in time
    records: list[bytes]  # in rank order; none if the round was aborted
    abort: str | None  # the reason; empty if a rank only withdrew, so that the others can meet again


def encode_result(log: Log, world: int) -> bytes | None:
    """None if the round is undecided. Neighbouring ranks with equal records take one entry together."""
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
