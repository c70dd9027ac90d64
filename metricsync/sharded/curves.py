"""The metrics that are read off a ROC or precision-recall curve: binary, multiclass and multilabel.

Each form is a set of binary problems, its columns: one in all, one for each class, or one for each label.
Only scores travel, because a column's positives and negatives are sent as two series. `counts.py` turns them
into curves, and `finishers.py` reads each metric's value.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.contract import Algorithm, Computed, NeedsWholeState, SharedStates, stock_name
from metricsync.sharded.counts import Curves
from metricsync.sharded.finishers import FINISHERS, Layout
from metricsync.sharded.peers import Peers, Rounds, together
from metricsync.sharded.ranges import ranges_per_column, shuffle_by_range

_FORM_OPTIONS = {
    "Binary": (),
    "Multiclass": ("num_classes", "average"),
    "Multilabel": ("num_labels", "average"),
}
_CLASSES = {form + kind: (form, kind) for form in _FORM_OPTIONS for kind in FINISHERS}
# Our fixed costs, as the rows that stock gets through meanwhile: for each column, and for a whole compute.
_FEWEST_ROWS, _SETUP_ROWS = 2**11, 2**13
_AREAS = ("AUROC", "AveragePrecision")


def _form_and_kind(metric: Any) -> tuple[str, str]:
    return _CLASSES[stock_name(metric, _CLASSES)]


def _layout(metric: Any) -> Layout:
    form, kind = _form_and_kind(metric)
    if form == "Multilabel":
        pooled = kind in _AREAS and metric.average == "micro"
        return Layout((metric.num_labels,), pooled=pooled, ignore_index=metric.ignore_index)
    if form == "Multiclass" and metric.average != "micro":  # for that average, `update` pools the scores
        return Layout((metric.num_classes,), by_class=True)
    return Layout((), pooled=True)


def _why_not(metric: Any) -> str | None:
    if metric.thresholds is not None:
        return "with thresholds, its state is a small table"
    (form, kind), layout = _form_and_kind(metric), _layout(metric)
    if layout.ignore_index in (0, 1):
        return f"ignore_index={layout.ignore_index} is also a label"
    if kind in _AREAS and form != "Binary":
        averages = ("macro", "weighted", "none", None, "micro" if form == "Multilabel" else None)
        if metric.average not in averages:
            return f"average={metric.average!r} is not covered"
    if kind == "LogAUC":
        if not (len(ends := metric.fpr_range) == 2 and 0 < ends[0] < ends[1] <= 1):
            return f"fpr_range={ends!r} is not covered"
        if form != "Binary" and metric.average2 not in ("macro", "none", None):
            return f"average={metric.average2!r} is not covered"
    limit = getattr(metric, "max_fpr", None)
    if limit is not None and not (form == "Binary" and isinstance(limit, (int, float)) and 0 < limit <= 1):
        return f"max_fpr={limit!r} is not covered"
    return None


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    layout, preds, target = _layout(shared.metrics[0]), shared.states["preds"], shared.states["target"]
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
    reads = [FINISHERS[_form_and_kind(metric)[1]].read(metric, curves, layout) for metric in shared.metrics]
    return (yield from together(reads))


def _read_columns(shared: SharedStates, layout: Layout) -> list[list[Tensor]]:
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


def _beats_stock(metric: Any, rows: int) -> bool:
    if rows < _FEWEST_ROWS:
        return False
    columns = math.prod(_layout(metric).row_shape)
    return rows >= FINISHERS[_form_and_kind(metric)[1]].cost * _FEWEST_ROWS + _SETUP_ROWS // columns


def _samples(probe: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Tied scores, with every class and with one. Then distinct ones, with few positives."""
    form, _ = _form_and_kind(probe)
    probe.num_classes = probe.num_labels = 3
    probe.ignore_index = None
    shape = (60,) if form == "Binary" else (60, 3)
    target_shape = shape if form == "Multilabel" else shape[:1]
    tied = torch.randint(12, shape, generator=generator) / 11
    yield tied, torch.randint(3 if form == "Multiclass" else 2, target_shape, generator=generator)
    for label in (0, 1):
        yield tied, torch.full(target_shape, label)
    probe.fpr_range = (0.08, 0.75)  # with no positive near either end
    descending = torch.linspace(1, 0, math.prod(shape)).view(shape)
    every_tenth = (torch.arange(60) % 10 == 0).long()
    yield descending, every_tenth[:, None].expand(shape) if form == "Multilabel" else every_tenth


ALGORITHM = Algorithm(
    {
        name: (*_FORM_OPTIONS[form], "ignore_index", *FINISHERS[kind].options)
        for name, (form, kind) in _CLASSES.items()
    },
    _compute,
    break_even_bytes=6 * 2**20,
    accelerator_break_even_bytes=512 * 2**20,
    samples=_samples,
    row_states=("preds", "target"),
    why_not=_why_not,
    shuffle_key=_layout,
    beats_stock=_beats_stock,
)
