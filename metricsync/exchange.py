"""One exchange of metric states: offer, roll call, negotiate if the ranks differ, check, and move."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch

from metricsync import offer
from metricsync.channel import Channel
from metricsync.delivery import Delivery
from metricsync.errors import MismatchError, StateError, name_some
from metricsync.negotiation import Lender, negotiate
from metricsync.offer import Offer, Result
from metricsync.plan import Purpose
from metricsync.private.torch_names import is_profiling
from metricsync.rollcall import Request, make_tag
from metricsync.state import SyncableState
from metricsync.wire import Packed, Unsendable

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_UNLABELLED = contextlib.nullcontext()


class Member(Lender, Protocol):
    """A metric, as an exchange sees it."""

    @property
    def states(self) -> Sequence[SyncableState]: ...

    def offer(self, encoded: dict[Any, Any]) -> Offer:
        """`encoded` lets metrics that share a state encode and send it once."""

    def note_exchange(self, idle: bool) -> None: ...


def eagerly(function: Callable[..., _T], *args: Any) -> _T:
    """Call an exchange outside any `torch.compile` graph, and under our profiler label."""
    if torch.compiler.is_compiling():
        return cast(_T, torch.compiler.disable(eagerly)(function, *args))
    with torch.profiler.record_function("metricsync::exchange") if is_profiling() else _UNLABELLED:
        return function(*args)


def fetch(
    channel: Channel,
    members: Sequence[Member],
    purpose: str = Purpose.TOTAL,
    slots: Sequence[str] | None = None,
    dst: int | None = None,
    agreed: bool = False,
) -> list[Result]:
    """Each member's result. With `agreed`, the ranks have matched the slots, and identities do not matter."""
    ledger = channel.ledger
    while True:
        waiting = [
            (member, slot)
            for member, slot in zip(members, slots or [""] * len(members))
            if agreed or purpose == Purpose.STEP or member not in ledger
        ]
        if not waiting:
            return [ledger.take(member) for member in members]
        served, results = _serve(channel, *zip(*waiting), purpose, dst, agreed)
        if tuple(served) == tuple(members):
            return results
        if purpose == Purpose.STEP:
            return [results[served.index(member)] for member in members]
        for member, result in zip(served, results):
            ledger.lend(member, result)


def _serve(
    channel: Channel,
    members: Sequence[Member],
    slots: Sequence[str],
    purpose: str,
    dst: int | None,
    agreed: bool,
) -> tuple[Sequence[Member], list[Result]]:
    start = time.perf_counter()
    label = functools.partial(_label, members, purpose)
    keys = "" if agreed else " ".join([member.identity.key for member in members])
    request = Request(make_tag(f"{purpose} {dst} {keys} {slots}"), label)
    offers: list[Offer] = []
    delivery = channel.open(request, lambda: _pack(members, offers), dst)
    if delivery is None:
        lenders, dst = negotiate(channel, purpose, label, members, slots, dst)
        members, offers = cast(list[Member], lenders), []
        delivery = channel.follow_up("offers", label, lambda: _pack(members, offers), dst)
    if not delivery.identical:
        _check(channel, members, delivery)
    delivery.collect()
    if purpose == Purpose.TOTAL:
        for member, own in zip(members, offers):
            member.note_exchange(bool(own.flags & offer.IDLE))
    if logger.isEnabledFor(logging.DEBUG):
        log_exchange(", ".join(member.identity.label for member in members), delivery, start)
    pairs = enumerate(zip(members, offers))
    return members, [Result(member.states, own, delivery, position) for position, (member, own) in pairs]


def log_exchange(what: str, delivery: Delivery, start: float) -> None:
    milliseconds = 1000 * (time.perf_counter() - start)
    logger.debug("Exchanged %s: %d bytes in %.2f ms.", what, sum(delivery.sizes), milliseconds)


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
