"""Random draws that must be equal on every rank, and those that must differ.

KID and Inception Score shuffle the merged rows in `compute`, so all ranks need the same draws. `BootStrapper`
resamples a rank's own rows in `update`, so ranks that share a seed would resample alike, and their errors
would add up instead of averaging out.

In both cases the process's generator advances exactly as on stock, and only the result is replaced. The rest
of the program therefore draws what it would have drawn.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from metricsync.tensors import CPU


class _DrawingFrom(TorchFunctionMode):
    """On this thread, the draws that `_replaces` picks take their values from the given CPU generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def _replaces(self, func: object, args: Sequence[Tensor]) -> bool:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        kwargs = kwargs or {}
        is_replaced = "generator" not in kwargs and self._replaces(func, args)
        result = func(*args, **kwargs)
        if not is_replaced:
            return result
        if func is torch.randperm:
            return result.copy_(torch.randperm(len(result), generator=self._generator, device=CPU))
        weights, *others = args
        return result.copy_(func(weights.cpu(), *others, **kwargs, generator=self._generator))


class _SharedShuffles(_DrawingFrom):
    """Replaces the shuffles in a `compute`, unless that seeds the process's generator itself.

    Example: a subclass that calls `torch.manual_seed(0)` and then `super().compute()` keeps its own shuffles.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__(generator)
        self._seed, self._start = torch.initial_seed(), torch.get_rng_state()
        self._has_seeded = False

    def _replaces(self, func: object, args: Sequence[Tensor]) -> bool:
        if func is not torch.randperm:
            return False
        # Seen from a background thread, a new seed is more likely to be the training loop's.
        if not self._has_seeded and threading.current_thread() is threading.main_thread():
            self._has_seeded = torch.initial_seed() != self._seed or self._is_back_at_its_seed()
        return not self._has_seeded

    def _is_back_at_its_seed(self) -> bool:
        state, fresh = torch.get_rng_state(), torch.Generator().manual_seed(self._seed).get_state()
        return state.equal(fresh) and not state.equal(self._start)


class _IndependentResamples(_DrawingFrom):
    """Replaces `BootStrapper`'s draws, which give each row a weight of one, and not those of its members."""

    def _replaces(self, func: object, args: Sequence[Tensor]) -> bool:
        return func in (torch.poisson, torch.multinomial) and bool(args) and bool((args[0] == 1).all())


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


def independent_draws(metric: Metric) -> contextlib.AbstractContextManager[object]:
    """Draw differently from the other ranks that the metric syncs with. The first keeps stock's draws."""
    syncs = metric.sync_on_compute and dist.is_initialized() and metric.distributed_available_fn()
    if not syncs or (rank := dist.get_rank(metric.process_group)) <= 0:
        return contextlib.nullcontext()
    # Seeded from the generator that is about to advance, so each batch differs and a seeded run repeats.
    device = torch.get_default_device()
    state = torch.get_rng_state() if device == CPU else torch.get_device_module(device).get_rng_state(device)
    seed = hashlib.blake2b(state.numpy().tobytes() + str(rank).encode(), digest_size=8).digest()
    return _IndependentResamples(torch.Generator().manual_seed(int.from_bytes(seed, "little")))
