"""Finds the metrics to bind: those in a module given to `wrap`, and those given our `dist_sync_fn`."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running

from metricsync.adapter.batch import compute_collection, is_plain_wrapper, tracked_of
from metricsync.adapter.metric_adapter import bind, unshare
from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.matching import Nesting, Origin, find_origin, live_metrics
from metricsync.private import torchmetrics_names as tm
from metricsync.private.torch_names import children, decline_child

_Module = TypeVar("_Module", bound=nn.Module)
Path = tuple[str, ...]

# Modules whose later children are bound too, with the nesting that those get.
_wrapped: Any = WeakIdKeyDictionary()


def wrap(module: _Module, name: str | None = None) -> _Module:
    """Make a Metric, a MetricCollection or every metric in a module sync through metricsync.

    Changes the module in place and returns it. A collection or wrapper then computes in one exchange.

    Args:
        name: Identifies the metrics across ranks, in place of the lines that created them.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"metricsync got a {type(module).__name__}. Pass a Metric, a MetricCollection or an nn.Module; "
            "put a dict or list of metrics in a MetricCollection."
        )
    if name is not None and not (isinstance(name, str) and name):
        raise (ValueError if name == "" else TypeError)(f"name={name!r}: give a string that is not empty.")
    _bind_all(_Place(module), find_origin() if name is None else Origin(name))
    return module


class _Place(NamedTuple):
    """A module, and where it sits."""

    module: nn.Module
    path: Path = ()
    nesting: Nesting = Nesting.FREE
    parent: nn.Module | None = None


def _walk(root: _Place) -> Iterator[_Place]:
    """Each module once, at its first path in sorted order."""
    seen: set[int] = set()
    stack = [root]
    while stack:
        place = stack.pop()
        if id(place.module) not in seen:
            seen.add(id(place.module))
            yield place
            nesting = _nesting_under(place.module, place.nesting)
            for key, child in sorted(children(place.module).items(), key=lambda item: item[0], reverse=True):
                if child is not None and child is not dist_sync_fn:
                    stack.append(_Place(child, (*place.path, key), nesting, place.module))


def _nesting_under(parent: nn.Module, nesting: Nesting) -> Nesting:
    if isinstance(parent, Running):
        return Nesting.WINDOWED
    if nesting is Nesting.FREE and isinstance(parent, Metric) and not is_plain_wrapper(parent):
        return Nesting.NESTED
    return nesting


def _bind_all(root: _Place, origin: Origin) -> None:
    for place in _walk(root):
        _wrapped[place.module] = place.nesting
        if isinstance(place.module, MetricCollection):
            vars(place.module)["compute"] = functools.partial(compute_collection, place.module)
        elif isinstance(place.module, Metric):
            _bind_metric(place.module, place, origin)
            _note_parent(place)


def _bind_metric(metric: Metric, place: _Place, origin: Origin) -> None:
    if tracked := tracked_of(metric):
        if origin.name and (tracked.identity.origin, tracked.identity.path) != (origin, place.path):
            live_metrics.add(tracked, origin, place.path, tracked.identity.cls)
    elif vars(metric).get("dist_sync_fn") in (None, tm.stock_gather, dist_sync_fn):
        adapter = bind(metric, place.nesting)
        live_metrics.add(adapter.tracked, origin, place.path, type(metric).__qualname__)
        vars(metric)["dist_sync_fn"] = dist_sync_fn
        if "compute" in vars(metric):  # else `__init__` is still running, and will call the adapter
            vars(metric)["compute"] = adapter.around(metric.compute)
    else:
        warnings.warn(
            f"{type(metric).__name__} has a dist_sync_fn of its own, so metricsync leaves it alone. Remove "
            "that argument to sync it through metricsync.",
            stacklevel=4,
        )
        return
    if tm.is_built(metric):
        unshare(metric)


def _note_parent(place: _Place) -> None:
    if tracked := tracked_of(place.module):
        if place.nesting is not Nesting.FREE:
            tracked.nesting = place.nesting
        if isinstance(place.parent, Running):
            tracked.running = weakref.ref(place.parent)
        elif isinstance(place.parent, MetricCollection):
            tracked.collection = weakref.ref(place.parent)


def _on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs whenever any module in the process gets a child, so the usual case must fall straight through."""
    if child is dist_sync_fn:
        if name == "dist_sync_fn" and isinstance(parent, Metric):
            decline_child(parent, name)
            vars(parent)[name] = dist_sync_fn
            _bind_all(_Place(parent), find_origin(parent))
        return
    if child is None:
        return
    is_wrapped = parent in _wrapped or _is_copy_of_wrapped(parent)
    if is_wrapped or (live_metrics and isinstance(child, (Metric, nn.ModuleDict, nn.ModuleList))):
        place = _Place(child, (name,), _nesting_under(parent, _wrapped.get(parent, Nesting.FREE)), parent)
        _extend_paths(place)
        if is_wrapped:
            _bind_all(place, find_origin(parent))


def _is_copy_of_wrapped(module: nn.Module) -> bool:
    function = getattr(vars(module).get("compute"), "func", None)
    return function is compute_collection or tracked_of(module) is not None


def _extend_paths(root: _Place) -> None:
    """The key that a new metric is stored under tells it from its siblings better than an ordinal does."""
    for place in _walk(root):
        if tracked := tracked_of(place.module):
            identity = tracked.identity
            if identity.path == place.path[1:] and not identity.origin.name and not tracked.was_used:
                live_metrics.add(tracked, identity.origin, place.path, identity.cls)
            _note_parent(place)


register_module_module_registration_hook(_on_assignment)
