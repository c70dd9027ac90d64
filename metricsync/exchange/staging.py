"""Turns captured states into the message that this rank sends.

Most exchanges come again every epoch or step with nothing changed but their numbers. Where all the states are
small sums, minima and maxima, the message's manifest and its `FusedReducer` are kept as a template.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsync.comm import Channel
from metricsync.errors import StateError, name_some
from metricsync.exchange.fused import FusedReducer, can_fuse
from metricsync.exchange.known_keys import KnownKeys
from metricsync.exchange.payload import Payload, ShardOffer
from metricsync.exchange.sharding import make_offers
from metricsync.matching import Captured
from metricsync.state import Form
from metricsync.wire import Message, Unsendable, pack

_MOST_TEMPLATES = 256
# All that a manifest says of a tensor, and all that could stop it from being sent.
_traits_of = operator.attrgetter("__class__", "device", "requires_grad", "layout", "dtype", "shape")


class Staged(NamedTuple):
    message: Message
    payloads: Sequence[Payload]  # one for each metric, without the forms, which are in the message
    reducer: FusedReducer | None  # usable if every rank sends a message like this one


class _Templates(dict[Hashable, Staged]):
    """A channel's earlier messages, without their tensors."""


def stage(channel: Channel, captures: Sequence[Captured], in_shards: set[int] | None = None) -> Staged:
    """Once the ranks have decided which metrics are `in_shards`, exactly those leave their states behind."""
    templates, (key, tensors) = channel.state(_Templates), _template_key(captures)
    if template := templates.get(key):
        return Staged(template.message.with_tensors(tensors), template.payloads, template.reducer)

    offers, world = make_offers(captures), len(channel.transport.ranks)
    if in_shards is None:
        in_shards = {index for index, offer in offers.items() if offer.size * world > offer.limit}
    encoded: dict[tuple[int, type], Form] = {}  # so that metrics that share a state encode and send it once
    payloads = [
        _make_payload(captured, [] if index in in_shards else encode(captured, encoded), offers.get(index))
        for index, captured in enumerate(captures)
    ]
    for index, captured in enumerate(captures):
        if any(reduction.is_keyed for reduction in captured.layout.reductions.values()):
            payloads[index] = channel.state(KnownKeys).shorten(payloads[index])
    message = _pack_payloads(captures, payloads)
    message.accelerator = message.accelerator or _accelerator_of(captures)
    layouts = [captured.layout for captured in captures]
    reducer = FusedReducer(layouts, payloads, message) if can_fuse(layouts, payloads) else None
    without_forms = [payload._replace(forms=()) for payload in payloads]
    if key and reducer:
        if len(templates) >= _MOST_TEMPLATES:
            templates.clear()
        templates[key] = Staged(message.with_tensors([]), without_forms, reducer)
    return Staged(message, without_forms, reducer)


def encode(captured: Captured, encoded: dict[tuple[int, type], Form]) -> list[Form]:
    """The form in which each state travels."""
    forms = []
    for (name, reduction), value in zip(captured.layout.reductions.items(), captured.values):
        if (key := (id(value), type(reduction))) not in encoded:
            try:
                encoded[key] = reduction.encode(captured.layout.quirks.as_sent(name, value))
            except Unsendable as error:
                raise _unsendable_state(captured, name, error) from None
        forms.append(encoded[key])
    return forms


def _make_payload(captured: Captured, forms: list[Form], offer: ShardOffer | None) -> Payload:
    layout, quirks = captured.layout, captured.layout.quirks
    if quirks.refused_if and captured.attributes.get(quirks.refused_if[0]):
        raise StateError(f"{captured.identity.label} {quirks.refused_if[1]}")
    is_counted = captured.is_windowed or any(one.needs_updates for one in layout.reductions.values())
    return Payload(
        layout=layout.text,
        forms=forms,
        idle=captured.is_idle(),
        history=captured.history,
        has_cached_value=captured.has_cached_value,
        updates=captured.updates if is_counted else None,
        attributes={name: captured.attributes[name] for name in quirks.set_by_update} or None,
        offer=offer,
        generator_state=captured.generator_state,
    )


def _accelerator_of(captures: Sequence[Captured]) -> torch.device | None:
    """Where the merged states will go, for a rank that sends nothing from an accelerator."""
    devices = (captured.device_of(value) for captured in captures for value in captured.values)
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def _template_key(captures: Sequence[Captured]) -> tuple[Hashable, list[Tensor]]:
    """A key that is equal for messages that differ in their numbers alone, or None; and each tensor once."""
    described: list[Hashable] = []
    values: list[Any] = []
    for captured in captures:
        if not (captured.updates and captured.layout.is_elementwise) or captured.is_windowed:
            return None, []
        described += captured.layout.text, captured.history, captured.has_cached_value
        values += captured.values
    try:
        traits = tuple(map(_traits_of, values))
    except (AttributeError, RuntimeError):  # a list, or a nested tensor
        return None, []
    first_use: dict[int, int] = {}  # compute groups share tensors, and they form and dissolve
    sharing = tuple([first_use.setdefault(id(tensor), index) for index, tensor in enumerate(values)])
    return (*described, traits, sharing), [values[index] for index in first_use.values()]


def _pack_payloads(captures: Sequence[Captured], payloads: list[Payload]) -> Message:
    try:
        return pack(payloads, deduplicate=True)
    except Unsendable as whole:
        for captured, payload in zip(captures, payloads):  # find the state to blame
            for name, form in zip(captured.layout.reductions, payload.forms):
                try:
                    pack(form)
                except Unsendable as error:
                    raise _unsendable_state(captured, name, error) from None
        raise StateError(f"{name_some([one.identity.label for one in captures])} holds {whole}") from None


def _unsendable_state(captured: Captured, name: str, error: Unsendable) -> StateError:
    return StateError(
        f"state {name!r} of {captured.identity.label} holds {error} To leave it on its rank instead, "
        f"use metricsync.wrap(metric, local=[{name!r}])."
    )
