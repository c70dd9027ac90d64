"""Makes an evaluation count every sample exactly once, from the loader to the checkpoint.

`lockstep` is in `steps`, and `Resumable` in `resumable`. The other names here are for the Lightning callback.
"""

from metricsync.evaluation.finding import find_metrics, metrics_in
from metricsync.evaluation.loaders import count_batches, count_padding
from metricsync.evaluation.loading import StagedLoad
from metricsync.evaluation.meeting import tell_all
from metricsync.evaluation.resumable import Resumable
from metricsync.evaluation.sampler import ShardSampler
from metricsync.evaluation.saving import save_states
from metricsync.evaluation.steps import Lockstep, lockstep
