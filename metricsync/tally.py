"""The common case in bulk: every rank sent the same small sums, minima and maxima.

Whether a tally applies depends on the manifest alone, so all ranks round their floats alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsync.compact import LARGE
from metricsync.memory import to_bytes
from metricsync.offer import IDLE, Offer
from metricsync.state import SyncableState
from metricsync.wire import Packed

_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("int64", "float32", "float64")}
_REDUCERS: dict[Any, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}

Piece = tuple[str, int, slice, tuple[int, ...]]  # a state's name, its span, its place there, and its shape


class Totals:
    """One metric's share of a tally."""

    def __init__(self, pieces: list[Piece], spans: list[Any]) -> None:
        self._pieces, self._spans = pieces, spans

    def merge(self) -> dict[str, Tensor]:
        spans = self._spans
        return {
            name: torch.from_numpy(spans[span][place].reshape(shape).copy())
            for name, span, place, shape in self._pieces
        }


class Tally:
    """Reduces neighbouring states of one dtype and rule, over all ranks, in one call."""

    def __init__(
        self, states: Sequence[Sequence[SyncableState]], offers: Sequence[Offer], packed: Packed
    ) -> None:
        self._spans: list[list[Any]] = []  # dtype, reducer, first byte, last byte
        self._pieces: list[list[Piece]] = []
        # Where each state's bytes go in the body. Metrics that share a state name the same place.
        self.places: list[slice] = []
        for own_states, own in zip(states, offers):
            self._pieces.append([])
            for state, form in zip(own_states, own.forms):
                leaf, rule = packed.leaf_of(form), [_DTYPES[form.dtype], _REDUCERS[state.reduction]]
                if not (self._spans and self._spans[-1][:2] == rule and self._spans[-1][3] == leaf.start):
                    self._spans.append([*rule, leaf.start, leaf.start])
                first, width = self._spans[-1][2], form.itemsize
                self._spans[-1][3] = leaf.stop
                place = slice((leaf.start - first) // width, (leaf.stop - first) // width)
                self._pieces[-1].append((state.name, len(self._spans) - 1, place, leaf.shape))
                self.places.append(slice(leaf.start, leaf.stop))

    @staticmethod
    def applies(states: Sequence[Sequence[SyncableState]], offers: Sequence[Offer]) -> bool:
        if any(own.flags & IDLE or own.updates is not None or own.carried or not own.forms for own in offers):
            return False
        pairs = zip(itertools.chain(*states), itertools.chain(*(own.forms for own in offers)))
        return all(
            isinstance(state.reduction, str)
            and state.reduction in _REDUCERS
            and isinstance(form, Tensor)
            and form.dtype in _DTYPES
            and not form.requires_grad
            and 0 < form.numel() < LARGE
            for state, form in pairs
        )

    @np.errstate(all="ignore")  # inf and nan pass silently, as they do in torch
    def reduce(self, bodies: bytes, world: int) -> list[Totals]:
        """`bodies` holds the ranks' bodies, end to end."""
        size, spans = len(bodies) // world, []
        for dtype, reducer, start, stop in self._spans:
            shape = world, (stop - start) // dtype.itemsize
            spans.append(reducer.reduce(np.ndarray(shape, dtype, bodies, start, (size, dtype.itemsize))))
        return [Totals(pieces, spans) for pieces in self._pieces]


class Repeat(NamedTuple):
    """All but the numbers of an exchange that may come again, as it does every epoch or step."""

    tag: bytes
    prefix: bytes  # of the roll-call record, up to the body
    size: int
    tally: Tally

    def record(self, tensors: list[Tensor]) -> bytes:
        body = bytearray(self.size)
        for place, tensor in zip(self.tally.places, tensors):
            body[place] = to_bytes(tensor)
        return self.prefix + body

    def reduce(self, records: list[bytes]) -> list[Totals] | None:
        """The results, unless another rank's offer has changed."""
        start = len(self.prefix)
        bodies = b"".join([record[start:] for record in records if record.startswith(self.prefix)])
        return self.tally.reduce(bodies, len(records)) if len(bodies) == self.size * len(records) else None
