"""Finds the signs that the ranks' loaders do not cover the data exactly once, so that users can be warned."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from metricsync.compat import accelerate_names as accelerate
from metricsync.data import loaders
from metricsync.data.sampler import ShardSampler
from metricsync.errors import by_rank, name_ranks


class Coverage(NamedTuple):
    """What one rank can tell about its loader. It travels as a plain tuple."""

    drops: bool = False
    split: str | None = None  # how a DistributedSampler splits the data, on which the ranks must agree
    first_values: tuple[float, ...] = ()  # from the first batch, if no sampler is seen to shard the data
    unknown_sampler: str | None = None  # the class of a sampler whose padding we cannot work out
    samples: int | None = None  # how many that sampler takes
    dataset_size: int | None = None
    must_take_all: bool = False  # it is meant to shard the data set, and not to select from it


def describe(loader: Any, first_batch: Any) -> Coverage:
    inner = loaders.inner_loader(loader)
    if not isinstance(inner, DataLoader):
        return Coverage()
    prepared, indices = accelerate.is_prepared(loader), loaders.index_source(inner)[1]
    sharding = loaders.distributed_sampler(indices)
    coverage = Coverage(
        drops=drops_samples(loader),
        split=None if sharding is None else _describe_split(sharding),
        first_values=_some_values(first_batch) if sharding is None and not prepared else (),
    )
    plain_batching = loaders.batches_in_order(indices)
    sampler = indices.sampler if plain_batching else indices
    is_known = isinstance(sampler, (SequentialSampler, RandomSampler)) or _is_exact(sampler)
    if is_known or prepared or loaders.is_stream(loader):
        return coverage
    gives_batches = not plain_batching and (
        inner.batch_sampler is not None or isinstance(sampler, BatchSampler)
    )
    return coverage._replace(
        unknown_sampler=type(sampler).__name__,
        samples=_count_samples(sampler, sharding) if gives_batches else loaders.length_of(sampler),
        dataset_size=loaders.length_of(inner.dataset),
        must_take_all=sharding is not None or hasattr(sampler, "num_replicas"),
    )


def drops_samples(loader: Any) -> bool:
    """Whether `drop_last` costs this rank a sample. On a stream it may, and that counts."""
    inner = loaders.inner_loader(loader)
    if not isinstance(inner, DataLoader):
        return False
    batching = loaders.index_source(inner)[1]
    while accelerate.is_batch_shard(batching) or accelerate.skips_batches(batching):
        batching = batching.batch_sampler
    sharding = loaders.distributed_sampler(batching)
    samples = real = loaders.length_of(getattr(batching, "sampler", None))
    if sharding is not None and loaders.pads_like_torch(sharding):
        if sharding.total_size < (loaders.length_of(sharding.dataset) or 0):
            return True
        real = loaders.count_real_samples(sharding)
    if not getattr(batching, "drop_last", False):
        return False
    size = getattr(batching, "batch_size", None)
    if samples is None or real is None or not size:
        return True
    if accelerate.is_prepared(loader) and sharding is None:
        size = accelerate.rows_per_step(loader, size)
    return bool(samples - samples % size < real)


def doubts(by_ranks: Mapping[int, Coverage]) -> Iterator[str]:
    """The text of each warning that the ranks' loaders deserve."""
    first, *others = every = list(by_ranks.values())
    if dropping := [rank for rank, coverage in by_ranks.items() if coverage.drops]:
        yield (
            f"The loader drops samples on {name_ranks(dropping)}, so they are not counted. Set "
            "drop_last=False on the loader and on its sampler."
        )
    splits = {rank: coverage.split for rank, coverage in by_ranks.items() if coverage.split}
    if len(set(splits.values())) > 1:
        yield (
            f"The ranks' samplers split the data differently:\n{by_rank(splits.items())}\nSome samples may "
            "be counted twice and others not at all. Give every rank the same data set, seed and epoch."
        )
    if others and first.first_values and all(other.first_values == first.first_values for other in others):
        yield (
            "Every rank's loader starts with the same batch, so each sample may be counted once for each "
            "rank. Shard the data, as with sampler=metricsync.ShardSampler(dataset)."
        )
    if others and first.unknown_sampler and all(other.dataset_size == first.dataset_size for other in others):
        counts = [coverage.samples for coverage in every if coverage.samples is not None]
        taken, size = sum(counts), first.dataset_size
        counted = len(counts) == len(every) and size is not None
        if not counted or taken > (size or 0) or (first.must_take_all and taken != size):
            seen = f" The ranks take {taken} samples from a data set of {size}." if counted else ""
            yield (
                f"lockstep cannot work out the padding of {first.unknown_sampler}, so samples may be "
                f"repeated or dropped.{seen} Use DistributedSampler or metricsync.ShardSampler."
            )


def _is_exact(sampler: Any) -> bool:
    """Whether it is a DistributedSampler that has no padding, or none that we do not remove."""
    if not isinstance(sampler, DistributedSampler):
        return False
    return type(sampler).__iter__ is ShardSampler.__iter__ or loaders.pads_like_torch(sampler)


def _describe_split(sampler: Any) -> str:
    # A subclass need not have called DistributedSampler's constructor.
    size = loaders.length_of(getattr(sampler, "dataset", None))
    if not (_is_exact(sampler) and sampler.shuffle):
        return f"{size} samples"
    return f"{size} samples, shuffled with seed + epoch = {sampler.seed + sampler.epoch}"


def _count_samples(batch_sampler: Any, sharding: Any) -> int | None:
    """How many indices the batch sampler gives, less the padding that we remove."""
    batches = loaders.length_of(batch_sampler)
    if batches is None:
        return None
    # A copy, because some samplers count their own epochs.
    count = sum(map(len, itertools.islice(copy.copy(batch_sampler), batches)))
    if sharding is not None and loaders.pads_like_torch(sharding):
        count -= len(sharding) - loaders.count_real_samples(sharding)
    return count


def _some_values(batch: Any) -> tuple[float, ...]:
    """A few numbers that tell one batch from another. A constant tensor tells nothing, and gives none."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)):
        return tuple(value for item in batch[:8] for value in _some_values(item))
    if type(batch) is not Tensor or batch.is_nested or batch.layout is not torch.strided or batch.is_meta:
        return ()
    flat = batch.detach().flatten()
    values = flat[:: len(flat) // 32 + 1].tolist()
    return tuple(values) if len(set(values)) > 1 else ()
