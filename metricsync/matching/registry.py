"""The live metrics of this process: the identity of each, and what has happened to it since its last sync."""

from __future__ import annotations

import abc
import dataclasses
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torchmetrics import Metric

from metricsync.callsite import CallStack, find_call_stack
from metricsync.comm import Channel
from metricsync.matching.decision import Availability
from metricsync.matching.identity import Identity, Origin, find_containers
from metricsync.matching.request import Captured, History

_REMEMBERED_NAMES = 32


class SyncHistory:
    """What has happened to one metric on this rank since its latest exchange.

    `summary` gives the part that the other ranks need, to check that all are in the same epoch. In every
    method, `updates` is the metric's update count.
    """

    def __init__(self) -> None:
        self.updates_at_exchange: int | None = None
        self.resets = 0
        self.total_resets = self.total_loads = 0  # which no exchange sets back
        self.any_rank_had_data = False  # at the latest exchange, unless the metric has been reset since
        self.sync_call_stacks: set[CallStack] = set()  # the calls of `compute` in which it has synced
        self._cached_reads: dict[str, int] = {}
        self._exchanges = self._resets_before_exchange = 0
        self._had_data = False
        self._resets_before_latest = 0
        self._failed_since_reset = False
        self._failed_at: tuple[int, int] | None = None  # resets and updates

    def summary(self, call: CallStack | None = None) -> History:
        exchanged = self.updates_at_exchange is not None
        return History(
            holds_old_data=self._had_data and not self.resets,
            was_reset=exchanged and self.resets > 0,
            failed=self._failed_at is not None,
            resets=self.resets,
            exchanges_modulo_3=self._exchanges % 3,
            resets_before_exchange=self._resets_before_exchange,
            call_stack=call.frames if call else "",
            cached_reads=self._reads_beside(call or find_call_stack()) if self._cached_reads else (),
        )

    def _reads_beside(self, call: CallStack) -> tuple[tuple[str, int], ...]:
        """Leaves out the outer frames that a read shares with the call, since launchers differ by rank."""
        reads = []
        for frames, count in self._cached_reads.items():
            inner, outer = frames.split(), call.frames.split()
            while inner and outer and inner[-1] == outer[-1]:
                del inner[-1], outer[-1]
            reads.append((" ".join(inner), count))
        return tuple(reads)

    def has_new_data(self, updates: int) -> bool:
        """True if the metric holds data that no exchange has seen."""
        return updates > 0 and (self.resets > 0 or updates != self.updates_at_exchange)

    def has_just_failed(self, updates: int) -> bool:
        """True if a sync failed here, perhaps not on the other ranks, and the metric is untouched since."""
        return self._failed_at == (self.resets, updates)

    def note_exchange(self, updates: int, idle: bool, any_rank_had_data: bool) -> None:
        self.updates_at_exchange = updates
        self._had_data, self.any_rank_had_data = not idle, any_rank_had_data
        self._exchanges, self._resets_before_exchange = self._exchanges + 1, self.resets
        self.resets, self._failed_at = 0, None
        self._cached_reads.clear()

    def note_cached_read(self, call: CallStack) -> None:
        self._cached_reads[call.frames] = self._cached_reads.get(call.frames, 0) + 1

    def forget_cached_reads(self) -> None:
        self._cached_reads.clear()

    def note_load(self) -> None:
        """A loaded state may be from any epoch, as in a rollback, so there is nothing left to compare."""
        self.updates_at_exchange, self._had_data, self.resets = None, False, 0
        self.total_loads += 1

    def note_failure(self, updates: int, on_every_rank: bool) -> None:
        self._failed_since_reset = True
        if not on_every_rank:
            self._failed_at = self.resets, updates

    def note_reset(self, updates: int) -> None:
        """`resets` counts epochs, so a reset straight after another does not add to it."""
        self._resets_before_latest, self.any_rank_had_data = self.resets, False
        if self._failed_since_reset or not self.resets or updates:
            self.resets += 1
        self._failed_since_reset = False
        self.total_resets += 1

    def forget_latest_reset(self) -> None:
        self.total_resets -= 1
        self.resets = self._resets_before_latest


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
        # The likenesses of the metrics that ranks have called in different orders.
        self.reordered: set[str] = set()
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


def find_keys(wanted: Iterable[TrackedMetric]) -> None:
    """Search the heap for the keys of these metrics, and of all their look-alikes."""
    if likenesses := {metric.identity.likeness for metric in wanted}:
        find_containers([metric for metric in live_metrics if metric.identity.likeness in likenesses])
