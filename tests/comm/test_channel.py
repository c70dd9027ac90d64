"""What a channel offers to the layers above it."""

import pytest
import torch
import torch.distributed as dist
from helpers import on_ranks, rank, refusal, world

from metricsync import StateError, SyncTimeoutError
from metricsync.comm import background_channel_for, channel_for, communication_count, group_sort_key, make_tag
from metricsync.wire import PeerError, copy_value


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


@on_ranks(deadline=30)
def test_groups_with_the_same_members_are_taken_in_one_order_on_every_rank():
    groups = [dist.new_group() for _ in range(2)]
    own_order = groups[:: -1 if rank() else 1]
    assert sorted(own_order, key=group_sort_key) == groups
    for channel_of in (channel_for, background_channel_for):
        channels = sorted(map(channel_of, own_order), key=lambda channel: channel.sort_key)
        assert channels == list(map(channel_of, groups))


@pytest.mark.parametrize(
    ("error", "arrives_as"),
    [(ValueError("no"), ValueError), (StateError("no"), StateError), (FileExistsError("no"), RuntimeError)],
)
def test_a_peers_error_keeps_its_class_only_if_that_is_a_known_one(error, arrives_as):
    with pytest.raises(Exception, match=r"^no$") as caught:
        copy_value(PeerError.of(error), torch.device("cpu")).raise_here()
    assert caught.type is arrives_as
