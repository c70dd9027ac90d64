"""Gets messages from every rank to every other. It knows nothing about metrics.

Ranks first meet in a roll call on the job's store. Only then do bytes move, inside the roll call if they are
few, and otherwise in collectives. Each file imports only from those above it in this table.

| File | Its job |
|---|---|
| `store` | Reads, writes and waits on the job's key-value store. |
| `transport` | Starts collectives on the job's process group, or on a private gloo group. |
| `watchdog` | Finds out whether a missing rank has died, and if not, where it is. |
| `rollcall` | Lets the ranks meet, and gives all of them the same result. |
| `channel` | Strings roll calls into exchanges, and raises one rank's error on all. |
| `job` | Owns the store and the threads, and hands out each group's channel. |
| `collectives` | Runs a collective to its end, whole or in chunks. |
| `messages` | Gathers one message from every rank. |
"""

from metricsync.comm.channel import (
    Channel,
    communication_count,
    fail_next_sync,
    log_exchange,
    member_index,
    run_eagerly,
)
from metricsync.comm.collectives import ChunkedAllToAll, is_all_to_all_worthwhile, run_collective
from metricsync.comm.job import (
    WorkerThread,
    background_channel_for,
    channel_for,
    channel_if_open,
    current_job,
    start_stack_reporter,
)
from metricsync.comm.messages import PendingGather, post, post_follow_up, sum_in_slices
from metricsync.comm.rollcall import CallKind, Label, OthersHaveGonePast, Tag, make_tag
from metricsync.comm.store import OwnThread
from metricsync.comm.transport import (
    Group,
    GroupTransport,
    as_process_group,
    group_sort_key,
    own_rank,
    rank_and_size,
    resolve_group,
)
from metricsync.comm.watchdog import device_progress, has_more_collectives
