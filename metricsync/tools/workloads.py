"""The states that the benchmark syncs: one rank's share of some common evaluations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class State(NamedTuple):
    reduction: str | None
    value: Any


Workload = list[dict[str, State]]  # each metric's states


def _scalar(rank: int, scale: float) -> Workload:
    return [{"total": State("sum", torch.full((max(1, round(scale)),), rank + 1.0).squeeze())}]


def _collection(rank: int, scale: float) -> Workload:
    return [
        {name: State("sum", torch.randint(1000, (10,))) for name in ("tp", "fp", "tn", "fn")}
        for _ in range(max(1, round(20 * scale)))
    ]


def _roc(rank: int, scale: float) -> Workload:
    samples = max(1, round((970_000 + 20_000 * (rank % 4)) * scale))
    columns = {"preds": torch.rand(samples), "target": torch.randint(2, (samples,))}
    return [
        {
            name: State("cat", [part.clone() for part in column.split(4096)])
            for name, column in columns.items()
        }
    ]


def _detection(rank: int, scale: float) -> Workload:
    found = torch.randint(1, 101, (max(1, round(100 * scale)),)).tolist()
    return [
        {
            "boxes": State(None, [torch.rand(count, 4) for count in found]),
            "scores": State(None, [torch.rand(count) for count in found]),
            "labels": State(None, [torch.randint(80, (count,)) for count in found]),
        }
    ]


def _matrix(rank: int, scale: float) -> Workload:
    classes, samples = max(2, round(1000 * scale**0.5)), max(1, round(250_000 * scale))
    truth, noise = torch.randint(classes, (2, samples))
    cells = truth * classes + torch.where(torch.rand(samples) < 0.8, truth, noise)
    return [{"confmat": State("sum", cells.bincount(minlength=classes**2).view(classes, classes))}]


def _dense_floats(rank: int, scale: float) -> Workload:
    return [{"moments": State("sum", torch.rand(max(1, round(1_000_000 * scale))))}]


WORKLOADS: dict[str, Callable[[int, float], Workload]] = {
    "scalar": _scalar,
    "collection": _collection,
    "roc": _roc,
    "detection": _detection,
    "matrix": _matrix,
    "floats": _dense_floats,
}


def build(name: str, rank: int, scale: float, device: torch.device) -> Workload:
    torch.manual_seed(rank)

    def moved(value: Any) -> Any:
        return [item.to(device) for item in value] if isinstance(value, list) else value.to(device)

    metrics = WORKLOADS[name](rank, scale)
    return [{key: State(rule, moved(value)) for key, (rule, value) in states.items()} for states in metrics]
