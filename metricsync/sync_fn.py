"""Pickled metrics name `metricsync.sync_fn.dist_sync_fn`, so this path must stay importable."""

from metricsync.adapter import dist_sync_fn
