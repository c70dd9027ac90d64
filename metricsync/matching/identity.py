"""What tells one metric from another, in a form that the ranks can compare.

Most metrics are known by a name, or by the lines that created them and their path in a module. Metrics that
have all of that in common are *siblings* in one *family*. For those there are three kinds of evidence: the
keys of the containers that hold them, the order of their creation, and the order of the calls.
`negotiation.find_copy` weighs the three.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from metricsync.callsite import find_call_site
from metricsync.wire import record


@record
class Origin(NamedTuple):
    """Where a metric comes from: the name given to `wrap`, or else the `CallSite` that built it."""

    name: str = ""
    frames: tuple[str, ...] = ()
    place: str = ""

    @property
    def is_a_name(self) -> bool:
        """False for a copy of a named metric, which has the name and the lines that copied it."""
        return bool(self.name) and not self.frames


def find_origin(metric: object = None) -> Origin:
    site = find_call_site(skip_constructors_of=metric)
    return Origin("", site.frames, site.place)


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


@dataclass(frozen=True)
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
        notes = [f"created at {self.origin.place}"] if self.origin.place else []
        paths = {key.path for key in self.keys if not any(_is_inside(key, other) for other in self.keys)}
        if paths := paths - {""}:
            notes += [f"kept under the key {' and '.join(sorted(paths))}"]
        elif self.ordinal:
            notes += [f"number {self.ordinal + 1} of its kind"]
        return self.cls + (f" {name!r}" if name else "") + (f" ({', '.join(notes)})" if notes else "")


def _is_inside(inner: ContainerKey, outer: ContainerKey) -> bool:
    return outer.path.endswith(f".{inner.path}")


def keys_differ(one: KeptUnder | None, other: KeptUnder | None) -> bool:
    """True if two ranks keep these two metrics under different keys.

    A container whose keys do not match the other rank's still counts: `{1: a, 3: b}` and `{1: a, 7: b}`
    differ for `b`. But beside `[a, b]` on both ranks it is only a lookup, and is ignored. So is a container
    that only one rank has, such as a history, unless the other rank has its one metric under another key.
    """
    if one is None or other is None:
        return False
    shared = _sizes(one).keys() & _sizes(other).keys()
    ours, theirs = ({key.path for key in kept.keys if key.container in shared} for kept in (one, other))
    if ours != theirs:
        return True
    largest_match = max((_sizes(one)[container] for container in shared), default=0)
    ours, theirs = ({key.path for key in kept.keys if key.size > largest_match} for kept in (one, other))
    if ours and theirs:
        return ours.isdisjoint(theirs)
    if shared or not (ours or theirs) or not (one.paths and other.paths):
        return False
    return not any(_end_alike(first, second) for first in one.paths for second in other.paths)


def _sizes(kept: KeptUnder) -> dict[str | int, int]:
    """How many metrics each container holds. A list is known by its length."""
    return {key.container: key.size for key in kept.keys} | {length: length for length, _ in kept.positions}


def _end_alike(first: str, second: str) -> bool:
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def without_positions(path: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(step for step in path if not step.startswith("["))


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
