"""A metric's declared states: their names, their kinds and their reductions."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat import torchmetrics_names as tm
from metricsync.state.quirks import Quirks, quirks_of
from metricsync.state.reductions import Reduction, Sum, reduction_for
from metricsync.tensors import same_numbers


class Kind(enum.Enum):
    """How `states` describes a state to users. Its `Reduction` decides how it merges."""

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
    found, lists = {}, quirks_of(metric).lists
    for name, reduction in tm.declared(metric).items():
        rule = None if name in lists else tm.rule_of(reduction)
        if rule == "cat":
            kind = Kind.CAT
        else:
            kind = Kind.SCALAR if isinstance(tm.defaults(metric).get(name), Tensor) else Kind.LIST
        found[name] = SyncableState(name, kind, rule)
    return found


class Layout(NamedTuple):
    """All that merging a metric's states needs to know about it, apart from their values."""

    reductions: Mapping[str, Reduction] = {}  # by the state's name, sorted
    text: str = ""  # the names and reductions, which ranks compare
    quirks: Quirks = Quirks()
    is_elementwise: bool = False  # every reduction has an `elementwise`, and there is nothing more to do


def layout_of(
    metric: Metric, local: Collection[str] = (), starts: Mapping[str, Tensor | None] | None = None
) -> Layout:
    """It leaves out the states named in `local`. `starts` has the `start_of` any defaults read before."""
    reductions: dict[str, Reduction] = {}
    for name, state in sorted(states(metric).items()):
        if name in local:
            continue
        if state.reduction != "sum":
            reductions[name] = reduction_for(state.reduction)
        else:
            reductions[name] = Sum(starts[name] if starts and name in starts else start_of(metric, name))
    quirks = quirks_of(metric)
    text = ", ".join(f"{name} ({reduction.name})" for name, reduction in reductions.items())
    has_more_to_do = quirks.set_by_update or quirks.refused_if
    is_elementwise = all(reduction.elementwise for reduction in reductions.values()) and not has_more_to_do
    return Layout(reductions, text, quirks, bool(reductions) and is_elementwise)


def start_of(metric: Metric, name: str) -> Tensor | None:
    """What a sum starts from, on the CPU, or None if that is zero. This waits for an accelerator."""
    default = tm.defaults(metric).get(name)
    if not isinstance(default, Tensor) or default.is_meta or default.layout is not torch.strided:
        return None
    if tm.rule_of(tm.declared(metric).get(name)) != "sum" or not default.any():
        return None
    start = default.detach().cpu()
    return start.where(start.isfinite(), torch.zeros_like(start))  # inf and nan cannot be taken out again


def holds_no_data(values: Iterable[tuple[str, object]], defaults: Mapping[str, object]) -> bool:
    """Whether these states equal their defaults. `load_state_dict` brings data without counting an update."""
    return all(_is_default(value, defaults.get(name)) for name, value in values)


def _is_default(value: object, default: object) -> bool:
    if not isinstance(value, Tensor):
        return not value
    if not isinstance(default, Tensor) or value.shape != default.shape:
        return False
    return same_numbers(value, default.to(value.device))
