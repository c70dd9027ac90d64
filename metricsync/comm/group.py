"""Facts about a process group: its ranks, its devices, its timeout and its connections."""

from __future__ import annotations

import ctypes
import weakref

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from metricsync import settings
from metricsync.compat import torch_names
from metricsync.errors import TransportError
from metricsync.tensors import CPU

WITHOUT_STORE = {"fake", "mpi", "xla"}
_PROBE_TAG = 0x6D737963  # of point-to-point messages that no rank ever receives

Group = dist.ProcessGroup | DeviceMesh | None  # what users may pass as a group


def own_rank() -> int:
    return 0 if dist.group.WORLD is None else dist.get_rank()


def as_process_group(group: Group) -> dist.ProcessGroup | None:
    """What an argument stands for. torch's mark for a rank outside a group is passed on as it is."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"The group is a DeviceMesh with {group.ndim} dimensions. Pass the one across which the data "
                "differs, such as mesh['dp']."
            )
        return group.get_group()
    if not (group is None or isinstance(group, dist.ProcessGroup) or _is_outsider(group)):
        raise TypeError(
            f"The group is {group!r}. Pass a ProcessGroup, one dimension of a DeviceMesh, or None."
        )
    return group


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


def checks_sequence_numbers() -> bool:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL refuses ranks that count different operations, even probes."""
    return bool(dist.get_debug_level() == dist.DebugLevel.DETAIL)


class GroupInfo:
    """It holds the group weakly, so that `destroy_process_group` frees it."""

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
        self.rank = group.rank()  # this process's position in `ranks`
        self.has_gloo = self._backends.get("cpu") == "gloo"
        self.can_probe = self.has_gloo and not checks_sequence_numbers()
        self._group = weakref.ref(group)
        self._accelerator: torch.device | None = None

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise TransportError("The process group has been destroyed. Sync before destroying it.")
        return group

    def timeout(self) -> float:
        if settings.current.timeout:
            return settings.current.timeout
        shortest = min(torch_names.group_timeout(self.group, device) for device in self._backends)
        return shortest - min(shortest / 10, 30)  # speak before the group's watchdog does

    def note_device(self, device: torch.device | None) -> None:
        """Learn this rank's accelerator from its data, since a thread's current device may never be set.

        The first one stays: NCCL needs every rank to build a communicator on another device.
        """
        if self._accelerator is None and device is not None and device.type not in ("cpu", "meta"):
            self._accelerator = device

    def accelerator(self) -> torch.device:
        """This rank's accelerator, or the CPU if neither its data nor the group has shown one."""
        kinds = [
            device for device, backend in self._backends.items() if device != "cpu" and backend != "gloo"
        ]
        known = self.group.bound_device_id or self._accelerator
        if known is None and kinds and (module := getattr(torch, kinds[0])).is_available():
            return torch.device(kinds[0], module.current_device())
        return known or CPU

    def collective_device(self, any_on_accelerator: bool) -> torch.device:
        """Where the group's collectives run. Ranks that agree on the argument pick the same backend."""
        has_accelerator = any(d != "cpu" and backend != "gloo" for d, backend in self._backends.items())
        if has_accelerator and (any_on_accelerator or "cpu" not in self._backends):
            return self.accelerator()
        return CPU

    def is_connected_to(self, rank: int) -> bool:
        """Needs `can_probe`. On gloo, an empty send to a global rank raises at once if it has gone."""
        try:
            dist.isend(torch.empty(0, device=CPU), rank, self.group, _PROBE_TAG)
        except RuntimeError:
            return False
        return True

    def abandon(self) -> None:
        """Never free the group, because gloo would wait there for a collective that cannot end."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.group))
