"""The follow-up rounds in which ranks that came for different things agree on what to exchange.

Each rank shares its request. It then looks for its own copies of what the others ask for, and shares whether
it can supply them. From the same requests and answers, `decide` gives every rank the same result. A state
that a rank sends before it has asked for that metric itself is a loan. Gathers come here too, as one may
meet a metric.
"""

from __future__ import annotations

import gc
import itertools
import operator
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from torch import Tensor

from metricsync.comm import (
    Channel,
    Label,
    OwnThread,
    PendingGather,
    Tag,
    make_tag,
    own_rank,
    post,
    post_follow_up,
)
from metricsync.compat.python_names import is_foreign_thread
from metricsync.compat.torch_names import write_counts
from metricsync.errors import OrderError, StateError, SyncError, SyncTimeoutError, by_rank
from metricsync.matching import decision
from metricsync.matching.decision import Answer, Availability, Decision, MetricRef, RankRequest
from metricsync.matching.identity import ContainerKey, Identity, KeptUnder, keys_differ
from metricsync.matching.registry import TrackedMetric, find_keys, live_metrics
from metricsync.matching.request import Captured, Purpose, Request, Result
from metricsync.tensors import same_numbers
from metricsync.wire import Message, pack

_Value = TypeVar("_Value")


def negotiate(channel: Channel, request: Request[TrackedMetric]) -> tuple[list[TrackedMetric], int | None]:
    """The metrics that this rank is to send, in the agreed order, and the agreed `dst`."""

    def share_requests() -> list[RankRequest]:
        refs = [_reference(metric, captured) for metric, captured in request.metrics.items()]
        return _share_requests(channel, request.purpose, request.label, request.dst, refs)

    requests = share_requests()
    decision.check_purposes(requests)
    refs = [ref for rank_request in requests for ref in rank_request.metrics]
    if any(ref.keys for ref in refs) and any(ref.kept_under is None for ref in refs):
        # A rank with one metric of a kind has had no cause to look for its keys.
        find_keys(metric for metric in request.metrics if metric.identity.kept_under is None)
        requests = share_requests()
        refs = [ref for rank_request in requests for ref in rank_request.metrics]
    likenesses = {ref.identity().likeness for ref in refs if ref.kept_under is not None}
    try:
        metrics, agreed = _answer_and_decide(channel, request, requests)
        # A container may have changed since the search, so look again before keys first overrule the calls.
        keys_have_overruled_before = all(ref.was_reordered for ref in refs if ref.keys)
        if agreed.follows_call_order(requests) or keys_have_overruled_before:
            return metrics, agreed.dst
    except OrderError:
        # Metrics sit in reference cycles, so a discarded look-alike lingers on one rank and not on another.
        # And the container that caused the refusal may have gone since the search.
        gc.collect()
    find_keys(metric for metric in live_metrics if metric.identity.likeness in likenesses)
    metrics, agreed = _answer_and_decide(channel, request, requests := share_requests())
    if not agreed.follows_call_order(requests):
        live_metrics.reordered |= likenesses
    return metrics, agreed.dst


def post_in_call_order(
    channel: Channel, what: str, label: Label, make_message: Callable[[], Message], dst: int | None = None
) -> PendingGather:
    """Open an exchange that no loan can serve: every rank must have come for the same `what`."""
    tag = make_tag(f"{what} {_thread_name(threading.current_thread())}", label)
    report_void_loans(channel, tag)
    with channel.before_opening(tag):
        message = make_message()
    if pending := post(channel, tag, message, dst):
        return pending
    decision.check_purposes(_share_requests(channel, Purpose.GATHER, label, dst, [], what))
    return post_follow_up(channel, make_tag(what, label), message, dst)  # only the threads' names differed


def share(channel: Channel | None, what: str, make_value: Callable[[], _Value]) -> dict[int, _Value]:
    """Each rank's small value, by global rank. Every rank must come with the same `what`.

    Inside an exchange this is a follow-up round, and elsewhere an exchange of its own. A rank on which
    `make_value` fails raises that error, and the others raise a StateError that quotes it.
    """
    if channel is None:
        return {own_rank(): make_value()}
    try:
        value = make_value()
    except Exception as error:
        _share_outcome(channel, what, f"{type(error).__name__}: {error}", None)
        raise
    outcomes = _share_outcome(channel, what, None, value)
    if failures := [(rank, failure) for rank, (failure, _) in outcomes.items() if failure is not None]:
        raise StateError(f"An error on another rank stopped {what}:\n{by_rank(failures)}")
    return {rank: value for rank, (_, value) in outcomes.items()}


