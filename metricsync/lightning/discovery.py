"""Finds a Trainer's metrics wherever they are kept, and binds them."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from metricsync.adapter import metrics_computed_with, wrap
from metricsync.search import find_metrics, metrics_in

_handled: Any = WeakIdKeyDictionary()  # a set, of metrics and collections


def holders_of(trainer: Any) -> dict[str, Any]:
    """Everything that may hold metrics, under names that are equal on all ranks and from run to run."""
    holders, counts = {"": trainer.lightning_module}, Counter[str]()
    for holder in (trainer.datamodule, *trainer.callbacks):
        if holder is not None:
            name = type(holder).__name__
            holders[f"{name}[{counts[name]}]" if counts[name] else name] = holder
            counts[name] += 1
    return holders


def bind_new_metrics(trainer: Any) -> None:
    """Bind the metrics that are no submodules, which wrapping the LightningModule does not reach.

    Each is named after the place where it is kept, so ranks may create them in any order.
    """
    found = [one for one in find_metrics(holders_of(trainer)) if not (one.is_inner or one.module in _handled)]
    submodules = set(map(id, metrics_in(trainer.lightning_module))) if found else set()
    for path, module, _ in found:
        _handled[module] = True
        bound = metrics_computed_with(module)
        if not any(tracked.identity.origin.name or id(tracked.metric) in submodules for tracked in bound):
            wrap(module, name=f"{type(trainer.lightning_module).__name__}:{path}")
