"""Sorting, searching and joining tensors, with the faster library for their device.

On the CPU numpy does these several times faster than torch. On an accelerator they stay there. Only this file
knows the difference. Pass only tensors of your own: numpy's view leaves a tensor unable to resize.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from metricsync.tensors import allocate

_BLOCK_ELEMENTS = 2**16  # small enough for the cache, large enough to hide the cost of a call
_SORTS_FOR_A_TABLE = 32  # a sort on a GPU needs 20 to 40 bytes for each value, so it takes a part at a time


def sorting_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """A dtype that numpy sorts quickly, and that holds these float dtypes exactly."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def index_dtype(count: int) -> torch.dtype:
    return torch.int32 if count < 2**31 else torch.int64


def sort(values: Tensor) -> Tensor:
    """The values in ascending order, nan last. It sorts in place, and returns its argument."""
    if not values.is_cpu:
        return values.copy_(values.sort().values)
    values.numpy().sort()
    return values


def stable_order(keys: Tensor) -> Tensor:
    """The indices that sort the keys, with equal keys in their given order. nan may go to either end."""
    if not keys.is_cpu:
        # Before torch 2.6, CUDA cannot sort bools.
        return (keys.view(torch.uint8) if keys.dtype is torch.bool else keys).argsort(stable=True)
    array = keys.numpy()
    if not 0 < len(array) < 2**32:
        return torch.from_numpy(array.argsort(kind="stable"))
    if keys.dtype is torch.float32:
        bits = (array + np.float32(0)).view(np.int32)  # adding zero turns -0.0 into 0.0
        bits ^= (bits >> 31) & 0x7FFFFFFF  # now the integers are in the order of the floats
        tagged = bits.astype(np.int64)
    elif keys.dtype is torch.int64 and int(array.max()) - int(array.min()) < 2**31:
        tagged = array - array.min()
    else:
        return torch.from_numpy(array.argsort(kind="stable"))
    # numpy's plain sort is vectorised and its stable argsort is not, so sort keys that carry their index.
    tagged <<= 32
    tagged |= np.arange(len(array), dtype=np.uint32)
    tagged.sort()
    tagged &= 0xFFFFFFFF
    return torch.from_numpy(tagged)


def unsort(values: Tensor, order: Tensor) -> Tensor:
    """Undo a sort: put `values[i]` at `order[i]`."""
    result = torch.empty_like(values)
    if values.is_cpu:
        result.numpy()[order.numpy()] = values.numpy()
    else:
        result[order] = values
    return result


def repeat(values: Tensor, counts: Tensor) -> Tensor:
    """Each value as many times as its count says."""
    if not values.is_cpu:
        return values.repeat_interleave(counts)
    return torch.from_numpy(values.numpy().repeat(counts.numpy()))


