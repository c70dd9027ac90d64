"""Each live metric's identity, which comes out equal on every rank that builds the metric the same way."""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from metricsync.callsite import find_call_site
from metricsync.comm import Channel
from metricsync.matching.history import SyncHistory
from metricsync.wire import record

if TYPE_CHECKING:
    from metricsync.matching.decision import Availability
    from metricsync.matching.request import Captured

_REMEMBERED_NAMES = 32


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


@dataclass
class CreationRun:
    """Siblings that were created one after another, before any of them saw data."""

    start: int = 0
    length: int = 0


@record
class KeptUnder(NamedTuple):
    """The dict keys and attribute names that the user keeps a metric under."""

    paths: tuple[str, ...] = ()  # one for each holder, as a metric may be in several
    # These two tell equal paths apart: in another dict made by the same lines, or in one list under a key.
    first_ordinal: int = 0  # of the siblings in the holder
    earlier_ones: int = 0  # siblings in the holder that have the same path and were created before it
    has_company: bool = False  # the holder has look-alikes of it too


@dataclass(frozen=True)
class Identity:
    """Metrics with equal origin, path and class are siblings in one family.

    Their keys tell them apart or, where they have none, their ordinals.
    """

    origin: Origin
    path: tuple[str, ...]  # the attribute names, keys and "[positions]" that lead to it in what was wrapped
    cls: str
    ordinal: int = 0  # how many siblings were created before it
    run: CreationRun = field(default_factory=CreationRun)
    keys: KeptUnder | None = None  # until they have been looked for

    @cached_property
    def family(self) -> str:
        return self._digest(self.path)

    @cached_property
    def keyed_family(self) -> str:
        """Where there is a key, a position in a ModuleList says nothing."""
        return self._digest(without_positions(self.path))

    def _digest(self, path: tuple[str, ...]) -> str:
        text = ascii((self.origin.name, self.origin.frames, path, self.cls))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    @cached_property
    def text(self) -> str:
        """What the ranks compare. A key without company is left out, since other ranks may not look."""
        if self.keys and self.keys.paths and self.keys.has_company:
            return f"{self.keyed_family}{tuple(self.keys)}"
        return f"{self.family}#{self.ordinal}"

    @cached_property
    def likeness(self) -> tuple[object, ...]:
        """Equal for look-alikes: siblings, and what one factory makes for callers on different lines."""
        return self.origin.name, self.origin.frames[:1], without_positions(self.path), self.cls

    @property
    def label(self) -> str:
        name = ".".join(filter(None, (self.origin.name, *self.path))).replace(".[", "[")
        notes = [f"created at {self.origin.place}"] if self.origin.place else []
        if self.keys and self.keys.paths:
            notes += [f"kept under the key {' and '.join(self.keys.paths)}"]
        elif self.ordinal:
            notes += [f"number {self.ordinal + 1} of its kind"]
        return self.cls + (f" {name!r}" if name else "") + (f" ({', '.join(notes)})" if notes else "")


def without_positions(path: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(step for step in path if not step.startswith("["))


class TrackedMetric(abc.ABC):
    """All that matching needs of one metric on this rank. `adapter.BoundMetric` implements it."""

    identity: Identity  # given by the registry
    history: SyncHistory

    @property
    @abc.abstractmethod
    def updates(self) -> int:
        """The number of updates since its last reset."""

    @abc.abstractmethod
    def capture(self) -> Captured:
        """Its states as they are now, to be lent."""

    @abc.abstractmethod
    def values(self) -> list[object]:
        """Those of the states that are synced, in its layout's order."""

    @abc.abstractmethod
    def obstacle_to_lending(self, channel: Channel) -> Availability | None:
        """Why its states could not go to another rank on this channel, however finished they look."""

    @abc.abstractmethod
    def find_keys(self) -> None:
        """Look for the keys that it and its look-alikes are kept under."""

    @property
    def was_used(self) -> bool:
        return self.updates > 0 or self.history.updates_at_exchange is not None

    @property
    def has_new_data(self) -> bool:
        return self.history.has_new_data(self.updates)


@dataclass
class _Family:
    created: int = 0
    run: CreationRun = field(default_factory=CreationRun)
    live: weakref.WeakValueDictionary[int, TrackedMetric] = field(default_factory=weakref.WeakValueDictionary)


class Registry:
    """The metrics by family.

    An unnamed family lasts for ever, as there are only so many lines of code. There is no end to names, so a
    named family lasts while it has a live metric, or is among the latest few.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.newcomers: weakref.WeakSet[TrackedMetric] = weakref.WeakSet()  # the adapter empties this
        self._families: weakref.WeakValueDictionary[str, _Family] = weakref.WeakValueDictionary()
        self._live: weakref.WeakKeyDictionary[TrackedMetric, _Family] = weakref.WeakKeyDictionary()
        self._unnamed: dict[str, _Family] = {}
        self._latest_named: deque[_Family] = deque(maxlen=_REMEMBERED_NAMES)

    def __iter__(self) -> Iterator[TrackedMetric]:
        return filter(None, [reference() for reference in self._live.keyrefs()])  # safe on any thread

    def __len__(self) -> int:
        return len(self._live)

    def created(self, family: str) -> int:
        """How many metrics of this family there have been."""
        return self._families.get(family, _Family()).created

    def add(self, metric: TrackedMetric, origin: Origin, path: tuple[str, ...], cls: str) -> None:
        """Give the metric the next identity of its family, in place of any that it had."""
        if metric in self._live:
            del self._live[metric].live[metric.identity.ordinal]
        family = self._family_of(Identity(origin, path, cls))
        previous = family.live.get(family.created - 1)
        if previous is None or previous.was_used:
            family.run = CreationRun(start=family.created)
        family.run.length += 1
        family.created += 1
        self._enter(metric, Identity(origin, path, cls, family.created - 1, family.run), family)

    def add_as(self, metric: TrackedMetric, identity: Identity) -> bool:
        """Give the metric this very identity. Returns False if a live metric has that already."""
        family = self._family_of(identity)
        if identity.ordinal in family.live:
            return False
        if identity.ordinal >= family.created:
            family.created, family.run = identity.ordinal + 1, identity.run
        self._enter(metric, dataclasses.replace(identity, keys=None), family)
        return True

    def _family_of(self, identity: Identity) -> _Family:
        family = self._families.setdefault(identity.family, _Family())
        if identity.origin.name:
            self._latest_named.append(family)
        else:
            self._unnamed[identity.family] = family
        return family

    def _enter(self, metric: TrackedMetric, identity: Identity, family: _Family) -> None:
        metric.identity, family.live[identity.ordinal], self._live[metric] = identity, metric, family
        self.newcomers.add(metric)


live_metrics = Registry()