def _share_outcome(
    channel: Channel, what: str, failure: str | None, value: _Value
) -> dict[int, tuple[str | None, _Value]]:
    with channel.exchanging(lambda: what):
        if label := channel.open_exchange:
            with channel.before_follow_up(label):
                message = pack((failure, value))
            pending = post_follow_up(channel, make_tag(what, label), message)
        else:
            pending = post_in_call_order(channel, what, lambda: what, lambda: pack((failure, value)))
        pending.move()
    return dict(zip(channel.transport.ranks, pending.values()))


def _share_requests(
    channel: Channel, purpose: Purpose, label: Label, dst: int | None, refs: list[MetricRef], gather: str = ""
) -> list[RankRequest]:
    this = _thread_name(threading.current_thread())
    others = tuple(sorted({_thread_name(thread) for thread in threading.enumerate()} - {"", this}))
    own = RankRequest(
        channel.transport.ranks[channel.transport.rank], purpose, label(), dst, refs, gather, this, others
    )
    return list(share(channel, "requests", lambda: own).values())


def _thread_name(thread: threading.Thread) -> str:
    """Empty for the main thread, for autograd's, which act for it, and for our own."""
    is_ours_or_torchs = isinstance(thread, OwnThread) or is_foreign_thread(thread)
    return "" if is_ours_or_torchs or thread is threading.main_thread() else thread.name


def _answer_and_decide(
    channel: Channel, request: Request[TrackedMetric], requests: list[RankRequest]
) -> tuple[list[TrackedMetric], Decision]:
    asked_here = request.metrics.keys()
    numbers = {metric: number for number, metric in enumerate(asked_here)}
    own = {ref.key: metric for ref, metric in zip(requests[channel.transport.rank].metrics, asked_here)}
    by_class: dict[str, dict[tuple[str, int], TrackedMetric]] = {}

    def answer(ref: MetricRef) -> Answer:
        if ref.key in own and not ref.has_a_name:  # a name's key leaves out which metric of that name it is
            return Answer(Availability.READY, numbers[own[ref.key]])
        copy = find_copy(ref, asked_here, list(by_class.get(ref.cls, {}).values()))
        if isinstance(copy, Availability):
            return Answer(copy)
        number = numbers.setdefault(copy, len(numbers))
        if copy in request.metrics or copy in request.cached:
            return Answer(Availability.READY, number)
        return Answer(availability_to_lend(channel, copy, ref, asked_here), number)

    def answer_all() -> dict[str, Answer]:
        # A background request holds copies, each of which takes its original's place here.
        for metric in (*live_metrics, *asked_here):
            identity = metric.identity
            by_class.setdefault(identity.cls, {})[identity.family, identity.ordinal] = metric
        answers: dict[str, Answer] = {}
        for ref in decision.contested(requests):
            if ref.key not in answers or answers[ref.key].availability is Availability.READY:
                answers[ref.key] = answer(ref)
        return answers

    try:
        agreed = decision.decide(requests, list(share(channel, "answers", answer_all).values()))
        numbered = list(numbers)
        return [numbered[number] for number in agreed.copies[channel.transport.rank]], agreed
    finally:  # or the traceback would keep discarded metrics alive
        numbers.clear()
        by_class.clear()


def _reference(metric: TrackedMetric, captured: Captured) -> MetricRef:
    identity = metric.identity
    return MetricRef(
        # A name stands for the metric that has it now, however many had it before.
        key=identity.family if identity.origin.is_a_name else identity.text,
        label=identity.label,
        origin=identity.origin,
        path=identity.path,
        cls=identity.cls,
        ordinal=identity.ordinal,
        kept_under=identity.kept_under,
        family_size=live_metrics.created(identity.family),
        was_reordered=identity.likeness in live_metrics.reordered,
        layout=captured.layout.text,
        updates=metric.updates,
        has_new_data=metric.has_new_data,
        dict_key=captured.dict_key,
    )


