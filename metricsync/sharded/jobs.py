"""Groups metrics into jobs that all ranks agree on, and runs each job with its family."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from metricsync.errors import MismatchError, by_rank
from metricsync.sharded import arrays
from metricsync.sharded.contract import Job, NeedsWholeState, Outcome, Rows, record
from metricsync.sharded.eligibility import device_of, family_of
from metricsync.sharded.peers import Peers
from metricsync.tensors import common_dtype

logger = logging.getLogger(__name__)


class _Outline(NamedTuple):
    """One rank's part of a row state, without the data."""

    rows: int
    dtype: torch.dtype
    row_shape: tuple[int, ...]


def compute_in_shards(peers: Peers, metrics: Sequence[Metric]) -> list[Outcome]:
    """The outcome of each metric's `compute` on all ranks' data. Local state is only read.

    Every rank calls this at once, with the same shardable metrics in the same order. A failure on one rank
    that is not the metric's own, such as a lack of memory, is raised on all as a SyncError.
    """
    return peers.run_together(lambda: _compute_all(peers, metrics))


def _compute_all(peers: Peers, metrics: Sequence[Metric]) -> list[Outcome]:
    reports = peers.all_gather((_find_sharing(metrics), [_outline_states(metric) for metric in metrics]))
    groups: dict[Hashable, list[int]] = {}
    for index, metric in enumerate(metrics):
        family, sharing = family_of(metric), tuple(firsts[index] for firsts, _ in reports)
        groups.setdefault((family.compute, family.shuffle_key(metric), sharing), []).append(index)

    outcomes: dict[int, Outcome] = {}
    for indices in groups.values():
        members = [metrics[index] for index in indices]
        try:
            job = _make_job(peers, members, [outlines[indices[0]] for _, outlines in reports])
            outcomes.update(zip(indices, family_of(members[0]).compute(peers, job)))
        except NeedsWholeState as reason:
            logger.debug("%s is gathered after all: %s.", type(members[0]).__qualname__, reason)
        if indices[0] not in outcomes:  # outside the handler, whose traceback holds the family's buffers
            outcomes.update(zip(indices, _compute_gathered(peers, members)))
    return [outcomes[index] for index in range(len(metrics))]


def _find_sharing(metrics: Sequence[Metric]) -> list[int]:
    """For each metric, the first one that holds the very same tensors on this rank.

    Metrics without data all count as sharing, so an idle rank keeps no others apart.
    """
    firsts: dict[Hashable, int] = {}
    sharing = []
    for index, metric in enumerate(metrics):
        family = family_of(metric)
        held = tuple(tuple(map(id, getattr(metric, name))) for name in family.row_states + family.item_states)
        sharing.append(firsts.setdefault(held, index))
    return sharing


def _outline_states(metric: Metric) -> dict[str, tuple[Any, ...]]:
    outlines = {}
    for name in family_of(metric).row_states:
        if batches := _batches(metric, name):
            dtype = common_dtype(batch.dtype for batch in batches)
            outlines[name] = (sum(batch.shape[0] for batch in batches), dtype, tuple(batches[0].shape[1:]))
    return outlines


def _batches(metric: Metric, name: str) -> list[torch.Tensor]:
    return [batch if batch.ndim else batch.unsqueeze(0) for batch in getattr(metric, name)]


def _make_job(peers: Peers, metrics: list[Metric], outlines: list[dict[str, tuple[Any, ...]]]) -> Job:
    """Whatever this raises, it raises on every rank, because all have the same outlines."""
    metric, states = metrics[0], {}
    row_counts: set[tuple[int, ...]] = set()
    for name in family_of(metric).row_states:
        parts = {rank: _Outline(*one[name]) for rank, one in enumerate(outlines) if name in one}
        # As in torch.cat, an empty batch of one dimension fits any others.
        shapes = {part.row_shape for part in parts.values() if part.rows or part.row_shape}
        if len(shapes) > 1:
            facts = by_rank(
                (peers.global_ranks[rank], f"shape {(part.rows, *part.row_shape)}")
                for rank, part in parts.items()
            )
            raise MismatchError(
                f"{type(metric).__qualname__}: state {name!r} differs between ranks:\n{facts}\n"
                "It may differ in its first dimension only. Feed the metric like inputs on every rank."
            )
        if not any(part.rows for part in parts.values()):
            raise NeedsWholeState("no rank has a sample")
        dtype = common_dtype(part.dtype for part in parts.values())
        states[name] = Rows(_batches(metric, name), dtype, shapes.pop())
        row_counts.add(tuple(parts[rank].rows if rank in parts else 0 for rank in range(peers.world)))
    if len(row_counts) > 1:
        raise NeedsWholeState("its states differ in length")
    rows = row_counts.pop() if row_counts else (0,) * peers.world
    return Job(metrics, states, rows[peers.rank], sum(rows), device_of(metric))


def _compute_gathered(peers: Peers, metrics: list[Metric]) -> list[Outcome]:
    """Run each class's own `compute` on all ranks' states."""
    family, device = family_of(metrics[0]), device_of(metrics[0])
    local = {name: getattr(metrics[0], name) for name in family.item_states}
    for name in family.row_states:
        local[name] = list(arrays.in_blocks(_batches(metrics[0], name), device))
    everyone = peers.all_gather(local)
    whole = {name: [item.to(device) for states in everyone for item in states[name]] for name in local}

    outcomes = []
    for metric in metrics:
        stand_in = object.__new__(type(metric))  # so that the metric's own states stay as they are
        vars(stand_in).update(vars(metric), **whole)
        outcomes.append(record(functools.partial(type(metric).compute, stand_in)))
    return outcomes
