"""ROC and precision-recall curves, as the counts of true and false positives at each score.

A metric is a set of binary problems, its columns: one in all, one for each class, or one for each label. Only
scores travel, because a column's positives and negatives are sent as two series. After the shuffle a rank
holds some segments of the columns' curves, each with the counts of all that precedes it. A key is a negated
score, so a curve's keys ascend.

Nothing that is done for one segment waits for an accelerator: no shape depends on the data, and the results
of all segments go to the host together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.algorithm import NeedsWholeState, SharedStates
from metricsync.sharded.shuffle import Peers, Rounds, Shard, ranges_per_column, shuffle_by_range
from metricsync.tensors import CPU, result_dtype

_PROBES = 512  # points tried at once in the search along a segment


class CurveLayout(NamedTuple):
    """How a metric's states become columns."""

    row_shape: tuple[int, ...]  # of the scores
    by_class: bool = False  # a target names its row's one positive column
    pooled: bool = False  # all scores form one column, and the value is that of a binary metric
    ignore_index: int | None = None  # only the multilabel forms keep ignored samples in their states


class Points(NamedTuple):
    """Points of one column's curve. The counts are floats, as in torchmetrics."""

    keys: Tensor
    true_positives: Tensor
    false_positives: Tensor
    positives: int  # in the whole column
    negatives: int

    # A GPU divides by a Python number inexactly, which would move a point across a user's limit.
    @property
    def recall(self) -> Tensor:
        return self.true_positives / self.true_positives.new_full((), self.positives)

    @property
    def false_positive_rate(self) -> Tensor:
        return self.false_positives / self.false_positives.new_full((), self.negatives)

    @property
    def precision(self) -> Tensor:
        return self.true_positives / (self.true_positives + self.false_positives)


class Steps(NamedTuple):
    """For each of some positives of a segment, the counts at its score, in float64."""

    true_positives: Tensor
    false_positives: Tensor
    false_positives_before: Tensor  # without the negatives that have the same score


