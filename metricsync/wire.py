"""The sending half of the wire format: a nested value becomes a JSON manifest and one flat body."""

from __future__ import annotations

import bisect
import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync import manifest
from metricsync.manifest import DTYPE_NAMES, Leaf, align
from metricsync.memory import as_bytes, from_bytes, to_bytes
from metricsync.private.torch_names import is_virtual

_SEQUENCE_TAGS = {kind: tag for tag, kind in manifest.SEQUENCES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in manifest.MAPPINGS.items()}
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_CONVERT = "Convert it to tensors, arrays, numbers, strings, bytes, None, tuples, lists, sets or dicts."


class Unsendable(ValueError):
    """Says what a value holds that the wire cannot carry, and what to do about it."""


class Packed:
    """A value ready to send. It refers to the value's tensors, and copies them only when read.

    With `share`, a tensor that appears twice is sent once.
    """

    def __init__(self, value: Any, share: bool = False) -> None:
        self.value = value
        self.tensors: list[Tensor] = []
        self.leaves: list[Leaf] = []
        self.accelerator: torch.device | None = None
        self._share = share
        self._numbers: dict[int, int] = {}
        self._end = 0
        self._flat: list[Tensor] | None = None
        tree = self._node(value, 0)
        table = [(DTYPE_NAMES[leaf.dtype], leaf.shape, leaf.flags) for leaf in self.leaves]
        self.head = _encode_json((tree, table)).encode("utf-8", "surrogatepass")
        self.size = align(self._end)
        if len(self.head) > manifest.MOST_BYTES:
            raise Unsendable(
                f"so much text or so many items that their manifest takes {len(self.head):,} bytes, over "
                f"the limit of {manifest.MOST_BYTES:,}. Join small items into tensors, or send text as bytes."
            )

    def leaf_of(self, tensor: Tensor) -> Leaf:
        return self.leaves[self._numbers[id(tensor)]]

    def body(self) -> bytes:
        """The whole body on the host. For small values."""
        if self.accelerator is not None:  # one copy from the device, not one for each tensor
            staged = torch.zeros(self.size, dtype=torch.uint8, device=self.accelerator)
            self.fill(staged, 0)
            return to_bytes(staged)
        body = bytearray(self.size)
        for leaf, tensor in zip(self.leaves, self.tensors):
            body[leaf.start : leaf.stop] = to_bytes(tensor)
        return bytes(body)

    def flatten(self) -> list[Tensor]:
        """Each tensor as bytes. The first call copies those that are not contiguous."""
        if self._flat is None:
            self._flat = [as_bytes(tensor) for tensor in self.tensors]
        return self._flat

    def fill(self, out: Tensor, offset: int) -> None:
        """Copy the body's bytes from `offset` on into `out`."""
        for index, inner, outer in overlaps(self.leaves, offset, len(out)):
            out[outer].copy_(self.flatten()[index][inner])

    def _node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
            return value
        if depth > manifest.MOST_DEPTH:
            raise Unsendable(f"values nested deeper than {manifest.MOST_DEPTH}, or a cycle. Flatten it.")
        if isinstance(value, Tensor):
            return "T", self._add(value, 0)
        if tag := _SEQUENCE_TAGS.get(kind):
            return [tag, *[self._node(item, depth + 1) for item in value]]
        if isinstance(value, Mapping):
            items = [
                node
                for key, item in value.items()
                for node in (self._key(key, depth + 1), self._node(item, depth + 1))
            ]
            return [_MAPPING_TAGS.get(kind, "d"), *items]
        return self._atom(value)

    def _key(self, key: Any, depth: int) -> Any:
        """Keys stay whole in the manifest, so that ranks can match them before any body moves."""
        if type(key) is tuple and depth <= manifest.MOST_DEPTH:
            return ["t", *[self._key(item, depth + 1) for item in key]]
        if type(key) is bytes:
            return "b", key.hex()
        if isinstance(key, Tensor):
            raise Unsendable("a tensor as a dict key, which no other rank could look up. Use .item().")
        return self._node(key, depth)

    def _atom(self, value: Any) -> Any:
        kind = type(value)
        if kind is float:
            return "f", struct.pack(">d", value).hex()
        if kind is complex:
            return "c", struct.pack(">d", value.real).hex(), struct.pack(">d", value.imag).hex()
        if kind is int:
            return "i", hex(value)
        if kind is torch.dtype and value in DTYPE_NAMES:
            return "y", DTYPE_NAMES[value]
        if kind is np.str_:
            return str(value)
        if isinstance(value, (bytes, bytearray)):
            return "B", self._add(from_bytes(bytes(value)), manifest.NOT_A_TENSOR)
        if kind is np.ndarray or isinstance(value, np.generic):
            try:
                tensor = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            except TypeError:
                raise Unsendable(f"a numpy array of {value.dtype}. Convert it with .tolist().") from None
            if kind is np.ndarray:
                return "A", self._add(tensor, manifest.NOT_A_TENSOR)
            return "n", DTYPE_NAMES[tensor.dtype], to_bytes(tensor).hex()
        raise Unsendable(f"a value of type {kind.__qualname__}. {_CONVERT}")

    def _add(self, tensor: Tensor, flags: int) -> int:
        if self._share and id(tensor) in self._numbers:
            return self._numbers[id(tensor)]
        require_dense(tensor)
        if not tensor.is_cpu:
            flags |= manifest.ON_ACCELERATOR
            self.accelerator = tensor.device
        if tensor.requires_grad:
            flags |= manifest.NEEDS_GRAD
        start = align(self._end, tensor.itemsize)
        self._end = start + tensor.nbytes
        self._numbers[id(tensor)] = len(self.leaves)
        self.leaves.append(Leaf(tensor.dtype, tuple(tensor.shape), flags, start, self._end))
        self.tensors.append(tensor)
        return len(self.leaves) - 1


def require_dense(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsendable("a sparse or nested tensor. Convert it with .to_dense() or .unbind().")
    if tensor.is_quantized:
        raise Unsendable("a quantized tensor. Convert it with .dequantize().")
    if tensor.is_meta:
        raise Unsendable("a tensor on the meta device, which has no data. Build it on a real device.")
    if type(tensor) is not Tensor and is_virtual(tensor):
        raise Unsendable(f"a {type(tensor).__name__}. Convert it to a plain tensor, as .to_local() does.")


def overlaps(leaves: list[Leaf], offset: int, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Each leaf that a window of the body covers: its number, its own bytes, and the window's."""
    for index in range(bisect.bisect_right(leaves, offset, key=lambda leaf: leaf.stop), len(leaves)):
        leaf = leaves[index]
        if leaf.start >= offset + size:
            return
        low, high = max(leaf.start, offset), min(leaf.stop, offset + size)
        if low < high:
            yield index, slice(low - leaf.start, high - leaf.start), slice(low - offset, high - offset)


def own_copy(value: Any, device: torch.device | None) -> Any:
    """The value as the wire would deliver it: a copy that shares no storage, and keeps its autograd graph."""
    kind = type(value)
    if isinstance(value, Tensor):
        return value.to(device or value.device, copy=True)
    if kind in _SEQUENCE_TAGS:
        return kind([own_copy(item, device) for item in value])
    if isinstance(value, Mapping):
        items = {key: own_copy(item, device) for key, item in value.items()}
        return kind(items) if kind in _MAPPING_TAGS else items
    if isinstance(value, bytearray):
        return bytes(value)
    return value.copy() if kind is np.ndarray else value
