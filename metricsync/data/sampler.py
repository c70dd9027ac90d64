"""Samplers: our own for evaluation, what others say of themselves, and the keys that one gives in an epoch.

A key is whatever a sampler hands to the data set, usually an index. Pickles name `ShardSampler` in this
module, so it must stay here.
"""

from __future__ import annotations

import bisect
import copy
import enum
import hashlib
import itertools
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeGuard, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from metricsync.comm import Group, rank_and_size
from metricsync.compat.accelerate_names import Partitioning
from metricsync.wire import record

Integers = NDArray[np.int64]
# The names under which samplers keep their rank and their number of ranks.
_RANK_ATTRIBUTES = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
    ("data_parallel_rank", "data_parallel_size"),
)


# Lightning and Fabric shard any other kind of sampler a second time.
class ShardSampler(DistributedSampler[int]):
    """Gives each rank one contiguous shard, so that every sample is seen exactly once.

    Shards differ in length by one at most, and joining them in rank order restores the data set's order.

    Args:
        num_replicas, rank: By default those of `group`, looked up on use, so the sampler may be built before
            the process group.
        shuffle, seed: As in `DistributedSampler`, but off by default.
        group: A process group or a DeviceMesh.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        *,
        group: Group = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"ShardSampler needs a data set with a length, and {type(dataset).__name__} has none."
            )
        gives_neither = num_replicas is None and rank is None
        gives_both = num_replicas is not None and rank is not None and 0 <= rank < num_replicas
        if not (gives_neither or gives_both):
            raise ValueError(
                f"num_replicas={num_replicas}, rank={rank}: give neither, or 0 <= rank < num_replicas."
            )
        self.dataset, self.shuffle, self.seed, self.epoch, self.drop_last = dataset, shuffle, seed, 0, False  # type: ignore[assignment]
        self._given = None if num_replicas is None or rank is None else (rank, num_replicas)
        self._group = group

    def _position(self) -> tuple[int, int]:
        return self._given or rank_and_size(self._group)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._position()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._position()[1]

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self._shard())

    def _shard(self) -> range:
        rank, world = self._position()
        length, remainder = divmod(self.total_size, world)
        start = rank * length + min(rank, remainder)
        return range(start, start + length + (rank < remainder))

    def __iter__(self) -> Iterator[int]:
        shard = self._shard()
        if not self.shuffle:
            return iter(shard)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self.total_size, generator=generator, device="cpu")
        return iter(order[shard.start : shard.stop].tolist())


# What any sampler says of itself.


@record
class DeclaredShard(NamedTuple):
    """What a sampler says that it was built for."""

    rank: int
    ranks: int
    size: int | None  # of what it shards, which may be a subset of the data set


def length_of(value: object) -> int | None:
    try:
        return len(cast(Sized, value))
    except Exception:  # libraries raise TypeError, ValueError, NotImplementedError and more
        return None


def sampler_stack(sampler: object) -> list[object]:
    """A sampler, and then the samplers inside it."""
    stack: list[object] = []
    while sampler is not None and not any(sampler is outer for outer in stack):
        stack.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return stack


def declared_shard_of(sampler: object) -> DeclaredShard | None:
    for level, (rank_name, ranks_name) in itertools.product(sampler_stack(sampler), _RANK_ATTRIBUTES):
        rank, ranks = getattr(level, rank_name, None), getattr(level, ranks_name, None)
        if isinstance(rank, int) and isinstance(ranks, int):
            return DeclaredShard(rank, ranks, length_of(getattr(level, "dataset", None)))
    return None


def copy_sampler(sampler: Iterable[object], dataset: object) -> Iterable[object]:
    """A sampler that gives the same keys, and whose reading leaves the original where it is."""
    parts = [part for level in sampler_stack(sampler) for part in getattr(level, "__dict__", {}).values()]
    shared = [
        dataset,
        *(part for part in parts if isinstance(part, (Dataset, dist.ProcessGroup, DeviceMesh))),
    ]
    try:
        return copy.deepcopy(sampler, {id(part): part for part in shared})
    except Exception as error:
        raise TypeError(
            f"The sampler has to be copied here, and {type(sampler).__name__} cannot be ({error}). Pass a "
            "plain DataLoader with no wrapper around it, or give it a list of keys as its sampler."
        ) from error


# One epoch's keys, and the ways to cut them into batches.


class Piece(NamedTuple):
    """The keys that are collated together: a sampler's batch, or a part of it."""

    step: int  # the sampler's step on this rank
    positions: Sequence[int]  # in the epoch's keys
    real: bool = True
    is_short: bool = False  # it is taken in addition to the whole batch


