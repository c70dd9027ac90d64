"""Turns metrics into the message that this rank sends.

Most exchanges come again every epoch or step with nothing changed but their numbers. Where all the states are
small reductions, the message's manifest and its `FusedReducer` are kept as a `_CachedPlan` for the next time.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from metricsync.errors import StateError
from metricsync.exchange.fused import FusedReducer, can_fuse
from metricsync.exchange.payload import Encoded, MetricPayload, make_payload, unsendable_state
from metricsync.matching import Request, TrackedMetric
from metricsync.wire import Message, Unsendable, pack

_MOST_PLANS = 256
# All that a manifest says of a tensor, and all that could stop it from being sent.
_traits_of = operator.attrgetter("__class__", "device", "requires_grad", "layout", "dtype", "shape")


class Staged(NamedTuple):
    message: Message
    idle: Sequence[bool]  # for each metric
    reducer: FusedReducer | None  # usable if every rank sends a message like this one


class _CachedPlan(NamedTuple):
    message: Message  # without its tensors
    reducer: FusedReducer


_plans: dict[Hashable, _CachedPlan] = {}


def stage(metrics: Sequence[TrackedMetric], request: Request) -> Staged:
    key, tensors = _plan_key(metrics) if request.with_states else (None, [])
    if plan := _plans.get(key):
        return Staged(plan.message.with_tensors(tensors), [False] * len(metrics), plan.reducer)

    encoded: Encoded = {}
    payloads = [make_payload(m, encoded) if request.sends_states_of(m) else MetricPayload() for m in metrics]
    message = _pack_payloads(metrics, payloads, request)
    states = [tracked.reader.states for tracked in metrics]
    reducer = FusedReducer(states, payloads, message) if can_fuse(states, payloads) else None
    if key and reducer:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = _CachedPlan(message.with_tensors([]), reducer)
    return Staged(message, [payload.idle for payload in payloads], reducer)


def _plan_key(metrics: Sequence[TrackedMetric]) -> tuple[Hashable, list[Tensor]]:
    """A key that is equal for messages that differ in their numbers alone, or None; and each tensor once."""
    described: list[Hashable] = []
    values: list[Tensor] = []
    for tracked in metrics:
        if not tracked.updates:  # it may be idle
            return None, []
        reader = tracked.reader
        described.append((type(tracked.metric), tracked.nesting, reader.layout, tracked.history_to_send()))
        values += reader.values()
    try:
        traits = tuple(map(_traits_of, values))
    except (AttributeError, RuntimeError):  # a list, or a nested tensor
        return None, []
    first_use: dict[int, int] = {}  # compute groups share tensors, and they form and dissolve
    sharing = tuple([first_use.setdefault(id(tensor), index) for index, tensor in enumerate(values)])
    return (*described, traits, sharing), [values[index] for index in first_use.values()]


def _pack_payloads(
    metrics: Sequence[TrackedMetric], payloads: list[MetricPayload], request: Request
) -> Message:
    try:
        return pack([tuple(payload) for payload in payloads], deduplicate=True)
    except Unsendable as whole:
        for tracked, payload in zip(metrics, payloads):  # find the state to blame
            for state, form in zip(tracked.reader.states, payload.forms):
                try:
                    pack(form)
                except Unsendable as error:
                    raise unsendable_state(tracked, state, error) from None
        raise StateError(f"{request.label()} holds {whole}") from None
