"""The keys that a sampler gives in one epoch, held as arrays, and the ways to cut them into batches."""

from __future__ import annotations

import bisect
import enum
import hashlib
import itertools
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from metricsync.compat.accelerate_names import Partitioning

Integers = NDArray[np.int64]


class Piece(NamedTuple):
    """The keys that are collated together: a sampler's batch, or a part of it."""

    step: int  # the sampler's step on this rank
    positions: Sequence[int]  # in the epoch's keys
    real: bool = True
    is_short: bool = False  # it is taken in addition to the whole batch


class Keys:
    """One epoch's batches of keys. Each key has a 64-bit code: an integer's is itself, any other's a hash."""

    def __init__(self, items: Iterable[Any], batched: bool) -> None:
        """Unless every item is a batch, as `batched` says, an item is a key, or a list or array of them."""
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

    def item(self, positions: Sequence[int]) -> Any:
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

    def plain(self, positions: Sequence[int]) -> list[Any]:
        """These keys of one batch, in a form that can be sent and sorted."""
        return list(map(plain_key, self._keys_in(self.item(positions))))

    def all_plain(self) -> list[Any]:
        return [key for positions in self.batches() if positions for key in self.plain(positions)]

    def _locate(self, position: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._ends, position)
        return number, self._ends[number - 1] if number else 0

    def _is_batch(self, item: Any) -> bool:
        return self._batched or isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0

    def _keys_in(self, item: Any) -> list[Any]:
        return list(item) if self._is_batch(item) else [item]


def is_code(key: object) -> bool:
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


def _code_of(key: Any) -> int:
    if is_code(key):
        return int(key)
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "big", signed=True)


def plain_key(key: Any, depth: int = 4) -> Any:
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
    spare = set(padding.tolist())
    touched = set(np.searchsorted(keys.ends, padding, side="right").tolist())
    for step, batch in enumerate(keys.batches()):
        kept = [position for position in batch if position not in spare] if step in touched else batch
        if kept:
            yield Piece(step, kept)


def keep_whole(
    keys: Keys, padding: Integers, shortened: Iterable[tuple[int, int]], has_fixed_size: bool
) -> Iterator[Piece]:
    """Each whole batch, which counts unless it holds padding, and then its short versions.

    `shortened` has a pair `(step, rows)` if some rank's batch of that step counts only without so many rows.
    The other ranks leave out as many, so that the shapes stay equal, and for them that piece is a filler.

    With `drop_last`, a step may rely on the batch's size. Then there are no short versions, and a batch
    counts unless it holds nothing but padding.
    """
    spare = set(padding.tolist())
    touched = set(np.searchsorted(keys.ends, padding, side="right").tolist())
    rows_by_step: dict[int, list[int]] = {}
    for step, rows in sorted(set(shortened)):
        rows_by_step.setdefault(step, []).append(rows)
    for step, batch in enumerate(keys.batches()):
        if not batch:
            continue
        kept = [position for position in batch if position not in spare] if step in touched else batch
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
