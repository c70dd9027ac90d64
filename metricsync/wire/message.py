"""The sending half of the wire format: a nested value becomes a JSON manifest and one flat body."""

from __future__ import annotations

import bisect
import enum
import itertools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync.compat.torch_names import finished, flatten
from metricsync.tensors import CPU, as_bytes, from_bytes, move_small_ones, to_bytes
from metricsync.wire import manifest
from metricsync.wire.limits import Unsendable, check_size, require_dense, too_large
from metricsync.wire.manifest import DTYPE_NAMES, Leaf, Source, align
from metricsync.wire.records import is_record

_SEQUENCE_TAGS = {kind: tag for tag, kind in manifest.SEQUENCES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in manifest.MAPPINGS.items()}
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_JOINABLE = (torch.int64, torch.float32, torch.float64)
_CONVERT = "Convert it to tensors, arrays, numbers, strings, bytes, None, tuples, lists, sets or dicts."


@dataclass(slots=True)
class Message:
    """A value ready to send. It refers to its tensors, one for each leaf, and copies them on demand."""

    manifest: bytes
    leaves: list[Leaf]
    tensors: list[Tensor]
    runs: list[slice]  # of neighbouring tensors that one call can join
    size: int  # of the body, in bytes
    accelerator: torch.device | None  # where its tensors are, unless all are on the CPU
    _flat: Sequence[Tensor] = ()

    def with_tensors(self, tensors: list[Tensor]) -> Message:
        """The same message with other numbers. The tensors must have the old shapes, dtypes and devices."""
        return Message(self.manifest, self.leaves, tensors, self.runs, self.size, self.accelerator)

    def body(self) -> bytes:
        """The whole body in host memory. For small values."""
        pieces = [
            flatten(self.tensors[run]) if run.stop - run.start > 1 else self.tensors[run.start]
            for run in self.runs
        ]
        if self.accelerator is not None:
            pieces = move_small_ones([as_bytes(piece) for piece in pieces], CPU)
        body = bytearray(self.size)
        for run, piece in zip(self.runs, pieces):
            body[self.leaves[run.start].start : self.leaves[run.stop - 1].stop] = to_bytes(piece)
        return bytes(body)

    def prepare_to_fill(self, device: torch.device) -> None:
        """Make the copies that `fill` needs for a buffer on this device, so that it allocates nothing."""
        self._flat = move_small_ones([as_bytes(tensor) for tensor in self.tensors], device)

    def fill(self, out: Tensor, offset: int) -> None:
        """Copy the body's bytes from `offset` on into `out`."""
        for index, inner, outer in overlaps(self.leaves, offset, len(out)):
            out[outer].copy_(self._flat[index][inner])


def pack(value: object, deduplicate: bool = False) -> Message:
    """Describe a value for sending. With `deduplicate`, a tensor that appears twice is sent once."""
    check_size(value)
    encoder = _Encoder(deduplicate)
    tree = encoder.node(value)
    table = [
        (DTYPE_NAMES[leaf.dtype], leaf.shape, leaf.source, leaf.requires_grad) for leaf in encoder.leaves
    ]
    text = _encode_json((tree, table)).encode("utf-8", "surrogatepass")
    if len(text) > manifest.MOST_BYTES:
        raise too_large()
    return Message(
        text,
        encoder.leaves,
        encoder.tensors,
        _find_runs(encoder.tensors),
        align(encoder.end),
        encoder.accelerator,
    )


def _find_runs(tensors: list[Tensor]) -> list[slice]:
    kinds = [(t.dtype, t.device) if t.dtype in _JOINABLE else index for index, t in enumerate(tensors)]
    ends = list(itertools.accumulate(len(list(run)) for _, run in itertools.groupby(kinds)))
    return list(map(slice, [0, *ends], ends))


