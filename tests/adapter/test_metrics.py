"""Built-in metrics that need a correction, wrappers, and users' own metrics, each against one process."""

import sys
import types
import warnings
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from helpers import Holder, alone, binary, feed, logged, on_ranks, ours, rank, refusal, same
from torchmetrics import CatMetric, MetricCollection, SumMetric, wrappers
from torchmetrics.classification import BinaryAccuracy, BinaryROC, BinaryStatScores, MulticlassStatScores

import metricsync
from metricsync.state.layout import QUIRKS, quirks_of


def pairs(seed, *shape):
    target, noise = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed))
    return target + seed + noise / 5, target + seed


def pictures(seed):
    return pairs(seed, 2 + seed, 1, 12, 12)


def sentences(seed):
    return ["the cat sat on a mat"[seed:], "a dog"], [["the cat sat on the mat"], ["a dog ran"[: 9 - seed]]]


def features(seed):
    return pairs(seed, 20, 1, 2, 2)[0], seed % 2 == 0


class Pixels(torch.nn.Flatten):
    num_features = 4


SCORED = {"return_sentence_level_score": True}
CORRECTED = [
    ("text.CHRFScore", SCORED, sentences),
    ("text.TranslationEditRate", SCORED, sentences),
    ("text.ExtendedEditDistance", SCORED, sentences),
    ("image.StructuralSimilarityIndexMeasure", {"return_full_image": True, "data_range": 1.0}, pictures),
    ("image.fid.FrechetInceptionDistance", {"feature": Pixels()}, features),
    ("image.mifid.MemorizationInformedFrechetInceptionDistance", {"feature": Pixels()}, features),
    ("image.RootMeanSquaredErrorUsingSlidingWindow", {}, pictures),
    *[
        ("regression.NormalizedRootMeanSquaredError", {"normalization": kind}, lambda seed: pairs(seed, 5))
        for kind in ("mean", "range", "std", "l2")
    ],
    ("regression.PearsonCorrCoef", {}, lambda seed: pairs(seed, 1)),
    ("regression.PearsonCorrCoef", {"num_outputs": 2}, lambda seed: pairs(seed, 3 + seed, 2)),
    ("regression.ConcordanceCorrCoef", {}, lambda seed: pairs(seed, 1)),
]


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"torchmetrics.{module}"), name, None)


