"""Loans: states that this rank has sent because another rank asked first.

The result is held until this rank asks too. If the state changes meanwhile, the other rank's value lacks that
change. The loan is then void, and every rank has to hear of it.
"""

from __future__ import annotations

import operator

from torch import Tensor

from metricsync.comm import Channel, Topic
from metricsync.compat.torch_names import write_counts
from metricsync.errors import OrderError, SyncError, SyncTimeoutError
from metricsync.matching.registry import TrackedMetric
from metricsync.matching.request import Result
from metricsync.tensors import same_numbers


class Snapshot:
    """Shows later whether a metric's states have changed, with no tensor copied."""

    def __init__(self, metric: TrackedMetric) -> None:
        # A reset leaves an idle state as it was, but ends its epoch.
        self._counts, values = (metric.updates, metric.history.resets), metric.values()
        # Lists are copied because `reset` clears them in place.
        self._values = [list(value) if isinstance(value, list) else value for value in values]
        self._tensors = [value for value in values if isinstance(value, Tensor) and not value.is_inference()]
        self._writes = write_counts(self._tensors)

    def matches(self, metric: TrackedMetric) -> bool:
        counts = metric.updates, metric.history.resets
        is_unwritten = counts == self._counts and write_counts(self._tensors) == self._writes
        return is_unwritten and _unchanged(self._values, metric.values())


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


class Loans:
    """This rank's open loans on one channel, which keeps them as `channel.state(Loans)`."""

    def __init__(self) -> None:
        self._held: dict[TrackedMetric, tuple[Result, Snapshot]] = {}
        self._void: list[str] = []  # labels of void loans that the other ranks have not heard of

    def __contains__(self, metric: TrackedMetric) -> bool:
        return metric in self._held

    def is_empty(self) -> bool:
        return not (self._held or self._void)

    def hold(self, metric: TrackedMetric, result: Result) -> None:
        """Keep the result of a metric that has been lent, until this rank asks for it."""
        self._held[metric] = result, Snapshot(metric)

    def take(self, metric: TrackedMetric) -> Result:
        result, snapshot = self._held.pop(metric)
        if not snapshot.matches(metric):
            self._void.append(metric.identity.label)
            raise _void_loan(metric.identity.label)
        return result

    def discard(self, metric: TrackedMetric) -> None:
        """Forget a loan that will not be asked for."""
        self._held.pop(metric, None)

    def raise_if_void(self) -> None:
        """Raises until `mark_reported` says that the other ranks know."""
        for metric, (_, snapshot) in list(self._held.items()):
            if not snapshot.matches(metric):
                del self._held[metric]
                self._void.append(metric.identity.label)
        if self._void:
            raise _void_loan(self._void[0])

    def mark_reported(self) -> None:
        self._void.clear()


def _void_loan(label: str) -> OrderError:
    return OrderError(
        f"{label} was updated or reset after another rank had computed it, so the value on that rank may "
        "lack data. Finish updating every metric before computing any, and compute each one on every rank."
    )


def report_void_loans(channel: Channel, topic: Topic) -> None:
    """Call this before opening an exchange. If a loan is void, it fails that exchange on every rank."""
    loans = channel.state(Loans)
    if loans.is_empty():
        return
    try:
        with channel.before_opening(topic):
            loans.raise_if_void()
    except SyncError as error:
        if not isinstance(error, SyncTimeoutError):
            loans.mark_reported()
        raise
