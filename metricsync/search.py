"""Finds the metrics in a thing, as submodules, in plain attributes and in containers, and copies them."""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import itertools
import math
import numbers
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MemberDescriptorType, MethodType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children

# DDP, torch.compile, FSDP, activation checkpointing and Fabric put the user's module under these names.
# Paths leave them out, so that a path is the same with the wrapper and without it.
_WRAPPED_UNDER = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
LOGGED_HPARAMS = "_hparams_initial"  # Lightning's copy of a module's hyperparameters, for loggers
MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {LOGGED_HPARAMS}
_METRIC_ATTRIBUTES = MODULE_ATTRIBUTES | tm.BOOKKEEPING | tm.SHADOWED | tm.SETTINGS
# Their objects lead to the whole program, or to data, and not to the container's own metrics.
_FRAMEWORKS = {"accelerate", "builtins", "lightning", "lightning_fabric", "logging", "metricsync", "numpy",
               "pytorch_lightning", "torch", "transformers"}  # fmt: skip
# Of torch's attributes, a copy of a module gets its own submodules and these. It shares the hooks.
_TENSOR_TABLES = (tm.BUFFERS, "_parameters")
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_IMMUTABLE = frozenset({type(None), bool, int, float, str, torch.device, torch.dtype, inspect.Signature})
CONTAINERS = (dict, list, tuple, deque)
_DEEPEST = 4  # plain containers within one another
_ITEMS_TRIED = 100  # a container with no metric among so many items holds data
NO_KEY = object()
_T = TypeVar("_T")
_Module = TypeVar("_Module", bound=nn.Module)
_WORD = re.compile(r"(?!None$|True$|False$)[^\W\d][^.]*")


class Link(NamedTuple):
    """From a container to one thing that it holds."""

    key: object  # an attribute's name, a dict's key, or None in a sequence
    position: int  # among the container's items
    name: str | None  # the key as text, or None if there is no key or it has no text that lasts

    def __str__(self) -> str:
        return str(self.position) if self.name is None else self.name


class Node(NamedTuple):
    """A module in the tree that `walk` goes through, and how the walk came to it."""

    module: nn.Module
    parent: Node | None  # the nearest module around it
    way: str | tuple[Link, ...]  # from there: its name as a submodule, or the links through containers

    @property
    def links(self) -> tuple[Link, ...]:
        if self.parent is None or not isinstance(self.way, str):
            return (*(self.parent.links if self.parent else ()), *cast(tuple[Link, ...], self.way))
        if self.way in _WRAPPED_UNDER or isinstance(self.parent.module, _PARALLEL):
            return self.parent.links
        return *self.parent.links, link_to_submodule(self.parent.module, self.way)

    @property
    def path(self) -> str:
        return ".".join(map(str, self.links))


class Found(NamedTuple):
    path: str
    module: Metric | MetricCollection | MetricTracker
    is_inner: bool  # it is part of another that was found


Submodules = Callable[[nn.Module], Mapping[str, nn.Module | None]]
Items = Callable[[object], Iterable[tuple[object, object]]]


def walk(
    containers: Mapping[str, object],
    submodules: Submodules = children,
    only_submodules: bool = False,
    items: Items | None = None,
) -> list[Node]:
    """Every module in the containers once, parents first, at the first path that leads to it.

    A path starts with its container's name, unless that is empty. The order is the same on every rank.
    `submodules` and `items` say what to follow from a module and from a plain container.
    """
    search = _Walk(submodules, only_submodules, items or items_of)
    for name, container in containers.items():
        links: tuple[Link, ...] = (Link(name, 0, name),) if name else ()
        if isinstance(container, nn.Module):
            search.enter(container, links, None)
        else:
            search.plain_containers.append((container, links, None))
    # Submodules come first, so that a second reference in a plain container does not change a path.
    while waiting := search.plain_containers or search.plain_metrics:
        container, links, parent = waiting.popleft()
        search.look_in(container, links, parent, _DEEPEST)
    return search.nodes


def find_metrics(containers: Mapping[str, object]) -> list[Found]:
    """Every metric, collection and tracker that `walk` finds."""
    found, inside = [], set()
    for node in walk(containers):
        is_inner = node.parent is not None and id(node.parent.module) in inside
        if isinstance(node.module, (Metric, MetricCollection, MetricTracker)):
            found.append(Found(node.path, node.module, is_inner))
        elif not is_inner:
            continue
        inside.add(id(node.module))
    return found


def metrics_in(container: object) -> list[Metric]:
    """The container, if it is a Metric, and all those inside it."""
    return [node.module for node in walk({"": container}) if isinstance(node.module, Metric)]


def leading_to_metrics(nodes: list[Node]) -> set[int]:
    """The ids of the metrics and collections among a walk's nodes, and of the modules around them."""
    ancestors: set[int] = set()
    for node in reversed(nodes):  # children before their parents
        if isinstance(node.module, (Metric, MetricCollection)) or id(node.module) in ancestors:
            ancestors.update((id(node.module), id((node.parent or node).module)))
    return ancestors


# Takes a value that leads to no metric, and the original of the nearest module that holds it.
CopyLeaf = Callable[[Any, nn.Module | None], object]


