"""Describes each state of a metric: its kind, and how the ranks' values merge."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from metricsync.compat import torchmetrics_names as tm
from metricsync.state.corrections import correction_for


class Kind(enum.Enum):
    SCALAR = "a tensor of fixed shape"
    LIST = "a list whose items keep their boundaries"
    CAT = "rows of any number, joined along dim 0"


@dataclass(frozen=True)
class SyncableState:
    """One state of a metric. `reduction` is 'sum', 'mean', 'min', 'max', 'cat', a function or None."""

    name: str
    kind: Kind
    reduction: str | Callable[[Any], Any] | None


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
