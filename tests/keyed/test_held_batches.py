"""Batches that ByKey holds back give the values of batches that are split at once, to every reader."""

import copy
import math
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torchmetrics
from helpers import binary, on_ranks, rank, refusal, same, warned
from torchmetrics import CatMetric, MeanMetric, MetricCollection, SumMetric, classification, retrieval
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, MulticlassAUROC
from torchmetrics.wrappers import ClasswiseWrapper, Running

import metricsync
from metricsync import ByKey, Resumable
from metricsync.keyed import held
from metricsync.keyed.columns import MOST_KEYS
from metricsync.lightning.rollback import SavedAttributes
from metricsync.search import metrics_in


def holds_rows(sliced):
    return sliced._held_batches() is not None


def scores(*shape, classes=2):
    """Logits in two batches of three."""

    def draw(rows, step):
        logits = 3 * torch.randn(rows, *shape)
        probabilities = logits.softmax(1) if classes > 2 else logits.sigmoid()
        labels = torch.randint(classes, (rows,) if classes > 2 else logits.shape)
        return logits if step % 3 else probabilities, labels

    return draw


def numbers(count, *shape):
    return lambda rows, step: [torch.rand(rows, *shape) + 0.1 for _ in range(count)]


def queries(rows, step):
    return torch.rand(rows), torch.randint(2, (rows,)), torch.randint(3, (rows,))


def named(module, names, *args, **kwargs):
    return MetricCollection({name: getattr(module, name)(*args, **kwargs) for name in names.split()})


FAMILIES = {
    "binary": (
        lambda: named(
            classification,
            "BinaryF1Score BinaryConfusionMatrix BinaryAUROC BinaryCalibrationError BinaryHingeLoss",
            ignore_index=-1,
        ),
        scores(),
    ),
    "multiclass": (
        lambda: named(
            classification,
            "MulticlassF1Score MulticlassConfusionMatrix MulticlassAUROC MulticlassCalibrationError "
            "MulticlassHingeLoss MulticlassExactMatch",
            3,
        ),
        scores(3, classes=3),
    ),
    "multilabel": (
        lambda: named(
            classification,
            "MultilabelF1Score MultilabelConfusionMatrix MultilabelAUROC MultilabelExactMatch",
            3,
        ),
        scores(3),
    ),
    "binned": (lambda: BinaryAUROC(thresholds=7), scores(2)),
    "classwise": (
        lambda: ClasswiseWrapper(classification.MulticlassRecall(3, average=None)),
        scores(3, classes=3),
    ),
    "composed": (lambda: 1 - BinaryAccuracy(), scores()),
    "regression": (
        lambda: named(
            torchmetrics,
            "MeanSquaredError MeanAbsoluteError MeanSquaredLogError MeanAbsolutePercentageError R2Score "
            "SymmetricMeanAbsolutePercentageError WeightedMeanAbsolutePercentageError RelativeSquaredError "
            "ExplainedVariance PearsonCorrCoef SpearmanCorrCoef KendallRankCorrCoef",
        ),
        numbers(2),
    ),
    "two outputs": (
        lambda: named(
            torchmetrics,
            "MeanSquaredError PearsonCorrCoef SpearmanCorrCoef KendallRankCorrCoef",
            num_outputs=2,
        ),
        numbers(2, 2),
    ),
    "aggregates": (lambda: named(torchmetrics, "SumMetric MaxMetric MinMetric CatMetric"), numbers(1)),
    "weighted": (MeanMetric, numbers(2, 3)),
    "retrieval": (retrieval.RetrievalMRR, queries),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAMILIES)
def test_holding_back_changes_no_value(name):
    (make, draw), _ = FAMILIES[name], torch.manual_seed(0)
    sliced, at_once = ByKey(make()), ByKey(make())
    at_once._holding_rule = held.HoldingRule()
    for step, rows in enumerate([9, 12, 12, 12, 1, 12, 7]):
        keys, batch = torch.randint(3, (rows,)), draw(rows, step)
        keys[0] = 3  # a key with one row in each batch
        for metric in (sliced, at_once):
            metric.update(keys, *batch)
        assert holds_rows(sliced) and not holds_rows(at_once)
    same(sliced.compute(), at_once.compute(), rtol=1e-4, atol=1e-5)


