"""`async_compute` with states on the stand-in device, and a group that takes device tensors only."""

import threading

import torch
from helpers import alone, binary, on_ranks, rank, same
from standin_backend import join
from standin_device import needs_support, runtime
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC

import metricsync

pytestmark = needs_support


def build(make):
    return MetricCollection([make(BinaryAccuracy), make(BinaryAUROC), make(BinaryROC, thresholds=5)])


class Gate(BinaryAccuracy):
    """It keeps the worker busy."""

    is_open = threading.Event()

    def compute(self):
        return self.is_open.wait(30)


@on_ranks()
def test_the_call_reads_nothing_from_the_device_and_values_arrive_on_the_host():
    device, group = join()
    metrics = metricsync.wrap(build(lambda cls, **options: cls(**options)), group=group).to(device)
    reference = build(alone)
    for owner in range(2):
        reference.update(*binary(owner, 2000))
    metrics.update(*(tensor.to(device) for tensor in binary(rank(), 2000)))
    metricsync.async_compute(Gate(sync_on_compute=False))
    before = runtime.copies["cpu"]
    future = metricsync.async_compute(metrics, reset=True)
    assert runtime.copies["cpu"] == before
    Gate.is_open.set()
    same(future.result(), reference.compute())
    assert runtime.copies["cpu"] > before and metrics["BinaryAccuracy"].tp.device == torch.device(device)
