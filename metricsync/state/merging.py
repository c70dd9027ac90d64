"""Encodes one state for sending, and merges the ranks' values into the one a single process would hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsync.compat.torch_names import finished
from metricsync.errors import by_rank
from metricsync.state import compact
from metricsync.state.compact import CompactTensor, Form, JoinedList
from metricsync.state.syncable import Kind, SyncableState
from metricsync.tensors import add_in_order, allocate, common_dtype, describe_tensor
from metricsync.wire import Unsendable, copy_value, require_dense

_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


class RankValue(NamedTuple):
    """One rank's value of one state. A rank is idle if it has seen no data."""

    rank: int
    value: CompactTensor | JoinedList | list[Any]
    idle: bool


def encode(state: SyncableState, value: object) -> Form:
    """The form in which this rank's value travels."""
    if isinstance(value, (list, tuple)):
        if state.kind is not Kind.CAT or not value or not all(isinstance(item, Tensor) for item in value):
            return compact.bundle(list(value))
        value = _join_local(value)
    elif not isinstance(value, Tensor):
        raise Unsendable(
            f"a value of type {type(value).__qualname__}. Keep a state as a tensor or as a list."
        )
    value = finished(value)
    require_dense(value)
    return compact.shrink(value, may_omit_zeros=state.reduction == "sum")


def holds_plain_items(value: object) -> bool:
    """Whether this is a list with items other than tensors, which stock torchmetrics leaves on their rank."""
    return isinstance(value, list) and not all(isinstance(item, Tensor) for item in value)


def find_conflict(state: SyncableState, parts: Sequence[RankValue]) -> str | None:
    """Why the parts cannot be merged, if they cannot. Looks at shapes and dtypes alone."""
    parts = _contributing(parts)
    tensors = [part.value for part in parts if isinstance(part.value, CompactTensor)]
    if not tensors:
        return None
    if len(tensors) < len(parts):
        remedy = "Keep it as tensors on every rank, or as a list on every rank."
    elif not _promotable(tensors):
        remedy = "These dtypes have no common type. Use one dtype on every rank."
    elif state.kind is Kind.CAT:
        if len({tensor.shape[1:] for tensor in tensors if tensor.shape != (0,)}) < 2:
            return None
        remedy = (
            "A 'cat' state may differ in its first dimension only. Pad the others, or declare it with "
            "dist_reduce_fx=None to keep the pieces apart."
        )
    elif len({tensor.shape for tensor in tensors}) > 1:
        remedy = "Build the metric with the same arguments on every rank, and feed it like inputs."
    else:
        return None
    facts = by_rank((part.rank, _describe(part.value)) for part in parts)
    return f"state {state.name!r} differs between ranks:\n{facts}\n{remedy}"


def merge(
    state: SyncableState, parts: Sequence[RankValue], device: torch.device, empty_dtype: torch.dtype
) -> object:
    """The merged value, in rank order, sharing storage with no part."""
    values = [part.value for part in _contributing(parts)]
    tensors = [value for value in values if isinstance(value, CompactTensor)]
    if not tensors:
        return _merge_lists(state, values, device, empty_dtype)
    dtype = common_dtype(tensor.dtype for tensor in tensors)
    if state.kind is Kind.CAT:
        return _join(tensors, dtype, device)
    if state.reduction == "sum" and (dtype.is_floating_point or dtype.is_complex):
        return add_in_order([tensor.dense(dtype, device) for tensor in tensors])
    if state.reduction == "sum" and dtype in (*_SHORT_INTEGERS, torch.int64) and _is_large(tensors[0]):
        return _restore_dtype(compact.add_up(tensors, torch.int64, device), dtype)
    if not isinstance(state.reduction, str):
        # Row r is rank r, as in stock, wherever an idle rank's default fits.
        every = (part.value for part in parts)
        tensors = [
            tensor
            for tensor in every
            if isinstance(tensor, CompactTensor) and tensor.shape == tensors[0].shape
        ]
    return _reduce(state, torch.stack([tensor.dense(dtype, device) for tensor in tensors]))


def _reduce(state: SyncableState, stack: Tensor) -> object:
    """Merge tensors that are stacked by rank."""
    if state.reduction == "sum":
        return _restore_dtype(stack.sum(0), stack.dtype)
    if state.reduction == "min":
        return stack.min(0).values
    if state.reduction == "max":
        return stack.max(0).values
    if state.reduction == "mean":
        agree = (stack == stack[0]).all()
        if not (stack.is_floating_point() or stack.is_complex()):
            return stack[0].clone() if agree else stack.to(torch.get_default_dtype()).mean(0)
        # `where`, because reading `agree` would stall an accelerator.
        return stack.mean(0) if stack.requires_grad else torch.where(agree, stack[0], stack.mean(0))
    return state.reduction(stack) if callable(state.reduction) else stack


def _merge_lists(
    state: SyncableState, values: list[Any], device: torch.device, empty_dtype: torch.dtype
) -> object:
    items: list[Any] = []
    for value in values:
        items += value.split(device) if isinstance(value, JoinedList) else copy_value(value, device)
    if not items:
        return torch.empty(0, dtype=empty_dtype, device=device) if state.kind is Kind.CAT else []
    return state.reduction(items) if callable(state.reduction) else items


def _contributing(parts: Sequence[RankValue]) -> list[RankValue]:
    """The parts that hold data. If no rank has any, one default stands for all."""
    active = [part for part in parts if not part.idle] or parts[:1]
    return [part for part in active if not (isinstance(part.value, list) and not part.value)]


def _describe(value: CompactTensor | JoinedList | list[Any]) -> str:
    return describe_tensor(value.shape, value.dtype) if isinstance(value, CompactTensor) else "a list"


def _promotable(tensors: list[CompactTensor]) -> bool:
    try:
        common_dtype(tensor.dtype for tensor in tensors)
    except RuntimeError:
        return False
    return True


def _is_large(tensor: CompactTensor) -> bool:
    return torch.Size(tensor.shape).numel() >= compact.LARGE


def _join_local(pieces: Sequence[Tensor]) -> Tensor:
    rows = [piece if piece.ndim else piece.unsqueeze(0) for piece in pieces]
    try:
        return compact.join(rows) if len(rows) > 1 else rows[0]
    except RuntimeError:
        for piece in rows:
            require_dense(piece)
        shapes = list({piece.shape[1:]: tuple(piece.shape) for piece in rows}.values())
        if len(shapes) < 2:
            raise
        raise Unsendable(
            f"pieces of shapes {shapes[0]} and {shapes[1]}, which cannot be joined along dim 0. Pad them, "
            "or declare the state with dist_reduce_fx=None to keep them apart."
        ) from None


def _join(tensors: list[CompactTensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
    lengths = [tensor.shape[0] if tensor.shape else 1 for tensor in tensors]
    if any(tensor.values.requires_grad for tensor in tensors):
        return torch.cat([torch.atleast_1d(tensor.dense(dtype, device)) for tensor in tensors])
    joined = allocate((sum(lengths), *tensors[0].shape[1:]), dtype, device)
    for tensor, rows in zip(tensors, joined.split(lengths)):
        rows.copy_(tensor.values)
    return joined


def _restore_dtype(total: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums are taken in int64. One process would keep the state's dtype, so do that unless it overflows."""
    if dtype in _SHORT_INTEGERS and torch.equal((short := total.to(dtype)).long(), total):
        return short
    return total
