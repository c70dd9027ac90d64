"""The follow-up rounds in which ranks that came for different things agree on what to exchange.

Each rank shares its request, and then whether it can supply what the others ask for. From the same requests
and answers, `decide` gives every rank the same result. Gathers come here too, as one may meet a metric.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from metricsync.comm import Channel, Delivery, Label, make_topic, own_rank, post, post_follow_up
from metricsync.errors import OrderError, StateError, by_rank
from metricsync.matching import decision
from metricsync.matching.availability import availability_to_lend, find_copy
from metricsync.matching.decision import Answer, Availability, Decision, MetricRef, Purpose, RankRequest
from metricsync.matching.keys import find_keys
from metricsync.matching.loans import report_void_loans
from metricsync.matching.registry import TrackedMetric, live_metrics
from metricsync.matching.request import Captured, Request
from metricsync.wire import Message, pack

_Value = TypeVar("_Value")


def negotiate(channel: Channel, request: Request) -> tuple[list[TrackedMetric], int | None]:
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
        if agreed.follows_call_order(requests) or all(ref.was_reordered for ref in refs if ref.keys):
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
) -> Delivery:
    """Open an exchange that no loan can serve: every rank must have come for the same `what`."""
    topic = make_topic(f"{what} {_thread_name(threading.current_thread())}", label)
    report_void_loans(channel, topic)
    with channel.before_opening(topic):
        message = make_message()
    if delivery := post(channel, topic, message, dst):
        return delivery
    decision.check_purposes(_share_requests(channel, Purpose.GATHER, label, dst, [], what))
    return post_follow_up(channel, make_topic(what, label), message, dst)  # only the threads' names differed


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


def _share_outcome(channel: Channel, what: str, failure: str | None, value: object) -> dict[int, Any]:
    with channel.exchanging(lambda: what):
        if label := channel.open_exchange:
            with channel.before_follow_up(label):
                message = pack((failure, value))
            delivery = post_follow_up(channel, make_topic(what, label), message)
        else:
            delivery = post_in_call_order(channel, what, lambda: what, lambda: pack((failure, value)))
        delivery.move()
    return dict(zip(channel.info.ranks, delivery.values()))


def _share_requests(
    channel: Channel, purpose: Purpose, label: Label, dst: int | None, refs: list[MetricRef], gather: str = ""
) -> list[RankRequest]:
    this = _thread_name(threading.current_thread())
    others = tuple(sorted({_thread_name(thread) for thread in threading.enumerate()} - {"", this}))
    own = RankRequest(
        channel.info.ranks[channel.info.rank], purpose, label(), dst, refs, gather, this, others
    )
    return list(share(channel, "requests", lambda: own).values())


def _thread_name(thread: threading.Thread) -> str:
    """Empty for the main thread, for autograd's, which act for it, and for our own."""
    is_ours_or_torchs = thread.name.startswith(("Dummy-", "metricsync"))
    return "" if is_ours_or_torchs or thread is threading.main_thread() else thread.name


def _answer_and_decide(
    channel: Channel, request: Request, requests: list[RankRequest]
) -> tuple[list[TrackedMetric], Decision]:
    asked_here = request.metrics.keys()
    numbers = {metric: number for number, metric in enumerate(asked_here)}
    own = {ref.key: metric for ref, metric in zip(requests[channel.info.rank].metrics, asked_here)}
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
        return [numbered[number] for number in agreed.copies[channel.info.rank]], agreed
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
