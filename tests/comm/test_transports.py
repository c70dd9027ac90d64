"""Both kinds of channel move the same bytes, and fail alike."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from comm_helpers import TAG, check_gather
from helpers import exactly, on_ranks, rank, refusal, short_waits

import metricsync
from metricsync import SyncError, SyncTimeoutError
from metricsync.comm import background_channel_for, channel_for, post, sum_in_slices
from metricsync.comm.collectives import all_gather, all_to_all
from metricsync.matching import share
from metricsync.tensors import CPU
from metricsync.wire import pack

both_kinds = pytest.mark.parametrize("make_channel", [channel_for, background_channel_for])


@both_kinds
@pytest.mark.parametrize(("members", "store"), [([0, 1, 2], "tcp"), ([1, 2], "tcp"), ([0, 1, 2], "file")])
def test_every_way_of_moving_bytes(ranks, make_channel, members, store):
    ranks.run(move_bytes, make_channel, members, world=3, store=store)


def move_bytes(make_channel, members):
    group = dist.new_group(members)
    if rank() in members:
        channel = make_channel(group)
        world, me = len(members), members.index(rank())
        assert (channel.transport.ranks, channel.transport.rank, make_channel(group)) == (
            members,
            me,
            channel,
        )
        assert share(channel, "ranks", rank) == {member: member for member in members}
        metricsync.configure(chunk_bytes=2**19)
        for size, dst in [(3, None), (30_000, None), (30_000, 1), (200_000, None)]:
            check_gather(channel, size, dst)

        pending = post(channel, TAG, pack(None))
        own = torch.full((1000,), 10.0**me)
        total = sum_in_slices(pending, own, [True] * world, (1000,), own.dtype, CPU)
        exactly(total, torch.full((1000,), float("1" * world)))
        all_gather(channel, TAG.label, receive_buffer := torch.empty(world), torch.tensor([float(rank())]))
        assert receive_buffer.tolist() == members
        all_to_all(
            channel, TAG.label, receive_buffer, 10.0 * me + torch.arange(world), [1] * world, [1] * world
        )
        assert receive_buffer.tolist() == [10 * sender + me for sender in range(world)]
    dist.barrier()


@both_kinds
@on_ranks()
def test_a_late_or_failed_rank_fails_one_call_on_every_rank(make_channel):
    channel = make_channel(None)
    check_gather(channel, 100_000)
    if rank():
        dist.barrier()
    with channel.exchanging(TAG.label, timeout=0.2):
        assert "waiting for rank 1" in refusal(SyncTimeoutError, check_gather, channel, 3)
    if not rank():
        dist.barrier()
    dist.barrier()  # the background waits for a rank again only once that has made the call that it missed
    assert "rank 1" in refusal(SyncError, share, channel, "things", lambda: range(3) if rank() else 3)
    check_gather(channel, 100_000)


@short_waits()
def outlive_rank_two(make_channel, in_the_collective):
    channel = make_channel(None)
    check_gather(channel, 100_000)
    dist.barrier()

    def die(*_):
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank() == 2:
        mock.patch.object(channel.transport, "start_all_to_all", die).start() if in_the_collective else die()
    return refusal(SyncError, check_gather, channel, 100_000)


@both_kinds
@pytest.mark.parametrize("in_the_collective", [False, True])
def test_a_killed_rank_is_named_long_before_the_timeout(ranks, make_channel, in_the_collective):
    *survivors, _ = ranks.attempt(outlive_rank_two, make_channel, in_the_collective, world=3, deadline=20)
    assert all("rank 2" in str(outcome.value) for outcome in survivors), survivors
