import copy
import functools
import math
import pickle
import warnings
from collections import namedtuple
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import Holder, binary, on_ranks, rank, refusal, same, world
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC
from torchmetrics.image.kid import KernelInceptionDistance
from torchmetrics.regression import PearsonCorrCoef, R2Score, SpearmanCorrCoef
from torchmetrics.text import CHRFScore, WordErrorRate
from torchmetrics.wrappers import BootStrapper, MinMaxMetric, MultitaskWrapper, Running

import metricsync
from metricsync import ByKey, MismatchError
from metricsync.adapter import uncounted
from metricsync.keyed import sharding
from metricsync.keyed.columns import MOST_KEYS
from metricsync.search import metrics_in


def pairs(seed, size):
    scores, labels = binary(seed, size)
    return scores, scores + labels


def sentences(seed, size):
    words = np.random.default_rng(seed).choice(["a", "cat", "sat"], (2, size, 3))
    return tuple([" ".join(row) for row in side] for side in words)


def accuracies():
    return {"low": BinaryAccuracy(0.2), "high": BinaryAccuracy(0.8)}


SAMPLE = {
    "collection": (lambda: MetricCollection({**accuracies(), "auroc": BinaryAUROC()}), binary),
    "curve": (BinaryROC, binary),
    "binned": (lambda: BinaryAUROC(thresholds=5), binary),
    "pooled": (lambda: MetricCollection([PearsonCorrCoef(), R2Score(), SpearmanCorrCoef()]), pairs),
    "extreme": (MaxMetric, lambda *args: binary(*args)[:1]),
    "text": (WordErrorRate, sentences),
    "lists": (lambda: CHRFScore(n_char_order=2, return_sentence_level_score=True), sentences),
    "composed": (lambda: 1 - BinaryAccuracy(), binary),
    "dicts": (
        lambda: MultitaskWrapper(accuracies()),
        lambda *args: [dict.fromkeys(accuracies(), one) for one in binary(*args)],
    ),
    "from ten": (lambda: Holder(torch.tensor(10.0), "sum"), lambda *_: [1.0]),
    "plain items": (lambda: Holder([], None), lambda *args: sentences(*args)[:1]),
}


def rows_of(value, rows):
    if isinstance(value, dict):
        return {name: rows_of(item, rows) for name, item in value.items()}
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


@pytest.mark.parametrize("shard_above", [math.inf, 0])
@on_ranks(world=3)
def test_each_key_gets_the_value_of_one_process(shard_above):
    """Rank 1 is idle, the key "big" has most of the rows, and each other key is on one rank."""
    metricsync.configure(shard_above=shard_above)
    for name, (make, draw) in SAMPLE.items():
        sliced, references = ByKey(make()), {}
        for owner, seed in [(0, 0), (0, 1), (2, 2)]:
            keys, batch = ["big", f"only {owner}", "big"] * 8, draw(seed, 24)
            for key in dict.fromkeys(keys):
                rows = [row for row in range(24) if keys[row] == key]
                own = batch if name == "from ten" else [rows_of(one, rows) for one in batch]
                references.setdefault(key, make()).update(*own)
                if owner == rank() and name == "from ten":
                    sliced.update(key, *batch)
            if owner == rank() and name != "from ten":
                sliced.update(keys, *batch)
        for module in metrics_in(references):
            module.distributed_available_fn = bool
        expected = {key: references[key].compute() for key in sorted(references)}
        for values in (sliced.compute(), metricsync.async_compute(sliced).result()):
            assert list(values) == list(expected)
            if name == "plain items":
                assert values == expected
            else:
                same(values, expected)
    metricsync.configure(shard_above=None)


@on_ranks(world=3)
def test_no_rank_receives_all_the_rows_of_large_states():
    sliced, size = ByKey(BinaryAUROC()), 150_000
    keys = (torch.arange(size) % 30).clamp(max=12)  # key 12 has more than a rank's share
    sliced.update(keys, *binary(rank(), size))
    with mock.patch.object(sharding, "_values_of", wraps=sharding._values_of) as spy:
        values = metricsync.compute(sliced, dst=1)
    assert sharding._bytes_in(spy.call_args.args[1]) < 1.1 * sharding._bytes_in(sliced.slices)
    if rank() == 1:
        scores, labels = map(torch.cat, zip(*[binary(seed, size) for seed in range(world())]))
        for key in (0, 12):
            rows = keys.repeat(world()) == key
            same(values[key], BinaryAUROC(sync_on_compute=False)(scores[rows], labels[rows]))


Result = namedtuple("Result", "total")


