"""Deals a checkpoint's parts to the ranks that load it, which may be more or fewer than those that saved it.

With enough ranks, each part goes back whole. With fewer, neighbouring parts are folded into one state that
the metric can go on updating. That is not what a sync makes of them: it may leave states stacked by rank.
"""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from torchmetrics import Metric
from torchmetrics.wrappers import Running

from metricsync.checkpoint.format import Part
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.errors import StateError
from metricsync.state import layout_of

_Item = TypeVar("_Item")


def deal(parts: Sequence[_Item], ranks: int) -> list[Sequence[_Item]]:
    """Each rank's parts. Neighbours stay together, so that joined states keep their order."""
    share, spare = divmod(len(parts), ranks)
    starts = [rank * share + min(rank, spare) for rank in range(ranks + 1)]
    return [parts[start:stop] for start, stop in itertools.pairwise(starts)]


def require_foldable(label: str, metric: Metric, parts: Sequence[Part]) -> None:
    """Refuse states that cannot be folded. It looks at all the parts, so that every rank decides alike."""
    layout = layout_of(metric)
    if isinstance(metric, Running) or _has_own_merge(metric) or layout.quirks.pool:
        return
    for name, reduction in layout.reductions.items():
        if not reduction.can_fold([part.states[name] for part in parts]):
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
    layout, counts = layout_of(metric), [max(part.updates, 1) for part in parts]
    states = {
        name: reduction.fold([layout.quirks.as_sent(name, part.states[name]) for part in parts], counts)
        for name, reduction in layout.reductions.items()
    }
    return updates, states | (layout.quirks.pool(states) if layout.quirks.pool else {})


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
