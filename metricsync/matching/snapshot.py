"""Tells whether a metric's state has changed since an earlier moment, without copying any tensor."""

from __future__ import annotations

import operator

from torch import Tensor

from metricsync.compat.torch_names import write_counts
from metricsync.tensors import same_numbers


class Snapshot:
    """A metric's state at one moment, held by reference.

    `counts` holds its updates and its resets. A reset leaves an idle state as it was, but ends its epoch.
    """

    def __init__(self, counts: tuple[int, int], values: list[object]) -> None:
        self._counts = counts
        # Lists are copied because `reset` clears them in place.
        self._values = [list(value) if isinstance(value, list) else value for value in values]
        self._tensors = [value for value in values if isinstance(value, Tensor) and not value.is_inference()]
        self._writes = write_counts(self._tensors)

    def matches(self, counts: tuple[int, int], values: list[object]) -> bool:
        is_unwritten = counts == self._counts and write_counts(self._tensors) == self._writes
        return is_unwritten and _unchanged(self._values, values)


def _unchanged(old: object, new: object) -> bool:
    if old is new:
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_unchanged, old, new)))
    # Indexing a MetricCollection replaces its members' states with copies, which is no change.
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return alike and same_numbers(old, new)
    return False
