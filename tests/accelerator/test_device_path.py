"""States on an accelerator, and a group with NCCL's rules. Both are stand-ins, so this needs no GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import (
    Holder,
    alone,
    binary,
    exactly,
    feed,
    on_ranks,
    ours,
    rank,
    refusal,
    same,
    synced_value,
    world,
)
from standin_backend import ABORT_SIGNS, BOUND_NAME, join
from standin_device import map_tensors, needs_support, runtime
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC, MulticlassConfusionMatrix
from torchmetrics.regression import SpearmanCorrCoef
from torchmetrics.retrieval import RetrievalMAP

import metricsync
from metricsync.compat import torch_names

pytestmark = needs_support

KIB, MIB = 2**10, 2**20


def moved(value, device):
    return map_tensors(lambda tensor: tensor.to(device), value)


def assert_equal(found, expected, compare=same):
    assert map_tensors(lambda one: one.device, found) == map_tensors(lambda one: one.device, expected)
    compare(moved(found, "cpu"), moved(expected, "cpu"))


def floats(seed, size):
    return torch.rand(size, generator=torch.Generator().manual_seed(seed))


def compare_epochs(device, group, cls, options, make_batch, compare=same, epochs=(0, 1, 2)):
    """Epoch 1 may use the plan of epoch 0. In epoch 2, rank 0 is idle."""
    metric = ours(cls, process_group=group, **options).to(device)
    reference = alone(cls, **options).to(device)
    for epoch in epochs:
        shards = [[moved(make_batch(10 * epoch + owner), device)] for owner in range(world())]
        feed(metric, reference, [[], *shards[1:]] if epoch == 2 else shards)
        assert_equal(metric.compute(), reference.compute(), compare)
        metric.reset()
        reference.reset()


CASES = {
    "counters": (BinaryAccuracy, {}, lambda seed: binary(seed, 9)),
    "few rows": (BinaryROC, {}, lambda seed: binary(seed, 5 + seed)),
    "many rows": (CatMetric, {}, lambda seed: [floats(seed, 50_000 + seed)]),
    "rows on the host": (CatMetric, {"compute_on_cpu": True}, lambda seed: [floats(seed, 50_000)]),
    "sparse matrix": (
        MulticlassConfusionMatrix,
        {"num_classes": 300},
        lambda seed: (300 * floats(seed, (2, 50))).long().unbind(),
    ),
}


@on_ranks(world=3)
def test_values_and_devices_equal_one_process():
    device, group = join()
    for case in CASES.values():
        compare_epochs(device, group, *case)


@on_ranks()
def test_device_states_on_a_gloo_group():
    compare_epochs(*join("gloo"), *CASES["many rows"])


@pytest.mark.parametrize("cls", [BinaryAUROC, RetrievalMAP, SpearmanCorrCoef])
@on_ranks()
def test_a_sharded_compute_equals_one_process(cls):
    def make_batch(seed):
        scores, labels = binary(seed, 40 + seed)
        if cls is RetrievalMAP:
            return scores, labels, torch.arange(len(scores)) % 3
        return scores, labels.float() if cls is SpearmanCorrCoef else labels

    device, group = join(current=7)
    metricsync.configure(shard_above=0)
    compare_epochs(device, group, cls, {}, make_batch, epochs=(1, 2))
    assert "all_to_all" in group.started and not group.overlaps


@pytest.mark.parametrize(("limit", "route"), [(2**20, "all_to_all"), (2**22, "all_gather")])
@on_ranks(world=3)
def test_a_large_float_sum_has_the_bits_of_one_process(limit, route):
    device, group = join()
    metricsync.configure(chunk_bytes=512 * KIB)
    options = {"default": torch.zeros(2**18 + 1), "reduction": "sum"}
    with mock.patch("metricsync.comm.collectives._ACCELERATOR_ALL_TO_ALL_BYTES", limit):
        compare_epochs(device, group, Holder, options, lambda seed: [floats(seed, 2**18 + 1)], exactly)
    assert set(group.started) == {route}


@on_ranks(world=3)
def test_gathered_tensors_return_to_their_kind_of_device():
    device, group = join()
    for size in (2, 50_000):
        parts = [
            {"device": floats(owner, size * owner).to(device), "host": torch.arange(owner, dtype=torch.int16)}
            for owner in range(world())
        ]
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        assert_equal(metricsync.all_gather(parts[rank()], group), parts, exactly)
        assert_equal(metricsync.all_cat(parts[rank()], group), joined, exactly)
        assert_equal(metricsync.all_cat(parts[rank()], group, device="cpu"), moved(joined, "cpu"), exactly)


@on_ranks(world=3)
def test_gradients_return_to_their_rank_and_device():
    device, group = join()
    for home in (device, "cpu"):
        own = torch.ones(rank(), device=home, requires_grad=True)
        weights = torch.arange(3.0, device=home)
        (metricsync.all_cat(own, group, sync_grads=True) * weights).sum().backward()
        assert_equal(own.grad, world() * weights.split([0, 1, 2])[rank()], exactly)


@on_ranks()
def test_a_program_that_never_sets_its_device():
    device, group = join(current=0)
    compare_epochs(device, group, *CASES["many rows"])
    device, group = join(current=0)
    assert metricsync.all_cat(torch.ones(100_000, device=device), group).device == device
    device, group = join(current=0)
    compare_epochs(device, group, *CASES["rows on the host"])


@on_ranks()
def test_a_worker_thread_that_never_sets_its_device():
    with ThreadPoolExecutor() as threads:
        threads.submit(compare_epochs, *join(), *CASES["many rows"]).result()


class CountedRows(Holder):
    def __init__(self, **options):
        super().__init__([], "cat", **options)
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, rows):
        super().update(rows)
        self.count += len(rows)

    def compute(self):
        return self.value, self.count


@on_ranks(world=3)
def test_host_state_beside_a_device_counter_stays_on_the_host():
    device, group = join()
    metricsync.configure(chunk_bytes=MIB)
    metric = ours(CountedRows, process_group=group, compute_on_cpu=True).to(device)
    metric.update(floats(rank(), MIB).to(device))
    runtime.reset_peak_memory_stats(device)
    before, found = runtime.allocated, metric.compute()
    assert runtime.peak - before <= 2 * MIB
    rows = torch.cat([floats(owner, MIB) for owner in range(world())])
    assert_equal(found, (rows, torch.tensor(len(rows), device=device)), exactly)


@pytest.mark.parametrize("with_rows", [False, True])
@on_ranks(world=3)
def test_a_collection_makes_one_copy_each_way(with_rows):
    device, group = join()
    members = {f"sum {index}": SumMetric(process_group=group) for index in range(10)}
    members |= {"rows": CatMetric(process_group=group)} if with_rows else {}
    metrics = metricsync.wrap(MetricCollection(members, compute_groups=False).to(device))
    for _ in range(2):
        metrics.update(torch.ones(2, device=device))
        runtime.copies.clear()
        values = metrics.compute()
        assert runtime.copies == {"cpu": 1, device.type: 1}
        assert values["sum 7"].item() == 2 * world()
        metrics.reset()


@pytest.mark.parametrize("dst", [None, 1])
@on_ranks(world=3)
def test_a_modest_skewed_state_opens_no_all_to_all(dst):
    device, group = join()
    metric, rows = ours(CatMetric, process_group=group).to(device), floats(0, 250_000).to(device)
    if rank() == 0:
        metric.update(rows)
    found = metricsync.compute(metric, dst=dst)
    assert group.started == ["all_gather"]
    if dst in (None, rank()):
        assert_equal(found, rows, exactly)


@on_ranks(world=3)
def test_a_rank_waits_for_its_stream_after_each_collective():
    device, group = join(current=7)
    metricsync.configure(chunk_bytes=256 * KIB)
    metricsync.all_cat(torch.ones(100_000, device=device), group, dst=0)
    assert len(group.started) > 1 and not group.overlaps and not runtime.current_stream(device).running


@pytest.mark.parametrize("sign", ABORT_SIGNS)
@on_ranks()
def test_an_aborted_collective_is_an_error_and_loses_no_state(sign):
    device, group = join()
    metric = ours(CatMetric, process_group=group).to(device)
    with mock.patch.object(torch_names, "HAS_WORK_RESULTS", sign != "next collective"):
        metric.update(rows := torch.ones(100_000, device=device))
        assert len(metric.compute()) == 200_000
        metric.update(rows)
        group.abort_sign = sign
        assert "A collective failed" in refusal(metricsync.TransportError, metric.compute)
    assert_equal(torch.cat(metric.value), rows.repeat(2))


@on_ranks()
def test_a_group_that_is_bound_to_a_device_runs_its_collectives_there():
    """The states are on another device, or on the host, and the thread's current device is a third."""
    device, group = join(BOUND_NAME, current=7)
    for home in (device, "cpu"):
        compare_epochs(home, group, *CASES["many rows"])
    assert group.started


