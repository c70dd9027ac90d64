"""`compute` on a bound metric, wrapper or collection: exchange first, then let torchmetrics compute."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torchmetrics import MetricCollection

from metricsync.adapter.batch import can_prefetch, holding_results, metrics_computed_with
from metricsync.adapter.caching import note_cached_read, requests_for_compute
from metricsync.comm import communication_count
from metricsync.errors import SyncError
from metricsync.matching import Nesting, SyncResult, TrackedMetric
from metricsync.private import torchmetrics_names as tm

Compute = Callable[..., Any]


def compute_metric(tracked: TrackedMetric, stock_compute: Compute, /, *args: Any, **kwargs: Any) -> Any:
    """`stock_compute` is the class's `compute` in torchmetrics' wrapper, which calls `sync`."""
    if not tracked.would_sync():
        return stock_compute(*args, **kwargs)
    if torch.compiler.is_compiling():
        return torch.compiler.disable(compute_metric)(tracked, stock_compute, *args, **kwargs)
    compute = functools.partial(stock_compute, *args, **kwargs)
    if result := tracked.prefetched_result():  # a batch has exchanged it already
        return _compute_from(tracked, result, compute)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(holding_results(requests_for_compute([tracked])))
        except (SyncError, KeyboardInterrupt):
            empty_window(tracked)
            raise
        if tracked.prefetched:
            return _compute_from(tracked, tracked.prefetched.result, compute)
    if tm.has_cached_value(tracked.metric) and tracked.history.updates_at_exchange is not None:
        note_cached_read(tracked)
    return _compute_from(tracked, SyncResult(), compute)


def compute_together(container: nn.Module, compute: Compute, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a collection's or a wrapper's members, after one exchange for them all."""
    members = [tracked for tracked in metrics_computed_with(container) if can_prefetch(tracked)]
    with holding_results(requests_for_compute(members)):
        return compute(*args, **kwargs)


def compute_collection(collection: MetricCollection, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapped collection's `compute`. A subclass's own code runs first, since it may update the members."""
    compute_members = getattr(collection, tm.COMPUTE_MEMBERS)

    def batched(method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "compute":
            return compute_members(method, *args, **kwargs)
        return compute_together(collection, compute_members, method)

    vars(collection)[tm.COMPUTE_MEMBERS] = batched
    try:
        return type(collection).compute(collection, *args, **kwargs)
    finally:
        vars(collection).pop(tm.COMPUTE_MEMBERS, None)


compute_collection.__module__ = "metricsync.batch"  # the path that pickles store


def empty_window(tracked: TrackedMetric) -> None:
    """After a failed sync, Running would pour its window into its child again, on top of the last time."""
    if tracked.nesting is Nesting.WINDOWED:
        type(tracked.metric).reset(tracked.metric)


def _compute_from(tracked: TrackedMetric, result: SyncResult, compute: Callable[[], Any]) -> Any:
    if result.value and not tm.has_cached_value(tracked.metric):
        return tm.finish_compute(tracked.metric, result.value())
    if result.plain_states and tracked.reader.local is None:
        compute = functools.partial(_warn_if_it_gathers, tracked, result.plain_states, compute)
    if tracked.updates or not tracked.history.any_rank_had_data:
        return compute()
    with _counted_as_updated(tracked):
        return compute()


@contextlib.contextmanager
def _counted_as_updated(tracked: TrackedMetric) -> Iterator[None]:
    held = tracked.prefetched
    try:
        with tm.counted_as_updated(tracked.metric):
            tracked.prefetched = held and tracked.hold(held.result)  # the count is part of the snapshot
            yield
    finally:
        tracked.prefetched = held


def _warn_if_it_gathers(tracked: TrackedMetric, names: tuple[str, ...], compute: Callable[[], Any]) -> Any:
    before = communication_count()
    value = compute()
    if communication_count() != before:
        tracked.warn_once(
            "communicates in its compute(), after metricsync has gathered the Python items in "
            f"{list(names)}. If it gathers them too, they count twice: use metricsync.wrap(metric, "
            f"local={list(names)}). If it does not, pass local=[] to end this warning."
        )
    return value
