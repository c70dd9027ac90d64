"""Reduces curves to each curve metric's value. A metric is one function here, and one row of `REDUCERS`.

An area is a mean over the positives, to which each rank adds its part. For an operating point, each segment
of the curve names its best candidates, and torchmetrics' own code chooses among them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import rank_zero_warn

from metricsync.compat import torchmetrics_names as tm
from metricsync.sharded.algorithm import (
    Algorithm,
    Computed,
    SharedStates,
    read_options,
    stock_name,
)
from metricsync.sharded.curves import (
    CurveLayout,
    Curves,
    Points,
    Segment,
    Steps,
    area_right_of_step,
    build_curves,
    standardize,
)
from metricsync.sharded.shuffle import Peers, Rounds, together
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
_FORM_OPTIONS = {
    "Binary": (),
    "Multiclass": ("num_classes", "average"),
    "Multilabel": ("num_labels", "average"),
}
_AREAS = ("AUROC", "AveragePrecision")


Curve = tuple[Tensor, Tensor, Tensor]  # two rates and the thresholds, as torchmetrics returns them


@dataclass(frozen=True)
class _Options:
    """A curve metric's options. Each class has only some of them, and the rest keep these defaults."""

    form: str  # "Binary", "Multiclass" or "Multilabel"
    kind: str  # a key of `REDUCERS`
    thresholds: object = None
    num_classes: int = 1
    num_labels: int = 1
    ignore_index: int | None = None
    average: str | None = None
    average2: str | None = None  # LogAUC's own average, as it passes None to its base class
    max_fpr: float | None = None
    fpr_range: tuple[float, float] = (0.0, 1.0)
    min_precision: float = 0.0
    min_recall: float = 0.0
    min_sensitivity: float = 0.0
    min_specificity: float = 0.0


