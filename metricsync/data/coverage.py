"""Works out from the ranks' keys which of them only pad a shard, or why no exact count is possible.

Nothing here communicates or knows a sampler's class.

    What the keys show                                         Meaning
    Each key equally often, or keys that no two ranks share    Nothing to remove
    The same, but for a surplus that evens out the shards      Padding
    Groups of ranks with the same keys, as the samplers say    Tensor parallelism: one shard for each group
    Samples that differ under the same key                     A data set for each rank: no key is shared
    Every rank has every key; other overlaps; missing shards   Refused
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from metricsync.data.keys import Integers, Keys
from metricsync.data.samples import Fingerprint, digest, number_datasets
from metricsync.errors import by_rank, name_ranks
from metricsync.wire import record

NO_PADDING: Integers = np.empty(0, np.int64)


@record
class ShardPlace(NamedTuple):
    """What a sampler says that it was built for."""

    rank: int
    ranks: int
    size: int | None  # of what it shards, which may be a subset of the data set


@record
class ShardSummary(NamedTuple):
    """What every rank learns about one rank's keys."""

    sampler: str
    dataset: Fingerprint
    length: int
    order: bytes  # a digest of the keys in their order
    content: int  # a digest of the keys in any order
    place: ShardPlace | None = None
    with_replacement: bool = False
    turn: int | None = None  # which share this rank gets, if Accelerate shares out these keys
    source: bytes | None = None  # a digest of the user's keys, if Lightning's sampler shards those

    @classmethod
    def of(cls, sampler: str, dataset: Fingerprint, keys: Keys) -> ShardSummary:
        # A sum ignores the order. The codes are scrambled first, or 0 + 3 would pass for 1 + 2.
        mixed = keys.codes.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        content = int(((mixed ^ mixed >> np.uint64(29)) * mixed).sum())
        return cls(sampler, dataset, len(keys), digest(keys.codes.data), content)


@record
class ShardKeys(NamedTuple):
    """One rank's keys, which only the judging rank receives."""

    codes: Integers
    ends: Integers  # of the batches
    indices: Integers | None = None  # the field of compound keys that may be the sample's index


@record
class Surplus(NamedTuple):
    """One choice of the occurrences to leave out, so that each sample counts once."""

    positions: dict[int, Integers]  # by rank
    batches: list[tuple[int, int, int]]  # that hold them, on any rank: step, size, and rows to leave out

    @property
    def leaves_one_row(self) -> bool:
        return any(size - rows == 1 for _, size, rows in self.batches)


@record
class Coverage(NamedTuple):
    """The verdict, which is the same on every rank."""

    padding: dict[int, Integers]  # by rank, the positions of the keys that do not count
    datasets: dict[int, int]  # by rank, the number of its data set
    copies: Sequence[int] = ()  # the ranks that read the same shard as an earlier rank, on purpose
    complete: bool = False  # every sample is read, and as often as any other
    unsharded: bool = False  # every rank has the same keys, which Accelerate or a wrapper may share out
    refusal: str | None = None
    repeats: Surplus | None = None  # the padding again, with its batches
    originals: Surplus | None = None  # the first occurrences of the same samples


def judge_prepared(summaries: Mapping[int, ShardSummary], dispatched: bool) -> Coverage | None:
    """The verdict on samplers that Accelerate shares out. None if their keys must show what they are.

    A dispatcher reads rank 0's sampler alone, so the others' order does not matter.
    """
    first, datasets = next(iter(summaries.values())), _number_datasets(summaries)
    keys = {one.content if dispatched else one.order for one in summaries.values()}
    is_a_shard = first.place and first.place.ranks > 1 and first.length < (first.place.size or 0)
    if any(datasets.values()):
        return Coverage({}, datasets, refusal=sharded_twice("data set"))
    if len(keys) == 1 and not is_a_shard:
        firsts: dict[int | None, int] = {}
        copies = [rank for rank, one in summaries.items() if firsts.setdefault(one.turn, rank) != rank]
        return Coverage({}, datasets, copies, unsharded=True)
    return Coverage({}, datasets, refusal=sharded_twice(first.sampler)) if dispatched else None