class _Encoder:
    """Turns a value into the manifest's tree, and lays its tensors out in the body."""

    def __init__(self, deduplicate: bool) -> None:
        self.tensors: list[Tensor] = []
        self.leaves: list[Leaf] = []
        self.accelerator: torch.device | None = None
        self.end = 0
        self._deduplicate = deduplicate
        self._numbers: dict[int, int] = {}

    def node(self, value: Any) -> object:
        kind = type(value)
        if kind is str or value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
            return value
        if isinstance(value, Tensor):
            return "T", self._add(value, "cpu" if value.is_cpu else "device")
        if tag := _SEQUENCE_TAGS.get(kind):
            return [tag, *[self.node(item) for item in value]]
        if is_record(kind):
            fields = [value.value] if isinstance(value, enum.Enum) else value
            return ["R", kind.__name__, *[self.node(field) for field in fields]]
        if isinstance(value, Mapping):
            items = [node for key, item in value.items() for node in (self._key(key), self.node(item))]
            return [_MAPPING_TAGS.get(kind, "d"), *items]
        return self._atom(value)

    def _key(self, key: object) -> object:
        """Keys stay whole in the manifest, so that ranks can match them before any body moves."""
        if type(key) is tuple:
            return ["t", *[self._key(item) for item in key]]
        if type(key) is bytes:
            return "b", key.hex()
        if isinstance(key, Tensor):
            raise Unsendable("a tensor as a dict key, which no other rank could look up. Use .item().")
        return self.node(key)

    def _atom(self, value: Any) -> object:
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
            return "B", self._add(from_bytes(bytes(value)), "array")
        if kind is np.ndarray or isinstance(value, np.generic):
            try:
                tensor = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            except TypeError:
                raise Unsendable(f"a numpy array of {value.dtype}. Convert it with .tolist().") from None
            if kind is np.ndarray:
                return "A", self._add(tensor, "array")
            return "n", DTYPE_NAMES[tensor.dtype], to_bytes(tensor).hex()
        raise Unsendable(f"a value of type {kind.__qualname__}. {_CONVERT}")

    def _add(self, tensor: Tensor, source: Source) -> int:
        if self._deduplicate and id(tensor) in self._numbers:
            return self._numbers[id(tensor)]
        self._numbers[id(tensor)] = len(self.leaves)
        tensor = finished(tensor)
        require_dense(tensor)
        if source == "device":
            self.accelerator = tensor.device
        start = align(self.end, tensor.itemsize)
        self.end = start + tensor.nbytes
        self.leaves.append(
            Leaf(tensor.dtype, tuple(tensor.shape), source, tensor.requires_grad, start, self.end)
        )
        self.tensors.append(tensor)
        return len(self.leaves) - 1


def overlaps(leaves: list[Leaf], offset: int, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Each leaf that a window of the body covers: its number, its own bytes, and the window's."""
    for index in range(bisect.bisect_right(leaves, offset, key=lambda leaf: leaf.stop), len(leaves)):
        leaf = leaves[index]
        if leaf.start >= offset + size:
            return
        low, high = max(leaf.start, offset), min(leaf.stop, offset + size)
        if low < high:
            yield index, slice(low - leaf.start, high - leaf.start), slice(low - offset, high - offset)


def copy_value(value: Any, device: torch.device | None) -> Any:
    """The value as the wire would deliver it: a copy that shares no storage, and keeps its autograd graph."""
    kind = type(value)
    if isinstance(value, Tensor):
        return value.to(device or value.device, copy=True)
    if kind in _SEQUENCE_TAGS:
        return kind([copy_value(item, device) for item in value])
    if isinstance(value, tuple) and is_record(kind):
        return kind(*[copy_value(field, device) for field in value])
    if isinstance(value, Mapping):
        items = {key: copy_value(item, device) for key, item in value.items()}
        return kind(items) if kind in _MAPPING_TAGS else items
    if isinstance(value, bytearray):
        return bytes(value)
    return value.copy() if kind is np.ndarray else value
