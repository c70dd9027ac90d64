"""The calibration error. It needs only sums for each bin, so no row travels."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.sharded import arrays
from metricsync.sharded.algorithm import (
    Algorithm,
    Computed,
    NeedsWholeState,
    SharedStates,
    read_options,
    stock_name,
)
from metricsync.sharded.shuffle import Peers, Rounds

_OPTIONS = dict.fromkeys(("BinaryCalibrationError", "MulticlassCalibrationError"), ("n_bins", "norm"))


@dataclass(frozen=True)
class _Options:
    n_bins: int
    norm: str


def _why_not(metric: Metric) -> str | None:
    options = read_options(_Options, metric)
    if not (type(options.n_bins) is int and options.n_bins > 0):
        return f"n_bins={options.n_bins!r} is not covered"
    return None if options.norm in ("l1", "l2", "max") else f"norm={options.norm!r} is not covered"


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    confidences, accuracies = shared.states.values()
    dtype, device = confidences.dtype, shared.device
    # In half precision, stock's value is mostly its own rounding.
    if dtype not in (torch.float32, torch.float64) or confidences.row_shape or accuracies.row_shape:
        raise NeedsWholeState("its states have unusual shapes or dtypes")
    scores = arrays.join(confidences.batches, dtype, device)
    if len(scores) and not all(0 <= float(end) <= 1 for end in scores.aminmax()):
        raise NeedsWholeState("a confidence is not between 0 and 1")
    hits = arrays.join([batch.to(dtype) for batch in accuracies.batches], dtype, device)

    # As in stock, a confidence of 1 has a bin of its own.
    options = [read_options(_Options, metric) for metric in shared.metrics]
    edges = torch.linspace(0, 1, options[0].n_bins + 1, dtype=dtype, device=device)
    sums = torch.zeros((2, len(edges)), dtype=torch.float64, device=device)
    for block, gaps in zip(arrays.split_for_cache(scores), arrays.split_for_cache(hits.sub_(scores))):
        bins = _find_bins(block, edges)
        sums[0] += arrays.sum_groups(torch.ones_like(gaps), bins, len(edges))
        sums[1] += arrays.sum_groups(gaps, bins, len(edges))
    by_rank = yield from peers.all_gather(sums.cpu())
    sums = torch.stack([part.cpu() for part in by_rank]).sum(0)
    return [Computed(functools.partial(_error, own.norm, sums, dtype, device)) for own in options]


def _find_bins(scores: Tensor, edges: Tensor) -> Tensor:
    """As the edges are evenly spaced, the nearest one needs no search."""
    nearest = (scores * (len(edges) - 1)).round_().long()
    return nearest.sub_((scores < edges.index_select(0, nearest)).long())


def _error(norm: str, sums: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    counts, gaps = sums[0], sums[1].abs() / sums[0].clamp(min=1)
    if norm == "max":
        return gaps.max().to(device, dtype)
    if norm == "l1":
        return (gaps * counts).sum().div(counts.sum()).to(device, dtype)
    error = (gaps**2 * counts).sum().div(counts.sum()).sqrt()
    return error.to(device, dtype) if error else torch.tensor(0)  # stock's zero is an integer


def _samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Confidences on the edges of the bins, among them 1."""
    vars(probe).update(n_bins=5, num_classes=2, ignore_index=None)
    scores = torch.arange(44) % 11 / 10
    if stock_name(probe, _OPTIONS).startswith("Multiclass"):
        scores = torch.stack([scores, 1 - scores], 1)
    yield scores, torch.randint(2, scores.shape[:1], generator=generator)


ALGORITHM = Algorithm(
    _OPTIONS,
    _compute,
    break_even_bytes=2**20,
    samples=_samples,
    row_states=("confidences", "accuracies"),
    why_not=_why_not,
    shuffle_key=lambda metric: read_options(_Options, metric).n_bins,
    beats_stock=lambda metric, rows: rows >= 2**14,
)
