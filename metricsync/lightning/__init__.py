"""Exact metrics, logged values and predictions under Lightning.

>>> trainer = Trainer(callbacks=[MetricSyncCallback()])
"""

from typing import TYPE_CHECKING

from metricsync.lightning import callback
from metricsync.lightning.gathering import predict

if TYPE_CHECKING:
    from metricsync.lightning.callback import MetricSyncCallback

__all__ = ["MetricSyncCallback", "predict"]


def __getattr__(name: str) -> type:
    if name != "MetricSyncCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    callback.derive_from_imported_packages()  # LightningCLI checks the class before it makes an instance
    return callback.MetricSyncCallback
