"""The verdict on the ranks' keys, which is a pure function."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from metricsync.data.coverage import ShardKeys, ShardSummary, judge
from metricsync.data.sampler import DeclaredShard, Keys
from metricsync.data.samples import Fingerprint


def kept(shards, size, batch_size=2, declared_shards=None, **facts):
    """Each rank's keys without their padding, or the refusal."""
    summaries, keys = {}, {}
    for rank, shard in enumerate(shards):
        own = Keys(
            [list(shard[at : at + batch_size]) for at in range(0, len(shard), batch_size)], batched=True
        )
        keys[rank] = ShardKeys(own.codes, own.ends)
        declared = DeclaredShard(*declared_shards[rank], size) if declared_shards else None
        summaries[rank] = ShardSummary.of("Sampler", Fingerprint(size), own)._replace(
            declared=declared, **facts
        )
    verdict = judge(summaries, keys)
    return verdict.refusal or [
        np.delete(shard, verdict.padding.get(rank, [])).tolist() for rank, shard in enumerate(shards)
    ]


def interleaved(keys, ranks):
    return [keys[rank::ranks] for rank in range(ranks)]


def contiguous(keys, ranks):
    return [keys[rank * len(keys) // ranks : (rank + 1) * len(keys) // ranks] for rank in range(ranks)]


@given(st.integers(1, 40), st.integers(2, 6), st.integers(1, 5), st.randoms(), st.booleans())
def test_torchs_padding_is_found_however_the_batches_are_ordered(size, ranks, batch_size, random, reorder):
    shards = [list(DistributedSampler(range(size), ranks, rank, seed=size)) for rank in range(ranks)]
    for shard in shards if reorder else ():
        random.shuffle(shard)
    found = kept(shards, size, batch_size, [(rank, ranks) for rank in range(ranks)])
    assert sorted(key for shard in found for key in shard) == list(range(size))


@given(
    st.integers(25, 60),
    st.integers(2, 5),
    st.integers(1, 4),
    st.sampled_from([interleaved, contiguous]),
    st.sampled_from(["first keys", "last key"]),
    st.booleans(),
    st.sampled_from([1, 1000, -(2**50)]),
)
def test_padding_by_a_sampler_that_says_nothing_is_found(
    size, ranks, batch_size, deal, fill, to_batches, scale
):
    keys = [key * scale for key in range(size)]
    spare = -size % (ranks * batch_size if to_batches else ranks)
    padded = keys + (keys[:spare] if fill == "first keys" else keys[-1:] * spare)
    found = kept(deal(padded, ranks), size, batch_size)
    assert sorted(key for shard in found for key in shard) == sorted(keys)


@given(st.lists(st.integers(1, 3), min_size=8, max_size=30), st.integers(2, 4), st.booleans())
def test_repeats_on_purpose_stay(repeats, ranks, evenly):
    repeats = [repeats[0]] * len(repeats) if evenly else [3] * ranks + [1] * ranks + repeats
    shards = [
        [key for key in own for _ in range(repeats[key])] for own in interleaved(range(len(repeats)), ranks)
    ]
    assert kept(shards, 100) == shards


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ([[0, 0, 1, 2, 2], [0, 1, 1, 2, 0]], [[0, 0, 1, 2, 2], [0, 1, 1, 2]]),  # three views, padded
        ([[0, 1, 4], [2, 3, 0, 1]], [[0, 1, 4], [2, 3]]),  # a whole batch again
        ([[0, 1, 2, 2], [3, 3]], [[0, 1, 2], [3]]),  # each rank fills its last batch
        ([[0], [1], [0], [1]], [[0], [1], [], []]),
        ([[0, 1, 2, 2], [3, 4, 5]], None),  # it evens nothing out
        ([[0, 1, 0, 0, 0], [2, 3, 0, 0]], None),  # one sample is drawn more often
        ([[], [0, 1], []], None),
        ([[0, 1, 2], [3, 4, 4]], [[0, 1, 2], [3, 4]]),
        ([[0, 1, 2, 2], [3, 4, 4, 4]], [[0, 1, 2], [3, 4]]),  # equal shards of full batches
        ([[0, 1, 1, 1], [2, 3, 3, 3]], None),  # a whole batch more on every rank
        ([[0, 1, 1], [2, 3, 3]], None),  # one key more on every rank, which fills no batch
        ([[0, 1, 2, 3, 3, 3], [4, 4]], None),  # a whole batch is more than the last one needs
    ],
)
def test_particular_shards(shards, expected):
    assert kept(shards, 20) == (expected or shards)


