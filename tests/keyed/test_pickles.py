"""Pickles that each release has written must open, give their values, and take further updates."""

import copy
import pickle
import pickletools
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import on_ranks, refusal, same
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from metricsync import ByKey, Resumable, Scalars, VersionError

REDUCTIONS = ("mean", "sum", "min", "max", "std")


def new_metrics():
    scores = MetricCollection({"accuracy": BinaryAccuracy(), "auroc": BinaryAUROC()})
    return {"log": Scalars(), "scores": ByKey(scores), "rows": ByKey(CatMetric())}


def feed(metrics, value, scores, labels):
    for reduce in REDUCTIONS:
        metrics["log"].update({reduce: value}, reduce=reduce)
    metrics["scores"].update(["de", "de", "fr", "fr"], torch.tensor(scores), torch.tensor(labels))
    metrics["rows"].update([("de", 1), ("fr", 2)], torch.tensor([value, 10.0 * value]))


def sample():
    """What each stored file holds: a batch that came from a checkpoint, and one that came from an update."""
    saved, metrics = new_metrics(), new_metrics()
    feed(saved, 1, [0.9, 0.2, 0.6, 0.7], [1, 0, 1, 0])
    Resumable(metrics).load_state_dict(Resumable(saved).state_dict())
    feed(metrics, 3, [0.4, 0.3, 0.8, 0.1], [1, 0, 1, 0])
    return metrics


def stored(name):
    return Path(__file__).with_name(name).read_bytes()


def names_in(data):
    """The classes and functions of ours that a pickle of protocol 2 names."""
    names = (name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL")
    return {name.replace(" ", ".") for name in names if name.startswith("metricsync.")}


def check(metrics, log, scores, rows):
    same({key: value.item() for key, value in metrics["log"].compute().items()}, dict(zip(REDUCTIONS, log)))
    for key, values in metrics["scores"].compute().items():
        same([values["accuracy"].item(), values["auroc"].item()], scores.pop(key), rtol=1e-6, atol=0)
    assert not scores
    assert {key: value.tolist() for key, value in metrics["rows"].compute().items()} == rows


def check_sample(metrics):
    scores = {"de": [0.75, 1.0], "fr": [0.75, 0.75]}
    check(metrics, [2.0, 4, 1.0, 3.0, 1.0], scores, {("de", 1): [1, 3], ("fr", 2): [10, 30]})


def check_sample_and_go_on(metrics):
    check_sample(metrics)
    feed(metrics, 5, [0.1, 0.95, 0.9, 0.05], [1, 0, 1, 0])
    scores = {"de": [3 / 6, 4 / 9], "fr": [5 / 6, 8 / 9]}
    check(
        metrics, [3.0, 9, 1.0, 5.0, (8 / 3) ** 0.5], scores, {("de", 1): [1, 3, 5], ("fr", 2): [10, 30, 50]}
    )


@pytest.mark.parametrize("name", ["keyed_format_1.pickle", "keyed_format_2.pickle"])
def test_a_stored_pickle_opens_and_goes_on(name):
    check_sample_and_go_on(pickle.loads(stored(name)))


def test_the_first_format_is_stored_with_every_class_that_it_can_name():
    assert names_in(stored("keyed_format_1.pickle")) >= {
        "metricsync.keyed.by_key.ByKey",
        "metricsync.keyed.by_key.Template",
        "metricsync.keyed.columns.Lists",
        "metricsync.keyed.columns.Slices",
        "metricsync.keyed.columns.SliceUnion",
        "metricsync.keyed.scalars.Scalars",
        "metricsync.keyed.scalars.TotalsUnion",
        "metricsync.state.compact.JoinedList",
        "metricsync.state.keyed.Keyed",
    }


PUBLIC_PATHS = {
    "metricsync.binding.restore",
    "metricsync.keyed.by_key.ByKey",
    "metricsync.keyed.scalars.Scalars",
    "metricsync.state.keyed.restore",
    "metricsync.sync_fn.dist_sync_fn",
}


@on_ranks()
def test_a_new_pickle_names_no_class_of_the_states():
    nested = ByKey(ByKey(Scalars()))
    nested.update("outer", "inner", {"x": 1.0})
    assert names_in(pickle.dumps([sample(), nested], 2)) == PUBLIC_PATHS
    with nested.sync_context():
        data = pickle.dumps(nested, 2)
    assert names_in(data) <= PUBLIC_PATHS
    opened = pickle.loads(data)
    opened.unsync()
    assert opened.compute() == {"outer": {"inner": {"x": 1}}}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(duplicate):
    metrics = sample()
    check_sample_and_go_on({name: duplicate(metric) for name, metric in metrics.items()})
    check_sample_and_go_on(metrics)


class Counting(ByKey):
    def __init__(self, label):
        super().__init__(SumMetric())
        self.labels, self.itself = [label], [self]
        self.add_state("batches", torch.tensor(0), "sum")

    def update(self, *args):
        super().update(*args)
        self.batches = self.batches + 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_subclass_keeps_its_attributes_and_merges_its_states(duplicate):
    original = Counting("words")
    original.update("en", 2.0)
    twin = duplicate(original)
    assert type(twin) is Counting and twin.labels == ["words"] and twin.itself[0] is twin
    twin.merge_state(original)
    assert twin.compute() == {"en": 4} and twin.batches == 2 and original.batches == 1


def test_a_newer_format_is_refused():
    with mock.patch("metricsync.state.keyed._PICKLE_FORMAT", 3):
        data = pickle.dumps(Scalars())
    assert "Upgrade metricsync" in refusal(VersionError, pickle.loads, data)
