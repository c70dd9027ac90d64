"""Spearman's and Kendall's rank correlations.

Both start from each value's rank among all the data, called its position here to keep it apart from a
process's rank. Each column is shuffled by ranges of its values. A range's owner finds the positions of its
values, and sends them back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional import spearman_corrcoef
from torchmetrics.utilities import dim_zero_cat

from metricsync.sharded import arrays
from metricsync.sharded.algorithm import Algorithm, Computed, NeedsWholeState, SharedStates, read_options
from metricsync.sharded.shuffle import Peers, Rounds, Shard, shuffle_by_range, together
from metricsync.tensors import CPU, common_dtype, result_dtype
from metricsync.wire import record

_MOST_ROWS = 2**31 - 1  # two positions must fit one int64


def find_positions(
    peers: Peers, columns: list[Tensor], total: int, break_ties: bool = False
) -> Rounds[tuple[list[Tensor], list[Tensor]]]:
    """For each column, the positions of this rank's values, and some ties' sizes. This empties `columns`.

    A position is the count of smaller values less the count of larger ones. That is the usual average rank,
    centred and doubled, so that ties need no fractions. With `break_ties` it is the value's index after a
    stable sort of all `total` values. Each tie of two or more values is reported by exactly one rank.
    """
    if peers.world == 1:
        found = [_positions_and_ties(columns.pop(0), 0, total, break_ties) for _ in range(len(columns))]
        return [positions for positions, _ in found], [ties for _, ties in found]
    orders = [arrays.stable_order(column).to(arrays.index_dtype(len(column))) for column in columns]
    series = [[columns.pop(0).index_select(0, order)] for order in orders]
    shard = yield from shuffle_by_range(peers, series, total)
    answers, ties = _positions_in_ranges(shard, total, break_ties, with_cuts=peers.rank == 0)
    (answers,) = yield from peers.all_to_all([answers], shard.sizes.sum((1, 2)).tolist())

    at_cut = shard.at_cut[..., 0]
    below_cut = (shard.inside[..., 0] + at_cut).cumsum(1) - at_cut
    firsts = below_cut + shard.earlier_at_cut[..., 0] if break_ties else 2 * below_cut + at_cut - total
    insides, positions = iter(answers.split(shard.local_inside.flatten().tolist())), []
    for order, cut_positions, counts in zip(orders, firsts.tolist(), shard.local_at_cut[..., 0].tolist()):
        parts = []
        for first, count in zip(cut_positions, counts):
            offsets = torch.arange(count, dtype=answers.dtype, device=answers.device)
            parts += [next(insides), offsets.add_(first) if break_ties else offsets.fill_(first)]
        positions.append(arrays.unsort(torch.cat(parts), order))
    return positions, ties


def _positions_in_ranges(
    shard: Shard, total: int, break_ties: bool, with_cuts: bool
) -> tuple[Tensor, list[Tensor]]:
    """The positions of the values that this rank received, and each column's ties."""
    counts, device = (shard.inside + shard.at_cut)[..., 0], shard.device
    below = (counts.cumsum(1) - counts).tolist()
    ties = [[sizes[(sizes > 1) & with_cuts].to(device)] for sizes in shard.at_cut[..., 0]]
    lengths = [len(piece) for piece in shard.pieces]
    answers = torch.empty(sum(lengths), dtype=arrays.index_dtype(total), device=device)
    for (column, number, (pieces,)), (_, _, (slots,)) in zip(
        shard.ranges(shard.pieces), shard.ranges(answers.split(lengths) if lengths else ())
    ):
        positions, sizes = _positions_and_ties(
            torch.cat(list(pieces)), below[column][number], total, break_ties
        )
        ties[column].append(sizes)
        for slot, part in zip(slots, positions.split([len(slot) for slot in slots])):
            slot.copy_(part)
    return answers, list(map(torch.cat, ties))


def _positions_and_ties(values: Tensor, below: int, total: int, break_ties: bool) -> tuple[Tensor, Tensor]:
    """The positions and ties of values that are above `below` others."""
    order, dtype = arrays.stable_order(values), arrays.index_dtype(total)
    bounds = arrays.run_bounds(values.index_select(0, order))
    sizes = bounds.diff()
    if break_ties:
        positions = torch.arange(below, below + len(values), dtype=dtype, device=values.device)
    else:
        positions = arrays.repeat((bounds[:-1] + bounds[1:]).add_(2 * below - total).to(dtype), sizes)
    return arrays.unsort(positions, order), arrays.select([sizes], sizes > 1)[0]


