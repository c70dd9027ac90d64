"""torch's private names, and the calls that differ between its releases."""

from __future__ import annotations

import contextlib
import hashlib
import json
import operator
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree  # noqa: F401

from metricsync.compat import require

require(torch.autograd, ["_profiler_enabled"], "torch")
require(torch._utils, ["_flatten_dense_tensors"], "torch")
require(Tensor, ["_version"], "torch")
require(dist.distributed_c10d, ["_get_process_group_store", "_world"], "torch")
require(dist.distributed_c10d._world, ["pg_map", "pg_names", "tags_to_pg"], "torch")
require(dist.ProcessGroup, ["_device_types", "_get_backend"], "torch")
require(nn.Module(), ["_modules"], "torch")

# It joins tensors of any shapes in one call.
flatten: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
is_profiling = torch.autograd._profiler_enabled
# torch 2.13 renamed it.
ALL_GATHER_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
HAS_WORK_RESULTS = hasattr(dist.Work, "get_future_result")  # new in 2.6


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def clone_store(store: dist.Store) -> dist.Store:
    """Another connection to a TCPStore. Only `clone`, new in 2.8, knows all of its options, such as TLS."""
    if hasattr(store, "clone"):
        return cast(dist.Store, store.clone())
    assert isinstance(store, dist.TCPStore)
    return dist.TCPStore(store.host, store.port, timeout=timedelta(seconds=10), wait_for_workers=False)


def group_name(group: dist.ProcessGroup) -> str:
    """The same on all of the group's ranks."""
    return dist.distributed_c10d._world.pg_names[group]


def group_of_ranks(ranks: list[int], like: dist.ProcessGroup) -> dist.ProcessGroup:
    """The job's oldest group with these ranks and the backend of `like`, or else a new one.

    Only those ranks take part in making it. `new_group` needs every rank of the job, and so would hang a
    pipeline in which only the last stage has metrics.
    """
    c10d, backend = dist.distributed_c10d, dist.get_backend(like)
    require(c10d, ["_get_default_group", "_new_process_group_helper"], "torch")
    require(c10d._world, ["pg_group_ranks"], "torch")
    for group, members in list(c10d._world.pg_group_ranks.items()):
        if list(members) == ranks and dist.get_backend(group) == backend:
            return group
    default: Any = c10d._get_default_group()
    name: Any = "metricsync_" + hashlib.sha256(f"{backend} {ranks}".encode()).hexdigest()[:32]
    timeout = timedelta(seconds=group_timeout(like, like._device_types[0].type))
    arguments = len(ranks), ranks.index(default.rank()), ranks, backend, group_store(default), name
    # With a bound device, torch would split the default group's communicator, which needs all of its ranks.
    device, default.bound_device_id = default.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(*arguments, timeout=timeout, device_id=device)
    finally:
        default.bound_device_id = device
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return cast(dist.ProcessGroup, group)


class _Lifetime(list[dist.ProcessGroup]):
    """Unlike a plain list, it can be referred to weakly."""


def default_group_lifetime() -> object | None:
    """An object that is freed when the default group is destroyed, or None if there is no such group.

    The group itself lives on for as long as anything holds it, such as DDP. So this is an empty entry in a
    table that `destroy_process_group` clears.
    """
    world = dist.distributed_c10d._world
    return None if dist.group.WORLD is None else world.tags_to_pg.setdefault("metricsync", _Lifetime())


def group_timeout(group: dist.ProcessGroup, device_type: str) -> float:
    """The seconds after which the group's own collectives give up."""
    try:
        options = group._get_backend(torch.device(device_type)).options
    except (AttributeError, RuntimeError):  # a third party's backend, or a group written in Python
        return dist.constants.default_pg_timeout.total_seconds()
    require(options, ["_timeout"], "torch")
    return float(options._timeout.total_seconds())


_probes_sent: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def send_probe(group: Any, member: int, tag: int) -> None:
    """Send an empty message on a gloo group, which raises RuntimeError if the connection is closed.

    Unlike `dist.isend`, this works while `destroy_process_group` is running. gloo counts the message among
    the group's collectives, so the counts below take it off again.
    """
    group.send([torch.empty(0, device="cpu")], member, tag)
    _probes_sent[group] = _probes_sent.get(group, 0) + 1


