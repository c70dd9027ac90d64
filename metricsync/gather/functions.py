"""`all_gather` and `all_cat`.

>>> predictions = all_cat({"logits": logits, "ids": ids})  # joined in rank order, on every rank
>>> per_rank = all_gather(boxes, dst=0)  # one entry for each rank, on rank 0 only
"""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor

from metricsync.callsite import find_call_site
from metricsync.comm import Channel, Group, channel_for, log_exchange, member_index, run_eagerly
from metricsync.errors import StateError
from metricsync.gather import gradients, joining
from metricsync.matching import post_in_call_order
from metricsync.tensors import CPU, allocate
from metricsync.wire import Leaf, Manifest, Message, Unsendable, pack, parse_manifest

Device = torch.device | str | int | None


def all_gather(
    value: Any,
    group: Group = None,
    *,
    dst: int | None = None,
    device: Device = None,
    sync_grads: bool = False,
) -> Any:
    """A list with each rank's value, in rank order. No result shares storage with anything else.

    Args:
        value: A tensor of any shape, or dicts, lists and tuples of tensors and plain values.
        group: A process group, or one dimension of a DeviceMesh. By default, all ranks.
        dst: The one global rank that gets the result. The others get None.
        device: Where the result goes. By default, the kind of device that each tensor came from.
        sync_grads: Let gradients flow back to each rank's value. Otherwise the result is detached.
    """
    return run_eagerly(_gather, "all_gather", value, group, dst, device, sync_grads)


def all_cat(
    value: Any,
    group: Group = None,
    *,
    dst: int | None = None,
    device: Device = None,
    sync_grads: bool = False,
    pad_value: float | None = None,
) -> Any:
    """The ranks' tensors joined along dim 0, in rank order. Takes the arguments of `all_gather`.

    Dicts, tuples and lists of tensors are joined leaf by leaf. Other lists, as of strings or of dicts, are
    put end to end. With `pad_value`, the other dimensions may differ too, and are padded at their ends.
    """
    joining.check_pad_value(pad_value)
    return run_eagerly(_gather, "all_cat", value, group, dst, device, sync_grads, pad_value)


def _gather(
    name: str,
    value: Any,
    group: Group,
    dst: int | None,
    device: Device,
    sync_grads: bool,
    pad_value: float | None = None,
) -> Any:
    if sync_grads and dst is not None:
        raise ValueError("sync_grads=True needs a loss on every rank, so it cannot be used with dst=.")
    chosen = None if device is None else torch.device(device)
    channel = channel_for(group)
    index = member_index(channel, dst)
    if channel is None:
        return _alone(name, value, chosen, sync_grads)

    start, place = time.perf_counter(), find_call_site().place
    label = f"{name}({'' if dst is None else f'dst={dst}'}{'sync_grads=True' * sync_grads}) at {place}"
    with channel.exchanging(lambda: label):
        what = f"{name} {index} {sync_grads}"
        delivery = post_in_call_order(channel, what, lambda: label, lambda: _pack(label, value), index)
        destination = _Destination(channel, delivery.message, delivery.manifests, chosen, pad_value)
        if name == "all_cat":
            destination.plan_joins()
        delivery.move_into(destination.allocate)
        number = channel.roll_call.commits  # the same on every rank, and different for every gather
    log_exchange(lambda: label, sum(delivery.body_sizes), start)
    if not delivery.receives:
        return None
    if sync_grads and torch.is_grad_enabled():
        destination.connect_gradients(gradients.Gather(channel, label, number))
    return destination.joined() if name == "all_cat" else destination.values()


def _pack(label: str, value: Any) -> Message:
    try:
        return pack(value)
    except Unsendable as error:
        raise StateError(f"{label} was given {error}") from None


def _alone(name: str, value: Any, device: torch.device | None, sync_grads: bool) -> Any:
    message = _pack(name, value)
    tensors = [
        (tensor if sync_grads else tensor.detach()).to(device or tensor.device, copy=True)
        for tensor in message.tensors
    ]
    copy = parse_manifest(message.manifest, message.size).build(tensors)
    if name == "all_gather":
        return [copy]
    return joining.join(
        [(0, copy)], [0], lambda parts: parts[0][1] if parts[0][1].ndim else parts[0][1][None]
    )


