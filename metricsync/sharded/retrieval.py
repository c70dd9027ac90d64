"""Retrieval metrics that are one value for each query. A shard is some whole queries.

Most queries are scored all at once, by the formulas in `queries.py`. The metric's own code scores the rest:
very long ones, those with unusual targets, and those whose value depends on the order in which torch leaves
tied scores.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from metricsync.compat.torchmetrics_names import computes as names
from metricsync.sharded import arrays
from metricsync.sharded import queries as formulas
from metricsync.sharded.contract import (
    Algorithm,
    Computed,
    NeedsWholeState,
    SharedStates,
    is_out_of_memory,
    stock_name,
)
from metricsync.sharded.peers import Peers, Rounds
from metricsync.sharded.queries import Formula, QueryShard, Rankings
from metricsync.tensors import CPU
from metricsync.wire import record

_FORMULAS: dict[str, Formula] = {
    "RetrievalAUROC": formulas.auroc,
    "RetrievalFallOut": formulas.fall_out,
    "RetrievalHitRate": formulas.hit_rate,
    "RetrievalMAP": formulas.average_precision,
    "RetrievalMRR": formulas.reciprocal_rank,
    "RetrievalNormalizedDCG": formulas.normalized_dcg,
    "RetrievalPrecision": formulas.precision,
    "RetrievalRPrecision": formulas.recall,  # at a cutoff of as many documents as are relevant
    "RetrievalRecall": formulas.recall,
}
_COMMON = ("empty_target_action", "aggregation", "ignore_index")
_OPTIONS = dict.fromkeys(_FORMULAS, (*_COMMON, "top_k")) | {
    "RetrievalAUROC": (*_COMMON, "top_k", "max_fpr"),
    "RetrievalMAP": (*_COMMON, "k"),
    "RetrievalPrecision": (*_COMMON, "top_k", "adaptive_k"),
    "RetrievalRPrecision": _COMMON,
}
_ERRORS = {error.__name__: error for error in (IndexError, RuntimeError, TypeError, ValueError)}
# Stock groups documents with a sort that keeps their order only from this many on. Below it, the order of a
# query's documents depends on all the other queries.
_FEWEST_ROWS_SORTED_STABLY = 2**15
_LONG_QUERY = 2**11  # documents; from about here, a Python loop over the queries costs less than the formulas
_FEW_QUERIES = 10
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # multiplying by it scatters ids that follow a pattern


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
    kind: str
    text: str


@record
class _QueryReport(NamedTuple):
    """A rank's part of one metric: as little of its queries' values as the aggregation needs."""

    error: _QueryError | None
    queries: int
    values: Tensor  # on the CPU: their sum, their extreme, or all of them
    ids: Tensor | None  # for the user's own aggregation, which is given the values in order of id


def _top_k(metric: Any) -> Any:
    options = _OPTIONS[stock_name(metric, _OPTIONS)]
    return metric.k if "k" in options else metric.top_k if "top_k" in options else None


def _why_not(metric: Any) -> str | None:
    top_k = _top_k(metric)
    if top_k is not None and not (type(top_k) is int and 0 < top_k < 2**63):
        return f"top_k={top_k!r} is not covered"
    limit = getattr(metric, "max_fpr", None)
    if limit is not None and not (isinstance(limit, float) and 0 < limit <= 1):
        return f"max_fpr={limit!r} is not covered"
    if any(isinstance(batch, Tensor) and batch.requires_grad for batch in metric.target):
        return "its targets require grad"
    if metric.empty_target_action not in ("error", "skip", "neg", "pos"):
        return f"empty_target_action={metric.empty_target_action!r} is not covered"
    return None


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    ids, preds, target = shared.states.values()
    usual = (ids.dtype, preds.dtype) == (torch.int64, torch.float32) and target.dtype in (
        torch.int64,
        torch.float32,
    )
    if not usual or any(state.row_shape for state in shared.states.values()):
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
    reports = []
    for metric in shared.metrics:
        scores = _score_at_once(metric, rankings, target.dtype) if rankings else _all_pending(shard)
        if scores.depends_on_order and not knows_order:
            raise NeedsWholeState("it has few documents, and the order of tied scores matters")
        reports.append(_report(metric, shard.ids, scores, _score_pending(metric, shard, scores)))
    by_metric = zip(*(yield from peers.all_gather(reports)))
    return [
        Computed(functools.partial(_aggregate, metric, by_rank, shared.device))
        for metric, by_rank in zip(shared.metrics, by_metric)
    ]


def _all_pending(shard: QueryShard) -> _Scores:
    nowhere = torch.zeros_like(shard.ids, dtype=torch.bool)
    return _Scores(nowhere.float(), is_empty=nowhere, is_pending=~nowhere)


def _score_at_once(metric: Any, rankings: Rankings, target_dtype: torch.dtype) -> _Scores:
    name, targets = stock_name(metric, _OPTIONS), rankings.targets
    formula, cutoffs = _FORMULAS[name], _cutoffs(metric, name, rankings)
    if formula is formulas.normalized_dcg:
        is_unusual = (targets < 0) | ~targets.isfinite()
    else:
        is_unusual = (targets != 0) & (targets != 1)
    depends_on_order = rankings.sum(_is_order_sensitive(formula, rankings, cutoffs)) > 0
    is_empty = rankings.sum(1 - targets if formula is formulas.fall_out else targets) == 0
    is_pending = (rankings.sum(is_unusual) > 0) | (depends_on_order & ~is_empty)

    # RetrievalRPrecision slices by the sum of the targets, so its own code has an error to raise for floats.
    if name == "RetrievalRPrecision" and target_dtype.is_floating_point:
        values, is_pending = torch.zeros_like(cutoffs), is_pending | ~is_empty
    elif formula is formulas.auroc:
        values = formulas.auroc(rankings, targets, cutoffs, metric.max_fpr or 1.0)
    else:
        gains = targets * (rankings.scores > 0) if _needs_positive_score(metric, formula) else targets
        values = formula(rankings, gains, cutoffs)
    return _Scores(values.float(), is_empty & ~is_pending, is_pending, bool(depends_on_order.any()))


def _cutoffs(metric: Any, name: str, rankings: Rankings) -> Tensor:
    if name == "RetrievalRPrecision":
        return rankings.sum(rankings.targets)
    if (top_k := _top_k(metric)) is None:
        return rankings.sizes
    if name == "RetrievalPrecision" and not metric.adaptive_k:
        return torch.full_like(rankings.sizes, top_k)
    return rankings.sizes.clamp(max=top_k)


def _is_order_sensitive(formula: Formula, rankings: Rankings, cutoffs: Tensor) -> Tensor:
    """Which documents would change their query's value if a sort put them elsewhere among their equals."""
    is_nan = rankings.scores.isnan()
    if formula is formulas.normalized_dcg:  # it averages over ties
        return is_nan
    is_mixed = rankings.average_ties(rankings.targets) != rankings.targets
    share_in_top = rankings.average_ties(formulas.is_in_top(rankings, cutoffs))
    if formula in (formulas.average_precision, formulas.reciprocal_rank):
        return is_nan | (is_mixed & (share_in_top > 0))
    return is_nan | (is_mixed & (share_in_top > 0) & (share_in_top < 1))  # these only count the top documents


