"""Facts about a loader: what it wraps, how long it is, and what it drops."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import cast

from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from metricsync.compat import accelerate_names as accelerate
from metricsync.compat import lightning_names, loader_names
from metricsync.data import samples
from metricsync.data.sampler import (
    declared_shard_of,
    length_of,
    sampler_stack,
)

_SEARCH_DEPTH = 6


class Loader:
    """An iterable of batches, with the wrappers that only pass on each batch taken off.

    Attributes:
        given: The iterable itself. Reading this one moves a progress bar, and batches to their device.
        outer: The same without tqdm's bars.
        inner: The same without Accelerate's or Fabric's wrapper too. Often, but not always, a DataLoader.
    """

    def __init__(self, given: Iterable[object]) -> None:
        self.given = given
        self.outer = _without_bars(given)
        self.is_prepared = accelerate.is_prepared(self.outer)
        self.is_dispatcher = accelerate.is_dispatcher(self.outer)
        self.inner: object = self.outer
        if self.is_prepared:
            self.inner = accelerate.inner_loader(self.outer)
        elif lightning_names.is_fabric_loader(self.outer):
            self.inner = lightning_names.inside_fabric_loader(self.outer)

    @property
    def has_data_loader(self) -> bool:
        return isinstance(self.inner, DataLoader)

    @property
    def data_loader(self) -> DataLoader[object]:
        assert isinstance(self.inner, DataLoader)
        return self.inner

    @property
    def dataset(self) -> object:
        return getattr(self.inner, "dataset", None)

    @property
    def is_stream(self) -> bool:
        """Whether it reads an IterableDataset, whose length, if it has one, is only an estimate."""
        return isinstance(self.dataset if self.has_data_loader else self.inner, IterableDataset)

    @property
    def sampler_attribute(self) -> str:
        """The attribute from which the DataLoader takes its keys."""
        return "sampler" if self.data_loader.batch_sampler is None else "batch_sampler"

    @property
    def sampler(self) -> Iterable[object]:
        sampler: Iterable[object] = getattr(self.inner, self.sampler_attribute)
        return sampler

    def expected_length(self) -> int | None:
        """The loader's own length, except where Accelerate's is known to be wrong."""
        if self.is_dispatcher and accelerate.is_tensor_parallel(self.outer):
            return length_of(self.inner)
        if self.has_data_loader:
            sampler, partitioning, skipped = accelerate.take_apart(self.sampler)
            declared = declared_shard_of(sampler) if partitioning else None
            if declared and declared.ranks > 1 and (length := length_of(sampler)):  # it is not sharded again
                return length - skipped
        return length_of(self.given)

    def drops_samples(self) -> bool:
        """Whether `drop_last` makes this rank lose a sample. A stream with `drop_last` is assumed to."""
        if self.is_stream:
            return _stream_drops_last(self.inner)
        if not self.has_data_loader:
            return False
        sampler, partitioning, _ = accelerate.take_apart(self.sampler)
        batches_in_step = 1 if partitioning is None or partitioning.split_size else partitioning.ranks
        if self.is_dispatcher:
            batches_in_step = accelerate.batches_in_step(self.outer)
        return any(_drops_keys(level, batches_in_step) for level in sampler_stack(sampler))

    def read_one_batch(self, item: object) -> list[object]:
        """The batch for one item of a sampler, on the loader's device. No batch if that cannot be made."""
        inner = self.data_loader
        options = {
            self.sampler_attribute: [item],
            "num_workers": min(1, inner.num_workers),
            "generator": None,
        }
        single: Iterable[object] = loader_names.loader_with(inner, persistent_workers=False, **options)
        if self.is_prepared:
            single = accelerate.lone_loader_around(self.outer, single)
        elif lightning_names.is_fabric_loader(self.outer):
            single = lightning_names.fabric_loader_around(self.outer, single)
        try:
            with samples.random_states_kept(inner.dataset, inner.collate_fn):
                return list(single)
        except Exception:  # the data set is empty, or has no such key; another rank will lend a batch
            return []


def is_stream(loader: Iterable[object]) -> bool:
    return Loader(loader).is_stream


def _without_bars(loader: Iterable[object]) -> Iterable[object]:
    """What `tqdm` was given, or else the loader itself."""
    bars = sys.modules.get("tqdm.std")
    while bars and isinstance(loader, bars.tqdm):
        loader = loader.iterable
    return loader


def _stream_drops_last(stage: object) -> bool:
    """Whether the loader drops a last short batch, or any of the data sets inside it does."""
    while stage is not None:
        if getattr(stage, "drop_last", False) is True or loader_names.drops_last_batch(stage):
            return True
        stage = getattr(stage, "dataset", None)
    return False


def _drops_keys(sampler: object, batches_in_step: int) -> bool:
    """Whether this sampler has `drop_last`, and keys that may not divide into whole steps or equal shards."""
    if not getattr(sampler, "drop_last", False):
        return False
    if batch_size := getattr(sampler, "batch_size", None):
        keys, unit = length_of(getattr(sampler, "sampler", None)), batch_size * batches_in_step
    elif declared := declared_shard_of(sampler):
        keys, unit = declared.size, declared.ranks
    else:
        return True
    return keys is None or keys % unit != 0


def find_loaders(wrapper: object) -> tuple[list[Loader], list[Loader]]:
    """The DataLoaders that a wrapper holds, at the shallowest depth that has any.

    The first list has those that it holds directly. The second has those that are already running, of which
    it holds only an iterator or a sampler.
    """
    for level in samples.search_by_level([wrapper], _parts_outside_models, _SEARCH_DEPTH):
        candidates = map(Loader, cast("list[Iterable[object]]", level))
        waiting = {id(loader.inner): loader for loader in candidates if loader.has_data_loader}
        running = [Loader(found) for value in level if (found := _loader_behind(value)) is not None]
        if waiting or running:
            datasets = {id(loader.dataset) for loader in waiting.values()}
            return list(waiting.values()), [
                loader for loader in running if id(loader.dataset) not in datasets
            ]
    return [], []


def _loader_behind(value: object) -> DataLoader[object] | None:
    if isinstance(value, DistributedSampler) and hasattr(value, "dataset"):
        return DataLoader(value.dataset, sampler=value)
    return loader_names.loader_behind(value)


def _parts_outside_models(value: object) -> Iterator[object]:
    return (part for part in samples.parts_of(value) if not issubclass(type(part), (type, nn.Module)))
