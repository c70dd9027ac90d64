"""Deals a checkpoint's parts to the ranks that load it, which may be more or fewer than those that saved it.

With enough ranks, each part goes back whole. With fewer, neighbouring parts are folded into one state that
the metric can go on updating. That is not what a sync makes of them: it may leave states stacked by rank.
"""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import Running

from metricsync.checkpoint.format import Part
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.errors import StateError
from metricsync.state import correction_for

_Item = TypeVar("_Item")
_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


def deal(parts: Sequence[_Item], ranks: int) -> list[Sequence[_Item]]:
    """Each rank's parts. Neighbours stay together, so that joined states keep their order."""
    share, spare = divmod(len(parts), ranks)
    starts = [rank * share + min(rank, spare) for rank in range(ranks + 1)]
    return [parts[start:stop] for start, stop in itertools.pairwise(starts)]


def require_foldable(label: str, metric: Metric, parts: Sequence[Part]) -> None:
    """Refuse states that cannot be folded. It looks at all the parts, so that every rank decides alike."""
    if isinstance(metric, Running) or _has_own_merge(metric) or correction_for(type(metric)).pool:
        return
    for name, reduction in tm.declared(metric).items():
        values, rule = [part.states[name] for part in parts], tm.rule_of(reduction)
        if isinstance(rule, str) or not all(isinstance(value, Tensor) for value in values):
            continue
        if not _merges_in_stages(rule, values):
            raise StateError(
                f"{label} cannot resume on fewer ranks than saved it: its state {name!r} has no reduction "
                "that can be applied twice. Resume on as many ranks, or give the class a merge_state method."
            )


def fold(label: str, metric: Metric, parts: Sequence[Part]) -> tuple[int, dict[str, Any]]:
    """The update count and the states of one rank that had seen the data of all these parts."""
    updates = sum(part.updates for part in parts)
    if len(parts) < 2:
        return updates, parts[0].states if parts else {}
    if isinstance(metric, Running):
        return _fold_windows(label, metric, parts)
    if _has_own_merge(metric):
        return updates, _fold_with_own_merge(metric, parts)
    weights = [max(part.updates, 1) for part in parts]
    states = {
        name: _fold_state(tm.rule_of(reduction), [part.states[name] for part in parts], weights)
        for name, reduction in tm.declared(metric).items()
    }
    pool = correction_for(type(metric)).pool
    return updates, states | (pool(states) if pool else {})


def _fold_state(rule: Any, values: list[Any], weights: list[int]) -> Any:
    if not all(isinstance(value, Tensor) for value in values):
        return [item for value in values for item in ([value] if isinstance(value, Tensor) else value)]
    if rule == "cat":
        return torch.cat([torch.atleast_1d(value) for value in values])
    if isinstance(rule, str) and rule in _PAIRWISE:
        return functools.reduce(_PAIRWISE[rule], values)
    if rule == "mean":
        if all(torch.equal(value, values[0]) for value in values):
            return values[0]
        return sum(value * weight for value, weight in zip(values, weights)) / sum(weights)
    if rule is None:  # older torchmetrics leaves Pearson's means without a dimension after one update
        return torch.stack([torch.atleast_1d(value) for value in values])
    return rule(torch.stack(values))


def _merges_in_stages(reduction: Any, values: list[Tensor]) -> bool:
    """Whether reducing the first two values, and then that with the rest, equals reducing them at once."""
    if reduction is None:
        return False
    first = reduction(torch.stack(values[:2]))
    if not isinstance(first, Tensor) or first.shape != values[0].shape:
        return False
    staged, at_once = reduction(torch.stack([first, *values[2:]])), reduction(torch.stack(values))
    return torch.allclose(staged, at_once, rtol=1e-4, equal_nan=True)


def _has_own_merge(metric: Metric) -> bool:
    return getattr(type(metric), "merge_state", None) is not getattr(Metric, "merge_state", None)


def _fold_with_own_merge(metric: Metric, parts: Sequence[Part]) -> dict[str, Any]:
    total, incoming = copy.copy(metric), copy.copy(metric)
    tm_state.replace_state(total, parts[0].states, {}, parts[0].updates)
    for part in parts[1:]:
        tm_state.replace_state(incoming, part.states, {}, part.updates)
        total.merge_state(incoming)
    return {name: getattr(total, name) for name in tm.declared(metric)}


def _fold_windows(label: str, running: Running, parts: Sequence[Part]) -> tuple[int, dict[str, Any]]:
    """Put the batches of all the windows in one, oldest first, as far as they fit."""
    slots, window = tm_state.window_slots(running), running.window
    batches = [
        {name: part.states[state] for name, state in slots[(part.updates - age) % window].items()}
        for age in range(window, 0, -1)
        for part in parts
        if age <= part.updates
    ]
    if len(batches) > window:
        warnings.warn(
            f"{label} resumes on fewer ranks, so it keeps the newest {window} of {len(batches)} batches.",
            stacklevel=2,
        )
    kept = batches[-window:]
    return len(kept), {slot[name]: value for slot, batch in zip(slots, kept) for name, value in batch.items()}
