"""Makes an evaluation count every sample exactly once, whatever loader it reads.

Each file imports only from those below it.

loops      `lockstep` and `predict`. `Epoch` keeps the ranks in step.
readers    One reader for each kind of loader, and the plan that keeps padding away from the loader
loaders    What a loader wraps, how long it is, and what it drops
coverage   Which keys are padding, and what is refused
samples    Fingerprints of data sets, which are read without advancing any generator, and copies of batches
sampler    `ShardSampler`, what other samplers say of themselves, and an epoch's keys as arrays
"""

from metricsync.data.loaders import is_stream
from metricsync.data.loops import Epoch, count_padding, lockstep, predict
from metricsync.data.readers import Step
from metricsync.data.sampler import ShardSampler, length_of
from metricsync.data.samples import generator_restorer, random_states_kept
