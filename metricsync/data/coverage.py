"""Works out from the ranks' keys which of them only pad a shard, or why no exact count is possible.

Nothing here communicates or knows a sampler's class. A key that occurs more often than the others is surplus,
and a surplus is removed only if it looks like a sampler's padding. Other repeats are either made on purpose,
and count, or a mistake, and are refused.

    What the keys show                                         Meaning
    Each key equally often, or keys that no two ranks share    Nothing to remove
    The same, but for a surplus that evens out the shards      Padding
    Groups of ranks with the same keys, as the samplers say    Tensor parallelism: one shard for each group
    Samples that differ under the same key                     A data set for each rank: no key is shared
    Every rank has every key; other overlaps; missing shards   Refused

In the examples, `[0, 2] [1, 0]` means that rank 0 reads the keys 0 and 2, and rank 1 the keys 1 and 0.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from metricsync.data.sampler import (
    DeclaredShard,
    Integers,
    Keys,
)
from metricsync.data.samples import Fingerprint, digest, number_datasets
from metricsync.errors import by_rank, name_ranks
from metricsync.wire import record

NO_PADDING: Integers = np.empty(0, np.int64)


@record
class ShardSummary(NamedTuple):
    """What every rank learns about one rank's keys."""

    sampler: str
    dataset: Fingerprint
    length: int
    order: bytes  # a digest of the keys in their order
    content: int  # a digest of the keys in any order
    declared: DeclaredShard | None = None
    with_replacement: bool = False
    partition_index: int | None = None  # which part this rank gets, if Accelerate partitions these keys
    source: bytes | None = None  # a digest of the user's keys, if Lightning's sampler shards those

    @classmethod
    def of(cls, sampler: str, dataset: Fingerprint, keys: Keys) -> ShardSummary:
        # A sum ignores the order. The codes are scrambled first, or 0 + 3 would pass for 1 + 2.
        mixed = keys.codes.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        content = int(((mixed ^ mixed >> np.uint64(29)) * mixed).sum())
        return cls(sampler, dataset, len(keys), digest(keys.codes.data), content)

    @property
    def is_one_of_several_shards(self) -> bool:
        """Whether the sampler was built for several ranks, and gives only a part of its data set."""
        if self.declared is None:
            return False
        return self.declared.ranks > 1 and self.length < (self.declared.size or 0)


@record
class ShardKeys(NamedTuple):
    """One rank's keys, which only the rank that compares them receives."""

    codes: Integers
    ends: Integers  # of the batches
    indices: Integers | None = None  # the field of compound keys that may be the sample's index


@record
class Surplus(NamedTuple):
    """One choice of the occurrences to leave out, so that each sample counts once."""

    positions: dict[int, Integers]  # by rank
    # The batches that hold them, on any rank: each one's step, its size, and how many rows to leave out.
    batches: list[tuple[int, int, int]]

    @property
    def leaves_one_row(self) -> bool:
        return any(size - rows == 1 for _, size, rows in self.batches)


@record
class Coverage(NamedTuple):
    """The result of the comparison, which is the same on every rank."""

    padding: dict[int, Integers]  # by rank, the positions of the keys that do not count
    datasets: dict[int, int]  # by rank, the number of its data set
    copies: Sequence[int] = ()  # the ranks that read the same shard as an earlier rank, on purpose
    complete: bool = False  # every sample is read, and as often as any other
    unsharded: bool = False  # every rank has the same keys, for Accelerate or a wrapper to partition
    refusal: str | None = None
    repeats: Surplus | None = None  # the padding again, with its batches
    originals: Surplus | None = None  # the first occurrences of the same samples


def judge_prepared(summaries: Mapping[int, ShardSummary], dispatched: bool) -> Coverage | None:
    """The result for samplers that Accelerate partitions, or None if their keys must be counted.

    Accelerate assumes that every rank has the same keys, for the whole of one data set. A dispatcher reads
    rank 0's sampler alone, so the order on the other ranks does not matter.
    """
    first, datasets = next(iter(summaries.values())), _number_datasets(summaries)
    if any(datasets.values()):
        return Coverage({}, datasets, refusal=sharded_twice("data set"))
    digests = {summary.content if dispatched else summary.order for summary in summaries.values()}
    if len(digests) == 1 and not first.is_one_of_several_shards:
        first_ranks: dict[int | None, int] = {}
        copies = [
            rank
            for rank, summary in summaries.items()
            if first_ranks.setdefault(summary.partition_index, rank) != rank
        ]
        return Coverage({}, datasets, copies, unsharded=True)
    return Coverage({}, datasets, refusal=sharded_twice(first.sampler)) if dispatched else None


