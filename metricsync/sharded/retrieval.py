"""Retrieval metrics that are one value for each query. A shard is some whole queries.

Most queries are scored all at once, by the formulas in `queries.py`. The metric's own code scores the rest:
those with unusual targets, and those whose value depends on the order in which torch leaves tied scores.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsync.private import torchmetrics_compute_names as names
from metricsync.sharded import arrays
from metricsync.sharded import queries as formulas
from metricsync.sharded.contract import (
    Family,
    Job,
    NeedsWholeState,
    Outcome,
    is_out_of_memory,
    record,
    stock_name,
)
from metricsync.sharded.peers import Peers
from metricsync.sharded.queries import Formula, Queries

_FORMULAS: dict[str, Formula | None] = {
    "RetrievalAUROC": None,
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
_OPTIONS = {name: (*_COMMON, "top_k") for name in _FORMULAS} | {
    "RetrievalAUROC": (*_COMMON, "top_k", "max_fpr"),
    "RetrievalMAP": (*_COMMON, "k"),
    "RetrievalPrecision": (*_COMMON, "top_k", "adaptive_k"),
    "RetrievalRPrecision": _COMMON,
}
_ERRORS = {error.__name__: error for error in (IndexError, RuntimeError, TypeError, ValueError)}
# Stock groups documents with a sort that keeps their order only from this many on. Below it, the order of a
# query's documents depends on all the other queries.
_FEWEST_ROWS_SORTED_STABLY = 2**15
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # multiplying by it scatters ids that follow a pattern


class _Scores(NamedTuple):
    """One metric's results on a shard."""

    ids: Tensor
    values: Tensor
    first_error: tuple[int, str, str] | None  # the query's id, and the error's type and text
    depends_on_order: bool


def _top_k(metric: Any) -> Any:
    options = _OPTIONS[stock_name(metric, _OPTIONS)]
    return metric.k if "k" in options else metric.top_k if "top_k" in options else None


def _why_not(metric: Any) -> str | None:
    top_k = _top_k(metric)
    if top_k is not None and not (type(top_k) is int and 0 < top_k < 2**63):
        return f"top_k={top_k!r} is not covered"
    if metric.empty_target_action not in ("error", "skip", "neg", "pos"):
        return f"empty_target_action={metric.empty_target_action!r} is not covered"
    return None


def _compute(peers: Peers, job: Job) -> list[Outcome]:
    ids, preds, target = job.states.values()
    usual = (ids.dtype, preds.dtype) == (torch.int64, torch.float32) and target.dtype in (
        torch.int64,
        torch.float32,
    )
    if not usual or any(state.row_shape for state in job.states.values()):
        raise NeedsWholeState("its states have unusual shapes or dtypes")
    queries = Queries(*_shuffle(peers, job))
    reports = []
    for metric in job.metrics:
        scores = _score(metric, queries, target.dtype)
        reports.append((scores.depends_on_order, scores.first_error, _summarize(metric, scores)))

    by_metric = list(zip(*peers.all_gather(reports)))
    depends_on_order = any(depends for by_rank in by_metric for depends, _, _ in by_rank)
    if depends_on_order and job.total_rows < _FEWEST_ROWS_SORTED_STABLY:
        raise NeedsWholeState("it has few documents, and the order of tied scores matters")
    outcomes = []
    for metric, by_rank in zip(job.metrics, by_metric):
        if errors := [error for _, error, _ in by_rank if error]:
            _, kind, text = min(errors)  # one process meets the lowest id first
            outcomes.append(Outcome(error=_ERRORS[kind](text)))
        else:
            outcomes.append(_aggregate(metric, [summary for _, _, summary in by_rank if summary], job.device))
    return outcomes


def _shuffle(peers: Peers, job: Job) -> list[Tensor]:
    """The ids, scores and targets of this rank's queries, in the order of the ranks that had them."""
    columns = [arrays.join(state.batches, state.dtype, job.device) for state in job.states.values()]
    owners = (columns[0] * _GOLDEN_RATIO >> 32) % peers.world
    order = arrays.stable_order(owners)
    columns = [column.index_select(0, order) for column in columns]
    return peers.all_to_all(columns, owners.bincount(minlength=peers.world).tolist())