def collectives_started(group: Any = None) -> int:
    """How many collectives this rank has started on the group."""
    group = group or dist.group.WORLD
    require(group, ["_get_sequence_number_for_group"], "torch")
    return int(group._get_sequence_number_for_group()) - _probes_sent.get(group, 0)


def collectives_on_all_groups() -> int:
    """Grows whenever this rank starts a collective on a backend that counts them."""
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        # A group reports only its default backend's count, and one that is written in Python has no backends.
        backends: list[object] = [group._get_backend(device) for device in group._device_types]
        for counter in set(backends) or [group]:  # one backend may serve two devices
            with contextlib.suppress(RuntimeError):
                total += collectives_started(counter)
        total -= _probes_sent.get(group, 0) if backends else 0
    return total


# New in 2.8. It returns the flight recorder's latest entries, unless TORCH_FR_BUFFER_SIZE is zero.
_dump_flight_recorder = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
RECORDS_GLOO_COLLECTIVES = _dump_flight_recorder is not None


def _groups_by_key() -> dict[str, dist.ProcessGroup]:
    """This rank's groups. Sibling groups may share a name, so the key also has the first rank."""
    names = dict(dist.distributed_c10d._world.pg_names)
    return {f"{name} {dist.get_global_rank(group, 0)}": group for group, name in names.items()}


def device_collectives_by_group() -> dict[str, int]:
    """How many collectives this rank has started on each backend other than gloo.

    The counts are comparable between ranks only if they leave out sends and receives. Before torch 2.6,
    NCCL counts batches of those too, so the result is empty there.
    """
    counts = {}
    for key, group in _groups_by_key().items() if HAS_WORK_RESULTS else ():
        for device in group._device_types:
            with contextlib.suppress(RuntimeError):  # the backend keeps no count
                if (backend := group._get_backend(device)).name() != "gloo":
                    counts[f"{key} {device.type}"] = collectives_started(backend)
    return counts


def gloo_collectives_by_group(if_unfinished: bool) -> dict[str, int]:
    """The same for gloo, whose own count includes sends and receives. The flight recorder's does not.

    The recorder forgets old collectives, and a group with none on record gets zero. So compare this only with
    another rank's counts `if_unfinished`, which are those of the groups in which a collective is running.
    """
    if _dump_flight_recorder is None:
        return {}
    if if_unfinished:  # the summary costs far less than the entries
        summary = json.loads(_dump_flight_recorder(False)).get("pg_status", {}).values()
        if all(
            status["last_enqueued_collective"] == status["last_completed_collective"] for status in summary
        ):
            return {}
    entries = json.loads(_dump_flight_recorder()).get("entries", ())
    latest = {entry["process_group"][0]: entry for entry in entries if "gloo:" in entry["profiling_name"]}
    counts = {}
    for key, group in _groups_by_key().items():
        entry = latest.get(group_name(group))
        # The entry may be of an earlier group with the same name, if this one has had no collective.
        count = min(entry["collective_seq_id"], _gloo_operations(group)) if entry else 0
        if not if_unfinished or (entry and not entry["retired"]):
            counts[key] = count
    return counts


def _gloo_operations(group: dist.ProcessGroup) -> int:
    backends = {group._get_backend(device) for device in group._device_types}
    operations = sum(collectives_started(backend) for backend in backends if backend.name() == "gloo")
    return operations - _probes_sent.get(group, 0)


def start_all_gather(out: Tensor, piece: Tensor, group: dist.ProcessGroup) -> dist.Work | None:
    return cast("dist.Work | None", getattr(dist, ALL_GATHER_NAME)(out, piece, group=group, async_op=True))


