"""Joins the ranks' nested values leaf by leaf, for `all_cat`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync.errors import MismatchError, by_rank, name_some
from metricsync.tensors import allocate, common_dtype, describe_tensor
from metricsync.wire import Leaf

Parts = list[tuple[int, Any]]  # a rank's position in the group, and its value
_ARRAYS = (Tensor, np.ndarray, Leaf)


def join(
    parts: Parts,
    ranks: Sequence[int],
    join_arrays: Callable[[Parts], Any],
    pad_value: float | None = None,
    path: str = "value",
) -> Any:
    """Works on values and on their outlines alike, and meets the arrays in the same order in both."""
    given = [(index, value) for index, value in parts if value is not None]
    # None and empty containers are what a rank without data has to give.
    filled = [(index, value) for index, value in given if not (isinstance(value, (list, dict)) and not value)]
    if not filled:
        return given[0][1] if given else None

    def refuse(describe: Callable[[Any], str], remedy: str) -> MismatchError:
        facts = by_rank((ranks[index], describe(value)) for index, value in filled)
        return MismatchError(f"all_cat cannot join {path}:\n{facts}\n{remedy}")

    if len({_structure(value) for _, value in filled}) > 1:
        raise refuse(_structure, "Give it the same structure on every rank, or use all_gather.")
    first = filled[0][1]
    if isinstance(first, _ARRAYS):
        if isinstance(first, Leaf) and (remedy := _obstacle([leaf for _, leaf in filled], pad_value)):
            raise refuse(lambda leaf: describe_tensor(leaf.shape, leaf.dtype), remedy)
        return join_arrays(filled)

    def at(key: Any) -> Any:
        inner = [(index, value[key]) for index, value in filled]
        return join(inner, ranks, join_arrays, pad_value, f"{path}[{key!r}]")

    if isinstance(first, dict):
        return {key: at(key) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and _holds_arrays(first)):
        return (list if isinstance(first, list) else tuple)(at(index) for index in range(len(first)))
    if isinstance(first, list):
        return [item for _, value in filled for item in value]
    return [value for _, value in filled]


def joined_layout(parts: Sequence[Leaf | Tensor]) -> tuple[list[int], tuple[int, ...], torch.dtype]:
    """Each part's number of rows, the shape that holds any of their rows, and the common dtype."""
    shaped = [part for part in parts if part.shape != (0,)] or parts
    # An empty tensor on an idle rank, such as torch.tensor([]), does not widen the others' dtype.
    typed = [part for part in parts if 0 not in part.shape] or shaped
    row = tuple(map(max, zip(*(part.shape[1:] for part in shaped))))
    return [part.shape[0] if part.shape else 1 for part in parts], row, common_dtype(p.dtype for p in typed)


def join_rows(arrays: Sequence[Any], pad_value: float | None, path: str = "value") -> Any:
    """Tensors or numpy arrays joined along dim 0, with `pad_value` at the ends of the narrower rows."""
    tensors = [part if isinstance(part, Tensor) else torch.from_numpy(part) for part in arrays]
    if remedy := _obstacle(tensors, pad_value):
        forms = dict.fromkeys(describe_tensor(tuple(part.shape), part.dtype) for part in tensors)
        raise MismatchError(f"The parts of {path} cannot be joined: {name_some(list(forms))}. {remedy}")
    lengths, row, dtype = joined_layout(tensors)
    joined = allocate((sum(lengths), *row), dtype, max(tensors, key=Tensor.numel).device)
    for part, length, stop in zip(tensors, lengths, itertools.accumulate(lengths)):
        rows = slice(stop - length, stop)
        if length and pad_value is not None and part.shape[1:] != row:
            joined[rows] = pad_value
        if part.shape != (0,):
            joined[(rows, *map(slice, part.shape[1:]))] = part
    return joined if isinstance(arrays[0], Tensor) else joined.numpy()


def check_pad_value(pad_value: object) -> None:
    if pad_value is not None and not isinstance(pad_value, (int, float, np.number)):
        raise TypeError(f"pad_value={pad_value!r}: give a number, such as pad_value=-100.")


def _obstacle(parts: Sequence[Leaf | Tensor], pad_value: float | None) -> str | None:
    """If the parts cannot be joined, the remedy."""
    try:
        dtype = joined_layout(parts)[2]
    except RuntimeError:
        return "Their dtypes have no common type. Convert them, or use all_gather."
    rows = {tuple(part.shape[1:]) for part in parts if part.shape != (0,)}
    if len(rows) < 2:
        return None
    if len(set(map(len, rows))) > 1:
        return "Give them the same number of dimensions, or use all_gather."
    if pad_value is None:
        return "Only dim 0 may differ. Pass pad_value= to pad the other dimensions, or use all_gather."
    return (
        None if _holds(dtype, pad_value) else f"Their dtype cannot hold pad_value={pad_value}. Pass another."
    )


def _holds(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


def _holds_arrays(items: list[Any]) -> bool:
    return any(isinstance(item, _ARRAYS) for item in items)


def _structure(value: Any) -> str:
    if isinstance(value, _ARRAYS):
        is_array = value.source == "array" if isinstance(value, Leaf) else isinstance(value, np.ndarray)
        return "a numpy array" if is_array else "a tensor"
    if isinstance(value, dict):
        return f"a dict with the keys {', '.join(sorted(map(repr, value)))}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, list):
        return f"a list of {len(value)} with tensors in it" if _holds_arrays(value) else "a list"
    return "a plain value"
