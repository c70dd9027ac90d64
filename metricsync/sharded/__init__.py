"""Computes the metrics that sort all their data, without gathering it.

Ranks shuffle rows so that each holds one shard, compute on it, and combine a few numbers. One process is a
single shard. Start with `algorithm.py`, which says what an algorithm provides. `computing.py` lists them.
"""

from metricsync.sharded.algorithm import Algorithm, Computed, NeedsWholeState, SharedStates
from metricsync.sharded.computing import compute_in_shards
from metricsync.sharded.eligibility import (
    break_even_bytes,
    corrected_compute,
    describe_compute,
    has_float64,
    state_bytes,
    try_out,
    why_not_shardable,
)
from metricsync.sharded.shuffle import Peers, Rounds
