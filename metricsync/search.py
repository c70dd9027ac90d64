"""Finds the metrics that an object holds, whether as submodules or in plain attributes and containers."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.compat.torch_names import children

# DDP, torch.compile, FSDP, activation checkpointing and Fabric put the user's module under these names.
# Paths leave them out, so that a path is the same with the wrapper and without it.
_WRAPPED_UNDER = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_hparams_initial"}  # Lightning's copy, for loggers
# Their objects lead to the whole program, or to data, and not to the holder's own metrics.
_FRAMEWORKS = {"accelerate", "builtins", "lightning", "lightning_fabric", "logging", "metricsync", "numpy",
               "pytorch_lightning", "torch", "transformers"}  # fmt: skip
_DEEPEST = 4  # plain containers within one another
_ITEMS_TRIED = 100  # a container with no metric among so many items holds data


class Found(NamedTuple):
    path: str
    module: Metric | MetricCollection | MetricTracker
    is_inner: bool  # it is part of another that was found


def find_metrics(holders: Mapping[str, Any]) -> list[Found]:
    """Every metric, collection and tracker, parents first, each under the first path that leads to it."""
    search = _Search()
    for name, holder in holders.items():
        search.enter(holder, name)
    # Submodules come first, so that a second reference in a plain container does not change a path.
    while search.unsearched:
        holder, path = search.unsearched.popleft()
        search.look_in(_attributes(holder), path, _DEEPEST)
    return search.found


def metrics_in(module: nn.Module) -> Iterator[Metric]:
    """The module, if it is a Metric, and all those inside it. `modules()` would hash their states."""
    if isinstance(module, Metric):
        yield module
    for child in children(module).values():
        if child is not None:
            yield from metrics_in(child)


class _Search:
    def __init__(self) -> None:
        self.found: list[Found] = []
        self.unsearched: deque[tuple[Any, str]] = deque()  # holders whose plain attributes are still to do
        self._seen: set[int] = set()

    def enter(self, holder: Any, path: str, is_inner: bool = False) -> None:
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        if isinstance(holder, (Metric, MetricCollection, MetricTracker)):
            self.found.append(Found(path, holder, is_inner))
            is_inner = True
        elif not is_inner:
            self.unsearched.append((holder, path))
        if isinstance(holder, nn.Module):
            for key, child in sorted(children(holder).items(), key=lambda item: item[0]):
                if child is not None:
                    is_wrapped = key in _WRAPPED_UNDER or isinstance(holder, _PARALLEL)
                    self.enter(child, path if is_wrapped else _join(path, key), is_inner)

    def look_in(self, items: Iterable[tuple[str, Any]], path: str, depth: int) -> None:
        for key, value in items:
            if isinstance(value, nn.Module):
                self.enter(value, _join(path, key))
            elif depth and not isinstance(value, (Tensor, str, int, float)) and id(value) not in self._seen:
                self._seen.add(id(value))
                self.look_in(self._contents(value), _join(path, key), depth - 1)

    def _contents(self, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, (dict, list, tuple, deque)):
            if not _belongs_to_a_framework(value):
                yield from _attributes(value)
            return
        found_before = len(self.found)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for position, (key, item) in enumerate(items):
            if position == _ITEMS_TRIED and len(self.found) == found_before:
                return
            # The text of any other key may hold an address, which differs between ranks.
            yield str(key if isinstance(key, (str, int, float, tuple, enum.Enum)) else position), item


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, (dict, list, tuple)):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return ((str(key), item) for key, item in items)
    attributes = getattr(holder, "__dict__", {})
    return ((name, attributes[name]) for name in sorted(attributes) if name not in _MODULE_ATTRIBUTES)


def _belongs_to_a_framework(value: Any) -> bool:
    return any(str(cls.__module__).partition(".")[0] in _FRAMEWORKS for cls in type(value).__mro__[:-1])


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
