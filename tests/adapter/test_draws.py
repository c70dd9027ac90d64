"""Metrics that draw random numbers, on ranks whose seeds differ or are the same."""

import copy
import pickle

import pytest
import torch
from helpers import alone, binary, exactly, on_ranks, ours, rank, same, world
from torch import nn
from torchmetrics import MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.image.inception import InceptionScore
from torchmetrics.image.kid import KernelInceptionDistance
from torchmetrics.wrappers import BootStrapper

import metricsync

ROWS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
SCORES = (torch.arange(400) >= 200).float()  # the standard error of their mean is 0.025


class OwnScore(InceptionScore):
    pass


def drawing_metric(kind, build, rows):
    if kind == "kid":
        metric = build(KernelInceptionDistance, nn.Identity(), subsets=5, subset_size=10)
        metric.update(rows, real=True)
        metric.update(rows * 2 + 0.5, real=False)
    else:
        metric = build(InceptionScore if kind == "score" else OwnScore, nn.Identity(), splits=4)
        metric.update(rows)
    return metric


def in_a_collection(metric):
    collection = MetricCollection({"a": metric, "b": copy.deepcopy(metric)}, compute_groups=False)
    return metricsync.wrap(collection).compute()["a"]


WAYS = {
    "compute": lambda metric: metric.compute(),
    "collection": in_a_collection,
    "async": lambda metric: metricsync.async_compute(metric).result(),
}


@pytest.mark.parametrize(
    ("kind", "way"), [("kid", way) for way in WAYS] + [("score", "compute"), ("own", "compute")]
)
@on_ranks(world=3)
def test_every_rank_gets_the_first_ranks_value(kind, way):
    metric, reference = drawing_metric(kind, ours, ROWS.chunk(3)[rank()]), drawing_metric(kind, alone, ROWS)
    torch.manual_seed(0)
    expected = reference.compute()
    torch.manual_seed(rank())
    same(WAYS[way](metric), expected)


@on_ranks()
def test_a_compute_leaves_each_ranks_generator_where_stock_does():
    def next_draw(metric):
        torch.manual_seed(rank())
        metric.compute()
        return torch.rand(3)

    metric = drawing_metric("kid", ours, ROWS.chunk(2)[rank()])
    exactly(next_draw(metric), next_draw(drawing_metric("kid", alone, ROWS)))
    assert vars(metric).keys() == vars(drawing_metric("kid", ours, ROWS)).keys()


class OwnCompute(BootStrapper):
    def compute(self):
        return super().compute()


BOOTSTRAPS = {
    "a subclass whose replicas sync one by one": lambda: metricsync.wrap(OwnCompute(MeanMetric(), 100)),
    "wrapped": lambda: metricsync.wrap(BootStrapper(MeanMetric(), 100)),
    "multinomial": lambda: metricsync.wrap(BootStrapper(MeanMetric(), 100, sampling_strategy="multinomial")),
    "only the member is given our function": lambda: BootStrapper(ours(MeanMetric), 100),
    "unpickled": lambda: pickle.loads(pickle.dumps(metricsync.wrap(BootStrapper(MeanMetric(), 100)))),
}


@pytest.mark.parametrize("kind", BOOTSTRAPS)
@on_ranks(world=4)
def test_a_bootstrap_on_ranks_that_share_a_seed_gives_the_true_error(kind):
    bootstrap = BOOTSTRAPS[kind]()
    torch.manual_seed(0)
    bootstrap.update(SCORES[rank() :: world()])
    same(bootstrap.compute()["std"], torch.tensor(0.025), rtol=0.25, atol=0)


