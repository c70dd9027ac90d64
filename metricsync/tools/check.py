"""Test the sync on this cluster and backend, against one process that sees all the data."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torchmetrics import CatMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC, MulticlassConfusionMatrix

import metricsync
from metricsync import settings
from metricsync.comm import GroupTransport
from metricsync.compat.torch_names import ALL_GATHER_NAME
from metricsync.errors import by_rank
from metricsync.tensors import CPU, SMALL_BYTES
from metricsync.tools.launch import describe_job, say

Check = Callable[["CheckedGroup"], None]
Status = Literal["passed", "failed", "skipped"]


def run(device: torch.device, timeout: float) -> int:
    """Run each check on all ranks, and then on subgroups side by side. Returns the exit code."""
    metricsync.configure(timeout=timeout)
    counts: collections.Counter[Status] = collections.Counter()
    try:
        describe_job(device)
        for title, group in (("On all ranks", dist.group.WORLD), ("On subgroups", _own_subgroup())):
            say(title)
            for check in CHECKS:
                outcome = ("passed", "") if group is None else _try(check, CheckedGroup(device, group))
                counts[_report(check, metricsync.all_gather(outcome))] += 1
    except metricsync.SyncError as error:
        print(f"FAILED on rank {dist.get_rank()}: {error}", flush=True)
        return 1
    say(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] else 0


def _own_subgroup() -> dist.ProcessGroup | None:
    """The even ranks or the odd ones. A job too small for two groups has one, of its last two ranks."""
    ranks = list(range(dist.get_world_size()))
    subgroups = [ranks[::2], ranks[1::2]] if len(ranks) >= 4 else [ranks[-2:]]
    own: dist.ProcessGroup | None
    own, _ = dist.new_subgroups_by_enumeration(subgroups)
    return own


def _try(check: Check, job: CheckedGroup) -> tuple[Status, str]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # idle ranks are on purpose
            check(job)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def _report(check: Check, outcomes: list[tuple[Status, str]]) -> Status:
    """Print the worst of the ranks' outcomes, and return it."""
    name = check.__name__.replace("_", " ")
    if problems := [(rank, text) for rank, (status, text) in enumerate(outcomes) if status == "failed"]:
        say(f"  {name}: FAILED\n{by_rank(problems)}")
        return "failed"
    if reasons := [text for status, text in outcomes if status == "skipped"]:
        say(f"  {name}: skipped ({reasons[0]})")
        return "skipped"
    say(f"  {name}: ok")
    return "passed"


# Each check takes a `CheckedGroup`, and raises if it finds a fault. `VALUE_CHECKS` hold on every device: each
# route through a sync gives the value of one process. `ACCELERATOR_CHECKS` watch how a sync treats an
# accelerator: its choice of device, memory, copies and streams.


class Skipped(Exception):
    """The check does not apply here, or the device cannot report what it measures. The text says which."""


@dataclasses.dataclass(frozen=True)
class CheckedGroup:
    device: torch.device
    group: dist.ProcessGroup

    @property
    def rank(self) -> int:
        """This process's position in the group."""
        return self.group.rank()

    @property
    def world(self) -> int:
        return self.group.size()

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.group, rank)

    def scores_and_labels(self, rank: int, size: int) -> tuple[Tensor, Tensor]:
        """A rank's data, which any rank can draw."""
        draws = torch.rand(2, size, generator=torch.Generator().manual_seed(rank)).to(self.device)
        return draws[0], (draws[1] < draws[0]).long()

    def compare(self, classes: list[Callable[..., Metric]], size_of: Callable[[int], int]) -> None:
        """Give each rank `size_of(rank)` samples. The values and their devices must be one process's."""

        def build(**options: object) -> MetricCollection:
            return MetricCollection([cls(**options) for cls in classes]).to(self.device)

        ours, alone = metricsync.wrap(build(process_group=self.group)), build(sync_on_compute=False)
        for rank in filter(size_of, range(self.world)):
            for metrics in (alone, ours) if rank == self.rank else (alone,):
                metrics.update(*self.scores_and_labels(rank, size_of(rank)))
        assert_close(ours.compute(), alone.compute())


