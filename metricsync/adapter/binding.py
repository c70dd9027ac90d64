"""Takes over a metric's sync, by putting our methods on that one instance.

The first half is those methods, and how they survive copies and pickles. `metric.compute()` arrives at
`MetricAdapter._compute`, and goes on in `compute_metric`. The second half finds the metrics to bind in a
module. The two share a file because each needs the other: a compute binds the members that a metric gains.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import BootStrapper, Running

from metricsync.adapter.bound import (
    BoundMetric,
    InstanceMethod,
    Nesting,
    bound_of,
    is_plain_wrapper,
    live_bound_metrics,
    members_to_prefetch,
    metrics_computed_with,
)
from metricsync.adapter.computing import (
    Compute,
    compute_metric,
    compute_or_replay,
    compute_together,
)
from metricsync.adapter.fillers import skip_fillers
from metricsync.adapter.syncing import (
    empty_window,
    refusing_recounts,
    run_class_sync,
    sync_dist,
    sync_states,
    take_result,
)
from metricsync.comm import Channel, Group, channel_for, run_eagerly
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torch_names import children, decline_child
from metricsync.errors import SyncError, VersionError
from metricsync.matching import Identity, Origin, find_keys, find_origin, live_metrics
from metricsync.search import (
    Link,
    Node,
    copy_metrics,
    has_plain_containers,
    is_built_in,
    link_to_submodule,
    metrics_in,
    walk,
)
from metricsync.sharded import corrected_compute
from metricsync.state import Replica, order_of_replicas, reorder_replicas
from metricsync.sync_fn import GatherFunction, dist_sync_fn, is_ours

_T = TypeVar("_T")
_PICKLE_FORMAT = 2


def bind(bound: BoundMetric) -> MetricAdapter:
    """Put our methods on this one instance, where they hide those of its class."""
    metric, adapter = bound.metric, MetricAdapter(bound)
    methods = {
        "add_state": InstanceMethod(adapter.add_state),
        "sync": InstanceMethod(adapter.sync),
        "reset": InstanceMethod(adapter.reset),
        tm.SYNC_DIST: InstanceMethod(adapter.sync_dist),
        tm.STEP_FORWARD: InstanceMethod(adapter.forward_with_step_sync),
    }
    for name in (tm.LOAD_STATES, "merge_state"):
        if hasattr(type(metric), name):
            methods[name] = InstanceMethod(adapter.load, getattr(type(metric), name))
    if type(metric).sync_context is Metric.sync_context:
        methods["sync_context"] = InstanceMethod(_SyncContext, metric)
    vars(metric).update(methods, **{tm.WRAP_COMPUTE: adapter})
    return adapter


def unshare(metric: Metric) -> None:
    """Spawning puts CPU tensors in shared memory, where every rank would add into the same one."""
    for name in tm.defaults(metric):
        value = getattr(metric, name)
        if isinstance(value, Tensor) and value.is_cpu and not value.is_sparse and value.is_shared():
            setattr(metric, name, value.clone())


class MetricAdapter:
    """Our methods for one metric.

    It is stored on the metric as `_wrap_compute`, which torchmetrics calls with the bound `compute` from both
    `__init__` and `__setstate__`. That is how copies and unpickled metrics come to be bound.
    """

    def __init__(self, bound: BoundMetric) -> None:
        self.bound, self._metric = bound, bound.metric
        self._is_built_in = is_built_in(bound.metric)
        self._step_errors: list[BaseException] | None = None  # a list while `forward` must not be interrupted

    def __call__(self, compute: MethodType) -> Compute:
        if compute.__self__ is not self._metric:  # copy.copy hands the copy this very object
            return self.__deepcopy__({})(compute)
        return self.around(self._in_stock_wrapper(compute))

    def _in_stock_wrapper(self, compute: Compute) -> Compute:
        wrapped: Compute = getattr(type(self._metric), tm.WRAP_COMPUTE)(self._metric, compute)
        return wrapped

    def around(self, compute: Compute) -> Compute:
        """The function that becomes `metric.compute`, given the one that torchmetrics has wrapped."""
        if isinstance(self._metric, BootStrapper):
            update = self._metric.update
            vars(self._metric)["update"] = functools.update_wrapper(
                InstanceMethod(_resample_independently, self._metric, update), update
            )
        skip_fillers(self.bound)
        if is_plain_wrapper(self._metric):
            return functools.update_wrapper(
                functools.partial(_compute_container, self._metric, compute), compute
            )
        own = getattr(compute, "__wrapped__", None)
        # This is false if the user's code is around it, such as a decorator that was put on the instance.
        wraps_own_method = getattr(own, "__self__", None) is self._metric
        if own is None or not (wraps_own_method and tm.has_stock_wrapper(self._metric)):
            self.bound.has_patched_compute = True
        else:
            inner = functools.partial(compute_or_replay, self.bound, corrected_compute(self._metric) or own)
            compute = self._in_stock_wrapper(functools.update_wrapper(inner, own))
        return functools.update_wrapper(functools.partial(self._compute, compute), compute)

    def _compute(self, wrapped_compute: Compute, /, *args: object, **kwargs: object) -> object:
        """`metric.compute()` arrives here. It readies the metric, and goes on to `compute_metric`."""
        if not tm.compute_would_sync(self._metric):  # as inside `forward`, or with sync_on_compute=False
            return wrapped_compute(*args, **kwargs)
        if args or kwargs:
            wrapped_compute = functools.partial(wrapped_compute, *args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._compute)(wrapped_compute)
        bound = self.bound
        if not (self._is_built_in or bound.is_snapshot):
            _bind_plain_members(bound)
        if live_metrics.newcomers and bound.would_sync():
            settle_before_exchange([bound])
        if not self._is_built_in and bound.local is None:  # a user's class may gather its items itself
            return refusing_recounts(bound, compute_metric, bound, wrapped_compute)
        return compute_metric(bound, wrapped_compute)

    def add_state(self, name: str, *args: Any, **kwargs: Any) -> None:
        type(self._metric).add_state(self._metric, name, *args, **kwargs)
        self.bound.note_state(name)

    def sync(
        self,
        dist_sync_fn: GatherFunction | None = None,
        process_group: Group = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        """Replaces `Metric.sync`, for the user and for torchmetrics' wrapper around `compute`."""
        bound, call = self.bound, self.bound.call
        if call and call.pretends_update:
            bound.end_pretended_update(call)
        try:
            if call and call.sync_takes_result:
                take_result(bound, call)
            else:
                self._sync_now(dist_sync_fn, process_group, should_sync, distributed_available)
        except (SyncError, KeyboardInterrupt) as error:
            if self._step_errors is not None:
                self._step_errors.append(error)
                return
            empty_window(bound)
            raise

    def _sync_now(
        self,
        function: GatherFunction | None,
        group: Group,
        should_sync: bool,
        distributed_available: Callable[[], bool] | None,
    ) -> None:
        metric, bound = self._metric, self.bound
        if tm.in_forward(metric):  # the reset that `forward` has just made ends no epoch
            bound.history.forget_latest_reset()
        if should_sync and tm.is_synced(metric):
            raise TorchMetricsUserError("The Metric has already been synced.")
        will_sync = should_sync and (distributed_available or metric.distributed_available_fn or bool)()
        if will_sync and live_metrics.newcomers:
            run_eagerly(settle_before_exchange, [bound], group)
        if bound.overrides_sync or not is_ours(function):
            run_eagerly(run_class_sync, bound, function, group, should_sync, distributed_available)
        elif will_sync:
            run_eagerly(sync_states, bound, group)

    def sync_dist(self, dist_sync_fn: GatherFunction | None = None, process_group: Group = None) -> None:
        """Replaces `_sync_dist`, which a class's own `sync` calls."""
        settle_before_exchange([self.bound], process_group)
        sync_dist(self.bound, dist_sync_fn, process_group)

    def reset(self, *args: object, **kwargs: object) -> object:
        self.bound.history.note_reset(self._metric.update_count)
        self.bound.item_copies = {}
        return type(self._metric).reset(self._metric, *args, **kwargs)

    def load(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Replaces the methods that bring data without an update: loading a state dict, and `merge_state`."""
        before = self.bound.values()
        result = method(self._metric, *args, **kwargs)
        if any(map(operator.is_not, before, self.bound.values())):
            self.bound.history.note_load()
        return result

    def forward_with_step_sync(self, *args: object, **kwargs: object) -> object:
        """Replaces the `forward` that dist_sync_on_step selects, so that a failed sync loses no data."""
        forward = getattr(type(self._metric), tm.STEP_FORWARD)
        if not self._metric.dist_sync_on_step:
            return forward(self._metric, *args, **kwargs)
        # The running total is in a local variable of `forward`, so let it finish before raising.
        errors = self._step_errors = []
        try:
            value = forward(self._metric, *args, **kwargs)
        finally:
            self._step_errors = None
        if errors:
            raise errors.pop()
        return value

    def __deepcopy__(self, memo: dict[int, Any]) -> _AdapterProxy:
        bound = self.bound
        collection = memo.get(id(bound.collection())) if bound.collection else None
        group = self._metric.process_group
        memo[id(group)] = group  # a process group cannot be copied, so the copy shares it
        return _AdapterProxy(
            bound.identity,
            bound.nesting,
            bound.local,
            keeps_identity=False,
            collection=collection,
            cached_on=bound.cached_on,
        )

    def __reduce__(self) -> tuple[object, ...]:
        identity = self.bound.identity
        position = identity.ordinal, identity.ordinal, 1  # the format has two fields that are no longer read
        fields = *identity.origin, identity.path, identity.cls, *position, self.bound.nesting.value
        return restore, (_PICKLE_FORMAT, *fields, self.bound.local)


def _resample_independently(
    bootstrap: BootStrapper, update: Callable[..., None], /, *args: object, **kwargs: object
) -> None:
    """A BootStrapper's `update`, whose draws must not match another rank's. `state/draws.py` says how."""
    by_replica = list(map(metrics_in, bootstrap.metrics))
    order = order_of_replicas(bootstrap, by_replica[0][-1])  # a wrapper's members come after it
    first = [bound for member in by_replica[0] if (bound := bound_of(member))]
    with contextlib.ExitStack() as undo:
        if is_plain_wrapper(bootstrap) and all(map(BoundMetric.can_travel_with_others, first)):
            _ready_for_shuffling(bootstrap, by_replica, order)
        else:
            reorder_replicas(bootstrap, order, undo)
        update(*args, **kwargs)


def _ready_for_shuffling(bootstrap: BootStrapper, by_replica: list[list[Metric]], order: list[int]) -> None:
    """Let the next exchange send the replicas in this order, if it finds that ranks share a seed."""
    is_first_update = not any(member.update_called for members in by_replica for member in members)
    for position, members in enumerate(by_replica):
        for index, member in enumerate(members):
            if (bound := bound_of(member)) and (is_first_update or bound.replica is None):
                siblings, seed = (id(bootstrap), index), torch.initial_seed()
                bound.replica = Replica(siblings, len(order), position, order[position], seed)
            tm.drop_cached_value(member)  # so that one that draws no row is sent too


@dataclasses.dataclass
class _AdapterProxy:
    """What a pickled or copied metric holds for its adapter. `__setstate__` calls it to bind the copy."""

    identity: Identity
    nesting: Nesting
    local: tuple[str, ...] | None
    keeps_identity: bool
    collection: MetricCollection | None = None
    cached_on: weakref.ref[Channel] | None = None

    def __call__(self, compute: MethodType) -> Compute:
        metric = compute.__self__
        assert isinstance(metric, Metric)
        for name in tm.SHADOWED:
            if type(vars(metric).get(name)) is tuple:  # what an `InstanceMethod` has left
                del vars(metric)[name]
        adapter, identity = bind(BoundMetric(metric, self.nesting)), self.identity
        if not (self.keeps_identity and live_metrics.add_as(adapter.bound, identity)):
            origin = find_origin()._replace(name=identity.origin.name)
            live_metrics.add(adapter.bound, origin, identity.path, identity.cls)
            adapter.bound.has_inherited_path = True
        adapter.bound.keep_local(self.local)
        adapter.bound.cached_on = self.cached_on
        if self.collection is not None:
            adapter.bound.collection = weakref.ref(self.collection)
        unshare(metric)
        return adapter(compute)


def restore(version: int, *fields: Any) -> _AdapterProxy:
    """Unpickles an adapter."""
    if version > _PICKLE_FORMAT:
        raise VersionError(
            f"This metric was pickled by a newer metricsync (format {version}). Upgrade metricsync."
        )
    name, frames, call_site, path, cls, ordinal, _, _, nesting = fields[:9]
    local = fields[9] if version >= 2 else None
    identity = Identity(Origin(name, frames, call_site), path, cls, ordinal)
    return _AdapterProxy(identity, Nesting(nesting), local, keeps_identity=True)


restore.__module__ = "metricsync.binding"  # the path that pickles store


def without_bindings(value: _T) -> _T:
    """The value, with a stock copy in the place of each metric or collection that it holds.

    Whatever holds none is returned as it is, and the copies share their tensors with the originals.
    """
    stripped, modules = copy_metrics(value)
    for original, duplicate in modules:
        attributes = vars(original) | vars(duplicate)  # with any method that the user has put on the instance
        state = {name: item for name, item in attributes.items() if not _is_our_patch(item)}
        vars(duplicate).clear()
        if isinstance(duplicate, Metric):
            # As on unpickling, which wraps the class's `update` and `compute` for the new instance.
            state = {name: item for name, item in state.items() if name not in ("update", "compute")}
            duplicate.__setstate__({"dist_sync_fn": None, **state, "process_group": None})
        else:
            vars(duplicate).update(state)
    return stripped


def _is_our_patch(attribute: object) -> bool:
    owners = (
        [type(attribute), attribute.func] if isinstance(attribute, functools.partial) else [type(attribute)]
    )
    return any(str(getattr(owner, "__module__", "")).partition(".")[0] == "metricsync" for owner in owners)


class _SyncContext(contextlib.ContextDecorator):
    """Replaces `Metric.sync_context`.

    Unlike stock's, it unsyncs after an error too, or the next update would add to everyone's data. It is a
    class because every compute enters it, and a generator costs twice as much.
    """

    def __init__(
        self,
        metric: Metric,
        dist_sync_fn: GatherFunction | None = None,
        process_group: Group = None,
        should_sync: bool = True,
        should_unsync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        self._metric, self._should_unsync = metric, should_unsync
        self._sync_arguments = dist_sync_fn, process_group, should_sync, distributed_available

    def __enter__(self) -> None:
        self._metric.sync(*self._sync_arguments)

    def __exit__(self, *_: object) -> None:
        if self._should_unsync and tm.is_synced(self._metric):
            tm.unsync(self._metric)


# The way into a compute or a sync, for a container and for what has just been made.


def compute_collection(collection: MetricCollection, /, *args: object, **kwargs: object) -> object:
    """A wrapped collection's `compute`. A subclass's own code runs first, since it may update the members."""
    if len(children(collection)) < 2:  # one member makes one exchange by itself
        return type(collection).compute(collection, *args, **kwargs)
    compute_members = getattr(collection, tm.COMPUTE_MEMBERS)

    def batched(method: str, *args: object, **kwargs: object) -> object:
        if method != "compute":
            return compute_members(method, *args, **kwargs)
        return _compute_container(collection, compute_members, method)

    vars(collection)[tm.COMPUTE_MEMBERS] = batched
    try:
        return type(collection).compute(collection, *args, **kwargs)
    finally:
        vars(collection).pop(tm.COMPUTE_MEMBERS, None)


compute_collection.__module__ = "metricsync.batch"  # the path that pickles store


def _compute_container(container: nn.Module, compute: Compute, /, *args: object, **kwargs: object) -> object:
    """The `compute` of a collection, or of a wrapper that computes its members as they stand."""
    members = members_to_prefetch(container)
    settle_before_exchange(members)
    return compute_together(members, functools.partial(compute, *args, **kwargs))


_settling = threading.RLock()


def settle_before_exchange(metrics: Iterable[BoundMetric], group: Group = None) -> None:
    """Settle the identities if one of these metrics has another rank to sync with, on this group or its own.

    A single process therefore never pays for the search. A snapshot's were settled on the training's thread.
    """
    if live_metrics.newcomers and any(
        not bound.is_snapshot and (bound.channel() if group is None else channel_for(group))
        for bound in metrics
    ):
        settle_identities()


def settle_identities() -> None:
    """Complete the identities of all new metrics: bind the members that they have gained, and find their
    keys.

    Neither can be done when a metric is made, since it has no members then and is in no container.
    """
    if not live_metrics.newcomers:
        return
    with _settling:  # and they stay newcomers meanwhile, so that no other thread goes ahead without keys
        for bound in live_bound_metrics():
            if bound in live_metrics.newcomers:
                _bind_plain_members(bound)
        newcomers = list(live_metrics.newcomers)
        new = {bound.identity.likeness for bound in newcomers}
        unnamed = [bound for bound in live_bound_metrics() if not bound.identity.origin.is_a_name]
        counts = Counter(bound.identity.likeness for bound in unnamed if bound.identity.likeness in new)
        find_keys([bound for bound in unnamed if counts[bound.identity.likeness] > 1])
        live_metrics.newcomers.difference_update(newcomers)


# Which metrics to bind: all those in a module, and those that it gets later.


Path = tuple[str, ...]


class _Member(NamedTuple):
    """A module, and where it sits in what is being wrapped."""

    module: nn.Module
    path: Path = ()
    nesting: Nesting = Nesting.FREE
    parent: nn.Module | None = None


class BindOptions(NamedTuple):
    """The arguments of `wrap` that apply to later members too. None leaves a metric as it is."""

    group: Group = None
    local: tuple[str, ...] | None = None

    def over(self, earlier: BindOptions) -> BindOptions:
        """These options, and those of an earlier `wrap` wherever these are None."""
        return BindOptions(
            earlier.group if self.group is None else self.group,
            earlier.local if self.local is None else self.local,
        )


# Modules whose later children are bound too, each with its `Nesting` and its `BindOptions`.
_wrapped: MutableMapping[nn.Module, tuple[Nesting, BindOptions]] = WeakIdKeyDictionary()


def bind_all(module: nn.Module, origin: Origin, options: BindOptions) -> None:
    """Bind every metric and collection in the module, and those that are added to it later."""
    _bind_each(_members(_Member(module)), origin, options)


def bind_new(module: nn.Module) -> None:
    """Bind a metric or collection whose constructor may still be running."""
    bind_all(module, find_origin(module), BindOptions())


def _bind_plain_members(bound: BoundMetric) -> None:
    """Bind the metrics that a metric has put in plain lists and dicts, which no hook of torch's reports.

    Each takes its owner's ordinal, since the ranks may come to their owners in different orders.
    """
    if is_built_in(bound.metric) or not (children(bound.metric) or has_plain_containers(bound.metric)):
        return
    if not any(awaits_binding(node.module) for node in walk({"": bound.metric})):
        return
    owner, (_, options) = bound.identity, _wrapped.get(bound.metric, (None, BindOptions()))
    members = _members(_Member(bound.metric, owner.path, bound.nesting))
    _bind_each([member for member in members if awaits_binding(member.module)], owner.origin, options, owner)


def _is_wrapped(module: nn.Module) -> bool:
    function = getattr(vars(module).get("compute"), "func", None)
    return function is compute_collection or bound_of(module) is not None or module in _wrapped


def awaits_binding(module: nn.Module) -> bool:
    return not _is_wrapped(module) and isinstance(module, (Metric, MetricCollection))


def _members(root: _Member) -> Iterator[_Member]:
    def member_at(node: Node) -> _Member:
        if node.parent is None:
            return root
        parent = found[id(node.parent)]
        path = root.path + tuple(map(_path_text, node.links))
        return _Member(node.module, path, _nesting_under(parent.module, parent.nesting), parent.module)

    found: dict[int, _Member] = {}
    for node in walk({"": root.module}):
        if node.module is not dist_sync_fn:
            yield found.setdefault(id(node), member_at(node))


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
    members: Iterable[_Member], origin: Origin, options: BindOptions, owner: Identity | None = None
) -> None:
    for member in members:
        module = member.module
        _, earlier = _wrapped.get(module, (None, BindOptions()))
        _wrapped[module] = member.nesting, options.over(earlier)
        if isinstance(module, MetricCollection):
            vars(module)["compute"] = functools.partial(compute_collection, module)
        elif isinstance(module, Metric):
            _bind_metric(module, member, origin, owner)
            _apply(options, module)
            _note_parent(member)


def _apply(options: BindOptions, metric: Metric) -> None:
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
            stacklevel=5,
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


def _options_of_members(copy: nn.Module) -> BindOptions:
    """A copy of a wrapped module has no options of its own, so a new member gets those of the others."""
    shared = {BindOptions(bound.metric.process_group, bound.local) for bound in metrics_computed_with(copy)}
    return shared.pop() if len(shared) == 1 else BindOptions()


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
