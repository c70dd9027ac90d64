"""Decides which metrics to bind: those in a module given to `wrap`, those given our `dist_sync_fn`, and,
after `install`, all.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import BootStrapper, Running

from metricsync.adapter.binding import bind, unshare
from metricsync.adapter.bound import BoundMetric, Nesting, bound_of, is_plain_wrapper, metrics_computed_with
from metricsync.adapter.computing import compute_collection
from metricsync.adapter.sync_function import dist_sync_fn
from metricsync.comm import Group, as_process_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import decline_child
from metricsync.matching import Identity, Origin, find_origin, live_metrics
from metricsync.search import Link, Place, link_to_submodule, metrics_in, walk

_Module = TypeVar("_Module", bound=nn.Module)
Path = tuple[str, ...]


class _Member(NamedTuple):
    """A module, and where it sits in what is being wrapped."""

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
    _bind_each(_members(_Member(module)), find_origin() if name is None else Origin(name), options)
    return module


def bind_new(module: nn.Module) -> None:
    """Bind a metric or collection whose constructor may still be running."""
    _bind_each(_members(_Member(module)), find_origin(module), _Options())


def bind_plain_members(bound: BoundMetric) -> None:
    """Bind the metrics that a metric has put in plain lists and dicts, which no hook of torch's reports.

    Each takes its owner's ordinal, since the ranks may come to their owners in different orders.
    """
    if not any(awaits_binding(place.module) for place in walk({"": bound.metric})):
        return
    owner, (_, options) = bound.identity, _wrapped.get(bound.metric, (None, _Options()))
    members = _members(_Member(bound.metric, owner.path, bound.nesting))
    _bind_each([member for member in members if awaits_binding(member.module)], owner.origin, options, owner)


def _is_wrapped(module: nn.Module) -> bool:
    function = getattr(vars(module).get("compute"), "func", None)
    return function is compute_collection or bound_of(module) is not None or module in _wrapped


def awaits_binding(module: nn.Module) -> bool:
    return not _is_wrapped(module) and isinstance(module, (Metric, MetricCollection))


def _checked_names(module: nn.Module, local: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(local, Iterable):
        raise TypeError(f"local={local!r}: give a list of state names, such as local=['errors'].")
    names, metrics = (local,) if isinstance(local, str) else tuple(local), metrics_in(module)
    known = sorted({name for metric in metrics for name in tm.declared(metric)})
    if metrics and (unknown := [name for name in names if name not in known]):
        raise ValueError(
            f"local= names {unknown}, but the states of this {type(module).__name__} are {known}."
        )
    return names


def _members(root: _Member) -> Iterator[_Member]:
    def member_at(place: Place) -> _Member:
        if place.parent is None:
            return root
        parent = found[id(place.parent)]
        path = root.path + tuple(map(_path_text, place.links))
        return _Member(place.module, path, _nesting_under(parent.module, parent.nesting), parent.module)

    found: dict[int, _Member] = {}
    for place in walk({"": root.module}):
        if place.module is not dist_sync_fn:
            yield found.setdefault(id(place), member_at(place))


def _path_text(link: Link) -> str:
    """A position is marked, because it may differ between ranks that mean the same metric. A key may not."""
    return f"[{link.position}]" if link.name is None else link.name


def _nesting_under(parent: nn.Module, nesting: Nesting) -> Nesting:
    if isinstance(parent, Running):
        return Nesting.WINDOWED
    if nesting is Nesting.FREE and isinstance(parent, Metric) and not is_plain_wrapper(parent):
        return Nesting.NESTED
    return nesting


def _bind_each(
    members: Iterable[_Member], origin: Origin, options: _Options, owner: Identity | None = None
) -> None:
    given = {name: value for name, value in zip(options._fields, options) if value is not None}
    for member in members:
        module = member.module
        _wrapped[module] = member.nesting, _wrapped.get(module, (None, _Options()))[1]._replace(**given)
        if isinstance(module, MetricCollection):
            vars(module)["compute"] = functools.partial(compute_collection, module)
        elif isinstance(module, Metric):
            _bind_metric(module, member, origin, owner)
            _apply(options, module)
            _note_parent(member)


def _apply(options: _Options, metric: Metric) -> None:
    attributes = vars(metric)
    if "process_group" in attributes:
        # Put back last, so that a deep copy meets our adapter first, which tells it not to copy the group.
        own_group = attributes.pop("process_group")
        attributes["process_group"] = own_group if options.group is None else options.group
    if options.local is not None and (bound := bound_of(metric)):
        bound.keep_local(options.local)


def _bind_metric(metric: Metric, member: _Member, origin: Origin, owner: Identity | None) -> None:
    if bound := bound_of(metric):
        if origin.name and (bound.identity.origin, bound.identity.path) != (origin, member.path):
            live_metrics.add(bound, origin, member.path, bound.identity.cls)
    elif vars(metric).get("dist_sync_fn") in (None, tm.stock_gather, dist_sync_fn):
        adapter, cls = bind(BoundMetric(metric, member.nesting)), type(metric).__qualname__
        derived = owner and dataclasses.replace(owner, path=member.path, cls=cls)
        if not (derived and live_metrics.add_as(adapter.bound, derived)):
            live_metrics.add(adapter.bound, origin, member.path, cls)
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


def _note_parent(member: _Member) -> None:
    if bound := bound_of(member.module):
        if member.nesting is not Nesting.FREE:
            bound.nesting = member.nesting
        if isinstance(member.parent, MetricCollection):
            bound.collection = weakref.ref(member.parent)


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
    binds_children = _is_wrapped(parent)
    if binds_children or (live_metrics and isinstance(child, (Metric, nn.ModuleDict, nn.ModuleList))):
        nesting, options = _wrapped.get(parent, (Nesting.FREE, None))
        path = (_path_text(link_to_submodule(parent, name)),)
        members = list(_members(_Member(child, path, _nesting_under(parent, nesting), parent)))
        _extend_paths(members)
        if binds_children:
            _bind_each(members, find_origin(parent), options or _options_of_members(parent))
        elif isinstance(parent, BootStrapper) and any(bound_of(member.module) for member in members):
            bind_new(parent)  # its own `update` draws the samples, which must differ by rank


def _options_of_members(copy: nn.Module) -> _Options:
    """A copy of a wrapped module has no options of its own, so a new member gets those of the others."""
    shared = {_Options(bound.metric.process_group, bound.local) for bound in metrics_computed_with(copy)}
    return shared.pop() if len(shared) == 1 else _Options()


def _extend_paths(members: list[_Member]) -> None:
    """The key that a new metric is stored under tells it from its siblings better than an ordinal does."""
    for member in members:
        if bound := bound_of(member.module):
            identity = bound.identity
            is_first_parent = bound.has_inherited_path or identity.path == member.path[1:]
            if is_first_parent and not identity.origin.name and not bound.was_used:
                bound.has_inherited_path = False
                live_metrics.add(bound, identity.origin, member.path, identity.cls)
            _note_parent(member)


register_module_module_registration_hook(_on_assignment)

_installations: set[Installation] = set()
_undo: list[Callable[[], None]] = []


class Installation:
    """What `install` returns. `uninstall()`, or the end of a `with` block, undoes that call."""

    def uninstall(self) -> None:
        """Metrics that have been bound stay so. New ones are bound while any other installation lasts."""
        _installations.discard(self)
        while _undo and not _installations:
            _undo.pop()()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install() -> Installation:
    """Bind every Metric and MetricCollection that is made from now on, in any thread of this process."""
    tm.verify()
    if not _undo:
        _undo.append(tm.after_construction(_bind_unless_lightnings))
    installation = Installation()
    _installations.add(installation)
    return installation


def _bind_unless_lightnings(module: nn.Module) -> None:
    # Lightning keeps each logged value in a Metric of its own, which it reduces in its own way.
    is_lightnings = type(module).__module__.startswith(("lightning.", "pytorch_lightning."))
    if not (is_lightnings or bound_of(module)):
        bind_new(module)
