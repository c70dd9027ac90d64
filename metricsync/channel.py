"""One group's exchanges of values: pack, roll call, and a failure on one rank raised on all."""

from __future__ import annotations

import contextlib
import operator
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch.distributed import ProcessGroup

from metricsync import errors, manifest, settings
from metricsync.delivery import Delivery
from metricsync.errors import OrderError, SyncError, TransportError, by_rank
from metricsync.link import Link, default_group, own_rank, resolve_group
from metricsync.loans import Ledger
from metricsync.rollcall import Request, make_tag
from metricsync.transport import step_bytes
from metricsync.wire import Packed

HEADER = struct.Struct("<BIQI")  # flags, manifest bytes, body bytes, chunk_bytes
_FAILED, _FOLLOWS_UP, _ON_ACCELERATOR = 1, 2, 4
_FLAGS = operator.itemgetter(0)
_FAULTS = {cls.__name__: cls for cls in (errors.StateError, OrderError, TransportError)}
_T = TypeVar("_T")

Records = Sequence[bytes]


class Channel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.ledger = Ledger()
        self.in_step = False  # whether every rank came to the latest exchange, and for the same thing
        self.repeats: dict[Any, Any] = {}
        self._held: tuple[Records, bool] | None = None

    def open(self, request: Request, pack: Callable[[], Packed], dst: int | None = None) -> Delivery | None:
        """The first round of an exchange. None if the ranks came for different things."""

        def audit_and_pack() -> Packed:
            self.ledger.audit()
            return pack()

        return self._post(request, audit_and_pack, dst, 0)

    def follow_up(
        self, stage: str, label: Callable[[], str], pack: Callable[[], Packed], dst: int | None = None
    ) -> Delivery:
        """A later round of an exchange that every rank has opened."""
        delivery = self._post(Request(make_tag(stage), label), pack, dst, _FOLLOWS_UP)
        if delivery is None:
            raise _out_of_step()
        return delivery

    def share(self, stage: str, label: Callable[[], str], value: Callable[[], Any]) -> list[Any]:
        """A later round in which each rank tells the others one small value."""
        delivery = self.follow_up(stage, label, lambda: Packed(value()))
        delivery.collect()
        return delivery.values

    def confirm(self, label: Callable[[], str], action: Callable[[], _T]) -> _T:
        """Run the action, and raise on every rank if it fails on any."""
        failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        flags = _FOLLOWS_UP | (_FAILED if failure else 0)
        if self.call(Request(make_tag("confirm"), label), bytes([flags]), failure) is None:
            raise _out_of_step()
        return result

    def serves(self, group: Any) -> bool:
        try:
            resolved = resolve_group(group)
        except (TypeError, ValueError):
            return False
        return resolved is not None and _channels.get(resolved) is self

    def _post(
        self, request: Request, pack: Callable[[], Packed], dst: int | None, flags: int
    ) -> Delivery | None:
        failure = None
        try:
            packed = pack()
            record = _header(packed, flags) + self._inline(packed)
        except Exception as error:  # the others must hear of it, or they would wait for this rank
            record, failure = bytes([flags | _FAILED]), error
        records = self.call(request, record, failure)
        return None if records is None else self.deliver(request, packed, records, dst)

    def record_prefix(self, packed: Packed) -> bytes | None:
        """A first round's record up to the body, if the body rides in it."""
        return _header(packed, 0) + packed.head if self._rides_whole(packed) else None

    def deliver(self, request: Request, packed: Packed, records: Records, dst: int | None) -> Delivery:
        link = self.link
        flag_sets, head_sizes, sizes, chunks = zip(*map(HEADER.unpack_from, records))
        if max(head_sizes) > manifest.MOST_BYTES:
            raise TransportError(f"A rank announced a manifest of {max(head_sizes):,} bytes, over the limit.")
        inline = [record[HEADER.size :] for record in records]
        device = link.device(max(flag_sets) >= _ON_ACCELERATOR)
        step = step_bytes(min(chunks), len(records))
        return Delivery(
            link, self.confirm, request.label, packed, head_sizes, sizes, inline, device, step, dst
        )

    def _rides_whole(self, packed: Packed) -> bool:
        fits = len(packed.head) + packed.size <= self.link.inline_limit
        return fits and (self.link.inlines_bodies or not packed.size)

    def _inline(self, packed: Packed) -> bytes:
        if self._rides_whole(packed):
            return packed.head + packed.body()
        return packed.head if self.link.inlines_bodies and len(packed.head) <= self.link.inline_limit else b""

    def call(self, request: Request, record: bytes, failure: Exception | None = None) -> Records | None:
        """The records in rank order, or None if the requests differ. A record starts with its flags."""
        link, opening = self.link, not record[0] & _FOLLOWS_UP
        self.in_step &= not opening
        held, self._held = self._held, None
        records, alike = held or link.rollcall.call(request, record, link.timeout)
        self.in_step |= opening and alike
        if any(map(_FLAGS, records)):
            flags = set(map(_FLAGS, records))
            if len({flag & _FOLLOWS_UP for flag in flags}) > 1:
                raise _out_of_step()
            if any(flag & _FAILED for flag in flags):
                self.ledger.reported()
                raise self._common_error(request.label, failure) from failure
        return records if alike else None

    @contextlib.contextmanager
    def resuming(self, records: Records, alike: bool) -> Iterator[None]:
        """Within this, the first `call` takes the outcome of a roll call that has been held for it."""
        self._held = records, alike
        try:
            yield
        finally:
            self._held = None

    def _common_error(self, label: Callable[[], str], failure: Exception | None) -> SyncError:
        mine = None
        if type(failure) in _FAULTS.values():
            mine = type(failure).__name__, str(failure)
        elif failure is not None:
            cause = f"{type(failure).__name__}: {str(failure)[:500]}"
            remedy = "If it ran out of memory, lower chunk_bytes, or gather with dst= or device='cpu'."
            mine = TransportError.__name__, f"could not get ready for {label()} ({cause}). {remedy}"
        faults = self.share("faults", label, lambda: mine)
        found = [(rank, fault) for rank, fault in zip(self.link.ranks, faults) if fault]
        text = "Nothing was synced:\n" + by_rank((rank, fault[1]) for rank, fault in found)
        return _FAULTS.get(found[0][1][0], SyncError)(text)


