"""The follow-up rounds in which ranks that came for different things agree on what to exchange.

Each rank shares its request, and then whether it can supply what the others ask for. From the same requests
and answers, `plan.decide` gives every rank the same plan.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any

from metricsync.comm import Channel, Delivery, Label, make_topic, post, post_follow_up, share
from metricsync.errors import OrderError
from metricsync.matching import plan
from metricsync.matching.availability import availability_to_lend, find_copy
from metricsync.matching.loans import report_void_loans
from metricsync.matching.plan import Availability, MetricRef, Purpose, RankRequest
from metricsync.matching.registry import live_metrics
from metricsync.matching.request import Request
from metricsync.matching.tracked import TrackedMetric
from metricsync.wire import Message, pack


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


def gather_in_call_order(channel: Channel, what: str, value: object) -> list[Any]:
    """Each rank's small value, from an exchange of its own. `what` names it in errors too."""
    with channel.exchanging(lambda: what):
        delivery = post_in_call_order(channel, what, lambda: what, lambda: pack(value))
        delivery.move()
    return delivery.values()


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

    shared = share(channel, "requests", label, describe)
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
        shared = share(channel, "answers", request.label, answer_all)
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
