"""Finds each metric's algorithm, and runs it.

Metrics that hold the same data on every rank, as the members of a compute group do, share one run.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat.python_names import copy_with
from metricsync.errors import MismatchError
from metricsync.sharded import calibration, correlation, detection, reducers, retrieval
from metricsync.sharded.algorithm import Algorithm, Computed, NeedsWholeState, Rows, SharedStates
from metricsync.sharded.shuffle import Peers, Rounds
from metricsync.state import RankValue, read, reduction_for
from metricsync.tensors import CPU, common_dtype
from metricsync.wire import record

# By name, because some classes need optional packages, and some are missing from older releases.
_ALGORITHMS = {
    name: algorithm
    for algorithm in (
        calibration.ALGORITHM,
        correlation.KENDALL,
        correlation.SPEARMAN,
        detection.ALGORITHM,
        reducers.ALGORITHM,
        retrieval.ALGORITHM,
    )
    for name in algorithm.options
}
_ONE_PROCESS = Peers(None)

logger = logging.getLogger(__name__)


class ShardedForm(NamedTuple):
    """An algorithm, and the class whose `compute` it replaces."""

    algorithm: Algorithm
    base: type[Metric]


@functools.lru_cache(maxsize=1024)
def find_form(cls: type) -> ShardedForm | None:
    """A class of our own names its algorithm in the attribute `sharded_algorithm`."""
    for base in cls.__mro__:
        if isinstance(own := vars(base).get("sharded_algorithm"), Algorithm):
            return ShardedForm(own, base)
        if base.__name__ in _ALGORITHMS and base.__module__.startswith("torchmetrics."):
            return ShardedForm(_ALGORITHMS[base.__name__], base)
    return None


def form_of(metric: Metric) -> ShardedForm:
    if (form := find_form(type(metric))) is None:
        raise TypeError(f"{type(metric).__qualname__} cannot be computed in shards. Ask why_not_shardable.")
    return form


def items_of(metric: Metric, name: str) -> list[Any]:
    """A state as a list. After a sync, a 'cat' state is one tensor."""
    state = getattr(metric, name, None)
    return state if type(state) is list else [state]


def device_of(metric: Metric) -> torch.device:
    """Where the metric's states are or, on an idle rank, would be."""
    algorithm = form_of(metric).algorithm
    for name in algorithm.row_states + algorithm.item_states:
        if (items := items_of(metric, name)) and isinstance(items[0], Tensor):
            return items[0].device
    return CPU if metric.compute_on_cpu else metric.device


@record
class _RowsMetadata(NamedTuple):
    """One rank's part of a row state, without the data."""

    rows: int
    dtype: torch.dtype
    row_shape: tuple[int, ...]


@record
class _MetricMetadata(NamedTuple):
    """One rank's states of one metric, without the data."""

    shares_with: int  # the first metric that holds the very same tensors on this rank
    states: dict[str, _RowsMetadata]


def compute_in_shards(peers: Peers, metrics: Sequence[Metric]) -> list[Computed]:
    """What each metric's `compute` does on all ranks' data. Local state is only read.

    Every rank calls this at once, with the same shardable metrics in the same order. A failure on one rank
    that is not the metric's own, such as a lack of memory, is raised on all as a SyncError.
    """
    by_metric = list(zip(*peers.share(lambda: _describe_metrics(metrics))))
    groups: dict[Hashable, list[int]] = {}
    for index, (metric, metadata) in enumerate(zip(metrics, by_metric)):
        algorithm, sharing = form_of(metric).algorithm, tuple(of_rank.shares_with for of_rank in metadata)
        groups.setdefault((algorithm, algorithm.shuffle_key(metric), sharing), []).append(index)

    members = [[metrics[index] for index in group] for group in groups.values()]
    states = [[of_rank.states for of_rank in by_metric[group[0]]] for group in groups.values()]
    results = peers.run([_compute_shared(peers, *pair) for pair in zip(members, states)])
    fallbacks = [number for number, result in enumerate(results) if isinstance(result, NeedsWholeState)]
    if fallbacks:
        gathered = peers.run([_compute_gathered(peers, members[number]) for number in fallbacks])
        for number, result in zip(fallbacks, gathered):
            logger.debug("%s is gathered after all: %s.", type(members[number][0]).__name__, results[number])
            results[number] = result
    by_index: dict[int, Computed] = {}
    for group, result in zip(groups.values(), results):
        assert not isinstance(result, NeedsWholeState)
        by_index.update(zip(group, result))
    return [by_index[index] for index in range(len(metrics))]


