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
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import MovesItsOwnStates
from metricsync.errors import StateError, VersionError
from metricsync.state.compact import JoinedList
from metricsync.state.layout import layout_of
from metricsync.state.reductions import RankValue, Reduction
from metricsync.wire import record

Key: TypeAlias = "int | str | tuple[Key, ...]"
_remembered = functools.lru_cache(maxsize=64)
_Class = TypeVar("_Class", bound=type)

_PICKLE_FORMAT = 2  # format 1 had no number, and names each class of the states by its path
_PLAIN_ATTRIBUTES = "_attributes_stored_as_plain_data"
_TAGS: dict[type, str] = {JoinedList: "metricsync:joined list"}


def pickled_as(tag: str) -> Callable[[_Class], _Class]:
    """Decorates a NamedTuple or a `Union` in a `KeyedMetric`. Pickles hold the tag in place of its path."""

    def register(cls: _Class) -> _Class:
        _TAGS[cls] = f"metricsync:{tag}"
        return cls

    return register


@pickled_as("block")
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

    is_keyed = loads_on_cpu = True
    arguments: tuple[object, ...] = ()  # of its constructor

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.arguments

    def join(self, own: list[Any], incoming: list[Any]) -> list[Any]:
        """The state after a `merge_state`. This changes neither list, and raises if they do not fit."""
        raise NotImplementedError

    def encode(self, value: Any) -> list[Keyed]:
        return list(value)

    def stored_form(self, value: Any) -> list[Keyed]:
        return self.encode(value)

    def gathers_plain_items(self, form: object) -> bool:
        return False  # the blocks are ours, so no class gathers them

    def merge(self, parts: Sequence[RankValue], device: torch.device) -> list[Keyed]:
        return [block for _, block in blocks_by_rank(parts)]


class KeyedMetric(MovesItsOwnStates):
    """A metric with a keyed state. It can merge another's states, and pickles its own as plain data."""

    full_state_update = True

    def merge_state(self, incoming_state: Mapping[str, Any] | Metric) -> None:
        """Add the data of another such metric, which stays as it is. If this raises, nothing changes.

        This needs no process group, so a driver can merge what its workers send.

        Args:
            incoming_state: The other metric, or its `metric_state`.
        """
        label, layout, updates = f"{type(self).__name__}.merge_state", layout_of(self), 1
        if tm.is_synced(self):
            raise StateError(
                f"{label} was called on synced states, which unsync() drops. Call unsync() first."
            )
        if isinstance(incoming_state, Metric):
            if (other := layout_of(incoming_state).text) != layout.text:
                raise ValueError(
                    f"{label} got a {type(incoming_state).__name__} with the states [{other}], and its own "
                    f"are [{layout.text}]. Build both metrics alike."
                )
            updates, incoming_state = incoming_state.update_count, incoming_state.metric_state
        if not (isinstance(incoming_state, Mapping) and incoming_state.keys() >= layout.reductions.keys()):
            raise ValueError(
                f"{label} got a {type(incoming_state).__name__} without the states "
                f"{list(layout.reductions)}. Pass a metric like this one, or its metric_state."
            )
        merged = {}
        for name, reduction in layout.reductions.items():
            values = [getattr(self, name), incoming_state[name]]
            if isinstance(reduction, Union):
                merged[name] = reduction.join(*values)
            elif reduction.can_fold(values):  # a state that a subclass has added
                merged[name] = reduction.fold(values, [max(self.update_count, 1), max(updates, 1)])
            else:
                raise StateError(
                    f"{label} cannot tell how to merge the state {name!r}. Override merge_state."
                )
        tm.assign(self, merged | dict.fromkeys(tm.UPDATED, self.update_count + updates))
        tm.drop_cached_value(self)

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (_PICKLE_FORMAT, type(self)), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state, reductions = super().__getstate__(), tm.declared(self)
        plain = {
            name: _to_plain(value)
            for name, value in state.items()
            if isinstance(reductions.get(name), Union)
            or type(value) in _TAGS
            or (value is not None and (value is reductions or value is tm.saved_state(self)))
        }
        return state | plain | {_PLAIN_ATTRIBUTES: list(plain)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, classes = dict(state), {tag: cls for cls, tag in _TAGS.items()}
        for name in state.pop(_PLAIN_ATTRIBUTES, ()):
            if name in state:  # a subclass may have left it out
                state[name] = _from_plain(state[name], classes)
        super().__setstate__(state)


def restore(version: int, cls: type[KeyedMetric]) -> KeyedMetric:
    """The empty instance that unpickling then fills. Pickles store the path of this function."""
    if version > _PICKLE_FORMAT:
        raise VersionError(
            f"This {cls.__name__} was pickled by a newer metricsync (format {version}). Upgrade metricsync."
        )
    return object.__new__(cls)


def _to_plain(value: Any) -> Any:
    """A copy of the lists and dicts, in which each object of ours is a pair of its tag and its fields."""
    if tag := _TAGS.get(type(value)):
        return tag, _to_plain(list(value.arguments if isinstance(value, Union) else value))
    if type(value) is dict:
        return {key: _to_plain(item) for key, item in value.items()}
    return list(map(_to_plain, value)) if type(value) is list else value


def _from_plain(value: Any, classes: Mapping[str, type]) -> Any:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] in classes:
        return classes[value[0]](*_from_plain(value[1], classes))
    if type(value) is dict:
        return {key: _from_plain(item, classes) for key, item in value.items()}
    return [_from_plain(item, classes) for item in value] if type(value) is list else value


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
