"""Runs a command on torchrun's ranks if it is one of them, and otherwise on spawned gloo ranks."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
import torchmetrics

import metricsync
from metricsync.compat.torch_names import accelerator_type
from metricsync.errors import by_rank
from metricsync.tensors import CPU
from metricsync.testing import RankPool, RanksFailed

_DEADLINE = 3600
_Argument = TypeVar("_Argument")


def launch(
    command: Callable[[torch.device, _Argument], int], options: argparse.Namespace, argument: _Argument
) -> int:
    """Run `command(device, argument)` on every rank, and return the exit code."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        if options.backend not in (None, "gloo"):
            return _fail(
                f"--backend {options.backend} needs torchrun: torchrun --nproc-per-node 2 -m metricsync"
            )
        try:
            with RankPool() as pool:
                return int(max(pool.run(command, CPU, argument, world=options.ranks, deadline=_DEADLINE)))
        except RanksFailed as error:
            return _fail(str(error))
    if int(os.environ["WORLD_SIZE"]) < 2:
        return _fail("One rank has nothing to sync with. Launch at least two.")
    kind = accelerator_type()
    backend, device = options.backend or dist.Backend.default_device_backend_map.get(kind, "gloo"), CPU
    if backend not in ("gloo", "cpu:gloo"):
        if kind == "cpu":
            return _fail(
                f"--backend {backend} needs an accelerator, and torch sees none. Pass --backend gloo."
            )
        # From torch 2.16 on, NCCL binds itself to this device. A scheduler may show each rank only its own.
        module, local_rank = getattr(torch, kind), int(os.environ.get("LOCAL_RANK", os.environ["RANK"]))
        device = torch.device(kind, local_rank % module.device_count())
        module.set_device(device)
    dist.init_process_group(backend)
    try:
        return command(device, argument)
    finally:
        dist.destroy_process_group()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def describe_job(device: torch.device) -> None:
    """Print the backend, and each rank's versions and device."""
    name_of = getattr(getattr(torch, device.type), "get_device_name", None)
    hardware = name_of(device) if name_of else device.type
    mine = (
        f"metricsync {metricsync.__version__}, torch {torch.__version__}, torchmetrics "
        f"{torchmetrics.__version__}, Python {platform.python_version()}, {hardware}"
    )
    say(f"{dist.get_world_size()} ranks on {dist.get_backend()}")
    say(by_rank(enumerate(metricsync.all_gather(mine))))


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
