"""The two evaluation loops, `lockstep` and `predict`, and the `Epoch` that keeps their ranks in step.

`lockstep` gives the same number of steps on every rank, and every sample in exactly one real batch.

>>> for batch, real in lockstep(loader):
...     output = model(batch)  # on every step, so that the model's collectives pair up
...     if real:
...         metric.update(output)

The ranks synchronize before the first step, and again on every step from the last one that their loaders'
lengths promise. A stream has no length, so its ranks do so on each step. An epoch ends when no rank has a
batch.

`predict` runs such a loop, and returns one row for each sample, in the data set's order.

>>> outputs = predict(lambda batch: {"label": model(batch["image"]).argmax(1)}, loader)
>>> outputs["label"][7]  # belongs to dataset[7]
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from metricsync.adapter import uncounted
from metricsync.comm import Group, channel_for, fail_next_sync, member_index, own_rank
from metricsync.compat import loader_names
from metricsync.compat.torch_names import pytree
from metricsync.data import samples
from metricsync.data.loaders import Loader
from metricsync.data.readers import Plan, Step, compare, make_reader
from metricsync.data.sampler import Integers, indices_in, is_code, length_of, plain_key
from metricsync.errors import MismatchError, StateError, by_rank, name_ranks, name_some
from metricsync.gather import Device, all_cat, all_gather, check_pad_value, join_rows
from metricsync.matching import share
from metricsync.tensors import CPU
from metricsync.wire import Unsendable, pack, record

_Batch = TypeVar("_Batch")
_PAD_REMEDY = "Pass pad_value= to pad them to the widest, or return a list with one item for each sample."


def lockstep(loader: Iterable[_Batch], group: Group = None) -> Lockstep[_Batch]:
    """Iterate over a loader as `(batch, real)`, in equal steps on all ranks and with no sample repeated.

    A rank that has run out of data gets a filler batch with `real=False`: run the model on it, and do not
    update the metrics. Every rank must make this call, which agrees on the length, and take every step.
    Loaders that cannot give an exact count are refused on every rank, with a `MismatchError`.

    Args:
        loader: A DataLoader, one that Accelerate or Fabric prepared, or any iterable of this rank's batches.
        group: A process group or a DeviceMesh. By default, all ranks.
    """
    _require_loader("lockstep", loader)
    lengths = share(channel_for(group), "lockstep's length", lambda: Loader(loader).expected_length())
    return Lockstep(loader, group, _longest(lengths.values()))


def _require_loader(caller: str, loader: object) -> None:
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"{caller} got a {type(loader).__name__}. Pass a DataLoader or another iterable.")
    if isinstance(Loader(cast("Iterable[object]", loader)).outer, Lockstep):
        raise TypeError(f"This loader has been through lockstep already. Give {caller} the loader itself.")


class Lockstep(Generic[_Batch]):
    """What `lockstep` returns. Like its loader, it can be read once for each epoch."""

    def __init__(self, loader: Iterable[_Batch], group: Group, length: int | None) -> None:
        self.loader, self._group, self._length = loader, group, length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This lockstep has no length, because a rank's loader has none.")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    def __iter__(self) -> Iterator[tuple[_Batch, bool]]:
        if channel_for(self._group) is None:
            _warn_of_drop_last([own_rank()] * Loader(self.loader).drops_samples())
            yield from ((batch, True) for batch in self.loader)
            return
        epoch = Epoch(self.loader, self._group)
        if self._length is not None and epoch.length is not None:
            self._length = epoch.length  # a loader's own length counts the batches that only pad
        yield from ((step.batch, step.real) for step in epoch)


@record
class _LoaderReport(NamedTuple):
    """What a rank reports before any loader starts."""

    comparisons: int  # how many loaders with keys it reads
    saved_at_end: bool


@record
class _FirstStep(NamedTuple):
    length: int | None
    has_spare: bool  # a batch from which to make fillers
    drops: bool
    progress: _Progress


@record
class _Progress(NamedTuple):
    """What a rank reports about its next batch."""

    has_batch: bool
    digest: bytes | None  # of the batch, for as long as all ranks' streams have been alike


class Epoch:
    """One pass over a loader on every rank. Making it is collective, starts the loader, and may refuse it.

    Args:
        limit: Stop after so many of the loader's batches.
        whole_batches: Give the loader's own batches, padding and all. Where a batch holds padding on any
            rank, every rank first gets a short version of it. On a rank with padding the short step is the
            real one, and on the others the whole one is. The caller must read the epoch to its end.
        ordered: Give each step its keys, and synchronize after each step, so that `fail` is heard at once.

    Attributes:
        length: The steps that every rank will take, or None if a rank cannot tell.
        repeats_an_earlier_rank: With `ordered`, whether this rank shares its shard with an earlier one.
    """

    def __init__(
        self,
        loader: Iterable[object],
        group: Group = None,
        limit: int | None = None,
        whole_batches: bool = False,
        ordered: bool = False,
    ) -> None:
        self._group, self._channel, self._limit, self._ordered = group, channel_for(group), limit, ordered
        self._whole_batches = whole_batches
        unwrapped = Loader(loader)
        inner, self.dataset = unwrapped.inner, unwrapped.dataset
        self._digests: set[bytes] = set()

        # The reader is made inside `share`, so that one rank's refusal reaches all of them.
        def open_loader() -> _LoaderReport:
            self._reader = make_reader(unwrapped, group, whole_batches, ordered, limit)
            return _LoaderReport(len(self._reader.plans), loader_names.saved_at_end(inner))

        reports = share(self._channel, "lockstep's loaders", open_loader)
        all_ranks_had_finished = all(report.saved_at_end for report in reports.values())
        if reports[own_rank()].saved_at_end and not all_ranks_had_finished:
            loader_names.stay_at_end(inner)  # it had only run out before the others
        self._reader.start(max(report.comparisons for report in reports.values()))
        self.repeats_an_earlier_rank = ordered and self._reader.repeats_an_earlier_rank()
        self._may_be_unsharded = self._channel is not None and self._reader.may_be_unsharded
        self._spare: list[object] = []
        firsts = share(self._channel, "lockstep's first batch", self._describe_first_step)
        self._has_steps = self._any_rank_continues([first.progress for first in firsts.values()])
        self.length = _longest(first.length for first in firsts.values()) if self._has_steps else 0
        _warn_of_drop_last([rank for rank, first in firsts.items() if first.drops])
        if self._has_steps:
            self._borrow_spare(firsts)

    @property
    def plan(self) -> Plan | None:
        """The plan of this rank's loader, unless that has no keys."""
        return next(iter(self._reader.plans), None)

    def fail(self, error: Exception) -> None:
        """Have every rank raise this error when they next synchronize."""
        self._reader.error = error

    def __iter__(self) -> Iterator[Step]:
        with contextlib.closing(self._reader):
            yield from self._take_steps()

    def _take_steps(self) -> Iterator[Step]:
        reader = self._reader
        # The ranks synchronize before the last step, since a loop may stop at the length. With whole batches
        # they do so only after it: each rank's own last step may hold a collective, even with uneven shards.
        last_promised = 0 if self._ordered else (self.length or 0) - (not self._whole_batches)
        # Under a limit, only the short steps make the length greater.
        most = None if self._limit is None else max(self._limit, self.length or 0)
        for taken in itertools.count(1) if self._has_steps and most != 0 else ():
            yield reader.current or self._make_filler()
            if taken == most:
                if self._whole_batches:
                    share(self._channel, "lockstep's next batch", self._describe_progress)
                return
            had_failed = reader.error is not None
            reader.advance()
            if taken >= last_promised:
                progress = share(self._channel, "lockstep's next batch", self._describe_progress)
                if not self._any_rank_continues(list(progress.values())):
                    return
            elif reader.error is not None and not had_failed:
                _defer(reader.error)

    def _make_filler(self) -> Step:
        return Step(samples.copy_batch(self._spare[0], self.dataset), real=False, is_past_the_end=True)

    def _describe_first_step(self) -> _FirstStep:
        reader, progress = self._reader, self._describe_progress()
        if self._channel is not None:
            spare = [reader.current.batch] if reader.current else reader.read_spare_batch()
            self._spare = [samples.copy_batch(batch, self.dataset) for batch in spare]
        complete = bool(reader.plans) and all(plan.coverage.complete for plan in reader.plans)
        drops = not complete and any(loader.drops_samples() for loader in reader.held)
        return _FirstStep(
            reader.count_steps(self._limit), bool(self._spare or reader.current), drops, progress
        )

    def _describe_progress(self) -> _Progress:
        if self._reader.error is not None:
            fail_next_sync(None)  # the ranks are synchronizing, so they get the error itself
            raise self._reader.error
        step = self._reader.current
        fields = samples.digest_fields(step.batch) if step and self._may_be_unsharded else None
        return _Progress(step is not None, samples.digest(b"".join(fields.values())) if fields else None)

    def _any_rank_continues(self, progress: list[_Progress]) -> bool:
        """Whether any rank has another batch. Refuses a stream of which all ranks read the same batches."""
        digest, step = progress[0].digest, self._reader.current
        self._may_be_unsharded &= all(other.digest == digest for other in progress)
        if self._may_be_unsharded and digest and step:
            self._digests.add(digest)
            if len(self._digests) > 1 or samples.has_unequal_numbers(step.batch):
                raise MismatchError(
                    "Nothing shards the data: every rank reads the same batches, so each sample would be "
                    f"counted {len(progress)} times. Give each rank its own part, as metricsync.ShardSampler "
                    "or split_dataset_by_node does. Under tensor parallelism, pass the data-parallel group "
                    "as group=."
                )
        return any(other.has_batch for other in progress)

    def _borrow_spare(self, firsts: dict[int, _FirstStep]) -> None:
        if borrowers := [rank for rank, first in firsts.items() if not first.has_spare]:
            lender = min(rank for rank, first in firsts.items() if first.progress.has_batch)
            try:
                lent = all_gather(self._spare if own_rank() == lender else [], self._group)
            except StateError as error:
                raise StateError(
                    f"The loader is empty on {name_ranks(borrowers)}, and rank {lender} could not lend a "
                    f"batch as a filler. Give every rank a batch, or change the batches' type. {error}"
                ) from None
            self._spare = self._spare or next(filter(None, lent))


