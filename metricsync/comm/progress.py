"""How far a rank has got, so that another rank can tell that it has gone past an optional call.

Ranks make their collectives and roll calls in one order. So a rank that has started one which this rank has
yet to start, in any group that both belong to, is further on in the program. Being slow or silent shows
nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch.distributed as dist

from metricsync.compat import torch_names
from metricsync.compat.python_names import thread_frame


class TrackedRollCall(Protocol):
    """What this module reads of the roll call of a blocking channel."""

    commits: int
    is_waiting: bool  # in a call that every rank must make
    thread: threading.Thread | None  # that made the latest call

    @property
    def prefix(self) -> str:
        """Of its keys on the store. It is the same on all its ranks."""

    @property
    def ranks(self) -> Sequence[int]: ...


_roll_calls: weakref.WeakSet[TrackedRollCall] = weakref.WeakSet()


def track(roll_call: TrackedRollCall) -> None:
    _roll_calls.add(roll_call)


class Progress(NamedTuple):
    """One rank's answer to the question of how far it has got. It travels as JSON."""

    collectives: Mapping[str, int] = {}  # how many it has started, by process group and backend
    waiting_in: Sequence[tuple[str, int, Sequence[int]]] = ()  # a roll call's prefix, commits and ranks


def own_progress() -> Progress:
    if _several_threads_communicate():
        return Progress()
    # The count is read first, so that a call that commits meanwhile is not taken for the next one.
    calls = [((one.prefix, one.commits, one.ranks), one.is_waiting) for one in list(_roll_calls)]
    return Progress(
        torch_names.device_collectives_by_group() | torch_names.gloo_collectives_by_group(if_unfinished=True),
        [call for call, is_waiting in calls if is_waiting],
    )


def device_progress() -> dict[str, int]:
    """The counts that can differ between ranks that are in one roll call, since a device runs them later."""
    counts = torch_names.device_collectives_by_group()
    return {} if counts and _several_threads_communicate() else counts


def _several_threads_communicate() -> bool:
    """Two threads' calls have no common order, so one's progress says nothing about the other's."""
    threads = {one.thread for one in list(_roll_calls) if one.thread and one.thread.is_alive()}
    return len(threads.union(filter(_is_in_a_collective, threading.enumerate()))) > 1


def _is_in_a_collective(thread: threading.Thread) -> bool:
    frame = thread_frame(thread)
    return frame is not None and frame.f_globals is vars(dist.distributed_c10d)


def find_ahead(answers: Mapping[int, Progress], own_prefix: str) -> set[int]:
    """The ranks that are further on than this one, which is waiting in the roll call with that prefix."""
    commits = {one.prefix: one.commits for one in list(_roll_calls)}
    collectives = torch_names.device_collectives_by_group()
    if any(answer.collectives.keys() - collectives.keys() for answer in answers.values()):
        collectives |= torch_names.gloo_collectives_by_group(if_unfinished=False)  # tens of milliseconds

    def waits_for_this_rank(answer: Progress) -> bool:
        return any(
            prefix != own_prefix and dist.get_rank() in ranks and count >= commits.get(prefix, 0)
            for prefix, count, ranks in answer.waiting_in
        )

    return {
        rank
        for rank, answer in answers.items()
        if waits_for_this_rank(answer) or has_more_collectives(answer.collectives, collectives)
    }


def has_more_collectives(theirs: Mapping[str, int], own: Mapping[str, int]) -> bool:
    return any(count > own.get(group, count) for group, count in theirs.items())
