"""Stands in for a loader's sampler for one epoch, so that the loader never sees the keys that only pad.

The user's own loader does the reading, with its workers, its collate function and its saved position. When it
asks for its first batch of keys, the proxy reads the whole epoch's keys, the ranks compare them, and the
loader gets the batches that count. Nothing is cut after collation, so rows need not lie along dim 0.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader

from metricsync.comm import Group, channel_for, own_rank
from metricsync.compat import accelerate_names as accelerate
from metricsync.compat import lightning_names, loader_names
from metricsync.compat.python_names import replaced
from metricsync.data import coverage, loaders, samples
from metricsync.data.coverage import NO_PADDING, Coverage, DeclaredShard, ShardKeys, ShardSummary
from metricsync.data.keys import Keys, Piece, indices_in, keep_whole, partition_batches, trim
from metricsync.data.loaders import Loader
from metricsync.errors import MismatchError
from metricsync.gather import all_gather
from metricsync.matching import share

_Cut = Callable[[], Iterator[Piece]]
_MOST_REPEATS = 32  # of the data set, after which a sampler without a length is taken to be endless
_fingerprints: weakref.WeakKeyDictionary[DataLoader[Any], samples.Fingerprint] = weakref.WeakKeyDictionary()


def compare(
    group: Group, summarize: Callable[[], ShardSummary | None] = lambda: None, plan: Plan | None = None
) -> tuple[dict[int, ShardSummary], Coverage]:
    """Every rank's summary, and what their keys show. A rank without keys passes only the group."""
    channel = channel_for(group)
    by_member = share(channel, "lockstep's keys", summarize)
    summaries = {rank: summary for rank, summary in by_member.items() if summary is not None}
    if channel is None or not summaries:
        return summaries, Coverage({}, dict.fromkeys(summaries, 0))
    if all(summary.partition_index is not None for summary in summaries.values()):
        dispatched = plan is not None and plan.loader.is_dispatcher
        if result := coverage.judge_prepared(summaries, dispatched):
            return summaries, result
    judge = min(summaries)  # the one rank that holds all the keys
    gathered = all_gather(plan and plan.shard_keys(), group, dst=judge)

    def decide() -> Coverage | None:
        if plan is None or gathered is None:
            return None
        return coverage.judge(summaries, dict(zip(by_member, gathered)), plan.source_codes)

    decided = share(channel, "the comparison of lockstep's keys", decide)[judge]
    assert decided is not None
    return summaries, decided


