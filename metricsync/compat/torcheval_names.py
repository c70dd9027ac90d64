"""torcheval's private names, which its subclasses must use. Only the benchmark imports this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torcheval.metrics import Metric
from torcheval.metrics.toolkit import sync_and_compute_collection

_Base: Any = Metric


class _GivenStates(_Base):  # type: ignore[misc]
    def __init__(self, states: Any, ready: Callable[..., Any], combine: Callable[..., Any]) -> None:
        first = next(iter(states.values())).value
        super().__init__(device=first[0].device if isinstance(first, list) else first.device)
        self.rules = {name: state._replace(value=None) for name, state in states.items()}
        self.ready, self.combine = ready, combine
        for name, state in states.items():
            self._add_state(name, state.value)

    def update(self) -> None:
        """The states are given whole."""

    def _prepare_for_merge_state(self) -> None:
        for name, rule in self.rules.items():
            setattr(self, name, self.ready(rule._replace(value=getattr(self, name))))

    def merge_state(self, metrics: Any) -> Any:
        by_rank = [self, *metrics]
        for name, rule in self.rules.items():
            setattr(self, name, self.combine(rule.reduction, [getattr(metric, name) for metric in by_rank]))
        return self

    def compute(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.rules}


def sync_with_torcheval(workload: Any, *helpers: Callable[..., Any]) -> Callable[[], list[dict[str, object]]]:
    metrics: Any = {str(index): _GivenStates(states, *helpers) for index, states in enumerate(workload)}
    return lambda: list(sync_and_compute_collection(metrics).values())
