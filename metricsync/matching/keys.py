"""Finds the containers that look-alike metrics are kept in, by asking the garbage collector who holds them.

A dict that is built in another order on each rank, and one that is read in another order, make the same
calls. Only the keys tell the two programs apart. The search climbs from the metrics to their containers, and
from those to theirs, and each level is one pass over the heap.
"""

from __future__ import annotations

import dataclasses
import gc
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from metricsync.callsite import packed_library_arguments, stack
from metricsync.compat.torchmetrics_names import CHILDREN
from metricsync.matching.identity import ContainerKey, KeptUnder, digest
from metricsync.matching.registry import TrackedMetric, live_metrics
from metricsync.search import CONTAINERS, NO_KEY, items_of, key_text, may_hold_metrics

_MOST_LEVELS = 8  # a module is three levels above its child


@dataclasses.dataclass(slots=True)
class _Path:
    """The way from one container down to one metric."""

    tracked: TrackedMetric
    names: tuple[str, ...] = ()  # of the keys on the way
    item: int = 0  # which of the container's items it goes through
    starts_with_key: bool = False  # and not with a position
    is_outermost: bool = True  # no container above this one continues it


@dataclasses.dataclass(slots=True)
class _Container:
    value: object
    paths: list[_Path]


def find_keys(wanted: Iterable[TrackedMetric]) -> None:
    """Put their containers into the identities of these metrics, and of all their look-alikes."""
    likenesses = {tracked.identity.likeness for tracked in wanted}
    if not likenesses:
        return
    metrics = [tracked for tracked in live_metrics if tracked.identity.likeness in likenesses]
    outermost: dict[TrackedMetric, set[str]] = defaultdict(set)
    keys: dict[TrackedMetric, set[ContainerKey]] = defaultdict(set)
    positions: dict[TrackedMetric, set[tuple[int, int]]] = defaultdict(set)
    keyed_siblings: list[set[TrackedMetric]] = []  # those that one container holds under keys
    for paths in _search_heap(metrics):
        for path in paths:
            if path.is_outermost and path.names:
                outermost[path.tracked].add(".".join(path.names))
        for look_alikes in _grouped(paths, "likeness"):
            found = list(_keys_in(look_alikes))
            for tracked, key in found:
                keys[tracked].add(key)
            for siblings in _grouped(look_alikes, "family"):
                if found:
                    keyed_siblings.append({path.tracked for path in siblings})
                for tracked, position in _positions_in(siblings):
                    positions[tracked].add(position)

    # A list of just some of a dict's metrics, such as those that this rank has seen, says nothing against it.
    listed = set(positions)
    wholly_listed = {tracked for siblings in keyed_siblings if siblings <= listed for tracked in siblings}
    for tracked in metrics:
        lists_count = tracked in wholly_listed or not keys[tracked]
        kept_under = KeptUnder(
            tuple(sorted(keys[tracked])),
            tuple(sorted(positions[tracked])) if lists_count else (),
            tuple(sorted(outermost[tracked])),
        )
        tracked.identity = dataclasses.replace(tracked.identity, kept_under=kept_under)


def _grouped(paths: Iterable[_Path], attribute: str) -> Iterable[list[_Path]]:
    groups: dict[str, list[_Path]] = defaultdict(list)
    for path in paths:
        groups[getattr(path.tracked.identity, attribute)].append(path)
    return groups.values()


def _keys_in(look_alikes: list[_Path]) -> Iterator[tuple[TrackedMetric, ContainerKey]]:
    """Their keys in one container, if it is the one that tells them apart.

    So `{"latest": metric}` gives no key, and nor does a container around a single dict of metrics.
    """
    names, size = sorted(path.names for path in look_alikes), len({path.tracked for path in look_alikes})
    if size < 2 or names[0] == names[-1] or len({path.item for path in look_alikes}) < 2:
        return
    container = digest(names)
    for siblings in _grouped(look_alikes, "family"):
        siblings.sort(key=lambda path: path.tracked.identity.ordinal)
        first_ordinal, earlier = siblings[0].tracked.identity.ordinal, Counter[tuple[str, ...]]()
        for path in siblings:
            index = earlier[path.names]
            yield path.tracked, ContainerKey(container, size, ".".join(path.names), first_ordinal, index)
            earlier[path.names] += 1


