"""The merge rules, on real ranks."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from helpers import (
    Holder,
    alone,
    binary,
    exactly,
    feed,
    logged,
    on_ranks,
    ours,
    rank,
    refusal,
    same,
    synced_value,
    world,
)
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, MinMetric, SumMetric
from torchmetrics.classification import BinaryAUROC, BinaryROC, BinaryStatScores
from torchmetrics.regression import MeanSquaredError

import metricsync
from metricsync.testing import collectives_started


def test_the_registry_gives_kind_and_reduction():
    for default, reduction, kind in [
        (torch.zeros(2), "max", "SCALAR"),
        ([], "cat", "CAT"),
        ([], None, "LIST"),
    ]:
        expected = metricsync.SyncableState("value", metricsync.Kind[kind], reduction)
        assert metricsync.states(Holder(default, reduction)) == {"value": expected}
    with pytest.raises(TypeError, match="each member"):
        metricsync.states(MetricCollection([SumMetric()]))


def random_shards_in_random_orders():
    classes = [BinaryROC, BinaryAUROC, BinaryStatScores, BinaryStatScores, MeanSquaredError]
    metrics = {index: ours(cls) for index, cls in enumerate(classes)}  # keys tell the two of a class apart
    for seed in range(12):
        draw = random.Random(seed)
        metricsync.configure(chunk_bytes=draw.choice([30_000, None]))
        sizes = [[draw.choice([1, 7, 20_000]) for _ in range(draw.randint(not r, 2))] for r in range(world())]
        shards = [
            [binary(draw.randrange(999), size) for size in shard] for shard in draw.sample(sizes, world())
        ]
        references = [alone(cls) for cls in classes]
        for metric, reference in zip(metrics.values(), references):
            feed(metric, reference, shards)
        for index in random.Random(seed * 10 + rank()).sample(range(len(classes)), len(classes)):
            same(metrics[index].compute(), references[index].compute())
            metrics[index].reset()


@pytest.mark.parametrize(("size", "store"), [(2, "tcp"), (4, "tcp"), (3, "file")])
def test_random_shards_in_random_orders_equal_one_process(ranks, size, store):
    ranks.run(random_shards_in_random_orders, world=size, store=store)


def count_collectives(size):
    metricsync.configure(shard_above=math.inf)
    metrics = metricsync.wrap(MetricCollection([BinaryROC(), BinaryAUROC(), BinaryStatScores()]))
    metrics.add_metrics({"late": MeanSquaredError()})
    metrics.update(*binary(rank(), size + rank()))
    before = collectives_started()
    with logged(10) as lines:
        metrics.compute()
    assert len(lines) == 1 and all(word in lines[0] for word in ("BinaryROC", "'late'", "bytes", "ms"))
    return collectives_started() - before


@pytest.mark.parametrize(("size", "store", "count"), [(9, "tcp", 0), (99_999, "tcp", 1), (9, "file", 1)])
def test_a_collection_takes_one_exchange(ranks, size, store, count):
    assert ranks.run(count_collectives, size, store=store) == [count, count]


@on_ranks()
def test_state_that_metrics_share_is_sent_once():
    metricsync.configure(shard_above=math.inf)
    metrics = metricsync.wrap(MetricCollection([BinaryROC(), BinaryAUROC()]))
    metrics.update(*binary(rank(), 100_000))
    with logged(10) as lines:
        metrics.compute()
    assert "1000000 bytes" in lines[0]  # two ranks, a float and a narrowed label for each sample


@on_ranks(world=3)
def test_repeated_exchanges_follow_every_change():
    classes = [SumMetric, MinMetric, MaxMetric, MeanMetric]
    metrics = metricsync.wrap(MetricCollection([cls() for cls in classes]))
    reference = MetricCollection([alone(cls) for cls in classes])
    for epoch in range(9):
        idle = epoch == 5
        feed(
            metrics,
            reference,
            [[] if idle and r == 1 else [(torch.tensor([epoch - r, 2.0]),)] for r in range(3)],
        )
        same(metrics.compute(), reference.compute())
        if epoch > 2:
            metrics.reset()
            reference.reset()
    growing = ours(Holder, torch.tensor(0), "sum")
    for item in (1, 1, 1, torch.ones(2), torch.ones(2).double() if rank() else 1, 1):
        growing.update(item)
        exactly(synced_value(growing).double(), 3 * growing.value.double())


@on_ranks(world=3)
def test_all_ranks_get_the_same_bits():
    for size in (1, 100, 20_000):
        metric = ours(Holder, torch.zeros(size), "sum")
        for _ in range(3):
            metric.update(torch.randn(size, generator=torch.Generator().manual_seed(rank())) * 10 ** rank())
            totals = metricsync.all_gather(synced_value(metric))
            exactly(totals[1:], totals[:-1])


@on_ranks(world=3)
def test_ragged_lists_of_anything_keep_their_entries():
    items = [
        [torch.ones(2, 3), torch.ones(0, 3), torch.ones(1, 3)],
        [],
        [torch.tensor(1), {"name": "é", "mask": ((2, 2), b"\0x"), "box": torch.ones(4)}],
    ]
    metric = ours(Holder, [], None)
    for item in items[rank()]:
        metric.update(item)
    merged = synced_value(metric)
    assert repr(merged) == repr(items[0] + items[2])
    tensors = [merged[0], merged[2], merged[3], merged[4]["box"], *metric.value[:1]]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


@on_ranks()
def test_cat_states():
    metric = ours(Holder, [], "cat")
    exactly(synced_value(metric), torch.empty(0))
    assert metric.value == []
    for item in [torch.tensor(1), torch.tensor([2, 3])] if rank() else [torch.tensor([]), torch.tensor(0.5)]:
        metric.update(item)
    exactly(synced_value(metric), torch.tensor([0.5, 1, 2, 3]))
    names = ours(Holder, [], "cat")
    names.update(f"rank {rank()}")
    assert synced_value(names) == ["rank 0", "rank 1"]


@on_ranks(world=3)
def test_an_idle_rank_guesses_nothing():
    grown = ours(Holder, torch.tensor(0), "sum")
    if rank() == 1:
        grown.update(torch.ones(3).double())
    exactly(synced_value(grown), torch.ones(3).double())
    for reduction, expected in [
        (None, [0.0, 1, 2]),
        ("mean", 1.5),
        ("min", 1.0),
        (lambda x: x.flip(0), [2.0, 1, 0]),
    ]:
        holder = ours(Holder, torch.tensor(0.0), reduction)
        if rank():
            holder.update(rank())
        exactly(synced_value(holder), torch.tensor(expected))


@on_ranks()
def test_loaded_state_is_not_idle():
    metric = ours(SumMetric)
    metric.load_state_dict({"sum_value": torch.tensor(5.0)})
    exactly(metric.compute(), torch.tensor(10.0))


@pytest.mark.parametrize("size", [2, 20_000])
@on_ranks()
def test_integer_sums_keep_their_dtype_until_it_overflows(size):
    for dtype, value, wider in [(torch.int32, 7, torch.int32), (torch.int16, 30_000, torch.int64)]:
        metric = ours(Holder, torch.zeros(size, dtype=dtype), "sum")
        metric.update(value)
        exactly(synced_value(metric), torch.full((size,), 2 * value, dtype=wider))


@on_ranks(world=3)
def test_large_sums_mix_sparse_and_dense_ranks():
    parts = [torch.zeros(300, 500, dtype=torch.int64) for _ in range(3)]
    parts[0][7, 7], parts[1][:], parts[2][-1, -1] = -(2**40), 255, 255
    parts[2][::3] = 1
    for chosen in (parts, [parts[1], parts[1], parts[2]], [parts[2], parts[0], parts[2]]):
        metric = ours(Holder, torch.zeros_like(parts[0]), "sum")
        metric.update(chosen[rank()])
        exactly(synced_value(metric), sum(chosen))


@on_ranks()
def test_a_mean_of_means_is_refused_if_the_ranks_took_different_numbers_of_steps():
    agreed, uneven = ours(Holder, torch.tensor(7), "mean"), ours(Holder, torch.tensor(0.0), "mean")
    for _ in range(1 + rank()):
        agreed.update(0)
        uneven.update(1)
    exactly(synced_value(agreed), torch.tensor(7))
    message = refusal(metricsync.MismatchError, uneven.compute)
    assert (
        "'value' of Holder" in message and "rank 1: 2 updates" in message and "a sum and a count" in message
    )
    assert uneven.value == 1 + rank()


@pytest.mark.parametrize(
    ("size", "dtype"), [(1, torch.int64), (3, torch.float32), (20_000, torch.int32), (2**18, torch.float32)]
)
@on_ranks(world=3)
def test_a_sum_counts_its_default_once(size, dtype):
    default = (torch.arange(size) % 3 + 1).to(dtype)
    metric, reference = (make(Holder, default.clone(), "sum") for make in (ours, alone))
    for shards in ([[], [], []], [[(5,)], [], []], [[(5,)], [], [(7,)]], *[[[(1,)]] * 3] * 4):
        feed(metric, reference, shards)
        exactly(metric.compute(), reference.compute())


@pytest.mark.parametrize("size", [1, 2])
def test_with_no_sample_on_any_rank_compute_does_what_it_does_in_one_process(ranks, size):
    ranks.run(compute_without_samples, world=size)


def compute_without_samples():
    def outcome(metric):
        try:
            return repr(metric.compute())
        except Exception as error:
            return repr(error)

    for cls, *args in [(BinaryAUROC,), (BinaryROC,), (CatMetric,), (Holder, torch.zeros(2), None)]:
        assert outcome(ours(cls, *args)) == outcome(alone(cls, *args))


@on_ranks()
def test_own_part_keeps_its_graph():
    for cls, weight in [(SumMetric, 1.0), (CatMetric, 1.0), (MeanMetric, 0.25)]:
        values = torch.ones(2, requires_grad=True)
        ours(cls, dist_sync_on_step=True)(values).sum().backward()
        exactly(values.grad, torch.full((2,), weight))


@on_ranks(world=4)
def test_subgroups_and_mesh_dimensions():
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    replicas, shards, everyone = (
        ours(SumMetric, process_group=g) for g in (mesh["dp"], mesh.get_group("tp"), None)
    )
    for metric in (replicas, shards, everyone):
        metric.update(10 ** rank())
    found = metricsync.compute({"dp": replicas, "tp": shards, "all": everyone})
    assert [int(value) for value in found.values()] == [
        101 * 10 ** (rank() % 2),
        11 * 100 ** (rank() // 2),
        1111,
    ]
    assert list(metricsync.ShardSampler(range(4), group=mesh["dp"])) == [
        2 * (rank() // 2),
        2 * (rank() // 2) + 1,
    ]
    others = dist.new_group([0, 1])
    if rank() > 1:
        with pytest.raises(ValueError, match="not in the group"):
            metricsync.all_gather(1, others)


@on_ranks(world=1)
def test_one_rank_gives_the_local_value():
    metric, anything = ours(Holder, [], "cat"), object()
    metric.update(torch.ones(2))
    exactly(synced_value(metric), torch.ones(2))
    metric = ours(Holder, [], None)
    metric.update(anything)
    assert synced_value(metric) == [anything]


@on_ranks()
def test_inference_mode():
    with torch.inference_mode():
        metrics = metricsync.wrap(MetricCollection([CatMetric(), SumMetric()]))
        metrics.update(torch.ones(50_000))
        exactly(metrics.compute(), {"CatMetric": torch.ones(100_000), "SumMetric": torch.tensor(1e5)})
