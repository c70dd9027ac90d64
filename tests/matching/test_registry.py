"""How the registry counts the metrics of a family. No other rank is involved."""

from torchmetrics import SumMetric

from metricsync.adapter.bound import BoundMetric, Nesting
from metricsync.matching import Identity, Origin
from metricsync.matching.registry import Registry

HERE = Origin(frames=("here",))


def new_metric():
    return BoundMetric(SumMetric(), Nesting.FREE)


def added(metrics, updates=0):
    metric = new_metric()
    metrics.add(metric, HERE, (), "SumMetric")
    for _ in range(updates):
        metric.metric.update(1)
    return metric


def test_an_unpickled_metric_keeps_its_identity_unless_a_live_one_has_it():
    metrics, stored = Registry(), Identity(HERE, (), "SumMetric", ordinal=2)
    first, second = new_metric(), new_metric()
    assert metrics.add_as(first, stored) and first.identity == stored
    assert not metrics.add_as(second, stored)
    assert added(metrics).identity.ordinal == 3


def test_a_metric_that_is_given_a_name_leaves_its_family():
    metrics = Registry()
    metric = added(metrics)
    earlier = metric.identity
    metrics.add(metric, Origin(name="named"), (), "SumMetric")
    assert metrics.add_as(new_metric(), earlier)
