"""Groups, lives and releases share a store without reading each other's keys, and leave few behind."""

import os
import shutil
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import exactly, on_ranks, ours, rank, refusal
from torchmetrics import SumMetric

import metricsync
from metricsync.comm import messages, rollcall
from metricsync.comm.job import current_job
from metricsync.comm.store import JobStore
from metricsync.compat import torch_names


@on_ranks(world=4)
def test_sibling_groups_on_one_prefix_stay_apart():
    own = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank() // 2]
    with mock.patch.object(
        torch_names, "group_store", return_value=torch_names.group_store(dist.group.WORLD)
    ):
        total = ours(SumMetric, process_group=own)
        metricsync.configure(timeout=5)
        total.update(10 ** rank())
        if rank() % 3:  # ranks 0 and 3, which would fill one run id's slots, come first
            time.sleep(0.2)
        assert total.compute() == 11 * 100 ** (rank() // 2)


@on_ranks()
def test_destroyed_groups_leave_no_keys():
    store = current_job().store.root

    def keys_after(groups):
        for _ in range(groups):
            group = dist.new_group()
            metricsync.all_gather(None, group)
            dist.destroy_process_group(group)
        dist.barrier()
        return sum("metricsync" in key for key in store.list_keys())

    if hasattr(store, "list_keys"):
        assert keys_after(20) < 20


@on_ranks()
def test_ranks_with_another_protocol_refuse_each_other():
    with mock.patch.object(rollcall, "PROTOCOL", f"protocol {rank()}"):
        message = refusal(metricsync.VersionError, metricsync.all_gather, None)
    assert "rank 1: protocol 1" in message and "same one on every rank" in message


@pytest.mark.parametrize("dst", [None, 1])
@on_ranks(world=3)
def test_in_a_large_job_records_are_equal_and_sizes_travel_in_a_collective(dst):
    total = ours(SumMetric)
    with (
        mock.patch.object(messages, "_MOST_RANKS_WITH_SIZES", 2),
        mock.patch.object(
            rollcall.RollCall, "call", autospec=True, side_effect=rollcall.RollCall.call
        ) as call,
    ):
        joined = metricsync.all_cat(torch.ones(rank()), dst=dst)
        record = call.call_args.args[2]
        for step in range(1, 6):  # the last has a cached plan
            total.update(1)
            assert total.compute() == 3 * step
    exactly(joined, torch.ones(3) if dst in (None, rank()) else None)
    assert len(set(metricsync.all_gather(record))) == 1


def test_no_thread_keeps_a_file_store_after_a_wait(tmp_path):
    """Freed late, while the user deletes its folder, a FileStore freezes the process."""
    store = JobStore(dist.FileStore(str(tmp_path / "store"), 1))
    assert not store.wait("never set", 0.05)
    root = weakref.ref(store.root)
    del store
    assert root() is None


@on_ranks(store="file", deadline=20)
def test_a_deleted_file_store_is_named_and_does_not_hold_up_the_exit():
    total = ours(SumMetric)
    total.update(1)
    exactly(total.compute(), torch.tensor(2.0))
    dist.barrier()
    if rank() == 0:
        shutil.rmtree(os.path.dirname(current_job().store.root.path))
    dist.barrier()
    total.update(1)
    assert "FileStore has been deleted" in refusal(metricsync.TransportError, total.compute)
    exactly(total.sum_value, torch.tensor(2.0))
    dist.destroy_process_group()
