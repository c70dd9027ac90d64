"""The four steps of an exchange, and how a rank gets the results that it asks for out of one or more."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from metricsync.comm import (
    CallKind,
    Channel,
    OthersHaveGonePast,
    PendingGather,
    Tag,
    log_exchange,
    make_tag,
    post,
    post_follow_up,
)
from metricsync.errors import SyncError
from metricsync.exchange.merging import (
    check_payloads,
    choose_for_shards,
    compute_chosen,
    describe_paths,
    lacks_states,
    metadata_of,
    move_and_merge,
)
from metricsync.exchange.rereads import Rereads
from metricsync.exchange.staging import (
    KnownKeys,
    Metadata,
    Staged,
    ranks_share_a_seed,
    stage,
    with_replicas_shuffled,
)
from metricsync.matching import (
    Captured,
    Loans,
    Purpose,
    Request,
    Result,
    TrackedMetric,
    Unchanged,
    live_metrics,
    negotiate,
    report_void_loans,
)


def fetch_results(channel: Channel, request: Request[TrackedMetric]) -> dict[TrackedMetric, Result]:
    """Each requested metric's result, from an earlier loan or from as many exchanges as it takes.

    Usually that is one exchange. If the ranks compute in different orders, an exchange may serve another
    rank's request and not this one. This rank then holds those results as loans, and asks again.
    """
    loans = channel.state(Loans)
    own: dict[TrackedMetric, Result] = {}
    with channel.exchanging(request.label):
        while not own and (waiting := _without_loans(request, loans)).metrics:
            results = exchange(channel, waiting)
            # A part of the request is held like a loan, so that it survives if the rest fails and is retried.
            if results.keys() >= request.metrics.keys():
                own = {metric: results.pop(metric) for metric in request.metrics}
            for metric, result in results.items():
                loans.hold(metric, result)
        if loans.is_empty():
            return own
        try:
            # A member of the call that had a cached value is held too, if another rank asked for it.
            rest = [metric for metric in (*request.metrics, *request.cached) if metric not in own]
            return own | {metric: loans.take(metric) for metric in rest if metric in loans}
        except SyncError:  # a void loan, which the other ranks have yet to hear of
            for metric in request.metrics:
                metric.history.note_failure(metric.updates, on_every_rank=False)
            raise


def _without_loans(request: Request[TrackedMetric], loans: Loans) -> Request[TrackedMetric]:
    """The part of the request for which no result is held. A loan is a total, so it serves no step."""
    if loans.is_empty() or request.purpose is not Purpose.TOTAL:
        return request
    waiting = {metric: captured for metric, captured in request.metrics.items() if metric not in loans}
    return dataclasses.replace(request, metrics=waiting)


def exchange(channel: Channel, request: Request[TrackedMetric]) -> dict[TrackedMetric, Result]:
    """One exchange among all the ranks, whose steps are in `_take_steps`.

    If the ranks ask for different metrics, it may serve any of those. A failure is noted in the metrics'
    histories, so that the next exchange can check that the ranks are still in the same epoch.
    """
    commits = channel.roll_call.commits
    try:
        with channel.exchanging(request.label):
            return _take_steps(channel, request)
    except BaseException as error:
        is_ours = isinstance(error, SyncError)
        failed = list(request.metrics) if request.purpose is Purpose.TOTAL else []
        if not is_ours and channel.roll_call.commits > commits:
            # The others may finish without this rank, with any metric that it lent.
            failed = list(live_metrics)
        for metric in failed:
            metric.history.note_failure(metric.updates, on_every_rank=is_ours and channel.ranks_agreed)
        raise


def _take_steps(channel: Channel, request: Request[TrackedMetric]) -> dict[TrackedMetric, Result]:
    """Stage, agree, move and merge. A rank with no new data may find that its cached values stand."""
    start, tag = time.perf_counter(), request.tag()
    metrics, captures = list(request.metrics), list(request.metrics.values())
    rereads = channel.state(Rereads)
    if rereads.is_reread(request):
        if rereads.needs_no_call(channel, request):
            return dict.fromkeys(metrics, Unchanged())
        tag = tag._replace(kind=CallKind.OPTIONAL)
    elif request.purpose is Purpose.TOTAL:
        tag = tag._replace(kind=CallKind.ANY_ORDER)

    # 1. Stage: describe this rank's states as one message.
    report_void_loans(channel, tag)
    with channel.before_opening(tag):
        staged = stage(channel, captures)

    # 2. Agree: meet the other ranks, settle what travels, and check that the states can be merged.
    try:
        pending = _meet(channel, request, tag, staged)
    except OthersHaveGonePast:
        return dict.fromkeys(metrics, Unchanged())
    if pending is None:  # the ranks came for different metrics
        metrics, dst = negotiate(channel, request)
        captures = [request.metrics.get(metric) or metric.capture() for metric in metrics]
        staged, pending = _stage_again(channel, request, captures, dst)
    while (metadata := _read_payloads(metrics, captures, staged, pending)) is None:  # twice at most
        staged, pending = _stage_again(channel, request, captures, pending.dst)
    own_payloads = staged.payloads
    if ranks_share_a_seed(metadata, pending.identical):  # see `state/draws.py`
        captures = with_replicas_shuffled(captures)
        staged, pending = _stage_again(channel, request, captures, pending.dst)
        metadata = _read_payloads(metrics, captures, staged, pending)
        assert metadata is not None  # the ranks have just learnt the same keys
    results: list[Result] = [Unchanged()] * len(metrics)
    if not all(payload.has_cached_value for payloads in metadata for payload in payloads):
        in_shards = choose_for_shards(metadata)
        if lacks_states(metadata, in_shards):
            staged, pending = _stage_again(channel, request, captures, pending.dst, in_shards)
            metadata = _read_payloads(metrics, captures, staged, pending)
            assert metadata is not None  # the ranks have just learnt the same keys

        # 3. Move: fetch the other ranks' bytes, unless they were few enough to come in the roll call.
        # 4. Merge: give each metric a result, from which its `compute` gets the merged states or the value.
        results = list(move_and_merge(captures, metadata, staged, pending))
        if in_shards:
            for index, value in compute_chosen(pending, captures, in_shards).items():
                results[index] = value

    if request.purpose is Purpose.TOTAL:
        rereads.note_exchange(channel, metrics)
        for metric, (own, payloads) in dict(zip(metrics, zip(own_payloads, metadata))).items():
            if own.layout:  # a class with its own sync may have come without its states
                has_data = not own.idle or any(not payload.idle for payload in payloads)
                metric.history.note_exchange(metric.updates, idle=own.idle, any_rank_had_data=has_data)
    log_exchange(
        lambda: ", ".join(captured.identity.label for captured in captures),
        sum(pending.body_sizes),
        start,
        lambda: describe_paths(captures, metadata),
    )
    return dict(zip(metrics, results))


def _meet(
    channel: Channel, request: Request[TrackedMetric], tag: Tag, staged: Staged
) -> PendingGather | None:
    """Open the exchange, and open it again for as long as other ranks turn out to be only rereading."""
    while True:
        pending = post(channel, tag, staged.message, request.dst)
        if not (channel.has_unsettled_optional_calls() and channel.state(Rereads).settle(channel, request)):
            return pending


def _stage_again(
    channel: Channel,
    request: Request[TrackedMetric],
    captures: Sequence[Captured],
    dst: int | None,
    in_shards: set[int] | None = None,
) -> tuple[Staged, PendingGather]:
    """Send a new message within the open exchange, once the ranks have changed what is to travel."""
    with channel.before_follow_up(request.label):
        staged = stage(channel, captures, in_shards)
    return staged, post_follow_up(channel, make_tag("states", request.label), staged.message, dst)


def _read_payloads(
    metrics: Sequence[TrackedMetric], captures: Sequence[Captured], staged: Staged, pending: PendingGather
) -> Metadata | None:
    """Raises if they cannot be merged. None if every rank must send again, with its keys in full."""
    if staged.reducer and pending.identical:  # this rank's payloads speak for all
        return [[payload] for payload in staged.payloads]
    metadata, known_keys = metadata_of(pending), pending.channel.state(KnownKeys)
    if not known_keys.learn(metadata):
        return None
    metadata = known_keys.expand(metadata)
    if not pending.identical:  # equal manifests cannot conflict
        for metric, captured, payloads in zip(metrics, captures, metadata):
            try:
                check_payloads(pending.channel, captured, payloads)
            except SyncError:
                metric.history.forget_cached_reads()  # every rank has heard of them now
                raise
    return metadata
