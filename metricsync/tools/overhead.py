"""Time update and forward, which do not sync, with and without metricsync."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import MaxMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

import metricsync


def run() -> int:
    torch.set_num_threads(1)
    scores, labels = torch.rand(32), torch.randint(2, (32,))
    cases: dict[str, tuple[Callable[[], Any], tuple[Any, ...]]] = {
        "SumMetric": (SumMetric, (scores,)),
        "MaxMetric": (MaxMetric, (scores,)),
        "BinaryAccuracy": (BinaryAccuracy, (scores, labels)),
        "MetricCollection": (lambda: MetricCollection([BinaryAccuracy(), BinaryF1Score()]), (scores, labels)),
    }
    print("microseconds per call on 32 samples: the median of 101 alternating turns of 50 calls")
    for name, (build, batch) in cases.items():
        for method in ("update", "forward"):
            calls = [getattr(metric, method) for metric in (build(), metricsync.wrap(build()))]
            turns = [[_microseconds(call, batch) for call in calls] for _ in range(101)]
            stock, ours = (statistics.median(column) for column in zip(*turns))
            ratio = statistics.median(second / first for first, second in turns)
            print(f"{name:18}{method:9}stock {stock:7.1f}  metricsync {ours:7.1f}  {ratio - 1:+.1%}")
    return 0


def _microseconds(call: Callable[..., Any], batch: tuple[Any, ...]) -> float:
    return timeit.timeit(lambda: call(*batch), number=50) / 50 * 1e6
