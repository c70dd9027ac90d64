"""One exchange of metric states: offer, roll call, negotiate if the ranks differ, check, and move."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch

from metricsync import offer, repeats
from metricsync.channel import Channel
from metricsync.delivery import Delivery
from metricsync.errors import MismatchError, StateError, SyncError, name_some
from metricsync.loans import Ledger
from metricsync.negotiation import Lender, negotiate
from metricsync.offer import Offer, Result
from metricsync.plan import Purpose
from metricsync.private.torch_names import is_profiling
from metricsync.repeats import Repeater
from metricsync.rollcall import Request, make_tag
from metricsync.state import SyncableState
from metricsync.tally import Tally, Totals
from metricsync.wire import Packed, Unsendable

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Member(Lender, Repeater, Protocol):
    """A metric, as an exchange sees it."""

    @property
    def states(self) -> Sequence[SyncableState]: ...

    def offer(self, encoded: dict[Any, Any]) -> Offer:
        """`encoded` lets metrics that share a state encode and send it once."""

    def note_exchange(self, idle: bool) -> None: ...

    def note_failure(self, everywhere: bool) -> None: ...


def eagerly(function: Callable[..., _T], *args: Any) -> _T:
    """Call an exchange outside any `torch.compile` graph, and under our profiler label."""
    if torch.compiler.is_compiling():
        return cast(_T, torch.compiler.disable(eagerly)(function, *args))
    if is_profiling():
        with torch.profiler.record_function("metricsync::exchange"):
            return function(*args)
    return function(*args)


def is_watched() -> bool:
    """Whether a profiler or a log would show an exchange."""
    return is_profiling() or logger.isEnabledFor(logging.DEBUG)


def fetch(
    channel: Channel,
    members: Sequence[Member],
    purpose: str = Purpose.TOTAL,
    slots: list[str] | None = None,
    dst: int | None = None,
    agreed: bool = False,
) -> Sequence[Result | Totals]:
    """Each member's result. With `agreed`, the ranks have matched the slots, and identities do not matter."""
    ledger, slots = channel.ledger, slots or [""] * len(members)
    while True:
        waiting, their_slots = list(members), slots
        if not (ledger.is_clear or agreed or purpose == Purpose.STEP):
            waiting = [member for member in members if member not in ledger]
            their_slots = [slot for member, slot in zip(members, slots) if member not in ledger]
        if not waiting:
            return _take_loans(ledger, members)
        try:
            served, results = _serve(channel, waiting, their_slots, purpose, dst, agreed)
        except SyncError:
            for member in waiting if purpose == Purpose.TOTAL else ():
                member.note_failure(everywhere=channel.in_step)
            raise
        if served == list(members):
            if agreed:
                ledger.supersede(members)
            return results
        if purpose == Purpose.STEP:
            return [results[served.index(member)] for member in members]
        for member, result in zip(served, results):
            ledger.lend(member, result)


def _take_loans(ledger: Ledger, members: Sequence[Member]) -> list[Result | Totals]:
    try:
        return [ledger.take(member) for member in members]
    except SyncError:  # a void loan, which the other ranks have yet to hear of
        for member in members:
            member.note_failure(everywhere=False)
        raise


def _serve(
    channel: Channel, members: list[Member], slots: list[str], purpose: str, dst: int | None, agreed: bool
) -> tuple[list[Member], Sequence[Result | Totals]]:
    """One exchange. It may serve other metrics than `members`, to help the ranks that asked for them."""
    start = time.perf_counter()
    label = functools.partial(_label, members, purpose)
    key, tensors = repeats.describe(members, purpose, slots, dst, agreed)
    offers: list[Offer] = []
    if channel.ledger.is_clear and (repeat := channel.repeats.get(key)):
        request = repeat.request
        records = channel.call(request, repeat.record(tensors))
        if records and (totals := repeat.reduce(records)):
            _conclude(members, purpose, (), repeat.size, start)
            return members, totals
        delivery = channel.deliver(request, _pack(members, offers), records, dst) if records else None
    else:
        keys = "" if agreed else " ".join([member.identity.key for member in members])
        request = Request(make_tag(f"{purpose} {dst} {keys} {slots}"), label)
        delivery = channel.open(request, lambda: _pack(members, offers), dst)

    if delivery is None:
        lenders, dst = negotiate(channel, purpose, label, members, slots, dst)
        members, offers, key = cast(list[Member], lenders), [], None
        delivery = channel.follow_up("offers", label, lambda: _pack(members, offers), dst)
    if not delivery.identical:
        _check(channel, members, delivery)
    delivery.collect()
    idle = {member for member, own in zip(members, offers) if own.flags & offer.IDLE}
    _conclude(members, purpose, idle, sum(delivery.sizes), start)

    states = [member.states for member in members]
    if not Tally.applies(states, offers, delivery):
        return members, [Result(*pair, delivery, index) for index, pair in enumerate(zip(states, offers))]
    tally = Tally(states, offers, delivery.packed)
    if key:
        repeats.remember(channel, key, request, delivery, tally)
    return members, tally.reduce(delivery.joined_bodies())


def _conclude(members: list[Member], purpose: str, idle: Container[Member], size: int, start: float) -> None:
    if purpose == Purpose.TOTAL:
        for member in members:
            member.note_exchange(member in idle)
    if logger.isEnabledFor(logging.DEBUG):
        log_exchange(", ".join(member.identity.label for member in members), size, start)


def log_exchange(what: str, size: int, start: float) -> None:
    logger.debug("Exchanged %s: %d bytes in %.2f ms.", what, size, 1000 * (time.perf_counter() - start))


def _label(members: Sequence[Member], purpose: str) -> str:
    names = name_some([member.identity.label for member in members])
    return f"one step of {names}" if purpose == Purpose.STEP else names


def _pack(members: Sequence[Member], offers: list[Offer]) -> Packed:
    encoded: dict[Any, Any] = {}
    offers += [member.offer(encoded) for member in members]
    try:
        return Packed([tuple(own) for own in offers], share=True)
    except Unsendable as whole:
        for member, own in zip(members, offers):
            for state, form in zip(member.states, own.forms):
                try:
                    Packed(form)
                except Unsendable as error:
                    raise unsendable(member.identity.label, state.name, error) from None
        raise StateError(f"{_label(members, Purpose.TOTAL)} holds {whole}") from None


def unsendable(label: str, state: str, error: Unsendable) -> StateError:
    return StateError(f"state {state!r} of {label} holds {error}")


def _check(channel: Channel, members: Sequence[Member], delivery: Delivery) -> None:
    outlines = [manifest.outline for manifest in delivery.manifests]
    for position, member in enumerate(members):
        offers = [Offer(*outline[position]) for outline in outlines]
        try:
            offer.check(member.states, channel.link.ranks, offers)
        except MismatchError as error:
            # Every rank is here. Labels can differ between ranks, and the text must not.
            labels = channel.share("labels", lambda: "an error", lambda: member.identity.label)  # noqa: B023
            raise MismatchError(f"{labels[0]}: {error}") from None
