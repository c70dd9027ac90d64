"""What tells one metric from another, in a form that the ranks can compare.

Most metrics are known by a name, or by the lines that created them and their path in a module. Metrics that
have all of that in common are *siblings* in one *family*. A dict of siblings that is built in another order
on each rank, and one that is read in another order, make the same calls. Only the keys tell the two programs
apart, so `find_containers` looks for the containers that siblings are kept in. `negotiation.find_copy` weighs
their keys against the order of creation and the order of the calls.
"""

from __future__ import annotations

import dataclasses
import gc
import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

from torchmetrics import Metric

from metricsync.callsite import find_call_site, packed_library_arguments, stack
from metricsync.compat.torchmetrics_names import CHILDREN
from metricsync.search import CONTAINERS, NO_KEY, items_of, key_text, may_hold_metrics
from metricsync.wire import record

_MOST_LEVELS = 8  # a module is three levels above its child


@record
class Origin(NamedTuple):
    """Where a metric comes from: the name given to `wrap`, or else the `CallSite` that built it."""

    name: str = ""
    frames: tuple[str, ...] = ()
    location: str = ""

    @property
    def is_a_name(self) -> bool:
        """False for a copy of a named metric, which has the name and the lines that copied it."""
        return bool(self.name) and not self.frames


def find_origin(metric: object = None) -> Origin:
    site = find_call_site(skip_constructors_of=metric)
    return Origin("", site.frames, site.location)


@record
class ContainerKey(NamedTuple):
    """A metric's key in a container that holds several look-alikes under different keys."""

    container: str  # a digest of all the container's keys, by which another rank recognises it
    size: int  # how many look-alikes it holds
    path: str  # the dict keys and attribute names that lead from it to the metric, joined by dots
    first_ordinal: int = 0  # of the oldest sibling in it, which tells this epoch's dict from the last one's
    older_siblings: int = 0  # how many have the same path, as in a list under a key


@record
class KeptUnder(NamedTuple):
    """Where the user keeps a metric. It may be in several containers."""

    keys: tuple[ContainerKey, ...] = ()
    positions: tuple[tuple[int, int], ...] = ()  # for each list of siblings, its length and the index in it
    paths: tuple[str, ...] = ()  # from every outermost container, even one that holds no look-alike of it


@dataclasses.dataclass(frozen=True)
class Identity:
    """All that is known of which metric this is."""

    origin: Origin
    path: tuple[str, ...]  # the attribute names, keys and "[positions]" that lead to it in what was wrapped
    cls: str
    ordinal: int = 0  # how many siblings were created before it
    kept_under: KeptUnder | None = None  # None until the heap has been searched for it

    @cached_property
    def family(self) -> str:
        """Equal for siblings."""
        return digest((self.origin.name, self.origin.frames, self.path, self.cls))

    @cached_property
    def likeness(self) -> str:
        """Equal for look-alikes: siblings, and what one factory makes for callers on different lines."""
        return digest((self.origin.name, self.origin.frames[:1], without_positions(self.path), self.cls))

    @property
    def keys(self) -> tuple[ContainerKey, ...]:
        return self.kept_under.keys if self.kept_under else ()

    @cached_property
    def text(self) -> str:
        """What the roll call compares. If it is equal on all ranks, no evidence speaks against a merge."""
        if self.kept_under and self.keys:
            return f"{self.text_without_positions}{self.kept_under.positions}"
        return self.text_without_positions

    @cached_property
    def text_without_positions(self) -> str:
        if not self.keys:
            return f"{self.family}#{self.ordinal}"
        keys = sorted({(key.container, key.path, key.older_siblings) for key in self.keys})
        # Two containers with equal keys may hold it under different ones, which then fit a sibling too.
        has_two_keys = len({container for container, _, _ in keys}) < len(keys)
        ordinal = self.ordinal if has_two_keys else min(key.first_ordinal for key in self.keys)
        return f"{self.family}#{ordinal}{keys}"

    @property
    def label(self) -> str:
        name = ".".join(filter(None, (self.origin.name, *self.path))).replace(".[", "[")
        notes = [f"created at {self.origin.location}"] if self.origin.location else []
        paths = {key.path for key in self.keys if not any(_is_inside(key, other) for other in self.keys)}
        if paths := paths - {""}:
            notes += [f"kept under the key {' and '.join(sorted(paths))}"]
        elif self.ordinal:
            notes += [f"number {self.ordinal + 1} of its kind"]
        return self.cls + (f" {name!r}" if name else "") + (f" ({', '.join(notes)})" if notes else "")


def _is_inside(inner: ContainerKey, outer: ContainerKey) -> bool:
    return outer.path.endswith(f".{inner.path}")


