"""Gathers values that live outside a Metric, with gradients if asked."""

from metricsync.gather.functions import Device, all_cat, all_gather
from metricsync.gather.joining import check_pad_value, join_rows
