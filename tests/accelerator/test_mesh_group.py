"""The group that is made for a mesh, under NCCL with a bound device."""

import subprocess
import sys

import pytest
import torch

PROGRAM = """
import torch, torch.distributed as dist
from metricsync.compat import torch_names

device = torch.device("cuda", 0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
like = dist.new_group([0], backend="cpu:gloo,cuda:nccl")
del dist.distributed_c10d._world.pg_group_ranks[like]  # so that one GPU needs a new group
group = torch_names.group_of_ranks([0], like)
assert group not in (like, dist.group.WORLD) and group is torch_names.group_of_ranks([0], like)
assert group.bound_device_id == dist.group.WORLD.bound_device_id == device
count = torch.ones(1, device=device)
dist.all_reduce(count, group=group)
assert count.item() == 1
dist.destroy_process_group()
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_new_group_works_and_keeps_the_bound_device():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
