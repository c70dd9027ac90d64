"""Tells which metric is which across ranks, and whom to serve when ranks ask for different ones."""

from metricsync.matching.decision import Availability, Purpose
from metricsync.matching.history import History, SyncHistory, find_epoch_conflict
from metricsync.matching.identity import Identity, Origin, find_origin
from metricsync.matching.keys import find_keys
from metricsync.matching.loans import Loans, Snapshot, report_void_loans
from metricsync.matching.negotiation import negotiate, post_in_call_order, share
from metricsync.matching.registry import TrackedMetric, live_metrics
from metricsync.matching.request import Captured, Merged, Request, Result, Shardable, Unchanged, Value