# Which metric another rank means, and whether to lend it.


def find_copy(
    ref: MetricRef, asked_here: Collection[TrackedMetric], same_class: Sequence[TrackedMetric]
) -> TrackedMetric | Availability:
    """This rank's copy of `ref` among the live metrics of its class, or why there is no certain one.

    For siblings, the evidence is weighed like this:

    | Evidence | Result |
    |---|---|
    | The containers' keys match across the ranks, and agree with each other | By key, in any order |
    | Two containers contradict each other. A list that holds all the metrics counts. | Refused |
    | A container whose keys differ between the ranks | Refused, but for calls under one key in one order |
    | The same, beside a container that matches | Ignored |
    | No keys, and the order of the calls is the order of creation | Paired, as on stock |
    | No keys, and the two orders disagree | Refused |

    The last row refuses because a list that was sorted after it was built, and a list that is read in another
    order, make the same calls and need different answers.
    """
    theirs = ref.identity()
    siblings = [metric for metric in same_class if metric.identity.family == theirs.family]
    if ref.has_a_name and siblings:
        return _find_by_name(ref, siblings, asked_here)

    look_alikes = [metric for metric in same_class if metric.identity.likeness == theirs.likeness]
    if matching := _keys_in_matching_containers(theirs, look_alikes):
        under_same_keys = [
            metric for metric in look_alikes if _containers_agree(matching, theirs, metric.identity)
        ]
        if not under_same_keys:
            return Availability.CONTRADICTED
        siblings = [metric for metric in under_same_keys if metric.identity.family == theirs.family]

    candidates = [
        metric for metric in siblings if not keys_differ(theirs.kept_under, metric.identity.kept_under)
    ]
    outermost = max(matching, key=lambda key: key.size, default=None)
    if candidates and (copy := _find_by_order(ref, outermost, candidates, asked_here)):
        return copy if _is_confirmed(copy, siblings, asked_here) else Availability.NEEDS_SAME_ORDER
    if any(_awaits_sync(metric, asked_here) for metric in candidates):
        return Availability.NEEDS_SAME_ORDER
    # It has no copy here, so the decision may pair it by call order: but not if another metric fits better.
    return Availability.AMBIGUOUS if _has_better_fit(ref, asked_here, same_class) else Availability.UNKNOWN


def _keys_in_matching_containers(
    theirs: Identity, look_alikes: Sequence[TrackedMetric]
) -> list[ContainerKey]:
    """Those of another rank's keys whose container has a counterpart here, with just the same keys.

    `{"cat": ..., "dog": ...}` matches `{"dog": ..., "cat": ...}`, and not `{"cat": ..., "fox": ...}`.
    """
    if theirs.keys:
        find_keys(metric for metric in look_alikes if metric.identity.kept_under is None)
    containers_here = {key.container for metric in look_alikes for key in metric.identity.keys}
    return [key for key in theirs.keys if key.container in containers_here]


def _is_confirmed(
    copy: TrackedMetric, siblings: Sequence[TrackedMetric], asked_here: Collection[TrackedMetric]
) -> bool:
    """True if more than the order of creation says that `copy` is the one among these siblings.

    Either this rank asks for it too, or no other is left. So this epoch's metric may be lent beside those of
    earlier epochs, but the first of a list may not while the second has yet to be computed.
    """
    others = (metric for metric in siblings if metric is not copy)
    return copy in asked_here or not any(_awaits_sync(metric, asked_here) for metric in others)


def _find_by_name(
    ref: MetricRef, siblings: Sequence[TrackedMetric], asked_here: Collection[TrackedMetric]
) -> TrackedMetric | Availability:
    """A name stands for the one metric that is in use, however many have had it before."""
    in_use = [metric for metric in siblings if _is_in_use(metric, asked_here)]
    newest = max(in_use or siblings, key=lambda metric: metric.identity.ordinal)
    created_equally_many = live_metrics.created(newest.identity.family) == ref.family_size
    if len(in_use) > 1 or (created_equally_many and newest.identity.ordinal != ref.ordinal):
        return Availability.AMBIGUOUS
    return newest


