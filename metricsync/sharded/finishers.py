"""Reads each curve metric off the counts. A metric is one function here, and one row of `FINISHERS`.

An area is a mean over the positives, to which each rank adds its part. For an operating point, each stretch
of the curve names its best candidates, and torchmetrics' own code chooses among them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.utilities import rank_zero_warn

from metricsync.compat.torchmetrics_names import computes as names
from metricsync.sharded.contract import Computed
from metricsync.sharded.counts import Curves, Points, Steps, Stretch, area_right_of_step, standardize
from metricsync.sharded.peers import Rounds
from metricsync.tensors import allocate, result_dtype

# torchmetrics' own words, so that a user's warning filters still match.
_NO_NEGATIVES = (
    "No negative samples in targets, false positive value should be meaningless. "
    "Returning zero tensor in false positive score"
)
_NO_POSITIVES = (
    "No positive samples in targets, true positive value should be meaningless. "
    "Returning zero tensor in true positive score"
)
_NO_RECALL = (
    "No positive samples found in target, recall is undefined. Setting recall to one for all thresholds."
)
_NAN_CLASSES = (
    "Average precision score for one or more classes was `nan`. Ignoring these classes in {}-average"
)
_NAN_LOG_AREAS = (
    "LogAUC score for one or more classes/labels was `nan`. Ignoring these classes in {average}-average."
)
_NEGLIGIBLE = 1e-6

Curve = tuple[Tensor, Tensor, Tensor]  # two rates and the thresholds, as torchmetrics returns them


class Layout(NamedTuple):
    """How a metric's states become columns."""

    row_shape: tuple[int, ...]  # of the scores
    by_class: bool = False  # a target names its row's one positive column
    pooled: bool = False  # all scores form one column, and the value is that of a binary metric
    ignore_index: int | None = None  # only the multilabel forms keep ignored samples in their states


