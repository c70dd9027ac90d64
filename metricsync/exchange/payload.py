"""What one rank sends for one metric, and the check that all the ranks' payloads can be merged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from metricsync.comm import Channel, PendingGather
from metricsync.errors import MismatchError, by_rank
from metricsync.matching import Captured, History, find_epoch_conflict, share
from metricsync.state import Form, RankValue, read
from metricsync.wire import record


@record
class ShardOffer(NamedTuple):
    """Says that a rank could compute a metric in shards. The fields are those of its `Shardable`."""

    description: str
    size: int
    limit: float


@record
class Payload(NamedTuple):
    layout: str
    forms: Sequence[Form]  # one for each state, or none if the states stay behind
    idle: bool
    history: History = History()
    has_cached_value: bool = False
    updates: int | None = None  # sent only where it is needed, as equal manifests are quicker to merge
    attributes: dict[str, object] | None = None  # plain attributes that the class's `compute` needs
    offer: ShardOffer | None = None
    known_keys: str | None = None  # the version of the sender's `KnownKeys`, if a state is keyed
    generator_state: Tensor | None = None  # the sender's, if the class's `compute` draws random numbers


Metadata = Sequence[Sequence[Payload]]  # for each metric, every rank's payload without its data


def metadata_of(pending: PendingGather) -> Metadata:
    return list(zip(*[manifest.metadata for manifest in pending.manifests]))


def values_of_state(ranks: Sequence[int], payloads: Sequence[Payload], index: int) -> list[RankValue]:
    return [RankValue(rank, read(p.forms[index]), p.idle, p.updates or 1) for rank, p in zip(ranks, payloads)]


def check_payloads(channel: Channel, captured: Captured, payloads: Sequence[Payload]) -> None:
    """Raise if the metric cannot be merged. Every rank has the same manifests, and so finds the same."""
    if conflict := _find_conflict(captured, channel.transport.ranks, payloads):
        # Labels can differ between ranks, and the error's text must not.
        labels = share(channel, "labels", lambda: captured.identity.label)
        raise MismatchError(f"{labels[channel.transport.ranks[0]]}: {conflict}")


def _find_conflict(captured: Captured, ranks: Sequence[int], payloads: Sequence[Payload]) -> str | None:
    if len({payload.layout for payload in payloads}) > 1:
        facts = by_rank((rank, payload.layout) for rank, payload in zip(ranks, payloads))
        return (
            f"its states differ between ranks:\n{facts}\nBuild it with the same arguments on "
            "every rank, and call add_state in __init__."
        )
    if conflict := find_epoch_conflict([(rank, one.history) for rank, one in zip(ranks, payloads)]):
        return conflict
    if all(payload.forms for payload in payloads):
        for index, (name, reduction) in enumerate(captured.layout.reductions.items()):
            if conflict := reduction.find_conflict(values_of_state(ranks, payloads, index)):
                return f"state {name!r} differs between ranks:\n{conflict}"
    return None
