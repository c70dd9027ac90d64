"""The stored format of a checkpoint: its entries, their encoded values, and each metric's path.

docs/checkpoints.md describes it, and a change needs a new version.
"""

from __future__ import annotations

import enum
import math
import zlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import MetricTracker

from metricsync.compat.torch_names import is_virtual
from metricsync.errors import StateError, VersionError
from metricsync.search import NO_KEY, Link, find_metrics, items_of, walk
from metricsync.wire import build_record, is_record, record

Containers = Mapping[str, object]
Saveable = Metric | MetricTracker  # a collection has no state but its members'

FORMAT_VERSION = 2  # format 1 had other paths, as in `format_1_paths`, and no records
SAME_AS = "same as"  # the tag of a state that is stored under another metric

_SEQUENCES: dict[str, type] = {
    "list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size,
}  # fmt: skip
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


@record
class SavedPart(NamedTuple):
    """One rank's share of one metric. It has no states if the metric had seen no data on that rank."""

    updates: int
    states: dict[str, Any]
    attributes: dict[str, Any]
    default_shapes: dict[str, list[int]]  # these follow from the metric's arguments


@record
class SavedMetric(NamedTuple):
    """One metric, or one MetricTracker, whose parts count its steps as updates."""

    cls: str
    reductions: dict[str, str]
    parts: list[SavedPart | None]  # by rank in the metric's group; None where that rank had no such metric


def write_checkpoint(entries: Mapping[str, SavedMetric]) -> dict[str, Any]:
    """The entries' values must be encoded already."""
    # torch.distributed.checkpoint loads tensors in place, so their sizes would have to be known beforehand.
    # It stores a tuple whole, and replaces it on loading.
    metrics = tuple(
        {
            "path": path,
            "class": entry.cls,
            "reductions": entry.reductions,
            "parts": [part and dict(zip(SavedPart._fields, part)) for part in entry.parts],
        }
        for path, entry in sorted(entries.items())
    )
    return {"format_version": FORMAT_VERSION, "checksum": _checksum(metrics, 0), "metrics": metrics}


def read_checkpoint(checkpoint: object) -> tuple[int, dict[str, SavedMetric]]:
    """The version and the entries of an undamaged checkpoint, with their values still encoded."""
    if not isinstance(checkpoint, Mapping) or "format_version" not in checkpoint:
        seen = f"the keys {list(checkpoint)[:5]}" if isinstance(checkpoint, Mapping) else type(checkpoint)
        raise StateError(
            f"This is not a checkpoint of Resumable, or it is damaged: it has {seen} and no "
            "'format_version'. Pass what Resumable.state_dict() returned."
        )
    version = checkpoint["format_version"]
    if type(version) is int and version > FORMAT_VERSION:
        raise VersionError(
            f"This checkpoint has format version {version}, and this metricsync reads up to version "
            f"{FORMAT_VERSION}. Upgrade metricsync."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"its format version is {version!r}")
        if _checksum(checkpoint["metrics"], 0) != checkpoint["checksum"]:
            raise ValueError("its checksum does not match")
        return version, {
            entry["path"]: SavedMetric(
                entry["class"], entry["reductions"], [part and SavedPart(**part) for part in entry["parts"]]
            )
            for entry in checkpoint["metrics"]
        }
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StateError(f"The checkpoint of the metrics is damaged: {cause}. Load an earlier one.") from None


def stored_state(entries: Mapping[str, SavedMetric], path: str, rank: int, name: str) -> object:
    """One rank's encoded value of a state, which a member of a compute group shares with the first."""
    part = entries[path].parts[rank]
    assert part is not None
    value = part.states[name]
    is_shared = isinstance(value, (tuple, list)) and value[0] == SAME_AS
    return stored_state(entries, value[1], rank, value[2]) if is_shared else value


def encode(value: Any) -> object:
    """A copy of the value on the CPU, in the types that `torch.load(weights_only=True)` accepts."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return _plain(value).to("cpu", copy=True, memory_format=torch.contiguous_format)
    if kind is list and _can_join(value):  # thousands of small tensors are slow to send and to save
        shapes = torch.tensor([item.shape for item in value], dtype=torch.int64, device="cpu")
        return "tensors", _plain(torch.cat([item.flatten() for item in value])).cpu(), shapes
    if _SEQUENCES.get(kind.__name__) is kind:
        return kind.__name__, [encode(item) for item in value]
    if is_record(kind) and isinstance(value, tuple):
        return "record", kind.__name__, [encode(field) for field in value]
    if isinstance(value, Mapping):
        tag = kind.__name__ if kind in _MAPPINGS.values() else "dict"
        return tag, [(encode(key), encode(item)) for key, item in value.items()]
    if kind is torch.dtype:
        return "dtype", str(value).removeprefix("torch.")
    if kind is complex:
        return "complex", value.real, value.imag
    if kind in (bytes, bytearray):
        return "bytes", torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    if isinstance(value, str):
        return str(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return "array" if kind is np.ndarray else "number", torch.from_numpy(np.array(value, order="C"))
    raise TypeError(f"a value of type {kind.__qualname__}")


def decode(value: Any, device: torch.device) -> Any:
    """The value that was encoded, sharing no storage with the checkpoint."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if not isinstance(value, (tuple, list)):
        return value
    tag, content, *rest = value
    if tag == "tensors":
        shapes = rest[0].tolist()
        pieces = decode(content, device).split([math.prod(shape) for shape in shapes])
        # Copies, because pickling or saving one view would write the storage of them all.
        return [piece.view(shape).clone() for piece, shape in zip(pieces, shapes)]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(item, device) for item in content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(key, device): decode(item, device) for key, item in content})
    if tag == "record":
        return build_record(content, *[decode(field, device) for field in rest[0]])
    if tag == "dtype":
        return getattr(torch, content)
    if tag == "complex":
        return complex(content, rest[0])
    array = content.numpy(force=True).copy()
    return array.tobytes() if tag == "bytes" else array if tag == "array" else array[()]


