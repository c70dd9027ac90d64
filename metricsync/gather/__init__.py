"""Gathers values that live outside a Metric, with gradients if asked."""

from metricsync.gather.functions import all_cat, all_gather