@pytest.mark.parametrize(
    ("shards", "declared_shards", "words"),
    [
        ([[0, 1, 2, 3], [3, 2, 1, 0]], None, "Nothing shards the data"),
        ([[0, 1], [2, 1]], [(0, 2), (1, 2)], "4 keys, of which 3 are distinct"),
        ([[0, 1, 2], [1, 0, 3]], None, "shards overlap"),
        ([[0], [1], [0], [1]], [(0, 4), (1, 4)] * 2, "ranks 0, 2: shard 0"),
        ([[0], [1]], [(0, 4), (1, 4)], "cuts the data set into 4"),
    ],
)
def test_refusals(shards, declared_shards, words):
    assert words in kept(shards, 4, declared_shards=declared_shards)


def test_shards_that_are_read_twice_in_place_of_the_others_are_refused():
    for again in ([[0, 4], [1, 5]], [[4, 0], [5, 1]]):
        assert "8 keys, of which 4 are distinct" in kept([[0, 4], [1, 5], *again], 8)


def test_only_the_least_padding_may_lie_anywhere_in_a_shard():
    halves = [(0, 2), (1, 2)]
    assert kept([[0, 2], [0, 1]], 3, declared_shards=halves) == [[0, 2], [1]]
    assert "shards overlap" in kept([[0, 1, 2], [0, 1, 3]], 4, declared_shards=halves)


def test_ranks_share_a_shard_only_if_something_says_so():
    two_batches = [[0, 1, 2, 3], [4, 5]] * 2
    assert kept(two_batches, 6, 4, [(rank, 4) for rank in range(4)]) == [[0, 1, 2, 3], [4, 5], [], []]
    assert kept(two_batches, 6, 4, [(0, 2), (1, 2)] * 2) == two_batches
    assert kept([[0, 2], [1, 0]] * 2, 3, 2, [(0, 2), (1, 2)] * 2) == [[0, 2], [1]] * 2
    for batch_size in (1, 4):
        assert "to ranks 0, 2, and does not say" in kept(two_batches, 6, batch_size)
    assert "does not say" in kept(two_batches, 6, 1, [(0, 1)] * 4)  # the word of a sampler further inside


@given(st.integers(1, 9), st.integers(2, 8), st.integers(1, 4), st.integers(1, 4))
def test_batches_that_are_padded_to_the_ranks_never_count_twice(count, ranks, batch_size, last):
    size = (count - 1) * batch_size + min(last, batch_size)
    batches = [range(size)[at : at + batch_size] for at in range(0, size, batch_size)]
    padded = (batches * ranks)[: count + -count % ranks]
    shards = [[key for batch in own for key in batch] for own in interleaved(padded, ranks)]
    found = kept(shards, size, batch_size)
    assert isinstance(found, str) or sorted(key for shard in found for key in shard) == list(range(size))


def test_a_data_set_smaller_than_a_batch_may_be_padded_with_all_of_itself():
    assert kept([[0, 1, 0, 1]] * 2, 2, 4, [(0, 2), (1, 2)]) == [[0, 1], []]


def test_draws_with_replacement_are_never_padding():
    shards = [[0, 1, 2], [3, 4, 0]]
    assert kept(shards, 5, with_replacement=True) == shards != kept(shards, 5)
