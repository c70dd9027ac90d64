"""Seeded schedules of the real protocol, and proof that they notice a missing guard."""

from datetime import timedelta
from unittest import mock

import pytest
import simulation

from metricsync import offer, rollcall, rounds
from metricsync.generation import Generation
from metricsync.loans import Snapshot


def test_seeded_schedules_keep_the_invariants():
    counts = simulation.run(range(1200))
    assert all(counts[event] > 100 for event in (*simulation.FAULTS, "values", "errors", "aborted"))
    assert counts["compute_on"] > 20 and counts["resuming"] > 20  # replays that held, and that did not


def trust_any_generation(self):
    self.prefix, self.trusted = "one/", True


def ignore_aborts_once_full(data, world):
    return rounds.parse_log(
        data.replace(rounds.ABORT, rounds.NOTE) if data.count(rounds.ARRIVAL) >= world else data, world
    )


@pytest.mark.parametrize(
    ("owner", "guard", "stand_in", "violation"),
    [
        (Generation, "advance", trust_any_generation, "wrong value|disagreement"),
        (rollcall, "parse_log", ignore_aborts_once_full, "disagreement"),
        (Snapshot, "matches", lambda *_: True, "wrong value"),
        (offer, "FAILED", 0, "wrong value"),
        (rollcall.RollCall, "_sweep", lambda _: None, "unbounded"),
        (rollcall, "_HOST_STAY", timedelta(seconds=60), "blocked"),
    ],
    ids=["generations", "log order", "void loans", "failed syncs", "sweeping", "the host's limit"],
)
def test_removing_a_guard_breaks_an_invariant(owner, guard, stand_in, violation):
    with mock.patch.object(owner, guard, stand_in), pytest.raises(simulation.Violation, match=violation):
        simulation.run(range(3000))
