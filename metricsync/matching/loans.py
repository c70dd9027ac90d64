"""Loans: states that this rank has sent because another rank asked first.

The merged result is held until this rank asks too. If the state changes meanwhile, the other rank's value
lacks that change. The loan is then void, and every rank has to hear of it.
"""

from __future__ import annotations

import weakref

from metricsync.comm import Channel, Topic
from metricsync.errors import OrderError, SyncError, SyncTimeoutError
from metricsync.matching.tracked import HeldResult, SyncResult, TrackedMetric


class Loans:
    """This rank's open loans on one process group."""

    def __init__(self) -> None:
        self._held: dict[TrackedMetric, HeldResult] = {}
        self._void: list[str] = []  # labels of void loans that the other ranks have not heard of

    def __contains__(self, metric: TrackedMetric) -> bool:
        return metric in self._held

    def is_empty(self) -> bool:
        return not (self._held or self._void)

    def hold(self, metric: TrackedMetric, result: SyncResult) -> None:
        """Keep the result of a metric that has been lent, until this rank asks for it."""
        self._held[metric] = metric.hold(result)

    def take(self, metric: TrackedMetric) -> SyncResult:
        held = self._held.pop(metric)
        if not metric.is_valid(held):
            self._void.append(metric.identity.label)
            raise _void_loan(metric.identity.label)
        return held.result

    def discard(self, metric: TrackedMetric) -> None:
        """Forget a loan, because every rank has exchanged its metric again."""
        self._held.pop(metric, None)

    def raise_if_void(self) -> None:
        """Raises until `mark_reported` says that the other ranks know."""
        for metric, held in list(self._held.items()):
            if not metric.is_valid(held):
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


_loans: weakref.WeakKeyDictionary[Channel, Loans] = weakref.WeakKeyDictionary()


def loans_on(channel: Channel) -> Loans:
    return _loans.get(channel) or _loans.setdefault(channel, Loans())


def report_void_loans(channel: Channel, topic: Topic) -> None:
    """Call this before opening an exchange. If a loan is void, it fails that exchange on every rank."""
    loans = loans_on(channel)
    if loans.is_empty():
        return
    try:
        with channel.before_opening(topic):
            loans.raise_if_void()
    except SyncError as error:
        if not isinstance(error, SyncTimeoutError):
            loans.mark_reported()
        raise
