"""Finds the metrics that hold the same data on every rank, and runs their algorithms."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.errors import MismatchError, by_rank
from metricsync.sharded import arrays
from metricsync.sharded.algorithms import copy_with, device_of, form_of, items_of
from metricsync.sharded.contract import Computed, NeedsWholeState, Rows, SharedStates
from metricsync.sharded.peers import Peers, Rounds
from metricsync.tensors import common_dtype
from metricsync.wire import copy_value, record

logger = logging.getLogger(__name__)

_ONE_PROCESS = Peers(None)


@record
class _RowsOutline(NamedTuple):
    """One rank's part of a row state, without the data."""

    rows: int
    dtype: torch.dtype
    row_shape: tuple[int, ...]


@record
class _MetricOutline(NamedTuple):
    """One rank's states of one metric, without the data."""

    shares_with: int  # the first metric that holds the very same tensors on this rank
    states: dict[str, _RowsOutline]


def compute_in_shards(peers: Peers, metrics: Sequence[Metric]) -> list[Computed]:
    """What each metric's `compute` does on all ranks' data. Local state is only read.

    Every rank calls this at once, with the same shardable metrics in the same order. A failure on one rank
    that is not the metric's own, such as a lack of memory, is raised on all as a SyncError.
    """
    by_metric = list(zip(*peers.share(lambda: _outline_metrics(metrics))))
    groups: dict[Hashable, list[int]] = {}
    for index, (metric, outlines) in enumerate(zip(metrics, by_metric)):
        algorithm, sharing = form_of(metric).algorithm, tuple(one.shares_with for one in outlines)
        groups.setdefault((algorithm, algorithm.shuffle_key(metric), sharing), []).append(index)

    results: dict[int, Computed] = {}
    for method in (_compute_shared, _compute_gathered):
        left = [group for group in groups.values() if group[0] not in results]
        computes = [
            method(peers, [metrics[index] for index in group], [one.states for one in by_metric[group[0]]])
            for group in left
        ]
        for group, result in zip(left, peers.run(computes) if left else ()):
            if isinstance(result, NeedsWholeState):
                logger.debug("%s is gathered after all: %s.", type(metrics[group[0]]).__qualname__, result)
            else:
                results.update(zip(group, result))
    return [results[index] for index in range(len(metrics))]


def compute_in_one_shard(metric: Metric) -> Computed | None:
    """The same for a metric that holds all the data. None if that needs the class's own `compute`."""
    (result,) = _ONE_PROCESS.run([_compute_shared(_ONE_PROCESS, [metric], [_outline_states(metric)])])
    return None if isinstance(result, NeedsWholeState) else result[0]


def compute_whole(metric: Metric) -> Any:
    """The value of a metric that holds all the data, from one shard if it can be."""
    computed = compute_in_one_shard(metric)
    return computed.replay() if computed else type(metric).compute(metric)


def _outline_metrics(metrics: Sequence[Metric]) -> list[_MetricOutline]:
    """Metrics without data all count as sharing, so an idle rank keeps no others apart."""
    firsts: dict[Hashable, _MetricOutline] = {}
    outlines = []
    for index, metric in enumerate(metrics):
        algorithm = form_of(metric).algorithm
        names = algorithm.row_states + algorithm.item_states
        held = tuple((name, *map(id, items_of(metric, name))) for name in names) or index
        if held not in firsts:
            firsts[held] = _MetricOutline(index, _outline_states(metric))
        outlines.append(firsts[held])
    return outlines


def _outline_states(metric: Metric) -> dict[str, _RowsOutline]:
    outlines = {}
    for name in form_of(metric).algorithm.row_states:
        if batches := _batches(metric, name):
            rows, dtype = sum(one.shape[0] for one in batches), common_dtype(one.dtype for one in batches)
            outlines[name] = _RowsOutline(rows, dtype, tuple(batches[0].shape[1:]))
    return outlines


def _batches(metric: Metric, name: str) -> list[Tensor]:
    """Scores that came through `forward` may require grad, but no value that is computed from them does."""
    detached = (batch.detach() if batch.requires_grad else batch for batch in items_of(metric, name))
    return [batch if batch.ndim else batch.unsqueeze(0) for batch in detached]


def _compute_shared(
    peers: Peers, metrics: list[Metric], outlines: list[dict[str, _RowsOutline]]
) -> Rounds[list[Computed]]:
    metric, states = metrics[0], {}
    algorithm = form_of(metric).algorithm
    row_counts: set[tuple[int, ...]] = set()
    for name in algorithm.row_states:
        parts = [one[name] for one in outlines if name in one]
        if not any(part.rows for part in parts):
            raise NeedsWholeState("no rank has a sample")
        # As in torch.cat, an empty batch of one dimension fits any others.
        if len(shapes := {part.row_shape for part in parts if part.rows or part.row_shape}) > 1:
            raise NeedsWholeState(f"state {name!r} has several shapes")
        states[name] = Rows(_batches(metric, name), common_dtype(part.dtype for part in parts), shapes.pop())
        row_counts.add(tuple(one[name].rows if name in one else 0 for one in outlines))
    if len(row_counts) > 1:
        raise NeedsWholeState("its states differ in length")
    rows = row_counts.pop() if row_counts else (0,) * peers.world
    shared = SharedStates(metrics, states, rows[peers.rank], sum(rows), device_of(metric))
    return (yield from algorithm.compute(peers, shared))


def _compute_gathered(
    peers: Peers, metrics: list[Metric], outlines: list[dict[str, _RowsOutline]]
) -> Rounds[list[Computed]]:
    """Gather all ranks' states, and leave the rest to one process's path."""
    algorithm, device = form_of(metrics[0]).algorithm, device_of(metrics[0])
    local = {name: getattr(metrics[0], name) for name in algorithm.item_states}
    for name in algorithm.row_states:
        parts = {rank: one[name] for rank, one in zip(peers.global_ranks, outlines) if name in one}
        if len({part.row_shape for part in parts.values() if part.rows or part.row_shape}) > 1:
            facts = by_rank((rank, f"shape {(part.rows, *part.row_shape)}") for rank, part in parts.items())
            raise MismatchError(
                f"{type(metrics[0]).__qualname__}: state {name!r} differs between ranks:\n{facts}\n"
                "It may differ in its first dimension only. Feed the metric like inputs on every rank."
            )
        local[name] = list(arrays.in_blocks(_batches(metrics[0], name), device))
    everyone = yield from peers.all_gather(local)
    whole = {name: copy_value([item for one in everyone for item in one[name]], device) for name in local}
    return [Computed(functools.partial(compute_whole, copy_with(metric, whole))) for metric in metrics]
