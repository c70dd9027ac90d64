"""Turns each rank's captured states into every metric's result. Start reading at `flow.exchange`."""

from metricsync.exchange.flow import exchange, fetch_results
from metricsync.exchange.merging import merge_alone
