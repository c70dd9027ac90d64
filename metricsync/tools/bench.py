"""Time a state sync, a whole compute or a training loop, beside stock torchmetrics or the other libraries."""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import json
import math
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchmetrics import MaxMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

import metricsync
from metricsync.compat.torch_names import wait_for_stream
from metricsync.tools.contenders import Call, Setup
from metricsync.tools.launch import describe_job, say
from metricsync.tools.workloads import WORKLOADS

_TURNS = 5  # contenders take turns, so that a slow spell of the machine falls on all of them
_MOST_CALLS_IN_A_TURN = 200
_LONG_CALL_SECONDS = 3  # warming up is a small part of such a call, so it need not be repeated


def run(device: torch.device, options: argparse.Namespace) -> int:
    describe_job(device)
    say("Times are the median, over repeats, of the slowest rank.")
    table: dict[str, dict[str, float]] = {}
    for name in options.workload or [name for name, one in WORKLOADS.items() if one.suite == options.suite]:
        workload, rows = WORKLOADS[name], []
        if workload.needs and not importlib.util.find_spec(workload.needs):
            say(f"{name:23} needs {workload.needs}")
            continue
        for scale in options.scale:
            torch.manual_seed(dist.get_rank())
            timers = {
                contender: _Timer(call, device, options.memory)
                for contender, call in workload.contenders(Setup(scale, device, options.against)).items()
            }
            if disagreement := _find_disagreement(timers, device):
                say(f"{disagreement} gave different values for {name}.")
                return 1
            for turn in range(1, _TURNS + 1):
                for timer in timers.values():
                    timer.repeat(options.seconds * turn / _TURNS)
            title = name if scale == 1 else f"{name} x{scale:g}"
            table[title] = {one: timer.milliseconds() / workload.steps for one, timer in timers.items()}
            rows.append(table[title])
            cells = [
                f"{contender} {milliseconds:,.{2 if milliseconds < 100 else 0}f} ms"
                + (f" ({milliseconds / rows[0][contender]:.1f} times the first)" if len(rows) > 1 else "")
                + (f", {timers[contender].mebibytes:.0f} MiB" if options.memory else "")
                for contender, milliseconds in table[title].items()
            ]
            say(f"{title:23} {' | '.join(cells)}")
            timers.clear()  # so that the states are freed before the next are made
    if options.json and dist.get_rank() == 0:
        Path(options.json).write_text(json.dumps(table, indent=2) + "\n")
    return 0


class _Timer:
    """Times one contender on all ranks. The first call gives its value and its memory, and warms it up.

    If a call returns a future, the clock stops at the return, and the future is awaited before the next call.
    """

    def __init__(self, call: Call, device: torch.device, measures_memory: bool) -> None:
        self._call, self._device = call, device
        self._times: list[float] = []
        self._spent = 0.0
        before = _restart_resident_peak() if measures_memory else 0
        values = self._time_one_call()
        self.mebibytes = _most(_resident_peak() - before, device) if measures_memory else math.nan
        self.checksums = {key: _checksum(value) for key, value in values.items()}
        if self._spent < _LONG_CALL_SECONDS:
            self._spent = 0

    def repeat(self, until_spent: float) -> None:
        for _ in range(_MOST_CALLS_IN_A_TURN):
            if self._spent >= until_spent:
                break
            self._time_one_call()

    def milliseconds(self) -> float:
        """The first call counts only if there was no other."""
        return 1000 * statistics.median(self._times[1:] or self._times)

    def _time_one_call(self) -> dict[Any, Any]:
        dist.barrier()
        start = time.perf_counter()
        result = self._call()
        if self._device.type != "cpu":
            wait_for_stream(self._device)
        held_up = time.perf_counter() - start
        values: dict[Any, Any] = result.result() if isinstance(result, Future) else result
        self._spent += _most(time.perf_counter() - start, self._device)
        self._times.append(_most(held_up, self._device))
        return values


def _find_disagreement(timers: dict[str, _Timer], device: torch.device) -> str | None:
    """The same on every rank. A contender may leave out some of the first one's values."""
    first, *others = timers
    expected = timers[first].checksums
    for other in others:
        agrees = all(
            math.isclose(checksum, expected.get(key, math.nan), rel_tol=1e-6, abs_tol=1e-4)
            for key, checksum in timers[other].checksums.items()
        )
        if _most(not agrees, device):
            return f"{first} and {other}"
    return None


def _checksum(value: Any) -> float:
    if isinstance(value, (torch.Tensor, np.ndarray, float)):
        return torch.as_tensor(value).sum(dtype=torch.float64).item()
    return sum(map(_checksum, value.values() if isinstance(value, dict) else value))


def _most(value: float, device: torch.device) -> float:
    """The largest on any rank."""
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def _restart_resident_peak() -> float:
    """Needs Linux with glibc. Memory that was freed but kept would hide the growth, so it goes back first."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _resident_peak()


def _resident_peak() -> float:
    """In MiB."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def run_overhead() -> int:
    """Time update and forward, which do not sync, with and without metricsync."""
    torch.set_num_threads(1)
    scores, labels = torch.rand(32), torch.randint(2, (32,))
    cases: dict[str, tuple[Callable[[], Any], tuple[Any, ...]]] = {
        "SumMetric": (SumMetric, (scores,)),
        "MaxMetric": (MaxMetric, (scores,)),
        "BinaryAccuracy": (BinaryAccuracy, (scores, labels)),
        "MetricCollection": (lambda: MetricCollection([BinaryAccuracy(), BinaryF1Score()]), (scores, labels)),
    }
    print("microseconds per call on 32 samples: the median of 101 alternating turns of 50 calls")
    for name, (build, batch) in cases.items():
        for method in ("update", "forward"):
            calls = [getattr(metric, method) for metric in (build(), metricsync.wrap(build()))]
            turns = [[_microseconds(call, batch) for call in calls] for _ in range(101)]
            stock, ours = (statistics.median(column) for column in zip(*turns))
            ratio = statistics.median(second / first for first, second in turns)
            print(f"{name:18}{method:9}stock {stock:7.1f}  metricsync {ours:7.1f}  {ratio - 1:+.1%}")
    return 0


def _microseconds(call: Callable[..., Any], batch: tuple[Any, ...]) -> float:
    return timeit.timeit(lambda: call(*batch), number=50) / 50 * 1e6
