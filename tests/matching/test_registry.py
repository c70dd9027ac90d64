"""How the registry counts the metrics of a family. No other rank is involved."""

from unittest import mock

from helpers import warned
from torchmetrics import SumMetric

from metricsync.matching import Identity, Nesting, Origin, TrackedMetric, registry
from metricsync.matching.registry import Registry

HERE = Origin(frames=("here",))


def new_metric():
    return TrackedMetric(SumMetric(), Nesting.FREE)


def added(metrics, updates=0):
    metric = new_metric()
    metrics.add(metric, HERE, (), "SumMetric")
    for _ in range(updates):
        metric.metric.update(1)
    return metric


def test_an_unpickled_metric_keeps_its_identity_unless_a_live_one_has_it():
    metrics, stored = Registry(), Identity(HERE, (), "SumMetric", ordinal=2)
    first, second = new_metric(), new_metric()
    assert metrics.add_unpickled(first, stored) and first.identity == stored
    assert not metrics.add_unpickled(second, stored)
    assert added(metrics).identity.ordinal == 3


def test_a_metric_that_is_given_a_name_leaves_its_family():
    metrics = Registry()
    metric = added(metrics)
    earlier = metric.identity
    metrics.add(metric, Origin(name="named"), (), "SumMetric")
    assert metrics.add_unpickled(new_metric(), earlier)


def test_a_family_warns_once_and_collects_garbage_only_when_in_doubt():
    metrics = Registry()
    with warned() as texts, mock.patch.object(registry.gc, "collect") as collect:
        first = added(metrics, updates=1)
        metrics.warn_if_identity_is_a_guess(first)
        assert not collect.called
        for metric in (first, added(metrics, updates=1)):
            metrics.warn_if_identity_is_a_guess(metric)
    assert len(texts) == collect.call_count == 1


def test_a_metric_that_outlives_a_cleared_registry_can_still_be_computed():
    metrics = Registry()
    first, _second = added(metrics, updates=1), added(metrics, updates=1)
    metrics.clear()
    with warned() as texts:
        metrics.warn_if_identity_is_a_guess(first)
    assert texts == []
