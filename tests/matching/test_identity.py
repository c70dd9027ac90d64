"""Where identity is a guess, metricsync says so. And names leave nothing behind."""

import collections
import gc

import pytest
import torch
from helpers import on_ranks, ours, rank, warned
from torchmetrics import SumMetric
from torchmetrics.wrappers import MetricTracker

import metricsync
from metricsync.matching import CreationRun

SEEN = [("small", 1), ("big", 100)]


def guesses(texts):
    return sum("name=" in text for text in texts)


@pytest.mark.parametrize("cloned", [False, True])
@pytest.mark.parametrize("read_at_once", [False, True])
@on_ranks()
def test_look_alikes_made_on_demand_warn_once(cloned, read_at_once):
    template = ours(SumMetric)
    totals = collections.defaultdict(template.clone if cloned else lambda: ours(SumMetric))
    with warned() as texts:
        for _ in range(2):
            for key, value in SEEN[:: -1 if rank() else 1]:
                totals[key].update(value)
                if read_at_once:
                    totals[key].compute()
        for total in totals.values():
            total.compute()
    assert guesses(texts) == 1


@on_ranks()
def test_keys_names_trackers_and_rebuilding_need_no_guess():
    template = metricsync.wrap(torch.nn.ModuleDict({"base": SumMetric()}))["base"]
    keyed, named = torch.nn.ModuleDict(), {}
    tracker = metricsync.wrap(MetricTracker(SumMetric(), maximize=True))
    with warned() as texts:
        for key, value in SEEN[:: -1 if rank() else 1]:
            keyed[key], named[key] = template.clone(), metricsync.wrap(SumMetric(), name=key)
            tracker.increment()
            for metric in (keyed[key], named[key], tracker):
                metric.update(value)
        for metrics in (keyed, named):
            assert {key: metric.compute() for key, metric in metrics.items()} == {"small": 2, "big": 200}
        tracker.compute_all()
        for _ in range(3):
            for value in (1000, 1):  # the first is dropped without a compute
                rebuilt = ours(SumMetric)
                rebuilt.update(value)
            assert rebuilt.compute() == 2
    assert guesses(texts) == 0


def test_names_leave_nothing_behind():
    def runs_after(names):
        for name in names:
            metricsync.wrap(SumMetric(), name=f"step {name}")
        gc.collect()
        return sum(type(found) is CreationRun for found in gc.get_objects())

    assert runs_after(range(50)) >= runs_after(range(50, 150))
