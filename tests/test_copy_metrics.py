"""`copy_metrics` copies the way to each metric, and leaves the rest to its caller."""

import collections
import types

import torch
from torch import nn
from torchmetrics import CatMetric, MetricCollection, SumMetric

import metricsync
from metricsync.adapter import bound_of
from metricsync.search import copy_metrics, metrics_in

Pair = collections.namedtuple("Pair", "first second")


class Nest(SumMetric):
    def __init__(self):
        super().__init__()
        self.network, self.rows = nn.Linear(1, 1), CatMetric()
        self.plain = collections.defaultdict(list, pair=Pair(self.rows, collections.deque([SumMetric()])))
        self.record = types.SimpleNamespace(collection=MetricCollection([SumMetric()]), parent=self)
        self.options, self.method = {"sizes": [1]}, self.rows.reset.__func__.__get__(self.rows)


def test_every_metric_is_copied_unbound_and_what_was_shared_stays_shared():
    nest = metricsync.wrap(Nest())
    duplicate, modules = copy_metrics(nest)
    originals, copies = metrics_in(nest), metrics_in(duplicate)
    assert len(copies) == len(originals) == 4 and not set(map(id, copies)) & set(map(id, originals))
    assert bound_of(nest) and not any(map(bound_of, copies)) and modules[-1][1] is duplicate
    assert duplicate.plain["pair"].first is duplicate.rows is duplicate.method.__self__
    assert duplicate.record.parent is duplicate and duplicate.plain.default_factory is list
    assert duplicate.network is nest.network and duplicate.sum_value is nest.sum_value
    duplicate.options["sizes"].append(2)
    assert nest.options == {"sizes": [1]}


def test_leaves_come_with_their_owner_and_a_list_of_tensors_is_one_leaf():
    nest, owners = Nest(), {}
    nest.rows.update(torch.ones(1))

    def note(value, owner):
        owners[id(value[0] if isinstance(value, list) else value)] = owner
        return "items" if isinstance(value, list) else value

    assert copy_metrics(nest, note)[0].rows.value == "items"
    assert owners[id(nest.network)] is nest and owners[id(nest.rows.value[0])] is nest.rows


def test_outside_the_modules_whatever_holds_no_metric_is_left_as_it_is():
    checkpoint = {"weights": {"layer": [torch.ones(1)]}, "options": {"score": SumMetric()}}
    duplicate, _ = copy_metrics(checkpoint)
    assert duplicate["weights"] is checkpoint["weights"]
    assert duplicate["options"]["score"] is not checkpoint["options"]["score"]
