"""Computes a ByKey with large states without gathering them.

Each key's states go to one rank, which computes its value and tells the others. Where one key has more than a
rank's share of the data, the metrics in it that have a sharded form are computed in shards by all ranks.
"""

from __future__ import annotations

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from metricsync import sharded
from metricsync.compat.torch_names import children
from metricsync.errors import MismatchError, StateError
from metricsync.keyed.columns import MOST_KEYS, TOO_MANY_KEYS, Slices, SliceUnion
from metricsync.keyed.slices import Slice, SliceRunner
from metricsync.search import metrics_in
from metricsync.sharded import Computed, Peers, Rounds, SharedStates
from metricsync.state.keyed import Key, Keyed, type_of_key
from metricsync.tensors import CPU, allocate
from metricsync.wire import (
    SENDABLE_ERRORS,
    PeerError,
    Unsendable,
    align,
    copy_value,
    pack,
    parse_manifest,
    record,
)

Known = dict[Key, dict[int, Callable[[], Any]]]  # by key and member: values that were computed in shards


class _SlicedMetric(Protocol):
    """What this file reads from a ByKey."""

    slices: list[Keyed | Slices]
    compute_on_cpu: bool
    holds_shuffling_metric: bool

    @property
    def template(self) -> Metric | MetricCollection: ...

    @property
    def union(self) -> SliceUnion: ...

    @property
    def device(self) -> torch.device: ...


@record
class _SliceValues(NamedTuple):
    """What one rank has found for the keys that it was given."""

    values: dict[Key, Any] | None  # None if they cannot be sent
    error: PeerError | None = None


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    results = []
    for metric in shared.metrics:
        results.append((yield from _compute_one(peers, metric)))
    return results


def _compute_one(peers: Peers, metric: _SlicedMetric) -> Rounds[Computed]:
    union, device = metric.union, CPU if metric.compute_on_cpu else metric.device
    items = [
        dict(item.by_key) if isinstance(item, Slices) else union.unpack([item], metric.device)
        for item in metric.slices
    ]
    sizes: Counter[Key] = Counter()
    for own in (yield from peers.all_gather([{key: _bytes_in(item[key]) for key in item} for item in items])):
        for item_sizes in own:
            sizes.update(item_sizes)
    if len(by_type := {type_of_key(key): key for key in sizes}) > 1:
        raise MismatchError(f"The ranks gave ByKey keys of mixed types, such as {list(by_type.values())}.")
    if len(sizes) > MOST_KEYS:
        raise StateError(f"The ranks have {len(sizes):,} keys among them. {TOO_MANY_KEYS}")

    share = sizes.total() / peers.world
    known: Known = {}
    for key in sorted(key for key in sizes if sizes[key] > share):
        known[key] = yield from _compute_in_shards(peers, metric, key, items)
    owners = _partition(sizes, peers.world) | ({} if peers.dst is None else dict.fromkeys(known, peers.dst))
    outgoing: list[list[Keyed]] = [[] for _ in range(peers.world)]
    for item in items:
        by_owner: dict[int, dict[Key, Slice]] = {}
        for key, slice_ in item.items():
            by_owner.setdefault(owners[key], {})[key] = slice_
        for owner, slices in by_owner.items():
            outgoing[owner].append(union.pack(slices))
    blocks = yield from _all_to_all(peers, outgoing, device)

    if computed := (yield from share_values(peers, lambda: _values_of(metric, blocks, known), device)):
        return computed
    everything = [block for some in (yield from peers.all_gather(blocks)) for block in some]
    return Computed(functools.partial(_values_of, metric, everything, known))


def share_values(
    peers: Peers, compute_own: Callable[[], dict[Key, Any]], device: torch.device
) -> Rounds[Computed | None]:
    """All ranks' values by key, or the error that one of them met.

    None if some values cannot be sent, so that each rank has to compute them all for itself.
    """
    found = yield from peers.all_gather(_try_to_compute(compute_own))
    if error := next((result.error for result in found if result.error), None):
        return Computed(error.raise_here)
    if any(result.values is None for result in found):
        return None
    values = {key: value for result in found for key, value in (result.values or {}).items()}
    return Computed(lambda: {key: copy_value(values[key], device) for key in sorted(values)})


