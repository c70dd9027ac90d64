"""The insides of the loaders that Accelerate's `prepare` returns.

Accelerate is never imported here: a program that holds one of its loaders has imported it already.
Releases before 1.9 are not supported, since there an empty shard yields None as a batch.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from metricsync.compat import require
from metricsync.compat.python_names import copy_with, replaced

_MODULE = "accelerate.data_loader"
_Loader = TypeVar("_Loader")


def _is(value: object, name: str, module: str = _MODULE) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    # Not isinstance: a prepared loader gives the class of the loader inside it as its `__class__`.
    return cls is not None and issubclass(type(value), cls)


def is_prepared(loader: object) -> bool:
    return _is(loader, "DataLoaderShard") or is_dispatcher(loader)


def is_dispatcher(loader: object) -> bool:
    """Whether rank 0 reads all the data and broadcasts it, as it does by default for a stream."""
    return _is(loader, "DataLoaderDispatcher")


def is_stream_shard(dataset: object) -> bool:
    """Whether it partitions a stream, and pads it. transformers has a class of the same name."""
    return any(
        _is(dataset, "IterableDatasetShard", module) for module in (_MODULE, "transformers.trainer_pt_utils")
    )


def inner_loader(prepared: Any) -> object:
    require(prepared, ["base_dataloader", "iteration"], "accelerate")
    return prepared.base_dataloader


def start_epoch(prepared: Any) -> None:
    """Seed the sampler now, as iterating will do again. A shuffling loader has rank 0 broadcast its seed."""
    if not is_dispatcher(prepared) and prepared.rng_types is not None:
        sys.modules[_MODULE].synchronize_rng_states(prepared.rng_types, prepared.synchronized_generator)
    prepared.set_epoch(prepared.iteration)


def is_tensor_parallel(dispatcher: Any) -> bool:
    """Whether it gives every rank the same batch, as it does if its mesh has a dimension called "tp"."""
    require(dispatcher, ["submesh_tp", "torch_device_mesh"], "accelerate")
    return dispatcher.submesh_tp is not None


def misreads_its_mesh(dispatcher: Any) -> bool:
    """Whether it gives two models the same batch, or the ranks of one model different batches."""
    if not is_tensor_parallel(dispatcher):
        return False
    mesh = dispatcher.torch_device_mesh
    sizes = [mesh[name].size() for name in mesh.mesh_dim_names if name in ("dp_replicate", "dp_shard")]
    return bool(dispatcher.split_batches) or math.prod(sizes) > 1


def batches_in_step(dispatcher: Any) -> int:
    """How many batches of the loader inside it make one step."""
    return 1 if dispatcher.split_batches or is_tensor_parallel(dispatcher) else dispatcher.state.num_processes


def lone_loader_around(prepared: _Loader, inner: object) -> _Loader:
    """A copy that wraps `inner`, and that one rank can read alone: it does not broadcast random states."""
    return copy_with(prepared, base_dataloader=inner, rng_types=None, skip_batches=0)


class Partitioning(NamedTuple):
    """How `prepare` partitions a batch sampler that every rank runs in full."""

    index: int  # type: ignore[assignment]
    ranks: int
    split_size: int | None  # this rank's part of each batch, or None if the ranks take whole batches in turn
    drop_last: bool


def take_apart(sampler: Any) -> tuple[Any, Partitioning | None, int]:
    """The user's own sampler, how Accelerate partitions it, and how many steps `skip_first_batches` skips."""
    skipped = 0
    while _is(sampler, "SkipBatchSampler"):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    if not _is(sampler, "BatchSamplerShard"):
        return sampler, None, skipped
    ranks = sampler.num_processes
    split_size = sampler.batch_size // ranks if sampler.split_batches else None
    return (
        sampler.batch_sampler,
        Partitioning(sampler.process_index, ranks, split_size, sampler.drop_last),
        skipped,
    )


def own_samples(stream_shard: Any) -> Iterator[object]:
    """This rank's samples of a stream, partitioned as by Accelerate, but with no padding at the end."""
    ranks = stream_shard.num_processes
    run = stream_shard.batch_size // (ranks if getattr(stream_shard, "split_batches", False) else 1)
    whole = copy_with(stream_shard, num_processes=1, process_index=0, batch_size=1)
    for position, sample in enumerate(whole):
        if position // run % ranks == stream_shard.process_index:
            yield sample


class NothingToDispatch(Exception):
    """Leaves a dispatcher on every rank when rank 0 has no first batch, which Accelerate cannot broadcast."""


class Dispatch:
    """One pass over a dispatcher, in which every rank gets each broadcast batch whole.

    Accelerate pads the last batch and drops the spare rows of any other, so we cut the batches ourselves.
    """

    def __init__(self, dispatcher: Any) -> None:
        require(dispatcher, ["_fetch_batches", "_drop_last", "slice_fn", "split_batches"], "accelerate")
        self._dispatcher, self._fetch_batches, self._started = dispatcher, dispatcher._fetch_batches, False
        self.error: Exception | None = None  # what ended the pass, on rank 0

    def installed(self) -> AbstractContextManager[object]:
        return replaced(self._dispatcher, slice_fn=lambda batch, *_, **__: batch, _fetch_batches=self._fetch)

    def cut(self, batch: object) -> tuple[object, range, int]:
        """This rank's part of the batch, the positions of its rows, and the number of rows in the whole.

        A rank that gets no rows is given the first rank's part, as a filler.
        """
        dispatcher = self._dispatcher
        rank, ranks = dispatcher.state.process_index, dispatcher.state.num_processes
        last = dispatcher.end_of_dataloader
        rows = dispatcher.remainder if last else sys.modules[_MODULE].find_batch_size(batch)
        share = -(-rows // ranks)
        if is_tensor_parallel(dispatcher):  # it has joined one copy of the batch for each rank
            rows = share
            own = range(rows)
        else:
            own = range(rows)[rank * share : rank * share + share]
        taken = slice(own.start, own.stop) if own else slice(0, share)
        return dispatcher.slice_fn(batch, taken, process_index=rank, num_processes=ranks), own, rows

    def _fetch(self, iterator: Iterator[object]) -> tuple[object, list[object]]:
        dispatcher = self._dispatcher
        try:
            batch, info = self._fetch_batches(iterator)
        except Exception as error:
            if dispatcher.state.process_index != 0:
                raise
            # The others are waiting in a broadcast. Tell them that the data has ended, as Accelerate would.
            self.error, batch, info = error, None, [None, True]
            sends_remainder = not (dispatcher.split_batches or dispatcher._drop_last)
            for _ in range(sends_remainder + (not dispatcher._stop_iteration)):
                sys.modules[_MODULE].broadcast_object_list(list(info))
            dispatcher._stop_iteration = True
        if info[0] is None and not self._started:
            dispatcher.end()
            raise NothingToDispatch
        self._started = True
        return batch, info
