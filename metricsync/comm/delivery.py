"""Moves the bodies of the messages that the ranks have announced."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from metricsync.comm.channel import Channel
from metricsync.comm.collective import ChunkedAllToAll, is_all_to_all_worthwhile
from metricsync.comm.topic import Label
from metricsync.tensors import CPU, SMALL_BYTES, allocate, as_bytes, from_bytes, move_small_ones, to_bytes
from metricsync.wire import ALIGNMENT, Manifest, Message, overlaps, parse_manifest

logger = logging.getLogger(__name__)

# From these sizes on, ranks allocate first and tell each other that it worked. Below the second, the room
# that each has checked for before its roll call is enough.
_CONFIRM_HOST_BYTES = 16 * 2**20
_CONFIRM_DEVICE_BYTES = SMALL_BYTES // 4
_PROGRESS_SECONDS = 5.0
_MOST_DIRECT_RANKS = 16  # up to which, on gloo, sending straight to each peer beats a ring

Fill = Callable[[Tensor, int], None]


@dataclass
class PendingGather:
    """The ranks' messages after their roll call. The manifests are known; the bodies may have yet to move.

    Every rank calls `move` or `move_into` once, unless the manifests give all of them cause to stop.
    """

    channel: Channel
    label: Label
    message: Message  # this rank's
    any_on_accelerator: bool
    chunk_bytes: int  # the smallest among the ranks' settings
    dst: int | None  # the one member that receives the bodies, if not all do
    body_sizes: Sequence[int]
    manifest_texts: list[bytes] = field(default_factory=list)
    inline_bodies: bytes | None = None  # end to end, if they all came in the roll call
    bodies: Sequence[Tensor] | None = None

    @property
    def receives(self) -> bool:
        return self.dst in (None, self.channel.transport.rank)

    @property
    def identical(self) -> bool:
        """Whether the ranks' messages differ in nothing but the numbers in their tensors."""
        world, own = len(self.body_sizes), self.message
        return self.manifest_texts.count(own.manifest) == self.body_sizes.count(own.size) == world

    @cached_property
    def manifests(self) -> list[Manifest]:
        announced = list(zip(self.manifest_texts, self.body_sizes))
        parsed = {pair: parse_manifest(*pair) for pair in dict.fromkeys(announced)}
        return [parsed[pair] for pair in announced]

    @property
    def device(self) -> torch.device:
        """Where collectives run."""
        return self.channel.transport.collective_device(self.any_on_accelerator)

    @property
    def step(self) -> int:
        """The most bytes that a rank sends in one collective."""
        return max(ALIGNMENT, self.chunk_bytes // len(self.body_sizes) // ALIGNMENT * ALIGNMENT)

    def move(self, spare_bytes: int = 0) -> None:
        """Fetch the bodies whole, for `values` and `joined_bodies`.

        Every rank fails unless all that receive have `spare_bytes` free on their accelerator besides.
        """
        if self._has_bodies() and not self.any_on_accelerator:
            return
        home, size = self._home(), sum(self.body_sizes)
        with self.allocating(self.gathered_bytes(self.body_sizes) + spare_bytes):
            receive = None if self._has_bodies() else self.prepare_gather(self.body_sizes, home, self.dst)
            if self.receives and self.any_on_accelerator:
                copied_whole = home != CPU and self.device == CPU and max(self.body_sizes) <= self.step
                allocate(
                    (spare_bytes + size * copied_whole,), torch.uint8, self.channel.transport.accelerator()
                )
        if receive:
            self.bodies = receive(self.message.fill)

    def values(self) -> list[Any]:
        """Each rank's value. Its tensors are views of the received bytes or, for this rank, the originals."""
        me, bodies = self.channel.transport.rank, self._bodies_on(self._home())
        return [
            manifest.build(
                self.message.tensors if rank == me else [leaf.view(body) for leaf in manifest.leaves]
            )
            for rank, (manifest, body) in enumerate(zip(self.manifests, bodies))
        ]

    def joined_bodies(self) -> bytes:
        """The ranks' bodies in host memory, end to end. For small ones."""
        if self.inline_bodies is not None:
            return self.inline_bodies
        bodies = list(map(to_bytes, self._bodies_on(CPU)))
        bodies[self.channel.transport.rank] = self.message.body()
        return b"".join(bodies)

    def move_into(self, make_targets: Callable[[], list[list[Tensor]]]) -> None:
        """Write each rank's tensors straight into the contiguous targets that the function allocates."""
        me = self.channel.transport.rank
        with self.allocating(self.gathered_bytes(self.body_sizes)):
            targets = make_targets() if self.receives else []
            transfer = None if self._has_bodies() else _Transfer(self, self.body_sizes, self.dst)
        pieces: Iterable[tuple[int, int, Tensor]] = ()
        if transfer:
            pieces = transfer.run(self.message.fill)
        elif self.receives:
            bodies = (
                self._bodies_on(self._home()) if sum(self.body_sizes) <= SMALL_BYTES else self._split_bodies()
            )
            pieces = [(rank, 0, body) for rank, body in enumerate(bodies) if rank != me]
        for rank, offset, piece in pieces:
            leaves = self.manifests[rank].leaves
            for index, inner, outer in overlaps(leaves, offset, len(piece)):
                _write(targets[rank][index], leaves[index].dtype, inner, piece[outer])
        if self.receives:
            for target, tensor in zip(targets[me], self.message.tensors):
                target.copy_(tensor.detach())

    def prepare_gather(
        self, sizes: Sequence[int], home: torch.device, dst: int | None
    ) -> Callable[[Fill], list[Tensor]]:
        """Allocate for a gather. The function that this returns runs it, and gives each other rank's bytes.

        Bytes that take several steps collect on `home`. Others stay where the collective put them.
        """
        me, in_steps = self.channel.transport.rank, max(sizes) > self.step
        buffers = [torch.empty(0, dtype=torch.uint8, device=CPU)] * len(sizes)
        if in_steps and dst in (None, me):
            buffers = [allocate((size * (rank != me),), torch.uint8, home) for rank, size in enumerate(sizes)]
        transfer = _Transfer(self, sizes, dst)

        def run(fill: Fill) -> list[Tensor]:
            for rank, offset, piece in transfer.run(fill):
                if in_steps:
                    buffers[rank][offset : offset + len(piece)].copy_(piece)
                else:
                    buffers[rank] = piece
            return buffers

        return run

    def gathered_bytes(self, sizes: Sequence[int]) -> int:
        """The room that a gather takes. On an accelerator, each rank's part may be padded to the largest."""
        return sum(sizes) if self.device == CPU else max(sizes) * len(sizes)

    def allocating(self, size: int) -> contextlib.AbstractContextManager[None]:
        """For a block that allocates about this many bytes, a number that all the ranks agree on."""
        on_device = self.any_on_accelerator or self.device != CPU
        if size < (_CONFIRM_DEVICE_BYTES if on_device else _CONFIRM_HOST_BYTES):
            return contextlib.nullcontext()
        return self.channel.confirming(self.label)

    def _home(self) -> torch.device:
        """Where received bodies stay. State that is kept on the host must not pile up on the device."""
        if not self.any_on_accelerator:
            return CPU
        leaves = self.message.leaves if self.identical else [x for m in self.manifests for x in m.leaves]
        host_bytes = sum(leaf.stop - leaf.start for leaf in leaves if leaf.source != "device")
        on_host = host_bytes * (len(self.body_sizes) if self.identical else 1) > SMALL_BYTES
        return CPU if on_host else self.channel.transport.accelerator()

    def _has_bodies(self) -> bool:
        return self.inline_bodies is not None or self.bodies is not None

    def _split_bodies(self) -> Sequence[Tensor]:
        return self.bodies or from_bytes(self.inline_bodies or b"").split_with_sizes(list(self.body_sizes))

    def _bodies_on(self, device: torch.device) -> list[Tensor]:
        return [body.to(device) for body in move_small_ones(self._split_bodies(), device)]


class _Transfer:
    """Sends `sizes[r]` bytes from each rank r to the others, or to `dst` alone, in steps planned alike.

    Building it allocates all the staging memory, so that a rank can fail before any collective starts.
    """

    def __init__(self, pending: PendingGather, sizes: Sequence[int], dst: int | None) -> None:
        channel, device = pending.channel, pending.device
        pending.message.prepare_to_fill(device)
        self._label, self._sizes, self._step = pending.label, sizes, pending.step
        me, world = channel.transport.rank, len(sizes)
        padding_is_cheap = dst is None and max(sizes) * world <= 2 * sum(sizes)
        ring_is_faster = padding_is_cheap and (device.type != "cpu" or world > _MOST_DIRECT_RANKS)
        self._chunks = ChunkedAllToAll(
            channel,
            pending.label,
            device,
            sends=[sizes[me] if rank != me and dst in (None, rank) else 0 for rank in range(world)],
            receives=[size if rank != me and dst in (None, me) else 0 for rank, size in enumerate(sizes)],
            longest=max(sizes),
            step=pending.step,
            as_all_gather=ring_is_faster or not is_all_to_all_worthwhile(device, sum(sizes)),
        )

    def run(self, fill: Fill) -> Iterator[tuple[int, int, Tensor]]:
        """Yield each peer's rank, an offset and the bytes there. They last until the next step."""

        def fill_alike(buffers: Sequence[Tensor], offset: int) -> None:
            if used := [buffer for buffer in buffers if buffer.numel()]:
                fill(used[0], offset)
                for buffer in used[1:]:
                    buffer.copy_(used[0])

        reported = time.monotonic()
        for offset, pieces in self._chunks.run(fill_alike):
            yield from ((rank, offset, piece) for rank, piece in enumerate(pieces) if piece.numel())
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                moved = sum(min(size, offset + self._step) for size in self._sizes)
                logger.warning("%s: moved %d of %d MiB.", self._label(), moved >> 20, sum(self._sizes) >> 20)


def _write(target: Tensor, dtype: torch.dtype, span: slice, data: Tensor) -> None:
    if target.dtype == dtype:
        as_bytes(target)[span].copy_(data)
    else:
        target.view(-1)[span.start // dtype.itemsize : span.stop // dtype.itemsize].copy_(data.view(dtype))
