"""Reads this rank's batches from a loader, without the samples that only pad its shard.

Padding is taken out of the indices, before collation, because a batch's rows need not lie along dim 0. The
work is done on shallow copies, so the user's loader stays as it was.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from metricsync.compat import accelerate_names as accelerate
from metricsync.compat import lightning_names
from metricsync.compat.python_names import copy_with
from metricsync.compat.torch_names import loader_with

# Kept from one epoch to the next, or persistent workers would not persist.
_copies_with_workers: weakref.WeakKeyDictionary[Any, DataLoader[Any]] = weakref.WeakKeyDictionary()


def read_unpadded(loader: Any) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether it is real. Only a loader that reads collectively gives any that are not."""
    if accelerate.is_dispatcher(loader):
        yield from _read_dispatched(loader)
    else:
        copy = _rewrap(loader, _without_padding(inner_loader(loader)))
        if lightning_names.is_fabric_loader(loader):
            lightning_names.count_fabric_epoch(loader)
        for batch in copy:
            yield batch, True
    if accelerate.is_prepared(loader):
        accelerate.count_epoch(loader)


def count_batches(loader: Any) -> int | None:
    """How many batches `read_unpadded` should give at most, or None if the loader has no length."""
    counted = loader if accelerate.is_dispatcher(loader) else _without_padding(inner_loader(loader))
    return length_of(counted)


def count_padding(loader: Any) -> int:
    """How many repeated samples the loader's DistributedSampler gives out, over all ranks."""
    sampler = distributed_sampler(index_source(loader)[1]) if isinstance(loader, DataLoader) else None
    if sampler is None or not pads_like_torch(sampler):
        return 0
    return max(0, sampler.total_size - (length_of(sampler.dataset) or 0))


def is_stream(loader: Any) -> bool:
    """Whether the loader reads an IterableDataset, whose length, if it has one, is only an estimate."""
    inner = inner_loader(loader)
    return isinstance(inner.dataset if isinstance(inner, DataLoader) else inner, IterableDataset)


def read_spare_batch(loader: Any) -> list[Any]:
    """One batch of one sample, for a rank whose shard is empty. No batch if the loader cannot make one."""
    inner = inner_loader(loader)
    if not isinstance(inner, DataLoader) or is_stream(loader) or accelerate.is_dispatcher(loader):
        return []
    name, indices = index_source(inner)
    key = next(iter(distributed_sampler(indices) or ()), 0)
    batched = name == "batch_sampler" or isinstance(indices, BatchSampler)
    spare = loader_with(inner, num_workers=0, timeout=0, **{name: [[key] if batched else key]})
    if accelerate.is_prepared(loader):
        loader = accelerate.without_collectives(loader)
    try:
        return list(_rewrap(loader, spare))
    except Exception:  # the data set is empty, or has no such key; another rank will lend a batch
        return []


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def inner_loader(loader: Any) -> Any:
    """The DataLoader inside Accelerate's or Fabric's, or else the loader itself."""
    if accelerate.is_prepared(loader):
        return accelerate.inner_loader(loader)
    return (
        lightning_names.inside_fabric_loader(loader) if lightning_names.is_fabric_loader(loader) else loader
    )


def index_source(loader: DataLoader[Any]) -> tuple[str, Any]:
    """The attribute from which the loader takes its indices, and its value."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return name, getattr(loader, name)


def distributed_sampler(indices: Any) -> DistributedSampler[Any] | None:
    """The DistributedSampler at the bottom of a stack of batch samplers, if there is one."""
    while indices is not None and not isinstance(indices, DistributedSampler):
        indices = getattr(indices, "batch_sampler", getattr(indices, "sampler", None))
    return indices


def batches_in_order(indices: Any) -> bool:
    """Whether it is a batch sampler that only cuts its sampler's indices into runs."""
    return getattr(type(indices), "__iter__", None) is BatchSampler.__iter__


def pads_like_torch(sampler: DistributedSampler[Any]) -> bool:
    return type(sampler).__iter__ is DistributedSampler.__iter__ or lightning_names.is_lightning_sampler(
        sampler
    )


