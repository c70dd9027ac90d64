"""What the wire cannot carry, found before any work is spent on it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from metricsync.compat.torch_names import is_virtual
from metricsync.wire import manifest

_CONTAINERS = (list, tuple, set, frozenset, Mapping)
_SHORT = {int, float, bool, type(None), Tensor}
# Its local tensor may be a partial sum, and its whole value is the same on all of its mesh.
_DTENSOR_REMEDY = (
    "Take its whole value with .full_tensor(), on every rank of its mesh. Those ranks then hold the same "
    "value, so sync it on a group that has only one of them."
)


class Unsendable(ValueError):
    """Says what a value holds that the wire cannot carry, and what to do about it."""


def require_dense(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsendable("a sparse or nested tensor. Convert it with .to_dense() or .unbind().")
    if tensor.is_quantized:
        raise Unsendable("a quantized tensor. Convert it with .dequantize().")
    if tensor.is_meta:
        raise Unsendable("a tensor on the meta device, which has no data. Build it on a real device.")
    if type(tensor) is not Tensor and is_virtual(tensor):
        remedy = _DTENSOR_REMEDY if hasattr(tensor, "full_tensor") else "Convert it to a plain tensor."
        raise Unsendable(f"a {type(tensor).__name__}. {remedy}")


def check_size(value: object) -> None:
    """Refuse a value that nests too deeply, or whose manifest is certain to be over the limit.

    A container that appears many times is walked once, so the time is bounded by the memory that it takes.
    """
    _measure(value, 0, {})


def _measure(value: object, depth: int, known: dict[int, tuple[int, int, object]]) -> tuple[int, int]:
    """The least bytes that the value takes in a manifest, and how many levels it has."""
    if isinstance(value, str) or not isinstance(value, _CONTAINERS):
        return 2 + (len(value) if isinstance(value, str) else 0), 0
    if id(value) not in known and depth < manifest.MOST_DEPTH:
        size, levels = 5, 0
        for item in itertools.chain(*value.items()) if isinstance(value, Mapping) else value:
            if type(item) in _SHORT:
                size += 2
                continue
            item_size, item_levels = _measure(item, depth + 1, known)
            size, levels = size + item_size, max(levels, item_levels)
            if size > manifest.MOST_BYTES:
                raise too_large()
        known[id(value)] = size, levels + 1, value  # the value is kept so that its id is not used again
    if id(value) not in known or depth + known[id(value)][1] > manifest.MOST_DEPTH:
        raise Unsendable(f"values nested deeper than {manifest.MOST_DEPTH}, or a cycle. Flatten it.")
    return known[id(value)][:2]


def too_large() -> Unsendable:
    return Unsendable(
        "so much text or so many items that their manifest takes more than the limit of "
        f"{manifest.MOST_BYTES:,} bytes. Join small items into tensors, or send text as bytes."
    )
