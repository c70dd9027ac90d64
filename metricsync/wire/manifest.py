"""The receiving half of the wire format: check a peer's manifest, and build the value it describes."""

from __future__ import annotations

import json
import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from metricsync.errors import TransportError
from metricsync.wire.records import build_record

ALIGNMENT = 16
MOST_BYTES = 256 * 2**20
MOST_DEPTH = 64
_MOST_DIMENSIONS = 64

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype not in _QUANTIZED
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
SEQUENCES: dict[str, type] = {"l": list, "t": tuple, "s": set, "z": frozenset, "S": torch.Size}
MAPPINGS: dict[str, type] = {"d": dict, "o": OrderedDict, "C": Counter}

# Where a leaf comes from: a CPU tensor, a tensor on an accelerator, or a numpy array or bytes.
Source = Literal["cpu", "device", "array"]
_LITERALS = {str, int, bool, type(None)}  # nodes that stand for themselves
_SOURCES = get_args(Source)


@dataclass(slots=True, eq=False)
class Leaf:
    """One tensor's place in a body."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    source: Source
    requires_grad: bool
    start: int
    stop: int

    def view(self, body: Tensor) -> Tensor:
        if self.start == self.stop:
            return torch.empty(self.shape, dtype=self.dtype, device=body.device)
        return body[self.start : self.stop].view(self.dtype).view(self.shape)


@dataclass(slots=True)
class Manifest:
    """A peer's value without its bytes. `outline` is the value with a `Leaf` in each tensor's place."""

    tree: object
    leaves: list[Leaf]
    outline: Any

    def build(self, tensors: Sequence[Tensor]) -> Any:
        """The value, given one tensor for each leaf."""
        return _build(self.tree, lambda kind, index: _restore(kind, tensors[index]), 0)


def align(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def parse_manifest(text: bytes, body_size: int) -> Manifest:
    """Check a manifest against the size of its body. No tensor is allocated."""
    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"it has {len(text):,} bytes, and the limit is {MOST_BYTES:,}")
        tree, table = json.loads(text.decode("utf-8", "surrogatepass"))
        leaves = _place(table)
        needed = align(leaves[-1].stop) if leaves else 0
        if needed != body_size:
            raise ValueError(f"it describes {needed:,} bytes, and its sender announced {body_size:,}")
        return Manifest(tree, leaves, _build(tree, lambda kind, index: _outline(kind, leaves, index), 0))
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, struct.error) as error:
        raise TransportError(
            f"A rank sent a damaged manifest ({error}). Install the same versions of metricsync and torch "
            "on every rank."
        ) from None


def _place(table: object) -> list[Leaf]:
    if type(table) is not list:
        raise TypeError("its tensors are not in a list")
    leaves, end = [], 0
    for name, shape, source, requires_grad in table:
        dtype = _DTYPES[name]
        if type(shape) is not list or len(shape) > _MOST_DIMENSIONS or source not in _SOURCES:
            raise TypeError("a tensor's entry is malformed")
        extent = dtype.itemsize
        for length in shape:
            if type(length) is not int or length < 0 or (extent := extent * (length or 1)) >= 2**63:
                raise ValueError("a tensor's shape is impossible")
        start = align(end, dtype.itemsize)
        end = start + math.prod(shape) * dtype.itemsize
        leaves.append(Leaf(dtype, tuple(shape), source, bool(requires_grad), start, end))
    return leaves


def _outline(kind: str, leaves: list[Leaf], index: object) -> Leaf | bytes:
    if type(index) is not int or index < 0:
        raise ValueError("a tensor's number is impossible")
    leaf = leaves[index]
    if kind == "A":
        _numpy_dtype(leaf.dtype)
    return leaf if kind != "B" else b""


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[np.generic]:
    """Raises if numpy lacks it."""
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _restore(kind: str, tensor: Tensor) -> object:
    if kind == "T":
        return tensor
    array = tensor.numpy(force=True)
    return array if kind == "A" else array.tobytes()


def _float(digits: str) -> float:
    value: float = struct.unpack(">d", bytes.fromhex(digits))[0]
    return value


_ATOMS: dict[str, Callable[..., object]] = {
    "f": _float,
    "c": lambda real, imaginary: complex(_float(real), _float(imaginary)),
    "i": lambda digits: int(digits, 16),
    "b": bytes.fromhex,
    "n": lambda name, digits: np.frombuffer(bytes.fromhex(digits), _numpy_dtype(_DTYPES[name]))[0],
    "y": lambda name: _DTYPES[name],
}


def _build(node: object, tensor: Callable[[str, int], object], depth: int) -> object:
    if type(node) is not list:
        if type(node) in (dict, float):
            raise TypeError("a node is malformed")
        return node
    if depth > MOST_DEPTH:
        raise ValueError(f"it nests deeper than {MOST_DEPTH}")
    kind, *rest = node
    if kind in ("T", "A", "B"):
        (index,) = rest
        return tensor(kind, index)
    if kind in _ATOMS:
        return _ATOMS[kind](*rest)
    items = [item if type(item) in _LITERALS else _build(item, tensor, depth + 1) for item in rest]
    if kind == "R":
        return build_record(*items)  # type: ignore[arg-type]
    if kind in MAPPINGS:
        return MAPPINGS[kind](dict(zip(items[::2], items[1::2], strict=True)))
    return SEQUENCES[kind](items)
