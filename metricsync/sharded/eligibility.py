"""Decides which metrics can be computed in shards. Nothing here communicates.

One condition is the parity check, which compares one shard with the class's own `compute` on small samples,
in case the installed torchmetrics computes something else. It runs once for each class and set of options.
It captures the process's warnings and output while it runs, so it belongs on the user's thread.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync import settings
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.python_names import copy_with
from metricsync.sharded.algorithm import Algorithm, is_out_of_memory
from metricsync.sharded.computing import (
    ShardedForm,
    compute_in_one_shard,
    compute_whole,
    device_of,
    find_form,
    form_of,
    items_of,
)
from metricsync.tensors import CPU, no_half_precision_default, result_dtype
from metricsync.wire import copy_value

_TOLERANCE = 1e-5

_float64_by_device = {CPU: True}
_parity_failures: dict[tuple[str, torch.dtype, str], str | None] = {}
_warned_of: set[type] = set()
_lock = threading.RLock()


def why_not_shardable(metric: Metric) -> str | None:
    """Why this rank's metric must be gathered, or None if it can be computed in shards."""
    if (form := find_form(type(metric))) is None:
        return "its class has no sharded form"
    if reason := _why_not_covered(metric, form):
        return reason
    for hook in tm.SYNC_HOOKS:
        if not _class_keeps(metric, form.base, hook):
            return f"its class overrides {hook}"
    # torchmetrics wraps `compute` on each instance, so look at what is beneath the wrappers.
    if "compute" in vars(metric) and inspect.unwrap(metric.compute) != type(metric).compute.__get__(metric):
        return "its compute has been replaced on the instance"
    if reason := _why_not_states(metric, form.algorithm):
        return reason
    return None if has_float64(device := device_of(metric)) else f"the {device.type} device lacks float64"


def try_out(metric: Metric) -> None:
    """Run the parity check now, unless it has run already. It captures warnings and output."""
    if form := find_form(type(metric)):
        _why_not_covered(metric, form)


def describe_compute(metric: Metric) -> str:
    """The class and the options of a shardable metric. Ranks may shard only if theirs are equal."""
    return f"{_describe_options(metric)} of torchmetrics {tm.release()}"


def state_bytes(metric: Metric) -> int:
    """The size of this rank's states, for a shardable metric."""
    algorithm = form_of(metric).algorithm
    rows = sum(batch.nbytes for name in algorithm.row_states for batch in items_of(metric, name))
    return int(rows + algorithm.item_bytes(metric))


def break_even_bytes(metric: Metric) -> int:
    """The sum of all ranks' `state_bytes` above which sharding this metric is faster than gathering it."""
    algorithm = form_of(metric).algorithm
    if device_of(metric).type != "cpu" and algorithm.accelerator_break_even_bytes is not None:
        return algorithm.accelerator_break_even_bytes
    return algorithm.break_even_bytes


def corrected_compute(metric: Metric) -> Callable[[], object] | None:
    """What to call in place of the class's `compute` on whole states, if one shard may be better.

    This reads no state or option, so the metric's constructor may still be running.
    """
    form = find_form(type(metric))
    if form is None or form.algorithm.samples is None or not _class_keeps(metric, form.base, "compute"):
        return None
    method = inspect.unwrap(metric.compute)
    if getattr(method, "__func__", None) is not type(metric).compute:
        return None
    return functools.partial(_compute_alone, metric, form)


def _compute_alone(metric: Metric, form: ShardedForm) -> object:
    algorithm = form.algorithm
    if torch.compiler.is_compiling():
        if algorithm.corrects_stock:
            return torch.compiler.disable(_compute_alone)(metric, form)
    elif _is_worth_a_shard(metric, algorithm) and not _why_not_covered(metric, form):
        if has_float64(device := device_of(metric)):
            return compute_whole(metric)
        if algorithm.corrects_stock and device.type != "meta":
            on_host = {name: copy_value(getattr(metric, name), CPU) for name in algorithm.row_states}
            return copy_value(compute_whole(copy_with(metric, **on_host)), device)
    return type(metric).compute(metric)


def _is_worth_a_shard(metric: Metric, algorithm: Algorithm) -> bool:
    if _why_not_states(metric, algorithm):
        return False
    above = settings.current.shard_above
    if above is not None and not algorithm.corrects_stock:
        return state_bytes(metric) > above
    batches = items_of(metric, algorithm.row_states[0]) if algorithm.row_states else []
    return algorithm.beats_stock(metric, sum(batch.shape[0] if batch.ndim else 1 for batch in batches))


