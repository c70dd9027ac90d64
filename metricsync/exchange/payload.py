"""What one rank sends for one metric, and the check that all the ranks' payloads can be merged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metricsync.comm import Delivery, share
from metricsync.errors import MismatchError, StateError, by_rank
from metricsync.matching import History, Nesting, TrackedMetric, find_epoch_conflict
from metricsync.state import Form, Kind, RankValue, SyncableState, encode, find_conflict, read
from metricsync.wire import Unsendable

# Forms that have been encoded already, so that metrics that share a state encode and send it once.
Encoded = dict[tuple[int, Kind, bool], Form]


class MetricPayload(NamedTuple):
    """It travels as a plain tuple. The defaults make a payload without states."""

    layout: str = ""
    forms: Sequence[Form] = ()  # one for each state
    idle: bool = False
    history: tuple[bool, bool, bool, int] = tuple(History())  # type: ignore[assignment]
    updates: int | None = None  # sent only where needed, as equal manifests are quicker to merge
    attributes: dict[str, object] | None = None  # plain attributes that the class's `compute` needs


def make_payload(tracked: TrackedMetric, encoded: Encoded) -> MetricPayload:
    reader, forms = tracked.reader, []
    for state, value in zip(reader.states, reader.values()):
        key = id(value), state.kind, state.reduction == "sum"
        if key not in encoded:
            try:
                encoded[key] = encode(state, value)
            except Unsendable as error:
                raise unsendable_state(tracked, state, error) from None
        forms.append(encoded[key])
    counted = tracked.nesting is Nesting.WINDOWED or any(state.reduction == "mean" for state in reader.states)
    return MetricPayload(
        layout=reader.layout,
        forms=forms,
        idle=reader.is_idle(),
        history=(*tracked.history_to_send(),),
        updates=tracked.updates if counted else None,
        attributes={name: getattr(tracked.metric, name, None) for name in reader.correction.carried} or None,
    )


def unsendable_state(tracked: TrackedMetric, state: SyncableState, error: Unsendable) -> StateError:
    return StateError(f"state {state.name!r} of {tracked.identity.label} holds {error}")


def values_of_state(ranks: Sequence[int], payloads: Sequence[MetricPayload], index: int) -> list[RankValue]:
    return [RankValue(rank, read(one.forms[index]), one.idle) for rank, one in zip(ranks, payloads)]


def check_payloads(metrics: Sequence[TrackedMetric], delivery: Delivery) -> None:
    """Raise if a metric cannot be merged. This needs only the manifests, so every rank finds the same."""
    if delivery.identical:
        return
    channel = delivery.channel
    for position, tracked in enumerate(metrics):
        payloads = [MetricPayload(*manifest.outline[position]) for manifest in delivery.manifests]
        if conflict := _find_conflict(tracked.reader.states, channel.info.ranks, payloads):
            # Labels can differ between ranks, and the error's text must not.
            labels = share(channel, "labels", lambda: "an error", lambda: tracked.identity.label)  # noqa: B023
            raise MismatchError(f"{labels[0]}: {conflict}")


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
    for index, state in enumerate(states[: len(payloads[0].forms)]):
        if conflict := find_conflict(state, values_of_state(ranks, payloads, index)):
            return conflict
    return None
