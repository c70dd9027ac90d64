"""What a channel needs from the connections between its ranks, and how a process group provides that."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from metricsync import settings
from metricsync.comm.connections import ends_within, in_thread
from metricsync.compat import torch_names
from metricsync.errors import TransportError
from metricsync.tensors import CPU

WITHOUT_STORE = {"fake", "mpi", "xla"}
PROBE_TAG = 0x6D737963  # of point-to-point messages that no rank ever receives
_PROBE_SECONDS = 0.5

Group = dist.ProcessGroup | DeviceMesh | None  # what users may pass as a group


def own_rank() -> int:
    return 0 if dist.group.WORLD is None else dist.get_rank()


def as_process_group(group: Group) -> dist.ProcessGroup | None:
    """What an argument stands for. torch's mark for a rank outside a group is passed on as it is."""
    if isinstance(group, DeviceMesh):
        if group.get_coordinate() is None:
            return cast(dist.ProcessGroup, dist.GroupMember.NON_GROUP_MEMBER)
        return group.get_group() if group.ndim == 1 else _group_of_mesh(group)
    if not (group is None or isinstance(group, dist.ProcessGroup) or _is_outsider(group)):
        raise TypeError(f"The group is {group!r}. Pass a ProcessGroup, a DeviceMesh or None.")
    return group


def _group_of_mesh(mesh: DeviceMesh) -> dist.ProcessGroup:
    """One group of all the mesh's ranks. If the job has none yet, every one of them must come here."""
    return torch_names.group_of_ranks(_ranks_of_mesh(mesh), like=mesh.get_group(0))


def _ranks_of_mesh(mesh: DeviceMesh) -> list[int]:
    return sorted(mesh.mesh.flatten().tolist())


def rank_and_size(group: Group) -> tuple[int, int]:
    """This process's rank within the group, and the group's size. It never waits for another rank."""
    if isinstance(group, DeviceMesh) and group.ndim > 1 and own_rank() in (ranks := _ranks_of_mesh(group)):
        return ranks.index(own_rank()), len(ranks)
    resolved = resolve_group(group)
    return (0, 1) if resolved is None else (resolved.rank(), resolved.size())


def resolve_group(group: Group) -> dist.ProcessGroup | None:
    """The process group to sync on, or None if there is no other rank to sync with."""
    if (default := dist.group.WORLD) is None:
        return None
    resolved = default if group is None else as_process_group(group)
    if resolved is None or _is_outsider(resolved):
        raise ValueError(
            f"Rank {dist.get_rank()} is not in the group that it was asked to sync on. Skip the call on "
            "this rank, or pass a group that it belongs to."
        )
    return resolved if resolved.size() > 1 else None


def _is_outsider(group: object) -> bool:
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The backend's name for each device type."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


class Transport(Protocol):
    """Moves bytes among fixed ranks: on the job's process group, or on a private one in the background.

    Collectives are started through `run_collective`, by every rank in the same order, after a roll call.
    Their tensors are contiguous, and on the `collective_device`.
    """

    ranks: list[int]  # global ranks
    rank: int  # this process's position in `ranks`
    has_gloo: bool  # whether a timed wait for a collective on the CPU leaves it running
    can_probe: bool  # whether `is_connected_to` shows every rank that has gone

    @property
    def group(self) -> dist.ProcessGroup:
        """For collectives beyond the two below. Raises TransportError where it must not be used."""

    def timeout(self) -> float:
        """The seconds for which a roll call waits, unless its exchange has a timeout of its own."""

    def note_device(self, device: torch.device | None) -> None:
        """Learn this rank's accelerator from its data, since a thread's current device may never be set."""

    def accelerator(self) -> torch.device:
        """Where data from other ranks' accelerators arrives. The CPU, if there is no such device."""

    def collective_device(self, any_on_accelerator: bool) -> torch.device:
        """Where collectives run. Ranks that agree on the argument pick the same backend."""

    def start_all_gather(self, receive_buffer: Tensor, send_buffer: Tensor) -> dist.Work | None: ...

    def start_all_to_all(
        self, receive_buffer: Tensor, send_buffer: Tensor, receives: list[int], sends: list[int]
    ) -> dist.Work | None: ...

    def is_connected_to(self, rank: int) -> bool:
        """False only if that global rank has surely gone. It does not wait for the rank."""

    def abandon(self) -> None:
        """Give up on a collective that may never end, so that it does not hold up the exit."""