class Unsendable(SumMetric):
    def compute(self):
        return Result(self.sum_value)


@pytest.mark.parametrize("shard_above", [math.inf, 0])
@on_ranks()
def test_errors_and_values_that_cannot_be_sent_reach_every_rank(shard_above):
    metricsync.configure(shard_above=shard_above)
    sliced = ByKey(R2Score())
    sliced.update(["both", "both", "lonely"][: 2 + rank()], *pairs(rank(), 2 + rank()))
    assert "the slice 'lonely'. ValueError: Needs at least two" in refusal(ValueError, sliced.compute)
    sliced.update("lonely", *pairs(5, 2))
    assert list(sliced.compute()) == ["both", "lonely"]

    mixed, other, odd = ByKey(SumMetric()), ByKey(MaxMetric() if rank() else SumMetric()), ByKey(Unsendable())
    mixed.update("en" if rank() else 7, 1)
    assert "'en'" in refusal(MismatchError, mixed.compute)
    assert "slices of MaxMetric" in refusal(MismatchError, other.compute)
    odd.update([0, rank()], torch.ones(2))
    assert odd.compute() == {0: Result(3), 1: Result(1)}
    metricsync.configure(shard_above=None)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (torch.tensor([5, 2, 5]), {2: 2, 5: 5}),
        (torch.tensor([[5], [2], [5]]), {2: 2, 5: 5}),
        ([np.int32(5), torch.tensor(2), 5], {2: 2, 5: 5}),
        (np.array(["b", "a", "b"]), {"a": 2, "b": 5}),
        (torch.tensor([[1, 2], [0, 3], [1, 2]]), {(0, 3): 2, (1, 2): 5}),
        (("en", "dev"), {("en", "dev"): 7}),
        (torch.tensor(4), {4: 7}),
    ],
)
def test_keys_in_any_usual_form(keys, expected):
    sliced = ByKey(SumMetric())
    sliced.update(keys, value=torch.tensor([1.0, 2.0, 4.0]))
    assert list(sliced.compute().items()) == list(expected.items())


@pytest.mark.parametrize(
    ("keys", "labels", "words"),
    [
        ([1, 2, 3], [0, 1, 1, 1], "3 keys and 4 rows"),
        ([1, 2, "a", 4], [0, 1, 1, 1], "mixed types"),
        ("en", [0, 1, 1, 1], "mixed types"),
        (torch.ones(4), [0, 1, 1, 1], "a float as a key"),
        ((1, 2, 3, 4), [0, 1, 1, 1], "list(keys)"),
        ([1, 2, 3, 4], [0, 1, 1, 7], "could not update the slice 4"),
    ],
)
def test_a_refused_update_changes_no_key(keys, labels, words):
    sliced = ByKey(BinaryAccuracy())
    sliced.update(1, torch.ones(1), torch.ones(1).long())
    errors = TypeError, ValueError, RuntimeError
    assert words in refusal(errors, sliced.update, keys, torch.ones(4), torch.tensor(labels))
    assert sliced.compute() == {1: 1}


class OwnSync(SumMetric):
    def sync(self, *args, **kwargs):
        super().sync(*args, **kwargs)


def test_limits():
    many = torch.arange(MOST_KEYS + 1)
    assert "retrieval metrics" in refusal(ValueError, ByKey(SumMetric()).update, many, many)
    assert "own sync" in refusal(TypeError, ByKey, OwnSync())
    assert "Pass a Metric" in refusal(TypeError, ByKey, SumMetric)


class Remembers(SumMetric):
    def __init__(self):
        super().__init__()
        self.sizes, self.parts = [], {"mean": MeanMetric()}

    def update(self, value):
        self.sizes.append(len(value))
        self.parts["mean"].update(value)

    def compute(self):
        return self.sizes, self.parts["mean"].compute()


def test_keys_share_no_plain_attribute_and_the_original_is_left_alone():
    original = metricsync.wrap(Remembers())
    sliced = ByKey(original)
    for _ in range(2):
        sliced.update([0, 1, 1], torch.tensor([1.0, 2.0, 4.0]))
    assert sliced.compute() == {0: ([1, 1], 1), 1: ([2, 2], 3)}
    assert not original.sizes and not original.parts["mean"].update_count


@on_ranks()
def test_extremes_last_from_one_compute_to_the_next():
    sliced = ByKey(MinMaxMetric(SumMetric()))
    for value in (3, -2):
        sliced.update("en", value)
        values = sliced.compute()
    assert values == {"en": {"raw": 2, "min": 2, "max": 6}}


