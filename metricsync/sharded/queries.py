"""The common retrieval metrics for all of a shard's queries at once, in place of a Python loop over them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.counts import area_right_of_step, standardize


class QueryShard:
    """A shard's documents, by query in ascending order of id, and within a query as one process has them."""

    def __init__(self, ids: Tensor, scores: Tensor, targets: Tensor, order: Tensor) -> None:
        ids, self.scores, self.targets = (column.index_select(0, order) for column in (ids, scores, targets))
        self.bounds = arrays.run_bounds(ids)
        self.ids = ids.index_select(0, self.bounds[:-1])

    def documents(self, numbers: Tensor) -> list[tuple[Tensor, Tensor]]:
        """These queries' scores and targets."""
        spans = zip(self.bounds[numbers].tolist(), self.bounds[numbers + 1].tolist())
        return [(self.scores[low:high], self.targets[low:high]) for low, high in spans]


class Rankings:
    """The same documents, within each query by descending score."""

    def __init__(self, shard: QueryShard) -> None:
        self._shard, device = shard, shard.ids.device
        self._starts, self.sizes = shard.bounds[:-1], shard.bounds.diff()
        # For each document: the number of its query, and how many of that query's come before it.
        self.query = arrays.repeat(torch.arange(len(self.sizes), device=device), self.sizes)
        self.position = torch.arange(len(self.query), device=device) - self.spread(self._starts)
        order = self._descending(shard.scores)
        self.scores = shard.scores.index_select(0, order)
        self.targets = shard.targets.index_select(0, order).double()

    def spread(self, by_query: Tensor) -> Tensor:
        """For each document, its query's entry."""
        return by_query.index_select(0, self.query)

    def sum(self, by_document: Tensor) -> Tensor:
        """For each query, the sum of its documents' entries."""
        return arrays.sum_groups(by_document, self.query, len(self.sizes))

    def count_so_far(self, flags: Tensor) -> Tensor:
        """For each document, how many of its query's are flagged, up to and including itself."""
        flags = flags.long()
        running = flags.cumsum(0)
        return running - self.spread((running - flags).index_select(0, self._starts))

    def best_targets(self) -> Tensor:
        """The targets, in descending order within each query."""
        return self._shard.targets.index_select(0, self._descending(self._shard.targets)).double()

    def average_ties(self, by_document: Tensor) -> Tensor:
        """For each document, the mean entry of the documents of its query that have its score."""
        tie, sizes = self._ties
        return (arrays.sum_groups(by_document, tie, len(sizes)) / sizes).index_select(0, tie)

    @cached_property
    def _ties(self) -> tuple[Tensor, Tensor]:
        sizes = arrays.run_bounds(self.query, self.scores).diff()
        return arrays.repeat(torch.arange(len(sizes), device=sizes.device), sizes), sizes

    def _descending(self, keys: Tensor) -> Tensor:
        by_key = arrays.stable_order(-keys)
        return by_key.index_select(0, arrays.stable_order(self.query.index_select(0, by_key)))


# A formula takes the rankings, each document's gain, and each query's cutoff: how many top documents count.
# It returns each query's value, which may be nan for a query without a relevant document.
Formula = Callable[[Rankings, Tensor, Tensor], Tensor]


def is_in_top(rankings: Rankings, cutoffs: Tensor) -> Tensor:
    return rankings.position < rankings.spread(cutoffs)


def _count_hits(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return rankings.sum(gains * is_in_top(rankings, cutoffs))


def precision(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(rankings, gains, cutoffs) / cutoffs


def recall(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(rankings, gains, cutoffs) / rankings.sum(rankings.targets)


def fall_out(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(rankings, 1 - gains, cutoffs) / rankings.sum(1 - gains)


def hit_rate(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(rankings, gains, cutoffs).clamp(max=1)


def average_precision(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    hits = gains * is_in_top(rankings, cutoffs)
    precisions = hits * rankings.count_so_far(hits) / (rankings.position + 1)
    return rankings.sum(precisions) / rankings.sum(hits).clamp(min=1)


def reciprocal_rank(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    hits = gains * is_in_top(rankings, cutoffs)
    return rankings.sum(hits * (rankings.count_so_far(hits) == 1) / (rankings.position + 1))


def normalized_dcg(rankings: Rankings, gains: Tensor, cutoffs: Tensor) -> Tensor:
    discounts = is_in_top(rankings, cutoffs) / (rankings.position + 2).double().log2_()
    return rankings.sum(rankings.average_ties(gains) * discounts) / rankings.sum(
        rankings.best_targets() * discounts
    )


def auroc(rankings: Rankings, gains: Tensor, cutoffs: Tensor, max_fpr: float = 1.0) -> Tensor:
    """Stock takes a query's scores for logits if any lies outside [0, 1]. Their sigmoids may then tie."""
    in_top, scores = is_in_top(rankings, cutoffs), rankings.scores
    are_logits = rankings.sum(in_top & ((scores < 0) | (scores > 1))) > 0
    if are_logits.any():  # once for each tie, since torch may round the sigmoids of equal numbers apart
        bounds = arrays.run_bounds(scores)
        sigmoids = arrays.repeat(scores.index_select(0, bounds[:-1]).sigmoid(), bounds.diff())
        scores = sigmoids.where(rankings.spread(are_logits), scores)
    hits, misses = gains * in_top, (1 - gains) * in_top
    positives, negatives = rankings.sum(hits), rankings.sum(misses)

    bounds, seen = arrays.run_bounds(rankings.query, scores), rankings.count_so_far(misses).double()
    before = arrays.repeat((seen - misses).index_select(0, bounds[:-1]), bounds.diff())
    after = arrays.repeat(seen.index_select(0, bounds[1:] - 1), bounds.diff())
    terms = area_right_of_step(before, after, rankings.spread(max_fpr * negatives))
    areas = rankings.sum(hits * terms) / (positives * negatives)
    return standardize(areas, max_fpr).where(positives * negatives > 0, 0)
