"""`ByKey`: one metric's value for each slice of the data, where ranks may see different slices.

This file splits each batch by key. `slices.py` updates and computes each key's state, `columns.py` stacks the
states to send them and merges them, and `sharding.py` gives each key to one rank when the states are large.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import BootStrapper

from metricsync.adapter import bind_new
from metricsync.compat import torchmetrics_names as tm
from metricsync.keyed import sharding
from metricsync.keyed.columns import (
    MOST_KEYS,
    TOO_MANY_KEYS,
    Slices,
    SliceUnion,
    device_for,
    require_one_key_type,
)
from metricsync.keyed.slices import (
    Arguments,
    Slice,
    SliceRunner,
    SliceUpdater,
    all_metrics_in,
    make_template,
    to_device,
)
from metricsync.search import metrics_in
from metricsync.state import Quirks, draws_in_compute, independent_draws
from metricsync.state.keyed import Key, Keyed, KeyedMetric, keys_in, pickled_as, type_of_key
from metricsync.wire import copy_value


@pickled_as("template")
class Template(NamedTuple):
    """Hides the metric from the search, which would have it bound and saved by itself.

    Pickles of format 1 store this class.
    """

    metric: Metric | MetricCollection


class ByKey(KeyedMetric):
    """For each key, what the metric gives in one process on that key's rows.

    >>> by_country = ByKey(BinaryAUROC())
    >>> by_country.update(countries, scores, labels)
    >>> by_country.compute()  # on every rank
    {'de': tensor(0.91), 'fr': tensor(0.88)}

    It is bound from the start, and takes the keyword arguments of any Metric.

    Args:
        metric: A Metric or a MetricCollection. ByKey works on a copy without data, and leaves it as it is.
    """

    sharded_algorithm = sharding.ALGORITHM
    quirks = Quirks(set_by_compute=("left_by_compute",))
    # Updates go to the last item. Any before it are blocks from a sync, a checkpoint or `merge_state`.
    slices: list[Keyed | Slices]
    # The list that the latest update has left in `slices`. Only what is in that one may be changed in place:
    # any other has been put there from outside, as by `load_state_dict`, and may have a second owner.
    _writable_state: list[Keyed | Slices] | None = None

    def __init__(self, metric: Metric | MetricCollection, **kwargs: Any) -> None:
        if not (isinstance(metric, (Metric, MetricCollection)) and (members := metrics_in(metric))):
            raise TypeError(
                f"ByKey got {metric!r}. Pass a Metric or a MetricCollection, such as BinaryAUROC()."
            )
        inherited = {
            "process_group": next(filter(None, (member.process_group for member in members)), None),
            "sync_on_compute": all(member.sync_on_compute for member in members),
        }
        super().__init__(**inherited | kwargs)
        self._template = Template(make_template(metric))
        if self.compute_on_cpu:
            for member in metrics_in(self.template):
                member.compute_on_cpu = True
        self._follow_members()
        self.add_state("slices", [], SliceUnion(self.template))
        self.left_by_compute: dict[Key, Slice] = {}
        self.to(members[-1].device)
        bind_new(self)

    @property
    def template(self) -> Metric | MetricCollection:
        return self._template.metric

    @property
    def union(self) -> SliceUnion:
        union: SliceUnion = tm.declared(self)["slices"]
        return union

    def update(self, keys: Any, *args: Any, **kwargs: Any) -> None:
        """Update each key's metric with that key's rows of the arguments. If this raises, no key changes.

        Args:
            keys: A tensor, array or list with a key for each row, or one key for the whole batch. A key is an
                integer, a string or a tuple of those.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ByKey.update)(self, keys, *args, **kwargs)  # type: ignore[no-any-return]
        whole, earlier_keys = Arguments(args, kwargs), self._some_keys()
        calls, own = _split_by_key(keys, whole, earlier_keys), self._make_writable()
        new = [key for key in calls if key not in own]
        require_one_key_type([*earlier_keys, *new])
        if len(own) + len(new) > MOST_KEYS:
            raise ValueError(f"This update would make {len(own) + len(new):,} keys. {TOO_MANY_KEYS}")
        with independent_draws(self) if self._holds_bootstrapper else contextlib.nullcontext():
            own.update(SliceUpdater(self.template).update(own, calls, whole))

    def forward(self, keys: Any, *args: Any, **kwargs: Any) -> dict[Key, Any]:
        """Update, and return the values of this batch alone."""
        if self.dist_sync_on_step:
            return super().forward(keys, *args, **kwargs)  # type: ignore[no-any-return]
        # torchmetrics' own would copy every slice, and lose them all if one raised.
        self.update(keys, *args, **kwargs)
        runner, whole = SliceRunner(self.template), Arguments(args, kwargs)
        batch = SliceUpdater(self.template).update({}, _split_by_key(keys, whole, self._some_keys()), whole)
        return {key: runner.compute(key, batch[key]) for key in sorted(batch)}

    def compute(self) -> dict[Key, Any]:
        """Each key's value, sorted by key."""
        runner, values, left = SliceRunner(self.template), {}, {}
        for key, slice_ in self._merged().items():
            if earlier := self.left_by_compute.get(key):
                slice_ = [member | attributes for member, attributes in zip(slice_, earlier)]
            values[key] = runner.compute(key, slice_)
            if any(attributes := runner.left_by_compute()):
                left[key] = attributes
        self.left_by_compute = left
        return values

    def reset(self) -> None:
        super().reset()
        vars(self).update(left_by_compute={}, _writable_state=None)

    def move_states(self) -> None:
        self.template.to(self.device)
        members, own = metrics_in(self.template), self._make_writable() if self.slices else {}
        for key, slice_ in own.items():
            own[key] = [
                {
                    name: copy_value(value, device_for(value, member, self.device))
                    for name, value in states.items()
                }
                for member, states in zip(members, slice_)
            ]

    def extra_repr(self) -> str:
        return repr(self.template)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_writable_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_members()

    def _follow_members(self) -> None:
        """Ask for what a member would get if it were bound itself: states on the host, or certain draws."""
        members = list(all_metrics_in(self.template))
        self.compute_on_cpu = any(member.compute_on_cpu for member in members)
        self.holds_shuffling_metric = any(map(draws_in_compute, members))
        self._holds_bootstrapper = any(isinstance(member, BootStrapper) for member in members)

    def _some_keys(self) -> list[Key]:
        """A key from the first and from the last item of the state, which show the type of them all."""
        items = self.slices[:1] + self.slices[-1:]
        by_item = (item.by_key if isinstance(item, Slices) else keys_in(item.keys) for item in items)
        return [key for keys in by_item for key in itertools.islice(keys, 1)]

    def _make_writable(self) -> dict[Key, Slice]:
        """This rank's own slices, which the caller may then change in place, along with their lists."""
        if self.slices is not self._writable_state or not self.slices:
            own = {
                key: [_with_lists_copied(attributes) for attributes in slice_]
                for item in self.slices
                if isinstance(item, Slices)
                for key, slice_ in item.by_key.items()
            }
            state = [*(item for item in self.slices if isinstance(item, Keyed)), Slices(own)]
            vars(self).update(slices=state, _writable_state=state)
        return cast(Slices, self.slices[-1]).by_key

    def _merged(self) -> Mapping[Key, Slice]:
        match self.slices:
            case [Slices(by_key)]:
                return {key: by_key[key] for key in sorted(by_key)}
            case items:
                return self.union.unpack(self.union.encode(items), self.device)


