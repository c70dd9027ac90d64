"""Runs collectives, whole or in chunks. Each runs to its end, or raises soon after a rank has died in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync.comm.channel import Channel, watch
from metricsync.comm.rollcall import Label
from metricsync.comm.transport import finishes_in_a_tick
from metricsync.compat.torch_names import raise_if_aborted, wait_for_stream
from metricsync.errors import TransportError, name_ranks
from metricsync.tensors import allocate

_ACCELERATOR_ALL_TO_ALL_BYTES = 256 * 2**20


def is_all_to_all_worthwhile(device: torch.device, total_bytes: int) -> bool:
    """Whether data of this size, over all ranks, should move in an all-to-all rather than an all-gather.

    An all-to-all needs a connection between each pair of ranks. gloo has those already. NCCL opens them at
    the first all-to-all and keeps their buffers, which can take gigabytes of each device outside torch's
    allocator. Stock torchmetrics never makes one, so a job that fitted could then run out of memory.

    Args:
        device: Where the collective would run.
        total_bytes: A size that all ranks agree on, so that all of them start the same collective.
    """
    return device.type == "cpu" or total_bytes > _ACCELERATOR_ALL_TO_ALL_BYTES


def all_gather(channel: Channel, label: Label, receive_buffer: Tensor, send_buffer: Tensor) -> None:
    """Fill the receive buffer with every rank's send buffer, in rank order."""
    _run(
        channel,
        label,
        receive_buffer.device,
        lambda: channel.transport.start_all_gather(receive_buffer, send_buffer),
    )


def all_to_all(
    channel: Channel,
    label: Label,
    receive_buffer: Tensor,
    send_buffer: Tensor,
    receives: list[int],
    sends: list[int],
) -> None:
    """`all_to_all_single`, with the sizes that this rank receives from each rank and sends to each."""
    _run(
        channel,
        label,
        receive_buffer.device,
        lambda: channel.transport.start_all_to_all(receive_buffer, send_buffer, receives, sends),
    )


class ChunkedAllToAll:
    """Moves a stream of bytes from each rank to each other, at most `step` bytes of each stream at a time.

    Building it allocates all the staging memory, so that a rank can fail before any collective starts.

    Args:
        sends, receives: The lengths of this rank's streams, to each rank and from each.
        longest: No stream between any two ranks is longer. It sets the number of collectives, so it must be
            the same on every rank, as must `step` and `as_all_gather`.
        as_all_gather: Use all-gathers, padded to the longest stream. All streams from one rank must then be
            equal or empty.
    """

    def __init__(
        self,
        channel: Channel,
        label: Label,
        device: torch.device,
        sends: Sequence[int],
        receives: Sequence[int],
        *,
        longest: int,
        step: int,
        as_all_gather: bool = False,
    ) -> None:
        self._channel, self._label, self._sends, self._receives = channel, label, sends, receives
        self._longest, self._step, self._as_all_gather = longest, step, as_all_gather
        if as_all_gather:
            sent, received = min(longest, step), min(longest, step) * len(receives)
        else:
            sent, received = sum(self._lengths(sends, 0)), sum(self._lengths(receives, 0))
        with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
            self._send_buffer = allocate((sent,), torch.uint8, device)
            self._receive_buffer = allocate((received,), torch.uint8, device)

    def run(self, fill: Callable[[Sequence[Tensor], int], None]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yield each step's offset in the streams, and the bytes from each rank, which last until the next.

        Before each step, `fill` gets a buffer for each rank, or one for all of them, and the offset.
        """
        for offset in range(0, self._longest, self._step):
            sends, receives = self._lengths(self._sends, offset), self._lengths(self._receives, offset)
            if self._as_all_gather:
                width = min(self._longest - offset, self._step)
                send_buffer, receive_buffer = (
                    self._send_buffer[:width],
                    self._receive_buffer[: width * len(receives)],
                )
                fill([send_buffer[: max(sends)]], offset)
                all_gather(self._channel, self._label, receive_buffer, send_buffer)
                yield offset, [row[:length] for row, length in zip(receive_buffer.view(-1, width), receives)]
            else:
                send_buffer, receive_buffer = (
                    self._send_buffer[: sum(sends)],
                    self._receive_buffer[: sum(receives)],
                )
                fill(send_buffer.split_with_sizes(sends), offset)
                all_to_all(self._channel, self._label, receive_buffer, send_buffer, receives, sends)
                yield offset, receive_buffer.split_with_sizes(receives)

    def _lengths(self, streams: Sequence[int], offset: int) -> list[int]:
        return [min(max(length - offset, 0), self._step) for length in streams]


def run_collective(
    channel: Channel,
    label: Label,
    device: torch.device,
    start: Callable[[dist.ProcessGroup], dist.Work | None],
) -> None:
    """Any other collective on the job's process group. `start` begins it with `async_op=True`."""
    group = channel.transport.group
    _run(channel, label, device, lambda: start(group))


def _run(channel: Channel, label: Label, device: torch.device, start: Callable[[], dist.Work | None]) -> None:
    """Start a collective and wait for its end. Afterwards its buffers are filled, and may be reused."""
    with channel.running_collective(label) as seconds:
        try:
            if work := start():
                if device.type == "cpu" and channel.transport.has_gloo:
                    watch(channel, lambda: finishes_in_a_tick(work), seconds)
                work.wait()
            if device.type != "cpu":  # there `wait` only orders the streams, and returns at once
                wait_for_stream(device)
                raise_if_aborted(work, channel.transport.group, device)
        except RuntimeError as error:
            watchdog, cause = channel.roll_call.watchdog, str(error).partition("\n")[0][:300]
            if channel.transport.can_probe and (gone := watchdog.find_gone(watchdog.others)):
                cause = f"The connection to {name_ranks(gone)} is closed"
            outlook = "" if channel.in_background else " The process group may no longer work."
            raise TransportError(
                f"A collective failed while syncing {label()}. {cause.rstrip('.')}. Look for the first error "
                f"in the ranks' logs.{outlook}"
            ) from error
