"""The receiving half of an exchange: turns every rank's payloads into each metric's result.

`check_payloads` looks at the metadata alone, so that all ranks refuse alike before any data moves.
`move_and_merge` then fetches the data, and gives each metric its merged states. A metric that is too large to
gather is picked out by `choose_for_shards`, and gets its value from `compute_chosen` instead.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metricsync import sharded
from metricsync.comm import Channel, PendingGather, sum_in_slices
from metricsync.compat.torch_names import finished
from metricsync.errors import MismatchError, StateError, by_rank, name_some
from metricsync.exchange.fused import MOST_FUSED_BYTES
from metricsync.exchange.staging import KnownKeys, Metadata, Payload, Staged, encode, shardables
from metricsync.matching import Captured, Merged, Shardable, Value, find_epoch_conflict, share
from metricsync.state import CompactTensor, Form, JoinedList, RankValue, Shape, Sum, read
from metricsync.tensors import common_dtype
from metricsync.wire import Leaf, Unsendable, check_size, copy_value


def metadata_of(pending: PendingGather) -> Metadata:
    """For each metric, every rank's payload, with shapes and dtypes where its tensors will be."""
    return list(zip(*[manifest.metadata for manifest in pending.manifests]))


def check_payloads(channel: Channel, captured: Captured, payloads: Sequence[Payload]) -> None:
    """Raise if the metric cannot be merged. Every rank has the same manifests, and so finds the same."""
    if conflict := _find_conflict(captured, channel.transport.ranks, payloads):
        # Labels can differ between ranks, and the error's text must not.
        labels = share(channel, "labels", lambda: captured.identity.label)
        raise MismatchError(f"{labels[channel.transport.ranks[0]]}: {conflict}")


def _find_conflict(captured: Captured, ranks: Sequence[int], payloads: Sequence[Payload]) -> str | None:
    if len({payload.layout for payload in payloads}) > 1:
        facts = by_rank((rank, payload.layout) for rank, payload in zip(ranks, payloads))
        return (
            f"its states differ between ranks:\n{facts}\nBuild it with the same arguments on "
            "every rank, and call add_state in __init__."
        )
    if conflict := find_epoch_conflict([(rank, payload.history) for rank, payload in zip(ranks, payloads)]):
        return conflict
    if all(payload.forms for payload in payloads):
        for index, (name, reduction) in enumerate(captured.layout.reductions.items()):
            if conflict := reduction.find_conflict(_values_of_state(ranks, payloads, index)):
                return f"state {name!r} differs between ranks:\n{conflict}"
    return None


def _values_of_state(ranks: Sequence[int], payloads: Sequence[Payload], index: int) -> list[RankValue]:
    return [
        RankValue(rank, read(payload.forms[index]), payload.idle, payload.updates or 1)
        for rank, payload in zip(ranks, payloads)
    ]


def move_and_merge(
    captures: Sequence[Captured], metadata: Metadata, staged: Staged, pending: PendingGather
) -> list[Merged]:
    """Fetch the other ranks' data, and give each metric its merged states. They are built on demand."""
    _move_bodies(metadata, pending)
    reducer = staged.reducer if pending.identical else None
    sums: Sequence[Mapping[str, Tensor]] = [{}] * len(captures)
    if reducer is None:  # else every state is small
        sums = _add_large_sums(captures, metadata, pending)
    if not pending.receives:
        return [Merged(dict)] * len(captures)
    if reducer and sum(pending.body_sizes) < MOST_FUSED_BYTES:
        totals = reducer.reduce(pending.joined_bodies())
        return [Merged(partial(reducer.states_of, index, totals)) for index in range(len(captures))]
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
    """One metric's merged states. Those in `summed` have been added up already, and are left out."""
    if all(payload.idle for payload in payloads):  # then `compute` does what it would in one process
        return _copy_states(captured)
    layout = captured.layout
    merged: dict[str, Any] = {}
    for index, ((name, reduction), own) in enumerate(zip(layout.reductions.items(), captured.values)):
        try:
            if name not in summed:
                merged[name] = reduction.merge(
                    _values_of_state(ranks, payloads, index), captured.device_of(own)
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
        name for (name, reduction), forms in by_state if any(map(reduction.gathers_plain_items, forms))
    )


def _move_bodies(metadata: Metadata, pending: PendingGather) -> None:
    """Metrics merge one at a time, so an accelerator needs room for the largest of them beside the bodies."""
    spare_bytes = 0
    if pending.any_on_accelerator:
        is_fused = not any(payload.forms for payloads in metadata for payload in payloads)
        spare_bytes = 2 * max(pending.body_sizes) if is_fused else max(map(_merged_bytes, metadata))
    pending.move(spare_bytes)


def _add_large_sums(
    captures: Sequence[Captured], metadata: Metadata, pending: PendingGather
) -> list[Mapping[str, Tensor]]:
    """For each metric, the totals of its large float sums. Those were left out of the message."""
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
    """Add up, slice by slice, those of one metric's sums for which only a `Shape` was sent."""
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


# Large metrics are computed in shards, and are not merged. Each is known by its position in the exchange.


def choose_for_shards(metadata: Metadata) -> set[int]:
    """The metrics to compute in shards. All ranks choose alike, since they have the same metadata."""
    return {
        index
        for index, payloads in enumerate(metadata)
        if payloads[0].offer and not _reason_to_gather(payloads)
    }


def lacks_states(metadata: Metadata, chosen: set[int]) -> bool:
    """Whether a rank has left out the states of a metric that is to be gathered."""
    for index, payloads in enumerate(metadata):
        for payload in payloads:
            if payload.offer and not payload.forms and index not in chosen:
                return True
    return False


def compute_chosen(
    pending: PendingGather, captures: Sequence[Captured], chosen: set[int]
) -> dict[int, Value]:
    """Compute the chosen metrics in shards, together with the other ranks."""
    metrics = {
        index: shardable.metric
        for index in sorted(chosen)
        if isinstance(shardable := captures[index].shardable, Shardable)
    }
    peers = sharded.Peers(pending.channel, pending.label, pending.dst)
    outcomes = sharded.compute_in_shards(peers, list(metrics.values()))
    return {index: Value(outcome.replay) for index, outcome in zip(metrics, outcomes)}


def describe_paths(captures: Sequence[Captured], metadata: Metadata) -> str:
    """For the debug log: which path each metric took, and why."""
    paths: dict[str, list[str]] = {}
    for captured, own, payloads in zip(captures, shardables(captures), metadata):
        reason = own if isinstance(own, str) else _reason_to_gather(payloads)
        path = (
            f"Gathered, because {reason}" if reason else "Computed in shards, being larger than shard_above"
        )
        paths.setdefault(path, []).append(captured.identity.cls)
    return " ".join(f"{path}: {name_some(classes)}." for path, classes in paths.items())


def _reason_to_gather(payloads: Sequence[Payload]) -> str | None:
    offers = [payload.offer for payload in payloads if payload.offer]
    if len(offers) < len(payloads) or len({offer.description for offer in offers}) > 1:
        return "another rank cannot shard it, or has other options"
    if sum(offer.size for offer in offers) <= max(offer.limit for offer in offers):
        return "its states are no larger than shard_above"
    return None
