"""Slices as they travel and are saved, with each state stacked over the keys, and the merge of those.

A block's values are a list with a dict for each member metric, from a state's name to its `Column`.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import Running

from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import RUNNING_UPDATES, own_defaults
from metricsync.errors import MismatchError, StateError, by_rank, name_some
from metricsync.keyed.slices import Slice, to_device
from metricsync.search import metrics_in
from metricsync.state import JoinedList, Layout, RankValue, Reduction, Sum, compact, layout_of, read
from metricsync.state.keyed import (
    Key,
    Keyed,
    Union,
    blocks_by_rank,
    keys_as_text,
    keys_in,
    pickled_as,
    type_of_key,
    union_of,
)
from metricsync.state.reductions import Cat
from metricsync.tensors import CPU
from metricsync.wire import copy_value, record

MOST_KEYS = 20_000
TOO_MANY_KEYS = (
    f"ByKey takes at most {MOST_KEYS:,} keys. For a score for each user or query, use the retrieval metrics "
    "of torchmetrics, which take those as `indexes`."
)
(_UPDATES,) = tm.UPDATED
_PLAIN = (type(None), bool, int, float, str, torch.dtype, Tensor)  # the attributes that travel
_SUMMED_IN_BULK = (torch.int64, torch.float32, torch.float64)


@pickled_as("slices")
class Slices(NamedTuple):
    """The item of a ByKey's state that updates go to. Pickles of format 1 store this class."""

    by_key: dict[Key, Slice]

    @property
    def shape(self) -> float:
        """As in `Keyed`."""
        return math.nan


@pickled_as("lists")
@record
class Lists(NamedTuple):
    """A list for each key, end to end. Checkpoints and pickles store this class."""

    items: JoinedList | list[Any]
    counts: list[int]


Column = Tensor | Lists | list[Any]  # the keys' values: stacked, as `Lists`, or one by one


@pickled_as("slice union")
class SliceUnion(Union):
    """The reduction of a ByKey's state: a list of `Slices` and other ranks' blocks.

    Pickles of format 1 store this class.
    """

    def __init__(self, template: Any, noun: str = "slices") -> None:
        self.arguments, self._members = (template, noun), metrics_in(template)
        self.layouts = [layout_of(member) for member in self._members]
        described = (
            f"{type(member).__name__}: {layout.text}" for member, layout in zip(self._members, self.layouts)
        )
        self.name = f"{noun} of {'; '.join(described)}"

    def encode(self, value: list[Keyed | Slices]) -> list[Keyed]:
        blocks = (self.pack(item.by_key) if isinstance(item, Slices) else item for item in value)
        return [block for block in blocks if block.kind]

    def join(self, own: list[Keyed | Slices], incoming: list[Keyed | Slices]) -> list[Keyed]:
        if not (isinstance(incoming, list) and all(map(self._has_our_states, incoming))):
            raise ValueError(f"merge_state got other states than {self.name}. Build both metrics alike.")
        blocks = self.encode([*own, *incoming])
        by_kind = {block.kind: block for block in blocks}
        require_one_key_type(keys_in(block.keys)[0] for block in by_kind.values())
        return blocks

    def _has_our_states(self, item: object) -> bool:
        if isinstance(item, Slices):
            return all(map(self._names_our_states, itertools.islice(item.by_key.values(), 1)))
        return isinstance(item, Keyed) and self._names_our_states(item.values)

    def _names_our_states(self, by_member: Sequence[Mapping[str, object]]) -> bool:
        return len(by_member) == len(self._members) and all(
            names.keys() >= own_defaults(member).keys() for names, member in zip(by_member, self._members)
        )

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
                values = [attributes.get(name) for attributes in changes]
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
        for member, layout, *columns in zip(self._members, self.layouts, *(block.values for block in blocks)):
            merger = _Merger(member, layout, union.keys, indices, device)
            by_member.append(merger.merge(columns))
            if isinstance(member, Running):
                merger.warn_if_windows_overflow(columns, member.window)
        return dict(zip(union.keys, map(list, zip(*by_member))))


