"""`wrap(group=)`, `install()`, and what torch may hand to a metric."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import Holder, exactly, logged, on_ranks, ours, rank, refusal, same_error, synced_value, warned
from torch.distributed.device_mesh import init_device_mesh
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.wrappers import MetricTracker, Running

import metricsync


@on_ranks(world=4)
def test_one_group_for_a_module_its_later_members_and_its_copies():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    metrics = metricsync.wrap(
        MetricCollection({"early": SumMetric()}, compute_groups=False), group=mesh["dp"]
    )
    tracker = metricsync.wrap(MetricTracker(SumMetric(), maximize=True), group=mesh["dp"])
    tracker.increment()
    tracker.update(10 ** rank())
    expected = 101 * 10 ** (rank() % 2)
    assert tracker.compute() == expected
    for made in (metrics.clone(), metricsync.wrap(metrics)):
        made.add_metrics({"late": SumMetric()})
        made.update(10 ** rank())
        assert made.compute() == {"early": expected, "late": expected}


@on_ranks(world=4)
def test_dst_outside_a_subgroup_leaves_that_subgroup_out():
    mean = ours(MeanMetric, process_group=init_device_mesh("cpu", (2, 2)).get_group(0))
    mean.update(float(rank()))
    assert metricsync.compute(mean, dst=0) == (1 if rank() == 0 else None)


@on_ranks()
def test_install_binds_what_a_library_builds_until_it_is_undone():
    before, constructor = SumMetric(), Metric.__init__
    with metricsync.install():
        metricsync.install().uninstall()  # the outer one goes on
        small = SumMetric()
        big = before.clone()
        collection = MetricCollection([SumMetric(), CatMetric()])
    assert Metric.__init__ is constructor and SumMetric().dist_sync_fn is before.dist_sync_fn is None
    small.update(1)
    big.update(100)
    assert sorted(metric.compute() for metric in [small, big][:: -1 if rank() else 1]) == [2, 200]
    collection.update(1.0)
    with logged(10) as exchanges:
        assert collection.compute()["SumMetric"] == 2
    assert len(exchanges) == 1


@pytest.mark.parametrize("how", ["load_state_dict", "merge_state"])
@on_ranks()
def test_one_rank_may_roll_back(how):
    total = ours(SumMetric, compute_with_cache=False)
    if not hasattr(total, how):
        return
    total.persistent(True)
    total.update(1)
    total.compute()
    saved = copy.deepcopy(total.state_dict())
    if rank():
        total.update(1000)
        total.reset()
        getattr(total, how)(dict(saved))
    total.update(1)
    assert total.compute() == 4


@on_ranks()
def test_loading_other_states_hides_no_reset():
    total = ours(SumMetric)
    total.update(1)
    total.compute()
    if rank():
        total.reset()
        total.load_state_dict({})
    total.update(1)
    assert "reset on rank 1" in refusal(metricsync.MismatchError, total.compute)


@on_ranks()
def test_a_copied_window_that_is_exact_does_not_warn():
    original = Running(ours(SumMetric), window=2)
    for window in (original.clone(), pickle.loads(pickle.dumps(original))):
        window.update(torch.tensor(1.0))
        with warned() as texts:
            assert window.compute() == 2
        assert texts == []


@on_ranks()
def test_results_of_functional_collectives_are_plain_tensors():
    from torch.distributed._functional_collectives import all_reduce

    def pending(size):
        return all_reduce(torch.ones(size), "sum", dist.group.WORLD)

    for default, reduction, size, expected in [
        ([], "cat", 3, torch.full((6,), 2.0)),
        ([], None, 3, [torch.full((3,), 2.0)] * 2),
        (torch.zeros(3), "sum", 3, torch.full((3,), 4.0)),
        (torch.zeros(2**18), "sum", 2**18, torch.full((2**18,), 4.0)),
    ]:
        metric = ours(Holder, default, reduction)
        metric.value = [pending(size)] if isinstance(default, list) else pending(size)
        exactly(synced_value(metric), expected)
    exactly(metricsync.all_cat(pending(1)), torch.full((2,), 2.0))


@pytest.mark.parametrize("size", [1, 2])
def test_a_dtensor_state_stays_as_it_is_on_one_rank_and_is_named_on_more(ranks, size):
    pytest.importorskip("torch.distributed.tensor._api")
    ranks.run(dtensor_state, world=size)


def dtensor_state():
    from torch.distributed.tensor import distribute_tensor

    metric = ours(Holder, torch.zeros(2), "sum")
    metric.update(0)
    metric.value = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (dist.get_world_size(),)))
    if dist.get_world_size() == 1:
        exactly(metric.compute().to_local(), torch.ones(2))
    else:
        assert ".full_tensor()" in refusal(metricsync.StateError, metric.compute)


def empty_dict_on_one_rank():
    assert metricsync.compute({}) == {}
    return refusal(metricsync.OrderError, metricsync.compute, {} if rank() else {"total": SumMetric()})


def test_an_empty_dict_on_one_rank_is_named(ranks):
    same_error(ranks, empty_dict_on_one_rank, words=["rank 1: no metric at all", "'total'", "same keys"])


class WrittenInPython(dist.ProcessGroup):
    """It has no collective that we use."""

    def getBackendName(self):
        return "python"


@on_ranks()
def test_a_process_group_written_in_python():
    message = refusal(metricsync.TransportError, metricsync.all_gather, 1, WrittenInPython(rank(), 2))
    assert "WrittenInPython" in message and "new_group" in message
    dist.Backend.register_backend(
        "python", lambda _, me, size, __: WrittenInPython(me, size), devices=["cpu"]
    )
    group = dist.new_group(backend="python")
    total = ours(SumMetric, process_group=group)
    total.update(1)
    assert total.compute() == 2
    message = refusal(metricsync.TransportError, metricsync.all_cat, torch.ones(10**5), group)
    assert "A collective failed while syncing all_cat" in message
