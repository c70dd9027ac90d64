"""Decides whether a `compute` call may answer from the metric's cached value.

A rank with no new data still has a cached value when other ranks have moved on. So a call from a place where
the metric has synced before always joins the roll call. A call from anywhere else, such as `plot()` on rank
0, reads the cache. That is noted, and the next exchange fails if another rank synced in that very call.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
from collections.abc import Iterator, Sequence

from metricsync.adapter.batch import by_channel
from metricsync.callsite import find_call_site, user_frames
from metricsync.comm import Channel
from metricsync.compat import torchmetrics_names as tm
from metricsync.matching import Request, TrackedMetric, loans_on


def requests_for_compute(metrics: Sequence[TrackedMetric]) -> list[tuple[Channel, Request]]:
    """What a `compute` call on these metrics has to ask of each process group."""
    requests = []
    for channel, members in by_channel(dict.fromkeys(metrics, "")):
        may_cache = any(tracked.metric.compute_with_cache for tracked in members)
        site = find_call_site().digest if may_cache else ""
        loans = loans_on(channel)
        cached = frozenset(m for m in members if m not in loans and _reads_cache(m, site))
        if asked := {tracked: "" for tracked in members if tracked not in cached}:
            requests.append((channel, Request(asked, call_site=site, cached=cached)))
    return requests


@contextlib.contextmanager
def following_cache_rule(tracked: TrackedMetric) -> Iterator[None]:
    """For a `compute` that syncs inside torchmetrics' wrapper.

    Drops the cached value if the call must sync.
    """
    metric = tracked.metric
    if metric.compute_with_cache and tm.compute_would_sync(metric) and metric.distributed_available_fn():
        site = find_call_site().digest
        if _reads_cache(tracked, site):
            note_cached_read(tracked)
        else:
            tm.drop_cached_value(metric)
            tracked.history.sync_sites.add(site)
            tracked.call_site = site
    try:
        yield
    finally:
        tracked.call_site = ""


def note_cached_read(tracked: TrackedMetric) -> None:
    site = find_call_site().digest
    if site in tracked.history.sync_sites:
        tracked.warn_once(
            "answers from its cache in a loop that only repeats compute(). If other ranks can have new data "
            "there, the value is stale: pass compute_with_cache=False."
        )
    else:
        tracked.history.note_cached_read(site)


def _reads_cache(tracked: TrackedMetric, site: str) -> bool:
    if not tm.has_cached_value(tracked.metric):
        return False
    if site not in tracked.history.sync_sites:
        return True
    caller = next(user_frames(), None)
    return caller is not None and caller.f_lineno in _repeated_reads(caller.f_code.co_filename)


@functools.lru_cache(maxsize=32)
def _repeated_reads(file: str) -> set[int]:
    """The lines of loops such as `for logger in loggers: logger.log(metric.compute())`.

    Nothing in such a loop updates the metric, and ranks may go round it different numbers of times.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return set()
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For) and _only_rereads(node)]
    return {line for loop in loops for line in range(loop.body[0].lineno, (loop.end_lineno or 0) + 1)}


def _only_rereads(loop: ast.For) -> bool:
    """Whether the body is one plain statement that computes the same metric each time round."""
    if len(loop.body) > 1 or loop.orelse or not isinstance(loop.body[0], (ast.Expr, ast.Assign, ast.Assert)):
        return False
    methods = [node for node in ast.walk(loop.body[0]) if isinstance(node, ast.Attribute)]
    metrics = [method.value for method in methods if method.attr == "compute"]
    varying = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    varies = any(
        isinstance(node, ast.Name) and node.id in varying for one in metrics for node in ast.walk(one)
    )
    return bool(metrics) and not varies and all(method.attr != "update" for method in methods)
