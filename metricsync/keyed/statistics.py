"""The arithmetic of `Scalars`: for each way to reduce a key, the totals to keep and how they are pooled.

Totals are a float64 tensor with one column for each key. Only `finish` reads a number from a tensor.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIMB = 2**32


class Statistic(abc.ABC):
    @abc.abstractmethod
    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        """The totals of one update. `values` has a row for each key, and `weights` is one such row."""

    def pool(self, totals: Tensor, places: Tensor, count: int) -> Tensor:
        """Totals for `count` keys, where column i of `totals` belongs to the key `places[i]`."""
        return totals.new_zeros(len(totals), count).index_add_(1, places, totals)

    @abc.abstractmethod
    def finish(self, totals: Tensor) -> list[Tensor]:
        """Each key's value."""


class Mean(Statistic):
    """The rows are the weighted sum, and the sum of the weights."""

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        weights = weights.double()
        sums = _counted(values, weights).mul_(weights).sum(1)
        return torch.stack([sums, weights.sum().expand_as(sums)])

    def finish(self, totals: Tensor) -> list[Tensor]:
        return _each(totals[0] / totals[1])


class Sum(Statistic):
    """The rows are the sum of the floats, how many updates had floats, and the sum of the integers.

    That last takes two rows, of multiples of 2**32 and of the rest, so that float64 holds it exactly.
    """

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        totals = values.new_zeros(4, len(values), dtype=torch.float64)
        if any(one.is_floating_point() or one.dtype is torch.uint64 for one in (values, weights)):
            weights = weights.double()
            totals[0] = _counted(values, weights).mul_(weights).sum(1)
            totals[1].fill_(1)
        else:
            values, weights = values.long(), weights.long()
            low = values % _LIMB * weights
            high = (values // _LIMB).double() * weights + low // _LIMB
            totals[2], totals[3] = high.sum(1), (low % _LIMB).double().sum(1)
        return totals

    def pool(self, totals: Tensor, places: Tensor, count: int) -> Tensor:
        pooled = super().pool(totals, places, count)
        carry = (pooled[3] / _LIMB).floor_()
        pooled[2] += carry
        pooled[3] -= carry * _LIMB
        return pooled

    def finish(self, totals: Tensor) -> list[Tensor]:
        floats, with_floats, high, low = totals
        exact, rounded = high.long() * _LIMB + low.long(), high * _LIMB + low + floats
        is_exact = (with_floats == 0) & (rounded.abs() < 2.0**63)
        return [pair[whole] for pair, whole in zip(zip(_each(rounded), _each(exact)), is_exact.tolist())]


class Extreme(Statistic):
    """The one row is the least or the greatest value so far."""

    def __init__(self, operation: str, identity: float) -> None:
        self._operation, self._identity = operation, identity

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        counted = _counted(values, weights, self._identity)
        never_empty = torch.nn.functional.pad(counted, (0, 1), value=self._identity)
        extremes: Tensor = getattr(never_empty, self._operation)(1)
        return extremes[None]

    def pool(self, totals: Tensor, places: Tensor, count: int) -> Tensor:
        pooled = totals.new_full((1, count), self._identity)
        return pooled.scatter_reduce_(1, places[None], totals, self._operation)

    def finish(self, totals: Tensor) -> list[Tensor]:
        return _each(totals[0])


class Spread(Statistic):
    """The rows are the weight, a pivot near the mean, and the sums of distances from it and of their squares.

    Distances from a nearby pivot are exact, so a large mean costs no precision.
    """

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        weights = weights.double()
        values, weight = _counted(values, weights), weights.sum()
        pivot = _ratio((values * weights).sum(1), weight)
        distances = _counted(values - pivot[:, None], weights)
        weighted = distances * weights
        return torch.stack([weight.expand_as(pivot), pivot, weighted.sum(1), (weighted * distances).sum(1)])

    def pool(self, totals: Tensor, places: Tensor, count: int) -> Tensor:
        weights, pivots, sums, squares = totals
        weight, total = super().pool(torch.stack([weights, weights * pivots + sums]), places, count)
        pivot = _ratio(total, weight)
        shifts = pivots - pivot.index_select(0, places)
        moved = sums + weights * shifts
        moments = super().pool(torch.stack([moved, squares + shifts * (sums + moved)]), places, count)
        return torch.cat([weight[None], pivot[None], moments])

    def finish(self, totals: Tensor) -> list[Tensor]:
        weight, _, sums, squares = totals
        return _each((squares / weight - (sums / weight) ** 2).clamp_(min=0).sqrt_())


STATISTICS: dict[str, Statistic] = {
    "mean": Mean(),
    "sum": Sum(),
    "min": Extreme("amin", math.inf),
    "max": Extreme("amax", -math.inf),
    "std": Spread(),
}


def _counted(values: Tensor, weights: Tensor, instead: float = 0.0) -> Tensor:
    """A float64 copy without the elements of weight zero, which may be nan."""
    return values.double().masked_fill(weights == 0, instead)


def _each(values: Tensor) -> list[Tensor]:
    """Copies, since pickling one view would write the storage of them all."""
    unbind: Callable[..., Any] = torch.unbind_copy  # its stub says that it may return None
    return list(unbind(values))


def _ratio(total: Tensor, weight: Tensor) -> Tensor:
    return (total / weight).masked_fill_(weight == 0, 0)