def expect(condition: object, complaint: str) -> None:
    """Unlike `assert`, this also works under `python -O`."""
    if not condition:
        raise AssertionError(complaint)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[None]:
    before = {name: getattr(settings.current, name) for name in changes}
    metricsync.configure(**changes)
    try:
        yield
    finally:
        metricsync.configure(**before)


SIMULATED_FAILURE = "out of memory, as simulated by the check"


@dataclasses.dataclass
class Collective:
    is_all_to_all: bool
    work: dist.Work
    overlaps: bool  # whether the one before it was still running when it started


@contextlib.contextmanager
def recorded_collectives(delay: float = 0) -> Iterator[list[Collective]]:
    """The all-gathers and all-to-alls that the block starts. Each is first held back for `delay` seconds."""
    collectives: list[Collective] = []

    def record(name: str) -> contextlib.AbstractContextManager[object]:
        start = getattr(dist, name)

        def recording(*args: object, **kwargs: object) -> dist.Work:
            overlaps = bool(collectives) and not collectives[-1].work.is_completed()
            time.sleep(delay)
            collectives.append(Collective(name != ALL_GATHER_NAME, start(*args, **kwargs), overlaps))
            return collectives[-1].work

        return mock.patch.object(dist, name, recording)

    with record(ALL_GATHER_NAME), record("all_to_all_single"):
        yield collectives


class CopyCounter(TorchFunctionMode):
    """Counts the calls that take data from the host to a device or back, by where it goes."""

    def __init__(self) -> None:
        self.copies: collections.Counter[str] = collections.Counter()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        sources = [value for value in args if isinstance(value, Tensor) and value.numel()]
        if func in (Tensor.item, Tensor.tolist):
            self.copies["host"] += any(not source.is_cpu for source in sources)
        elif isinstance(result, Tensor) and any(source.is_cpu != result.is_cpu for source in sources):
            self.copies["host" if result.is_cpu else "device"] += 1
        return result


