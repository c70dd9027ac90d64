"""The common case in bulk: every rank sent the same small sums, minima and maxima.

Whether and how a tally applies depends on the manifest alone, so all ranks round their floats alike.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync.compact import LARGE
from metricsync.delivery import Delivery
from metricsync.memory import to_bytes
from metricsync.offer import IDLE, Offer
from metricsync.state import SyncableState
from metricsync.wire import Packed

_MOST_BYTES = 2**26
_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("int64", "float32", "float64")}
_CODES = {torch.int64: "q", torch.float32: "f", torch.float64: "d"}
_REDUCERS: dict[Any, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}

Piece = tuple[str, tuple[int, ...], Any, int]  # a state's name, shape and dtype, and its first byte in a body


class Totals:
    """One metric's share of a tally."""

    __slots__ = ("_body", "_pieces")

    def __init__(self, pieces: list[Piece], body: bytes | bytearray) -> None:
        self._pieces, self._body = pieces, body

    def merge(self) -> dict[str, Tensor]:
        merged = {}
        for name, shape, dtype, start in self._pieces:
            merged[name] = torch.from_numpy(np.ndarray(shape, dtype, self._body, start).copy())
        return merged


class Tally:
    """Reduces the ranks' bodies to one, neighbouring states of one dtype and rule in one call."""

    def __init__(
        self, states: Sequence[Sequence[SyncableState]], offers: Sequence[Offer], packed: Packed
    ) -> None:
        self._leaves, self._size = packed.leaves, packed.size
        self._pieces: list[list[Piece]] = []
        rules = {}
        for own_states, own in zip(states, offers):
            self._pieces.append([])
            for state, form in zip(own_states, own.forms):
                leaf = packed.leaf_of(form)
                rules[leaf] = [_DTYPES[leaf.dtype], _REDUCERS[state.reduction]]
                self._pieces[-1].append((state.name, leaf.shape, _DTYPES[leaf.dtype], leaf.start))
        self._spans: list[list[Any]] = []  # dtype, reducer, first byte, last byte
        for leaf, rule in rules.items():
            if not (self._spans and self._spans[-1][:2] == rule and self._spans[-1][3] == leaf.start):
                self._spans.append([*rule, leaf.start, leaf.start])
            self._spans[-1][3] = leaf.stop
        self._numbers = _as_numbers(packed) if all(span[1] is np.add for span in self._spans) else None

    @staticmethod
    def applies(
        states: Sequence[Sequence[SyncableState]], offers: Sequence[Offer], delivery: Delivery
    ) -> bool:
        if not (delivery.identical and delivery.receives and sum(delivery.sizes) < _MOST_BYTES):
            return False
        if any(own.flags & IDLE or own.updates is not None or own.carried or not own.forms for own in offers):
            return False
        rules: dict[int, Any] = {}
        pairs = zip(itertools.chain(*states), itertools.chain(*(own.forms for own in offers)))
        return all(
            isinstance(state.reduction, str)
            and state.reduction in _REDUCERS
            and rules.setdefault(id(form), state.reduction) == state.reduction  # a tensor has one total
            and isinstance(form, Tensor)
            and form.dtype in _DTYPES
            and not form.requires_grad
            and 0 < form.numel() < LARGE
            for state, form in pairs
        )

    def body(self, tensors: Iterable[Tensor]) -> bytes | bytearray:
        """The body of a later exchange, given each of its tensors once."""
        if self._numbers:
            return self._numbers.pack(*map(Tensor.item, tensors))
        body = bytearray(self._size)
        for leaf, tensor in zip(self._leaves, tensors):
            body[leaf.start : leaf.stop] = to_bytes(tensor)
        return body

    def reduce(self, bodies: bytes) -> list[Totals]:
        """`bodies` holds the ranks' bodies, end to end."""
        numbers, total = self._numbers, None
        try:  # noqa: SIM105 - `suppress` is slower
            total = numbers and numbers.pack(*map(sum, zip(*numbers.iter_unpack(bodies))))
        except (OverflowError, struct.error):  # numpy wraps round or gives inf, as torch does
            pass
        return list(map(Totals, self._pieces, itertools.repeat(total or self._bulk(bodies))))

    @np.errstate(all="ignore")  # inf and nan pass silently, as they do in torch
    def _bulk(self, bodies: bytes) -> bytearray:
        size, total = self._size, bytearray(self._size)
        for dtype, reducer, start, stop in self._spans:
            length = (stop - start) // dtype.itemsize
            rows = np.ndarray((len(bodies) // size, length), dtype, bodies, start, (size, dtype.itemsize))
            reducer.reduce(rows, out=np.ndarray(length, dtype, total, start))
        return total


def _as_numbers(packed: Packed) -> struct.Struct | None:
    """The body's layout, if each tensor is one number. Python adds those up sooner than numpy does."""
    layout, end = "=", 0
    for leaf in packed.leaves:
        if leaf.stop - leaf.start != leaf.dtype.itemsize:
            return None
        layout, end = f"{layout}{leaf.start - end}x{_CODES[leaf.dtype]}", leaf.stop
    return struct.Struct(f"{layout}{packed.size - end}x")
