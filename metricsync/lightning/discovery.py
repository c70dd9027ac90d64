"""Finds a Trainer's metrics wherever they are kept, binds them, and gives them its group."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from metricsync.adapter import bound_of, metrics_computed_with, wrap
from metricsync.adapter.bound import live_bound_metrics
from metricsync.compat.lightning_names import Trainer
from metricsync.search import find_metrics

_handled: Any = WeakIdKeyDictionary()  # a set, of metrics and collections
_groups_given: Any = WeakIdKeyDictionary()  # by metric, to tell them from groups that the user gave


def data_parallel_group(trainer: Trainer) -> ProcessGroup | None:
    """The ranks across which the data differs, or None if that is all of them."""
    mesh = getattr(trainer.strategy, "device_mesh", None)  # that of ModelParallelStrategy
    if mesh is None or "data_parallel" not in (mesh.mesh_dim_names or ()):
        return None
    group: ProcessGroup = mesh.get_group("data_parallel")
    return group if group.size() < trainer.world_size else None


def give_group(group: ProcessGroup | None, metric: nn.Module) -> None:
    """Make a bound metric sync on the group, unless it has one of its own."""
    if not (isinstance(metric, Metric) and bound_of(metric)):
        return
    if metric.process_group is None or metric.process_group is _groups_given.get(metric):
        metric.process_group = _groups_given[metric] = group


def holders_of(trainer: Trainer) -> dict[str, Any]:
    """Everything that may hold metrics, under names that are equal on all ranks and from run to run."""
    holders, counts = {"": trainer.lightning_module}, Counter[str]()
    for holder in (trainer.datamodule, *trainer.callbacks):
        if holder is not None:
            name = type(holder).__name__
            holders[f"{name}[{counts[name]}]" if counts[name] else name] = holder
            counts[name] += 1
    return holders


def bind_new_metrics(trainer: Trainer) -> None:
    """Bind the metrics that are no submodules, and name each after the place where it is kept.

    So ranks may create them in any order, and on any line.
    """
    found = [one for one in find_metrics(holders_of(trainer)) if not (one.is_inner or one.module in _handled)]
    submodules = set(map(id, trainer.lightning_module.modules())) if found else set()
    for path, module, _ in found:
        _handled[module] = True
        members = metrics_computed_with(module)
        if not any(one.identity.origin.name or id(one.metric) in submodules for one in members):
            wrap(module, name=f"{type(trainer.lightning_module).__name__}:{path}")
    if (group := data_parallel_group(trainer)) is not None or _groups_given:
        for bound in live_bound_metrics():  # those out of the search's sight too
            give_group(group, bound.metric)
