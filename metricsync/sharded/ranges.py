"""Shuffles columns of numbers so that each rank holds some ranges of their values.

Each column is cut into ranges at sampled quantiles, and the ranges of all columns, end to end, are dealt out
in equal stretches. With many columns a range is a whole column. Values that equal a cut do not travel: every
rank learns their count. A value that fills more than a range is sure to be a cut, so ties overload no rank.

A column comes as one or more series, such as its positives and its negatives, which share the column's cuts.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.peers import Peers, Rounds
from metricsync.tensors import CPU

_RANGES_PER_RANK = 4  # several small ranges even out the load, and need less working memory than one
_SAMPLES_PER_RANGE = 64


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
        _, owned, series = self.sizes.shape
        for index in range(owned):
            column, number = divmod(self.first_range + index, self.inside.shape[1])
            yield column, number, [pieces[index * series + one :: owned * series] for one in range(series)]


def shuffle_by_range(peers: Peers, columns: list[list[Tensor]], longest: int) -> Rounds[Shard]:
    """Send every value to the rank that owns its range. This empties `columns`, to free their memory.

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
        local[:, 0, :, 0] = torch.tensor([[len(one) for one in column] for column in columns], device=CPU)
    else:
        cuts = yield from _choose_cuts(peers, columns, ranges, longest)
        local[:] = _count_ranges(columns, cuts)
    everyone = torch.stack([counts.cpu() for counts in (yield from peers.all_gather(local))])

    firsts = [rank * count * ranges // peers.world for rank in range(peers.world + 1)]
    sizes = everyone[..., 0].flatten(1, 2)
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
    total = everyone.sum(0)
    return Shard(
        inside=total[..., 0],
        at_cut=total[..., 1],
        local_inside=local[..., 0],
        local_at_cut=local[..., 1],
        earlier_at_cut=everyone[: peers.rank, ..., 1].sum(0),
        cuts=cuts,
        pieces=pieces,
        device=device,
        sizes=sizes[:, first:last],
        first_range=first,
    )


def _choose_cuts(peers: Peers, columns: list[list[Tensor]], ranges: int, longest: int) -> Rounds[Tensor]:
    """Each column's cuts in ascending order, on the CPU. They are the same on every rank."""
    stride = max(1, longest // (ranges * _SAMPLES_PER_RANGE))
    # Ranks with like data would all sample the same quantiles if they started at the same place.
    start = stride * peers.rank // peers.world
    samples = [torch.cat([one[start::stride] for one in column]) for column in columns]
    everyone = yield from peers.all_gather((torch.cat(samples).cpu(), [len(sample) for sample in samples]))
    cuts = []
    for parts in zip(*(joined.cpu().split(lengths) for joined, lengths in everyone)):
        pooled = arrays.sort(torch.cat(parts))
        places = [number * len(pooled) // ranges for number in range(1, ranges)]
        cuts.append(pooled[places] if len(pooled) else pooled.new_zeros(ranges - 1))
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
        insides = [one.split_with_sizes(sizes)[::2] for one, sizes in zip(column, lengths)]
        pieces += [piece for one_range in zip(*insides) for piece in one_range]
    return pieces
