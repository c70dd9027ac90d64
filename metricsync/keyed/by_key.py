"""`ByKey`: one metric's value for each slice of the data, where ranks may see different slices.

This file splits each batch by key, or several at once if `held.py` can hold them back. `slices.py` updates
and computes each key's state, `columns.py` stacks the states to send them and merges them, and `sharding.py`
gives each key to one rank when the states are large.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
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
from metricsync.keyed.held import HeldBatches, HoldingRule, copy_of, holding_rule, in_pieces, number_keys
from metricsync.keyed.slices import (
    Arguments,
    BatchChecker,
    Slice,
    SliceRunner,
    SliceUpdater,
    all_metrics_in,
    make_template,
    to_device,
)
from metricsync.search import metrics_in
from metricsync.state import Quirks, draws_in_compute, order_of_replicas, reorder_replicas
from metricsync.state.keyed import Key, Keyed, KeyedMetric, keys_in, pickled_as, type_of_key
from metricsync.wire import copy_value


@pickled_as("template")
class Template(NamedTuple):
    """Hides the metric from the search, which would have it bound and saved by itself.

    Pickles of format 1 store this class.
    """

    metric: Metric | MetricCollection


class SlicedMetric(KeyedMetric):
    """Keeps a state of the user's metric for each key. `ByKey` and `ErrorBars` have this in common."""

    _names_keys = True  # in errors
    # The list that the latest update has left in `slices`. Only what is in that one may be changed in place:
    # any other has been put there from outside, as by `load_state_dict`, and may have a second owner.
    _writable_state: list[Keyed | Slices | HeldBatches] | None = None

    def __init__(self, metric: Metric | MetricCollection, noun: str, **kwargs: Any) -> None:
        if not (isinstance(metric, (Metric, MetricCollection)) and (members := metrics_in(metric))):
            raise TypeError(
                f"{type(self).__name__} got {metric!r}. Pass a Metric or a MetricCollection, such as "
                "BinaryAUROC()."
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
        self.add_state("slices", [], SliceUnion(self.template, noun))
        self.to(members[-1].device)

    @property
    def template(self) -> Metric | MetricCollection:
        return self._template.metric

    @property
    def union(self) -> SliceUnion:
        union: SliceUnion = tm.declared(self)["slices"]
        return union

    @property
    def slices(self) -> list[Keyed | Slices]:
        """The state. Updates go to its last item, after any blocks from a sync, a checkpoint or a merge.

        Reading it splits the batches that were held back, so no reader of the states can miss their rows.
        """
        self._flush()
        return cast("list[Keyed | Slices]", self._unflushed_state)

    @slices.setter
    def slices(self, state: list[Keyed | Slices]) -> None:
        vars(self)["slices"] = state

    def reset(self) -> None:
        vars(self).update(slices=[], _writable_state=None)  # torchmetrics reads the state, which would flush
        super().reset()

    def move_states(self) -> None:
        own = self._make_writable() if self.slices else {}
        members = metrics_in(self.template.to(self.device))
        for name, value in self.metric_state.items():
            if isinstance(value, Tensor):  # a state that a subclass has added
                setattr(self, name, value.to(self.device))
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
        self._flush()
        return super().__getstate__() | {"_writable_state": None, "_holding_rule": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_members()

    def _follow_members(self) -> None:
        """Ask for what a member would get if it were bound itself: states on the host, or certain draws."""
        members = list(all_metrics_in(self.template))
        self.compute_on_cpu = any(member.compute_on_cpu for member in members)
        self.holds_shuffling_metric = any(map(draws_in_compute, members))
        self._holds_bootstrapper = any(isinstance(member, BootStrapper) for member in members)
        self._holding_rule = holding_rule(self.template)
        for member in members:
            if isinstance(member, SlicedMetric):  # its state is read after each update, to store it by key
                member._holding_rule = HoldingRule()

    def _add(self, keys: Key | list[Key], call: Arguments) -> None:
        """Add a batch that has one key, or a key for each row. If this raises, no key changes."""
        if isinstance(keys, list) and self._hold_back(keys, call):
            return
        self._flush()
        own = self._make_writable()
        self._require_room_for(keys if isinstance(keys, list) else [keys])
        with contextlib.ExitStack() as undo:
            for member in all_metrics_in(self.template) if self._holds_bootstrapper else ():
                # A ByKey inside another finds the replicas reordered already.
                if isinstance(member, BootStrapper) and "metrics" not in vars(member):
                    reorder_replicas(member, order_of_replicas(member, self), undo)
            updater = SliceUpdater(self.template, self._names_keys)
            own.update(updater.update(own, _split_by_key(keys, call), call))

    def _hold_back(self, keys: list[Key], call: Arguments) -> bool:
        """Check the batch, and keep a copy for `_flush`. False if the batch has to be split at once."""
        if (form := self._holding_rule.form_of(call, len(keys))) is None:
            return False
        held, call = self._held_batches(), copy_of(call)
        checker = held.checker if held and held.form == form else BatchChecker(self.template)
        if (has_logits := checker.check(call)) is None:
            return False
        if held and (held.form, held.has_logits) != (form, has_logits):
            self._flush()
            checker.load(None)  # or its list states would grow for as long as the batches alternate
            held = None
        if held is None:
            self._make_writable()
            held = HeldBatches(form, checker, has_logits, {}, [])
        held.append(number_keys(keys, held.key_numbers, self._require_room_for), call)
        if len(held.batches) == 1:
            self._unflushed_state.append(held)
        if held.is_full():
            self._flush()
        return True

    def _flush(self) -> None:
        """Give each key its rows of the batches that were held back. No other code does that."""
        if (held := self._held_batches()) is None:
            return
        own = cast(Slices, self._unflushed_state[-2]).by_key
        key_numbers, whole = held.joined()
        by_key = _Splitter(list(held.key_numbers), key_numbers).split_call(whole)
        most_rows = held.largest_batch() if self._holding_rule.expands_rows else len(key_numbers)
        calls = {key: in_pieces(call, most_rows) for key, call in by_key.items()}
        own.update(SliceUpdater(self.template, self._names_keys).update_checked(own, calls, held.has_logits))
        self._unflushed_state.pop()

    @property
    def _unflushed_state(self) -> list[Keyed | Slices | HeldBatches]:
        return cast("list[Keyed | Slices | HeldBatches]", vars(self)["slices"])

    def _held_batches(self) -> HeldBatches | None:
        state = self._unflushed_state
        return state[-1] if state and isinstance(state[-1], HeldBatches) else None

    def _require_room_for(self, keys: list[Key]) -> None:
        """Raise unless the keys are of the earlier ones' type, and few enough. The state must be writable."""
        held = self._held_batches()
        own = cast(Slices, self._unflushed_state[-2 if held else -1]).by_key
        new = [key for key in dict.fromkeys([*(held.key_numbers if held else ()), *keys]) if key not in own]
        require_one_key_type([*self._some_keys(), *new])
        if len(own) + len(new) > MOST_KEYS:
            raise ValueError(f"This update would make {len(own) + len(new):,} keys. {TOO_MANY_KEYS}")

    def _some_keys(self) -> list[Key]:
        """A key from the first item of the state and from the last two, which show the type of them all."""
        items = self._unflushed_state[:1] + self._unflushed_state[-2:]
        return [key for item in items for key in itertools.islice(_keys_of(item), 1)]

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


class ByKey(SlicedMetric):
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

    def __init__(self, metric: Metric | MetricCollection, **kwargs: Any) -> None:
        super().__init__(metric, "slices", **kwargs)
        self.left_by_compute: dict[Key, Slice] = {}
        bind_new(self)

    def update(self, keys: Any, *args: Any, **kwargs: Any) -> None:
        """Update each key's metric with that key's rows of the arguments. If this raises, no key changes.

        Args:
            keys: A tensor, array or list with a key for each row, or one key for the whole batch. A key is an
                integer, a string or a tuple of those.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ByKey.update)(self, keys, *args, **kwargs)  # type: ignore[no-any-return]
        call = Arguments(args, kwargs)
        self._add(self._read_keys(keys, call), call)

    def forward(self, keys: Any, *args: Any, **kwargs: Any) -> dict[Key, Any]:
        """Update, and return the values of this batch alone."""
        if self.dist_sync_on_step:
            return super().forward(keys, *args, **kwargs)  # type: ignore[no-any-return]
        # torchmetrics' own would copy every slice, and lose them all if one raised.
        self.update(keys, *args, **kwargs)
        runner, whole = SliceRunner(self.template), Arguments(args, kwargs)
        calls = _split_by_key(self._read_keys(keys, whole), whole)
        batch = SliceUpdater(self.template).update({}, calls, whole)
        return {key: runner.compute_batch(key, batch[key]) for key in sorted(batch)}

    def compute(self) -> dict[Key, Any]:
        """Each key's value, sorted by key."""
        runner, values, left = SliceRunner(self.template), {}, {}
        for key, slice_ in self._merged().items():
            if earlier := self.left_by_compute.get(key):
                slice_ = [member | attributes for member, attributes in zip(slice_, earlier)]
            values[key] = (
                runner.compute_batch(key, slice_) if tm.in_forward(self) else runner.compute(key, slice_)
            )
            if any(attributes := runner.left_by_compute()):
                left[key] = attributes
        self.left_by_compute = left
        return values

    def reset(self) -> None:
        super().reset()
        vars(self)["left_by_compute"] = {}

    def _merged(self) -> Mapping[Key, Slice]:
        match self.slices:
            case [Slices(by_key)]:
                return {key: by_key[key] for key in sorted(by_key)}
            case items:
                return self.union.unpack(self.union.encode(items), self.device)

    def _read_keys(self, keys: object, call: Arguments) -> Key | list[Key]:
        """The batch's one key, or a list with each row's. Raises if the keys do not fit the arguments."""
        rows = count_rows(call)
        if isinstance(keys, tuple) and rows == len(keys) and not _is_surely_one_key(keys, self._some_keys()):
            raise TypeError(
                f"ByKey got a tuple of {len(keys)} keys for as many rows, but a tuple is one key. Pass "
                f"list(keys) for a key for each row, or [key] * {len(keys)} for one key."
            )
        if (
            isinstance(keys, (tuple, str, bytes))
            or not hasattr(keys, "__len__")
            or not getattr(keys, "ndim", 1)
        ):
            return _as_key(keys)
        if len(row_keys := _as_keys(keys)) != rows:
            seen = "no argument with rows" if rows is None else f"{rows} rows"
            raise ValueError(
                f"ByKey got {len(row_keys)} keys and {seen}. Pass one key for each row, or one for all."
            )
        return row_keys


def _keys_of(item: Keyed | Slices | HeldBatches) -> Iterable[Key]:
    if isinstance(item, Keyed):
        return keys_in(item.keys)
    return item.by_key if isinstance(item, Slices) else item.key_numbers


def _with_lists_copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) is list else value for name, value in attributes.items()}


