"""What to do when ranks ask for different things. Pure, so every rank reaches the same verdict and text."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from metricsync.errors import OrderError, by_rank, name_some

_NAME_THEM = "Give each metric the same name on every rank, with metricsync.wrap(metric, name=...)."


class Purpose:
    """Why a rank came to a round."""

    TOTAL = "total"  # compute() or sync()
    STEP = "step"  # forward() with dist_sync_on_step
    OTHER = "other"  # a gather, or Lightning's logged values


class Ask(NamedTuple):
    """One metric that a rank wants merged, with what others need to find their own copy."""

    key: str
    label: str
    family: str
    cls: str
    name: str
    path: tuple[str, ...]
    frames: tuple[str, ...]
    ordinal: int
    born: int
    run: tuple[int, int]
    layout: str
    updates: int
    pending: bool  # has data that its last exchange did not cover
    slot: str  # its key in the dict given to `compute`


class Wish(NamedTuple):
    """One rank's whole request."""

    rank: int
    purpose: str
    label: str
    dst: int | None
    asks: list[Ask]


class Answer(enum.Enum):
    """What a rank can do about a metric that some rank asked for."""

    READY = "can supply it"
    UNKNOWN = "has no such metric"
    AMBIGUOUS = "has look-alikes that cannot be told apart"
    UNFINISHED = "has not finished updating it"
    CACHED = "has not updated it since its last compute, and would answer from its cache"
    BUSY = "cannot lend it now"


class Plan(NamedTuple):
    """For each rank, the keys of the metrics that it sends. Equal positions merge."""

    keys: list[list[str]]
    dst: int | None


def refuse_other(wishes: Sequence[Wish]) -> OrderError:
    return _refusal(
        wishes,
        "Gathers are matched by call order. Make every rank reach the same gather, with the same dst= and "
        "sync_grads=, and compute each metric on every rank or on none.",
    )


def check_purposes(wishes: Sequence[Wish]) -> None:
    purposes = {wish.purpose for wish in wishes}
    if Purpose.OTHER in purposes:
        raise refuse_other(wishes)
    if len(purposes) > 1:
        raise _refusal(
            wishes,
            "A step's value is never merged with a total. With dist_sync_on_step=True every rank needs "
            "the same number of batches: even them out, or turn it off.",
        )


def contested(wishes: Sequence[Wish]) -> list[Ask]:
    """The asks that need an answer: all but those that every rank made at the same position."""
    agreed = {
        asks[0].key
        for asks in zip(*(wish.asks for wish in wishes))
        if len({(ask.key, ask.ordinal) for ask in asks}) == 1
    }
    return list(dict.fromkeys(ask for wish in wishes for ask in wish.asks if ask.key not in agreed))


def decide(wishes: Sequence[Wish], answers: Sequence[dict[str, Answer]]) -> Plan:
    """Serve every request that can be served with certainty, or say why none can."""
    dst = wishes[0].dst if len({wish.dst for wish in wishes}) == 1 else None
    if _same_slots_rearranged(wishes):
        return Plan([[ask.key for ask in wish.asks] for wish in wishes], dst)
    slots: dict[str, str] = {}
    if any(slots.setdefault(ask.key, ask.slot) != ask.slot for w in wishes for ask in w.asks if ask.slot):
        raise _refusal(wishes, "Pass metricsync.compute the same keys on every rank.")
    if paired := _pair_by_call_order(wishes, answers):
        return Plan(paired, dst)

    obstacles: dict[str, list[tuple[int, Answer]]] = {}
    for wish, answered in zip(wishes, answers):
        for key, answer in answered.items():
            if answer is not Answer.READY:
                obstacles.setdefault(key, []).append((wish.rank, answer))
    if any(
        answer in (Answer.UNKNOWN, Answer.AMBIGUOUS) for found in obstacles.values() for _, answer in found
    ):
        remedy = f"{_NAME_THEM} For a metric that only some ranks use, pass sync_on_compute=False."
        raise _refusal(wishes, remedy, obstacles)
    if wishes[0].purpose == Purpose.STEP:
        raise _refusal(
            wishes, "With dist_sync_on_step=True, call the metrics in the same order on every rank."
        )
    # A rank that is left out asks again, by when the ranks it waits for may have moved on.
    served = [wish for wish in wishes if not any(ask.key in obstacles for ask in wish.asks)]
    if not served:
        remedy = (
            "Update every metric before computing any, or compute them in the same order on every rank. "
            "If a rank may have no new data, pass compute_with_cache=False."
        )
        raise _refusal(wishes, remedy, obstacles)
    keys = sorted({ask.key for wish in served for ask in wish.asks})
    nothing_is_lent = all(len(wish.asks) == len(keys) for wish in wishes) and len(served) == len(wishes)
    return Plan([keys] * len(wishes), dst if nothing_is_lent else None)


def _same_slots_rearranged(wishes: Sequence[Wish]) -> bool:
    """The same metrics under the same dict keys, but created in different orders: the keys decide."""
    shapes = {
        (tuple((ask.slot, ask.cls) for ask in wish.asks), frozenset(ask.key for ask in wish.asks))
        for wish in wishes
    }
    return len(shapes) == 1 and all(ask.slot for ask in wishes[0].asks)


def _pair_by_call_order(wishes: Sequence[Wish], answers: Sequence[dict[str, Answer]]) -> list[list[str]]:
    """Pair metrics that each rank built its own way, as stock does, if no rank knows the others'."""
    asked = [{ask.key for ask in wish.asks} for wish in wishes]
    common, union = set.intersection(*asked), set.union(*asked)
    rests = [[ask for ask in wish.asks if ask.key not in common] for wish in wishes]
    if len({len(rest) for rest in rests}) > 1 or not rests[0]:
        return []
    for own, answered in zip(asked, answers):
        if any(answered[key] is not Answer.UNKNOWN for key in union - own):
            return []
        if any(answered.get(key, Answer.READY) is not Answer.READY for key in common):
            return []
    positions: dict[str, int] = {}
    for position, asks in enumerate(zip(*rests)):
        names = {ask.name for ask in asks if ask.name}
        paths = {tuple(step for step in ask.path if not step.isdigit()) for ask in asks} - {()}
        if len({(ask.cls, ask.layout) for ask in asks}) > 1 or len(names) > 1 or len(paths) > 1:
            return []
        if len({ask.slot for ask in asks} - {""}) > 1:
            return []
        if any(positions.setdefault(ask.key, position) != position for ask in asks):
            return []
    return [sorted(common) + [ask.key for ask in rest] for rest in rests]


def _refusal(
    wishes: Sequence[Wish], remedy: str, obstacles: dict[str, list[tuple[int, Answer]]] | None = None
) -> OrderError:
    lines = ["The ranks asked for different things:", by_rank((w.rank, _describe(w)) for w in wishes)]
    labels = {ask.key: ask.label for wish in wishes for ask in wish.asks}
    for key, found in list((obstacles or {}).items())[:4]:
        lines += [f"About {labels[key]}:", by_rank((rank, answer.value) for rank, answer in found)]
    return OrderError("\n".join([*lines, remedy]))


def _describe(wish: Wish) -> str:
    slots = [repr(ask.slot) for ask in wish.asks if ask.slot]
    return wish.label + (f", under the keys {name_some(slots)}" if slots else "")
