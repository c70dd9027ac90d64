import copy
import math
import pickle
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import exactly, on_ranks, rank, refusal, same
from hypothesis import example, given
from hypothesis import strategies as st
from torchmetrics import MetricCollection

import metricsync
from metricsync import MismatchError, Scalars
from metricsync.adapter import uncounted
from metricsync.comm import channel_for
from metricsync.exchange import flow
from metricsync.exchange.staging import KnownKeys
from metricsync.keyed import scalars

REFERENCES = {
    "mean": lambda x, w: np.average(x, weights=w),
    "sum": lambda x, w: (x * w).sum(),
    "min": lambda x, w: x.min(),
    "max": lambda x, w: x.max(),
    "std": lambda x, w: np.average((x - np.average(x, weights=w)) ** 2, weights=w) ** 0.5,
}


def updates_of(seed):
    """Each has its own keys, shape and dtype, and a nan under its first weight, which is zero."""
    rng = np.random.default_rng(seed)
    for _ in range(40):
        reduce, size = str(rng.choice(list(REFERENCES))), rng.integers(2, 5)
        weight = torch.tensor([0, *rng.integers(1, 4, size - 1)])
        values = {}
        for key in rng.choice(6 + seed, 3):
            dtype = [torch.bfloat16, torch.float32, torch.float64][rng.integers(3)]
            values[f"{reduce} {key}"] = torch.tensor([math.nan, *rng.normal(size=size - 1)], dtype=dtype)
        yield values, weight, reduce


@on_ranks(world=3)
def test_every_reduction_gives_the_value_of_one_process():
    log, seen = Scalars(), {}
    for seed in (0, 2):  # rank 1 is idle
        for values, weight, reduce in updates_of(seed):
            if seed == rank():
                log.update(values, weight, reduce)
            for key, value in values.items():
                seen.setdefault(key, []).extend(zip(value.tolist()[1:], weight.tolist()[1:]))
    expected = {key: torch.tensor(REFERENCES[key.split()[0]](*np.array(seen[key]).T)) for key in sorted(seen)}
    for values in (log.compute(), metricsync.async_compute(log).result()):
        assert list(values) == list(expected)
        same(values, expected, rtol=1e-12, atol=1e-14)
    assert (metricsync.compute(log, dst=1) is None) == (rank() != 1)


@given(st.lists(st.lists(st.integers(-(2**58), 2**58), min_size=1, max_size=4), min_size=1, max_size=6))
def test_integer_sums_are_exact(batches):
    log = Scalars()
    for batch in batches:
        log.update({"total": torch.tensor(batch)}, reduce="sum")
    exactly(log.compute()["total"], torch.tensor(sum(map(sum, batches))))


def test_a_sum_is_a_float_once_it_has_a_float_or_outgrows_int64():
    log = Scalars()
    for mixed in (1, 0.5):
        log.update({"mixed": mixed, "grows": 2**62, "huge": 10**21}, reduce="sum")
    assert log.compute() == {"grows": 2.0**63, "huge": 2e21, "mixed": 1.5}


def test_a_spread_around_a_large_mean_keeps_its_precision():
    log, values = Scalars(), 1e12 + torch.rand(300, generator=torch.Generator().manual_seed(0)).double()
    for batch in values.split(7):
        log.update({"x": batch}, reduce="std")
    exact = list(map(Fraction, values.tolist()))
    variance = sum(one**2 for one in exact) / 300 - (sum(exact) / 300) ** 2
    assert log.compute()["x"].item() == pytest.approx(math.sqrt(variance), rel=1e-13)


@pytest.mark.parametrize(
    ("reduce", "of_nothing"),
    [("mean", math.nan), ("sum", 0.0), ("min", math.inf), ("max", -math.inf), ("std", math.nan)],
)
def test_a_counted_nan_shows_and_no_element_gives_the_identity(reduce, of_nothing):
    log = Scalars()
    for value in (1.0, math.nan, 2.0):
        log.update({"diverged": value, "empty": torch.empty(0)}, reduce=reduce)
        log.update({"masked": value}, weight=0, reduce=reduce)
    same([value.item() for value in log.compute().values()], [math.nan, of_nothing, of_nothing])


