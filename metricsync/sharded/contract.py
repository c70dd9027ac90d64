"""What a family of metrics provides, what it is given, and what it returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import rank_zero_warn

from metricsync.sharded.peers import Peers
from metricsync.wire import copy_value


@dataclass(frozen=True)
class Family:
    """Metrics that are sharded in the same way. The functions take instances of its classes.

    Attributes:
        options: For each torchmetrics class, by name, the attributes that affect its value.
        break_even_bytes: The size of all ranks' states above which sharding beats gathering, as measured.
        row_states: The states whose batches `compute` joins along dim 0, with one row for each sample.
        item_states: The states that `compute` reads as lists.
        compute: Runs on every rank at once, and returns an outcome for each of the job's metrics.
        why_not: Names an option that the family does not cover, if the metric has one.
        shuffle_key: Metrics with the same states share a job only if this is equal too.
    """

    options: Mapping[str, tuple[str, ...]]
    compute: Callable[[Peers, Job], list[Outcome]]
    break_even_bytes: int
    row_states: tuple[str, ...] = ()
    item_states: tuple[str, ...] = ()
    why_not: Callable[[Any], str | None] = lambda metric: None
    shuffle_key: Callable[[Any], Hashable] = lambda metric: None


@dataclass(frozen=True)
class Rows:
    """One row state. Only `batches` differs between ranks, and it must not be written to."""

    batches: list[Tensor]
    dtype: torch.dtype  # that of all ranks' batches, joined
    row_shape: tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """Metrics that hold the same data, and so share one shuffle."""

    metrics: list[Any]
    states: dict[str, Rows]
    local_rows: int
    total_rows: int
    device: torch.device


class NeedsWholeState(Exception):
    """Raised on every rank at once, for data on which only the class's own `compute` is sure to be right."""


def require_everywhere(peers: Peers, holds_here: bool, otherwise: str) -> None:
    """Give the job up, on every rank, unless the condition holds on all of them."""
    if not all(peers.all_gather(holds_here)):
        raise NeedsWholeState(otherwise)


@dataclass(frozen=True)
class Outcome:
    """What `compute` does in one process: it warns, and then returns a value or raises an error."""

    value: Any = None
    warnings: tuple[Warning, ...] = ()
    error: Exception | None = None

    def replay(self) -> Any:
        """Do the same here. This needs no other rank, and each call returns a value of its own."""
        for warning in self.warnings:
            rank_zero_warn(warning)
        if self.error is not None:
            raise self.error.with_traceback(None)
        return copy_value(self.value, None)


def record(compute: Callable[[], Any]) -> Outcome:
    """The outcome of code that every rank runs on the same data."""
    value, failure = None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = compute()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failure = error.with_traceback(None)  # its frames hold the data
    return Outcome(value, tuple(one.message for one in caught if isinstance(one.message, Warning)), failure)


def is_out_of_memory(error: Exception) -> bool:
    """Such an error belongs to one rank, not to the data. On the CPU, torch raises a plain RuntimeError."""
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or "DefaultCPUAllocator" in str(
        error
    )


def stock_class(metric: object, names: Mapping[str, object]) -> type | None:
    """The torchmetrics class among `names` that the metric is, or derives from."""
    # By name, because MeanAveragePrecision can be imported only with optional packages.
    for base in type(metric).__mro__:
        if base.__name__ in names and base.__module__.startswith("torchmetrics."):
            return base
    return None


def stock_name(metric: object, names: Mapping[str, object]) -> str:
    base = stock_class(metric, names)
    if base is None:
        raise TypeError(f"{type(metric).__qualname__} cannot be computed in shards. Ask why_not_shardable.")
    return base.__name__
