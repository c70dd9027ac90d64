"""What a channel offers to the layers above it."""

import torch
import torch.distributed as dist
from helpers import on_ranks, rank, refusal, world

from metricsync import SyncTimeoutError
from metricsync.comm import channel_for, communication_count, make_tag


@on_ranks()
def test_each_channel_keeps_one_state_of_each_class():
    channel, other = channel_for(None), channel_for(dist.new_group())
    channel.state(list).append(1)
    assert (channel.state(list), channel.state(dict), other.state(list)) == ([1], {}, [])


@on_ranks(deadline=20)
def test_an_exchange_has_its_own_timeout_and_its_tag_gives_advice():
    channel, tag = channel_for(None), make_tag("tea", lambda: "tea", lambda: "No cup.\nNo water.")
    if rank() == 0:
        with channel.exchanging(tag.label, timeout=0.2), channel.exchanging(tag.label):
            message = refusal(SyncTimeoutError, channel.open, tag, b"")
        assert message.startswith("Gave up after 0.2 s") and message.endswith("\n  - No cup.\n  - No water.")
    assert channel.timeout() == 1770
    dist.barrier()


@on_ranks()
def test_collectives_are_counted_on_each_backend_of_a_mixed_group():
    """A second gloo backend stands in for the NCCL of "cpu:gloo,cuda:nccl", which is the default one."""
    group, kind = dist.new_group(), dist.ProcessGroup.BackendType.NCCL
    store = dist.PrefixStore("stand-in", dist.distributed_c10d._get_default_store())
    group._register_backend(torch.device("xpu"), kind, dist.ProcessGroupGloo(store, rank(), world()))
    if hasattr(group, "_set_default_backend"):  # new in 2.6
        group._set_default_backend(kind)
    before = communication_count()
    dist.all_reduce(torch.ones(1), group=group)
    assert communication_count() > before