class AllocationLimit(TorchFunctionMode):
    """Fails each `torch.empty` of more than `most_bytes` on an accelerator. The device is never filled."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if (
            func is torch.empty
            and isinstance(result, Tensor)
            and not result.is_cpu
            and result.nbytes > self._most_bytes
        ):
            raise torch.cuda.OutOfMemoryError(SIMULATED_FAILURE)  # the class of every kind of device
        return result


_SUM_ELEMENTS = 2**18  # enough for the sum to travel apart from the message, in chunks


def uneven_shards(job: CheckedGroup) -> None:
    job.compare([BinaryROC, BinaryAccuracy], lambda rank: 5 + rank)


def idle_ranks(job: CheckedGroup) -> None:
    job.compare([BinaryROC, BinaryAccuracy], lambda rank: 9 * (rank % 2))


def large_state(job: CheckedGroup) -> None:
    job.compare([BinaryROC, BinaryAccuracy], lambda rank: 60_000 // job.world + 100 * (rank % 5))


def reordered_computes(job: CheckedGroup) -> None:
    totals = {index: metricsync.wrap(SumMetric(process_group=job.group)).to(job.device) for index in range(3)}
    for index, total in totals.items():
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


def large_float_sum(job: CheckedGroup) -> None:
    job.compare([_ElementwiseSum], lambda rank: _SUM_ELEMENTS)


def sharded_compute(job: CheckedGroup) -> None:
    # These few rows would otherwise travel in the roll call, or in an all-gather.
    with configured(shard_above=0), recorded_collectives() as collectives:
        job.compare([BinaryAUROC], lambda rank: 100 + rank % 5)
    expect(
        any(collective.is_all_to_all for collective in collectives),
        "the metric was gathered, and not sharded",
    )


def chunked_gathers(job: CheckedGroup) -> None:
    parts = [job.scores_and_labels(rank, 100_000 if rank == 1 else rank)[0] for rank in range(job.world)]
    with configured(chunk_bytes=65_536 * job.world):
        everywhere = metricsync.all_cat(parts[job.rank], job.group)
        on_host = metricsync.all_cat(parts[job.rank], job.group, dst=job.global_rank(0), device="cpu")
    assert_close(everywhere, torch.cat(parts), rtol=0, atol=0)
    assert_close(on_host, None if job.rank else torch.cat(parts).cpu(), rtol=0, atol=0)


def gradients(job: CheckedGroup) -> None:
    mine = torch.ones(1 + job.rank % 3, device=job.device, requires_grad=True)
    metricsync.all_cat(mine, job.group, sync_grads=True).sum().backward()
    assert_close(mine.grad, torch.full_like(mine, job.world))


def async_compute_beside_a_collective(job: CheckedGroup) -> None:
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


def refusal_leaves_the_group_usable(job: CheckedGroup) -> None:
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


VALUE_CHECKS = [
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


_MIB = 2**20
_BYTES_OF_A_SAMPLE = 12  # a float32 score and an int64 label
_MEMORY_FUNCTIONS = ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")
_MOST_RANKS_FOR_COPIES = 128  # with more, the ranks' manifests together are too large for one copy


def _need_accelerator(job: CheckedGroup) -> None:
    if job.device == CPU:
        raise Skipped("no accelerator")


def _need_collectives_on_accelerator(job: CheckedGroup) -> None:
    _need_accelerator(job)
    if GroupTransport(job.group).collective_device(any_on_accelerator=True) == CPU:
        raise Skipped("this backend's collectives run on the host")


def _ones(job: CheckedGroup, total_bytes: int) -> Tensor:
    """One rank's share of a state that has about this size over all ranks."""
    return torch.ones(total_bytes // 4 // job.world, device=job.device)


def thread_that_never_sets_its_device(job: CheckedGroup) -> None:
    _need_accelerator(job)
    with ThreadPoolExecutor() as threads:
        threads.submit(large_state, job).result()


class _CountedRows(Metric):
    rows: Any  # a list, until the sync joins it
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


def host_state_stays_on_the_host(job: CheckedGroup) -> None:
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


def few_copies_for_a_collection(job: CheckedGroup) -> None:
    _need_accelerator(job)
    if job.world > _MOST_RANKS_FOR_COPIES:
        raise Skipped(f"more than {_MOST_RANKS_FOR_COPIES} ranks")
    members: dict[str, Metric | MetricCollection] = {
        f"sum {index}": SumMetric(process_group=job.group) for index in range(20)
    }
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


def no_all_to_all_for_a_modest_state(job: CheckedGroup) -> None:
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
    expect(
        not any(collective.is_all_to_all for collective in collectives),
        "a few MiB of state took an all-to-all",
    )


def out_of_memory_fails_every_rank(job: CheckedGroup) -> None:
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


def buffers_wait_for_their_stream(job: CheckedGroup) -> None:
    """One rank starts each collective late. A rank that does not wait for its stream then runs ahead."""
    _need_collectives_on_accelerator(job)
    rows = _ones(job, 2 * _MIB)
    with configured(chunk_bytes=_MIB), recorded_collectives(delay=0.1 * (job.rank == 0)) as collectives:
        metricsync.all_cat(rows, job.group, dst=job.global_rank(0))
    expect(
        not any(collective.overlaps for collective in collectives),
        "a buffer was reused while it was being sent",
    )
    expect(collectives[-1].work.is_completed(), "the gather returned while it was still sending")


ACCELERATOR_CHECKS = [
    thread_that_never_sets_its_device,
    host_state_stays_on_the_host,
    few_copies_for_a_collection,
    no_all_to_all_for_a_modest_state,
    out_of_memory_fails_every_rank,
    buffers_wait_for_their_stream,
]


CHECKS = [*VALUE_CHECKS, *ACCELERATOR_CHECKS]
