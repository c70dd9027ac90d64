"""Ranks that ask in different orders: the right value, or one refusal on every rank."""

import pytest
import torch
import torch.distributed as dist
from helpers import Holder, exactly, group_works, on_ranks, ours, rank, refusal, same_error
from torchmetrics import MaxMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryPrecision, BinaryRecall
from torchmetrics.wrappers import Running

import metricsync
from metricsync import MismatchError, OrderError

ANIMALS = {"cat": 1, "dog": 100}


def my_order(items):
    return list(items)[:: -1 if rank() else 1]


def totals(metrics, keys):
    return {key: metrics[key].compute().item() for key in keys}


def filled(metrics):
    for key, value in ANIMALS.items():
        metrics[key].update(value)
    return metrics


@on_ranks()
def test_look_alikes_in_swapped_order_with_a_barrier_between():
    metrics = filled({key: ours(SumMetric) for key in ANIMALS})
    for key in my_order(ANIMALS):
        assert metrics[key].compute() == 2 * ANIMALS[key]
        dist.barrier()


@pytest.mark.parametrize("told_apart_by", ["name", "module key", "dict key"])
@on_ranks()
def test_look_alikes_created_in_different_orders(told_apart_by):
    metrics = torch.nn.ModuleDict() if told_apart_by == "module key" else {}
    for key in my_order(ANIMALS):
        metrics[key] = metricsync.wrap(SumMetric(), name=key if told_apart_by == "name" else None)
        metrics[key].update(ANIMALS[key])
    found = metricsync.compute(metrics) if told_apart_by == "dict key" else totals(metrics, my_order(ANIMALS))
    assert found == {"cat": 2, "dog": 200}


def lazy_look_alikes(together):
    metrics = []
    for value in my_order(ANIMALS.values()):
        metrics.append(ours(SumMetric))
        metrics[-1].update(value)
    call = metricsync.synced(*my_order(metrics)).__enter__ if together else metrics[rank()].compute
    message = refusal(OrderError, call)
    group_works()
    return message


@pytest.mark.parametrize("together", [False, True])
def test_look_alikes_that_cannot_be_told_apart_are_refused(ranks, together):
    same_error(
        ranks, lazy_look_alikes, together, words=["SumMetric", "test_order.py:", "look-alikes", "name="]
    )


@pytest.mark.parametrize("on_step", [False, True])
@on_ranks()
def test_metrics_built_in_rank_branches_pair_by_call_order(on_step):
    if rank():
        metrics = {key: ours(SumMetric, dist_sync_on_step=on_step) for key in ANIMALS}
    else:
        metrics = {"cat": ours(SumMetric, dist_sync_on_step=on_step)}
        metrics["dog"] = ours(SumMetric, dist_sync_on_step=on_step)
    for key, value in ANIMALS.items():
        assert metrics[key](value) == value * (1 + on_step)
    assert totals(metrics, ANIMALS) == {"cat": 2, "dog": 200}


@pytest.mark.parametrize("name", [None, "total"])
@on_ranks()
def test_one_rank_has_built_and_dropped_more_of_them(name):
    for _ in range(2):
        for value in [1000, 1][rank() :]:
            total = metricsync.wrap(SumMetric(), name=name)
            total.update(value)
        assert total.compute() == 2


@on_ranks()
def test_metrics_rebuilt_every_epoch_can_be_lent():
    kept = []
    for _ in range(3):
        kept.append(filled({key: ours(SumMetric) for key in ANIMALS}))
        assert totals(kept[-1], my_order(ANIMALS)) == {"cat": 2, "dog": 200}


@on_ranks()
def test_one_name_for_two_metrics_is_never_mixed():
    metrics = filled({key: metricsync.wrap(SumMetric(), name="twin") for key in ANIMALS})
    assert "look-alikes" in refusal(OrderError, totals, metrics, my_order(ANIMALS))
    assert totals(metrics, ANIMALS) == {"cat": 2, "dog": 200}


def different_names():
    total = metricsync.wrap(SumMetric(), name=list(ANIMALS)[rank()])
    total.update(1)
    return refusal(OrderError, total.compute)


def test_different_names_never_pair(ranks):
    same_error(
        ranks, different_names, words=["rank 0: SumMetric 'cat'", "rank 1: SumMetric 'dog'", "no such metric"]
    )


@on_ranks()
def test_a_rank_waits_for_a_metric_that_another_has_yet_to_update():
    metrics = {key: ours(SumMetric) for key in ANIMALS}
    if rank() == 0:
        assert totals(filled(metrics), ANIMALS) == {"cat": 2, "dog": 200}
    else:
        for key in my_order(ANIMALS):
            metrics[key].update(ANIMALS[key])
            assert metrics[key].compute() == 2 * ANIMALS[key]