class Keys:
    """One epoch's batches of keys. Each key has a 64-bit code: an integer's is itself, any other's a hash."""

    def __init__(self, items: Iterable[Any], batched: bool) -> None:
        """`items` are what a sampler yields.

        With `batched`, each is a batch of keys. Otherwise each is one key, unless it is a list or an array.
        """
        self._batched = batched
        self._ends = array("q")
        self._given: dict[int, Any] = {}  # by number, the items that their codes cannot restore
        self._bare = False  # whether the other items are bare integers, and not lists of them
        self.are_integers = True
        codes = array("q")
        for number, item in enumerate(items):
            self._bare |= number == 0 and not batched and is_code(item)
            if self._bare and is_code(item):
                codes.append(item)
            elif self._bare or not _extend(codes, item):
                # A copy, because a sampler may fill one list again and again.
                self._given[number] = list(item) if isinstance(item, (list, Iterator)) else item
                keys = list(map(plain_key, self._keys_in(self._given[number])))
                self.are_integers &= all(map(is_code, keys))
                codes.extend(map(_code_of, keys))
            self._ends.append(len(codes))
        self.codes: Integers = np.frombuffer(codes, np.int64)
        self.ends: Integers = np.frombuffer(self._ends, np.int64)

    def __len__(self) -> int:
        return len(self.codes)

    def batches(self) -> Iterator[range]:
        """The positions of each batch's keys."""
        return map(range, itertools.chain([0], self._ends), self._ends)

    def item(self, positions: Sequence[int]) -> object:
        """What a sampler would give for these keys of one batch."""
        number, start = self._locate(positions[0])
        if number not in self._given:
            codes = self.codes[positions].tolist()
            return codes[0] if self._bare else codes
        given, within = self._given[number], [position - start for position in positions]
        if len(within) == self._ends[number] - start:
            return given
        if isinstance(given, (Tensor, np.ndarray)):
            return given[within]
        keys = self._keys_in(given)
        return [keys[offset] for offset in within]

    def is_bare(self) -> bool:
        """Whether each item is a single key, behind which the data set may have any number of rows."""
        return self._bare or (0 in self._given and not self._is_batch(self._given[0]))

    def plain(self, positions: Sequence[int]) -> list[object]:
        """These keys of one batch, in a form that can be sent and sorted."""
        return list(map(plain_key, self._keys_in(self.item(positions))))

    def all_plain(self) -> list[object]:
        return [key for positions in self.batches() if positions for key in self.plain(positions)]

    def _locate(self, position: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._ends, position)
        return number, self._ends[number - 1] if number else 0

    def _is_batch(self, item: object) -> bool:
        return self._batched or isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0

    def _keys_in(self, item: Any) -> list[object]:
        return list(item) if self._is_batch(item) else [item]


def is_code(key: object) -> TypeGuard[int]:
    """Whether the key is an integer that fits in 64 bits, and so is its own code."""
    return type(key) is int and -(2**63) <= key < 2**63


def _extend(codes: array[int], item: object) -> bool:
    """Add a list of plain integers, which nearly every batch is, without a Python step for each."""
    if type(item) is not list or not set(map(type, item)) <= {int}:
        return False
    try:
        codes.fromlist(item)
    except OverflowError:
        return False
    return True


def _code_of(key: object) -> int:
    if is_code(key):
        return key
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "big", signed=True)


