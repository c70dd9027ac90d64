"""Runs metrics through `compute_in_shards`, and compares what happens with one process."""

import contextlib
import copy
import functools
import logging
import sys
import types
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from helpers import alone, logged, rank, same, world

from metricsync.comm import channel_for, make_tag
from metricsync.sharded import Peers, compute_in_shards, why_not_shardable
from metricsync.sharded.computing import compute_whole


def in_shards(*metrics, group=None, dst=None):
    assert [why_not_shardable(metric) for metric in metrics] == [None] * len(metrics)
    channel, label = channel_for(group), lambda: "the test's metrics"
    with channel.exchanging(label):
        channel.open(make_tag("test", label), b"")
        return compute_in_shards(Peers(channel, label, dst), metrics)


class Raised(NamedTuple):
    kind: type
    text: str


def observe(compute):
    """The value or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = compute()
        except Exception as error:
            result = Raised(type(error), str(error))
    return result, [(one.category, str(one.message)) for one in caught]


def fed(builders, shards):
    """This rank's metrics, which hold the same states as in a compute group, and one process's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metrics, references = [alone(build) for build in builders], [alone(build) for build in builders]
    for owner, batches in enumerate(shards):
        for batch in batches:
            references[0].update(*batch)
            if owner == rank():
                metrics[0].update(*batch)
    for first, *others in (metrics, references):
        for other in others:
            vars(other).update(first.metric_state)
    return metrics, references


def stock_compute(metric):
    return type(metric).compute(metric)


def check(builders, shards, gathered=False, compute_reference=stock_compute):
    """Assert one process's values, dtypes, warnings and errors, by the expected path. Returns the results.

    The ranks take turns to assert the same of a single shard.
    """
    metrics, references = fed(builders, shards)
    before = copy.deepcopy(metrics[0].metric_state)
    with logged(logging.DEBUG) as lines:
        outcomes = in_shards(*metrics)
    assert gathered is None or any("gathered after all" in line for line in lines) == gathered, lines
    same(metrics[0].metric_state, before, rtol=0, atol=0)

    results = []
    for number, (build, computed, reference) in enumerate(zip(builders, outcomes, references)):
        expected, expected_warnings = observe(functools.partial(compute_reference, reference))
        has_turn = number % world() == rank() and not why_not_shardable(reference)
        computes = [functools.partial(compute_whole, reference)] if has_turn else []
        for actual, warned in map(observe, [*computes, computed.replay]):
            assert warned == expected_warnings, build
            if isinstance(expected, Raised) or isinstance(actual, Raised):
                assert actual == expected, build
            else:
                same(actual, expected, rtol=0, atol=1e-5, msg=lambda text: f"{build}: {text}")  # noqa: B023
        results.append(actual)
    return results


def deal(rng, columns, sizes):
    """Cut columns into each rank's rows, and those into uneven batches."""
    shards = []
    for parts in zip(*(column.split(list(sizes)) for column in columns)):
        batch = int(torch.randint(len(parts[0]) // 3 + 1, len(parts[0]) + 2, (), generator=rng))
        shards.append(list(zip(*(part.split(batch) for part in parts))) if len(parts[0]) else [])
    return shards


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@contextlib.contextmanager
def box_precision():
    """MeanAveragePrecision without torchvision: boxes given as xywh need no conversion."""
    from torchmetrics.detection import mean_ap

    sys.modules.setdefault("torchvision.ops", types.SimpleNamespace(box_convert=lambda boxes, **_: boxes))
    flags = {name: True for name in vars(mean_ap) if name.startswith("_TORCHVISION")}
    with mock.patch.multiple(mean_ap, **flags):
        yield lambda **options: mean_ap.MeanAveragePrecision("xywh", **options)
