"""The private name of MeanAveragePrecision that computing it in shards needs."""

from __future__ import annotations

from torchmetrics import Metric


def coco_backend_name(metric: Metric) -> str:
    """The `backend` argument. Before torchmetrics 1.7, the metric kept it itself."""
    return str(getattr(metric, "_coco_backend", metric).backend)
