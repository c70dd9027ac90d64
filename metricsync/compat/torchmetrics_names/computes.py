"""torchmetrics' private names that computing in shards needs."""

from __future__ import annotations

import importlib.util
import sys
import types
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


def coco_backend_name(metric: Any) -> str:
    return str(metric._coco_backend.backend)


def coco_classes(metric: Any) -> tuple[Any, Any]:
    """The `COCO` and `COCOeval` classes of a MeanAveragePrecision's backend."""
    return metric._coco_backend.coco, metric._coco_backend.cocoeval


def name_coco_statistics(metric: Any, statistics: Any) -> dict[str, Tensor]:
    """COCO's twelve summary numbers, under the keys that `compute` gives them."""
    limits = metric.max_detection_thresholds
    return dict(metric._coco_backend._coco_stats_to_tensor_dict(statistics, "", limits))


def box_precision(**options: Any) -> torchmetrics.Metric:
    """MeanAveragePrecision for the benchmark.

    Boxes given as xywh need no conversion, and so no torchvision.
    """
    from torchmetrics.detection import mean_ap

    if not importlib.util.find_spec("torchvision"):
        sys.modules["torchvision.ops"] = types.ModuleType("torchvision.ops")
        vars(sys.modules["torchvision.ops"])["box_convert"] = lambda boxes, **_: boxes
        vars(mean_ap).update({name: True for name in vars(mean_ap) if name.startswith("_TORCHVISION")})
    return mean_ap.MeanAveragePrecision(box_format="xywh", **options)
