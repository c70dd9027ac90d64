"""Seeded schedules of the real protocol, and proof that they notice a missing guard."""

from unittest import mock

import pytest
import simulation

from metricsync.adapter import binding, computing
from metricsync.comm import rollcall, store
from metricsync.comm.channel import Channel
from metricsync.comm.rollcall import parse_log
from metricsync.comm.store import JobStore
from metricsync.matching import Snapshot, SyncHistory


@pytest.mark.parametrize(("seeds", "fewest"), [(60, 2), pytest.param(300, 25, marks=pytest.mark.slow)])
def test_seeded_schedules_keep_the_invariants(seeds, fewest):
    counts = simulation.run(range(seeds))
    events = *simulation.FAULTS, *simulation.WAYS, "values", "errors", "aborted", "cached reads", "idle steps"
    events += "keyed", "apart"
    assert {event: counts[event] for event in events if counts[event] < fewest} == {}


def ignore_aborts_once_full(data, world):
    arrivals = b"".join(e.encode() for e in rollcall._decode_entries(data) if e.kind == rollcall.ARRIVAL)
    full = parse_log(arrivals, world)
    return full if len(full.arrivals) == world else parse_log(data, world)


def nothing(*_, **__):
    pass


GUARDS = {
    "run ids": ("restart", store, "_COMMITS_TO_TRUST", 1, "needless error"),
    "log order": ("delays", rollcall, "parse_log", ignore_aborts_once_full, "disagreement"),
    "void loans": ("late updates", Snapshot, "matches", lambda *_: True, "wrong value"),
    "failed syncs": ("interrupt", SyncHistory, "note_failure", nothing, "wrong value"),
    "deleting keys": ("none", JobStore, "delete_later", nothing, "unbounded"),
    "the host's limit": ("death", store.intervals, "host_stay", 60, "blocked"),
    "interruptions": ("interrupt", Channel, "_note_interruption", nothing, "wrong value"),
    "keys": ("none", binding, "find_keys", nothing, "needless error"),
    "sync sites": (
        "none",
        computing,
        "_reads_cache",
        lambda m, _: m.metric._computed is not None,
        "wrong value",
    ),
}


REACTIONS = {"failed syncs": "go on", "interruptions": "retry"}  # to an error, without which these do no harm
SELDOM_NEEDED = {"run ids", "interruptions"}  # it takes many schedules to find one that needs these


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SELDOM_NEEDED else name for name in GUARDS]
)
def test_removing_a_guard_breaks_an_invariant(name):
    fault, owner, guard, stand_in, violation = GUARDS[name]
    worlds = ((seed, simulation.World(seed)) for seed in range(5000))
    reaction = REACTIONS.get(name)
    seeds = (seed for seed, world in worlds if world.fault == fault and reaction in (None, world.after_error))
    with mock.patch.object(owner, guard, stand_in), pytest.raises(simulation.Violation, match=violation):
        simulation.run(seeds)
