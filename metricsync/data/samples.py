"""Copies of batches, and fingerprints that tell whether two ranks hold the same samples."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import numbers
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from metricsync.compat.python_names import copy_with
from metricsync.compat.torch_names import pytree
from metricsync.tensors import to_bytes
from metricsync.wire import record

PROBES = 4  # the samples in a fingerprint
_MOST_FIELDS = 64


class _CloneTensors(TorchFunctionMode):
    """`deepcopy` would copy the whole data set behind a batch that is a view of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_batch(batch: Any, dataset: object) -> Any:
    """A copy that survives what steps do to their batch, such as `batch.pop("labels")`."""
    with contextlib.suppress(Exception), _CloneTensors():
        return copy.deepcopy(batch, {id(dataset): dataset} if isinstance(dataset, Dataset) else None)
    # It holds something like an open file. The copy shares that, and nothing else.
    if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        return copy_with(batch, **copy_batch(vars(batch), dataset))
    return pytree.tree_map(lambda leaf: leaf if leaf is batch else copy_batch(leaf, dataset), batch)


@contextlib.contextmanager
def random_states_kept() -> Iterator[None]:
    """What the block draws from torch's, numpy's and Python's generators is drawn again after it."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _seed_alike() -> None:
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def digest_fields(value: object) -> dict[str, bytes]:
    """A digest of each tensor, array, number or string in a sample or a batch, by its path."""
    return {path: digest(data) for path, data in itertools.islice(_fields(value, "", 6), _MOST_FIELDS)}


def _fields(value: Any, path: str, depth: int) -> Iterator[tuple[str, bytes]]:
    if isinstance(value, Tensor):
        yield path, to_bytes(value) if _is_dense(value) else b""
    elif isinstance(value, (str, os.PathLike)):  # each machine may keep the files in a folder of its own
        yield path, ascii(os.path.basename(value) if os.path.isabs(value) else value).encode()
    elif isinstance(value, (bytes, numbers.Number)) or (
        isinstance(value, list) and all(isinstance(item, numbers.Number) for item in value)
    ):
        yield path, repr(value).encode()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _fields(value.tolist(), path, depth)
    elif hasattr(type(value), "tobytes"):  # an array, or an image
        yield path, value.tobytes()
    elif depth and not isinstance(value, (Dataset, type)):
        attributes = getattr(value, "__dict__", None) or {
            name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())
        }
        named = value if isinstance(value, Mapping) else attributes
        parts = enumerate(value) if isinstance(value, (list, tuple)) else named.items()
        for name, part in itertools.islice(parts, _MOST_FIELDS):
            yield from _fields(part, f"{path}/{name}", depth - 1)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def has_unequal_numbers(batch: object) -> bool:
    """A batch without any, such as one of equal labels, may well be the same in two different shards."""
    tensors = [
        leaf.flatten() for leaf in pytree.tree_leaves(batch) if type(leaf) is Tensor and _is_dense(leaf)
    ]
    return any(bool((flat != flat[:1]).any()) for flat in tensors)


@record
class Fingerprint(NamedTuple):
    """A few samples of a data set, in a form that ranks can compare."""

    size: int | None
    keys: tuple[int, ...] = ()  # the codes of the samples' keys
    # By path, each sample's digest. A field that changes from one reading to the next is left out.
    fields: Mapping[str, tuple[bytes | None, ...]] = {}


def number_datasets(fingerprints: Sequence[Fingerprint], expect_one: bool) -> list[int]:
    """A number for each rank's data set, which is equal where they are the same.

    Any field that differs tells two data sets apart. With reason to `expect_one`, a field does not count if
    it is the same in all of a rank's samples, as a process id or a host name would be.
    """
    numbers_found: dict[object, int] = {}
    by_size: dict[int | None, list[Fingerprint]] = {}
    for one in fingerprints:
        by_size.setdefault(one.size, []).append(one)
    telling = {size: _telling_fields(group, expect_one) for size, group in by_size.items()}
    return [
        numbers_found.setdefault(
            (one.size, *(one.fields[path] for path in telling[one.size])), len(numbers_found)
        )
        for one in fingerprints
    ]


def _telling_fields(group: list[Fingerprint], expect_one: bool) -> list[str]:
    if len({one.keys for one in group}) > 1:
        return []
    paths = [path for path in group[0].fields if all(path in one.fields for one in group)]
    if expect_one and len(group[0].keys) > 1:
        return [path for path in paths if any(len(set(one.fields[path])) > 1 for one in group)]
    return paths


def fingerprint_samples(loader: DataLoader[Any], items: list[Any]) -> dict[str, tuple[bytes | None, ...]]:
    """`Fingerprint.fields` for these items of a sampler. It is empty if they cannot be read."""
    if any(isinstance(part, Iterator) for part in getattr(loader.dataset, "__dict__", {}).values()):
        return {}  # it may ignore the key and give its next sample, which would then be lost
    # Collating seeds the generators for the next reading, so the first reading serves only that purpose.
    readings = [items[0], *items, *items]
    options: dict[str, Any] = {"batch_sampler": readings}
    if loader.batch_sampler is None:
        options = {"sampler": readings, "batch_size": None}
    if loader.num_workers:  # a file that the data set opened in this process would be shared by all workers
        options |= {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
        options |= {"num_workers": 1, "timeout": loader.timeout}
    collate = functools.partial(_digest_and_seed, loader.collate_fn)
    try:
        with random_states_kept():
            _, *found = DataLoader(loader.dataset, collate_fn=collate, **options)
    except Exception:  # if the fault is real, the loader itself will report it
        return {}
    return _repeatable_fields(found[: len(items)], found[len(items) :])


def _digest_and_seed(collate: Callable[[Any], Any], samples: Any) -> dict[str, bytes]:
    found = digest_fields({"sample": samples})
    # In a loader of graph neighbourhoods, the data set is a range and the collate function holds the data.
    with contextlib.suppress(Exception):
        found |= digest_fields({"batch": collate(samples)})
    _seed_alike()
    return found


def fingerprint_stream(stream: Any) -> Fingerprint:
    """Its first samples, read from a copy so that none is lost. It has no fields if that cannot be done."""

    def read() -> list[dict[str, bytes]]:
        _seed_alike()
        with _CloneTensors():
            duplicate = copy.deepcopy(stream)
        return list(map(digest_fields, itertools.islice(duplicate, PROBES)))

    try:
        with random_states_kept():
            fields = _repeatable_fields(read(), read())
    except Exception:  # it holds a connection, or needs a worker
        fields = {}
    return Fingerprint(None, tuple(range(PROBES)), fields)


def _repeatable_fields(
    first: list[dict[str, bytes]], second: list[dict[str, bytes]]
) -> dict[str, tuple[bytes | None, ...]]:
    return {
        path: tuple(sample.get(path) for sample in first)
        for path in next(iter(first), {})
        if all(one.get(path) == other.get(path) for one, other in zip(first, second))
    }
