"""Copies of batches, and fingerprints that tell whether two ranks hold the same samples."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import hashlib
import io
import itertools
import numbers
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from metricsync.compat.python_names import copy_with
from metricsync.compat.torch_names import is_virtual, pytree
from metricsync.tensors import to_bytes
from metricsync.wire import record

_Samples = TypeVar("_Samples")

PROBES = 4  # the samples in a fingerprint
_MOST_FIELDS = 64
_GENERATOR_DEPTH, _SEARCH_WIDTH, _MOST_SEARCHED = 12, 256, 10_000
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch"}
_SCALARS = (type(None), int, float, str, bytes, range)
_LEAVES = (
    *_SCALARS,
    *weakref.ProxyTypes,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    Tensor,
    np.ndarray,
)


class _CloneTensors(TorchFunctionMode):
    """`deepcopy` would copy the whole data set behind a batch that is a view of it."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        _types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_batch(batch: _Samples, dataset: object) -> _Samples:
    """A copy that survives what steps do to their batch, such as `batch.pop("labels")`."""
    with contextlib.suppress(Exception), _CloneTensors():
        return copy.deepcopy(batch, {id(dataset): dataset} if isinstance(dataset, Dataset) else None)
    # It holds something like an open file. The copy shares that, and nothing else.
    if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        return copy_with(batch, **copy_batch(vars(batch), dataset))
    copied: _Samples = pytree.tree_map(
        lambda leaf: leaf if leaf is batch else copy_batch(leaf, dataset), batch
    )
    return copied


@contextlib.contextmanager
def random_states_kept(*owners: object) -> Iterator[None]:
    """Restore the random generators after the block, so that its draws do not affect the program.

    This covers the global generators of torch, numpy and Python, and any that the `owners` can reach through
    attributes, containers, and the variables that their methods name.
    """
    generators: list[object] = [torch.default_generator, np.random, random]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    with contextlib.ExitStack() as stack:
        for value in (*generators, *search(owners, _parts_and_methods, _GENERATOR_DEPTH)):
            if restore := generator_restorer(value):
                stack.callback(restore)
            elif _makes_samples(value):
                stack.callback(_restore_seeding, value, dict(vars(value)))
        yield


def generator_restorer(value: object) -> Callable[[], object] | None:
    """If the value is a random generator, a function that brings it back to its present state."""
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        return functools.partial(setattr, value, "state", value.state)
    if value is np.random or isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    return None


def _makes_samples(value: object) -> bool:
    """Whether it is an object like a data set or a transform: one that can be indexed or called."""
    is_instance = type(value).__dictoffset__ != 0 and not isinstance(value, (type, types.FunctionType))
    return is_instance and (callable(value) or hasattr(type(value), "__getitem__"))


def _restore_seeding(owner: object, before: dict[str, object]) -> None:
    """Restore an object's attributes if it has since created a random generator, or acts as one itself.

    It acts as one if it holds only numbers and strings, such as a seed that grows with each call. Any other
    change stays, because a flag or a position may record something that cannot be undone, such as a read.
    """
    now = vars(owner)
    changed = [value for name, value in now.items() if value is not before.get(name)]
    holds_only_scalars = all(isinstance(value, _SCALARS) for value in (*before.values(), *now.values()))
    if changed and (holds_only_scalars or any(map(generator_restorer, changed))):
        now.clear()
        now.update(before)


def _parts_and_methods(value: object) -> Iterator[object]:
    """The parts of an object and of its class. The code of Python, torch and numpy is not looked into."""
    if isinstance(value, (type, types.FunctionType)):
        if str(value.__module__).partition(".")[0] in _LIBRARIES:
            return
    else:
        yield type(value)
    if isinstance(value, type):
        yield from (*value.__bases__, *vars(value).values())
        return
    if isinstance(value, types.FunctionType):
        yield value.__defaults__
    yield from parts_of(value)


def search(
    roots: Iterable[object], expand: Callable[[object], Iterable[object]], depth: int
) -> Iterator[object]:
    return itertools.chain.from_iterable(search_by_level(roots, expand, depth))


def search_by_level(
    roots: Iterable[object], expand: Callable[[object], Iterable[object]], depth: int
) -> Iterator[list[object]]:
    """A breadth-first search of bounded cost. It yields the roots, then their parts, and so on."""
    seen = {id(root): root for root in roots}
    level = list(seen.values())
    for _ in range(depth):
        yield level
        parts = (part for value in level for part in expand(value) if not issubclass(type(part), _LEAVES))
        new = (seen.setdefault(id(part), part) for part in parts if id(part) not in seen)
        level = list(itertools.islice(new, _MOST_SEARCHED))


