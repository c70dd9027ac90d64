"""Metrics that one line has made, in all sorts of containers: the right value, or a refusal on every rank."""

import collections
import random
import types
from unittest import mock

import pytest
import torch
from helpers import on_ranks, ours, rank, refusal, same_error, world
from torchmetrics import MaxMetric, SumMetric

import metricsync
from metricsync import OrderError
from metricsync.matching import identity

SIZES = {"ants": 1, "bees": 10, "cats": 100, "dogs": 1000}
RIGHT = [2 * size for size in SIZES.values()]


def my_order(items):
    return list(items)[:: -1 if rank() else 1]


def fed(totals):
    for total, size in zip(totals, SIZES.values()):
        total.update(size)
    return totals


def sorted_list(together):
    tasks = [types.SimpleNamespace(name=name, total=ours(SumMetric)) for name in my_order(SIZES)]
    tasks.sort(key=lambda task: task.name)
    fed([task.total for task in tasks])
    call = (
        metricsync.synced(*(task.total for task in tasks)).__enter__ if together else tasks[0].total.compute
    )
    message = refusal(OrderError, call)
    by_name = {task.name: task.total for task in tasks}  # which the refusal advises
    assert [by_name[name].compute() for name in SIZES] == RIGHT
    return message


@pytest.mark.parametrize("together", [False, True])
def test_a_list_that_was_sorted_after_it_was_built_is_refused_with_the_cures(ranks, together):
    same_error(ranks, sorted_list, together, words=["name=", "dict"])


@on_ranks()
def test_a_list_waits_its_turn_while_another_metric_is_lent():
    totals, peak = fed([ours(SumMetric) for _ in SIZES]), ours(MaxMetric)
    peak.update(rank())
    assert not rank() or peak.compute() == 1
    assert [total.compute() for total in totals] == RIGHT
    assert peak.compute() == 1


@on_ranks()
def test_a_refusal_ends_with_the_lookup_that_caused_it():
    totals = fed([ours(SumMetric) for _ in SIZES])
    by_local_id = dict(enumerate(my_order(totals)))
    assert "containers that disagree" in refusal(OrderError, totals[0].compute)
    by_local_id.clear()
    assert [total.compute() for total in totals] == RIGHT


@on_ranks()
def test_pointers_that_one_rank_has_swapped_since_the_last_compute():
    state = types.SimpleNamespace()
    state.current, state.previous = (ours(SumMetric) for _ in range(2))
    for _ in range(3):
        state.current.update(1)
        state.previous.update(100)
        assert (state.current.compute(), state.previous.compute()) == (2, 200)
        state.current.reset(), state.previous.reset()
        if rank():
            state.current, state.previous = state.previous, state.current


@on_ranks()
def test_a_dict_that_is_always_read_in_different_orders_is_not_searched_for_every_time():
    totals = {name: ours(SumMetric) for name in SIZES}
    for step in range(1, 4):
        with mock.patch.object(identity, "_search_heap", wraps=identity._search_heap) as search:
            fed([totals[name] for name in SIZES])
            assert all(totals[name].compute() == 2 * step * SIZES[name] for name in my_order(SIZES))
        assert search.call_count == (2 if step == 1 else 0)


@on_ranks()
def test_parameters_are_no_keys():
    parameters = [torch.nn.Parameter(torch.full((2,), size + rank() / 2)) for size in SIZES.values()]
    norms = {parameter: ours(SumMetric) for parameter in parameters}
    assert [total.compute() for total in fed(list(norms.values()))] == RIGHT
    model = torch.nn.Module()
    model.norms = {parameter: SumMetric() for parameter in parameters}
    fed(list(metricsync.wrap(model).norms.values()))
    assert [total.compute() for total in model.norms.values()] == RIGHT


@pytest.mark.parametrize("on_step", [False, True])
@on_ranks()
def test_rank_zero_alone_keeps_a_history(on_step):
    history, state = {}, types.SimpleNamespace()
    for epoch in range(3):
        totals = {name: ours(SumMetric, dist_sync_on_step=on_step) for name in my_order(SIZES)}
        state.loss = ours(MaxMetric)
        if rank() == 0:
            history[epoch] = totals
            history[f"loss {epoch}"] = state.loss
        assert [totals[name](size) * (2 - on_step) for name, size in SIZES.items()] == RIGHT
        assert all(total.compute() == 2 * SIZES[name] for name, total in totals.items())
        state.loss.update(rank())
        assert state.loss.compute() == 1


@on_ranks()
def test_inner_dicts_that_match_do_not_excuse_outer_keys_that_differ():
    totals = {key: {name: ours(SumMetric) for name in SIZES} for key in (1, 7 if rank() else 3)}
    _, last = totals.values()
    fed(list(last.values()))
    assert "3.cats" in refusal(OrderError, last["cats"].compute)


@on_ranks()
def test_two_dicts_with_the_same_keys_for_opposite_metrics_do_not_make_them_equal():
    totals = {name: ours(SumMetric) for name in ("ants", "bees")}
    _opposite = dict(zip(totals, reversed(totals.values())))
    fed(list(totals.values()))
    assert "name=" in refusal(OrderError, totals[my_order(totals)[0]].compute)


@on_ranks()
def test_the_arguments_of_synced_are_no_list():
    totals = {name: ours(SumMetric) for name in my_order(SIZES)}
    fed([totals[name] for name in SIZES])
    with metricsync.synced(*totals.values()):
        assert [totals[name].compute() for name in SIZES] == RIGHT


