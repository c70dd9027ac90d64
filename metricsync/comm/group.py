"""What we know about one process group: its ranks, its devices, its timeout and its store."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from metricsync import settings
from metricsync.comm.rollcall import store_lost
from metricsync.errors import TransportError
from metricsync.private import torch_names
from metricsync.tensors import CPU

_WITHOUT_STORE = {"fake", "mpi", "xla"}
# Every rank reads every record, so the store's one thread serves ranks x ranks x bytes in a round.
_STORE_TRAFFIC = 4 * 2**20
_LOG_BYTES = 256 * 2**10
_TINY_BYTES = 16  # a yes or a no fits at any scale
_FILE_RECORD_BYTES = 4096


Group = dist.ProcessGroup | DeviceMesh | None  # what users may pass as a group


def own_rank() -> int:
    return 0 if dist.group.WORLD is None else dist.get_rank()


def resolve_group(group: Group) -> dist.ProcessGroup | None:
    """The process group that an argument stands for, or None if there is no other rank to sync with."""
    if dist.group.WORLD is None:
        return None
    if group is None:
        group = dist.group.WORLD
    elif isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"The group is a DeviceMesh with {group.ndim} dimensions. Pass the one across which the data "
                "differs, such as mesh['dp']."
            )
        group = group.get_group()
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"Rank {dist.get_rank()} is not in the group that it was asked to sync on. Skip the call on "
            "this rank, or pass a group that it belongs to."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"The group is {group!r}. Pass a ProcessGroup, one dimension of a DeviceMesh, or None."
        )
    return group if group.size() > 1 else None


def inline_limit(world: int) -> int:
    """The largest message that rides in the roll call."""
    return max(_TINY_BYTES, min(_LOG_BYTES // world, _STORE_TRAFFIC // world**2))


class GroupInfo:
    """Facts about a process group. It holds the group weakly,
    because a store that outlived `destroy_process_group` would keep its port.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank = group.rank()
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._backends: dict[str, str] = dict(pairs)
        if unusable := _WITHOUT_STORE & set(self._backends.values()):
            raise TransportError(
                f"The {min(unusable)!r} backend has no store that ranks can meet on. Pass a gloo or NCCL "
                "group as process_group=."
            )
        shortest = min(torch_names.group_timeout(group, device) for device in self._backends)
        self._default_timeout = shortest - min(shortest / 10, 30)  # speak before the group's watchdog does

        root: Any = torch_names.group_store(group)
        while isinstance(root, dist.PrefixStore):
            root = root.underlying_store
        on_file = isinstance(root, dist.FileStore)  # it never shrinks
        self.inlines_bodies = not on_file
        self.inline_limit = min(inline_limit(len(self.ranks)), _FILE_RECORD_BYTES if on_file else _LOG_BYTES)
        self._root: Any = root
        # The member whose process serves the store.
        self.host = self.ranks.index(0) if isinstance(root, dist.TCPStore) and 0 in self.ranks else None

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise TransportError("The process group has been destroyed. Sync before destroying it.")
        return group

    @property
    def timeout(self) -> float:
        return settings.current.timeout or self._default_timeout

    def device(self, any_on_accelerator: bool) -> torch.device:
        """Where collectives run. It comes from the group, because an idle rank has no tensor to ask."""
        kind = next((device for device, backend in self._backends.items() if backend != "gloo"), "cpu")
        if kind == "cpu" or ("cpu" in self._backends and not any_on_accelerator):
            return CPU
        return self.group.bound_device_id or torch.device(kind, getattr(torch, kind).current_device())

    def connect(self) -> Any:
        """The store to meet on. Waiting locks a connection, and NCCL's monitor thread uses the group's."""
        store, root = torch_names.group_store(self.group), self._root
        only_gloo = set(self._backends.values()) == {"gloo"}
        if only_gloo or not self.inlines_bodies or not hasattr(store, "clone"):
            return store
        patience = root.timeout
        try:
            store.check(["metricsync"])  # fails at once if the host is gone, where clone would keep trying
            root.set_timeout(timedelta(seconds=max(self.timeout, 1)))
            return store.clone()
        except RuntimeError as error:
            raise store_lost("for the first time") from error
        finally:
            root.set_timeout(patience)
