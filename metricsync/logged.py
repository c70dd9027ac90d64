"""Settles a Lightning loop's logged values: afterwards every rank has every key, and reads it on its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from torchmetrics import Metric

from metricsync.batch import computed_with, prefetch
from metricsync.channel import Channel, channel_for
from metricsync.errors import MismatchError, StateError, by_rank
from metricsync.negotiation import in_call_order
from metricsync.private.lightning_names import Logged, Results
from metricsync.wire import Packed


def settle(trainer: Any, moment: str) -> None:
    """Every rank must call this at the same moments, even with nothing to settle."""
    channel = channel_for(None) if trainer.world_size > 1 else None
    if channel is None:
        return
    results = Results(trainer)
    label = f"Lightning's logged values {moment}"
    if results.dataloader is not None:
        label += f" (dataloader {results.dataloader})"
    groups = results.shared()
    keys = [key for key, group in groups.items() if group is None]
    if any(_tell(channel, label, any(map(results.is_pending, keys)))):
        _settle_keys(channel, label, results, keys)
    for key in sorted(key for key, group in groups.items() if group is not None and results.is_pending(key)):
        if own_channel := channel_for(groups[key]):
            _settle_keys(own_channel, f"{label}: {key}", results, [key])


def _tell(channel: Channel, label: str, value: Any) -> list[Any]:
    delivery = in_call_order(channel, label, lambda: label, lambda: Packed(value))
    delivery.collect()
    return delivery.values


def _settle_keys(channel: Channel, label: str, results: Results, keys: list[str]) -> None:
    told = _tell(channel, label, {key: tuple(results.describe(key)) for key in keys})
    entries: dict[str, dict[int, Logged]] = {}
    for rank, described in zip(channel.link.ranks, told):
        for key, fields in described.items():
            entries.setdefault(key, {})[rank] = Logged(*fields)
    entries = {key: found for key, found in sorted(entries.items()) if any(e.pending for e in found.values())}
    for found in entries.values():
        _check(found)
    first = {key: next(iter(found.values())) for key, found in entries.items()}
    metrics: dict[str, Metric] = {}
    find = functools.partial(_find_metrics, results, first, metrics)
    if any(len(found) < len(told) for found in entries.values()):
        channel.confirm(lambda: label, find)
    else:
        find()
    slotted = [pair for key, metric in metrics.items() for pair in computed_with(metric, key)]
    with prefetch(slotted, agreed=True):
        for key, found in entries.items():
            results.fix(key, first[key], metrics[key] if key in metrics else _reduce(list(found.values())))


def _check(found: dict[int, Logged]) -> None:
    kinds = {
        rank: f"the metric {entry.metric_attribute!r}"
        if entry.value is None
        else f"a {entry.reduction} of tensors"
        for rank, entry in found.items()
    }
    if len(set(kinds.values())) > 1:
        name = next(iter(found.values())).options["name"]
        raise MismatchError(
            f"The ranks logged different things as {name!r}:\n{by_rank(kinds.items())}\nPass self.log the "
            "same arguments on every rank."
        )


def _find_metrics(results: Results, entries: dict[str, Logged], found: dict[str, Metric]) -> None:
    for key, entry in entries.items():
        if entry.value is None:
            try:
                found[key] = results.metric(key, entry)
            except AttributeError:
                raise StateError(
                    f"has no metric {entry.metric_attribute!r}, which another rank logged as "
                    f"{entry.options['name']!r}. Create it on every rank, in __init__ or setup."
                ) from None


def _reduce(entries: Sequence[Logged]) -> float:
    values = [entry.value for entry in entries if entry.value is not None]
    reduction = entries[0].reduction
    if reduction in ("min", "max"):
        return math.nan if any(map(math.isnan, values)) else (min if reduction == "min" else max)(values)
    if reduction == "sum":
        return sum(values)
    weight = sum(entry.weight for entry in entries)
    return sum(values) / weight if weight else math.nan
