"""Settles a Lightning loop's logged values: afterwards every rank has every key, and reads it on its own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from torchmetrics import Metric

from metricsync.adapter import metrics_computed_with, prefetch
from metricsync.comm import Channel, channel_for
from metricsync.compat.lightning_names import Logged, Results
from metricsync.errors import MismatchError, StateError, by_rank, name_ranks
from metricsync.matching import share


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
    if any(share(channel, label, lambda: any(map(results.is_pending, keys))).values()):
        _settle_keys(channel, label, results, keys)
    for key in sorted(key for key, group in groups.items() if group is not None and results.is_pending(key)):
        if own_channel := channel_for(groups[key]):
            _settle_keys(own_channel, f"{label}: {key}", results, [key])


def refuse_synced_values(trainer: Any, absent: list[int]) -> None:
    """In place of `settle`, when Lightning has skipped the loop on some ranks, so that they will not come."""
    results = Results(trainer)
    for key, group in results.shared().items():
        entry = results.describe(key)
        needs_all = group is None
        if entry.value is None:
            members = metrics_computed_with(results.metric(key, entry))
            needs_all = any(member.would_sync() and member.metric.process_group is None for member in members)
        if needs_all:
            raise StateError(
                f"{entry.options['name']!r} is synced across all ranks, but Lightning skips the evaluation "
                f"on {name_ranks(absent)}, whose loaders are empty. Pass "
                "MetricSyncCallback(drop_padding=True), or log a value that is not synced."
            )


def _settle_keys(channel: Channel, label: str, results: Results, keys: list[str]) -> None:
    told = list(share(channel, label, lambda: {key: tuple(results.describe(key)) for key in keys}).values())
    entries: dict[str, dict[int, Logged]] = {}
    for rank, described in zip(channel.info.ranks, told):
        for key, fields in described.items():
            entries.setdefault(key, {})[rank] = Logged(*fields)
    entries = {key: found for key, found in sorted(entries.items()) if any(e.pending for e in found.values())}
    for found in entries.values():
        _check(found)
    first = {key: next(iter(found.values())) for key, found in entries.items()}
    some_rank_lacks_a_key = any(len(found) < len(told) for found in entries.values())
    with channel.confirming(lambda: label) if some_rank_lacks_a_key else contextlib.nullcontext():
        metrics = _find_metrics(results, first)
    batch = {m: own_key for key in metrics for m, own_key in metrics_computed_with(metrics[key], key).items()}
    with prefetch(batch, matched_by_dict_key=True):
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


def _find_metrics(results: Results, entries: dict[str, Logged]) -> dict[str, Metric]:
    found = {}
    for key, entry in entries.items():
        if entry.value is None:
            try:
                found[key] = results.metric(key, entry)
            except AttributeError:
                raise StateError(
                    f"has no metric {entry.metric_attribute!r}, which another rank logged as "
                    f"{entry.options['name']!r}. Create it on every rank, in __init__ or setup."
                ) from None
    return found


def _reduce(entries: Sequence[Logged]) -> float:
    values = [entry.value for entry in entries if entry.value is not None]
    reduction = entries[0].reduction
    if reduction in ("min", "max"):
        return math.nan if any(map(math.isnan, values)) else (min if reduction == "min" else max)(values)
    if reduction == "sum":
        return sum(values)
    weight = sum(entry.weight for entry in entries)
    return sum(values) / weight if weight else math.nan
