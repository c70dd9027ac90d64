"""How an exchange appears to `torch.compile`, to the profiler and in the debug log."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from metricsync.compat.torch_names import is_profiling

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


def run_eagerly(function: Callable[..., _T], *args: object) -> _T:
    """Call a function that communicates outside any compiled graph, and under our profiler label."""
    if torch.compiler.is_compiling():
        return cast(_T, torch.compiler.disable(run_eagerly)(function, *args))
    if is_profiling():
        with torch.profiler.record_function("metricsync::exchange"):
            return function(*args)
    return function(*args)


def log_exchange(what: Callable[[], str], size: int, start: float, details: Callable[[], str] = str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        milliseconds = 1000 * (time.perf_counter() - start)
        logger.debug("Exchanged %s: %d bytes in %.2f ms. %s", what(), size, milliseconds, details())
