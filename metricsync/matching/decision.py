"""What to do when ranks ask for different things. Pure, so every rank reaches the same decision or error."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from metricsync.errors import OrderError, by_rank, name_some
from metricsync.matching.registry import KeptUnder, Origin, without_positions
from metricsync.wire import record


@record
class Purpose(enum.Enum):
    """Why a rank came to an exchange."""

    TOTAL = "total"  # compute() or sync(): the value of all the updates so far
    STEP = "step"  # forward() with dist_sync_on_step
    GATHER = "gather"  # a gather function, or Lightning's logged values


@record
class MetricRef(NamedTuple):
    """One metric that a rank asks for, with what the other ranks need to find their own copy of it."""

    key: str  # by which the decision and the answers know it
    label: str
    family: str
    keyed_family: str
    cls: str
    origin: Origin
    path: tuple[str, ...]
    keys: KeptUnder | None
    ordinal: int
    family_size: int  # how many siblings the rank has ever created
    run: tuple[int, int]  # the start and length of its `CreationRun`
    layout: str
    updates: int
    has_new_data: bool
    dict_key: str  # its key in the dict given to `metricsync.compute`, if any

    @property
    def has_a_name(self) -> bool:
        return self.origin.is_a_name

    @property
    def paths(self) -> set[str]:
        """Those of the keys that it is kept under."""
        return set(self.keys.paths) if self.keys else set()


@record
class RankRequest(NamedTuple):
    """All that one rank asks for."""

    rank: int
    purpose: Purpose
    label: str
    dst: int | None
    metrics: list[MetricRef]
    gather: str = ""  # for a gather, all that has to be equal on every rank
    thread: str = ""  # the name of the thread that asks, unless it is the main one
    other_threads: tuple[str, ...] = ()  # the names of the rank's other threads


@record
class Availability(enum.Enum):
    """Whether a rank can supply a metric that some rank asks for. The values appear in error messages."""

    READY = "can supply it"
    UNKNOWN = "has no such metric"
    AMBIGUOUS = "has look-alikes that cannot be told apart"
    UNFINISHED = "has updated it less often, and may not have finished"
    NO_NEW_DATA = "has not updated it since its last compute, and may have more to add"
    BUSY = "cannot lend it now"


class Decision(NamedTuple):
    """For each rank, the keys of the metrics that it is to send. Those at equal positions merge."""

    keys: list[list[str]]
    dst: int | None


Answers = Sequence[dict[str, Availability]]  # for each rank, by the metric's key
Obstacles = dict[str, list[tuple[int, Availability]]]  # by the metric's key, the ranks that cannot supply it


def check_purposes(requests: Sequence[RankRequest]) -> None:
    """Refuse requests that no decision could serve together."""
    callers = {request.thread for request in requests}
    if any(callers.intersection(request.other_threads) for request in requests):
        raise _refusal(
            requests,
            "They came from different threads, whose calls cannot be paired. Give each thread a process "
            "group of its own, with torch.distributed.new_group().",
        )
    purposes = {request.purpose for request in requests}
    if Purpose.GATHER in purposes and len({(request.purpose, request.gather) for request in requests}) > 1:
        raise _refusal(
            requests,
            "Gathers are matched by call order. Make every rank reach the same gather, with the same dst= "
            "and sync_grads=, and compute each metric on every rank or on none.",
        )
    if len(purposes) > 1:
        raise _refusal(
            requests,
            "A step's value is never merged with a total. With dist_sync_on_step=True every rank needs "
            "the same number of batches: even them out, or turn it off.",
        )


def contested(requests: Sequence[RankRequest]) -> list[MetricRef]:
    """The metrics that need an answer: all but those that every rank asked for at the same position."""
    agreed = {
        refs[0].key
        for refs in zip(*(request.metrics for request in requests))
        if len({(ref.key, ref.has_a_name and ref.ordinal) for ref in refs}) == 1
    }
    return list(
        dict.fromkeys(ref for request in requests for ref in request.metrics if ref.key not in agreed)
    )


def decide(requests: Sequence[RankRequest], answers: Answers) -> Decision:
    """Serve every request that can be served with certainty, or say why none can."""
    dst = requests[0].dst if len({request.dst for request in requests}) == 1 else None
    if _same_dict_keys_rearranged(requests):
        return Decision([[ref.key for ref in request.metrics] for request in requests], dst)
    if _dict_keys_conflict(requests):
        raise _refusal(requests, "Pass metricsync.compute the same keys on every rank.")
    if paired := _pair_by_call_order(requests, answers):
        return Decision(paired, dst)

    obstacles: Obstacles = {}
    for request, answered in zip(requests, answers):
        for key, answer in answered.items():
            if answer is not Availability.READY:
                obstacles.setdefault(key, []).append((request.rank, answer))
    if any(
        answer in (Availability.UNKNOWN, Availability.AMBIGUOUS)
        for found in obstacles.values()
        for _, answer in found
    ):
        remedy = (
            "Create each metric on every rank, under the same key, or give it the same name on each with "
            "metricsync.wrap(metric, name=...). For keys that come with the data, use metricsync.ByKey or "
            "metricsync.Scalars. For a metric that only some ranks use, pass sync_on_compute=False."
        )
        raise _refusal(requests, remedy, obstacles)
    if requests[0].purpose == Purpose.STEP:
        raise _refusal(
            requests, "With dist_sync_on_step=True, call the metrics in the same order on every rank."
        )
    # A rank that is left out asks again, by when the ranks it waits for may have moved on.
    served = [request for request in requests if not any(ref.key in obstacles for ref in request.metrics)]
    if not served:
        remedy = (
            "Compute them in the same order on every rank, or together, with metricsync.compute. Any order "
            "works only if each rank has updated all of them, equally often, before it computes one."
        )
        raise _refusal(requests, remedy, obstacles)
    keys = sorted({ref.key for request in served for ref in request.metrics})
    nothing_is_lent = all(len(request.metrics) == len(keys) for request in requests) and len(served) == len(
        requests
    )
    return Decision([keys] * len(requests), dst if nothing_is_lent else None)


def _dict_keys_conflict(requests: Sequence[RankRequest]) -> bool:
    """Whether a rank passed an empty dict, or ranks passed one metric under different keys."""
    pairs = {(ref.key, ref.dict_key) for request in requests for ref in request.metrics if ref.dict_key}
    return len(pairs) > len(dict(pairs)) or not all(request.metrics for request in requests)


def _same_dict_keys_rearranged(requests: Sequence[RankRequest]) -> bool:
    """The same metrics under the same dict keys, but created in different orders: the keys decide."""
    shapes = {
        (
            tuple((ref.dict_key, ref.cls) for ref in request.metrics),
            frozenset(ref.key for ref in request.metrics),
        )
        for request in requests
    }
    return len(shapes) == 1 and all(ref.dict_key for ref in requests[0].metrics)


def _pair_by_call_order(requests: Sequence[RankRequest], answers: Answers) -> list[list[str]]:
    """Pair metrics that each rank built its own way, as stock does, if no rank knows the others'."""
    asked = [{ref.key for ref in request.metrics} for request in requests]
    common, union = set.intersection(*asked), set.union(*asked)
    rests = [[ref for ref in request.metrics if ref.key not in common] for request in requests]
    if len({len(rest) for rest in rests}) > 1:
        return []
    for own, answered in zip(asked, answers):
        if any(answered[key] is not Availability.UNKNOWN for key in union - own):
            return []
        if any(answered.get(key, Availability.READY) is not Availability.READY for key in common):
            return []
    positions: dict[str, int] = {}
    for position, refs in enumerate(zip(*rests)):
        names = {ref.origin.name for ref in refs if ref.origin.name}
        paths = {without_positions(ref.path) for ref in refs} - {()}
        if len({(ref.cls, ref.layout) for ref in refs}) > 1 or len(names) > 1 or len(paths) > 1:
            return []
        keyed = [ref.paths for ref in refs if ref.paths and not ref.dict_key]
        if len({ref.dict_key for ref in refs} - {""}) > 1 or (keyed and not set.intersection(*keyed)):
            return []
        if any(positions.setdefault(ref.key, position) != position for ref in refs):
            return []
    return [sorted(common) + [ref.key for ref in rest] for rest in rests]


def _refusal(requests: Sequence[RankRequest], remedy: str, obstacles: Obstacles | None = None) -> OrderError:
    lines = [
        "The ranks asked for different things:",
        by_rank((request.rank, _describe(request)) for request in requests),
    ]
    labels = {ref.key: ref.label for request in requests for ref in request.metrics}
    for key, found in list((obstacles or {}).items())[:4]:
        lines += [f"About {labels[key]}:", by_rank((rank, answer.value) for rank, answer in found)]
    return OrderError("\n".join([*lines, remedy]))


def _describe(request: RankRequest) -> str:
    dict_keys = [repr(ref.dict_key.strip("'")) for ref in request.metrics if ref.dict_key]
    return (request.label or "no metric at all") + (
        f", under the keys {name_some(dict_keys)}" if dict_keys else ""
    )
