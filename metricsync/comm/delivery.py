"""Moves the bodies of the messages that the ranks have announced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from metricsync.comm.channel import Channel
from metricsync.comm.rollcall import Label
from metricsync.comm.transport import Fill, Transfer
from metricsync.tensors import CPU, allocate, as_bytes, from_bytes, to_bytes
from metricsync.wire import Manifest, Message, overlaps, parse_manifest

CONFIRM_BYTES = 16 * 2**20  # from here on, ranks allocate first and tell each other that it worked


@dataclass
class Delivery:
    """The ranks' messages after their roll call. The manifests are known; the bodies may have yet to move.

    Every rank calls `move` or `move_into` once, unless the manifests give all of them cause to stop.
    """

    channel: Channel
    label: Label
    message: Message  # this rank's
    body_sizes: Sequence[int]
    device: torch.device  # where collectives run
    step: int  # the most bytes that a rank sends in one collective
    dst: int | None  # the one member that receives the bodies, if not all do
    manifest_texts: list[bytes] = field(default_factory=list)
    inline_bodies: bytes | None = None  # end to end, if they all came in the roll call
    bodies: Sequence[Tensor] | None = None

    @property
    def receives(self) -> bool:
        return self.dst in (None, self.channel.info.rank)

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

    def move(self) -> None:
        """Fetch the bodies whole, for `values` and `joined_bodies`."""
        if not self._has_bodies():
            self.bodies = self.gather_bytes(self.body_sizes, self.message.fill, self.dst)

    def values(self) -> list[Any]:
        """Each rank's value. Its tensors are views of the received bytes or, for this rank, the originals."""
        me = self.channel.info.rank
        return [
            manifest.build(
                self.message.tensors if rank == me else [leaf.view(body) for leaf in manifest.leaves]
            )
            for rank, (manifest, body) in enumerate(zip(self.manifests, self._split_bodies()))
        ]

    def joined_bodies(self) -> bytes:
        """The ranks' bodies in host memory, end to end. For small ones."""
        if self.inline_bodies is not None:
            return self.inline_bodies
        bodies = list(self._split_bodies())
        bodies[self.channel.info.rank] = from_bytes(self.message.body())
        return to_bytes(torch.cat([body.to(self.device) for body in bodies]))

    def move_into(self, make_targets: Callable[[], list[list[Tensor]]]) -> None:
        """Write each rank's tensors straight into the contiguous targets that the function allocates."""
        me = self.channel.info.rank
        with self._allocating(sum(self.body_sizes)):
            targets = make_targets() if self.receives else []
            transfer = None if self._has_bodies() else self._prepare_transfer(self.body_sizes, self.dst)
        pieces: Iterable[tuple[int, int, Tensor]] = ()
        if transfer:
            pieces = transfer.run(self.message.fill, self.label)
        elif self.receives:
            pieces = [(rank, 0, body) for rank, body in enumerate(self._split_bodies()) if rank != me]
        for rank, offset, piece in pieces:
            leaves = self.manifests[rank].leaves
            for index, inner, outer in overlaps(leaves, offset, len(piece)):
                _write(targets[rank][index], leaves[index].dtype, inner, piece[outer])
        if self.receives:
            for target, tensor in zip(targets[me], self.message.tensors):
                target.copy_(tensor.detach())

    def gather_bytes(self, sizes: Sequence[int], fill: Fill, dst: int | None) -> list[Tensor]:
        """Each other rank's bytes, whole. This rank's entry is empty."""
        me, in_steps = self.channel.info.rank, max(sizes) > self.step
        buffers = [torch.empty(0, dtype=torch.uint8, device=CPU)] * len(sizes)
        # State that is kept on the host, as with compute_on_cpu, must not pile up on the device.
        home = self.message.accelerator or CPU
        with self._allocating(sum(sizes)):
            if in_steps and dst in (None, me):
                buffers = [allocate((size * (r != me),), torch.uint8, home) for r, size in enumerate(sizes)]
            transfer = self._prepare_transfer(sizes, dst)
        for rank, offset, piece in transfer.run(fill, self.label):
            if in_steps:
                buffers[rank][offset : offset + len(piece)].copy_(piece)
            else:
                buffers[rank] = piece
        return buffers

    def _has_bodies(self) -> bool:
        return self.inline_bodies is not None or self.bodies is not None

    def _split_bodies(self) -> Sequence[Tensor]:
        return self.bodies or from_bytes(self.inline_bodies or b"").split_with_sizes(list(self.body_sizes))

    def _prepare_transfer(self, sizes: Sequence[int], dst: int | None) -> Transfer:
        self.message.flatten()
        return Transfer(self.channel.info.group, self.device, sizes, self.step, dst)

    def _allocating(self, size: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if size < CONFIRM_BYTES else self.channel.confirming(self.label)


def _write(target: Tensor, dtype: torch.dtype, span: slice, data: Tensor) -> None:
    if target.dtype == dtype:
        as_bytes(target)[span].copy_(data)
    else:
        target.view(-1)[span.start // dtype.itemsize : span.stop // dtype.itemsize].copy_(data.view(dtype))