def never_free(backend: object) -> None:
    """gloo's destructor would wait for a collective that cannot end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def _probes_do_harm() -> bool:
    # TORCH_DISTRIBUTED_DEBUG=DETAIL refuses ranks that count different operations. Where gloo connects
    # lazily, a probe starts a connection that the peer never completes, and that then fails for good.
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true")
    return is_lazy or dist.get_debug_level() == dist.DebugLevel.DETAIL


class GroupTransport(Transport):
    """The job's own process group. It is held weakly, so that `destroy_process_group` frees it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        try:
            self._backends = backends_of(group)
            self.ranks: list[int] = dist.get_process_group_ranks(group)
        except (KeyError, TypeError, ValueError) as error:
            raise TransportError(
                f"torch.distributed does not know this {type(group).__name__}: it has been destroyed, or was "
                "built by hand. Pass a group from init_process_group, new_group or a DeviceMesh."
            ) from error
        if unusable := WITHOUT_STORE & set(self._backends.values()):
            raise TransportError(
                f"The {min(unusable)!r} backend has no store that ranks can meet on. Pass a gloo or NCCL "
                "group as process_group=."
            )
        self.rank = group.rank()
        self.has_gloo = self._backends.get("cpu") == "gloo"
        self.can_probe = self.has_gloo and not _probes_do_harm()
        self._group = weakref.ref(group)
        self._accelerator: torch.device | None = None

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise TransportError("The process group has been destroyed. Sync before destroying it.")
        return group

    def timeout(self) -> float:
        return settings.current.timeout or self.default_timeout()

    def default_timeout(self) -> float:
        shortest = min(torch_names.group_timeout(self.group, device) for device in self._backends)
        return shortest - min(shortest / 10, 30)  # speak before the group's watchdog does

    def note_device(self, device: torch.device | None) -> None:
        # The first one stays: NCCL takes no other device, or needs every rank to build a communicator on it.
        if self._accelerator is None and device is not None and device.type not in ("cpu", "meta"):
            self._accelerator = device

    def accelerator(self) -> torch.device:
        kinds = [
            device for device, backend in self._backends.items() if device != "cpu" and backend != "gloo"
        ]
        known = self.group.bound_device_id or self._accelerator
        if known is None and kinds and (module := getattr(torch, kinds[0])).is_available():
            return torch.device(kinds[0], module.current_device())
        return known or CPU

    def collective_device(self, any_on_accelerator: bool) -> torch.device:
        has_accelerator = any(d != "cpu" and backend != "gloo" for d, backend in self._backends.items())
        if has_accelerator and (any_on_accelerator or "cpu" not in self._backends):
            return self.accelerator()
        return CPU

    def start_all_gather(self, receive_buffer: Tensor, send_buffer: Tensor) -> dist.Work | None:
        return torch_names.start_all_gather(receive_buffer, send_buffer, self.group)

    def start_all_to_all(
        self, receive_buffer: Tensor, send_buffer: Tensor, receives: list[int], sends: list[int]
    ) -> dist.Work | None:
        work: dist.Work | None = dist.all_to_all_single(
            receive_buffer, send_buffer, receives, sends, self.group, True
        )
        return work

    def is_connected_to(self, rank: int) -> bool:
        """On gloo, an empty send raises at once if the rank has gone."""
        if not self.can_probe or (group := self._group()) is None:
            return True
        probe = in_thread("probe", lambda: torch_names.send_probe(group, self.ranks.index(rank), PROBE_TAG))
        if ends_within(probe, _PROBE_SECONDS):
            return not isinstance(probe.exception(), RuntimeError)
        self.can_probe = False  # it blocks if the group connects lazily after all
        probe.add_done_callback(lambda _: setattr(self, "can_probe", True))
        return True

    def abandon(self) -> None:
        never_free(self.group)
