"""Makes an evaluation count every sample exactly once, whatever loader it reads."""

from metricsync.data.loaders import count_batches, count_padding
from metricsync.data.lockstep import Lockstep, lockstep
from metricsync.data.sampler import ShardSampler
