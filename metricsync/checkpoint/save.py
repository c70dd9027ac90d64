"""Collects every rank's metric state into one checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from metricsync.checkpoint import format as stored
from metricsync.checkpoint.format import Entry, Part
from metricsync.comm import channel_for, resolve_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.errors import MismatchError, StateError, by_rank
from metricsync.matching import share
from metricsync.search import Found, metrics_in
from metricsync.state import holds_no_data, quirks_of, reduction_for
from metricsync.tensors import CPU
from metricsync.wire import copy_value


def save_states(found: Sequence[Found], as_if_reset: Collection[int] = ()) -> dict[str, Any]:
    """One exchange for each process group. `as_if_reset` has the ids of metrics to store with no data."""
    by_group: dict[dist.ProcessGroup | None, dict[str, Any]] = {}
    for path, module, _ in found:
        if isinstance(module, MetricCollection):
            tm_state.link_compute_groups(module)
        else:
            by_group.setdefault(group_of(module), {})[path] = module
    by_group = by_group or {resolve_group(None): {}}  # other ranks may have metrics that this one lacks
    entries: dict[str, Entry] = {}
    # Groups in one order on all ranks, or two ranks could each wait for the other on a different one.
    for group in sorted(by_group, key=lambda group: dist.get_process_group_ranks(group) if group else []):
        describe = functools.partial(_describe_all, by_group[group], as_if_reset)
        told = (
            {0: describe()}
            if group is None
            else share(channel_for(group), "saving the metrics' states", describe)
        )
        # The tensors are views of the received bytes, and torch.save refuses views of several dtypes.
        entries |= _entries_of(copy_value(told, CPU) if group else told)
    return stored.to_checkpoint(entries)


def group_of(module: nn.Module) -> dist.ProcessGroup | None:
    """The group on which a metric syncs, or None if it is alone. A wrapper's is that of the metric in it."""
    groups = (metric.process_group for metric in metrics_in(module))
    return resolve_group(next((group for group in groups if group is not None), None))


def label_of(path: str, cls: str) -> str:
    return f"{cls} {path!r}" if path else cls


def reductions_of(module: nn.Module) -> dict[str, str]:
    """The name of each state's reduction."""
    if not isinstance(module, Metric):
        return {}
    rules = {name: tm.rule_of(tm.declared(module)[name]) for name in sorted(tm_state.own_defaults(module))}
    return {name: reduction_for(rule).name for name, rule in rules.items()}


def default_shapes(metric: Metric) -> dict[str, list[int]]:
    defaults = tm_state.own_defaults(metric)
    return {name: list(default.shape) for name, default in defaults.items() if isinstance(default, Tensor)}


def _describe_all(modules: dict[str, Any], as_if_reset: Collection[int]) -> dict[str, tuple[Any, ...]]:
    first_holders: dict[int, tuple[str, str]] = {}
    described = {}
    for path, module in modules.items():
        if isinstance(module, Metric):
            part = _own_part(path, module, id(module) in as_if_reset, first_holders)
        else:
            part = Part(module.n_steps, {}, {}, {})
        described[path] = type(module).__name__, reductions_of(module), tuple(part)
    return described


def _own_part(
    path: str, metric: Metric, as_if_reset: bool, first_holders: dict[int, tuple[str, str]]
) -> Part:
    def encode(name: str, value: Any) -> Any:
        try:
            return stored.encode(value)
        except (TypeError, RecursionError) as error:
            raise StateError(
                f"{label_of(path, type(metric).__name__)} cannot be saved: its state {name!r} holds {error}. "
                "Keep tensors, arrays, numbers, strings and plain containers of those in a state."
            ) from None

    values = {name: tm_state.local_value(metric, name) for name in quirks_of(metric).attributes}
    attributes = {name: encode(name, value) for name, value in values.items() if value is not None}
    defaults, updates = tm_state.own_defaults(metric), tm_state.count_updates(metric)
    values = {name: tm_state.local_value(metric, name) for name in defaults}
    if as_if_reset or (not updates and holds_no_data(values.items(), defaults)):
        return Part(0, {}, attributes, {})
    states = {}
    for name, value in values.items():
        # The members of a compute group share their states, which are stored once.
        holder = first_holders.setdefault(id(value), (path, name))
        if (reduction := reduction_for(tm.declared(metric)[name])).is_keyed:
            value = reduction.encode(value)
        states[name] = encode(name, value) if holder == (path, name) else ("same as", *holder)
    return Part(updates, states, attributes, default_shapes(metric))


def _entries_of(told: dict[int, dict[str, tuple[Any, ...]]]) -> dict[str, Entry]:
    entries = {}
    for path in sorted({path for described in told.values() for path in described}):
        holders = {rank: described[path] for rank, described in told.items() if path in described}
        classes = {rank: cls for rank, (cls, _, _) in holders.items()}
        if len(set(classes.values())) > 1:
            raise MismatchError(
                f"The ranks hold different metrics as {path!r}:\n{by_rank(classes.items())}\nBuild the same "
                "metrics on every rank."
            )
        # A rank with no data may not have declared every state yet.
        cls, reductions, _ = max(holders.values(), key=lambda described: len(described[1]))
        parts = [Part(*holders[rank][2]) if rank in holders else None for rank in told]
        entries[path] = Entry(cls, reductions, parts)
    return entries
