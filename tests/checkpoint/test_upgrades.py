"""Checkpoints open after an upgrade of metricsync or of torchmetrics, and keys never swap states."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from format_1_layout import Model
from helpers import binary, refusal, same, warned
from torch import nn
from torchmetrics import CatMetric, MetricCollection, SumMetric, wrappers
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from metricsync import ByKey, MismatchError, Resumable, Scalars, StateError
from metricsync.checkpoint import StagedLoad


def stored(name):
    return torch.load(Path(__file__).with_name(name), weights_only=True)


def check_format_1(model):
    assert [metric.compute() for metric in model.saved()] == [2 * number for number in range(1, 14)]


def test_format_1_opens_whole_and_what_it_missed_starts_empty():
    model = Model().feed()
    with warned() as texts:
        Resumable(model).load_state_dict(stored("checkpoint_format_1_paths.pt"))
    check_format_1(model)
    assert [metric.sum_value for metric in model.missed()] == [0, 0]
    assert "'by_class.0', 'by_class.1' by their positions" in texts[0]
    assert "'slotted.total'" in texts[1] and "'losses.terms.0'" in texts[1]


@pytest.mark.filterwarnings("ignore:The checkpoint is from a release")
def test_format_1_opens_in_stages():
    model, load = Model(), StagedLoad(stored("checkpoint_format_1_paths.pt"))
    late = vars(model).pop("by_name")
    load.load_into({"": model})
    assert len(load.unclaimed()) == len(late)
    model.by_name = late
    load.load_into({"": model})
    check_format_1(model)
    assert not load.unclaimed() and len(load.unsaved({"": model})) == len(model.missed())


def test_format_1_still_refuses_a_metric_that_it_would_have_saved():
    model = Model()
    model.by_name["new"] = SumMetric()
    load = Resumable(model).load_state_dict
    assert "lacks SumMetric 'by_name.new'" in refusal(
        MismatchError, load, stored("checkpoint_format_1_paths.pt")
    )


def keyed_sample_metrics():
    sliced = ByKey(MetricCollection([BinaryAUROC(), BinaryAccuracy()]))
    return {"log": Scalars(), "sliced": sliced, "rows": ByKey(CatMetric())}


def feed_keyed_sample(metrics):
    for reduce in ("mean", "sum", "min", "max", "std"):
        metrics["log"].update({reduce: torch.tensor([1, 3])}, reduce=reduce)
    metrics["sliced"].update([("en", 1), ("fr", 2)] * 10, *binary(0, 20))
    metrics["rows"].update([1, 2, 1], torch.tensor([1.0, 2.0, 3.0]))
    return metrics


def test_the_stored_sample_of_format_2_loads():
    loaded, expected = keyed_sample_metrics(), feed_keyed_sample(keyed_sample_metrics())
    Resumable(loaded).load_state_dict(stored("checkpoint_format_2.pt"))
    for name, metric in loaded.items():
        same(metric.compute(), expected[name].compute())


class Tracked(nn.Module):
    def __init__(self, make_keys, order):
        super().__init__()
        self.layers = nn.ModuleList([nn.ReLU(), nn.ReLU()])
        self.keys = make_keys(self)
        self.totals = {self.keys[index]: SumMetric() for index in order}


@pytest.mark.parametrize(
    "make_keys", [lambda _: list(np.arange(2)), lambda _: [1, "1"], lambda model: list(model.layers)]
)
def test_a_dict_that_is_filled_in_another_order_keeps_each_keys_state(make_keys):
    before, after = Tracked(make_keys, [0, 1]), Tracked(make_keys, [1, 0])
    for key, value in zip(before.keys, (1, 100)):
        before.totals[key].update(value)
    Resumable(after).load_state_dict(Resumable(before).state_dict())
    assert [after.totals[key].compute() for key in after.keys] == [1, 100]


def test_keys_without_lasting_names_are_refused_unless_there_is_only_one():
    def objects(_):
        return [object(), object()]

    assert "'totals.<?>' apart" in refusal(StateError, Resumable(Tracked(objects, [0, 1])).state_dict)
    before, after = Tracked(objects, [0]), Tracked(objects, [0])
    before.totals[before.keys[0]].update(3)
    Resumable(after).load_state_dict(state := Resumable(before).state_dict())
    assert after.totals[after.keys[0]].compute() == 3
    assert "apart" in refusal(StateError, Resumable(Tracked(objects, [1, 0])).load_state_dict, state)


class MinMaxMetric(wrappers.MinMaxMetric):
    """As torchmetrics has it after 1.9."""

    def __init__(self, base_metric):
        super().__init__(base_metric)
        self.add_state("min_val", torch.tensor(math.inf), "min", persistent=True)
        self.add_state("max_val", torch.tensor(-math.inf), "max", persistent=True)


@pytest.mark.parametrize("saver", [wrappers.MinMaxMetric, MinMaxMetric])
@pytest.mark.parametrize("loader", [wrappers.MinMaxMetric, MinMaxMetric])
def test_extremes_survive_becoming_states_and_back(saver, loader):
    before, after = saver(SumMetric()), loader(SumMetric())
    for value in (5, -4, 2):
        before.update(value)
        before.compute()
    Resumable(after).load_state_dict(Resumable(before).state_dict())
    assert after.compute() == {"raw": 3, "min": 1, "max": 5}