class Plan:
    """The batches that one loader is to read in one epoch."""

    def __init__(
        self, loader: Loader, group: Group, whole_batches: bool = False, limit: int | None = None
    ) -> None:
        self.loader, self.data_loader = loader, loader.data_loader
        self._group, self._whole_batches, self._limit = group, whole_batches, limit
        self._attribute = loader.sampler_attribute
        sampler = loader.sampler
        self.sampler: Iterable[object] = sampler.original if isinstance(sampler, _SamplerProxy) else sampler
        self._own_sampler, self.partitioning, self._skipped_steps = accelerate.take_apart(self.sampler)
        # Such a subclass reads one endless sampler, and ends each epoch by its own length.
        self.is_endless = (
            not loader_names.iterates_as_usual(self.data_loader)
            and loaders.length_of(self.sampler) is None
            and loaders.length_of(self.data_loader) is not None
        )
        # A sampler whose position can be saved has to advance batch by batch, so a copy gives the keys.
        self._saves_position = any(
            hasattr(part, "state_dict") for part in [self.data_loader, *loaders.sampler_stack(self.sampler)]
        )
        self._proxy = _SamplerProxy(self)
        self.is_installed = self.was_compared = self.was_used = False
        self.keys = self._whole = Keys([], batched=True)  # what is left of the epoch, and all of it
        self.source_codes: coverage.Integers | None = None
        self.coverage = Coverage({}, {})
        self._cut: _Cut | None = None

    @property
    def is_made(self) -> bool:
        return self._cut is not None

    @property
    def changes_batches(self) -> bool:
        """Whether some rank's loader would miscount if it were left to its own sampler."""
        return bool(self.coverage.padding or self.coverage.refusal or self.partitioning)

    @property
    def batches_resumed(self) -> int:
        """How many batches of this epoch the sampler gave before its position was saved."""
        return len(self._whole.ends) - len(self.keys.ends)

    def pieces(self) -> Iterator[Piece]:
        skipped = self._skipped_steps
        every = self._cut() if self._cut else ()
        return (piece._replace(step=piece.step - skipped) for piece in every if piece.step >= skipped)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The proxy is there only while the loader runs, so the loop's body sees the user's sampler."""
        with replaced(self.data_loader, **{self._attribute: self._proxy}):
            loader_names.point_workers_at(self.data_loader, self._proxy)
            self.is_installed = True
            try:
                yield
            finally:
                self.is_installed = False
                loader_names.point_workers_at(self.data_loader, self.sampler)

    def preview(self) -> None:
        """Make the plan from a copy of the sampler, which leaves the loader as it is. Collective."""
        if self.loader.is_prepared:
            accelerate.start_epoch(self.loader.outer)
        with samples.random_states_kept():
            self._make(lambda: self._read_copy(*self._start_copy()))

    def planned_iterator(self) -> _PlannedIterator:
        """The proxy's iterator."""
        with samples.random_states_kept():
            duplicate = self._start_copy() if self._saves_position and not self.is_made else None
        original = iter(self.sampler)

        def read() -> None:
            if duplicate:
                with samples.random_states_kept():
                    self._read_copy(*duplicate)
            else:
                own = original if self._own_sampler is self.sampler else self._own_sampler
                self.keys = self._whole = self._read(own)

        def start() -> Iterator[object]:
            self.was_used, reads_original = True, not self.is_made and duplicate is None
            if not self.is_made:
                self._make(read)
            if self.coverage.refusal:
                raise MismatchError(self.coverage.refusal)
            return _planned_items(self.keys, self.pieces(), iter(()) if reads_original else original)

        return _PlannedIterator(start, original, duplicate[1] if duplicate else None)

    def any_item(self) -> object:
        """What the sampler might give for a batch of one sample, even if it gives this rank none."""
        if self._whole:
            return self._whole.item([0])
        return [0] if self._attribute == "batch_sampler" or hasattr(self.sampler, "batch_size") else 0

    def shard_keys(self) -> ShardKeys:
        keys, size = self._whole, loaders.length_of(self.data_loader.dataset)
        are_compound = bool(keys) and isinstance(keys.plain([0])[0], tuple)
        return ShardKeys(keys.codes, keys.ends, indices_in(keys.all_plain(), size) if are_compound else None)

    def _start_copy(self) -> tuple[Iterable[object], Iterator[object]]:
        duplicate = loaders.copy_sampler(self._own_sampler, self.data_loader.dataset)
        return duplicate, iter(duplicate)

    def _read_copy(self, duplicate: Iterable[object], iterator: Iterator[object]) -> None:
        self._own_sampler = duplicate
        self.keys = self._whole = self._read(iterator)
        if self._saves_position:  # after a resume, only a whole epoch shows which of the keys pad
            self._whole = max(self.keys, self._read(duplicate), key=len)

    def _read(self, sampler: Iterable[object]) -> Keys:
        items = (
            itertools.islice(sampler, len(self.data_loader)) if self.is_endless else self._bounded(sampler)
        )
        return Keys(items, batched=self._attribute == "batch_sampler")

    def _bounded(self, sampler: Iterable[object]) -> Iterator[object]:
        items = cast("Iterator[object]", sampler) if hasattr(sampler, "__next__") else iter(sampler)
        length = loaders.length_of(self._own_sampler) or 0
        length = length if length < 2**31 else 0  # a greater one stands for infinity
        yield from _take(items, length)
        # A length may be an estimate, so there is room for more keys.
        room = 10_000 + (2 if length else _MOST_REPEATS) * (
            loaders.length_of(self.data_loader.dataset) or 10**6
        )
        for item in _take(items, room):
            room -= max(1, loaders.length_of(item) or 0) if self._attribute == "batch_sampler" else 1
            if room <= 0:
                raise MismatchError(
                    f"{self._name()} does not end, but goes through the data again and again. Use a sampler "
                    "that ends with the epoch, such as metricsync.ShardSampler, or give it its true length."
                )
            yield item

    def _make(self, read: Callable[[], None]) -> None:
        def summarize() -> ShardSummary:
            read()
            return self._summarize()

        self.was_compared = True
        summaries, self.coverage = compare(self._group, summarize, self)
        resumed = len(self._whole) - len(self.keys)
        padding = self.coverage.padding.get(own_rank(), NO_PADDING) - resumed
        padding = padding[padding >= 0]
        if self.partitioning and (self.coverage.unsharded or len(summaries) == 1):
            self._cut = functools.partial(partition_batches, self.keys, self.partitioning)
        elif self._whole_batches and self.coverage.repeats and self.coverage.originals:
            self._cut = self._keep_batches_whole(self.coverage.repeats, self.coverage.originals)
        else:
            self._cut = functools.partial(trim, self.keys, padding)
        is_trailing = not len(padding) or padding[0] + len(padding) == len(self.keys)
        if not (is_trailing or np.array_equal(self._whole.codes[resumed:], self.keys.codes)):
            raise MismatchError(
                f"{self._name()} resumes in an order that it does not repeat, so its padding cannot be "
                "found. Make its order depend on a seed and the epoch alone, or use metricsync.ShardSampler."
            )

    def _keep_batches_whole(self, repeats: coverage.Surplus, originals: coverage.Surplus) -> _Cut:
        """Choose which occurrence of each repeated sample to leave out, and make a short step without it.

        That is the repeat, unless a short step of one row can be avoided: it breaks `squeeze` and a spread.
        """
        reaches_repeats = self._limit is None or all(step < self._limit for step, _, _ in repeats.batches)
        avoids_one_row = repeats.leaves_one_row and not originals.leaves_one_row
        has_fixed_size = bool(getattr(self.data_loader.batch_sampler, "drop_last", False))
        chosen = originals if avoids_one_row and reaches_repeats and not has_fixed_size else repeats
        padding = chosen.positions.get(own_rank(), NO_PADDING) - (len(self._whole) - len(self.keys))
        shortened = [
            (step - self.batches_resumed, rows) for step, size, rows in chosen.batches if rows < size
        ]
        return functools.partial(keep_whole, self.keys, padding[padding >= 0], shortened, has_fixed_size)

    def _name(self) -> str:
        return type(loaders.sampler_stack(self._own_sampler)[-1]).__name__

    def _summarize(self) -> ShardSummary:
        stack, keys, name = loaders.sampler_stack(self._own_sampler), self._whole, self._name()
        declared, source = loaders.declared_shard_of(self._own_sampler), None
        if lightning_names.is_lightning_sampler(stack[-1]):
            name, given = lightning_names.keys_to_shard(stack[-1])
            self.source_codes = Keys([given], batched=True).codes
            source = samples.digest(self.source_codes.data)
        partition_index = self.partitioning.index if self.partitioning else None
        if partition_index is None and self.loader.is_dispatcher:
            partition_index = own_rank()
        if self.loader.is_prepared and partition_index is None:
            declared = declared or DeclaredShard(
                0, 1, None
            )  # Accelerate has found a single data-parallel rank
        return ShardSummary.of(name, self._fingerprint(), keys)._replace(
            declared=declared,
            with_replacement=any(getattr(level, "replacement", False) is True for level in stack),
            partition_index=partition_index,
            source=source,
        )

    def _fingerprint(self) -> samples.Fingerprint:
        keys, size = self._whole, loaders.length_of(self.data_loader.dataset)
        if not keys or channel_for(self._group) is None:
            return samples.Fingerprint(size)
        if size and keys.are_integers and keys.codes.max() < size:
            codes = sorted({(size - 1) * probe // (samples.PROBES - 1) for probe in range(samples.PROBES)})
            items = codes if keys.is_bare() else [[code] for code in codes]
        else:  # ranks can compare these if they have the same keys, which is when it matters most
            distinct = np.unique(keys.codes, return_index=True)
            codes, positions = (part[: samples.PROBES].tolist() for part in distinct)
            items = [keys.item([position]) for position in positions]
        known = _fingerprints.get(self.data_loader)
        if known is None or (known.size, known.keys) != (size, tuple(codes)):
            fields = samples.fingerprint_samples(self.data_loader, items)
            known = _fingerprints[self.data_loader] = samples.Fingerprint(size, tuple(codes), fields)
        return known


def _planned_items(keys: Keys, pieces: Iterator[Piece], original: Iterator[object]) -> Iterator[object]:
    """What the loader gets. The sampler's own iterator keeps pace, so that its position can be saved."""
    taken = 0
    for piece in pieces:
        _advance(original, piece.step + 1 - taken)
        taken = piece.step + 1
        yield keys.item(piece.positions)
    _advance(original, len(keys.ends) + 1)  # some samplers count an epoch at its end


def _take(iterator: Iterator[object], count: int) -> Iterator[object]:
    """Unlike `islice`, this does not call `iter`, which restarts a sampler that is its own iterator."""
    with contextlib.suppress(StopIteration):
        for _ in range(count):
            yield next(iterator)


def _advance(iterator: Iterator[object], count: int) -> None:
    for _ in _take(iterator, count):
        pass


class _SamplerProxy:
    """What the loader finds instead of its sampler. It has the sampler's attributes, such as `set_epoch`."""

    def __init__(self, plan: Plan) -> None:
        self.original = cast(Any, plan.sampler)
        self._plan = weakref.ref(plan)
        if hasattr(plan.sampler, "state_dict"):  # torchdata's test for these does not go through __getattr__
            self.state_dict = self.original.state_dict
            self.load_state_dict = self.original.load_state_dict

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[object]:
        plan = self._plan()
        return plan.planned_iterator() if plan and plan.is_installed else iter(self.original)


class _PlannedIterator:
    """Gives the planned batches. Its saved state is that of the sampler's own iterator."""

    def __init__(
        self,
        start: Callable[[], Iterator[object]],
        original: Iterator[object],
        duplicate: Iterator[object] | None,
    ) -> None:
        self._start: Callable[[], Iterator[object]] | None = start
        self._items: Iterator[object] = iter(())
        if hasattr(original, "state_dict"):
            self.state_dict = original.state_dict
            self.load_state_dict = functools.partial(_load_into, [original, duplicate])

    def __iter__(self) -> _PlannedIterator:
        return self

    def __next__(self) -> Any:
        if self._start:
            # `start` refers to the loader. Kept, it would make a cycle, and the workers would outlive it.
            start, self._start = self._start, None
            self._items = start()
        return next(self._items)


def _load_into(iterators: list[Any], state: object) -> None:
    for iterator in iterators:
        if iterator is not None:
            iterator.load_state_dict(copy.deepcopy(state))
