"""`predict`: one row for each sample, in the data set's order, however the loader was sharded.

>>> outputs = predict(lambda batch: {"label": model(batch["image"]).argmax(1)}, loader)
>>> outputs["label"][7]  # belongs to dataset[7]
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from array import array
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from metricsync.adapter import uncounted
from metricsync.comm import Group, channel_for, member_index, own_rank
from metricsync.compat.torch_names import pytree
from metricsync.data import loaders
from metricsync.data.keys import Integers, indices_in, is_code, plain_key
from metricsync.data.lockstep import Epoch, require_loader
from metricsync.data.readers import Step
from metricsync.errors import MismatchError, StateError, by_rank, name_some
from metricsync.gather import Device, all_cat, all_gather, check_pad_value, join_rows
from metricsync.matching import share
from metricsync.tensors import CPU
from metricsync.wire import Unsendable, pack, record

_Batch = TypeVar("_Batch")
_PAD_REMEDY = "Pass pad_value= to pad them to the widest, or return a list with one item for each sample."


def predict(
    function: Callable[[_Batch], Any],
    loader: Iterable[_Batch],
    *,
    group: Group = None,
    dst: int | None = None,
    device: Device = None,
    pad_value: float | None = None,
) -> Any:
    """Run a function on every batch, without gradients, and return its outputs in the data set's order.

    Every rank must call this. The loader is read as by `lockstep`, so no sample is repeated, and the function
    may run collectives. A stream's rows come in rank order. With no samples at all, the result is `[]`.

    Args:
        function: Returns tensors, arrays or lists with one row for each sample of the batch, alone or in
            dicts, tuples, named tuples and dataclasses. The result has the same structure.
        group: A process group or a DeviceMesh. By default, all ranks.
        dst: The one global rank that gets the result. The others get None.
        device: Where tensors are collected, batch by batch. By default, the CPU.
        pad_value: Fills the ends of rows that are narrower than the widest.
    """
    if not callable(function):
        raise TypeError(
            f"predict got a {type(function).__name__} to call. Pass the function, then the loader."
        )
    require_loader("predict", loader)
    member_index(channel_for(group), dst)
    check_pad_value(pad_value)
    home = CPU if device is None else torch.device(device)
    epoch = Epoch(loader, group, ordered=True)
    outputs = _Outputs(epoch, home, pad_value)
    for number, step in enumerate(epoch):
        try:
            with torch.no_grad(), contextlib.nullcontext() if step.real else uncounted():
                outputs.add(step, function(step.batch))
        except Exception as error:
            keys = name_some([repr(key) for key in step.keys])
            where = f"step {number}" + (f" (samples {keys})" if step.has_key_for_each_sample else "")
            cause = str(error) if isinstance(error, _BadOutput) else f"{type(error).__name__}: {error}"
            failure = StateError(f"predict failed on rank {own_rank()} in {where}: {cause}")
            failure.__cause__ = error
            epoch.fail(failure)
    return outputs.assemble(group, dst)


class _BadOutput(Exception):
    pass


@record
class _ColumnForm(NamedTuple):
    """What must agree between all the batches' values at one path in the output."""

    kind: str
    row_shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.kind + (f" with rows of shape {self.row_shape}" if self.row_shape else "")


