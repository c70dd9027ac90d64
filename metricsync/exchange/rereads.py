"""Decides when a `compute` with no new data may keep its cached value.

A rank that calls `compute` again from the same line, with no new data, is either idle in this step of a loop,
or is reading the value once more than the other ranks do. The first needs the others' news, and the second
must not wait for them. So the rank makes an optional call, which ends in one of these ways.

| The other ranks | What happens |
|---|---|
| Come for the same metrics | An ordinary exchange. |
| Start a later collective, come for a gather, or leave the job | The cached value stands. |
| Come for other metrics, and have no news for these | The cached value stands. |
| Come for other metrics, and have news for these | They compute in another order, and the ranks negotiate. |
| Have reset these metrics | They are in the next epoch. The cached value stands. |

Ranks name a metric here by its position in its latest exchange, which they all know alike.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from metricsync.comm import Channel, OthersHaveGonePast, device_progress, has_more_collectives
from metricsync.compat.torch_names import collectives_on_all_groups
from metricsync.matching import Purpose, Request, TrackedMetric, share
from metricsync.wire import record

ExchangeId = tuple[int, int]  # the number of the exchange on its channel, and the metric's position in it


class _LatestExchange(NamedTuple):
    id: ExchangeId
    updates: int
    resets: int
    loads: int


@record
class Reread(NamedTuple):
    """What a rank that makes an optional call tells the others."""

    ids: list[ExchangeId]
    has_data: bool  # of its own, from the epoch of the cached values


@record
class RereadReply(NamedTuple):
    """What has become of the reread metrics on one rank."""

    needed: list[ExchangeId]  # it has news for them, or is asking for them itself
    reset: list[ExchangeId]
    collectives: dict[str, int]


class Rereads:
    """One channel's record of each metric's latest exchange. Get it as `channel.state(Rereads)`."""

    def __init__(self) -> None:
        self._latest: weakref.WeakKeyDictionary[TrackedMetric, _LatestExchange] = weakref.WeakKeyDictionary()
        # Metrics that another rank has reread while this one came for something else. If the ranks compute in
        # different orders, this rank has yet to make that call, and must then not wait for the other. Each
        # has the count of the user's collectives, because the next of those ends the step.
        self._reread_by_others: weakref.WeakKeyDictionary[TrackedMetric, int] = weakref.WeakKeyDictionary()

    def note_exchange(self, channel: Channel, metrics: Sequence[TrackedMetric]) -> None:
        number = channel.roll_call.commits
        for position, metric in enumerate(metrics):
            history = metric.history
            self._latest[metric] = _LatestExchange(
                (number, position), metric.updates, history.total_resets, history.total_loads
            )
        if self._reread_by_others:
            for metric in metrics:
                self._reread_by_others.pop(metric, None)

    def is_reread(self, request: Request[TrackedMetric]) -> bool:
        """Whether the request has a cached value for every metric, which makes it an optional call."""
        for metric, captured in request.metrics.items():
            if not (captured.has_cached_value and metric in self._latest):
                return False
        return request.purpose is Purpose.TOTAL and bool(request.metrics)

    def needs_no_call(self, channel: Channel, request: Request[TrackedMetric]) -> bool:
        """Whether an earlier call has shown already that the other ranks will not come for this reread."""
        counts = {self._reread_by_others.pop(metric, None) for metric in request.metrics}
        return channel.is_left_behind() or (None not in counts and counts == {_users_collectives(channel)})

    def settle(self, channel: Channel, request: Request[TrackedMetric]) -> bool:
        """Every rank calls this after an opening round in which some, but not all, reread the same metrics.

        Raises `OthersHaveGonePast` if this rank keeps its cached values. Returns True if only other ranks do,
        so that this one must open again, and False if the ranks are to go on with the exchange.
        """
        own = None
        if self.is_reread(request):
            has_data = any(captured.history.holds_old_data for captured in request.metrics.values())
            own = Reread(self._ids((*request.metrics, *request.cached)), has_data)
        by_rank = share(channel, "rereads", lambda: own)
        rereads = {rank: reread for rank, reread in by_rank.items() if reread}
        ids = {exchange_id for reread in rereads.values() for exchange_id in reread.ids}
        metrics = {latest.id: metric for metric, latest in self._latest.items() if latest.id in ids}
        replies = share(
            channel, "news", lambda: self._reply(request, ids, metrics, is_reread=own is not None)
        )

        if len(rereads) == len(by_rank):
            # Then no rank is known to be ahead. The extra read is that of the metric that was exchanged last.
            newest = max(ids)
            rereads = {rank: reread for rank, reread in rereads.items() if newest in reread.ids}
        passed = {
            rank for rank, reread in rereads.items() if _was_passed(reread, replies[rank], replies.values())
        }
        needed = {exchange_id for reply in replies.values() for exchange_id in reply.needed}
        current = {rank for rank, reread in rereads.items() if needed.isdisjoint(reread.ids)} - passed
        for exchange_id in {exchange_id for rank in current for exchange_id in rereads[rank].ids}:
            if (metric := metrics.get(exchange_id)) and metric not in request.metrics:
                self._reread_by_others[metric] = _users_collectives(channel)
        if channel.transport.ranks[channel.transport.rank] in passed | current:
            raise OthersHaveGonePast
        return bool(passed | current)

    def _ids(self, metrics: Iterable[TrackedMetric]) -> list[ExchangeId]:
        return [self._latest[metric].id for metric in metrics if metric in self._latest]

    def _reply(
        self,
        request: Request[TrackedMetric],
        ids: set[ExchangeId],
        metrics: dict[ExchangeId, TrackedMetric],
        is_reread: bool,
    ) -> RereadReply:
        if any(captured.history.failed for captured in request.metrics.values()):
            return RereadReply(list(ids), [], {})  # it may have missed the exchange that the ids name
        needed, reset = [], []
        for exchange_id, metric in metrics.items():
            latest, history = self._latest[metric], metric.history
            was_reset = history.total_resets != latest.resets and history.total_loads == latest.loads
            has_news = (metric.updates, history.total_loads) != (latest.updates, latest.loads)
            if (has_news and not was_reset) or (metric in request.metrics and not is_reread):
                needed.append(exchange_id)
            if was_reset:
                reset.append(exchange_id)
        return RereadReply(needed, reset, device_progress())


def _was_passed(reread: Reread, own: RereadReply, replies: Iterable[RereadReply]) -> bool:
    """Whether another rank is in a later step than the rank that rereads, whatever news it has.

    A rank without data need not reset its metric, so it may be in the same epoch as one that has done so.
    """
    return any(
        has_more_collectives(reply.collectives, own.collectives)
        or (reread.has_data and set(reread.ids) <= set(reply.reset))
        for reply in replies
    )


def _users_collectives(channel: Channel) -> int:
    return collectives_on_all_groups() - channel.collectives_run
