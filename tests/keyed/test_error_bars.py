import copy
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Holder, alone, binary, exactly, on_ranks, rank, refusal, same, world
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, MinMetric, PearsonCorrCoef
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryCalibrationError,
    BinaryF1Score,
    BinaryROC,
    MulticlassRecall,
)
from torchmetrics.image import StructuralSimilarityIndexMeasure
from torchmetrics.retrieval import RetrievalMRR
from torchmetrics.text import WordErrorRate
from torchmetrics.wrappers import BootStrapper, MinMaxMetric, Running

import metricsync
from metricsync import ByKey, ErrorBars, Estimate, MismatchError, Resumable, VersionError
from metricsync.keyed import error_bars


def estimate(metric, *columns, ids=None, **options):
    bars = ErrorBars(metric, sync_on_compute=False, **options)
    bars.update(*columns, ids=range(len(columns[0])) if ids is None else ids)
    return bars.compute()


def normal(seed, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def agree(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            agree(found[key], expected[key])
    else:
        same([found.value, found.stderr], [expected.value, expected.stderr], rtol=1e-4, atol=1e-6)
        found - expected  # which is refused unless the ids are the same


# The standard error.


def test_the_replicates_are_the_plain_metric_without_each_group():
    columns, groups = binary(0, 300), torch.from_numpy((error_bars._hash_ids(range(300)) & 0xFFFFFFFF) % 8)
    found = estimate(BinaryAUROC(), *columns, groups=8)
    replicates = torch.stack(
        [BinaryAUROC()(*(each[groups != group] for each in columns)) for group in range(8)]
    )
    same(found.value, BinaryAUROC()(*columns))
    same(found.stderr, (7 / 8 * (replicates - replicates.mean()).square().sum()).sqrt())
    low, high = found.interval(0.9)
    same([high - found.value, found.value - low], [1.894579 * found.stderr] * 2)  # from a table of t


def test_the_standard_error_of_a_mean_is_the_textbook_one():
    samples = [normal(seed, 500) for seed in range(20)]
    ratios = [estimate(MeanMetric(), values).stderr / (values.std() / 500**0.5) for values in samples]
    assert abs(torch.stack(ratios).square().mean().sqrt() - 1) < 0.08


def test_the_standard_error_of_an_auroc_is_delongs():
    ratios = []
    for seed in range(20):
        scores, labels = binary(seed, 500)
        wins = (scores[labels == 1, None] > scores[labels == 0]).float()
        variance = wins.mean(1).var() / wins.shape[0] + wins.mean(0).var() / wins.shape[1]
        ratios.append(estimate(BinaryAUROC(), scores, labels).stderr ** 2 / variance)
    assert abs(torch.stack(ratios).mean().sqrt() - 1) < 0.08


def test_the_interval_covers_the_truth_as_often_as_it_says_with_rows_that_vary_together():
    hits, patients = 0, torch.arange(300) // 5
    for seed in range(150):
        values = normal(seed, 60)[patients] + 0.3 * normal(seed + 1000, 300)
        low, high = estimate(MeanMetric(), values, ids=patients, groups=16).interval(0.8)
        hits += bool(low < 0 < high)
    assert 108 <= hits <= 132  # 120 give or take 4.9; with an id for each row it would be 70


@pytest.mark.parametrize("degrees", [1, 2, 9, 31, 1023])
def test_students_t_is_scipys(degrees):
    t, points = pytest.importorskip("scipy.stats").t(degrees), np.array([0, 0.1, 1, 2, 5, 12, math.inf])
    np.testing.assert_allclose(error_bars._t_tails(points, degrees), 2 * t.sf(points), rtol=1e-9)
    for tails in (0.5, 0.05, 1e-4):
        assert error_bars._t_quantile(tails, degrees) == pytest.approx(t.isf(tails / 2), rel=1e-8)


class Largest(CatMetric):
    def compute(self):
        return super().compute().max()


@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (BinaryAccuracy, [torch.arange(200) % 2] * 2),
        (BinaryAUROC, [torch.arange(200) % 2 + torch.rand(200) / 2, torch.arange(200) % 2]),
        (MeanMetric, [torch.full((2000,), 0.1)]),
        (Largest, [torch.rand(200)]),
    ],
)
def test_a_value_that_shows_no_variation_is_not_given_as_certain(make, columns):
    found = estimate(make(), *columns)
    assert found.stderr.isnan() and found.interval() == (-math.inf, math.inf) and str(found).endswith("± nan")


