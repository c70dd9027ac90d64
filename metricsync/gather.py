"""`all_gather` and `all_cat`, for values that live outside a Metric, with gradients if asked.

>>> predictions = all_cat({"logits": logits, "ids": ids})  # joined in rank order, on every rank
>>> per_rank = all_gather(boxes, dst=0)  # one entry for each rank, on rank 0 only
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from metricsync.callsite import find_call_site
from metricsync.comm import (
    Channel,
    Group,
    channel_for,
    log_exchange,
    member_index,
    run_collective,
    run_eagerly,
)
from metricsync.errors import MismatchError, StateError, by_rank, name_some
from metricsync.matching import post_in_call_order, share
from metricsync.tensors import CPU, allocate, common_dtype, describe_tensor
from metricsync.wire import Leaf, Manifest, Message, Unsendable, pack, parse_manifest

Device = torch.device | str | int | None
_Parts = list[tuple[int, Any]]  # a rank's position in the group, and its value
_Array = Tensor | NDArray[np.generic]
_ARRAYS = (Tensor, np.ndarray, Leaf)


def all_gather(
    value: object,
    group: Group = None,
    *,
    dst: int | None = None,
    device: Device = None,
    sync_grads: bool = False,
) -> Any:
    """A list with each rank's value, in rank order. No result shares storage with anything else.

    Args:
        value: A tensor of any shape, or dicts, lists and tuples of tensors and plain values.
        group: A process group or a DeviceMesh. By default, all ranks.
        dst: The one global rank that gets the result. The others get None.
        device: Where the result goes. By default, the kind of device that each tensor came from.
        sync_grads: Let gradients flow back to each rank's value. Otherwise the result is detached.
    """
    return run_eagerly(_gather, "all_gather", value, group, dst, device, sync_grads)


def all_cat(
    value: object,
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
    check_pad_value(pad_value)
    return run_eagerly(_gather, "all_cat", value, group, dst, device, sync_grads, pad_value)


def _gather(
    name: str,
    value: object,
    group: Group,
    dst: int | None,
    device: Device,
    sync_grads: bool,
    pad_value: float | None = None,
) -> object:
    if sync_grads and dst is not None:
        raise ValueError("sync_grads=True needs a loss on every rank, so it cannot be used with dst=.")
    chosen = None if device is None else torch.device(device)
    channel = channel_for(group)
    index = member_index(channel, dst)
    if channel is None:
        return _gather_in_one_process(name, value, chosen, sync_grads)

    start, call_site = time.perf_counter(), find_call_site().location
    label = f"{name}({'' if dst is None else f'dst={dst}'}{'sync_grads=True' * sync_grads}) at {call_site}"
    with channel.exchanging(lambda: label):
        what = f"{name} {index} {sync_grads}"
        pending = post_in_call_order(channel, what, lambda: label, lambda: _pack(label, value), index)
        destination = _Destination(channel, pending.message, pending.manifests, chosen, pad_value)
        if name == "all_cat":
            destination.plan_joins()
        pending.move_into(destination.allocate)
        number = channel.roll_call.commits  # the same on every rank, and different for every gather
    log_exchange(lambda: label, sum(pending.body_sizes), start)
    if not pending.receives:
        return None
    if sync_grads and torch.is_grad_enabled():
        destination.connect_gradients(_GatherCall(channel, label, number))
    return destination.joined() if name == "all_cat" else destination.values()


def _pack(label: str, value: object) -> Message:
    try:
        return pack(value)
    except Unsendable as error:
        raise StateError(f"{label} was given {error}") from None


def _gather_in_one_process(name: str, value: object, device: torch.device | None, sync_grads: bool) -> object:
    message = _pack(name, value)
    tensors = [
        (tensor if sync_grads else tensor.detach()).to(device or tensor.device, copy=True)
        for tensor in message.tensors
    ]
    copy = parse_manifest(message.manifest, message.size).build(tensors)
    if name == "all_gather":
        return [copy]
    return _join([(0, copy)], [0], lambda parts: parts[0][1] if parts[0][1].ndim else parts[0][1][None])


def _rows_are_alike(parts: _Parts) -> bool:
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
        self._joins: list[_Parts] = []
        self._results: list[Tensor] = []
        self._rows: dict[tuple[int, Leaf], Tensor] = {}
        self._targets: list[list[Tensor]] = []

    def plan_joins(self) -> None:
        metadata = [manifest.metadata for manifest in self._manifests]

        def plan(parts: _Parts) -> None:
            if _rows_are_alike(parts):
                self._joins.append(parts)

        _join(list(enumerate(metadata)), self._channel.transport.ranks, plan, self._pad_value)

    def allocate(self) -> list[list[Tensor]]:
        for parts in self._joins:
            leaves = [leaf for _, leaf in parts]
            lengths, row, dtype = _joined_layout(leaves)
            self._results.append(allocate((sum(lengths), *row), dtype, self._target_device(leaves)))
            for (rank, leaf), rows in zip(parts, self._results[-1].split_with_sizes(lengths)):
                self._rows[rank, leaf] = rows.view(leaf.shape)
        self._targets = [
            [
                self._rows[rank, leaf]
                if (rank, leaf) in self._rows
                else allocate(leaf.shape, leaf.dtype, self._target_device([leaf]))
                for leaf in manifest.leaves
            ]
            for rank, manifest in enumerate(self._manifests)
        ]
        return self._targets

    def values(self) -> list[object]:
        return [manifest.build(targets) for manifest, targets in zip(self._manifests, self._targets)]

    def joined(self) -> object:
        results = iter(self._results)

        def next_result(parts: _Parts) -> object:
            # A narrow row is not contiguous in the result, so it is copied there.
            if not _rows_are_alike(parts):
                return join_rows([part for _, part in parts], self._pad_value)
            return next(results) if isinstance(parts[0][1], Tensor) else next(results).numpy()

        return _join(list(enumerate(self.values())), self._channel.transport.ranks, next_result)

    def connect_gradients(self, gather: _GatherCall) -> None:
        own_index = self._channel.transport.rank
        sources = dict(zip(self._manifests[own_index].leaves, self._message.tensors))
        outputs, slots = [], []
        for position, parts in enumerate(self._joins):
            if any(leaf.requires_grad for _, leaf in parts):
                output, start = _Output(self._results[position]), 0
                for (rank, leaf), length in zip(parts, _joined_layout([leaf for _, leaf in parts])[0]):
                    if rank == own_index:
                        output = output._replace(source=sources[leaf], rows=slice(start, start + length))
                    start += length
                outputs.append(output)
                slots.append((self._results, position))
        for rank, (manifest, targets) in enumerate(zip(self._manifests, self._targets)):
            for position, leaf in enumerate(manifest.leaves):
                if leaf.requires_grad and (rank, leaf) not in self._rows:
                    outputs.append(_Output(targets[position], sources[leaf] if rank == own_index else None))
                    slots.append((targets, position))
        if outputs:
            for (tensors, position), tensor in zip(slots, _attach_backward(gather, outputs)):
                tensors[position] = tensor

    def _target_device(self, leaves: list[Leaf]) -> torch.device:
        if leaves[0].source == "array":
            return CPU
        if self._device is not None:
            return self._device
        if any(leaf.source == "device" for leaf in leaves):
            return self._message.accelerator or self._channel.transport.accelerator()
        return CPU


# Joining nested values leaf by leaf, for `all_cat`.


def _join(
    parts: _Parts,
    ranks: Sequence[int],
    join_arrays: Callable[[_Parts], object],
    pad_value: float | None = None,
    path: str = "value",
) -> object:
    """The ranks' nested values as one, with `join_arrays` called for each set of matching tensors or arrays.

    It runs twice: on the tensor metadata to plan the joins, and then on the values. Both runs visit the
    arrays in the same order.
    """
    given = [(index, value) for index, value in parts if value is not None]
    # None and empty containers are what a rank without data has to give.
    filled = [(index, value) for index, value in given if not (isinstance(value, (list, dict)) and not value)]
    if not filled:
        return given[0][1] if given else None

    def refuse(describe: Callable[[Any], str], remedy: str) -> MismatchError:
        facts = by_rank((ranks[index], describe(value)) for index, value in filled)
        return MismatchError(f"all_cat cannot join {path}:\n{facts}\n{remedy}")

    if len({_structure(value) for _, value in filled}) > 1:
        raise refuse(_structure, "Give it the same structure on every rank, or use all_gather.")
    first = filled[0][1]
    if isinstance(first, _ARRAYS):
        if isinstance(first, Leaf) and (remedy := _why_not_joinable([leaf for _, leaf in filled], pad_value)):
            raise refuse(lambda leaf: describe_tensor(leaf.shape, leaf.dtype), remedy)
        return join_arrays(filled)

    def at(key: object) -> object:
        inner = [(index, value[key]) for index, value in filled]
        return _join(inner, ranks, join_arrays, pad_value, f"{path}[{key!r}]")

    if isinstance(first, dict):
        return {key: at(key) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and _holds_arrays(first)):
        return (list if isinstance(first, list) else tuple)(at(index) for index in range(len(first)))
    if isinstance(first, list):
        return [item for _, value in filled for item in value]
    return [value for _, value in filled]


def _joined_layout(parts: Sequence[Leaf | Tensor]) -> tuple[list[int], tuple[int, ...], torch.dtype]:
    """Each part's number of rows, the shape that holds any of their rows, and the common dtype."""
    shaped = [part for part in parts if part.shape != (0,)] or parts
    # An empty tensor on an idle rank, such as torch.tensor([]), does not widen the others' dtype.
    typed = [part for part in parts if 0 not in part.shape] or shaped
    row = tuple(map(max, zip(*(part.shape[1:] for part in shaped))))
    return [part.shape[0] if part.shape else 1 for part in parts], row, common_dtype(p.dtype for p in typed)


