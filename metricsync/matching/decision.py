"""What to do when ranks ask for different things, or come from different epochs.

These functions are pure, so from the same requests and answers every rank reaches the same decision or error.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from metricsync.errors import OrderError, by_rank, name_ranks, name_some
from metricsync.matching.identity import (
    ContainerKey,
    Identity,
    KeptUnder,
    Origin,
    keys_differ,
    without_positions,
)
from metricsync.matching.request import History, Purpose
from metricsync.wire import record


@record
class MetricRef(NamedTuple):
    """One metric that a rank asks for, with what the other ranks need to find their own copy of it."""

    key: str  # by which the decision and the answers know it
    label: str
    # The fields of its `Identity`.
    origin: Origin
    path: tuple[str, ...]
    cls: str
    ordinal: int
    kept_under: KeptUnder | None
    family_size: int  # how many siblings the rank has ever created
    layout: str
    updates: int
    has_new_data: bool
    dict_key: str  # its key in the dict given to `metricsync.compute`, if any
    was_reordered: bool = False  # its look-alikes have been served in another order than that of the calls

    @property
    def has_a_name(self) -> bool:
        return self.origin.is_a_name

    @property
    def keys(self) -> tuple[ContainerKey, ...]:
        return self.kept_under.keys if self.kept_under else ()

    def identity(self) -> Identity:
        return Identity(self.origin, self.path, self.cls, self.ordinal, self.kept_under)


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
    CONTRADICTED = "keeps its look-alikes in containers that disagree about which one that is"
    NEEDS_SAME_ORDER = "has look-alikes that no key tells apart, and did not ask for that one"
    UNFINISHED = "has updated it less often, and may not have finished"
    NO_NEW_DATA = "has not updated it since its last compute, and may have more to add"
    BUSY = "cannot lend it now"


@record
class Answer(NamedTuple):
    """What one rank says about one metric that some rank asks for."""

    availability: Availability
    # The rank numbers the metrics of its own request from 0, and then the others that it could lend.
    copy: int | None = None


class Decision(NamedTuple):
    """For each rank, the numbers of the metrics that it is to send. Those at equal positions merge."""

    copies: list[list[int]]
    dst: int | None

    def follows_call_order(self, requests: Sequence[RankRequest]) -> bool:
        """True if it pairs just what stock would have paired."""
        return self.copies == [list(range(len(request.metrics))) for request in requests]


Answers = Sequence[dict[str, Answer]]  # for each rank, by the metric's key
Merge = tuple[int, ...]  # one metric, as the number of its copy on each rank
Obstacles = dict[str, list[tuple[int, Availability]]]  # by the metric's key, the ranks that cannot supply it

# Waiting cannot remove these obstacles, and serving the other requests first would only hide them.
_DOUBTS = frozenset({Availability.UNKNOWN, Availability.AMBIGUOUS, Availability.CONTRADICTED})
_CREATE_ON_EVERY_RANK = (
    "Create each metric on every rank, under the same key, or give it the same name on each with "
    "metricsync.wrap(metric, name=...). For keys that come with the data, use metricsync.ByKey or "
    "metricsync.Scalars. For a metric that only some ranks use, pass sync_on_compute=False."
)
_TELL_LOOK_ALIKES_APART = (
    "Give the look-alikes names with metricsync.wrap(metric, name=...), or keep them in one dict whose keys "
    "mean the same on every rank, with no list of them in another order beside it."
)
_CREATE_AND_ASK_IN_ONE_ORDER = (
    f"{_TELL_LOOK_ALIKES_APART} Or create them in one order on every rank, and compute them in one order."
)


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
        return Decision([list(range(len(request.metrics))) for request in requests], dst)
    if _dict_keys_conflict(requests):
        raise _refusal(requests, "Pass metricsync.compute the same keys on every rank.")

    # A metric that every rank asked for at the same position has had no answer.
    answers = [
        {ref.key: Answer(Availability.READY, number) for number, ref in enumerate(request.metrics)} | answered
        for request, answered in zip(requests, answers)
    ]
    if paired := _pair_by_call_order(requests, answers):
        return Decision(_checked(requests, paired), dst)

    obstacles: Obstacles = {}
    for request, answered in zip(requests, answers):
        for key, (availability, _) in answered.items():
            if availability is not Availability.READY:
                obstacles.setdefault(key, []).append((request.rank, availability))
    causes = {availability for found in obstacles.values() for _, availability in found}
    if not causes.isdisjoint(_DOUBTS):
        remedy = _CREATE_ON_EVERY_RANK if Availability.UNKNOWN in causes else _TELL_LOOK_ALIKES_APART
        raise _refusal(requests, remedy, obstacles)
    # A rank that is left out asks again, by when the ranks it waits for may have moved on.
    served = [request for request in requests if not any(ref.key in obstacles for ref in request.metrics)]
    if not served and Availability.NEEDS_SAME_ORDER in causes:
        raise _refusal(requests, _CREATE_AND_ASK_IN_ONE_ORDER, obstacles)
    if requests[0].purpose == Purpose.STEP:
        raise _refusal(
            requests, "With dist_sync_on_step=True, call the metrics in the same order on every rank."
        )
    if not served:
        remedy = (
            "Compute them in the same order on every rank, or together, with metricsync.compute. Any order "
            "works only if each rank has updated all of them, equally often, before it computes one."
        )
        raise _refusal(requests, remedy, obstacles)

    # Ranks that keep one metric in different containers ask for it under different keys. It is sent once.
    keys = sorted({ref.key for request in served for ref in request.metrics})
    copies = _checked(requests, list(dict.fromkeys(_copies_of(key, answers) for key in keys)))
    nothing_is_lent = all(
        sorted(numbers) == list(range(len(request.metrics))) for request, numbers in zip(requests, copies)
    )
    return Decision(copies, dst if nothing_is_lent else None)


def _checked(requests: Sequence[RankRequest], merges: Sequence[Merge]) -> list[list[int]]:
    """The metrics that each rank is to send, if no merge contradicts another or the order of the requests."""
    copies = [list(numbers) for numbers in zip(*merges)]
    merges_one_twice = any(len(set(numbers)) < len(merges) for numbers in copies)
    if merges_one_twice or _reorders_siblings(requests, merges):
        raise _refusal(requests, _CREATE_AND_ASK_IN_ONE_ORDER)
    return copies


def _reorders_siblings(requests: Sequence[RankRequest], merges: Sequence[Merge]) -> bool:
    """True if only their order of creation pairs some siblings, and the ranks list them in different orders.

    `synced(a, b)` on one rank and `synced(b, a)` on another do that, if one line has made `a` and `b`.
    """
    latest: dict[object, Merge] = {}
    for merge in sorted(merges):
        refs = [
            request.metrics[number]
            for request, number in zip(requests, merge)
            if number < len(request.metrics)
        ]
        if len(refs) == len(requests):
            keys = set.intersection(*({(key.container, key.path) for key in ref.keys} for ref in refs))
            siblings = refs[0].origin, refs[0].path, refs[0].cls, refs[0].dict_key, frozenset(keys)
            if any(map(operator.lt, merge, latest.get(siblings, merge))):
                return True
            latest[siblings] = merge
    return False


def _copies_of(key: str, answers: Answers) -> Merge:
    """The number of the metric's copy on each rank that can supply it."""
    found = (answered[key] for answered in answers)
    return tuple(
        copy for availability, copy in found if availability is Availability.READY and copy is not None
    )


