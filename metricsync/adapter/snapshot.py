"""A snapshot of metrics at one moment, for another thread to compute while the originals go on.

`MetricsSnapshot(metrics)` runs on the training's thread, and does as little as it can. `ready_to_compute`
runs on the worker. It waits for the states to reach the host, and binds the copies to the background channel,
so that an ordinary `compute` on them does the rest.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from metricsync import sharded
from metricsync.adapter.api import wrap
from metricsync.adapter.binding import awaits_binding, bind, compute_collection, settle_identities
from metricsync.adapter.bound import (
    BoundMetric,
    ItemCopies,
    Nesting,
    bound_of,
    nodes_computed_with,
)
from metricsync.callsite import CallStack
from metricsync.comm import Channel, Group, background_channel_for, make_tag
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children, is_virtual, record_event, write_counts
from metricsync.errors import StateError
from metricsync.matching import Availability, Captured, Loans, Shardable, SyncHistory
from metricsync.search import LOGGED_HPARAMS, Node, copy_metrics, leading_to_metrics, walk
from metricsync.state import draws_in_compute
from metricsync.sync_fn import is_ours
from metricsync.tensors import CPU, HostCopy

_NOT_COPIED = tm.BOOKKEEPING | tm.SETTINGS | {LOGGED_HPARAMS}
_POLL_SECONDS = 0.001
_REMEMBERED_VALUES = 256  # more than the calls that can be pending


class BackgroundMemory:
    """What one background compute of a metric leaves for the next. Only the worker uses it."""

    def __init__(self) -> None:
        self.history = SyncHistory()
        self.resets = self.loads = 0  # the live metric's totals at the latest call
        self.attributes: dict[str, deque[object]] = {}  # the values that `compute` has given them, in turn


_memories: weakref.WeakKeyDictionary[BoundMetric, BackgroundMemory] = weakref.WeakKeyDictionary()


class _BindingAtCall(NamedTuple):
    """What the worker needs to bind a copy, as it was at the call."""

    original: BoundMetric
    metric: Metric  # the copy
    channel: Channel | None
    fields: dict[str, object]  # of the original's binding
    totals: tuple[int, int]  # its resets and loads
    attributes: dict[str, object]  # those that one `compute` leaves for the next
    generator_state: Tensor | None  # of torch's generator, if `compute` draws from it


class SnapshotBinding(BoundMetric):
    """The binding of a copy. It has its original's identity, and is in no registry."""

    is_snapshot = True

    def __init__(self, at_call: _BindingAtCall) -> None:
        self.metric, self.original, self._channel = at_call.metric, at_call.original, at_call.channel
        vars(self).update(at_call.fields, _prefetched=None, collection=None, cached_on=None, local=())
        self.memory = _memories.setdefault(self.original, BackgroundMemory())
        self.history = self.memory.history
        self._totals, self._attributes = at_call.totals, at_call.attributes
        self._generator_state = at_call.generator_state
        vars(self.metric).update(
            distributed_available_fn=functools.partial(bool, self._channel), process_group=None
        )

    def channel(self) -> Channel | None:
        return self._channel

    def obstacle_to_lending(self, channel: Channel) -> Availability | None:
        return Availability.BUSY

    def _capture(
        self, call: CallStack | None, has_cached_value: bool, shardable: Shardable | str, dict_key: str
    ) -> Captured:
        captured = super()._capture(call, has_cached_value, shardable, dict_key)
        return captured._replace(generator_state=self._generator_state)

    @contextlib.contextmanager
    def following_earlier_calls(self) -> Iterator[None]:
        """Take up what happened between the last background compute and this one, and hand on in turn."""
        memory, (resets, loads) = self.memory, self._totals
        if resets != memory.resets:
            self.history.note_reset(updates=1)
        if loads != memory.loads:
            self.history.note_load()
        memory.resets, memory.loads = resets, loads
        for name, value in self._attributes.items():
            # An earlier call may have been pending, and have changed the attribute since it was copied.
            if any(value is earlier for earlier in memory.attributes.get(name, ())):
                vars(self.metric)[name] = memory.attributes[name][-1]
            else:
                memory.attributes[name] = deque([value], _REMEMBERED_VALUES)
        try:
            yield
        finally:
            if self._channel:
                self._channel.state(Loans).discard(self)
        live = vars(self.original.metric)
        for name in self._attributes:
            values = memory.attributes[name]
            values.append(vars(self.metric)[name])
            if any(live[name] is value for value in values):  # else the training's thread has replaced it
                live[name] = values[-1]


