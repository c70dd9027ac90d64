"""Collects every rank's metric states into one checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from metricsync.adapter import bound_of
from metricsync.checkpoint.format import (
    SAME_AS,
    Containers,
    Saveable,
    SavedMetric,
    SavedPart,
    encode,
    label_of,
    metrics_by_path,
    write_checkpoint,
)
from metricsync.comm import Channel, channel_for, group_sort_key, resolve_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import MismatchError, StateError, by_rank
from metricsync.matching import share
from metricsync.search import metrics_in, walk
from metricsync.state import holds_no_data, quirks_of, reduction_for, shuffle_replicas
from metricsync.tensors import CPU
from metricsync.wire import copy_value


def save_states(
    containers: Containers, as_if_reset: Collection[int] = (), only: Collection[int] | None = None
) -> dict[str, Any]:
    """One exchange for each process group. `as_if_reset` and `only` hold the ids of metrics."""
    for node in walk(containers):
        if isinstance(node.module, MetricCollection):
            tm.link_compute_groups(node.module)
    by_group: dict[dist.ProcessGroup | None, dict[str, Saveable]] = {}
    for path, module in metrics_by_path(containers, only).items():
        by_group.setdefault(group_of(module), {})[path] = module
    by_group = by_group or {resolve_group(None): {}}  # other ranks may have metrics that this one lacks
    saved: dict[str, SavedMetric] = {}
    for group in sorted(by_group, key=group_sort_key):
        saved_by_rank = _gather_parts(channel_for(group) if group else None, by_group[group], as_if_reset)
        # The tensors are views of the received bytes, and torch.save refuses views of several dtypes.
        saved |= _joined(copy_value(saved_by_rank, CPU) if group else saved_by_rank)
    return write_checkpoint(saved)


def _gather_parts(
    channel: Channel | None, modules: Mapping[str, Saveable], as_if_reset: Collection[int]
) -> dict[int, dict[str, SavedMetric]]:
    """Every rank's parts. Ranks that ran a BootStrapper with one seed send again, as in `state/draws.py`."""
    label = "saving the metrics' states"
    replicas = [bound.replica if (bound := bound_of(module)) else None for module in modules.values()]
    own_seeds = sorted({replica.seed for replica in replicas if replica})
    received = share(channel, label, lambda: (own_seeds, _own_parts(modules, as_if_reset)))
    seeds = [seed for seeds_of_rank, _ in received.values() for seed in seeds_of_rank]
    if len(set(seeds)) == len(seeds):
        return {rank: parts for rank, (_, parts) in received.items()}
    shuffled = dict(zip(modules, shuffle_replicas(list(modules.values()), replicas)))
    return share(channel, label, lambda: _own_parts(shuffled, as_if_reset))


def group_of(module: Saveable) -> dist.ProcessGroup | None:
    """The group on which a metric syncs, or None if it is alone. A wrapper's is that of the metric in it."""
    groups = (metric.process_group for metric in metrics_in(module))
    return resolve_group(next((group for group in groups if group is not None), None))


def reductions_of(module: Saveable) -> dict[str, str]:
    """The name of each state's reduction."""
    if not isinstance(module, Metric):
        return {}
    names, declared = sorted(tm.own_defaults(module)), tm.declared(module)
    return {name: reduction_for(tm.rule_of(declared[name])).name for name in names}


def default_shapes(metric: Metric) -> dict[str, list[int]]:
    defaults = tm.own_defaults(metric)
    return {name: list(default.shape) for name, default in defaults.items() if isinstance(default, Tensor)}


def _own_parts(modules: Mapping[str, Saveable], as_if_reset: Collection[int]) -> dict[str, SavedMetric]:
    """Each metric with one part, which is this rank's."""
    first_users: dict[int, tuple[str, str]] = {}
    own = {}
    for path, module in modules.items():
        if isinstance(module, Metric):
            part = _own_part(path, module, id(module) in as_if_reset, first_users)
        else:
            part = SavedPart(module.n_steps, {}, {}, {})
        own[path] = SavedMetric(type(module).__name__, reductions_of(module), [part])
    return own


def _own_part(
    path: str, metric: Metric, as_if_reset: bool, first_users: dict[int, tuple[str, str]]
) -> SavedPart:
    def encoded(name: str, value: object) -> object:
        reduction = reduction_for(tm.rule_of(tm.declared(metric).get(name)))
        try:
            return encode(reduction.stored_form(value))
        except (TypeError, RecursionError) as error:
            raise StateError(
                f"{label_of(path, type(metric).__name__)} cannot be saved: its state {name!r} holds {error}. "
                "Keep tensors, arrays, numbers, strings and plain containers of those in a state."
            ) from None

    values = {name: tm.local_value(metric, name) for name in quirks_of(metric).attributes}
    attributes = {name: encoded(name, value) for name, value in values.items() if value is not None}
    defaults, updates = tm.own_defaults(metric), tm.count_updates(metric)
    values = {name: tm.local_value(metric, name) for name in defaults}
    if as_if_reset or (not updates and holds_no_data(values.items(), defaults)):
        return SavedPart(0, {}, attributes, {})
    states = {}
    for name, value in values.items():
        # The members of a compute group share their states, which are stored once.
        first_user = first_users.setdefault(id(value), (path, name))
        states[name] = encoded(name, value) if first_user == (path, name) else (SAME_AS, *first_user)
    return SavedPart(updates, states, attributes, default_shapes(metric))


def _joined(saved_by_rank: Mapping[int, Mapping[str, SavedMetric]]) -> dict[str, SavedMetric]:
    """Each metric with the parts of all ranks."""
    joined = {}
    for path in sorted({path for own in saved_by_rank.values() for path in own}):
        entries = {rank: own[path] for rank, own in saved_by_rank.items() if path in own}
        if len({saved.cls for saved in entries.values()}) > 1:
            facts = by_rank((rank, saved.cls) for rank, saved in entries.items())
            raise MismatchError(
                f"The ranks hold different metrics as {path!r}:\n{facts}\nBuild the same metrics on every "
                "rank."
            )
        # A rank with no data may not have declared every state yet.
        fullest = max(entries.values(), key=lambda saved: len(saved.reductions))
        joined[path] = fullest._replace(
            parts=[entries[rank].parts[0] if rank in entries else None for rank in saved_by_rank]
        )
    return joined
