"""Announces a message in a roll call, and learns what every other rank is about to send."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from metricsync import settings
from metricsync.comm.channel import Channel
from metricsync.comm.delivery import Delivery
from metricsync.comm.rollcall import Label, Topic, make_topic
from metricsync.comm.transport import step_bytes
from metricsync.errors import TransportError
from metricsync.tensors import from_bytes, to_bytes
from metricsync.wire import Message, align, manifest, pack

HEADER = struct.Struct("<?IIQ")


class _Header(NamedTuple):
    """The start of a record. The manifest follows if it is small enough, and then the body if that is too."""

    on_accelerator: bool
    chunk_bytes: int
    manifest_bytes: int
    body_bytes: int


def post(channel: Channel, topic: Topic, message: Message, dst: int | None = None) -> Delivery | None:
    """Open an exchange. Returns None if the ranks came with different topics."""
    with channel.before_opening(topic):
        record = _record(channel, message)
    records = channel.open(topic, record)
    return None if records is None else _read_records(channel, topic.label, message, records, dst)


def post_follow_up(channel: Channel, topic: Topic, message: Message, dst: int | None = None) -> Delivery:
    """Post a further message in an exchange that every rank has opened."""
    with channel.before_follow_up(topic.label):
        record = _record(channel, message)
    return _read_records(channel, topic.label, message, channel.follow_up(topic, record), dst)


def share(channel: Channel, what: str, label: Label, make_value: Callable[[], object]) -> list[Any]:
    """A follow-up round that gives every rank one small value from each rank."""
    with channel.before_follow_up(label):
        message = pack(make_value())
    delivery = post_follow_up(channel, make_topic(what, label), message)
    delivery.move()
    return delivery.values()


def _record(channel: Channel, message: Message) -> bytes:
    info, text = channel.info, message.manifest
    header = _Header(message.accelerator is not None, settings.current.chunk_bytes, len(text), message.size)
    if len(text) > info.inline_limit or (message.size and not info.inlines_bodies):
        return HEADER.pack(*header)
    return (
        HEADER.pack(*header)
        + text
        + (message.body() if len(text) + message.size <= info.inline_limit else b"")
    )


def _read_records(
    channel: Channel, label: Label, message: Message, records: list[bytes], dst: int | None
) -> Delivery:
    on_accelerator, chunk_sizes, manifest_sizes, body_sizes = zip(*map(HEADER.unpack_from, records))
    if max(manifest_sizes) > manifest.MOST_BYTES:
        raise TransportError(f"A rank announced a manifest of {max(manifest_sizes):,} bytes, over the limit.")
    device, step = channel.info.device(any(on_accelerator)), step_bytes(min(chunk_sizes), len(records))
    delivery = Delivery(channel, label, message, body_sizes, device, step, dst)
    inline = [record[HEADER.size :] for record in records]
    if all(inline):
        delivery.manifest_texts = [data[:size] for data, size in zip(inline, manifest_sizes)]
        bodies = b"".join([data[size:] for data, size in zip(inline, manifest_sizes)])
        delivery.inline_bodies = bodies if len(bodies) == sum(body_sizes) else None
    else:
        _move_manifests(delivery, manifest_sizes)
    return delivery


def _move_manifests(delivery: Delivery, manifest_sizes: tuple[int, ...]) -> None:
    """Move the manifests on the process group, and with them the bodies if all fit in one collective."""
    message, me = delivery.message, delivery.channel.info.rank
    starts = [align(size) for size in manifest_sizes]
    whole_sizes = [start + size for start, size in zip(starts, delivery.body_sizes)]
    with_bodies = delivery.dst is None and max(whole_sizes) <= delivery.step
    own = from_bytes(message.manifest.ljust(starts[me]))

    def fill(out: Tensor, offset: int) -> None:
        covered = own[offset : offset + len(out)]
        out[: len(covered)].copy_(covered)
        if with_bodies:
            message.fill(out[starts[me] :], 0)

    received = delivery.gather_bytes(whole_sizes if with_bodies else starts, fill, None)
    if with_bodies:
        delivery.bodies = [data[start:] for data, start in zip(received, starts)]
    delivery.manifest_texts = [to_bytes(data[:size]) for data, size in zip(received, manifest_sizes)]
    delivery.manifest_texts[me] = message.manifest
