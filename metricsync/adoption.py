"""Finds the metrics to bind: those in a module given to `wrap`, and those given our `dist_sync_fn`."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running

from metricsync import identity
from metricsync.batch import compute_collection, is_plain_wrapper, participant_of
from metricsync.binding import bind, unshare
from metricsync.identity import Origin, find_origin
from metricsync.participant import FREE, NESTED, WINDOWED
from metricsync.private import torchmetrics_names as tm
from metricsync.private.torch_names import children, decline_child
from metricsync.sync_fn import dist_sync_fn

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
    _adopt(module, find_origin() if name is None else Origin(name), (), FREE)
    return module


def _walk(module: nn.Module, path: Path, nesting: str) -> Iterator[tuple[nn.Module, Path, str, Any]]:
    """Each module once, by its first path in sorted order, with its nesting and its parent."""
    seen: set[int] = set()
    stack: list[tuple[nn.Module, Path, str, Any]] = [(module, path, nesting, None)]
    while stack:
        current, path, nesting, _ = entry = stack.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield entry
            inner = _nesting_under(current, nesting)
            for key, child in sorted(children(current).items(), key=lambda item: item[0], reverse=True):
                if child is not None and child is not dist_sync_fn:
                    stack.append((child, (*path, key), inner, current))


def _nesting_under(parent: nn.Module, nesting: str) -> str:
    if isinstance(parent, Running):
        return WINDOWED
    return nesting or (NESTED if isinstance(parent, Metric) and not is_plain_wrapper(parent) else FREE)


def _adopt(root: nn.Module, origin: Origin, prefix: Path, root_nesting: str) -> None:
    for module, path, nesting, parent in _walk(root, prefix, root_nesting):
        _wrapped[module] = nesting
        if isinstance(module, MetricCollection):
            vars(module)["compute"] = functools.partial(compute_collection, module)
        elif isinstance(module, Metric):
            _adopt_metric(module, origin, path, nesting)
            _note_parent(module, nesting, parent)


def _adopt_metric(metric: Metric, origin: Origin, path: Path, nesting: str) -> None:
    if bound := participant_of(metric):
        if origin.name and (bound.identity.origin, bound.identity.path) != (origin, path):
            identity.register.enrol(bound, origin, path, bound.identity.cls)
    elif vars(metric).get("dist_sync_fn") in (None, tm.stock_gather, dist_sync_fn):
        binding = bind(metric, origin, path, nesting)
        vars(metric)["dist_sync_fn"] = dist_sync_fn
        if "compute" in vars(metric):  # else `__init__` is still running, and will call the binding
            vars(metric)["compute"] = binding.around(metric.compute)
    else:
        warnings.warn(
            f"{type(metric).__name__} has a dist_sync_fn of its own, so metricsync leaves it alone. Remove "
            "that argument to sync it through metricsync.",
            stacklevel=4,
        )
        return
    if tm.is_built(metric):
        unshare(metric)


def _note_parent(metric: nn.Module, nesting: str, parent: Any) -> None:
    if bound := participant_of(metric):
        bound.nesting = nesting or bound.nesting
        if isinstance(parent, Running):
            bound.window = weakref.ref(parent)
        elif isinstance(parent, MetricCollection):
            bound.collection = weakref.ref(parent)


def _on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs whenever any module in the process gets a child, so the usual case must fall straight through."""
    if child is dist_sync_fn:
        if name == "dist_sync_fn" and isinstance(parent, Metric):
            decline_child(parent, name)
            vars(parent)[name] = dist_sync_fn
            _adopt(parent, find_origin(parent), (), FREE)
        return
    if child is None:
        return
    is_wrapped = parent in _wrapped or _is_wrapped_copy(parent)
    if is_wrapped or (identity.register and isinstance(child, (Metric, nn.ModuleDict, nn.ModuleList))):
        nesting = _nesting_under(parent, _wrapped.get(parent, FREE))
        _extend_paths(parent, name, child, nesting)
        if is_wrapped:
            _adopt(child, find_origin(parent), (name,), nesting)
            _note_parent(child, nesting, parent)


def _is_wrapped_copy(module: nn.Module) -> bool:
    function = getattr(vars(module).get("compute"), "func", None)
    return function is compute_collection or participant_of(module) is not None


def _extend_paths(parent: nn.Module, name: str, child: nn.Module, child_nesting: str) -> None:
    """The key that a new metric is stored under tells it from its siblings better than an ordinal does."""
    for module, path, nesting, holder in _walk(child, (), child_nesting):
        if bound := participant_of(module):
            found = bound.identity
            if found.path == path and not found.origin.name and not bound.used:
                identity.register.enrol(bound, found.origin, (name, *path), found.cls)
            _note_parent(module, nesting, parent if holder is None else holder)


register_module_module_registration_hook(_on_assignment)
