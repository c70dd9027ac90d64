"""One process as one shard, and the parity check of a release of torchmetrics."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torchmetrics
from helpers import binary, exactly, ours, same, warned
from torchmetrics import classification as classify
from torchmetrics import retrieval
from torchmetrics.classification import BinaryAUROC, auroc

import metricsync
from metricsync.sharded import eligibility, why_not_shardable


@pytest.fixture(autouse=True)
def nothing_admitted_yet():
    with mock.patch.multiple(eligibility, _parity_failures={}, _warned_of=set()):
        yield
    metricsync.configure(shard_above=None)


@pytest.fixture
def one_shard():
    with mock.patch.object(eligibility, "compute_whole", wraps=eligibility.compute_whole) as spy:
        yield spy


def test_a_bound_metric_takes_one_shard_for_the_epoch_and_stock_s_code_for_a_small_batch(one_shard):
    metric, reference = ours(BinaryAUROC), BinaryAUROC()
    for seed in range(4):
        preds, target = binary(seed, 4000)
        exactly(metric(preds.requires_grad_(), target), reference(preds, target))
    assert not one_shard.called
    same(metric.compute(), reference.compute())
    assert one_shard.call_count == 1


@pytest.mark.parametrize(("above", "calls"), [(0, 1), (math.inf, 0)])
def test_the_setting_applies_to_one_process(one_shard, above, calls):
    metricsync.configure(shard_above=above)
    metric = ours(BinaryAUROC)
    metric.update(*binary(0, 20_000 if above else 20))
    metric.compute()
    assert one_shard.call_count == calls


@pytest.mark.parametrize(("queries", "calls"), [(3, 0), (40, 1)])
def test_small_retrieval_with_tied_scores_takes_one_shard_unless_it_has_few_queries(
    one_shard, queries, calls
):
    metric, reference, (preds, target) = (
        ours(retrieval.RetrievalMAP),
        retrieval.RetrievalMAP(),
        binary(0, 400),
    )
    for one in (metric, reference):
        one.update((preds * 4).round(), target, torch.arange(400) % queries)
    expected = reference.compute()
    with mock.patch("torchmetrics.retrieval.base._flexible_bincount", wraps=torch.bincount) as stock_s_loop:
        why_not_shardable(metric)
        stock_s_loop.reset_mock()
        same(metric.compute(), expected)
    assert (one_shard.call_count, stock_s_loop.call_count) == (calls, 1 - calls)


def test_targets_that_require_grad_keep_their_gradient():
    metricsync.configure(shard_above=0)
    batch = binary(0, 60)[0], torch.linspace(0, 3, 60, requires_grad=True), torch.arange(60) % 4
    values = [
        one(*batch) for one in (ours(retrieval.RetrievalNormalizedDCG), retrieval.RetrievalNormalizedDCG())
    ]
    assert values[0].requires_grad == values[1].requires_grad
    exactly(*values)


def test_a_new_release_that_computes_alike_is_admitted_once_and_in_silence(capsys):
    state = torch.get_rng_state()
    with (
        mock.patch.object(torchmetrics, "__version__", "1.99.0"),
        mock.patch.object(eligibility, "_find_difference", wraps=eligibility._find_difference) as comparisons,
        warned() as texts,
    ):
        assert [why_not_shardable(BinaryAUROC()) for _ in range(3)] == [None] * 3
    assert comparisons.call_count == 1 and not texts and capsys.readouterr() == ("", "")
    exactly(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "change",
    [lambda value: value + 1e-3, torch.Tensor.double, torch.atleast_1d, lambda value: {"auc": value}],
)
def test_a_release_that_computes_otherwise_keeps_its_value_with_one_warning(change):
    metricsync.configure(shard_above=0)
    stock = auroc._binary_auroc_compute
    with (
        mock.patch.object(auroc, "_binary_auroc_compute", lambda *args: change(stock(*args))),
        warned() as texts,
    ):
        for max_fpr in (None, None, 0.5):
            metric, reference = ours(BinaryAUROC, max_fpr), BinaryAUROC(max_fpr)
            exactly(metric(*binary(0, 50)), reference(*binary(0, 50)))
            assert "in another way" in why_not_shardable(metric)
    assert len(texts) == 1 and "BinaryAUROC does not agree" in texts[0]


def test_an_option_that_a_release_adds_is_compared_too():
    class BinaryAUROC(classify.BinaryAUROC):
        __module__ = "torchmetrics.newer"

        def __init__(self, percent=False):
            super().__init__()
            self.percent = percent

        def compute(self):
            return super().compute() * (100 if self.percent else 1)

        compute.__module__ = __module__

    assert why_not_shardable(BinaryAUROC()) is None
    with pytest.warns(UserWarning, match="does not agree"):
        assert why_not_shardable(BinaryAUROC(percent=True))


def test_the_user_s_aggregation_never_sees_the_samples():
    aggregation = mock.Mock()
    assert why_not_shardable(partial(retrieval.RetrievalMRR, aggregation=aggregation)()) is None
    assert not aggregation.called


def scores_and_queries():
    return *binary(0, 20_000), torch.arange(20_000) % 500


def scores_and_noise():
    return binary(0, 20_000)[0], binary(0, 20_000)[0] + binary(1, 20_000)[0]


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("build", "make_batch"),
    [
        *(
            (build, partial(binary, 0, 20_000))
            for build in (
                BinaryAUROC,
                classify.BinaryAveragePrecision,
                classify.BinaryROC,
                classify.BinaryPrecisionRecallCurve,
                classify.BinaryCalibrationError,
                partial(classify.BinaryRecallAtFixedPrecision, 0.5),
                partial(classify.BinarySpecificityAtSensitivity, 0.5),
            )
        ),
        (retrieval.RetrievalMRR, scores_and_queries),
        (retrieval.RetrievalNormalizedDCG, scores_and_queries),
        (torchmetrics.SpearmanCorrCoef, scores_and_noise),
        (partial(torchmetrics.KendallRankCorrCoef, t_test=True), scores_and_noise),
    ],
)
def test_a_half_precision_default_changes_no_value(build, make_batch, default):
    with warned():
        metric, batch = ours(build), make_batch()
    torch.set_default_dtype(default)
    try:
        with warned() as texts:
            value = metric(*batch)
        assert torch.get_default_dtype() is default and not texts
    finally:
        torch.set_default_dtype(torch.float32)
    exactly(value, metric(*batch))
