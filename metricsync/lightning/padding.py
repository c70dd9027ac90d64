"""`drop_padding=True`: feeds Lightning's evaluation loop through `lockstep`, and undoes filler steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torchmetrics import Metric

from metricsync.compat.lightning_names import Results
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.data import Lockstep
from metricsync.lightning.discovery import holders_of
from metricsync.search import find_metrics


class LoaderInLockstep:
    """Yields bare batches, as Lightning expects, and notes which are fillers. Lightning may read ahead."""

    def __init__(self, steps: Lockstep[Any]) -> None:
        self._steps = steps
        self.fillers: set[int] = set()
        # Lightning sets the epoch on these.
        self.sampler = getattr(steps.loader, "sampler", None)
        self.batch_sampler = getattr(steps.loader, "batch_sampler", None)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        for index, (batch, real) in enumerate(self._steps):
            if not real:
                self.fillers.add(index)
            yield batch


@contextlib.contextmanager
def uncounted(trainer: Any) -> Iterator[None]:
    """What the block adds to any metric, or to any value logged for the epoch, is taken out again."""
    known = _metrics_of(trainer)
    with tm_state.updates_undone(list(known.values())), Results(trainer).totals_undone():
        yield
    for key, metric in _metrics_of(trainer).items():
        if key not in known:  # it was made on demand, so it holds nothing but the filler
            tm_state.replace_state(metric, {}, {}, 0)


def _metrics_of(trainer: Any) -> dict[int, Metric]:
    found = find_metrics(holders_of(trainer))
    return {id(module): module for _, module, _ in found if isinstance(module, Metric)}
