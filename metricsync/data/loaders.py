"""Facts about a loader: what it wraps, and what its samplers say of themselves."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from metricsync.compat import accelerate_names as accelerate
from metricsync.compat import lightning_names, loader_names
from metricsync.data import samples
from metricsync.data.coverage import ShardPlace

# The names under which samplers keep their rank and their number of ranks.
_PLACE_NAMES = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
    ("data_parallel_rank", "data_parallel_size"),
)
_SEARCH_DEPTH = 6


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # libraries raise TypeError, ValueError, NotImplementedError and more
        return None


def expected_length(loader: Any) -> int | None:
    """The loader's own length, unless that counts on Accelerate to shard what is sharded already."""
    outer, inner = without_bars(loader), inner_loader(loader)
    if accelerate.is_dispatcher(outer) and accelerate.is_tensor_parallel(outer):
        return length_of(inner)
    if isinstance(inner, DataLoader):
        sampler, dealing, skipped = accelerate.take_apart(getattr(inner, sampler_attribute(inner)))
        if dealing and (place := place_of(sampler)) and place.ranks > 1 and (length := length_of(sampler)):
            return length - skipped
    return length_of(loader)


def without_bars(loader: Any) -> Any:
    """What `tqdm` was given, or else the loader itself."""
    bars = sys.modules.get("tqdm.std")
    while bars and isinstance(loader, bars.tqdm):
        loader = loader.iterable
    return loader


def inner_loader(loader: Any) -> Any:
    """The DataLoader inside the wrappers that pass on each batch: tqdm's, Accelerate's and Fabric's."""
    loader = without_bars(loader)
    if accelerate.is_prepared(loader):
        return accelerate.inner_loader(loader)
    return (
        lightning_names.inside_fabric_loader(loader) if lightning_names.is_fabric_loader(loader) else loader
    )


def is_stream(loader: Any) -> bool:
    """Whether the loader reads an IterableDataset, whose length, if it has one, is only an estimate."""
    inner = inner_loader(loader)
    return isinstance(inner.dataset if isinstance(inner, DataLoader) else inner, IterableDataset)


def find_loaders(wrapper: object) -> tuple[list[Any], list[DataLoader[Any]]]:
    """The loaders nearest to a wrapper's surface, and those of which it has only an iterator or sampler."""
    for level in samples.search_by_level([wrapper], _parts_outside_models, _SEARCH_DEPTH):
        loaders = [value for value in level if isinstance(inner_loader(value), DataLoader)]
        datasets = {id(inner_loader(loader).dataset) for loader in loaders}
        running = [loader for value in level if (loader := _loader_behind(value)) is not None]
        if loaders or running:
            distinct = {id(inner_loader(loader)): loader for loader in loaders}
            return list(distinct.values()), [one for one in running if id(one.dataset) not in datasets]
    return [], []


def _loader_behind(value: object) -> DataLoader[Any] | None:
    if isinstance(value, DistributedSampler) and hasattr(value, "dataset"):
        return DataLoader(value.dataset, sampler=value)
    return loader_names.loader_behind(value)


def _parts_outside_models(value: object) -> Iterator[object]:
    return (part for part in samples.parts_of(value) if not issubclass(type(part), (type, nn.Module)))


def sampler_attribute(loader: DataLoader[Any]) -> str:
    """The attribute from which the loader takes its keys."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def sampler_stack(sampler: Any) -> list[Any]:
    """A sampler, and then the samplers inside it."""
    stack: list[Any] = []
    while sampler is not None and not any(sampler is outer for outer in stack):
        stack.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return stack


def place_of(sampler: Any) -> ShardPlace | None:
    for level, (rank_name, ranks_name) in itertools.product(sampler_stack(sampler), _PLACE_NAMES):
        rank, ranks = getattr(level, rank_name, None), getattr(level, ranks_name, None)
        if isinstance(rank, int) and isinstance(ranks, int):
            return ShardPlace(rank, ranks, length_of(getattr(level, "dataset", None)))
    return None


def copy_sampler(sampler: Any, dataset: object) -> Any:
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


def drops_samples(loader: Any) -> bool:
    """Whether `drop_last` costs this rank a key. On a stream it may, and that counts."""
    inner = inner_loader(loader)
    if is_stream(loader):
        while inner is not None and not (
            getattr(inner, "drop_last", False) is True or loader_names.drops_last_batch(inner)
        ):
            inner = getattr(inner, "dataset", None)
        return inner is not None
    if not isinstance(inner, DataLoader):
        return False
    outer = without_bars(loader)
    sampler, dealing, _ = accelerate.take_apart(getattr(inner, sampler_attribute(inner)))
    batches_in_step = 1 if dealing is None or dealing.split_size else dealing.ranks
    if accelerate.is_dispatcher(outer):
        batches_in_step = accelerate.batches_in_step(outer)
    for level in sampler_stack(sampler):
        if getattr(level, "drop_last", False):
            place, batch_size = place_of(level), getattr(level, "batch_size", None)
            if batch_size:
                keys, unit = length_of(getattr(level, "sampler", None)), batch_size * batches_in_step
            else:
                keys, unit = (place.size, place.ranks) if place else (None, 1)
            if keys is None or keys % unit:
                return True
    return False


def read_one_batch(loader: Any, item: Any) -> list[Any]:
    """The batch for one item of a sampler, on the loader's device. No batch if the loader cannot make it."""
    outer, inner = without_bars(loader), inner_loader(loader)
    options = {sampler_attribute(inner): [item], "num_workers": min(1, inner.num_workers), "generator": None}
    single = loader_names.loader_with(inner, persistent_workers=False, **options)
    if accelerate.is_prepared(outer):
        single = accelerate.lone_loader_around(outer, single)
    elif lightning_names.is_fabric_loader(outer):
        single = lightning_names.fabric_loader_around(outer, single)
    try:
        with samples.random_states_kept(inner.dataset, inner.collate_fn):
            return list(single)
    except Exception:  # the data set is empty, or has no such key; another rank will lend a batch
        return []
