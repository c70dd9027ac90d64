"""Time one state sync, beside stock torchmetrics or the other libraries."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
import tracemalloc
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from metricsync.tools import workloads
from metricsync.tools.contenders import Sync, contenders
from metricsync.tools.launch import describe_job, say

_TURNS = 5  # contenders take turns, so that a slow spell of the machine falls on all of them


def run(device: torch.device, options: argparse.Namespace) -> int:
    describe_job(device)
    say("milliseconds per sync: the median, over repeats, of the slowest rank")
    table: dict[str, dict[str, float]] = {}
    for name in options.workload or workloads.WORKLOADS:
        workload = workloads.build(name, dist.get_rank(), options.scale, device)
        syncs = contenders(workload, options.against)
        own = [{key: state.value for key, state in states.items()} for states in workload]
        expected = _over_ranks(_checksum(own), dist.ReduceOp.SUM, device)
        for contender, sync in syncs.items():
            wrong = not math.isclose(_checksum(sync()), expected, rel_tol=1e-6)
            if _over_ranks(wrong, dist.ReduceOp.MAX, device):
                say(f"{contender} gave wrong totals for {name}.")
                return 1
        times: dict[str, list[float]] = {contender: [] for contender in syncs}
        for _ in range(_TURNS):
            for contender, sync in syncs.items():
                times[contender] += _time(sync, options.seconds / _TURNS, device)
        table[name] = {
            contender: round(1000 * statistics.median(found), 2) for contender, found in times.items()
        }
        columns = "".join(f"{contender} {found:.2f}  " for contender, found in table[name].items())
        if options.memory:
            columns += f"| metricsync allocates {_allocated(syncs['metricsync']) / 2**20:.2f} MiB"
        say(f"{name:12}{columns}")
    if options.json and dist.get_rank() == 0:
        Path(options.json).write_text(json.dumps(table, indent=2) + "\n")
    return 0


def _checksum(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        return value.sum(dtype=torch.float64).item()
    return sum(map(_checksum, value.values() if isinstance(value, dict) else value))


def _over_ranks(value: float, operation: Any, device: torch.device) -> float:
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(shared, operation)
    return shared.item()


def _time(sync: Sync, seconds: float, device: torch.device) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds and len(times) < 200:
        dist.barrier()
        start = time.perf_counter()
        sync()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(_over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX, device))
    return times


def _allocated(sync: Sync) -> int:
    """An upper bound on one sync's host memory: all that torch allocates, plus Python's and numpy's peak."""
    tracemalloc.start()
    sync()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        sync()
    return peak + sum(max(0, event.self_cpu_memory_usage) for event in recording.events() or ())
