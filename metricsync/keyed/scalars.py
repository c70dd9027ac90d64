"""`Scalars`: named numbers from a training loop, whose names may differ by rank and by step.

An update turns its values into one block of totals for each kind of tensor in it, on the tensors' own device.
A `_Statistic` has the arithmetic of one way to reduce a key.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync.adapter import bind_new
from metricsync.compat.torch_names import finished, flatten
from metricsync.errors import MismatchError, by_rank
from metricsync.sharded import has_float64
from metricsync.state import RankValue
from metricsync.state.keyed import (
    Key,
    Keyed,
    KeyedMetric,
    Union,
    blocks_by_rank,
    keys_as_text,
    keys_in,
    pickled_as,
    union_of,
)
from metricsync.tensors import CPU
from metricsync.wire import Unsendable, require_dense

_MOST_BLOCKS = 16  # beyond this, those of one kind are pooled
_WIDTH_RATIO = 4  # a block is left out of that if it is this many times as wide as all narrower ones together
_LIMB = 2**32
_traits_of = operator.attrgetter("__class__", "dtype", "device", "shape")
_ONE_WAY = "Reduce a key in one way only, or use two keys."


class Scalars(KeyedMetric):
    """Means, sums, extremes and spreads of named numbers, over all steps and ranks.

    >>> log = Scalars()
    >>> log.update({"loss": token_losses, f"loss/{domain}": token_losses}, weight=mask)
    >>> log.update({"grad norm": norm}, reduce="max")
    >>> log.compute()  # on every rank

    It is bound from the start, and takes the keyword arguments of any Metric.
    """

    computes_copies = True  # so they need not be copied again, which would take most of a compute
    blocks: list[Keyed]  # the kind of each is the name of its statistic

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("blocks", [], TotalsUnion())
        self.compute_on_cpu = False  # `compute` is on the CPU anyway, and `update` must not wait
        bind_new(self)

    def update(self, values: Mapping[str, Any], weight: Any = None, reduce: str = "mean") -> None:
        """Record numbers or tensors of any shape. This never waits for an accelerator.

        Args:
            values: By name. A value of None is skipped.
            weight: A number, or a tensor or mask that broadcasts with each value. Unless one of the two is a
                single number, they need the same number of dimensions. An element of weight zero is left
                out, even if it is nan.
            reduce: "mean", "sum", "min", "max" or "std".
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Scalars.update)(self, values, weight, reduce)  # type: ignore[no-any-return]
        if not (isinstance(reduce, str) and reduce in _STATISTICS):
            raise ValueError(f"reduce={reduce!r}: give one of {', '.join(map(repr, _STATISTICS))}.")
        new = list(_blocks_of(values, _as_weight(weight), reduce))
        vars(self)["blocks"] = _with_blocks(self.blocks, new)

    def compute(self) -> dict[str, Tensor]:
        """Each key's value as a CPU tensor, sorted by key: int64 for a sum of integers, or else float64."""
        if clash := _find_clash(tuple(block[:2] for block in self.blocks)):  # ranks that resume as one
            raise MismatchError(f"Scalars holds {clash!r} with two kinds of reduce. {_ONE_WAY}")
        values: dict[Any, Tensor] = {}
        for keys, kind, totals in _pooled(_on_host(self.blocks)):
            values.update(zip(keys_in(keys), _STATISTICS[kind].finish(totals)))
        return {key: values[key] for key in sorted(values)}

    def move_states(self) -> None:
        if has_float64(self.device):
            self.blocks = [block._replace(values=block.values.to(self.device)) for block in self.blocks]


@pickled_as("totals union")
class TotalsUnion(Union):
    """The reduction of a Scalars' state. Pickles of format 1 store this class."""

    name = "scalars"

    def encode(self, value: list[Keyed]) -> list[Keyed]:
        return _pooled(_on_host(value))

    def join(self, own: list[Keyed], incoming: list[Keyed]) -> list[Keyed]:
        if not (isinstance(incoming, list) and all(_is_block_of_totals(block) for block in incoming)):
            raise ValueError("Scalars.merge_state got other blocks than a Scalars'. Pass its metric_state.")
        return _with_blocks(own, incoming)

    def find_conflict(self, parts: Sequence[RankValue]) -> str | None:
        blocks = blocks_by_rank(parts)
        if (key := _find_clash(tuple(block[:2] for _, block in blocks))) is None:
            return None
        ways = [(rank, block.kind) for rank, block in blocks if key in _key_set(block.keys)]
        return f"{by_rank((rank, f'{key!r} with reduce={kind!r}') for rank, kind in ways)}\n{_ONE_WAY}"


