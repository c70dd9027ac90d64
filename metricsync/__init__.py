"""Exact torchmetrics values across ranks, from one ordered exchange per compute.

>>> roc = BinaryROC(dist_sync_fn=metricsync.dist_sync_fn)  # any Metric
>>> metrics = metricsync.wrap(MetricCollection([...]))  # or a collection, or a whole module
"""

import importlib
import sys
from types import ModuleType

from metricsync.adapter import compute, install, synced, uncounted, wrap
from metricsync.background import async_compute
from metricsync.checkpoint import Resumable
from metricsync.data import ShardSampler, lockstep, predict
from metricsync.errors import (
    MismatchError,
    OrderError,
    StateError,
    SyncError,
    SyncTimeoutError,
    TransportError,
    VersionError,
)
from metricsync.gather import all_cat, all_gather
from metricsync.keyed import ByKey, ErrorBars, Estimate, Scalars
from metricsync.settings import configure
from metricsync.state import Kind, SyncableState, states
from metricsync.sync_fn import dist_sync_fn

__version__ = "0.2.0"
__all__ = [
    "ByKey",
    "ErrorBars",
    "Estimate",
    "Kind",
    "MismatchError",
    "OrderError",
    "Resumable",
    "Scalars",
    "ShardSampler",
    "StateError",
    "SyncError",
    "SyncTimeoutError",
    "SyncableState",
    "TransportError",
    "VersionError",
    "all_cat",
    "all_gather",
    "async_compute",
    "compute",
    "configure",
    "dist_sync_fn",
    "install",
    "lockstep",
    "predict",
    "states",
    "synced",
    "uncounted",
    "wrap",
]

# Pickles name `metricsync.binding.restore` and `metricsync.batch.compute_collection`, so these must import.
sys.modules[f"{__name__}.binding"] = sys.modules[f"{__name__}.batch"] = sys.modules[f"{__name__}.adapter"]


def __getattr__(name: str) -> ModuleType:
    # On first use, so that `import metricsync` does not import Lightning, pytest or transformers.
    if name in ("lightning", "testing", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
