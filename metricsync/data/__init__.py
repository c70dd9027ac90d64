"""Makes an evaluation count every sample exactly once, whatever loader it reads.

lockstep, predictions   The public loops. `Epoch` keeps the ranks in step.
readers                 One reader for each kind of loader
plan                    Stands in for a sampler, and has the ranks compare their keys
coverage                Which keys are padding, and what is refused
keys, samples, loaders  Keys as arrays, fingerprints and copies, and facts about a loader
"""

from metricsync.data.loaders import is_stream, length_of
from metricsync.data.lockstep import Epoch, count_padding, lockstep
from metricsync.data.predictions import predict
from metricsync.data.readers import Step
from metricsync.data.sampler import ShardSampler
from metricsync.data.samples import random_states_kept
