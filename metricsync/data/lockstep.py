"""`lockstep`: the same number of steps on every rank, and every sample in exactly one real batch.

>>> for batch, real in lockstep(loader):
...     output = model(batch)  # on every step, so that the model's collectives pair up
...     if real:
...         metric.update(output)

The ranks meet before the first step, and on every step from the last one that their loaders promise. A stream
promises none, so its ranks meet on each step. An epoch ends when no rank has a batch.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar, cast

from metricsync.comm import Group, channel_for, fail_next_sync, own_rank
from metricsync.compat import loader_names
from metricsync.data import samples
from metricsync.data.loaders import Loader
from metricsync.data.plan import Plan, compare
from metricsync.data.readers import Step, make_reader
from metricsync.errors import MismatchError, StateError, name_ranks
from metricsync.gather import all_gather
from metricsync.matching import share
from metricsync.wire import record

_Batch = TypeVar("_Batch")


def lockstep(loader: Iterable[_Batch], group: Group = None) -> Lockstep[_Batch]:
    """Iterate over a loader as `(batch, real)`, in equal steps on all ranks and with no sample repeated.

    A rank that has run out of data gets a filler batch with `real=False`: run the model on it, and do not
    update the metrics. Every rank must make this call, which agrees on the length, and take every step.
    Loaders that cannot give an exact count are refused on every rank, with a `MismatchError`.

    Args:
        loader: A DataLoader, one that Accelerate or Fabric prepared, or any iterable of this rank's batches.
        group: A process group or a DeviceMesh. By default, all ranks.
    """
    require_loader("lockstep", loader)
    lengths = share(channel_for(group), "lockstep's length", lambda: Loader(loader).expected_length())
    return Lockstep(loader, group, _longest(lengths.values()))


def require_loader(caller: str, loader: object) -> None:
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"{caller} got a {type(loader).__name__}. Pass a DataLoader or another iterable.")
    if isinstance(Loader(cast("Iterable[object]", loader)).outer, Lockstep):
        raise TypeError(f"This loader has been through lockstep already. Give {caller} the loader itself.")


class Lockstep(Generic[_Batch]):
    """What `lockstep` returns. Like its loader, it can be read once for each epoch."""

    def __init__(self, loader: Iterable[_Batch], group: Group, length: int | None) -> None:
        self.loader, self._group, self._length = loader, group, length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This lockstep has no length, because a rank's loader has none.")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    def __iter__(self) -> Iterator[tuple[_Batch, bool]]:
        if channel_for(self._group) is None:
            _warn_of_drop_last([own_rank()] * Loader(self.loader).drops_samples())
            yield from ((batch, True) for batch in self.loader)
            return
        epoch = Epoch(self.loader, self._group)
        if self._length is not None and epoch.length is not None:
            self._length = epoch.length  # a loader's own length counts the batches that only pad
        yield from ((step.batch, step.real) for step in epoch)


@record
class _Opening(NamedTuple):
    """What a rank says before any loader starts."""

    comparisons: int  # how many loaders with keys it reads
    saved_at_end: bool


@record
class _FirstStep(NamedTuple):
    length: int | None
    has_spare: bool  # a batch from which to make fillers
    drops: bool
    progress: _Progress


@record
class _Progress(NamedTuple):
    """What a rank says about its next batch."""

    has_batch: bool
    digest: bytes | None  # of the batch, for as long as all ranks' streams have been alike


class Epoch:
    """One pass over a loader on every rank. Making it is collective, starts the loader, and may refuse it.

    Args:
        limit: Stop after so many of the loader's batches.
        whole_batches: Give the loader's own batches, padding and all. Where a batch holds padding on any
            rank, every rank first gets a short version of it. On a rank with padding the short step is the
            real one, and on the others the whole one is. The caller must read the epoch to its end.
        ordered: Give each step its keys, and meet after each step, so that `fail` is heard at once.

    Attributes:
        length: The steps that every rank will take, or None if a rank cannot tell.
        repeats_an_earlier_rank: With `ordered`, whether this rank shares its shard with an earlier one.
    """

    def __init__(
        self,
        loader: Iterable[object],
        group: Group = None,
        limit: int | None = None,
        whole_batches: bool = False,
        ordered: bool = False,
    ) -> None:
        self._group, self._channel, self._limit, self._ordered = group, channel_for(group), limit, ordered
        self._whole_batches = whole_batches
        unwrapped = Loader(loader)
        inner, self.dataset = unwrapped.inner, unwrapped.dataset
        self._digests: set[bytes] = set()

        # The reader is made inside the meeting, so that one rank's refusal reaches all of them.
        def open_loader() -> _Opening:
            self._reader = make_reader(unwrapped, group, whole_batches, ordered, limit)
            return _Opening(len(self._reader.plans), loader_names.saved_at_end(inner))

        openings = share(self._channel, "lockstep's loaders", open_loader)
        if openings[own_rank()].saved_at_end and not all(
            opening.saved_at_end for opening in openings.values()
        ):
            loader_names.stay_at_end(inner)  # it had only run out before the others
        self._reader.start(max(opening.comparisons for opening in openings.values()))
        self.repeats_an_earlier_rank = ordered and self._reader.repeats_an_earlier_rank()
        self._may_be_unsharded = self._channel is not None and self._reader.may_be_unsharded
        self._spare: list[object] = []
        firsts = share(self._channel, "lockstep's first batch", self._describe_first_step)
        self._has_steps = self._goes_on([first.progress for first in firsts.values()])
        self.length = _longest(first.length for first in firsts.values()) if self._has_steps else 0
        _warn_of_drop_last([rank for rank, first in firsts.items() if first.drops])
        if self._has_steps:
            self._borrow_spare(firsts)

    @property
    def plan(self) -> Plan | None:
        """The plan of this rank's loader, unless that has no keys."""
        return next(iter(self._reader.plans), None)

    def fail(self, error: Exception) -> None:
        """Have every rank raise this error when they next meet."""
        self._reader.error = error

    def __iter__(self) -> Iterator[Step]:
        with contextlib.closing(self._reader):
            yield from self._take_steps()

    def _take_steps(self) -> Iterator[Step]:
        reader = self._reader
        # The ranks meet before the last step, since a loop may stop at the length. With whole batches they
        # meet only after it: each rank's own last step may hold a collective, though the shards are uneven.
        last_promised = 0 if self._ordered else (self.length or 0) - (not self._whole_batches)
        # Under a limit, only the short steps make the length greater.
        most = None if self._limit is None else max(self._limit, self.length or 0)
        for taken in itertools.count(1) if self._has_steps and most != 0 else ():
            yield reader.current or self._make_filler()
            if taken == most:
                if self._whole_batches:
                    share(self._channel, "lockstep's next batch", self._describe_progress)
                return
            had_failed = reader.error is not None
            reader.advance()
            if taken >= last_promised:
                progress = share(self._channel, "lockstep's next batch", self._describe_progress)
                if not self._goes_on(list(progress.values())):
                    return
            elif reader.error is not None and not had_failed:
                _defer(reader.error)

    def _make_filler(self) -> Step:
        return Step(samples.copy_batch(self._spare[0], self.dataset), real=False, is_past_the_end=True)

    def _describe_first_step(self) -> _FirstStep:
        reader, progress = self._reader, self._describe_progress()
        if self._channel is not None:
            spare = [reader.current.batch] if reader.current else reader.read_spare_batch()
            self._spare = [samples.copy_batch(batch, self.dataset) for batch in spare]
        complete = bool(reader.plans) and all(plan.coverage.complete for plan in reader.plans)
        drops = not complete and any(loader.drops_samples() for loader in reader.held)
        return _FirstStep(
            reader.count_steps(self._limit), bool(self._spare or reader.current), drops, progress
        )

    def _describe_progress(self) -> _Progress:
        if self._reader.error is not None:
            fail_next_sync(None)  # the ranks are meeting, so they hear of the error itself
            raise self._reader.error
        step = self._reader.current
        fields = samples.digest_fields(step.batch) if step and self._may_be_unsharded else None
        return _Progress(step is not None, samples.digest(b"".join(fields.values())) if fields else None)

    def _goes_on(self, progress: list[_Progress]) -> bool:
        digest, step = progress[0].digest, self._reader.current
        self._may_be_unsharded &= all(other.digest == digest for other in progress)
        if self._may_be_unsharded and digest and step:
            self._digests.add(digest)
            if len(self._digests) > 1 or samples.has_unequal_numbers(step.batch):
                raise MismatchError(
                    "Nothing shards the data: every rank reads the same batches, so each sample would be "
                    f"counted {len(progress)} times. Give each rank its own part, as metricsync.ShardSampler "
                    "or split_dataset_by_node does. Under tensor parallelism, pass the data-parallel group "
                    "as group=."
                )
        return any(other.has_batch for other in progress)

    def _borrow_spare(self, firsts: dict[int, _FirstStep]) -> None:
        if borrowers := [rank for rank, first in firsts.items() if not first.has_spare]:
            lender = min(rank for rank, first in firsts.items() if first.progress.has_batch)
            try:
                lent = all_gather(self._spare if own_rank() == lender else [], self._group)
            except StateError as error:
                raise StateError(
                    f"The loader is empty on {name_ranks(borrowers)}, and rank {lender} could not lend a "
                    f"batch as a filler. Give every rank a batch, or change the batches' type. {error}"
                ) from None
            self._spare = self._spare or next(filter(None, lent))