def _map_columns(function: Callable[[str, Any], Any], value: Any, path: str = "output") -> Any:
    """The output with `function(path, column)` in each column's place.

    torch's pytree would not enter a dataclass or a tokenizer's mapping.
    """
    if isinstance(value, Mapping):
        items = {key: _map_columns(function, part, f"{path}[{key!r}]") for key, part in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        rebuilt = copy.copy(value)
        for key, part in items.items():
            rebuilt[key] = part
        return rebuilt
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            part = _map_columns(function, getattr(value, field.name), f"{path}.{field.name}")
            object.__setattr__(instance, field.name, part)
        return instance
    # Collation gives a batch's strings as a tuple.
    if isinstance(value, tuple) and not (value and all(isinstance(part, str) for part in value)):
        names = [f".{name}" for name in getattr(value, "_fields", ())] or map(
            "[{}]".format, range(len(value))
        )
        parts = [_map_columns(function, part, path + name) for name, part in zip(names, value)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return function(path, value)


def _form_of(path: str, column: object) -> _ColumnForm:
    if column is None:
        return _ColumnForm("None")
    if isinstance(column, (list, tuple)) or (isinstance(column, np.ndarray) and column.dtype.kind in "OSU"):
        return _ColumnForm("a list")
    if isinstance(column, (Tensor, np.ndarray)) and column.ndim:
        return _ColumnForm("a tensor" if isinstance(column, Tensor) else "an array", tuple(column.shape[1:]))
    what = "a scalar" if getattr(column, "ndim", None) == 0 else f"of type {type(column).__name__}"
    raise _BadOutput(
        f"{path} is {what}, and has no rows. Leave it out, or make it a tensor, an array or a list with one "
        "row for each sample."
    )


class _Outputs:
    """This rank's rows and their keys, until the ranks put them together."""

    def __init__(self, epoch: Epoch, device: torch.device, pad_value: float | None) -> None:
        self._device, self._pad_value = device, pad_value
        coverage = epoch.plan.coverage if epoch.plan else None
        self._dataset_number = coverage.datasets.get(own_rank(), 0) if coverage else 0
        self._is_copy = epoch.repeats_an_earlier_rank
        dataset = epoch.plan.data_loader.dataset if epoch.plan else None
        self._size = loaders.length_of(dataset)
        # A data set that is a mapping has an order of its own, which need not be that of its keys.
        self._offsets: dict[Any, int] = (
            {plain_key(key): at for at, key in enumerate(dataset)} if isinstance(dataset, Mapping) else {}
        )
        self._structure: Any = []  # an output with no rows
        self._forms: dict[str, _ColumnForm] = {}
        self._columns: dict[str, list[Any]] = {}  # by path, each batch's rows
        self._keys: MutableSequence[Any] = array("q")  # a list from the first key that is no integer

    def add(self, step: Step, output: Any) -> None:
        if not self._forms:  # even a filler shows the structure, which a rank without samples needs
            self._structure = _map_columns(lambda _, column: None if column is None else [], output)
        if not step.real or self._is_copy:
            return
        columns: dict[str, Any] = {}
        _map_columns(columns.setdefault, output)
        forms = {path: _form_of(path, column) for path, column in columns.items()}
        columns = {path: column for path, column in columns.items() if column is not None}
        rows = self._count_rows(step, columns)
        if self._forms and (problem := self._disagreement([self._forms, forms])):
            path, remedy = problem
            now, before = (own.get(path, "missing") for own in (forms, self._forms))
            raise _BadOutput(f"{path} is {now}, and was {before} in the first batch. {remedy}")
        for path, column in columns.items():
            self._columns.setdefault(path, []).append(self._keep(path, column, forms[path]))
        self._forms = self._forms or forms
        keys = [self._offsets.get(key, key) for key in step.keys]
        if isinstance(self._keys, array) and not all(map(is_code, keys)):
            self._keys = list(self._keys)
        self._keys.extend(keys if step.has_key_for_each_sample else keys * rows)

    def assemble(self, group: Group, dst: int | None) -> Any:
        forms_by_rank = share(channel_for(group), "predict's outputs", self._join_batches)
        forms = {rank: own for rank, own in forms_by_rank.items() if own}
        if problem := self._disagreement(list(forms.values())):
            path, remedy = problem
            facts = by_rank((rank, str(own.get(path, "missing"))) for rank, own in forms.items())
            raise MismatchError(f"predict cannot join {path}:\n{facts}\n{remedy}")
        order = self._order(group, dst)
        # One column at a time, so that only one is ever held twice.
        columns = {
            path: self._gather(path, form, order, group, dst)
            for path, form in next(iter(forms.values()), {}).items()
            if form.kind != "None"
        }
        if order is None:
            return None
        return _map_columns(lambda path, _: columns.get(path), self._structure) if forms else []

    def _order(self, group: Group, dst: int | None) -> Integers | None:
        keys, self._keys = self._keys, []
        own = np.frombuffer(keys, np.int64) if isinstance(keys, array) else keys
        every = all_gather((self._dataset_number, own), group, dst=dst)
        return None if every is None else _order_rows(every, self._size)

    def _count_rows(self, step: Step, columns: dict[str, Any]) -> int:
        if not columns:
            raise _BadOutput("the function returned no rows. Return a tensor, an array or a list.")
        first, *_ = columns
        rows = len(step.keys) if step.has_key_for_each_sample else len(columns[first])
        for path, column in columns.items():
            if len(column) != rows:
                other = (
                    f"the batch has {rows} samples" if step.has_key_for_each_sample else f"{first} has {rows}"
                )
                raise _BadOutput(
                    f"{path} has {len(column)} rows, but {other}. Return one row for each sample along dim "
                    "0, or a list with one item for each sample."
                )
        return rows

    def _disagreement(self, every: list[dict[str, _ColumnForm]]) -> tuple[str, str] | None:
        """The first path at which the forms cannot be joined, and the remedy."""
        for path in dict.fromkeys(itertools.chain(*every)):
            forms = {own.get(path) for own in every}
            if len({form and (form.kind, len(form.row_shape)) for form in forms}) > 1:
                return path, "Return the same structure for every batch, with the samples along dim 0."
            if len(forms) > 1 and self._pad_value is None:
                return path, _PAD_REMEDY
        return None

    def _keep(self, path: str, column: Any, form: _ColumnForm) -> Any:
        """A copy, because a function may write each batch's output into the same buffer."""

        def keep(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.detach().to(self._device, copy=True)
            return value.copy() if isinstance(value, np.ndarray) else value

        if form.kind == "a list":
            column = column.tolist() if isinstance(column, np.ndarray) else list(column)
        if path not in self._columns:  # so that it is refused now, and not after the whole epoch
            try:
                pack(column)
            except Unsendable as error:
                raise _BadOutput(f"{path} holds {error}") from None
        return pytree.tree_map(keep, column)

    def _join_batches(self) -> dict[str, _ColumnForm]:
        for path, batches in self._columns.items():
            if self._forms[path].kind == "a list":
                batches[:] = [list(itertools.chain.from_iterable(batches))]
            else:
                batches[:] = [join_rows(batches, self._pad_value, path)]
        return self._forms

    def _gather(
        self, path: str, form: _ColumnForm, order: Integers | None, group: Group, dst: int | None
    ) -> Any:
        own = self._columns.pop(path, [None])
        if form.kind == "a list":
            lists = all_gather(own.pop() or [], group, dst=dst, device=self._device)
            items = list(itertools.chain.from_iterable(lists or ()))
            return None if order is None else [items[row] for row in order.tolist()]
        rows = all_cat(own.pop(), group, dst=dst, device=self._device, pad_value=self._pad_value)
        if order is None or (np.diff(order) > 0).all():
            return rows
        return rows[torch.from_numpy(order)] if isinstance(rows, Tensor) else rows[order]


def _order_rows(every: list[tuple[int, Any]], size: int | None) -> Integers:
    """From each rank's data set and keys, the rows by data set and then by key. Ties stay in rank order."""
    datasets = np.repeat([number for number, _ in every], [len(keys) for _, keys in every])
    if all(isinstance(keys, np.ndarray) for _, keys in every):
        return np.lexsort((np.concatenate([keys for _, keys in every]), datasets))
    keys = [key for _, own in every for key in (own.tolist() if isinstance(own, np.ndarray) else own)]
    by_key = np.array(sorted(range(len(keys)), key=lambda row: _sortable(keys[row])), np.int64)
    indices = indices_in(keys, size)
    return by_key[np.lexsort((datasets[by_key],) if indices is None else (indices[by_key], datasets[by_key]))]


def _sortable(key: Any) -> tuple[str, Any]:
    """Keys of different types sort by their types."""
    if isinstance(key, tuple):
        return "tuple", tuple(map(_sortable, key))
    return ("number", key or 0) if key is None or isinstance(key, (int, float)) else (type(key).__name__, key)
