"""A filler step leaves no trace in any bound metric."""

import threading

import pytest
import torch
from helpers import binary, on_ranks, ours, rank, same
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import CatMetric, MeanSquaredError, MetricCollection, SumMetric, wrappers
from torchmetrics.classification import BinaryAccuracy

import metricsync
from metricsync import uncounted

BUILDS = {
    "metric": BinaryAccuracy,
    "collection": lambda: MetricCollection({"low": BinaryAccuracy(0.2), "high": BinaryAccuracy(0.8)}),
    "window": lambda: wrappers.Running(BinaryAccuracy(), window=2),
    "extremes": lambda: wrappers.MinMaxMetric(BinaryAccuracy()),
}


@pytest.mark.parametrize("name", BUILDS)
def test_updates_and_forwards_are_left_out(name):
    metric, reference = metricsync.wrap(BUILDS[name]()), BUILDS[name]()
    for seed in range(2):
        with uncounted():
            metric.update(*binary(9, 20))
            value = metric(*binary(8, 20))
        same(value, BUILDS[name]()(*binary(8, 20))) if not seed else None
        metric.update(*binary(seed, 20))
        reference.update(*binary(seed, 20))
    same(metric.compute(), reference.compute())


def test_metrics_made_in_the_step_and_other_threads():
    template = ours(CatMetric)
    with uncounted():
        made = [ours(CatMetric), template.clone(), metricsync.wrap(CatMetric())]
        for metric in made:
            metric.update(7.0)
        thread = threading.Thread(target=template.update, args=(1.0,))
        thread.start()
        thread.join()
    for metric in made:
        metric(1.0)
    assert [metric.compute().tolist() for metric in (*made, template)] == [1.0] * 4


@on_ranks()
def test_a_sync_inside_the_step_sees_no_filler():
    on_step, total = ours(SumMetric, dist_sync_on_step=True), ours(SumMetric)
    with uncounted(rank() == 1):
        total.update(1 + 99 * rank())
        assert (on_step(1.0 + 99 * rank()), total.compute()) == (1, 1)
    assert on_step.compute() == 1


class CountsRows(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.updated, self.called = SumMetric(), SumMetric()

    def forward(self, batch):
        self.updated.update(batch)
        return self.called(batch)


@on_ranks()
def test_a_model_that_updates_its_own_metrics_counts_no_filler():
    data, model = torch.arange(1.0, 18), metricsync.wrap(CountsRows())
    for batch, real in metricsync.lockstep(DataLoader(data, 8, sampler=DistributedSampler(data))):
        with uncounted(not real):
            assert model(batch) == batch.sum()
    assert model.updated.compute() == model.called.compute() == data.sum()


def test_a_compiled_model_counts_no_filler():
    model = metricsync.wrap(CountsRows())
    compiled = torch.compile(model, backend="eager")
    for real in (True, False, True, False):
        with uncounted(not real):
            assert compiled(torch.ones(2)) == 2
    assert model.updated.compute() == model.called.compute() == 4


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers may not trace stock's forward whole")
def test_a_model_that_is_compiled_as_one_graph_takes_a_filler():
    error = ours(MeanSquaredError)
    compiled = torch.compile(lambda batch: error(batch, 0 * batch), backend="eager", fullgraph=True)
    for value, real in ((1.0, True), (9.0, False), (3.0, True), (9.0, False)):
        with uncounted(not real):
            assert compiled(torch.full((2,), value)) == value**2
    assert error.compute() == 5


def test_an_inner_block_does_not_switch_off_an_outer_one_and_an_error_ends_both():
    total = ours(SumMetric)
    with pytest.raises(ZeroDivisionError), uncounted(torch.tensor(True)), uncounted(False):
        total.update(5)
        total.update(1 / 0)
    total.update(1)
    assert total.compute() == 1


def test_a_metric_is_not_taken_for_the_condition():
    with pytest.raises(TypeError, match="got a SumMetric"), uncounted(SumMetric()):
        pass


@pytest.mark.parametrize("count_local", [False, True])
def test_a_metric_that_does_not_sync_counts_only_on_request(count_local):
    local, synced = metricsync.wrap(SumMetric(sync_on_compute=False)), ours(SumMetric)
    with uncounted(count_local=count_local):
        made = [local, local.clone(), synced]
        for metric in made:
            metric.update(1)
    assert [metric.sum_value for metric in made] == [count_local, count_local, 0]
