"""Connects torchmetrics to the exchange. To follow `metric.compute()` from the call to the value, read:

1. `binding.py`. `bind` has put our methods on the instance, so the call arrives at `MetricAdapter._compute`.
2. `computing.py`. `compute_metric` has `BoundMetric.capture`, in `bound.py`, describe the states, and hands
   them to `exchange/flow.py`, which returns the result of all ranks' data.
3. `compute_metric` then calls torchmetrics' own wrapper. Its `sync()` swaps the merged states in, the class's
   `compute` runs on them, and its `unsync()` puts this rank's states back.

| The other files | Their job |
|---|---|
| `api.py` | `wrap`, `install`, `synced` and `compute` |
| `own_sync.py`, `recounts.py` | Classes that do some of their syncing themselves |
| `snapshot.py` | The copies that `async_compute` computes in the background |
| `fillers.py` | `uncounted` |
| `stock_copy.py` | Copies that load without metricsync |
"""

from metricsync.adapter.api import (
    as_dict,
    compute,
    compute_dict,
    fetch_by_key,
    install,
    prefetch,
    synced,
    wrap,
)
from metricsync.adapter.binding import bind_new, compute_collection, restore
from metricsync.adapter.bound import BoundMetric, bound_of, metrics_computed_with
from metricsync.adapter.fillers import is_uncounted, uncounted
from metricsync.adapter.snapshot import MetricsSnapshot
from metricsync.adapter.stock_copy import without_bindings