def copy_metrics(
    root: _T,
    copy_leaf: CopyLeaf = lambda value, owner: value,
    ancestors: Iterable[int] = (),
    shared: frozenset[str] = frozenset(),
) -> tuple[_T, list[tuple[nn.Module, nn.Module]]]:
    """Copy the metrics in `root`, and the modules, containers and objects that lead to them.

    The copies have their classes' own methods, so they are not bound. Inside a copied module every container
    is copied too, and whatever the originals share with each other, so do the copies.

    Args:
        copy_leaf: Gives what the copy holds in place of anything else, such as a tensor or a network. A list
            of tensors counts as one value, and comes as a new list.
        ancestors: `leading_to_metrics` of a walk that the caller has made already.
        shared: The names of attributes to leave as they are.

    Returns:
        The copy of `root`, and each copied module as a pair of original and copy, children before parents.
    """
    copier = _Copier(copy_leaf, set(ancestors), _TORCH_ATTRIBUTES | shared)
    return copier.copy(root, None), copier.modules


def unbound_copy(module: _Module) -> _Module:
    """An instance with the module's attributes, by reference, and with its class's own methods."""
    duplicate, attributes = object.__new__(type(module)), vars(module).copy()
    for name in tm.SHADOWED.intersection(attributes):
        del attributes[name]
    object.__setattr__(duplicate, "__dict__", attributes)
    return duplicate


def key_text(key: object) -> str | None:
    """Text that is equal for equal keys, in every process. None if the key has none, as a module has not."""
    if isinstance(key, (nn.Module, Tensor)):  # what a parameter prints depends on the rank and on the step
        return None
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, str):
        plain = str.__str__(key)  # an enum that is a string equals its value
        return plain if _WORD.fullmatch(plain) else repr(plain)
    if isinstance(key, numbers.Real):
        return str(math.trunc(key)) if key % 1 == 0 else repr(float(key))
    if isinstance(key, (tuple, frozenset)):
        items = list(filter(None, map(key_text, key)))
        if len(items) < len(key):
            return None
        return f"({', '.join(items)})" if isinstance(key, tuple) else f"{{{', '.join(sorted(items))}}}"
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, type):
        return key.__qualname__
    return None if " at 0x" in (text := repr(key)) else text


def items_of(container: object) -> Iterable[tuple[object, object]]:
    """What a container or an object holds, each item behind its key. In a sequence, that is `NO_KEY`."""
    if isinstance(container, dict):
        return container.items()
    if isinstance(container, CONTAINERS):
        return zip(itertools.repeat(NO_KEY), container)
    attributes = dict(getattr(container, "__dict__", {}))
    for name in _slots_of(type(container)):
        attributes[name] = getattr(container, name, None)
    names = attributes.keys() - MODULE_ATTRIBUTES
    if isinstance(container, Metric):
        names -= {*_METRIC_ATTRIBUTES, *tm.state_names(container)}
    return [(name, attributes[name]) for name in sorted(names)]


def link_to(key: object, position: int) -> Link:
    return Link(None, position, None) if key is NO_KEY else Link(key, position, key_text(key))


def link_to_submodule(parent: nn.Module, name: str) -> Link:
    if name.isdecimal() and isinstance(parent, (nn.ModuleList, nn.Sequential)):
        return Link(None, int(name), None)
    return Link(name, 0, name)


def may_hold_metrics(value: object) -> bool:
    return _is_searched(type(value))


def is_built_in(module: nn.Module) -> bool:
    """Such a class keeps no metric in a plain attribute, and its `compute` makes no collective."""
    return type(module).__module__.startswith(("torchmetrics.", "metricsync."))


def has_plain_containers(module: nn.Module) -> bool:
    """Whether a plain attribute may lead to a module. Every compute asks, so this is quicker than a walk."""
    attributes, is_metric = vars(module), isinstance(module, Metric)
    names = attributes.keys() - (_METRIC_ATTRIBUTES if is_metric else MODULE_ATTRIBUTES)
    for name in names.difference(tm.state_names(module)) if is_metric else names:
        if _is_searched(type(value := attributes[name])):
            if not isinstance(value, CONTAINERS):
                return True
            items = itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS_TRIED)
            if any(map(_is_searched, set(map(type, items)))):
                return True
    return bool(_slots_of(type(module)))


def _for_each_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(maxsize=1024)(function)


@_for_each_class
def _is_searched(cls: type) -> bool:
    if issubclass(cls, nn.Module):
        return True
    if issubclass(cls, CONTAINERS):
        return not cls.__module__.startswith("metricsync.")
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__[:-1]}
    return not issubclass(cls, Tensor) and packages.isdisjoint(_FRAMEWORKS)


@_for_each_class
def _slots_of(cls: type) -> list[str]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for name, value in itertools.chain(*members) if isinstance(value, MemberDescriptorType)]


