"""A channel holds one process group's roll calls, and turns an error on one rank into an error on all.

`Channel` serves blocking calls, and `BackgroundChannel` serves `async_compute`. The last functions are about
how an exchange on a channel appears to `torch.compile`, to the profiler and in the debug log.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import operator
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from metricsync.comm.rollcall import CallKind, Label, OthersHaveGonePast, RollCall, Tag, make_tag
from metricsync.comm.store import ends_within, in_thread, intervals
from metricsync.comm.transport import (
    PrivateTransport,
    SortKey,
    Transport,
    address_towards,
    check_room,
    choose_interface,
    own_rank,
)
from metricsync.compat import torch_names
from metricsync.compat.torch_names import is_profiling
from metricsync.errors import OrderError, StateError, SyncError, TransportError, by_rank, name_ranks
from metricsync.wire import SENDABLE_SYNC_ERRORS, PeerError

logger = logging.getLogger(__name__)

# A record starts with two marks: which kind of round it is meant for, and the kind of its call or
# else that its rank has failed.
_OPENING, _FOLLOW_UP = b"1", b"2"
_OK, _FAILED = CallKind.IN_ORDER.value, b"!"
_MOST_ERROR_BYTES = 2000
_CONNECT_SECONDS = 30.0  # for building a private gloo group; a large job gets more
_TICKS_OF_GRACE = 4  # a rank that has gone may have done its part first

_T = TypeVar("_T")
_deferred_failure: str | None = None


def fail_next_sync(message: str | None) -> None:
    """Have this rank's next sync, on any group, raise a StateError on all of its ranks. None cancels that.

    This is for an error that cannot be raised when it happens, because the other ranks would be left waiting
    in a collective of the user's.
    """
    global _deferred_failure
    _deferred_failure = message


class Channel:
    """One process group's sequence of exchanges.

    An exchange is an opening round, in which the ranks learn whether they came for the same thing, and
    then any number of follow-up rounds and collectives among the same ranks. Work that can fail on one
    rank goes in a `before_opening`, `before_follow_up` or `confirming` block. A rank that fails there
    still comes to the next round, with its error in place of its record, and every rank raises that.
    """

    in_background = False

    def __init__(self, transport: Transport, roll_call: RollCall, sort_key: SortKey) -> None:
        self.transport, self.roll_call, self.sort_key = transport, roll_call, sort_key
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

    def state(self, cls: type[_T]) -> _T:
        """This channel's one instance of a higher layer's class, made on first use with no arguments.

        It must not refer to the process group, or `destroy_process_group` could not free that.
        """
        if cls not in self._states:
            self._states.setdefault(cls, cls())
        return cast(_T, self._states[cls])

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
        """The key that a rank sets if it leaves the exchange after the latest round.

        It releases the ranks that are waiting for it in a collective.
        """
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
        """Hold an opening round. Returns the records in rank order, or None if the ranks' tags differ.

        An optional call raises `OthersHaveGonePast` if another rank is found to be further on in the
        program.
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
        """Whether the ranks must still find out if the latest opening round's optional calls take place.

        For example, rank 0 rereads a cached value while rank 1 computes. Rank 1 may be making the same
        call, or a later one. There is no doubt if all ranks reread the same thing, or if one came for a
        gather, which cannot be reordered.
        """
        optional = CallKind.OPTIONAL.value
        if optional not in self._call_kinds or CallKind.IN_ORDER.value in self._call_kinds:
            return False
        return not (self.ranks_agreed and self._call_kinds == {optional})

    def follow_up(self, tag: Tag, record: bytes = b"") -> list[bytes]:
        """Hold a further round of the open exchange. Returns every rank's record in rank order."""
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
        if self.in_background and kind == _OPENING and any(other[:1] != kind for other in result.records):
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
            self._common_error(records).raise_here()
        return [record[2:] for record in records] if same_tag else None

    def _common_error(self, records: Sequence[bytes]) -> PeerError:
        """One error that quotes every rank that has failed. It has the class of the first one's."""
        failures = {
            rank: _decode_error(record[2:])
            for rank, record in zip(self.transport.ranks, records)
            if record[1:2] == _FAILED
        }
        texts = by_rank((rank, failure.text) for rank, failure in failures.items())
        return PeerError(next(iter(failures.values())).kind, f"Nothing was synced:\n{texts}")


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
    if type(error) not in SENDABLE_SYNC_ERRORS:
        error = TransportError(
            f"could not get ready for {label()} ({type(error).__name__}: {str(error)[:500]}). If it ran out "
            "of memory, lower chunk_bytes, or gather with dst= or device='cpu'."
        )
    return " ".join(PeerError.of(error)).encode(errors="backslashreplace")[:_MOST_ERROR_BYTES]


