"""Pickled metrics name `metricsync.batch.compute_collection`, so this path must stay importable."""

from metricsync.adapter import compute_collection
