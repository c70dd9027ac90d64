"""Turns metrics into the message that this rank sends.

Most exchanges come again every epoch or step with nothing changed but their numbers. Where all the states are
small reductions, the message's manifest and its `FusedReducer` are kept for the next time, as a cached plan.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from metricsync.errors import StateError
from metricsync.exchange.fused import FusedReducer, can_fuse
from metricsync.exchange.payload import Encoded, MetricPayload, encode_states, make_payload, unsendable_state
from metricsync.exchange.sharding import make_offers
from metricsync.matching import Need, Request, TrackedMetric
from metricsync.wire import Message, Unsendable, pack

_MOST_PLANS = 256
# All that a manifest says of a tensor, and all that could stop it from being sent.
_traits_of = operator.attrgetter("__class__", "device", "requires_grad", "layout", "dtype", "shape")


class Staged(NamedTuple):
    message: Message
    payloads: Sequence[MetricPayload]  # one for each metric, without the forms, which are in the message
    reducer: FusedReducer | None  # usable if every rank sends a message like this one


_cached_plans: dict[Hashable, Staged] = {}  # without any tensors


def stage(
    metrics: Sequence[TrackedMetric],
    request: Request,
    world: int,
    sharded: Sequence[TrackedMetric] | None = None,
) -> Staged:
    """Once the ranks have decided which metrics are `sharded`, exactly those leave their states behind."""
    key, tensors = _plan_key(metrics, request)
    if plan := _cached_plans.get(key):
        return Staged(plan.message.with_tensors(tensors), plan.payloads, plan.reducer)

    encoded: Encoded = {}
    offers, payloads = make_offers(metrics, request), []
    if sharded is None:
        sharded = [tracked for tracked, offer in offers.items() if offer.size * world > offer.limit]
    for tracked in metrics:
        if request.sends_states_of(tracked):
            forms = [] if tracked in sharded else encode_states(tracked, request, encoded)
            payloads.append(make_payload(tracked, request, forms, offers.get(tracked)))
        else:
            payloads.append(MetricPayload(history=tuple(request.history_of(tracked))))
    message = _pack_payloads(metrics, payloads, request)
    message.accelerator = message.accelerator or _accelerator_of(metrics)
    states = [tracked.reader.states for tracked in metrics]
    reducer = FusedReducer(states, payloads, message) if can_fuse(states, payloads) else None
    without_forms = [payload._replace(forms=()) for payload in payloads]
    if key and reducer:
        if len(_cached_plans) >= _MOST_PLANS:
            _cached_plans.clear()
        _cached_plans[key] = Staged(message.with_tensors([]), without_forms, reducer)
    return Staged(message, without_forms, reducer)


def _accelerator_of(metrics: Sequence[TrackedMetric]) -> torch.device | None:
    """Where the merged states will go, for a rank that sends nothing from an accelerator."""
    devices = (tracked.reader.device_of(value) for tracked in metrics for value in tracked.reader.values())
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def _plan_key(metrics: Sequence[TrackedMetric], request: Request) -> tuple[Hashable, list[Tensor]]:
    """A key that is equal for messages that differ in their numbers alone, or None; and each tensor once."""
    if request.need is Need.MEETING:
        return None, []
    described: list[Hashable] = []
    values: list[Tensor] = []
    for tracked in metrics:
        if not tracked.updates:  # it may be idle
            return None, []
        reader = tracked.reader
        described += type(tracked.metric), tracked.nesting, reader.layout
        described += request.history_of(tracked), request.may_keep_cache(tracked)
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
