"""Copies of bound metrics that are plain torchmetrics again, for files that must load without metricsync."""

from __future__ import annotations

import functools
from typing import Any

from torchmetrics import Metric

from metricsync.search import copy_metrics


def without_bindings(value: Any) -> Any:
    """The value, with a stock copy in the place of each metric or collection that it holds.

    Whatever holds none is returned as it is, and the copies share their tensors with the originals.
    """
    stripped, modules = copy_metrics(value)
    for original, duplicate in modules:
        attributes = vars(original) | vars(duplicate)  # with any method that the user has put on the instance
        state = {name: item for name, item in attributes.items() if not _is_ours(item)}
        vars(duplicate).clear()
        if isinstance(duplicate, Metric):
            # As on unpickling, which wraps the class's `update` and `compute` for the new instance.
            state = {name: item for name, item in state.items() if name not in ("update", "compute")}
            duplicate.__setstate__({"dist_sync_fn": None, **state, "process_group": None})
        else:
            vars(duplicate).update(state)
    return stripped


def _is_ours(attribute: object) -> bool:
    owners = (
        [type(attribute), attribute.func] if isinstance(attribute, functools.partial) else [type(attribute)]
    )
    return any(str(getattr(owner, "__module__", "")).partition(".")[0] == "metricsync" for owner in owners)
