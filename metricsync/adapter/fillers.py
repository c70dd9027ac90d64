"""`uncounted`: a step that a rank takes only to keep up with the others, and that no bound metric counts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from metricsync.adapter.bound import BoundMetric, InstanceMethod, live_bound_metrics
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.python_names import Patches
from metricsync.search import metrics_in


@dataclasses.dataclass
class _FillerStep:
    undo: Patches
    counts_local: bool
    is_on_copies: bool = False  # a `forward` is running, whose changes will be dropped


class _ThisThread(threading.local):
    """torch.compile in torch 2.4 misses changes to a thread-local, so the patches are given their step."""

    def __init__(self) -> None:
        self.step: _FillerStep | None = None  # as a class attribute, it would always be read as None there


_this_thread = _ThisThread()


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
    with Patches() as undo:
        undo.callback(setattr, _this_thread, "step", None)
        _this_thread.step = _FillerStep(undo, count_local)
        for bound in live_bound_metrics():
            skip_fillers(bound)
        yield


def is_uncounted() -> bool:
    return _this_thread.step is not None


def skip_fillers(bound: BoundMetric) -> None:
    """Make the metric leave out the running filler step, if there is one."""
    if (step := _this_thread.step) is None:
        return
    if step.counts_local and not (bound.metric.sync_on_compute or bound.metric.dist_sync_on_step):
        return
    for name, ours in (("update", _update), ("forward", _forward)):
        method = getattr(bound.metric, name)
        patch = functools.update_wrapper(InstanceMethod(ours, step, bound, method), method)
        step.undo.replace(bound.metric, name, patch)


def _update(
    step: _FillerStep, bound: BoundMetric, update: Callable[..., None], /, *args: object, **kwargs: object
) -> None:
    """A metric's `update` during a filler step. It runs only for a `forward`, which works on copies."""
    # With dist_sync_on_step the other ranks would see the batch, so this rank joins them without data.
    is_for_local_value = step.is_on_copies and not bound.metric.dist_sync_on_step
    if not is_uncounted() or is_for_local_value:
        update(*args, **kwargs)
    elif bound.collection and (collection := bound.collection()) is not None:
        tm.postpone_compute_groups(collection, step.undo)


def _forward(
    step: _FillerStep, bound: BoundMetric, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """A metric's `forward` during a filler step. It gives the batch's value, and changes no state."""
    if not is_uncounted() or step.is_on_copies:
        return forward(*args, **kwargs)
    step.is_on_copies = True
    try:
        with tm.updates_undone(metrics_in(bound.metric)):
            return forward(*args, **kwargs)
    finally:
        step.is_on_copies = False