class _HostTransfer:
    """A copy to the host that has been queued on the training's stream, and the event that follows it."""

    def __init__(self, host_copy: HostCopy) -> None:
        host_copy.start()
        self._copy = host_copy
        self._event: torch.Event | None = record_event(host_copy.device)

    def finish(self) -> None:
        if self._event is None:
            return
        # A thread starts on device 0. Querying or freeing an event would make a context of 500 MiB there.
        if set_device := getattr(getattr(torch, self._copy.device.type), "set_device", None):
            set_device(self._copy.device)
        while not self._event.query():
            time.sleep(_POLL_SECONDS)
        self._copy.finish()
        self._event = None
        _unfinished.remove(self)


# Later calls reuse the copies of list items, so they finish any transfer that a failed call has left.
_unfinished: list[_HostTransfer] = []


class _WithheldNetwork(nn.Module):
    """Takes the place of a network, which the training goes on changing, and which is on another device."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self._owner = owner

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise StateError(
            f"The compute() of {self._owner} uses a network or a layer, which cannot be done in the "
            "background, since the training may be changing it. Use metricsync.compute for it."
        )

    forward = named_modules = state_dict = to = train = __getitem__ = __iter__ = refuse

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self.refuse()


class _Leaves:
    """Copies what metrics hold besides other metrics: tensors, arrays and networks."""

    def __init__(self) -> None:
        self.host_copies: dict[torch.device, HostCopy] = {}
        self.item_copies: dict[BoundMetric, ItemCopies] = {}
        self.networks: dict[int, list[_WithheldNetwork]] = {}  # by the id of the module that holds them
        self._tensors: dict[int, Tensor] = {}  # by the original's id, as two metrics may keep the same batch

    def copy(self, value: object, owner: nn.Module | None) -> object:
        if isinstance(value, Tensor):
            return self._copy_to_host(value)
        if isinstance(value, list):
            return self._copy_items(value, None if owner is None else bound_of(owner))
        if isinstance(value, nn.Module):
            return self._withhold(value, owner)
        return value.copy() if isinstance(value, (set, bytearray, np.ndarray)) else value

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        """For the tensors that `copy_metrics` does not pass one by one, and so cannot tell are the same."""
        if (duplicate := self._tensors.get(id(tensor))) is None:
            duplicate = self._tensors[id(tensor)] = self._copy_to_host(tensor)
        return duplicate

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        """A CPU tensor. One for an accelerator's is filled only when the transfer is finished."""
        if tensor.is_cpu or tensor.is_meta:
            return tensor.clone()
        if tensor.layout is not torch.strided or tensor.is_quantized or is_virtual(tensor):
            return tensor.cpu()  # it has no plain bytes to join
        if (device := tensor.device) not in self.host_copies:
            self.host_copies[device] = HostCopy(device)
        return self.host_copies[device].add(tensor)

    def _copy_items(self, items: list[Tensor], bound: BoundMetric | None) -> list[Tensor]:
        """An item may be a buffer that the loop reuses, so it is copied too: though only once.

        A tensor that was made in inference mode does not count the writes to it. Its copy is kept only if the
        metric's `update` is a built-in one, as those never write to an item.
        """
        if bound and not any(map(Tensor.is_inference, items)):
            writes = write_counts(items)
        elif bound and type(bound.metric).update.__module__.startswith(("torchmetrics.", "metricsync.")):
            writes = [0 if item.is_inference() else write_counts([item])[0] for item in items]
        else:
            return list(map(self.copy_tensor, items))
        keys, earlier = list(zip(map(id, items), writes)), bound.item_copies
        pairs = [earlier.get(key) or (item, self.copy_tensor(item)) for key, item in zip(keys, items)]
        self.item_copies.setdefault(bound, {}).update(zip(keys, pairs))
        return [duplicate for _, duplicate in pairs]

    def _withhold(self, module: nn.Module, owner: nn.Module | None) -> nn.Module:
        """A module without tensors, such as an activation, is shared. So are a tracker's earlier steps."""
        if isinstance(module, (Metric, MetricCollection)):
            return module
        if next(itertools.chain(module.parameters(), module.buffers()), None) is None:
            return module
        self.networks.setdefault(id(owner), []).append(withheld := _WithheldNetwork(type(owner).__name__))
        return withheld