def _defer(error: Exception) -> None:
    """Hold a loader's error back: the other ranks would hang in the model's collectives if this one left.

    It is raised on the last step, or by the next sync if that comes first, as after a `break`.
    """
    failure = f"The loader failed on rank {own_rank()} ({error!r})"
    fail_next_sync(
        f"{failure} under lockstep, so the rest of its samples were not counted. Mend the loader, reset the "
        "metrics, and evaluate again."
    )
    warnings.warn(
        f"{failure}. This rank takes filler batches from here on, and every rank raises the error on the "
        "last step or at the next sync.",
        stacklevel=3,
    )


def count_padding(loader: Iterable[object], group: Group = None, limit: int | None = None) -> int:
    """How many samples in all ranks' first `limit` batches are padding. Collective, and nothing advances.

    It is zero where that cannot be told: for a stream, or for a loader that `lockstep` would refuse.
    """
    channel, count = channel_for(group), 0
    try:
        plans = make_reader(Loader(loader), group).plans
    except MismatchError:
        plans = []
    for number in range(max(share(channel, "the loaders that may pad", lambda: len(plans)).values())):
        if number >= len(plans):
            compare(group)
            continue
        try:
            plans[number].preview()
        except (
            TypeError,
            MismatchError,
            StateError,
        ):  # some rank's sampler cannot be copied, or does not end
            return 0
        ends = plans[number].keys.ends[:limit]
        count += sum(
            int(own < ends.max(initial=0)) for own in plans[number].coverage.padding.get(own_rank(), ())
        )
    return sum(share(channel, "the loaders' padding", lambda: count).values())


def _longest(lengths: Iterable[int | None]) -> int | None:
    every = list(lengths)
    return None if None in every else max(filter(None, every), default=0)


def _warn_of_drop_last(ranks: list[int]) -> None:
    if ranks:
        warnings.warn(
            f"The loader drops samples on {name_ranks(ranks)}, so they are not counted. Set drop_last=False "
            "on the loader, on its sampler and on its data set.",
            stacklevel=3,
        )
