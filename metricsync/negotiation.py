"""The rounds in which ranks that came for different things say what they want and what they can lend."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Protocol

from metricsync import identity, plan
from metricsync.channel import Channel
from metricsync.delivery import Delivery
from metricsync.errors import OrderError
from metricsync.loans import Borrower
from metricsync.plan import Answer, Ask, Purpose, Wish
from metricsync.rollcall import Request, make_tag
from metricsync.wire import Packed


class Lender(Borrower, Protocol):
    @property
    def layout(self) -> str: ...

    @property
    def updates(self) -> int: ...

    @property
    def pending(self) -> bool:
        """Whether it holds data that has not been synced."""

    def readiness(self, channel: Channel) -> Answer:
        """Whether its state could be lent at all."""


def in_call_order(
    channel: Channel, what: str, label: Callable[[], str], pack: Callable[[], Packed], dst: int | None = None
) -> Delivery:
    """Open an exchange that no loan can serve: every rank must have come for the same `what`."""
    delivery = channel.open(Request(make_tag(what), label), pack, dst)
    if delivery is None:
        raise plan.refuse_other(_share_wishes(channel, Purpose.OTHER, label, [], dst))
    return delivery


def negotiate(
    channel: Channel,
    purpose: str,
    label: Callable[[], str],
    members: Sequence[Lender],
    slots: Sequence[str],
    dst: int | None,
) -> tuple[list[Lender], int | None]:
    """This rank's metrics to send, in the agreed order, and the agreed `dst`."""
    wishes = _share_wishes(channel, purpose, label, list(map(_ask, members, slots)), dst)
    plan.check_purposes(wishes)
    try:
        return _agree(channel, label, wishes, members)
    except OrderError:
        # Metrics sit in reference cycles, so a discarded look-alike lingers on one rank and not on another.
        gc.collect()
        return _agree(channel, label, wishes, members)


def _share_wishes(
    channel: Channel, purpose: str, label: Callable[[], str], asks: list[Ask], dst: int | None
) -> list[Wish]:
    told = channel.share("wishes", label, lambda: (purpose, label(), dst, [tuple(ask) for ask in asks]))
    return [
        Wish(rank, why, text, to, [Ask(*ask) for ask in wanted])
        for rank, (why, text, to, wanted) in zip(channel.link.ranks, told)
    ]


def _agree(
    channel: Channel, label: Callable[[], str], wishes: list[Wish], members: Sequence[Lender]
) -> tuple[list[Lender], int | None]:
    copies = {_key(member): member for member in members}

    def answer_all() -> dict[str, str]:
        live: dict[str, list[Lender]] = {}
        for member in identity.register:
            live.setdefault(member.identity.cls, []).append(member)
        answers: dict[str, str] = {}
        for ask in plan.contested(wishes):
            if answers.get(ask.key, Answer.READY.name) == Answer.READY.name:
                copy = _find_copy(ask, members, live.get(ask.cls, []))
                if not isinstance(copy, Answer):
                    copies[ask.key] = copy
                    copy = Answer.READY if copy in members else _can_lend(channel, copy, ask, members)
                answers[ask.key] = copy.name
        return answers

    try:
        told = channel.share("answers", label, answer_all)
        agreed = plan.decide(wishes, [{key: Answer[name] for key, name in one.items()} for one in told])
        return [copies[key] for key in agreed.keys[channel.link.rank]], agreed.dst
    finally:
        copies.clear()  # or the traceback would keep discarded metrics alive


def _key(member: Lender) -> str:
    """A name stands for the metric that has it now, however many had it before."""
    found = member.identity
    return found.family if found.origin.name and not found.origin.frames else found.key


def _ask(member: Lender, slot: str) -> Ask:
    found = member.identity
    return Ask(
        key=_key(member),
        label=found.label,
        family=found.family,
        cls=found.cls,
        name=found.origin.name,
        path=found.path,
        frames=found.origin.frames,
        ordinal=found.ordinal,
        born=identity.register.born(found.family),
        run=(found.run.start, found.run.length),
        layout=member.layout,
        updates=member.updates,
        pending=member.pending,
        slot=slot,
    )


def _find_copy(ask: Ask, own: Sequence[Lender], live: list[Lender]) -> Lender | Answer:
    """This rank's copy of the metric that a rank asked for, if it is certain which one that is."""
    siblings = [member for member in live if member.identity.family == ask.family]
    current = [member for member in siblings if member.pending or member in own]
    born_alike = identity.register.born(ask.family) == ask.born
    if ask.key == ask.family and siblings:
        named = max(current or siblings, key=lambda member: member.identity.ordinal)
        return (
            Answer.AMBIGUOUS
            if len(current) > 1 or (born_alike and named.identity.ordinal != ask.ordinal)
            else named
        )

    copy = next((member for member in siblings if member.identity.key == ask.key), None)
    if copy is not None:
        run = copy.identity.run
        if (run.start, run.length) == ask.run and all(member.identity.run == run for member in current):
            return copy
        if born_alike or copy in current:
            return Answer.AMBIGUOUS
    # The ordinals say nothing, so the plan may pair by call order: but not if another metric fits better.
    nearest = max(
        (_shared_frames(ask, member) for member in own if member.identity.cls == ask.cls), default=0
    )
    for member in live:
        rival = member.identity.family == ask.family or _shared_frames(ask, member) > nearest
        if rival and member.pending and member not in own:
            return Answer.AMBIGUOUS
    return Answer.UNKNOWN


def _shared_frames(ask: Ask, member: Lender) -> int:
    for count, (theirs, ours) in enumerate(zip(ask.frames, member.identity.origin.frames)):
        if theirs != ours:
            return count
    return min(len(ask.frames), len(member.identity.origin.frames))


def _can_lend(channel: Channel, copy: Lender, ask: Ask, own: Sequence[Lender]) -> Answer:
    if copy in channel.ledger:
        return Answer.BUSY
    if (readiness := copy.readiness(channel)) is not Answer.READY:
        return readiness
    if ask.pending and copy.updates and not copy.pending:  # its count comes from an earlier epoch
        return Answer.UNFINISHED
    # Shards may be uneven, so fewer updates than the asker's will do if this rank's own request has no more.
    finished = copy.updates >= ask.updates > 0 or copy.updates >= max(member.updates for member in own)
    return Answer.READY if finished else Answer.UNFINISHED
