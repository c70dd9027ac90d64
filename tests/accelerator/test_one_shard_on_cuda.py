"""One shard on a real GPU: its values, and the memory that it takes."""

from functools import partial

import pytest
import torch
from helpers import binary, same, warned
from sharded_helpers import seeded
from torchmetrics import KendallRankCorrCoef, SpearmanCorrCoef, retrieval
from torchmetrics import classification as classify

from metricsync.sharded.computing import compute_whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def many_classes(rows=5000):
    scores = torch.rand(rows, 100, generator=seeded(0)).half()
    return scores, torch.randint(100, (rows,), generator=seeded(1))


def pairs():
    return torch.randint(500, (2, 20_000), generator=seeded(0)).float().cumsum(0)


@pytest.mark.parametrize(
    ("build", "make_batch"),
    [
        (classify.BinaryAUROC, partial(binary, 0, 50_000)),
        (classify.BinaryCalibrationError, partial(binary, 0, 50_000)),
        (partial(classify.MulticlassAveragePrecision, 100, None), many_classes),
        (retrieval.RetrievalMAP, lambda: (*binary(0, 50_000), torch.arange(50_000) % 900)),
        (SpearmanCorrCoef, pairs),
        (KendallRankCorrCoef, pairs),
    ],
)
def test_the_value_is_that_on_the_host(build, make_batch):
    with warned():
        on_host, on_gpu = build(), build().cuda()
    on_host.update(*make_batch())
    on_gpu.update(*(tensor.cuda() for tensor in make_batch()))
    value = compute_whole(on_gpu)
    assert value.is_cuda
    same(value.cpu(), compute_whole(on_host), rtol=0, atol=1e-5)


def test_a_curve_of_many_classes_takes_few_bytes_for_each_score():
    scores, classes = many_classes(200_000)
    metric = classify.MulticlassAUROC(100).cuda()
    metric.update(scores.cuda(), classes.cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compute_whole(metric)
    assert (torch.cuda.max_memory_allocated() - before) / scores.numel() < 8
