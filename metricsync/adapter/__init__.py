"""Connects torchmetrics to the exchange. It binds Metric instances, and never changes their classes."""

from metricsync.adapter.batch import compute_collection, metrics_computed_with, prefetch
from metricsync.adapter.metric_adapter import restore
from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.adapter.together import compute, synced
from metricsync.adapter.wrapping import wrap
