"""`compute` on a bound metric, wrapper or collection: exchange first, then compute on the merged states."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchmetrics import MetricCollection

from metricsync.adapter.batch import (
    can_prefetch,
    fetch_for_compute,
    holding,
    holding_results,
    metrics_computed_with,
)
from metricsync.adapter.caching import note_cached_read, requests_for_compute
from metricsync.adapter.syncing import enter_sync
from metricsync.comm import communication_count
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children
from metricsync.errors import SyncError
from metricsync.matching import Nesting, SyncResult, TrackedMetric

Compute = Callable[..., Any]


def compute_metric(tracked: TrackedMetric, own_compute: Compute, stock_compute: Compute) -> Any:
    """One metric's `compute`.

    `own_compute` is the class's method. `stock_compute` is the same inside torchmetrics' wrapper.
    """
    if not tracked.would_sync():
        return stock_compute()
    if torch.compiler.is_compiling():
        return torch.compiler.disable(compute_metric)(tracked, own_compute, stock_compute)
    result = tracked.prefetched_result() or _fetch_unbatched(tracked)  # a batch may have exchanged it already
    if tm.has_cached_value(tracked.metric):
        if result is None and tracked.history.updates_at_exchange is not None:
            note_cached_read(tracked)
        # Stock's wrapper returns the cached value too, but first warns a rank that has had no update.
        return tm.cached_value(tracked.metric) if tracked.history.any_rank_had_data else stock_compute()
    if result is None:  # there is no other rank
        return stock_compute()
    if result.merge is None:  # it was computed in shards
        return tm.finish_compute(tracked.metric, result.value and result.value())
    if tracked.has_patched_compute or not (tracked.updates or tracked.history.any_rank_had_data):
        # The wrapper has more to do: the user's own code, or stock's warning that there was no update.
        with holding(tracked, result):
            return stock_compute()
    enter_sync(tracked, result.merge())
    try:
        may_gather_twice = result.plain_states and tracked.reader.local is None
        value = (
            _warn_if_it_gathers(tracked, result.plain_states, own_compute)
            if may_gather_twice
            else own_compute()
        )
    finally:
        tm.leave_sync(tracked.metric)
    return tm.finish_compute(tracked.metric, value)


def _fetch_unbatched(tracked: TrackedMetric) -> SyncResult | None:
    """None if the call may read its cache, or there is no other rank."""
    try:
        for channel, request in requests_for_compute([tracked]):  # one at most
            return fetch_for_compute(channel, request)[tracked]
    except (SyncError, KeyboardInterrupt):
        empty_window(tracked)
        raise
    return None


def compute_together(container: nn.Module, compute: Compute, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a collection's or a wrapper's members, after one exchange for them all."""
    members = [tracked for tracked in metrics_computed_with(container) if can_prefetch(tracked)]
    with holding_results(requests_for_compute(members)):
        return compute(*args, **kwargs)


def compute_collection(collection: MetricCollection, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapped collection's `compute`. A subclass's own code runs first, since it may update the members."""
    if len(children(collection)) < 2:  # one member makes one exchange by itself
        return type(collection).compute(collection, *args, **kwargs)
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


def _warn_if_it_gathers(tracked: TrackedMetric, names: tuple[str, ...], compute: Compute) -> Any:
    before = communication_count()
    value = compute()
    if communication_count() != before:
        tracked.warn_once(
            "communicates in its compute(), after metricsync has gathered the Python items in "
            f"{list(names)}. If it gathers them too, they count twice: use metricsync.wrap(metric, "
            f"local={list(names)}). If it does not, pass local=[] to end this warning."
        )
    return value
