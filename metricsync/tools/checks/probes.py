"""Watches what a sync asks of torch, and makes its allocations fail. These work on any kind of device."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metricsync.compat.torch_names import ALL_GATHER_NAME

SIMULATED_FAILURE = "out of memory, as simulated by the check"


@dataclasses.dataclass
class Collective:
    is_all_to_all: bool
    work: dist.Work
    overlaps: bool  # whether the one before it was still running when it started


@contextlib.contextmanager
def recorded_collectives(delay: float = 0) -> Iterator[list[Collective]]:
    """The all-gathers and all-to-alls that the block starts. Each is first held back for `delay` seconds."""
    collectives: list[Collective] = []

    def record(name: str) -> contextlib.AbstractContextManager[object]:
        start = getattr(dist, name)

        def recording(*args: Any, **kwargs: Any) -> dist.Work:
            overlaps = bool(collectives) and not collectives[-1].work.is_completed()
            time.sleep(delay)
            collectives.append(Collective(name != ALL_GATHER_NAME, start(*args, **kwargs), overlaps))
            return collectives[-1].work

        return mock.patch.object(dist, name, recording)

    with record(ALL_GATHER_NAME), record("all_to_all_single"):
        yield collectives


class CopyCounter(TorchFunctionMode):
    """Counts the calls that take data from the host to a device or back, by where it goes."""

    def __init__(self) -> None:
        self.copies: collections.Counter[str] = collections.Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = [value for value in args if isinstance(value, Tensor) and value.numel()]
        if func in (Tensor.item, Tensor.tolist):
            self.copies["host"] += any(not source.is_cpu for source in sources)
        elif isinstance(result, Tensor) and any(source.is_cpu != result.is_cpu for source in sources):
            self.copies["host" if result.is_cpu else "device"] += 1
        return result


class AllocationLimit(TorchFunctionMode):
    """Fails each `torch.empty` of more than `most_bytes` on an accelerator. The device is never filled."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.empty and not result.is_cpu and result.nbytes > self._most_bytes:
            raise torch.cuda.OutOfMemoryError(SIMULATED_FAILURE)  # the class of every kind of device
        return result