def _needs_positive_score(metric: Any, formula: Formula) -> bool:
    """In later releases, some metrics take a document as retrieved only if its score is above zero."""
    if formula in (formulas.fall_out, formulas.normalized_dcg):
        return False
    score, target = torch.tensor([-1.0], dtype=torch.float32, device=CPU), torch.tensor([1], device=CPU)
    return not names.score_query(metric, score, target)


def _score_pending(metric: Any, shard: QueryShard, scores: _Scores) -> _QueryError | None:
    """Complete the scores as stock's loop would. Returns the first error."""
    needs_negative = stock_name(metric, _OPTIONS) == "RetrievalFallOut"
    numbers, errors = scores.is_pending.nonzero().view(-1), []
    for number, (preds, targets) in zip(numbers.tolist(), shard.documents(numbers)):
        if not (1 - targets if needs_negative else targets).sum():
            scores.is_empty[number] = True
            continue
        try:
            scores.values[number] = names.score_query(metric, preds, targets)
        except Exception as error:
            if type(error) not in _ERRORS.values() or is_out_of_memory(error):
                raise
            errors.append(_QueryError(int(shard.ids[number]), type(error).__name__, str(error)))
            break
    if metric.empty_target_action == "error" and scores.is_empty.any():
        missing = "negative" if needs_negative else "positive"
        text = f"`compute` method was provided with a query with no {missing} target."
        errors.append(_QueryError(int(shard.ids[scores.is_empty][0]), "ValueError", text))
    return min(errors, default=None)


def _report(metric: Any, ids: Tensor, scores: _Scores, error: _QueryError | None) -> _QueryReport:
    values = scores.values.masked_fill(scores.is_empty, float(metric.empty_target_action == "pos"))
    if metric.empty_target_action == "skip":
        ids, values = arrays.select([ids, values], ~scores.is_empty)
    queries = len(values)
    if metric.aggregation == "mean":
        values = values.sum(0, keepdim=True, dtype=torch.float64)
    elif metric.aggregation in ("min", "max") and queries:
        values = getattr(values, metric.aggregation)().view(1)
    return _QueryReport(error, queries, values.cpu(), ids.cpu() if callable(metric.aggregation) else None)


def _aggregate(metric: Any, reports: Sequence[_QueryReport], device: torch.device) -> Any:
    if errors := [report.error for report in reports if report.error]:
        first = min(errors)  # one process meets the lowest id first
        raise _ERRORS[first.kind](first.text)
    queries = sum(report.queries for report in reports)
    if not queries:
        return torch.zeros((), dtype=torch.float32, device=device)
    values = torch.cat([report.values.cpu() for report in reports])
    if metric.aggregation == "mean":
        return (values.sum() / queries).to(device, torch.float32)
    if not callable(metric.aggregation):
        return getattr(values, metric.aggregation)().to(device)
    ids = torch.cat([report.ids.cpu() for report in reports if report.ids is not None])
    return metric.aggregation(values.index_select(0, arrays.stable_order(ids)).to(device), dim=None)


def _beats_stock(metric: Any, rows: int) -> bool:
    """Stock's loop is faster for a few queries."""
    if not _FEW_QUERIES < rows < _FEWEST_ROWS_SORTED_STABLY:
        return rows > _FEW_QUERIES
    return len(dim_zero_cat(metric.indexes).unique()) > _FEW_QUERIES + rows // _LONG_QUERY


def _samples(probe: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Queries of several lengths with scores of either sign. One is all relevant, and one not at all."""
    if callable(probe.aggregation):  # the user's function must not see this data
        probe.aggregation = lambda values, dim: values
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
