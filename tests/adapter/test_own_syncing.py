"""Classes that do part of their own syncing count each item once."""

import copy
import pathlib
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import Holder, alone, exactly, on_ranks, ours, rank, refusal, warned
from torchmetrics import CatMetric, MaxMetric, Metric, MetricCollection, SumMetric

import metricsync


class Errors(Metric):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("errors", [], None)
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, error):
        self.errors.append(error)
        self.count += 1

    def compute(self):
        return list(self.errors), self.count.item()

    def everyones(self):
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, self.errors)
        return [error for part in parts for error in part]


class GathersAfterSuper(Errors):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)
        assert type(self) is GathersAfterSuper and not GathersAfterSuper.__subclasses__()
        self.errors = self.everyones()


class GathersBeforeSuper(Errors):
    def _sync_dist(self, dist_sync_fn, process_group=None):
        self.errors = self.everyones()
        Metric._sync_dist(self, dist_sync_fn, process_group)


class GathersInSync(Errors):
    def sync(self, *args, **kwargs):
        super().sync(*args, **kwargs)
        self.errors = self.everyones()


class GathersNothing(Errors):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)


class GathersInCompute(Errors):
    def compute(self):
        return self.everyones(), self.count.item()


class GathersElsewhere(Errors):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)
        self.gathered = self.everyones()


ITEMS = [[0.5, 1.5], [], [2.5]]
EXPECTED = [0.5, 1.5, 2.5], 3


def fed(metric):
    for item in ITEMS[rank()]:
        metric.update(item)
    return metric


@pytest.mark.parametrize(
    "cls", [Errors, GathersAfterSuper, GathersBeforeSuper, GathersInSync, GathersNothing]
)
@on_ranks(world=3)
def test_plain_items_count_once_whoever_gathers_them(cls):
    metric = fed(ours(cls))
    with warned() as texts:
        assert tuple(metric.compute()) == EXPECTED
    assert metric.errors == ITEMS[rank()] and not [text for text in texts if "local=" in text]


class SyncsAndGathersInCompute(GathersNothing, GathersInCompute):
    pass


@pytest.mark.parametrize("cls", [GathersInCompute, GathersElsewhere, SyncsAndGathersInCompute])
@on_ranks(world=3)
def test_where_we_cannot_tell_the_refusal_names_the_remedy(cls):
    metric = fed(ours(cls))
    for _ in range(2):  # the doubled value is not left in the cache
        assert "local=['errors']" in refusal(metricsync.StateError, metric.compute)
    assert metric.errors == ITEMS[rank()]
    value = metricsync.wrap(metric, local=["errors"]).compute()
    assert (metric.gathered if cls is GathersElsewhere else value[0]) == EXPECTED[0]


class HasAMember(Errors):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.member = SumMetric()

    def compute(self):
        return list(self.errors), self.member.compute()


@on_ranks(world=3)
def test_a_members_sync_and_a_gather_that_the_user_has_vouched_for_are_no_doubt():
    metric = fed(ours(HasAMember))
    metric.member.update(1)
    assert tuple(metric.compute()) == EXPECTED
    assert fed(metricsync.wrap(GathersInCompute(), local=[])).compute()[0] == 3 * EXPECTED[0]


@on_ranks(world=3)
def test_local_states_survive_copies_and_reach_later_members():
    metrics = metricsync.wrap(
        MetricCollection({"first": GathersInCompute()}, compute_groups=False), local="errors"
    )
    for made in (copy.deepcopy(metrics), pickle.loads(pickle.dumps(metrics)), metrics):
        made.add_metrics({"late": GathersInCompute()})
        assert [tuple(value) for value in fed(made).compute().values()] == [EXPECTED] * 2


@pytest.mark.parametrize("cls", [Errors, GathersNothing])
@on_ranks()
def test_items_that_cannot_be_sent_may_stay_local(cls):
    metric = ours(cls)
    metric.update(pathlib.Path("a.png"))
    assert "local=['errors']" in refusal(metricsync.StateError, metric.compute)
    assert tuple(metricsync.wrap(metric, local=["errors"]).compute()) == ([pathlib.Path("a.png")], 2)


def test_local_must_name_states():
    with pytest.raises(ValueError, match=r"\['eror'\].*\['count', 'errors'\]"):
        metricsync.wrap(Errors(), local=["eror"])
    with pytest.raises(TypeError, match="list of state names"):
        metricsync.wrap(Errors(), local=True)


class Buffered(MetricCollection):
    waiting = ()

    def compute(self):
        for value in self.waiting:
            self.update(value)
        self.waiting = ()
        return super().compute()


@pytest.mark.parametrize("together", [False, True])
@on_ranks()
def test_a_collections_own_compute_runs_before_its_members_are_read(together):
    metricsync.configure(timeout=5)
    metrics = metricsync.wrap(Buffered({"total": SumMetric(), "peak": MaxMetric()}, compute_groups=False))
    metrics.update(1.0)
    metrics.waiting = [9.0] * rank()
    assert (metricsync.compute(metrics) if together else metrics.compute()) == {"total": 11, "peak": 9}


class PassesSyncOn(Holder):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)


@pytest.mark.parametrize("cls", [Holder, PassesSyncOn])
@on_ranks()
def test_a_users_compute_sees_an_empty_cat_state_as_on_stock(cls):
    for group in (None, dist.new_subgroups(1)[0]):
        stock, metric = cls([], "cat", process_group=group), ours(cls, [], "cat", process_group=group)
        exactly(metric.compute(), stock.compute())
        assert metric.value == []
        exactly(metricsync.compute(metric), torch.empty(0))


@on_ranks()
def test_a_built_in_compute_sees_an_empty_cat_state_as_in_one_process():
    assert ours(CatMetric).compute() == [] == alone(CatMetric).compute()
