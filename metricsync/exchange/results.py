"""Turns the ranks' payloads into each metric's merged states.

A result merges only when its metric computes, so that a batch holds one metric's merged states at a time.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics.wrappers import Running

from metricsync.callsite import stack
from metricsync.comm import Delivery
from metricsync.exchange.fused import MOST_FUSED_BYTES
from metricsync.exchange.moving import Sums
from metricsync.exchange.payload import MetricPayload, values_of_state
from metricsync.exchange.staging import Staged
from metricsync.matching import Need, Nesting, Request, SyncResult, TrackedMetric
from metricsync.state import encode, holds_plain_items, merge
from metricsync.wire import Unsendable, check_size, copy_value


def make_results(
    metrics: Sequence[TrackedMetric],
    request: Request,
    staged: Staged,
    delivery: Delivery,
    sums: Sequence[Sums],
) -> list[SyncResult]:
    if not delivery.receives:
        return [SyncResult(dict)] * len(metrics)
    if staged.reducer and delivery.identical and sum(delivery.body_sizes) < MOST_FUSED_BYTES:
        totals = staged.reducer.reduce(delivery.joined_bodies())
        return [SyncResult(partial(staged.reducer.states_of, index, totals)) for index in range(len(metrics))]
    results = []
    for tracked, by_rank, own_sums in zip(metrics, zip(*delivery.values()), sums):
        payloads = [MetricPayload(*fields) for fields in by_rank]
        may_be_reused = request.need is Need.MANY_COMPUTES or tracked not in request.metrics
        merge_states = partial(_merge_payloads, tracked, payloads, own_sums, copy_sums=may_be_reused)
        results.append(SyncResult(merge_states, plain_states=_plain_states(tracked, payloads)))
    return results


def merge_alone(tracked: TrackedMetric) -> dict[str, object]:
    """The states as a sync would leave them, where there is no other rank."""
    pairs = list(zip(tracked.reader.states, tracked.reader.values()))
    try:
        as_sent = tracked.reader.correction.as_sent
        forms = [encode(state, as_sent(state.name, value)) for state, value in pairs]
        check_size(forms)
    except Unsendable:  # nothing has to be sent, so it may stay as it is
        return {
            state.name: value.clone() if isinstance(value, Tensor) else copy.copy(value)
            for state, value in pairs
        }
    return _merge_payloads(tracked, [MetricPayload(forms=forms)], {}, copy_sums=False)


def _plain_states(tracked: TrackedMetric, payloads: Sequence[MetricPayload]) -> tuple[str, ...]:
    by_state = zip(tracked.reader.states, zip(*[payload.forms for payload in payloads]))
    return tuple(state.name for state, forms in by_state if any(map(holds_plain_items, forms)))


def _with_own_graph(total: Tensor, local: object, copy: bool) -> Tensor:
    """This rank's own part keeps its autograd graph, as in a sum of gathered tensors."""
    if not (isinstance(local, Tensor) and local.requires_grad and local.shape == total.shape):
        return total.clone() if copy else total
    result = local.to(total.dtype, copy=True)
    result.detach().copy_(total)
    return result


def _merge_payloads(
    tracked: TrackedMetric, payloads: Sequence[MetricPayload], sums: Sums, copy_sums: bool
) -> dict[str, object]:
    metric, reader = tracked.metric, tracked.reader
    merged: dict[str, Any] = {}
    for index, (state, local) in enumerate(zip(reader.states, reader.values())):
        if state.name in sums:
            merged[state.name] = _with_own_graph(sums[state.name], local, copy_sums)
        else:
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
        # The parent is found on the stack, because a copy or a pickle of the child does not know it.
        callers = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "compute")
        running = next((caller for caller in callers if isinstance(caller, Running)), None)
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
