"""Lossless forms that make a state smaller or quicker to send, and their sum.

A state travels as a `Form`: a tensor, a list, or one of the records below.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsync.tensors import allocate
from metricsync.wire import record

LARGE = 16_384  # elements; below this, finding a smaller form costs more than it saves
_SPARSE_SHARE = 8  # an index and a value cost about this many narrowed elements
_BITMAP_SHARE = 40  # and this many bits
_WINDOW = 2**17
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_WIDE = (torch.int16, torch.int32, torch.int64)
_IN_NUMPY = (*_NARROW, torch.int64, torch.bool, torch.float16, torch.float32, torch.float64)
_NO_DATA = torch.empty(0, dtype=torch.uint8, device="meta")


@record
class CompactTensor(NamedTuple):
    """A tensor of this dtype and shape, stored as `values`, which may have a narrower dtype.

    With `positions`, the values are only those at these flat indices, and the rest are zero or, where the
    bitmap `ones` says so, one. Most cells of a large table of counts hold one or the other.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Tensor
    positions: Tensor | None = None
    ones: Tensor | None = None

    def dense(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The tensor itself, which may be a view of the message."""
        if self.positions is None:
            return self.values.to(device, dtype)
        return add_up([self], dtype, device)


def add_up(parts: list[CompactTensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The sum of parts of one shape, in their order."""
    shape, running = parts[0].shape, dtype
    bitmaps = [part.ones for part in parts if part.ones is not None]
    many = sum(part.values.numel() for part in parts) * _SPARSE_SHARE > math.prod(shape)
    if many and all(part.values.dtype in _NARROW for part in parts):
        # A narrow running total stays in the cache, which repays widening it if there is much to add.
        bound = len(bitmaps) + sum(max(map(abs, _extremes(part.values))) for part in parts)
        running = next(kind for kind in _WIDE if bound <= torch.iinfo(kind).max)
    total = allocate(shape, running, device)
    flat = total.view(-1).copy_(_count_ones(bitmaps, total.numel())) if bitmaps else total.view(-1).zero_()
    for part in parts:
        values = part.values.to(device, running)
        if part.positions is None:
            total.add_(values)
        else:
            flat.scatter_add_(0, part.positions.to(device, torch.int64), values)
    return total if running is dtype else allocate(shape, dtype, device).copy_(total)


def _count_ones(bitmaps: list[Tensor], length: int) -> Tensor:
    rows = (np.unpackbits(bitmap.numpy(force=True), count=length) for bitmap in bitmaps)
    counts: np.ndarray = next(rows).astype(np.uint8 if len(bitmaps) < 256 else np.int32, copy=False)
    for row in rows:
        counts += row
    return torch.from_numpy(counts)


@record
class JoinedList(NamedTuple):
    """A list of tensors that differ only in length, joined into one. Checkpoints and pickles store this."""

    rows: Tensor
    lengths: Tensor

    def split(self, device: torch.device) -> list[Tensor]:
        """The items, each with a storage of its own."""
        lengths = self.lengths.tolist()
        if device.type != "cpu" or self.rows.dtype not in _IN_NUMPY:
            split: Any = torch.split_with_sizes_copy  # its stub says that it returns None
            return list(split(self.rows.to(device), lengths))
        # One copy for all the items, where torch makes a view and a copy for each.
        rows, ends = self.rows.numpy(force=True).copy(), list(itertools.accumulate(lengths))
        return list(map(torch.from_numpy, map(rows.__getitem__, map(slice, [0, *ends], ends))))


@record
class Shape(NamedTuple):
    """Stands for a tensor that travels apart from the message."""

    dtype: torch.dtype
    shape: tuple[int, ...]


Received = CompactTensor | JoinedList | list[Any]
Form = Tensor | Shape | Received


def shrink(tensor: Tensor, may_omit_zeros: bool) -> Form:
    """The smallest form of a large integer tensor; any other tensor as it is."""
    if tensor.dtype not in _WIDE or tensor.numel() < LARGE:
        return tensor
    few = _sparse_form(tensor.reshape(-1)) if may_omit_zeros and tensor.numel() < 2**31 else None
    values, index, ones = few or (tensor, None, None)
    return CompactTensor(tensor.dtype, tuple(tensor.shape), _narrow(values), index, ones)


def _sparse_form(flat: Tensor) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """A `CompactTensor`'s values, positions and ones, if that is the smaller form."""
    allowed = len(flat) // _SPARSE_SHARE
    if not flat.is_cpu:
        if flat.count_nonzero() > allowed:
            return None
        found = flat.nonzero().view(-1)
        return flat[found], found.int(), None
    # numpy scans faster than torch, and a window is still in the cache when it is read again.
    array = flat.numpy().view(f"u{flat.itemsize}")  # so that negative numbers are above one
    bits, positions, ones = [], [], 0
    for start in range(0, len(array), _WINDOW):
        window = array[start : start + _WINDOW]
        (above_one,) = (window > 1).nonzero()
        if (allowed := allowed - len(above_one)) < 0:
            return None
        positions.append(above_one + start)
        ones += int(np.count_nonzero(is_one := window == 1))
        bits.append(np.packbits(is_one))
    bitmap = np.concatenate(bits)
    if rare := ones < len(array) // _BITMAP_SHARE:
        positions += np.unpackbits(bitmap).view(bool).nonzero()
    index = torch.from_numpy(np.concatenate(positions, dtype=np.int32))
    return flat.index_select(0, index), index, None if rare else torch.from_numpy(bitmap)


def _extremes(tensor: Tensor) -> tuple[int, int]:
    low, high = tensor.aminmax() if tensor.numel() else (0, 0)
    return int(low), int(high)


def _narrow(tensor: Tensor) -> Tensor:
    low, high = _extremes(tensor)
    for dtype in _NARROW:
        if (
            dtype.itemsize < tensor.itemsize
            and torch.iinfo(dtype).min <= low <= high <= torch.iinfo(dtype).max
        ):
            return tensor.to(dtype)
    return tensor


def bundle(items: list[Any]) -> Form:
    """A list of like tensors as one `JoinedList`, so that it costs one leaf; any other list as it is."""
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
    return JoinedList(rows, torch.tensor([item.shape[0] for item in items], device="cpu"))


def join(pieces: list[Tensor]) -> Tensor:
    """`torch.cat`, into memory that is quick to touch where the result is large."""
    first = pieces[0]
    if first.ndim and first.numel() * len(pieces) >= 32 * LARGE and first.layout is torch.strided:
        dtype, ndim = first.dtype, first.ndim
        if all(piece.dtype is dtype and piece.ndim == ndim and not piece.requires_grad for piece in pieces):
            shape = sum(piece.shape[0] for piece in pieces), *first.shape[1:]
            return torch.cat(pieces, out=allocate(shape, dtype, first.device))
    return torch.cat(pieces)


def read(form: Form) -> Received:
    """What a received state holds. Given tensor metadata, the result has shapes and dtypes but no data."""
    if isinstance(form, (CompactTensor, JoinedList, list)):
        return form
    return CompactTensor(form.dtype, tuple(form.shape), _NO_DATA if isinstance(form, Shape) else form)
