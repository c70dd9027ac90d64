"""The ranks that a check runs on, and the comparison with one process that most checks make."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close
from torchmetrics import Metric, MetricCollection

import metricsync
from metricsync import settings


class Skipped(Exception):
    """The check does not apply here, or the device cannot report what it measures. The text says which."""


@dataclasses.dataclass(frozen=True)
class Job:
    device: torch.device
    group: dist.ProcessGroup

    @property
    def rank(self) -> int:
        """This process's position in the group."""
        return self.group.rank()

    @property
    def world(self) -> int:
        return self.group.size()

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.group, rank)

    def scores_and_labels(self, rank: int, size: int) -> tuple[Tensor, Tensor]:
        """A rank's data, which any rank can draw."""
        draws = torch.rand(2, size, generator=torch.Generator().manual_seed(rank)).to(self.device)
        return draws[0], (draws[1] < draws[0]).long()

    def compare(self, classes: list[Callable[..., Metric]], size_of: Callable[[int], int]) -> None:
        """Give each rank `size_of(rank)` samples. The values and their devices must be one process's."""

        def build(**options: Any) -> MetricCollection:
            return MetricCollection([cls(**options) for cls in classes]).to(self.device)

        ours, alone = metricsync.wrap(build(process_group=self.group)), build(sync_on_compute=False)
        for rank in filter(size_of, range(self.world)):
            for metrics in (alone, ours) if rank == self.rank else (alone,):
                metrics.update(*self.scores_and_labels(rank, size_of(rank)))
        assert_close(ours.compute(), alone.compute())


def expect(condition: object, complaint: str) -> None:
    """Unlike `assert`, this also works under `python -O`."""
    if not condition:
        raise AssertionError(complaint)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[None]:
    before = {name: getattr(settings.current, name) for name in changes}
    metricsync.configure(**changes)
    try:
        yield
    finally:
        metricsync.configure(**before)
