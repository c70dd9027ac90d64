"""One process group's roll calls, in which an error on one rank is raised on all of them."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import torch.distributed as dist

from metricsync.comm.absence import Watchdog
from metricsync.comm.generation import RunId
from metricsync.comm.group import Group, GroupTransport, Transport, own_rank, resolve_group
from metricsync.comm.progress import track
from metricsync.comm.responder import note_training_thread, start_stack_reporter
from metricsync.comm.rollcall import RollCall
from metricsync.comm.store import JobStore, job_store
from metricsync.comm.topic import CallKind, Label, OthersHaveGonePast, Tag, make_tag
from metricsync.compat import torch_names
from metricsync.errors import (
    MismatchError,
    OrderError,
    StateError,
    SyncError,
    TransportError,
    by_rank,
    name_ranks,
)

BACKGROUND_THREAD = "metricsync compute"  # the name of the thread that uses the background channels

# A record starts with two marks: which kind of round it is meant for, and the kind of its call or
# else that its rank has failed.
_OPENING, _FOLLOW_UP = b"1", b"2"
_OK, _FAILED = CallKind.IN_ORDER.value, b"!"
_MOST_ERROR_BYTES = 2000
_ERRORS = {cls.__name__: cls for cls in (MismatchError, OrderError, StateError, TransportError)}

_State = TypeVar("_State")
_deferred_failure: str | None = None


def fail_next_sync(message: str | None) -> None:
    """Have this rank's next sync, on any group, raise a StateError on all of its ranks. None cancels that.

    This is for an error that cannot be raised when it happens, because the other ranks would be left waiting
    in a collective of the user's.
    """
    global _deferred_failure
    _deferred_failure = message


class Channel:
    """An exchange is an opening round, and then any number of follow-up rounds among the same ranks."""

    in_background = False

    def __init__(self, transport: Transport, roll_call: RollCall, group_name: str = "") -> None:
        self.transport, self.roll_call = transport, roll_call
        # A call that uses several channels takes them in this order, which is the same on every rank.
        # Otherwise two ranks could each wait for the other on a different one.
        self.sort_key = transport.ranks, group_name
        self.ranks_agreed = False  # whether every rank came to the latest opening round with one tag
        self.open_exchange: Label | None = None  # what the ranks have met for, until that exchange ends
        self.collectives_run = 0
        self._call_kinds: set[bytes] = set()  # the marks of the latest opening round
        self._count_when_left_behind: int | None = None
        self._has_unfinished_collective = False
        self._lock = threading.RLock()
        self._interruption: str | None = None  # one that the other ranks have not heard of
        self._timeout: float | None = None  # the running exchange's own
        self._states: dict[type, object] = {}

    def state(self, cls: type[_State]) -> _State:
        """This channel's one instance of a higher layer's class, made on first use with no arguments.

        It must not refer to the process group, or `destroy_process_group` could not free that.
        """
        if cls not in self._states:
            self._states.setdefault(cls, cls())
        return cast(_State, self._states[cls])

    def timeout(self) -> float:
        return self._timeout or self.transport.timeout()

    @contextlib.contextmanager
    def exchanging(self, label: Label, timeout: float | None = None) -> Iterator[None]:
        """Hold this around a whole exchange.

        It keeps other threads out, and notices if it is left halfway. `timeout` replaces the setting for
        every wait in the block, those of nested blocks included.
        """
        with self._lock:
            commits, outer = self.roll_call.commits, (self.open_exchange, self._timeout)
            self._timeout = timeout or self._timeout
            try:
                yield
            except BaseException as error:
                if not isinstance(error, SyncError) and self.roll_call.commits > commits:
                    self._note_interruption(error, label)
                raise
            finally:
                self.open_exchange, self._timeout = outer

    @contextlib.contextmanager
    def running_collective(self, label: Label) -> Iterator[float]:
        """Hold this around a collective. It gives the seconds to allow, beside the backend's own timeout."""
        self._has_unfinished_collective = True
        self.collectives_run += 1
        yield math.inf
        self._has_unfinished_collective = False

    def interruption_key(self) -> str:
        """Set by a rank that leaves the exchange after its latest round, for those in a collective."""
        return f"{self.roll_call.run_id.prefix}interrupted after {self.roll_call.commits}"

    def _note_interruption(self, error: BaseException, label: Label) -> None:
        if not self.in_background:  # there no call is tried again, so the next one is the same everywhere
            self._interruption = (
                f"was interrupted by {type(error).__name__} halfway through syncing {label()}. The other "
                "ranks may have finished that call, and be one call ahead. Bring every rank to the same "
                "point of the program."
            )
        self._release_peers()

    def _release_peers(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.roll_call.store.set(
                self.interruption_key(), b"%d" % self.transport.ranks[self.transport.rank]
            )

    def open(self, tag: Tag, record: bytes) -> list[bytes] | None:
        """Every rank's record in rank order, or None if the ranks came with different tags.

        An optional call raises `OthersHaveGonePast` if another rank is found to be further on in the program.
        """
        if failure := _deferred_failure:
            if not self.in_background:  # nobody may look at a future, so the next blocking sync raises too
                fail_next_sync(None)
            with self.before_opening(tag):
                raise StateError(failure)
        if self._has_unfinished_collective or self._interruption:
            with self.before_opening(tag):
                raise OrderError(self._interruption) if self._interruption else _unfinished_collective()
        while True:
            try:
                records = self._call(_OPENING, tag, tag.kind.value + record)
            except OthersHaveGonePast:
                self._count_when_left_behind = communication_count()
                raise
            if self._call_kinds != {CallKind.OPTIONAL.value, CallKind.IN_ORDER.value}:
                self.open_exchange = tag.label
                return records
            # The ranks that came for something that cannot be reordered have gone past the optional calls.
            if tag.kind is CallKind.OPTIONAL:
                raise OthersHaveGonePast

    def is_left_behind(self) -> bool:
        """Whether a rank was found to be further on, and this one has not communicated since to catch up."""
        known = self._count_when_left_behind
        return known is not None and known == communication_count()

    def has_unsettled_optional_calls(self) -> bool:
        """Whether the latest opening round had optional calls, beside calls that may be other ones."""
        optional = CallKind.OPTIONAL.value
        if optional not in self._call_kinds or CallKind.IN_ORDER.value in self._call_kinds:
            return False
        return not (self.ranks_agreed and self._call_kinds == {optional})

    def follow_up(self, tag: Tag, record: bytes = b"") -> list[bytes]:
        """Every rank's record in rank order."""
        if (records := self._call(_FOLLOW_UP, tag, _OK + record)) is None:
            raise _out_of_step()
        return records

    def before_opening(self, tag: Tag) -> contextlib.AbstractContextManager[None]:
        """If the block raises, go to the opening round with the error, so that every rank raises it."""
        return _OnError(functools.partial(self._report, _OPENING, tag))

    def before_follow_up(self, label: Label) -> contextlib.AbstractContextManager[None]:
        """If the block raises, take the error to the next follow-up round, so that every rank raises it."""
        return _OnError(functools.partial(self._report, _FOLLOW_UP, make_tag("failed", label)))

    @contextlib.contextmanager
    def confirming(self, label: Label) -> Iterator[None]:
        """Run the block, and then hold a round to learn that it worked on every rank."""
        with self.before_follow_up(label):
            yield
        self.follow_up(make_tag("confirm", label))

    def _report(self, kind: bytes, tag: Tag, error: Exception) -> None:
        tag = tag._replace(kind=CallKind.IN_ORDER)  # the other ranks must hear of it
        self._call(kind, tag, _FAILED + _encode_error(error, tag.label))  # raises

    def _call(self, kind: bytes, tag: Tag, record: bytes) -> list[bytes] | None:
        if kind == _OPENING:
            self.ranks_agreed = False
        result = self.roll_call.call(tag, kind + record, self.timeout)
        if self.in_background and kind == _OPENING and any(one[:1] != kind for one in result.records):
            # Some ranks were still in the previous call. They fail that one, and then come to this one.
            return self._call(kind, tag, record)
        records, same_tag = result.records, len(result.digests) == 1
        if kind == _OPENING:
            self.ranks_agreed, self._interruption = same_tag, None
        marks = {record[:2] for record in set(records)}
        if any(mark[:1] != kind for mark in marks):
            raise _out_of_step()
        if kind == _OPENING:
            self._call_kinds = {mark[1:] for mark in marks}
        if kind + _FAILED in marks:
            raise self._common_error(records)
        return [record[2:] for record in records] if same_tag else None

    def _common_error(self, records: Sequence[bytes]) -> SyncError:
        failures = [
            (rank, record[2:].decode(errors="replace").partition(" "))
            for rank, record in zip(self.transport.ranks, records)
            if record[1:2] == _FAILED
        ]
        first_class, _, _ = failures[0][1]
        texts = by_rank((rank, text) for rank, (_, _, text) in failures)
        return _ERRORS.get(first_class, SyncError)(f"Nothing was synced:\n{texts}")


class _OnError:
    """A context manager that hands its block's exception to a function, which raises another."""

    def __init__(self, report: Callable[[Exception], None]) -> None:
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._report(error)


def _encode_error(error: Exception, label: Label) -> bytes:
    if type(error) not in _ERRORS.values():
        error = TransportError(
            f"could not get ready for {label()} ({type(error).__name__}: {str(error)[:500]}). If it ran out "
            "of memory, lower chunk_bytes, or gather with dst= or device='cpu'."
        )
    return f"{type(error).__name__} {error}".encode(errors="backslashreplace")[:_MOST_ERROR_BYTES]


def _unfinished_collective() -> TransportError:
    return TransportError(
        "left an earlier collective unfinished, so the process group cannot be trusted. Restart the job."
    )


def _out_of_step() -> OrderError:
    return OrderError(
        "A rank left an exchange halfway, as after an interrupt, and has started another. Read the ranks' "
        "logs for the first error, then call again on every rank."
    )


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_for(group: Group) -> Channel | None:
    """The group's channel, or None if there is no other rank to sync with."""
    resolved = resolve_group(group)
    if resolved is None:
        return None
    if threading.current_thread().name == BACKGROUND_THREAD:
        raise StateError(
            "A blocking compute or gather was called on the thread of async_compute, where its order among "
            "the training's collectives is unknown. Make the call on the training's thread."
        )
    note_training_thread()
    return _channels.get(resolved) or _channels.setdefault(resolved, _make_channel(resolved))


def _make_channel(group: dist.ProcessGroup) -> Channel:
    transport, store = GroupTransport(group), job_store(dist.group.WORLD or group)
    run_id = RunId(store, torch_names.group_store(group), transport.rank, transport.ranks)
    track(roll_call := make_roll_call(store, run_id, transport))
    return Channel(transport, roll_call, torch_names.group_name(group))


def make_roll_call(store: JobStore, run_id: RunId, transport: Transport) -> RollCall:
    start_stack_reporter()
    host = transport.ranks.index(0) if store.is_in_rank_zero and 0 in transport.ranks else None
    return RollCall(store, run_id, Watchdog(store, run_id, transport), transport.rank, host)


def channel_if_open(group: Group) -> Channel | None:
    """The group's channel if it has one already. Never raises."""
    try:
        resolved = resolve_group(group)
    except (TypeError, ValueError):
        return None
    return None if resolved is None else _channels.get(resolved)


def member_index(channel: Channel | None, dst: int | None) -> int | None:
    """The position in the group of the global rank `dst`."""
    if dst is None:
        return None
    if isinstance(dst, bool) or not hasattr(dst, "__index__"):
        raise TypeError(f"dst={dst!r}: give a global rank, such as dst=0, or None for every rank.")
    if channel is None:
        if operator.index(dst) != own_rank():
            raise ValueError(f"dst={dst!r}, but the only rank is {own_rank()}.")
        return None
    if operator.index(dst) not in channel.transport.ranks:
        raise ValueError(
            f"dst={dst!r}: give one of the group's global {name_ranks(channel.transport.ranks)}."
        )
    return channel.transport.ranks.index(operator.index(dst))


def communication_count() -> int:
    """Grows whenever this rank starts a collective or finishes a roll call, on any group."""
    return torch_names.collectives_on_all_groups() + sum(
        c.roll_call.commits for c in list(_channels.values())
    )
