"""One exchange of metric states: stage, agree, move, merge. Start reading at `steps.exchange`."""

from metricsync.exchange.fetching import fetch_results
from metricsync.exchange.results import merge_alone
from metricsync.exchange.steps import exchange