def judge(
    summaries: Mapping[int, ShardSummary], keys: Mapping[int, ShardKeys], source: Integers | None = None
) -> Coverage:
    """Both mappings are by rank. `source` holds the codes that Lightning's sampler was given to shard."""
    datasets = _number_datasets(summaries)
    readers = _first_readers(summaries, datasets)
    ranks = sorted(set(readers.values()))
    count = _Count(
        [summaries[r] for r in ranks], [keys[r] for r in ranks], [datasets[r] for r in ranks], source
    )
    refusal = _find_refusal(summaries, datasets, readers, count)
    if refusal := refusal or (
        len(ranks) == len(summaries) and _refuse_undeclared_sharing(summaries, datasets)
    ):
        alike = {(datasets[rank], one.order, one.place) for rank, one in summaries.items()}
        unsharded = len(alike) == 1 and not any(one.place for one in summaries.values())
        return Coverage({}, datasets, unsharded=unsharded, refusal=refusal)
    repeats = originals = None
    if count.is_padding:
        repeats = _locate_surplus(dict(zip(ranks, count.surplus)), readers, keys)
        originals = _locate_surplus(dict(zip(ranks, count.originals)), readers, keys)
    return Coverage(
        repeats.positions if repeats else {},
        datasets,
        [rank for rank, first in readers.items() if first != rank],
        count.is_complete and (count.is_padding or not count.has_surplus),
        repeats=repeats,
        originals=originals,
    )


def _locate_surplus(
    by_shard: dict[int, Integers], readers: dict[int, int], keys: Mapping[int, ShardKeys]
) -> Surplus:
    positions = {rank: by_shard[first] for rank, first in readers.items() if len(by_shard[first])}
    batches: set[tuple[int, int, int]] = set()
    for rank, own in positions.items():
        ends = keys[rank].ends
        steps, rows = np.unique(np.searchsorted(ends, own, side="right"), return_counts=True)
        batches.update(zip(steps.tolist(), np.diff(ends, prepend=0)[steps].tolist(), rows.tolist()))
    return Surplus(positions, sorted(batches))


def _number_datasets(summaries: Mapping[int, ShardSummary]) -> dict[int, int]:
    every = summaries.values()
    # Keys that differ, or that Accelerate is to share out, already suggest that there is one data set.
    expect_one = len({one.content for one in every}) > 1 or any(one.turn is not None for one in every)
    return dict(zip(summaries, number_datasets([one.dataset for one in every], expect_one)))


def _first_readers(summaries: Mapping[int, ShardSummary], datasets: dict[int, int]) -> dict[int, int]:
    """For each rank, the first one that reads its shard. That is itself, except under tensor parallelism.

    Equal keys do not show that ranks share a shard, since padding gives equal keys too. Their samplers must
    say so, or Accelerate must have given them the same share.
    """
    firsts: dict[object, int] = {}
    readers = {
        rank: firsts.setdefault((datasets[rank], one.place or one.turn, one.order), rank)
        for rank, one in summaries.items()
    }
    shards = Counter(datasets[rank] for rank in firsts.values())
    is_declared = all(
        one.place.ranks == shards[datasets[rank]] if one.place else one.turn is not None
        for rank, one in summaries.items()
    )
    if is_declared and len(set(Counter(readers.values()).values())) == 1:
        return readers
    return {rank: rank for rank in summaries}