def _dict_keys_conflict(requests: Sequence[RankRequest]) -> bool:
    """True if a rank passed an empty dict, or ranks passed one metric under different keys."""
    pairs = {(ref.key, ref.dict_key) for request in requests for ref in request.metrics if ref.dict_key}
    return len(pairs) > len(dict(pairs)) or not all(request.metrics for request in requests)


def _same_dict_keys_rearranged(requests: Sequence[RankRequest]) -> bool:
    """True if the ranks passed the same metrics under the same dict keys. Those keys then decide."""
    if not all(ref.dict_key for request in requests for ref in request.metrics):
        return False

    def which(ref: MetricRef) -> str:
        return ref.key if ref.has_a_name else ref.identity().text_without_positions

    dict_keys = {tuple((ref.dict_key, ref.cls) for ref in request.metrics) for request in requests}
    return len(dict_keys) == len({frozenset(map(which, request.metrics)) for request in requests}) == 1


def _pair_by_call_order(requests: Sequence[RankRequest], answers: Answers) -> list[Merge]:
    """Pair the metrics that the ranks ask for as stock does, unless something speaks against it.

    Those that every rank knows and asks for are paired first, in whatever order they come. The rest may have
    been built in another way on each rank, so that no rank knows the others'. Empty if they cannot be paired.
    """
    if len({len(request.metrics) for request in requests}) > 1:
        return []
    count = len(requests[0].metrics)
    known = [_copies_of(ref.key, answers) for ref in requests[0].metrics]
    merges = [copies for copies in known if len(copies) == len(requests) and max(copies) < count]
    rests = [
        sorted(set(range(count)) - {copies[index] for copies in merges}) for index in range(len(requests))
    ]
    merges += zip(*rests)
    if len(merges) > count or any(len(rest) != len(rests[0]) for rest in rests):
        return []
    for copies in merges:
        refs = {request.metrics[number] for request, number in zip(requests, copies)}
        for answered, number in zip(answers, copies):
            in_favour = Answer(Availability.READY, number), Answer(Availability.UNKNOWN)
            if any(answered[ref.key] not in in_favour for ref in refs):
                return []
        is_known_everywhere = all(_copies_of(ref.key, answers) == copies for ref in refs)
        if not (is_known_everywhere or _could_be_one_metric(refs)):
            return []
    return merges