def judge(
    summaries: Mapping[int, ShardSummary], keys: Mapping[int, ShardKeys], source: Integers | None = None
) -> Coverage:
    """Find the padding among the ranks' keys, or the reason to refuse the loader.

    Both mappings are by rank. `source` holds the codes that Lightning's sampler was given to shard.
    """
    datasets = _number_datasets(summaries)
    readers = _first_readers(summaries, datasets)
    ranks = sorted(set(readers.values()))
    count = _Count(
        [summaries[r] for r in ranks], [keys[r] for r in ranks], [datasets[r] for r in ranks], source
    )
    if refusal := _Refusals(summaries, datasets, readers, count).first():
        shards = {(datasets[rank], summary.order) for rank, summary in summaries.items()}
        unsharded = len(shards) == 1 and not any(summary.declared for summary in summaries.values())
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
    """For each rank, a number that is equal on the ranks that hold the same data set."""
    keys_differ = len({summary.content for summary in summaries.values()}) > 1
    is_partitioned = any(summary.partition_index is not None for summary in summaries.values())
    # Either one suggests that the ranks share a single data set.
    fingerprints = [summary.dataset for summary in summaries.values()]
    return dict(zip(summaries, number_datasets(fingerprints, expect_one=keys_differ or is_partitioned)))


def _first_readers(summaries: Mapping[int, ShardSummary], datasets: dict[int, int]) -> dict[int, int]:
    """For each rank, the first one that reads its shard. That is itself, except under tensor parallelism.

    Equal keys do not show that ranks share a shard, since padding gives equal keys too. Their samplers must
    say so, or Accelerate must have given them the same share.
    """
    firsts: dict[object, int] = {}
    readers = {
        rank: firsts.setdefault(
            (datasets[rank], summary.declared or summary.partition_index, summary.order), rank
        )
        for rank, summary in summaries.items()
    }
    shards = Counter(datasets[rank] for rank in firsts.values())
    is_declared = all(
        summary.declared.ranks == shards[datasets[rank]]
        if summary.declared
        else summary.partition_index is not None
        for rank, summary in summaries.items()
    )
    groups_are_equal = len(set(Counter(readers.values()).values())) == 1
    if is_declared and groups_are_equal:
        return readers
    return {rank: rank for rank in summaries}


