"""Retrieval metrics that are one value for each query. A shard is some whole queries.

Most queries are scored all at once, by the tensor formulas below. The metric's own code scores the rest:
very long ones, those with unusual targets, and those whose value depends on the order in which torch leaves
tied scores.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from metricsync.compat import torchmetrics_names as tm
from metricsync.sharded import arrays
from metricsync.sharded.algorithm import (
    Algorithm,
    Computed,
    NeedsWholeState,
    SharedStates,
    is_out_of_memory,
    read_options,
    stock_name,
)
from metricsync.sharded.curves import area_right_of_step, standardize
from metricsync.sharded.shuffle import Peers, Rounds
from metricsync.tensors import CPU
from metricsync.wire import SENDABLE_ERRORS, PeerError, record

_COMMON = ("empty_target_action", "aggregation", "ignore_index")
# Stock groups documents with a sort that keeps their order only from this many on. Below it, the order of a
# query's documents depends on all the other queries.
_FEWEST_ROWS_SORTED_STABLY = 2**15
_LONG_QUERY = 2**11  # documents; from about here, a Python loop over the queries costs less than the formulas
_FEW_QUERIES = 10
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # multiplying by it scatters ids that follow a pattern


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


_FORMULAS: dict[str, Formula] = {
    "RetrievalAUROC": auroc,
    "RetrievalFallOut": fall_out,
    "RetrievalHitRate": hit_rate,
    "RetrievalMAP": average_precision,
    "RetrievalMRR": reciprocal_rank,
    "RetrievalNormalizedDCG": normalized_dcg,
    "RetrievalPrecision": precision,
    "RetrievalRPrecision": recall,  # at a cutoff of as many documents as are relevant
    "RetrievalRecall": recall,
}
_OPTIONS = dict.fromkeys(_FORMULAS, (*_COMMON, "top_k")) | {
    "RetrievalAUROC": (*_COMMON, "top_k", "max_fpr"),
    "RetrievalMAP": (*_COMMON, "k"),
    "RetrievalPrecision": (*_COMMON, "top_k", "adaptive_k"),
    "RetrievalRPrecision": _COMMON,
}


@dataclass(frozen=True)
class _Options:
    name: str  # of the torchmetrics class
    score_query: Callable[[Tensor, Tensor], Tensor]  # the metric's own code for one query
    empty_target_action: str
    aggregation: str | Callable[..., Tensor]
    top_k: int | None
    adaptive_k: bool = False
    max_fpr: float | None = None


class _Scores(NamedTuple):
    """One metric's results on a shard. The tensors have an entry for each query."""

    values: Tensor
    is_empty: Tensor  # it has no relevant document or, for fall-out, no other
    is_pending: Tensor  # it is left to the metric's own code
    depends_on_order: bool = False


@record
class _QueryError(NamedTuple):
    """What stock's loop raises at one query."""

    query: int
    error: PeerError


@record
class _QueryReport(NamedTuple):
    """A rank's part of one metric: as little of its queries' values as the aggregation needs."""

    error: _QueryError | None
    queries: int
    values: Tensor  # on the CPU: their sum, their extreme, or all of them
    ids: Tensor | None  # for the user's own aggregation, which is given the values in order of id


def _read_options(metric: Metric) -> _Options:
    name = stock_name(metric, _OPTIONS)
    top_k = next((getattr(metric, option) for option in ("k", "top_k") if option in _OPTIONS[name]), None)
    return read_options(
        _Options, metric, name=name, top_k=top_k, score_query=functools.partial(tm.score_query, metric)
    )


