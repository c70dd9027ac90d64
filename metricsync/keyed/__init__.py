"""Metrics whose keys are found in the data. Each is one metric, with a state as in `state/keyed.py`."""

from metricsync.keyed.by_key import ByKey
from metricsync.keyed.error_bars import ErrorBars, Estimate
from metricsync.keyed.scalars import Scalars