def join_rows(arrays: Sequence[_Array], pad_value: float | None, path: str = "value") -> _Array:
    """Tensors or numpy arrays joined along dim 0, with `pad_value` at the ends of the narrower rows."""
    tensors = [part if isinstance(part, Tensor) else torch.from_numpy(part) for part in arrays]
    if remedy := _why_not_joinable(tensors, pad_value):
        forms = dict.fromkeys(describe_tensor(tuple(part.shape), part.dtype) for part in tensors)
        raise MismatchError(f"The parts of {path} cannot be joined: {name_some(list(forms))}. {remedy}")
    lengths, row, dtype = _joined_layout(tensors)
    joined = allocate((sum(lengths), *row), dtype, max(tensors, key=Tensor.numel).device)
    for part, length, stop in zip(tensors, lengths, itertools.accumulate(lengths)):
        rows = slice(stop - length, stop)
        if length and pad_value is not None and part.shape[1:] != row:
            joined[rows] = pad_value
        if part.shape != (0,):
            joined[(rows, *map(slice, part.shape[1:]))] = part
    return joined if isinstance(arrays[0], Tensor) else joined.numpy()


def check_pad_value(pad_value: object) -> None:
    if pad_value is not None and not isinstance(pad_value, (int, float, np.number)):
        raise TypeError(f"pad_value={pad_value!r}: give a number, such as pad_value=-100.")