def keys_differ(here: KeptUnder | None, there: KeptUnder | None) -> bool:
    """True if two ranks keep these two metrics under different keys.

    A container whose keys do not match the other rank's still counts: `{1: a, 3: b}` and `{1: a, 7: b}`
    differ for `b`. But beside `[a, b]` on both ranks it is only a lookup, and is ignored. So is a container
    that only one rank has, such as a history, unless the other rank has its one metric under another key.
    """
    if here is None or there is None:  # a rank has not searched for its keys
        return False

    # The containers that both ranks have must hold the two metrics under the same keys.
    shared = _sizes(here).keys() & _sizes(there).keys()
    ours, theirs = ({key.path for key in kept.keys if key.container in shared} for kept in (here, there))
    if ours != theirs:
        return True

    # A container that does not match counts only if it holds more look-alikes than any that does.
    largest_match = max((_sizes(here)[container] for container in shared), default=0)
    ours, theirs = ({key.path for key in kept.keys if key.size > largest_match} for kept in (here, there))
    if ours and theirs:
        return ours.isdisjoint(theirs)

    # That leaves `{"cat": a, "dog": b}` against `{"dog": b}`, whose one metric has a path but no key.
    only_one_rank_has_keys = bool(ours or theirs) and not shared
    if not (only_one_rank_has_keys and here.paths and there.paths):
        return False
    return not any(_end_alike(first, second) for first in here.paths for second in there.paths)


def _sizes(kept: KeptUnder) -> dict[str | int, int]:
    """How many metrics each container holds. A list is known by its length."""
    return {key.container: key.size for key in kept.keys} | {length: length for length, _ in kept.positions}


def _end_alike(first: str, second: str) -> bool:
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def without_positions(path: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(step for step in path if not step.startswith("["))


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


class Identified(Protocol):
    """A metric with its identity, which the search for keys completes."""

    metric: Metric
    identity: Identity


@dataclasses.dataclass(slots=True)
class _Path:
    """The way from one container down to one metric."""

    tracked: Identified
    names: tuple[str, ...] = ()  # of the keys on the way
    item: int = 0  # which of the container's items it goes through
    starts_with_key: bool = False  # and not with a position
    is_outermost: bool = True  # no container above this one continues it


@dataclasses.dataclass(slots=True)
class _Referrer:
    value: object
    paths: list[_Path]


def find_containers(metrics: Sequence[Identified]) -> None:
    """Put their containers into the metrics' identities. All the look-alikes of each must be among them.

    The search asks the garbage collector who holds the metrics, then who holds those containers, and so on.
    Each level is one pass over the heap.
    """
    outermost: dict[Identified, set[str]] = defaultdict(set)
    keys: dict[Identified, set[ContainerKey]] = defaultdict(set)
    positions: dict[Identified, set[tuple[int, int]]] = defaultdict(set)
    keyed_siblings: list[set[Identified]] = []  # those that one container holds under keys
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


def _keys_in(look_alikes: list[_Path]) -> Iterator[tuple[Identified, ContainerKey]]:
    """Their keys in one container, if it is the one that tells them apart.

    So `{"latest": metric}` gives no key, and nor does a container around a single dict of metrics.
    """
    names, size = sorted(path.names for path in look_alikes), len({path.tracked for path in look_alikes})
    have_different_keys = names[0] != names[-1]
    are_in_different_items = len({path.item for path in look_alikes}) > 1
    if size < 2 or not (have_different_keys and are_in_different_items):
        return
    container = digest(names)
    for siblings in _grouped(look_alikes, "family"):
        siblings.sort(key=lambda path: path.tracked.identity.ordinal)
        first_ordinal, earlier = siblings[0].tracked.identity.ordinal, Counter[tuple[str, ...]]()
        for path in siblings:
            index = earlier[path.names]
            yield path.tracked, ContainerKey(container, size, ".".join(path.names), first_ordinal, index)
            earlier[path.names] += 1


def _positions_in(siblings: list[_Path]) -> Iterator[tuple[Identified, tuple[int, int]]]:
    """Their positions in one container, if it is a sequence or has keys that differ in every process."""
    items = sorted({path.item for path in siblings if not path.starts_with_key})
    index_of = {item: index for index, item in enumerate(items)}
    if len(items) > 1:
        for path in siblings:
            if path.item in index_of:
                yield path.tracked, (len(items), index_of[path.item])


def _search_heap(metrics: Sequence[Identified]) -> list[list[_Path]]:
    """For each container that leads to any of the metrics, its paths to them."""
    totals = _count_look_alikes(metrics)
    found: list[list[_Path]] = []
    level = [_Referrer(tracked.metric, [_Path(tracked)]) for tracked in metrics]
    seen: set[tuple[int, Identified]] = set()
    for _ in range(_MOST_LEVELS):
        containers, level = list(_containers_of(level, seen)), []
        for container in containers:
            found.append(container.paths)
            # Above a container that has all the look-alikes, nothing can tell them apart any better.
            held = _count_look_alikes(path.tracked for path in container.paths)
            complete = {likeness for likeness, count in held.items() if 1 < count == totals[likeness]}
            if paths := [path for path in container.paths if path.tracked.identity.likeness not in complete]:
                level.append(_Referrer(container.value, paths))
    return found


def _count_look_alikes(metrics: Iterable[Identified]) -> Counter[str]:
    return Counter(tracked.identity.likeness for tracked in set(metrics))


def _containers_of(level: list[_Referrer], seen: set[tuple[int, Identified]]) -> Iterator[_Referrer]:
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
            yield _Referrer(value, paths)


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