def _positions_in(siblings: list[_Path]) -> Iterator[tuple[TrackedMetric, tuple[int, int]]]:
    """Their positions in one container, if it is a sequence or has keys that differ in every process."""
    items = sorted({path.item for path in siblings if not path.starts_with_key})
    index_of = {item: index for index, item in enumerate(items)}
    if len(items) > 1:
        for path in siblings:
            if path.item in index_of:
                yield path.tracked, (len(items), index_of[path.item])


def _search_heap(metrics: Sequence[TrackedMetric]) -> list[list[_Path]]:
    """For each container that leads to any of the metrics, its paths to them."""
    totals = _count_look_alikes(metrics)
    found: list[list[_Path]] = []
    level = [_Container(tracked.metric, [_Path(tracked)]) for tracked in metrics]
    seen: set[tuple[int, TrackedMetric]] = set()
    for _ in range(_MOST_LEVELS):
        containers, level = list(_containers_of(level, seen)), []
        for container in containers:
            found.append(container.paths)
            # Above a container that has all the look-alikes, nothing can tell them apart any better.
            held = _count_look_alikes(path.tracked for path in container.paths)
            complete = {likeness for likeness, count in held.items() if 1 < count == totals[likeness]}
            if paths := [path for path in container.paths if path.tracked.identity.likeness not in complete]:
                level.append(_Container(container.value, paths))
    return found


def _count_look_alikes(metrics: Iterable[TrackedMetric]) -> Counter[str]:
    return Counter(tracked.identity.likeness for tracked in set(metrics))


def _containers_of(level: list[_Container], seen: set[tuple[int, TrackedMetric]]) -> Iterator[_Container]:
    """`seen` has each container that a metric's paths have passed, so that none goes round a cycle."""
    if not level:
        return
    below = {id(container.value): container.paths for container in level}
    arguments = packed_library_arguments()  # such as those of `synced(*metrics)`, which are only a call order
    for value in gc.get_referrers(*(container.value for container in level)):
        if not may_hold_metrics(value) or id(value) in arguments or _holds_variables(value):
            continue
        value = _dict_or_self(value, below)
        paths = [
            _extended(path, key, item)
            for item, (key, inner) in enumerate(_items_leading_to(below, value))
            for path in below[id(inner)]
            if (id(value), path.tracked) not in seen
        ]
        if paths:
            seen.update((id(value), path.tracked) for path in paths)
            yield _Container(value, paths)


def _dict_or_self(value: object, ids: Container[int]) -> object:
    """An object's `__dict__`, if that is where it keeps any of the `ids`.

    The collector shows an attribute in the object itself until its `__dict__` is first read. Going through
    the dict in either case keeps the objects of one class on one level.
    """
    attributes = None if isinstance(value, CONTAINERS) else getattr(value, "__dict__", None)
    if type(attributes) is dict and id(attributes) not in ids:
        return attributes if any(id(item) in ids for item in list(attributes.values())) else value
    return value


def _items_leading_to(ids: Container[int], container: object) -> list[tuple[object, object]]:
    if type(container) in (tuple, list):  # one that is still being filled has gaps, which would crash a loop
        last_first = gc.get_referents(container)
        return [(NO_KEY, item) for item in reversed(last_first) if id(item) in ids]
    if not isinstance(container, CONTAINERS) and id(own_dict := getattr(container, "__dict__", None)) in ids:
        return [(NO_KEY, own_dict)]
    return [(key, item) for key, item in list(items_of(container)) if id(item) in ids]


def _holds_variables(value: object) -> bool:
    """A variable's name is no key: a loop leaves another metric in it on each rank."""
    if type(value) is not dict:
        return False
    frames = (frame for frame in stack() if not value.keys().isdisjoint(frame.f_code.co_varnames))
    return "__builtins__" in value or any(frame.f_locals is value for frame in frames)


def _extended(path: _Path, key: object, item: int) -> _Path:
    """The path from the container that holds this one's start under the `key`."""
    path.is_outermost, module_path = False, path.tracked.identity.path
    is_in_identity = isinstance(key, str) and (
        key == CHILDREN or key in module_path or f"[{key}]" in module_path
    )
    name = None if key is NO_KEY or is_in_identity else key_text(key)
    return _Path(path.tracked, (name, *path.names) if name else path.names, item, starts_with_key=bool(name))
