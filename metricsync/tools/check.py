"""Test the sync on this cluster and backend, against one process that sees all the data."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable
from typing import Literal

import torch
import torch.distributed as dist

import metricsync
from metricsync.errors import by_rank
from metricsync.tools.checks import CHECKS, Job, Skipped
from metricsync.tools.launch import describe_job, say

Check = Callable[[Job], None]
Status = Literal["passed", "failed", "skipped"]


def run(device: torch.device, timeout: float) -> int:
    """Run each check on all ranks, and then on subgroups side by side. Returns the exit code."""
    metricsync.configure(timeout=timeout)
    counts: collections.Counter[Status] = collections.Counter()
    try:
        describe_job(device)
        for title, group in (("On all ranks", dist.group.WORLD), ("On subgroups", _own_subgroup())):
            say(title)
            for check in CHECKS:
                outcome = ("passed", "") if group is None else _try(check, Job(device, group))
                counts[_report(check, metricsync.all_gather(outcome))] += 1
    except metricsync.SyncError as error:
        print(f"FAILED on rank {dist.get_rank()}: {error}", flush=True)
        return 1
    say(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] else 0


def _own_subgroup() -> dist.ProcessGroup | None:
    """The even ranks or the odd ones. A job too small for two groups has one, of its last two ranks."""
    ranks = list(range(dist.get_world_size()))
    subgroups = [ranks[::2], ranks[1::2]] if len(ranks) >= 4 else [ranks[-2:]]
    own: dist.ProcessGroup | None
    own, _ = dist.new_subgroups_by_enumeration(subgroups)
    return own


def _try(check: Check, job: Job) -> tuple[Status, str]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # idle ranks are on purpose
            check(job)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def _report(check: Check, outcomes: list[tuple[Status, str]]) -> Status:
    """Print the worst of the ranks' outcomes, and return it."""
    name = check.__name__.replace("_", " ")
    if problems := [(rank, text) for rank, (status, text) in enumerate(outcomes) if status == "failed"]:
        say(f"  {name}: FAILED\n{by_rank(problems)}")
        return "failed"
    if reasons := [text for status, text in outcomes if status == "skipped"]:
        say(f"  {name}: skipped ({reasons[0]})")
        return "skipped"
    say(f"  {name}: ok")
    return "passed"