def _plain(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError("a sparse, nested, quantized or meta tensor")
    if is_virtual(tensor):
        raise TypeError(f"a {type(tensor).__name__}")
    return tensor.detach().as_subclass(Tensor).resolve_conj()


def _can_join(items: list[Tensor]) -> bool:
    if not all(
        type(item) is Tensor and item.layout is torch.strided and not item.is_nested for item in items
    ):
        return False
    return len({(item.dtype, item.ndim, item.device) for item in items}) == 1


def _checksum(value: object, running: int) -> int:
    """A CRC-32 of the value's structure and contents, continued from `running`."""
    if isinstance(value, Tensor):
        running = _checksum((str(value.dtype), *value.shape), running)
        if not value.numel():
            return running
        return zlib.crc32(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, running)
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: item[0])
    if isinstance(value, (list, tuple)):
        running = _checksum(len(value), running)
        for item in value:
            running = _checksum(item, running)
        return running
    return zlib.crc32(f"{value!a},".encode(), running)


def metrics_by_path(containers: Containers, only: Collection[int] | None = None) -> dict[str, Saveable]:
    """Every metric and tracker in the containers, or `only` those with these ids.

    A path must name the same metric in every run, in whatever order its dict was filled.
    """
    nodes = walk(containers)
    paths = {id(node.module): node.path for node in nodes if not any(map(_is_nameless, node.links))}

    def text_of(link: Link) -> str:
        if isinstance(link.key, Tensor):  # as stored checkpoints have it
            return repr(link.key)
        # A key that is a layer of the model goes by that layer's path. A position is never used as a key.
        return f"<{paths.get(id(link.key), '?')}>" if _is_nameless(link) else str(link)

    found: dict[str, Saveable] = {}
    for module, links in ((node.module, node.links) for node in nodes):
        if not isinstance(module, Saveable) or (only is not None and id(module) not in only):
            continue
        if found.setdefault(path := ".".join(map(text_of, links)), module) is not module:
            raise StateError(
                f"A checkpoint cannot tell the metrics at {path!r} apart, because their dict keys have no "
                "names that last from one run to the next. Use strings, numbers, enums or tuples as keys."
            )
    return found


def _is_nameless(link: Link) -> bool:
    return link.key is not None and link.name is None


def label_of(path: str, cls: str) -> str:
    return f"{cls} {path!r}" if path else cls


@dataclass(repr=False)
class _Format1Key:
    """A key as format 1 spelt it. `walk` cannot sort keys of this type, so a dict keeps its own order."""

    text: str
    is_guessed: bool = False  # it is a position among several keys


def format_1_paths(containers: Containers) -> tuple[dict[str, Saveable], list[str]]:
    """The metrics that format 1 saved, by the paths that it gave them, and the paths with a guessed key.

    It did not look in slots, or in the plain attributes of anything inside a metric. It named a dict's item
    by `str(key)`, or by its position if the key had an unusual type, as a numpy integer has.
    """
    inside_metrics = {id(module) for found in find_metrics(containers) for module in found.module.modules()}

    def items(container: object) -> Iterator[tuple[object, object]]:
        is_outermost = any(container is outermost for outermost in containers.values())
        for position, (key, item) in enumerate(
            () if id(container) in inside_metrics else items_of(container)
        ):
            if isinstance(container, dict):
                has_text = is_outermost or isinstance(key, (str, int, float, tuple, enum.Enum))
                yield (
                    _Format1Key(str(key if has_text else position), not has_text and len(container) > 1),
                    item,
                )
            elif key is NO_KEY or key in getattr(container, "__dict__", ()):
                yield key, item

    metrics, guessed = {}, []
    for node in walk(containers, items=items):
        if isinstance(node.module, Saveable):
            keys = [
                link.key if isinstance(link.key, _Format1Key) else _Format1Key(str(link))
                for link in node.links
            ]
            metrics[path := ".".join(key.text for key in keys)] = node.module
            if any(key.is_guessed for key in keys):
                guessed.append(path)
    return metrics, guessed
