"""ErrorBars and held-back batches on a real GPU, in one process."""

import pytest
import torch
from helpers import same
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

import metricsync

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


def test_the_device_and_the_background_give_the_estimates_of_the_host():
    torch.manual_seed(0)
    logits, labels = 2 * torch.randn(512), torch.randint(2, (512,))
    host, device = (metricsync.ErrorBars(MetricCollection([BinaryAccuracy(), BinaryAUROC()])) for _ in "ab")
    device.to(DEVICE)
    for rows in torch.arange(512).split(64):
        host.update(logits[rows], labels[rows], ids=rows)
        device.update(logits[rows].to(DEVICE), labels[rows].to(DEVICE), ids=rows.to(DEVICE))
    in_background, on_device = metricsync.async_compute(device).result(), device.compute()
    for name, expected in host.compute().items():
        assert on_device[name].stderr.device.type == DEVICE
        for found in (in_background[name], on_device[name]):
            same(found.interval(), expected.interval(), check_device=False, rtol=1e-4, atol=1e-6)
            assert abs((found - expected).value) < 1e-6
