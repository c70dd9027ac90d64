"""What an algorithm provides, what it is given, and what it returns.

This is the `compute` of an algorithm that averages a state called `losses`:

    def compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
        sums = yield from peers.all_gather(sum(float(part.sum()) for part in shared.states["losses"].batches))
        return [Computed(lambda: torch.tensor(sum(sums) / shared.total_rows)) for _ in shared.metrics]

It may run on a background thread, so it must not catch warnings, redirect output, or draw from a global
random generator.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import rank_zero_warn

from metricsync.sharded.shuffle import NeedsWholeState, Peers, Rounds  # noqa: F401 - part of the contract

_Options = TypeVar("_Options")


@dataclass(frozen=True, eq=False)
class Algorithm:
    """One way of computing in shards. Its functions take instances of its classes.

    Attributes:
        options: For each class, by name, the attributes that affect its value.
        compute: Runs on every rank at once, and returns a result for each of the metrics.
        break_even_bytes: The size of all ranks' states above which sharding beats gathering, as measured
            on the CPU.
        accelerator_break_even_bytes: The same for states on an accelerator, if it differs. A GPU sorts
            millions of rows in the time that a few roll calls take, so this one is far larger. It is an
            estimate.
        samples: Yields the arguments of one `update` for each trial against the class's own `compute`: small,
            awkward data on the CPU. It is given a copy of the metric, whose options it may change. A class
            of our own has none, and computes whole states itself.
        row_states: The states whose batches `compute` joins along dim 0, with one row for each sample.
        item_states: The states that `compute` reads as lists.
        item_bytes: The size of this rank's states other than its row states.
        why_not: Names an option that the algorithm does not cover, if the metric has one.
        shuffle_key: Metrics with the same states are computed together only if this is equal too. Its text
            must be the same on every rank.
        beats_stock: Whether one shard is better than the class's own `compute`, for a metric that holds all
            the data and this many rows. `forward` asks it for every batch, so it must be quick.
        corrects_stock: The class's own `compute` overflows on large data, so no setting selects it.
    """

    options: Mapping[str, tuple[str, ...]]
    compute: Callable[[Peers, SharedStates], Rounds[list[Computed]]]
    break_even_bytes: int
    accelerator_break_even_bytes: int | None = None
    samples: Callable[[Metric, torch.Generator], Iterable[Sequence[object]]] | None = None
    row_states: tuple[str, ...] = ()
    item_states: tuple[str, ...] = ()
    item_bytes: Callable[[Any], int] = lambda metric: 0
    why_not: Callable[[Any], str | None] = lambda metric: None
    shuffle_key: Callable[[Any], Hashable] = lambda metric: None
    beats_stock: Callable[[Metric, int], bool] = lambda metric, rows: True
    corrects_stock: bool = False


@dataclass(frozen=True)
class Rows:
    """One row state. Only `batches` differs between ranks, and it must not be written to."""

    batches: list[Tensor]
    dtype: torch.dtype  # that of all ranks' batches, joined
    row_shape: tuple[int, ...]


@dataclass(frozen=True)
class SharedStates:
    """Metrics that hold the same data, and so share one shuffle."""

    metrics: list[Any]
    states: dict[str, Rows]
    local_rows: int
    total_rows: int
    device: torch.device


@dataclass(frozen=True)
class Computed:
    """What `compute` does in one process: it warns, and then `finish` returns a value or raises an error."""

    finish: Callable[[], Any]
    warnings: Sequence[str] = ()

    def replay(self) -> object:
        """Do the same here. This needs no other rank. Copy the value before handing it to the user."""
        for text in self.warnings:
            rank_zero_warn(text, UserWarning)
        return self.finish()


def is_out_of_memory(error: Exception) -> bool:
    """Such an error belongs to one rank, not to the data. On the CPU, torch raises a plain RuntimeError."""
    has_own_class = isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))
    return has_own_class or "DefaultCPUAllocator" in str(error)


def read_options(cls: type[_Options], metric: Metric, **given: object) -> _Options:
    """Fill a dataclass from the metric's attributes. A field that the metric lacks keeps its default."""
    attributes = {name: getattr(metric, name) for name in cls.__annotations__ if hasattr(metric, name)}
    return cls(**attributes | given)


def stock_name(metric: object, names: Mapping[str, object]) -> str:
    """The name of the torchmetrics class among `names` that the metric is, or derives from."""
    for base in type(metric).__mro__:
        if base.__name__ in names and base.__module__.startswith("torchmetrics."):
            return base.__name__
    raise TypeError(f"{type(metric).__qualname__} cannot be computed in shards. Ask why_not_shardable.")
