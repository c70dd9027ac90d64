"""How an exchange chooses between shards and a gather, and that every way of asking works with both."""

import functools
import math

import torch
import torch.distributed as dist
from helpers import alone, binary, feed, logged, on_ranks, ours, rank, refusal, same
from torchmetrics import MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision
from torchmetrics.regression import SpearmanCorrCoef

import metricsync


def fed(cls=BinaryAUROC, sizes=(40, 0, 9), **options):
    metric, reference = ours(cls, **options), alone(cls)
    feed(metric, reference, [[binary(owner, size)] if size else [] for owner, size in enumerate(sizes)])
    return metric, reference.compute()


def path_of(compute, expected):
    with logged(10) as lines:
        same(compute(), expected)
    return lines[-1].partition(" ms. ")[2]


@on_ranks(world=3)
def test_the_total_size_and_the_most_reluctant_rank_decide():
    total = 49 * 12
    for limits, words in [
        ([total - 1] * 3, "Computed in shards"),
        (
            [total] * 3,
            "Gathered, because its states are no larger",
        ),  # rank 0 has left its states out at first
        ([0, math.inf, 0], "Gathered, because its states are no larger"),
        ([None] * 3, "Gathered, because its states are no larger"),
    ]:
        metricsync.configure(shard_above=limits[rank()])
        metric, expected = fed()
        assert path_of(metric.compute, expected).startswith(words)


class Overriding(BinaryAUROC):
    def compute(self):
        return super().compute() + 1


@on_ranks(world=3)
def test_what_is_not_known_to_be_safe_is_gathered():
    metricsync.configure(shard_above=0)
    metric, expected = fed(Overriding)
    assert "overrides compute" in path_of(metric.compute, expected)

    (_, expected), patched = fed(), BinaryAUROC()
    stock_compute = patched.compute
    patched.compute = functools.wraps(stock_compute)(lambda: stock_compute() + 1)
    feed(metricsync.wrap(patched), alone(BinaryAUROC), [[binary(0, 40)], [], [binary(2, 9)]])
    assert "its own sync or compute" in path_of(patched.compute, expected + 1)

    metric, expected = fed()
    metric.max_fpr = 1.0 if rank() == 1 else None
    assert path_of(metric.compute, expected).startswith("Gathered")

    def both(**options):
        return MetricCollection([BinaryAUROC(**options), Overriding(**options)])

    metrics, expected = fed(both, sizes=(40, 5, 9))
    assert "needs them whole: BinaryAUROC" in path_of(metricsync.wrap(metrics).compute, expected)


@on_ranks(world=3)
def test_every_way_of_asking_works_in_shards():
    metricsync.configure(shard_above=0, timeout=10)
    (auroc, area), (precision, average), total = fed(), fed(BinaryAveragePrecision), ours(SumMetric)
    total.update(1)
    pairs = [(auroc, area), (total, torch.tensor(3.0)), (precision, average)]
    with logged(10) as lines:
        for metric, expected in pairs[rank() :] + pairs[: rank()]:
            same(metric.compute(), expected)
    assert "Computed in shards" in "".join(lines)

    with metricsync.synced(auroc):
        if rank() == 2:
            same(auroc.compute(), area)
        with auroc.sync_context():
            assert len(auroc.preds) == 49
    same(metricsync.compute(auroc, dst=1), area if rank() == 1 else None)

    group = dist.new_group([0, 2])
    if rank() != 1:
        metric, expected = fed(process_group=group)
        assert "in shards" in path_of(metric.compute, expected)


@on_ranks(world=3)
def test_a_loan_of_a_value_cannot_serve_sync():
    metricsync.configure(shard_above=0)
    (auroc, _), total = fed(sizes=(9, 9, 9)), ours(SumMetric)
    total.update(1)
    if rank():
        auroc.compute()
        total.compute()
    else:
        total.compute()
        assert "shard_above=math.inf" in refusal(metricsync.OrderError, auroc.sync)


@on_ranks()
def test_spearman_on_tied_data_is_scipys_on_the_gathering_path_too():
    from scipy.stats import spearmanr

    metricsync.configure(shard_above=math.inf)
    x, noise = torch.randint(5, (2, 600_000), generator=torch.Generator().manual_seed(0)).float()
    for metric in (ours(SpearmanCorrCoef), metricsync.wrap(SpearmanCorrCoef()).clone()):
        metric.update(x.chunk(2)[rank()], (x + noise).chunk(2)[rank()])
        same(metric.compute(), torch.tensor(spearmanr(x, x + noise).statistic).float())
