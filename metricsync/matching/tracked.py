"""What metricsync keeps about one metric on one rank."""

from __future__ import annotations

import enum
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torchmetrics import Metric, MetricCollection

from metricsync.compat import torchmetrics_names as tm
from metricsync.matching.history import History, SyncHistory
from metricsync.matching.identity import Identity
from metricsync.matching.snapshot import Snapshot
from metricsync.state import StateReader


class Nesting(enum.Enum):
    """How a metric sits in its parent. The values are stored in pickles."""

    FREE = ""  # in no other Metric, or in one that computes it as it stands
    NESTED = "nested"  # in a Metric that may fill it during its own compute
    WINDOWED = "windowed"  # in Running, which does


class SyncResult(NamedTuple):
    """What an exchange gives a metric: merged states, a value, or neither if its cache still holds."""

    merge: Callable[[], dict[str, object]] | None = None  # builds the merged states afresh on each call
    value: Callable[[], object] | None = None  # gives what the class's `compute` would
    plain_states: tuple[str, ...] = ()  # merged states that hold Python items, which stock would not gather


KEEP_CACHE = SyncResult()


class HeldResult(NamedTuple):
    """A result that waits for its metric's `compute`. It is valid while the state matches the snapshot."""

    result: SyncResult
    snapshot: Snapshot


class TrackedMetric:
    identity: Identity  # given by the registry

    def __init__(self, metric: Metric, nesting: Nesting) -> None:
        self.metric, self.nesting = metric, nesting
        self.reader = StateReader(metric)
        self.history = SyncHistory()
        self.collection: weakref.ref[MetricCollection] | None = None  # its parent, if that is a collection
        self.has_patched_compute = False  # its `compute` is more than the class's in torchmetrics' wrapper
        self.call_site = ""  # of the running `compute`, while that is one that syncs by itself
        self.has_inherited_path = False  # a copy starts with the path of its original
        self.prefetched: HeldResult | None = None
        self._warned: set[str] = set()
        cls = type(metric)
        self.overrides_sync = cls.sync is not Metric.sync or tm.has_own_sync_dist(cls)
        self.syncs_in_compute = tm.syncs_in_compute(cls)

    @property
    def updates(self) -> int:
        return tm.update_count(self.metric)

    @property
    def was_used(self) -> bool:
        return self.updates > 0 or self.history.updates_at_exchange is not None

    @property
    def has_new_data(self) -> bool:
        return self.history.has_new_data(self.updates)

    def would_sync(self) -> bool:
        """Whether its next `compute` without a cached value would sync exactly the state that it has now."""
        metric = self.metric
        if self.overrides_sync or not (self.syncs_in_compute and tm.compute_would_sync(metric)):
            return False
        return bool(self.reader.states) and metric.distributed_available_fn()

    def history_to_send(self, call_site: str) -> History:
        if tm.in_forward(self.metric):
            return History()
        history = self.history.summary(call_site)
        if self.nesting is Nesting.FREE:
            return history
        # A parent resets its child as often as it likes, so the number of resets means nothing.
        return history._replace(failed=False, resets=0, resets_before_exchange=0)

    def hold(self, result: SyncResult) -> HeldResult:
        return HeldResult(result, Snapshot((self.updates, self.history.resets), self.reader.values()))

    def is_valid(self, held: HeldResult) -> bool:
        return held.snapshot.matches((self.updates, self.history.resets), self.reader.values())

    def prefetched_result(self) -> SyncResult | None:
        return self.prefetched.result if self.prefetched and self.is_valid(self.prefetched) else None

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self.identity.label} {text}", stacklevel=2)