def _why_not(metric: Metric) -> str | None:
    options = _read_options(metric)
    top_k = options.top_k
    if top_k is not None and not (type(top_k) is int and 0 < top_k < 2**63):
        return f"top_k={top_k!r} is not covered"
    limit = options.max_fpr
    if limit is not None and not (isinstance(limit, float) and 0 < limit <= 1):
        return f"max_fpr={limit!r} is not covered"
    if any(isinstance(batch, Tensor) and batch.requires_grad for batch in vars(metric)["target"]):
        return "its targets require grad"
    if options.empty_target_action not in ("error", "skip", "neg", "pos"):
        return f"empty_target_action={options.empty_target_action!r} is not covered"
    return None


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    ids, preds, target = shared.states.values()
    has_usual_scores = (ids.dtype, preds.dtype) == (torch.int64, torch.float32)
    has_usual_targets = target.dtype in (torch.int64, torch.float32)
    if not (has_usual_scores and has_usual_targets) or any(
        state.row_shape for state in shared.states.values()
    ):
        raise NeedsWholeState("its states have unusual shapes or dtypes")
    columns = [arrays.join(state.batches, state.dtype, shared.device) for state in shared.states.values()]
    if peers.world > 1:
        columns = yield from peers.send_to_owners(columns, (columns[0] * _GOLDEN_RATIO >> 32) % peers.world)
    is_stable = shared.total_rows >= _FEWEST_ROWS_SORTED_STABLY
    knows_order = is_stable or peers.world == 1
    order = arrays.stable_order(columns[0]) if is_stable else torch.sort(columns[0]).indices
    shard = QueryShard(columns[0], columns[1], columns[2], order)
    del columns, order
    # Unless the documents are in stock's order, only the rankings can tell whether that order matters.
    loop_is_faster = len(shard.scores) > _LONG_QUERY * len(shard.ids)
    rankings = None if loop_is_faster and knows_order else Rankings(shard)
    all_options, reports = [_read_options(metric) for metric in shared.metrics], []
    for options in all_options:
        scores = _score_at_once(options, rankings, target.dtype) if rankings else _all_pending(shard)
        if scores.depends_on_order and not knows_order:
            raise NeedsWholeState("it has few documents, and the order of tied scores matters")
        reports.append(_report(options, shard.ids, scores, _score_pending(options, shard, scores)))
    by_metric = zip(*(yield from peers.all_gather(reports)))
    return [
        Computed(functools.partial(_aggregate, options, by_rank, shared.device))
        for options, by_rank in zip(all_options, by_metric)
    ]


def _all_pending(shard: QueryShard) -> _Scores:
    nowhere = torch.zeros_like(shard.ids, dtype=torch.bool)
    return _Scores(nowhere.float(), is_empty=nowhere, is_pending=~nowhere)


def _score_at_once(options: _Options, rankings: Rankings, target_dtype: torch.dtype) -> _Scores:
    name, targets = options.name, rankings.targets
    formula, cutoffs = _FORMULAS[name], _cutoffs(options, name, rankings)
    if formula is normalized_dcg:
        is_unusual = (targets < 0) | ~targets.isfinite()
    else:
        is_unusual = (targets != 0) & (targets != 1)
    depends_on_order = rankings.sum(_is_order_sensitive(formula, rankings, cutoffs)) > 0
    is_empty = rankings.sum(1 - targets if formula is fall_out else targets) == 0
    is_pending = (rankings.sum(is_unusual) > 0) | (depends_on_order & ~is_empty)

    # RetrievalRPrecision slices by the sum of the targets, so its own code has an error to raise for floats.
    if name == "RetrievalRPrecision" and target_dtype.is_floating_point:
        values, is_pending = torch.zeros_like(cutoffs), is_pending | ~is_empty
    elif formula is auroc:
        values = auroc(rankings, targets, cutoffs, options.max_fpr or 1.0)
    else:
        gains = targets * (rankings.scores > 0) if _needs_positive_score(options, formula) else targets
        values = formula(rankings, gains, cutoffs)
    return _Scores(values.float(), is_empty & ~is_pending, is_pending, bool(depends_on_order.any()))


def _cutoffs(options: _Options, name: str, rankings: Rankings) -> Tensor:
    if name == "RetrievalRPrecision":
        return rankings.sum(rankings.targets)
    if (top_k := options.top_k) is None:
        return rankings.sizes
    if name == "RetrievalPrecision" and not options.adaptive_k:
        return torch.full_like(rankings.sizes, top_k)
    return rankings.sizes.clamp(max=top_k)


def _is_order_sensitive(formula: Formula, rankings: Rankings, cutoffs: Tensor) -> Tensor:
    """Which documents would change their query's value if a sort put them elsewhere among their equals."""
    is_nan = rankings.scores.isnan()
    if formula is normalized_dcg:  # it averages over ties
        return is_nan
    is_mixed = rankings.average_ties(rankings.targets) != rankings.targets
    share_in_top = rankings.average_ties(is_in_top(rankings, cutoffs))
    if formula in (average_precision, reciprocal_rank):
        return is_nan | (is_mixed & (share_in_top > 0))
    return is_nan | (is_mixed & (share_in_top > 0) & (share_in_top < 1))  # these only count the top documents


