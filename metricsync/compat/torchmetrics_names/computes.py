"""torchmetrics' private names that computing in shards needs."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics.utilities import prints

SCORE_QUERY = "_metric"
# The methods that decide what a state holds, and how it is synced.
SYNC_HOOKS = ("update", "sync", "unsync", "sync_context", "_sync_dist", "_wrap_compute")
ON_CPU = {"_device": torch.device("cpu")}  # what makes a copy's `device` say so


def release() -> str:
    return str(torchmetrics.__version__)


def is_own_warning(warning: warnings.WarningMessage) -> bool:
    """Whether it came through `rank_zero_warn`, rather than from torch or from another thread."""
    return warning.filename == prints.__file__


def _function(module: str, name: str) -> Any:
    """Looked up on use: some are missing from older releases, and a newer one may move any of them."""
    return getattr(importlib.import_module(f"torchmetrics.{module}"), name)


def safe_divide(numerator: Tensor, denominator: Tensor) -> Any:
    return _function("utilities.compute", "_safe_divide")(numerator, denominator)


# These take one curve, as `compute` has it, and choose a point or take an area.


def recall_at_precision(precision: Tensor, recall: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.recall_fixed_precision", "_recall_at_precision")
    return choose(precision, recall, thresholds, limit)


def precision_at_recall(precision: Tensor, recall: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.precision_fixed_recall", "_precision_at_recall")
    return choose(precision, recall, thresholds, limit)


def sensitivity_at_specificity(fpr: Tensor, tpr: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.sensitivity_specificity", "_sensitivity_at_specificity")
    return choose(tpr, 1 - fpr, thresholds, limit)


def specificity_at_sensitivity(fpr: Tensor, tpr: Tensor, thresholds: Tensor, limit: float) -> Any:
    choose = _function("functional.classification.specificity_sensitivity", "_specificity_at_sensitivity")
    return choose(1 - fpr, tpr, thresholds, limit)


def equal_error_rate(fpr: Tensor, tpr: Tensor, thresholds: Tensor) -> Any:
    return _function("functional.classification.eer", "_binary_eer_compute")(fpr, tpr)


def log_auc(fpr: Tensor, tpr: Tensor, thresholds: Tensor, fpr_range: tuple[float, float]) -> Any:
    return _function("functional.classification.logauc", "_binary_logauc_compute")(fpr, tpr, fpr_range)


def score_query(metric: Any, scores: Tensor, targets: Tensor) -> Tensor:
    """A retrieval metric's own value for one query."""
    value: Tensor = metric._metric(scores, targets)
    return value
