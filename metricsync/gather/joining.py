"""Joins the ranks' nested values leaf by leaf, for `all_cat`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsync.errors import MismatchError, by_rank
from metricsync.tensors import common_dtype, describe_tensor
from metricsync.wire import Leaf

Parts = list[tuple[int, Any]]  # a rank's position in the group, and its value
_ARRAYS = (Tensor, np.ndarray, Leaf)


def join(parts: Parts, ranks: Sequence[int], join_arrays: Callable[[Parts], Any], path: str = "value") -> Any:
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
        if isinstance(first, Leaf) and not _joinable([leaf for _, leaf in filled]):
            remedy = "Only dim 0 may differ, and dtypes need a common type. Pad them, or use all_gather."
            raise refuse(lambda leaf: describe_tensor(leaf.shape, leaf.dtype), remedy)
        return join_arrays(filled)

    def at(key: Any) -> Any:
        return join([(index, value[key]) for index, value in filled], ranks, join_arrays, f"{path}[{key!r}]")

    if isinstance(first, dict):
        return {key: at(key) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and _holds_arrays(first)):
        return (list if isinstance(first, list) else tuple)(at(index) for index in range(len(first)))
    if isinstance(first, list):
        return [item for _, value in filled for item in value]
    return [value for _, value in filled]


def joined_layout(leaves: Sequence[Leaf]) -> tuple[list[int], tuple[int, ...], torch.dtype]:
    """Each leaf's number of rows, the shape of a row, and the common dtype."""
    shaped = [leaf for leaf in leaves if leaf.shape != (0,)] or leaves
    # An empty tensor on an idle rank, such as torch.tensor([]), does not widen the others' dtype.
    typed = [leaf for leaf in leaves if leaf.stop > leaf.start] or shaped
    dtype = common_dtype(leaf.dtype for leaf in typed)
    return [leaf.shape[0] if leaf.shape else 1 for leaf in leaves], shaped[0].shape[1:], dtype


def _joinable(leaves: list[Leaf]) -> bool:
    try:
        joined_layout(leaves)
    except RuntimeError:
        return False
    return len({leaf.shape[1:] for leaf in leaves if leaf.shape != (0,)}) < 2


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
