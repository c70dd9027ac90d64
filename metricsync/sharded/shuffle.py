"""Moves rows between the ranks of a sharded compute. No other file here uses the comm layer.

Code that communicates is a generator. It yields what it wants to send, and is resumed with what the other
ranks sent. That lets `Peers.run` serve every compute of an exchange in the same rounds.

`shuffle_by_range` is built on that. It gives each rank some ranges of a column's values, as a sample sort
does, and is what the curves and the rank correlations start from.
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
from metricsync.tensors import CPU, allocate, as_bytes
from metricsync.wire import record

_MOST_HOST_CHUNK_BYTES = 2 * 2**20  # on gloo, larger chunks cost memory and are no faster
_RANGES_PER_RANK = 4  # several small ranges even out the load, and need less working memory than one
_SAMPLES_PER_RANGE = 64

_T = TypeVar("_T")


class NeedsWholeState(Exception):
    """Raised on any one rank, for data on which only the class's own `compute` is sure to be right."""


@dataclass
class _Send:
    """A value for every rank or, with `columns`, the rows `spans[r]` of each column for rank r."""

    value: object
    columns: Sequence[Tensor] = ()
    spans: Sequence[slice] = ()
    answer: Any = None


Rounds = Generator[list[_Send], None, _T]


@record
class _ShardRound(NamedTuple):
    """What one rank sends in one round. Both dicts are keyed by the number of the compute."""

    values: dict[int, list[object]]
    fallbacks: dict[int, str]  # why a compute needs the whole state after all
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
        self.rank = channel.transport.rank if channel else 0
        self.global_ranks: Sequence[int] = channel.transport.ranks if channel else [0]
        self.world = len(self.global_ranks)
        self.needs_values = dst in (None, self.rank)

    def share(self, make_value: Callable[[], _T]) -> list[_T]:
        """Each rank's value, in a round of its own. This is for code that is not inside `run`."""
        return list(share(self._channel, "shards", make_value).values())

    def all_gather(self, value: _T) -> Rounds[list[_T]]:
        """Each rank's nested value. Other ranks' tensors may arrive on any device."""
        return (yield from self._request(_Send(value))) if self.world > 1 else [value]

    def all_to_all(self, columns: Sequence[Tensor], counts: Sequence[int]) -> Rounds[list[Tensor]]:
        """Send each column's first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, and so on.

        Returns the rows received, in rank order and on the columns' device.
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
        return (yield from self._request(_Send(counts, columns, spans))) if self.world > 1 else list(columns)

    def _request(self, request: _Send) -> Rounds[Any]:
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
            while self._run_round(computes, results):
                pass
        except SyncError:  # every rank has it already
            raise
        except Exception:
            if self._channel is None:
                raise
            with self._channel.before_follow_up(self._label):
                raise
        return [results[number] for number in range(len(computes))]

    def _run_round(self, computes: Sequence[Rounds[_T]], results: dict[int, _T | NeedsWholeState]) -> bool:
        """Take each compute as far as its next requests, and answer them. Returns whether any had one."""
        waiting: dict[int, list[_Send]] = {}
        fallbacks: dict[int, str] = {}
        for number, compute in enumerate(computes):
            try:
                if number not in results:
                    waiting[number] = next(compute)
            except StopIteration as stop:
                results[number] = stop.value
            except NeedsWholeState as reason:
                fallbacks[number], results[number] = str(reason), NeedsWholeState(str(reason))
        if self._channel is None:
            return False

        columns = [column for some in waiting.values() for request in some for column in request.columns]
        own = _ShardRound(
            {number: [request.value for request in requests] for number, requests in waiting.items()},
            fallbacks,
            any(not column.is_cpu for column in columns),
            sum(column.nbytes for column in columns),
            settings.current.chunk_bytes,
            settings.current.shard_above is not None,
        )
        reports = self.share(lambda: own)
        for report in reports:
            for number, text in report.fallbacks.items():
                computes[number].close()
                waiting.pop(number, None)
                results[number] = NeedsWholeState(text)
        for number, requests in waiting.items():
            for request, *values in zip(
                requests, *(report.values[number] for report in reports), strict=True
            ):
                request.answer = values
        if with_rows := [request for requests in waiting.values() for request in requests if request.columns]:
            device = self._channel.transport.collective_device(
                any(report.on_accelerator for report in reports)
            )
            is_asked_for = all(report.has_shard_above for report in reports)
            if is_asked_for or is_all_to_all_worthwhile(device, sum(report.row_bytes for report in reports)):
                self._move_rows(
                    self._channel, with_rows, device, min(report.chunk_bytes for report in reports)
                )
            else:
                self._gather_and_select(with_rows)
        return bool(waiting)

    def _gather_and_select(self, requests: list[_Send]) -> None:
        """Answer the requests without an all-to-all: gather all the rows, and keep those for this rank."""
        own = [
            (list(request.columns), [(span.start, span.stop) for span in request.spans])
            for request in requests
        ]
        for request, *by_rank in zip(requests, *self.share(lambda: own)):
            request.answer = []
            for number, column in enumerate(request.columns):
                pieces = [columns[number][slice(*spans[self.rank])] for columns, spans in by_rank]
                request.answer.append(torch.cat([piece.to(column.device) for piece in pieces]))

    def _move_rows(self, channel: Channel, with_rows: list[_Send], device: torch.device, chunk: int) -> None:
        """Move the rows of all these requests, whose answers so far are every rank's counts."""
        sends: list[list[Tensor]] = [[] for _ in range(self.world)]  # the pieces that go to each rank
        receives: list[list[Tensor]] = [[] for _ in range(self.world)]
        longest = 0  # no stream between two ranks is longer
        with channel.confirming(self._label):
            for request in with_rows:
                counts, request.answer = request.answer, []
                incoming = [sent[self.rank] for sent in counts]
                for column in request.columns:
                    width = column.shape[1:].numel() * column.itemsize
                    longest += width * max(map(max, counts))
                    request.answer.append(
                        allocate((sum(incoming), *column.shape[1:]), column.dtype, column.device)
                    )
                    slots = as_bytes(request.answer[-1]).split([rows * width for rows in incoming])
                    source = as_bytes(column)
                    for rank, (span, slot) in enumerate(zip(request.spans, slots)):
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