def _needs_positive_score(options: _Options, formula: Formula) -> bool:
    """In later releases, some metrics take a document as retrieved only if its score is above zero."""
    if formula in (fall_out, normalized_dcg):
        return False
    score, target = torch.tensor([-1.0], dtype=torch.float32, device=CPU), torch.tensor([1], device=CPU)
    return not options.score_query(score, target)


def _score_pending(options: _Options, shard: QueryShard, scores: _Scores) -> _QueryError | None:
    """Complete the scores as stock's loop would. Returns the first error."""
    needs_negative = options.name == "RetrievalFallOut"
    numbers, errors = scores.is_pending.nonzero().view(-1), []
    for number, (preds, targets) in zip(numbers.tolist(), shard.documents(numbers)):
        if not (1 - targets if needs_negative else targets).sum():
            scores.is_empty[number] = True
            continue
        try:
            scores.values[number] = options.score_query(preds, targets)
        except Exception as error:
            if type(error) not in SENDABLE_ERRORS or is_out_of_memory(error):
                raise
            errors.append(_QueryError(int(shard.ids[number]), PeerError.of(error)))
            break
    if options.empty_target_action == "error" and scores.is_empty.any():
        missing = "negative" if needs_negative else "positive"
        text = f"`compute` method was provided with a query with no {missing} target."
        errors.append(_QueryError(int(shard.ids[scores.is_empty][0]), PeerError.of(ValueError(text))))
    return min(errors, default=None)


def _report(options: _Options, ids: Tensor, scores: _Scores, error: _QueryError | None) -> _QueryReport:
    values = scores.values.masked_fill(scores.is_empty, float(options.empty_target_action == "pos"))
    if options.empty_target_action == "skip":
        ids, values = arrays.select([ids, values], ~scores.is_empty)
    queries = len(values)
    if options.aggregation == "mean":
        values = values.sum(0, keepdim=True, dtype=torch.float64)
    elif options.aggregation in ("min", "max") and queries:
        values = (values.min() if options.aggregation == "min" else values.max()).view(1)
    return _QueryReport(error, queries, values.cpu(), ids.cpu() if callable(options.aggregation) else None)


def _aggregate(options: _Options, reports: Sequence[_QueryReport], device: torch.device) -> object:
    if errors := [report.error for report in reports if report.error]:
        min(errors).error.raise_here()  # one process would reach the lowest id first
    queries = sum(report.queries for report in reports)
    if not queries:
        return torch.zeros((), dtype=torch.float32, device=device)
    values = torch.cat([report.values.cpu() for report in reports])
    if options.aggregation == "mean":
        return (values.sum() / queries).to(device, torch.float32)
    if not callable(options.aggregation):
        return getattr(values, options.aggregation)().to(device)
    ids = torch.cat([report.ids.cpu() for report in reports if report.ids is not None])
    return options.aggregation(values.index_select(0, arrays.stable_order(ids)).to(device), dim=None)


def _beats_stock(metric: Metric, rows: int) -> bool:
    """Stock's loop is faster for a few queries."""
    if not _FEW_QUERIES < rows < _FEWEST_ROWS_SORTED_STABLY:
        return rows > _FEW_QUERIES
    return len(dim_zero_cat(vars(metric)["indexes"]).unique()) > _FEW_QUERIES + rows // _LONG_QUERY


def _samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Queries of several lengths with scores of either sign. One is all relevant, and one not at all."""
    if callable(_read_options(probe).aggregation):  # the user's function must not see this data
        vars(probe).update(aggregation=lambda values, dim: values)
    ids = (torch.arange(2, 50) ** 0.6).long() - 1
    scores = torch.randperm(len(ids), generator=generator) / 16 - 0.5
    yield scores, torch.randint(2, ids.shape, generator=generator).where(ids > 1, ids), ids


ALGORITHM = Algorithm(
    _OPTIONS,
    _compute,
    break_even_bytes=2**20,
    accelerator_break_even_bytes=256 * 2**20,
    samples=_samples,
    row_states=("indexes", "preds", "target"),
    why_not=_why_not,
    beats_stock=_beats_stock,
)
