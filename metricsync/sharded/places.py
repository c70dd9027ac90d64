"""Finds each value's place among the values of all ranks, for the rank correlations.

"Place" is a value's rank in the statistical sense, to keep it apart from a process's. Each column is
shuffled by ranges of its values. A range's owner places its values, and sends the places back.
"""

from __future__ import annotations

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.peers import Peers, Rounds
from metricsync.sharded.ranges import Shard, shuffle_by_range


def find_places(
    peers: Peers, columns: list[Tensor], total: int, break_ties: bool = False
) -> Rounds[tuple[list[Tensor], list[Tensor]]]:
    """For each column, the places of this rank's values and the sizes of some ties. This empties `columns`.

    A place is the count of smaller values less the count of larger ones. That is the usual average rank,
    centred and doubled, so that ties need no fractions. With `break_ties` it is the value's index after a
    stable sort of all `total` values. Each tie of two or more values is reported by exactly one rank.
    """
    if peers.world == 1:
        placed = [_place(columns.pop(0), 0, total, break_ties) for _ in range(len(columns))]
        return [places for places, _ in placed], [ties for _, ties in placed]
    orders = [arrays.stable_order(column).to(arrays.index_dtype(len(column))) for column in columns]
    series = [[columns.pop(0).index_select(0, order)] for order in orders]
    shard = yield from shuffle_by_range(peers, series, total)
    answers, ties = _place_ranges(shard, total, break_ties, with_cuts=peers.rank == 0)
    (answers,) = yield from peers.all_to_all([answers], shard.sizes.sum((1, 2)).tolist())

    at_cut = shard.at_cut[..., 0]
    below_cut = (shard.inside[..., 0] + at_cut).cumsum(1) - at_cut
    firsts = below_cut + shard.earlier_at_cut[..., 0] if break_ties else 2 * below_cut + at_cut - total
    insides, places = iter(answers.split(shard.local_inside.flatten().tolist())), []
    for order, cut_places, counts in zip(orders, firsts.tolist(), shard.local_at_cut[..., 0].tolist()):
        parts = []
        for first, count in zip(cut_places, counts):
            offsets = torch.arange(count, dtype=answers.dtype, device=answers.device)
            parts += [next(insides), offsets.add_(first) if break_ties else offsets.fill_(first)]
        places.append(arrays.unsort(torch.cat(parts), order))
    return places, ties


def _place_ranges(shard: Shard, total: int, break_ties: bool, with_cuts: bool) -> tuple[Tensor, list[Tensor]]:
    """The places of the values that this rank received, and each column's ties."""
    counts, device = (shard.inside + shard.at_cut)[..., 0], shard.device
    below = (counts.cumsum(1) - counts).tolist()
    ties = [[sizes[(sizes > 1) & with_cuts].to(device)] for sizes in shard.at_cut[..., 0]]
    lengths = [len(piece) for piece in shard.pieces]
    answers = torch.empty(sum(lengths), dtype=arrays.index_dtype(total), device=device)
    for (column, number, (pieces,)), (_, _, (slots,)) in zip(
        shard.ranges(shard.pieces), shard.ranges(answers.split(lengths) if lengths else ())
    ):
        places, sizes = _place(torch.cat(list(pieces)), below[column][number], total, break_ties)
        ties[column].append(sizes)
        for slot, part in zip(slots, places.split([len(slot) for slot in slots])):
            slot.copy_(part)
    return answers, list(map(torch.cat, ties))


def _place(values: Tensor, below: int, total: int, break_ties: bool) -> tuple[Tensor, Tensor]:
    """The places and ties of values that are above `below` others."""
    order, dtype = arrays.stable_order(values), arrays.index_dtype(total)
    bounds = arrays.run_bounds(values.index_select(0, order))
    sizes = bounds.diff()
    if break_ties:
        places = torch.arange(below, below + len(values), dtype=dtype, device=values.device)
    else:
        places = arrays.repeat((bounds[:-1] + bounds[1:]).add_(2 * below - total).to(dtype), sizes)
    return arrays.unsort(places, order), arrays.select([sizes], sizes > 1)[0]
