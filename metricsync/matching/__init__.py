"""Tells which metric is which across ranks, and whom to serve when ranks ask for different ones.

Each file imports only from those before it: `identity`, `request`, `decision`, `registry`, `negotiation`.
"""

from metricsync.matching.decision import Availability, find_epoch_conflict
from metricsync.matching.identity import Identity, Origin, find_origin
from metricsync.matching.negotiation import (
    Loans,
    Snapshot,
    negotiate,
    post_in_call_order,
    report_void_loans,
    share,
)
from metricsync.matching.registry import SyncHistory, TrackedMetric, find_keys, live_metrics
from metricsync.matching.request import (
    Captured,
    History,
    Merged,
    Purpose,
    Request,
    Result,
    Shardable,
    Unchanged,
    Value,
)