class _Count:
    """How often the distinct shards hold each sample, and where they hold it once too often.

    Attributes:
        size: The samples in all the data sets, or None if some data set has no length.
        total, distinct: How many keys the shards hold, with and without the repeats.
        overlaps: Whether some sample is in two shards.
        repeats_in_a_shard: Whether some shard holds a sample twice.
        follows_source: Whether the user's own sampler, inside Lightning's, says how often each key belongs.
        surplus: For each shard, the positions of the last occurrences of the samples that occur too often.
        originals: The same for their first occurrences, if the surplus is padding.
    """

    def __init__(
        self,
        summaries: list[ShardSummary],
        keys: list[ShardKeys],
        datasets: list[int],
        source: Integers | None,
    ) -> None:
        self._keys = keys
        self._batch_size = max(int(np.diff(shard.ends, prepend=0).max(initial=1)) for shard in keys)
        sizes = {number: _size_of(summary) for number, summary in zip(datasets, summaries)}
        self.size = None if None in sizes.values() else sum(filter(None, sizes.values()))
        self._built_to_shard = all(summary.declared for summary in summaries)
        self._size_is_declared = all(summary.declared and summary.declared.size for summary in summaries)
        codes = [*self._choose_codes(), NO_PADDING if source is None else source]
        *self._samples, asked = _renumber(codes, [*datasets, datasets[0]])
        counts = np.bincount(np.concatenate(self._samples), minlength=asked.max(initial=0) + 1)
        self.total, self.distinct = sum(map(len, self._samples)), int(np.count_nonzero(counts))
        self.is_complete = self.size is not None and self.distinct >= self.size

        # From here on, only the samples that occur more than once matter. They are usually few.
        is_repeated = counts > 1
        repeated = [np.flatnonzero(is_repeated[samples]) for samples in self._samples]
        held = [np.unique(samples[positions]) for samples, positions in zip(self._samples, repeated)]
        self.overlaps = sum(map(len, held)) > int(np.count_nonzero(is_repeated))
        self.repeats_in_a_shard = sum(map(len, held)) < sum(map(len, repeated))

        wanted: int | Integers = np.bincount(asked, minlength=len(counts)) if len(asked) else 0
        self.follows_source = not isinstance(wanted, int) and bool(wanted[counts > 0].all())
        if not self.follows_source:
            # A data set that is smaller than one step may be repeated whole.
            is_tiny = self.overlaps and all(len(shard.ends) < 2 for shard in keys)
            wanted = 1 if is_tiny else int(counts.min(where=counts > 0, initial=self.total))
        counts -= wanted
        self.surplus = self._occurrences(repeated, excess=counts, direction=-1)
        self.has_surplus = any(map(len, self.surplus))
        self.equal_lengths = len(set(map(len, self._samples))) == 1
        self._draws_with_replacement = any(summary.with_replacement for summary in summaries)
        self.is_padding = self._surplus_is_padding()
        self.originals = self._occurrences(repeated, excess=counts, direction=1) if self.is_padding else []

    def _choose_codes(self) -> list[Integers]:
        """What identifies a sample: its whole key, or only the index in a key such as `(resolution, index)`.

        A sampler may pad with `(448, 0)` after it gave `(224, 0)`. The indices are used if they repeat no
        more often than padding would explain.
        """
        indices = [shard.indices for shard in self._keys if shard.indices is not None]
        if len(indices) == len(self._keys):
            every = np.concatenate(indices)
            distinct = len(np.unique(every))
            if len(every) - distinct < min(distinct, len(indices) * self._batch_size):
                return indices
        return [shard.codes for shard in self._keys]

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

    def _surplus_is_padding(self) -> bool:
        if len(self._keys) < 2 or not self.has_surplus:
            return False
        if self.follows_source:  # then Lightning has added whatever the user's sampler did not give
            return True
        return not self._draws_with_replacement and self._evens_out()

    def _evens_out(self) -> bool:
        """True if the surplus looks like a sampler's padding: at the shards' ends, and under one step."""
        if self._misses_samples() and self.overlaps and self._size_is_declared:
            return False
        if self._is_minimal_padding():
            return True
        return self._is_at_the_ends() and self._is_less_than_a_step()

    def _misses_samples(self) -> bool:
        """There are keys enough for every sample, and yet some samples are missing.

        Example: `[0, 1] [2, 1]` for four samples, as when the ranks shuffle with different seeds. A padded
        subset of nearly all the data looks the same, so this alone decides nothing.
        """
        return self.distinct < (self.size or 0) <= self.total

    def _is_minimal_padding(self) -> bool:
        """The surplus is just enough to make the shards equally long, and so may lie anywhere in them.

        Example: `[0, 2] [0, 1]` for three samples, where a batch sampler has sorted each padded shard. A
        repeat that stays on one rank counts as this only if the sampler was built to shard.
        """
        if not self.equal_lengths or self._misses_samples():
            return False
        return sum(map(len, self.surplus)) < len(self.surplus) and (self.overlaps or self._built_to_shard)

    def _unpadded_lengths(self) -> list[int]:
        return [len(samples) - len(surplus) for samples, surplus in zip(self._samples, self.surplus)]

    def _is_at_the_ends(self) -> bool:
        """In each shard, only surplus follows the first surplus key. Example: `[0, 1, 2] [3, 0, 1]`."""
        return all(
            len(surplus) == 0 or surplus[0] == length
            for surplus, length in zip(self.surplus, self._unpadded_lengths())
        )

    def _is_less_than_a_step(self) -> bool:
        """The ranks could not have been evened out with less, in one of the ways in which samplers do it.

        With batches of two:

            The shards are made equally long     `[0, 1, 2] [3, 4, 4]`         Some rank adds nothing.
            Whole batches are added              `[0, 1, 4] [2, 3, 0, 1]`      Some rank adds nothing.
            Either, and batches are filled too   `[0, 1, 2, 2] [3, 4, 4, 4]`   Some rank adds under a batch.
            Each rank fills its own last batch   `[0, 1, 2, 2] [3, 3]`         Every rank adds under a batch.
        """
        added, batch_size = [len(surplus) for surplus in self.surplus], self._batch_size
        fills_batches = batch_size > 1 and all(len(samples) % batch_size == 0 for samples in self._samples)
        if self.equal_lengths or self._adds_whole_batches():
            return min(added) < (batch_size if fills_batches else 1)
        return fills_batches and max(added) < batch_size

    def _adds_whole_batches(self) -> bool:
        """Every rank has the same number of batches, and its surplus starts where a batch does."""
        ends = [keys.ends for keys in self._keys]
        if len(set(map(len, ends))) > 1:
            return False
        return all(length == 0 or length in own for length, own in zip(self._unpadded_lengths(), ends))


