"""The live metrics of this process, and the counting that gives each its ordinal."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from metricsync.matching.identity import CreationRun, Identity, Origin
from metricsync.matching.tracked import TrackedMetric

_REMEMBERED_NAMES = 32


@dataclass
class _Family:
    created: int = 0
    run: CreationRun = field(default_factory=CreationRun)
    live: weakref.WeakValueDictionary[int, TrackedMetric] = field(default_factory=weakref.WeakValueDictionary)
    has_warned: bool = False


class Registry:
    """The metrics by family.

    An unnamed family lasts for ever, as there are only so many lines of code. There is no end to names, so a
    named family lasts while it has a live metric, or is among the latest few.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._families: weakref.WeakValueDictionary[str, _Family] = weakref.WeakValueDictionary()
        self._live: weakref.WeakKeyDictionary[TrackedMetric, _Family] = weakref.WeakKeyDictionary()
        self._unnamed: dict[str, _Family] = {}
        self._latest_named: deque[_Family] = deque(maxlen=_REMEMBERED_NAMES)

    def __iter__(self) -> Iterator[TrackedMetric]:
        return iter(list(self._live))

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

    def add_unpickled(self, metric: TrackedMetric, identity: Identity) -> bool:
        """Give the metric its stored identity. Returns False if a live metric has that already."""
        family = self._family_of(identity)
        if identity.ordinal in family.live:
            return False
        if identity.ordinal >= family.created:
            family.created, family.run = identity.ordinal + 1, identity.run
        self._enter(metric, identity, family)
        return True

    def warn_if_identity_is_a_guess(self, metric: TrackedMetric) -> None:
        """Look-alikes that were made as their data came may be in another order on other ranks."""
        family = self._live.get(metric)
        if family is None or family.has_warned or not _has_rival(metric, family):
            return
        gc.collect()  # metrics sit in reference cycles, so a discarded rival may only be lingering
        if _has_rival(metric, family):
            family.has_warned = True
            metric.warn_once(
                "and its look-alikes were created at different times, so they are paired across ranks by "
                "their order of creation. If that order can differ between ranks, the values are mixed up. "
                "Give each a name of its own with metricsync.wrap(metric, name=...)."
            )

    def _family_of(self, identity: Identity) -> _Family:
        family = self._families.setdefault(identity.family, _Family())
        if identity.origin.name:
            self._latest_named.append(family)
        else:
            self._unnamed[identity.family] = family
        return family

    def _enter(self, metric: TrackedMetric, identity: Identity, family: _Family) -> None:
        metric.identity, family.live[identity.ordinal], self._live[metric] = identity, metric, family


def _has_rival(metric: TrackedMetric, family: _Family) -> bool:
    own = metric.identity
    return own.run.length < family.created and any(
        sibling.identity.run != own.run
        and (sibling.has_new_data or (ordinal > own.ordinal and sibling.was_used))
        for ordinal, sibling in list(family.live.items())
    )


live_metrics = Registry()
