"""The follow-up rounds in which ranks that came for different things agree on what to exchange.

Each rank shares its request, and then whether it can supply what the others ask for. From the same requests
and answers, `plan.decide` gives every rank the same plan.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from metricsync.comm import Channel, Delivery, Label, Topic, make_topic, post, share
from metricsync.errors import OrderError, name_some
from metricsync.matching import plan
from metricsync.matching.availability import availability_to_lend, find_copy
from metricsync.matching.loans import report_void_loans
from metricsync.matching.plan import Availability, MetricRef, Purpose, RankRequest
from metricsync.matching.registry import live_metrics
from metricsync.matching.tracked import TrackedMetric
from metricsync.wire import Message, pack


@dataclass(frozen=True)
class Request:
    """What this rank asks of an exchange."""

    metrics: dict[TrackedMetric, str]  # each with its key in the dict given to `metricsync.compute`, or ""
    purpose: Purpose = Purpose.TOTAL
    dst: int | None = None  # the one member of the group that needs the result
    matched_by_key: bool = False  # the ranks have agreed on the dict keys, so identities do not matter
    with_states: bool = True  # if not, the ranks only make sure that they all came for these metrics

    def sends_states_of(self, metric: TrackedMetric) -> bool:
        return self.with_states or metric not in self.metrics

    def label(self) -> str:
        names = name_some([metric.identity.label for metric in self.metrics])
        return f"one step of {names}" if self.purpose is Purpose.STEP else names

    def topic(self) -> Topic:
        identities = [] if self.matched_by_key else [metric.identity.key for metric in self.metrics]
        return make_topic(
            f"{self.purpose.value} {self.dst} {identities} {[*self.metrics.values()]}", self.label
        )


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
    topic = make_topic(what, label)
    report_void_loans(channel, topic)
    with channel.before_opening(topic):
        message = make_message()
    delivery = post(channel, topic, message, dst)
    if delivery is None:
        raise plan.refuse_gather(_share_requests(channel, Purpose.GATHER, label, dst, []))
    return delivery


def gather_in_call_order(channel: Channel, what: str, value: object) -> list[Any]:
    """Each rank's small value, from an exchange of its own. `what` names it in errors too."""
    delivery = post_in_call_order(channel, what, lambda: what, lambda: pack(value))
    delivery.move()
    return delivery.values()


def _share_requests(
    channel: Channel, purpose: Purpose, label: Label, dst: int | None, refs: list[MetricRef]
) -> list[RankRequest]:
    shared = share(channel, "requests", label, lambda: (purpose.value, label(), dst, list(map(tuple, refs))))
    return [
        RankRequest(rank, Purpose(why), text, to, [MetricRef(*fields) for fields in wanted])
        for rank, (why, text, to, wanted) in zip(channel.info.ranks, shared)
    ]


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
            elif copies.setdefault(ref.key, copy) in request.metrics:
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
