"""What a channel needs from the connections between its ranks, and the two ways to provide it.

`GroupTransport` uses the job's own process group, for blocking calls. `PrivateTransport` uses a gloo group of
our own, for the background. The file starts with the functions that read a user's `group=` argument.
"""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import weakref
from datetime import timedelta
from typing import Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from metricsync import settings
from metricsync.comm.store import JobStore, ends_within, in_thread, intervals, spare_files
from metricsync.compat import torch_names
from metricsync.errors import TransportError
from metricsync.tensors import CPU

WITHOUT_STORE = {"fake", "mpi", "xla"}
PROBE_TAG = 0x6D737963  # of point-to-point messages that no rank ever receives
_PROBE_SECONDS = 0.5
_SPARE_FILES = 32  # that the private group leaves for the program

Group = dist.ProcessGroup | DeviceMesh | None  # what users may pass as a group
SortKey = tuple[list[int], str]


def own_rank() -> int:
    return 0 if dist.group.WORLD is None else dist.get_rank()


def as_process_group(group: Group) -> dist.ProcessGroup | None:
    """The process group that a user's `group=` stands for.

    torch's mark for a rank outside a group is passed on as it is.
    """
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


def group_sort_key(group: dist.ProcessGroup | None) -> SortKey:
    """A call that syncs on several groups takes them in this order, which is the same on every rank.

    Otherwise two ranks could each wait for the other on a different group. Two groups may have the same
    members, so their names count too. None comes first.
    """
    return ([], "") if group is None else (dist.get_process_group_ranks(group), torch_names.group_name(group))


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
    """Leak a backend on purpose, because gloo's destructor would wait for a collective that cannot end."""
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


class PrivateTransport(Transport):
    """A gloo group of our own, which the background uses while the training uses the job's.

    torch.distributed does not know of it, so it outlasts `destroy_process_group`. `BackgroundChannel`
    builds it when a collective is first needed. Until then, only the job's own connections can show that a
    rank has been killed.
    """

    has_gloo = True

    def __init__(self, job: GroupTransport) -> None:
        self.rank, self.ranks, self._default_timeout = job.rank, job.ranks, job.default_timeout()
        self.can_probe = False
        self._job = job
        self._gloo: torch_names.Gloo | None = None
        self._work: dist.Work | None = None  # the latest
        # The ranks whose end was closed already when this rank closed its own. They may have died, or
        # only have abandoned the collective first; the round that follows shows which.
        self._lost: set[int] = set()

    @property
    def group(self) -> dist.ProcessGroup:
        raise TransportError("A compute in the background cannot use the job's process group.")

    @property
    def is_attached(self) -> bool:
        return self._gloo is not None

    def attach(self, gloo: torch_names.Gloo) -> None:
        self._gloo, self.can_probe = gloo, True

    def _connected(self) -> torch_names.Gloo:
        assert self._gloo is not None
        return self._gloo

    def timeout(self) -> float:
        return settings.current.timeout or self._default_timeout

    def note_device(self, device: torch.device | None) -> None:
        pass

    def accelerator(self) -> torch.device:
        return CPU

    def collective_device(self, any_on_accelerator: bool) -> torch.device:
        return CPU

    def start_all_gather(self, receive_buffer: Tensor, send_buffer: Tensor) -> dist.Work:
        self._work = self._connected().allgather(
            [list(receive_buffer.view(len(self.ranks), -1))], [send_buffer]
        )
        return self._work

    def start_all_to_all(
        self, receive_buffer: Tensor, send_buffer: Tensor, receives: list[int], sends: list[int]
    ) -> dist.Work:
        self._work = self._connected().alltoall_base(receive_buffer, send_buffer, receives, sends)
        return self._work

    def is_connected_to(self, rank: int) -> bool:
        if self._gloo is None:
            return rank not in self._lost and self._job.is_connected_to(rank)
        try:
            self._gloo.send([torch.empty(0, device=CPU)], self.ranks.index(rank), PROBE_TAG)
        except RuntimeError:
            return False
        return True

    def abandon(self) -> None:
        """Close the connections. That ends this rank's collective, and those of its peers."""
        gloo, work = self._gloo, self._work
        if gloo is None:
            return
        peers = {member: rank for member, rank in enumerate(self.ranks) if member != self.rank}
        self._lost = {rank for rank in peers.values() if not self.is_connected_to(rank)}
        self._gloo = self._work = None
        for member in peers:
            with contextlib.suppress(RuntimeError):  # gloo closes them all when a receive times out
                gloo.recv([torch.empty(0, device=CPU)], member, PROBE_TAG + 1).wait(timedelta(milliseconds=1))
        if work and not finishes_in_a_tick(work):
            never_free(gloo)

    def forget_collective(self) -> None:
        self._lost, self._work = set(), None  # the work holds its buffers
        self.can_probe = self.is_attached


def finishes_in_a_tick(work: dist.Work) -> bool:
    with contextlib.suppress(RuntimeError):  # a timeout here leaves the collective running
        work.wait(timedelta(seconds=intervals.collective_tick))
    return work.is_completed()


def check_room(store: JobStore, transport: Transport) -> None:
    """Raise OSError if the private group's connections would leave the program too few open files."""
    is_host = store.is_in_rank_zero and transport.ranks[transport.rank] == 0
    needed = len(transport.ranks) * (1 + is_host) + _SPARE_FILES
    if spare_files() < needed:
        raise OSError(f"they need room for {needed} more open files, so raise `ulimit -n`")


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to that host. gloo's default, the host name's, may be on none."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # for UDP this only picks the route, and sends nothing
            return str(probe.getsockname()[0])
    raise OSError(f"there is no route to {host}")


def choose_interface(own: str, addresses: list[bytes]) -> tuple[str, str]:
    """An address or the name of an interface, for gloo to listen on. With neither, gloo chooses."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return "", names.partition(",")[0]
    # On the store's own machine the route to it may be the loopback, which other machines cannot reach.
    remote = [
        address
        for address in map(bytes.decode, addresses)
        if address and not ipaddress.ip_address(address).is_loopback
    ]
    return address_towards(remote[0], 1) if remote and own not in remote else own, ""