class _Walk:
    def __init__(self, submodules: Submodules, only_submodules: bool, items: Items) -> None:
        self.nodes: list[Node] = []
        # Those whose plain attributes are still to do.
        self.plain_containers: deque[tuple[object, tuple[Link, ...], Node | None]] = deque()
        self.plain_metrics: deque[tuple[object, tuple[Link, ...], Node | None]] = deque()
        self._submodules, self._only_submodules, self._items = submodules, only_submodules, items
        self._seen: set[int] = set()

    def enter(self, module: nn.Module, way: str | tuple[Link, ...], parent: Node | None) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self.nodes.append(node := Node(module, parent, way))
        if not (self._only_submodules or is_built_in(module)) and has_plain_containers(module):
            waiting = self.plain_metrics if isinstance(module, Metric) else self.plain_containers
            waiting.append((module, (), node))
        if inner := self._submodules(module):
            for name in sorted(inner):
                if (child := inner[name]) is not None:
                    self.enter(child, name, node)

    def look_in(self, container: object, links: tuple[Link, ...], parent: Node | None, depth: int) -> None:
        found_before = len(self.nodes)
        for link, item in self._candidates(container, lambda: len(self.nodes) > found_before):
            if isinstance(item, nn.Module):
                self.enter(item, (*links, link), parent)
            elif depth and id(item) not in self._seen:
                self._seen.add(id(item))
                self.look_in(item, (*links, link), parent, depth - 1)

    def _candidates(
        self, container: object, has_found_any: Callable[[], bool]
    ) -> Iterator[tuple[Link, object]]:
        """A dict's come by their keys, since ranks may have filled it in different orders."""
        items = enumerate(self._items(container))
        for count in (_ITEMS_TRIED, None):
            some = itertools.islice(items, count)
            pairs = [(link_to(key, index), item) for index, (key, item) in some if may_hold_metrics(item)]
            yield from sorted(pairs, key=lambda pair: pair[0].name or "")
            if isinstance(container, CONTAINERS) and not has_found_any():
                return


class _Copier:
    def __init__(self, copy_leaf: CopyLeaf, ancestors: set[int], shared: frozenset[str]) -> None:
        self.modules: list[tuple[nn.Module, nn.Module]] = []
        self._copy_leaf, self._ancestors, self._shared = copy_leaf, ancestors, shared
        self._copies: dict[int, Any] = {}  # by the original's id

    def copy(self, value: object, owner: nn.Module | None) -> Any:
        if (kind := type(value)) in _IMMUTABLE:
            return value
        if (key := id(value)) not in self._copies:
            self._copies[key] = value  # what a cycle of containers finds
            if kind is Tensor:
                self._copies[key] = self._copy_leaf(value, owner)
            elif issubclass(kind, CONTAINERS):
                self._copies[key] = self._copy_container(value, owner)
            else:
                self._copies[key] = self._copy_object(value, owner)
        return self._copies[key]

    def _copy_object(self, value: Any, owner: nn.Module | None) -> object:
        if isinstance(value, nn.Module):
            if id(value) not in self._ancestors:  # no walk has come this way, as into the template of a ByKey
                self._ancestors |= leading_to_metrics(walk({"": value}))
            return self._copy_module(value, owner)
        if type(value) is MethodType and id(value.__self__) in self._ancestors:
            return MethodType(value.__func__, self.copy(value.__self__, owner))
        if not (may_hold_metrics(value) and metrics_in(value)):
            return self._copy_leaf(value, owner)
        duplicate = self._copies[id(value)] = copy.copy(value)
        for name, item in items_of(value):
            object.__setattr__(duplicate, str(name), self.copy(item, owner))
        return duplicate

    def _copy_module(self, module: nn.Module, owner: nn.Module | None) -> object:
        if id(module) not in self._ancestors:
            return self._copy_leaf(module, owner)
        if (known := self._copies.get(id(module), module)) is not module:
            return known
        duplicate = self._copies[id(module)] = unbound_copy(module)
        attributes = vars(duplicate)
        for name in attributes.keys() - self._shared:
            if type(item := attributes[name]) not in _IMMUTABLE:
                attributes[name] = self.copy(item, module)
        for name in _TENSOR_TABLES:  # nearly always empty
            attributes[name] = self.copy(table, module) if (table := attributes[name]) else table.copy()
        inner = attributes[tm.CHILDREN] = children(module).copy()
        for name, child in inner.items():
            if child is not None:
                inner[name] = self._copy_module(child, module)
        self.modules.append((module, duplicate))
        return duplicate

    def _copy_container(self, container: Any, owner: nn.Module | None) -> object:
        if owner is not None and type(container) is list and set(map(type, container)) == {Tensor}:
            return self._copy_leaf(container.copy(), owner)
        items = container.items() if isinstance(container, dict) else enumerate(container)
        changed = {}
        for key, item in items:
            if type(item) not in _IMMUTABLE and (new := self.copy(item, owner)) is not item:
                changed[key] = new
        if not changed and (owner is None or isinstance(container, tuple)):
            return container
        if isinstance(container, tuple):
            build = getattr(container, "_make", type(container))  # a named tuple has `_make`
            return build(map(changed.get, range(len(container)), container))
        duplicate = container.copy() if type(container) in (dict, list) else copy.copy(container)
        for key, item in changed.items():
            duplicate[key] = item
        return duplicate