def _auroc(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    max_fpr = getattr(metric, "max_fpr", None) or 1.0

    def term(steps: Steps, negatives: int) -> Tensor:
        area = area_right_of_step(steps.false_positives_before, steps.false_positives, max_fpr * negatives)
        return area.div_(max(negatives, 1))

    areas = yield from curves.mean_over_positives(term)
    if warnings := _roc_warnings(curves):  # stock's stand-in for an undefined rate has the scores' dtype
        return _average(metric, curves, layout, areas.to(_wide_dtype(curves)), warnings)
    areas = standardize(areas, max_fpr) if max_fpr < 1 else areas
    return _average(metric, curves, layout, areas.to(result_dtype()), [])


def _average_precision(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    areas = yield from curves.mean_over_positives(
        lambda steps, _: steps.true_positives / (steps.true_positives + steps.false_positives)
    )
    lacks_recall = _lacks_recall(curves, layout)
    areas[[not positives and not lacks for (positives, _), lacks in zip(curves.totals, lacks_recall)]] = (
        math.nan
    )
    warnings = [_NO_RECALL] * sum(lacks_recall)
    return _average(metric, curves, layout, areas.to(result_dtype()), warnings)


def _roc(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    by_column = [_roc_curve(points, curves) for points in (yield from curves.all_points())]
    value = _join_curves(metric, layout, by_column, descending=True)
    return Computed(lambda: value, _roc_warnings(curves))


def _precision_recall(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    by_column, warnings = _precision_recall_curves((yield from curves.all_points()), curves, layout)
    value = _join_curves(metric, layout, by_column, descending=False)
    return Computed(lambda: value, warnings)


def _recall_at_precision(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    limit, dtype = metric.min_precision, _wide_dtype(curves)  # stock compares in that dtype
    found = yield from _best_corners(curves, lambda at: (at.precision.to(dtype) >= limit, at.recall))
    choose = functools.partial(names.recall_at_precision, limit=limit)
    by_column, warnings = _precision_recall_curves(found, curves, layout)
    return _choose(choose, by_column, curves, layout, warnings)


def _precision_at_recall(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    limit = metric.min_recall
    found = yield from _best_corners(curves, lambda at: (at.recall >= limit, at.precision))
    choose = functools.partial(names.precision_at_recall, limit=limit)
    by_column, warnings = _precision_recall_curves(found, curves, layout)
    return _choose(choose, by_column, curves, layout, warnings)


def _sensitivity_at_specificity(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    limit = metric.min_specificity
    found = yield from _best_corners(curves, lambda at: (~(1 - at.false_positive_rate < limit), at.recall))
    choose = functools.partial(names.sensitivity_at_specificity, limit=limit)
    return _choose(choose, [_roc_curve(one, curves) for one in found], curves, layout, _roc_warnings(curves))


def _specificity_at_sensitivity(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    limit = metric.min_sensitivity
    found = yield from _best_corners(curves, lambda at: (at.recall >= limit, -at.recall))
    choose = functools.partial(names.specificity_at_sensitivity, limit=limit)
    return _choose(choose, [_roc_curve(one, curves) for one in found], curves, layout, _roc_warnings(curves))


def _equal_error_rate(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    if _has_macro_curve(metric, layout):
        roc = yield from _roc(metric, curves, layout)
        return Computed(lambda: names.equal_error_rate(*roc.finish()), roc.warnings)

    def has_crossed(at: Points) -> Tensor:
        return at.false_positive_rate.nan_to_num_() >= 1 - at.recall.nan_to_num_()

    found = yield from curves.some_points(lambda stretch: stretch.keys_around(has_crossed))
    by_column = [_roc_curve(points, curves) for points in found]
    return _choose(names.equal_error_rate, by_column, curves, layout, _roc_warnings(curves))


def _log_auc(metric: Any, curves: Curves, layout: Layout) -> Rounds[Computed]:
    """Stock interpolates at the range's ends after an unstable sort. Where that matters, its code runs."""
    ends = low, high = metric.fpr_range

    def term(steps: Steps, negatives: int) -> Tensor:
        before, after = (
            count / max(negatives, 1) for count in (steps.false_positives_before, steps.false_positives)
        )
        start, stop = before.clamp(low, high), after.clamp(low, high)
        mean_height = ((start + stop) / 2 - before).div_(after - before).where(stop > start, 0)
        return torch.div(mean_height * (stop / start).log_() + (high / stop).log_(), math.log(high / low))

    def choose(stretch: Stretch) -> Tensor:
        return torch.cat([stretch.keys_around(functools.partial(_reaches, end)) for end in ends])

    areas = yield from curves.mean_over_positives(term)
    found = yield from curves.some_points(choose)
    doubtful = [column for column, points in enumerate(found) if _log_auc_doubt(points, ends) > _NEGLIGIBLE]
    whole = (yield from curves.all_points(set(doubtful))) if doubtful else []

    def finish() -> Tensor:
        dtype = _wide_dtype(curves) if _roc_warnings(curves) else result_dtype()
        values = areas.to(curves.device, dtype)
        for column in doubtful:
            values[column] = names.log_auc(*_roc_curve(whole[column], curves), ends)
        if layout.pooled:
            return values[0]
        if values.isnan().any():
            rank_zero_warn(_NAN_LOG_AREAS)
        return values.nanmean() if metric.average2 == "macro" else values

    return Computed(finish, _roc_warnings(curves))


def _reaches(rate: float, at: Points) -> Tensor:
    return at.false_positive_rate >= rate


def _log_auc_doubt(points: Points, ends: tuple[float, float]) -> float:
    """At most how much the order of points with equal false positive rates changes stock's value."""
    if not points.negatives:
        return math.inf
    rates = [0.0, *points.false_positive_rate.tolist(), math.inf]
    heights = [0.0, *points.recall.nan_to_num().tolist(), float(points.positives > 0)]
    doubt = 0.0
    for end in ends:
        first = 1 + int((~_reaches(end, points)).sum())
        left, right = rates[first - 1], rates[first]
        rise = heights[rates.index(right) + rates.count(right)] - heights[rates.index(left)]
        doubt += rise * math.log(min(right, ends[1]) / max(left, ends[0]))
    return doubt / math.log(ends[1] / ends[0])


class Finisher(NamedTuple):
    """One kind of metric, in its binary, multiclass and multilabel form."""

    read: Callable[[Any, Curves, Layout], Rounds[Computed]]
    options: tuple[str, ...] = ()
    cost: int = 4  # the fixed cost for each column, in multiples of an area's


FINISHERS = {
    "AUROC": Finisher(_auroc, ("max_fpr",), cost=1),
    "AveragePrecision": Finisher(_average_precision, cost=1),
    "EER": Finisher(_equal_error_rate, cost=8),
    "LogAUC": Finisher(_log_auc, ("fpr_range", "average2"), cost=8),
    "PrecisionAtFixedRecall": Finisher(_precision_at_recall, ("min_recall",)),
    "PrecisionRecallCurve": Finisher(_precision_recall),
    "RecallAtFixedPrecision": Finisher(_recall_at_precision, ("min_precision",)),
    "ROC": Finisher(_roc),
    "SensitivityAtSpecificity": Finisher(_sensitivity_at_specificity, ("min_specificity",)),
    "SpecificityAtSensitivity": Finisher(_specificity_at_sensitivity, ("min_sensitivity",)),
}


def _average(metric: Any, curves: Curves, layout: Layout, areas: Tensor, warnings: list[str]) -> Computed:
    if layout.pooled:
        areas = areas[0]
    elif metric.average in ("macro", "weighted"):
        defined = ~areas.isnan()
        if not defined.all():
            warnings.append(_NAN_CLASSES.format(metric.average))
        counts = [positives if metric.average == "weighted" else 1 for positives, _ in curves.totals]
        weights = areas.new_tensor(counts, dtype=torch.float64)[defined]
        areas = ((areas[defined] * weights).sum() / weights.sum().clamp(min=1)).to(areas.dtype)
    value = areas.to(curves.device)
    return Computed(lambda: value, warnings)


def _best_corners(curves: Curves, judge: Callable[[Points], tuple[Tensor, Tensor]]) -> Rounds[list[Points]]:
    """Each stretch's best corner, and the last of equals. `judge` says which are allowed, and how good."""

    def choose(stretch: Stretch) -> Tensor:
        corners = stretch.corners()
        if not len(corners.keys):
            return corners.keys
        is_allowed, merit = judge(corners)
        from_end = merit.where(is_allowed, -math.inf).flip(0).argmax(0, keepdim=True)
        return corners.keys.index_select(0, len(merit) - 1 - from_end)

    return (yield from curves.some_points(choose))


def _choose(
    choose: Callable[..., Any], by_column: list[Curve], curves: Curves, layout: Layout, warnings: list[str]
) -> Computed:
    """Run torchmetrics' choice of a point on each column's candidates. It may raise, as in one process."""
    device = curves.device

    def join(parts: Any) -> Tensor:
        return (parts[0] if layout.pooled else torch.stack(list(parts))).to(device)

    def finish() -> Tensor | tuple[Tensor, ...]:
        chosen = [choose(*curve) for curve in by_column]
        return join(chosen) if isinstance(chosen[0], Tensor) else tuple(map(join, zip(*chosen)))

    return Computed(finish, warnings)


def _wide_dtype(curves: Curves) -> torch.dtype:
    return torch.promote_types(result_dtype(), curves.score_dtype)


def _roc_warnings(curves: Curves) -> list[str]:
    return [_NO_NEGATIVES if totals[0] else _NO_POSITIVES for totals in curves.totals if not all(totals)]


def _roc_curve(points: Points, curves: Curves) -> Curve:
    thresholds = _starting_with(1, points.keys)
    torch.neg(points.keys, out=thresholds[1:])
    thresholds = thresholds.to(curves.score_dtype)

    def rate(counts: Tensor, total: int) -> Tensor:
        if not total:
            return torch.zeros_like(thresholds)
        rates = _starting_with(0, counts)
        torch.div(counts, counts.new_full((), total), out=rates[1:])
        return rates

    return (
        rate(points.false_positives, points.negatives),
        rate(points.true_positives, points.positives),
        thresholds,
    )


def _starting_with(first: float, rest: Tensor) -> Tensor:
    """A number, and then room for a tensor like `rest`."""
    joined = allocate((len(rest) + 1,), rest.dtype, rest.device)
    joined[:1].fill_(first)
    return joined


def _lacks_recall(curves: Curves, layout: Layout) -> list[bool]:
    """Stock finds no positives if every target is 0, whichever class it is scoring."""
    return [not (curves.totals[0][1] if layout.by_class else positives) for positives, _ in curves.totals]


def _precision_recall_curves(
    by_column: list[Points], curves: Curves, layout: Layout
) -> tuple[list[Curve], list[str]]:
    """Each column's curve, and the warnings."""
    found, lacks_recall = [], _lacks_recall(curves, layout)
    for points, lacks in zip(by_column, lacks_recall):
        recall = torch.ones_like(points.true_positives) if lacks else points.recall
        rates = [
            torch.cat([rate.flip(0), rate.new_full((1,), end)])
            for rate, end in ((points.precision, 1), (recall, 0))
        ]
        found.append((rates[0], rates[1], points.keys.flip(0).neg_().to(curves.score_dtype)))
    return found, [_NO_RECALL] * sum(lacks_recall)


def _has_macro_curve(metric: Any, layout: Layout) -> bool:
    return layout.by_class and metric.average == "macro"


def _join_curves(metric: Any, layout: Layout, by_column: list[Curve], descending: bool) -> object:
    """The columns' curves as `compute` returns them. `descending` is the order of the thresholds."""
    if not by_column or layout.pooled:
        return by_column[0] if by_column else None
    xs, ys, thresholds = map(list, zip(*by_column))
    if not _has_macro_curve(metric, layout):
        return xs, ys, thresholds
    mean_x = torch.cat(xs).sort().values
    mean_y = torch.zeros_like(mean_x)
    for x, y in zip(xs, ys):
        slopes = names.safe_divide(y.diff(), x.diff())
        # Stock counts the points to the left, also where x is a precision and so is not in order.
        segments = (torch.searchsorted(x.sort().values, mean_x, right=True) - 1).clamp_(0, len(slopes) - 1)
        mean_y += slopes[segments] * mean_x + (y[:-1] - slopes * x[:-1])[segments]
    return mean_x, mean_y / len(xs), torch.cat(thresholds).sort(descending=descending).values
