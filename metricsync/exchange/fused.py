"""The common case in bulk: every rank sent the same small sums, minima and maxima."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsync.exchange.payload import Payload
from metricsync.state import LARGE, Layout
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


class _Place(NamedTuple):
    """Where one state's total is in the body, and where it belongs."""

    name: str
    leaf: Leaf
    dtype: np.dtype[np.generic]
    accelerator: torch.device | None


class _Totals(NamedTuple):
    """One body with the totals, and a copy of it on each accelerator that holds a state."""

    on_host: bytearray
    on_devices: dict[torch.device, Tensor]


def can_fuse(layouts: Sequence[Layout], payloads: Sequence[Payload]) -> bool:
    rules: dict[int, str] = {}
    return all(
        layout.is_elementwise and not payload.idle and payload.updates is None and payload.forms
        for layout, payload in zip(layouts, payloads)
    ) and all(
        rules.setdefault(id(form), reduction.name) == reduction.name  # a tensor has one total
        and type(form) is Tensor
        and form.dtype in _DTYPES
        and not form.requires_grad
        and 0 < form.numel() < LARGE
        for layout, payload in zip(layouts, payloads)
        for reduction, form in zip(layout.reductions.values(), payload.forms)
    )


class FusedReducer:
    """Reduces the ranks' bodies to one, with one numpy call for each span, not one for each state."""

    def __init__(self, layouts: Sequence[Layout], payloads: Sequence[Payload], message: Message) -> None:
        self._size = message.size
        self._accelerators = {tensor.device for tensor in message.tensors} - {CPU}
        placed = {id(tensor): (leaf, tensor.device) for tensor, leaf in zip(message.tensors, message.leaves)}
        self._places: list[list[_Place]] = []  # for each metric
        reductions: dict[Leaf, np.ufunc] = {}
        for layout, payload in zip(layouts, payloads):
            self._places.append([])
            for (name, rule), form in zip(layout.reductions.items(), payload.forms):
                leaf, device = placed[id(form)]
                accelerator = None if device == CPU else device
                self._places[-1].append(_Place(name, leaf, _DTYPES[leaf.dtype], accelerator))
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
        for name, leaf, dtype, accelerator in self._places[position]:
            if accelerator is None:
                own_bytes = totals.on_host[leaf.start : leaf.stop]  # a copy
                merged[name] = torch.from_numpy(np.ndarray(leaf.shape, dtype, own_bytes))
            else:
                merged[name] = leaf.view(totals.on_devices[accelerator]).clone()
        return merged
