"""Slices as they travel and are saved, with each state stacked over the keys, and the merge of those.

A block's values are a list with a dict for each member metric, from a state's name to its `Column`.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.wrappers import Running

from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names.states import RUNNING_UPDATES
from metricsync.errors import MismatchError, StateError, by_rank, name_some
from metricsync.keyed.slices import Slice
from metricsync.search import metrics_in
from metricsync.state import JoinedList, Layout, RankValue, Reduction, Sum, compact, layout_of, read
from metricsync.state.keyed import (
    Key,
    Keyed,
    Union,
    blocks_by_rank,
    keys_as_text,
    keys_in,
    type_of_key,
    union_of,
)
from metricsync.state.reductions import Cat
from metricsync.wire import copy_value, record

MOST_KEYS = 20_000
TOO_MANY_KEYS = (
    f"ByKey takes at most {MOST_KEYS:,} keys. For a score for each user or query, use the retrieval metrics "
    "of torchmetrics, which take those as `indexes`."
)
(_UPDATES,) = tm.UPDATED
_PLAIN = (type(None), bool, int, float, str, torch.dtype, Tensor)  # the attributes that travel
_SUMMED_IN_BULK = (torch.int64, torch.float32, torch.float64)


class Slices(NamedTuple):
    """The item of a ByKey's state that updates go to. Pickles store this class."""

    by_key: Mapping[Key, Slice]

    @property
    def shape(self) -> float:
        """As in `Keyed`."""
        return math.nan


@record
class Lists(NamedTuple):
    """A list for each key, end to end. Checkpoints and pickles store this class."""

    items: JoinedList | list[Any]
    counts: list[int]


Column = Tensor | Lists | list[Any]  # the keys' values: stacked, as `Lists`, or one by one


class SliceUnion(Union):
    """The reduction of a ByKey's state: a list of `Slices` and other ranks' blocks. Pickles store this."""

    def __init__(self, template: Any) -> None:
        self._template, self._members = template, metrics_in(template)
        self.layouts = [layout_of(member) for member in self._members]
        described = (
            f"{type(one).__name__}: {layout.text}" for one, layout in zip(self._members, self.layouts)
        )
        self.name = f"slices of {'; '.join(described)}"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._template,)

    def encode(self, value: list[Keyed | Slices]) -> list[Keyed]:
        blocks = (self.pack(item.by_key) if isinstance(item, Slices) else item for item in value)
        return [block for block in blocks if block.kind]

    def find_conflict(self, parts: Sequence[RankValue]) -> str | None:
        blocks = blocks_by_rank(parts)
        if len({block.kind for _, block in blocks}) > 1:
            facts = by_rank((rank, f"keys such as {keys_in(block.keys)[0]!r}") for rank, block in blocks)
            return f"{facts}\nUse keys of one type on every rank."
        return None

    def pack(self, slices: Mapping[Key, Slice]) -> Keyed:
        """A block whose kind is the type of its keys, or empty if it has none."""
        members = []
        for member, layout, changes in zip(self._members, self.layouts, zip(*slices.values())):
            columns = {}
            for name in sorted(set(itertools.chain(*changes))):
                values = [one.get(name) for one in changes]
                if layout.quirks.refused_if and name == layout.quirks.refused_if[0] and any(values):
                    raise StateError(f"{type(member).__name__} {layout.quirks.refused_if[1]}")
                if name in layout.reductions or all(isinstance(value, _PLAIN) for value in values):
                    columns[name] = _column_of(values, layout.reductions.get(name))
            members.append(columns)
        return Keyed(keys_as_text(tuple(slices)), type_of_key(next(iter(slices))) if slices else "", members)

    def unpack(self, blocks: Sequence[Keyed], device: torch.device) -> dict[Key, Slice]:
        """The slice of each key in any of the blocks, sorted by key, with its states merged."""
        if len({block.kind for block in blocks}) > 1:
            raise MismatchError(f"ByKey holds keys of the types {sorted({block.kind for block in blocks})}.")
        union = union_of(tuple(block.keys for block in blocks))
        if len(union.keys) > MOST_KEYS:
            raise StateError(f"The ranks have {len(union.keys):,} keys among them. {TOO_MANY_KEYS}")
        indices = union.indices.split([len(keys_in(block.keys)) for block in blocks])
        by_member = []
        for member, layout, *columns in zip(self._members, self.layouts, *(one.values for one in blocks)):
            merger = _Merger(type(member).__name__, layout, union.keys, indices, device)
            by_member.append(merger.merge(columns))
            if isinstance(member, Running):
                merger.warn_if_windows_overflow(columns, member.window)
        return dict(zip(union.keys, map(list, zip(*by_member))))