class MetricsSnapshot:
    """Copies of some metrics, as they are when this is made.

    Making it waits for no accelerator: each one's tensors go to the host in one queued transfer.
    """

    def __init__(self, metrics: Mapping[Any, nn.Module]) -> None:
        self.metrics: list[Metric] = []  # the copies
        self.generator_state: Tensor | None = None  # of torch's generator, if a `compute` draws from it
        self._bindings: list[_BindingAtCall] = []
        self._channels: dict[Group, Channel | None] = {}
        self._collections: list[MetricCollection] = []
        containers, leaves = set(map(id, metrics.values())), _Leaves()
        declarations: dict[int, Any] = {}
        for module in metrics.values():
            containers |= leading_to_metrics(_bind_for_the_background(module))
        with torch.inference_mode(False), torch.no_grad():
            self.named, modules = copy_metrics(metrics, leaves.copy, containers, _NOT_COPIED)
            for original, duplicate in modules:
                if isinstance(original, Metric):
                    self._prepare(original, cast(Metric, duplicate), leaves, declarations)
                elif isinstance(duplicate, MetricCollection) and "compute" in vars(original):
                    self._collections.append(duplicate)
            _unfinished.extend(map(_HostTransfer, leaves.host_copies.values()))
        self._transfers = list(_unfinished)
        for binding in self._bindings:  # only now, when the copies are sure to be filled
            binding.original.item_copies = leaves.item_copies.get(binding.original, {})
        self.channels = list(filter(None, self._channels.values()))
        self._channels.clear()

    @contextlib.contextmanager
    def ready_to_compute(self) -> Iterator[Mapping[Any, nn.Module]]:
        """The copies by their keys, on the CPU and ready to compute."""
        first = min(self.channels, key=lambda channel: channel.sort_key, default=None)
        # A rank that failed here in silence would be one call ahead of the others from then on.
        tag = make_tag("states on the host", lambda: "a compute in the background")
        with first.before_opening(tag) if first else contextlib.nullcontext():
            for transfer in self._transfers:
                transfer.finish()
        bindings = list(map(SnapshotBinding, self._bindings))
        for binding in bindings:
            bind(binding)
        for metric in self.metrics:
            tm.wrap_methods(metric)
        for collection in self._collections:
            vars(collection)["compute"] = functools.partial(compute_collection, collection)
        with contextlib.ExitStack() as stack:
            for binding in bindings:
                stack.enter_context(binding.following_earlier_calls())
            stack.callback(self._release)
            yield self.named

    def _release(self) -> None:
        """A metric and its methods form a cycle, which would keep the states until the next collection."""
        for metric in self.metrics:
            vars(metric).update(dict.fromkeys(tm.state_names(metric)))

    def _prepare(
        self, live: Metric, duplicate: Metric, leaves: _Leaves, declarations: dict[int, Any]
    ) -> None:
        if networks := leaves.networks.get(id(live)):
            _refuse_if_compute_names(networks, duplicate)
        sharded.try_out(live)  # on the worker, that would swallow the loop's output
        tm.prepare_copy(duplicate, CPU, declarations)
        bound = bound_of(live)
        if live.device != CPU and _may_read_defaults(bound):
            for name, default in tm.defaults(live).items():
                if isinstance(default, Tensor):
                    tm.defaults(duplicate)[name] = leaves.copy_tensor(default)
        self.metrics.append(duplicate)
        if bound:
            self._bindings.append(self._record_binding(bound, duplicate))

    def _record_binding(self, bound: BoundMetric, duplicate: Metric) -> _BindingAtCall:
        live, channel = bound.metric, None
        if bound.syncs_in_compute and tm.compute_would_sync(live) and live.distributed_available_fn():
            if (group := live.process_group) not in self._channels:
                self._channels[group] = background_channel_for(group)
            channel = self._channels[group]
        # The layout comes first, so that it is made once, and is among the fields.
        attributes = {name: vars(live)[name] for name in bound.layout.quirks.set_by_compute}
        totals = bound.history.total_resets, bound.history.total_loads
        if draws := draws_in_compute(live):
            self.generator_state = torch.get_rng_state()
        state = self.generator_state if draws else None
        return _BindingAtCall(bound, duplicate, channel, vars(bound).copy(), totals, attributes, state)


