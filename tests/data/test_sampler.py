import pytest
from hypothesis import given
from hypothesis import strategies as st

from metricsync import ShardSampler


@given(st.integers(0, 50), st.integers(1, 9), st.booleans())
def test_the_sampler_visits_every_sample_once(size, count, shuffle):
    samplers = [ShardSampler(range(size), count, index, shuffle) for index in range(count)]
    shards = [list(sampler) for sampler in samplers]
    visited = [index for shard in shards for index in shard]
    assert (sorted(visited) if shuffle else visited) == list(range(size))
    assert [len(sampler) for sampler in samplers] == list(map(len, shards))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def take_shard(sampler):
    return list(sampler)


def test_a_sampler_built_before_the_group_still_shards(ranks):
    assert ranks.run(take_shard, ShardSampler(range(3))) == [[0, 1], [2]]
    with pytest.raises(ValueError, match="rank=2"):
        ShardSampler(range(3), 2, 2)