def plain_key(key: object, depth: int = 4) -> object:
    """The key as numbers, strings and tuples, which read alike in every process."""
    if isinstance(key, (Tensor, np.ndarray, np.generic)):
        key = key.tolist()
    if isinstance(key, enum.Enum):
        key = key.value
    if key is None or isinstance(key, (int, float, str, bytes)):
        return key
    if isinstance(key, os.PathLike):
        return os.fspath(key)
    if isinstance(key, (slice, range)):
        return key.start, key.stop, key.step
    if isinstance(key, Mapping):
        fields = list(key.values())
    elif isinstance(key, (tuple, list)):
        fields = list(key)
    elif isinstance(key, (set, frozenset)):
        fields = sorted(key, key=repr)
    elif " at 0x" in repr(key) or hasattr(key, "__dataclass_fields__"):
        names = getattr(key, "__dict__", None) or getattr(key, "__slots__", ())
        fields = [getattr(key, name, None) for name in names]
    else:
        return repr(key)
    return tuple(plain_key(field, depth - 1) for field in fields) if depth else None


def indices_in(keys: Sequence[Any], size: int | None) -> Integers | None:
    """For keys such as `(resolution, index)`, the field that looks most like an index into the data set."""
    if size is None or not all(isinstance(key, tuple) for key in keys):
        return None
    fields = [field for field in zip(*keys) if all(type(part) is int and 0 <= part < size for part in field)]
    return np.array(max(fields, key=lambda field: len(set(field))), np.int64) if fields else None


def trim(keys: Keys, padding: Integers) -> Iterator[Piece]:
    """Each batch without its padding. A batch with nothing else is left out."""
    padded = set(padding.tolist())
    touched = set(np.searchsorted(keys.ends, padding, side="right").tolist())
    for step, batch in enumerate(keys.batches()):
        kept = [position for position in batch if position not in padded] if step in touched else batch
        if kept:
            yield Piece(step, kept)


def keep_whole(
    keys: Keys, padding: Integers, shortened: Iterable[tuple[int, int]], has_fixed_size: bool
) -> Iterator[Piece]:
    """Each whole batch, which counts unless it holds padding, and then its short versions.

    `shortened` has a pair `(step, rows)` if some rank's batch of that step holds `rows` rows of padding. The
    other ranks leave out as many rows, so that the shapes stay equal, and for them that piece is a filler.

    With `drop_last`, a step may rely on the batch's size. Then there are no short versions, and a batch
    counts unless it holds nothing but padding.
    """
    padded = set(padding.tolist())
    touched = set(np.searchsorted(keys.ends, padding, side="right").tolist())
    rows_by_step: dict[int, list[int]] = {}
    for step, rows in sorted(set(shortened)):
        rows_by_step.setdefault(step, []).append(rows)
    for step, batch in enumerate(keys.batches()):
        if not batch:
            continue
        kept = [position for position in batch if position not in padded] if step in touched else batch
        yield Piece(step, batch, real=len(kept) > 0 if has_fixed_size else len(kept) == len(batch))
        for rows in () if has_fixed_size else rows_by_step.get(step, ()):
            real = len(kept) == len(batch) - rows > 0
            yield Piece(step, kept if real else batch[: max(1, len(batch) - rows)], real, is_short=True)


def partition_batches(keys: Keys, partitioning: Partitioning) -> Iterator[Piece]:
    """This rank's share of batches that every rank has. Accelerate's own would pad, and skip short ones."""
    rank, ranks = partitioning.index, partitioning.ranks
    if partitioning.split_size is None:
        stop = len(keys.ends) // ranks * ranks if partitioning.drop_last else None
        own: Iterable[range] = itertools.islice(keys.batches(), rank, stop, ranks)
    else:
        sizes = ((batch, max(partitioning.split_size, -(-len(batch) // ranks))) for batch in keys.batches())
        own = (batch[rank * size : rank * size + size] for batch, size in sizes)
    return (Piece(step, batch) for step, batch in enumerate(own) if batch)
