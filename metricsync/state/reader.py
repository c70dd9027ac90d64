"""Reads the states of one live metric."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat import torchmetrics_names as tm
from metricsync.state import syncable
from metricsync.state.corrections import correction_for
from metricsync.state.syncable import SyncableState
from metricsync.tensors import CPU, same_numbers


class StateReader:
    """A metric's states in the order of their names. It follows any later call of `add_state`.

    It leaves out the states named in `local`, which stay on their rank. None means that the user has not
    said.
    """

    def __init__(self, metric: Metric) -> None:
        self.correction = correction_for(type(metric))
        self.local: tuple[str, ...] | None = None
        self._metric = metric
        self._declared: dict[str, object] = {}
        self._states: list[SyncableState] = []
        self._layout = ""

    def keep_local(self, names: tuple[str, ...] | None) -> None:
        self.local, self._declared = names, {}

    @property
    def states(self) -> list[SyncableState]:
        if tm.declared(self._metric) != self._declared:
            self._declared = dict(tm.declared(self._metric))
            self._states = [
                s
                for name, s in sorted(syncable.states(self._metric).items())
                if name not in (self.local or ())
            ]
            self._layout = ", ".join(
                f"{state.name} ({'a function' if callable(state.reduction) else state.reduction})"
                for state in self._states
            )
        return self._states

    @property
    def layout(self) -> str:
        """The states' names and reductions as text, which ranks compare."""
        return self._layout if self.states else ""

    def values(self) -> list[Any]:
        metric = self._metric
        return [getattr(metric, state.name) for state in self.states]

    def device_of(self, value: object) -> torch.device:
        """Where the merged form of this value belongs."""
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, Tensor):
            return first.device
        return CPU if self._metric.compute_on_cpu else self._metric.device

    def is_idle(self) -> bool:
        """Whether the metric has no data. `load_state_dict` brings data without counting an update."""
        if self._metric.update_count:
            return False
        defaults = tm.defaults(self._metric)
        return all(_is_default(value, defaults.get(s.name)) for s, value in zip(self.states, self.values()))


def _is_default(value: object, default: object) -> bool:
    if not isinstance(value, Tensor):
        return not value
    if not isinstance(default, Tensor) or value.shape != default.shape:
        return False
    return same_numbers(value, default.to(value.device))