def _refuse_undeclared_sharing(summaries: Mapping[int, ShardSummary], datasets: dict[int, int]) -> str | None:
    """Refuse equal groups of ranks with equal keys, if no sampler says which shard it was built for.

    Example: ranks 0 and 2 read [0, 1, 2, 3], and ranks 1 and 3 read [4, 5]. Two batches that are padded to
    four ranks must count on two of them, but under tensor parallelism they must count on all four. With a
    single key on each rank, it is taken for padding.
    """
    groups: dict[object, list[int]] = {}
    for rank, summary in summaries.items():
        groups.setdefault((datasets[rank], summary.place, summary.order), []).append(rank)
    if len(groups) in (1, len(summaries)) or len(set(map(len, groups.values()))) > 1:
        return None
    if all(summary.length < 2 for summary in summaries.values()):
        return None
    return (
        f"{next(iter(summaries.values())).sampler} gives the same samples to "
        f"{name_ranks(next(iter(groups.values())))}, and does not say whether that is padding or tensor "
        "parallelism. Under tensor parallelism, pass the data-parallel group as group=. Otherwise use "
        "metricsync.ShardSampler, or give the sampler the attributes rank and num_replicas."
    )


class _Count:
    """How often the distinct shards hold each sample, and where they hold it once too often."""

    def __init__(
        self,
        summaries: list[ShardSummary],
        keys: list[ShardKeys],
        datasets: list[int],
        source: Integers | None,
    ) -> None:
        self._keys = keys
        self._batch_size = max(int(np.diff(one.ends, prepend=0).max(initial=1)) for one in keys)
        sizes = {number: _size_of(one) for number, one in zip(datasets, summaries)}
        self.size = None if None in sizes.values() else sum(filter(None, sizes.values()))
        self._built_to_shard = all(one.place for one in summaries)
        self._size_is_declared = all(one.place and one.place.size for one in summaries)
        codes = [*self._choose_codes(), NO_PADDING if source is None else source]
        *self._samples, asked = _renumber(codes, [*datasets, datasets[0]])
        counts = np.bincount(np.concatenate(self._samples), minlength=asked.max(initial=0) + 1)
        self.total, self.distinct = sum(map(len, self._samples)), int(np.count_nonzero(counts))
        self.is_complete = self.size is not None and self.distinct >= self.size

        # From here on, only the samples that occur more than once matter. They are usually few.
        is_repeated = counts > 1
        repeated = [np.flatnonzero(is_repeated[samples]) for samples in self._samples]
        held = [np.unique(samples[positions]) for samples, positions in zip(self._samples, repeated)]
        self.overlaps = sum(map(len, held)) > np.count_nonzero(is_repeated)
        self.repeats_in_a_shard = sum(map(len, held)) < sum(map(len, repeated))

        wanted: int | Integers = np.bincount(asked, minlength=len(counts)) if len(asked) else 0
        self.follows_source = not isinstance(wanted, int) and bool(wanted[counts > 0].all())
        if not self.follows_source:
            # A data set that is smaller than one step may be repeated whole.
            is_tiny = self.overlaps and all(len(one.ends) < 2 for one in keys)
            wanted = 1 if is_tiny else int(counts.min(where=counts > 0, initial=self.total))
        counts -= wanted
        self.surplus = self._occurrences(repeated, excess=counts, direction=-1)
        self.has_surplus = any(map(len, self.surplus))
        self.equal_lengths = len(set(map(len, self._samples))) == 1
        may_pad = len(keys) > 1 and self.has_surplus
        at_random = any(one.with_replacement for one in summaries)
        self.is_padding = may_pad and (self.follows_source or (not at_random and self._evens_out()))
        self.originals = self._occurrences(repeated, excess=counts, direction=1) if self.is_padding else []

    def _choose_codes(self) -> list[Integers]:
        """Padding may travel with another option than its original, as in `(resolution, index)`."""
        indices = [one.indices for one in self._keys if one.indices is not None]
        if len(indices) == len(self._keys):
            every = np.concatenate(indices)
            distinct = len(np.unique(every))
            if len(every) - distinct < min(distinct, len(indices) * self._batch_size):
                return indices
        return [one.codes for one in self._keys]

    def _occurrences(self, found: list[Integers], excess: Integers, direction: int) -> list[Integers]:
        """For each shard, the positions to give up so that each sample loses its excess.

        They are taken from the start if `direction` is 1, and from the end if it is -1.
        """
        found = [own[excess[samples[own]] > 0] for samples, own in zip(self._samples, found)]
        sample = np.concatenate([samples[own] for samples, own in zip(self._samples, found)])
        position, shard = np.concatenate(found), np.repeat(np.arange(len(found)), list(map(len, found)))
        order = np.lexsort((direction * shard, direction * position, sample))
        sample, position, shard = sample[order], position[order], shard[order]
        spare = np.arange(len(sample)) - np.searchsorted(sample, sample) < excess[sample]
        position, shard = position[spare], shard[spare]
        by_shard = position[np.lexsort((position, shard))]
        return np.split(by_shard, np.cumsum(np.bincount(shard, minlength=len(found)))[:-1])

    def _evens_out(self) -> bool:
        """Whether the surplus is where, and no more than, a sampler would add to even out the ranks."""
        lengths, spare = list(map(len, self._samples)), list(map(len, self.surplus))
        # There were keys enough for every sample, and yet some are missing. A large subset looks the same.
        misses = self.distinct < (self.size or 0) <= self.total
        if misses and self.overlaps and self._size_is_declared:
            return False
        is_least = self.equal_lengths and sum(spare) < len(lengths)
        if is_least and not misses and (self.overlaps or self._built_to_shard):
            return True  # a batch sampler may have moved it anywhere
        starts = [length - count for length, count in zip(lengths, spare)]
        if any(len(own) and own[0] != start for own, start in zip(self.surplus, starts)):
            return False
        ends, batch_size = [one.ends for one in self._keys], self._batch_size
        fills_batches = batch_size > 1 and all(length % batch_size == 0 for length in lengths)
        adds_batches = len(set(map(len, ends))) == 1 and all(
            start == 0 or start in own for start, own in zip(starts, ends)
        )
        if self.equal_lengths or adds_batches:
            return min(spare) < (batch_size if fills_batches else 1)
        return fills_batches and max(spare) < batch_size


