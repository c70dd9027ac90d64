"""Time one state sync or one whole compute, beside stock torchmetrics or the other libraries."""

from __future__ import annotations

import argparse
import ctypes
import json
import math
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from metricsync.compat.torch_names import wait_for_stream
from metricsync.tools import computes, workloads
from metricsync.tools.contenders import Sync, contenders
from metricsync.tools.launch import describe_job, say

_TURNS = 5  # contenders take turns, so that a slow spell of the machine falls on all of them


Row = dict[str, float]  # milliseconds, by contender


class WrongValue(Exception):
    """Raised on every rank."""


def run(device: torch.device, options: argparse.Namespace) -> int:
    describe_job(device)
    say("milliseconds: the median, over repeats, of the slowest rank")
    table: dict[str, Row] = {}
    for name in options.workload or (computes.COMPUTES if options.whole else workloads.WORKLOADS):
        if reason := computes.why_unavailable(name):
            say(f"{name:12}{reason}")
            continue
        measure = _measure_compute if name in computes.COMPUTES else _measure_sync
        try:
            table[name], memory = measure(name, device, options)
        except WrongValue as contender:
            say(f"{contender} gave a wrong value for {name}.")
            return 1
        columns = "".join(f"{contender} {found:.2f}  " for contender, found in table[name].items())
        say(f"{name:12}{columns}{memory}")
    if options.json and dist.get_rank() == 0:
        Path(options.json).write_text(json.dumps(table, indent=2) + "\n")
    return 0


def _measure_sync(name: str, device: torch.device, options: argparse.Namespace) -> tuple[Row, str]:
    workload = workloads.build(name, dist.get_rank(), options.scale, device)
    syncs = contenders(workload, options.against)
    own = [{key: state.value for key, state in states.items()} for states in workload]
    expected = _over_ranks(_checksum(own), dist.ReduceOp.SUM, device)
    for contender, sync in syncs.items():
        _require(math.isclose(_checksum(sync()), expected, rel_tol=1e-6), contender, device)
    times: dict[str, list[float]] = {contender: [] for contender in syncs}
    for _ in range(_TURNS):
        for contender, sync in syncs.items():
            times[contender] += _time(sync, options.seconds / _TURNS, device)
    memory = (
        f"| metricsync allocates {_allocated(syncs['metricsync']) / 2**20:.2f} MiB" if options.memory else ""
    )
    return {contender: _milliseconds(found) for contender, found in times.items()}, memory


def _measure_compute(name: str, device: torch.device, options: argparse.Namespace) -> tuple[Row, str]:
    row, peaks, expected = {}, [], None
    for contender, compute in computes.contenders(name, options.scale, device, options.against):
        before = _restart_resident_peak() if options.memory else 0
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")
            found = _checksum(compute())
            first = _over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX, device)
            if options.memory:
                peaks.append(
                    f"{contender} {_over_ranks(_resident_peak() - before, dist.ReduceOp.MAX, device):.0f}"
                )
            row[contender] = _milliseconds(_time(compute, options.seconds - first, device) or [first])
        expected = found if expected is None else expected
        _require(math.isclose(found, expected, abs_tol=1e-3), contender, device)
    return row, f"| peak MiB: {', '.join(peaks)}" if peaks else ""


def _restart_resident_peak() -> float:
    """Needs Linux with glibc. Memory that was freed but kept would hide the growth, so it goes back first."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _resident_peak()


def _resident_peak() -> float:
    """In MiB."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _require(is_right: bool, contender: str, device: torch.device) -> None:
    if not _over_ranks(is_right, dist.ReduceOp.MIN, device):
        raise WrongValue(contender)


def _milliseconds(times: list[float]) -> float:
    return round(1000 * statistics.median(times), 2)


def _checksum(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        return value.sum(dtype=torch.float64).item()
    return sum(map(_checksum, value.values() if isinstance(value, dict) else value))


def _over_ranks(value: float, operation: Any, device: torch.device) -> float:
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(shared, operation)
    return shared.item()


def _time(sync: Callable[[], object], seconds: float, device: torch.device) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds and len(times) < 200:
        dist.barrier()
        start = time.perf_counter()
        sync()
        if device.type != "cpu":
            wait_for_stream(device)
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
