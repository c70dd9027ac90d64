"""Refuses a value in which plain Python items may have been counted twice.

Stock torchmetrics leaves such items on their rank, so some classes gather them themselves. We gather them
too, unless `local=` says otherwise. A collective that the class makes after ours shows the doubt.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from metricsync.adapter.bound import BoundMetric
from metricsync.comm import communication_count
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import StateError

_T = TypeVar("_T")


class _Watches(threading.local):
    def __init__(self) -> None:
        self.running: list[TrafficWatch] = []
        self.after_gathering: dict[BoundMetric, tuple[Sequence[str], TrafficWatch] | None] = {}


_watches = _Watches()


class TrafficWatch:
    """Tells whether this rank has communicated since it was made, other than to sync a bound metric."""

    def __init__(self) -> None:
        self.count_if_silent = communication_count()
        _watches.running.append(self)

    def stop(self) -> bool:
        _watches.running.remove(self)
        return communication_count() != self.count_if_silent


@contextlib.contextmanager
def our_own_traffic() -> Iterator[None]:
    before = communication_count() if _watches.running else 0
    try:
        yield
    finally:
        for watch in _watches.running:
            watch.count_if_silent += communication_count() - before


def note_gathered_items(bound: BoundMetric, names: Sequence[str]) -> None:
    if _watches.after_gathering.get(bound, ()) is None:
        _watches.after_gathering[bound] = names, TrafficWatch()


def refusing_recounts(bound: BoundMetric, compute: Callable[..., _T], *args: object) -> _T:
    """Run a `compute`, and raise if it communicates once metricsync has gathered plain items for it."""
    _watches.after_gathering[bound] = None
    try:
        value = compute(*args)
    finally:
        gathered = _watches.after_gathering.pop(bound, None)
        has_communicated = gathered is not None and gathered[1].stop()
    if gathered and has_communicated:
        tm.drop_cached_value(bound.metric)
        raise recount_error(bound, "communicates in its compute()", gathered[0])
    return value


def recount_error(bound: BoundMetric, what_it_does: str, names: Sequence[str]) -> StateError:
    return StateError(
        f"{bound.identity.cls} {what_it_does}, and metricsync cannot tell whether that gathers the Python "
        f"items in {list(names)}. If it does, use metricsync.wrap(metric, local={list(names)}). If it does "
        "not, pass local=[]."
    )
