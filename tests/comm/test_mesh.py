"""A DeviceMesh of several dimensions, wherever a group is taken."""

import pytest
import torch
import torch.distributed as dist
from helpers import on_ranks, ours, rank
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import metricsync
from metricsync.comm import as_process_group


def check_every_entry(mesh, members):
    for total in (metricsync.wrap(SumMetric(), group=mesh), ours(SumMetric, process_group=mesh)):
        total.update(10 ** rank())
        expected = sum(10**member for member in members)
        assert total.compute() == metricsync.async_compute(total).result() == expected
    assert metricsync.all_gather(rank(), mesh) == members
    loader = DataLoader(range(7), 2, sampler=metricsync.ShardSampler(range(7), group=mesh))
    assert metricsync.predict(abs, loader, group=mesh).tolist() == list(range(7))


@on_ranks(world=4)
def test_a_mesh_of_all_ranks_needs_no_new_group():
    mesh = init_device_mesh("cpu", (2, 2))
    assert as_process_group(mesh) is dist.group.WORLD
    check_every_entry(mesh, [0, 1, 2, 3])


@on_ranks(world=5)
def test_the_ranks_outside_a_mesh_take_no_part():
    mesh = DeviceMesh("cpu", [[1, 2], [3, 4]])
    if rank() == 2:
        assert list(metricsync.ShardSampler(range(4), group=mesh)) == [1]
    dist.barrier()
    if rank():
        check_every_entry(mesh, [1, 2, 3, 4])
    else:
        with pytest.raises(ValueError, match="not in the group"):
            metricsync.all_gather(1, mesh)
    count = torch.ones(1)
    dist.all_reduce(count, group=dist.new_group())
    assert count == 5
