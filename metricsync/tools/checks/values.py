"""Checks that hold on every device: each route through a sync gives the value of one process."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close
from torchmetrics import CatMetric, Metric, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC, MulticlassConfusionMatrix

import metricsync
from metricsync.tools.checks.job import Job, configured, expect
from metricsync.tools.checks.probes import recorded_collectives

_SUM_ELEMENTS = 2**18  # enough for the sum to travel apart from the message, in chunks


def uneven_shards(job: Job) -> None:
    job.compare([BinaryROC, BinaryAccuracy], lambda rank: 5 + rank)


def idle_ranks(job: Job) -> None:
    job.compare([BinaryROC, BinaryAccuracy], lambda rank: 9 * (rank % 2))


def large_state(job: Job) -> None:
    job.compare([BinaryROC, BinaryAccuracy], lambda rank: 60_000 // job.world + 100 * (rank % 5))


def reordered_computes(job: Job) -> None:
    totals = [metricsync.wrap(SumMetric(process_group=job.group)).to(job.device) for _ in range(3)]
    for index, total in enumerate(totals):
        total.update(10**index)
    found = {index % 3: totals[index % 3].compute().item() for index in range(job.rank, job.rank + 3)}
    assert_close(found, {index: float(job.world * 10**index) for index in range(3)})


class _ElementwiseSum(Metric):
    total: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("total", torch.zeros(_SUM_ELEMENTS), "sum")

    def update(self, scores: Tensor, _labels: Tensor) -> None:
        self.total += scores

    def compute(self) -> Tensor:
        return self.total


def large_float_sum(job: Job) -> None:
    job.compare([_ElementwiseSum], lambda rank: _SUM_ELEMENTS)


def sharded_compute(job: Job) -> None:
    # These few rows would otherwise travel in the roll call, or in an all-gather.
    with configured(shard_above=0), recorded_collectives() as collectives:
        job.compare([BinaryAUROC], lambda rank: 100 + rank % 5)
    expect(any(one.is_all_to_all for one in collectives), "the metric was gathered, and not sharded")


def chunked_gathers(job: Job) -> None:
    parts = [job.scores_and_labels(rank, 100_000 if rank == 1 else rank)[0] for rank in range(job.world)]
    with configured(chunk_bytes=65_536 * job.world):
        everywhere = metricsync.all_cat(parts[job.rank], job.group)
        on_host = metricsync.all_cat(parts[job.rank], job.group, dst=job.global_rank(0), device="cpu")
    assert_close(everywhere, torch.cat(parts), rtol=0, atol=0)
    assert_close(on_host, None if job.rank else torch.cat(parts).cpu(), rtol=0, atol=0)


def gradients(job: Job) -> None:
    mine = torch.ones(1 + job.rank % 3, device=job.device, requires_grad=True)
    metricsync.all_cat(mine, job.group, sync_grads=True).sum().backward()
    assert_close(mine.grad, torch.full_like(mine, job.world))


def async_compute_beside_a_collective(job: Job) -> None:
    """The last rank joins an all-reduce only once it has its value, so the others' is running all along."""
    rows = metricsync.wrap(CatMetric(process_group=job.group)).to(job.device)
    parts = [job.scores_and_labels(rank, 200_000 // job.world + 1)[0] for rank in range(job.world)]
    rows.update(parts[job.rank])
    count = torch.ones((), device=job.device)
    with recorded_collectives() as collectives:
        future = metricsync.async_compute(rows, reset=True)
        if job.rank == job.world - 1:
            future.exception()
        dist.all_reduce(count, group=job.group)
        assert_close(future.result(), torch.cat(parts).cpu(), rtol=0, atol=0)
    assert_close(count.item(), float(job.world))
    expect(not collectives, "the compute started a collective on the job's process group")


def refusal_leaves_the_group_usable(job: Job) -> None:
    matrix = MulticlassConfusionMatrix(3 + job.rank % 2, process_group=job.group).to(job.device)
    metricsync.wrap(matrix).update(*torch.zeros(2, 1, dtype=torch.int64, device=job.device))
    try:
        matrix.compute()
    except metricsync.MismatchError:
        count = torch.ones((), device=job.device)
        dist.all_reduce(count, group=job.group)
        assert_close(count.item(), float(job.world))
    else:
        raise AssertionError("matrices of different sizes were merged")


CHECKS = [
    uneven_shards,
    idle_ranks,
    reordered_computes,
    large_state,
    large_float_sum,
    sharded_compute,
    chunked_gathers,
    gradients,
    async_compute_beside_a_collective,
    refusal_leaves_the_group_usable,
]