def _is_block_of_totals(block: object) -> bool:
    return isinstance(block, Keyed) and block.kind in _STATISTICS


def _with_blocks(blocks: list[Keyed], new: list[Keyed]) -> list[Keyed]:
    """The state with the new blocks added. Raises if that would reduce a key in two ways."""
    for old, block in itertools.product(blocks, new):
        if old.kind != block.kind and (both := _key_set(old.keys) & _key_set(block.keys)):
            raise ValueError(
                f"Scalars got {min(both)!r} with reduce={block.kind!r}, and earlier with reduce="
                f"{old.kind!r}. {_ONE_WAY}"
            )
    blocks = _pooled(blocks + new, keep_keys_apart=True)
    if len(blocks) <= _MOST_BLOCKS:
        return blocks
    return [block for group in _groups_of(blocks) for block in _pool_the_narrowest(group)]


def _pool_the_narrowest(blocks: list[Keyed]) -> list[Keyed]:
    """Pooling takes time for each key, so a wide block waits until the others have grown to repay that."""
    blocks = sorted(blocks, key=lambda block: -block.values.shape[1])
    widths = [block.values.shape[1] for block in blocks]
    for index, width in enumerate(widths):
        if width <= _WIDTH_RATIO * sum(widths[index + 1 :]):
            return [*blocks[:index], _pool(blocks[index:])]
    return blocks


@functools.lru_cache(maxsize=64)
def _key_set(text: str) -> frozenset[Any]:
    return frozenset(keys_in(text))


@functools.lru_cache(maxsize=16)
def _find_clash(keys_and_kinds: tuple[tuple[str, str], ...]) -> Key | None:
    """A key that is in blocks of two kinds."""
    kinds: dict[Key, str] = {}
    if len({kind for _, kind in keys_and_kinds}) > 1:
        for text, kind in dict.fromkeys(keys_and_kinds):
            for key in keys_in(text):
                if kinds.setdefault(key, kind) != kind:
                    return key
    return None


def _pooled(blocks: Iterable[Keyed], keep_keys_apart: bool = False) -> list[Keyed]:
    """One block for each kind and device, and for each list of keys if those are kept apart."""
    return [_pool(group) if len(group) > 1 else group[0] for group in _groups_of(blocks, keep_keys_apart)]


def _groups_of(blocks: Iterable[Keyed], keep_keys_apart: bool = False) -> Iterable[list[Keyed]]:
    groups: dict[Hashable, list[Keyed]] = {}
    for block in blocks:
        groups.setdefault((block.kind, block.values.device, keep_keys_apart and block.keys), []).append(block)
    return groups.values()


def _pool(blocks: list[Keyed]) -> Keyed:
    texts, kinds, parts = zip(*blocks)
    totals = torch.cat(parts, 1)
    if len(set(texts)) == 1:
        text, count = texts[0], parts[0].shape[1]
        indices = torch.arange(totals.shape[1], device=totals.device) % count
    else:
        union = union_of(texts)
        text, count, indices = union.text, len(union.keys), union.indices.to(totals.device, non_blocking=True)
    return Keyed(text, kinds[0], _STATISTICS[kinds[0]].pool(totals, indices, count))


def _on_host(blocks: list[Keyed]) -> list[Keyed]:
    """It takes one copy from each device, as every copy waits for it."""
    moved = list(blocks)
    for device in {block.values.device for block in blocks} - {CPU}:
        there = {index: block.values for index, block in enumerate(blocks) if block.values.device == device}
        pieces = flatten(list(there.values())).cpu().split([totals.numel() for totals in there.values()])
        for (index, totals), piece in zip(there.items(), pieces):
            moved[index] = blocks[index]._replace(values=piece.view(totals.shape))
    return moved