def _why_not_covered(metric: Metric, form: ShardedForm) -> str | None:
    """What about the class or its options rules out even a single shard."""
    for hook in ("compute", tm.SCORE_QUERY):
        if not _class_keeps(metric, form.base, hook):
            return f"its class overrides {hook}"
    if tm.SCORE_QUERY in vars(metric):
        return f"its {tm.SCORE_QUERY} has been replaced on the instance"
    return form.algorithm.why_not(metric) or _check_parity(metric)


def _class_keeps(metric: Metric, base: type, hook: str) -> bool:
    """Whether the method is the library's own: neither overridden by a subclass, nor patched on the base."""
    method = getattr(type(metric), hook, None)
    if method is not getattr(base, hook, None):
        return False
    if method is None or hook == "sync_context":  # torchmetrics decorates that one itself
        return True
    is_library_code = getattr(method, "__module__", "").startswith(("torchmetrics.", "metricsync."))
    return is_library_code and not hasattr(method, "__wrapped__")


def _why_not_states(metric: Metric, algorithm: Algorithm) -> str | None:
    for name in algorithm.item_states:
        if type(getattr(metric, name, None)) is not list:
            return f"state {name!r} is not a list"
    for name in algorithm.row_states:
        row_shapes = set()
        for batch in items_of(metric, name):
            if type(batch) is not Tensor:
                return f"state {name!r} is not made of plain tensors"
            if batch.layout is not torch.strided or batch.is_nested or batch.is_quantized:
                return f"state {name!r} holds a sparse, nested or quantized tensor"
            row_shapes.add(batch.shape[1:])
        if len(row_shapes) > 1:
            return f"the batches of state {name!r} differ in shape"
    return None


def has_float64(device: torch.device) -> bool:
    """Whether the device holds float64 numbers. Some refuse to allocate them, and others to add them."""
    if device not in _float64_by_device:
        try:
            _float64_by_device[device] = not torch.ones(1, dtype=torch.float64, device=device).add_(1).is_meta
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):  # which says nothing of the next time
                return False
            _float64_by_device[device] = False
    return _float64_by_device[device]


def _describe_options(metric: Metric) -> str:
    """The class and its options, with any that a newer release has added to the constructor."""
    algorithm, base = form_of(metric)
    added = [name for name in _parameters(base) if name in vars(metric)] if algorithm.samples else []
    options = {name: getattr(metric, name, None) for name in (*algorithm.options[base.__name__], *added)}
    # A function's repr holds its address. Each rank calls its own, as it does after a gather.
    shown = [f"{name}={'<function>' if callable(value) else repr(value)}" for name, value in options.items()]
    return f"{base.__name__}({', '.join(shown)}) {algorithm.shuffle_key(metric)}"


@functools.cache
def _parameters(cls: type[Metric]) -> tuple[str, ...]:
    return tuple(inspect.signature(cls.__init__).parameters)


def _check_parity(metric: Metric) -> str | None:
    """Warns, once for each class, if the installed release does not compute what we do."""
    algorithm, base = form_of(metric)
    if algorithm.samples is None:
        return None
    key = _describe_options(metric), result_dtype(), tm.release()
    if key not in _parity_failures:
        with _lock:
            difference = _find_difference(metric)
        _parity_failures[key] = difference and f"torchmetrics {tm.release()} computes it in another way"
        if difference and base not in _warned_of:
            _warned_of.add(base)
            warnings.warn(
                f"metricsync's fast path for {base.__name__} does not agree with torchmetrics "
                f"{tm.release()}, so the states are gathered and the class's own compute() runs. The "
                f"value is right, but slower. Upgrade metricsync, or report this difference: {difference}",
                stacklevel=2,
            )
    return _parity_failures[key]


def _find_difference(metric: Metric) -> str | None:
    algorithm, base = form_of(metric)
    assert algorithm.samples is not None
    probe = copy_with(metric, **tm.ON_CPU)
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


def _observe(
    compute: Callable[[], object], caught: list[warnings.WarningMessage]
) -> tuple[object, list[str]]:
    """The value, and the texts of the warnings and of the error."""
    caught.clear()
    value, errors = None, []
    try:
        value = compute()
    except Exception as error:
        errors.append(repr(error))
    return value, [str(warning.message) for warning in caught if tm.is_own_warning(warning)] + errors
