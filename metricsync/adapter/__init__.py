"""Connects torchmetrics to the exchange. To follow `metric.compute()` from the call to the value, read:

1. `binding.py`. `bind` has put our methods on the instance, so the call arrives at `MetricAdapter._compute`.
2. `computing.py`. `compute_metric` has `BoundMetric.capture`, in `bound.py`, describe the states, and hands
   them to `exchange/flow.py`, which returns the result of all ranks' data.
3. `compute_metric` then calls torchmetrics' own wrapper. That calls `sync()`, for which `syncing.py` swaps
   the merged states in. The class's `compute` runs on them, and `unsync()` puts this rank's states back.

| The other files | Their job |
|---|---|
| `api.py` | `wrap`, `install`, `synced` and `compute` |
| `snapshot.py` | The copies that `async_compute` computes in the background |
| `fillers.py` | `uncounted` |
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
from metricsync.adapter.binding import bind_new, compute_collection, restore, without_bindings
from metricsync.adapter.bound import BoundMetric, bound_of, metrics_computed_with
from metricsync.adapter.fillers import is_uncounted, uncounted
from metricsync.adapter.snapshot import MetricsSnapshot
