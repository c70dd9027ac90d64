"""Loaders and checks that the tests of `lockstep` and `predict` share."""

import contextlib
import gc
import os
import warnings

import torch.distributed as dist
from helpers import rank, refusal, world
from torch.utils.data import IterableDataset

import metricsync


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital'")
        yield


def own_samples(steps, rows=lambda batch: batch, group=None, stop=None):
    """The samples in this rank's real batches. Each step needs every rank, as under FSDP."""
    seen = []
    for taken, (batch, real) in enumerate(steps, 1):
        found = [int(row) for row in rows(batch)]
        assert found and metricsync.all_gather(taken, group) == [taken] * dist.get_world_size(group)
        seen += found * real
        if taken == stop:
            break
    return seen


def counted(loader, rows=lambda batch: batch, group=None):
    """The samples that all ranks count under `lockstep`."""
    return sorted(metricsync.all_cat(own_samples(metricsync.lockstep(loader, group), rows, group), group))


def refused(loader):
    """The message with which every rank refuses the loader, before the first step."""
    return refusal(metricsync.MismatchError, next, iter(metricsync.lockstep(loader)))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        for sample in self.samples:
            if sample is None:
                raise OSError("a damaged file")
            yield sample


class Wrapper:
    """A prefetcher that changes the batches, so it cannot be taken off."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (-batch for batch in self.loader)


def rounded_up(size):
    """This rank's contiguous shard, in equal lengths. The last index fills the last shards."""
    share = -(-size // world())
    return [min(rank() * share + place, size - 1) for place in range(share)]


@contextlib.contextmanager
def accelerator_here():
    """Yields a function that prepares a loader with the given options."""
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState

    def prepare(loader, **options):
        accelerator.dataloader_config = DataLoaderConfiguration(**options)
        return accelerator.prepare(loader)

    place = {"RANK": rank(), "LOCAL_RANK": rank(), "WORLD_SIZE": world(), "LOCAL_WORLD_SIZE": world()}
    os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
    try:
        accelerator = Accelerator(cpu=True)
        gc.collect()  # a forked worker must not be the one to free an earlier test's loaders or group
        yield prepare
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
