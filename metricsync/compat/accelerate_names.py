"""The insides of the loaders that Accelerate's `prepare` returns.

Accelerate is never imported here: a program that holds one of its loaders has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from metricsync.compat import require
from metricsync.compat.python_names import copy_with


def _is(value: object, name: str) -> bool:
    cls = getattr(sys.modules.get("accelerate.data_loader"), name, None)
    # Not isinstance: a prepared loader gives the class of the loader inside it as its `__class__`.
    return cls is not None and issubclass(type(value), cls)


def is_prepared(loader: object) -> bool:
    return _is(loader, "DataLoaderShard") or is_dispatcher(loader)


def is_dispatcher(loader: object) -> bool:
    """Whether rank 0 reads all the data and broadcasts it, as it does by default for a stream."""
    return _is(loader, "DataLoaderDispatcher")


def is_batch_shard(sampler: object) -> bool:
    return _is(sampler, "BatchSamplerShard")


def is_stream_shard(dataset: object) -> bool:
    return _is(dataset, "IterableDatasetShard")


def skips_batches(sampler: object) -> bool:
    return _is(sampler, "SkipBatchSampler")


def inner_loader(prepared: Any) -> Any:
    require(prepared, ["base_dataloader", "iteration"], "accelerate")
    return prepared.base_dataloader


def with_inner_loader(prepared: Any, inner: Any) -> Any:
    return copy_with(prepared, base_dataloader=inner)


def without_collectives(prepared: Any) -> Any:
    """A copy that one rank can read alone. The original starts by sharing rank 0's random state."""
    return copy_with(prepared, rng_types=None, skip_batches=0)


def count_epoch(prepared: Any) -> None:
    prepared.iteration += 1


def without_padding(batch_shard: Any) -> Any:
    return copy_with(batch_shard, even_batches=False)


def own_samples(stream_shard: Any) -> Iterator[Any]:
    """This rank's samples of a stream, dealt as Accelerate deals them, but with no padding at the end."""
    ranks = stream_shard.num_processes
    run = stream_shard.batch_size // ranks if stream_shard.split_batches else stream_shard.batch_size
    whole = copy_with(stream_shard, num_processes=1, process_index=0, batch_size=1)
    for position, sample in enumerate(whole):
        if position // run % ranks == stream_shard.process_index:
            yield sample


def dispatched_batches(dispatcher: Any) -> Iterator[tuple[Any, bool]]:
    """This rank's rows of each broadcast batch, and whether they are its own or stand in for none.

    Accelerate pads the last batch and drops the spare rows of any other, so we cut the batches ourselves.
    """
    count_rows = sys.modules["accelerate.data_loader"].find_batch_size
    rank, ranks = dispatcher.state.process_index, dispatcher.state.num_processes
    uncut = copy_with(dispatcher, slice_fn=lambda batch, *_, **__: batch)
    for batch in uncut:
        rows = uncut.remainder if uncut.end_of_dataloader else count_rows(batch)
        share = -(-rows // ranks)
        real = rank * share < rows
        own = slice(rank * share, min(rank * share + share, rows)) if real else slice(0, share)
        yield dispatcher.slice_fn(batch, own, process_index=rank, num_processes=ranks), real


def rows_per_step(prepared: Any, batch_size: int) -> int:
    """How many samples all the ranks take in one step."""
    if is_dispatcher(prepared):
        return batch_size if prepared.split_batches else batch_size * int(prepared.state.num_processes)
    return int(prepared.total_batch_size)
