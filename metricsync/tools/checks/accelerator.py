"""Checks of how a sync treats an accelerator: its choice of device, its memory, copies and streams."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close
from torchmetrics import CatMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC

import metricsync
from metricsync.comm import GroupTransport
from metricsync.tensors import CPU, SMALL_BYTES
from metricsync.tools.checks.job import Job, Skipped, configured, expect
from metricsync.tools.checks.probes import (
    SIMULATED_FAILURE,
    AllocationLimit,
    CopyCounter,
    recorded_collectives,
)
from metricsync.tools.checks.values import large_float_sum, large_state

_MIB = 2**20
_BYTES_OF_A_SAMPLE = 12  # a float32 score and an int64 label
_MEMORY_FUNCTIONS = ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")
_MOST_RANKS_FOR_COPIES = 128  # with more, the ranks' manifests together are too large for one copy


def _need_accelerator(job: Job) -> None:
    if job.device == CPU:
        raise Skipped("no accelerator")


def _need_collectives_on_accelerator(job: Job) -> None:
    _need_accelerator(job)
    if GroupTransport(job.group).collective_device(any_on_accelerator=True) == CPU:
        raise Skipped("this backend's collectives run on the host")


def _ones(job: Job, total_bytes: int) -> Tensor:
    """One rank's share of a state that has about this size over all ranks."""
    return torch.ones(total_bytes // 4 // job.world, device=job.device)


def thread_that_never_sets_its_device(job: Job) -> None:
    _need_accelerator(job)
    with ThreadPoolExecutor() as threads:
        threads.submit(large_state, job).result()


class _CountedRows(Metric):
    rows: Any
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("rows", [], "cat")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, rows: Tensor) -> None:
        self.rows.append(rows)
        self.count += len(rows)

    def compute(self) -> tuple[Tensor, Tensor]:
        return self.rows.count_nonzero(), self.count


def host_state_stays_on_the_host(job: Job) -> None:
    _need_accelerator(job)
    module = getattr(torch, job.device.type)
    if not all(hasattr(module, name) for name in _MEMORY_FUNCTIONS):
        raise Skipped("this device does not report its peak memory")
    metric = metricsync.wrap(_CountedRows(process_group=job.group, compute_on_cpu=True)).to(job.device)
    metric.update(rows := _ones(job, 16 * _MIB))
    module.reset_peak_memory_stats(job.device)
    before = module.memory_allocated(job.device)
    with configured(chunk_bytes=_MIB):
        found = metric.compute()
    used = module.max_memory_allocated(job.device) - before
    total = torch.tensor(len(rows) * job.world)
    assert_close(found, (total, total.to(job.device)))
    expect(used <= 4 * _MIB, f"16 MiB of host state took {used / _MIB:.0f} MiB of the device, in chunks of 1")


def few_copies_for_a_collection(job: Job) -> None:
    _need_accelerator(job)
    if job.world > _MOST_RANKS_FOR_COPIES:
        raise Skipped(f"more than {_MOST_RANKS_FOR_COPIES} ranks")
    members: dict[str, Any] = {f"sum {index}": SumMetric(process_group=job.group) for index in range(20)}
    metrics = metricsync.wrap(MetricCollection(members, compute_groups=False)).to(job.device)
    metrics.update(torch.ones((), device=job.device))
    counter = CopyCounter()
    with counter, recorded_collectives() as collectives:
        found = metrics.compute()
    assert_close(found, dict.fromkeys(members, torch.tensor(float(job.world), device=job.device)))
    allowed = 1 + 2 * len(collectives)  # a message too large for the roll call is staged and read back
    expect(
        max(counter.copies.values(), default=0) <= allowed,
        f"20 metrics made {counter.copies['host']} copies to the host and {counter.copies['device']} back",
    )


def no_all_to_all_for_a_modest_state(job: Job) -> None:
    """NCCL pays for an all-to-all's connections in device memory, so by default only large data takes one."""
    _need_collectives_on_accelerator(job)
    rows = _ones(job, 2 * _MIB)
    metric = metricsync.wrap(CatMetric(process_group=job.group)).to(job.device)
    if job.rank == 0:
        metric.update(rows)
    with configured(shard_above=None), recorded_collectives() as collectives:
        everywhere = metric.compute()
        on_last = metricsync.all_cat(rows, job.group, dst=job.global_rank(job.world - 1))
        large_float_sum(job)
        job.compare([BinaryAUROC], lambda rank: 7 * _MIB // _BYTES_OF_A_SAMPLE // job.world)
    assert_close(everywhere, rows)
    assert_close(on_last, rows.repeat(job.world) if job.rank == job.world - 1 else None)
    expect(not any(one.is_all_to_all for one in collectives), "a few MiB of state took an all-to-all")


def out_of_memory_fails_every_rank(job: Job) -> None:
    _need_accelerator(job)
    # A scalar on a device with no room at all, and rows on one with room for small syncs only.
    for total_bytes, most_bytes in ((4 * job.world, 0), (4 * _MIB, SMALL_BYTES)):
        metric = metricsync.wrap(CatMetric(process_group=job.group)).to(job.device)
        metric.update(rows := _ones(job, total_bytes))
        try:
            with AllocationLimit(most_bytes if job.rank == 1 else math.inf):
                metric.compute()
        except metricsync.TransportError as error:
            expect(SIMULATED_FAILURE in str(error), f"the error does not give the cause: {error}")
        else:
            raise AssertionError(f"this rank did not hear that rank {job.global_rank(1)} ran out of memory")
        assert_close(metric.compute(), rows.repeat(job.world))


def buffers_wait_for_their_stream(job: Job) -> None:
    """One rank starts each collective late. A rank that does not wait for its stream then runs ahead."""
    _need_collectives_on_accelerator(job)
    rows = _ones(job, 2 * _MIB)
    with configured(chunk_bytes=_MIB), recorded_collectives(delay=0.1 * (job.rank == 0)) as collectives:
        metricsync.all_cat(rows, job.group, dst=job.global_rank(0))
    expect(not any(one.overlaps for one in collectives), "a buffer was reused while it was being sent")
    expect(collectives[-1].work.is_completed(), "the gather returned while it was still sending")


CHECKS = [
    thread_that_never_sets_its_device,
    host_state_stays_on_the_host,
    few_copies_for_a_collection,
    no_all_to_all_for_a_modest_state,
    out_of_memory_fails_every_rank,
    buffers_wait_for_their_stream,
]
