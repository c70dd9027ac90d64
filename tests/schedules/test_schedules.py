"""Seeded schedules of the real protocol, and proof that they notice a missing guard."""

from datetime import timedelta
from unittest import mock

import pytest
import simulation

from metricsync.comm import log, rollcall
from metricsync.comm.generation import Generation
from metricsync.matching.history import SyncHistory
from metricsync.matching.snapshot import Snapshot


def test_seeded_schedules_keep_the_invariants():
    counts = simulation.run(range(1200))
    assert all(counts[event] > 100 for event in (*simulation.FAULTS, "values", "errors", "aborted"))


def trust_any_generation(self):
    self.prefix, self.trusted = "one/", True


def ignore_aborts_once_full(data, world):
    return log.parse_log(
        data.replace(log.ABORT, log.NOTE) if data.count(log.ARRIVAL) >= world else data, world
    )


@pytest.mark.parametrize(
    ("owner", "guard", "stand_in", "violation"),
    [
        (Generation, "advance", trust_any_generation, "wrong value|disagreement"),
        (rollcall, "parse_log", ignore_aborts_once_full, "disagreement"),
        (Snapshot, "matches", lambda *_: True, "wrong value"),
        (SyncHistory, "note_failure", lambda *_, **__: None, "wrong value"),
        (rollcall.RollCall, "_sweep", lambda _: None, "unbounded"),
        (rollcall, "_HOST_STAY", timedelta(seconds=60), "blocked"),
    ],
    ids=["generations", "log order", "void loans", "failed syncs", "sweeping", "the host's limit"],
)
def test_removing_a_guard_breaks_an_invariant(owner, guard, stand_in, violation):
    with mock.patch.object(owner, guard, stand_in), pytest.raises(simulation.Violation, match=violation):
        simulation.run(range(3000))
