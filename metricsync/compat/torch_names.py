"""torch's private names, and the calls that differ between its releases."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from metricsync.compat import require
from metricsync.compat.python_names import copy_with

require(torch.autograd, ["_profiler_enabled"], "torch")
require(torch._utils, ["_flatten_dense_tensors"], "torch")
require(Tensor, ["_version"], "torch")
require(dist.ProcessGroup, ["_device_types", "_get_backend"], "torch")
require(nn.Module(), ["_modules"], "torch")

# It joins tensors of any shapes in one call.
flatten: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
is_profiling = torch.autograd._profiler_enabled
# torch 2.13 renamed it.
ALL_GATHER_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def group_store(group: dist.ProcessGroup) -> Any:
    require(dist.distributed_c10d, ["_get_process_group_store"], "torch")
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: dist.ProcessGroup, device_type: str) -> float:
    """The seconds after which the group's own collectives give up."""
    try:
        options = group._get_backend(torch.device(device_type)).options
    except (AttributeError, RuntimeError):  # a third party's backend, or a group written in Python
        return dist.constants.default_pg_timeout.total_seconds()
    require(options, ["_timeout"], "torch")
    return float(options._timeout.total_seconds())


def collectives_started(group: Any = None) -> int:
    """How many collectives this rank has started on the group."""
    group = group or dist.group.WORLD
    require(group, ["_get_sequence_number_for_group"], "torch")
    return int(group._get_sequence_number_for_group())


def collectives_on_all_groups() -> int:
    """Grows whenever this rank starts a collective on a backend that counts them."""
    require(dist.distributed_c10d, ["_world"], "torch")
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        # A group reports only its default backend's count, and one that is written in Python has no backends.
        for counter in [group._get_backend(device) for device in group._device_types] or [group]:
            with contextlib.suppress(RuntimeError):
                total += collectives_started(counter)
    return total


def start_all_gather(out: Tensor, piece: Tensor, group: dist.ProcessGroup) -> Any:
    return getattr(dist, ALL_GATHER_NAME)(out, piece, group=group, async_op=True)


def accelerator_type() -> str:
    """The type of the accelerator that this process can use, such as "cuda", or else "cpu"."""
    if hasattr(torch, "accelerator"):  # new in 2.6
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return device.type if device else "cpu"
    return next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()), "cpu")


def wait_for_stream(device: torch.device) -> None:
    """Block until the accelerator has run all that this thread has queued on it."""
    module = getattr(torch, "accelerator", None) or getattr(torch, device.type)  # new in 2.6
    module.current_stream(device).synchronize()


def finished(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of a functional collective, or any other tensor as it is."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor  # type: ignore[attr-defined]


def write_counts(tensors: list[Tensor]) -> list[int]:
    """For each tensor, a number that grows when it is changed in place. Inference tensors keep none."""
    return [tensor._version for tensor in tensors]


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


def loader_with(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy that does not share the loader's persistent workers, which would use the old attributes."""
    require(loader, ["_iterator"], "torch")
    return copy_with(loader, _iterator=None, **attributes)
