"""`synced` and `compute`: one exchange for metrics that no collection holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torchmetrics import MetricCollection

from metricsync.adapter.batch import can_prefetch, metrics_computed_with, prefetch
from metricsync.adapter.wrapping import wrap
from metricsync.comm import channel_for, member_index, own_rank
from metricsync.exchange import exchange
from metricsync.matching import Request, TrackedMetric


@contextlib.contextmanager
def synced(*metrics: nn.Module) -> Iterator[None]:
    """Exchange the metrics' states at once. Inside the block, `compute()` on them needs no other rank.

    Every rank must enter the block. Metrics that are not yet wrapped become so.
    """
    with prefetch({tracked: "" for metric in metrics for tracked in metrics_computed_with(wrap(metric))}):
        yield


def compute(metrics: Mapping[Any, Any] | nn.Module, dst: int | None = None) -> Any:
    """Compute a dict of metrics or collections in one exchange, and return a dict with the same keys.

    One metric or collection gives its own value. With `dst`, only that global rank receives the states and
    computes; the others get None.
    """
    if isinstance(metrics, nn.Module) and hasattr(metrics, "compute"):
        alone = compute({"": metrics}, dst)
        return None if alone is None else alone[""]
    if not isinstance(metrics, (Mapping, nn.ModuleDict)):
        raise TypeError(f"compute() got a {type(metrics).__name__}. Pass a dict, such as {{'roc': roc}}.")
    channel = channel_for(None)
    member_index(channel, dst)
    if channel and not metrics:  # the other ranks may have some, and would wait for this one
        with channel.exchanging(lambda: "no metric"):
            exchange(channel, Request({}))
    named: dict[Any, Any] = dict(metrics.items())
    batch: dict[TrackedMetric, str] = {}
    needs_everyone = set()
    # In one order on all ranks, however each one's dict is arranged.
    keys = sorted(named, key=str)
    for key in keys:
        if not hasattr(wrap(named[key]), "compute"):
            raise TypeError(f"{key!r} is a {type(named[key]).__name__}, which has no compute().")
        members = metrics_computed_with(named[key], str(key) or ".")
        syncs_itself = any(m.syncs_in_compute and m.reader.states and not can_prefetch(m) for m in members)
        if _may_update_in_compute(named[key]) or (dst is not None and syncs_itself):
            needs_everyone.add(key)  # it syncs inside its own compute, so every rank has to run that
        else:
            batch |= {member: own_key for member, own_key in members.items() if member not in batch}
    values = {key: named[key].compute() for key in keys if key in needs_everyone}
    with prefetch(batch, dst):
        if dst is not None and dst != own_rank():
            return None
        values |= {key: named[key].compute() for key in keys if key not in needs_everyone}
    return {key: values[key] for key in named}


def _may_update_in_compute(module: nn.Module) -> bool:
    return isinstance(module, MetricCollection) and type(module).compute is not MetricCollection.compute