@on_ranks()
def test_last_epochs_updates_do_not_make_a_metric_look_finished():
    metrics = filled({key: ours(SumMetric, compute_with_cache=False) for key in ANIMALS})
    filled(metrics)
    totals(metrics, ANIMALS)
    metrics["dog"].reset()
    for key in ANIMALS if rank() == 0 else ["dog"]:
        metrics[key].update(1)
    if rank() == 1:
        assert metrics["dog"].compute() == 2
        metrics["cat"].update(1)
    assert metrics["cat"].compute() == 6


def neither_finished():
    metrics = {key: ours(SumMetric) for key in ANIMALS}
    metrics[my_order(ANIMALS)[0]].update(1)
    return refusal(OrderError, totals, metrics, my_order(ANIMALS))


def test_unfinished_state_is_not_lent(ranks):
    same_error(ranks, neither_finished, words=["may not have finished", "same order"])


@pytest.mark.parametrize("change", ["update", "reset and update", "in place"])
@on_ranks()
def test_a_change_after_lending_fails_the_lender_then_everyone_once(change):
    metrics, later = filled({key: ours(SumMetric) for key in ANIMALS}), ours(MaxMetric)
    later.update(rank())
    if rank() == 0:
        totals(metrics, ANIMALS)
    else:
        metrics["dog"].compute()
        if change == "reset and update":
            metrics["cat"].reset()
        metrics["cat"].sum_value.add_(5) if change == "in place" else metrics["cat"].update(5)
        assert "after another rank had computed it" in refusal(OrderError, metrics["cat"].compute)
    assert "rank 1: SumMetric" in refusal(OrderError, later.compute)
    assert later.compute() == 1


@on_ranks()
def test_indexing_or_moving_a_collection_voids_no_loan():
    metrics = metricsync.wrap(MetricCollection({"p": BinaryPrecision(), "r": BinaryRecall()}))
    metrics.update(torch.tensor([1, 1, rank()]), torch.tensor([1, 0, 1]))
    found = {key: metrics.to("cpu")[key].compute() for key in my_order("pr")}
    exactly(found, {"p": torch.tensor(0.6), "r": torch.tensor(0.75)})


@on_ranks()
def test_a_collection_meets_its_members():
    metrics = filled(
        metricsync.wrap(MetricCollection({key: SumMetric() for key in ANIMALS}, compute_groups=False))
    )
    assert (totals(metrics, my_order(ANIMALS)) if rank() else metrics.compute()) == {"cat": 2, "dog": 200}


@on_ranks()
def test_the_empty_child_of_running_is_not_lent():
    metrics = {"cat": Running(ours(SumMetric), window=4), "dog": ours(SumMetric)}
    metrics["cat"].update(1)
    if rank() == 0:
        metrics["dog"].update(100)
    assert totals(metrics, my_order(ANIMALS)) == {"cat": 2, "dog": 100}


def step_meets_total():
    total = ours(SumMetric, dist_sync_on_step=True)
    total(100.0)
    message = refusal(OrderError, total.compute) if rank() else refusal(OrderError, total, 1.0)
    assert total.compute() == 201
    return message


def test_a_step_never_pairs_with_a_total(ranks):
    same_error(ranks, step_meets_total, words=["one step of SumMetric", "same number of batches"])


def gather_meets_metric():
    total = ours(SumMetric)
    total.update(1)
    return (
        refusal(OrderError, total.compute)
        if rank()
        else refusal(OrderError, metricsync.all_cat, torch.ones(1))
    )


def test_a_gather_never_pairs_with_a_metric(ranks):
    same_error(ranks, gather_meets_metric, words=["rank 0: all_cat", "rank 1: SumMetric"])


@on_ranks()
def test_epochs_are_not_mixed_and_a_reset_everywhere_recovers():
    total = ours(SumMetric)
    for step in range(1, 3):
        total(1.0) if rank() else total.update(1.0)  # forward resets too, but ends no epoch
        assert total.compute() == 2 * step
    if rank():
        total.reset()
    total.update(1)
    assert "reset on rank 1 but not on rank 0" in refusal(MismatchError, total.compute)
    total.reset()
    total.update(1)
    assert total.compute() == 2


@on_ranks()
def test_a_cached_value_needs_no_other_rank():
    metrics = filled(
        metricsync.wrap(MetricCollection({key: SumMetric() for key in ANIMALS}, compute_groups=False))
    )
    metricsync.configure(timeout=2)
    assert metrics.compute() == {"cat": 2, "dog": 200}
    for _ in range(2 if rank() == 0 else 0):
        assert metrics.compute() == {"cat": 2, "dog": 200}


