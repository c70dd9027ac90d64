"""What one rank sends for one metric, and the check that all the ranks' payloads can be merged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from metricsync.comm import Channel, Delivery
from metricsync.errors import MismatchError, StateError, by_rank
from metricsync.matching import History, Nesting, Request, TrackedMetric, find_epoch_conflict, share
from metricsync.state import Form, Kind, RankValue, SyncableState, describe_only, encode, find_conflict, read
from metricsync.wire import Unsendable

_SLICED_ELEMENTS = 2**18  # a float sum of this size is added in slices, and not gathered

# Forms that have been encoded already, so that metrics that share a state encode and send it once.
Encoded = dict[tuple[int, Kind, bool], Form]


class ShardOffer(NamedTuple):
    """Says that a rank could compute a metric in shards."""

    job: str  # the class and its options, which must be equal on every rank
    size: int  # of this rank's states, in bytes
    limit: float  # this rank's `shard_above`


class MetricPayload(NamedTuple):
    """It travels as a plain tuple. The defaults make a payload without states."""

    layout: str = ""
    forms: Sequence[Form] = ()  # one for each state, or none if the states stay behind
    idle: bool = False
    history: tuple[Any, ...] = tuple(History())
    keeps_cache: bool = False  # its cached value will do, unless another rank has news
    updates: int | None = None  # sent only where needed, as equal manifests are quicker to merge
    attributes: dict[str, object] | None = None  # plain attributes that the class's `compute` needs
    offer: tuple[str, int, float] | None = None  # a `ShardOffer`


Announced = Sequence[Sequence[MetricPayload]]  # for each metric, every rank's payload without its data


def encode_states(tracked: TrackedMetric, request: Request, encoded: Encoded) -> list[Form]:
    reader = tracked.reader
    forms: list[Form] = []
    for state, value in zip(reader.states, reader.values()):
        if state.name in request.withheld and tracked in request.metrics:
            forms.append([])
            continue
        key = id(value), state.kind, state.reduction == "sum"
        if key not in encoded:
            try:
                encoded[key] = _encode(state, reader.correction.as_sent(state.name, value))
            except Unsendable as error:
                raise unsendable_state(tracked, state, error) from None
        forms.append(encoded[key])
    return forms


def make_payload(
    tracked: TrackedMetric, request: Request, forms: list[Form], offer: ShardOffer | None
) -> MetricPayload:
    reader = tracked.reader
    counted = tracked.nesting is Nesting.WINDOWED or any(state.reduction == "mean" for state in reader.states)
    return MetricPayload(
        layout=reader.layout,
        forms=forms,
        idle=reader.is_idle(),
        history=tuple(request.history_of(tracked)),
        keeps_cache=request.may_keep_cache(tracked),
        updates=tracked.updates if counted else None,
        attributes={name: getattr(tracked.metric, name, None) for name in reader.correction.carried} or None,
        offer=offer and (offer.job, offer.size, offer.limit),
    )


def _encode(state: SyncableState, value: object) -> Form:
    form = encode(state, value)
    if state.reduction == "sum" and isinstance(form, Tensor) and form.is_floating_point():
        return describe_only(form) if form.numel() >= _SLICED_ELEMENTS else form
    return form


def unsendable_state(tracked: TrackedMetric, state: SyncableState, error: Unsendable) -> StateError:
    return StateError(
        f"state {state.name!r} of {tracked.identity.label} holds {error} To leave it on its rank instead, "
        f"use metricsync.wrap(metric, local=[{state.name!r}])."
    )


def values_of_state(ranks: Sequence[int], payloads: Sequence[MetricPayload], index: int) -> list[RankValue]:
    return [RankValue(rank, read(one.forms[index]), one.idle) for rank, one in zip(ranks, payloads)]


def announced_payloads(delivery: Delivery) -> Announced:
    by_metric = zip(*[manifest.outline for manifest in delivery.manifests])
    return [[MetricPayload(*fields) for fields in by_rank] for by_rank in by_metric]


def check_payloads(channel: Channel, metrics: Sequence[TrackedMetric], announced: Announced) -> None:
    """Raise if a metric cannot be merged. Every rank has the same manifests, and so finds the same."""
    for tracked, payloads in zip(metrics, announced):
        if conflict := _find_conflict(tracked.reader.states, channel.info.ranks, payloads):
            tracked.history.forget_cached_reads()  # every rank hears of them now
            # Labels can differ between ranks, and the error's text must not.
            labels = share(channel, "labels", lambda: tracked.identity.label)  # noqa: B023
            raise MismatchError(f"{labels[channel.info.ranks[0]]}: {conflict}")


def _find_conflict(
    states: Sequence[SyncableState], ranks: Sequence[int], payloads: Sequence[MetricPayload]
) -> str | None:
    if len({payload.layout for payload in payloads}) > 1:
        facts = by_rank((rank, payload.layout) for rank, payload in zip(ranks, payloads))
        return (
            f"its states differ between ranks:\n{facts}\nBuild it with the same arguments on "
            "every rank, and call add_state in __init__."
        )
    if conflict := find_epoch_conflict([(rank, History(*one.history)) for rank, one in zip(ranks, payloads)]):
        return conflict
    for index, state in enumerate(states if all(payload.forms for payload in payloads) else ()):
        if conflict := find_conflict(state, values_of_state(ranks, payloads, index)):
            return conflict
    return None
