"""`uncounted`: a step that a rank takes only to keep up with the others, and that no bound metric counts."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from metricsync.adapter.bound import BoundMetric, InstanceMethod, live_bound_metrics
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.python_names import Patches
from metricsync.search import metrics_in


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # Not class attributes, which torch.compile in torch 2.4 would read in place of the thread's own.
        self.undo: Patches | None = None  # while the thread is in a filler step
        self.counts_local = False
        self.is_on_copies = False  # a `forward` is running, whose changes will be dropped


_step = _ThreadState()


@contextlib.contextmanager
def uncounted(enabled: bool = True, *, count_local: bool = False) -> Iterator[None]:
    """Leave the block's updates out of every synced metric. Use it for a model that updates its own metrics.

    >>> for batch, real in lockstep(loader):
    ...     with uncounted(not real):
    ...         output = model(batch)

    On this thread, `update` does nothing, and `forward` only returns the batch's value. The methods are
    replaced for the block alone, so other steps pay nothing. Look them up inside the block: a
    `metric.update` that was stored in a variable beforehand still counts.

    Args:
        enabled: If false, the block changes nothing. It does not switch off an enclosing block.
        count_local: Let metrics that were built with `sync_on_compute=False` go on counting.
    """
    if not isinstance(enabled, (int, np.bool_, Tensor)):
        raise TypeError(
            f"uncounted got a {type(enabled).__name__}. It applies to every synced metric, and takes only a "
            "condition, as in `with metricsync.uncounted(not real):`."
        )
    if not enabled or is_uncounted():
        yield
        return
    with Patches() as _step.undo:
        _step.undo.callback(setattr, _step, "undo", None)
        _step.counts_local = count_local
        for bound in live_bound_metrics():
            skip_fillers(bound)
        yield


def is_uncounted() -> bool:
    return _step.undo is not None


def skip_fillers(bound: BoundMetric) -> None:
    """Make the metric leave out the running filler step, if there is one."""
    if _step.undo is None:
        return
    if _step.counts_local and not (bound.metric.sync_on_compute or bound.metric.dist_sync_on_step):
        return
    for name, ours in (("update", _update), ("forward", _forward)):
        method = getattr(bound.metric, name)
        patch = functools.update_wrapper(InstanceMethod(ours, bound, method), method)
        _step.undo.replace(bound.metric, name, patch)


def _update(bound: BoundMetric, update: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """A metric's `update` during a filler step. It runs only for a `forward`, which works on copies."""
    # With dist_sync_on_step the other ranks would see the batch, so this rank joins them without data.
    is_for_local_value = _step.is_on_copies and not bound.metric.dist_sync_on_step
    if _step.undo is None or is_for_local_value:
        update(*args, **kwargs)
    elif bound.collection and (collection := bound.collection()) is not None:
        tm.postpone_compute_groups(collection, _step.undo)


def _forward(
    bound: BoundMetric, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """A metric's `forward` during a filler step. It gives the batch's value, and changes no state."""
    if _step.undo is None or _step.is_on_copies:
        return forward(*args, **kwargs)
    _step.is_on_copies = True
    try:
        with tm.updates_undone(metrics_in(bound.metric)):
            return forward(*args, **kwargs)
    finally:
        _step.is_on_copies = False
