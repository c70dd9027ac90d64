"""Decides which metrics of an exchange are computed in shards. Each is known by its position in it.

A rank cannot know the total size before the roll call. If its own part suggests that the total is large, it
leaves the states out of its message. Should the ranks then decide to gather after all, they stage again.
"""

from __future__ import annotations

from collections.abc import Sequence

from metricsync import sharded
from metricsync.comm import PendingGather
from metricsync.errors import name_some
from metricsync.exchange.payload import Metadata, Payload, ShardOffer
from metricsync.matching import Captured, Shardable, Value


def make_offers(captures: Sequence[Captured]) -> dict[int, ShardOffer]:
    """An offer for each metric that this rank could compute in shards."""
    return {
        index: ShardOffer(one.description, one.size, one.limit)
        for index, one in enumerate(_shardables(captures))
        if isinstance(one, Shardable)
    }


def choose(metadata: Metadata) -> set[int]:
    """The same on every rank, as it depends on the manifests alone."""
    return {index for index, one in enumerate(metadata) if one[0].offer and not _reason_to_gather(one)}


def lacks_states(metadata: Metadata, chosen: set[int]) -> bool:
    """Whether a rank has left out the states of a metric that is to be gathered."""
    gathered = (payloads for index, payloads in enumerate(metadata) if index not in chosen)
    return any(payload.offer and not payload.forms for payloads in gathered for payload in payloads)


def compute(pending: PendingGather, captures: Sequence[Captured], chosen: set[int]) -> dict[int, Value]:
    metrics = {i: one.metric for i in sorted(chosen) if isinstance(one := captures[i].shardable, Shardable)}
    if not metrics:
        return {}
    peers = sharded.Peers(pending.channel, pending.label, pending.dst)
    outcomes = sharded.compute_in_shards(peers, list(metrics.values()))
    return {index: Value(outcome.replay) for index, outcome in zip(metrics, outcomes)}


def describe_paths(captures: Sequence[Captured], metadata: Metadata) -> str:
    """For the debug log: which path each metric took, and why."""
    paths: dict[str, list[str]] = {}
    for captured, own, payloads in zip(captures, _shardables(captures), metadata):
        reason = own if isinstance(own, str) else _reason_to_gather(payloads)
        path = (
            f"Gathered, because {reason}" if reason else "Computed in shards, being larger than shard_above"
        )
        paths.setdefault(path, []).append(captured.identity.cls)
    return " ".join(f"{path}: {name_some(classes)}." for path, classes in paths.items())


def _shardables(captures: Sequence[Captured]) -> list[Shardable | str]:
    travelling = {id(value) for one in captures if isinstance(one.shardable, str) for value in one.values}
    return [
        one.shardable
        if isinstance(one.shardable, str) or travelling.isdisjoint(map(id, one.values))
        else "a metric that shares its states needs them whole"
        for one in captures
    ]


def _reason_to_gather(payloads: Sequence[Payload]) -> str | None:
    offers = [payload.offer for payload in payloads if payload.offer]
    if len(offers) < len(payloads) or len({offer.description for offer in offers}) > 1:
        return "another rank cannot shard it, or has other options"
    if sum(offer.size for offer in offers) <= max(offer.limit for offer in offers):
        return "its states are no larger than shard_above"
    return None