def test_values_and_weights_broadcast_in_any_usual_form():
    log, mask = Scalars(), torch.tensor([[True, False], [True, True]])
    values = {"a": 2, "b": np.float32(2), "c": [[2], [2]], "d": torch.full((1, 2), 2.0, requires_grad=True)}
    log.update(values, weight=mask, reduce="sum")
    assert log.compute() == dict.fromkeys("abcd", 6) and not log.compute()["d"].requires_grad
    assert log({"e": 1.0}) == {"e": 1} and list(log.compute()) == list("abcde")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (({"new": 1, "loss": 1}, None, "max"), "'loss' with reduce='max', and earlier with reduce='mean'"),
        (({"new": 1, "x": torch.ones(3)}, torch.ones(2)), "'x' of shape (3,)"),
        (({"new": 1}, None, "median"), "reduce='median'"),
        (({"new": 1, "x": torch.ones(2, 2)}, torch.ones(2)), "same number of dimensions"),
        (({"new": 1, "x": torch.ones(2)}, torch.ones(2, 2)), "same number of dimensions"),
        (({"new": 1}, -1), "weight=-1"),
        (({"new": 1, "x": "text"},), "'x' as a str"),
        (({"x": torch.tensor(1j)},), "complex"),
        (({"x": torch.ones(2).to_sparse()},), "sparse"),
        (({3: 1.0},), "the key 3"),
        ((1.0,), "Pass a dict"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(arguments, words):
    log = Scalars()
    log.update({"loss": 2.0})
    assert words in refusal((TypeError, ValueError), log.update, *arguments)
    assert log.compute() == {"loss": 2}


@on_ranks()
def test_ranks_that_reduce_a_key_differently_are_refused_and_go_on():
    log = Scalars()
    log.update({"length": 3}, reduce="max" if rank() else "mean")
    for _ in range(2):  # the second time, the names do not travel
        message = refusal(MismatchError, metricsync.compute, log, dst=0)
        assert "rank 0: 'length' with reduce='mean'" in message and "rank 1: 'length' with" in message
    log.sync_on_compute = log._to_sync = False
    assert log.compute() == {"length": 3}


@on_ranks()
def test_names_travel_once_and_again_if_a_rank_has_missed_them():
    log, values = Scalars(), {f"layer {key} of rank {rank()}": float(key) for key in range(3000)}

    def sizes_of_manifests():
        log.reset()
        log.update(values)
        with mock.patch.object(flow, "_read_payloads", wraps=flow._read_payloads) as spy:
            result = log.compute()
        assert len(result) == 6000 and result["layer 7 of rank 1"] == 7
        return [len(call.args[2].message.manifest) > 1000 for call in spy.call_args_list]

    assert [sizes_of_manifests(), sizes_of_manifests()] == [[True], [False]]
    if rank():
        channel_for(None).state(KnownKeys).forget()
    assert [sizes_of_manifests(), sizes_of_manifests()] == [[bool(rank()), True], [False]]
    with mock.patch("metricsync.exchange.staging._MOST_KEY_BYTES", 0):
        values["new"] = 1.0
        log.update(values)
        assert len(log.compute()) == 6001 and len(channel_for(None).state(KnownKeys)._texts) == 2


def test_memory_does_not_grow_with_the_steps():
    log, rng = Scalars(), np.random.default_rng(0)
    for _ in range(500):
        log.update({str(key): 1.0 for key in rng.choice(30, 4)})
    assert sum(block.values.numel() for block in log.blocks) <= 2 * (30 + 16 * 4)


@on_ranks(world=3)
def test_collections_subgroups_copies_casts_and_filler_steps():
    group = [dist.new_group([0, 1]), dist.new_group([2])][rank() // 2]
    pair = metricsync.wrap(MetricCollection({"a": Scalars(process_group=group), "b": Scalars()}))
    for _ in range(2):
        pair.update({"x": 0.1 + rank()}, reduce="sum")
    with uncounted():
        pair.update({"filler": 1})
        assert pair["b"]({"filler": 1}) == {"filler": 1}
    pair.to(torch.bfloat16)
    values = pair.compute()
    same([values["a_x"].item(), values["b_x"].item()], [4.2 if rank() == 2 else 2.4, 6.6])
    for twin in (copy.deepcopy(pair["b"]), pickle.loads(pickle.dumps(pair["b"]))):
        twin.update({"y": rank()})
        assert twin.compute() == {"x": values["b_x"], "y": 1}


@given(st.lists(st.tuples(st.integers(-(2**40), 2**40), st.integers(0, 2**40)), min_size=1, max_size=4))
@example([(-1, 3_000_000_000)])
@example([(2**40, 2**40), (-(2**40), 2**40), (7, 1)])
@example([(2**63 - 1, 1)])
@example([(-(2**63), 1)])
def test_weighted_integer_sums_are_exact_where_they_fit(terms):
    values, weights = torch.tensor(terms).T
    at_once, in_steps, total = Scalars(), Scalars(), sum(value * weight for value, weight in terms)
    at_once.update({"x": values}, weights, "sum")
    for value, weight in terms:
        in_steps.update({"x": value}, weight, "sum")
    for log in (at_once, in_steps):
        found = log.compute()["x"].item()
        assert found == (total if -(2**63) <= total < 2**63 else pytest.approx(total, rel=1e-15))


def test_millions_of_negative_integers_add_up_exactly():
    log = Scalars()
    log.update({"x": torch.full((2**21 + 3,), -1)}, reduce="sum")
    exactly(log.compute()["x"], torch.tensor(-(2**21) - 3))


def test_none_is_skipped():
    log = Scalars()
    for values in ({"never": None}, {"a": 1.0, "b": None}, {"a": None, "b": torch.tensor(3.0)}):
        log.update(values)
    assert log.compute() == {"a": 1, "b": 3}


def test_a_new_key_in_each_step_does_not_pool_all_the_others_again():
    log = Scalars()
    with mock.patch.object(scalars, "_pool", wraps=scalars._pool) as spy:
        for step in range(2000):
            log.update({f"loss/{step}": float(step), "all": 1.0}, reduce="sum")
    pooled = sum(block.values.shape[1] for call in spy.call_args_list for block in call.args[0])
    assert pooled < 15 * 2000 and len(log.blocks) <= 16
    assert log.compute() == {f"loss/{step}": step for step in range(2000)} | {"all": 2000}


def test_merge_state_gives_the_value_of_one_process():
    driver, first, second, whole = (Scalars() for _ in range(4))
    for seed, log in enumerate([driver, first, second]):
        for arguments in updates_of(seed):
            log.update(*arguments)
            whole.update(*arguments)
    driver.compute()
    driver.merge_state(first)
    driver.merge_state(second.metric_state)
    other = Scalars()
    other.update({"new": 1, "mean 0": 1}, reduce="max")
    assert "'mean 0' with reduce='max'" in refusal(ValueError, driver.merge_state, other)
    assert "other blocks" in refusal(ValueError, driver.merge_state, {"blocks": [1]})
    same(driver.compute(), whole.compute(), rtol=1e-12, atol=1e-14)
    assert driver.update_count == 81


@on_ranks()
def test_merged_data_is_synced_and_synced_states_take_no_merge():
    log, other = Scalars(), Scalars()
    log.update({"x": 1}, reduce="sum")
    other.update({"x": 10}, reduce="sum")
    for total in (2, 12):
        assert log.compute() == {"x": total}
        if rank():
            log.merge_state(other)
    with log.sync_context():
        assert "unsync" in refusal(metricsync.StateError, log.merge_state, other)