# Values of every form.


def test_vectors_tuples_and_dicts_keep_their_form():
    predictions, labels = torch.randint(3, (2, 300), generator=torch.Generator().manual_seed(0))
    predictions[labels == 2] = 2
    recall = estimate(MetricCollection({"recall": MulticlassRecall(3, average=None)}), predictions, labels)[
        "recall"
    ]
    same(recall.value, MulticlassRecall(3, average=None)(predictions, labels))
    assert recall.stderr.isnan().tolist() == [False, False, True] and recall.interval()[0].shape == (3,)
    curve = estimate(BinaryROC(thresholds=5), *binary(0, 300))
    same(tuple(each.value for each in curve), BinaryROC(thresholds=5)(*binary(0, 300)))


def test_text_and_a_metric_that_pools_its_states():
    words = np.random.default_rng(0).choice(["a", "cat", "sat"], (2, 60, 3))
    x, y = normal(0, 200), normal(0, 200) + normal(1, 200)
    for make, columns in [
        (WordErrorRate, [[" ".join(row) for row in side] for side in words]),
        (PearsonCorrCoef, [x, y]),
    ]:
        found = estimate(make(), *columns)
        same(found.value, make()(*columns))
        assert 0.01 < found.stderr < 0.06


class Labelled(MeanMetric):
    def update(self, value):
        super().update(value)

    def compute(self):
        return {"mean": super().compute().item(), "classes": torch.arange(int(self.weight))}


def test_numbers_get_error_bars_and_a_detection_metrics_labels_do_not():
    found = estimate(Labelled(), normal(0, 50))
    assert found["mean"].stderr > 0 and found["classes"].tolist() == list(range(50))


@pytest.mark.parametrize(
    ("value", "stderr", "text"),
    [(0.91234, 0.0042, "0.912 ± 0.004"), (0.91234, 0.0123, "0.912 ± 0.012"), (1234.5, 56.0, "1234 ± 56")],
)
def test_an_estimate_prints_the_digits_that_matter(value, stderr, text):
    found = Estimate(torch.tensor(value), torch.tensor([value - stderr, value + stderr]).double(), "")
    assert repr(found) == f"{found}" == text and float(found) == pytest.approx(value)
    assert f"{found:.1f}" == f"{value:.1f} ± {stderr:.1f}"


# Ids, and comparisons.


def test_an_id_is_the_same_in_every_form():
    ids, values = list(range(-5, 95)), normal(0, 100)
    expected = estimate(MeanMetric(), values, ids=ids)
    for form in [
        tuple(ids),
        torch.tensor(ids, dtype=torch.int8),
        torch.tensor(ids)[:, None],
        list(torch.tensor(ids)),
        np.array(ids, np.int32),
        np.array(ids, object),
        list(map(str, ids)),
        np.array(ids).astype(str),
        np.array(ids).astype(bytes),
    ]:
        exactly(
            estimate(MeanMetric(), values, ids=form).to_dict()["replicates"], expected.to_dict()["replicates"]
        )
    bars = ErrorBars(MeanMetric())
    for id_, value in zip(ids, values):
        bars.update(value.repeat(2), ids=id_)
    agree(bars.compute(), estimate(MeanMetric(), values.repeat(2), ids=ids * 2))


