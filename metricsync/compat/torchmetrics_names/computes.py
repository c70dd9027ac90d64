"""torchmetrics' private names that computing in shards needs."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics.utilities import prints

# Sharding repeats what `compute` does, so a release joins this list only once its code has been compared.
CHECKED_RELEASES = (
    "1.4.0", "1.4.0.post0", "1.4.1", "1.4.2", "1.4.3", "1.5.0", "1.5.1", "1.5.2", "1.6.0", "1.6.1", "1.6.2",
    "1.6.3", "1.7.0", "1.7.1", "1.7.2", "1.7.3", "1.7.4", "1.8.0", "1.8.1", "1.8.2", "1.9.0",
)  # fmt: skip
# Earlier releases treat the micro average differently, and have no `_coco_backend`.
CHECKED_DETECTION_RELEASES = CHECKED_RELEASES[CHECKED_RELEASES.index("1.7.0") :]

SCORE_QUERY = "_metric"
# The methods that decide what a state holds, and how it is synced.
SYNC_HOOKS = ("update", "sync", "unsync", "sync_context", "_sync_dist", "_wrap_compute")
ON_CPU = {"_device": torch.device("cpu")}  # what makes a copy's `device` say so


def release() -> str:
    return str(torchmetrics.__version__)


def is_own_warning(warning: warnings.WarningMessage) -> bool:
    """Whether it came through `rank_zero_warn`, rather than from torch or from another thread."""
    return warning.filename == prints.__file__


def score_query(metric: Any, scores: Tensor, targets: Tensor) -> Tensor:
    """A retrieval metric's own value for one query."""
    value: Tensor = metric._metric(scores, targets)
    return value
