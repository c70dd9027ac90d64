"""Gets messages from every rank to every other. It knows nothing about metrics.

Ranks first meet in a roll call on the job's store. Only then do bytes move, inside the roll call if they are
few, and otherwise in collectives.
"""

from metricsync.comm.background import background_channel_for
from metricsync.comm.channel import (
    BACKGROUND_THREAD,
    Channel,
    channel_for,
    channel_if_open,
    communication_count,
    fail_next_sync,
    member_index,
)
from metricsync.comm.collective import ChunkedAllToAll, is_all_to_all_worthwhile, run_collective
from metricsync.comm.delivery import PendingGather
from metricsync.comm.group import (
    Group,
    GroupTransport,
    as_process_group,
    own_rank,
    rank_and_size,
    resolve_group,
)
from metricsync.comm.posting import post, post_follow_up
from metricsync.comm.progress import device_progress, has_more_collectives
from metricsync.comm.responder import before_job_ends, start_stack_reporter
from metricsync.comm.sliced_sum import sum_in_slices
from metricsync.comm.topic import CallKind, Label, OthersHaveGonePast, Tag, make_tag
from metricsync.comm.tracing import log_exchange, run_eagerly
