"""Moves the states' bytes, and turns the ranks' payloads into each metric's merged states."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metricsync.comm import PendingGather, sum_in_slices
from metricsync.compat.torch_names import finished
from metricsync.errors import MismatchError, StateError
from metricsync.exchange.fused import MOST_FUSED_BYTES
from metricsync.exchange.known_keys import KnownKeys
from metricsync.exchange.payload import Metadata, Payload, values_of_state
from metricsync.exchange.staging import Staged, encode
from metricsync.matching import Captured, Merged
from metricsync.state import CompactTensor, Form, JoinedList, Shape, Sum, holds_plain_items, read
from metricsync.tensors import common_dtype
from metricsync.wire import Leaf, Unsendable, check_size, copy_value


def move_and_merge(
    captures: Sequence[Captured], metadata: Metadata, staged: Staged, pending: PendingGather
) -> list[Merged]:
    sums = _move(captures, metadata, pending)
    if not pending.receives:
        return [Merged(dict)] * len(captures)
    if staged.reducer and pending.identical and sum(pending.body_sizes) < MOST_FUSED_BYTES:
        totals = staged.reducer.reduce(pending.joined_bodies())
        return [Merged(partial(staged.reducer.states_of, index, totals)) for index in range(len(captures))]
    received = pending.channel.state(KnownKeys).expand(list(zip(*pending.values())))
    return [
        Merged(
            partial(_merge, captured, pending.channel.transport.ranks, payloads, set(own_sums)),
            own_sums,
            _plain_states(captured, payloads),
            [payload.updates or 0 for payload in payloads if not payload.idle]
            if captured.is_windowed
            else (),
            payloads[0].generator_state,
        )
        for captured, payloads, own_sums in zip(captures, received, sums)
    ]


def merge_alone(captured: Captured) -> Merged:
    """The states as a sync would leave them, where there is no other rank."""
    try:
        check_size(forms := encode(captured, {}))
    except (StateError, Unsendable):  # nothing has to be sent, so it may stay as it is
        return Merged(partial(_copy_states, captured))
    whole = [value if isinstance(form, Shape) else form for form, value in zip(forms, captured.values)]
    return Merged(partial(_merge, captured, [0], [Payload("", whole, captured.is_idle())], set()))  # type: ignore[arg-type]


def _merge(
    captured: Captured, ranks: Sequence[int], payloads: Sequence[Payload], summed: set[str]
) -> dict[str, object]:
    if all(payload.idle for payload in payloads):  # then `compute` does what it would in one process
        return _copy_states(captured)
    layout = captured.layout
    merged: dict[str, Any] = {}
    for index, ((name, reduction), own) in enumerate(zip(layout.reductions.items(), captured.values)):
        try:
            if name not in summed:
                merged[name] = reduction.merge(
                    values_of_state(ranks, payloads, index), captured.device_of(own)
                )
        except MismatchError as error:
            raise MismatchError(f"State {name!r} of {captured.identity.cls} {error}") from None
    if layout.quirks.pool:
        merged |= layout.quirks.pool(merged)
    for name in layout.quirks.set_by_update:
        given = (payload.attributes[name] for payload in payloads if payload.attributes)
        if (value := next((value for value in given if value is not None), None)) is not None:
            merged[name] = copy_value(value, captured.device_of(captured.values[0]))
    return merged


def _copy_states(captured: Captured) -> dict[str, object]:
    copies = (value.clone() if isinstance(value, Tensor) else copy.copy(value) for value in captured.values)
    return dict(zip(captured.layout.reductions, copies))


def _plain_states(captured: Captured, payloads: Sequence[Payload]) -> tuple[str, ...]:
    by_state = zip(captured.layout.reductions.items(), zip(*[payload.forms for payload in payloads]))
    return tuple(
        name for (name, how), forms in by_state if not how.is_keyed and any(map(holds_plain_items, forms))
    )


def _move(
    captures: Sequence[Captured], metadata: Metadata, pending: PendingGather
) -> list[Mapping[str, Tensor]]:
    """Fetch the messages' bodies, and then add up the large float sums that were left out of them.

    Metrics merge one at a time, so an accelerator needs room for the largest beside the bodies.
    """
    spare_bytes = 0
    if pending.any_on_accelerator:
        is_fused = not any(payload.forms for payloads in metadata for payload in payloads)
        spare_bytes = 2 * max(pending.body_sizes) if is_fused else max(map(_merged_bytes, metadata))
    pending.move(spare_bytes)
    sums = [_sum_apart(captured, payloads, pending) for captured, payloads in zip(captures, metadata)]
    if any(sums) and pending.any_on_accelerator:
        with pending.channel.confirming(pending.label):  # a metric may get a copy of its totals
            largest = max(sums, key=lambda totals: sum(t.nbytes for t in totals.values() if not t.is_cpu))
            _copies = [torch.empty_like(total) for total in largest.values()]
    return sums


def _merged_bytes(payloads: Sequence[Payload]) -> int:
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
        elements = math.prod(value.values.shape if value.positions is not None else value.shape)
        return elements * value.dtype.itemsize if getattr(value.values, "source", "") == "device" else 0
    return sum(_device_bytes(item) for item in value if isinstance(item, Leaf))


def _sum_apart(
    captured: Captured, payloads: Sequence[Payload], pending: PendingGather
) -> Mapping[str, Tensor]:
    sums: dict[str, Tensor] = {}
    if not all(payload.forms for payload in payloads):
        return sums
    senders = [not payload.idle for payload in payloads]
    for index, (name, reduction) in enumerate(captured.layout.reductions.items()):
        forms = [payload.forms[index] for payload, sends in zip(payloads, senders) if sends]
        if isinstance(reduction, Sum) and any(isinstance(form, Shape) for form in forms):
            tensors = [value for value in map(read, forms) if isinstance(value, CompactTensor)]
            dtype, own = common_dtype(t.dtype for t in tensors), captured.values[index]
            sent = (
                finished(own) if isinstance(own, Tensor) and senders[pending.channel.transport.rank] else None
            )
            total = sum_in_slices(pending, sent, senders, tensors[0].shape, dtype, captured.device_of(own))
            sums[name] = _with_own_graph(reduction.finish(total, len(forms), dtype), sent)
    return sums


def _with_own_graph(total: Tensor, own: Tensor | None) -> Tensor:
    """This rank's own part keeps its autograd graph, as in a sum of gathered tensors."""
    if own is None or not own.requires_grad or own.shape != total.shape:
        return total
    result = own.to(total.dtype, copy=True)
    result.detach().copy_(total)
    return result
