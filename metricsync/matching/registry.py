"""The live metrics of this process, and the counting that gives each its ordinal."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from metricsync.matching.identity import CreationRun, Identity, Origin
from metricsync.matching.tracked import TrackedMetric


@dataclass
class _Family:
    created: int = 0
    run: CreationRun = field(default_factory=CreationRun)


class Registry:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._families: dict[str, _Family] = {}
        self._live: weakref.WeakValueDictionary[str, TrackedMetric] = weakref.WeakValueDictionary()

    def __iter__(self) -> Iterator[TrackedMetric]:
        return iter(list(self._live.values()))

    def __len__(self) -> int:
        return len(self._live)

    def created(self, family: str) -> int:
        """How many metrics of this family there have ever been."""
        return self._families[family].created if family in self._families else 0

    def add(self, metric: TrackedMetric, origin: Origin, path: tuple[str, ...], cls: str) -> None:
        """Give the metric the next identity of its family, in place of any that it had."""
        if hasattr(metric, "identity"):
            self._live.pop(metric.identity.key, None)
        name = Identity(origin, path, cls).family
        family = self._families.setdefault(name, _Family())
        previous = self._live.get(f"{name}#{family.created - 1}")
        if previous is None or previous.was_used:
            family.run = CreationRun(start=family.created)
        family.run.length += 1
        metric.identity = Identity(origin, path, cls, family.created, family.run)
        family.created += 1
        self._live[metric.identity.key] = metric

    def add_unpickled(self, metric: TrackedMetric, identity: Identity) -> bool:
        """Give the metric its stored identity. Returns False if a live metric has that already."""
        if identity.key in self._live:
            return False
        family = self._families.setdefault(identity.family, _Family())
        if identity.ordinal >= family.created:
            family.created, family.run = identity.ordinal + 1, identity.run
        metric.identity = identity
        self._live[identity.key] = metric
        return True


live_metrics = Registry()
