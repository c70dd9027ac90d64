"""Which metrics are sharded, and the pieces that need no other rank."""

from functools import partial
from unittest import mock

import pytest
import torch
import torchmetrics
from helpers import binary, exactly, same
from sharded_helpers import seeded
from torchmetrics import SpearmanCorrCoef, retrieval
from torchmetrics import classification as classify
from torchmetrics.classification import BinaryAUROC

import metricsync
from metricsync.sharded import arrays, corrected_compute, describe_compute, state_bytes, why_not_shardable

pytestmark = pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")


def overriding(cls, hook):
    return type(
        "Mine", (cls,), {hook: lambda self, *args, **kwargs: getattr(cls, hook)(self, *args, **kwargs)}
    )()


def patched(metric, **attributes):
    vars(metric).update(attributes)
    return metric


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (torchmetrics.SumMetric, "no sharded form"),
        (retrieval.RetrievalPrecisionRecallCurve, "no sharded form"),
        (partial(BinaryAUROC, thresholds=5), "thresholds"),
        (partial(classify.MultilabelAUROC, 3, ignore_index=0), "ignore_index=0"),
        (partial(classify.MulticlassAUROC, 3, "micro", validate_args=False), "average='micro'"),
        (partial(retrieval.RetrievalMRR, top_k=-1), "top_k=-1"),
        (partial(overriding, BinaryAUROC, "compute"), "overrides compute"),
        (partial(overriding, BinaryAUROC, "update"), "overrides update"),
        (partial(overriding, BinaryAUROC, "_sync_dist"), "overrides _sync_dist"),
        (partial(overriding, retrieval.RetrievalMAP, "_metric"), "overrides _metric"),
        (lambda: patched(BinaryAUROC(), compute=lambda: 1), "compute has been replaced"),
        (lambda: patched(BinaryAUROC(), compute=BinaryAUROC().compute), "compute has been replaced"),
        (lambda: patched(retrieval.RetrievalMAP(), _metric=max), "_metric has been replaced"),
        (lambda: patched(BinaryAUROC(), preds=[0.5]), "plain tensors"),
        (lambda: patched(BinaryAUROC(), preds=[torch.rand(2).to_sparse()]), "sparse"),
        (lambda: patched(BinaryAUROC(), preds=[torch.rand(2), torch.rand(2, 1)]), "differ in shape"),
        (lambda: BinaryAUROC().to("meta"), "meta device lacks float64"),
    ],
)
def test_what_is_not_known_to_be_safe_has_a_reason(build, words):
    assert words in why_not_shardable(build())


def test_a_patched_class_has_a_reason():
    with mock.patch.object(BinaryAUROC, "compute", lambda self: 1):
        assert "overrides compute" in why_not_shardable(BinaryAUROC())


def test_adopted_metrics_and_plain_subclasses_are_sharded():
    for metric in (metricsync.wrap(BinaryAUROC()), type("Mine", (BinaryAUROC,), {})()):
        assert why_not_shardable(metric) is None and state_bytes(metric) == 0
        metric.update(*binary(0, 10))
        assert why_not_shardable(metric) is None and state_bytes(metric) == 10 * (4 + 8)


def test_a_compute_s_text_differs_with_each_option_and_not_with_an_address():
    builders = [
        BinaryAUROC,
        partial(BinaryAUROC, max_fpr=0.5),
        classify.BinaryAveragePrecision,
        partial(classify.MulticlassAUROC, 3),
        partial(classify.MulticlassAUROC, 3, "weighted"),
        retrieval.RetrievalMAP,
        partial(retrieval.RetrievalMAP, top_k=2),
        partial(retrieval.RetrievalMAP, "skip"),
        lambda: retrieval.RetrievalMAP(aggregation=lambda values, dim: values),
    ]
    metrics = [build() for build in builders for _ in range(2)]
    assert len(set(map(describe_compute, metrics))) == len(builders)


def test_only_stock_s_own_spearman_is_corrected():
    assert corrected_compute(torchmetrics.SumMetric()) is None
    assert corrected_compute(overriding(SpearmanCorrCoef, "compute")) is None
    for x in (torch.rand(9, generator=seeded(0)), torch.ones(9), torch.ones(1)):
        metric = SpearmanCorrCoef().set_dtype(torch.float64)
        metric.update(x, x.cos())
        same(corrected_compute(metric)(), metric.compute(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        torch.tensor([0.0, -0.0, 1e-45, -1e-45, torch.inf, -torch.inf, -2.5, 2.5, -0.0, 0.0]),
        torch.tensor([2**31 - 1, 0, 5, 0]),
        torch.tensor([2**31, 0, -7, 2**63 - 1, -(2**63), 0]),
        torch.empty(0),
    ],
)
def test_the_quick_stable_order_is_torch_s(keys):
    exactly(arrays.stable_order(keys), keys.argsort(stable=True))