def _size_of(summary: ShardSummary) -> int | None:
    sizes = [summary.dataset.size, summary.declared.size if summary.declared else None]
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


@dataclasses.dataclass
class _Refusals:
    """The rules by which a loader is refused. Each returns its message, or None if it does not apply."""

    summaries: Mapping[int, ShardSummary]
    datasets: dict[int, int]  # by rank, the number of its data set
    readers: dict[int, int]  # by rank, the first rank that reads its shard
    count: _Count

    def first(self) -> str | None:
        by_dataset: dict[int, dict[int, ShardSummary]] = {}
        for rank, summary in self.summaries.items():
            by_dataset.setdefault(self.datasets[rank], {})[rank] = summary
        for shards in by_dataset.values():
            for rule in (self._sources_differ, self._shards_are_missing, self._nothing_shards):
                if refusal := rule(shards):
                    return refusal
        return self._shards_overlap() or self._sharing_is_undeclared()

    # These three look at the ranks that hold one data set.

    def _sources_differ(self, shards: Mapping[int, ShardSummary]) -> str | None:
        """Example: Lightning puts its sampler around one that already gives each rank other keys."""
        if len({summary.source for summary in shards.values()}) == 1:
            return None
        return (
            f"Lightning shards the keys of {shards[min(shards)].sampler}, but they differ from rank to rank, "
            "so samples would be lost. If that sampler shards the data itself, pass "
            "use_distributed_sampler=False. If it shuffles, give it the same seed on every rank."
        )

    def _shards_are_missing(self, shards: Mapping[int, ShardSummary]) -> str | None:
        """Example: every rank builds its DistributedSampler with `rank=0`."""
        first = next(iter(shards.values()))
        if first.declared is None or self.count.is_complete:
            return None
        if _count_declared_shards(shards) >= first.declared.ranks:
            return None
        datasets_differ = len(shards) < len(self.summaries)
        return _describe_missing_shards(first.sampler, first.declared, shards, datasets_differ)

    def _nothing_shards(self, shards: Mapping[int, ShardSummary]) -> str | None:
        """Several ranks have the same keys, in any order. Example: `[0, 1, 2] [2, 0, 1]`."""
        first = next(iter(shards.values()))
        if len({self.readers[rank] for rank in shards}) == 1:  # one rank, or ranks that share it on purpose
            return None
        if len({summary.content for summary in shards.values()}) > 1:
            return None
        # Padding repeats the whole of a data set that has one sample, or that is smaller than a batch.
        is_all_padding = first.length < 2 or (self.count.is_padding and _count_declared_shards(shards) > 1)
        if is_all_padding or self.count.follows_source:
            return None
        return _describe_unsharded(first, list(shards))

    # The others look at all ranks.

    def _shards_overlap(self) -> str | None:
        """Ranks share samples that are not padding. Example: `[0, 1, 2] [1, 0, 3]`, from different seeds."""
        count = self.count
        has_uneven_overlap = count.overlaps and count.has_surplus and not count.is_padding
        looks_like_a_mistake = has_uneven_overlap or self._repeats_displace_samples()
        if not looks_like_a_mistake or self._repeats_are_on_purpose():
            return None
        return (
            f"The ranks' shards overlap: {self._sampler} gives {self._total} keys, of which {count.distinct} "
            "are distinct, and the repeats are not padding at the shards' ends. Give the sampler the same "
            "seed and epoch on every rank, or use metricsync.ShardSampler. To repeat samples on purpose, "
            "keep all the repeats of a sample on one rank."
        )

    def _repeats_displace_samples(self) -> bool:
        """There are as many keys as samples, but ranks repeat each other's in place of the missing ones.

        Example: `[0, 4] [1, 5] [0, 4] [1, 5]` for eight samples, from sharding by the local rank. A sampler
        that declares its shard is left to `_shards_are_missing`.
        """
        count = self.count
        if count.size is None or count.is_complete or _count_declared_shards(self.summaries):
            return False
        has_a_key_for_each_sample = abs(self._total - count.size) < len(self.summaries)
        is_read_twice = count.distinct > 1 and self._total >= 2 * count.distinct
        return has_a_key_for_each_sample and is_read_twice and (count.overlaps or self._ranks_share_shards)

    def _repeats_are_on_purpose(self) -> bool:
        """The sampler draws with replacement, or it repeats within a rank and evens nothing out.

        Example: `[0, 0, 1] [1, 2]`. Keys that Accelerate is to partition get no such benefit of the doubt.
        """
        if any(summary.partition_index is not None for summary in self.summaries.values()):
            return False
        if all(summary.with_replacement for summary in self.summaries.values()):
            return True
        return self.count.repeats_in_a_shard and not self.count.equal_lengths

    def _sharing_is_undeclared(self) -> str | None:
        """Equal groups of ranks have equal keys, and their samplers do not say why.

        Example: `[0, 1, 2] [3] [0, 1, 2] [3]`. Two batches that are padded to four ranks must count on two of
        them, but under tensor parallelism they must count on all four. With a single key on each rank, it is
        taken for padding.
        """
        if self._ranks_share_shards or all(summary.length < 2 for summary in self.summaries.values()):
            return None
        groups: dict[object, list[int]] = {}
        for rank, summary in self.summaries.items():
            groups.setdefault((self.datasets[rank], summary.declared, summary.order), []).append(rank)
        groups_are_equal = len(set(map(len, groups.values()))) == 1
        if not groups_are_equal or not 1 < len(groups) < len(self.summaries):
            return None
        return (
            f"{self._sampler} gives the same samples to {name_ranks(next(iter(groups.values())))}, and does "
            "not say whether that is padding or tensor parallelism. Under tensor parallelism, pass the "
            "data-parallel group as group=. Otherwise use metricsync.ShardSampler, or give the sampler the "
            "attributes rank and num_replicas."
        )

    @property
    def _sampler(self) -> str:
        return next(iter(self.summaries.values())).sampler

    @property
    def _total(self) -> int:
        return sum(summary.length for summary in self.summaries.values())

    @property
    def _ranks_share_shards(self) -> bool:
        return len(set(self.readers.values())) < len(self.readers)


