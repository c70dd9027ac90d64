"""Pickled metrics name `metricsync.binding.restore`, so this path must stay importable."""

from metricsync.adapter import restore