def test_every_listed_class_is_among_the_families():
    members = [member for make, _ in FAMILIES.values() for member in metrics_in(make())]
    assert set(map(held._owner_of_update, members)) == held._COUNTING | held._ARITHMETIC


class OwnSum(SumMetric):
    def update(self, value):
        super().update(value.mean())


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (OwnSum, [torch.ones(2)]),
        (lambda: Running(SumMetric()), [torch.ones(2)]),
        (lambda: ByKey(SumMetric()), [torch.arange(2), torch.ones(2)]),
        (lambda: MulticlassAUROC(3), [torch.rand(2, 3).bfloat16(), torch.arange(2)]),
        (MeanMetric, [torch.ones(2, 2), torch.ones(2)]),
        (SumMetric, [torch.ones(2, 2**20)]),
    ],
)
def test_what_would_not_be_exact_or_is_large_is_split_at_once(make, batch):
    sliced = ByKey(make())
    sliced.update([0, 0], *batch)
    assert not holds_rows(sliced)


def test_a_bad_batch_raises_at_its_call_and_the_held_rows_stay():
    sliced = ByKey(BinaryAccuracy())
    for keys, labels, words in [
        ([1, 2], [1, 7], "could not update the slice 2"),
        (["a", "b"], [1, 1], "mixed types"),
        ([1], [1, 1], "1 keys and 2 rows"),
    ]:
        sliced.update([0, 1], torch.ones(2), torch.tensor([1, 0]))
        errors = RuntimeError, TypeError, ValueError
        assert words in refusal(errors, sliced.update, keys, torch.ones(2), torch.tensor(labels))
    assert sliced.compute() == {0: 1, 1: 0}


def test_held_keys_count_toward_the_limit():
    sliced = ByKey(SumMetric())
    sliced.update(torch.arange(MOST_KEYS), torch.ones(MOST_KEYS))
    assert "20,001 keys" in refusal(ValueError, sliced.update, [0, -1], torch.ones(2))
    assert len(sliced._held_batches().key_numbers) == MOST_KEYS