def _could_be_one_metric(refs: set[MetricRef]) -> bool:
    """True if they have one class and the same states, and nothing that the user calls them by differs."""
    kinds = {(ref.cls, ref.layout) for ref in refs}
    names = {ref.origin.name for ref in refs} - {""}
    paths = {without_positions(ref.path) for ref in refs} - {()}
    dict_keys = {ref.dict_key for ref in refs} - {""}
    if max(len(kinds), len(names), len(paths), len(dict_keys)) > 1:
        return False
    kept_under = {ref.kept_under for ref in refs if not ref.dict_key}
    return not any(itertools.starmap(keys_differ, itertools.combinations(kept_under, 2)))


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


def find_epoch_conflict(histories: Sequence[tuple[int, History]]) -> str | None:
    """Why ranks with these histories may be in different epochs or calls, if they may."""
    for stack in sorted({history.call_stack for _, history in histories} - {""}):
        reads = [
            (rank, sum(count for frames, count in history.cached_reads if stack.startswith(frames)))
            for rank, history in histories
        ]
        most = max(count for _, count in reads)
        if behind := [rank for rank, count in reads if count < most]:
            return (
                f"{name_ranks(rank for rank, count in reads if count == most)} answered from the cache the "
                f"compute() call that {name_ranks(behind)} came to sync, and has gone on to a later call. "
                "The cached value may have been stale. Pass compute_with_cache=False, or make both calls "
                "on every rank."
            )
    old = [rank for rank, history in histories if history.holds_old_data]
    new = [rank for rank, history in histories if history.was_reset]
    if old and new:
        return (
            f"since its last sync it was reset on {name_ranks(new)} but not on {name_ranks(old)}, "
            "so a merge would mix two epochs. Call reset() on every rank."
        )
    # A rank that swallowed the error and went on may be an epoch ahead of one that never saw it.
    resets = _resets_since_common_exchange(histories)
    if any(history.failed for _, history in histories) and len(set(resets.values())) > 1:
        facts = by_rank((rank, f"reset {count} times") for rank, count in resets.items())
        return (
            f"an earlier sync failed, and the ranks may be in different epochs:\n{facts}\nAfter an error, "
            "retry on every rank. To go on, call reset() on the ranks that are behind."
        )
    return None


def _resets_since_common_exchange(histories: Sequence[tuple[int, History]]) -> dict[int, int]:
    """How often each rank has reset the metric since the last exchange that all of them finished.

    An exchange needs every rank, so an interrupted rank has missed one at most.
    """
    counts = {history.exchanges_modulo_3 for _, history in histories}
    resets = {}
    for rank, history in histories:
        is_one_ahead = (history.exchanges_modulo_3 - 1) % 3 in counts
        resets[rank] = history.resets + (history.resets_before_exchange if is_one_ahead else 0)
    return resets
