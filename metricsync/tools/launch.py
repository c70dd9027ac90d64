"""Runs a command on torchrun's ranks if it is one of them, and otherwise on spawned gloo ranks."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics

import metricsync
from metricsync.errors import by_rank
from metricsync.tensors import CPU
from metricsync.testing.pool import RankPool, RanksFailed

_DEADLINE = 3600


def launch(command: Callable[[torch.device, Any], int], options: argparse.Namespace, argument: Any) -> int:
    """The command's exit code."""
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
    backend, device = options.backend or ("nccl" if torch.cuda.is_available() else "gloo"), CPU
    if "nccl" in backend:
        if not torch.cuda.is_available():
            return _fail("NCCL needs a GPU, and torch sees none. Pass --backend gloo.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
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
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    mine = (
        f"metricsync {metricsync.__version__}, torch {torch.__version__}, torchmetrics "
        f"{torchmetrics.__version__}, Python {platform.python_version()}, {hardware}"
    )
    say(f"{dist.get_world_size()} ranks on {dist.get_backend()}")
    say(by_rank(enumerate(metricsync.all_gather(mine))))


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
