"""AUROC and average precision: binary, multiclass and multilabel.

Each form is a set of binary problems, its columns: one in all, one for each class, or one for each label.
Only scores travel, because a column's positives and negatives are sent as two series.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.areas import Areas, sum_areas
from metricsync.sharded.contract import Algorithm, Computed, NeedsWholeState, SharedStates, stock_name
from metricsync.sharded.peers import Peers, Rounds
from metricsync.sharded.ranges import ranges_per_column, shuffle_by_range

_BY_CLASS = ("num_classes", "average", "ignore_index")
_BY_LABEL = ("num_labels", "average", "ignore_index")
_OPTIONS = {
    "BinaryAUROC": ("max_fpr", "ignore_index"),
    "BinaryAveragePrecision": ("ignore_index",),
    "MulticlassAUROC": _BY_CLASS,
    "MulticlassAveragePrecision": _BY_CLASS,
    "MultilabelAUROC": _BY_LABEL,
    "MultilabelAveragePrecision": _BY_LABEL,
}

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


class _Layout(NamedTuple):
    """How a metric's states become columns."""

    row_shape: tuple[int, ...]  # of the scores
    by_class: bool = False  # a target names its row's one positive column
    pooled: bool = False  # all scores form one column
    ignore_index: int | None = None  # only the multilabel forms keep ignored samples in their states


def _layout(metric: Any) -> _Layout:
    name = stock_name(metric, _OPTIONS)
    if name.startswith("Multiclass"):
        return _Layout((metric.num_classes,), by_class=True)
    if name.startswith("Multilabel"):
        return _Layout(
            (metric.num_labels,), pooled=metric.average == "micro", ignore_index=metric.ignore_index
        )
    return _Layout((), pooled=True)


def _is_roc(metric: Any) -> bool:
    return stock_name(metric, _OPTIONS).endswith("AUROC")


def _max_fpr(metric: Any) -> Any:
    limit = metric.max_fpr if stock_name(metric, _OPTIONS) == "BinaryAUROC" else None
    return 1.0 if limit is None else limit


def _why_not(metric: Any) -> str | None:
    if metric.thresholds is not None:
        return "with thresholds, its state is a small table"
    layout = _layout(metric)
    if not layout.pooled and metric.average not in ("macro", "weighted", "none", None):
        return f"average={metric.average!r} is not covered"
    if layout.ignore_index in (0, 1):
        return f"ignore_index={layout.ignore_index} is also a label"
    if not (isinstance(limit := _max_fpr(metric), (int, float)) and 0 < limit <= 1):
        return f"max_fpr={limit!r} is not covered"
    return None


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    layout, preds, target = _layout(shared.metrics[0]), shared.states["preds"], shared.states["target"]
    if (preds.row_shape, target.row_shape) != (layout.row_shape, () if layout.by_class else layout.row_shape):
        raise NeedsWholeState("its states do not have the shape that its options imply")
    are_classes = not target.dtype.is_floating_point and target.dtype is not torch.bool
    if not preds.dtype.is_floating_point or (layout.by_class and not are_classes):
        raise NeedsWholeState("its states have unusual dtypes")

    columns = _read_columns(peers, shared, layout)
    longest = shared.total_rows * math.prod(layout.row_shape) // len(columns)
    shard = yield from shuffle_by_range(peers, columns, longest)
    areas = yield from sum_areas(
        peers, shard, sorted({_max_fpr(metric) for metric in shared.metrics if _is_roc(metric)})
    )
    if not (areas.positives + areas.negatives).all():
        raise NeedsWholeState("every sample of a label is ignored")
    return [_finish(metric, areas, shared) for metric in shared.metrics]


def _read_columns(peers: Peers, shared: SharedStates, layout: _Layout) -> list[list[Tensor]]:
    """This rank's scores of the positives and of the negatives, for each column."""
    preds, count = shared.states["preds"], 1 if layout.pooled else layout.row_shape[0]
    scores = arrays.by_column(preds.batches, count, arrays.sorting_dtype(preds.dtype), shared.device)
    # Stock makes a threshold of each nan or infinity, in whatever order torch's sort leaves them.
    are_finite = not scores.numel() or all(map(math.isfinite, scores.aminmax()))
    targets = shared.states["target"].batches
    if layout.by_class:
        columns, are_in_range = _separate_by_class(scores, targets)
    else:
        columns, are_in_range = _separate_by_label(scores, targets, layout.ignore_index)
    if not (are_finite and are_in_range):
        raise NeedsWholeState("a score is not finite, or a target is out of range")
    if ranges_per_column(count, peers.world) == 1:
        return columns
    return [[arrays.sort(series) for series in column] for column in columns]


