"""The ranks' messages after a roll call has committed: their manifests, and the way to their bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from metricsync.link import Link
from metricsync.manifest import Manifest, align, parse
from metricsync.memory import CPU, allocate, as_bytes, from_bytes, to_bytes
from metricsync.transport import Fill, Transfer
from metricsync.wire import Packed, overlaps

CONFIRM_BYTES = 16 * 2**20  # from here on, ranks allocate first and tell each other that it worked

_T = TypeVar("_T")


class Confirm(Protocol):
    def __call__(self, label: Callable[[], str], action: Callable[[], _T]) -> _T:
        """Run the action, and raise on every rank if it fails on any."""


class Delivery:
    """Every rank calls `collect` or `collect_into` once, unless the manifests give them all cause to stop.

    Args:
        head_sizes, sizes: The length of each rank's manifest and body.
        inline: What each rank's record carried: nothing, its manifest, or its manifest and body.
        device: Where collectives run.
        step: The most that a rank sends in one collective.
    """

    def __init__(
        self,
        link: Link,
        confirm: Confirm,
        label: Callable[[], str],
        packed: Packed,
        head_sizes: Sequence[int],
        sizes: Sequence[int],
        inline: Sequence[bytes],
        device: torch.device,
        step: int,
        dst: int | None,
    ) -> None:
        self._link, self._confirm, self._label, self.packed = link, confirm, label, packed
        self._device, self._step, self._dst = device, step, dst
        self.sizes = sizes
        self.receives = dst is None or dst == link.rank
        self._inline: bytes | None = None
        self._bodies: Sequence[Tensor] | None = None
        if all(inline):
            self._heads = [record[:size] for record, size in zip(inline, head_sizes)]
            bodies = b"".join([record[size:] for record, size in zip(inline, head_sizes)])
            self._inline = bodies if len(bodies) == sum(sizes) else None
        else:
            self._heads = self._move_heads(head_sizes)
        self.identical = self._heads.count(packed.head) == len(sizes) == sizes.count(packed.size)

    @cached_property
    def manifests(self) -> list[Manifest]:
        parsed = {message: parse(*message) for message in dict.fromkeys(zip(self._heads, self.sizes))}
        return [parsed[message] for message in zip(self._heads, self.sizes)]

    def collect(self) -> None:
        """Fetch the bodies whole, for `values` and `joined_bodies`."""
        if self._inline is None and self._bodies is None:
            self._bodies = self._move(self.sizes, self.packed.fill, self._dst)

    @cached_property
    def values(self) -> list[Any]:
        """Each rank's value. Its tensors are views of the message or, for this rank, the originals."""
        return [
            self.packed.value
            if rank == self._link.rank
            else manifest.build([leaf.view(body) for leaf in manifest.leaves])
            for rank, (manifest, body) in enumerate(zip(self.manifests, self._arrived()))
        ]

    def joined_bodies(self) -> bytes:
        """The ranks' bodies on the host, end to end. For small ones."""
        if self._inline is not None:
            return self._inline
        bodies = list(self._arrived())
        bodies[self._link.rank] = from_bytes(self.packed.body()).to(self._device)
        return to_bytes(torch.cat([body.to(self._device) for body in bodies]))

    def collect_into(self, make_targets: Callable[[], list[list[Tensor]]]) -> None:
        """Write each rank's tensors straight into the contiguous targets that the function allocates."""
        pending = self._inline is None and self._bodies is None

        def prepare() -> tuple[list[list[Tensor]], Transfer | None]:
            targets = make_targets() if self.receives else []
            return targets, self._transfer(self.sizes, self._dst) if pending else None

        targets, transfer = self._prepare(sum(self.sizes), prepare)
        pieces: Iterator[tuple[int, int, Tensor]]
        if transfer:
            pieces = transfer.run(self.packed.fill, self._label)
        else:
            pieces = ((r, 0, body) for r, body in enumerate(self._arrived()) if r != self._link.rank)
        for rank, offset, piece in pieces if transfer or self.receives else ():
            leaves = self.manifests[rank].leaves
            for index, inner, outer in overlaps(leaves, offset, len(piece)):
                _write(targets[rank][index], leaves[index].dtype, inner, piece[outer])
        if self.receives:
            for target, tensor in zip(targets[self._link.rank], self.packed.tensors):
                target.copy_(tensor.detach())

    def _arrived(self) -> Sequence[Tensor]:
        if self._bodies is None:
            self._bodies = from_bytes(self._inline or b"").split_with_sizes(list(self.sizes))
        return self._bodies

    def _move_heads(self, head_sizes: Sequence[int]) -> list[bytes]:
        """Move the manifests, and with them the bodies if all fit in one collective."""
        starts = [align(size) for size in head_sizes]
        whole = [start + size for start, size in zip(starts, self.sizes)]
        together = self._dst is None and max(whole) <= self._step
        start = starts[self._link.rank]
        head = from_bytes(self.packed.head.ljust(start))

        def fill(out: Tensor, offset: int) -> None:
            covered = head[offset : offset + len(out)]
            out[: len(covered)].copy_(covered)
            if together:
                self.packed.fill(out[start:], 0)

        messages = self._move(whole if together else starts, fill, None)
        if together:
            self._bodies = [message[start:] for message, start in zip(messages, starts)]
        heads = [to_bytes(message[:size]) for message, size in zip(messages, head_sizes)]
        heads[self._link.rank] = self.packed.head
        return heads

    def _move(self, sizes: Sequence[int], fill: Fill, dst: int | None) -> list[Tensor]:
        """Each peer's bytes, whole. This rank's entry is empty."""
        buffers = [torch.empty(0, dtype=torch.uint8, device=CPU)] * len(sizes)
        in_steps = max(sizes) > self._step

        def prepare() -> Transfer:
            if in_steps and dst in (None, self._link.rank):
                for rank, size in enumerate(sizes):
                    if rank != self._link.rank:
                        buffers[rank] = allocate((size,), torch.uint8, self._home)
            return self._transfer(sizes, dst)

        for rank, offset, piece in self._prepare(sum(sizes), prepare).run(fill, self._label):
            if in_steps:
                buffers[rank][offset : offset + len(piece)].copy_(piece)
            else:
                buffers[rank] = piece
        return buffers

    @property
    def _home(self) -> torch.device:
        # State that is kept on the host, as with compute_on_cpu, must not pile up on the device.
        return self.packed.accelerator or CPU

    def _transfer(self, sizes: Sequence[int], dst: int | None) -> Transfer:
        self.packed.flatten()
        return Transfer(self._link.group, self._device, sizes, self._step, dst)

    def _prepare(self, size: int, action: Callable[[], _T]) -> _T:
        return action() if size < CONFIRM_BYTES else self._confirm(self._label, action)


def _write(target: Tensor, dtype: torch.dtype, span: slice, data: Tensor) -> None:
    if target.dtype == dtype:
        as_bytes(target)[span].copy_(data)
    else:
        target.view(-1)[span.start // dtype.itemsize : span.stop // dtype.itemsize].copy_(data.view(dtype))