def _split_by_key(keys: Key | list[Key], call: Arguments) -> dict[Key, Arguments]:
    """The arguments for each key, with that key's rows in their order."""
    if not isinstance(keys, list):
        return {keys: call}
    numbers = number_keys(keys, distinct := dict[Key, int]())
    return _Splitter(list(distinct), numbers).split_call(call)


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
    if isinstance(keys, Tensor) and keys.ndim == 1 and keys.dtype in (torch.int64, torch.int32):
        return keys.tolist()  # the usual form, whose items need no check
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
    return (
        value.ndim > 0 if isinstance(value, (Tensor, np.ndarray)) else isinstance(value, (list, tuple, range))
    )


def count_rows(call: Arguments) -> int | None:
    """The length of the first argument that has one."""
    return next(_lengths_in(call.values()), None)


def _lengths_in(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if _has_rows(value):
            yield len(value)
        elif isinstance(value, Mapping):
            yield from _lengths_in(value.values())


class _Splitter:
    """`key_numbers` has, for each row, the position of its key in `keys`."""

    def __init__(self, keys: list[Key], key_numbers: NDArray[np.int16]) -> None:
        self._keys, self._order = keys, np.argsort(key_numbers, kind="stable")
        self._counts: list[int] = np.bincount(key_numbers, minlength=len(keys)).tolist()

    def split_call(self, call: Arguments) -> dict[Key, Arguments]:
        return dict(zip(self._keys, map(call.with_values, zip(*map(self._split, call.values())))))

    def _split(self, value: Any) -> list[Any]:
        """Each key's part of one argument. One that has no row for each sample goes whole to every key."""
        if isinstance(value, Mapping):
            columns = {name: self._split(item) for name, item in value.items()}
            return [{name: parts[key] for name, parts in columns.items()} for key in range(len(self._keys))]
        if not _has_rows(value) or len(value) != len(self._order):
            return [value] * len(self._keys)
        if isinstance(value, Tensor):
            order = to_device(torch.from_numpy(self._order), value.device)
            return list(value.index_select(0, order).split_with_sizes(self._counts))
        ends = itertools.pairwise(itertools.accumulate(self._counts, initial=0))
        rows_by_key = (self._order[start:end] for start, end in ends)
        if isinstance(value, np.ndarray):
            return [value[rows] for rows in rows_by_key]
        kind = tuple if isinstance(value, tuple) else list
        return [kind(map(value.__getitem__, rows.tolist())) for rows in rows_by_key]
