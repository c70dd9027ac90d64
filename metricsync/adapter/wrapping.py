"""Finds the metrics to bind: those in a module given to `wrap`, and those given our `dist_sync_fn`."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running

from metricsync.adapter.batch import is_plain_wrapper, metrics_computed_with, tracked_of
from metricsync.adapter.computing import compute_collection
from metricsync.adapter.metric_adapter import bind, unshare
from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.comm import Group, as_process_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children, decline_child
from metricsync.matching import Nesting, Origin, find_origin, live_metrics

_Module = TypeVar("_Module", bound=nn.Module)
Path = tuple[str, ...]


class _Place(NamedTuple):
    """A module, and where it sits."""

    module: nn.Module
    path: Path = ()
    nesting: Nesting = Nesting.FREE
    parent: nn.Module | None = None


class _Options(NamedTuple):
    """The arguments of `wrap` that apply to later members too. None leaves a metric as it is."""

    group: Group = None
    local: tuple[str, ...] | None = None


# Modules whose later children are bound too, each with its `Nesting` and its `_Options`.
_wrapped: Any = WeakIdKeyDictionary()


def wrap(
    module: _Module, name: str | None = None, *, group: Group = None, local: Iterable[str] | None = None
) -> _Module:
    """Make a Metric, a MetricCollection or every metric in a module sync through metricsync.

    Changes the module in place and returns it. A collection or wrapper then computes in one exchange.

    Args:
        name: Identifies the metrics across ranks, in place of the lines that created them.
        group: The process group, or one dimension of a DeviceMesh, for every metric in it, later ones too.
        local: The names of states that stay on their rank, because the class gathers them itself or needs
            no other rank's.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"metricsync got a {type(module).__name__}. Pass a Metric, a MetricCollection or an nn.Module; "
            "put a dict or list of metrics in a MetricCollection."
        )
    if name is not None and not (isinstance(name, str) and name):
        raise (ValueError if name == "" else TypeError)(f"name={name!r}: give a string that is not empty.")
    options = _Options(as_process_group(group), None if local is None else _checked_names(module, local))
    _bind_all(_Place(module), find_origin() if name is None else Origin(name), options)
    return module


def bind_new(module: nn.Module) -> None:
    """Bind a metric or collection whose constructor may still be running."""
    _bind_all(_Place(module), find_origin(module), _Options())


def _checked_names(module: nn.Module, local: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(local, Iterable):
        raise TypeError(f"local={local!r}: give a list of state names, such as local=['errors'].")
    names = (local,) if isinstance(local, str) else tuple(local)
    metrics = [place.module for place in _walk(_Place(module)) if isinstance(place.module, Metric)]
    known = sorted({name for metric in metrics for name in tm.declared(metric)})
    if metrics and (unknown := [name for name in names if name not in known]):
        raise ValueError(
            f"local= names {unknown}, but the states of this {type(module).__name__} are {known}."
        )
    return names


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


def _bind_all(root: _Place, origin: Origin, options: _Options) -> None:
    for place in _walk(root):
        _, earlier = _wrapped.get(place.module, (None, _Options()))
        given = {name: value for name, value in zip(options._fields, options) if value is not None}
        _wrapped[place.module] = place.nesting, earlier._replace(**given)
        if isinstance(place.module, MetricCollection):
            vars(place.module)["compute"] = functools.partial(compute_collection, place.module)
        elif isinstance(place.module, Metric):
            _bind_metric(place.module, place, origin)
            _apply(options, place.module)
            _note_parent(place)


def _apply(options: _Options, metric: Metric) -> None:
    attributes = vars(metric)
    if "process_group" in attributes:
        # Put back last, so that a deep copy meets our adapter first, which tells it not to copy the group.
        own_group = attributes.pop("process_group")
        attributes["process_group"] = own_group if options.group is None else options.group
    if options.local is not None and (tracked := tracked_of(metric)):
        tracked.reader.keep_local(options.local)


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
        if isinstance(place.parent, MetricCollection):
            tracked.collection = weakref.ref(place.parent)


def _on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs whenever any module in the process gets a child, so the usual case must fall straight through."""
    if child is dist_sync_fn:
        if name == "dist_sync_fn" and isinstance(parent, Metric):
            decline_child(parent, name)
            vars(parent)[name] = dist_sync_fn
            bind_new(parent)
        return
    if child is None:
        return
    is_wrapped = parent in _wrapped or _is_copy_of_wrapped(parent)
    if is_wrapped or (live_metrics and isinstance(child, (Metric, nn.ModuleDict, nn.ModuleList))):
        nesting, options = _wrapped.get(parent, (Nesting.FREE, None))
        place = _Place(child, (name,), _nesting_under(parent, nesting), parent)
        _extend_paths(place)
        if is_wrapped:
            _bind_all(place, find_origin(parent), options or _options_of_members(parent))


def _is_copy_of_wrapped(module: nn.Module) -> bool:
    function = getattr(vars(module).get("compute"), "func", None)
    return function is compute_collection or tracked_of(module) is not None


def _options_of_members(copy: nn.Module) -> _Options:
    """A copy of a wrapped module has no options of its own, so a new member gets those of the others."""
    members = metrics_computed_with(copy)
    shared = {_Options(tracked.metric.process_group, tracked.reader.local) for tracked in members}
    return shared.pop() if len(shared) == 1 else _Options()


def _extend_paths(root: _Place) -> None:
    """The key that a new metric is stored under tells it from its siblings better than an ordinal does."""
    for place in _walk(root):
        if tracked := tracked_of(place.module):
            identity = tracked.identity
            is_first_parent = tracked.has_inherited_path or identity.path == place.path[1:]
            if is_first_parent and not identity.origin.name and not tracked.was_used:
                tracked.has_inherited_path = False
                live_metrics.add(tracked, identity.origin, place.path, identity.cls)
            _note_parent(place)


register_module_module_registration_hook(_on_assignment)