def test_the_hash_is_the_same_in_every_process_and_release():
    hashes = error_bars._hash_ids([0, "a cat", "007", 7, 2**70]).view(np.uint64).tolist()
    assert hashes[0] == 0xE220A8397B1DCDAF and len(set(hashes)) == 5  # SplitMix64's first output
    assert hashes[1] == 0x58D67FC93D244D0F


def test_a_comparison_is_that_of_the_paired_rows():
    first = normal(0, 400) + 5
    second = first - 0.02 - 0.1 * normal(1, 400)
    a, b, expected = (estimate(MeanMetric(), values.double()) for values in (first, second, first - second))
    same([(a - b).value, (a - b).stderr], [expected.value, expected.stderr], rtol=1e-2, atol=0)
    assert (a - b).stderr < a.stderr / 5 and (a - b).p_value < 0.01
    same((a - b).interval(1 - (a - b).p_value.item())[0].item(), 0.0, rtol=0, atol=1e-6)
    same((a / b).stderr, (a - b).stderr / b.value, rtol=0.05, atol=0)
    same(((a - b) / b).p_value, (a / b).p_value, rtol=0.01, atol=0)
    assert (a - 5).p_value > 0.05 and not hasattr(a, "p_value")


def test_two_runs_of_one_model_do_not_differ():
    values, order = normal(0, 5000) + 3, torch.randperm(5000, generator=torch.Generator().manual_seed(0))
    a, b = estimate(MeanMetric(), values), estimate(MeanMetric(), values[order], ids=order)
    assert a.to_dict() != b.to_dict() and (a - b).stderr.isnan() and (a - a).p_value == 1


@pytest.mark.parametrize(
    "options", [{"ids": [*range(99), 100]}, {"ids": [*range(99), 0]}, {"ids": range(1, 101)}, {"groups": 16}]
)
def test_other_ids_cannot_be_paired(options):
    a, b = estimate(MeanMetric(), normal(0, 100)), estimate(MeanMetric(), normal(0, 100), **options)
    assert "same ids" in refusal(ValueError, a.__sub__, b) and "same ids" in refusal(
        ValueError, a.__truediv__, b
    )


def test_an_estimate_is_plain_data():
    a, b = (
        estimate(MulticlassRecall(2, average=None), binary(seed, 99)[1], binary(0, 99)[1]) for seed in (1, 2)
    )
    for twin in (
        Estimate.from_dict(json.loads(json.dumps(a.to_dict()))),
        pickle.loads(pickle.dumps(a)),
        copy.deepcopy(a),
    ):
        exactly([(twin - b).interval(), (twin - b).p_value], [(a - b).interval(), (a - b).p_value])
    exactly(Estimate.from_dict((a / b).to_dict()).p_value, (a / b).p_value)
    assert "Upgrade" in refusal(VersionError, Estimate.from_dict, a.to_dict() | {"format": 2})
    assert "to_dict()" in refusal(ValueError, Estimate.from_dict, {"value": 1})
    assert "level=95" in refusal(ValueError, a.interval, 95)


def pickled_sample():
    bars = ErrorBars(BinaryAccuracy(), groups=4)
    bars.update(torch.arange(40) % 2, torch.arange(40) % 3 // 2, ids=[f"doc {row}" for row in range(40)])
    bars.compute()
    return bars


def test_the_stored_pickle_opens_pairs_and_goes_on():
    """It holds what `pickled_sample` returns."""
    stored, fresh = pickle.loads(Path(__file__).with_name("error_bars.pickle").read_bytes()), pickled_sample()
    agree(stored.compute(), fresh.compute())
    for bars in (stored, fresh):
        bars.update(*binary(0, 30), ids=range(30))
    agree(stored.compute(), fresh.compute())


# Refusals.


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (MaxMetric, "MaxMetric, because it takes a minimum or a maximum"),
        (lambda: MetricCollection([MeanMetric(), MinMetric()]), "MinMetric"),
        (lambda: Holder(torch.tensor(0.0), "max"), "a maximum"),
        (lambda: MinMaxMetric(MeanMetric()), "a maximum"),
        (lambda: RetrievalMRR(aggregation="min"), "a maximum"),
        (lambda: BinaryCalibrationError(norm="max"), "a maximum"),
        (StructuralSimilarityIndexMeasure, "Give it a data_range"),
        (lambda: Running(MeanMetric()), "the rows alone"),
        (lambda: BootStrapper(MeanMetric()), "the rows alone"),
        (lambda: MeanMetric, "Pass a Metric"),
    ],
)
def test_a_metric_without_an_honest_error_bar_is_refused(make, words):
    assert words in refusal(TypeError, ErrorBars, make())