@contextlib.contextmanager
def free_memory(size):
    runtime.limit = runtime.allocated + size
    try:
        yield
    finally:
        runtime.limit = float("inf")


def metric_sync(default, reduction, item):
    def prepare(device, group):
        metric = ours(Holder, default, reduction, process_group=group).to(device)
        metric.update(item.to(device))
        return lambda: synced_value(metric)  # the memory that `compute` itself takes is the class's affair

    return prepare


def gather_from_rank_0(size):
    def prepare(device, group):
        rows = torch.ones(0 if rank() else size, device=device)
        return lambda: metricsync.all_cat(rows, group)

    return prepare


SYNCS = {
    "scalar": metric_sync(torch.tensor(0.0), "sum", torch.tensor(1.0)),
    "small rows": metric_sync([], "cat", torch.ones(8000)),
    "large rows": metric_sync([], "cat", torch.ones(150_000)),
    "float sum": metric_sync(torch.zeros(2**18), "sum", torch.ones(2**18)),
    "half sum": metric_sync(torch.zeros(2**20).half(), "sum", torch.ones(2**20).half()),
    "skewed gather": gather_from_rank_0(63_000),
}


@pytest.mark.parametrize(("name", "chunk_bytes"), [*((name, None) for name in SYNCS), ("half sum", MIB)])
@on_ranks(world=3)
def test_a_rank_out_of_device_memory_fails_every_rank(name, chunk_bytes):
    """Raises the limit until the sync fits. Each failure must leave the states and the group fit for that."""
    device, group = join()
    metricsync.configure(chunk_bytes=chunk_bytes)
    expected, sync = SYNCS[name](device, group)(), SYNCS[name](device, group)
    for room in (0, 4, 8, 16, *range(100 * KIB, 32 * MIB, 300 * KIB)):
        try:
            with free_memory(room if rank() == 1 else float("inf")):
                found = sync()
            break
        except metricsync.TransportError as error:
            assert "rank 1" in str(error) and "stand-in is out of memory" in str(error)
    assert room > 0 and metricsync.all_gather(room) == [room] * world()
    assert_equal(found, expected, exactly)
