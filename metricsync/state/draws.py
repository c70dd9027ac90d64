"""Random draws that must be equal on every rank, and those that must differ.

KID and Inception Score shuffle the merged rows in `compute`, so all ranks need the same draws.

`BootStrapper` resamples a rank's own rows in `update`, once for each of its replicas. Ranks that share a seed
would resample alike, and their errors would add up instead of averaging out. Only an exchange shows whether a
seed was shared. If it was, each rank sends its replicas again in an order of its own; and if not, the value
is stock's. Replicas that do not travel in one exchange cannot change places there, so `update` hands them
their draws in that order from the start.

In both cases the process's generator advances exactly as on stock, so the rest of the program draws what it
would have drawn.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric
from torchmetrics.wrappers import BootStrapper

from metricsync.tensors import CPU

_T = TypeVar("_T")


class _SharedShuffles(TorchFunctionMode):
    """On this thread, shuffles come from the given CPU generator, unless the code seeds torch itself.

    Example: a subclass that calls `torch.manual_seed(0)` and then `super().compute()` keeps its own shuffles.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._seed, self._start = torch.initial_seed(), torch.get_rng_state()
        self._has_seeded = False

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        kwargs = kwargs or {}
        is_replaced = func is torch.randperm and "generator" not in kwargs and not self._seeds_itself()
        result = func(*args, **kwargs)
        if is_replaced:
            result.copy_(torch.randperm(len(result), generator=self._generator, device=CPU))
        return result

    def _seeds_itself(self) -> bool:
        # Seen from a background thread, a new seed is more likely to be the training loop's.
        if not self._has_seeded and threading.current_thread() is threading.main_thread():
            self._has_seeded = torch.initial_seed() != self._seed or self._is_back_at_its_seed()
        return self._has_seeded

    def _is_back_at_its_seed(self) -> bool:
        state, fresh = torch.get_rng_state(), torch.Generator().manual_seed(self._seed).get_state()
        return state.equal(fresh) and not state.equal(self._start)


def draws_in_compute(metric: Metric) -> bool:
    """True of KID, Inception Score and their subclasses, and of a `ByKey` that holds one."""
    return _is_shuffling_class(type(metric)) or vars(metric).get("holds_shuffling_metric", False)


@functools.cache
def _is_shuffling_class(cls: type) -> bool:
    # By name, because these classes are exported only with an optional package.
    built_in = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("torchmetrics.")}
    return bool(built_in & {"KernelInceptionDistance", "InceptionScore"})


def shared_draws(generator_state: Tensor | None) -> contextlib.AbstractContextManager[object]:
    """Draw as a process would whose `torch.get_rng_state()` is this. None leaves the draws alone."""
    if generator_state is None:
        return contextlib.nullcontext()
    return _SharedShuffles(torch.Generator().set_state(generator_state.clone()))


class Replica(NamedTuple):
    """Says of a metric that it is in one of a BootStrapper's replicas."""

    siblings: tuple[int, int]  # equal for the same metric in all the replicas of one BootStrapper
    replicas: int  # how many there are
    position: int  # of its replica
    source: int  # the position of the replica that is sent in its place, if ranks share a seed
    seed: int  # the process's, at the first update since the last reset


def shuffle_replicas(items: Sequence[_T], replicas: Sequence[Replica | None]) -> list[_T]:
    """Replace each replica's item by that of its source, if all its siblings are here too."""
    by_position: dict[tuple[int, int], dict[int, _T]] = {}
    for item, replica in zip(items, replicas):
        if replica:
            by_position.setdefault(replica.siblings, {})[replica.position] = item
    return [
        by_position[replica.siblings][replica.source]
        if replica and len(by_position[replica.siblings]) == replica.replicas
        else item
        for item, replica in zip(items, replicas)
    ]


def order_of_replicas(bootstrap: BootStrapper, synced: Metric) -> list[int]:
    """This rank's order of the replicas, by its index in the group of `synced`. The first keeps stock's.

    The orders are random, because regular ones, such as rotations, would make the ranks' errors cancel.
    """
    syncs = synced.sync_on_compute and dist.is_initialized() and synced.distributed_available_fn()
    count = len(bootstrap.metrics)
    if not syncs or (rank := dist.get_rank(synced.process_group)) <= 0:
        return list(range(count))
    return torch.randperm(count, generator=torch.Generator().manual_seed(rank), device=CPU).tolist()


def reorder_replicas(bootstrap: BootStrapper, order: Sequence[int], undo: contextlib.ExitStack) -> None:
    """Have `update` see the replicas in this order. An attribute hides the submodule of the same name."""
    replicas = list(bootstrap.metrics)
    vars(bootstrap)["metrics"] = [replicas[position] for position in order]
    undo.callback(vars(bootstrap).pop, "metrics")
