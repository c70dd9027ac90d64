"""The four steps of an exchange."""

from __future__ import annotations

import time

from metricsync.comm import Channel, Delivery, log_exchange, make_topic, post, post_follow_up
from metricsync.exchange.moving import move
from metricsync.exchange.payload import Announced, announced_payloads, check_payloads
from metricsync.exchange.results import make_results
from metricsync.exchange.sharding import choose_sharded, compute_sharded, describe_paths, lacks_states
from metricsync.exchange.staging import Staged, stage
from metricsync.matching import (
    KEEP_CACHE,
    Purpose,
    Request,
    SyncResult,
    TrackedMetric,
    negotiate,
    report_void_loans,
)


def exchange(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    """One exchange among all the ranks. If they ask for different metrics, it may serve any of those."""
    start, topic, metrics = time.perf_counter(), request.topic(), list(request.metrics)

    # 1. Stage: describe this rank's states as one message.
    report_void_loans(channel, topic)
    with channel.before_opening(topic):
        staged = stage(metrics, request, len(channel.info.ranks))

    # 2. Agree: meet the other ranks, settle what travels, and check that the states can be merged.
    delivery = post(channel, topic, staged.message, request.dst)
    if delivery is None:  # the ranks came for different metrics
        metrics, dst = negotiate(channel, request)
        staged, delivery = _stage_again(channel, metrics, request, dst)
    announced = _read_and_check_payloads(metrics, staged, delivery)
    if all(payload.keeps_cache for payloads in announced for payload in payloads):  # no rank has new data
        results = dict.fromkeys(metrics, KEEP_CACHE)
    else:
        sharded = choose_sharded(metrics, announced)
        if lacks_states(metrics, announced, sharded):
            staged, delivery = _stage_again(channel, metrics, request, delivery.dst, sharded)
            announced = _read_and_check_payloads(metrics, staged, delivery)

        # 3. Move: fetch the other ranks' bytes, unless they were few enough to come in the roll call.
        sums = move(metrics, announced, delivery)

        # 4. Merge: give each metric a result, from which its `compute` gets the merged states or the value.
        results = dict(zip(metrics, make_results(metrics, request, staged, delivery, sums)))
        if sharded:
            results |= compute_sharded(channel, request, sharded, delivery.dst)

    for metric, own, payloads in zip(metrics, staged.payloads, announced):
        if request.purpose is Purpose.TOTAL and request.sends_states_of(metric):
            has_data = any(not payload.idle for payload in payloads)
            metric.history.note_exchange(metric.updates, idle=own.idle, any_rank_had_data=has_data)
    log_exchange(
        lambda: ", ".join(metric.identity.label for metric in metrics),
        sum(delivery.body_sizes),
        start,
        lambda: describe_paths(metrics, request, announced),
    )
    return results


def _stage_again(
    channel: Channel,
    metrics: list[TrackedMetric],
    request: Request,
    dst: int | None,
    sharded: list[TrackedMetric] | None = None,
) -> tuple[Staged, Delivery]:
    with channel.before_follow_up(request.label):
        staged = stage(metrics, request, len(channel.info.ranks), sharded)
    return staged, post_follow_up(channel, make_topic("states", request.label), staged.message, dst)


def _read_and_check_payloads(metrics: list[TrackedMetric], staged: Staged, delivery: Delivery) -> Announced:
    if staged.reducer and delivery.identical:  # this rank's payloads speak for all
        return [[payload] for payload in staged.payloads]
    announced = announced_payloads(delivery)
    if not delivery.identical:  # equal manifests cannot conflict
        check_payloads(delivery.channel, metrics, announced)
    return announced
