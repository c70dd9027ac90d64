"""What the tests' ranks have in common."""

import contextlib
import functools
import gc
import inspect
import logging
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchmetrics import Metric

import metricsync
from metricsync.comm.store import intervals

gc.freeze()  # what the imports have made; a search for look-alikes' keys then has little to go through

same = functools.partial(torch.testing.assert_close, equal_nan=True)
exactly = functools.partial(same, rtol=0, atol=0)
rank, world = dist.get_rank, dist.get_world_size


def ours(cls, *args, **kwargs):
    return cls(*args, dist_sync_fn=metricsync.dist_sync_fn, **kwargs)


def alone(cls, *args, **kwargs):
    """A stock metric that never syncs. Fed every rank's data, it gives the right value."""
    return cls(*args, distributed_available_fn=lambda: False, **kwargs)


def binary(seed, size):
    draws = torch.rand(2, size, generator=torch.Generator().manual_seed(seed))
    return draws[0], (draws[1] < draws[0]).long()


def feed(metric, reference, shards):
    """`shards[r]` lists rank r's batches."""
    for owner, batches in enumerate(shards):
        for batch in batches:
            reference.update(*batch)
            if owner == rank():
                metric.update(*batch)


def group_works():
    count = torch.ones(1)
    dist.all_reduce(count)
    assert count.item() == world()


def same_error(ranks, function, *args, words, silent=(), **options):
    """Every rank but the `silent` ones must return the same message, and it must hold the words."""
    messages = ranks.run(function, *args, **options)
    assert [index for index, message in enumerate(messages) if message is None] == list(silent), messages
    messages = [message for message in messages if message is not None]
    assert len(set(messages)) == 1, messages
    for word in words:
        assert word in messages[0]


def refusal(cls, function, *args, **kwargs):
    with pytest.raises(cls) as caught:
        function(*args, **kwargs)
    return str(caught.value)


@contextlib.contextmanager
def logged(level):
    lines, logger = [], logging.getLogger("metricsync")
    handler = logging.Handler(level)
    handler.emit = lambda record: record.levelno == level and lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def warned():
    """Collects the text of each warning."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught]


@contextlib.contextmanager
def short_waits(**seconds):
    """Decorates a function that runs on the ranks, so that they look for dead ranks ten times as often.

    The arguments replace further fields of `metricsync.comm.store.Intervals`.
    """
    short = {"tick": 0.02, "probe": 0.1, "collective_tick": 0.05, "reporter_poll": 0.05, "group_poll": 0.05}
    with mock.patch.multiple(intervals, **short | seconds):
        yield


def on_ranks(world=2, deadline=60, store="tcp"):
    """Make a test whose body runs on every rank. Its arguments come from `pytest.mark.parametrize`."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, **arguments):
            ranks.run(
                _run_body,
                body.__module__,
                body.__name__,
                arguments,
                world=world,
                deadline=deadline,
                store=store,
            )

        fixture = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([fixture, *inspect.signature(body).parameters.values()])
        return test

    return decorate


def _run_body(module, name, arguments):
    __import__(module)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The ``compute`` method")
        getattr(sys.modules[module], name).__wrapped__(**arguments)


class Holder(Metric):
    """One state, `value`. An update adds to a tensor state, and appends to a list state."""

    full_state_update = False

    def __init__(self, default, reduction, **kwargs):
        super().__init__(**kwargs)
        self.add_state("value", default, reduction)

    def update(self, item):
        if isinstance(self.value, list):
            self.value.append(item)
        else:
            self.value = self.value + item

    def compute(self):
        return self.value


def synced_value(metric):
    with metric.sync_context():
        return metric.value
