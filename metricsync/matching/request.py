"""What this rank asks of an exchange."""

from __future__ import annotations

import enum
from typing import NamedTuple

from metricsync.comm import Topic, make_topic
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import name_some
from metricsync.matching.history import History
from metricsync.matching.plan import Purpose
from metricsync.matching.tracked import TrackedMetric


class Need(enum.Enum):
    """What the caller will do with the metrics that it asks for."""

    ONE_COMPUTE = enum.auto()  # merged states will do, and so will a value that was computed in shards
    MANY_COMPUTES = enum.auto()  # the same, but each result may be merged many times, as inside `synced`
    STATES = enum.auto()  # a value will not do, as for `sync`
    MEETING = enum.auto()  # no states travel: the ranks only make sure that they all came for these metrics


class Request(NamedTuple):
    metrics: dict[TrackedMetric, str]  # each with its key in the dict given to `metricsync.compute`, or ""
    purpose: Purpose = Purpose.TOTAL
    need: Need = Need.ONE_COMPUTE
    dst: int | None = None  # the one member of the group that needs the result
    matched_by_dict_key: bool = False  # the ranks have agreed on the dict keys, so identities do not matter
    withheld: frozenset[str] = frozenset()  # list states of these metrics that are sent as empty
    call_site: str = ""  # of the `compute` that asks, if cached values are in play
    cached: frozenset[TrackedMetric] = frozenset()  # part of the same call, but needed only if a rank asks

    def sends_states_of(self, metric: TrackedMetric) -> bool:
        return self.need is not Need.MEETING or metric not in self.metrics

    def history_of(self, metric: TrackedMetric) -> History:
        history = metric.history_to_send(self.call_site if metric in self.metrics else "")
        if self.sends_states_of(metric):
            return history
        return History(call_site=history.call_site, cached_reads=history.cached_reads)

    def may_keep_cache(self, metric: TrackedMetric) -> bool:
        return bool(self.call_site) and metric in self.metrics and tm.has_cached_value(metric.metric)

    def label(self) -> str:
        names = name_some([metric.identity.label for metric in self.metrics])
        return f"one step of {names}" if self.purpose is Purpose.STEP else names

    def topic(self) -> Topic:
        identities = () if self.matched_by_dict_key else [metric.identity.key for metric in self.metrics]
        return make_topic((self.purpose.value, self.dst, *identities, *self.metrics.values()), self.label)
