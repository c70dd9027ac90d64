"""Moves the states' bytes: the messages' bodies, and then the large float sums that were left out of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from metricsync.comm import Delivery, sum_in_slices
from metricsync.compat.torch_names import finished
from metricsync.exchange.payload import Announced, MetricPayload
from metricsync.matching import TrackedMetric
from metricsync.state import CompactTensor, Form, JoinedList, read, travels_apart
from metricsync.tensors import common_dtype
from metricsync.wire import Leaf

Sums = dict[str, Tensor]  # one metric's finished sums, by state


def move(metrics: Sequence[TrackedMetric], announced: Announced, delivery: Delivery) -> list[Sums]:
    """Metrics merge one at a time, so an accelerator needs room for the largest beside the bodies."""
    spare_bytes = 0
    if delivery.any_on_accelerator:
        is_fused = not any(payload.forms for payloads in announced for payload in payloads)
        spare_bytes = 2 * max(delivery.body_sizes) if is_fused else max(map(_merged_bytes, announced))
    delivery.move(spare_bytes)
    sums = [_sum_apart(tracked, payloads, delivery) for tracked, payloads in zip(metrics, announced)]
    if any(sums) and delivery.any_on_accelerator:
        with delivery.channel.confirming(delivery.label):  # a metric may get a copy of its totals
            largest = max(sums, key=lambda totals: sum(t.nbytes for t in totals.values() if not t.is_cpu))
            _copies = [torch.empty_like(total) for total in largest.values()]
    return sums


def _merged_bytes(payloads: Sequence[MetricPayload]) -> int:
    """About the most that merging these takes on an accelerator."""
    return sum(_device_bytes(form) for payload in payloads for form in payload.forms)


def _device_bytes(form: Form | Leaf) -> int:
    if isinstance(form, Leaf):
        return form.stop - form.start if form.source == "device" else 0
    value = read(form)
    if isinstance(value, JoinedList):
        return _device_bytes(value.rows)
    if isinstance(value, CompactTensor):
        # One that omits its zeros is added into a total, so ranks do not each need room for the whole.
        elements = math.prod(value.values.shape if value.index is not None else value.shape)
        return elements * value.dtype.itemsize if getattr(value.values, "source", "") == "device" else 0
    return sum(_device_bytes(item) for item in value if isinstance(item, Leaf))


def _sum_apart(tracked: TrackedMetric, payloads: Sequence[MetricPayload], delivery: Delivery) -> Sums:
    sums: Sums = {}
    if not all(payload.forms for payload in payloads):
        return sums
    senders = [not payload.idle for payload in payloads]
    senders[0] |= not any(senders)  # if no rank has data, one default stands for all
    for index, state in enumerate(tracked.reader.states):
        forms = [payload.forms[index] for payload, sends in zip(payloads, senders) if sends]
        if any(map(travels_apart, forms)):
            tensors = [value for value in map(read, forms) if isinstance(value, CompactTensor)]
            dtype, local = common_dtype(t.dtype for t in tensors), getattr(tracked.metric, state.name)
            own = finished(local) if senders[delivery.channel.info.rank] else None
            home = tracked.reader.device_of(local)
            sums[state.name] = sum_in_slices(delivery, own, senders, tensors[0].shape, dtype, home)
    return sums
