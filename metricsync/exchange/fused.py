"""A quick merge for the common case, in which every rank sent the same small sums, minima and maxima.

The ranks' message bodies then have one layout, so they can be reduced as the rows of one array. That takes
one numpy call for each run of neighbouring states, where `merging.py` takes several torch calls for each
state. Both give the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsync.state import LARGE, Form, Layout
from metricsync.tensors import CPU, from_bytes
from metricsync.wire import Leaf, Message

MOST_FUSED_BYTES = 2**24  # of all the ranks together
_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("int64", "float32", "float64")}


@dataclass
class _Span:
    """Neighbouring tensors in a body that have one dtype and one reduction."""

    dtype: np.dtype[np.generic]
    reduction: np.ufunc
    start: int
    stop: int


class _StateSlot(NamedTuple):
    """Where one state's total is in the body, and where it belongs."""

    name: str
    leaf: Leaf
    dtype: np.dtype[np.generic]
    accelerator: torch.device | None


class _Totals(NamedTuple):
    """One body with the totals, and a copy of it on each accelerator that holds a state."""

    on_host: bytearray
    on_devices: dict[torch.device, Tensor]


def can_fuse(layouts: Sequence[Layout], forms: Sequence[Sequence[Form]]) -> bool:
    """True if every state of every metric is a small tensor that is reduced element by element.

    `forms` has each metric's encoded states. A collection of accuracies qualifies. One list state among them
    rules it out for the whole message.
    """
    reduction_of: dict[int, str] = {}
    for layout, states in zip(layouts, forms):
        if not (layout.is_elementwise and states):
            return False
        for reduction, form in zip(layout.reductions.values(), states):
            # A tensor that two states share is sent once, and so it can have only one total.
            has_one_total = reduction_of.setdefault(id(form), reduction.name) == reduction.name
            if not (has_one_total and _numpy_can_reduce(form)):
                return False
    return True


def _numpy_can_reduce(form: Form) -> bool:
    if type(form) is not Tensor or form.requires_grad:
        return False
    return form.dtype in _DTYPES and 0 < form.numel() < LARGE


class FusedReducer:
    """Reduces the ranks' bodies to one, with one numpy call for each span, not one for each state."""

    def __init__(self, layouts: Sequence[Layout], forms: Sequence[Sequence[Form]], message: Message) -> None:
        self._size = message.size
        self._accelerators = {tensor.device for tensor in message.tensors} - {CPU}
        leaf_of = {id(tensor): (leaf, tensor.device) for tensor, leaf in zip(message.tensors, message.leaves)}
        self._slots: list[list[_StateSlot]] = []  # for each metric
        reductions: dict[Leaf, np.ufunc] = {}
        for layout, states in zip(layouts, forms):
            self._slots.append([])
            for (name, rule), form in zip(layout.reductions.items(), states):
                leaf, device = leaf_of[id(form)]
                accelerator = None if device == CPU else device
                self._slots[-1].append(_StateSlot(name, leaf, _DTYPES[leaf.dtype], accelerator))
                assert rule.elementwise
                reductions[leaf] = rule.elementwise
        self._spans: list[_Span] = []
        for leaf, reduction in reductions.items():
            dtype, last = _DTYPES[leaf.dtype], self._spans[-1] if self._spans else None
            if last and (last.dtype, last.reduction, last.stop) == (dtype, reduction, leaf.start):
                last.stop = leaf.stop
            else:
                self._spans.append(_Span(dtype, reduction, leaf.start, leaf.stop))

    @np.errstate(all="ignore")  # inf and nan pass silently, as they do in torch
    def reduce(self, bodies: bytes) -> _Totals:
        """One body of totals, from the ranks' bodies end to end."""
        size, totals = self._size, bytearray(self._size)
        for span in self._spans:
            itemsize = span.dtype.itemsize
            length = (span.stop - span.start) // itemsize
            rows = np.ndarray((len(bodies) // size, length), span.dtype, bodies, span.start, (size, itemsize))
            # `accumulate` goes row by row, as `add_in_order` does. `reduce` may add in pairs.
            np.ndarray(length, span.dtype, totals, span.start)[:] = span.reduction.accumulate(rows)[-1]
        return _Totals(totals, {device: from_bytes(totals).to(device) for device in self._accelerators})

    def states_of(self, position: int, totals: _Totals) -> dict[str, object]:
        """The merged states of the metric at this position, each with a storage of its own."""
        merged: dict[str, object] = {}
        for name, leaf, dtype, accelerator in self._slots[position]:
            if accelerator is None:
                own_bytes = totals.on_host[leaf.start : leaf.stop]  # a copy
                merged[name] = torch.from_numpy(np.ndarray(leaf.shape, dtype, own_bytes))
            else:
                merged[name] = leaf.view(totals.on_devices[accelerator]).clone()
        return merged
