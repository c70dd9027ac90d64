"""torch's private names, and the calls that differ between its releases."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from metricsync.private import require

require(torch.autograd, ["_profiler_enabled"], "torch")
require(Tensor, ["_version"], "torch")
require(nn.Module(), ["_modules"], "torch")

is_profiling = torch.autograd._profiler_enabled


def group_store(group: dist.ProcessGroup) -> Any:
    require(dist.distributed_c10d, ["_get_process_group_store"], "torch")
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: dist.ProcessGroup, device_type: str) -> float:
    """The seconds after which the group's own collectives give up."""
    require(group, ["_get_backend"], "torch")
    options = getattr(group._get_backend(torch.device(device_type)), "options", None)
    if options is None:  # a third-party backend
        return dist.constants.default_pg_timeout.total_seconds()
    require(options, ["_timeout"], "torch")
    return float(options._timeout.total_seconds())


def collectives_started(group: Any = None) -> int:
    """How many collectives this rank has started on the group."""
    group = group or dist.group.WORLD
    require(group, ["_get_sequence_number_for_group"], "torch")
    return int(group._get_sequence_number_for_group())


def all_gather_flat(out: Tensor, piece: Tensor, group: dist.ProcessGroup) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in 2.13
    gather(out, piece, group=group)


def write_count(tensor: Tensor) -> int:
    """Grows when the tensor is changed in place. Inference tensors keep no such count."""
    return 0 if tensor.is_inference() else tensor._version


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
