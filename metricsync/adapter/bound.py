"""What metricsync keeps about one Metric instance, and how its states are captured and swapped."""

from __future__ import annotations

import enum
import functools
import itertools
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync import settings, sharded
from metricsync.callsite import CallStack
from metricsync.comm import Channel, channel_for, channel_if_open, start_stack_reporter
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children
from metricsync.matching import (
    Availability,
    Captured,
    History,
    Result,
    Shardable,
    Snapshot,
    SyncHistory,
    TrackedMetric,
    live_metrics,
)
from metricsync.search import Node, unbound_copy, walk
from metricsync.state import Layout, Replica, draws_in_compute, layout_of, start_of
from metricsync.sync_fn import is_ours
from metricsync.tensors import CPU

# By the id of an item of a list state, and how often it had been written to: the item, and a copy of it.
ItemCopies = dict[tuple[int, int], tuple[Tensor, Tensor]]
# Their `compute` computes each child as it stands. Any other parent may change a child first.
_PLAIN_WRAPPERS = frozenset({
    "BootStrapper", "ClasswiseWrapper", "CompositionalMetric", "MetricInputTransformer", "MinMaxMetric",
    "MultioutputWrapper", "MultitaskWrapper",
})  # fmt: skip


class Nesting(enum.Enum):
    """How a metric sits in its parent. The values are stored in pickles."""

    FREE = ""  # in no other Metric, or in one that computes it as it stands
    NESTED = "nested"  # in a Metric that may fill it during its own compute
    WINDOWED = "windowed"  # in Running, which does


class ComputeCall:
    """What a running `compute` leaves for the `sync` that torchmetrics' wrapper calls inside it."""

    result: Result | None = None  # None if nothing was fetched ahead
    # None of the user's code runs between the fetch and the wrapper's `sync`, so that just takes the result.
    sync_takes_result = False
    fingerprint: Snapshot | None = None  # taken instead if the user's code may change the states first
    # For a class that syncs in its own way: where the call comes from, and the value from before it.
    stack: CallStack | None = None
    cached_value: object = None
    pretends_update = False  # the update count of an idle rank has been raised by one


