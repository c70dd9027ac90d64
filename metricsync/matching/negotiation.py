"""The follow-up rounds in which ranks that came for different things agree on what to exchange.

Each rank shares its request, and then whether it can supply what the others ask for. From the same requests
and answers, `plan.decide` gives every rank the same plan.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from metricsync.comm import Channel, Delivery, Label, make_topic, own_rank, post, post_follow_up
from metricsync.errors import OrderError, StateError, by_rank
from metricsync.matching import plan
from metricsync.matching.availability import availability_to_lend, find_copy
from metricsync.matching.loans import report_void_loans
from metricsync.matching.plan import Availability, MetricRef, Purpose, RankRequest
from metricsync.matching.registry import live_metrics
from metricsync.matching.request import Request
from metricsync.matching.tracked import TrackedMetric
from metricsync.wire import Message, pack

_Value = TypeVar("_Value")


def negotiate(channel: Channel, request: Request) -> tuple[list[TrackedMetric], int | None]:
    """The metrics that this rank is to send, in the agreed order, and the agreed `dst`."""
    refs = [_reference(metric, dict_key) for metric, dict_key in request.metrics.items()]
    requests = _share_requests(channel, request.purpose, request.label, request.dst, refs)
    plan.check_purposes(requests)
    try:
        return _agree_on_plan(channel, request, requests)
    except OrderError:
        # Metrics sit in reference cycles, so a discarded look-alike lingers on one rank and not on another.
        gc.collect()
        return _agree_on_plan(channel, request, requests)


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
    plan.check_purposes(_share_requests(channel, Purpose.GATHER, label, dst, [], what))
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
    def describe() -> tuple[object, ...]:
        this = threading.current_thread()
        others = {_thread_name(thread) for thread in threading.enumerate()} - {"", _thread_name(this)}
        return (
            purpose.value,
            label(),
            dst,
            list(map(tuple, refs)),
            gather,
            _thread_name(this),
            tuple(sorted(others)),
        )

    shared = share(channel, "requests", describe).values()
    return [
        RankRequest(rank, Purpose(why), text, to, [MetricRef(*fields) for fields in wanted], *rest)
        for rank, (why, text, to, wanted, *rest) in zip(channel.info.ranks, shared)
    ]


def _thread_name(thread: threading.Thread) -> str:
    """Empty for the main thread, for autograd's, which act for it, and for our own."""
    is_the_users = thread is not threading.main_thread() and not thread.name.startswith(
        ("Dummy-", "metricsync")
    )
    return thread.name if is_the_users else ""


def _agree_on_plan(
    channel: Channel, request: Request, requests: list[RankRequest]
) -> tuple[list[TrackedMetric], int | None]:
    asked_here = list(request.metrics)
    copies = {_key(metric): metric for metric in asked_here}

    def answer_all() -> dict[str, str]:
        by_class: dict[str, list[TrackedMetric]] = {}
        for metric in live_metrics:
            by_class.setdefault(metric.identity.cls, []).append(metric)
        answers: dict[str, Availability] = {}
        for ref in plan.contested(requests):
            if answers.get(ref.key, Availability.READY) is not Availability.READY:
                continue
            copy = find_copy(ref, asked_here, by_class.get(ref.cls, []))
            if isinstance(copy, Availability):
                answers[ref.key] = copy
                continue
            copies[ref.key] = copy
            if copy in request.metrics or copy in request.cached:
                answers[ref.key] = Availability.READY
            else:
                answers[ref.key] = availability_to_lend(channel, copy, ref, asked_here)
        return {key: answer.name for key, answer in answers.items()}

    try:
        shared = share(channel, "answers", answer_all).values()
        agreed = plan.decide(requests, [{k: Availability[name] for k, name in one.items()} for one in shared])
        return [copies[key] for key in agreed.keys[channel.info.rank]], agreed.dst
    finally:
        copies.clear()  # or the traceback would keep discarded metrics alive


def _key(metric: TrackedMetric) -> str:
    """A name stands for the metric that has it now, however many had it before."""
    identity = metric.identity
    return identity.family if identity.origin.name and not identity.origin.frames else identity.key


def _reference(metric: TrackedMetric, dict_key: str) -> MetricRef:
    identity = metric.identity
    return MetricRef(
        key=_key(metric),
        label=identity.label,
        family=identity.family,
        cls=identity.cls,
        name=identity.origin.name,
        path=identity.path,
        frames=identity.origin.frames,
        ordinal=identity.ordinal,
        family_size=live_metrics.created(identity.family),
        run=(identity.run.start, identity.run.length),
        layout=metric.reader.layout,
        updates=metric.updates,
        has_new_data=metric.has_new_data,
        dict_key=dict_key,
    )
