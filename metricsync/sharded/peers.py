"""The ways in which the ranks of a sharded compute talk. No other file here uses the comm layer.

Code that talks is a generator. It yields what it wants to send, and is resumed with what came. That lets
`Peers.run` serve every compute of an exchange in the same rounds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from metricsync import settings
from metricsync.comm import Channel, ChunkedAllToAll, Label, is_all_to_all_worthwhile
from metricsync.errors import SyncError
from metricsync.matching import share
from metricsync.sharded import arrays
from metricsync.tensors import allocate, as_bytes
from metricsync.wire import record

_T = TypeVar("_T")
_MOST_HOST_CHUNK_BYTES = 2 * 2**20  # on gloo, larger chunks cost memory and are no faster


class NeedsWholeState(Exception):
    """Raised on any one rank, for data on which only the class's own `compute` is sure to be right."""


@dataclass
class _Request:
    """A value for every rank or, with `columns`, the rows `spans[r]` of each column for rank r."""

    value: object
    columns: Sequence[Tensor] = ()
    spans: Sequence[slice] = ()
    answer: Any = None


Rounds = Generator[list[_Request], None, _T]


@record
class _ShardTurn(NamedTuple):
    """What one rank says in one round. Both dicts are keyed by the number of the compute."""

    values: dict[int, list[Any]]
    given_up: dict[int, str]
    on_accelerator: bool
    row_bytes: int  # the size of all the columns that it has to send
    chunk_bytes: int
    has_shard_above: bool  # whether the user has chosen when to shard


def together(computes: Sequence[Rounds[_T]]) -> Rounds[list[_T]]:
    """Run several generators side by side, so that they share their rounds."""
    results: dict[int, _T] = {}
    while True:
        requests = []
        for number, compute in enumerate(computes):
            try:
                requests += next(compute) if number not in results else []
            except StopIteration as stop:
                results[number] = stop.value
        if not requests:
            return [results[number] for number in range(len(computes))]
        yield requests


