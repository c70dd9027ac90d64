"""Undoes a step that Lightning would not have taken, so that the user's objects end as they do without us."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import copy
import functools
import operator
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.adapter.bound import InstanceMethod, live_bound_metrics
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.python_names import Patches, replaced
from metricsync.data import generator_restorer
from metricsync.search import MODULE_ATTRIBUTES, Found, may_hold_metrics, metrics_in
from metricsync.tensors import CPU

_CONTAINERS = (dict, list, set, collections.deque, tuple)
_ATOMS = {bool, bytes, float, int, str, type(None)}
# An object that holds one of these is also changed from elsewhere, and that must not be undone.
_RUNS_ELSEWHERE = (threading.Thread, queue.Queue, concurrent.futures.Executor, socket.socket)
_STANDARD_LIBRARY = sys.stdlib_module_names - {"argparse", "collections", "types"}  # these have plain classes
_GENERATOR_PACKAGES = {"numpy", "random", "torch"}
_MODULE_LIBRARIES = {"abc", "builtins", "torch", "typing"}
# A container may hold a whole epoch's outputs, so only so much of the arrays in containers is copied.
_MOST_ARRAYS, _MOST_BYTES = 4096, 64 * 2**20


class SavedAttributes:
    """What some objects hold now: attributes, plain containers and objects, arrays and random generators.

    It leaves out parameters, the metrics that sync, and the objects of frameworks, such as data sets.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._restorers: list[Callable[[], object]] = []
        self._roots = {id(root): root for root in roots}
        # Each value comes with the length of the longest container on the way to it.
        self._waiting = collections.deque((root, 0) for root in self._roots.values())
        self._arrays: list[tuple[int, Tensor | NDArray[np.generic]]] = []
        seen = {}
        while self._waiting:
            value, length = self._waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._save(value, length)
        self._save_arrays()

    def restore(self) -> None:
        """Put back what has changed, in place. This can be done any number of times."""
        for restore in self._restorers:
            restore()

    def _save(self, value: Any, length: int) -> None:
        cls = type(value)  # `isinstance` would look through a proxy
        if _is_plain_array(value):
            self._arrays.append((length, value))
        elif issubclass(cls, _CONTAINERS):
            self._save_items(value, max(length, len(value)))
        elif issubclass(cls, nn.Module):
            self._save_module(value, length)
        elif id(value) in self._roots or _is_plain_object(value):
            self._save_attributes(value, length)
        elif _package_of(cls) in _GENERATOR_PACKAGES and (restore := generator_restorer(value)):
            self._restorers.append(restore)

    def _visit(self, values: Iterable[object], length: int) -> None:
        self._waiting.extend((value, length) for value in values if type(value) not in _ATOMS)

    def _save_items(self, container: Any, length: int) -> None:
        if isinstance(container, dict):
            self._restorers.append(functools.partial(_restore_dict, container, dict(container)))
        elif not isinstance(container, tuple):
            self._restorers.append(functools.partial(_restore_items, container, list(container)))
        self._visit(container.values() if isinstance(container, dict) else container, length)

    def _save_module(self, module: nn.Module, length: int) -> None:
        if _syncs(module):
            return
        self._visit([*module.children(), *module.buffers(recurse=False)], length)
        if isinstance(module, (MetricCollection, MetricTracker)) and any(map(_syncs, metrics_in(module))):
            return  # its compute groups must stay as its members' states are
        # torch's own modules, such as FSDP's wrapper, set themselves up in their first step.
        if any(_package_of(base) not in _MODULE_LIBRARIES for base in type(module).__mro__):
            self._save_attributes(module, length, unread=MODULE_ATTRIBUTES)
            for name, buffer in module.named_buffers(recurse=False):
                self._restorers.append(functools.partial(_restore_attribute, module, name, buffer))

    def _save_attributes(self, owner: object, length: int, unread: Iterable[str] = ()) -> None:
        attributes = getattr(owner, "__dict__", {})
        self._restorers.append(functools.partial(_restore_dict, attributes, dict(attributes)))
        self._visit((value for name, value in attributes.items() if name not in unread), length)
        for base in type(owner).__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType) and hasattr(owner, name):
                    value = getattr(owner, name)
                    self._restorers.append(functools.partial(_restore_attribute, owner, name, value))
                    self._visit([value], length)

    def _save_arrays(self) -> None:
        """Those in short containers come first, since they are the likeliest to be running totals."""
        count = size = 0
        for length, array in sorted(self._arrays, key=operator.itemgetter(0)):
            if length:
                if count == _MOST_ARRAYS or size + array.nbytes > _MOST_BYTES:
                    continue
                count, size = count + 1, size + array.nbytes
            if isinstance(array, Tensor):  # the copy takes none of the accelerator's memory
                self._restorers.append(functools.partial(_restore_tensor, array, array.to(CPU, copy=True)))
            else:
                self._restorers.append(functools.partial(np.copyto, array, array.copy()))


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_plain_array(value: object) -> bool:
    if type(value) is not Tensor:
        return type(value) is np.ndarray and value.flags.writeable
    if value.requires_grad or value.is_meta or value.is_nested or value.layout != torch.strided:
        return False
    # FSDP leaves views of memory that it has freed, and an expanded tensor cannot be written.
    return bool(value.untyped_storage().nbytes() >= value.nbytes > 0)


