"""Batches that wait to be split by key, so that each key's metric is updated once for many of them.

Most of a small update's time is overhead, and a batch with 200 keys would pay it 200 times. Holding batches
back changes no value if the metric treats each row independently, which is known only for the built-in
classes listed here. Each batch is still checked at its own call, by running the metric on it once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics import MeanMetric, MetricCollection

from metricsync.keyed.slices import Arguments, BatchChecker
from metricsync.search import walk
from metricsync.state.keyed import Key

MOST_ROWS, MOST_BYTES, MOST_BATCHES = 65_536, 8 * 2**20, 1024

# By the class that defines `update`. These only count or keep their rows, which autocast does not change.
_COUNTING = frozenset({
    "BinaryStatScores", "MulticlassStatScores", "MultilabelStatScores", "BinaryConfusionMatrix",
    "MulticlassConfusionMatrix", "MultilabelConfusionMatrix", "MulticlassExactMatch", "MultilabelExactMatch",
    "BinaryPrecisionRecallCurve", "MultilabelPrecisionRecallCurve", "BinaryCalibrationError",
    "RetrievalMetric", "SpearmanCorrCoef", "KendallRankCorrCoef", "SumMetric", "MaxMetric", "MinMetric",
    "CatMetric", "MeanMetric", "ClasswiseWrapper", "CompositionalMetric",
})  # fmt: skip
# These take sums or a softmax in the input's dtype. Autocast widens those, and may be off at the flush.
_ARITHMETIC = frozenset({
    "MulticlassPrecisionRecallCurve", "MulticlassCalibrationError", "BinaryHingeLoss", "MulticlassHingeLoss",
    "MeanSquaredError", "MeanAbsoluteError", "MeanSquaredLogError", "MeanAbsolutePercentageError",
    "SymmetricMeanAbsolutePercentageError", "WeightedMeanAbsolutePercentageError", "R2Score",
    "RelativeSquaredError", "ExplainedVariance", "PearsonCorrCoef",
})  # fmt: skip
_EXPANDING_OPTIONS = ("num_classes", "num_labels", "thresholds")
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class HoldingRule(NamedTuple):
    """Which batches can be held back for one metric. With no dtypes, none can."""

    dtypes: frozenset[torch.dtype] = frozenset()
    broadcasts: bool = False  # so an argument with fewer dimensions may not line up with the rows
    # An update compares each row with every class or threshold, which may take thousands of times the memory
    # of the input. So it must not get more rows at once than the caller gave it.
    expands_rows: bool = False

    def form_of(self, call: Arguments, rows: int) -> Hashable | None:
        """Equal for batches that can be joined. None if this one is to be split at once."""
        form: list[Hashable] = [tuple(call.kwargs)]
        dimensions, size = set(), 0
        for value in call.values():
            if value is None or (type(value) in (int, float) and not math.isnan(value)):
                form.append(value)
                continue
            if type(value) is not Tensor or value.dtype not in self.dtypes or value.is_meta:
                return None
            if value.layout is not torch.strided or value.is_nested or value.shape[:1] != (rows,):
                return None
            form.append((value.dtype, value.device, value.shape[1:]))
            dimensions.add(value.ndim)
            size += value.nbytes
        fits = 0 < size <= MOST_BYTES // 2 and rows <= MOST_ROWS // 2
        return tuple(form) if fits and not (self.broadcasts and len(dimensions) > 1) else None


def holding_rule(template: nn.Module) -> HoldingRule:
    modules = [place.module for place in walk({"": template}) if type(place.module) is not MetricCollection]
    if not all(map(_treats_rows_independently, modules)):
        return HoldingRule()
    only_counts = all(_owner_of_update(module) in _COUNTING for module in modules)
    halves = (torch.float16, torch.bfloat16) if only_counts else ()
    broadcasts = any(isinstance(module, MeanMetric) for module in modules)
    sizes = (getattr(module, name, None) for module in modules for name in _EXPANDING_OPTIONS)
    expands_rows = any(size is not None for size in sizes)
    return HoldingRule(
        frozenset({*_INTEGERS, torch.float32, torch.float64, *halves}), broadcasts, expands_rows
    )


def _treats_rows_independently(module: nn.Module) -> bool:
    owner = _owner_of_update(module)
    if owner == "RetrievalMetric" and module.ignore_index is not None:
        return False  # it raises for a key whose rows are all ignored, which the whole batch does not show
    return owner in _COUNTING or owner in _ARITHMETIC


def _owner_of_update(module: nn.Module) -> str | None:
    """None for a user's class, and for a built-in one whose `update` has been replaced."""
    update = getattr(type(module), "update", None)
    if all(getattr(code, "__module__", "").startswith("torchmetrics.") for code in (type(module), update)):
        return str(getattr(update, "__qualname__", "")).removesuffix(".update")
    return None