def test_data_without_an_honest_error_bar_is_refused():
    assert "groups=1" in refusal(ValueError, ErrorBars, MeanMetric(), groups=1)
    assert "shape depends on the data" in refusal(ValueError, estimate, BinaryROC(), *binary(0, 100))
    few = torch.arange(100) % 10
    assert "distinct ids, which is too few" in refusal(
        ValueError, estimate, MeanMetric(), normal(0, 100), ids=few
    )
    queries = torch.arange(400) // 4
    assert estimate(RetrievalMRR(), *binary(0, 400), queries, ids=queries // 2).stderr > 0
    assert "ids=indexes" in refusal(ValueError, estimate, RetrievalMRR(), *binary(0, 400), queries)


@pytest.mark.parametrize(
    ("ids", "labels", "words"),
    [
        (None, [0, 1], "needs ids"),
        (torch.ones(2), [0, 1], "got float"),
        (torch.ones(2).bool(), [0, 1], "got bool"),
        (torch.ones(2, 2).long(), [0, 1], "of shape (2, 2)"),
        ([1, 2, 3], [0, 1], "3 ids and 2 rows"),
        ([1, 2], [0, 7], "Detected the following values"),
    ],
)
def test_a_refused_update_changes_nothing(ids, labels, words):
    bars = ErrorBars(BinaryAccuracy())
    bars.update(*binary(0, 50), ids=range(50))
    text = refusal(
        (TypeError, ValueError, RuntimeError), bars.update, torch.ones(2), torch.tensor(labels), ids=ids
    )
    assert words in text and "ByKey" not in text
    bars.update(torch.empty(0), torch.empty(0).long(), ids=[])
    agree(bars.compute(), estimate(BinaryAccuracy(), *binary(0, 50)))


# Wherever a metric works.


def report():
    return MetricCollection([BinaryF1Score(), BinaryAUROC()])


@pytest.mark.parametrize("shard_above", [None, math.inf])
@on_ranks(world=3)
def test_nothing_depends_on_the_ranks_the_batches_or_the_order(shard_above):
    """Rank 1 is idle."""
    metricsync.configure(shard_above=shard_above)
    (scores, labels), bars, resumed = binary(0, 400), ErrorBars(report()), ErrorBars(report())
    expected = estimate(report(), scores, labels)
    for rows in torch.randperm(400, generator=torch.Generator().manual_seed(0)).split(64)[rank() // 2 :: 2]:
        if rank() != 1:
            bars.update(scores[rows], labels[rows], ids=rows)
    agree(metricsync.async_compute(bars).result(), expected)
    Resumable(resumed).load_state_dict(Resumable(bars).state_dict())
    agree(resumed.compute(), expected)
    if (found := metricsync.compute({"bars": bars}, dst=1)) is not None:
        agree(found["bars"], expected)
    metricsync.configure(shard_above=None)


class CountsComputes(MeanMetric):
    computes = 0

    def compute(self):
        CountsComputes.computes += 1
        return super().compute()


@on_ranks(world=3)
def test_the_ranks_divide_the_computes():
    bars, CountsComputes.computes = ErrorBars(CountsComputes()), 0
    bars.update(normal(rank(), 200), ids=torch.arange(200) * world() + rank())
    bars.compute()
    assert CountsComputes.computes == 11


@on_ranks()
def test_every_rank_refuses_and_can_go_on():
    queries = torch.arange(200) // 2
    split, few, unlike = (
        ErrorBars(RetrievalMRR()),
        ErrorBars(MeanMetric()),
        ErrorBars(MeanMetric(), 8 + rank()),
    )
    split.update(*binary(rank(), 200), queries, ids=queries + 1000 * rank())
    few.update(torch.ones(3), ids=[1, 2, 3])
    assert "ids=indexes" in refusal(ValueError, split.compute)
    assert "about 3 distinct ids" in refusal(ValueError, few.compute)
    assert "9 groups" in refusal(MismatchError, unlike.compute)
    few.update(normal(rank(), 50), ids=range(50))
    assert few.compute().stderr > 0


@pytest.mark.parametrize("shard_above", [None, 0])
@on_ranks()
def test_each_slice_gets_its_error_bars(shard_above):
    metricsync.configure(shard_above=shard_above)
    (scores, labels), keys, ids = binary(0, 240), torch.arange(240) % 3 // 2, torch.arange(240)
    logits, sliced = scores.logit() / 4 + 0.2, ByKey(ErrorBars(BinaryAccuracy(), groups=8))
    for rows in ids.split(60)[rank() :: 2]:
        sliced.update(keys[rows], logits[rows], labels[rows], ids=rows)
    expected = {
        key: estimate(BinaryAccuracy(), logits[own].sigmoid(), labels[own], ids=ids[own], groups=8)
        for key, own in enumerate([keys == 0, keys == 1])
    }
    agree(sliced.compute(), expected)
    agree(metricsync.async_compute(sliced).result(), expected)
    assert sliced([0, 1], torch.ones(2), torch.arange(2), ids=range(2))[1].value == 1
    metricsync.configure(shard_above=None)


@pytest.mark.parametrize("dist_sync_on_step", [False, True])
@on_ranks()
def test_forward_gives_the_batchs_value_however_few_its_ids(dist_sync_on_step):
    bars, values = ErrorBars(MeanMetric(), dist_sync_on_step=dist_sync_on_step), normal(0, 40)
    for step in torch.arange(40).view(5, 2, 4):
        found = bars(values[step[rank()]], ids=step[rank()])
        same(found.value, alone(MeanMetric)(values[step if dist_sync_on_step else step[rank()]]))
        assert found.stderr.isnan()
    agree(bars.compute(), estimate(MeanMetric(), values))


def test_members_of_a_collection_merges_and_resets():
    both = MetricCollection({"f1": ErrorBars(BinaryF1Score()), "auroc": ErrorBars(BinaryAUROC())})
    other, (scores, labels) = ErrorBars(BinaryF1Score()), binary(0, 90)
    both.update(*binary(1, 30), ids=range(30))
    both.reset()
    for rows in torch.arange(60).split(30):
        both.update(scores[rows], labels[rows], ids=rows)
    agree(both.compute()["auroc"], estimate(BinaryAUROC(), scores[:60], labels[:60]))
    other.update(scores[60:], labels[60:], ids=range(60, 90))
    other.merge_state(both["f1"])
    agree(other.compute(), estimate(BinaryF1Score(), scores, labels))
    assert "alike" in refusal(ValueError, other.merge_state, ErrorBars(BinaryF1Score(), groups=8))


def test_a_group_whose_documents_are_all_ignored_is_no_error():
    scores, labels = binary(0, 400)
    queries = torch.arange(400) // 10
    labels[queries % 3 == 0] = -100
    bars, plain = ErrorBars(RetrievalMRR(ignore_index=-100)), RetrievalMRR(ignore_index=-100)
    for rows in torch.arange(400).chunk(10):
        bars.update(scores[rows], labels[rows], queries[rows], ids=queries[rows])
        plain.update(scores[rows], labels[rows], queries[rows])
    result = bars.compute()
    same(result.value, plain.compute())
    assert 0 < result.stderr < 0.1
