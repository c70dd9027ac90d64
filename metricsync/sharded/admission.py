"""Admits a release of torchmetrics, by comparing one shard with the class's own `compute` on samples.

The comparison is made once for each class and set of options. It captures the process's warnings and output
while it runs, so it belongs on the user's thread, where `why_not_shardable` is called.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat.python_names import copy_with
from metricsync.compat.torchmetrics_names import computes as names
from metricsync.sharded.algorithms import form_of
from metricsync.sharded.computing import compute_in_one_shard
from metricsync.sharded.contract import is_out_of_memory
from metricsync.tensors import CPU, no_half_precision_default, result_dtype

_TOLERANCE = 1e-5

_reasons: dict[tuple[str, torch.dtype, str], str | None] = {}
_warned_of: set[type] = set()
_lock = threading.RLock()


def describe_options(metric: Metric) -> str:
    """The class and its options, with any that a newer release has added to the constructor."""
    algorithm, base = form_of(metric)
    added = [name for name in _parameters(base) if name in vars(metric)] if algorithm.samples else []
    options = {name: getattr(metric, name, None) for name in (*algorithm.options[base.__name__], *added)}
    # A function's repr holds its address. Each rank calls its own, as it does after a gather.
    shown = [f"{name}={'<function>' if callable(one) else repr(one)}" for name, one in options.items()]
    return f"{base.__name__}({', '.join(shown)}) {algorithm.shuffle_key(metric)}"


@functools.cache
def _parameters(cls: type[Metric]) -> tuple[str, ...]:
    return tuple(inspect.signature(cls.__init__).parameters)


def why_not_admitted(metric: Metric) -> str | None:
    """Warns, once for each class, if the installed release does not compute what we do."""
    algorithm, base = form_of(metric)
    if algorithm.samples is None:
        return None
    key = describe_options(metric), result_dtype(), names.release()
    if key not in _reasons:
        with _lock:
            difference = _find_difference(metric)
        _reasons[key] = difference and f"torchmetrics {names.release()} computes it in another way"
        if difference and base not in _warned_of:
            _warned_of.add(base)
            warnings.warn(
                f"metricsync's fast path for {base.__name__} does not agree with torchmetrics "
                f"{names.release()}, so the states are gathered and the class's own compute() runs. The "
                f"value is right, but slower. Upgrade metricsync, or report this difference: {difference}",
                stacklevel=2,
            )
    return _reasons[key]


def _find_difference(metric: Metric) -> str | None:
    algorithm, base = form_of(metric)
    assert algorithm.samples is not None
    probe = copy_with(metric, **names.ON_CPU)
    object.__setattr__(probe, "__class__", base)  # so that none of a subclass's code sees the samples
    generator = torch.Generator(CPU).manual_seed(0)
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(io.StringIO()),
        torch.device(CPU),
        no_half_precision_default(),
        torch.autocast("cpu", enabled=False),
    ):
        warnings.simplefilter("always")
        try:
            for arguments in algorithm.samples(probe, generator):
                vars(probe).update({name: [] for name in algorithm.row_states + algorithm.item_states})
                base.update(probe, *arguments)
                if (computed := compute_in_one_shard(probe)) is None:
                    return "its states have an unknown form"
                value, events = _observe(computed.replay, caught)
                expected, expected_events = _observe(functools.partial(base.compute, probe), caught)
                if events != expected_events:
                    return f"{events} in place of {expected_events}"
                if not _are_close(value, expected):
                    return " ".join(f"{value} in place of {expected}".split())[:500]
        except Exception as error:  # a release may have changed any name that we use
            if is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def _are_close(value: object, expected: object) -> bool:
    """`torch.testing.assert_close` does this, but takes most of a second to import what it needs."""
    if isinstance(value, Tensor) and isinstance(expected, Tensor):
        alike = (value.shape, value.dtype) == (expected.shape, expected.dtype)
        return alike and torch.allclose(value, expected, rtol=0, atol=_TOLERANCE, equal_nan=True)
    if isinstance(value, dict) and isinstance(expected, dict):
        return _are_close(list(value.items()), list(expected.items()))
    if isinstance(value, (list, tuple)) and isinstance(expected, type(value)):
        return len(value) == len(expected) and all(map(_are_close, value, expected))
    return type(value) is type(expected) and value == expected


def _observe(compute: Callable[[], Any], caught: list[warnings.WarningMessage]) -> tuple[Any, list[str]]:
    """The value, and the texts of the warnings and of the error."""
    caught.clear()
    value, errors = None, []
    try:
        value = compute()
    except Exception as error:
        errors.append(repr(error))
    return value, [str(one.message) for one in caught if names.is_own_warning(one)] + errors