def _size_of(summary: ShardSummary) -> int | None:
    sizes = [summary.dataset.size, summary.place.size if summary.place else None]
    return min((size for size in sizes if size is not None), default=None)


def _renumber(codes: list[Integers], datasets: list[int]) -> list[Integers]:
    """Small numbers in place of the codes, so that they can be counted. No two data sets share one."""
    numbers, offset = list(codes), 0
    by_dataset: dict[int, list[int]] = {}
    for shard, dataset in enumerate(datasets):
        by_dataset.setdefault(dataset, []).append(shard)
    for members in by_dataset.values():
        lengths = [len(codes[shard]) for shard in members]
        highest = max(int(codes[shard].max(initial=0)) for shard in members)
        if highest > 2 * sum(lengths) or any(codes[shard].min(initial=0) < 0 for shard in members):
            distinct, every = np.unique(
                np.concatenate([codes[shard] for shard in members]), return_inverse=True
            )
            highest = len(distinct)
            for shard, own in zip(members, np.split(every, np.cumsum(lengths))):
                numbers[shard] = own
        for shard in members if offset else ():
            numbers[shard] = numbers[shard] + offset
        offset += highest + 1
    return numbers


def _find_refusal(
    summaries: Mapping[int, ShardSummary], datasets: dict[int, int], readers: dict[int, int], count: _Count
) -> str | None:
    dealt = any(one.turn is not None for one in summaries.values())
    by_dataset: dict[int, dict[int, ShardSummary]] = {}
    for rank, summary in summaries.items():
        by_dataset.setdefault(datasets[rank], {})[rank] = summary
    for holders in by_dataset.values():
        first = next(iter(holders.values()))
        if len({one.source for one in holders.values()}) > 1:
            return (
                f"Lightning shards the keys of {first.sampler}, but they differ from rank to rank, so "
                "samples would be lost. If that sampler shards the data itself, pass "
                "use_distributed_sampler=False. If it shuffles, give it the same seed on every rank."
            )
        shards = {one.place.rank for one in holders.values() if one.place}
        if first.place and len(shards) < first.place.ranks and not count.is_complete:
            return _describe_missing_shards(first.sampler, first.place, holders, len(by_dataset) > 1)
        alike = len({readers[rank] for rank in holders}) > 1 == len({one.content for one in holders.values()})
        is_tiny = count.is_padding and len(shards) > 1  # the padding is the whole data set
        if alike and first.length > 1 and not (count.follows_source or is_tiny):
            return _describe_unsharded(first, list(holders))
    total = sum(one.length for one in summaries.values())
    # Even repeats are a mistake if they take the place of the samples that are missing, as with local ranks.
    displaced = count.size is not None and abs(total - count.size) < len(summaries) and not count.is_complete
    is_doubled = (
        displaced and total >= 2 * count.distinct > 2 and not any(one.place for one in summaries.values())
    )
    is_shared = count.overlaps or len(set(readers.values())) < len(readers)
    if not (is_doubled and is_shared) and (count.is_padding or not (count.has_surplus and count.overlaps)):
        return None
    # Uneven repeats are on purpose if the sampler says so, or if it repeats within a rank and pads none.
    if not dealt and (
        all(one.with_replacement for one in summaries.values())
        or (count.repeats_in_a_shard and not count.equal_lengths)
    ):
        return None
    return (
        f"The ranks' shards overlap: {next(iter(summaries.values())).sampler} gives {total} keys, of "
        f"which {count.distinct} are distinct, and the repeats are not padding at the shards' ends. Give the "
        "sampler the same seed and epoch on every rank, or use metricsync.ShardSampler. To repeat samples on "
        "purpose, keep all the repeats of a sample on one rank."
    )