def _compute_spearman(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    """Spearman's correlation, in float64.

    Each process multiplies the two positions of each of its own samples, and the ranks add up the products.
    """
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
    positions, _ = yield from find_positions(peers, columns, shared.total_rows)
    by_rank = yield from peers.all_gather(_sum_products(positions, has_nan))
    sums = torch.stack([part.cpu() for part in by_rank]).sum(0)
    value = _correlation(sums, preds.dtype, target.dtype).view(preds.row_shape).to(shared.device)
    return [Computed(lambda: value)] * len(shared.metrics)


def _sum_products(positions: list[Tensor], has_nan: Tensor) -> Tensor:
    """For each output, the sums of xy, xx and yy, on the CPU. `positions` has every x, and then every y."""
    outputs = len(positions) // 2
    sums = torch.zeros((outputs, 3), dtype=torch.float64, device=positions[0].device)
    for output in range(outputs):
        for blocks in zip(*map(arrays.split_for_cache, positions[output::outputs])):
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


def _spearman_beats_stock(metric: Metric, rows: int) -> bool:
    """On a small batch stock is faster, and right unless there is a nan or it ranks in half precision."""
    if not 0 < rows < 2**11:
        return bool(rows)
    states = [dim_zero_cat(state) for state in (vars(metric)["preds"], vars(metric)["target"])]
    return any(state.itemsize < 4 or math.isnan(state.detach().max()) for state in states if state.numel())


def _spearman_samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    vars(probe).update(num_outputs=2)
    x, noise = torch.randint(9, (2, 24, 2), generator=generator).float()
    yield x, noise - x


SPEARMAN = Algorithm(
    {"SpearmanCorrCoef": ("num_outputs",)},
    _compute_spearman,
    break_even_bytes=4 * 2**20,
    accelerator_break_even_bytes=512 * 2**20,
    samples=_spearman_samples,
    beats_stock=_spearman_beats_stock,
    corrects_stock=True,
    row_states=("preds", "target"),
)


@dataclass(frozen=True)
class _KendallOptions:
    variant: str
    alternative: str | None  # None without `t_test`
    num_outputs: int


@record
class _KendallTies(NamedTuple):
    """Sums over a variable's ties, of t values each."""

    repeats: int  # t - 1
    pairs: int  # t (t - 1) / 2
    triples: float  # t (t - 1) (t - 2)


@record
class _KendallCounts(NamedTuple):
    """One rank's part of the counts for one output."""

    inversions: int  # of the pairs that share a block of either numbering
    blocks: list[int]  # how many samples of this rank's first block lie in each rank's second block
    x: _KendallTies
    y: _KendallTies
    both: _KendallTies


def _compute_kendall(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    """Kendall's rank correlation and its test, in O(n log n) and without overflow.

    Number the samples in order of (x, y), and again in order of (y, x). A pair is discordant exactly if the
    two numberings disagree on it, so the work is to count the inversions of a permutation. Each rank takes
    one block of each numbering.
    """
    preds, target = shared.states.values()
    dtype, total = common_dtype([preds.dtype, target.dtype]), shared.total_rows
    if preds.row_shape != target.row_shape or len(preds.row_shape) != 1 or not preds.row_shape[0]:
        raise NeedsWholeState("its states have unusual shapes")
    if dtype.is_complex:
        raise NeedsWholeState("its states are complex")
    if total > _MOST_ROWS:
        return [Computed(functools.partial(_refuse, total))] * len(shared.metrics)
    # Integers are compared as they are, and with floats as float64.
    dtypes = [state.dtype if state.dtype.is_floating_point else torch.float64 for state in (preds, target)]
    key_dtype = arrays.sorting_dtype(*dtypes) if dtype.is_floating_point else torch.int64
    xs, ys = (
        arrays.by_column(state.batches, state.row_shape[0], key_dtype, shared.device)
        for state in (preds, target)
    )
    if xs.isnan().any() or ys.isnan().any():
        raise NeedsWholeState("a value is nan")
    by_output = yield from together([_count(peers, x, y, total) for x, y in zip(xs, ys)])
    return [
        Computed(
            functools.partial(
                _finish_kendall, read_options(_KendallOptions, metric), by_output, total, dtype, shared.device
            )
        )
        for metric in shared.metrics
    ]


def _refuse(total: int) -> None:
    raise ValueError(
        f"KendallRankCorrCoef has {total:,} samples, over the limit of {_MOST_ROWS:,}. Give it fewer."
    )


def _count(peers: Peers, x: Tensor, y: Tensor, total: int) -> Rounds[list[_KendallCounts]]:
    (x, y), (x_ties, y_ties) = yield from find_positions(peers, [x, y], total)
    pairs = [x.long() * (2 * total) + y, y.long() * (2 * total) + x]
    (first, second), (both_ties, _) = yield from find_positions(peers, pairs, total, break_ties=True)
    size = -(-total // peers.world)
    # A pair in one first block is counted there, so a second block counts only pairs from two of them.
    seconds, first_blocks = yield from together(
        [_in_order(peers, first, second, size), _in_order(peers, second, first // size, size)]
    )
    inversions = _count_inversions(seconds) + (_count_inversions(first_blocks) if peers.world > 1 else 0)
    blocks = (seconds // size).bincount(minlength=peers.world).tolist()
    own = _KendallCounts(inversions, blocks, _sum_ties(x_ties), _sum_ties(y_ties), _sum_ties(both_ties))
    return (yield from peers.all_gather(own))


def _in_order(peers: Peers, numbers: Tensor, values: Tensor, size: int) -> Rounds[Tensor]:
    """The values of all ranks' samples whose numbers lie in this rank's block, in order of number."""
    numbers, values = yield from peers.send_to_owners([numbers, values], numbers // size)
    return arrays.unsort(values, numbers - peers.rank * size)


def _count_inversions(values: Tensor) -> int:
    """How many pairs are in descending order.

    The order that sorts the values has the same inversions. Going down its bits, split each group that agrees
    on the higher bits into the zeros and the ones. Each zero has passed as many ones as it has moved left.
    """
    bits = max(len(values) - 1, 0).bit_length()
    padding = torch.arange(len(values), 2**bits, device=values.device)  # in order, so it adds no inversion
    numbers = torch.cat([arrays.stable_order(values.long()), padding]).to(arrays.index_dtype(2**bits))
    half, inversions = len(numbers) // 2, padding.new_zeros(())
    for bit in reversed(range(bits)):
        order = arrays.stable_order((numbers & 2**bit).bool())
        inversions += (order[:half] & (2 ** (bit + 1) - 1)).sum() - half * (2**bit - 1) // 2
        numbers = numbers.index_select(0, order)
    return int(inversions)


def _sum_ties(sizes: Tensor) -> _KendallTies:
    pairs = sizes * (sizes - 1) // 2
    return _KendallTies(
        int((sizes - 1).sum()), int(pairs.sum()), float((2 * pairs.double() * (sizes - 2)).sum())
    )


def _finish_kendall(
    options: _KendallOptions,
    by_output: list[list[_KendallCounts]],
    total: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor | tuple[Tensor, Tensor]:
    """torchmetrics' formulas. Its variant "a" divides by the pairs that have no tie."""
    rows = torch.tensor([_add_up(by_rank, total) for by_rank in by_output], dtype=torch.float64, device=CPU)
    surplus, untied, *sums = rows.unbind(1)
    x_repeats, x_pairs, x_triples, y_repeats, y_pairs, y_triples = sums
    n, default = float(total), result_dtype()
    pairs, variance = n * (n - 1) / 2, torch.full_like(surplus, n * (n - 1) * (2 * n + 5) / 18)
    if options.variant == "a":
        tau = surplus / untied
    elif options.variant == "b":
        tau = surplus / ((pairs - x_pairs) * (pairs - y_pairs)).sqrt()
    else:
        levels = n - torch.maximum(x_repeats, y_repeats)
        tau = 2 * surplus / ((levels - 1) / levels * n**2)
    tau_dtype = dtype if options.variant == "c" and dtype.is_floating_point else default
    tau = tau.clamp(-1, 1).squeeze(0).to(device, tau_dtype)
    if not options.alternative:
        return tau

    if options.variant != "a":
        variance -= (x_triples + y_triples) / 9 + x_pairs + y_pairs
        variance += x_pairs * y_pairs / pairs + x_triples * y_triples / (18 * pairs * (n - 2))
        variance[(x_pairs == pairs) | (y_pairs == pairs)] = 0  # whatever the rounding has left
    score = surplus / (2 * variance).sqrt()
    if options.alternative == "two-sided":
        p_value = score.abs().erfc()
    else:
        p_value = (score if options.alternative == "greater" else -score).erfc() / 2
    return tau, p_value.squeeze(0).to(device, default)


def _add_up(by_rank: list[_KendallCounts], total: int) -> list[float]:
    """Concordant less discordant pairs, the pairs with no tie, and then the tie sums of x and of y."""
    blocks = torch.tensor([counts.blocks for counts in by_rank], device=CPU)
    above = blocks.cumsum(0) - blocks
    above_right = above.sum(1, keepdim=True) - above.cumsum(1)
    discordant = sum(counts.inversions for counts in by_rank) + int((blocks * above_right).sum())
    x, y, both = (
        _KendallTies._make(map(sum, zip(*parts)))
        for parts in zip(*((counts.x, counts.y, counts.both) for counts in by_rank))
    )
    untied = math.comb(total, 2) - x.pairs - y.pairs + both.pairs
    return [untied - 2 * discordant, untied, *x, *y]


def _kendall_samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    outputs = min(read_options(_KendallOptions, probe).num_outputs, 2)
    vars(probe).update(num_outputs=outputs)
    x, noise = torch.randint(5, (2, 20, outputs), generator=generator).float().squeeze(2)
    yield x, 2 * noise - x


KENDALL = Algorithm(
    {"KendallRankCorrCoef": ("variant", "alternative", "num_outputs")},
    _compute_kendall,
    break_even_bytes=2**20,
    accelerator_break_even_bytes=256 * 2**20,
    samples=_kendall_samples,
    row_states=("preds", "target"),
    beats_stock=lambda metric, rows: rows >= 16,
    corrects_stock=True,
)
