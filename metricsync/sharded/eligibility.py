"""Which metrics can be computed in shards. Nothing here communicates."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat.torchmetrics_names import computes as names
from metricsync.sharded import curves, detection, retrieval, spearman
from metricsync.sharded.contract import Family, stock_class, stock_name
from metricsync.tensors import CPU

_FAMILIES = {
    name: family
    for family in (curves.FAMILY, retrieval.FAMILY, spearman.FAMILY, detection.FAMILY)
    for name in family.options
}
# These lack float64, or compile anew for each shape.
_UNFIT_DEVICES = ("meta", "mps", "xla")


def family_of(metric: Metric) -> Family:
    return _FAMILIES[stock_name(metric, _FAMILIES)]


def why_not_shardable(metric: Metric) -> str | None:
    """Why this rank's metric must be gathered, or None if it can be computed in shards."""
    base = stock_class(metric, _FAMILIES)
    if base is None:
        return "its class has no sharded form"
    if names.release() not in names.CHECKED_RELEASES:
        return f"the code of torchmetrics {names.release()} has not been checked"
    for hook in names.HOOKS:
        if not _class_keeps(metric, base, hook):
            return f"its class overrides {hook}"
    for hook in ("compute", names.SCORE_QUERY):
        if not _instance_keeps(metric, hook):
            return f"its {hook} has been replaced on the instance"
    family = _FAMILIES[base.__name__]
    return family.why_not(metric) or _why_not_states(metric, family)


def describe_job(metric: Metric) -> str:
    """The class and the options of a shardable metric. Ranks may shard only if theirs are equal."""
    name = stock_name(metric, _FAMILIES)
    options = {option: getattr(metric, option) for option in _FAMILIES[name].options[name]}
    # A function's repr holds its address. Each rank calls its own, as it does after a gather.
    shown = [
        f"{option}={'<function>' if callable(value) else repr(value)}" for option, value in options.items()
    ]
    return f"{name}({', '.join(shown)}) of torchmetrics {names.release()}"


def state_bytes(metric: Metric) -> int:
    """The size of this rank's states, for a shardable metric."""
    family = family_of(metric)
    return sum(
        item.nbytes for name in family.row_states + family.item_states for item in getattr(metric, name)
    )


def break_even_bytes(metric: Metric) -> int:
    """The sum of all ranks' `state_bytes` above which sharding this metric is faster than gathering it."""
    return family_of(metric).break_even_bytes


def corrected_compute(metric: Metric) -> Callable[[], Any] | None:
    """What to call in place of the class's `compute` once states are gathered, if that one is inexact."""
    base = stock_class(metric, spearman.FAMILY.options)
    if base is None or not _class_keeps(metric, base, "compute") or not _instance_keeps(metric, "compute"):
        return None
    return functools.partial(spearman.compute_whole, metric)


def device_of(metric: Metric) -> torch.device:
    """Where the metric's states are or, on an idle rank, would be."""
    family = family_of(metric)
    for name in family.row_states + family.item_states:
        if items := getattr(metric, name):
            return torch.device(items[0].device)
    return CPU if metric.compute_on_cpu else metric.device


def _class_keeps(metric: Metric, base: type, hook: str) -> bool:
    """Whether the method is torchmetrics' own: neither overridden by a subclass, nor patched on the base."""
    method = getattr(type(metric), hook, None)
    if method is not getattr(base, hook, None):
        return False
    if method is None or hook == "sync_context":  # torchmetrics decorates that one itself
        return True
    return getattr(method, "__module__", "").startswith("torchmetrics.") and not hasattr(
        method, "__wrapped__"
    )


def _instance_keeps(metric: Metric, hook: str) -> bool:
    """torchmetrics wraps `compute` on each instance, so look at what is beneath the wrappers."""
    if hook not in vars(metric):
        return True
    method = inspect.unwrap(vars(metric)[hook])
    is_bound_here = getattr(method, "__self__", None) is metric
    return is_bound_here and method.__func__ is getattr(type(metric), hook, None)


def _why_not_states(metric: Metric, family: Family) -> str | None:
    for name in family.row_states + family.item_states:
        items = getattr(metric, name, None)
        if type(items) is not list or any(type(item) is not Tensor for item in items):
            return f"state {name!r} is not a list of plain tensors"
        if any(item.requires_grad for item in items):
            return f"state {name!r} requires grad"
        if any(item.layout is not torch.strided or item.is_nested or item.is_quantized for item in items):
            return f"state {name!r} holds a sparse, nested or quantized tensor"
        if name in family.row_states and len({item.shape[1:] for item in items}) > 1:
            return f"the batches of state {name!r} differ in shape"
    if (device := device_of(metric)).type in _UNFIT_DEVICES:
        return f"its states are on the {device.type} device"
    return None