def _containers_agree(matching: Sequence[ContainerKey], theirs: Identity, ours: Identity) -> bool:
    """True if every container that both ranks have holds the two metrics at the same key or position.

    `{0: a, 1: b}` beside `[a, b]` on one rank, and `{0: b, 1: a}` beside `[a, b]` on another, agree for none.
    """
    containers = {key.container for key in matching}
    our_keys = {(key.container, key.path) for key in ours.keys if key.container in containers}
    if our_keys != {(key.container, key.path) for key in matching}:
        return False
    here, there = ((identity.kept_under or KeptUnder()).positions for identity in (ours, theirs))
    lengths = dict(here).keys() & dict(there).keys()
    return all(length not in lengths for length, _ in set(here) ^ set(there))


def _find_by_order(
    ref: MetricRef,
    key: ContainerKey | None,
    candidates: Sequence[TrackedMetric],
    asked_here: Collection[TrackedMetric],
) -> TrackedMetric | None:
    """The candidate that was created at the same point as `ref`, or whose container with this `key` was.

    One rank may have built and dropped more siblings than another. The two counts then agree from the newest
    and not from the oldest. That is weaker evidence, so it needs the order of the calls to agree too.
    """

    def created_later_by(count: int) -> list[TrackedMetric]:
        if key is None:
            return [metric for metric in candidates if metric.identity.ordinal == ref.ordinal + count]
        expected = key._replace(first_ordinal=key.first_ordinal + count)
        return [metric for metric in candidates if expected in metric.identity.keys]

    surplus = live_metrics.created(candidates[0].identity.family) - ref.family_size
    from_oldest, from_newest = created_later_by(0), created_later_by(surplus)
    if len(from_oldest) > 1:  # two containers with equal keys hold them crosswise
        return next((metric for metric in from_oldest if metric.identity.ordinal == ref.ordinal), None)
    if from_oldest and surplus > 0 and _is_in_use(from_oldest[0], asked_here):
        return from_oldest[0]  # this rank has only gone on to create more
    only_one = candidates if len(candidates) == 1 else []
    asked = [metric for metric in (*from_newest, *from_oldest, *only_one) if metric in asked_here]
    return next(iter(asked + from_oldest), None)


def _is_in_use(metric: TrackedMetric, asked_here: Collection[TrackedMetric]) -> bool:
    """True if this rank is computing it now, or has updated it since its last sync."""
    return metric in asked_here or metric.has_new_data


def _awaits_sync(metric: TrackedMetric, asked_here: Collection[TrackedMetric]) -> bool:
    """False for one that has been computed and not touched since, such as an earlier epoch's."""
    return _is_in_use(metric, asked_here) or metric.history.updates_at_exchange is None


def _has_better_fit(
    ref: MetricRef, asked_here: Collection[TrackedMetric], same_class: Sequence[TrackedMetric]
) -> bool:
    """True if a metric with new data was created more like `ref` than any that this rank asks for.

    Ranks that were launched in different ways differ in their outer frames, so no metric of one has a sibling
    on the other. The inner frames still show when they call in different orders.
    """

    def frames_in_common(metric: TrackedMetric) -> int:
        are_equal = map(operator.eq, ref.origin.frames, metric.identity.origin.frames)
        return sum(itertools.takewhile(bool, are_equal))

    best_asked = max((frames_in_common(metric) for metric in same_class if metric in asked_here), default=0)
    return any(
        frames_in_common(metric) > best_asked
        for metric in same_class
        if metric.has_new_data and not keys_differ(ref.kept_under, metric.identity.kept_under)
    )


def availability_to_lend(
    channel: Channel, copy: TrackedMetric, ref: MetricRef, asked_here: Collection[TrackedMetric]
) -> Availability:
    """A state is lent only if it looks finished, so that this rank would send the same one later."""
    if copy in channel.state(Loans):
        return Availability.BUSY
    if obstacle := copy.obstacle_to_lending(channel):
        return obstacle
    if copy.history.has_just_failed(copy.updates):  # the program may never ask for it again
        return Availability.BUSY
    count_is_from_earlier_epoch = copy.updates > 0 and not copy.has_new_data
    if ref.has_new_data and count_is_from_earlier_epoch:
        return Availability.NO_NEW_DATA
    return Availability.READY if _looks_finished(copy, ref, asked_here) else Availability.UNFINISHED