def _rows_are_alike(parts: joining.Parts) -> bool:
    return len({tuple(part.shape[1:]) for _, part in parts if part.shape != (0,)}) < 2


class _Destination:
    """Where each rank's tensors land: in rows of a joined result, or each in a tensor of its own."""

    def __init__(
        self,
        channel: Channel,
        message: Message,
        manifests: list[Manifest],
        device: torch.device | None,
        pad_value: float | None,
    ) -> None:
        self._pad_value = pad_value
        self._channel, self._message, self._manifests, self._device = channel, message, manifests, device
        self._joins: list[joining.Parts] = []
        self._results: list[Tensor] = []
        self._rows: dict[tuple[int, Leaf], Tensor] = {}
        self._targets: list[list[Tensor]] = []

    def plan_joins(self) -> None:
        outlines = [manifest.outline for manifest in self._manifests]

        def plan(parts: joining.Parts) -> None:
            if _rows_are_alike(parts):
                self._joins.append(parts)

        joining.join(list(enumerate(outlines)), self._channel.info.ranks, plan, self._pad_value)

    def allocate(self) -> list[list[Tensor]]:
        for parts in self._joins:
            leaves = [leaf for _, leaf in parts]
            lengths, row, dtype = joining.joined_layout(leaves)
            self._results.append(allocate((sum(lengths), *row), dtype, self._home(leaves)))
            for (rank, leaf), rows in zip(parts, self._results[-1].split_with_sizes(lengths)):
                self._rows[rank, leaf] = rows.view(leaf.shape)
        self._targets = [
            [
                self._rows[rank, leaf]
                if (rank, leaf) in self._rows
                else allocate(leaf.shape, leaf.dtype, self._home([leaf]))
                for leaf in manifest.leaves
            ]
            for rank, manifest in enumerate(self._manifests)
        ]
        return self._targets

    def values(self) -> list[Any]:
        return [manifest.build(targets) for manifest, targets in zip(self._manifests, self._targets)]

    def joined(self) -> Any:
        results = iter(self._results)

        def next_result(parts: joining.Parts) -> Any:
            if not _rows_are_alike(
                parts
            ):  # a narrow row is not contiguous in the result, so it is copied there
                return joining.join_rows([part for _, part in parts], self._pad_value)
            return next(results) if isinstance(parts[0][1], Tensor) else next(results).numpy()

        return joining.join(list(enumerate(self.values())), self._channel.info.ranks, next_result)

    def connect_gradients(self, gather: gradients.Gather) -> None:
        me = self._channel.info.rank
        sources = dict(zip(self._manifests[me].leaves, self._message.tensors))
        outputs, places = [], []
        for position, parts in enumerate(self._joins):
            if any(leaf.requires_grad for _, leaf in parts):
                output, start = gradients.Output(self._results[position]), 0
                for (rank, leaf), length in zip(parts, joining.joined_layout([leaf for _, leaf in parts])[0]):
                    if rank == me:
                        output = output._replace(source=sources[leaf], rows=slice(start, start + length))
                    start += length
                outputs.append(output)
                places.append((self._results, position))
        for rank, (manifest, targets) in enumerate(zip(self._manifests, self._targets)):
            for position, leaf in enumerate(manifest.leaves):
                if leaf.requires_grad and (rank, leaf) not in self._rows:
                    outputs.append(gradients.Output(targets[position], sources[leaf] if rank == me else None))
                    places.append((targets, position))
        if outputs:
            for (tensors, position), tensor in zip(places, gradients.connect(gather, outputs)):
                tensors[position] = tensor

    def _home(self, leaves: list[Leaf]) -> torch.device:
        if leaves[0].source == "array":
            return CPU
        if self._device is not None:
            return self._device
        if any(leaf.source == "device" for leaf in leaves):
            return self._message.accelerator or self._channel.info.accelerator()
        return CPU
