"""A round's result is a pure function of its log."""

from hypothesis import given
from hypothesis import strategies as st

from metricsync.comm.rollcall import (
    ABORT,
    ARRIVAL,
    LABEL,
    Entry,
    RoundResult,
    encode_result,
    parse_log,
    parse_result,
)

ONE, OTHER = b"1" * 8, b"2" * 8


def result_of(entries, world):
    encoded = encode_result(parse_log(b"".join(entry.encode() for entry in entries), world), world)
    return encoded and parse_result(encoded)


@given(st.lists(st.sampled_from([b"", b"a", b"AXL"]), min_size=2, max_size=9), st.randoms())
def test_the_first_abort_wins_unless_every_rank_has_come(records, rng):
    world = len(records)
    arrivals = [Entry(ARRIVAL, ONE, rank, record) for rank, record in enumerate(records)]
    rng.shuffle(arrivals)
    before = rng.randint(0, world)
    entries = [*arrivals[:before], Entry(LABEL, ONE, 0, b"text")]
    assert (result_of(entries, world) is None) == (before < world)
    entries += [Entry(ABORT, OTHER, 0, b"first"), *arrivals[before:], Entry(ABORT, ONE, 1, b"second")]
    aborted = RoundResult({OTHER, ONE} if before else {OTHER}, before, [], "first")
    assert result_of(entries, world) == (
        RoundResult({ONE}, world, records, None) if before == world else aborted
    )


def test_ranks_that_agree_take_one_entry_however_many_they_are():
    def size(world):
        log = b"".join(Entry(ARRIVAL, ONE, rank, b"record").encode() for rank in range(world))
        return len(encode_result(parse_log(log, world), world))

    assert size(2) == size(8192)