def _looks_finished(copy: TrackedMetric, ref: MetricRef, asked_here: Collection[TrackedMetric]) -> bool:
    """True if `copy` has had as many updates as the asking rank's, or as all that this rank is computing.

    The second is for uneven shards. With 10 batches on the asking rank and 9 here, 9 updates will do if the
    metric that this rank is computing has had only 9 too.
    """
    keeps_up_with_asker = copy.updates >= ref.updates > 0
    return keeps_up_with_asker or all(copy.updates >= metric.updates for metric in asked_here)


# Loans.


class Snapshot:
    """Shows later whether a metric's states have changed. It refers to the tensors, and copies none."""

    def __init__(self, metric: TrackedMetric) -> None:
        # A reset leaves an idle state as it was, but ends its epoch.
        self._counts = metric.updates, metric.history.resets
        self._values = metric.values()
        self._tensors: list[Tensor] = []  # those that count the writes to them
        for index, value in enumerate(self._values):
            if isinstance(value, list):
                self._values[index] = value.copy()  # `reset` clears a list in place
            elif isinstance(value, Tensor) and not value.is_inference():
                self._tensors.append(value)
        self._writes = write_counts(self._tensors)

    def matches(self, metric: TrackedMetric) -> bool:
        """True if the metric has not been updated, reset, written to or given other states since."""
        counts = metric.updates, metric.history.resets
        if counts != self._counts or write_counts(self._tensors) != self._writes:
            return False
        return _unchanged(self._values, metric.values())


def _unchanged(old: object, new: object) -> bool:
    if old is new:
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_unchanged, old, new)))
    # Indexing a MetricCollection replaces its members' states with copies, which is no change.
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return alike and same_numbers(old, new)
    return False


class Loans:
    """This rank's open loans on one channel, which keeps them as `channel.state(Loans)`.

    A lent metric's result is held until this rank asks too. If its state changes meanwhile, the other rank's
    value lacks that change. The loan is then void, and every rank has to hear of it.
    """

    def __init__(self) -> None:
        self._held: dict[TrackedMetric, tuple[Result, Snapshot]] = {}
        self._void: list[str] = []  # labels of void loans that the other ranks have not heard of

    def __contains__(self, metric: TrackedMetric) -> bool:
        return metric in self._held

    def is_empty(self) -> bool:
        return not (self._held or self._void)

    def hold(self, metric: TrackedMetric, result: Result) -> None:
        """Keep the result of a metric that has been lent, until this rank asks for it."""
        self._held[metric] = result, Snapshot(metric)

    def take(self, metric: TrackedMetric) -> Result:
        result, snapshot = self._held.pop(metric)
        if not snapshot.matches(metric):
            self._void.append(metric.identity.label)
            raise _void_loan(metric.identity.label)
        return result

    def discard(self, metric: TrackedMetric) -> None:
        """Forget a loan that will not be asked for."""
        self._held.pop(metric, None)

    def raise_if_void(self) -> None:
        """Raises until `mark_reported` says that the other ranks know."""
        for metric, (_, snapshot) in list(self._held.items()):
            if not snapshot.matches(metric):
                del self._held[metric]
                self._void.append(metric.identity.label)
        if self._void:
            raise _void_loan(self._void[0])

    def mark_reported(self) -> None:
        self._void.clear()


def _void_loan(label: str) -> OrderError:
    return OrderError(
        f"{label} was updated or reset after another rank had computed it, so the value on that rank may "
        "lack data. Finish updating every metric before computing any, and compute each one on every rank."
    )


def report_void_loans(channel: Channel, tag: Tag) -> None:
    """Call this before opening an exchange. If a loan is void, it fails that exchange on every rank."""
    loans = channel.state(Loans)
    if loans.is_empty():
        return
    try:
        with channel.before_opening(tag):
            loans.raise_if_void()
    except SyncError as error:
        if not isinstance(error, SyncTimeoutError):
            loans.mark_reported()
        raise