@dataclass(frozen=True)
class _Series:
    """The sorted keys of a segment's positives, or of its negatives.

    The last key stands for `1 + surplus` samples, because scores that equal a cut arrive as a count.
    """

    keys: Tensor
    before: int
    surplus: int

    def count(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """How many of the column's samples precede each of these indices in `keys`."""
        if self.surplus:
            indices = indices + (indices == len(self.keys)) * self.surplus
        return (indices + self.before if self.before else indices).to(dtype)


@dataclass(frozen=True)
class Segment:
    """The part of a column's curve that lies in one range of scores."""

    column: int
    positives: _Series
    negatives: _Series
    totals: tuple[int, int]  # the positives and the negatives of the whole column

    @cached_property
    def _indices(self) -> list[Tensor]:
        """Where each positive's key falls among the keys, for each field of `Steps`. Metrics share this."""
        dtype = arrays.index_dtype(sum(self.totals))
        below, not_above = (
            found.to(dtype) for found in arrays.search(self.negatives.keys, self.positives.keys)
        )
        return [arrays.run_ends(self.positives.keys).to(dtype), not_above, below]

    def steps(self) -> Iterator[Steps]:
        """The counts at every positive's score.

        They come in blocks to limit memory: with more ranks, most positives lie in the highest segments.
        """
        for run_ends, not_above, below in zip(*map(arrays.split_for_cache, self._indices)):
            yield Steps(
                self.positives.count(run_ends, torch.float64),
                self.negatives.count(not_above, torch.float64),
                self.negatives.count(below, torch.float64),
            )

    def corners(self) -> Points:
        """The point at each positive's score. No other point has a better precision at its recall."""
        return self._points(self.positives.keys, *self._indices[:2])

    def points_at(self, keys: Tensor) -> Points:
        indices = (arrays.search(series.keys, keys)[1] for series in (self.positives, self.negatives))
        return self._points(keys, *indices)

    def every_point(self) -> Points:
        """A point for each sample. Of those that share a key, only the last is on the curve."""
        positives, negatives = self.positives.keys, self.negatives.keys
        keys = arrays.sort(_joined([positives, negatives]))
        indices = torch.arange(len(keys), dtype=arrays.index_dtype(sum(self.totals)), device=keys.device)
        is_positive = torch.zeros_like(indices)
        is_positive.index_fill_(0, arrays.search(negatives, positives)[0] + indices[: len(positives)], 1)
        true_positives = is_positive.cumsum_(0)
        return self._points(keys, true_positives, indices.add_(1).sub_(true_positives))

    def keys_around(self, holds: Callable[[Points], Tensor]) -> Tensor:
        """Some keys, among them the last before a condition starts to hold and the first two after it."""
        found = []
        for keys in (self.positives.keys, self.negatives.keys):
            first, unknown, last = keys.new_zeros(1, dtype=torch.long), len(keys), len(keys) - 1
            while unknown:
                stride = -(-unknown // _PROBES)
                indices = first + torch.arange(stride - 1, unknown, stride, device=keys.device)
                fails = ~holds(self.points_at(keys.index_select(0, indices.clamp_(max=last))))
                first, unknown = first + stride * fails.sum(), stride - 1
            if len(keys):
                following = arrays.search(keys, keys.index_select(0, first.clamp(max=last)))[1]
                found.append(keys.index_select(0, torch.cat([first - 1, first, following]).clamp_(0, last)))
        return torch.cat(found)

    def _points(self, keys: Tensor, positive_indices: Tensor, negative_indices: Tensor) -> Points:
        dtype = result_dtype()
        counts = self.positives.count(positive_indices, dtype), self.negatives.count(negative_indices, dtype)
        return Points(keys, *counts, *self.totals)


class Curves:
    """Every column's curve, spread over the ranks. Its methods are the three ways to read them."""

    def __init__(self, peers: Peers, shard: Shard, score_dtype: torch.dtype) -> None:
        self.peers, self.score_dtype, self.device = peers, score_dtype, shard.device
        counts = shard.inside + shard.at_cut
        self.totals = [(positives, negatives) for positives, negatives in counts.sum(1).tolist()]
        self._segments = []
        before, at_cut = (counts.cumsum(1) - counts).tolist(), shard.at_cut.tolist()
        cuts = shard.cuts.to(self.device)
        for column, number, by_series in shard.ranges(shard.pieces):
            both = []
            for pieces, earlier, tied in zip(by_series, before[column][number], at_cut[column][number]):
                cut = [cuts[column, number : number + 1]] if tied else []
                keys = arrays.sort(_joined([*pieces, *cut]))
                both.append(_Series(keys, earlier, max(tied - 1, 0)))
            if any(len(series.keys) for series in both):
                self._segments.append(Segment(column, both[0], both[1], self.totals[column]))

    def mean_over_positives(self, term: Callable[[Steps, int], Tensor]) -> Rounds[Tensor]:
        """Each column's mean of a term, on the CPU, or 0 if it has no positive.

        `term` is also given the column's number of negatives.
        """
        segments, sums = [segment for segment in self._segments if len(segment.positives.keys)], []
        for segment in segments:
            total: Tensor | float = 0.0
            for steps in segment.steps():
                terms = term(steps, segment.totals[1])
                total += terms.sum()
            sums.append((total + segment.positives.surplus * terms[-1]) / segment.totals[0])
        own = [segment.column for segment in segments], torch.stack(sums).tolist() if sums else []
        means = [0.0] * len(self.totals)
        for columns, parts in (yield from self.peers.all_gather(own)):
            for column, part in zip(columns, parts):
                means[column] += part
        return torch.tensor(means, dtype=torch.float64, device=CPU)

    def some_points(self, choose: Callable[[Segment], Tensor]) -> Rounds[list[Points]]:
        """Each column's curve on the CPU, cut down to its first point and the keys that are chosen."""
        tables = []
        for segment in self._segments:
            keys = torch.cat([segment.positives.keys[:1], segment.negatives.keys[:1], choose(segment)])
            points = segment.points_at(arrays.sort(keys))
            tables.append(torch.stack([field.double() for field in points[:3]]))
        lengths = [(segment.column, table.shape[1]) for segment, table in zip(self._segments, tables)]
        own = torch.cat(tables, 1).cpu() if tables else torch.empty(3, 0, dtype=torch.float64, device=CPU)
        by_rank = yield from self.peers.all_gather((lengths, own))
        keys, *counts = torch.cat([table.cpu() for _, table in by_rank], 1)
        counts = [field.to(result_dtype()) for field in counts]
        return self._by_column([keys, *counts], [lengths for lengths, _ in by_rank])

    def all_points(self, columns: Container[int] | None = None) -> Rounds[list[Points]]:
        """Each column's whole curve, or those columns'. On a rank that needs no values, the list is empty."""
        segments = [segment for segment in self._segments if columns is None or segment.column in columns]
        parts = [segment.every_point()[:3] for segment in segments] or [self._no_points()]
        is_last = [arrays.is_run_end(keys) for keys, _, _ in parts]
        lengths = torch.stack([mask.count_nonzero() for mask in is_last]).tolist()
        fields = arrays.select([_joined(field) for field in zip(*parts)], _joined(is_last))
        del parts, is_last
        own = [(segment.column, length) for segment, length in zip(segments, lengths)]
        by_rank = yield from self.peers.all_gather(own)
        fields = yield from self.peers.collect(fields)
        return self._by_column(fields, by_rank) if self.peers.needs_values else []

    def _no_points(self) -> tuple[Tensor, Tensor, Tensor]:
        counts = torch.empty(0, dtype=result_dtype(), device=self.device)
        return counts.to(arrays.sorting_dtype(self.score_dtype)), counts, counts

    def _by_column(self, fields: list[Tensor], by_rank: list[list[tuple[int, int]]]) -> list[Points]:
        """Split all ranks' points, given the column and the length of each rank's segments."""
        lengths = [0] * len(self.totals)
        for column, length in (pair for pairs in by_rank for pair in pairs):
            lengths[column] += length
        keys, true_positives, false_positives = (field.split(lengths) for field in fields)
        return list(map(Points, keys, true_positives, false_positives, *zip(*self.totals)))


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    """This copies nothing if there is one piece, as in one process."""
    return arrays.join(pieces, pieces[0].dtype, pieces[0].device) if len(pieces) > 1 else pieces[0]


def area_right_of_step(before: Tensor, after: Tensor, limit: Tensor | float) -> Tensor:
    """The area that one positive adds to a ROC curve, counted in negatives and up to `limit` of them.

    The curve climbs in a straight line from `before` negatives to `after`, and stays up from there on.
    """
    tied, width = after - before, (limit - before).clamp_(min=0)
    slope = torch.minimum(width, tied)
    return width - slope + slope * slope / (2 * tied.clamp_(min=1))


def standardize(area: Tensor, max_fpr: float) -> Tensor:
    """McClish's correction of a partial area, which maps chance to 0.5 and a perfect score to 1."""
    chance = max_fpr**2 / 2
    return (1 + (area - chance) / (max_fpr - chance)) / 2


def build_curves(peers: Peers, shared: SharedStates, layout: CurveLayout) -> Rounds[Curves]:
    """Shuffle all ranks' scores, so that this rank holds some segments of the curves."""
    preds, target = shared.states["preds"], shared.states["target"]
    if (preds.row_shape, target.row_shape) != (layout.row_shape, () if layout.by_class else layout.row_shape):
        raise NeedsWholeState("its states do not have the shape that its options imply")
    are_classes = not target.dtype.is_floating_point and target.dtype is not torch.bool
    if not preds.dtype.is_floating_point or (layout.by_class and not are_classes):
        raise NeedsWholeState("its states have unusual dtypes")

    columns = _read_columns(shared, layout)
    if ranges_per_column(len(columns), peers.world) > 1:
        columns = [[arrays.sort(series) for series in column] for column in columns]
    longest = shared.total_rows * math.prod(layout.row_shape) // len(columns)
    curves = Curves(peers, (yield from shuffle_by_range(peers, columns, longest)), preds.dtype)
    if not all(map(any, curves.totals)):
        raise NeedsWholeState("every sample of a label is ignored")
    return curves


def _read_columns(shared: SharedStates, layout: CurveLayout) -> list[list[Tensor]]:
    """This rank's negated scores of the positives and of the negatives, for each column."""
    preds, count = shared.states["preds"], 1 if layout.pooled else layout.row_shape[0]
    keys = arrays.by_column(preds.batches, count, arrays.sorting_dtype(preds.dtype), shared.device).neg_()
    # Stock makes a threshold of each nan or infinity, in whatever order torch's sort leaves them.
    if keys.numel() and not all(map(math.isfinite, keys.aminmax())):
        raise NeedsWholeState("a score is not finite")
    targets = shared.states["target"].batches
    if not layout.by_class:
        return arrays.separate(keys, *_read_labels(targets, count, layout.ignore_index, keys.device))
    classes = arrays.join(targets, torch.int64, keys.device)
    if ((classes < 0) | (classes >= count)).any():
        raise NeedsWholeState("a target names no class")
    return arrays.separate(keys, torch.zeros_like(keys, dtype=torch.bool).scatter_(0, classes[None], True))


def _read_labels(
    targets: list[Tensor], count: int, ignore_index: int | None, device: torch.device
) -> list[Tensor]:
    """For each column, which samples are positive and then, with an `ignore_index`, which are kept."""
    positive_blocks, kept_blocks = [], []
    unexplained: int | Tensor = 0
    for block in arrays.in_blocks(targets, device):
        positive_blocks.append(arrays.equals(block, 1))
        unexplained += arrays.count_nonzero(block) - arrays.count_nonzero(positive_blocks[-1])
        if ignore_index is not None:
            kept_blocks.append(block != ignore_index)
            unexplained -= block.numel() - arrays.count_nonzero(kept_blocks[-1])
    if unexplained:
        raise NeedsWholeState("a target is neither 0, 1 nor ignored")
    masks = [positive_blocks] if ignore_index is None else [positive_blocks, kept_blocks]
    return [arrays.by_column(blocks, count, torch.bool, device) for blocks in masks]