def require_one_key_type(keys: Iterable[Key]) -> None:
    if len(by_type := {type_of_key(key): key for key in keys}) > 1:
        raise TypeError(f"ByKey got keys of mixed types, such as {list(by_type.values())}. Use one type.")


def device_for(value: object, member: Metric, device: torch.device) -> torch.device:
    """Where the member keeps this state. With compute_on_cpu, torchmetrics keeps lists on the host."""
    return CPU if member.compute_on_cpu and isinstance(value, list) else device


class _Merger:
    """Merges one member's columns from several blocks."""

    def __init__(
        self,
        member: Metric,
        layout: Layout,
        keys: Sequence[Key],
        indices: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self._member, self._cls, self._layout = member, type(member).__name__, layout
        self._keys, self._indices, self._device = keys, indices, device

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
                values = [self._merge_state(name, *part) for part in parts]
            for attributes, value in zip(merged, values):
                if value is not None:
                    attributes[name] = value
        if pool := self._layout.quirks.pool:
            merged = [
                states | pool(states) if len(counts) > 1 else states
                for states, counts in zip(merged, updates)
            ]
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
            for index, value in zip(indices.tolist(), self._values_in(column)):
                if value is not None:
                    found[index].append(value)
        return found

    def _values_in(self, column: Column | None) -> Sequence[Any]:
        if isinstance(column, Tensor):
            return column.to(self._device).unbind()
        if not isinstance(column, Lists):
            return column or ()
        items, device = column.items, device_for([], self._member, self._device)
        items = items.split(device) if isinstance(items, JoinedList) else copy_value(items, device)
        ends = list(itertools.accumulate(column.counts))
        return [items[start:end] for start, end in zip([0, *ends], ends)]

    def _add_up(self, columns: Sequence[Tensor]) -> Sequence[Tensor]:
        total = columns[0].new_zeros(len(self._keys), *columns[0].shape[1:], device=self._device)
        for column, indices in zip(columns, self._indices):
            total.index_add_(0, to_device(indices, self._device), column.to(self._device))
        return total.unbind()

    def _merge_state(self, name: str, key: Key, values: list[Any], updates: list[int]) -> object:
        if not values:
            return None
        device = device_for(values[0], self._member, self._device)
        if len(values) == 1:
            return copy_value(values[0], device)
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
            merged = reduction.merge(parts, device)
        except MismatchError as error:
            raise MismatchError(f"In the slice {key!r}, state {name!r} of {self._cls} {error}") from None
        return merged


def _add_up_in_bulk(reduction: Reduction, columns: Sequence[Column | None]) -> bool:
    if not (isinstance(reduction, Sum) and reduction.elementwise):
        return False
    traits = {
        (column.dtype, column.shape[1:]) if isinstance(column, Tensor) else (None, None) for column in columns
    }
    return len(traits) == 1 and traits.pop()[0] in _SUMMED_IN_BULK


def _column_of(values: list[Any], reduction: Reduction | None) -> Column:
    if all(isinstance(value, list) for value in values):
        if isinstance(reduction, Cat):
            values = [_joined(reduction, value) for value in values]
        elif reduction:
            values = list(map(reduction.stored_form, values))
        return Lists(compact.bundle(list(itertools.chain(*values))), list(map(len, values)))  # type: ignore[arg-type]
    traits = {(value.dtype, value.shape, value.device) if type(value) is Tensor else None for value in values}
    if len(traits) == 1 and None not in traits:
        return torch.stack(values).detach()
    return [value.copy() if type(value) is list else value for value in values]  # an update may append to it


def _joined(reduction: Cat, items: list[Any]) -> list[Any]:
    if len(items) < 2 or not all(isinstance(item, Tensor) for item in items):
        return items
    return [reduction.combine(items)] if len({item.shape[1:] for item in items}) == 1 else items
