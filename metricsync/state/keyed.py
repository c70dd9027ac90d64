"""States whose keys are found in the data, and differ between ranks.

Such a state is a list of `Keyed` blocks. Merging or folding it only joins the lists, and the metric's own
`compute` takes the union of the blocks' keys.

A block holds its keys as one JSON string. That is cheap to copy, compare and look up however many keys it
has, and the exchange sends a digest in its place once every rank has seen it.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from metricsync.state.reductions import RankValue, Reduction
from metricsync.wire import record

Key: TypeAlias = "int | str | tuple[Key, ...]"
_remembered = functools.lru_cache(maxsize=64)


@record
class Keyed(NamedTuple):
    """Values for some keys. No tensor in it is ever written to. Checkpoints and pickles store this class."""

    keys: str  # from `keys_as_text`
    kind: str  # blocks of different kinds cannot be merged under one key
    values: Any

    @property
    def shape(self) -> float:
        """Equal to nothing, because a MetricCollection makes members with equal items share their states."""
        return math.nan


class Union(Reduction):
    """The reduction of a list of `Keyed` blocks. A subclass says in `find_conflict` which do not fit."""

    is_keyed = True

    def encode(self, value: Any) -> list[Keyed]:
        return list(value)

    def merge(self, parts: Sequence[RankValue], device: torch.device) -> list[Keyed]:
        return [block for _, block in blocks_by_rank(parts)]


def blocks_by_rank(parts: Sequence[RankValue]) -> list[tuple[int, Keyed]]:
    return [(part.rank, block) for part in parts if isinstance(part.value, list) for block in part.value]


@_remembered
def keys_as_text(keys: tuple[Key, ...]) -> str:
    return json.dumps(keys, separators=(",", ":"))


@_remembered
def keys_in(text: str) -> tuple[Key, ...]:
    return tuple(map(_with_tuples, json.loads(text)))


def type_of_key(key: Key) -> str:
    """Keys can be sorted together if this is equal."""
    return f"({', '.join(map(type_of_key, key))})" if isinstance(key, tuple) else type(key).__name__


def _with_tuples(key: Any) -> Key:
    return tuple(map(_with_tuples, key)) if type(key) is list else key


class KeyUnion(NamedTuple):
    keys: tuple[Key, ...]  # sorted
    text: str
    indices: Tensor  # in `keys`, of the first block's keys, then of the second's, and so on


@_remembered
def union_of(texts: tuple[str, ...]) -> KeyUnion:
    by_text = {text: keys_in(text) for text in texts}
    keys = tuple(sorted(set(itertools.chain(*by_text.values()))))
    index_of = dict(zip(keys, itertools.count()))
    by_block = {text: np.array([index_of[key] for key in own], np.int64) for text, own in by_text.items()}
    joined = np.concatenate([np.empty(0, np.int64), *map(by_block.__getitem__, texts)])
    return KeyUnion(keys, keys_as_text(keys), torch.from_numpy(joined))
