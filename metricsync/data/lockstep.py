"""`lockstep`: the same number of steps on every rank, and every sample in exactly one real batch.

>>> for batch, real in lockstep(loader):
...     output = model(batch)  # on every step, so that the model's collectives pair up
...     if real:
...         metric.update(output)

The ranks meet on the first step, and on every step from the last one that their loaders' lengths promise.
A stream promises none, so its ranks meet on each step. A pass ends when no rank has a batch.
"""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from metricsync.comm import Group, channel_for, own_rank, resolve_group
from metricsync.data import coverage, loaders
from metricsync.errors import StateError, name_ranks
from metricsync.gather import all_gather
from metricsync.matching import share

_Batch = TypeVar("_Batch")


def lockstep(loader: Iterable[_Batch], group: Group = None) -> Lockstep[_Batch]:
    """Iterate over a loader as `(batch, real)`, in equal steps on all ranks and with no sample repeated.

    A rank that has run out of data gets a filler batch with `real=False`: run the model on it, and do not
    update the metrics. Every rank must make this call, which agrees on the length, and take every step.

    Args:
        loader: A DataLoader, one that Accelerate or Fabric prepared, or any iterable of this rank's batches.
        group: A process group, or one dimension of a DeviceMesh. By default, all ranks.
    """
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"lockstep got a {type(loader).__name__}. Pass a DataLoader or another iterable.")
    if isinstance(loader, Lockstep):
        raise TypeError("This loader has been through lockstep already. Iterate over it as it is.")
    if resolve_group(group) is None:
        return Lockstep(loader, group, loaders.length_of(loader))
    lengths = share(channel_for(group), "lockstep's length", lambda: loaders.count_batches(loader)).values()
    return Lockstep(loader, group, None if None in lengths else max(lengths))


class Lockstep(Generic[_Batch]):
    """What `lockstep` returns. Like its loader, it can be read once for each epoch.

    `limit` is for a caller that will stop after so many steps: the ranks then meet on the last of those.
    """

    def __init__(
        self, loader: Iterable[_Batch], group: Group, length: int | None, limit: int | None = None
    ) -> None:
        self.loader, self._group, self._length, self._limit = loader, group, length, limit

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This lockstep has no length, because a rank's loader has none.")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    def __iter__(self) -> Iterator[tuple[_Batch, bool]]:
        if resolve_group(self._group) is None:
            _warn({own_rank(): coverage.Coverage(drops=coverage.drops_samples(self.loader))})
            yield from ((batch, True) for batch in self.loader)
            return
        reader = _Reader(self.loader)
        reader.advance()
        starts = self._start(reader)
        if not any(start.has_batch for start in starts.values()):
            return
        filler = self._choose_filler(reader, starts)
        lengths = [start.length for start in starts.values() if start.length is not None]
        promised = max(lengths) if len(lengths) == len(starts) else 0
        last_promised = min(promised, self._limit or promised) - 1
        for step in itertools.count(1):
            yield reader.current or (_copy_batch(filler), False)
            had_failed = reader.error is not None
            reader.advance()
            if step >= last_promised:
                if not any(
                    share(channel_for(self._group), "lockstep's next batch", reader.has_batch).values()
                ):
                    return
            elif reader.error is not None and not had_failed:
                # The others are in the model's collectives, and would hang there if this rank left now.
                warnings.warn(
                    f"The loader failed on rank {own_rank()} ({reader.error!r}). This rank takes filler "
                    "batches from here on, and every rank raises the error on the last step.",
                    stacklevel=2,
                )

    def _start(self, reader: _Reader) -> dict[int, _Start]:
        def describe() -> tuple[Any, ...]:
            has_batch = reader.has_batch()
            reader.spare = [reader.current[0]] if reader.current else loaders.read_spare_batch(self.loader)
            length = None if loaders.is_stream(self.loader) else loaders.count_batches(self.loader)
            covered = coverage.describe(self.loader, reader.current and reader.current[0])
            return length, has_batch, bool(reader.spare), tuple(covered)

        told = share(channel_for(self._group), "lockstep's first batch", describe)
        starts = {rank: _Start(*fields) for rank, fields in told.items()}
        _warn({rank: coverage.Coverage(*start.coverage) for rank, start in starts.items()})
        return starts

    def _choose_filler(self, reader: _Reader, starts: dict[int, _Start]) -> Any:
        """A copy of this rank's first batch or, if it has none, of another rank's."""
        spare, reader.spare = reader.spare, []
        if borrowers := [rank for rank, start in starts.items() if not start.has_spare]:
            lender = min(rank for rank, start in starts.items() if start.has_batch)
            try:
                lent = all_gather(spare if own_rank() == lender else [], self._group)
            except StateError as error:
                raise StateError(
                    f"The loader is empty on {name_ranks(borrowers)}, and rank {lender} could not lend a "
                    f"batch as a filler. Give every rank a batch, or change the batches' type. {error}"
                ) from None
            spare = spare or next(filter(None, lent))
        return _copy_batch(spare[0])


class _Start(NamedTuple):
    """What a rank says on the first step. It travels as a plain tuple."""

    length: int | None
    has_batch: bool
    has_spare: bool
    coverage: tuple[Any, ...]


class _Reader:
    """Reads this rank's batches, and keeps an error until the ranks next meet."""

    def __init__(self, loader: Any) -> None:
        self._batches = loaders.read_unpadded(loader)
        self.current: tuple[Any, bool] | None = None
        self.error: Exception | None = None
        self.spare: list[Any] = []  # the batch, if any, from which this rank can make fillers

    def advance(self) -> None:
        try:
            self.current = next(self._batches, None)
        except Exception as error:
            self.current, self.error = None, error

    def has_batch(self) -> bool:
        if self.error is not None:
            raise self.error
        return self.current is not None


def _warn(by_ranks: dict[int, coverage.Coverage]) -> None:
    for text in coverage.doubts(by_ranks):
        warnings.warn(text, stacklevel=3)


def _copy_batch(batch: Any, depth: int = 8) -> Any:
    """A copy that survives what steps do to their batch, such as `batch.pop("labels")`.

    `deepcopy` would copy the whole data set behind a batch that is a view of it.
    """
    if isinstance(batch, Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if depth and isinstance(batch, MutableMapping):
        duplicate = copy.copy(batch)
        duplicate.update({key: _copy_batch(value, depth - 1) for key, value in batch.items()})
        return duplicate
    if depth and type(batch) in (list, tuple):
        return type(batch)(_copy_batch(item, depth - 1) for item in batch)
    if depth and isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(_copy_batch(item, depth - 1) for item in batch))
    try:
        return copy.copy(batch)
    except (TypeError, copy.Error):  # it holds something like an open file
        return batch
