"""What one rank sends for one metric, and what all the ranks' offers make together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from metricsync import compact
from metricsync.delivery import Delivery
from metricsync.errors import MismatchError, by_rank, name_ranks
from metricsync.state import Part, SyncableState

IDLE = 1  # no update, and every state at its default
# The rest tell what has happened since the metric's last exchange.
HOLDS_OLD_DATA = 2  # it had data then, and was not reset
WAS_RESET = 4
FAILED = 8  # an attempt to sync it raised, on this rank and perhaps not on the others
RESETS = 16  # times the number of resets


class Offer(NamedTuple):
    """Travels as a plain tuple. `updates` and `carried` are None unless the metric's class needs them."""

    layout: str
    flags: int
    updates: int | None
    carried: dict[str, Any] | None
    forms: list[Any]


def describe_layout(states: Sequence[SyncableState]) -> str:
    def rule(state: SyncableState) -> str:
        return "a function" if callable(state.reduction) else str(state.reduction)

    return ", ".join(f"{state.name} ({rule(state)})" for state in states)


def _parts(ranks: Sequence[int], offers: Sequence[Offer], index: int) -> list[Part]:
    return [Part(rank, compact.read(o.forms[index]), bool(o.flags & IDLE)) for rank, o in zip(ranks, offers)]


def check(states: Sequence[SyncableState], ranks: Sequence[int], offers: Sequence[Offer]) -> None:
    """Raise if the offers cannot be merged. Outlines will do, and give every rank the same verdict."""
    if len({offer.layout for offer in offers}) > 1:
        facts = by_rank((rank, offer.layout) for rank, offer in zip(ranks, offers))
        raise MismatchError(
            f"its states differ between ranks:\n{facts}\nBuild it with the same arguments on "
            "every rank, and call add_state in __init__."
        )
    old = [rank for rank, offer in zip(ranks, offers) if offer.flags & HOLDS_OLD_DATA]
    new = [rank for rank, offer in zip(ranks, offers) if offer.flags & WAS_RESET]
    if old and new:
        raise MismatchError(
            f"since its last sync it was reset on {name_ranks(new)} but not on {name_ranks(old)}, "
            "so a merge would mix two epochs. Call reset() on every rank."
        )
    # A rank that swallowed the error and went on may be an epoch ahead of one that never saw it.
    if any(offer.flags & FAILED for offer in offers) and len({offer.flags // RESETS for offer in offers}) > 1:
        facts = by_rank((rank, f"reset {offer.flags // RESETS} times") for rank, offer in zip(ranks, offers))
        raise MismatchError(
            f"an earlier sync failed, and the ranks may be in different epochs:\n{facts}\nAfter an error, "
            "retry on every rank. To go on, call reset() on the ranks that are behind."
        )
    for index, state in enumerate(states):
        if conflict := state.find_conflict(_parts(ranks, offers, index)):
            raise MismatchError(conflict)


class Result:
    """One metric's share of a delivery. It merges on demand, so that a batch holds one merge at a time."""

    def __init__(
        self, states: Sequence[SyncableState], own: Offer, delivery: Delivery | None = None, position: int = 0
    ) -> None:
        self.states, self._own, self._delivery, self._position = states, own, delivery, position
        self._offers: list[Offer] = []

    @property
    def offers(self) -> list[Offer]:
        if self._delivery is None:
            return [self._own]
        if not self._offers:
            self._offers = [Offer(*value[self._position]) for value in self._delivery.values]
        return self._offers

    def merge(self, devices: Sequence[torch.device], empty_dtype: torch.dtype) -> dict[str, Any]:
        offers = self.offers
        return {
            state.name: state.merge(_parts(range(len(offers)), offers, index), device, empty_dtype)
            for index, (state, device) in enumerate(zip(self.states, devices))
        }
