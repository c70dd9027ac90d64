"""The four steps of an exchange, and the loop that repeats it until this rank's own request is served."""

from __future__ import annotations

import dataclasses
import time

from metricsync.comm import Channel, Delivery, log_exchange, make_topic, post, post_follow_up
from metricsync.errors import SyncError
from metricsync.exchange.moving import Announced, move
from metricsync.exchange.payload import announced_payloads, check_payloads
from metricsync.exchange.results import make_results
from metricsync.exchange.staging import Staged, stage
from metricsync.matching import (
    Purpose,
    Request,
    SyncResult,
    TrackedMetric,
    live_metrics,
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
    announced = _read_announcements(metrics, staged, delivery)

    if all(payload.keeps_cache for payloads in announced for payload in payloads):  # no rank has news
        results = [SyncResult()] * len(metrics)
    else:
        # 3. Move: fetch the other ranks' bytes, unless they were few enough to come in the roll call.
        sums = move(metrics, announced, delivery)

        # 4. Merge: give each metric a result, from which its `compute` gets the merged states.
        results = make_results(metrics, staged, delivery, sums)

    for metric, own, payloads in zip(metrics, staged.payloads, announced):
        if request.purpose is Purpose.TOTAL and request.sends_states_of(metric):
            metric.history.note_exchange(metric.updates, own.idle, not all(one.idle for one in payloads))
    log_exchange(lambda: ", ".join(m.identity.label for m in metrics), sum(delivery.body_sizes), start)
    return dict(zip(metrics, results))


def _read_announcements(metrics: list[TrackedMetric], staged: Staged, delivery: Delivery) -> Announced:
    if staged.reducer and delivery.identical:  # nothing can conflict, and this rank's payloads speak for all
        return [[payload._replace(forms=()) if payload.forms else payload] for payload in staged.payloads]
    announced = announced_payloads(delivery)
    check_payloads(delivery.channel, metrics, announced)
    return announced


def fetch_results(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    """Each requested metric's result, from an earlier loan or from as many exchanges as it takes."""
    for metric, dict_key in request.metrics.items():
        channel.info.note_device(metric.metric.device)
        if not dict_key:
            live_metrics.warn_if_identity_is_a_guess(metric)
    with channel.exchanging(request.label):
        return _fetch_results(channel, request)


def _fetch_results(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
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
            return own | {metric: loans.take(metric) for metric in request.cached if metric in loans}
    try:
        return {
            metric: loans.take(metric) for metric in (*request.metrics, *request.cached) if metric in loans
        }
    except SyncError:  # a void loan, which the other ranks have yet to hear of
        for metric in request.metrics:
            metric.history.note_failure(metric.updates, on_every_rank=False)
        raise


def _exchange_noting_failure(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    commits = channel.roll_call.commits
    try:
        return exchange(channel, request)
    except BaseException as error:
        is_ours = isinstance(error, SyncError)
        for metric in request.metrics if request.purpose is Purpose.TOTAL else ():
            if not is_ours and channel.roll_call.commits > commits:  # the others may finish without this rank
                metric.history.note_exchange(metric.updates, idle=not metric.updates, any_rank_had_data=False)
            metric.history.note_failure(metric.updates, on_every_rank=is_ours and channel.ranks_agreed)
        raise
