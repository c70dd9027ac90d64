"""Exact metrics and logged values under Lightning.

>>> trainer = Trainer(callbacks=[MetricSyncCallback()])
"""

from metricsync.lightning.callback import MetricSyncCallback

__all__ = ["MetricSyncCallback"]
