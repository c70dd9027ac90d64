"""The wire format: nested values to bytes and back, with no communication and no pickling.

`pack` turns a value into a `Message`, which is a JSON manifest that describes the value, and one flat body
that holds its tensors. `parse_manifest` checks a peer's manifest, and `Manifest.build` makes the value again.

Our own named tuples and enums arrive as the types that they were sent as, if they are marked with `record`.
A peer can name no other class, and building one runs none of the peer's code.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import json
import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor

from metricsync.compat.torch_names import finished, flatten, is_virtual
from metricsync.errors import MismatchError, OrderError, StateError, TransportError
from metricsync.tensors import CPU, as_bytes, from_bytes, move_small_ones, to_bytes

_Class = TypeVar("_Class", bound=type[tuple[object, ...]] | type[enum.Enum])

RECORDS: dict[str, type] = {}


def record(cls: _Class) -> _Class:
    """A class decorator that lets a NamedTuple or an Enum travel. Its name must be unique in the package."""
    if RECORDS.setdefault(cls.__name__, cls).__module__ != cls.__module__:
        raise TypeError(f"Two records are called {cls.__name__}.")
    return cls


def is_record(cls: type) -> bool:
    return RECORDS.get(cls.__name__) is cls


def build_record(name: str, *fields: object) -> object:
    return RECORDS[name](*fields)


# An error's class travels as a name, which is looked up here and nowhere else: a peer cannot choose code.
SENDABLE_SYNC_ERRORS = (MismatchError, OrderError, StateError, TransportError)
SENDABLE_ERRORS = (
    *SENDABLE_SYNC_ERRORS,
    IndexError,
    NotImplementedError,
    RuntimeError,
    TypeError,
    ValueError,
    ZeroDivisionError,
)


@record
class PeerError(NamedTuple):
    """An exception that one rank has met, in a form from which every rank can raise it."""

    kind: str  # the name of its class
    text: str

    @classmethod
    def of(cls, error: Exception) -> PeerError:
        return cls(type(error).__name__, str(error))

    def raise_here(self) -> NoReturn:
        """A class that is not among the `SENDABLE_ERRORS` becomes a RuntimeError."""
        raise next((cls for cls in SENDABLE_ERRORS if cls.__name__ == self.kind), RuntimeError)(self.text)


ALIGNMENT = 16
MOST_MANIFEST_BYTES = 256 * 2**20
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
    """One tensor's dtype, shape and byte range in a body."""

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
    """A peer's value without its bytes. `metadata` is the value with a `Leaf` for each tensor."""

    tree: object
    leaves: list[Leaf]
    metadata: Any

    def build(self, tensors: Sequence[Tensor]) -> Any:
        """The value, given one tensor for each leaf."""
        return _build(self.tree, lambda kind, index: _restore(kind, tensors[index]), 0)


def align(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def parse_manifest(text: bytes, body_size: int) -> Manifest:
    """Check a manifest against the size of its body. No tensor is allocated."""
    try:
        if len(text) > MOST_MANIFEST_BYTES:
            raise ValueError(f"it has {len(text):,} bytes, and the limit is {MOST_MANIFEST_BYTES:,}")
        tree, table = json.loads(text.decode("utf-8", "surrogatepass"))
        leaves = _read_leaves(table)
        needed = align(leaves[-1].stop) if leaves else 0
        if needed != body_size:
            raise ValueError(f"it describes {needed:,} bytes, and its sender gave a size of {body_size:,}")
        return Manifest(
            tree, leaves, _build(tree, lambda kind, index: _tensor_metadata(kind, leaves, index), 0)
        )
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, struct.error) as error:
        raise TransportError(
            f"A rank sent a damaged manifest ({error}). Install the same versions of metricsync and torch "
            "on every rank."
        ) from None


def _read_leaves(table: object) -> list[Leaf]:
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


def _tensor_metadata(kind: str, leaves: list[Leaf], index: object) -> Leaf | bytes:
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
    """The value of a node in a manifest's tree. A node is a literal, or a list that starts with a tag.

    The tags are those of `_ATOMS`, `SEQUENCES` and `MAPPINGS`, "R" for a record, and "T", "A" and "B" for a
    tensor, a numpy array and bytes. The last three are followed by their leaf's index, and `tensor` is called
    with the tag and that index.
    """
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
    if id(value) not in known and depth < MOST_DEPTH:
        size, levels = 5, 0
        for item in itertools.chain(*value.items()) if isinstance(value, Mapping) else value:
            if type(item) in _SHORT:
                size += 2
                continue
            item_size, item_levels = _measure(item, depth + 1, known)
            size, levels = size + item_size, max(levels, item_levels)
            if size > MOST_MANIFEST_BYTES:
                raise too_large()
        known[id(value)] = size, levels + 1, value  # the value is kept so that its id is not used again
    if id(value) not in known or depth + known[id(value)][1] > MOST_DEPTH:
        raise Unsendable(f"values nested deeper than {MOST_DEPTH}, or a cycle. Flatten it.")
    return known[id(value)][:2]


def too_large() -> Unsendable:
    return Unsendable(
        "so much text or so many items that their manifest takes more than the limit of "
        f"{MOST_MANIFEST_BYTES:,} bytes. Join small items into tensors, or send text as bytes."
    )


_SEQUENCE_TAGS = {kind: tag for tag, kind in SEQUENCES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in MAPPINGS.items()}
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
    if len(text) > MOST_MANIFEST_BYTES:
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
