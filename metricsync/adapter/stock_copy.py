"""Copies of bound metrics that are plain torchmetrics again, for files that must load without metricsync."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import types
from typing import Any

from torch import nn
from torchmetrics import Metric


def without_bindings(value: Any) -> Any:
    """The value, with a stock copy in the place of each bound metric or collection that it holds.

    Whatever holds none is returned as it is, and the copies share their tensors with the originals.
    """
    return _strip(value, {})


def _strip(value: Any, done: dict[int, Any]) -> Any:
    if id(value) not in done:
        is_container = isinstance(value, (dict, list, tuple))
        if not (is_container or _is_record(value)):
            return value
        done[id(value)] = value  # what a cycle finds
        done[id(value)] = _strip_container(value, done) if is_container else _strip_object(value, done)
    return done[id(value)]


def _strip_container(container: Any, done: dict[int, Any]) -> Any:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    changed = {key: stripped for key, item in items if (stripped := _strip(item, done)) is not item}
    if not changed:
        return container
    if isinstance(container, tuple):
        build = getattr(container, "_make", type(container))  # a named tuple has `_make`
        return build(changed.get(index, item) for index, item in enumerate(container))
    duplicate = copy.copy(container)
    for key, item in changed.items():
        duplicate[key] = item
    return duplicate


def _strip_object(holder: Any, done: dict[int, Any]) -> Any:
    original = vars(holder)
    attributes = {name: _strip(item, done) for name, item in original.items() if not _is_ours(item)}
    if len(attributes) == len(original) and all(attributes[name] is original[name] for name in original):
        return holder
    duplicate = object.__new__(type(holder)) if isinstance(holder, nn.Module) else copy.copy(holder)
    if isinstance(duplicate, Metric):
        # As on unpickling, which wraps the class's `update` and `compute` for the new instance.
        state = {name: item for name, item in attributes.items() if name not in ("update", "compute")}
        duplicate.__setstate__({"dist_sync_fn": None, **state, "process_group": None})
    else:
        vars(duplicate).update(attributes)
    return duplicate


def _is_record(value: object) -> bool:
    """Whether it is one of the objects in which hyperparameters are kept."""
    if isinstance(value, (nn.Module, argparse.Namespace, types.SimpleNamespace)):
        return True
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")


def _is_ours(attribute: object) -> bool:
    owners = (
        [type(attribute), attribute.func] if isinstance(attribute, functools.partial) else [type(attribute)]
    )
    return any(str(getattr(owner, "__module__", "")).partition(".")[0] == "metricsync" for owner in owners)
