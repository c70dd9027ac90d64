"""One exchange for many metrics. Each holds its result, and swaps it in inside its own `compute`.

Swapping them all in at once would not do: a collection's compute groups would overwrite the merged states.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.comm import Channel, channel_for, member_index, run_eagerly
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children
from metricsync.exchange import fetch_results
from metricsync.matching import Need, Nesting, Request, SyncResult, TrackedMetric

# Their `compute` computes each child as it stands. Any other parent may change a child first.
_PLAIN_WRAPPERS = frozenset({
    "BootStrapper", "ClasswiseWrapper", "CompositionalMetric", "MetricInputTransformer", "MinMaxMetric",
    "MultioutputWrapper", "MultitaskWrapper",
})  # fmt: skip


def tracked_of(module: nn.Module) -> TrackedMetric | None:
    """None unless the module is a bound metric."""
    return getattr(vars(module).get(tm.WRAP_COMPUTE), "tracked", None)


def is_plain_wrapper(metric: Metric) -> bool:
    compute = type(metric).compute
    owner = compute.__qualname__.removesuffix(".compute")
    return compute.__module__.startswith("torchmetrics.") and owner in _PLAIN_WRAPPERS


def metrics_computed_with(module: nn.Module, dict_key: str = "") -> dict[TrackedMetric, str]:
    """The bound metrics that computing the module may sync, in an order that all ranks share.

    Given a `dict_key`, each comes with its own key beneath that one.
    """
    tracked, inner = tracked_of(module), children(module)
    found = {tracked: dict_key} if tracked else {}
    if not inner:
        return found
    if isinstance(module, MetricCollection):
        module.items(keep_base=True, copy_state=False)  # brings its compute groups up to date
    for name in list(inner)[-1:] if isinstance(module, MetricTracker) else sorted(inner):
        if (child := inner[name]) is not None:
            for member, key in metrics_computed_with(child, dict_key and f"{dict_key}.{name}").items():
                found.setdefault(member, key)
    return found


def can_prefetch(tracked: TrackedMetric) -> bool:
    return tracked.nesting is Nesting.FREE and tracked.would_sync()


@contextlib.contextmanager
def prefetch(
    metrics: Mapping[TrackedMetric, str], dst: int | None = None, matched_by_dict_key: bool = False
) -> Iterator[None]:
    """Exchange the metrics now, once for each process group, so that the block computes them on its own.

    Their cached values are dropped. Metrics that cannot take part sync in their own `compute`, as ever.
    """
    request = Request({}, need=Need.MANY_COMPUTES, matched_by_dict_key=matched_by_dict_key)
    requests = [
        (channel, request._replace(metrics=members, dst=member_index(channel, dst)))
        for channel, members in by_channel({m: key for m, key in metrics.items() if can_prefetch(m)})
        if dst is None or dst in channel.info.ranks  # the ranks of any other group have nothing to give `dst`
    ]
    with holding_results(requests):
        yield


def by_channel(metrics: Mapping[TrackedMetric, str]) -> list[tuple[Channel, dict[TrackedMetric, str]]]:
    """The metrics that need an exchange, by process group."""
    batches: dict[Channel, dict[TrackedMetric, str]] = {}
    for tracked, dict_key in metrics.items():
        if not tracked.prefetched_result() and (channel := channel_for(tracked.metric.process_group)):
            batches.setdefault(channel, {})[tracked] = dict_key
    # Groups in one order on all ranks, or two ranks could each wait for the other on a different one.
    return sorted(batches.items(), key=lambda batch: batch[0].info.ranks)


@contextlib.contextmanager
def holding_results(requests: Sequence[tuple[Channel, Request]]) -> Iterator[None]:
    """Fetch the results, and let each metric hold its own during the block."""
    served: list[TrackedMetric] = []
    try:
        for channel, request in requests:
            for tracked, result in fetch_for_compute(channel, request).items():
                served.append(tracked)
                tracked.prefetched = tracked.hold(result)
        yield
    finally:
        for tracked in served:
            tracked.prefetched = None


def fetch_for_compute(channel: Channel, request: Request) -> dict[TrackedMetric, SyncResult]:
    """Fetch the results, and drop the cached values that they outdate."""
    results = run_eagerly(fetch_results, channel, request)
    for tracked, result in results.items():
        if result.merge or result.value:
            tm.drop_cached_value(tracked.metric)
        if request.call_site:
            tracked.history.sync_sites.add(request.call_site)
    return results


@contextlib.contextmanager
def holding(tracked: TrackedMetric, result: SyncResult) -> Iterator[None]:
    """During the block, the metric's `sync` takes this result and needs no exchange."""
    earlier, tracked.prefetched = tracked.prefetched, tracked.hold(result)
    try:
        yield
    finally:
        tracked.prefetched = earlier