class _Merger:
    """Merges one member's columns from several blocks."""

    def __init__(
        self, cls: str, layout: Layout, keys: Sequence[Key], indices: Sequence[Tensor], device: torch.device
    ) -> None:
        self._cls, self._layout, self._keys, self._indices, self._device = cls, layout, keys, indices, device

    def merge(self, blocks: Sequence[Mapping[str, Column]]) -> list[dict[str, Any]]:
        """The member's attributes for each key."""
        merged: list[dict[str, Any]] = [{} for _ in self._keys]
        updates = self._by_key([block.get(_UPDATES) for block in blocks])
        for name in sorted(set(itertools.chain(*blocks))):
            columns, reduction = [block.get(name) for block in blocks], self._layout.reductions.get(name)
            if name == _UPDATES:
                values: Sequence[Any] = [sum(counts) for counts in updates]
            elif reduction is None:  # a plain attribute, which is taken from the first rank that has set it
                values = [
                    copy_value(found[0], self._device) if found else None for found in self._by_key(columns)
                ]
            elif _add_up_in_bulk(reduction, columns):
                values = self._add_up(columns)  # type: ignore[arg-type]
            else:
                parts = zip(self._keys, self._by_key(columns), updates)
                values = [self._merge_state(name, *one) for one in parts]
            for attributes, value in zip(merged, values):
                if value is not None:
                    attributes[name] = value
        if pool := self._layout.quirks.pool:
            merged = [one | pool(one) if len(counts) > 1 else one for one, counts in zip(merged, updates)]
        return merged

    def warn_if_windows_overflow(self, blocks: Sequence[Mapping[str, Column]], window: int) -> None:
        updates = self._by_key([block.get(RUNNING_UPDATES) for block in blocks])
        if any(len(counts) > 1 and sum(counts) > window for counts in updates):
            warnings.warn(
                f"ByKey of {self._cls} may differ from its value in one process: Running keeps each rank's "
                "own last batches of a key, which have no common order.",
                stacklevel=2,
            )

    def _by_key(self, columns: Sequence[Column | None]) -> list[list[Any]]:
        found: list[list[Any]] = [[] for _ in self._keys]
        for column, indices in zip(columns, self._indices):
            for index, value in zip(indices.tolist(), _values_in(column, self._device)):
                if value is not None:
                    found[index].append(value)
        return found

    def _add_up(self, columns: Sequence[Tensor]) -> Sequence[Tensor]:
        total = columns[0].new_zeros(len(self._keys), *columns[0].shape[1:], device=self._device)
        for column, indices in zip(columns, self._indices):
            total.index_add_(0, indices.to(self._device, non_blocking=True), column.to(self._device))
        return total.unbind()

    def _merge_state(self, name: str, key: Key, values: list[Any], updates: list[int]) -> object:
        if len(values) < 2:
            return copy_value(values[0], self._device) if values else None
        reduction, quirks = self._layout.reductions[name], self._layout.quirks
        if isinstance(reduction, Cat) and all(isinstance(value, list) for value in values):
            return reduction.fold(values, updates)
        counts = updates if len(updates) == len(values) else [1] * len(values)
        parts = [
            RankValue(number, read(quirks.as_sent(name, value)), updates=count)  # type: ignore[arg-type]
            for number, (value, count) in enumerate(zip(values, counts))
        ]
        try:
            if conflict := reduction.find_conflict(parts):
                shapes = name_some(sorted({str(getattr(value, "shape", "a list")) for value in values}))
                raise MismatchError(f"differs between ranks ({shapes}).\n{conflict.splitlines()[-1]}")
            merged = reduction.merge(parts, self._device)
        except MismatchError as error:
            raise MismatchError(f"In the slice {key!r}, state {name!r} of {self._cls} {error}") from None
        return merged


def _add_up_in_bulk(reduction: Reduction, columns: Sequence[Column | None]) -> bool:
    if not (isinstance(reduction, Sum) and reduction.elementwise):
        return False
    traits = {(one.dtype, one.shape[1:]) if isinstance(one, Tensor) else (None, None) for one in columns}
    return len(traits) == 1 and traits.pop()[0] in _SUMMED_IN_BULK


def _column_of(values: list[Any], reduction: Reduction | None) -> Column:
    if all(isinstance(value, list) for value in values):
        if reduction and reduction.is_keyed:
            values = list(map(reduction.encode, values))
        elif isinstance(reduction, Cat):
            values = [_joined(reduction, value) for value in values]
        return Lists(compact.bundle(list(itertools.chain(*values))), list(map(len, values)))  # type: ignore[arg-type]
    traits = {(one.dtype, one.shape, one.device) if type(one) is Tensor else None for one in values}
    return torch.stack(values).detach() if len(traits) == 1 and None not in traits else values


def _joined(reduction: Cat, items: list[Any]) -> list[Any]:
    if len(items) < 2 or not all(isinstance(item, Tensor) for item in items):
        return items
    return [reduction.combine(items)] if len({item.shape[1:] for item in items}) == 1 else items


def _values_in(column: Column | None, device: torch.device) -> Sequence[Any]:
    if isinstance(column, Tensor):
        return column.to(device).unbind()
    if not isinstance(column, Lists):
        return column or ()
    items = column.items
    items = items.split(device) if isinstance(items, JoinedList) else copy_value(items, device)
    ends = list(itertools.accumulate(column.counts))
    return [items[start:end] for start, end in zip([0, *ends], ends)]