def _header(packed: Packed, flags: int) -> bytes:
    flags |= _ON_ACCELERATOR if packed.accelerator else 0
    return HEADER.pack(flags, len(packed.head), packed.size, settings.current.chunk_bytes)


def _out_of_step() -> OrderError:
    return OrderError(
        "A rank left an exchange halfway, as after an interrupt, and has started another. Read the ranks' "
        "logs for the first error, then call again on every rank."
    )


_channels: weakref.WeakKeyDictionary[ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_for(group: Any) -> Channel | None:
    """The group's channel, or None if there is no other rank to sync with."""
    if group is None and (world := default_group()) is not None and (known := _channels.get(world)):
        return known
    resolved = resolve_group(group)
    if resolved is None:
        return None
    if resolved not in _channels:
        _channels[resolved] = Channel(Link(resolved))
    return _channels[resolved]


def member_index(channel: Channel | None, dst: object) -> int | None:
    """The position in the group of the global rank `dst`."""
    if dst is None:
        return None
    if isinstance(dst, bool) or not hasattr(dst, "__index__"):
        raise TypeError(f"dst={dst!r}: give a global rank, such as dst=0, or None for every rank.")
    if channel is None:
        if dst.__index__() != own_rank():
            raise ValueError(f"dst={dst!r}, but the only rank is {own_rank()}.")
        return None
    if dst.__index__() not in channel.link.ranks:
        raise ValueError(
            f"dst={dst!r}: give one of the group's global {errors.name_ranks(channel.link.ranks)}."
        )
    return channel.link.ranks.index(dst.__index__())
