"""Runs one collective to its end, or raises soon after a rank has died in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync.comm.channel import Channel
from metricsync.comm.topic import Label
from metricsync.compat.torch_names import wait_for_stream
from metricsync.errors import TransportError, name_ranks

_TICK = timedelta(seconds=0.5)
_TICKS_OF_GRACE = 4  # a rank that has gone may have done its part first


def run_collective(
    channel: Channel,
    label: Label,
    device: torch.device,
    start: Callable[[dist.ProcessGroup], dist.Work | None],
) -> None:
    """`start` begins a collective on this device with `async_op=True`. Afterwards its buffers are free."""
    channel.has_unfinished_collective = True
    try:
        if work := start(channel.info.group):
            if device.type == "cpu" and channel.info.has_gloo:
                _watch(channel, work)
            work.wait()
        if device.type != "cpu":  # there `wait` only orders the streams, and returns at once
            wait_for_stream(device)
    except RuntimeError as error:
        absence, cause = channel.roll_call.absence, str(error).partition("\n")[0][:300]
        if channel.info.can_probe and (gone := absence.find_gone(absence.others)):
            cause = f"The connection to {name_ranks(gone)} is closed"
        raise TransportError(
            f"A collective failed while syncing {label()}. {cause.rstrip('.')}. Look for the first error in "
            "the ranks' logs. The process group may no longer work."
        ) from error
    channel.has_unfinished_collective = False


def all_to_all(
    channel: Channel, label: Label, inbox: Tensor, outbox: Tensor, receives: list[int], sends: list[int]
) -> None:
    """`all_to_all_single`, with the sizes that this rank receives from each rank and sends to each."""

    def start(group: dist.ProcessGroup) -> dist.Work | None:
        work: dist.Work | None = dist.all_to_all_single(inbox, outbox, receives, sends, group, async_op=True)
        return work

    run_collective(channel, label, inbox.device, start)


def _watch(channel: Channel, work: dist.Work) -> None:
    """gloo can miss a peer's death in the middle of a large send, and would then wait out its timeout."""
    absence, store, strikes = channel.roll_call.absence, channel.roll_call.store, 0
    try:
        while not _finishes_in_a_tick(work):
            if absence.find_gone(absence.others):
                strikes += 1
            elif rank := store.read(channel.interruption_key()):
                raise RuntimeError(f"Rank {rank.decode(errors='replace')} was interrupted before it")
            if strikes >= _TICKS_OF_GRACE:
                raise RuntimeError("A rank has gone")
    except BaseException:
        channel.info.abandon()
        raise


def _finishes_in_a_tick(work: dist.Work) -> bool:
    with contextlib.suppress(RuntimeError):  # a timeout here leaves the collective running
        work.wait(_TICK)
    return work.is_completed()
