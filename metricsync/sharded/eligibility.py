"""Which metrics can be computed in shards. Nothing here communicates, or waits for an accelerator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync import settings
from metricsync.compat.python_names import copy_with
from metricsync.compat.torchmetrics_names import computes as names
from metricsync.sharded.admission import describe_options, why_not_admitted
from metricsync.sharded.algorithms import ShardedForm, device_of, find_form, form_of, items_of
from metricsync.sharded.computing import compute_whole
from metricsync.sharded.contract import Algorithm, is_out_of_memory
from metricsync.tensors import CPU
from metricsync.wire import copy_value

_float64_by_device = {CPU: True}


def why_not_shardable(metric: Metric) -> str | None:
    """Why this rank's metric must be gathered, or None if it can be computed in shards."""
    if (form := find_form(type(metric))) is None:
        return "its class has no sharded form"
    if reason := _why_not_covered(metric, form):
        return reason
    for hook in names.SYNC_HOOKS:
        if not _class_keeps(metric, form.base, hook):
            return f"its class overrides {hook}"
    # torchmetrics wraps `compute` on each instance, so look at what is beneath the wrappers.
    if "compute" in vars(metric) and inspect.unwrap(metric.compute) != type(metric).compute.__get__(metric):
        return "its compute has been replaced on the instance"
    if reason := _why_not_states(metric, form.algorithm):
        return reason
    return None if has_float64(device := device_of(metric)) else f"the {device.type} device lacks float64"


def try_out(metric: Metric) -> None:
    """Compare the class with our algorithm now, if that is still to do. It captures warnings and output."""
    if form := find_form(type(metric)):
        _why_not_covered(metric, form)


def describe_compute(metric: Metric) -> str:
    """The class and the options of a shardable metric. Ranks may shard only if theirs are equal."""
    return f"{describe_options(metric)} of torchmetrics {names.release()}"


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


def corrected_compute(metric: Metric) -> Callable[[], Any] | None:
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


def _compute_alone(metric: Metric, form: ShardedForm) -> Any:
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
    for hook in ("compute", names.SCORE_QUERY):
        if not _class_keeps(metric, form.base, hook):
            return f"its class overrides {hook}"
    if names.SCORE_QUERY in vars(metric):
        return f"its {names.SCORE_QUERY} has been replaced on the instance"
    return form.algorithm.why_not(metric) or why_not_admitted(metric)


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
