"""Turns each rank's captured states into every metric's result. Start reading at `flow.exchange`.

| File | Its job |
|---|---|
| `flow.py` | The steps of an exchange, in order |
| `staging.py` | Builds this rank's message |
| `merging.py` | Checks all the ranks' messages, and merges them |
| `fused.py` | The quick merge of small sums, minima and maxima |
| `rereads.py` | Decides whether a rank with no new data keeps its cached value |
"""

from metricsync.exchange.flow import exchange, fetch_results
from metricsync.exchange.merging import merge_alone
