"""A second channel for each group, which a worker thread can use while the training goes on.

It starts no collective on the job's process group, whose order of collectives belongs to the training. Its
roll calls have keys of their own on the store, and its collectives run on a private gloo group, built when
first needed. Until then, only the job's own connections can show that a rank has been killed.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import weakref
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync import settings
from metricsync.comm.channel import Channel, make_roll_call
from metricsync.comm.collective import TICK, finishes_in_a_tick, watch
from metricsync.comm.connections import ends_within, in_thread, spare_files
from metricsync.comm.generation import RunId
from metricsync.comm.group import PROBE_TAG, Group, GroupTransport, Transport, never_free, resolve_group
from metricsync.comm.responder import note_training_thread
from metricsync.comm.rollcall import check_store_file, naming_lost_store
from metricsync.comm.store import JobStore, job_store
from metricsync.comm.topic import Label, make_tag
from metricsync.compat import torch_names
from metricsync.errors import TransportError
from metricsync.tensors import CPU

_CONNECT_SECONDS = 30.0  # and more in a large job
_SPARE_FILES = 32  # that the private group leaves for the program


class PrivateTransport(Transport):
    """A gloo group that torch.distributed does not know of, so it outlasts `destroy_process_group`."""

    has_gloo = True

    def __init__(self, job: GroupTransport) -> None:
        self.rank, self.ranks, self._default_timeout = job.rank, job.ranks, job.default_timeout()
        self.can_probe = False
        self._job = job
        self._gloo: torch_names.Gloo | None = None
        self._work: dist.Work | None = None  # the latest
        # Those that had closed their end when this rank closed its own. The living come to confirm that.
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


class BackgroundChannel(Channel):
    """The ranks confirm each collective, so they agree on whether the private group must be built again."""

    in_background = True
    transport: PrivateTransport

    @contextlib.contextmanager
    def running_collective(self, label: Label) -> Iterator[float]:
        try:
            if not self.transport.is_attached:
                self._connect(label)
            with self.confirming(label):
                try:
                    yield self.timeout()
                except Exception:
                    self.transport.abandon()  # frees the ranks that are still in it, before waiting for them
                    raise
        except BaseException:
            self.transport.abandon()
            raise
        finally:
            self.transport.forget_collective()

    def _connect(self, label: Label) -> None:
        store, transport = self.roll_call.store, self.transport
        with self.before_follow_up(label), _naming_remedy(label):
            _check_room(store, transport)
            address = _address_towards(*store.address) if store.address else ""
        addresses = self.follow_up(make_tag("addresses", label), address.encode())
        with self.confirming(label), _naming_remedy(label):
            device = torch_names.gloo_device(*_choose_interface(address, addresses))
        with self.confirming(label), _naming_remedy(label):
            self._build_gloo(device)

    def _build_gloo(self, device: object) -> None:
        store, transport = self.roll_call.store, self.transport
        prefix = f"{self.roll_call.run_id.prefix}gloo {self.roll_call.commits}"
        seconds = _CONNECT_SECONDS + len(transport.ranks) / 10

        def build() -> torch_names.Gloo:
            # gloo blocks on this connection until every rank has come.
            connection = dist.PrefixStore(
                prefix, store.connections.connect() if store.address else store.root
            )
            return torch_names.make_gloo(connection, transport.rank, len(transport.ranks), device, seconds)

        building = in_thread("connect", build)
        try:
            watch(self, lambda: ends_within(building, TICK.total_seconds()), min(seconds, self.timeout()))
            transport.attach(building.result())
        except Exception:
            self._release_peers()
            raise


@contextlib.contextmanager
def _naming_remedy(label: Label) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300].rstrip(".")
        raise TransportError(
            f"could not make the private connections for {label()} ({cause}). Set GLOO_SOCKET_IFNAME to a "
            "network interface on which the ranks reach each other, or use a blocking compute."
        ) from error


def _check_room(store: JobStore, transport: Transport) -> None:
    is_host = store.is_in_rank_zero and transport.ranks[transport.rank] == 0
    needed = len(transport.ranks) * (1 + is_host) + _SPARE_FILES
    if spare_files() < needed:
        raise OSError(f"they need room for {needed} more open files, so raise `ulimit -n`")


def _address_towards(host: str, port: int) -> str:
    """This machine's address on the route to that host. gloo's default, the host name's, may be on none."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # for UDP this only picks the route, and sends nothing
            return str(probe.getsockname()[0])
    raise OSError(f"there is no route to {host}")


def _choose_interface(own: str, addresses: list[bytes]) -> tuple[str, str]:
    """An address or the name of an interface, for gloo to listen on. With neither, gloo chooses."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return "", names.partition(",")[0]
    # On the store's own machine the route to it may be the loopback, which other machines cannot reach.
    remote = [
        one for one in map(bytes.decode, addresses) if one and not ipaddress.ip_address(one).is_loopback
    ]
    return _address_towards(remote[0], 1) if remote and own not in remote else own, ""


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def background_channel_for(group: Group) -> Channel | None:
    """The group's background channel, or None if there is no other rank to sync with.

    Call this on the thread that trains. It waits for no rank and opens no connection. The channel is for one
    other thread, and goes on working after `destroy_process_group` for as long as that thread holds it.
    """
    resolved = resolve_group(group)
    if resolved is None:
        return None
    note_training_thread()
    return _channels.get(resolved) or _channels.setdefault(resolved, _make_channel(resolved))


def _make_channel(group: dist.ProcessGroup) -> Channel:
    transport = PrivateTransport(GroupTransport(group))
    store, label = job_store(dist.group.WORLD or group), lambda: "metrics in the background"
    check_store_file(store, label)
    with naming_lost_store(label):
        store = store.background
    name = f"{store.prefix}background {torch_names.group_name(group)}/"
    run_id = RunId(store, store.root, transport.rank, transport.ranks, name)
    roll_call = make_roll_call(store, run_id, transport)
    roll_call.waits_only_once = True
    return BackgroundChannel(transport, roll_call)