def _separate_by_class(scores: Tensor, targets: list[Tensor]) -> tuple[list[list[Tensor]], bool]:
    """Each column's two series, and whether every target names a class."""
    classes = arrays.join(targets, torch.int64, scores.device)
    columns = [
        arrays.separate(column, arrays.equals(classes, number)) for number, column in enumerate(scores)
    ]
    return columns, sum(len(positives) for positives, _ in columns) == len(classes)


def _separate_by_label(
    scores: Tensor, targets: list[Tensor], ignore_index: int | None
) -> tuple[list[list[Tensor]], bool]:
    """Each column's two series, and whether every target is 0, 1 or ignored."""
    positive_blocks, kept_blocks, unexplained = [], [], 0
    for block in arrays.in_blocks(targets, scores.device):
        positive_blocks.append(arrays.equals(block, 1))
        unexplained += arrays.count_nonzero(block) - arrays.count_nonzero(positive_blocks[-1])
        if ignore_index is not None:
            kept_blocks.append(block != ignore_index)
            unexplained -= block.numel() - arrays.count_nonzero(kept_blocks[-1])
    pairs = list(zip(scores, arrays.by_column(positive_blocks, len(scores), torch.bool, scores.device)))
    if ignore_index is not None:
        is_kept = arrays.by_column(kept_blocks, len(scores), torch.bool, scores.device)
        pairs = [
            (arrays.select(one, kept), arrays.select(mask, kept)) for (one, mask), kept in zip(pairs, is_kept)
        ]
    return [arrays.separate(column, is_positive) for column, is_positive in pairs], not unexplained


def _finish(metric: Any, areas: Areas, shared: SharedStates) -> Computed:
    layout = _layout(metric)
    if _is_roc(metric):
        values, messages = _roc_areas(areas, _max_fpr(metric), shared.states["preds"].dtype)
    else:
        values, messages = _average_precisions(areas, layout.by_class)

    if layout.pooled:
        values = values[0]
    elif metric.average in ("macro", "weighted"):
        defined = ~values.isnan()
        if not defined.all():
            messages.append(_NAN_CLASSES.format(metric.average))
        weights = areas.positives[defined] if metric.average == "weighted" else defined[defined].double()
        mean = (values[defined] * weights).sum() / weights.sum().clamp(min=1)
        values = mean.to(values.dtype)
    return Computed(lambda: values.to(shared.device), messages)


def _roc_areas(areas: Areas, max_fpr: float, score_dtype: torch.dtype) -> tuple[Tensor, list[str]]:
    messages = []
    for positives, negatives in zip(areas.positives.tolist(), areas.negatives.tolist()):
        messages += [] if positives and negatives else [_NO_NEGATIVES if positives else _NO_POSITIVES]
    values, dtype = areas.roc[max_fpr], torch.get_default_dtype()
    if messages:  # stock's stand-in for an undefined rate has the scores' dtype
        dtype = torch.promote_types(dtype, score_dtype)
    elif max_fpr < 1:  # McClish's correction, which maps chance to 0.5 and a perfect score to 1
        chance = max_fpr**2 / 2
        values = (1 + (values - chance) / (max_fpr - chance)) / 2
    return values.to(dtype), messages


def _average_precisions(areas: Areas, by_class: bool) -> tuple[Tensor, list[str]]:
    values, is_absent = areas.average_precision.to(torch.get_default_dtype()), areas.positives == 0
    if not by_class:
        return values, [_NO_RECALL] * int(is_absent.sum())
    # Stock's test for a class without positives is that every target is 0, whichever class it is scoring.
    if not areas.negatives[0]:
        return values, [_NO_RECALL] * len(values)
    return values.masked_fill(is_absent, torch.nan), []


def _samples(probe: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Tied scores, first with every class and then with one."""
    probe.num_classes = probe.num_labels = 3
    layout = _layout(probe)
    scores = torch.randint(12, (40, *layout.row_shape), generator=generator) / 11
    shape = scores.shape[:1] if layout.by_class else scores.shape
    yield scores, torch.randint(3 if layout.by_class else 2, shape, generator=generator)
    yield scores, torch.ones(shape, dtype=torch.long)


ALGORITHM = Algorithm(
    _OPTIONS,
    _compute,
    break_even_bytes=2 * 2**20,
    row_states=("preds", "target"),
    samples=_samples,
    fewest_rows=2**13,
    why_not=_why_not,
    shuffle_key=_layout,
)
