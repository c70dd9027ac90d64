"""Gets this rank the results that it asks for, in however many exchanges that takes."""

from __future__ import annotations

from metricsync.comm import Channel
from metricsync.errors import SyncError
from metricsync.exchange.steps import exchange
from metricsync.matching import Purpose, Request, SyncResult, TrackedMetric, live_metrics, loans_on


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
        results = _exchange_noting_failure(channel, request._replace(metrics=waiting))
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
        failed = list(request.metrics) if request.purpose is Purpose.TOTAL else []
        if not is_ours and channel.roll_call.commits > commits:
            failed = list(
                live_metrics
            )  # the others may finish without this rank, with any metric that it lent
        for metric in failed:
            metric.history.note_failure(metric.updates, on_every_rank=is_ours and channel.ranks_agreed)
        raise