class BoundMetric(TrackedMetric):
    """A Metric whose sync metricsync has taken over."""

    __slots__ = ("metric",)  # so that no dict of ours holds the metric under a key
    is_snapshot = False  # True of the copy that `async_compute` hands to its worker

    def __init__(self, metric: Metric, nesting: Nesting) -> None:
        tm.verify()
        cls = type(metric)
        self.metric, self.nesting = metric, nesting
        self.history = SyncHistory()
        self.overrides_sync = cls.sync is not Metric.sync or tm.has_own_sync_dist(cls)
        self.syncs_in_compute = tm.syncs_in_compute(cls)
        self.has_patched_compute = False  # its `compute` is more than the class's in torchmetrics' wrapper
        self.has_inherited_path = False  # a copy starts with the path of its original
        self.collection: weakref.ref[MetricCollection] | None = None  # its parent, if that is a collection
        self.cached_on: weakref.ref[Channel] | None = None  # where the data of its cached value came from
        self.call: ComputeCall | None = None  # the `compute` that is running, if that is one that syncs
        # The states that stay on their rank. None if the user has not passed `local=`.
        self.local: tuple[str, ...] | None = None
        self.item_copies: ItemCopies = {}  # from its latest `async_compute`
        self.replica: Replica | None = None  # if a BootStrapper has updated it
        self._prefetched: tuple[Result, Snapshot] | None = None
        self._starts: dict[str, Tensor | None] = {}
        self._layout = Layout()
        self._declared: dict[str, object] | None = None  # what the layout was made from
        self._warned: set[str] = set()
        for name in tm.state_names(metric):
            self.note_state(name)
        start_stack_reporter()

    @property
    def updates(self) -> int:
        return getattr(self.metric, tm.UPDATE_COUNT, 0)

    @property
    def layout(self) -> Layout:
        """Its states and their reductions. This is made again if the metric has declared others since."""
        if tm.declared(self.metric) != self._declared:
            self._declared = dict(tm.declared(self.metric))
            self._layout = layout_of(self.metric, self.local or (), self._starts)
        return self._layout

    def values(self) -> list[object]:
        return list(map(getattr, itertools.repeat(self.metric), self.layout.reductions))

    def note_state(self, name: str) -> None:
        """Read a new state's default now, since later it may be on an accelerator, which would stall."""
        self._starts[name], self._declared = start_of(self.metric, name), None

    def keep_local(self, names: tuple[str, ...] | None) -> None:
        self.local, self._declared = names, None

    def channel(self) -> Channel | None:
        """The channel of its process group, or None if there is no other rank."""
        return channel_for(self.metric.process_group)

    def would_sync(self) -> bool:
        """Whether its next `compute` without a cached value would sync exactly the state that it has now."""
        metric = self.metric
        if self.overrides_sync or not (self.syncs_in_compute and tm.compute_would_sync(metric)):
            return False
        return metric.distributed_available_fn() and bool(self.layout.reductions)

    def leaves_sync_to_us(self) -> bool:
        """Whether its `compute` communicates only through our `sync`, so a result can be fetched ahead.

        That is not so if the class overrides the sync, if the user has replaced it on the instance, or if the
        metric has no states of its own and may compute members instead.
        """
        get = vars(self.metric).get
        has_our_methods = type(get("sync")) is type(get("sync_context")) is InstanceMethod
        if self.overrides_sync or not (has_our_methods and is_ours(get("dist_sync_fn"))):
            return False
        return not self.syncs_in_compute or bool(self.layout.reductions)

    def end_pretended_update(self, call: ComputeCall) -> None:
        """Take back the update that `computing._fetch_ahead` has counted on an idle rank."""
        call.pretends_update = False
        tm.add_to_update_count(self.metric, -1)

    def can_travel_with_others(self) -> bool:
        """True if it is of a kind that can be prefetched, whether or not it would sync just now."""
        return self.nesting is Nesting.FREE and self.leaves_sync_to_us()

    def can_prefetch(self) -> bool:
        """True if its states can be exchanged before its `compute`. A parent metric may yet fill a child."""
        return self.nesting is Nesting.FREE and self.would_sync()

    def needs_prefetch(self) -> bool:
        """True if it can be prefetched, and no enclosing call has done that already."""
        return self.can_prefetch() and (self._prefetched is None or self.held_result() is None)

    def capture(self, call: CallStack | None = None, dict_key: str = "") -> Captured:
        """Describe the states for a `compute`, which can also use a value that was computed in shards.

        Given the `call`, its cached value may serve too, if no other rank has new data.
        """
        has_cached_value = call is not None and tm.has_cached_value(self.metric)
        return self._capture(call, has_cached_value, self._shardable(), dict_key)

    def capture_states(self) -> Captured:
        """Describe the states for a `sync`, which needs the merged states themselves."""
        return self._capture(
            self.call.stack if self.call else None, False, "the call needs the states themselves", ""
        )

    def obstacle_to_lending(self, channel: Channel) -> Availability | None:
        if not self.would_sync() or channel_if_open(self.metric.process_group) is not channel:
            return Availability.BUSY
        if self.collection and (collection := self.collection()) is not None:
            tm.follow_leader(self.metric, collection)
        return Availability.UNFINISHED if self.nesting is not Nesting.FREE and not self.updates else None

    def hold(self, result: Result | None) -> None:
        """Keep a result for the next `compute` or `sync`, which then needs no exchange."""
        self._prefetched = None if result is None else (result, Snapshot(self))

    def held_result(self) -> Result | None:
        """The result that `hold` was given, unless the states have changed since."""
        held = self._prefetched
        return held[0] if held and held[1].matches(self) else None

    def result_for_sync(self) -> Result | None:
        """What the running `compute` has fetched, or else what is held."""
        if (call := self.call) and call.result is not None:
            return call.result if call.fingerprint is None or call.fingerprint.matches(self) else None
        return self.held_result()

    def note_channel(self, channel: Channel | None) -> None:
        """Drop a cached value that came from another group of ranks. Once the job has ended, it stays."""
        if (self.cached_on and self.cached_on()) is not channel and dist.is_initialized():
            tm.drop_cached_value(self.metric)
            self.cached_on = weakref.ref(channel) if channel else None

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self.identity.label} {text}", stacklevel=2)

    def _capture(
        self, call: CallStack | None, has_cached_value: bool, shardable: Shardable | str, dict_key: str
    ) -> Captured:
        metric, layout = self.metric, self.layout
        attributes = layout.quirks.attributes
        return Captured(
            self.identity,
            self._history_to_send(call),
            layout,
            list(map(getattr, itertools.repeat(metric), layout.reductions)),
            tm.defaults(metric),
            self.updates,
            CPU if metric.compute_on_cpu else metric.device,
            {name: getattr(metric, name, None) for name in attributes} if attributes else {},
            self.nesting is Nesting.WINDOWED,
            has_cached_value,
            shardable,
            dict_key,
            torch.get_rng_state() if draws_in_compute(metric) else None,
            self.replica,
        )

    def _history_to_send(self, call: CallStack | None) -> History:
        if tm.in_forward(self.metric):
            return History()
        history = self.history.summary(call)
        if self.nesting is Nesting.FREE:
            return history
        # A parent resets its child as often as it likes, so the number of resets means nothing.
        return history._replace(failed=False, resets=0, resets_before_exchange=0)

    def _shardable(self) -> Shardable | str:
        metric, limit = self.metric, settings.current.shard_above
        if reason := sharded.why_not_shardable(metric):
            return reason
        if self.overrides_sync or self.has_patched_compute or self.local:
            return "it has its own sync or compute, or local states"
        limit = sharded.break_even_bytes(metric) if limit is None else limit
        return Shardable(
            unbound_copy(metric), sharded.describe_compute(metric), sharded.state_bytes(metric), limit
        )


