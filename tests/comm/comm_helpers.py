"""An exchange on a bare channel, and a job on a store of the test's own."""

import time

import torch
import torch.distributed as dist
from helpers import exactly, rank, world

from metricsync.comm import make_tag, post
from metricsync.wire import pack

TAG = make_tag("rows", lambda: "rows")
SMALL, LARGE = 3, 100_000  # rows that fit in a roll call, and rows that need a collective


def rows_of(owner, size):
    return torch.rand(size * owner, generator=torch.Generator().manual_seed(owner))


def check_gather(channel, size, dst=None):
    expected = [rows_of(owner, size) for owner in channel.transport.ranks]
    with channel.exchanging(TAG.label):
        pending = post(channel, TAG, pack(expected[channel.transport.rank]), dst)
        pending.move()
        if pending.receives:
            exactly(pending.values(), expected)


def start_again(connect=lambda port: dist.TCPStore("127.0.0.1", port)):
    """Replace the default group by one whose store nothing else holds. Returns the store's port."""
    me, size = rank(), world()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if me == 0 else None
    dist.broadcast_object_list(port := [store and store.port])
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store or connect(*port), rank=me, world_size=size)
    return port[0]


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