def _is_plain_object(value: object) -> bool:
    if not may_hold_metrics(value) or _package_of(type(value)) in _STANDARD_LIBRARY:
        return False
    parts = [value, *getattr(value, "__dict__", {}).values()]
    return not any(issubclass(type(part), _RUNS_ELSEWHERE) for part in parts)


def _are_same(items: Iterable[object], saved: Iterable[object]) -> bool:
    return all(map(operator.is_, items, saved))


def _restore_dict(now: dict[object, object], saved: dict[object, object]) -> None:
    if not (len(now) == len(saved) and _are_same(now, saved) and _are_same(now.values(), saved.values())):
        for key in now.keys() - saved.keys():
            del now[key]
        for key, value in saved.items():
            now[key] = value


def _restore_items(now: list[object] | set[object] | collections.deque[object], saved: list[object]) -> None:
    if not (len(now) == len(saved) and _are_same(now, saved)):
        now.clear()
        (now.update if isinstance(now, set) else now.extend)(saved)


def _restore_attribute(owner: object, name: str, saved: object) -> None:
    if getattr(owner, name, None) is not saved:
        setattr(owner, name, saved)


def _restore_tensor(now: Tensor, saved: Tensor) -> None:
    if now.shape != saved.shape:
        now.data = saved.to(now.device, copy=True)
    elif now.dtype == saved.dtype and not torch.equal(now.to(CPU), saved):
        now.copy_(saved)


def _copy_state(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _syncs(module: nn.Module) -> bool:
    return isinstance(module, Metric) and bool(module.sync_on_compute or module.dist_sync_on_step)


def local_metrics(found: Iterable[Found]) -> list[nn.Module]:
    """The metrics that do not sync and are no part of one that does: those found, and all bound ones."""
    every = [*(module for _, module, _ in found), *(bound.metric for bound in live_bound_metrics())]
    inside_synced = {id(inner) for metric in filter(_syncs, every) for inner in metrics_in(metric)}
    return [metric for metric in every if isinstance(metric, Metric) and id(metric) not in inside_synced]


class PaddedBatch:
    """Makes a batch's short steps and its whole step act on the synced metrics as one step would.

    Code such as `if batch_idx == 0: metric.reset()` runs in both, and must not wipe what the short step has
    counted. So a reset that is followed by an update takes effect in the short step only, and any other reset
    in the whole step only.

    If the short step creates a metric, undoing the step discards it. The whole step creates it again, and the
    new metric then gets the states of the discarded one.
    """

    def __init__(self) -> None:
        self._reset_early: set[int] = set()  # these are ids of metrics
        self._postponed: dict[int, Callable[[], None]] = {}
        self._counted: dict[str, Metric] = {}  # by path
        self._is_short = self._is_in_a_metric = False

    @contextlib.contextmanager
    def step(self, is_short: bool, local: Iterable[nn.Module]) -> Iterator[None]:
        self._is_short, self._postponed = is_short, {}
        unwatched = set(map(id, local))
        with Patches() as patches:
            for metric in (
                bound.metric for bound in live_bound_metrics() if id(bound.metric) not in unwatched
            ):
                for name, replacement in (
                    ("update", self._update),
                    ("forward", self._update),
                    ("reset", self._reset),
                ):
                    method = getattr(metric, name)
                    patch = functools.update_wrapper(InstanceMethod(replacement, id(metric), method), method)
                    patches.replace(metric, name, patch)
            yield

    def note_counted(self, found: Iterable[Found]) -> None:
        """Call this after the short step that counts, before it is undone."""
        for path, module, _ in found:
            if isinstance(module, MetricCollection):
                tm.link_compute_groups(module)
            elif isinstance(module, Metric) and _syncs(module):
                self._counted[path] = module

    def transfer_states(self, found: Iterable[Found]) -> None:
        """After the whole step, give each metric that it created again the states from the short step."""
        for path, new, _ in found:
            old = self._counted.get(path, new)
            if isinstance(new, Metric) and isinstance(old, type(new)) and old is not new:
                states = {name: getattr(old, name) for name in tm.own_defaults(old)}
                # The old members of a compute group share their states, and the new ones have yet to group.
                states = {name: _copy_state(value) for name, value in states.items()}
                tm.replace_state(new, states, {}, tm.count_updates(old))

    def _reset(self, key: int, reset: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        if self._is_short and not self._is_in_a_metric:
            self._postponed[key] = functools.partial(reset, *args, **kwargs)
        elif self._is_in_a_metric or key not in self._reset_early:
            reset(*args, **kwargs)

    def _update(self, key: int, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with replaced(self, _is_in_a_metric=True):  # `forward` calls `reset` itself
            if not self._is_short:
                self._reset_early.discard(key)
            elif (reset := self._postponed.pop(key, None)) and key not in self._reset_early:
                self._reset_early.add(key)
                reset()
            return method(*args, **kwargs)