class InstanceMethod(functools.partial[Any]):
    """A method of one instance. A copy holds an empty tuple in its place until it is bound."""

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()


def bound_of(module: nn.Module) -> BoundMetric | None:
    """None unless the module is a bound metric."""
    return getattr(vars(module).get(tm.WRAP_COMPUTE), "bound", None)


def live_bound_metrics() -> list[BoundMetric]:
    return [metric for metric in live_metrics if isinstance(metric, BoundMetric)]


def is_plain_wrapper(metric: Metric) -> bool:
    """True of torchmetrics' wrappers that compute their children as they stand, such as MinMaxMetric."""
    compute = type(metric).compute
    owner = compute.__qualname__.removesuffix(".compute")
    return compute.__module__.startswith("torchmetrics.") and owner in _PLAIN_WRAPPERS


def metrics_computed_with(module: nn.Module, dict_key: str = "") -> dict[BoundMetric, str]:
    """The bound metrics that computing the module may sync, in an order that all ranks share.

    Given a `dict_key`, each comes with its own key beneath that one.
    """
    nodes = nodes_computed_with(module, dict_key)
    return {bound: dict_key and node.path for node in nodes if (bound := bound_of(node.module))}


def members_to_prefetch(container: nn.Module) -> list[BoundMetric]:
    """The members of a collection or a wrapper that can share an exchange, and have no result yet."""
    nodes = walk({"": container}, _computed_submodules, only_submodules=True)
    return [bound for node in nodes if (bound := bound_of(node.module)) and bound.needs_prefetch()]


def nodes_computed_with(module: nn.Module, dict_key: str = "") -> list[Node]:
    return walk({dict_key: module}, _computed_submodules)


def _computed_submodules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    inner = children(module)
    if inner and isinstance(module, MetricCollection):
        module.items(keep_base=True, copy_state=False)  # brings its compute groups up to date
    return dict(list(inner.items())[-1:]) if inner and isinstance(module, MetricTracker) else inner
