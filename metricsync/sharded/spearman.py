"""Spearman's correlation, in float64.

Each variable is shuffled by ranges of its values. A range's owner ranks its values and sends the ranks back,
so that every process can multiply the two ranks of each of its own samples. Here "place" is a value's rank in
the statistical sense, to keep it apart from a process's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import spearman_corrcoef

from metricsync.sharded import arrays
from metricsync.sharded.contract import Algorithm, Computed, NeedsWholeState, SharedStates
from metricsync.sharded.peers import Peers, Rounds
from metricsync.sharded.ranges import Shard, shuffle_by_range
from metricsync.tensors import CPU, allocate

_ROWS_AT_ONCE = 2**16


def _are_covered(
    first: torch.dtype, second: torch.dtype, shape: tuple[int, ...], other: tuple[int, ...]
) -> bool:
    return first.is_floating_point and second.is_floating_point and shape == other and 1 <= len(shape) <= 2


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    preds, target = shared.states["preds"], shared.states["target"]
    shapes = [(shared.total_rows, *state.row_shape) for state in (preds, target)]
    if not _are_covered(preds.dtype, target.dtype, *shapes) or not math.prod(preds.row_shape):
        raise NeedsWholeState("its states have unusual shapes or dtypes")

    dtype = arrays.sorting_dtype(preds.dtype, target.dtype)
    series, orders, has_nan = [], [], []
    for state in (preds, target):
        columns, nans = _read_columns(state.batches, state.row_shape, dtype, shared.device)
        has_nan.append(nans)
        orders += [arrays.stable_order(column).to(_index_dtype(shared.local_rows)) for column in columns]
        series += [[column.index_select(0, order)] for column, order in zip(columns, orders[-len(columns) :])]
        del columns
    shard = yield from shuffle_by_range(peers, series, shared.total_rows)
    places = yield from _fetch_places(peers, shard, shared.total_rows)
    del shard
    for index, order in enumerate(orders):
        places[index] = arrays.unsort(places[index], order)

    sums = torch.stack(
        [part.cpu() for part in (yield from peers.all_gather(_sum_products(places, has_nan)))]
    ).sum(0)
    value = _correlation(sums, preds.dtype, target.dtype).view(preds.row_shape)
    return [Computed(lambda: value.to(shared.device))] * len(shared.metrics)


def _index_dtype(rows: int) -> torch.dtype:
    return torch.int32 if rows < 2**31 else torch.int64


def _read_columns(
    batches: list[Tensor], row_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A copy of a state with a column in each row and zero in place of nan, and which columns held a nan."""
    columns = arrays.by_column(batches, math.prod(row_shape), dtype, device)
    has_nan = (
        columns.amax(1).isnan() if columns.numel() else columns.new_zeros(len(columns), dtype=torch.bool)
    )
    if has_nan.any():
        columns.masked_fill_(columns.isnan(), 0)
    return columns, has_nan


def _places(values: Tensor, below: int, total: int) -> Tensor:
    """Each value's place among `total` values, of which `below` are smaller than all of these.

    A place is the count of smaller values less the count of larger ones. That is the usual average rank,
    centred and doubled: the correlation is the same, and tied values need no fractions.
    """
    order = arrays.stable_order(values)
    bounds = arrays.run_bounds(values.index_select(0, order))
    places = (bounds[:-1] + bounds[1:]).add_(2 * below - total).to(_index_dtype(total))
    return arrays.unsort(arrays.repeat(places, bounds.diff()), order)


def _fetch_places(peers: Peers, shard: Shard, total: int) -> Rounds[list[Tensor]]:
    """Place the values of this rank's ranges. Returns the places of its own values, sorted, by column."""
    inside, at_cut = shard.inside[..., 0], shard.at_cut[..., 0]
    through_cut = (inside + at_cut).cumsum(1)
    below = (through_cut - at_cut - inside).tolist()
    answers = allocate(shard.values.shape, _index_dtype(total), shard.values.device)
    for (column, number, (pieces,)), (_, _, (slots,)) in zip(
        shard.ranges(shard.values), shard.ranges(answers)
    ):
        places = _places(torch.cat(pieces), below[column][number], total)
        for slot, part in zip(slots, places.split([len(slot) for slot in slots])):
            slot.copy_(part)
    (returned,) = yield from peers.all_to_all([answers], shard.sizes.sum((1, 2)).tolist())

    cut_places = (2 * through_cut - at_cut - total).to(returned)
    parts = iter(returned.split(shard.local_inside.flatten().tolist()))
    columns = []
    for places, tied in zip(cut_places, shard.local_at_cut[..., 0].tolist()):
        ranges = [(next(parts), place.expand(count)) for place, count in zip(places, tied)]
        columns.append(torch.cat([part for one_range in ranges for part in one_range]))
    return columns


def _sum_products(places: list[Tensor], has_nan: list[Tensor]) -> Tensor:
    """For each output, the sums of xy, xx and yy, on the CPU. `places` has every x, and then every y."""
    outputs = len(places) // 2
    sums = torch.zeros((outputs, 3), dtype=torch.float64, device=places[0].device)
    for output in range(outputs):
        for blocks in zip(places[output].split(_ROWS_AT_ONCE), places[outputs + output].split(_ROWS_AT_ONCE)):
            x, y = (block.double() for block in blocks)
            sums[output] += torch.stack([(x * y).sum(), (x * x).sum(), (y * y).sum()])
    return sums.masked_fill_((has_nan[0] | has_nan[1]).unsqueeze(1), torch.nan).cpu()


def _correlation(sums: Tensor, preds_dtype: torch.dtype, target_dtype: torch.dtype) -> Tensor:
    xy, xx, yy = sums.unbind(1)
    # The sums are whole numbers, so the floor acts only on a constant variable, which gives 0 as in stock.
    value = (xy / (xx * yy).sqrt().clamp(min=1)).clamp(-1, 1)
    return value.to(_stock_dtype(preds_dtype, target_dtype, torch.get_default_dtype()))


@functools.cache
def _stock_dtype(preds: torch.dtype, target: torch.dtype, default: torch.dtype) -> torch.dtype:
    """Some releases return the states' dtype and some the default one, so ask this release."""
    pair = torch.tensor([0, 1], device=CPU)
    return spearman_corrcoef(pair.to(preds), pair.to(target)).dtype


def _samples(probe: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    probe.num_outputs = 2
    x, noise = torch.randint(9, (2, 24, 2), generator=generator).float()
    yield x, noise - x


ALGORITHM = Algorithm(
    {"SpearmanCorrCoef": ("num_outputs",)},
    _compute,
    break_even_bytes=4 * 2**20,
    samples=_samples,
    corrects_stock=True,
    row_states=("preds", "target"),
)
