"""Computes the metrics that sort all their data, without gathering it.

Ranks trade rows so that each holds one shard, compute on it, and combine a few numbers. `contract.py` says
what a family of metrics provides; `curves`, `retrieval`, `spearman` and `detection` are the families.
"""

from metricsync.sharded.contract import Outcome
from metricsync.sharded.eligibility import (
    break_even_bytes,
    corrected_compute,
    describe_job,
    state_bytes,
    why_not_shardable,
)
from metricsync.sharded.jobs import compute_in_shards
from metricsync.sharded.peers import Peers