def _defer(error: Exception) -> None:
    """Hold a loader's error back: the other ranks would hang in the model's collectives if this one left.

    It is raised on the last step, or by the next sync if that comes first, as after a `break`.
    """
    failure = f"The loader failed on rank {own_rank()} ({error!r})"
    fail_next_sync(
        f"{failure} under lockstep, so the rest of its samples were not counted. Fix the loader, reset the "
        "metrics, and evaluate again."
    )
    warnings.warn(
        f"{failure}. This rank takes filler batches from here on, and every rank raises the error on the "
        "last step or at the next sync.",
        stacklevel=3,
    )


def count_padding(loader: Iterable[object], group: Group = None, limit: int | None = None) -> int:
    """How many samples in all ranks' first `limit` batches are padding. Collective, and nothing advances.

    It is zero where that cannot be known: for a stream, or for a loader that `lockstep` would refuse.
    """
    channel, count = channel_for(group), 0
    try:
        plans = make_reader(Loader(loader), group).plans
    except MismatchError:
        plans = []
    for number in range(max(share(channel, "the loaders that may pad", lambda: len(plans)).values())):
        if number >= len(plans):
            compare(group)
            continue
        try:
            plans[number].preview()
        except (TypeError, MismatchError, StateError):
            return 0  # some rank's sampler cannot be copied, or does not end
        ends = plans[number].keys.ends[:limit]
        count += sum(
            int(own < ends.max(initial=0)) for own in plans[number].coverage.padding.get(own_rank(), ())
        )
    return sum(share(channel, "the loaders' padding", lambda: count).values())


