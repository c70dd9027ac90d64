"""Spearman's correlation, in float64.

Each process multiplies the two places of each of its own samples, and the ranks add up the products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import spearman_corrcoef
from torchmetrics.utilities import dim_zero_cat

from metricsync.sharded import arrays
from metricsync.sharded.contract import Algorithm, Computed, NeedsWholeState, SharedStates
from metricsync.sharded.peers import Peers, Rounds
from metricsync.sharded.places import find_places
from metricsync.tensors import CPU, result_dtype


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    preds, target = shared.states.values()
    outputs = math.prod(preds.row_shape)
    if preds.row_shape != target.row_shape or len(preds.row_shape) > 1 or not outputs:
        raise NeedsWholeState("its states have unusual shapes")
    if not (preds.dtype.is_floating_point and target.dtype.is_floating_point):
        raise NeedsWholeState("its states are not floats")

    columns: list[Tensor] = []
    has_nan = torch.zeros(outputs, dtype=torch.bool, device=shared.device)
    for state in (preds, target):
        table = arrays.by_column(
            state.batches, outputs, arrays.sorting_dtype(preds.dtype, target.dtype), shared.device
        )
        if shared.local_rows and (nans := table.amax(1).isnan()).any():
            table.masked_fill_(table.isnan(), 0)
            has_nan |= nans
        columns += table.unbind()
        del table
    places, _ = yield from find_places(peers, columns, shared.total_rows)
    everyone = yield from peers.all_gather(_sum_products(places, has_nan))
    sums = torch.stack([part.cpu() for part in everyone]).sum(0)
    value = _correlation(sums, preds.dtype, target.dtype).view(preds.row_shape).to(shared.device)
    return [Computed(lambda: value)] * len(shared.metrics)


def _sum_products(places: list[Tensor], has_nan: Tensor) -> Tensor:
    """For each output, the sums of xy, xx and yy, on the CPU. `places` has every x, and then every y."""
    outputs = len(places) // 2
    sums = torch.zeros((outputs, 3), dtype=torch.float64, device=places[0].device)
    for output in range(outputs):
        for blocks in zip(*map(arrays.split_for_cache, places[output::outputs])):
            x, y = (block.double() for block in blocks)
            sums[output] += torch.stack([(x * y).sum(), (x * x).sum(), (y * y).sum()])
    return sums.masked_fill_(has_nan.unsqueeze(1), torch.nan).cpu()


def _correlation(sums: Tensor, preds_dtype: torch.dtype, target_dtype: torch.dtype) -> Tensor:
    xy, xx, yy = sums.unbind(1)
    # The sums are whole numbers, so the floor acts only on a constant variable, which gives 0 as in stock.
    value = (xy / (xx * yy).sqrt().clamp(min=1)).clamp(-1, 1)
    return value.to(torch.promote_types(preds_dtype, target_dtype) if _keeps_dtype() else result_dtype())


@functools.cache
def _keeps_dtype() -> bool:
    """Some releases return the states' dtype and some the default one, so ask this release about two."""
    pairs = (torch.tensor([0, 1], dtype=dtype, device=CPU) for dtype in (torch.float32, torch.float64))
    return all(spearman_corrcoef(pair, pair).dtype is pair.dtype for pair in pairs)


def _beats_stock(metric: Any, rows: int) -> bool:
    """On a small batch stock is faster, and right unless it meets a nan or has to rank in half precision."""
    if not 0 < rows < 2**11:
        return bool(rows)
    states = [dim_zero_cat(state) for state in (metric.preds, metric.target)]
    return any(state.itemsize < 4 or math.isnan(state.detach().max()) for state in states if state.numel())


def _samples(probe: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    probe.num_outputs = 2
    x, noise = torch.randint(9, (2, 24, 2), generator=generator).float()
    yield x, noise - x


ALGORITHM = Algorithm(
    {"SpearmanCorrCoef": ("num_outputs",)},
    _compute,
    break_even_bytes=4 * 2**20,
    accelerator_break_even_bytes=512 * 2**20,
    samples=_samples,
    beats_stock=_beats_stock,
    corrects_stock=True,
    row_states=("preds", "target"),
)