@on_ranks()
def test_a_dict_of_objects_that_grows_between_computes():
    meters = {}
    for names in (["ants"], ["bees"], ["cats", "dogs"]):
        for name in my_order(names):
            meters[name] = types.new_class("Meter")()
            meters[name].total = ours(SumMetric)
            meters[name].total.update(SIZES[name])
        assert all(meters[name].total.compute() == 2 * SIZES[name] for name in my_order(names))


CELL = """
first, second = (ours(SumMetric) for _ in range(2))
first.update(1), second.update(100)
a, b = (first, second)[:: -1 if rank() else 1]
del first, second
names = locals()  # which gives a function's variables a dict
total = (b if rank() else a).compute()
"""


@pytest.mark.parametrize("in_a_function", [False, True])
@on_ranks()
def test_variables_are_no_keys(in_a_function):
    code = (
        "def run():" + CELL.replace("\n", "\n    ") + "return total\ntotal = run()" if in_a_function else CELL
    )
    names = {"ours": ours, "SumMetric": SumMetric, "rank": rank}
    exec(code, names)
    assert names["total"] == 2


# Drawn programs. `metric_of[name]()` gives a metric, so that the test itself keeps them in no container.


def hidden(metric):
    return lambda: metric


def pointers(metric_of, local):
    return types.SimpleNamespace(current=metric_of[local[0]](), previous=metric_of[local[1]]())


# Each takes `metric_of`, which is in order of creation, and the names in an order of this rank's own.
TRUE_CONTAINERS = {
    "dict": lambda metric_of, _: {name: metric() for name, metric in metric_of.items()},
    "dict of objects": lambda metric_of, _: {
        n: types.SimpleNamespace(total=m()) for n, m in metric_of.items()
    },
    "sorted list": lambda metric_of, _: [metric_of[name]() for name in sorted(metric_of)],
}
HARMLESS_CONTAINERS = {
    "latest": lambda metric_of, local: {"latest": metric_of[local[0]]()},
    "seen": lambda metric_of, local: {f"{rank()}/{name}": metric_of[name]() for name in local[1:]},
    "part of a list": lambda metric_of, local: [metric_of[name]() for name in local[1:]],
    "on rank 0": lambda metric_of, local: rank() or {f"log/{name}": metric_of[name]() for name in local},
}
# On their own these would be taken at their word, as nothing sets them apart from a true dict.
MISLEADING_CONTAINERS = {
    "local ids": lambda metric_of, local: {index: metric_of[name]() for index, name in enumerate(local)},
    "pointers": pointers,
}


def run_drawn_program(seed):
    """Returns what was drawn, and "right", "refused" or "wrong"."""
    shared, own = random.Random(seed), random.Random(f"{seed} on rank {rank()}")
    names = list(SIZES)[: shared.randint(2, 4)]
    created_alike, called_alike = shared.random() < 0.5, shared.random() < 0.5
    creation, calls, local = (
        (shared if alike else own).sample(names, len(names)) for alike in (created_alike, called_alike, False)
    )
    kinds = shared.sample(list(TRUE_CONTAINERS), shared.choice([0, 1, 1, 1, 2]))
    others = list(HARMLESS_CONTAINERS) + list(MISLEADING_CONTAINERS) * bool(kinds)
    kinds += shared.sample(others, shared.randint(0, 2))

    metric_of = {name: hidden(ours(SumMetric)) for name in creation}
    makers = TRUE_CONTAINERS | HARMLESS_CONTAINERS | MISLEADING_CONTAINERS
    _containers = [hidden(makers[kind](metric_of, local)) for kind in kinds]
    for name in names:
        metric_of[name]().update(SIZES[name])
    values = {}
    try:
        for name in calls:
            values[name] = metric_of[name]().compute()
        outcome = "right"
    except OrderError as error:
        assert "name=" in str(error)
        outcome = "refused"
    is_wrong = any(value != world() * SIZES[name] for name, value in values.items())
    return (seed, created_alike, called_alike, set(kinds)), "wrong" if is_wrong else outcome


def run_drawn_programs(seeds):
    metricsync.configure(timeout=20)
    return [run_drawn_program(seed) for seed in seeds]


@pytest.mark.parametrize("programs", [30, pytest.param(120, marks=pytest.mark.slow)])
def test_drawn_containers_and_orders_give_the_right_value_or_a_refusal_on_every_rank(ranks, programs):
    counts = collections.Counter()
    for by_rank in zip(*ranks.run(run_drawn_programs, range(programs), world=3, deadline=120)):
        program, outcomes = by_rank[0][0], {outcome for _, outcome in by_rank}
        _, created_alike, called_alike, kinds = program
        has_a_dict, is_misled = (
            bool(kinds & {"dict", "dict of objects"}),
            bool(kinds & {*MISLEADING_CONTAINERS}),
        )
        # Stock is right if the calls come in one order.
        if called_alike or has_a_dict:
            assert outcomes in ({"right"}, {"refused"}), program
        is_as_on_stock = created_alike and called_alike and ("sorted list" in kinds or "seen" not in kinds)
        if not is_misled and (has_a_dict or is_as_on_stock):
            assert outcomes == {"right"}, program
        counts.update(outcomes)
    assert counts["right"] > programs / 3 and counts["refused"] > programs / 6, counts
