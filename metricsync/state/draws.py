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
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from metricsync.tensors import CPU


class _DrawingFrom(TorchFunctionMode):
    """On this thread, the draws that torchmetrics makes take their values from the given CPU generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (torch.randperm, torch.poisson, torch.multinomial) or "generator" in kwargs:
            return result
        if func is torch.randperm:
            return result.copy_(torch.randperm(len(result), generator=self._generator, device=CPU))
        weights, *others = args
        return result.copy_(func(weights.cpu(), *others, **kwargs, generator=self._generator))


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
    return _DrawingFrom(torch.Generator().set_state(generator_state.clone()))


def independent_draws(metric: Metric) -> contextlib.AbstractContextManager[object]:
    """Draw differently from the other ranks that the metric syncs with. The first keeps stock's draws."""
    syncs = metric.sync_on_compute and dist.is_initialized() and metric.distributed_available_fn()
    if not syncs or (rank := dist.get_rank(metric.process_group)) <= 0:
        return contextlib.nullcontext()
    # Seeded from the generator that is about to advance, so each batch differs and a seeded run repeats.
    device = torch.get_default_device()
    state = torch.get_rng_state() if device == CPU else torch.get_device_module(device).get_rng_state(device)
    seed = hashlib.blake2b(state.numpy().tobytes() + str(rank).encode(), digest_size=8).digest()
    return _DrawingFrom(torch.Generator().manual_seed(int.from_bytes(seed, "little")))
