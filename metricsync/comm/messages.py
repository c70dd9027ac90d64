"""Gathers one message from every rank.

`post` sends the message's metadata, which is its sizes and its manifest, in a roll call. A small message
travels whole in that roll call. The result is a `PendingGather`: every rank now knows what the others hold,
can check it, and then moves the bodies in collectives that all ranks plan alike. `sum_in_slices` is for a
tensor that was left out of the message, because only its sum over the ranks is needed.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from metricsync import settings
from metricsync.comm.channel import Channel
from metricsync.comm.collectives import ChunkedAllToAll, all_gather, all_to_all, is_all_to_all_worthwhile
from metricsync.comm.rollcall import Label, Tag
from metricsync.errors import TransportError
from metricsync.tensors import (
    CPU,
    SMALL_BYTES,
    add_in_order,
    allocate,
    as_bytes,
    from_bytes,
    move_small_ones,
    to_bytes,
)
from metricsync.wire import ALIGNMENT, MOST_MANIFEST_BYTES, Manifest, Message, align, overlaps, parse_manifest

logger = logging.getLogger(__name__)

# The start of a record: whether the message is on an accelerator, `chunk_bytes`, and the sizes of the
# manifest and the body. The manifest follows if it is small enough, and then the body if that is too.
HEADER = struct.Struct("<?IIQ")
_LOG_BYTES = 256 * 2**10
_STORE_TRAFFIC = 4 * 2**20
_FILE_RECORD_BYTES = 4096

# Beyond this many ranks a record says nothing that differs between ranks that agree, so that the result is
# one record long. The sizes of their messages then take a collective of their own.
_MOST_RANKS_WITH_SIZES = 256

# From these sizes on, ranks allocate first and tell each other that it worked. Below the second, the room
# that each has checked for before its roll call is enough.
_CONFIRM_HOST_BYTES = 16 * 2**20
_CONFIRM_DEVICE_BYTES = SMALL_BYTES // 4
_PROGRESS_SECONDS = 5.0
_MOST_DIRECT_RANKS = 16  # up to which, on gloo, sending straight to each peer beats a ring

Fill = Callable[[Tensor, int], None]


def post(channel: Channel, tag: Tag, message: Message, dst: int | None = None) -> PendingGather | None:
    """Open an exchange. Returns None if the ranks came with different tags."""
    with channel.before_opening(tag):
        record = _record(channel, message)
    records = channel.open(tag, record)
    return None if records is None else _read_records(channel, tag.label, message, records, dst)


def post_follow_up(channel: Channel, tag: Tag, message: Message, dst: int | None = None) -> PendingGather:
    """Post a further message in an exchange that every rank has opened."""
    with channel.before_follow_up(tag.label):
        record = _record(channel, message)
    return _read_records(channel, tag.label, message, channel.follow_up(tag, record), dst)


def _record(channel: Channel, message: Message) -> bytes:
    """This rank's record: the header, then the manifest if it fits, then the body if that fits too."""
    text, world, on_file = message.manifest, len(channel.transport.ranks), channel.roll_call.store.is_file
    channel.transport.note_device(message.accelerator)
    if message.accelerator is not None:
        _check_room_on(message.accelerator)
    on_accelerator, chunk_bytes = message.accelerator is not None, settings.current.chunk_bytes
    if world > _MOST_RANKS_WITH_SIZES:
        return HEADER.pack(on_accelerator, chunk_bytes, 0, 0)
    record = HEADER.pack(on_accelerator, chunk_bytes, len(text), message.size)
    limit = _most_inline_bytes(world, on_file)
    if len(text) > limit or (on_file and message.size):  # a FileStore never shrinks
        return record
    return record + text + (message.body() if len(text) + message.size <= limit else b"")


