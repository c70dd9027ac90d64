"""What a metric's state is, and how the ranks' values merge into the one a single process would hold."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsync import compact
from metricsync.compact import Block, Run
from metricsync.errors import by_rank
from metricsync.manifest import common_dtype, describe_tensor
from metricsync.memory import allocate
from metricsync.wire import Unsendable, own_copy, require_dense

_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)
_SUMMED_IN_PLACE = (*_SHORT_INTEGERS, torch.int64, torch.float32, torch.float64)


class Kind(enum.Enum):
    SCALAR = "a tensor of fixed shape"
    LIST = "a list whose items keep their boundaries"
    CAT = "rows of any number, joined along dim 0"


class Part(NamedTuple):
    """One rank's value of one state. A rank is idle if it has seen no data."""

    rank: int
    value: Block | Run | list[Any]
    idle: bool


@dataclass(frozen=True)
class SyncableState:
    """One state of a metric. `reduction` is 'sum', 'mean', 'min', 'max', 'cat', a function or None."""

    name: str
    kind: Kind
    reduction: str | Callable[[Any], Any] | None

    def encode(self, value: Any) -> Any:
        """The form in which this rank's value travels."""
        if isinstance(value, (list, tuple)):
            if self.kind is not Kind.CAT or not value or not all(isinstance(item, Tensor) for item in value):
                return compact.bundle(list(value))
            value = _join_local(value)
        elif not isinstance(value, Tensor):
            raise Unsendable(
                f"a value of type {type(value).__qualname__}. Keep a state as a tensor or as a list."
            )
        if value.is_nested or value.numel() >= compact.LARGE:
            require_dense(value)
            return compact.shrink(value, may_omit_zeros=self.reduction == "sum")
        return value

    def find_conflict(self, parts: Sequence[Part]) -> str | None:
        """Why the parts cannot be merged, if they cannot. Looks at shapes and dtypes alone."""
        parts = _contributing(parts)
        blocks = [part.value for part in parts if isinstance(part.value, Block)]
        if not blocks:
            return None
        if len(blocks) < len(parts):
            remedy = "Keep it as tensors on every rank, or as a list on every rank."
        elif not _promotable(blocks):
            remedy = "These dtypes have no common type. Use one dtype on every rank."
        elif self.kind is Kind.CAT:
            if len({block.shape[1:] for block in blocks if block.shape != (0,)}) < 2:
                return None
            remedy = (
                "A 'cat' state may differ in its first dimension only. Pad the others, or declare it with "
                "dist_reduce_fx=None to keep the pieces apart."
            )
        elif len({block.shape for block in blocks}) > 1:
            remedy = "Build the metric with the same arguments on every rank, and feed it like inputs."
        else:
            return None
        facts = by_rank((part.rank, _describe(part.value)) for part in parts)
        return f"state {self.name!r} differs between ranks:\n{facts}\n{remedy}"

    def merge(self, parts: Sequence[Part], device: torch.device, empty_dtype: torch.dtype) -> Any:
        """The merged value, in rank order, sharing storage with no part."""
        values = [part.value for part in _contributing(parts)]
        blocks = [value for value in values if isinstance(value, Block)]
        if not blocks:
            return self._merge_lists(values, device, empty_dtype)
        dtype = common_dtype(block.dtype for block in blocks)
        if self.kind is Kind.CAT:
            return _join(blocks, dtype, device)
        if self.reduction == "sum" and blocks[0].shape and _is_large(blocks[0]) and dtype in _SUMMED_IN_PLACE:
            wide = torch.int64 if dtype in _SHORT_INTEGERS else dtype
            return _restore_dtype(compact.add_up(blocks, wide, device), dtype)
        if not isinstance(self.reduction, str):
            # Row r is rank r, as in stock, wherever an idle rank's default fits.
            every = (part.value for part in parts)
            blocks = [block for block in every if isinstance(block, Block) and block.shape == blocks[0].shape]
        return self._reduce(torch.stack([block.dense(dtype, device) for block in blocks]))

    def _reduce(self, stack: Tensor) -> Any:
        """Merge tensors that are stacked by rank."""
        if self.reduction == "sum":
            return _restore_dtype(stack.sum(0), stack.dtype)
        if self.reduction == "min":
            return stack.min(0).values
        if self.reduction == "max":
            return stack.max(0).values
        if self.reduction == "mean":
            if not stack.requires_grad and bool((stack == stack[0]).all()):
                return stack[0].clone()
            exact = stack.is_floating_point() or stack.is_complex()
            return (stack if exact else stack.to(torch.get_default_dtype())).mean(0)
        return self.reduction(stack) if callable(self.reduction) else stack

    def _merge_lists(self, values: list[Any], device: torch.device, empty_dtype: torch.dtype) -> Any:
        items: list[Any] = []
        for value in values:
            items += value.split(device) if isinstance(value, Run) else own_copy(value, device)
        if not items:
            return torch.empty(0, dtype=empty_dtype, device=device) if self.kind is Kind.CAT else []
        return self.reduction(items) if callable(self.reduction) else items


def _contributing(parts: Sequence[Part]) -> list[Part]:
    """The parts that hold data. If no rank has any, one default stands for all."""
    active = [part for part in parts if not part.idle] or parts[:1]
    return [part for part in active if not (isinstance(part.value, list) and not part.value)]


def _describe(value: Block | Run | list[Any]) -> str:
    return describe_tensor(value.shape, value.dtype) if isinstance(value, Block) else "a list"


def _promotable(blocks: list[Block]) -> bool:
    try:
        common_dtype(block.dtype for block in blocks)
    except RuntimeError:
        return False
    return True


def _is_large(block: Block) -> bool:
    return torch.Size(block.shape).numel() >= compact.LARGE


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


def _join(blocks: list[Block], dtype: torch.dtype, device: torch.device) -> Tensor:
    blocks = [block for block in blocks if block.shape != (0,)] or blocks[:1]
    lengths = [block.shape[0] if block.shape else 1 for block in blocks]
    if any(block.values.requires_grad for block in blocks):
        return torch.cat([torch.atleast_1d(block.dense(dtype, device)) for block in blocks])
    joined = allocate((sum(lengths), *blocks[0].shape[1:]), dtype, device)
    for block, rows in zip(blocks, joined.split(lengths)):
        rows.copy_(block.values)
    return joined


def _restore_dtype(total: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums are taken in int64. One process would keep the state's dtype, so do that unless it overflows."""
    if dtype in _SHORT_INTEGERS and torch.equal((short := total.to(dtype)).long(), total):
        return short
    return total