def _with_lists_copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) is list else value for name, value in attributes.items()}


def _split_by_key(keys: object, call: Arguments, earlier_keys: list[Key]) -> dict[Key, Arguments]:
    """The arguments for each key, with that key's rows in their order. Raises if the keys do not fit."""
    lengths = list(_lengths_in([*call.args, *call.kwargs.values()]))
    if isinstance(keys, tuple) and lengths[:1] == [len(keys)] and not _is_surely_one_key(keys, earlier_keys):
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
    return dict(zip(rows, map(Arguments, args, split(call.kwargs))))


def _is_surely_one_key(keys: tuple[object, ...], earlier_keys: list[Key]) -> bool:
    """Whether a tuple with an item for each row cannot be the rows' keys, as a DataLoader collates strings.

    The rows' keys would all be of one type, so ("de", 3) is one key. They would also be of the earlier keys'
    type, so ("de", "test") is one key after ("fr", "test") was.
    """
    types = {type_of_key(_as_key(key)) for key in keys}
    return len(types) > 1 or type_of_key(_as_key(keys)) in map(type_of_key, earlier_keys)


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
            order = to_device(self._order, value.device)
            return list(value.index_select(0, order).split_with_sizes(self._counts))
        if isinstance(value, np.ndarray):
            return [value[rows] for rows in self._rows]
        kind = tuple if isinstance(value, tuple) else list
        return [kind(map(value.__getitem__, rows)) for rows in self._rows]
