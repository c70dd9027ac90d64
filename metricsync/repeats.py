"""An exchange that comes again, every epoch or step, with nothing changed but its numbers."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from metricsync import settings
from metricsync.channel import Channel, Records
from metricsync.delivery import Delivery
from metricsync.plan import Purpose
from metricsync.rollcall import Request
from metricsync.tally import Tally, Totals

_MOST_REPEATS = 256

# All that an offer says of a tensor, and all that could stop it from being sent.
traits_of = operator.attrgetter("__class__", "is_cpu", "requires_grad", "layout", "dtype", "shape")


class Repeater(Protocol):
    def signature(self, tensors: list[Tensor]) -> Any:
        """Equal for offers that differ in their numbers alone, which it adds to `tensors`. May be None."""


class Repeat:
    """All but the numbers. `prefix` is the roll-call record up to its body, which has `size` bytes."""

    def __init__(self, request: Request, prefix: bytes, size: int, world: int, tally: Tally) -> None:
        self.request, self.size = request, size * world
        self._prefixes, self._tally = (prefix,) * world, tally
        self._records = struct.Struct(f"{len(prefix)}s{size}s" * world)

    def record(self, tensors: list[Tensor]) -> bytes:
        return self._prefixes[0] + self._tally.body(tensors)

    def reduce(self, records: Records) -> list[Totals] | None:
        """The results, unless another rank's offer has changed."""
        try:
            parts = self._records.unpack(b"".join(records))
        except struct.error:
            return None
        return self._tally.reduce(b"".join(parts[1::2])) if parts[::2] == self._prefixes else None


def describe(
    members: Sequence[Repeater],
    purpose: str = Purpose.TOTAL,
    slots: Sequence[str] = ("",),
    dst: int | None = None,
    agreed: bool = False,
) -> tuple[Any, list[Tensor]]:
    """The exchange's key in `Channel.repeats`, or None if it can have none, and each of its tensors once."""
    tensors: list[Tensor] = []
    signatures = tuple([member.signature(tensors) for member in members])
    if None in signatures:
        return None, []
    first: dict[int, int] = {}  # which tensors are one and the same: compute groups form and dissolve
    sharing = tuple([first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)])
    key = purpose, dst, agreed, settings.current.chunk_bytes, *slots, signatures, sharing
    return key, [tensors[index] for index in first.values()]


def remember(channel: Channel, key: Any, request: Request, delivery: Delivery, tally: Tally) -> None:
    """Keep a tallied exchange, if it rode in the roll call from the host's memory."""
    packed = delivery.packed
    if packed.accelerator is None and (prefix := channel.record_prefix(packed)):
        if len(channel.repeats) >= _MOST_REPEATS:
            channel.repeats.clear()
        kept = Request(request.tag, functools.partial(str, request.label()))  # text keeps no metric alive
        channel.repeats[key] = Repeat(kept, prefix, packed.size, len(delivery.sizes), tally)
