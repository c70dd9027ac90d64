"""Announces a message in a roll call, and learns what every other rank is about to send."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from metricsync import settings
from metricsync.comm.channel import Channel
from metricsync.comm.collective import all_gather
from metricsync.comm.delivery import PendingGather
from metricsync.comm.topic import Label, Tag
from metricsync.errors import TransportError
from metricsync.tensors import CPU, SMALL_BYTES, allocate, from_bytes, move_small_ones, to_bytes
from metricsync.wire import MOST_MANIFEST_BYTES, Message, align

# The start of a record: whether the message is on an accelerator, `chunk_bytes`, and the sizes of the
# manifest and the body. The manifest follows if it is small enough, and then the body if that is too.
HEADER = struct.Struct("<?IIQ")
_LOG_BYTES = 256 * 2**10
_STORE_TRAFFIC = 4 * 2**20
_FILE_RECORD_BYTES = 4096
# Beyond this many ranks a record says nothing that differs between ranks that agree, so that the result is
# one record long. The sizes of their messages then take a collective of their own.
_MOST_RANKS_WITH_SIZES = 256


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
    text, world, on_file = message.manifest, len(channel.transport.ranks), channel.roll_call.store.is_file
    channel.transport.note_device(message.accelerator)
    if message.accelerator is not None:
        # A rank without room for a small exchange finds out in time to say so.
        allocate((SMALL_BYTES,), torch.uint8, message.accelerator)
    on_accelerator, chunk_bytes = message.accelerator is not None, settings.current.chunk_bytes
    if world > _MOST_RANKS_WITH_SIZES:
        return HEADER.pack(on_accelerator, chunk_bytes, 0, 0)
    record = HEADER.pack(on_accelerator, chunk_bytes, len(text), message.size)
    # Every rank reads every record, so the store's one thread serves ranks x ranks x bytes.
    limit = min(
        _LOG_BYTES // world, _STORE_TRAFFIC // world**2, _FILE_RECORD_BYTES if on_file else _LOG_BYTES
    )
    if len(text) > limit or (on_file and message.size):  # a FileStore never shrinks
        return record
    return record + text + (message.body() if len(text) + message.size <= limit else b"")


def _read_records(
    channel: Channel, label: Label, message: Message, records: list[bytes], dst: int | None
) -> PendingGather:
    on_accelerator, chunk_sizes, manifest_sizes, body_sizes = zip(*map(HEADER.unpack_from, records))
    pending = PendingGather(channel, label, message, any(on_accelerator), min(chunk_sizes), dst, body_sizes)
    if len(records) > _MOST_RANKS_WITH_SIZES:
        manifest_sizes, pending.body_sizes = _move_sizes(pending)
    if max(manifest_sizes) > MOST_MANIFEST_BYTES:
        raise TransportError(f"A rank announced a manifest of {max(manifest_sizes):,} bytes, over the limit.")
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