def _count_declared_shards(summaries: Mapping[int, ShardSummary]) -> int:
    """How many different shards the samplers say that they were built for."""
    return len({summary.declared.rank for summary in summaries.values() if summary.declared})


def sharded_twice(culprit: str) -> str:
    return (
        f"This loader is sharded twice: its {culprit} gives each rank other samples, and Accelerate's "
        "prepare shares them out again, so samples would be lost. Prepare a loader of the whole data, with "
        "the same seed on every rank, or do not prepare this one."
    )


def _describe_missing_shards(
    sampler: str, declared: DeclaredShard, shards: Mapping[int, ShardSummary], datasets_differ: bool
) -> str:
    facts = by_rank(
        (rank, f"shard {summary.declared.rank}") for rank, summary in shards.items() if summary.declared
    )
    remedy = "Give each rank's sampler its own rank, and give lockstep a group that holds all of them."
    if datasets_differ:
        remedy = (
            "The other ranks' data sets have other sizes or samples, so the data is sharded twice. Give "
            "every rank the same data set, with the same seed for any random split. Or keep a data set for "
            "each rank, and remove the sampler (under Lightning, with use_distributed_sampler=False)."
        )
    return (
        f"Some shards are read by no rank. {sampler} cuts the data set into {declared.ranks}, and the ranks "
        f"that hold it read:\n{facts}\n{remedy}"
    )


def _describe_unsharded(summary: ShardSummary, ranks: list[int]) -> str:
    if summary.partition_index is not None:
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
