"""Connects torchmetrics to the exchange. It binds Metric instances one by one, and changes no class."""

from metricsync.adapter.batch import metrics_computed_with, prefetch, tracked_of
from metricsync.adapter.computing import compute_collection
from metricsync.adapter.installing import install
from metricsync.adapter.metric_adapter import restore
from metricsync.adapter.stock_copy import without_bindings
from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.adapter.together import compute, synced
from metricsync.adapter.wrapping import wrap