def sharded_twice(culprit: str) -> str:
    return (
        f"This loader is sharded twice: its {culprit} gives each rank other samples, and Accelerate's "
        "prepare shares them out again, so samples would be lost. Prepare a loader of the whole data, with "
        "the same seed on every rank, or do not prepare this one."
    )


def _describe_missing_shards(
    sampler: str, place: ShardPlace, holders: Mapping[int, ShardSummary], datasets_differ: bool
) -> str:
    facts = by_rank((rank, f"shard {one.place.rank}") for rank, one in holders.items() if one.place)
    remedy = "Give each rank's sampler its own rank, and give lockstep a group that holds all of them."
    if datasets_differ:
        remedy = (
            "The other ranks' data sets have other sizes or samples, so the data is sharded twice. Give "
            "every rank the same data set, with the same seed for any random split. Or keep a data set for "
            "each rank, and remove the sampler (under Lightning, with use_distributed_sampler=False)."
        )
    return (
        f"Some shards are read by no rank. {sampler} cuts the data set into {place.ranks}, and the ranks "
        f"that hold it read:\n{facts}\n{remedy}"
    )


def _describe_unsharded(summary: ShardSummary, ranks: list[int]) -> str:
    if summary.turn is not None:
        return (
            f"Accelerate shares out the batches of {summary.sampler}, but its order differs from rank to "
            "rank, so samples would be repeated and lost. Give it the same seed on every rank, or do not "
            "shuffle."
        )
    unsure = " If each rank has a data set of its own, make its samples repeatable, so that this can be seen."
    return (
        f"Nothing shards the data: {summary.sampler} gives the same {summary.length} samples to "
        f"{name_ranks(ranks)}, so each would be counted {len(ranks)} times. Give the loader "
        "sampler=metricsync.ShardSampler(dataset). Under tensor parallelism, give that the data-parallel "
        f"group.{'' if summary.dataset.fields else unsure}"
    )
