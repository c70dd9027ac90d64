"""Turns the ranks' payloads into each metric's merged states.

A result merges only when its metric computes, so that a batch holds one metric's merged states at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from metricsync.comm import Delivery
from metricsync.exchange.fused import MOST_FUSED_BYTES
from metricsync.exchange.payload import MetricPayload, values_of_state
from metricsync.exchange.staging import Staged
from metricsync.matching import Nesting, SyncResult, TrackedMetric
from metricsync.state import encode, merge
from metricsync.wire import Unsendable, copy_value


def make_results(metrics: Sequence[TrackedMetric], staged: Staged, delivery: Delivery) -> list[SyncResult]:
    if not delivery.receives:
        return [SyncResult(dict)] * len(metrics)
    if staged.reducer and delivery.identical and sum(delivery.body_sizes) < MOST_FUSED_BYTES:
        totals = staged.reducer.reduce(delivery.joined_bodies())
        return [SyncResult(partial(staged.reducer.states_of, index, totals)) for index in range(len(metrics))]
    return [
        SyncResult(partial(_merge_payloads, tracked, [MetricPayload(*fields) for fields in by_rank]))
        for tracked, by_rank in zip(metrics, zip(*delivery.values()))
    ]


def merge_alone(tracked: TrackedMetric) -> dict[str, object]:
    """The states as a sync would leave them, where there is no other rank."""
    pairs = list(zip(tracked.reader.states, tracked.reader.values()))
    try:
        forms = [encode(state, value) for state, value in pairs]
    except Unsendable:  # nothing has to be sent, so it may stay as it is
        return {state.name: copy_value(value, None) for state, value in pairs}
    return _merge_payloads(tracked, [MetricPayload(forms=forms)])


def _merge_payloads(tracked: TrackedMetric, payloads: Sequence[MetricPayload]) -> dict[str, object]:
    metric, reader = tracked.metric, tracked.reader
    merged: dict[str, Any] = {}
    for index, (state, local) in enumerate(zip(reader.states, reader.values())):
        values = values_of_state(range(len(payloads)), payloads, index)
        merged[state.name] = merge(state, values, reader.device_of(local), metric.dtype)
    if reader.correction.pool:
        merged |= reader.correction.pool(merged)
    for name in reader.correction.carried:
        given = (payload.attributes[name] for payload in payloads if payload.attributes)
        if (value := next((value for value in given if value is not None), None)) is not None:
            merged[name] = copy_value(value, metric.device)
    for reason in _reasons_to_be_inexact(tracked, payloads) if len(payloads) > 1 else ():
        tracked.warn_once(f"may differ from its value in one process: {reason}.")
    return merged


def _reasons_to_be_inexact(tracked: TrackedMetric, payloads: Sequence[MetricPayload]) -> Iterator[str]:
    """The cases in which no merge can equal one process."""
    active = [payload for payload in payloads if not payload.idle]
    if tracked.nesting is Nesting.WINDOWED and len(active) > 1:
        running = tracked.running() if tracked.running else None
        if running is None or sum(payload.updates or 0 for payload in active) > running.window:
            yield "Running keeps each rank's own last batches, which have no common order"
    if len({payload.updates for payload in active}) > 1:
        for index, state in enumerate(tracked.reader.states):
            forms = [payload.forms[index] for payload in active] if state.reduction == "mean" else []
            means = [form.cpu() for form in forms if isinstance(form, Tensor)]
            if any(not mean.equal(means[0]) for mean in means):
                yield (
                    f"state {state.name!r} is a mean of the ranks' means, and the ranks saw different "
                    "numbers of batches. Keep a sum and a count instead"
                )
    correction = tracked.reader.correction
    if correction.inexact_if and getattr(tracked.metric, correction.inexact_if, None):
        yield correction.reason