def _decode_error(data: bytes) -> PeerError:
    kind, _, text = data.decode(errors="replace").partition(" ")
    return PeerError(kind, text)


def _unfinished_collective() -> TransportError:
    return TransportError(
        "left an earlier collective unfinished, so the process group cannot be trusted. Restart the job."
    )


def _out_of_step() -> OrderError:
    return OrderError(
        "A rank left an exchange halfway, as after an interrupt, and has started another. Read the ranks' "
        "logs for the first error, then call again on every rank."
    )


class BackgroundChannel(Channel):
    """A second channel for each group, which a worker thread can use while the training goes on.

    It starts no collective on the job's process group, whose order of collectives belongs to the training.
    Its roll calls have keys of their own on the store, and its collectives run on a private gloo group.
    The ranks confirm each collective, so they agree on whether that group must be built again.
    """

    in_background = True
    transport: PrivateTransport

    @contextlib.contextmanager
    def running_collective(self, label: Label) -> Iterator[float]:
        try:
            if not self.transport.is_attached:
                self._connect(label)
            with self.confirming(label):
                try:
                    yield self.timeout()
                except Exception:
                    self.transport.abandon()  # frees the ranks that are still in it, before waiting for them
                    raise
        except BaseException:
            self.transport.abandon()
            raise
        finally:
            self.transport.forget_collective()

    def _connect(self, label: Label) -> None:
        store, transport = self.roll_call.store, self.transport
        with self.before_follow_up(label), _naming_remedy(label):
            check_room(store, transport)
            address = address_towards(*store.address) if store.address else ""
        addresses = self.follow_up(make_tag("addresses", label), address.encode())
        with self.confirming(label), _naming_remedy(label):
            device = torch_names.gloo_device(*choose_interface(address, addresses))
        with self.confirming(label), _naming_remedy(label):
            self._build_gloo(device)

    def _build_gloo(self, device: object) -> None:
        store, transport = self.roll_call.store, self.transport
        prefix = f"{self.roll_call.run_id.prefix}gloo {self.roll_call.commits}"
        seconds = _CONNECT_SECONDS + len(transport.ranks) / 10

        def build() -> torch_names.Gloo:
            # gloo blocks on this connection until every rank has come.
            connection = dist.PrefixStore(
                prefix, store.connections.connect() if store.address else store.root
            )
            return torch_names.make_gloo(connection, transport.rank, len(transport.ranks), device, seconds)

        building = in_thread("connect", build)
        try:
            watch(
                self, lambda: ends_within(building, intervals.collective_tick), min(seconds, self.timeout())
            )
            transport.attach(building.result())
        except Exception:
            self._release_peers()
            raise


@contextlib.contextmanager
def _naming_remedy(label: Label) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300].rstrip(".")
        raise TransportError(
            f"could not make the private connections for {label()} ({cause}). Set GLOO_SOCKET_IFNAME to a "
            "network interface on which the ranks reach each other, or use a blocking compute."
        ) from error


def watch(channel: Channel, is_done_after_a_tick: Callable[[], bool], seconds: float) -> None:
    """Wait for a collective, and raise RuntimeError if a rank has gone or the seconds have passed.

    gloo can miss a peer's death in the middle of a large send, and would then wait out its own timeout.
    """
    watchdog, store, strikes = channel.roll_call.watchdog, channel.roll_call.store, 0
    deadline = time.monotonic() + seconds
    try:
        while not is_done_after_a_tick():
            if watchdog.find_gone(watchdog.others):
                strikes += 1
            elif rank := store.read(channel.interruption_key()):
                raise RuntimeError(f"Rank {rank.decode(errors='replace')} was interrupted before it")
            if strikes >= _TICKS_OF_GRACE:
                raise RuntimeError("A rank has gone")
            if time.monotonic() > deadline:
                raise RuntimeError(f"It did not finish within {seconds:g} s")
    except BaseException:
        channel.transport.abandon()
        raise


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


blocking_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def communication_count() -> int:
    """Grows whenever this rank starts a collective or finishes a roll call, on any group."""
    return torch_names.collectives_on_all_groups() + sum(
        c.roll_call.commits for c in list(blocking_channels.values())
    )


def run_eagerly(function: Callable[..., _T], *args: object) -> _T:
    """Call a function that communicates outside any compiled graph, and under our profiler label."""
    if torch.compiler.is_compiling():
        return cast(_T, torch.compiler.disable(run_eagerly)(function, *args))
    if is_profiling():
        with torch.profiler.record_function("metricsync::exchange"):
            return function(*args)
    return function(*args)


def log_exchange(what: Callable[[], str], size: int, start: float, details: Callable[[], str] = str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        milliseconds = 1000 * (time.perf_counter() - start)
        logger.debug("Exchanged %s: %d bytes in %.2f ms. %s", what(), size, milliseconds, details())