def _why_not_joinable(parts: Sequence[Leaf | Tensor], pad_value: float | None) -> str | None:
    """If the parts cannot be joined, the remedy."""
    try:
        dtype = _joined_layout(parts)[2]
    except RuntimeError:
        return "Their dtypes have no common type. Convert them, or use all_gather."
    rows = {tuple(part.shape[1:]) for part in parts if part.shape != (0,)}
    if len(rows) < 2:
        return None
    if len(set(map(len, rows))) > 1:
        return "Give them the same number of dimensions, or use all_gather."
    if pad_value is None:
        return "Only dim 0 may differ. Pass pad_value= to pad the other dimensions, or use all_gather."
    if not _can_hold(dtype, pad_value):
        return f"Their dtype cannot hold pad_value={pad_value}. Pass another."
    return None


def _can_hold(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


def _holds_arrays(items: list[object]) -> bool:
    return any(isinstance(item, _ARRAYS) for item in items)


def _structure(value: object) -> str:
    if isinstance(value, _ARRAYS):
        is_array = value.source == "array" if isinstance(value, Leaf) else isinstance(value, np.ndarray)
        return "a numpy array" if is_array else "a tensor"
    if isinstance(value, dict):
        return f"a dict with the keys {', '.join(sorted(map(repr, value)))}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, list):
        return f"a list of {len(value)} with tensors in it" if _holds_arrays(value) else "a list"
    return "a plain value"


# Sending the gradients of gathered tensors back to the ranks that own them.


class _GatherCall(NamedTuple):
    """The call that made the outputs. Its number keeps two gathers' backward passes apart."""

    channel: Channel
    label: str
    number: int


class _Output(NamedTuple):
    """A gathered tensor that needs a gradient on some rank, and this rank's part of it, if it has one."""

    tensor: Tensor
    source: Tensor | None = None
    rows: slice | None = None


def _attach_backward(gather: _GatherCall, outputs: Sequence[_Output]) -> Sequence[Tensor]:
    """The outputs, as results of their sources."""
    # A rank whose own batch is empty must still take part in the backward pass.
    anchor = torch.empty(0, device=CPU, requires_grad=True)
    apply: Callable[..., Sequence[Tensor]] = _Gathered.apply
    return apply(gather, outputs, anchor, *(output.source for output in outputs))


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gather: _GatherCall, outputs: Sequence[_Output], *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.gather = gather
        ctx.parts = [
            None if source is None else (rows, source.shape, source.dtype, source.device)
            for _, source, rows in outputs
        ]
        return tuple(output.tensor.detach() for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        totals = _sum_over_ranks(ctx.gather, grads)
        own: list[Tensor | None] = []
        for total, part in zip(totals, ctx.parts):
            if part is None:
                own.append(None)
            else:
                rows, shape, dtype, device = part
                own.append((total if rows is None else total[rows]).reshape(shape).to(device, dtype))
        return None, None, None, *own


def _sum_over_ranks(gather: _GatherCall, grads: Sequence[Tensor]) -> list[Tensor]:
    """Every rank's loss depends on this rank's rows, so their gradient is the sum. DDP then averages."""
    channel, sizes = gather.channel, [grad.numel() for grad in grads]
    dtype = common_dtype([torch.float32, *(grad.dtype for grad in grads)])

    def label() -> str:
        return f"the backward pass of {gather.label}"

    with channel.exchanging(label):
        by_member = share(
            channel, "a gather's backward pass", lambda: (gather.number, gather.label, not grads[0].is_cpu)
        )
        numbers, labels, on_accelerator = zip(*by_member.values())
        if len(set(numbers)) > 1:
            facts = by_rank(zip(channel.transport.ranks, labels))
            raise MismatchError(
                f"The ranks ran the backward passes of different gathers:\n{facts}\nUse the same loss on "
                "each, and call backward() in the same order. Keep gathers with gradients on one device."
            )
        device = channel.transport.collective_device(any(on_accelerator))
        with channel.confirming(label):
            flat = torch.cat([grad.reshape(-1).to(device, dtype) for grad in grads])
        run_collective(
            channel, label, device, lambda group: dist.all_reduce(flat, group=group, async_op=True)
        )
    return [total.view(grad.shape) for total, grad in zip(flat.split_with_sizes(sizes), grads)]