def search(ordered: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """How many of `ordered` are below each value, and how many are not above it."""
    if not ordered.is_cpu or not len(ordered):
        return torch.searchsorted(ordered, values), torch.searchsorted(ordered, values, right=True)
    haystack, needles = ordered.numpy(), values.numpy()
    below = haystack.searchsorted(needles)
    not_above, (found,) = below.copy(), (haystack.take(below, mode="clip") == needles).nonzero()
    not_above[found] = haystack.searchsorted(needles[found], "right")
    return torch.from_numpy(below), torch.from_numpy(not_above)


def equals(values: Tensor, number: int) -> Tensor:
    in_numpy = values.is_cpu and not values.is_floating_point()  # numpy has no bfloat16
    return torch.from_numpy(values.numpy() == number) if in_numpy else values == number


def count_nonzero(values: Tensor) -> int | Tensor:
    in_numpy = values.is_cpu and not values.is_floating_point()
    return int(np.count_nonzero(values.numpy())) if in_numpy else values.count_nonzero()


def select(columns: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
    """A copy of each column's values where the mask is true."""
    if mask.is_cpu:
        (indices,) = mask.numpy().nonzero()
        return [torch.from_numpy(column.numpy().take(indices)) for column in columns]
    rows = mask.nonzero().view(-1)
    return [column.index_select(0, rows) for column in columns]


def separate(columns: Tensor, is_chosen: Tensor, is_kept: Tensor | None = None) -> list[list[Tensor]]:
    """For each row of `columns`, its chosen values and its other kept ones, each in any order.

    The argument may be overwritten. An accelerator is waited for once, however many rows there are.
    """
    if not columns.is_cpu:
        step, sizes = -(-len(columns) // _SORTS_FOR_A_TABLE), []
        for start in range(0, len(columns), step):
            rows = slice(start, start + step)
            kinds = (~is_chosen[rows]).byte() + (0 if is_kept is None else (~is_kept[rows]).byte())
            sizes.append(torch.stack([(kinds == kind).sum(1) for kind in range(3)], 1))
            columns[rows] = columns[rows].gather(1, kinds.argsort(dim=1, stable=True))
        return [list(column.split(counts)[:2]) for column, counts in zip(columns, torch.cat(sizes).tolist())]
    separated = []
    for number, (array, flags) in enumerate(zip(columns.numpy(), is_chosen.numpy())):
        if is_kept is not None:
            kept = is_kept[number].numpy()
            array, flags = array[kept], flags[kept]
        # Fill the holes with values from the end, so that the rest need not be copied.
        (holes,) = flags.nonzero()
        chosen, end = array.take(holes), len(array) - len(holes)
        array[holes[: holes.searchsorted(end)]] = array[end:].compress(~flags[end:])
        separated.append([torch.from_numpy(chosen), torch.from_numpy(array[:end])])
    return separated


def sum_groups(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """For each of `count` groups, the sum of its values in float64."""
    if not values.is_cpu:
        return values.new_zeros(count, dtype=torch.float64).index_add_(0, groups, values.double())
    return torch.from_numpy(np.bincount(groups.numpy(), values.numpy(), count)).double()


def is_run_end(ordered: Tensor) -> Tensor:
    """Whether each value is the last of a run of equal ones."""
    ends = torch.ones_like(ordered, dtype=torch.bool)
    if ordered.is_cpu:
        np.not_equal(ordered.numpy()[1:], ordered.numpy()[:-1], out=ends.numpy()[:-1])
    else:
        ends[:-1] = ordered[1:] != ordered[:-1]
    return ends


def run_ends(ordered: Tensor) -> Tensor:
    """For each value, how many are not above it."""
    if not ordered.is_cpu:
        return torch.searchsorted(ordered, ordered, right=True)
    bounds = run_bounds(ordered)
    return repeat(bounds[1:], bounds.diff())


def run_bounds(*columns: Tensor) -> Tensor:
    """Where each run of rows that are equal in every column starts, and then where the last one ends."""
    first = columns[0]
    if not first.is_cpu:
        changes = torch.ones(len(first) + 1, dtype=torch.bool, device=first.device)
        changes[1:-1] = torch.stack([column[1:] != column[:-1] for column in columns]).any(0)
        return changes.nonzero().view(-1)
    starts = np.ones(len(first) + 1, bool)
    starts[1:-1] = False
    for array in map(Tensor.numpy, columns):
        starts[1:-1] |= array[1:] != array[:-1]
    return torch.from_numpy(starts.nonzero()[0])


def join(batches: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One-dimensional batches end to end, in a new tensor. There may be none."""
    joined = allocate((sum(batch.shape[0] for batch in batches),), dtype, device)
    if batches:
        torch.cat([batch.to(device) for batch in batches], out=joined)
    return joined


def split_for_cache(values: Tensor) -> Sequence[Tensor]:
    """Views of a one-dimensional tensor, in blocks of moderate size."""
    return torch.split(values, _block_elements(values.device))


def _block_elements(device: torch.device) -> int:
    return _BLOCK_ELEMENTS if device.type == "cpu" else 64 * _BLOCK_ELEMENTS


def in_blocks(batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
    """The batches' rows in order, copied into blocks of moderate size, however they were batched."""
    elements = _block_elements(device)
    # With a floor on its rows, a block of wide rows can still be transposed by whole cache lines.
    most_rows = max(64, elements // max(1, batches[0].shape[1:].numel())) if batches else 0
    waiting, rows = [], 0
    for batch in batches:
        for part in batch.split(most_rows) if batch.shape[0] > most_rows else (batch,):
            waiting.append(part.to(device))
            rows += part.shape[0]
            if rows >= most_rows:
                yield torch.cat(waiting)
                waiting, rows = [], 0
    if waiting:
        yield torch.cat(waiting)


def by_column(batches: Sequence[Tensor], count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The batches as one new tensor of `count` rows, one for each of their columns, or for all if it is 1."""
    if count == 1:
        return join([batch.flatten() for batch in batches], dtype, device).unsqueeze(0)
    columns = allocate((count, sum(batch.numel() for batch in batches) // count), dtype, device)
    start = 0
    for block in in_blocks(batches, device):
        columns.T[start : start + len(block)] = block
        start += len(block)
    return columns