def _most_inline_bytes(world: int, on_file: bool) -> int:
    """How much of a message may travel in the roll call: 32 KiB with 8 ranks, and 1 KiB with 64.

    Every rank reads every record, so the store's one thread serves ranks x ranks x bytes.
    """
    return min(_LOG_BYTES // world, _STORE_TRAFFIC // world**2, _FILE_RECORD_BYTES if on_file else _LOG_BYTES)


def _check_room_on(device: torch.device) -> None:
    """Raise if even a small exchange would not fit. Before the roll call, the rank can still tell others."""
    allocate((SMALL_BYTES,), torch.uint8, device)


def _read_records(
    channel: Channel, label: Label, message: Message, records: list[bytes], dst: int | None
) -> PendingGather:
    """Learn every rank's manifest: from the records if all are there, and otherwise in a collective."""
    on_accelerator, chunk_sizes, manifest_sizes, body_sizes = zip(*map(HEADER.unpack_from, records))
    pending = PendingGather(channel, label, message, any(on_accelerator), min(chunk_sizes), dst, body_sizes)
    if len(records) > _MOST_RANKS_WITH_SIZES:
        manifest_sizes, pending.body_sizes = _move_sizes(pending)
    if max(manifest_sizes) > MOST_MANIFEST_BYTES:
        raise TransportError(f"A rank has a manifest of {max(manifest_sizes):,} bytes, over the limit.")
    inline = [record[HEADER.size :] for record in records]
    if all(inline):
        pending.manifest_texts = [data[:size] for data, size in zip(inline, manifest_sizes)]
        bodies = b"".join([data[size:] for data, size in zip(inline, manifest_sizes)])
        pending.inline_bodies = bodies if len(bodies) == sum(body_sizes) else None
    else:
        _move_manifests(pending, manifest_sizes)
    return pending


def _move_sizes(pending: PendingGather) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each rank's manifest size, and each rank's body size."""
    channel, message, device = pending.channel, pending.message, pending.device
    with torch.inference_mode(False):
        own = torch.tensor([len(message.manifest), message.size], device=device)
        sizes = own.new_empty(2 * len(channel.transport.ranks))
    all_gather(channel, pending.label, sizes, own)
    numbers = sizes.tolist()
    return tuple(numbers[::2]), tuple(numbers[1::2])


def _move_manifests(pending: PendingGather, manifest_sizes: tuple[int, ...]) -> None:
    """Move the manifests in a collective, and with them the bodies if all fit in one collective."""
    message, me = pending.message, pending.channel.transport.rank
    starts = [align(size) for size in manifest_sizes]
    whole_sizes = [start + size for start, size in zip(starts, pending.body_sizes)]
    with_bodies = pending.dst is None and max(whole_sizes) <= pending.step
    own = from_bytes(message.manifest.ljust(starts[me]))

    def fill(out: Tensor, offset: int) -> None:
        covered = own[offset : offset + len(out)]
        out[: len(covered)].copy_(covered)
        if with_bodies:
            message.fill(out[starts[me] :], 0)

    sizes = whole_sizes if with_bodies else starts
    with pending.allocating(pending.gathered_bytes(sizes)):
        receive = pending.prepare_gather(sizes, CPU, dst=None)
    received = receive(fill)
    if with_bodies:
        pending.bodies = [data[start:] for data, start in zip(received, starts)]
    texts = move_small_ones([data[:size] for data, size in zip(received, manifest_sizes)], CPU)
    pending.manifest_texts = list(map(to_bytes, texts))
    pending.manifest_texts[me] = message.manifest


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
        metadata = list(zip(self.manifest_texts, self.body_sizes))
        parsed = {pair: parse_manifest(*pair) for pair in dict.fromkeys(metadata)}
        return [parsed[pair] for pair in metadata]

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
        self._chunks = ChunkedAllToAll(
            channel,
            pending.label,
            device,
            sends=[sizes[me] if rank != me and dst in (None, rank) else 0 for rank in range(world)],
            receives=[size if rank != me and dst in (None, me) else 0 for rank, size in enumerate(sizes)],
            longest=max(sizes),
            step=pending.step,
            as_all_gather=_prefers_all_gather(device, sizes, dst),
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


def _prefers_all_gather(device: torch.device, sizes: Sequence[int], dst: int | None) -> bool:
    """Whether to pad every rank's bytes to the longest and all-gather them, rather than use an all-to-all.

    An all-gather is faster on an accelerator or among many ranks, unless much of what it moves is wasted.
    That is so if only `dst` needs the bytes, or if padding more than doubles them, as with sizes 1, 1 and 10.
    """
    if not is_all_to_all_worthwhile(device, sum(sizes)):
        return True
    wastes_little = dst is None and max(sizes) * len(sizes) <= 2 * sum(sizes)
    return wastes_little and (device.type != "cpu" or len(sizes) > _MOST_DIRECT_RANKS)


def _write(target: Tensor, dtype: torch.dtype, span: slice, data: Tensor) -> None:
    if target.dtype == dtype:
        as_bytes(target)[span].copy_(data)
    else:
        target.view(-1)[span.start // dtype.itemsize : span.stop // dtype.itemsize].copy_(data.view(dtype))


def sum_in_slices(
    pending: PendingGather,
    own: Tensor | None,
    senders: Sequence[bool],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    home: torch.device,
) -> Tensor:
    """Sum one large tensor over the ranks: each rank adds up one slice, and the slices are gathered.

    A rank moves about twice its own tensor, however many ranks there are, as in an all-reduce. Unlike an
    all-reduce, this adds in rank order, so the result has the same bits as a sum of gathered tensors.

    Args:
        pending: The exchange's gather. If it has a `dst`, the other ranks get an empty tensor.
        own: This rank's tensor, or None if it is not among the `senders`.
        senders: For each rank, whether it has a tensor to add.
        home: The device of the result.
    """
    channel, label, device = pending.channel, pending.label, pending.device
    world, me, length = len(senders), channel.transport.rank, math.prod(shape)
    if not is_all_to_all_worthwhile(device, world * length * dtype.itemsize):
        return _sum_gathered_chunks(pending, own, senders, shape, dtype, home)
    widest = min(-(-length // world), pending.step // dtype.itemsize)  # of the slices in one step
    with pending.allocating(length * dtype.itemsize), torch.inference_mode(False), torch.no_grad():
        total = allocate((length if pending.receives else 0,), dtype, home)
        flat = total[:0] if own is None else own.detach().reshape(-1)
        slices = allocate((world * widest,), dtype, device)
        needs_staging = home != device or (flat.device, flat.dtype) != (device, dtype) or flat.is_inference()
        staging = allocate((world * widest if needs_staging else 0,), dtype, device)
        wide = torch.promote_types(dtype, torch.float32)  # half precision is added in single precision
        widened = allocate((widest if wide != dtype else 0,), wide, device)

    for start in range(0, length, world * widest):
        span = slice(start, min(start + world * widest, length))
        widths = [min(widest, max(0, span.stop - start - rank * widest)) for rank in range(world)]
        width = widths[me]

        send_buffer = staging[: len(flat[span])].copy_(flat[span]) if needs_staging else flat[span]
        receive_buffer = slices[: width * sum(senders)]
        receives = [width * sends for sends in senders]
        all_to_all(
            channel,
            label,
            _byte_rows(receive_buffer),
            _byte_rows(send_buffer),
            receives,
            [w * senders[me] for w in widths],
        )

        sends = [width * (pending.dst in (None, rank)) for rank in range(world)]
        if width:
            first, *others = receive_buffer.view(-1, width).unbind()
            first = first if wide == dtype else widened[:width].copy_(first)
            slice_total = add_in_order([first, *others], in_place=True)
            copies = slices[: sum(sends)].view(-1, width)
            copies[0], copies[1:] = slice_total, slice_total
        receive_buffer = staging[: len(total[span])] if needs_staging else total[span]
        receives = [w * pending.receives for w in widths]
        all_to_all(
            channel, label, _byte_rows(receive_buffer), _byte_rows(slices[: sum(sends)]), receives, sends
        )
        if needs_staging:
            total[span].copy_(receive_buffer)
    return total.view(shape) if pending.receives else total


def _sum_gathered_chunks(
    pending: PendingGather,
    own: Tensor | None,
    senders: Sequence[bool],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    home: torch.device,
) -> Tensor:
    """The same sum where an all-to-all is not worth its connections: gather and add chunk by chunk."""
    world, length, device = len(senders), math.prod(shape), pending.device
    widest = min(length, pending.step // dtype.itemsize)
    with pending.allocating(length * dtype.itemsize), torch.inference_mode(False), torch.no_grad():
        total = allocate((length if pending.receives else 0,), dtype, home)
        flat = None if own is None else own.detach().reshape(-1)
        send_buffer, receive_buffer = (
            allocate((widest,), dtype, device),
            allocate((world * widest,), dtype, device),
        )
        running = allocate((widest,), torch.promote_types(dtype, torch.float32), device)

    for start in range(0, length, widest):
        width = min(widest, length - start)
        sent, received = send_buffer[:width], receive_buffer[: world * width]
        if flat is not None:
            sent.copy_(flat[start : start + width])
        all_gather(pending.channel, pending.label, received.view(torch.uint8), sent.view(torch.uint8))
        if pending.receives:
            first, *others = itertools.compress(received.view(world, width), senders)
            total[start : start + width] = add_in_order(
                [running[:width].copy_(first), *others], in_place=True
            )
    return total.view(shape) if pending.receives else total


def _byte_rows(flat: Tensor) -> Tensor:
    """One row of bytes for each element, because backends refuse some dtypes."""
    return flat.view(torch.uint8).view(len(flat), flat.itemsize)
