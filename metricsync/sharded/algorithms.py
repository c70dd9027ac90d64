"""Finds a metric's algorithm, and reads the states that it names."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.sharded import calibration, curves, detection, kendall, retrieval, spearman
from metricsync.sharded.contract import Algorithm
from metricsync.tensors import CPU

# By name, because some classes need optional packages, and some are missing from older releases.
_ALGORITHMS = {
    name: module.ALGORITHM
    for module in (calibration, curves, detection, kendall, retrieval, spearman)
    for name in module.ALGORITHM.options
}


class ShardedForm(NamedTuple):
    """An algorithm, and the class whose `compute` it stands in for."""

    algorithm: Algorithm
    base: type[Metric]


@functools.lru_cache(maxsize=1024)
def find_form(cls: type) -> ShardedForm | None:
    """A class of our own names its algorithm in the attribute `sharded_algorithm`."""
    for base in cls.__mro__:
        if isinstance(own := vars(base).get("sharded_algorithm"), Algorithm):
            return ShardedForm(own, base)
        if base.__name__ in _ALGORITHMS and base.__module__.startswith("torchmetrics."):
            return ShardedForm(_ALGORITHMS[base.__name__], base)
    return None


def form_of(metric: Metric) -> ShardedForm:
    if (form := find_form(type(metric))) is None:
        raise TypeError(f"{type(metric).__qualname__} cannot be computed in shards. Ask why_not_shardable.")
    return form


def items_of(metric: Metric, name: str) -> list[Any]:
    """A state as a list. After a sync, a 'cat' state is one tensor."""
    state = getattr(metric, name, None)
    return state if type(state) is list else [state]


def device_of(metric: Metric) -> torch.device:
    """Where the metric's states are or, on an idle rank, would be."""
    algorithm = form_of(metric).algorithm
    for name in algorithm.row_states + algorithm.item_states:
        if (items := items_of(metric, name)) and isinstance(items[0], Tensor):
            return items[0].device
    return CPU if metric.compute_on_cpu else metric.device
