"""Test the sync on this cluster and backend, against one process that sees all the data."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torchmetrics import Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryROC, MulticlassConfusionMatrix

import metricsync
from metricsync.errors import by_rank
from metricsync.tools.launch import describe_job, say


def _shard(rank: int, size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    draws = torch.rand(2, size, generator=torch.Generator().manual_seed(rank)).to(device)
    return draws[0], (draws[1] < draws[0]).long()


def _compare_collection(device: torch.device, size_of: Callable[[int], int]) -> None:
    def build(**options: Any) -> MetricCollection:
        return MetricCollection([BinaryROC(**options), BinaryAccuracy(**options)]).to(device)

    ours, alone = metricsync.wrap(build()), build(sync_on_compute=False)
    for rank in filter(size_of, range(dist.get_world_size())):
        for metrics in (alone, ours) if rank == dist.get_rank() else (alone,):
            metrics.update(*_shard(rank, size_of(rank), device))
    assert_close(ours.compute(), alone.compute())


def _uneven_shards(device: torch.device) -> None:
    _compare_collection(device, lambda rank: 5 + rank)


def _idle_ranks(device: torch.device) -> None:
    _compare_collection(device, lambda rank: 9 * (rank % 2))


def _large_state(device: torch.device) -> None:
    _compare_collection(device, lambda rank: 30_000 + 1000 * (rank % 5))


def _reordered_computes(device: torch.device) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    totals: list[Metric] = [SumMetric(dist_sync_fn=metricsync.dist_sync_fn).to(device) for _ in range(3)]
    for index, total in enumerate(totals):
        total.update(10**index)
    found = {index % 3: totals[index % 3].compute().item() for index in range(rank, rank + 3)}
    assert_close(found, {index: float(world * 10**index) for index in range(3)})


def _chunked_gathers(device: torch.device) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    parts = [_shard(other, 100_000 if other == 1 else other, device)[0] for other in range(world)]
    metricsync.configure(chunk_bytes=65_536 * world)
    try:
        everywhere = metricsync.all_cat(parts[rank])
        on_host = metricsync.all_cat(parts[rank], dst=0, device="cpu")
    finally:
        metricsync.configure(chunk_bytes=None)
    assert_close(everywhere, torch.cat(parts), rtol=0, atol=0)
    assert_close(on_host, None if rank else torch.cat(parts).cpu(), rtol=0, atol=0)


def _gradients(device: torch.device) -> None:
    mine = torch.ones(1 + dist.get_rank() % 3, device=device, requires_grad=True)
    metricsync.all_cat(mine, sync_grads=True).sum().backward()
    assert_close(mine.grad, torch.full_like(mine, dist.get_world_size()))


def _refusal_leaves_the_group_usable(device: torch.device) -> None:
    matrix = metricsync.wrap(MulticlassConfusionMatrix(3 + dist.get_rank() % 2)).to(device)
    matrix.update(*torch.zeros(2, 1, dtype=torch.int64, device=device))
    try:
        matrix.compute()
    except metricsync.MismatchError:
        count = torch.ones((), device=device)
        dist.all_reduce(count)
        assert_close(count.item(), float(dist.get_world_size()))
    else:
        raise AssertionError("matrices of different sizes were merged")


CHECKS = [
    _uneven_shards,
    _idle_ranks,
    _reordered_computes,
    _large_state,
    _chunked_gathers,
    _gradients,
    _refusal_leaves_the_group_usable,
]


def run(device: torch.device, timeout: float) -> int:
    metricsync.configure(timeout=timeout)
    failed = 0
    try:
        describe_job(device)
        for check in CHECKS:
            problems = [
                (rank, text) for rank, text in enumerate(metricsync.all_gather(_try(check, device))) if text
            ]
            say(
                f"{check.__name__.replace('_', ' ').strip()}: "
                + (f"FAILED\n{by_rank(problems)}" if problems else "ok")
            )
            failed += bool(problems)
    except metricsync.SyncError as error:
        print(f"FAILED on rank {dist.get_rank()}: {error}", flush=True)
        return 1
    say(f"{len(CHECKS) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _try(check: Callable[[torch.device], None], device: torch.device) -> str:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # idle ranks are on purpose
            check(device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""
