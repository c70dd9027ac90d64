"""Reads this rank's batches without their padding. There is one reader for each kind of loader.

The user's own loader does the reading, with its workers, its collate function and its saved position. For one
epoch, a `Plan` puts a proxy in for the loader's sampler. When the loader asks for its first batch of keys,
the proxy reads the whole epoch's keys, the ranks compare them, and the loader gets the batches that count.
Nothing is cut after collation, so rows need not lie along dim 0.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from metricsync.comm import Group, channel_for, own_rank
from metricsync.compat import accelerate_names as accelerate
from metricsync.compat import lightning_names, loader_names
from metricsync.compat.python_names import replaced
from metricsync.data import coverage, samples
from metricsync.data.coverage import NO_PADDING, Coverage, ShardKeys, ShardSummary, sharded_twice
from metricsync.data.loaders import Loader, find_loaders
from metricsync.data.sampler import (
    DeclaredShard,
    Keys,
    Piece,
    copy_sampler,
    declared_shard_of,
    indices_in,
    keep_whole,
    length_of,
    partition_batches,
    sampler_stack,
    trim,
)
from metricsync.errors import MismatchError
from metricsync.gather import all_gather
from metricsync.matching import share

_Cut = Callable[[], Iterator[Piece]]
_MOST_REPEATS = 32  # of the data set, after which a sampler without a length is taken to be endless
_fingerprints: weakref.WeakKeyDictionary[DataLoader[object], samples.Fingerprint] = (
    weakref.WeakKeyDictionary()
)
_END = object()
# These workers read a stream without its padding, so a plain loop over the loader must not get them.
_unpadded_workers: weakref.WeakKeyDictionary[DataLoader[object], object] = weakref.WeakKeyDictionary()
_stream_fingerprints: weakref.WeakKeyDictionary[DataLoader[object], samples.Fingerprint] = (
    weakref.WeakKeyDictionary()
)


class Step(NamedTuple):
    batch: Any
    real: bool = True
    # Where the batch's rows belong among all the rows: one key for each sample, or one for the whole batch.
    keys: Sequence[object] = (0,)
    has_key_for_each_sample: bool = False
    # A plain loop over this rank's loader takes neither of these steps.
    is_short: bool = False  # the next batch, without the rows that pad it on some rank
    is_past_the_end: bool = False  # a filler on a rank that has run out of data


def make_reader(
    loader: Loader, group: Group, whole_batches: bool = False, ordered: bool = False, limit: int | None = None
) -> Reader:
    if loader.is_dispatcher:
        return _DispatchReader(loader, group, ordered)
    if not loader.has_data_loader:
        return _WrapperReader(loader, group, ordered, container=loader.given)
    if not loader.is_stream:
        if loader_names.iterates_as_usual(loader.data_loader):
            return _KeyedReader(loader, group, ordered, whole_batches, limit)
        return _WrapperReader(loader, group, ordered, container=loader.given)
    if loader.is_prepared or accelerate.is_stream_shard(loader.dataset):
        return _PreparedStreamReader(loader, group, ordered)
    # The rows of any other stream come in rank order.
    return _WrapperReader(loader, group, ordered=False, container=loader.dataset)


class Reader(abc.ABC):
    """Reads one step ahead of the loop, and keeps an error until the ranks next synchronize."""

    def __init__(self, loader: Loader, group: Group, ordered: bool) -> None:
        self.loader, self._group, self._ordered = loader, group, ordered
        self.held = [loader]  # the loaders that do the reading
        self.plans: list[Plan] = []
        # Nothing is known of a stream's keys. All that shows is whether every rank gets the same batches.
        self.may_be_unsharded = False
        self.current: Step | None = None
        self.error: Exception | None = None
        self._steps: Iterator[Step] = iter(())

    def start(self, comparisons: int) -> None:
        """Compare keys with the other ranks, and read the first batch. An error is raised on every rank.

        `comparisons` is the most loaders that any rank holds. A rank with fewer joins the rest with no keys.
        """
        self._preview(comparisons)
        self._steps = self._read()
        self.advance()

    def advance(self) -> None:
        try:
            self.current = None if self.error else next(self._steps, None)
        except Exception as error:
            self.current, self.error = None, error

    def close(self) -> None:
        """Let go of the loader's iterator now, so that its workers end as they do after a plain loop."""
        self._steps = iter(())

    def count_steps(self, limit: int | None) -> int | None:
        """How many steps this rank expects in the first `limit` batches, or None if it cannot tell."""
        has_stream = any(loader.is_stream for loader in self.held)
        length = None if has_stream else length_of(self.loader.given)
        return length if length is None or limit is None else min(length, limit)

    def read_spare_batch(self) -> list[object]:
        """One batch for a rank whose shard is empty, or none if its loader cannot make one."""
        if len(self.plans) != 1 or self.plans[0].data_loader is not self.loader.inner:
            return []
        return self.loader.read_one_batch(self.plans[0].any_item())

    def repeats_an_earlier_rank(self) -> bool:
        """Whether an earlier rank of the group reads the same samples on purpose. Collective."""
        if (channel := channel_for(self._group)) is None:
            return False
        names = share(channel, "predict's shards", self._shard_name)
        earlier = [name for rank, name in names.items() if rank < own_rank() and name is not None]
        return names[own_rank()] in earlier or any(own_rank() in plan.coverage.copies for plan in self.plans)

    def _shard_name(self) -> object:
        """A value that is equal on the ranks that share a shard, or None if this rank's is its own."""
        return None

    def _preview(self, comparisons: int) -> None:
        for plan in self.plans:
            plan.preview()
        for _ in range(comparisons - len(self.plans)):
            compare(self._group)

    @abc.abstractmethod
    def _read(self) -> Iterator[Step]: ...

    @abc.abstractmethod
    def _installed(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the loader is patched to leave out the padding."""

    def _batches(self) -> Iterator[object]:
        iterator = None
        while True:
            with self._installed():
                iterator = iter(self.loader.given) if iterator is None else iterator
                batch = next(iterator, _END)
            if batch is _END:
                return
            yield batch

    def _pair(self, plan: Plan, batches: Iterator[object], pieces: Iterator[Piece]) -> Iterator[Step]:
        """Match each batch that the loader gives with the keys that it was collated from."""
        for batch, piece in itertools.zip_longest(batches, pieces, fillvalue=_END):
            if batch is _END or not isinstance(piece, Piece):
                raise MismatchError(
                    f"{type(self.loader.given).__name__} gave {'fewer' if batch is _END else 'more'} batches "
                    "than its sampler did, so they cannot be matched with their samples. Pass the DataLoader "
                    "itself."
                )
            keys = plan.keys.plain(piece.positions) if self._ordered else ()
            yield Step(batch, piece.real, keys, not plan.keys.is_bare(), piece.is_short)

    def _require_order(self, plan: Plan) -> None:
        may_reorder = plan.data_loader.num_workers and not getattr(plan.data_loader, "in_order", True)
        if self._ordered and may_reorder:
            raise MismatchError(
                "predict cannot tell which samples a batch holds with in_order=False. Remove it."
            )


class _KeyedReader(Reader):
    """Reads a DataLoader with a sampler. The plan is made when the loader first asks for keys.

    By then Accelerate or Fabric has set the epoch, and torch has drawn what it draws in a plain loop.
    """

    def __init__(
        self, loader: Loader, group: Group, ordered: bool, whole_batches: bool, limit: int | None
    ) -> None:
        super().__init__(loader, group, ordered)
        in_order = getattr(loader.inner, "in_order", True)
        self._plan, self._resumed = Plan(loader, group, whole_batches and in_order, limit), 0
        self.plans = [self._plan]
        self._require_order(self._plan)

    def start(self, comparisons: int) -> None:
        self._steps = self._read()
        self.advance()
        if not self._plan.was_compared:
            compare(self._group, self._report_no_keys)
        if self._plan.coverage.refusal or not self._plan.is_made:
            self._report_no_keys()
        for _ in range(comparisons - 1):
            compare(self._group)

    def count_steps(self, limit: int | None) -> int:
        return sum(limit is None or piece.step < limit for piece in self._pieces())

    def _report_no_keys(self) -> None:
        raise self.error or MismatchError(
            f"{type(self._plan.data_loader).__name__} did not ask its sampler for keys. Use a plain "
            "DataLoader."
        )

    def _installed(self) -> contextlib.AbstractContextManager[object]:
        return self._plan.installed()

    def _pieces(self) -> Iterator[Piece]:
        # A stateful loader reads and discards the batches that its sampler does not skip.
        yield from itertools.islice(
            self._plan.pieces(), max(0, self._resumed - self._plan.batches_resumed), None
        )

    def _read(self) -> Iterator[Step]:
        self._resumed = loader_names.prepare_to_resume(self._plan.data_loader)
        steps = self._pair(self._plan, self._batches(), self._pieces())
        by_batch = itertools.groupby(self._pieces(), lambda piece: piece.step)
        for whole in steps:
            # Short versions are read after their batch, so that its random draws are those of a plain loop.
            if count := sum(piece.is_short for piece in next(by_batch)[1]):
                with samples.random_states_kept(
                    self._plan.data_loader.dataset, self._plan.data_loader.collate_fn
                ):
                    short = list(itertools.islice(steps, count))
                yield from short
            yield whole


class _WrapperReader(Reader):
    """Reads any other iterable, which may hold loaders: a prefetcher, a generator, a stream or a subclass.

    It may start them late, on another thread or not at all, so the plans are made before it starts.
    """

    def __init__(self, loader: Loader, group: Group, ordered: bool, container: object) -> None:
        super().__init__(loader, group, ordered)
        waiting, running = find_loaders(container)
        found = [*waiting, *running]
        self.held += found
        self.plans = [Plan(inside, group) for inside in found if not inside.is_stream]
        self.may_be_unsharded = loader.is_stream
        # The plans that can take effect: their loaders have not started, and will start from the beginning.
        self._changeable = [
            plan
            for plan in self.plans
            if plan.loader in waiting and not (plan.is_endless or loader_names.is_stateful(plan.data_loader))
        ]
        if any(inside.is_dispatcher or accelerate.is_stream_shard(inside.dataset) for inside in found):
            raise self._refusal()
        if ordered and self.plans:
            if len(self.plans) > 1 or not self._changeable:
                raise self._refusal()
            self._require_order(self.plans[0])

    def read_spare_batch(self) -> list[object]:
        return [] if any(plan.is_endless for plan in self.plans) else super().read_spare_batch()

    def _refusal(self) -> MismatchError:
        name = type(self.loader.outer).__name__
        refusals = [plan.coverage.refusal for plan in self.plans if plan.coverage.refusal]
        if refusals:
            return MismatchError(refusals[0])
        if self._ordered:
            return MismatchError(
                f"predict cannot tell which samples the batches of this {name} hold. Pass a plain "
                "DataLoader, and change its batches in the function."
            )
        return MismatchError(
            f"This {name} reads a loader that pads the ranks' shards, in a way that lockstep cannot change. "
            "Pass a plain DataLoader and change its batches in the loop, or give it a "
            "metricsync.ShardSampler."
        )

    def _installed(self) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        for plan in self._changeable:
            stack.enter_context(plan.installed())
        return stack

    def _checked_batches(self) -> Iterator[object]:
        # A wrapper may shard a loader's batches itself, as `islice(loader, rank, None, ranks)` does.
        whole = [plan for plan in self.plans if plan.coverage.unsharded and plan.coverage.refusal]
        self.may_be_unsharded |= bool(whole)
        needed = [
            plan for plan in self.plans if self._ordered or (plan.changes_batches and plan not in whole)
        ]
        if any(plan not in self._changeable for plan in needed):
            raise self._refusal()
        self._changeable = [
            plan for plan in self._changeable if plan in needed or (needed and plan not in whole)
        ]
        for batch in self._batches():
            if needed and not any(plan.was_used for plan in self.plans):
                raise self._refusal()  # it had started its loader before the plan was installed
            yield batch

    def _read(self) -> Iterator[Step]:
        if self._ordered and self.plans:
            return self._pair(self.plans[0], self._checked_batches(), self.plans[0].pieces())
        return map(Step, self._checked_batches())


def _fingerprint_stream(loader: DataLoader[object], stream: Iterable[object]) -> samples.Fingerprint:
    if loader not in _stream_fingerprints:
        _stream_fingerprints[loader] = samples.fingerprint_stream(stream)
    return _stream_fingerprints[loader]


def _require_whole_stream(loader: DataLoader[object], stream: Any, group: Group) -> None:
    """Accelerate partitions a stream on the assumption that every rank has all of it. Collective."""
    if (channel := channel_for(group)) is not None:
        fingerprints = share(channel, "lockstep's streams", lambda: _fingerprint_stream(loader, stream))
        known = [fingerprint for fingerprint in fingerprints.values() if fingerprint.fields]
        if loader_names.is_split_by_node(stream) or any(samples.number_datasets(known, expect_one=True)):
            raise MismatchError(sharded_twice(type(stream).__name__))


class _PreparedStreamReader(Reader):
    """Reads a stream that Accelerate prepared with `dispatch_batches=False`."""

    def __init__(self, loader: Loader, group: Group, ordered: bool) -> None:
        super().__init__(loader, group, ordered)
        self._inner = loader.data_loader
        self._stream: Any = loader.dataset
        # A stream from `datasets` with enough files is partitioned by file instead, with no padding.
        self._pads = accelerate.is_stream_shard(self._stream)

    def start(self, comparisons: int) -> None:
        if self._pads:
            _require_whole_stream(self._inner, self._stream.dataset, self._group)
        elif loader_names.is_split_by_node(self._stream):
            raise MismatchError(sharded_twice("split_dataset_by_node"))
        super().start(comparisons)

    def _shard_name(self) -> object:
        if self._pads:
            return self._stream.process_index
        # Accelerate leaves no mark on a stream that it shards by file, or not at all, so compare its samples.
        fields = _fingerprint_stream(self._inner, self._stream).fields
        return {path: digests for path, digests in fields.items() if len(set(digests)) > 1} or None

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        inner = self._inner
        changes: dict[str, object] = {"dataset": _UnpaddedStream(inner.dataset)} if self._pads else {}
        if self._pads and inner.persistent_workers:
            resumes = loader_names.will_resume(inner)
            changes[loader_names.WORKERS] = None if resumes else _unpadded_workers.get(inner)
        with replaced(inner, **changes):
            yield
            if loader_names.WORKERS in changes:
                _unpadded_workers[inner] = getattr(inner, loader_names.WORKERS)

    def _read(self) -> Iterator[Step]:
        loader_names.prepare_to_resume(self._inner)
        for number, batch in enumerate(self._batches()):
            yield Step(batch, keys=[number if self._pads else 0])


class _UnpaddedStream(IterableDataset[object]):
    """A proxy for the data set through which Accelerate shards a stream. It yields no padding."""

    _shard: Any

    def __init__(self, shard: object) -> None:
        vars(self)["_shard"] = shard

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_shard"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._shard, name, value)

    def __len__(self) -> int:
        return len(self._shard)

    def __iter__(self) -> Iterator[object]:
        return accelerate.own_samples(self._shard)


class _DispatchReader(Reader):
    """Reads a loader whose batches Accelerate broadcasts from rank 0."""

    def __init__(self, loader: Loader, group: Group, ordered: bool) -> None:
        super().__init__(loader, group, ordered)
        self._dispatcher = loader.outer
        if accelerate.misreads_its_mesh(self._dispatcher):
            raise MismatchError(
                "Under tensor parallelism, Accelerate's dispatcher gives every data-parallel rank the same "
                "batch, or with split_batches gives the ranks of one model different ones. Pass "
                "dispatch_batches=False to Accelerate."
            )
        self._dispatch = accelerate.Dispatch(self._dispatcher)
        self.plans = [] if loader.is_stream else [Plan(loader, group)]
        self._keys: list[object] | None = None  # rank 0's, if the rows' order is asked for

    def start(self, comparisons: int) -> None:
        inner = self.loader.data_loader
        if not self.plans:
            _require_whole_stream(inner, inner.dataset, self._group)
        self._preview(comparisons)
        for plan in self.plans:
            if plan.coverage.refusal:
                raise MismatchError(plan.coverage.refusal)
            if self._ordered:
                self._keys = self._share_keys(plan)
        self._steps = self._read()
        self.advance()

    def count_steps(self, limit: int | None) -> None:
        return None  # so that the ranks synchronize on each step, and get an error from rank 0 at once

    def read_spare_batch(self) -> list[object]:
        return []

    def _shard_name(self) -> object:
        return 0 if accelerate.is_tensor_parallel(self._dispatcher) else None

    def _share_keys(self, plan: Plan) -> list[object]:
        def list_keys() -> list[object]:
            self._require_order(plan)
            if loader_names.prepare_to_resume(plan.data_loader):
                raise MismatchError(
                    "predict cannot resume a loader with dispatch_batches=True. Start it afresh."
                )
            pieces = plan.pieces() if own_rank() == 0 else ()
            return [key for piece in pieces for key in plan.keys.plain(piece.positions)]

        # The dispatcher reaches all the job's ranks, so rank 0 need not be in the group.
        return max(share(channel_for(None), "the dispatcher's keys", list_keys).values(), key=len)

    def _installed(self) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        stack.enter_context(self._dispatch.installed())
        for plan in self.plans if self._ordered else ():
            stack.enter_context(plan.installed())
        return stack

    def _read(self) -> Iterator[Step]:
        done = 0
        with contextlib.suppress(accelerate.NothingToDispatch):
            for whole in self._batches():
                batch, own, rows = self._dispatch.cut(whole)
                keys = [done] if self._keys is None else self._keys[done + own.start : done + own.stop]
                yield Step(batch, bool(own), keys, self._keys is not None)
                done += rows
        if self._dispatch.error:
            raise self._dispatch.error
        if self._keys is not None and done != len(self._keys) and not self.loader.drops_samples():
            raise MismatchError(
                f"The dispatcher gave {done} rows for {len(self._keys)} samples, so predict cannot match "
                "them. Pass dispatch_batches=False to Accelerate."
            )


# The plan of one epoch, and the proxy through which the loader follows it.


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
            and length_of(self.sampler) is None
            and length_of(self.data_loader) is not None
        )
        # A sampler whose position can be saved has to advance batch by batch, so a copy gives the keys.
        self._saves_position = any(
            hasattr(part, "state_dict") for part in [self.data_loader, *sampler_stack(self.sampler)]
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
        keys, size = self._whole, length_of(self.data_loader.dataset)
        are_compound = bool(keys) and isinstance(keys.plain([0])[0], tuple)
        return ShardKeys(keys.codes, keys.ends, indices_in(keys.all_plain(), size) if are_compound else None)

    def _start_copy(self) -> tuple[Iterable[object], Iterator[object]]:
        duplicate = copy_sampler(self._own_sampler, self.data_loader.dataset)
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
        """The sampler's items. Raises MismatchError if it gives far more than an epoch can hold."""
        items = cast("Iterator[object]", sampler) if hasattr(sampler, "__next__") else iter(sampler)
        length = length_of(self._own_sampler) or 0
        length = length if length < 2**31 else 0  # a greater one stands for infinity
        yield from _take(items, length)
        # A length may be an estimate, so there is room for more keys.
        room = 10_000 + (2 if length else _MOST_REPEATS) * (length_of(self.data_loader.dataset) or 10**6)
        for item in _take(items, room):
            room -= max(1, length_of(item) or 0) if self._attribute == "batch_sampler" else 1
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
        # Padding was found in a whole epoch's keys. It applies to a resumed one if it lies at the very end,
        # or if the resumed keys are the tail of that epoch.
        is_trailing = not len(padding) or padding[0] + len(padding) == len(self.keys)
        if not (is_trailing or np.array_equal(self._whole.codes[resumed:], self.keys.codes)):
            raise MismatchError(
                f"{self._name()} resumes in an order that it does not repeat, so its padding cannot be "
                "found. Make its order depend on a seed and the epoch alone, or use metricsync.ShardSampler."
            )

    def _keep_batches_whole(self, repeats: coverage.Surplus, originals: coverage.Surplus) -> _Cut:
        """Choose which occurrence of each repeated sample to leave out, and make a short step without it.

        It is usually the repeat. The original is chosen if that avoids a short step of a single row, which
        would break a step that calls `squeeze()` or `std()`.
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
        return type(sampler_stack(self._own_sampler)[-1]).__name__

    def _summarize(self) -> ShardSummary:
        stack, keys, name = sampler_stack(self._own_sampler), self._whole, self._name()
        declared, source = declared_shard_of(self._own_sampler), None
        if lightning_names.is_lightning_sampler(stack[-1]):
            name, given = lightning_names.keys_to_shard(stack[-1])
            self.source_codes = Keys([given], batched=True).codes
            source = samples.digest(self.source_codes.data)
        partition_index = self.partitioning.index if self.partitioning else None
        if partition_index is None and self.loader.is_dispatcher:
            partition_index = own_rank()
        if self.loader.is_prepared and partition_index is None:  # there is a single data-parallel rank
            declared = declared or DeclaredShard(0, 1, None)
        return ShardSummary.of(name, self._fingerprint(), keys)._replace(
            declared=declared,
            with_replacement=any(getattr(level, "replacement", False) is True for level in stack),
            partition_index=partition_index,
            source=source,
        )

    def _fingerprint(self) -> samples.Fingerprint:
        keys, size = self._whole, length_of(self.data_loader.dataset)
        if not keys or channel_for(self._group) is None:
            return samples.Fingerprint(size)
        if size and keys.are_integers and keys.codes.max() < size:
            codes = sorted({(size - 1) * probe // (samples.PROBES - 1) for probe in range(samples.PROBES)})
            items: list[object] = [code if keys.is_bare() else [code] for code in codes]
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

    def __getattr__(self, name: str) -> object:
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

    def __next__(self) -> object:
        if self._start:
            # `start` refers to the loader. Kept, it would make a cycle, and the workers would outlive it.
            start, self._start = self._start, None
            self._items = start()
        return next(self._items)


def _load_into(iterators: list[Any], state: object) -> None:
    for iterator in iterators:
        if iterator is not None:
            iterator.load_state_dict(copy.deepcopy(state))