def _blocks_of(values: Mapping[str, Any], weight: Tensor, reduce: str) -> Iterator[Keyed]:
    for names, stack in _stacks_of(values):
        if weight.ndim not in (0, stack.ndim - 1) and 1 not in (weight.numel(), stack.shape[1:].numel()):
            # Broadcasting would match the last dimensions, and so give a sample's weight to a position.
            raise ValueError(
                f"Scalars got {names[0]!r} of shape {tuple(stack.shape[1:])} and a weight of shape "
                f"{tuple(weight.shape)}, and cannot tell which dimensions belong together. Give both the "
                "same number of dimensions: for example, x[:, None] has one number for each row."
            )
        device = weight.device if stack.is_cpu else stack.device
        device = device if has_float64(device) else CPU
        try:
            rows, weights = _aligned(_moved(stack, device), _moved(weight, device))
        except ValueError:
            raise ValueError(
                f"Scalars got {names[0]!r} of shape {tuple(stack.shape[1:])} and a weight of shape "
                f"{tuple(weight.shape)}, which do not broadcast. Record it in an update of its own."
            ) from None
        yield Keyed(keys_as_text(names), reduce, _STATISTICS[reduce].start(rows, weights))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device != CPU)


def _aligned(stack: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A flat row for each key, and a row of as many weights."""
    count, shape = len(stack), stack.shape[1:]
    if shape != weight.shape:
        full = np.broadcast_shapes(shape, weight.shape)
        stack = stack.view(count, *[1] * (len(full) - len(shape)), *shape).expand(count, *full)
        weight = weight.expand(full)
    return stack.reshape(count, weight.numel()), weight.reshape(-1)


def _stacks_of(values: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """The values that are alike, stacked. Where all are alike, no Python code runs for each key."""
    if not isinstance(values, Mapping):
        raise TypeError(f"Scalars got a {type(values).__name__}. Pass a dict, such as {{'loss': loss}}.")
    names, items = tuple(values), list(values.values())
    if not set(map(type, names)) <= {str}:
        if others := [name for name in names if not isinstance(name, str)]:
            raise TypeError(f"Scalars got the key {others[0]!r}. Use strings as keys.")
        names = tuple(map(str.__str__, names))
    types = set(map(type, items))
    if type(None) in types:
        yield from _stacks_of({name: item for name, item in zip(names, items) if item is not None})
        return
    if types == {float}:
        yield names, torch.from_numpy(np.array(items))
        return
    if types != {Tensor}:
        items = list(map(_as_tensor, names, items))
    traits = list(map(_traits_of, items))
    if len(set(traits)) == 1:
        yield names, _stack(names[0], items)
        return
    groups: dict[Hashable, list[int]] = {}
    for index, trait in enumerate(traits):
        groups.setdefault(trait, []).append(index)
    for group in groups.values():
        yield tuple(names[index] for index in group), _stack(names[group[0]], [items[i] for i in group])


def _stack(first_name: str, tensors: list[Tensor]) -> Tensor:
    _as_tensor(first_name, tensors[0])  # the others are like it
    with torch.no_grad():
        return torch.stack(tensors).as_subclass(Tensor)


def _as_weight(weight: object) -> Tensor:
    if isinstance(weight, numbers.Real) and not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight={weight!r}: give a finite number that is not negative.")
    return _as_tensor("weight", 1 if weight is None else weight).detach()


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        if isinstance(value, Tensor):
            require_dense(tensor := finished(value))
        else:
            is_huge = isinstance(value, int) and not -(2**63) <= value < 2**63
            tensor = torch.from_numpy(np.array(float(value) if is_huge else value, order="C"))
    except Unsendable as error:
        raise TypeError(f"Scalars got {name!r} as {error}") from None
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"Scalars got {name!r} as a {type(value).__name__}. Pass a number, a tensor or an array."
        ) from None
    if tensor.is_complex():
        raise TypeError(f"Scalars got {name!r} as complex numbers. Record .abs(), or .real and .imag.")
    return tensor


class _Statistic(abc.ABC):
    """For one way to reduce a key: the totals to keep, and how they are pooled.

    Totals are a float64 tensor with one column for each key. Only `finish` reads a number from a tensor.
    """

    @abc.abstractmethod
    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        """The totals of one update. `values` has a row for each key, and `weights` is one such row."""

    def pool(self, totals: Tensor, indices: Tensor, count: int) -> Tensor:
        """Totals for `count` keys, where column i of `totals` belongs to the key `indices[i]`."""
        return totals.new_zeros(len(totals), count).index_add_(1, indices, totals)

    @abc.abstractmethod
    def finish(self, totals: Tensor) -> list[Tensor]:
        """Each key's value."""


class _MeanStatistic(_Statistic):
    """The rows are the weighted sum, and the sum of the weights."""

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        weights = weights.double()
        sums = _counted(values, weights).mul_(weights).sum(1)
        return torch.stack([sums, weights.sum().expand_as(sums)])

    def finish(self, totals: Tensor) -> list[Tensor]:
        return _each(totals[0] / totals[1])


class _SumStatistic(_Statistic):
    """The rows are the sum of the floats, how many updates had floats, and the sum of the integers.

    That last takes two rows, of multiples of 2**32 and of the rest, so that float64 holds it exactly.
    """

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        totals = values.new_zeros(4, len(values), dtype=torch.float64)
        if any(tensor.is_floating_point() or tensor.dtype is torch.uint64 for tensor in (values, weights)):
            weights = weights.double()
            totals[0] = _counted(values, weights).mul_(weights).sum(1)
            totals[1].fill_(1)
        else:
            values, weights = values.long(), weights.long()
            # A product may wrap around in int64, which keeps its low bits. Float64 has the high ones.
            low = values * weights % _LIMB
            high = ((values.double() * weights - low) / _LIMB).round_()
            low = low.sum(1)
            totals[2], totals[3] = high.sum(1) + low // _LIMB, low % _LIMB
        return totals

    def pool(self, totals: Tensor, indices: Tensor, count: int) -> Tensor:
        pooled = super().pool(totals, indices, count)
        carry = (pooled[3] / _LIMB).floor_()
        pooled[2] += carry
        pooled[3] -= carry * _LIMB
        return pooled

    def finish(self, totals: Tensor) -> list[Tensor]:
        floats, with_floats, high, low = totals
        exact, rounded = high.long() * _LIMB + low.long(), high * _LIMB + low + floats
        top = high + (low / _LIMB).floor()
        is_exact = (with_floats == 0) & (top >= -(2**31)) & (top < 2**31)
        return [pair[whole] for pair, whole in zip(zip(_each(rounded), _each(exact)), is_exact.tolist())]


class _ExtremeStatistic(_Statistic):
    """The one row is the least or the greatest value so far."""

    def __init__(self, operation: str, identity: float) -> None:
        self._operation, self._identity = operation, identity

    def start(self, values: Tensor, weights: Tensor) -> Tensor:
        counted = _counted(values, weights, self._identity)
        never_empty = torch.nn.functional.pad(counted, (0, 1), value=self._identity)
        extremes: Tensor = getattr(never_empty, self._operation)(1)
        return extremes[None]

    def pool(self, totals: Tensor, indices: Tensor, count: int) -> Tensor:
        pooled = totals.new_full((1, count), self._identity)
        return pooled.scatter_reduce_(1, indices[None], totals, self._operation)

    def finish(self, totals: Tensor) -> list[Tensor]:
        return _each(totals[0])


class _StdStatistic(_Statistic):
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

    def pool(self, totals: Tensor, indices: Tensor, count: int) -> Tensor:
        weights, pivots, sums, squares = totals
        weight, total = super().pool(torch.stack([weights, weights * pivots + sums]), indices, count)
        pivot = _ratio(total, weight)
        shifts = pivots - pivot.index_select(0, indices)
        moved = sums + weights * shifts
        moments = super().pool(torch.stack([moved, squares + shifts * (sums + moved)]), indices, count)
        return torch.cat([weight[None], pivot[None], moments])

    def finish(self, totals: Tensor) -> list[Tensor]:
        weight, _, sums, squares = totals
        return _each((squares / weight - (sums / weight) ** 2).clamp_(min=0).sqrt_())


_STATISTICS: dict[str, _Statistic] = {
    "mean": _MeanStatistic(),
    "sum": _SumStatistic(),
    "min": _ExtremeStatistic("amin", math.inf),
    "max": _ExtremeStatistic("amax", -math.inf),
    "std": _StdStatistic(),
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
