"""Splits the arguments of an update by the key of each row."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsync.state.keyed import Key

_LONGEST_DOUBTLESS_TUPLE = 3


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def split_by_key(keys: object, call: Call) -> dict[Key, Call]:
    """The call for each key, with that key's rows in their order. Raises if the keys do not fit."""
    lengths = list(_lengths_in([*call.args, *call.kwargs.values()]))
    if isinstance(keys, tuple) and len(keys) > _LONGEST_DOUBTLESS_TUPLE and lengths[:1] == [len(keys)]:
        raise TypeError(
            f"ByKey got a tuple of {len(keys)} keys for as many rows, but a tuple is one key. Pass "
            f"list(keys) for a key for each row, or [key] * {len(keys)} for one key."
        )
    if isinstance(keys, (tuple, str, bytes)) or not hasattr(keys, "__len__") or getattr(keys, "ndim", 1) == 0:
        return {_as_key(keys): call}
    row_keys = _as_keys(keys)
    if lengths[:1] != [len(row_keys)]:
        seen = f"{lengths[0]} rows" if lengths else "no argument with rows"
        raise ValueError(
            f"ByKey got {len(row_keys)} keys and {seen}. Pass one key for each row, or one for all."
        )
    rows: dict[Key, list[int]] = {}
    for row, key in enumerate(row_keys):
        rows.setdefault(key, []).append(row)
    split = _Splitter(list(rows.values())).split
    args = zip(*map(split, call.args)) if call.args else itertools.repeat(())
    return dict(zip(rows, map(Call, args, split(call.kwargs))))


def type_of_key(key: Key) -> str:
    """Keys can be sorted together if this is equal."""
    return f"({', '.join(map(type_of_key, key))})" if isinstance(key, tuple) else type(key).__name__


def _as_keys(keys: Any) -> list[Key]:
    if getattr(keys, "ndim", 1) == 2 and keys.shape[1] == 1:
        keys = keys[:, 0]
    if hasattr(keys, "tolist"):
        keys = list(map(tuple, keys.tolist())) if keys.ndim == 2 else keys.tolist()
    if not isinstance(keys, (list, range)):
        raise TypeError(f"ByKey got its keys as a {type(keys).__name__}. Pass a tensor, an array or a list.")
    return list(keys if set(map(type, keys)) <= {int, str} else map(_as_key, keys))


def _as_key(key: object) -> Key:
    if isinstance(key, (Tensor, np.ndarray, np.generic)) and not key.ndim:
        key = key.item()
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, numbers.Integral):
        return int(key)
    if isinstance(key, tuple):
        return tuple(map(_as_key, key))
    raise TypeError(
        f"ByKey got a {type(key).__name__} as a key. Use integers, strings or tuples of those. To key each "
        "row by two columns, pass list(zip(first, second))."
    )


def _has_rows(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0)


def _lengths_in(values: list[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, Mapping):
            yield from _lengths_in(list(value.values()))
        elif _has_rows(value):
            yield len(value)


class _Splitter:
    def __init__(self, rows_by_key: list[list[int]]) -> None:
        self._rows, self._counts = rows_by_key, list(map(len, rows_by_key))
        self._order = torch.from_numpy(np.fromiter(itertools.chain(*rows_by_key), np.int64))

    def split(self, value: Any) -> list[Any]:
        """Each key's part of one argument. One that has no row for each sample goes whole to every key."""
        if isinstance(value, Mapping):
            columns = {name: self.split(item) for name, item in value.items()}
            return [{name: parts[key] for name, parts in columns.items()} for key in range(len(self._rows))]
        if not _has_rows(value) or len(value) != len(self._order):
            return [value] * len(self._rows)
        if isinstance(value, Tensor):
            order = self._order.to(value.device, non_blocking=True)
            return list(value.index_select(0, order).split_with_sizes(self._counts))
        if isinstance(value, np.ndarray):
            return [value[rows] for rows in self._rows]
        kind = tuple if isinstance(value, tuple) else list
        return [kind(map(value.__getitem__, rows)) for rows in self._rows]
