"""Exact metrics, logged values and predictions under Lightning.

>>> trainer = Trainer(callbacks=[MetricSyncCallback()])
"""

from metricsync.lightning.callback import MetricSyncCallback
from metricsync.lightning.prediction import predict

__all__ = ["MetricSyncCallback", "predict"]
