"""Float sums add in rank order, so their bits do not depend on the route that they take."""

import functools
from unittest import mock

import pytest
import torch
from helpers import Holder, exactly, on_ranks, ours, rank, synced_value, world
from torchmetrics import CatMetric, MetricCollection

import metricsync
from metricsync.comm import messages
from metricsync.state import Sum


def part(owner, size, dtype):
    draws = torch.randn(size, generator=torch.Generator().manual_seed(owner), dtype=torch.float64)
    return (draws * 7.0 ** (owner % 3)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@on_ranks(world=4)
def test_every_route_gives_the_same_bits(dtype):
    wide = torch.promote_types(dtype, torch.float32)
    for size, sliced_from, chunk in [
        (1, 9, None),
        (50, 99, None),
        (20_000, 10**6, None),
        (3, 1, None),
        (1001, 1, 999),
    ]:
        for idle, company in [(None, False), (None, False), (None, True), (0, False)]:
            metricsync.configure(chunk_bytes=chunk)
            metrics = MetricCollection({"sum": Holder(torch.zeros(size, dtype=dtype), "sum")})
            metrics.add_metrics({"rows": CatMetric()} if company else {})
            if rank() != idle:
                metrics["sum"].update(part(rank(), size, dtype))
            parts = [part(owner, size, dtype).to(wide) for owner in range(world()) if owner != idle]
            with mock.patch.object(Sum, "SLICED_ELEMENTS", sliced_from):
                found = metricsync.wrap(metrics).compute()["sum"]
            exactly(found, functools.reduce(torch.add, parts).to(dtype).squeeze())


@on_ranks(world=3)
def test_half_precision_is_rounded_once_where_chunks_are_gathered():
    parts = [part(owner, 1001, torch.bfloat16) for owner in range(world())]
    metric = ours(Holder, torch.zeros_like(parts[0]), "sum")
    metric.update(parts[rank()])
    with (
        mock.patch.object(Sum, "SLICED_ELEMENTS", 1),
        mock.patch.object(messages, "is_all_to_all_worthwhile", return_value=False) as is_worthwhile,
    ):
        exactly(metric.compute(), functools.reduce(torch.add, [one.float() for one in parts]).bfloat16())
    assert is_worthwhile.called


@on_ranks(world=3)
def test_a_sliced_sum_with_mixed_dtypes_no_data_a_graph_or_a_dst():
    shape = 2**9, 2**9 + 1
    metric = ours(
        Holder, torch.zeros(shape, dtype=[torch.int32, torch.float32, torch.float64][rank()]), "sum"
    )
    metric.update(rank() + 1)
    exactly(metricsync.compute(metric, dst=1), torch.full(shape, 6.0).double() if rank() == 1 else None)
    with torch.inference_mode(), metricsync.synced(metric):
        for _ in range(2):
            exactly(synced_value(metric).add_(1), torch.full(shape, 7.0).double())
    exactly(synced_value(ours(Holder, torch.ones(shape), "sum")), torch.ones(shape))

    source, metric = torch.ones(shape[::-1], requires_grad=True), ours(Holder, torch.zeros(shape), "sum")
    metric.update(0)
    metric.value = source.t()
    total = metric.compute()
    total.sum().backward()
    exactly([total.detach(), source.grad], [torch.full(shape, 3.0), torch.ones_like(source)])


def allocated_for_a_sum():
    metric = ours(Holder, torch.zeros(2**20), "sum")
    metric.update(1)
    with mock.patch.object(messages, "allocate", wraps=messages.allocate) as allocate:
        assert synced_value(metric)[-1] == world()
    return sum(call.args[0][0] for call in allocate.call_args_list)


def test_a_large_sum_takes_twice_its_size_on_any_number_of_ranks(ranks):
    assert ranks.run(allocated_for_a_sum, world=2)[0] == ranks.run(allocated_for_a_sum, world=4)[0] == 2**21