def _compute_in_shards(
    peers: Peers, metric: _SlicedMetric, key: Key, items: list[dict[Key, Slice]]
) -> Rounds[dict[int, Callable[[], Any]]]:
    """The values of the key's members that can be sharded. It takes their states out of the items."""
    runner, items_with_key = SliceRunner(metric.template), [item for item in items if key in item]
    if len(items_with_key) > 1:
        blocks = [metric.union.pack({key: item[key]}) for item in items_with_key]
        runner.load(metric.union.unpack(blocks, metric.device)[key])
    else:
        runner.load(items_with_key[0][key] if items_with_key else None)
    jobs = [
        sharded.describe_compute(member) if is_free and not sharded.why_not_shardable(member) else None
        for member, is_free in zip(runner.members, _free_members(metric.template))
    ]
    by_member = zip(*(yield from peers.all_gather(jobs)))
    chosen = [index for index, offers in enumerate(by_member) if offers[0] and len(set(offers)) == 1]
    for item in items_with_key:
        item[key] = [{} if index in chosen else member for index, member in enumerate(item[key])]
    outcomes = sharded.compute_in_shards(peers, [runner.members[index] for index in chosen]) if chosen else []
    return {index: outcome.replay for index, outcome in zip(chosen, outcomes)}


def _free_members(template: Metric | MetricCollection) -> list[bool]:
    """Whether each member is computed as it stands. A wrapper may change its child first."""
    tops = children(template).values() if isinstance(template, MetricCollection) else [template]
    return [any(member is top for top in tops) for member in metrics_in(template)]


def _partition(sizes: Mapping[Key, int], world: int) -> dict[Key, int]:
    """The largest key first, each to the rank that has the least so far."""
    loads, owners = [(0, rank) for rank in range(world)], {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, owners[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key] + 1, owners[key]))
    return owners


def _all_to_all(peers: Peers, outgoing: list[list[Keyed]], device: torch.device) -> Rounds[list[Keyed]]:
    """Send `outgoing[r]` to rank r, and return the blocks that came, in rank order."""
    messages = list(map(pack, outgoing))
    outgoing.clear()
    texts = [message.manifest.ljust(align(len(message.manifest))) for message in messages]
    counts = [len(text) + message.size for text, message in zip(texts, messages)]
    send_buffer = allocate((sum(counts),), torch.uint8, device)
    for out, text, message in zip(send_buffer.split(counts), texts, messages):
        out[: len(text)].copy_(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        message.prepare_to_fill(device)
        message.fill(out[len(text) :], 0)
    del messages, message
    lengths = yield from peers.all_gather(list(zip(map(len, texts), counts)))
    (receive_buffer,) = yield from peers.all_to_all([send_buffer], counts)
    blocks = []
    own = [by_receiver[peers.rank] for by_receiver in lengths]
    for (length, _), data in zip(own, receive_buffer.split([count for _, count in own])):
        manifest = parse_manifest(data[:length].to(CPU).numpy().tobytes(), len(data) - length)
        blocks += manifest.build([leaf.view(data[length:]) for leaf in manifest.leaves])
    return blocks


def _values_of(metric: _SlicedMetric, blocks: list[Keyed], known: Known) -> dict[Key, Any]:
    runner, slices = SliceRunner(metric.template), metric.union.unpack(blocks, metric.device)
    return {key: runner.compute(key, slices.pop(key), known.get(key, {})) for key in list(slices)}


def _try_to_compute(compute: Callable[[], dict[Key, Any]]) -> _SliceValues:
    try:
        values = compute()
    except SENDABLE_ERRORS as error:
        return _SliceValues({}, PeerError.of(error))
    try:
        pack(values)
    except Unsendable:
        return _SliceValues(None)
    return _SliceValues(values)


def _bytes_in(value: object) -> int:
    """About the size of a state, or of anything made of states."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, (list, tuple, dict)):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, (str, bytes)) else 0


def _why_not(metric: _SlicedMetric) -> str | None:
    if any(layout.quirks.set_by_compute for layout in metric.union.layouts):
        return "its metric keeps something from one compute to the next"
    if metric.holds_shuffling_metric:
        return "its metric draws random numbers, which all keys must take in turn from one generator"
    return None


ALGORITHM = sharded.Algorithm(
    options={"ByKey": ()},
    compute=_compute,
    break_even_bytes=4 * 2**20,
    item_states=("slices",),
    item_bytes=lambda metric: _bytes_in(metric.slices),
    why_not=_why_not,
    shuffle_key=lambda metric: metric.union.name,
)
