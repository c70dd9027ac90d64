"""Merged results that wait for their metric to ask, and the check that its state has not moved on."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from metricsync.errors import OrderError
from metricsync.identity import Identity
from metricsync.memory import same_numbers
from metricsync.private.torch_names import write_count


class Snapshot:
    """A metric's state at one moment, held by reference.

    `counts` holds its updates and its resets. A reset leaves an idle state as it was, but ends its epoch.
    """

    def __init__(self, counts: tuple[int, int], values: list[Any]) -> None:
        self._counts = counts
        # Lists are copied because `reset` clears them in place.
        self._values = [list(value) if isinstance(value, list) else value for value in values]
        self._writes = [write_count(value) for value in values if isinstance(value, Tensor)]

    def matches(self, counts: tuple[int, int], values: list[Any]) -> bool:
        writes = [write_count(value) for value in self._values if isinstance(value, Tensor)]
        if counts != self._counts or writes != self._writes or len(values) != len(self._values):
            return False
        return all(map(_unchanged, self._values, values))


def _unchanged(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_unchanged, old, new)))
    # Indexing a MetricCollection replaces its members' states with copies, which is no change.
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return alike and same_numbers(old, new)
    return False


class Borrower(Protocol):
    identity: Identity

    def snapshot(self) -> Snapshot: ...

    def is_as_in(self, snapshot: Snapshot) -> bool: ...


class Loan(NamedTuple):
    result: Any
    snapshot: Snapshot


class Ledger:
    """The states that this rank has lent on one group, before asking for them itself."""

    def __init__(self) -> None:
        self._loans: dict[Borrower, Loan] = {}
        self._void: list[str] = []

    @property
    def is_clear(self) -> bool:
        return not (self._loans or self._void)

    def __contains__(self, member: Borrower) -> bool:
        return member in self._loans

    def lend(self, member: Borrower, result: Any) -> None:
        self._loans[member] = Loan(result, member.snapshot())

    def take(self, member: Borrower) -> Any:
        loan = self._loans.pop(member)
        if not member.is_as_in(loan.snapshot):
            self._void.append(member.identity.label)
            raise _void_loan(member.identity.label)
        return loan.result

    def supersede(self, members: Iterable[Borrower]) -> None:
        """Forget these metrics' loans: every rank has exchanged them again."""
        for member in members:
            self._loans.pop(member, None)

    def audit(self) -> None:
        """Raise while there is a void loan that the other ranks have not heard of."""
        for member, loan in list(self._loans.items()):
            if not member.is_as_in(loan.snapshot):
                del self._loans[member]
                self._void.append(member.identity.label)
        if self._void:
            raise _void_loan(self._void[0])

    def reported(self) -> None:
        self._void.clear()


def _void_loan(label: str) -> OrderError:
    return OrderError(
        f"{label} was updated or reset after another rank had computed it, so the value on that rank may "
        "lack data. Finish updating every metric before computing any, and compute each one on every rank."
    )