@on_ranks()
def test_collections_copies_forward_and_filler_steps():
    pair = metricsync.wrap(MetricCollection({"rows": ByKey(CatMetric()), "sum": ByKey(SumMetric())}))
    pair.update([], torch.empty(0))
    pair.update([0], torch.ones(1))
    rows, total = pair["rows"], pair["sum"]
    assert total([0, 1], torch.tensor([2.0, 3.0])) == {0: 2, 1: 3}
    with uncounted():
        total.update(5, 1.0)
        assert total(0, 9.0) == {0: 9}
    pair.to(torch.bfloat16)
    with metricsync.synced(pair):
        assert rows.compute()[0].tolist() == [1, 1] and total.compute() == {0: 6, 1: 6}
    for twin in (copy.deepcopy(total), pickle.loads(pickle.dumps(total))):
        twin.update(1, 1.0)
        assert twin.compute() == {0: 6, 1: 8}
    total.reset()
    assert total.compute() == {}


class OwnByKey(ByKey):
    def __init__(self):
        super().__init__(SumMetric())


def test_the_metric_inside_a_subclass_is_not_saved_by_itself():
    assert [one["class"] for one in metricsync.Resumable(OwnByKey()).state_dict()["metrics"]] == ["OwnByKey"]


def pickled_sample():
    log, sliced = metricsync.Scalars(), ByKey(SumMetric())
    log.update({"loss": 1.0})
    sliced.update("en", 1.0)
    return log, sliced


def test_the_stored_pickle_opens_and_goes_on():
    """It holds what `pickled_sample` returns."""
    log, sliced = pickle.loads(Path(__file__).with_name("keyed.pickle").read_bytes())
    log.update({"loss": 3.0})
    sliced.update("en", 3.0)
    assert (log.compute(), sliced.compute()) == ({"loss": 2}, {"en": 4})