def compute_in_one_shard(metric: Metric) -> Computed | None:
    """The same for a metric that holds all the data. None if that needs the class's own `compute`."""
    (result,) = _ONE_PROCESS.run([_compute_shared(_ONE_PROCESS, [metric], [_describe_states(metric)])])
    return None if isinstance(result, NeedsWholeState) else result[0]


def compute_whole(metric: Metric) -> object:
    """The value of a metric that holds all the data, from one shard if it can be."""
    computed = compute_in_one_shard(metric)
    return computed.replay() if computed else type(metric).compute(metric)


def _describe_metrics(metrics: Sequence[Metric]) -> list[_MetricMetadata]:
    """Metrics without data count as sharing their states, so that an idle rank does not split a group."""
    firsts: dict[Hashable, _MetricMetadata] = {}
    metadata = []
    for index, metric in enumerate(metrics):
        algorithm = form_of(metric).algorithm
        names = algorithm.row_states + algorithm.item_states
        held = tuple((name, *map(id, items_of(metric, name))) for name in names) or index
        if held not in firsts:
            firsts[held] = _MetricMetadata(index, _describe_states(metric))
        metadata.append(firsts[held])
    return metadata


def _describe_states(metric: Metric) -> dict[str, _RowsMetadata]:
    metadata = {}
    for name in form_of(metric).algorithm.row_states:
        if batches := _batches(metric, name):
            rows, dtype = (
                sum(batch.shape[0] for batch in batches),
                common_dtype(batch.dtype for batch in batches),
            )
            metadata[name] = _RowsMetadata(rows, dtype, tuple(batches[0].shape[1:]))
    return metadata


def _batches(metric: Metric, name: str) -> list[Tensor]:
    """Scores that came through `forward` may require grad, but no value that is computed from them does."""
    detached = (batch.detach() if batch.requires_grad else batch for batch in items_of(metric, name))
    return [batch if batch.ndim else batch.unsqueeze(0) for batch in detached]


def _compute_shared(
    peers: Peers, metrics: list[Metric], metadata: list[dict[str, _RowsMetadata]]
) -> Rounds[list[Computed]]:
    metric, states = metrics[0], {}
    algorithm = form_of(metric).algorithm
    row_counts: set[tuple[int, ...]] = set()
    for name in algorithm.row_states:
        parts = [of_rank[name] for of_rank in metadata if name in of_rank]
        if not any(part.rows for part in parts):
            raise NeedsWholeState("no rank has a sample")
        # As in torch.cat, an empty batch of one dimension fits any others.
        if len(shapes := {part.row_shape for part in parts if part.rows or part.row_shape}) > 1:
            raise NeedsWholeState(f"state {name!r} has several shapes")
        states[name] = Rows(_batches(metric, name), common_dtype(part.dtype for part in parts), shapes.pop())
        row_counts.add(tuple(of_rank[name].rows if name in of_rank else 0 for of_rank in metadata))
    if len(row_counts) > 1:
        raise NeedsWholeState("its states differ in length")
    rows = row_counts.pop() if row_counts else (0,) * peers.world
    shared = SharedStates(metrics, states, rows[peers.rank], sum(rows), device_of(metric))
    return (yield from algorithm.compute(peers, shared))


def _compute_gathered(peers: Peers, metrics: list[Metric]) -> Rounds[list[Computed]]:
    """Gather all ranks' states, and leave the rest to one process's path."""
    metric, algorithm = metrics[0], form_of(metrics[0]).algorithm
    reductions = dict.fromkeys(algorithm.row_states, reduction_for("cat"))
    reductions |= dict.fromkeys(algorithm.item_states, reduction_for(None))
    own = {name: reduction.encode(getattr(metric, name)) for name, reduction in reductions.items()}
    forms_by_rank = yield from peers.all_gather(own)
    whole = {}
    for name, reduction in reductions.items():
        parts = [RankValue(rank, read(forms[name])) for rank, forms in zip(peers.global_ranks, forms_by_rank)]
        if conflict := reduction.find_conflict(parts):
            raise MismatchError(
                f"{type(metric).__qualname__}: state {name!r} differs between ranks:\n{conflict}"
            )
        whole[name] = reduction.merge(parts, device_of(metric))
    return [Computed(functools.partial(compute_whole, copy_with(metric, **whole))) for metric in metrics]
