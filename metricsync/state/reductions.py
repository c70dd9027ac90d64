"""One class for each way in which several ranks' values of a state become one.

>>> total = reduction_for("sum")
>>> total.combine([torch.tensor(1), torch.tensor(2)])
tensor(3)

A sync calls `encode` on each rank's value, `find_conflict` on their metadata, and `merge` on what arrives.
A checkpoint that resumes on fewer ranks calls `fold`. For tensors both end in `combine`, which is the
arithmetic. Lists are joined in rank order instead. If all ranks' metadata is equal, a sync needs no
`find_conflict`, and small states that have an `elementwise` are reduced with that in place of `merge`.

To add a kind of state, subclass `Reduction` in a file of its own, and give `add_state` an instance of it as
`dist_reduce_fx`. Syncs, checkpoints and `ByKey` then use it through its methods. Other files change only if
it has items of a new class, or needs its own way to travel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsync.compat.torch_names import finished
from metricsync.errors import MismatchError, by_rank
from metricsync.state import compact
from metricsync.state.compact import CompactTensor, Form, JoinedList, Received
from metricsync.tensors import add_in_order, allocate, common_dtype, describe_tensor, result_dtype
from metricsync.wire import Unsendable, copy_value, require_dense

_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


class RankValue(NamedTuple):
    """One rank's value of one state. A rank is idle if it has seen no data."""

    rank: int
    value: Received
    idle: bool = False
    updates: int = 1  # the true count only for a reduction that `needs_updates`


class Reduction:
    """A subclass sets `name`. What else it defines depends on the state:

    - For a tensor of fixed shape, `combine`, as `Max` does. If the result cannot be updated or combined
      again, also `can_fold`, as `Stack` does.
    - For a tensor whose shape may differ by rank, also `_remedy_for_shapes`, as `Cat` does.
    - For a list, nothing: it keeps every rank's items, and the metric's `compute` merges them, as in
      `keyed.py`. An item is a tensor, plain data, or a named tuple that `wire.record` has registered.

    The methods that start with an underscore are there for subclasses to override.
    """

    name: str  # as ranks compare it, and as checkpoints store it
    needs_updates: ClassVar[bool] = False  # whether the parts given to `merge` carry their counts of updates
    is_keyed: ClassVar[bool] = False  # whether `encode` gives `Keyed` blocks, whose keys travel only once
    loads_on_cpu: ClassVar[bool] = False  # whether a checkpoint's value stays there, wherever the metric is
    # `exchange/fused.py` uses this in place of `combine`, so set it to None if you override that method.
    elementwise: np.ufunc | None = None

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Any:
        """A new value from tensors of one dtype. A fold says in `updates` how many batches each saw."""
        raise NotImplementedError

    def __call__(self, stack: Tensor) -> Any:
        """torchmetrics calls a `dist_reduce_fx` with the values stacked."""
        return self.combine(stack.unbind())

    def encode(self, value: Any) -> Form:
        """The form in which this rank's value travels."""
        if isinstance(value, (list, tuple)):
            return compact.bundle(list(value))
        if not isinstance(value, Tensor):
            raise Unsendable(
                f"a value of type {type(value).__qualname__}. Keep a state as a tensor or as a list."
            )
        require_dense(value := finished(value))
        return self._encode_tensor(value)

    def stored_form(self, value: Any) -> Any:
        """What a checkpoint keeps of this value, as does `ByKey` of a list. It must be a valid state."""
        return value

    def gathers_plain_items(self, form: object) -> bool:
        """Whether this form has Python items that stock would not gather, and that a class therefore may."""
        return holds_plain_items(form)

    def find_conflict(self, parts: Sequence[RankValue]) -> str | None:
        """Why the parts cannot be merged, if they cannot. It sees their shapes and dtypes alone."""
        parts = _with_data(parts)
        tensors = _tensors_of(parts)
        if not tensors:
            return None
        if len(tensors) < len(parts):
            remedy: str | None = "Keep it as tensors on every rank, or as a list on every rank."
        elif not _have_a_common_dtype(tensors):
            remedy = "These dtypes have no common type. Use one dtype on every rank."
        else:
            remedy = self._remedy_for_shapes([tensor.shape for tensor in tensors])
        return remedy and f"{by_rank((part.rank, _describe(part.value)) for part in parts)}\n{remedy}"

    def merge(self, parts: Sequence[RankValue], device: torch.device) -> object:
        """The value for `compute`, on this device. It shares storage with no part."""
        if tensors := _tensors_of(_with_data(parts)):
            return self._merge_tensors(parts, common_dtype(tensor.dtype for tensor in tensors), device)
        items: list[object] = []
        for _, value, _, _ in _with_data(parts):
            items += value.split(device) if isinstance(value, JoinedList) else copy_value(value, device)
        return self._merge_items(items) if items else items

    def can_fold(self, values: Sequence[object]) -> bool:
        """Whether folding some of these values now, and merging later, equals merging them at once.

        For an approximate state, nearly equal is enough. If this is False, a checkpoint cannot resume on
        fewer ranks, unless the metric has a `merge_state` of its own.
        """
        return True

    def fold(self, values: Sequence[Any], updates: Sequence[int]) -> Any:
        """The state of one rank that had seen all the data. Unlike a merged one, it can be updated."""
        if not all(isinstance(value, Tensor) for value in values):
            return [item for value in values for item in ([value] if isinstance(value, Tensor) else value)]
        dtype = common_dtype(value.dtype for value in values)
        return self.combine([value.to(dtype) for value in values], updates)

    def _encode_tensor(self, tensor: Tensor) -> Form:
        return compact.shrink(tensor, may_omit_zeros=False)

    def _remedy_for_shapes(self, shapes: list[tuple[int, ...]]) -> str | None:
        """None if tensors of these shapes can be merged, or else the advice for the error message."""
        if len(set(shapes)) > 1:
            return "Build the metric with the same arguments on every rank, and feed it like inputs."
        return None

    def _merge_tensors(self, parts: Sequence[RankValue], dtype: torch.dtype, device: torch.device) -> object:
        return self.combine([tensor.dense(dtype, device) for tensor in _tensors_of(_with_data(parts))])

    def _merge_items(self, items: list[object]) -> object:
        """The state for `compute`, from all ranks' items. `merge` calls this, and `fold` does not."""
        return items


