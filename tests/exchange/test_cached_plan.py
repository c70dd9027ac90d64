"""A compute that has a cached plan is right, whatever has changed since the plan was made."""

import contextlib
import gc
import math
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import Holder, alone, exactly, group_works, logged, on_ranks, ours, rank, refusal, same, world
from torchmetrics import MaxMetric, MeanMetric, SumMetric

import metricsync
from metricsync.comm import channel_for
from metricsync.exchange import staging


def with_plan(metric, value=1.0):
    """The metric after enough epochs for its next to use a cached plan, which this checks."""
    for _ in range(6):
        metric.update(value)
        with mock.patch.object(staging, "pack", wraps=staging.pack) as spy:
            metric.compute()
        metric.reset()
    assert spy.call_count == 0
    return metric


@on_ranks(world=3)
def test_seeded_epochs_with_idle_ranks_and_swapped_orders():
    rng, classes = random.Random(0), (SumMetric, MeanMetric, MaxMetric)
    metrics = [with_plan(ours(cls)) for cls in classes]
    for _ in range(60):
        references = [alone(cls) for cls in classes]
        idle, reverses = rng.randrange(4 * world()), rng.randrange(4 * world())
        for owner in set(range(world())) - {idle}:
            value = rng.uniform(-9, 9)
            for metric in references + metrics * (owner == rank()):
                metric.update(value)
        for metric, reference in list(zip(metrics, references))[:: -1 if reverses == rank() else 1]:
            same(metric.compute(), reference.compute())
        for metric in metrics:
            metric.reset()


class Shaped(Holder):
    def __init__(self, shape_result, **kwargs):
        super().__init__(torch.zeros(1), "sum", **kwargs)
        self.shape_result = shape_result

    def compute(self):
        return self.shape_result(self.value)


@on_ranks()
def test_results_are_squeezed_copied_and_cached_as_in_stock():
    for shape_result in (lambda x: x, lambda x: x.item(), lambda x: {"a": [x, x.repeat(2)], "b": (x, 7)}):
        metric, stock = with_plan(ours(Shaped, shape_result)), Shaped(shape_result)
        metric.update(rank() + 1)
        stock.update(rank() + 1)
        value = metric.compute()
        exactly(value, stock.compute())
        assert metric.value.tolist() == [rank() + 1]
        assert rank() == 1 or metric.compute() is value
    kept = torch.ones(2)
    metric = with_plan(ours(Shaped, lambda _: kept))
    metric.update(1)
    metric.compute().zero_()
    assert kept.tolist() == [1, 1]


@on_ranks()
def test_a_compute_that_raises_or_resets():
    metric = with_plan(ours(Shaped, lambda x: x))
    metric.update(1)
    metric.shape_result = lambda _: {}["missing"]
    refusal(KeyError, metric.compute)
    assert metric.value == 1
    metric = with_plan(ours(Shaped, lambda x: x))
    metric.update(1)
    metric.shape_result = lambda x: metric.reset() or x
    assert metric.compute() == 2 and metric.value == 0


@on_ranks()
def test_a_state_that_changes_on_one_rank():
    metric = with_plan(ours(Holder, torch.tensor(0), "sum"), 1)
    metric.update(0.5 if rank() else 1)
    exactly(metric.compute(), torch.tensor(1.5))
    metric.reset()
    metric.update(torch.ones(3, dtype=torch.long) if rank() else 1)
    assert "shape (3,)" in refusal(metricsync.MismatchError, metric.compute)
    metric = with_plan(ours(Holder, torch.tensor(0.0), "sum"))
    source = torch.ones((), requires_grad=rank() == 1)
    metric.update(0.0)
    metric.value = metric.value + source
    assert metric.compute() == 2 and metric.compute().requires_grad == (rank() == 1)


@on_ranks()
def test_a_metric_that_changes():
    metric = with_plan(ours(Holder, torch.tensor(0.0), "sum"))
    metric.add_state("value", torch.tensor(0.0), "max")
    metric.update(rank() + 1)
    assert metric.compute() == 2
    for name, value in (
        ("sync_context", lambda **_: contextlib.nullcontext()),
        ("dist_sync_fn", lambda tensor, group: [tensor]),
        ("distributed_available_fn", lambda: False),
        ("process_group", dist.new_subgroups(1)[0]),
    ):
        metric = with_plan(ours(SumMetric))
        setattr(metric, name, value)
        metric.update(1)
        assert metric.compute() == 1


@on_ranks()
def test_a_reset_on_one_rank_is_refused():
    metric = with_plan(ours(SumMetric))
    for _ in range(4):
        metric.update(1)
        metric.compute()
    if rank():
        metric.reset()
    metric.update(1)
    assert "reset on rank 1" in refusal(metricsync.MismatchError, metric.compute)


@on_ranks()
def test_a_rank_that_times_out_and_goes_on_pairs_with_no_earlier_epoch():
    metric, other = with_plan(ours(SumMetric)), ours(SumMetric)
    metric.update(1)
    if rank() == 0:
        metricsync.configure(timeout=0.2)
        assert "asked for SumMetric" in refusal(metricsync.SyncTimeoutError, metric.compute)
        metricsync.configure(timeout=None)
        metric.reset()
        metric.update(10)
    group_works()
    other.update(1)
    assert other.compute() == 2
    assert "different epochs" in refusal(metricsync.MismatchError, metric.compute)


@on_ranks()
def test_a_log_shows_every_exchange():
    metric = with_plan(ours(SumMetric))
    metric.update(1)
    with logged(10) as exchanges:
        assert metric.compute() == 2 and len(exchanges) == 1


@pytest.mark.parametrize(
    "values", [(2**62, 2**62), (3e38, 3e38), (math.inf, -math.inf), (math.nan, 1.0), (2**53, 1), (0.1, 0.2)]
)
@on_ranks()
def test_numbers_at_the_edge_add_up_as_in_torch(values):
    tensors = torch.tensor(values)
    metric = with_plan(ours(Holder, torch.zeros_like(tensors[0]), "sum"), 1)
    metric.update(tensors[rank()])
    exactly(metric.compute(), tensors.sum())


@on_ranks()
def test_one_tensor_under_two_rules():
    metric = ours(Holder, torch.tensor(0.0), "sum")
    metric.add_state("peak", torch.tensor(0.0), "max")
    metric.update(rank() + 1)
    metric.peak = metric.value
    with metric.sync_context():
        assert (metric.value, metric.peak) == (3, 2)


@on_ranks()
def test_a_plan_keeps_neither_its_metric_nor_a_destroyed_group():
    dropped = weakref.ref(with_plan(ours(SumMetric)))
    group = dist.new_group()
    metric, channel = with_plan(ours(SumMetric, process_group=group)), weakref.ref(channel_for(group))
    metric.process_group = None
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert dropped() is None and channel() is None
