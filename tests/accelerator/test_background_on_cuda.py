"""`async_compute` on a real GPU, which two gloo ranks share."""

import contextlib

import pytest
import torch
from helpers import Holder, alone, binary, exactly, on_ranks, rank, same
from torchmetrics import CatMetric, MetricCollection, SumMetric, wrappers
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryROC

import metricsync

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")

BUSY_CYCLES = 3_000_000_000  # a second or two, which is far longer than a call takes


@contextlib.contextmanager
def refusing_to_synchronise():
    """The mode belongs to the process, so it holds for the worker too."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_the_stream_busy():
    """An event that is done when the stream is free again."""
    torch.cuda._sleep(BUSY_CYCLES)
    return torch.cuda.current_stream().record_event()


def build(make):
    syncs = make is not alone
    return {
        "collection": MetricCollection(
            [make(BinaryAccuracy), make(BinaryAUROC), make(BinaryROC, thresholds=5)]
        ),
        "window": wrappers.Running(make(BinaryAccuracy), window=9),
        "slices": metricsync.ByKey(BinaryAccuracy(), sync_on_compute=syncs),
        "log": metricsync.Scalars(sync_on_compute=syncs),
    }


def update(metrics, scores, labels):
    metrics["collection"].update(scores, labels)
    metrics["window"].update(scores, labels)
    metrics["slices"].update([row % 20 for row in range(len(scores))], scores, labels)
    metrics["log"].update({"score": scores}, weight=labels)


@pytest.mark.parametrize("size", [100, 300_000])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(deadline=180)
def test_nothing_waits_for_the_gpu_and_the_values_are_right(size, mode):
    metrics = {name: one.cuda() for name, one in build(lambda cls, **options: cls(**options)).items()}
    reference = build(alone)
    for window in range(2):  # the first loads CUDA's kernels, which may wait for the device
        for owner in range(2):
            update(reference, *binary(2 * window + owner, size))
        with mode():
            update(metrics, *(tensor.cuda() for tensor in binary(2 * window + rank(), size)))
            is_free = keep_the_stream_busy()
            with refusing_to_synchronise():
                future = metricsync.async_compute(metrics)
                assert window == 0 or not (is_free.query() or future.done())
                values = future.result()
        same(values, {name: one.compute() for name, one in reference.items()})
        for metric in (*metrics.values(), *reference.values()):
            metric.reset()


@on_ranks(deadline=180)
def test_each_future_has_what_a_side_stream_had_written_by_its_call():
    metrics = {
        "rows": CatMetric(nan_strategy="disable").cuda(),
        "total": SumMetric(nan_strategy="disable").cuda(),
    }
    buffer, futures = torch.zeros(1000, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(5):
            torch.cuda._sleep(BUSY_CYCLES // 20)
            for metric in metrics.values():
                metric.update(buffer.fill_(10 * step + rank()))
            futures.append(metricsync.async_compute(metrics, reset=True))
    for step, future in enumerate(futures):
        rows = torch.tensor([10.0 * step, 10.0 * step + 1]).repeat_interleave(1000)
        exactly(future.result(), {"rows": rows, "total": rows.sum()})


@on_ranks(world=1, deadline=180)
def test_a_pending_call_holds_no_memory_on_the_gpu():
    rows = CatMetric(nan_strategy="disable").cuda()
    before = torch.cuda.memory_allocated()
    rows.update(torch.ones(2**20, device="cuda"))
    keep_the_stream_busy()
    future = metricsync.async_compute(rows, reset=True)
    assert torch.cuda.memory_allocated() - before < 2**20
    assert future.result().sum() == 2**20 and not future.result().is_pinned()


@on_ranks(world=1, deadline=180)
def test_tensors_of_any_dtype_and_form_arrive_as_they_were():
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
    forms = [torch.t, torch.conj, lambda x: x[0, 0], lambda x: x[:0], lambda x: x[1:, ::2]]
    items = [(form, (9 * torch.rand(3, 5)).to(dtype)) for form in forms for dtype in dtypes]
    rows = metricsync.wrap(Holder([], None))
    for form, item in items:
        rows.update(form(item.cuda()))
    exactly(metricsync.async_compute(rows).result(), [form(item) for form, item in items])
