"""The ways in which a training loop can ask for its metrics, and a loop that is busy in Python."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score
from torchmetrics.wrappers import BootStrapper

import metricsync
from metricsync.tools.contenders import Array, Call, Contenders, Setup, Values, on_joined_columns

Batch = tuple[Tensor, Tensor, Tensor]  # ids, scores and labels
_SLICES, _RESAMPLES = 200, 100
STEPS = 50  # in one run of the busy loop
_WORK_IN_A_STEP = 100_000  # turns of a loop in Python, which take several milliseconds


def scalars(numbers: dict[str, Tensor], setup: Setup) -> Contenders:
    """Each call records the numbers, and gives their means over the ranks."""

    def all_reduce_each() -> Values:
        totals = {key: number.clone() for key, number in numbers.items()}
        for total in totals.values():
            dist.all_reduce(total)
        return {key: total / dist.get_world_size() for key, total in totals.items()}

    def all_reduce_once() -> Values:
        dist.all_reduce(totals := torch.stack(list(numbers.values())))
        return dict(zip(numbers, totals / dist.get_world_size()))

    found = _both_ways(lambda: metricsync.Scalars().to(setup.device), numbers)
    if setup.against == "peers":
        found |= {"an all-reduce for each": all_reduce_each, "one all-reduce": all_reduce_once}
    if setup.against != "nothing":
        means = {key: MeanMetric().to(setup.device) for key in numbers}
        found["stock"] = lambda: {key: _value_of(means[key], numbers[key]) for key in numbers}
    return found


def slices(keys: Tensor, scores: Tensor, labels: Tensor, setup: Setup) -> Contenders:
    """Each call takes in the batch, and gives the accuracy of each slice."""
    found = _both_ways(lambda: metricsync.ByKey(BinaryAccuracy()).to(setup.device), keys, scores, labels)
    if setup.against != "nothing":
        each = {key: BinaryAccuracy().to(setup.device) for key in keys.unique().tolist()}
        found["stock"] = lambda: {
            key: _value_of(metric, scores[keys == key], labels[keys == key]) for key, metric in each.items()
        }
    return found


def sliced_epoch(batches: list[Batch], setup: Setup) -> Contenders:
    """Each call takes in all the batches, and gives the accuracy of each of 200 slices.

    "no slices" is what one plain accuracy costs, which the others cannot beat.
    """
    sliced = metricsync.ByKey(BinaryAccuracy()).to(setup.device)
    plain = metricsync.wrap(BinaryAccuracy()).to(setup.device)
    found: Contenders = {
        "metricsync": lambda: _run_epoch(
            sliced, batches, lambda ids, *rows: sliced.update(ids % _SLICES, *rows)
        ),
        "no slices": lambda: _run_unchecked(plain, batches),
    }
    if setup.against != "nothing":
        each = {key: BinaryAccuracy().to(setup.device) for key in range(_SLICES)}

        def one_metric_for_each_slice() -> Values:
            for ids, scores, labels in batches:
                for key in (keys := ids % _SLICES).unique().tolist():
                    each[key].update(scores[rows := keys == key], labels[rows])
            return {key: _compute_and_reset(metric) for key, metric in each.items()}

        found["stock"] = one_metric_for_each_slice
    return found


def error_bars_epoch(batches: list[Batch], setup: Setup) -> Contenders:
    """Each call takes in all the batches, and works out the error bar of an F1 score.

    Only the scores are compared, since the error bars are equal only on average.
    """
    bars = metricsync.ErrorBars(BinaryF1Score()).to(setup.device)

    def jackknife() -> Values:
        estimate = _run_epoch(bars, batches, lambda ids, *rows: bars.update(*rows, ids=ids))
        estimate.interval()
        return {"f1": estimate.value}

    found: Contenders = {"metricsync": jackknife}
    if setup.against == "peers" and importlib.util.find_spec("scipy"):
        _, *columns = zip(*batches)
        found["scipy"] = functools.partial(on_joined_columns, columns, _bootstrap_with_scipy)
    if setup.against != "nothing":
        bootstrapper = BootStrapper(BinaryF1Score(), _RESAMPLES).to(setup.device)
        found["stock"] = lambda: _run_unchecked(bootstrapper, batches)
    return found


def _bootstrap_with_scipy(scores: Array, labels: Array) -> Values:
    def f1(predicted: Array, true: Array, axis: int = -1) -> Array:
        return np.asarray(2 * (predicted & true).sum(axis) / (predicted.sum(axis) + true.sum(axis)))

    columns = scores > 0.5, labels == 1
    bootstrap = importlib.import_module("scipy.stats").bootstrap
    bootstrap(columns, f1, paired=True, n_resamples=_RESAMPLES, batch=10, method="percentile")
    return {"f1": f1(*columns)}


def _run_epoch(metric: Metric, batches: list[Batch], update: Callable[..., None]) -> Any:
    for batch in batches:
        update(*batch)
    return _compute_and_reset(metric)


def _run_unchecked(metric: Metric, batches: list[Batch]) -> Values:
    """For a metric that takes no ids, and whose value is not the one that the others give."""
    _run_epoch(metric, batches, lambda ids, *rows: metric.update(*rows))
    return {}


def _both_ways(build: Callable[[], Metric], *batch: object) -> Contenders:
    blocking, background = build(), build()

    def in_background() -> Future[Values]:
        background.update(*batch)
        return metricsync.async_compute(background, reset=True)

    return {"blocking": functools.partial(_value_of, blocking, *batch), "async": in_background}


def _value_of(metric: Metric, *batch: object) -> Any:
    metric.update(*batch)
    return _compute_and_reset(metric)


def _compute_and_reset(metric: Metric) -> Any:
    value = metric.compute()
    metric.reset()
    return value


def reads(metrics: MetricCollection) -> Contenders:
    """Each call gives the values of metrics that have been fed."""
    return {"blocking": metrics.compute, "async": functools.partial(metricsync.async_compute, metrics)}


def busy_loops(ways: Contenders, every: int, setup: Setup) -> Contenders:
    """Each call is a run of steps that asks for the metrics every so often, and ends when all have come.

    A step holds the interpreter lock throughout, which is the worst case for a compute in the background.
    It ends with an all-reduce, so that the ranks keep pace as they do in training.
    """
    gradients = torch.zeros(1000, device=setup.device)

    def run(ask: Call) -> Values:
        answers = []
        for step in range(STEPS):
            if step % every == 0:
                answers.append(ask())
            sum(number % 7 for number in range(setup.scaled(_WORK_IN_A_STEP)))
            dist.all_reduce(gradients)
        return [answer.result() if isinstance(answer, Future) else answer for answer in answers][-1]

    asks: Contenders = {"blocking": ways["blocking"], "async": ways["async"], "no metrics": dict}
    return {name: functools.partial(run, ask) for name, ask in asks.items()}
