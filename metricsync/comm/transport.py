"""Moves bytes on the job's process group, in steps that every rank plans alike from the agreed sizes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync.errors import TransportError
from metricsync.private.torch_names import all_gather_flat
from metricsync.tensors import allocate
from metricsync.wire import ALIGNMENT

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5.0
# On gloo, sending straight to each peer beats a ring. It needs a connection for each pair of ranks, which
# NCCL pays for in device memory.
_MOST_DIRECT_RANKS = 16

Fill = Callable[[Tensor, int], None]


def step_bytes(chunk_bytes: int, world: int) -> int:
    """The most that one rank sends in one step."""
    return max(ALIGNMENT, chunk_bytes // world // ALIGNMENT * ALIGNMENT)


def collective_failed(label: str) -> TransportError:
    return TransportError(
        f"A collective failed while syncing {label}. A rank probably died after the roll call: read the "
        "ranks' logs. The process group may no longer work."
    )


class Transfer:
    """Sends `sizes[r]` bytes from each rank r to all the others, or to `dst` alone.

    Building it allocates all the staging memory, so that a rank can fail before any collective starts.
    """

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, sizes: Sequence[int], step: int, dst: int | None
    ) -> None:
        self._group, self._sizes, self._step, self._dst = group, sizes, step, dst
        self._rank, world = group.rank(), len(sizes)
        first = [min(size, step) for size in sizes]
        direct = device.type == "cpu" and world <= _MOST_DIRECT_RANKS
        self._padded = dst is None and not direct and max(sizes) * world <= 2 * sum(sizes)
        if self._padded:
            sent, received = max(first), max(first) * world
        else:
            sends, receives = self._splits(first)
            sent, received = sum(sends), sum(receives)
        with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
            self._outbox = allocate((sent,), torch.uint8, device)
            self._inbox = allocate((received,), torch.uint8, device)

    def run(self, fill: Fill, label: Callable[[], str]) -> Iterator[tuple[int, int, Tensor]]:
        """Yield each peer's rank, an offset and the bytes there. They last until the next step."""
        reported = time.monotonic()
        for offset in range(0, max(self._sizes), self._step):
            lengths = [min(max(size - offset, 0), self._step) for size in self._sizes]
            try:
                pieces = (self._all_gather if self._padded else self._all_to_all)(fill, offset, lengths)
            except RuntimeError as error:
                raise collective_failed(label()) from error
            for rank, piece in enumerate(pieces):
                if rank != self._rank and len(piece):
                    yield rank, offset, piece
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                moved = sum(min(size, offset + self._step) for size in self._sizes)
                logger.warning("%s: moved %d of %d MiB.", label(), moved >> 20, sum(self._sizes) >> 20)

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
        dist.all_to_all_single(inbox, outbox, receives, sends, group=self._group)
        return inbox.split_with_sizes(receives)

    def _all_gather(self, fill: Fill, offset: int, lengths: list[int]) -> Sequence[Tensor]:
        width = max(lengths)
        outbox, inbox = self._outbox[:width], self._inbox[: width * len(lengths)]
        fill(outbox[: lengths[self._rank]], offset)
        all_gather_flat(inbox, outbox, self._group)
        return [row[:length] for row, length in zip(inbox.view(-1, width), lengths)]
