"""Makes an evaluation count every sample exactly once."""

from metricsync.evaluation.sampler import ShardSampler

__all__ = ["ShardSampler"]