def parts_of(value: object) -> Iterator[object]:
    """What an object refers to: attributes, a container's first items, or the variables that code names."""
    if isinstance(value, types.GeneratorType):
        if frame := value.gi_frame:
            yield from list(frame.f_locals.values())
            yield from (frame.f_globals.get(name) for name in frame.f_code.co_names)
    elif isinstance(value, types.FunctionType):
        yield from gc.get_referents(*value.__closure__ or ())
        yield from (value.__globals__.get(name) for name in value.__code__.co_names)
    elif type(value) is dict:
        yield from list(itertools.islice(value.values(), _SEARCH_WIDTH))
    elif type(value) is list or type(value) is tuple:
        yield from value[:_SEARCH_WIDTH]
    else:  # referents cover slots, and iterators such as `map` and `enumerate`
        yield from list(vars(value).values()) if type(value).__dictoffset__ else ()
        yield from gc.get_referents(value)[:_SEARCH_WIDTH]


def _seed_global_generators() -> None:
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
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or is_virtual(tensor)
    return tensor.layout is torch.strided and not is_special


def has_unequal_numbers(batch: object) -> bool:
    """Whether some tensor in the batch holds two different numbers.

    If none does, as in a batch of equal labels, two different shards may well give the same batch.
    """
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
    for fingerprint in fingerprints:
        by_size.setdefault(fingerprint.size, []).append(fingerprint)
    distinguishing = {size: _distinguishing_fields(group, expect_one) for size, group in by_size.items()}
    return [
        numbers_found.setdefault(
            (fingerprint.size, *(fingerprint.fields[path] for path in distinguishing[fingerprint.size])),
            len(numbers_found),
        )
        for fingerprint in fingerprints
    ]


def _distinguishing_fields(group: list[Fingerprint], expect_one: bool) -> list[str]:
    """The paths of the fields by which these data sets of one size can be compared."""
    if len({fingerprint.keys for fingerprint in group}) > 1:
        return []
    paths = [path for path in group[0].fields if all(path in fingerprint.fields for fingerprint in group)]
    if expect_one and len(group[0].keys) > 1:
        return [
            path for path in paths if any(len(set(fingerprint.fields[path])) > 1 for fingerprint in group)
        ]
    return paths


def fingerprint_samples(
    loader: DataLoader[object], items: list[object]
) -> dict[str, tuple[bytes | None, ...]]:
    """`Fingerprint.fields` for these items of a sampler. It is empty if they cannot be read."""
    if _reads_from_an_iterator(loader.dataset):
        return {}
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
        with random_states_kept(loader.dataset, loader.collate_fn):
            _, *found = DataLoader(loader.dataset, collate_fn=collate, **options)
    except Exception:  # if the fault is real, the loader itself will report it
        return {}
    return _repeatable_fields(found[: len(items)], found[len(items) :])


def _reads_from_an_iterator(dataset: object) -> bool:
    """Whether it may ignore the key and give an iterator's next item, which a reading would use up.

    A file is an iterator too, but one that lies deeper in the data set is taken to be read by offset.
    """

    def own_parts(value: object) -> Iterator[object]:
        return (part for part in parts_of(value) if not issubclass(type(part), (type, types.FunctionType)))

    return any(
        isinstance(part, Iterator) and (owner is dataset or not isinstance(part, io.IOBase))
        for owner in filter(_makes_samples, search([dataset], own_parts, _GENERATOR_DEPTH))
        for part in vars(owner).values()
    )


def _digest_and_seed(collate: Callable[[_Samples], object], samples: _Samples) -> dict[str, bytes]:
    found = digest_fields({"sample": samples})
    # In a loader of graph neighbourhoods, the data set is a range and the collate function holds the data.
    with contextlib.suppress(Exception):
        found |= digest_fields({"batch": collate(samples)})
    _seed_global_generators()
    return found


def fingerprint_stream(stream: Iterable[object]) -> Fingerprint:
    """A stream's first samples, read from a copy so that none is lost. If that fails, it has no fields."""

    def read() -> list[dict[str, bytes]]:
        _seed_global_generators()
        with _CloneTensors():
            duplicate = copy.deepcopy(stream)
        return list(map(digest_fields, itertools.islice(duplicate, PROBES)))

    try:
        with random_states_kept(stream):  # a copy shares the generators of its class and of closures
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
        if all(before.get(path) == again.get(path) for before, again in zip(first, second))
    }
