"""One exchange for many metrics. Each holds its result, and installs it inside its own `compute`.

Installing them all at once would not do: a collection's compute groups would overwrite the merged states.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.comm import Channel, channel_for, member_index, run_eagerly
from metricsync.exchange import fetch_results
from metricsync.matching import Nesting, Request, TrackedMetric
from metricsync.private import torchmetrics_names as tm
from metricsync.private.torch_names import children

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
    metrics: Mapping[TrackedMetric, str], dst: int | None = None, matched_by_key: bool = False
) -> Iterator[None]:
    """Exchange the metrics now, once for each process group, so that the block computes them on its own.

    Their cached values are dropped. Metrics that cannot take part sync in their own `compute`, as ever.
    """
    served: list[TrackedMetric] = []
    try:
        for channel, members in _by_channel(metrics):
            request = Request(members, dst=member_index(channel, dst), matched_by_key=matched_by_key)
            for tracked, result in run_eagerly(fetch_results, channel, request).items():
                served.append(tracked)
                tracked.prefetched = tracked.hold(result)
                tm.drop_cached_value(tracked.metric)
        yield
    finally:
        for tracked in served:
            tracked.prefetched = None


def _by_channel(metrics: Mapping[TrackedMetric, str]) -> list[tuple[Channel, dict[TrackedMetric, str]]]:
    batches: dict[Channel, dict[TrackedMetric, str]] = {}
    for tracked, dict_key in metrics.items():
        needs_exchange = can_prefetch(tracked) and not tracked.prefetched_result()
        if needs_exchange and (channel := channel_for(tracked.metric.process_group)):
            batches.setdefault(channel, {})[tracked] = dict_key
    # Groups in one order on all ranks, or two ranks could each wait for the other on a different one.
    return sorted(batches.items(), key=lambda batch: batch[0].info.ranks)


def compute_together(container: nn.Module, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a collection's or a wrapper's `compute`, after one exchange for all its members."""
    members = metrics_computed_with(container)
    with prefetch({tracked: "" for tracked in members if not tm.has_cached_value(tracked.metric)}):
        return compute(*args, **kwargs)


def compute_collection(collection: MetricCollection, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapped collection's `compute`."""
    return compute_together(collection, type(collection).compute, collection, *args, **kwargs)


compute_collection.__module__ = "metricsync.batch"  # the path that pickles store
