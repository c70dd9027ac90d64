"""Tells which metric is which across ranks, and whom to serve when ranks ask for different ones."""

from metricsync.matching.history import History, find_epoch_conflict
from metricsync.matching.identity import CreationRun, Identity, Origin, find_origin
from metricsync.matching.loans import loans_on, report_void_loans
from metricsync.matching.negotiation import negotiate, post_in_call_order, share
from metricsync.matching.plan import Purpose
from metricsync.matching.registry import live_metrics
from metricsync.matching.request import Need, Request
from metricsync.matching.tracked import KEEP_CACHE, HeldResult, Nesting, SyncResult, TrackedMetric
