"""A metric's side of an exchange: what it offers, when it may be lent, and how it takes a result."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync import inexact, offer, registry
from metricsync.channel import Channel, channel_for
from metricsync.corrections import correction_for
from metricsync.epochs import Epochs
from metricsync.exchange import fetch, unsendable
from metricsync.identity import Identity
from metricsync.loans import Loan, Snapshot
from metricsync.memory import CPU, same_numbers
from metricsync.offer import Offer, Result
from metricsync.plan import Answer, Purpose
from metricsync.private import torchmetrics_names as tm
from metricsync.repeats import traits_of
from metricsync.state import SyncableState
from metricsync.tally import Totals
from metricsync.wire import Unsendable, own_copy

# How a metric sits in its parent. These values are stored in pickles.
FREE = ""
NESTED = "nested"  # in a Metric that may fill it during its own compute
WINDOWED = "windowed"  # in Running, which does


class Participant:
    identity: Identity

    def __init__(self, metric: Metric, nesting: str) -> None:
        self.metric = metric
        self.nesting = nesting
        self.window: weakref.ref[Any] | None = None  # the Running parent, where it is known
        self.collection: weakref.ref[Any] | None = None  # likewise
        self.prefetched: Loan | None = None
        self.epochs = Epochs()
        self.names: list[str] = []  # of `states`, when those were last read
        cls = type(metric)
        self.overrides_sync = cls.sync is not Metric.sync or tm.has_own_sync_dist(cls)
        self.syncs_in_compute = tm.syncs_in_compute(cls)
        self._correction = correction_for(cls)
        self._declared: dict[str, Any] = {}
        self._states: Sequence[SyncableState] = ()
        self._layout = ""
        self._has_mean = False
        self._meeting = False
        self._warned: set[str] = set()

    @property
    def states(self) -> Sequence[SyncableState]:
        if self._meeting:
            return ()
        if tm.declared(self.metric) != self._declared:
            self._declared = dict(tm.declared(self.metric))
            self._states = [state for _, state in sorted(registry.states(self.metric).items())]
            self.names = sorted(self._declared)
            self._layout = offer.describe_layout(self._states)
            self._has_mean = any(state.reduction == "mean" for state in self._states)
        return self._states

    @property
    def layout(self) -> str:
        return self._layout if self.states else ""

    @property
    def updates(self) -> int:
        return self.metric.update_count if tm.is_built(self.metric) else 0

    @property
    def used(self) -> bool:
        return self.updates > 0 or self.epochs.updates_at_exchange is not None

    @property
    def pending(self) -> bool:
        return self.epochs.has_news(self.updates)

    @property
    def will_ask(self) -> bool:
        """Whether its next `compute` without a cached value would ask for exactly the state it has now."""
        metric = self.metric
        plain = self.syncs_in_compute and not self.overrides_sync and tm.compute_would_sync(metric)
        return plain and bool(self.states) and metric.distributed_available_fn() and not tm.in_forward(metric)

    def readiness(self, channel: Channel) -> Answer:
        if not (self.will_ask and channel.serves(self.metric.process_group)):
            return Answer.BUSY
        if self.collection and (collection := self.collection()) is not None:
            tm.follow_leader(self.metric, collection)
        if self.epochs.has_just_failed(self.updates):  # the program may never ask for it again
            return Answer.BUSY
        if self.nesting and not self.updates:
            return Answer.UNFINISHED
        return Answer.CACHED if tm.has_cached_value(self.metric) else Answer.READY

    def snapshot(self) -> Snapshot:
        return Snapshot((self.metric.update_count, self.epochs.resets), self._values())

    def is_as_in(self, snapshot: Snapshot) -> bool:
        return snapshot.matches((self.metric.update_count, self.epochs.resets), self._values())

    def offer(self, encoded: dict[Any, Any]) -> Offer:
        metric, states, forms = self.metric, self.states, []
        for state in states:
            value = getattr(metric, state.name)
            key = id(value), id(state.kind), state.reduction == "sum"
            if key not in encoded:
                try:
                    encoded[key] = state.encode(value)
                except Unsendable as error:
                    raise unsendable(self.identity.label, state.name, error) from None
            forms.append(encoded[key])
        updates = metric.update_count
        flags = self._era() | (offer.IDLE if not updates and self._at_defaults() else 0)
        names = self._correction.carried
        carried = {name: getattr(metric, name, None) for name in names} if names else None
        # Counts differ between ranks, and manifests that are identical merge faster.
        counted = self._has_mean or self.nesting == WINDOWED
        return Offer(self._layout if states else "", flags, updates if counted else None, carried, forms)

    def signature(self, tensors: list[Tensor]) -> Any:
        metric = self.metric
        if not (self.states and metric.update_count) or self.nesting == WINDOWED:
            return None
        values: list[Any] = list(map(vars(metric).get, self.names))
        try:
            traits = tuple(map(traits_of, values))
        except (AttributeError, RuntimeError):  # a list, or a nested tensor
            return None
        tensors += values
        return self.identity.key, self._layout, self._era(), traits

    def _era(self) -> int:
        if tm.in_forward(self.metric):
            return 0
        if self.nesting:  # a parent resets its child as often as it likes, so the count means nothing
            return self.epochs.flags & (offer.HOLDS_OLD_DATA | offer.WAS_RESET)
        return self.epochs.flags

    def note_exchange(self, idle: bool) -> None:
        if not self._meeting:
            self.epochs.note_exchange(self.metric.update_count, idle)

    def note_failure(self, everywhere: bool) -> None:
        self.epochs.note_failure(self.updates, everywhere)

    def merged(self, group: Any) -> dict[str, Any]:
        """The values that the metric holds while synced."""
        if not self.states:
            return {}
        channel = channel_for(group)
        if channel is None:
            return self._alone()
        loan = self.prefetched
        if loan is not None and group is self.metric.process_group and self.is_as_in(loan.snapshot):
            return self._merge(loan.result)
        return self._merge(self._fetch(channel))

    def meet(self, group: Any) -> None:
        """Make sure that every rank has come for this metric, and exchange nothing."""
        if channel := channel_for(group):
            self._meeting = True
            try:
                self._fetch(channel)
            finally:
                self._meeting = False

    def _fetch(self, channel: Channel) -> Result | Totals:
        purpose = Purpose.STEP if tm.in_forward(self.metric) else Purpose.TOTAL
        return fetch(channel, [self], purpose)[0]

    def _alone(self) -> dict[str, Any]:
        try:
            forms = [state.encode(value) for state, value in zip(self.states, self._values())]
        except Unsendable:  # nothing has to be sent, so it may stay as it is
            return {state.name: own_copy(value, None) for state, value in zip(self.states, self._values())}
        return self._merge(Result(self.states, Offer("", 0, None, None, forms)))

    def _merge(self, result: Result | Totals) -> dict[str, Any]:
        metric, correction = self.metric, self._correction
        if isinstance(result, Totals):
            totals = result.merge()
            for name, total in totals.items():
                if not (local := getattr(metric, name)).is_cpu:
                    totals[name] = total.to(local.device)
            return totals
        merged = result.merge([self._home(value) for value in self._values()], metric.dtype)
        if correction.pool:
            merged.update(correction.pool(merged))
        for name in correction.carried:
            given = (own.carried[name] for own in result.offers if own.carried)
            if (value := next((value for value in given if value is not None), None)) is not None:
                merged[name] = own_copy(value, metric.device)
        if self._has_mean or self.nesting == WINDOWED or correction.inexact_if:
            self._warn_if_inexact(result)
        return merged

    def _warn_if_inexact(self, result: Result) -> None:
        if len(result.offers) < 2:
            return
        window = getattr(self.window and self.window(), "window", 0) if self.nesting == WINDOWED else None
        reasons = list(inexact.reasons(result, window))
        if self._correction.inexact_if and getattr(self.metric, self._correction.inexact_if, None):
            reasons.append(self._correction.reason)
        for reason in reasons:
            if reason not in self._warned:
                self._warned.add(reason)
                text = f"{self.identity.label} may differ from its value in one process: {reason}."
                warnings.warn(text, stacklevel=2)

    def _values(self) -> list[Any]:
        metric = self.metric
        return [getattr(metric, state.name) for state in self.states]

    def _home(self, value: Any) -> torch.device:
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, Tensor):
            return first.device
        return CPU if self.metric.compute_on_cpu else self.metric.device

    def _at_defaults(self) -> bool:
        """`load_state_dict` and `merge_state` bring data without counting an update."""
        defaults = tm.defaults(self.metric)
        for state, value in zip(self.states, self._values()):
            default = defaults.get(state.name)
            if isinstance(value, Tensor):
                if not isinstance(default, Tensor) or value.shape != default.shape:
                    return False
                if not same_numbers(value, default.to(value.device)):
                    return False
            elif value:
                return False
        return True
