"""Decides which metrics of an exchange are computed in shards, and which are gathered.

A rank cannot know the total size before the roll call. If its own part suggests that the total is large, it
leaves the states out of its message. Should the ranks then decide to gather after all, they stage again.
"""

from __future__ import annotations

from collections.abc import Sequence

from metricsync import settings, sharded
from metricsync.comm import Channel
from metricsync.errors import name_some
from metricsync.exchange.payload import Announced, MetricPayload, ShardOffer
from metricsync.matching import Need, Purpose, Request, SyncResult, TrackedMetric


def make_offers(metrics: Sequence[TrackedMetric], request: Request) -> dict[TrackedMetric, ShardOffer]:
    """An offer for each metric that this rank could compute in shards."""
    offers = {}
    for tracked, reason in _reasons_to_gather(metrics, request).items():
        if reason is None:
            metric, above = tracked.metric, settings.current.shard_above
            limit = sharded.break_even_bytes(metric) if above is None else above
            offers[tracked] = ShardOffer(sharded.describe_job(metric), sharded.state_bytes(metric), limit)
    return offers


def choose_sharded(metrics: Sequence[TrackedMetric], announced: Announced) -> list[TrackedMetric]:
    """The same on every rank, as it depends on the manifests alone."""
    return [
        m for m, payloads in zip(metrics, announced) if payloads[0].offer and not _common_reason(payloads)
    ]


def lacks_states(
    metrics: Sequence[TrackedMetric], announced: Announced, chosen: Sequence[TrackedMetric]
) -> bool:
    """Whether a rank has left out the states of a metric that is to be gathered."""
    gathered = (payloads for tracked, payloads in zip(metrics, announced) if tracked not in chosen)
    return any(payload.offer and not payload.forms for payloads in gathered for payload in payloads)


def compute_sharded(
    channel: Channel, request: Request, chosen: Sequence[TrackedMetric], dst: int | None
) -> dict[TrackedMetric, SyncResult]:
    outcomes = sharded.compute_in_shards(
        sharded.Peers(channel, request.label, dst), [m.metric for m in chosen]
    )
    return {tracked: SyncResult(value=outcome.replay) for tracked, outcome in zip(chosen, outcomes)}


def describe_paths(metrics: Sequence[TrackedMetric], request: Request, announced: Announced) -> str:
    """For the debug log: which path each metric took, and why."""
    paths: dict[str, list[str]] = {}
    for (tracked, own_reason), payloads in zip(_reasons_to_gather(metrics, request).items(), announced):
        reason = own_reason or _common_reason(payloads)
        path = (
            f"Gathered, because {reason}" if reason else "Computed in shards, being larger than shard_above"
        )
        paths.setdefault(path, []).append(tracked.identity.cls)
    return " ".join(f"{path}: {name_some(classes)}." for path, classes in paths.items())


def _reasons_to_gather(metrics: Sequence[TrackedMetric], request: Request) -> dict[TrackedMetric, str | None]:
    reasons = {tracked: _own_reason(tracked, request) for tracked in metrics}
    if None in reasons.values():
        travelling = {
            id(value) for tracked in metrics if reasons[tracked] for value in tracked.reader.values()
        }
        for tracked in metrics:
            if not reasons[tracked] and not travelling.isdisjoint(map(id, tracked.reader.values())):
                reasons[tracked] = "a metric that shares its states needs them whole"
    return reasons


def _own_reason(tracked: TrackedMetric, request: Request) -> str | None:
    if reason := sharded.why_not_shardable(tracked.metric):
        return reason
    if request.purpose is not Purpose.TOTAL or (
        tracked in request.metrics and request.need in (Need.STATES, Need.MEETING)
    ):
        return "the call needs the states themselves"
    if tracked.overrides_sync or tracked.has_patched_compute or tracked.reader.local:
        return "it has its own sync or compute, or local states"
    return None


def _common_reason(payloads: Sequence[MetricPayload]) -> str | None:
    offers = [ShardOffer(*payload.offer) for payload in payloads if payload.offer]
    if len(offers) < len(payloads) or len({offer.job for offer in offers}) > 1:
        return "another rank cannot shard it, or has other options"
    if sum(offer.size for offer in offers) <= max(offer.limit for offer in offers):
        return "its states are no larger than shard_above"
    return None