def equals_one_process(index):
    path, options, batch = CORRECTED[index]
    metric, reference = ours(find(path), **options), alone(find(path), **options)
    feed(metric, reference, [[], [batch(0)], [batch(1)], [batch(2)]])
    same(metric.compute(), reference.compute(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("index", range(len(CORRECTED)), ids=[row[0] for row in CORRECTED])
def test_corrected_metrics_with_an_idle_rank(ranks, index):
    if find(CORRECTED[index][0]) is None:
        pytest.skip(f"not in torchmetrics {torchmetrics.__version__}")
    ranks.run(equals_one_process, index, world=4)


@on_ranks()
def test_a_correlation_after_one_update_and_after_two():
    """torchmetrics 1.4 leaves its means with no dimension after a first update."""
    for later_batches in ([], [pairs(2, 4)]):
        metric, reference = (make(find("regression.PearsonCorrCoef")) for make in (ours, alone))
        feed(metric, reference, [[pairs(0, 4)], [pairs(1, 4), *later_batches]])
        same(metric.compute(), reference.compute())


def test_every_quirk_has_a_case():
    elsewhere = {"BERTScore", "MeanIoU", "MinMaxMetric"}  # below, and in the tests of checkpoints
    assert set(QUIRKS) <= {row[0].rpartition(".")[2] for row in CORRECTED} | elsewhere


def test_a_quirk_is_dropped_where_the_class_has_changed():
    pearson = find("regression.PearsonCorrCoef")
    assert quirks_of(pearson()).pool

    def update_with_a_variance(self, *batch):
        pearson.update(self, *batch)
        self.var_x = self.var_x / self.n_total

    later = type(
        "PearsonCorrCoef", (pearson,), {"update": update_with_a_variance, "__module__": "torchmetrics.x"}
    )
    assert quirks_of(later()).pool is None
    sliding = find("image.RootMeanSquaredErrorUsingSlidingWindow")()
    assert quirks_of(sliding).attributes == ("rmse_map",)
    sliding.add_state("rmse_map", torch.zeros(1), "sum")
    assert quirks_of(sliding).attributes == ()


def caught_while(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
        function()
    return [str(one.message) for one in caught if "one process" in str(one.message)]


@on_ranks()
def test_running_warns_once_when_its_window_is_too_short():
    running = metricsync.wrap(wrappers.Running(SumMetric(), window=2))
    running.update(1)
    assert caught_while(running.compute) == []
    running.update(1)
    (warning,) = caught_while(running.compute)
    assert "last batches" in warning


def tokenize(lines, length):
    ones = torch.ones(len(lines), length, dtype=torch.int64)
    return {"input_ids": ones, "attention_mask": ones}


@pytest.mark.skipif(find("functional.text.bert._preprocess_multiple_references") is None, reason="too old")
@on_ranks()
def test_bert_score_with_several_references_is_refused():
    metric = ours(
        find("text.bert.BERTScore"), model=torch.nn.Identity(), user_tokenizer=tokenize, max_length=4
    )
    metric.update(["a"], [["a", "b"]] if rank() else ["a"])
    assert "several references" in refusal(metricsync.StateError, metric.compute)


def scene(seed):
    draws = torch.rand(2, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    truth = {"boxes": 20 + 9 * draws[0, :, 0, :4], "masks": draws[0] < 0.5, "labels": torch.arange(3) % 2}
    found = {"boxes": truth["boxes"] + 4 * draws[1, :, 0, :4], "masks": truth["masks"] ^ (draws[1] < 0.1)}
    return [{**truth, **found, "scores": draws[1, :, 1, 1]}], [truth]


@pytest.mark.parametrize("subclassed", [False, True])
@on_ranks(world=3)
def test_mean_average_precision_of_boxes_and_masks(subclassed):
    from torchmetrics.detection import mean_ap

    class Overriding(mean_ap.MeanAveragePrecision):
        def _sync_dist(self, dist_sync_fn=None, process_group=None):
            super()._sync_dist(dist_sync_fn, process_group)

    # Boxes given as xywh need no conversion, so torchvision need not be installed.
    sys.modules.setdefault("torchvision.ops", types.SimpleNamespace(box_convert=lambda boxes, **_: boxes))
    flags = {name: True for name in vars(mean_ap) if name.startswith("_TORCHVISION")}
    with mock.patch.multiple(mean_ap, **flags):
        build = partial(Overriding if subclassed else mean_ap.MeanAveragePrecision, "xywh", ("bbox", "segm"))
        metric, reference = ours(build), alone(build)
    feed(metric, reference, [[scene(0), scene(1)], [], [scene(2)]])
    same(metric.compute(), reference.compute())


def tracker(metric):
    tracked = wrappers.MetricTracker(metric, maximize=True)
    tracked.increment()
    tracked.increment()
    return tracked


def values(seed):
    return (binary(seed, 4 + seed)[0],)


def labelled(seed):
    return binary(seed, 9 + seed)


WRAPPERS = {
    "Classwise": (
        lambda make: wrappers.ClasswiseWrapper(make(MulticlassStatScores, 2, average=None)),
        lambda seed: (labelled(seed)[0].round().long(), labelled(seed)[1]),
    ),
    "Multioutput": (
        lambda make: wrappers.MultioutputWrapper(make(CatMetric), 2),
        lambda seed: pairs(seed, 3, 2)[:1],
    ),
    "Multitask": (
        lambda make: wrappers.MultitaskWrapper({"a": make(BinaryROC), "b": make(BinaryStatScores)}),
        lambda seed: [dict.fromkeys("ab", column) for column in labelled(seed)],
    ),
    "MinMax": (lambda make: wrappers.MinMaxMetric(make(SumMetric)), values),
    "Running": (lambda make: wrappers.Running(make(SumMetric), window=9), values),
    "Tracker": (lambda make: tracker(make(SumMetric)), values),
    "Quotient": (lambda make: make(CatMetric) / make(SumMetric), values),
    "Nested": (
        lambda make: MetricCollection(
            {
                "in": MetricCollection([make(BinaryROC), make(BinaryStatScores)], prefix="p"),
                "out": make(BinaryROC),
            }
        ),
        labelled,
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
@on_ranks(world=3)
def test_wrappers_count_each_sample_once(name):
    build, batch = WRAPPERS[name]
    for wrapped in (False, True):
        metric = metricsync.wrap(build(lambda cls, *a, **k: cls(*a, **k))) if wrapped else build(ours)
        reference = build(alone)
        feed(metric, reference, [[batch(0), batch(1)], [], [batch(2)]])
        with logged(10) as exchanges:
            same(metric.compute(), reference.compute())
        assert len(exchanges) == 1 if wrapped else exchanges


@on_ranks()
def test_dist_sync_fn_on_a_wrapper_reaches_its_children():
    metric = ours(wrappers.BootStrapper, SumMetric(), num_bootstraps=3, sampling_strategy="multinomial")
    if rank():
        metric.update(torch.ones(5))
    with logged(10) as exchanges:
        assert metric.compute()["mean"] == 5
    assert len(exchanges) == 1


@on_ranks()
def test_compute_groups_may_differ_by_rank():
    def build(make):
        return MetricCollection({"low": make(BinaryAccuracy, 0.2), "high": make(BinaryAccuracy, 0.8)})

    metrics, reference = metricsync.wrap(build(ours)), build(alone)
    batches = [(torch.tensor([0.5]), torch.tensor([1])), (torch.tensor([0.9]), torch.tensor([1]))]
    for _ in range(3):
        feed(metrics, reference, [batches[:1], batches[1:]])
        same(metrics.compute(), reference.compute())
    assert len(metrics.compute_groups) == 2 - rank()


class OwnSync(Holder):
    def _sync_dist(self, dist_sync_fn=None, process_group=None):
        self.seen = dist_sync_fn(torch.tensor(len(self.value)), group=process_group)
        super()._sync_dist(dist_sync_fn, process_group)
        self.value = self.value[::-1]


@on_ranks()
def test_a_users_own_sync_is_honoured_on_uneven_lists_in_any_order():
    metric, total = metricsync.wrap(OwnSync([], None), local=[]), ours(SumMetric)
    total.update(1)
    for item in ["a", "b"] if rank() else []:
        metric.update(item)
    found = {id(one): one.compute() for one in [metric, total][:: -1 if rank() else 1]}
    assert list(found[id(metric)]) == ["b", "a"] and found[id(total)] == 2
    assert metric.seen == [0, 2] and type(metric) is OwnSync and len(metric.value) == 2 * rank()


@on_ranks()
def test_a_custom_reduction_of_a_list_gets_every_item():
    metric = ours(Holder, [], lambda items: torch.stack(items).prod())
    for item in [2, 3] if rank() else [5]:
        metric.update(torch.tensor(item))
    assert metric.compute() == 30


@pytest.mark.parametrize("members", [[0, 1], [0, 1, 2]])
@on_ranks(world=3)
def test_one_call_takes_its_process_groups_in_the_same_order_on_every_rank(members):
    metricsync.configure(timeout=5)
    group = dist.new_group(members)
    everyone = metricsync.wrap(SumMetric())
    metrics = [everyone, metricsync.wrap(SumMetric(), group=group)] if rank() in members else [everyone]
    for metric in metrics:
        metric.update(1)
    with metricsync.synced(*(metrics[::-1] if rank() == 1 else metrics)):
        assert [metric.compute() for metric in metrics] == [3, len(members)][: len(metrics)]