def _score(metric: Any, queries: Queries, target_dtype: torch.dtype) -> _Scores:
    name, targets = stock_name(metric, _OPTIONS), queries.targets
    formula, cutoffs = _FORMULAS[name], _cutoffs(metric, name, queries)
    if formula is formulas.normalized_dcg:
        is_unusual = (targets < 0) | ~targets.isfinite()
    else:
        is_unusual = (targets != 0) & (targets != 1)
    depends_on_order = queries.sum(_is_order_sensitive(formula, queries, cutoffs)) > 0
    is_empty = queries.sum(1 - targets if formula is formulas.fall_out else targets) == 0
    by_own_code = (queries.sum(is_unusual) > 0) | (depends_on_order & ~is_empty)

    # RetrievalRPrecision slices by the sum of the targets, so its own code has an error to raise for floats.
    if formula is None or (name == "RetrievalRPrecision" and target_dtype.is_floating_point):
        values, by_own_code = targets.new_zeros(len(queries.ids)), by_own_code | ~is_empty
    else:
        gains = targets * (queries.scores > 0) if _needs_positive_score(metric, formula) else targets
        values = formula(queries, gains, cutoffs)
    values, is_empty = values.float(), is_empty & ~by_own_code
    error = _score_one_by_one(metric, queries, by_own_code.nonzero().view(-1), values, is_empty)

    if metric.empty_target_action == "error" and is_empty.any():
        missing = "negative" if formula is formulas.fall_out else "positive"
        text = f"`compute` method was provided with a query with no {missing} target."
        error = min(filter(None, [error, (int(queries.ids[is_empty][0]), "ValueError", text)]))
    values.masked_fill_(is_empty, float(metric.empty_target_action == "pos"))
    kept = ~is_empty if metric.empty_target_action == "skip" else slice(None)
    return _Scores(queries.ids[kept], values[kept], error, bool(depends_on_order.any()))


def _cutoffs(metric: Any, name: str, queries: Queries) -> Tensor:
    if name == "RetrievalRPrecision":
        return queries.sum(queries.targets)
    if (top_k := _top_k(metric)) is None:
        return queries.sizes
    if name == "RetrievalPrecision" and not metric.adaptive_k:
        return torch.full_like(queries.sizes, top_k)
    return queries.sizes.clamp(max=top_k)


def _is_order_sensitive(formula: Formula | None, queries: Queries, cutoffs: Tensor) -> Tensor:
    """Which documents would change their query's value if a sort put them elsewhere among their equals."""
    is_nan = queries.scores.isnan()
    if formula is formulas.normalized_dcg:  # it averages over ties
        return is_nan
    is_mixed = queries.average_ties(queries.targets) != queries.targets
    share_in_top = queries.average_ties(formulas.is_in_top(queries, cutoffs))
    if formula in (formulas.average_precision, formulas.reciprocal_rank):
        return is_nan | (is_mixed & (share_in_top > 0))
    return is_nan | (is_mixed & (share_in_top > 0) & (share_in_top < 1))  # these only count the top documents


def _needs_positive_score(metric: Any, formula: Formula) -> bool:
    """In later releases, some metrics take a document as retrieved only if its score is above zero."""
    if formula in (formulas.fall_out, formulas.normalized_dcg):
        return False
    score, target = torch.tensor([-1.0], device=arrays.CPU), torch.tensor([1], device=arrays.CPU)
    return not names.score_query(metric, score, target)


def _score_one_by_one(
    metric: Any, queries: Queries, numbers: Tensor, values: Tensor, is_empty: Tensor
) -> tuple[int, str, str] | None:
    """Fill in these queries' `values` and `is_empty` as stock's loop would. Returns the first error."""
    counts_negatives = stock_name(metric, _OPTIONS) == "RetrievalFallOut"
    for number, (scores, targets) in zip(numbers.tolist(), queries.as_given(numbers)):
        if not (1 - targets if counts_negatives else targets).sum():
            is_empty[number] = True
            continue
        try:
            values[number] = names.score_query(metric, scores, targets)
        except Exception as error:
            if type(error) not in _ERRORS.values() or is_out_of_memory(error):
                raise
            return int(queries.ids[number]), type(error).__name__, str(error)
    return None


def _summarize(metric: Any, scores: _Scores) -> tuple[Any, ...] | None:
    """As little of a shard's values as the aggregation needs, or None if it has none."""
    values = scores.values
    if not len(values):
        return None
    if metric.aggregation == "mean":
        return float(values.double().sum()), len(values)
    if metric.aggregation in ("min", "max"):
        return (float(getattr(values, metric.aggregation)()),)
    return scores.ids, values


def _aggregate(metric: Any, summaries: list[tuple[Any, ...]], device: torch.device) -> Outcome:
    as_tensor = functools.partial(torch.tensor, dtype=torch.float32, device=device)
    if not summaries:
        return Outcome(as_tensor(0.0))
    fields = list(zip(*summaries))
    if metric.aggregation == "mean":
        return Outcome(as_tensor(sum(fields[0]) / sum(fields[1])))
    if metric.aggregation in ("min", "max"):
        return Outcome(getattr(as_tensor(fields[0]), metric.aggregation)())
    ids, values = arrays.join(fields[0], torch.int64, device), arrays.join(fields[1], torch.float32, device)
    if metric.aggregation == "median":
        return Outcome(values.median())
    in_order = values.index_select(0, arrays.stable_order(ids))
    return record(lambda: metric.aggregation(in_order, dim=None))


FAMILY = Family(_OPTIONS, _compute, row_states=("indexes", "preds", "target"), why_not=_why_not)