def ranges_per_column(columns: int, world: int) -> int:
    return -(-_RANGES_PER_RANK * world // columns) if world > 1 else 1


@dataclass(frozen=True)
class Shard:
    """What a rank has after the shuffle. The counts are on the CPU, indexed by [column, range, series].

    Attributes:
        inside: How many values of all ranks lie strictly between a range's two cuts.
        at_cut: How many equal its upper cut. A column's last range has none.
        local_inside, local_at_cut: The same, for the values that this rank started with.
        earlier_at_cut: How many of the lower ranks' values equal a cut.
        cuts: Each column's cuts in ascending order, on the CPU.
        pieces: What this rank received, in the order of sender, range and series. There may be none.
        device: Where the pieces are.
        sizes: The lengths of those pieces, indexed by [sender, range of this rank, series].
        first_range: The number of this rank's first range, counting through all columns.
    """

    inside: Tensor
    at_cut: Tensor
    local_inside: Tensor
    local_at_cut: Tensor
    earlier_at_cut: Tensor
    cuts: Tensor
    pieces: Sequence[Tensor]
    device: torch.device
    sizes: Tensor
    first_range: int

    def ranges(self, pieces: Sequence[Tensor]) -> Iterator[tuple[int, int, list[Sequence[Tensor]]]]:
        """For each of this rank's ranges: its column, its number there, and each series' piece by sender.

        `pieces` are the shard's own, or tensors of the same lengths.
        """
        _, owned, count = self.sizes.shape
        for index in range(owned):
            column, number = divmod(self.first_range + index, self.inside.shape[1])
            yield column, number, [pieces[index * count + series :: owned * count] for series in range(count)]


def shuffle_by_range(peers: Peers, columns: list[list[Tensor]], longest: int) -> Rounds[Shard]:
    """Send every value to the rank that owns its range. This empties `columns`, to free their memory.

    Each column is cut into ranges at sampled quantiles, and the ranges of all columns, end to end, are split
    evenly among the ranks. With many columns a range is a whole column. Values that equal a cut do not
    travel: every rank learns their count. A value that fills more than a range is sure to be a cut, so ties
    overload no rank.

    A column comes as one or more series, such as its positives and its negatives, which share its cuts.

    Args:
        columns: Each column's series. They hold no nan, and are sorted unless each column is one range.
        longest: The most values that a column can have on all ranks together.
    """
    count, series = len(columns), len(columns[0])
    dtype, device = columns[0][0].dtype, columns[0][0].device
    ranges = ranges_per_column(count, peers.world)
    local = torch.zeros((count, ranges, series, 2), dtype=torch.int64, device=CPU)  # inside, and at the cut
    if ranges == 1:
        cuts = torch.empty((count, 0), dtype=dtype, device=CPU)
        local[:, 0, :, 0] = torch.tensor([list(map(len, column)) for column in columns], device=CPU)
    else:
        cuts = yield from _choose_cuts(peers, columns, ranges, longest)
        local[:] = _count_ranges(columns, cuts)
    by_rank = torch.stack([counts.cpu() for counts in (yield from peers.all_gather(local))])

    firsts = [rank * count * ranges // peers.world for rank in range(peers.world + 1)]
    sizes = by_rank[..., 0].flatten(1, 2)
    sent = sizes[peers.rank].sum(1).tolist()
    first, last = firsts[peers.rank : peers.rank + 2]
    pieces = _without_cut_values(columns, local)
    columns.clear()
    if peers.world > 1:  # one process keeps its pieces, and so needs no room for a copy
        outgoing = arrays.join(pieces, dtype, device)
        del pieces
        counts = [sum(sent[low:high]) for low, high in itertools.pairwise(firsts)]
        (received,) = yield from peers.all_to_all([outgoing], counts)
        pieces = list(received.split(sizes[:, first:last].flatten().tolist())) if last > first else []
    total = by_rank.sum(0)
    return Shard(
        inside=total[..., 0],
        at_cut=total[..., 1],
        local_inside=local[..., 0],
        local_at_cut=local[..., 1],
        earlier_at_cut=by_rank[: peers.rank, ..., 1].sum(0),
        cuts=cuts,
        pieces=pieces,
        device=device,
        sizes=sizes[:, first:last],
        first_range=first,
    )


def _choose_cuts(peers: Peers, columns: list[list[Tensor]], ranges: int, longest: int) -> Rounds[Tensor]:
    """Each column's cuts in ascending order, on the CPU. They are the same on every rank."""
    stride = max(1, longest // (ranges * _SAMPLES_PER_RANGE))
    # Ranks with like data would all sample the same quantiles if they started at the same offset.
    start = stride * peers.rank // peers.world
    samples = [torch.cat([series[start::stride] for series in column]) for column in columns]
    by_rank = yield from peers.all_gather((torch.cat(samples).cpu(), [len(sample) for sample in samples]))
    cuts = []
    for parts in zip(*(joined.cpu().split(lengths) for joined, lengths in by_rank)):
        pooled = arrays.sort(torch.cat(parts))
        indices = [number * len(pooled) // ranges for number in range(1, ranges)]
        cuts.append(pooled[indices] if len(pooled) else pooled.new_zeros(ranges - 1))
    return torch.stack(cuts)


def _count_ranges(columns: list[list[Tensor]], cuts: Tensor) -> Tensor:
    """For each column, range and series: how many values are inside the range, and at its upper cut."""
    edges = [
        torch.stack(arrays.search(series, column_cuts), dim=1).flatten()
        for column, column_cuts in zip(columns, cuts.to(columns[0][0].device))
        for series in column
    ]
    lengths = torch.tensor([[len(series)] for column in columns for series in column], device=CPU)
    bounds = torch.cat([torch.zeros_like(lengths), torch.stack(edges).cpu(), lengths, lengths], dim=1)
    counts = bounds.cummax(1).values.diff(dim=1)  # of equal cuts, the first takes the tied values
    return counts.view(len(columns), len(columns[0]), -1, 2).transpose(1, 2)


def _without_cut_values(columns: list[list[Tensor]], counts: Tensor) -> list[Tensor]:
    """The values that travel, in the order of column, range and series."""
    pieces = []
    for column, lengths in zip(columns, counts.transpose(1, 2).flatten(2).tolist()):
        insides = [series.split_with_sizes(sizes)[::2] for series, sizes in zip(column, lengths)]
        pieces += [piece for one_range in zip(*insides) for piece in one_range]
    return pieces