def test_a_nan_warns_at_its_call_and_only_then():
    sliced = ByKey(MeanMetric())
    with warned() as texts:
        sliced.update([0, 0], torch.tensor([1, math.nan]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(texts) == 1 and sliced.compute() == {0: 1}


def test_the_caller_may_reuse_its_buffers_and_change_its_modes():
    sliced, keys, values = ByKey(CatMetric()), torch.arange(2), torch.ones(2)
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
        with mode():
            sliced.update(keys, value=values)
        keys.copy_(keys.flip(0))
        values += torch.tensor([1, 2])
    assert len(sliced._held_batches().batches) == 3
    assert {key: rows.tolist() for key, rows in sliced.compute().items()} == {0: [1, 3, 3], 1: [1, 2, 5]}


@pytest.mark.parametrize(("rows", "width", "most_batches"), [(20_000, 1, 3), (4, 2**17, 4), (1, 1, 1024)])
def test_the_held_rows_are_bounded(rows, width, most_batches):
    sliced = ByKey(SumMetric())
    for step in range(1, most_batches + 1):
        sliced.update([0] * rows, torch.ones(rows, width))
        assert holds_rows(sliced) == (step < most_batches)
    assert sliced.compute() == {0: rows * width * most_batches}


def test_a_metric_with_thresholds_never_gets_more_rows_than_a_batch_had():
    sliced, module = ByKey(BinaryAUROC(thresholds=5)), classification.precision_recall_curve
    for seed in range(5):
        sliced.update([0] * 7 + [1], *binary(seed, 8))
    name = "_binary_precision_recall_curve_update"
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy:
        sliced.compute()
    assert [len(call.args[0]) for call in spy.call_args_list] == [7, 7, 7, 7, 7, 5]


def new():
    return ByKey(SumMetric())


def filled(load, source):
    load(target := new(), source)
    return target.compute()


def while_synced(sliced):
    with sliced.sync_context():
        return ByKey.compute(sliced)


def after_a_filler(sliced):
    with metricsync.uncounted():
        sliced.update([0], torch.ones(1))
        assert sliced([0], torch.ones(1)) == {0: 1}
    return sliced.compute()


def after_another_metric(sliced):
    """Each rank lends the states that the other asks for first."""
    other = new()
    other.update([0], torch.ones(1))
    return [metric.compute() for metric in [sliced, other][:: 1 - 2 * rank()]][rank()]


READERS = {
    "compute": lambda sliced: sliced.compute(),
    "one exchange": metricsync.compute,
    "background": lambda sliced: metricsync.async_compute(sliced).result(),
    "sync": while_synced,
    "copy": lambda sliced: copy.copy(sliced).compute(),
    "deepcopy": lambda sliced: copy.deepcopy(sliced).compute(),
    "pickle": lambda sliced: pickle.loads(pickle.dumps(sliced)).compute(),
    "state_dict": lambda sliced: filled(ByKey.load_state_dict, sliced.state_dict()),
    "checkpoint": lambda sliced: filled(
        lambda target, saved: Resumable(target).load_state_dict(saved), Resumable(sliced).state_dict()
    ),
    "merge_state": lambda sliced: filled(ByKey.merge_state, sliced),
    "metric_state": lambda sliced: filled(ByKey.merge_state, sliced.metric_state),
    "to": lambda sliced: sliced.to(torch.float64).compute(),
    "uncounted": after_a_filler,
    "loan": after_another_metric,
}


@pytest.mark.parametrize("shard_above", [math.inf, 0])
@on_ranks()
def test_every_reader_sees_the_held_rows_once(shard_above):
    metricsync.configure(shard_above=shard_above)
    for name, read in READERS.items():
        sliced = metricsync.wrap(new(), name=name)
        sliced.persistent(True)
        for _ in range(2):
            sliced.update([0, 1], torch.tensor([1.0, 2.0]))
        assert holds_rows(sliced)
        assert read(sliced) == {0: 4, 1: 8}, name
        sliced.update([1], torch.ones(1))
        assert sliced.compute() == {0: 4, 1: 10}, name
    metricsync.configure(shard_above=None)


def test_a_move_takes_the_held_rows_along():
    sliced = new()
    sliced.update([0], torch.ones(1))
    assert sliced.to("meta").slices[-1].by_key[0][0]["sum_value"].is_meta


def test_a_reset_or_a_load_drops_the_held_rows():
    sliced, saved = new(), new()
    saved.persistent(True)
    saved.update([5], torch.ones(1))
    sliced.update([0], torch.ones(1))
    sliced.reset()
    assert sliced.metric_state == {"slices": []}
    sliced.update([0], torch.ones(1))
    sliced.load_state_dict(saved.state_dict())
    assert sliced.compute() == {5: 1}


@pytest.mark.parametrize("dist_sync_on_step", [False, True])
def test_forward_gives_the_batch_alone_and_keeps_the_held_rows(dist_sync_on_step):
    sliced = ByKey(SumMetric(), dist_sync_on_step=dist_sync_on_step)
    sliced.update([0], torch.ones(1))
    assert sliced([0, 1], torch.tensor([2.0, 3.0])) == {0: 2, 1: 3}
    assert sliced.compute() == {0: 3, 1: 3}


@pytest.mark.parametrize("flushes", [False, True])
def test_a_step_that_lightning_undoes_leaves_the_earlier_held_rows(flushes):
    sliced = ByKey(SumMetric(), sync_on_compute=False)
    sliced.update([0], torch.ones(1))
    saved = SavedAttributes([sliced])
    sliced.update([0, 1], torch.ones(2))
    if flushes:
        assert sliced.compute() == {0: 2, 1: 1}
    saved.restore()
    sliced.update([2], torch.ones(1))
    assert sliced.compute() == {0: 1, 2: 1}