class Peers:
    """The ranks of a channel, within an exchange that all of them have opened. With no channel, one process.

    `dst` is the position in the group of the one rank that needs the values, if not all do.
    """

    def __init__(self, channel: Channel | None, label: Label = str, dst: int | None = None) -> None:
        self._channel, self._label, self.dst = channel, label, dst
        self.rank = channel.info.rank if channel else 0
        self.global_ranks: Sequence[int] = channel.info.ranks if channel else [0]
        self.world = len(self.global_ranks)
        self.needs_values = dst in (None, self.rank)

    def share(self, make_value: Callable[[], _T]) -> list[_T]:
        """Each rank's value, in a round of its own. This is for code that is not inside `run`."""
        return list(share(self._channel, "shards", make_value).values())

    def all_gather(self, value: _T) -> Rounds[list[_T]]:
        """Each rank's nested value. Other ranks' tensors may arrive on any device."""
        return (yield from self._ask(_Request(value))) if self.world > 1 else [value]

    def all_to_all(self, columns: Sequence[Tensor], counts: Sequence[int]) -> Rounds[list[Tensor]]:
        """Send each column's first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, and so on.

        Returns the rows that came, in rank order and on the columns' device.
        """
        spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        return (yield from self._send_rows(columns, spans))

    def send_to_owners(self, columns: Sequence[Tensor], owners: Tensor) -> Rounds[list[Tensor]]:
        """Send each row to the rank that `owners` names. Rows from one rank keep their order."""
        if self.world == 1:
            return list(columns)
        order = arrays.stable_order(owners.to(torch.int16 if self.world < 2**15 else torch.int64))
        columns = [column.index_select(0, order) for column in columns]
        return (yield from self.all_to_all(columns, owners.bincount(minlength=self.world).tolist()))

    def collect(self, columns: Sequence[Tensor]) -> Rounds[list[Tensor]]:
        """All ranks' rows in rank order. A rank that needs no values receives none."""
        spans = [slice(0, len(columns[0]) * (self.dst in (None, rank))) for rank in range(self.world)]
        return (yield from self._send_rows(columns, spans))

    def _send_rows(self, columns: Sequence[Tensor], spans: list[slice]) -> Rounds[list[Tensor]]:
        counts = [span.stop - span.start for span in spans]
        return (yield from self._ask(_Request(counts, columns, spans))) if self.world > 1 else list(columns)

    def _ask(self, request: _Request) -> Rounds[Any]:
        yield [request]
        answer, request.answer, request.columns = request.answer, None, ()  # callers may keep the request
        return answer

    def run(self, computes: Sequence[Rounds[_T]]) -> list[_T | NeedsWholeState]:
        """Run each generator to its end. If one fails on one rank, raise a SyncError on all.

        A rank can report a failure in any round, and a round in which no rank asks for anything ends the
        work. So wherever a rank fails, the others' next round is the one in which it reports.
        """
        results: dict[int, _T | NeedsWholeState] = {}
        try:
            while self._hold_round(computes, results):
                pass
        except SyncError:  # every rank has it already
            raise
        except Exception:
            if self._channel is None:
                raise
            with self._channel.before_follow_up(self._label):
                raise
        return [results[number] for number in range(len(computes))]

    def _hold_round(self, computes: Sequence[Rounds[_T]], results: dict[int, _T | NeedsWholeState]) -> bool:
        """Take each compute as far as its next requests, and answer them. Returns whether any had one."""
        waiting: dict[int, list[_Request]] = {}
        given_up: dict[int, str] = {}
        for number, compute in enumerate(computes):
            try:
                if number not in results:
                    waiting[number] = next(compute)
            except StopIteration as stop:
                results[number] = stop.value
            except NeedsWholeState as reason:
                given_up[number], results[number] = str(reason), NeedsWholeState(str(reason))
        if self._channel is None:
            return False

        columns = [column for some in waiting.values() for request in some for column in request.columns]
        own = _ShardTurn(
            {number: [request.value for request in requests] for number, requests in waiting.items()},
            given_up,
            any(not column.is_cpu for column in columns),
            sum(column.nbytes for column in columns),
            settings.current.chunk_bytes,
            settings.current.shard_above is not None,
        )
        turns = self.share(lambda: own)
        for turn in turns:
            for number, text in turn.given_up.items():
                computes[number].close()
                waiting.pop(number, None)
                results[number] = NeedsWholeState(text)
        for number, requests in waiting.items():
            for request, *values in zip(requests, *(turn.values[number] for turn in turns), strict=True):
                request.answer = values
        if trades := [request for requests in waiting.values() for request in requests if request.columns]:
            device = self._channel.info.collective_device(any(turn.on_accelerator for turn in turns))
            is_asked_for = all(turn.has_shard_above for turn in turns)
            if is_asked_for or is_all_to_all_worthwhile(device, sum(turn.row_bytes for turn in turns)):
                self._trade(self._channel, trades, device, min(turn.chunk_bytes for turn in turns))
            else:
                self._gather_and_select(trades)
        return bool(waiting)

    def _gather_and_select(self, requests: list[_Request]) -> None:
        """Answer the requests without an all-to-all: gather all the rows, and keep those for this rank."""
        own = [(list(one.columns), [(span.start, span.stop) for span in one.spans]) for one in requests]
        for request, *by_rank in zip(requests, *self.share(lambda: own)):
            request.answer = []
            for number, column in enumerate(request.columns):
                pieces = [columns[number][slice(*spans[self.rank])] for columns, spans in by_rank]
                request.answer.append(torch.cat([piece.to(column.device) for piece in pieces]))

    def _trade(self, channel: Channel, trades: list[_Request], device: torch.device, chunk: int) -> None:
        """Move the rows of all these requests, whose answers so far are every rank's counts."""
        sends: list[list[Tensor]] = [[] for _ in range(self.world)]  # the pieces that go to each rank
        receives: list[list[Tensor]] = [[] for _ in range(self.world)]
        longest = 0  # no stream between two ranks is longer
        with channel.confirming(self._label):
            for trade in trades:
                counts, trade.answer = trade.answer, []
                incoming = [sent[self.rank] for sent in counts]
                for column in trade.columns:
                    width = column.shape[1:].numel() * column.itemsize
                    longest += width * max(map(max, counts))
                    trade.answer.append(
                        allocate((sum(incoming), *column.shape[1:]), column.dtype, column.device)
                    )
                    slots = as_bytes(trade.answer[-1]).split([rows * width for rows in incoming])
                    source = as_bytes(column)
                    for rank, (span, slot) in enumerate(zip(trade.spans, slots)):
                        piece = source[span.start * width : span.stop * width]
                        if rank == self.rank:
                            slot.copy_(piece)
                        else:
                            sends[rank].append(piece)
                            receives[rank].append(slot)
            chunk = min(chunk, _MOST_HOST_CHUNK_BYTES) if device.type == "cpu" else chunk
            step = max(1, chunk // self.world)
            sent, received = ([sum(map(len, pieces)) for pieces in side] for side in (sends, receives))
            chunks = ChunkedAllToAll(channel, self._label, device, sent, received, longest=longest, step=step)

        outgoing, incoming_slots = (
            [_in_windows(pieces, step) for pieces in side] for side in (sends, receives)
        )

        def fill(buffers: Sequence[Tensor], _offset: int) -> None:
            for piece, slot in _next_windows(outgoing, buffers):
                slot.copy_(piece)

        for _, buffers in chunks.run(fill):
            for piece, slot in _next_windows(incoming_slots, buffers):
                piece.copy_(slot)


def _in_windows(pieces: list[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Views of the pieces' bytes, `size` bytes at a time."""
    window: list[Tensor] = []
    room = size
    for piece in pieces:
        while len(piece) >= room:
            yield [*window, piece[:room]]
            piece, window, room = piece[room:], [], size
        window.append(piece)
        room -= len(piece)
    yield window


def _next_windows(
    streams: list[Iterator[list[Tensor]]], buffers: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The pieces in each rank's next window, each with the part of that rank's buffer that it matches."""
    for stream, buffer in zip(streams, buffers):
        pieces = next(stream, [])
        yield from zip(pieces, buffer.split_with_sizes(list(map(len, pieces))))
