"""Finds the keys that look-alike metrics are kept under, by asking the garbage collector who holds them.

A dict that is built in another order on each rank, and one that is read in another order, make the same
calls. Only the keys tell the two programs apart. The search climbs from the metrics to their holders, and
from those to theirs, and each level is one pass over the heap.
"""

from __future__ import annotations

import dataclasses
import gc
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING

from metricsync.callsite import stack
from metricsync.compat.torchmetrics_names import CHILDREN
from metricsync.matching import KeptUnder
from metricsync.search import CONTAINERS, NO_KEY, items_of, key_text, may_hold_metrics

if TYPE_CHECKING:
    from metricsync.adapter.bound import BoundMetric

_MOST_LEVELS = 8  # a module is three levels above its child


@dataclasses.dataclass(slots=True)
class _Trail:
    """The way from one holder down to one metric."""

    bound: BoundMetric
    names: tuple[str, ...] = ()  # of the keys on the way
    keys: KeptUnder | None = None  # from the highest holder on the way in which look-alikes part
    is_continued: bool = False  # by a holder above this one


@dataclasses.dataclass(slots=True)
class _Holder:
    value: object
    trails: list[_Trail]


def find_keys(metrics: Sequence[BoundMetric]) -> None:
    """Put the keys into the metrics' identities. All the look-alikes of each must be among them."""
    totals = _count_look_alikes(metrics)
    found: dict[BoundMetric, list[_Trail]] = {bound: [] for bound in metrics}
    level = [_Holder(bound.metric, [_Trail(bound)]) for bound in metrics]
    seen: set[tuple[int, BoundMetric]] = set()
    for _ in range(_MOST_LEVELS):
        holders, level = list(_holders_of(level, seen)), []
        for holder in holders:
            for trail in holder.trails:
                found[trail.bound].append(trail)
            # Above a holder that has all the look-alikes, nothing can tell them apart any better.
            held = _count_look_alikes([trail.bound for trail in holder.trails])
            complete = {likeness for likeness, count in held.items() if 1 < count == totals[likeness]}
            if trails := [one for one in holder.trails if one.bound.identity.likeness not in complete]:
                level.append(_Holder(holder.value, trails))
    for bound, trails in found.items():
        bound.identity = dataclasses.replace(bound.identity, keys=_keys_along(trails, bound.identity.ordinal))


def _count_look_alikes(metrics: Sequence[BoundMetric]) -> Counter[object]:
    return Counter(bound.identity.likeness for bound in set(metrics))


def _holders_of(level: list[_Holder], seen: set[tuple[int, BoundMetric]]) -> Iterator[_Holder]:
    """`seen` has each holder that a metric's trails have passed, so that none goes round a cycle."""
    by_id = {id(holder.value): holder.trails for holder in level}
    for value in gc.get_referrers(*(holder.value for holder in level)) if level else ():
        if may_hold_metrics(value) and not _holds_variables(value):
            items = [
                (key, [trail for trail in by_id[id(item)] if (id(value), trail.bound) not in seen])
                for key, item in _items_leading_to(by_id, value)
            ]
            if trails := _climb(items):
                seen.update((id(value), trail.bound) for trail in trails)
                yield _Holder(value, trails)


def _items_leading_to(ids: Container[int], holder: object) -> list[tuple[object, object]]:
    if type(holder) in (tuple, list):  # one that is still being filled has gaps, which would crash a loop
        return [(NO_KEY, item) for item in gc.get_referents(holder) if id(item) in ids]
    # The collector shows an object's attributes either in the object or in its `__dict__`.
    if not isinstance(holder, CONTAINERS) and id(own_dict := getattr(holder, "__dict__", None)) in ids:
        return [(NO_KEY, own_dict)]
    return [(key, item) for key, item in list(items_of(holder)) if id(item) in ids]


def _holds_variables(value: object) -> bool:
    """A variable's name is no key: a loop leaves another metric in it on each rank."""
    if type(value) is not dict:
        return False
    frames = (frame for frame in stack() if not value.keys().isdisjoint(frame.f_code.co_varnames))
    return "__builtins__" in value or any(frame.f_locals is value for frame in frames)


def _climb(items: list[tuple[object, list[_Trail]]]) -> list[_Trail]:
    """The trails from a holder, given the key and the trails of each of its items."""
    trails, branches = [], Counter[object]()
    for key, from_item in items:
        name = None if key is NO_KEY or (isinstance(key, str) and key == CHILDREN) else key_text(key)
        branches.update({below.bound.identity.likeness for below in from_item})
        for below in from_item:
            path, below.is_continued = below.bound.identity.path, True
            is_in_a_module = isinstance(key, str) and (key in path or f"[{key}]" in path)  # the path has it
            names = (name, *below.names) if name and not is_in_a_module else below.names
            trails.append(_Trail(below.bound, names, below.keys))

    held = _count_look_alikes([trail.bound for trail in trails])
    first_ordinals: dict[str, int] = {}
    earlier: dict[object, set[BoundMetric]] = defaultdict(set)
    for trail in sorted(trails, key=lambda trail: (trail.bound.identity.ordinal, trail.bound.identity.path)):
        identity = trail.bound.identity
        first = first_ordinals.setdefault(identity.keyed_family, identity.ordinal)
        same_path = earlier[identity.keyed_family, trail.names]
        same_path.add(trail.bound)
        if branches[identity.likeness] > 1 and held[identity.likeness] > 1:
            paths = (".".join(trail.names),) if trail.names else ()
            trail.keys = KeptUnder(paths, first, len(same_path) - 1, has_company=True)
    return trails


def _keys_along(trails: list[_Trail], ordinal: int) -> KeptUnder:
    if not any(trail.keys for trail in trails):  # no holder has a look-alike of it
        return KeptUnder(tuple(sorted({".".join(trail.names) for trail in trails if trail.names})), ordinal)
    named = [trail.keys for trail in trails if trail.keys and trail.keys.paths and not trail.is_continued]
    if not named:  # it is in a list
        return KeptUnder()
    paths = {path for keys in named for path in keys.paths}
    return min(named, key=lambda keys: keys.first_ordinal)._replace(paths=tuple(sorted(paths)))
