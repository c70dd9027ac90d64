"""Kendall's rank correlation and its test, in O(n log n) and without overflow.

Number the samples in order of (x, y), and again in order of (y, x). A pair is discordant exactly if the two
numberings disagree on it, so the work is to count the inversions of a permutation. Each rank takes one block
of each numbering.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.contract import Algorithm, Computed, NeedsWholeState, SharedStates
from metricsync.sharded.peers import Peers, Rounds, together
from metricsync.sharded.places import find_places
from metricsync.tensors import CPU, common_dtype, result_dtype
from metricsync.wire import record

_MOST_ROWS = 2**31 - 1  # two places must fit one int64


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


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    preds, target = shared.states.values()
    dtype, total = common_dtype([preds.dtype, target.dtype]), shared.total_rows
    if preds.row_shape != target.row_shape or len(preds.row_shape) != 1 or not preds.row_shape[0]:
        raise NeedsWholeState("its states have unusual shapes")
    if dtype.is_complex:
        raise NeedsWholeState("its states are complex")
    if total > _MOST_ROWS:
        return [Computed(functools.partial(_refuse, total))] * len(shared.metrics)
    # Integers are compared as they are, and with floats as float64.
    dtypes = [one.dtype if one.dtype.is_floating_point else torch.float64 for one in (preds, target)]
    key_dtype = arrays.sorting_dtype(*dtypes) if dtype.is_floating_point else torch.int64
    xs, ys = (
        arrays.by_column(one.batches, one.row_shape[0], key_dtype, shared.device) for one in (preds, target)
    )
    if xs.isnan().any() or ys.isnan().any():
        raise NeedsWholeState("a value is nan")
    by_output = yield from together([_count(peers, x, y, total) for x, y in zip(xs, ys)])
    return [
        Computed(functools.partial(_finish, one, by_output, total, dtype, shared.device))
        for one in shared.metrics
    ]


def _refuse(total: int) -> None:
    raise ValueError(
        f"KendallRankCorrCoef has {total:,} samples, over the limit of {_MOST_ROWS:,}. Give it fewer."
    )


def _count(peers: Peers, x: Tensor, y: Tensor, total: int) -> Rounds[list[_KendallCounts]]:
    (x, y), (x_ties, y_ties) = yield from find_places(peers, [x, y], total)
    pairs = [x.long() * (2 * total) + y, y.long() * (2 * total) + x]
    (first, second), (both_ties, _) = yield from find_places(peers, pairs, total, break_ties=True)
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


def _finish(
    metric: Any, by_output: list[list[_KendallCounts]], total: int, dtype: torch.dtype, device: torch.device
) -> Tensor | tuple[Tensor, Tensor]:
    """torchmetrics' formulas. Its variant "a" divides by the pairs that have no tie."""
    rows = torch.tensor([_add_up(by_rank, total) for by_rank in by_output], dtype=torch.float64, device=CPU)
    surplus, untied, *sums = rows.unbind(1)
    x_repeats, x_pairs, x_triples, y_repeats, y_pairs, y_triples = sums
    n, default = float(total), result_dtype()
    pairs, variance = n * (n - 1) / 2, torch.full_like(surplus, n * (n - 1) * (2 * n + 5) / 18)
    if metric.variant == "a":
        tau = surplus / untied
    elif metric.variant == "b":
        tau = surplus / ((pairs - x_pairs) * (pairs - y_pairs)).sqrt()
    else:
        levels = n - torch.maximum(x_repeats, y_repeats)
        tau = 2 * surplus / ((levels - 1) / levels * n**2)
    tau_dtype = dtype if metric.variant == "c" and dtype.is_floating_point else default
    tau = tau.clamp(-1, 1).squeeze(0).to(device, tau_dtype)
    if not metric.alternative:
        return tau

    if metric.variant != "a":
        variance -= (x_triples + y_triples) / 9 + x_pairs + y_pairs
        variance += x_pairs * y_pairs / pairs + x_triples * y_triples / (18 * pairs * (n - 2))
        variance[(x_pairs == pairs) | (y_pairs == pairs)] = 0  # whatever the rounding has left
    score = surplus / (2 * variance).sqrt()
    if metric.alternative == "two-sided":
        p_value = score.abs().erfc()
    else:
        p_value = (score if metric.alternative == "greater" else -score).erfc() / 2
    return tau, p_value.squeeze(0).to(device, default)


def _add_up(by_rank: list[_KendallCounts], total: int) -> list[float]:
    """Concordant less discordant pairs, the pairs with no tie, and then the tie sums of x and of y."""
    blocks = torch.tensor([one.blocks for one in by_rank], device=CPU)
    above = blocks.cumsum(0) - blocks
    above_right = above.sum(1, keepdim=True) - above.cumsum(1)
    discordant = sum(one.inversions for one in by_rank) + int((blocks * above_right).sum())
    x, y, both = (
        _KendallTies._make(map(sum, zip(*parts)))
        for parts in zip(*((one.x, one.y, one.both) for one in by_rank))
    )
    untied = math.comb(total, 2) - x.pairs - y.pairs + both.pairs
    return [untied - 2 * discordant, untied, *x, *y]


def _samples(probe: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    probe.num_outputs = min(probe.num_outputs, 2)
    x, noise = torch.randint(5, (2, 20, probe.num_outputs), generator=generator).float().squeeze(2)
    yield x, 2 * noise - x


ALGORITHM = Algorithm(
    {"KendallRankCorrCoef": ("variant", "alternative", "num_outputs")},
    _compute,
    break_even_bytes=2**20,
    accelerator_break_even_bytes=256 * 2**20,
    samples=_samples,
    row_states=("preds", "target"),
    beats_stock=lambda metric, rows: rows >= 16,
    corrects_stock=True,
)