class Sum(Reduction):
    """`start` is the state's default, unless that is zero. Every rank's value has it, and it counts once."""

    name = "sum"
    SLICED_ELEMENTS = 2**18  # a float sum of this size is added in slices, and not gathered

    def __init__(self, start: Tensor | None = None) -> None:
        self._start = start
        self.elementwise = np.add if start is None else None

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Tensor:
        dtype = tensors[0].dtype
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        total = torch.stack(list(tensors)).sum(0) if is_exact else add_in_order(tensors)
        return self.finish(total, len(tensors), dtype)

    def finish(self, total: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        """The state, from the plain sum of so many values of this dtype."""
        start = self._start
        # A state whose shape does not come from its default's has been replaced, and has lost the default.
        if start is not None and count > 1 and _broadcasts_to(start.shape, total.shape):
            total = total - (count - 1) * start.to(total.device, total.dtype)
        # Integers are added in int64. One process would keep the state's dtype, so do that if it fits.
        if dtype in _SHORT_INTEGERS and torch.equal((short := total.to(dtype)).long(), total):
            return short
        return total

    def _encode_tensor(self, tensor: Tensor) -> Form:
        if tensor.is_floating_point() and tensor.numel() >= self.SLICED_ELEMENTS:
            return compact.Shape(tensor.dtype, tuple(tensor.shape))
        return compact.shrink(tensor, may_omit_zeros=True)

    def _merge_tensors(self, parts: Sequence[RankValue], dtype: torch.dtype, device: torch.device) -> object:
        tensors = _tensors_of(_with_data(parts))
        if dtype in (*_SHORT_INTEGERS, torch.int64) and torch.Size(tensors[0].shape).numel() >= compact.LARGE:
            return self.finish(compact.add_up(tensors, torch.int64, device), len(tensors), dtype)
        return super()._merge_tensors(parts, dtype, device)


class Min(Reduction):
    name = "min"
    elementwise = np.minimum

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Tensor:
        return torch.stack(list(tensors)).min(0).values


class Max(Reduction):
    name = "max"
    elementwise = np.maximum

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Tensor:
        return torch.stack(list(tensors)).max(0).values


class Mean(Reduction):
    """The mean over the batches, as torchmetrics' `forward` keeps it. Equal values stay as they are.

    A fold weights by the counts of updates, because a saved checkpoint has to open. A sync refuses unequal
    counts, also where an uneven fold has made them so.
    """

    name = "mean"
    needs_updates = True

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Tensor:
        stack = torch.stack(list(tensors))
        agree = (stack == stack[0]).all()
        if not (stack.is_floating_point() or stack.is_complex()):
            if agree:
                return stack[0].clone()
            stack = stack.to(result_dtype())
        if updates is None or len(set(updates)) == 1:
            mean = stack.mean(0)
        else:
            mean = add_in_order([row * (count / sum(updates)) for row, count in zip(stack, updates)])
        # `where`, because reading `agree` would stall an accelerator.
        return mean if stack.requires_grad else torch.where(agree, stack[0], mean)

    def _merge_tensors(self, parts: Sequence[RankValue], dtype: torch.dtype, device: torch.device) -> object:
        parts = _with_data(parts)
        tensors = [tensor.dense(dtype, device) for tensor in _tensors_of(parts)]
        # A running mean would need the counts as weights, and a total that is declared 'mean' would not.
        if len({part.updates for part in parts}) > 1 and not all(map(tensors[0].equal, tensors)):
            facts = by_rank((part.rank, f"{part.updates} updates") for part in parts)
            raise MismatchError(
                f"is a mean of the ranks' means, and the ranks saw different numbers of batches:\n{facts}\n"
                "Keep a sum and a count instead, each with dist_reduce_fx='sum'."
            )
        return self.combine(tensors)


class Cat(Reduction):
    name = "cat"

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Tensor:
        return compact.join([tensor if tensor.ndim else tensor.unsqueeze(0) for tensor in tensors])

    def encode(self, value: object) -> Form:
        if isinstance(value, (list, tuple)) and value and all(isinstance(item, Tensor) for item in value):
            value = self._join_own(value) if len(value) > 1 or not value[0].ndim else value[0]
        return super().encode(value)

    def _join_own(self, pieces: Sequence[Tensor]) -> Tensor:
        try:
            return self.combine(pieces)
        except RuntimeError:
            for piece in pieces:
                require_dense(piece)
            shapes = list({piece.shape[1:]: tuple(piece.shape) for piece in pieces}.values())
            if len(shapes) < 2:
                raise
            raise Unsendable(
                f"pieces of shapes {shapes[0]} and {shapes[1]}, which cannot be joined along dim 0. Pad "
                "them, or declare the state with dist_reduce_fx=None to keep them apart."
            ) from None

    def _remedy_for_shapes(self, shapes: list[tuple[int, ...]]) -> str | None:
        if len({shape[1:] for shape in shapes if shape != (0,)}) > 1:
            return (
                "A 'cat' state may differ in its first dimension only. Pad the others, or declare it with "
                "dist_reduce_fx=None to keep the pieces apart."
            )
        return None

    def _merge_tensors(self, parts: Sequence[RankValue], dtype: torch.dtype, device: torch.device) -> object:
        tensors = _tensors_of(_with_data(parts))
        tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
        if any(tensor.values.requires_grad for tensor in tensors):
            return self.combine([tensor.dense(dtype, device) for tensor in tensors])
        lengths = [tensor.shape[0] if tensor.shape else 1 for tensor in tensors]
        joined = allocate((sum(lengths), *tensors[0].shape[1:]), dtype, device)
        for tensor, rows in zip(tensors, joined.split(lengths)):
            rows.copy_(tensor.values)  # this widens a narrowed part as it goes
        return joined


class Stack(Reduction):
    """No reduction: `compute` gets one row for each rank."""

    name = "none"

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Any:
        return torch.stack(list(tensors))

    def can_fold(self, values: Sequence[object]) -> bool:
        return not all(isinstance(value, Tensor) for value in values)

    def _merge_tensors(self, parts: Sequence[RankValue], dtype: torch.dtype, device: torch.device) -> object:
        # Row r is rank r, as in stock, wherever an idle rank's default fits.
        shape = _tensors_of(_with_data(parts))[0].shape
        return self.combine([one.dense(dtype, device) for one in _tensors_of(parts) if one.shape == shape])


class Custom(Stack):
    """The user's own function, which gets the stack, or the list of all items."""

    name = "custom"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def combine(self, tensors: Sequence[Tensor], updates: Sequence[int] | None = None) -> Any:
        return self._function(super().combine(tensors))

    def can_fold(self, values: Sequence[Any]) -> bool:
        if super().can_fold(values):
            return True
        first = self.combine(values[:2])
        if not isinstance(first, Tensor) or first.shape != values[0].shape:
            return False
        in_stages, at_once = self.combine([first, *values[2:]]), self.combine(values)
        return torch.allclose(in_stages, at_once, rtol=1e-4, equal_nan=True)

    def _merge_items(self, items: list[object]) -> object:
        return self._function(items)


_BY_NAME = {one.name: one for one in (Sum(), Min(), Max(), Mean(), Cat(), Stack())}


def reduction_for(rule: str | Callable[[Any], Any] | None) -> Reduction:
    """The reduction for what `add_state` takes as `dist_reduce_fx`."""
    if isinstance(rule, Reduction):
        return rule
    return Custom(rule) if callable(rule) else _BY_NAME[rule or "none"]


def holds_plain_items(value: object) -> bool:
    """Whether this is a list with items other than tensors, which stock torchmetrics leaves on their rank."""
    return isinstance(value, list) and not all(isinstance(item, Tensor) for item in value)


def _with_data(parts: Sequence[RankValue]) -> list[RankValue]:
    return [part for part in parts if not (part.idle or (isinstance(part.value, list) and not part.value))]


def _tensors_of(parts: Sequence[RankValue]) -> list[CompactTensor]:
    return [part.value for part in parts if isinstance(part.value, CompactTensor)]


def _describe(value: Received) -> str:
    return describe_tensor(value.shape, value.dtype) if isinstance(value, CompactTensor) else "a list"


def _have_a_common_dtype(tensors: list[CompactTensor]) -> bool:
    try:
        common_dtype(tensor.dtype for tensor in tensors)
    except RuntimeError:
        return False
    return True


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(target)))
