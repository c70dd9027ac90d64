"""Moves bytes in collectives, in steps that every rank plans alike from the agreed sizes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from metricsync.comm.channel import Channel
from metricsync.comm.collective import all_gather, all_to_all
from metricsync.comm.topic import Label
from metricsync.tensors import allocate
from metricsync.wire import ALIGNMENT

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5.0
# On gloo, sending straight to each peer beats a ring. It needs a connection for each pair of ranks, which
# NCCL pays for in device memory, so there a transfer has to be large and skewed to be worth it.
_MOST_DIRECT_RANKS = 16
_MODEST_BYTES = 32 * 2**20

Fill = Callable[[Tensor, int], None]


def step_bytes(chunk_bytes: int, world: int) -> int:
    """The most that one rank sends in one step."""
    return max(ALIGNMENT, chunk_bytes // world // ALIGNMENT * ALIGNMENT)


class Transfer:
    """Sends `sizes[r]` bytes from each rank r to all the others, or to `dst` alone.

    Building it allocates all the staging memory, so that a rank can fail before any collective starts.
    """

    def __init__(
        self,
        channel: Channel,
        label: Label,
        device: torch.device,
        sizes: Sequence[int],
        step: int,
        dst: int | None,
    ) -> None:
        self._channel, self._label = channel, label
        self._sizes, self._step, self._dst = sizes, step, dst
        self._rank, world = channel.info.rank, len(sizes)
        first = [min(size, step) for size in sizes]
        padding_is_cheap = dst is None and max(sizes) * world <= 2 * sum(sizes)
        if device.type == "cpu":
            self._padded = padding_is_cheap and world > _MOST_DIRECT_RANKS
        else:
            self._padded = padding_is_cheap or max(sizes) * world <= _MODEST_BYTES
        if self._padded:
            sent, received = max(first), max(first) * world
        else:
            sends, receives = self._splits(first)
            sent, received = sum(sends), sum(receives)
        with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
            self._outbox = allocate((sent,), torch.uint8, device)
            self._inbox = allocate((received,), torch.uint8, device)

    def run(self, fill: Fill) -> Iterator[tuple[int, int, Tensor]]:
        """Yield each peer's rank, an offset and the bytes there. They last until the next step."""
        reported = time.monotonic()
        for offset in range(0, max(self._sizes), self._step):
            lengths = [min(max(size - offset, 0), self._step) for size in self._sizes]
            pieces = (self._all_gather if self._padded else self._all_to_all)(fill, offset, lengths)
            for rank, piece in enumerate(pieces if self._dst in (None, self._rank) else ()):
                if rank != self._rank and len(piece):
                    yield rank, offset, piece
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                moved = sum(min(size, offset + self._step) for size in self._sizes)
                logger.warning("%s: moved %d of %d MiB.", self._label(), moved >> 20, sum(self._sizes) >> 20)

    def _splits(self, lengths: list[int]) -> tuple[list[int], list[int]]:
        me, dst = self._rank, self._dst
        sends = [lengths[me] if rank != me and dst in (None, rank) else 0 for rank in range(len(lengths))]
        receives = [length if rank != me and dst in (None, me) else 0 for rank, length in enumerate(lengths)]
        return sends, receives

    def _all_to_all(self, fill: Fill, offset: int, lengths: list[int]) -> Sequence[Tensor]:
        sends, receives = self._splits(lengths)
        outbox, inbox = self._outbox[: sum(sends)], self._inbox[: sum(receives)]
        if len(outbox):
            copies = outbox.view(-1, lengths[self._rank])
            fill(copies[0], offset)
            copies[1:] = copies[0]
        all_to_all(self._channel, self._label, inbox, outbox, receives, sends)
        return inbox.split_with_sizes(receives)

    def _all_gather(self, fill: Fill, offset: int, lengths: list[int]) -> Sequence[Tensor]:
        width = max(lengths)
        outbox, inbox = self._outbox[:width], self._inbox[: width * len(lengths)]
        fill(outbox[: lengths[self._rank]], offset)
        all_gather(self._channel, self._label, inbox, outbox)
        return [row[:length] for row, length in zip(inbox.view(-1, width), lengths)]
