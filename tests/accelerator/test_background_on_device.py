"""`async_compute` with states on the stand-in device, and a group that takes device tensors only."""

import random
from unittest import mock

import pytest
import torch
from helpers import Holder, alone, binary, exactly, on_ranks, rank, refusal, same
from standin_backend import join
from standin_device import needs_support, runtime
from torchmetrics import CatMetric, MetricCollection, MinMetric, wrappers
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC

import metricsync
from metricsync.tensors import HostCopy

pytestmark = needs_support

BUILDS = {
    "collection": lambda make: MetricCollection(
        [make(BinaryAccuracy), make(BinaryAUROC), make(BinaryROC, thresholds=5)]
    ),
    "window": lambda make: wrappers.Running(make(BinaryAccuracy), window=9),
    "slices": lambda make: metricsync.ByKey(BinaryAccuracy(), sync_on_compute=make is not alone),
}


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("owners", [1, 2])
@on_ranks()
def test_a_call_makes_one_transfer_that_nobody_waits_for(name, owners):
    device, group = join()
    metric = metricsync.wrap(BUILDS[name](lambda cls, **options: cls(**options)), group=group).to(device)
    reference, keys = BUILDS[name](alone), [list(range(10)) * 5] if name == "slices" else []
    for step in range(4):
        for owner in range(owners):
            reference.update(*keys, *(batch := binary(2 * step + owner, 50)))
            if owner == rank():
                metric.update(*keys, *(tensor.to(device) for tensor in batch))
    copies, reads = runtime.copies["cpu"], runtime.blocking_reads
    runtime.touched.clear()
    same(metricsync.async_compute(metric, reset=True).result(), reference.compute())
    assert (runtime.copies["cpu"] - copies, runtime.blocking_reads - reads) == (1, 0)
    assert runtime.touched == {torch.device(device).index}


@on_ranks(world=1)
def test_tensors_of_any_dtype_and_form_arrive_as_they_were():
    (device, _), choose = join(), random.Random(0).choice
    dtypes = [
        torch.bool,
        torch.uint8,
        torch.int16,
        torch.bfloat16,
        torch.float32,
        torch.int64,
        torch.complex128,
    ]
    forms = [lambda x: x, torch.t, lambda x: x[0, 0], lambda x: x[:0], lambda x: x[1:, ::2]]
    for _ in range(10):
        rows = metricsync.wrap(Holder([], None))
        items = [(choose(forms), (9 * torch.rand(3, 5)).to(choose(dtypes))) for _ in range(6)]
        for form, item in items:
            rows.update(form(item.to(device)))
        exactly(metricsync.async_compute(rows).result(), [form(item) for form, item in items])


class ComputesAfresh(wrappers.ClasswiseWrapper):
    def compute(self):
        self.reset()
        return self.metric.min_value


@on_ranks(world=1)
def test_defaults_that_a_wrapper_shares_with_its_child_arrive_whole():
    device, _ = join()
    sliced = metricsync.ByKey(ComputesAfresh(MinMetric())).to(device)
    sliced.update("a", torch.ones(1).to(device))
    assert metricsync.async_compute(sliced).result() == {"a": torch.inf}


@on_ranks(world=1)
def test_a_validation_loops_items_leave_the_device_once():
    device, _ = join()
    rows = CatMetric(nan_strategy="disable").to(device)
    with torch.inference_mode():
        rows.update(torch.ones(3).to(device))
        before = runtime.copies["cpu"]
        values = [metricsync.async_compute(rows).result().tolist() for _ in range(3)]
    assert values == [[1, 1, 1]] * 3 and runtime.copies["cpu"] - before == 1


@pytest.mark.parametrize("step", ["start", "finish"])
@on_ranks(world=1)
def test_a_transfer_that_fails_leaves_no_unfilled_copy_for_the_next_call(step):
    device, _ = join()
    rows = metricsync.wrap(Holder([], "cat"))
    rows.update(torch.arange(7.0).to(device))
    with mock.patch.object(HostCopy, step, side_effect=MemoryError):
        refusal(MemoryError, lambda: metricsync.async_compute(rows).result())
    exactly(metricsync.async_compute(rows).result(), [torch.arange(7.0)])