@on_ranks()
def test_running_warns_when_the_ranks_batches_of_one_key_outnumber_its_window():
    sums = ByKey(Running(SumMetric(), window=2))
    for key in ["shared", *[f"only {rank()}"] * 3]:
        sums.update(key, 1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sums.compute() == {"only 0": 2, "only 1": 2, "shared": 2}
    sums.update("shared", 1.0)
    with pytest.warns(UserWarning, match="may differ from its value in one process"):
        sums.compute()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_collated_tuple_is_never_taken_for_one_key(size):
    rows = [("de", 1.0), ("fr", 3.0), ("fr", 5.0), ("de", 7.0)]
    sliced = ByKey(MeanMetric())
    for countries, values in DataLoader(rows, size, collate_fn=lambda batch: tuple(zip(*batch))):
        assert "list(keys)" in refusal(TypeError, sliced.update, countries, torch.tensor(values))
        sliced.update(list(countries), torch.tensor(values))
    assert sliced.compute() == {"de": 4, "fr": 4}


def test_a_tuple_as_long_as_the_batch_is_one_key_where_it_can_be_nothing_else():
    mixed, known = ByKey(SumMetric()), ByKey(SumMetric())
    mixed.update(("de", 3), torch.ones(2))
    for size in (5, 2):
        known.update(("de", "test"), torch.ones(size))
    assert (mixed.compute(), known.compute()) == ({("de", 3): 2}, {("de", "test"): 7})


class Picky(Holder):
    def update(self, items):
        self.value.extend(items)
        if None in items:
            raise ValueError("no value")

    def compute(self):
        return len(self.value)


def test_updates_copy_no_long_list_and_no_table_of_keys():
    sliced = ByKey(Picky([], None))
    sliced.update("long", [0] * 2000)
    table = sliced.slices[-1].by_key
    items = table["long"][0]["value"]
    sliced.update(["long", "new"], [1, 2])
    assert sliced.slices[-1].by_key is table and table["long"][0]["value"] is items and len(items) == 2001


@pytest.mark.parametrize("length", [1, 2000])
def test_lists_are_shared_with_no_copy_and_outlast_a_failed_update(length):
    sliced = ByKey(Picky([], None))
    sliced.persistent(True)
    sliced.update("a", [0] * length)
    assert "the slice 'b'" in refusal(ValueError, sliced.update, ["a", "b"], [1, None])
    with uncounted():
        assert sliced(["a", "c"], [1, 2]) == {"a": 1, "c": 1}
    saved, merged, loaded = sliced.state_dict(), ByKey(Picky([], None)), ByKey(Picky([], None))
    merged.merge_state(sliced)
    twins = [copy.copy(sliced), copy.deepcopy(sliced), merged, loaded]
    future = metricsync.async_compute(sliced)
    sliced.update(["a", "d"], [1, 2])
    loaded.load_state_dict(saved)
    loaded.update("a", [1])
    loaded.load_state_dict(saved)
    for twin in twins:
        twin.update(["a", "a", "e"], [1, 2, 3])
        assert twin.compute() == {"a": length + 2, "e": 1}
    assert future.result() == {"a": length} and sliced.compute() == {"a": length + 1, "d": 1}


@pytest.mark.parametrize("name", [name for name in SAMPLE if name != "from ten"])
def test_merge_state_gives_the_value_of_one_process(name):
    make, draw = SAMPLE[name]
    driver, first, second, whole = (ByKey(make()) for _ in range(4))
    for seed, sliced in enumerate([driver, first, second, driver]):
        if seed == 3:
            before = driver.compute(), first.compute()
            driver.merge_state(pickle.loads(pickle.dumps(first)))
            driver.merge_state(second.metric_state)
            driver.merge_state(ByKey(make()))
            assert len(driver.compute()) == 4 and len(before[0]) == len(first.compute()) == 2
        for metric in (sliced, whole):
            metric.update(["all", f"only {seed}"] * 12, *draw(seed, 24))
    if name == "plain items":
        assert driver.compute() == whole.compute()
    else:
        same(driver.compute(), whole.compute())


def test_a_refused_merge_changes_nothing():
    sliced, by_number, maxima = ByKey(SumMetric()), ByKey(SumMetric()), ByKey(MaxMetric())
    for metric, key in [(sliced, "a"), (by_number, 1), (maxima, "a")]:
        metric.update(key, 2.0)
    for other, words in [
        (by_number, "mixed types"),
        (maxima, "slices of MaxMetric"),
        (maxima.metric_state, "Build both metrics alike"),
        (metricsync.Scalars(), "Build both metrics alike"),
        ({}, "without the states ['slices']"),
        (3, "got a int"),
    ]:
        assert words in refusal((TypeError, ValueError), sliced.merge_state, other)
    assert sliced.compute() == {"a": 2}


@pytest.mark.parametrize("on_member", [False, True])
def test_compute_on_cpu_keeps_lists_on_the_host_through_moves_and_merges(on_member):
    members = {"rows": CatMetric(compute_on_cpu=on_member), "sum": SumMetric()}
    sliced = ByKey(MetricCollection(members), compute_on_cpu=not on_member)
    sliced.update("a", torch.ones(2))
    sliced.merge_state(copy.deepcopy(sliced))
    sliced.update("b", torch.ones(2))
    sliced.to("meta")
    assert sliced.compute_on_cpu and sliced.slices[-1].by_key["b"][0]["value"][0].is_cpu
    rows, total = sliced.union.unpack(sliced.slices[:-1], sliced.device)["a"]
    assert [item.is_cpu for item in rows["value"]] == [True, True] and total["sum_value"].is_meta


class Features(torch.nn.Identity):
    num_features = 4


@pytest.mark.parametrize("shard_above", [math.inf, 0])
@on_ranks()
def test_a_compute_that_draws_gives_every_rank_the_first_ranks_value(shard_above):
    metricsync.configure(shard_above=shard_above)
    make = functools.partial(KernelInceptionDistance, Features(), subsets=3, subset_size=5)
    sliced, whole = pickle.loads(pickle.dumps(ByKey(make()))), ByKey(make(), sync_on_compute=False)
    for real, rows in enumerate(torch.randn(2, 40, 4, generator=torch.Generator().manual_seed(0))):
        sliced.update([0, 1] * 10, rows.chunk(2)[rank()], real=bool(real))
        whole.update([0, 1] * 20, rows, real=bool(real))
    torch.manual_seed(0)
    expected = whole.compute()
    torch.manual_seed(rank())
    same(sliced.compute(), expected)
    metricsync.configure(shard_above=None)


@on_ranks()
def test_ranks_that_share_a_seed_resample_a_key_differently():
    sliced = ByKey(BootStrapper(SumMetric(), 10, raw=True))
    torch.manual_seed(0)
    sliced.update("a", torch.full((30,), 1000.0 ** rank()))
    totals = sliced.compute()["a"]["raw"].long()
    assert (totals // 1000 != totals % 1000).any()  # the rows that each rank has drawn


@on_ranks()
def test_a_mean_state_of_unequal_numbers_of_updates_is_refused_as_it_is_without_keys():
    sliced = ByKey(Holder(torch.tensor(0.0), "mean"))
    for _ in range(1 + rank()):
        sliced.update("ants", 1.0)
    assert "In the slice 'ants'" in refusal(MismatchError, sliced.compute)