def _may_read_defaults(bound: BoundMetric | None) -> bool:
    """They are read to tell whether a rank with no update is idle, and when a parent resets its child."""
    return bound is None or not bound.updates or bound.nesting is not Nesting.FREE


def _refuse_if_compute_names(networks: list[_WithheldNetwork], metric: Metric) -> None:
    """Raise now if the code of `compute` names a network. Any other use of one fails the future later."""
    attributes = vars(metric) | children(metric)
    used = {name: attributes.get(name) for name in _attributes_used_by_compute(type(metric))}
    for node in walk(used):
        if isinstance(node.module, _WithheldNetwork) and node.module in networks:
            node.module.refuse()


@functools.lru_cache(maxsize=256)
def _attributes_used_by_compute(cls: type) -> frozenset[str]:
    """Each `self.name` in the class's `compute`, and in the methods and properties that it uses in turn."""
    used, waiting = {"compute"}, ["compute"]
    while waiting:
        name = waiting.pop()
        for base in cls.__mro__[: cls.__mro__.index(Metric)]:
            member: Any = vars(base).get(name)
            code = getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None)
            if code is None:
                continue
            if code.co_argcount:
                waiting += (new := set(_attributes_of(code.co_varnames[0], code)) - used)
                used |= new
            if "super" not in code.co_names:
                break
    return frozenset(used)


def _attributes_of(variable: str, code: CodeType) -> Iterator[str]:
    for load, then in itertools.pairwise(dis.get_instructions(code)):
        # From Python 3.13 on, one instruction may load two variables.
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
        if loaded == (variable,) and then.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield then.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _attributes_of(variable, constant)


def _bind_for_the_background(module: nn.Module) -> list[Node]:
    nodes = nodes_computed_with(module)
    for node in nodes:
        if (bound := bound_of(node.module)) is None and awaits_binding(node.module):
            wrap(module)
            bound = bound_of(node.module)
        if bound or isinstance(node.module, Metric):
            _require_no_collectives(node.module, bound)
    settle_identities()
    return nodes


def _require_no_collectives(module: nn.Module, bound: BoundMetric | None) -> None:
    if bound is None or not is_ours(bound.metric.dist_sync_fn):
        cause = "has a dist_sync_fn of its own"
    elif bound.overrides_sync:
        cause = "has its own sync"
    elif bound.local:
        cause = f"was wrapped with local={list(bound.local)}"
    elif _has_replaced_compute(bound):
        cause = "has a compute() that was replaced on the instance"
    else:
        return
    raise StateError(
        f"{type(module).__name__} {cause}, so it may run collectives, which cannot be done in the "
        "background. Use metricsync.compute for it."
    )


def _has_replaced_compute(bound: BoundMetric) -> bool:
    """True if the user has assigned to `metric.compute`, after the metric was bound or before."""
    if type(bound.metric.compute) is not functools.partial:
        return True
    return bound.has_patched_compute and tm.has_stock_wrapper(bound.metric)