def crossed_counts():
    metrics = {key: ours(SumMetric) for key in ANIMALS}
    for key, count in zip(my_order(ANIMALS), (3, 2)):
        for _ in range(count):
            metrics[key].update(1)
    message = refusal(OrderError, totals, metrics, my_order(ANIMALS))
    assert metricsync.compute(metrics) == {"cat": 5, "dog": 5}
    return message


def test_crossed_update_counts_are_refused_with_advice_that_works(ranks):
    same_error(ranks, crossed_counts, words=["updated it less often", "equally often", "metricsync.compute"])


@pytest.mark.parametrize("cloned", [False, True])
@on_ranks()
def test_a_follower_in_a_compute_group_is_lent_with_all_that_its_leader_saw(cloned):
    metrics = metricsync.wrap(MetricCollection({key: Holder(torch.tensor(0), "sum") for key in ANIMALS}))
    metrics, other = metrics.clone() if cloned else metrics, ours(SumMetric)
    metrics.update(1)
    other.update(1)
    metrics.cat.update(2)  # all that a later update of the collection does in torchmetrics 1.4
    values = my_order([metric.compute() for metric in my_order([metrics, other])])
    assert values == [{"cat": 6, "dog": 6}, 2]


@on_ranks()
def test_a_reset_voids_the_loan_of_an_idle_metric_and_going_on_mixes_no_epochs():
    metrics = {key: metricsync.wrap(SumMetric(), name=key) for key in ANIMALS}
    if rank() == 0:
        assert totals(filled(metrics), ANIMALS) == ANIMALS
    else:
        assert totals(metrics, ["dog"]) == {"dog": 100}  # this lends the cat, which it then skips
        metrics["cat"].reset()
        assert "updated or reset after" in refusal(OrderError, metrics["cat"].compute)
    metrics["cat"].reset()  # rank 1 is now two epochs on, and rank 0 one
    metrics["cat"].update(1)
    assert "updated or reset after" in refusal(OrderError, metrics["cat"].compute)
    assert "different epochs" in refusal(MismatchError, metrics["cat"].compute)


@on_ranks()
def test_inside_synced_one_rank_may_compute_alone():
    metrics = filled({key: SumMetric() for key in ANIMALS})
    for _ in range(2):
        with metricsync.synced(*metrics.values()):
            if rank() == 0:
                assert totals(metrics, ANIMALS) == {"cat": 2, "dog": 200}
    with metricsync.synced(*metrics.values()):
        assert totals(filled(metrics), ANIMALS) == {"cat": 4, "dog": 400}


@on_ranks(world=3)
def test_compute_on_one_rank():
    metrics = filled({"cat": SumMetric(), "dog": Running(SumMetric())})
    for _ in range(3):
        assert metricsync.compute(metrics, dst=1) == ({"cat": 3, "dog": 300} if rank() == 1 else None)
    assert metricsync.compute(metrics["cat"]) == 3
    with pytest.raises(ValueError, match="ranks 0-2"):
        metricsync.compute(metrics, dst=3)


@on_ranks(world=3)
def test_a_metric_is_not_lent_while_it_lags_behind_any_rank_that_asks_for_it():
    first = ours(SumMetric)
    second = ours(SumMetric)
    for _ in range(3):
        second.update(1)
    for _ in range(1 if rank() else 5):
        first.update(1)
    if rank() == 2:
        assert second.compute() == 9
        first.update(100)
    assert first.compute() == 107
    assert rank() == 2 or second.compute() == 9


@on_ranks()
def test_a_retry_is_served_while_another_rank_waits_for_a_later_metric():
    first = ours(SumMetric)
    second = ours(SumMetric)
    first.update(1)
    if rank() == 0:
        metricsync.configure(timeout=0.2)
        refusal(metricsync.SyncTimeoutError, first.compute)
        metricsync.configure(timeout=None)
    dist.barrier()
    assert rank() or first.compute() == 2
    second.update(10)
    assert second.compute() == 20
    assert rank() == 0 or first.compute() == 2


@on_ranks()
def test_a_step_pairs_by_name_however_often_each_rank_has_built_the_metric():
    for _ in range(1 + rank()):
        total = metricsync.wrap(SumMetric(dist_sync_on_step=True), name="rebuilt")
    assert total(1.0) == 2


@on_ranks()
def test_a_step_does_not_depend_on_the_epoch_of_the_total():
    total = ours(SumMetric, dist_sync_on_step=True)
    total.update(1)
    assert total.compute() == 2
    if rank():
        total.reset()
    assert total(10.0) == 20
