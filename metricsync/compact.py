"""Lossless forms that make a state smaller or quicker to send.

A state travels as a tensor, as a list, or as a tuple that holds one of the forms below.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync.memory import allocate

LARGE = 16_384  # elements; below this, finding a smaller form costs more than it saves
_SPARSE_SHARE = 8  # an index and a value cost about this many narrowed elements
_WINDOW = 2**17
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_WIDE = (torch.int16, torch.int32, torch.int64)


@dataclass(slots=True)
class Block:
    """One rank's tensor: `values` may have a narrower dtype and, with `index`, omit the zeros."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Tensor
    index: Tensor | None = None

    def dense(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The tensor itself, which may be a view of the message."""
        if self.index is None:
            return self.values.to(device, dtype)
        total = torch.zeros(self.shape, dtype=dtype, device=device)
        self.add_to(total)
        return total

    def add_to(self, total: Tensor) -> None:
        values = self.values.to(total.device, total.dtype)
        if self.index is None:
            total.add_(values)
        else:
            total.view(-1).scatter_add_(0, self.index.to(total.device, torch.int64), values)


@dataclass(slots=True)
class Run:
    """A list of tensors that differ only in length, joined into one."""

    rows: Tensor
    lengths: Tensor

    def split(self, device: torch.device) -> list[Tensor]:
        split: Any = torch.split_with_sizes_copy  # its stub says that it returns None
        return list(split(self.rows.to(device), self.lengths.tolist()))


def shrink(tensor: Tensor, may_omit_zeros: bool) -> Any:
    """The smallest form of a large integer tensor; any other tensor as it is."""
    if tensor.dtype not in _WIDE or tensor.numel() < LARGE:
        return tensor
    few = _few_nonzeros(tensor.reshape(-1)) if may_omit_zeros and tensor.numel() < 2**31 else None
    values, index = few or (tensor, None)
    return "block", tensor.dtype, tuple(tensor.shape), _narrow(values), index


def _few_nonzeros(flat: Tensor) -> tuple[Tensor, Tensor] | None:
    """The values that are not zero and their positions, if that is the smaller form."""
    allowed = len(flat) // _SPARSE_SHARE
    if not flat.is_cpu:
        if flat.count_nonzero() > allowed:
            return None
        found = flat.nonzero().view(-1)
        return flat[found], found.int()
    # numpy scans faster than torch, and a window is still in the cache when its values are picked.
    array, values, positions = flat.numpy(), [], []
    for start in range(0, len(array), _WINDOW):
        window = array[start : start + _WINDOW]
        places = _true_places(window != 0)
        if (allowed := allowed - len(places)) < 0:
            return None
        values.append(window.take(places))
        positions.append(places + start)
    return torch.from_numpy(np.concatenate(values)), torch.from_numpy(
        np.concatenate(positions, dtype=np.int32)
    )


def _true_places(mask: Any) -> Any:
    """`mask.nonzero()` in two passes: numpy is quicker on short dense masks than on a long sparse one."""
    octets = np.packbits(mask)
    (filled,) = (octets != 0).nonzero()
    (bits,) = np.unpackbits(octets.take(filled)).view(bool).nonzero()
    return (filled.take(bits >> 3) << 3) + (bits & 7)


def _narrow(tensor: Tensor) -> Tensor:
    low, high = (int(bound) for bound in tensor.aminmax()) if tensor.numel() else (0, 0)
    for dtype in _NARROW:
        if (
            dtype.itemsize < tensor.itemsize
            and torch.iinfo(dtype).min <= low <= high <= torch.iinfo(dtype).max
        ):
            return tensor.to(dtype)
    return tensor


def bundle(items: list[Any]) -> Any:
    """A list of like tensors as one run, so that it costs one leaf; any other list as it is."""
    first = items[0] if len(items) > 1 else None
    if type(first) is not Tensor or first.is_nested or first.is_quantized or first.is_meta:
        return items
    dtype, ndim = first.dtype, first.ndim
    for item in items:
        if type(item) is not Tensor or item.dtype is not dtype or item.ndim != ndim or item.requires_grad:
            return items
    try:
        rows = join(items)
    except RuntimeError:  # widths or devices differ, or the tensors are scalars or sparse
        return items
    return "run", rows, torch.tensor([item.shape[0] for item in items], device="cpu")


def join(pieces: list[Tensor]) -> Tensor:
    """`torch.cat`, into memory that is quick to touch where the result is large."""
    first = pieces[0]
    if first.ndim and first.numel() * len(pieces) >= 32 * LARGE and first.layout is torch.strided:
        dtype, ndim = first.dtype, first.ndim
        if all(piece.dtype is dtype and piece.ndim == ndim and not piece.requires_grad for piece in pieces):
            shape = sum(piece.shape[0] for piece in pieces), *first.shape[1:]
            return torch.cat(pieces, out=allocate(shape, dtype, first.device))
    return torch.cat(pieces)


def read(form: Any) -> Block | Run | list[Any]:
    """What a received state holds. Given an outline, the result has shapes and dtypes but no data."""
    if isinstance(form, list):
        return form
    if not isinstance(form, tuple):
        return Block(form.dtype, tuple(form.shape), form)
    return Block(*form[1:]) if form[0] == "block" else Run(*form[1:])
