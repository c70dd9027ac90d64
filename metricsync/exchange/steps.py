"""The four steps of an exchange, and the loop that repeats it until this rank's own request is served."""

from __future__ import annotations

import dataclasses
import time

from metricsync.comm import Channel, log_exchange, make_topic, post, post_follow_up
from metricsync.errors import SyncError
from metricsync.exchange.payload import check_payloads
from metricsync.exchange.results import make_results
from metricsync.exchange.staging import stage
from metricsync.matching import (
    Purpose,
    Request,
    SyncResult,
    TrackedMetric,
    loans_on,
    negotiate,
    report_void_loans,
)


def exchange(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    """One exchange among all the ranks. If they ask for different metrics, it may serve any of those."""
    start, topic = time.perf_counter(), request.topic()
    metrics = list(request.metrics)

    # 1. Stage: describe this rank's states as one message.
    report_void_loans(channel, topic)
    with channel.before_opening(topic):
        staged = stage(metrics, request)

    # 2. Agree: meet the other ranks, settle which metrics travel, and check that their states can merge.
    delivery = post(channel, topic, staged.message, request.dst)
    if delivery is None:  # the ranks came for different metrics
        metrics, dst = negotiate(channel, request)
        with channel.before_follow_up(request.label):
            staged = stage(metrics, request)
        delivery = post_follow_up(channel, make_topic("states", request.label), staged.message, dst)
    check_payloads(metrics, delivery)

    # 3. Move: fetch the other ranks' bytes, unless they were few enough to come in the roll call.
    delivery.move()

    # 4. Merge: give each metric a result, from which its `compute` gets the merged states.
    results = make_results(metrics, staged, delivery)

    for metric, idle in zip(metrics, staged.idle):
        if request.purpose is Purpose.TOTAL and request.sends_states_of(metric):
            metric.history.note_exchange(metric.updates, idle)
    log_exchange(lambda: ", ".join(m.identity.label for m in metrics), sum(delivery.body_sizes), start)
    return dict(zip(metrics, results))


def fetch_results(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    """Each requested metric's result, from an earlier loan or from as many exchanges as it takes."""
    loans = loans_on(channel)
    may_use_loans = request.purpose is Purpose.TOTAL and not request.matched_by_key
    while waiting := {m: key for m, key in request.metrics.items() if not (may_use_loans and m in loans)}:
        results = _exchange_noting_failure(channel, dataclasses.replace(request, metrics=waiting))
        served_in_full = results.keys() >= request.metrics.keys()
        own = {metric: results.pop(metric) for metric in request.metrics} if served_in_full else {}
        for metric, result in results.items():
            loans.lend(metric, result)
        if served_in_full:
            for metric in own if request.matched_by_key else ():
                loans.discard(metric)
            return own
    try:
        return {metric: loans.take(metric) for metric in request.metrics}
    except SyncError:  # a void loan, which the other ranks have yet to hear of
        for metric in request.metrics:
            metric.history.note_failure(metric.updates, on_every_rank=False)
        raise


def _exchange_noting_failure(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    try:
        return exchange(channel, request)
    except SyncError:
        for metric in request.metrics if request.purpose is Purpose.TOTAL else ():
            metric.history.note_failure(metric.updates, on_every_rank=channel.ranks_agreed)
        raise