def _auroc(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    max_fpr = options.max_fpr or 1.0

    def term(steps: Steps, negatives: int) -> Tensor:
        area = area_right_of_step(steps.false_positives_before, steps.false_positives, max_fpr * negatives)
        return area.div_(max(negatives, 1))

    areas = yield from curves.mean_over_positives(term)
    if warnings := _roc_warnings(curves):  # stock fills an undefined rate with zeros of the scores' dtype
        return _average(options, curves, layout, areas.to(_wide_dtype(curves)), warnings)
    areas = standardize(areas, max_fpr) if max_fpr < 1 else areas
    return _average(options, curves, layout, areas.to(result_dtype()), [])


def _average_precision(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    areas = yield from curves.mean_over_positives(
        lambda steps, _: steps.true_positives / (steps.true_positives + steps.false_positives)
    )
    lacks_recall = _lacks_recall(curves, layout)
    is_undefined = [not positives and not lacks for (positives, _), lacks in zip(curves.totals, lacks_recall)]
    areas[is_undefined] = math.nan
    warnings = [_NO_RECALL] * sum(lacks_recall)
    return _average(options, curves, layout, areas.to(result_dtype()), warnings)


def _roc(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    by_column = [_roc_curve(points, curves) for points in (yield from curves.all_points())]
    value = _join_curves(options, layout, by_column, descending=True)
    return Computed(lambda: value, _roc_warnings(curves))


def _precision_recall(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    by_column, warnings = _precision_recall_curves((yield from curves.all_points()), curves, layout)
    value = _join_curves(options, layout, by_column, descending=False)
    return Computed(lambda: value, warnings)


def _recall_at_precision(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    limit, dtype = options.min_precision, _wide_dtype(curves)  # stock compares in that dtype
    found = yield from _best_corners(curves, lambda at: (at.precision.to(dtype) >= limit, at.recall))
    choose = functools.partial(tm.recall_at_precision, limit=limit)
    by_column, warnings = _precision_recall_curves(found, curves, layout)
    return _choose(choose, by_column, curves, layout, warnings)


def _precision_at_recall(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    limit = options.min_recall
    found = yield from _best_corners(curves, lambda at: (at.recall >= limit, at.precision))
    choose = functools.partial(tm.precision_at_recall, limit=limit)
    by_column, warnings = _precision_recall_curves(found, curves, layout)
    return _choose(choose, by_column, curves, layout, warnings)


def _sensitivity_at_specificity(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    limit = options.min_specificity
    found = yield from _best_corners(curves, lambda at: (~(1 - at.false_positive_rate < limit), at.recall))
    choose = functools.partial(tm.sensitivity_at_specificity, limit=limit)
    return _choose(
        choose, [_roc_curve(points, curves) for points in found], curves, layout, _roc_warnings(curves)
    )


def _specificity_at_sensitivity(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    limit = options.min_sensitivity
    found = yield from _best_corners(curves, lambda at: (at.recall >= limit, -at.recall))
    choose = functools.partial(tm.specificity_at_sensitivity, limit=limit)
    return _choose(
        choose, [_roc_curve(points, curves) for points in found], curves, layout, _roc_warnings(curves)
    )


def _equal_error_rate(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    if _has_macro_curve(options, layout):
        roc = yield from _roc(options, curves, layout)
        return Computed(lambda: tm.equal_error_rate(*roc.finish()), roc.warnings)

    def has_crossed(at: Points) -> Tensor:
        return at.false_positive_rate.nan_to_num_() >= 1 - at.recall.nan_to_num_()

    found = yield from curves.some_points(lambda segment: segment.keys_around(has_crossed))
    by_column = [_roc_curve(points, curves) for points in found]
    return _choose(tm.equal_error_rate, by_column, curves, layout, _roc_warnings(curves))


def _log_auc(options: _Options, curves: Curves, layout: CurveLayout) -> Rounds[Computed]:
    """Stock interpolates at the range's ends after an unstable sort. Where that matters, its code runs."""
    ends = low, high = options.fpr_range

    def term(steps: Steps, negatives: int) -> Tensor:
        before, after = (
            count / max(negatives, 1) for count in (steps.false_positives_before, steps.false_positives)
        )
        start, stop = before.clamp(low, high), after.clamp(low, high)
        mean_height = ((start + stop) / 2 - before).div_(after - before).where(stop > start, 0)
        return torch.div(mean_height * (stop / start).log_() + (high / stop).log_(), math.log(high / low))

    def choose(segment: Segment) -> Tensor:
        return torch.cat([segment.keys_around(functools.partial(_reaches, end)) for end in ends])

    areas = yield from curves.mean_over_positives(term)
    found = yield from curves.some_points(choose)
    order_dependent = [
        column for column, points in enumerate(found) if _log_auc_error_bound(points, ends) > _NEGLIGIBLE
    ]
    whole = (yield from curves.all_points(set(order_dependent))) if order_dependent else []

    def finish() -> Tensor:
        dtype = _wide_dtype(curves) if _roc_warnings(curves) else result_dtype()
        values = areas.to(curves.device, dtype)
        for column in order_dependent:
            values[column] = tm.log_auc(*_roc_curve(whole[column], curves), ends)
        if layout.pooled:
            return values[0]
        if values.isnan().any():
            rank_zero_warn(_NAN_LOG_AREAS)
        return values.nanmean() if options.average2 == "macro" else values

    return Computed(finish, _roc_warnings(curves))


def _reaches(rate: float, at: Points) -> Tensor:
    return at.false_positive_rate >= rate


def _log_auc_error_bound(points: Points, ends: tuple[float, float]) -> float:
    """At most how much the order of points with equal false positive rates changes stock's value."""
    if not points.negatives:
        return math.inf
    rates = [0.0, *points.false_positive_rate.tolist(), math.inf]
    heights = [0.0, *points.recall.nan_to_num().tolist(), float(points.positives > 0)]
    bound = 0.0
    for end in ends:
        first = 1 + int((~_reaches(end, points)).sum())
        left, right = rates[first - 1], rates[first]
        rise = heights[rates.index(right) + rates.count(right)] - heights[rates.index(left)]
        bound += rise * math.log(min(right, ends[1]) / max(left, ends[0]))
    return bound / math.log(ends[1] / ends[0])


class Reducer(NamedTuple):
    """One kind of metric, in its binary, multiclass and multilabel form."""

    read: Callable[[_Options, Curves, CurveLayout], Rounds[Computed]]
    options: tuple[str, ...] = ()
    cost: int = 4  # the fixed cost for each column, in multiples of an area's


REDUCERS = {
    "AUROC": Reducer(_auroc, ("max_fpr",), cost=1),
    "AveragePrecision": Reducer(_average_precision, cost=1),
    "EER": Reducer(_equal_error_rate, cost=8),
    "LogAUC": Reducer(_log_auc, ("fpr_range", "average2"), cost=8),
    "PrecisionAtFixedRecall": Reducer(_precision_at_recall, ("min_recall",)),
    "PrecisionRecallCurve": Reducer(_precision_recall),
    "RecallAtFixedPrecision": Reducer(_recall_at_precision, ("min_precision",)),
    "ROC": Reducer(_roc),
    "SensitivityAtSpecificity": Reducer(_sensitivity_at_specificity, ("min_specificity",)),
    "SpecificityAtSensitivity": Reducer(_specificity_at_sensitivity, ("min_sensitivity",)),
}


def _average(
    options: _Options, curves: Curves, layout: CurveLayout, areas: Tensor, warnings: list[str]
) -> Computed:
    if layout.pooled:
        areas = areas[0]
    elif options.average in ("macro", "weighted"):
        defined = ~areas.isnan()
        if not defined.all():
            warnings.append(_NAN_CLASSES.format(options.average))
        counts = [positives if options.average == "weighted" else 1 for positives, _ in curves.totals]
        weights = areas.new_tensor(counts, dtype=torch.float64)[defined]
        areas = ((areas[defined] * weights).sum() / weights.sum().clamp(min=1)).to(areas.dtype)
    value = areas.to(curves.device)
    return Computed(lambda: value, warnings)


def _best_corners(
    curves: Curves, evaluate: Callable[[Points], tuple[Tensor, Tensor]]
) -> Rounds[list[Points]]:
    """For each segment of the curve, pick the best threshold that meets the constraint.

    Ties go to the lowest threshold. `evaluate` says which points meet the constraint, and how good each is.
    """

    def choose(segment: Segment) -> Tensor:
        corners = segment.corners()
        if not len(corners.keys):
            return corners.keys
        is_allowed, merit = evaluate(corners)
        from_end = merit.where(is_allowed, -math.inf).flip(0).argmax(0, keepdim=True)
        return corners.keys.index_select(0, len(merit) - 1 - from_end)

    return (yield from curves.some_points(choose))


def _choose(
    choose: Callable[..., Tensor | tuple[Tensor, ...]],
    by_column: list[Curve],
    curves: Curves,
    layout: CurveLayout,
    warnings: list[str],
) -> Computed:
    """Run torchmetrics' choice of a point on each column's candidates. It may raise, as in one process."""
    device = curves.device

    def join(parts: Sequence[Tensor]) -> Tensor:
        return (parts[0] if layout.pooled else torch.stack(list(parts))).to(device)

    def finish() -> Tensor | tuple[Tensor, ...]:
        chosen = [choose(*curve) for curve in by_column]
        tensors = [value for value in chosen if isinstance(value, Tensor)]
        return join(tensors) if tensors else tuple(map(join, zip(*chosen)))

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
    """A tensor that holds `first`, followed by uninitialised room for one like `rest`."""
    joined = allocate((len(rest) + 1,), rest.dtype, rest.device)
    joined[:1].fill_(first)
    return joined


def _lacks_recall(curves: Curves, layout: CurveLayout) -> list[bool]:
    """Stock finds no positives if every target is 0, whichever class it is scoring."""
    return [not (curves.totals[0][1] if layout.by_class else positives) for positives, _ in curves.totals]


def _precision_recall_curves(
    by_column: list[Points], curves: Curves, layout: CurveLayout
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


def _has_macro_curve(options: _Options, layout: CurveLayout) -> bool:
    return layout.by_class and options.average == "macro"


def _join_curves(options: _Options, layout: CurveLayout, by_column: list[Curve], descending: bool) -> object:
    """The columns' curves as `compute` returns them. `descending` is the order of the thresholds."""
    if not by_column or layout.pooled:
        return by_column[0] if by_column else None
    xs, ys, thresholds = map(list, zip(*by_column))
    if not _has_macro_curve(options, layout):
        return xs, ys, thresholds
    mean_x = torch.cat(xs).sort().values
    mean_y = torch.zeros_like(mean_x)
    for x, y in zip(xs, ys):
        slopes = tm.safe_divide(y.diff(), x.diff())
        # Stock counts the points to the left, also where x is a precision and so is not in order.
        segments = (torch.searchsorted(x.sort().values, mean_x, right=True) - 1).clamp_(0, len(slopes) - 1)
        mean_y += slopes[segments] * mean_x + (y[:-1] - slopes * x[:-1])[segments]
    return mean_x, mean_y / len(xs), torch.cat(thresholds).sort(descending=descending).values


_CLASSES = {form + kind: (form, kind) for form in _FORM_OPTIONS for kind in REDUCERS}
# The fixed costs of a shard, for each column and for a whole compute. Each is given as the number of rows
# that stock computes in the same time.
_FEWEST_ROWS, _SETUP_ROWS = 2**11, 2**13


def _read_options(metric: Metric) -> _Options:
    form, kind = _CLASSES[stock_name(metric, _CLASSES)]
    return read_options(_Options, metric, form=form, kind=kind)


def _layout(options: _Options) -> CurveLayout:
    form, kind = options.form, options.kind
    if form == "Multilabel":
        pooled = kind in _AREAS and options.average == "micro"
        return CurveLayout((options.num_labels,), pooled=pooled, ignore_index=options.ignore_index)
    if form == "Multiclass" and options.average != "micro":  # for that average, `update` pools the scores
        return CurveLayout((options.num_classes,), by_class=True)
    return CurveLayout((), pooled=True)


def _why_not(metric: Metric) -> str | None:
    options = _read_options(metric)
    if options.thresholds is not None:
        return "with thresholds, its state is a small table"
    form, kind, layout = options.form, options.kind, _layout(options)
    if layout.ignore_index in (0, 1):
        return f"ignore_index={layout.ignore_index} is also a label"
    if kind in _AREAS and form != "Binary":
        averages = ("macro", "weighted", "none", None, "micro" if form == "Multilabel" else None)
        if options.average not in averages:
            return f"average={options.average!r} is not covered"
    if kind == "LogAUC":
        if not (len(ends := options.fpr_range) == 2 and 0 < ends[0] < ends[1] <= 1):
            return f"fpr_range={ends!r} is not covered"
        if form != "Binary" and options.average2 not in ("macro", "none", None):
            return f"average={options.average2!r} is not covered"
    limit = options.max_fpr
    if limit is not None and not (form == "Binary" and isinstance(limit, (int, float)) and 0 < limit <= 1):
        return f"max_fpr={limit!r} is not covered"
    return None


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    options = [_read_options(metric) for metric in shared.metrics]
    layout = _layout(options[0])
    curves = yield from build_curves(peers, shared, layout)
    return (yield from together([REDUCERS[own.kind].read(own, curves, layout) for own in options]))


def _beats_stock(metric: Metric, rows: int) -> bool:
    if rows < _FEWEST_ROWS:
        return False
    options = _read_options(metric)
    columns = math.prod(_layout(options).row_shape)
    return rows >= REDUCERS[options.kind].cost * _FEWEST_ROWS + _SETUP_ROWS // columns


def _samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Tied scores, with every class and with one. Then distinct ones, with few positives."""
    form = _read_options(probe).form
    vars(probe).update(num_classes=3, num_labels=3, ignore_index=None)
    shape = (60,) if form == "Binary" else (60, 3)
    target_shape = shape if form == "Multilabel" else shape[:1]
    tied = torch.randint(12, shape, generator=generator) / 11
    yield tied, torch.randint(3 if form == "Multiclass" else 2, target_shape, generator=generator)
    for label in (0, 1):
        yield tied, torch.full(target_shape, label)
    vars(probe).update(fpr_range=(0.08, 0.75))  # with no positive near either end
    descending = torch.linspace(1, 0, math.prod(shape)).view(shape)
    every_tenth = (torch.arange(60) % 10 == 0).long()
    yield descending, every_tenth[:, None].expand(shape) if form == "Multilabel" else every_tenth


ALGORITHM = Algorithm(
    {
        name: (*_FORM_OPTIONS[form], "ignore_index", *REDUCERS[kind].options)
        for name, (form, kind) in _CLASSES.items()
    },
    _compute,
    break_even_bytes=6 * 2**20,
    accelerator_break_even_bytes=512 * 2**20,
    samples=_samples,
    row_states=("preds", "target"),
    why_not=_why_not,
    shuffle_key=lambda metric: _layout(_read_options(metric)),
    beats_stock=_beats_stock,
)
