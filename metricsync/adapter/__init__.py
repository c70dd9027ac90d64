"""Connects torchmetrics to the exchange. It alone reads and changes a live Metric during a sync.

A compute is three steps, in `computing.py`: capture the states, exchange them, and compute on the result.
"""

from metricsync.adapter.batches import as_dict, compute, compute_dict, fetch_by_key, prefetch, synced
from metricsync.adapter.binding import compute_collection, restore
from metricsync.adapter.bound import BoundMetric, bound_of, metrics_computed_with
from metricsync.adapter.fillers import is_uncounted, uncounted
from metricsync.adapter.snapshot import MetricsSnapshot
from metricsync.adapter.stock_copy import without_bindings
from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.adapter.wrapping import install, wrap
