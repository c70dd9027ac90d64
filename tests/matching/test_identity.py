"""A metric is known by the key that it is kept under. And names leave nothing behind."""

import collections
import dataclasses
import enum
import gc
import types
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import on_ranks, ours, rank, refusal, same_error
from torchmetrics import Metric, MetricCollection, SumMetric
from torchmetrics.wrappers import MetricTracker

import metricsync
from metricsync.matching import identity, registry
from metricsync.search import key_text

VALUES = {"small": 1, "big": 100}
TOTALS = {"small": 2, "big": 200}


def in_my_order(items=VALUES):
    return list(items)[:: -1 if rank() else 1]


class Terms(Metric):
    """It keeps its member in a plain list."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.terms = [SumMetric()]

    def update(self, value):
        self.terms[0].update(value)

    def compute(self):
        return self.terms[0].compute()


@dataclasses.dataclass(slots=True)
class Slots:
    total: Metric


def installed():
    with metricsync.install():
        return SumMetric()


def in_a_module():
    module = torch.nn.Module()
    module.total = SumMetric()
    return metricsync.wrap(module)


# How to make what is kept under a key, and how to get the metric out of it.
HOLDERS = {
    "kwarg": (lambda: ours(SumMetric), lambda item: item),
    "install": (installed, lambda item: item),
    "dict": (lambda: {"total": ours(SumMetric)}, lambda item: item["total"]),
    "list": (lambda: [ours(SumMetric) for _ in range(2)], lambda item: item[1]),
    "object": (lambda: types.SimpleNamespace(total=ours(SumMetric)), lambda item: item.total),
    "slots": (lambda: Slots(ours(SumMetric)), lambda item: item.total),
    "collection": (
        lambda: metricsync.wrap(MetricCollection({"total": SumMetric()})),
        lambda item: item["total"],
    ),
    "module": (in_a_module, lambda item: item.total),
    "ModuleList": (lambda: torch.nn.ModuleList(ours(SumMetric) for _ in range(2)), lambda item: item[1]),
    "plain member": (lambda: ours(Terms), lambda item: item),
}


@pytest.mark.parametrize("name", HOLDERS)
@on_ranks()
def test_a_dict_built_in_each_ranks_order(name):
    metricsync.configure(timeout=10)
    make, metric_in = HOLDERS[name]
    # A list under a key has no keys of its own, so its metrics must be computed in one order.
    any_order = sorted(VALUES) if name == "list" else in_my_order()
    for is_lazy, reading_order in ((False, sorted(VALUES)), (False, any_order), (True, any_order)):
        items = collections.defaultdict(make, {} if is_lazy else {key: make() for key in in_my_order()})
        for key in in_my_order():
            metric_in(items[key]).update(VALUES[key])
        assert {key: metric_in(items[key]).compute() for key in reading_order} == TOTALS


@on_ranks()
def test_equal_keys_need_one_round_and_one_search():
    template = ours(SumMetric)
    totals = {np.int64(key) if rank() else key: template.clone() for key in in_my_order([1, 100])}
    with mock.patch.object(identity, "_search_heap", wraps=identity._search_heap) as search:
        for step in range(1, 4):
            with mock.patch("metricsync.exchange.flow.negotiate") as negotiate:
                for key in sorted(totals):
                    totals[key].update(float(key))
                    assert totals[key].compute() == 2 * step * key
            assert not negotiate.called and search.called == (step == 1)
            search.reset_mock()


@on_ranks()
def test_keys_that_come_on_different_lines_or_on_one_rank_first():
    totals = collections.defaultdict(lambda: ours(SumMetric))
    first, second = in_my_order()
    totals[first].update(VALUES[first])
    totals[second].update(VALUES[second])
    assert {key: totals[key].compute() for key in sorted(totals)} == TOTALS
    late = collections.defaultdict(lambda: metricsync.wrap(SumMetric()))
    for key in ["big"] if rank() else VALUES:
        late[key].update(VALUES[key])
    assert late["big"].compute() == 200


@on_ranks()
def test_equal_keys_in_two_dicts_and_further_containers_mix_nothing():
    stages = {scale: {key: ours(SumMetric) for key in in_my_order()} for scale in in_my_order((1, 1000))}
    _latest = {"latest": stages[1][in_my_order()[0]]}
    _on_rank_zero = rank() or {f"log/{key}": metric for key, metric in stages[1000].items()}
    for scale, totals in stages.items():
        for key, value in VALUES.items():
            totals[key].update(scale * value)
    for scale, totals in stages.items():
        assert {key: totals[key].compute() / scale for key in totals} == TOTALS


@on_ranks()
def test_a_position_in_a_module_list_does_not_stand_in_for_a_key():
    totals = {key: ours(SumMetric) for key in in_my_order()}
    to_move_them = torch.nn.ModuleList(totals.values())
    for key, value in VALUES.items():
        totals[key].update(value)
    assert "name=" in refusal(metricsync.OrderError, to_move_them[0].compute)
    assert {key: totals[key].compute() for key in sorted(VALUES)} == TOTALS


@on_ranks()
def test_members_under_one_key_go_by_their_positions():
    pairs = {key: torch.nn.ModuleList(ours(SumMetric) for _ in range(2)) for key in in_my_order()}
    for total, value in zip(pairs["big"], VALUES.values()):
        total.update(value)
    assert in_my_order(total.compute() for total in in_my_order(pairs["big"])) == [2, 200]


@on_ranks()
def test_holders_in_a_cycle_and_a_tuple_that_is_still_being_filled():
    def make():
        return ours(SumMetric)

    owner, _elsewhere = types.SimpleNamespace(), make()
    owner.meters = {key: types.SimpleNamespace(owner=owner, total=make()) for key in in_my_order(range(60))}
    for key, meter in owner.meters.items():
        meter.total.update(key)
    assert [owner.meters[key].total.compute() for key in range(3)] == [0, 2, 4]
    made = (make() for _ in range(3))
    assert len(tuple(total for total in made if total.update(1) or total.compute() == 2)) == 3


def keys_that_differ(holder):
    totals = {key: ours(SumMetric) for key in ("1", "7" if rank() else "3")}
    if holder == "collection":
        totals = metricsync.wrap(MetricCollection(totals, compute_groups=False))
    for total in totals.values():
        total.update(1)
    read = totals.compute if holder == "collection" else lambda: [one.compute() for one in totals.values()]
    return refusal(metricsync.OrderError, read)


@pytest.mark.parametrize("holder", ["dict", "collection"])
def test_keys_that_differ_by_rank_are_refused_by_name(ranks, holder):
    same_error(ranks, keys_that_differ, holder, words=["'3'", "'7'", "has no such metric"])


@pytest.mark.parametrize("is_wrapped", [False, True])
@on_ranks()
def test_members_in_a_plain_list_are_bound(is_wrapped):
    metricsync.configure(timeout=10)
    owners = {key: metricsync.wrap(Terms()) if is_wrapped else ours(Terms) for key in VALUES}
    for step in range(1, 3):
        for key, value in VALUES.items():
            owners[key].update(value)
        assert {key: owners[key].compute() / step for key in in_my_order()} == TOTALS
    for step in range(3):  # an owner's cached value must not keep its members away
        if rank() or not step:
            owners["small"].update(1)
        assert owners["small"].compute() == 6 + step


@on_ranks()
def test_module_keys_names_trackers_and_rebuilding():
    template = metricsync.wrap(torch.nn.ModuleDict({"base": SumMetric()}))["base"]
    keyed, named = torch.nn.ModuleDict(), {}
    tracker = metricsync.wrap(MetricTracker(SumMetric(), maximize=True))
    for key in in_my_order():
        keyed[key], named[key] = template.clone(), metricsync.wrap(SumMetric(), name=key)
        tracker.increment()
        for metric in (keyed[key], named[key], tracker):
            metric.update(VALUES[key])
    for metrics in (keyed, named):
        assert {key: metric.compute() for key, metric in metrics.items()} == TOTALS
    assert tracker.compute_all().tolist() == [101, 101]
    for _ in range(3):
        for value in (1000, 1):  # the first is dropped without a compute
            rebuilt = ours(SumMetric)
            rebuilt.update(value)
        assert rebuilt.compute() == 2


class Split(str, enum.Enum):
    TRAIN = "train"


def test_keys_have_equal_text_if_and_only_if_they_are_equal():
    samples = [
        1,
        True,
        1.0,
        np.int8(1),
        "1",
        np.str_("1"),
        1.5,
        np.float32(1.5),
        None,
        "None",
        "train",
        Split.TRAIN,
    ]
    samples += [
        (1, "a"),
        (np.int64(1), "a"),
        ("1", "a"),
        "a.b",
        frozenset("ab"),
        frozenset("ba"),
        b"a",
        torch.int8,
    ]
    for one in samples:
        for other in samples:
            assert (key_text(one) == key_text(other)) == (other in {one}), (one, other)
    assert key_text(object()) is key_text((1, torch.nn.ReLU())) is None


def test_names_leave_nothing_behind():
    def families_after(names):
        for name in names:
            metricsync.wrap(SumMetric(), name=f"step {name}")
        gc.collect()
        return sum(type(found) is registry._Family for found in gc.get_objects())

    assert families_after(range(50)) >= families_after(range(50, 150))
