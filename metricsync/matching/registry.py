"""The live metrics of this process, and the identity that each is given when it is created."""

from __future__ import annotations

import abc
import dataclasses
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torchmetrics import Metric

from metricsync.comm import Channel
from metricsync.matching.history import SyncHistory
from metricsync.matching.identity import Identity, Origin

if TYPE_CHECKING:
    from metricsync.matching.decision import Availability
    from metricsync.matching.request import Captured

_REMEMBERED_NAMES = 32


class TrackedMetric(abc.ABC):
    """All that matching needs of one metric on this rank. `adapter.BoundMetric` implements it."""

    metric: Metric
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

    @property
    def was_used(self) -> bool:
        return self.updates > 0 or self.history.updates_at_exchange is not None

    @property
    def has_new_data(self) -> bool:
        return self.history.has_new_data(self.updates)


@dataclass
class _Family:
    created: int = 0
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
        self.reordered: set[str] = (
            set()
        )  # the likenesses of metrics that ranks have called in different orders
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
        family.created += 1
        self._enter(metric, Identity(origin, path, cls, family.created - 1), family)

    def add_as(self, metric: TrackedMetric, identity: Identity) -> bool:
        """Give the metric this very identity. Returns False if a live metric has that already."""
        family = self._family_of(identity)
        if identity.ordinal in family.live:
            return False
        family.created = max(family.created, identity.ordinal + 1)
        self._enter(metric, dataclasses.replace(identity, kept_under=None), family)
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