def raise_if_aborted(work: dist.Work | None, group: dist.ProcessGroup, device: torch.device) -> None:
    """Call this once the collective's stream is free, which it also is when NCCL's watchdog has aborted it.

    Where that shows depends on the release. From 2.16 on, a second `wait` raises. Before, the watchdog fails
    its own copy of the work, which shares only its future result with ours.
    """
    if not HAS_WORK_RESULTS:  # before 2.6 nothing shows, but an aborted communicator refuses to go on
        receive_buffer, send_buffer = torch.empty(group.size(), device=device), torch.empty(1, device=device)
        if probe := start_all_gather(receive_buffer, send_buffer, group):
            probe.wait()
        wait_for_stream(device)
    failure = 0
    if work is not None:
        work.is_completed()  # this looks for an error that the watchdog has yet to see
        work.wait()
        with contextlib.suppress(AttributeError, RuntimeError):  # other backends have no such result
            result = work.get_future_result()  # type: ignore[attr-defined]
            failure = int(result.value()) if result.done() else 0
    with contextlib.suppress(AttributeError, RuntimeError):  # the abort may be for an earlier collective
        failure = failure or group._get_backend(device).get_error().value
    if failure:
        raise RuntimeError("The backend aborted it, after a timeout or a network error")


class Gloo(Protocol):
    """The methods of a bare ProcessGroupGloo, which torch leaves unannotated."""

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], /) -> dist.Work: ...
    def alltoall_base(
        self, out: Tensor, own: Tensor, receives: list[int], sends: list[int], /
    ) -> dist.Work: ...
    def send(self, tensors: list[Tensor], rank: int, tag: int, /) -> dist.Work: ...
    def recv(self, tensors: list[Tensor], rank: int, tag: int, /) -> dist.Work: ...


def gloo_device(address: str, interface: str) -> object:
    """Where a gloo group listens. It connects at once, so that a failure shows when the group is built."""
    gloo: Any = dist.ProcessGroupGloo
    options = {"lazy_init": False} if "lazy_init" in gloo.create_device.__doc__ else {}  # new in 2.8
    if address or interface:
        return gloo.create_device(hostname=address, interface=interface, **options)
    return gloo.create_default_device(**options)


def make_gloo(store: dist.Store, rank: int, size: int, device: object, seconds: float) -> Gloo:
    """It gets that long to connect. Older releases, such as 2.4, keep the same limit for each collective."""
    gloo: Any = dist.ProcessGroupGloo
    require(gloo, ["_Options", "_set_default_timeout"], "torch")
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], timedelta(seconds=seconds), 1
    backend = gloo(store, rank, size, options)
    backend._set_default_timeout(timedelta(days=20))
    return cast(Gloo, backend)


def accelerator_type() -> str:
    """The type of the accelerator that this process can use, such as "cuda", or else "cpu"."""
    if hasattr(torch, "accelerator"):  # new in 2.6
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return device.type if device else "cpu"
    return next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()), "cpu")


def _current_stream(device: torch.device) -> torch.Stream:
    module = getattr(torch, "accelerator", None) or getattr(torch, device.type)  # new in 2.6
    return cast(torch.Stream, module.current_stream(device))


def wait_for_stream(device: torch.device) -> None:
    """Block until the accelerator has run all that this thread has queued on it."""
    _current_stream(device).synchronize()


def record_event(device: torch.device) -> torch.Event:
    """An event that is done once the accelerator has run all that this thread has queued on it so far."""
    return _current_stream(device).record_event()


def finished(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of a functional collective, or any other tensor as it is."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor  # type: ignore[attr-defined]


_version_of = operator.attrgetter("_version")


def write_counts(tensors: list[Tensor]) -> list[int]:
    """For each tensor, a number that grows when it is changed in place. Inference tensors keep none."""
    return list(map(_version_of, tensors))


def is_virtual(tensor: Tensor) -> bool:
    """Whether a subclass, such as DTensor, stands for data that is not in its own storage."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this neither hashes a metric's states nor skips a repeated child."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def decline_child(module: nn.Module, name: str) -> None:
    """From a registration hook: keep the child that is being assigned out of the module.

    `Module.__setattr__` holds on to the dict of children while it runs the hooks, and then adds to that one.
    """
    vars(module)["_modules"] = remaining = children(module).copy()
    remaining.pop(name, None)
