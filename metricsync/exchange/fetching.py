"""Gets this rank the results that it asks for, in however many exchanges that takes."""

from __future__ import annotations

from metricsync.comm import Channel
from metricsync.errors import SyncError
from metricsync.exchange.steps import exchange
from metricsync.matching import Purpose, Request, SyncResult, TrackedMetric, live_metrics, loans_on


def fetch_results(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    """Each requested metric's result, from an earlier loan or from as many exchanges as it takes."""
    for tracked, dict_key in request.metrics.items():
        channel.info.note_device(tracked.metric.device)
        if not dict_key:
            live_metrics.warn_if_identity_is_a_guess(tracked)
    with channel.exchanging(request.label):
        return _fetch_results(channel, request)


def _fetch_results(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    loans = loans_on(channel)
    may_use_loans = request.purpose is Purpose.TOTAL and not request.matched_by_dict_key
    own: dict[TrackedMetric, SyncResult] = {}
    while not own:
        waiting = {
            m: dict_key for m, dict_key in request.metrics.items() if not (may_use_loans and m in loans)
        }
        if not waiting:
            break
        results = _exchange_noting_failure(channel, request._replace(metrics=waiting))
        # A part of the request is held like a loan, so that it survives if the rest fails and is retried.
        if results.keys() >= request.metrics.keys():
            own = {tracked: results.pop(tracked) for tracked in request.metrics}
        for tracked, result in results.items():
            loans.hold(tracked, result)
    if request.matched_by_dict_key:
        for tracked in own:
            loans.discard(tracked)
    try:
        # A member of the call that had a cached value is held too, if another rank asked for it.
        held = [m for m in (*request.metrics, *request.cached) if m not in own and m in loans]
        return own | {tracked: loans.take(tracked) for tracked in held}
    except SyncError:  # a void loan, which the other ranks have yet to hear of
        for tracked in request.metrics:
            tracked.history.note_failure(tracked.updates, on_every_rank=False)
        raise


def _exchange_noting_failure(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    commits = channel.roll_call.commits
    try:
        return exchange(channel, request)
    except BaseException as error:
        is_ours = isinstance(error, SyncError)
        failed = list(request.metrics) if request.purpose is Purpose.TOTAL else []
        if not is_ours and channel.roll_call.commits > commits:
            # The others may finish without this rank, with any metric that it lent.
            failed = list(live_metrics)
        for metric in failed:
            metric.history.note_failure(metric.updates, on_every_rank=is_ours and channel.ranks_agreed)
        raise
