"""The common retrieval metrics for all of a shard's queries at once, in place of a Python loop over them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from metricsync.sharded import arrays


class Queries:
    """A shard's documents, by query in ascending order of id, and within a query by descending score."""

    def __init__(self, ids: Tensor, scores: Tensor, targets: Tensor) -> None:
        by_query = arrays.stable_order(ids)
        ids, self._given_scores, self._given_targets = (
            one.index_select(0, by_query) for one in (ids, scores, targets)
        )
        self._bounds = arrays.run_bounds(ids)
        self.ids, self.sizes = ids.index_select(0, self._bounds[:-1]), self._bounds.diff()
        # For each document: the number of its query, and how many of that query's come before it.
        self.query = arrays.repeat(torch.arange(len(self.ids), device=ids.device), self.sizes)
        self.position = torch.arange(len(ids), device=ids.device) - self.spread(self._bounds[:-1])
        order = self._descending(self._given_scores)
        self.scores = self._given_scores.index_select(0, order)
        self.targets = self._given_targets.index_select(0, order).double()

    def as_given(self, numbers: Tensor) -> list[tuple[Tensor, Tensor]]:
        """These queries' scores and targets, in the order in which one process would have seen them."""
        spans = zip(self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist())
        return [(self._given_scores[low:high], self._given_targets[low:high]) for low, high in spans]

    def spread(self, by_query: Tensor) -> Tensor:
        """For each document, its query's entry."""
        return by_query.index_select(0, self.query)

    def sum(self, by_document: Tensor) -> Tensor:
        """For each query, the sum of its documents' entries."""
        return _sum_groups(by_document, self.query, len(self.ids))

    def count_so_far(self, flags: Tensor) -> Tensor:
        """For each document, how many of its query's are flagged, up to and including itself."""
        flags = flags.long()
        running = flags.cumsum(0)
        return running - self.spread((running - flags).index_select(0, self._bounds[:-1]))

    def best_targets(self) -> Tensor:
        """The targets, in descending order within each query."""
        return self._given_targets.index_select(0, self._descending(self._given_targets)).double()

    def average_ties(self, by_document: Tensor) -> Tensor:
        """For each document, the mean entry of the documents of its query that have its score."""
        tie, sizes = self._ties
        return (_sum_groups(by_document, tie, len(sizes)) / sizes).index_select(0, tie)

    @cached_property
    def _ties(self) -> tuple[Tensor, Tensor]:
        sizes = arrays.run_bounds(self.query, self.scores).diff()
        return arrays.repeat(torch.arange(len(sizes), device=sizes.device), sizes), sizes

    def _descending(self, keys: Tensor) -> Tensor:
        by_key = arrays.stable_order(-keys)
        return by_key.index_select(0, arrays.stable_order(self.query.index_select(0, by_key)))


def _sum_groups(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float64, device=values.device).index_add_(
        0, groups, values.double()
    )


# A formula takes the queries, each document's gain, and each query's cutoff: how many top documents count.
# It returns each query's value, which may be nan for a query without a relevant document.
Formula = Callable[[Queries, Tensor, Tensor], Tensor]


def is_in_top(queries: Queries, cutoffs: Tensor) -> Tensor:
    return queries.position < queries.spread(cutoffs)


def _count_hits(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return queries.sum(gains * is_in_top(queries, cutoffs))


def precision(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(queries, gains, cutoffs) / cutoffs


def recall(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(queries, gains, cutoffs) / queries.sum(queries.targets)


def fall_out(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(queries, 1 - gains, cutoffs) / queries.sum(1 - gains)


def hit_rate(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    return _count_hits(queries, gains, cutoffs).clamp(max=1)


def average_precision(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    hits = gains * is_in_top(queries, cutoffs)
    precisions = hits * queries.count_so_far(hits) / (queries.position + 1)
    return queries.sum(precisions) / queries.sum(hits).clamp(min=1)


def reciprocal_rank(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    hits = gains * is_in_top(queries, cutoffs)
    return queries.sum(hits * (queries.count_so_far(hits) == 1) / (queries.position + 1))


def normalized_dcg(queries: Queries, gains: Tensor, cutoffs: Tensor) -> Tensor:
    discounts = is_in_top(queries, cutoffs) / (queries.position + 2).double().log2_()
    return queries.sum(queries.average_ties(gains) * discounts) / queries.sum(
        queries.best_targets() * discounts
    )