class _Batch(NamedTuple):
    call: Arguments  # with copies of the tensors, since the caller may reuse its own
    key_numbers: NDArray[np.int16]  # one for each row
    rows_so_far: int  # in this batch and those before it


class HeldBatches(NamedTuple):
    """The last item of a state while it has rows that no key has seen yet.

    It is made of plain containers, so whatever copies or rolls back a metric's attributes takes it along.
    """

    form: Hashable
    checker: BatchChecker
    has_logits: tuple[bool, ...]  # for each member, and true of every batch
    key_numbers: dict[Key, int]
    batches: list[_Batch]

    def append(self, numbers: NDArray[np.int16], call: Arguments) -> None:
        earlier_rows = self.batches[-1].rows_so_far if self.batches else 0
        self.batches.append(_Batch(call, numbers, earlier_rows + len(numbers)))

    def is_full(self) -> bool:
        """Whether another batch like the last would pass a limit."""
        call, numbers, rows = self.batches[-1]
        row_bytes = sum(value.nbytes for value in call.values() if type(value) is Tensor) / len(numbers)
        rows += len(numbers)
        return rows > MOST_ROWS or rows * row_bytes > MOST_BYTES or len(self.batches) == MOST_BATCHES

    def joined(self) -> tuple[NDArray[np.int16], Arguments]:
        """The number of each row's key, and one call with all the rows."""
        calls, numbers, _ = zip(*self.batches)
        columns = zip(*(call.values() for call in calls))
        values = (torch.cat(column) if type(column[0]) is Tensor else column[0] for column in columns)
        return np.concatenate(numbers), calls[0].with_values(values)

    def largest_batch(self) -> int:
        return max(len(batch.key_numbers) for batch in self.batches)


def in_pieces(call: Arguments, most_rows: int) -> list[Arguments]:
    """Calls of about equal size that together have the rows of this one."""
    rows = next(len(value) for value in call.values() if type(value) is Tensor)
    if (count := math.ceil(rows / most_rows)) == 1:
        return [call]
    columns = (
        value.tensor_split(count) if type(value) is Tensor else [value] * count for value in call.values()
    )
    return list(map(call.with_values, zip(*columns)))


def number_keys(
    keys: list[Key], numbers: dict[Key, int], check_new: Callable[[list[Key]], None] | None = None
) -> NDArray[np.int16]:
    """Each row's key as a small number, by which rows sort quickly.

    New keys are added to `numbers`, unless `check_new` raises for them.
    """
    try:
        return np.fromiter(map(numbers.__getitem__, keys), np.int16, len(keys))
    except KeyError:
        new = [key for key in dict.fromkeys(keys) if key not in numbers]
        if check_new:
            check_new(new)
        numbers.update(zip(new, itertools.count(len(numbers))))
        return number_keys(keys, numbers)


def copy_of(call: Arguments) -> Arguments:
    return call.with_values(
        value.detach().clone() if type(value) is Tensor else value for value in call.values()
    )
