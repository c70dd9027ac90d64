"""The areas under ROC and precision-recall curves, as sums to which each range of scores adds its part.

Both areas are sums over the positive samples. A positive's term depends only on how many positives and
negatives score higher or the same, so a range needs nothing from the ranges above it but their counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from metricsync.sharded import arrays
from metricsync.sharded.peers import Peers, Rounds
from metricsync.sharded.ranges import Shard

_STEPS_AT_ONCE = 2**15


@dataclass(frozen=True)
class Areas:
    """Tensors on the CPU with an entry for each column. An area is 0 where it is undefined."""

    positives: Tensor
    negatives: Tensor
    average_precision: Tensor
    roc: dict[float, Tensor]  # by the false positive rate at which the area stops


@dataclass(frozen=True)
class _Steps:
    """Points of a curve. Each stands for all the samples that have one score. The counts are float64."""

    positives: Tensor
    negatives: Tensor
    positives_above: Tensor
    negatives_above: Tensor

    def terms(self, negative_limits: Sequence[float | Tensor]) -> list[Tensor]:
        """Each step's term of the precision sum, and then of the ROC area up to each count of negatives."""
        found = self.positives_above + self.positives
        terms = [found / (found + self.negatives_above + self.negatives).clamp_(min=1)]
        for limit in negative_limits:
            # The curve climbs in a straight line across the tied negatives, and stays up from there on.
            width = (limit - self.negatives_above).clamp_(min=0)
            slope = torch.minimum(width, self.negatives)
            terms.append(width - slope + slope * slope / (2 * self.negatives.clamp(min=1)))
        return [term.mul_(self.positives) for term in terms]


def sum_areas(peers: Peers, shard: Shard, max_fprs: Sequence[float]) -> Rounds[Areas]:
    """The areas of columns whose two series are the positives' scores and the negatives'."""
    counts = shard.inside + shard.at_cut
    totals = counts.sum(1)
    above_cut = totals.unsqueeze(1) - counts.cumsum(1)
    above_inside = (above_cut + shard.at_cut).tolist()
    positives, negatives = totals.double().unbind(1)

    owned: dict[int, Tensor] = {}
    for column, number, pieces in shard.ranges(shard.values):
        of_positives, of_negatives = (arrays.sort(torch.cat(series)) for series in pieces)
        limits = [max_fpr * float(negatives[column]) for max_fpr in max_fprs]
        part = _sum_range(of_positives, of_negatives, above_inside[column][number], limits)
        owned[column] = part + owned.get(column, 0)
    mine = (list(owned), torch.stack(list(owned.values())).cpu()) if owned else None

    cut_steps = _Steps(*shard.at_cut.double().unbind(2), *above_cut.double().unbind(2))
    cut_terms = cut_steps.terms([max_fpr * negatives.unsqueeze(1) for max_fpr in max_fprs])
    sums = torch.stack([term.sum(1) for term in cut_terms], dim=1)
    for columns, parts in filter(None, (yield from peers.all_gather(mine))):
        sums[columns] += parts.cpu()
    precision_sum, *roc_sums = sums.unbind(1)
    pairs = (positives * negatives).clamp(min=1)
    roc = {max_fpr: total / pairs for max_fpr, total in zip(max_fprs, roc_sums)}
    return Areas(positives, negatives, precision_sum / positives.clamp(min=1), roc)


def _sum_range(positives: Tensor, negatives: Tensor, above: list[int], limits: list[float]) -> Tensor:
    """The sums over one range, given its sorted scores and the positives and negatives above it."""
    sums = torch.zeros(1 + len(limits), dtype=torch.float64, device=positives.device)
    bounds = arrays.run_bounds(positives)
    for first in range(0, len(bounds) - 1, _STEPS_AT_ONCE):
        block = bounds[first : first + _STEPS_AT_ONCE + 1]
        scores = positives.index_select(0, block[:-1])
        below, not_above = arrays.search(negatives, scores)
        steps = _Steps(
            positives=block.diff().double(),
            negatives=(not_above - below).double(),
            positives_above=(above[0] + len(positives) - block[1:]).double(),
            negatives_above=(above[1] + len(negatives) - not_above).double(),
        )
        sums += torch.stack([term.sum() for term in steps.terms(limits)])
    return sums