def _longest(lengths: Iterable[int | None]) -> int | None:
    every = list(lengths)
    return None if None in every else max(filter(None, every), default=0)


def _warn_of_drop_last(ranks: list[int]) -> None:
    if ranks:
        warnings.warn(
            f"The loader drops samples on {name_ranks(ranks)}, so they are not counted. Set drop_last=False "
            "on the loader, on its sampler and on its data set.",
            stacklevel=3,
        )


def predict(
    function: Callable[[_Batch], object],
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
    _require_loader("predict", loader)
    member_index(channel_for(group), dst)
    check_pad_value(pad_value)
    output_device = CPU if device is None else torch.device(device)
    epoch = Epoch(loader, group, ordered=True)
    outputs = _Outputs(epoch, output_device, pad_value)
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


def _map_columns(function: Callable[[str, object], object], value: object, path: str = "output") -> object:
    """The output with each column (a tensor, an array or a list) replaced by `function(path, column)`.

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
        fields = [f".{name}" for name in getattr(value, "_fields", ())]
        names = fields or [f"[{index}]" for index in range(len(value))]
        parts: list[Any] = [_map_columns(function, part, path + name) for name, part in zip(names, value)]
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
        self._size = length_of(dataset)
        # A data set that is a mapping has an order of its own, which need not be that of its keys.
        self._offsets: dict[object, int] = (
            {plain_key(key): at for at, key in enumerate(dataset)} if isinstance(dataset, Mapping) else {}
        )
        self._structure: object = []  # an output with no rows
        self._forms: dict[str, _ColumnForm] = {}
        self._columns: dict[str, list[Any]] = {}  # by path, each batch's rows
        self._keys: MutableSequence[Any] = array("q")  # a list from the first key that is no integer

    def add(self, step: Step, output: object) -> None:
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

    def assemble(self, group: Group, dst: int | None) -> object:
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

    def _keep(self, path: str, column: Any, form: _ColumnForm) -> object:
        """A copy, because a function may write each batch's output into the same buffer."""

        def keep(value: object) -> object:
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
    ) -> object:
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


def _sortable(key: object) -> tuple[str, object]:
    """Keys of different types sort by their types."""
    if isinstance(key, tuple):
        return "tuple", tuple(map(_sortable, key))
    return ("number", key or 0) if key is None or isinstance(key, (int, float)) else (type(key).__name__, key)
