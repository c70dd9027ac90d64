"""Settles the values logged for an epoch: afterwards every rank has every key, and reads it on its own."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torchmetrics import Metric

from metricsync.adapter import fetch_by_key, metrics_computed_with, prefetch
from metricsync.comm import Channel, channel_for
from metricsync.compat.lightning_names import LogOptions, Results, Trainer
from metricsync.errors import MismatchError, StateError, by_rank, name_ranks
from metricsync.lightning.discovery import data_parallel_group
from metricsync.matching import share
from metricsync.state import reduction_for
from metricsync.tensors import CPU
from metricsync.wire import record

record(LogOptions)


@record
class EpochValue(NamedTuple):
    """What one rank has logged under one key. A Metric's states travel in an exchange of their own."""

    options: LogOptions
    is_pending: bool  # it has changed since it was last settled
    value: float = math.nan
    weight: float = 0


def settle(trainer: Trainer, moment: str) -> None:
    """Every rank must call this at the same moments, even with nothing to settle."""
    channel, results = channel_for(data_parallel_group(trainer)), Results(trainer)
    label = f"Lightning's logged values {moment}"
    if results.dataloader is not None:
        label += f" (dataloader {results.dataloader})"
    groups = results.synced_for_the_epoch()
    keys = [key for key, group in groups.items() if group is None]
    if any(share(channel, label, lambda: any(map(results.is_pending, keys))).values()):
        _settle_keys(channel, label, results, keys)
    for key in sorted(key for key, group in groups.items() if group is not None and results.is_pending(key)):
        _settle_keys(channel_for(groups[key]), f"{label}: {key}", results, [key])


def refuse_synced_values(trainer: Trainer, absent: list[int]) -> None:
    """In place of `settle`, when Lightning has skipped the loop on some ranks, so that they will not come."""
    results, common_groups = Results(trainer), (None, data_parallel_group(trainer))
    for key, group in results.synced_for_the_epoch().items():
        options = results.options(key)
        needs_all = group is None and options.sync_dist
        if not options.is_tensor:
            members = metrics_computed_with(results.metric(key, options))
            needs_all = any(one.would_sync() and one.metric.process_group in common_groups for one in members)
        if needs_all:
            raise absence_error(absent, options)


def absence_error(absent: list[int], options: LogOptions) -> StateError:
    return StateError(
        f"{options.name!r} is synced across all ranks, but Lightning skips the evaluation on "
        f"{name_ranks(absent)}, whose loaders are empty. Give every rank a batch, or log a value that is not "
        "synced. With drop_padding=True, and one loader read at a time, such a rank takes fillers."
    )


def require_same_kind(options: Mapping[int, LogOptions]) -> None:
    """`options` are those of one key, by rank."""
    kinds = {
        rank: f"a {own.reduce_fx} of tensors" if own.is_tensor else f"the metric {own.metric_attribute!r}"
        for rank, own in options.items()
    }
    if len(set(kinds.values())) > 1:
        raise MismatchError(
            f"The ranks logged different things as {next(iter(options.values())).name!r}:\n"
            f"{by_rank(kinds.items())}\nPass self.log the same arguments on every rank."
        )


def merge(options: LogOptions, values: Sequence[float], weights: Sequence[float]) -> float:
    """One value from the ranks'. A mean is weighted, so that it is that of one process."""
    if options.reduce_fx == "mean":  # the mean of no samples may be NaN, and must not spoil the others
        values, weights = list(itertools.compress(values, weights)), list(filter(None, weights))
    if not values:
        return math.nan
    tensors = torch.tensor(values, dtype=torch.float64, device=CPU).unbind()
    return float(reduction_for(options.reduce_fx).combine(tensors, weights))  # type: ignore[arg-type]


def _settle_keys(channel: Channel | None, label: str, results: Results, keys: list[str]) -> None:
    told = share(channel, label, lambda: {key: _describe(results, key) for key in keys})
    pending = sorted({key for own in told.values() for key, logged in own.items() if logged.is_pending})
    by_key = {key: {rank: own[key] for rank, own in told.items() if key in own} for key in pending}
    for holders in by_key.values():
        require_same_kind({rank: logged.options for rank, logged in holders.items()})
    options = {key: next(iter(holders.values())).options for key, holders in by_key.items()}
    some_rank_lacks_a_key = any(len(holders) < len(told) for holders in by_key.values())
    with channel.confirming(lambda: label) if channel and some_rank_lacks_a_key else contextlib.nullcontext():
        metrics = {key: _metric(results, key, own) for key, own in options.items() if not own.is_tensor}
    members = {one: name for key in metrics for one, name in metrics_computed_with(metrics[key], key).items()}
    with prefetch(members, fetch_with=fetch_by_key):
        for key, holders in by_key.items():
            values, weights = (
                [one.value for one in holders.values()],
                [one.weight for one in holders.values()],
            )
            settled = metrics[key] if key in metrics else merge(options[key], values, weights)
            results.set_epoch_value(key, options[key], settled)


def _describe(results: Results, key: str) -> EpochValue:
    options = results.options(key)
    return EpochValue(
        options, results.is_pending(key), *results.epoch_value(key) if options.is_tensor else ()
    )


def _metric(results: Results, key: str, options: LogOptions) -> Metric:
    try:
        return results.metric(key, options)
    except AttributeError:
        raise StateError(
            f"has no metric {options.metric_attribute!r}, which another rank logged as {options.name!r}. "
            "Create it on every rank, in __init__ or setup."
        ) from None
