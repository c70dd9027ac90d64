"""Reads a metric's states as `SyncableState`s."""

from __future__ import annotations

from torch import Tensor
from torchmetrics import Metric

from metricsync.corrections import correction_for
from metricsync.private import torchmetrics_names as tm
from metricsync.state import Kind, SyncableState


def states(metric: Metric) -> dict[str, SyncableState]:
    """Each of the metric's own states, by name: its kind, and how the ranks' values merge."""
    if not isinstance(metric, Metric):
        raise TypeError(
            f"states() got a {type(metric).__name__}. Pass one torchmetrics Metric; for a collection, each "
            "member in turn."
        )
    tm.verify()
    found = {}
    for name, reduction in tm.declared(metric).items():
        rule = None if name in correction_for(type(metric)).lists else tm.rule_of(reduction)
        if rule == "cat":
            kind = Kind.CAT
        else:
            kind = Kind.SCALAR if isinstance(tm.defaults(metric).get(name), Tensor) else Kind.LIST
        found[name] = SyncableState(name, kind, rule)
    return found
