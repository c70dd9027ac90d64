"""The NCCL path. It needs two GPUs, because NCCL refuses two ranks on one."""

import pytest
import torch
import torch.distributed as dist
from helpers import exactly, on_ranks, ours, rank
from torchmetrics import CatMetric

from metricsync.tools import check


def on_own_gpu(backend):
    device = torch.device("cuda", rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device, dist.new_group(backend=backend)


def run_every_check(backend, path):
    me, (device, _) = rank(), on_own_gpu("gloo")
    dist.destroy_process_group()
    dist.init_process_group(backend, init_method=f"file://{path}", rank=me, world_size=2)
    return check.run(device, timeout=60)


def needs_gpus(backend):
    count = 1 if backend == "gloo" else 2
    return pytest.param(
        backend, marks=pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    )


BACKENDS = [needs_gpus(backend) for backend in ("gloo", "nccl", "cpu:gloo,cuda:nccl")]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_self_test_on_cuda(ranks, backend, tmp_path):
    assert ranks.run(run_every_check, backend, tmp_path / "store", deadline=180) == [0, 0]


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(deadline=180)
def test_results_return_to_the_states_device(backend):
    device, group = on_own_gpu(backend)
    for size in (3, 300_000):
        for on_cpu in (False, True):
            metric = ours(CatMetric, process_group=group, compute_on_cpu=on_cpu).to(device)
            if rank():
                metric.update(torch.ones(size, device=device))
            exactly(metric.compute(), torch.ones(size, device="cpu" if on_cpu else device))
