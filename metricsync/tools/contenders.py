"""The ways to sync a workload. Each returns a function that syncs once and gives each metric's states."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics import Metric, MetricCollection

import metricsync
from metricsync.tools.workloads import State, Workload

Sync = Callable[[], list[dict[str, Any]]]


class _Holder(Metric):
    """Computes nothing, so that only the sync is timed."""

    def __init__(self, states: dict[str, State]) -> None:
        super().__init__(compute_with_cache=False)
        for name, (reduction, value) in states.items():
            self.add_state(name, [] if isinstance(value, list) else torch.zeros_like(value), reduction)
        self.update(states)

    def update(self, states: dict[str, State]) -> None:
        for name, state in states.items():
            setattr(self, name, state.value)

    def compute(self) -> None:
        vars(self)["merged"] = self.metric_state


def _torchmetrics(workload: Workload, ours: bool) -> Sync:
    holders = [_Holder(states) for states in workload]
    collection = MetricCollection(
        {f"m{index}": one for index, one in enumerate(holders)}, compute_groups=False
    )
    if ours:
        metricsync.wrap(collection)

    def sync() -> list[dict[str, Any]]:
        collection.compute()
        return [vars(holder)["merged"] for holder in holders]

    return sync


def _combine(reduction: str | None, values: list[Any]) -> Any:
    if reduction == "sum":
        return torch.stack([value.to(values[0].device) for value in values]).sum(0)
    items = [item.to(values[0][0].device) for value in values for item in value]
    return torch.cat(items) if reduction == "cat" else items


def _ready(state: State) -> Any:
    return [torch.cat(state.value)] if state.reduction == "cat" else state.value


def _gather_object(workload: Workload) -> Sync:
    def sync() -> list[dict[str, Any]]:
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(
            everyone, [{name: _ready(s) for name, s in states.items()} for states in workload]
        )
        return [
            {
                name: _combine(state.reduction, [copy[name] for copy in copies])
                for name, state in states.items()
            }
            for states, copies in zip(workload, zip(*everyone))
        ]

    return sync


def _ignite(workload: Workload) -> Sync:
    from ignite.distributed import all_reduce

    return lambda: [{name: all_reduce(s.value.clone()) for name, s in states.items()} for states in workload]


def _torcheval(workload: Workload) -> Sync:
    from metricsync.compat.torcheval_names import sync_with_torcheval

    return sync_with_torcheval(workload, _ready, _combine)


def contenders(workload: Workload, against: str) -> dict[str, Sync]:
    """Peers are timed only on request, because some of them unpickle what other ranks send."""
    found = {"metricsync": _torchmetrics(workload, ours=True)}
    if against != "nothing":
        found["stock"] = _torchmetrics(workload, ours=False)
    if against == "peers":
        found["all_gather_object"] = _gather_object(workload)
        if importlib.util.find_spec("torcheval"):
            found["torcheval"] = _torcheval(workload)
        only_sums = all(state.reduction == "sum" for states in workload for state in states.values())
        if only_sums and importlib.util.find_spec("ignite"):
            found["ignite"] = _ignite(workload)
    return found