def count_real_samples(sampler: DistributedSampler[Any]) -> int:
    """For a sampler that pads like torch's: all its indices, or all but the last."""
    return min(len(sampler), len(range(sampler.rank, length_of(sampler.dataset) or 0, sampler.num_replicas)))


def _rewrap(loader: Any, inner: Any) -> Any:
    """Put `inner` in a copy of the loader's wrapper, which moves batches to the device and sets the epoch."""
    if accelerate.is_prepared(loader):
        return accelerate.with_inner_loader(loader, inner)
    if lightning_names.is_fabric_loader(loader):
        return lightning_names.fabric_loader_around(loader, inner)
    return inner


def _without_padding(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        return loader
    if loader in _copies_with_workers:
        return _copies_with_workers[loader]
    if accelerate.is_stream_shard(loader.dataset):
        copy = loader_with(loader, dataset=_UnpaddedStream(loader.dataset))
    else:
        name, indices = index_source(loader)
        unpadded = _unpadded_indices(indices)
        if unpadded is indices:
            return loader
        copy = loader_with(loader, **{name: unpadded})
    if loader.persistent_workers:
        _copies_with_workers[loader] = copy
    return copy


def _unpadded_indices(indices: Any) -> Any:
    sampler = distributed_sampler(indices)
    if accelerate.skips_batches(indices):
        return copy_with(indices, batch_sampler=_unpadded_indices(indices.batch_sampler))
    if accelerate.is_batch_shard(indices):
        if sampler is None or sampler.num_replicas == 1:
            return accelerate.without_padding(indices)
        if (sampler.rank, sampler.num_replicas) != (indices.process_index, indices.num_processes):
            raise _sharded_twice(sampler)
        return _unpadded_indices(indices.batch_sampler)  # the sampler has sharded the data already
    if sampler is not None and pads_like_torch(sampler) and count_real_samples(sampler) < len(sampler):
        return _UnpaddedIndices(indices, sampler)
    return indices


def _sharded_twice(sampler: DistributedSampler[Any]) -> ValueError:
    return ValueError(
        f"This loader is sharded twice, by its {type(sampler).__name__} and by Accelerate's prepare, so "
        "samples would be lost. Remove the sampler, or do not prepare the loader."
    )


class _UnpaddedIndices:
    """What a DistributedSampler, or a batch sampler around one, yields, less the one index that pads."""

    def __init__(self, indices: Any, sampler: DistributedSampler[Any]) -> None:
        self._indices, self.sampler = indices, sampler

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        real = count_real_samples(self.sampler)
        if self._indices is self.sampler:
            yield from itertools.islice(self.sampler, real)
        elif batches_in_order(self._indices):
            for batch in self._indices:
                if real > 0:
                    yield batch[:real]
                real -= len(batch)
        else:  # it may reorder the indices, so find the padding by its value
            padding = list(self.sampler)[real:]
            for batch in map(list, self._indices):
                if padding and padding[0] in batch:
                    batch.remove(padding.pop())
                if batch:
                    yield batch


class _UnpaddedStream(IterableDataset[Any]):
    """Stands in for the data set through which Accelerate shards a stream."""

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def __len__(self) -> int:
        return len(self._shard)

    def __iter__(self) -> Iterator[Any]:
        return accelerate.own_samples(self._shard)

    def set_epoch(self, epoch: int) -> None:
        self._shard.set_epoch(epoch)


def _read_dispatched(dispatcher: Any) -> Iterator[tuple[Any, bool]]:
    inner = inner_loader(dispatcher)
    sampler = distributed_sampler(index_source(inner)[1])
    if sampler is not None and sampler.num_replicas > 1:
        raise _sharded_twice(sampler)
    guarded = _EndsOnError(inner)
    try:
        yield from accelerate.dispatched_batches(accelerate.with_inner_loader(dispatcher, guarded))
    finally:
        if guarded.error is not None:
            raise guarded.error


class _EndsOnError:
    """Ends a loader at its first error, so that rank 0 still makes the broadcast that the others wait in."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._loader
        except Exception as error:
            self.error = error