@on_ranks()
def test_a_bootstrap_leaves_its_replicas_and_the_generator_as_stock_does():
    def run(bootstrap):
        torch.manual_seed(0)
        bootstrap.update(SCORES)
        first = torch.stack([member.weight for member in bootstrap.metrics])
        bootstrap.update(SCORES)
        return first, torch.stack([member.weight for member in bootstrap.metrics]) - first, torch.rand(3)

    first, second, _ = stock = run(BootStrapper(MeanMetric()))
    assert not first.equal(second)
    exactly(run(metricsync.wrap(BootStrapper(MeanMetric()))), stock)
    for cls in (BootStrapper, OwnCompute):
        exactly(run(metricsync.wrap(cls(MeanMetric(sync_on_compute=False)))), stock)

    reordered, _, next_draw = result = run(metricsync.wrap(OwnCompute(MeanMetric())))
    exactly(run(metricsync.wrap(OwnCompute(MeanMetric()))), result)
    exactly(next_draw, stock[2])
    assert reordered.equal(first) == (rank() == 0)


@on_ranks(world=4)
def test_a_bootstrap_with_a_shared_seed_keeps_its_value_in_the_background_and_in_a_checkpoint():
    bootstrap, resumed = (metricsync.wrap(BootStrapper(MeanMetric(), 100, raw=True)) for _ in range(2))
    torch.manual_seed(0)
    bootstrap.update(SCORES[rank() :: world()])
    metricsync.Resumable(resumed).load_state_dict(metricsync.Resumable(bootstrap).state_dict())
    same(resumed.compute(), bootstrap.compute())
    same(metricsync.async_compute(bootstrap).result(), bootstrap.compute())


@on_ranks()
def test_replicas_that_drew_no_row_with_a_shared_seed_still_change_places():
    stepwise, at_once = (metricsync.wrap(BootStrapper(SumMetric(), 16, raw=True)) for _ in range(2))
    for bootstrap in (stepwise, at_once):
        torch.manual_seed(0)
        bootstrap.update(torch.ones(9))
        if bootstrap is stepwise:
            bootstrap.compute()
        bootstrap.update(torch.ones(1))
    exactly(stepwise.compute(), at_once.compute())


class SeededScore(InceptionScore):
    def compute(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return super().compute()


@on_ranks()
def test_a_compute_that_seeds_itself_keeps_its_value():
    def fed(build, rows):
        metric = build(SeededScore, nn.Identity(), splits=4)
        metric.update(rows)
        return metric

    for seed in (0, rank(), 7):  # the program's own may be the same as the metric's
        torch.manual_seed(seed)
        torch.rand(1)
        same(fed(ours, ROWS.chunk(2)[rank()]).compute(), fed(alone, ROWS).compute())


REPLICAS = {"sums": MeanMetric, "shards": BinaryAUROC}


@pytest.mark.parametrize(("kind", "way"), [("sums", "async"), ("sums", "compute"), ("shards", "compute")])
@on_ranks(world=4)
def test_a_bootstrap_on_ranks_whose_seeds_differ_keeps_stocks_value(kind, way):
    metricsync.configure(shard_above=0)
    bootstrap = metricsync.wrap(BootStrapper(REPLICAS[kind](), 5, raw=True))
    reference = BootStrapper(alone(REPLICAS[kind]), 5, raw=True)
    for epoch in range(2):
        for owner in range(3):  # the last rank is idle
            for metric in (reference, bootstrap) if owner == rank() else (reference,):
                torch.manual_seed(2**64 - 1 - owner - 10 * epoch)
                metric.update(*binary(owner, 50))
        torch.manual_seed(0)
        same(WAYS[way](bootstrap), reference.compute())
        bootstrap.reset()
        reference.reset()


@on_ranks(world=4)
def test_a_bootstrap_by_key_on_ranks_that_share_a_seed_gives_the_true_error():
    sliced = metricsync.ByKey(BootStrapper(MeanMetric(), 100))
    torch.manual_seed(0)
    sliced.update("all", SCORES[rank() :: world()])
    same(sliced.compute()["all"]["std"], torch.tensor(0.025), rtol=0.25, atol=0)
