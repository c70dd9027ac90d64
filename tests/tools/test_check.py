"""`python -m metricsync check` on the CPU. tests/accelerator runs it on a device."""

import contextlib
import io
import sys
from unittest import mock

import pytest
import torch
from commands import TORCHRUN, free_port, run_together

from metricsync.__main__ import main
from metricsync.compat.torch_names import accelerator_type
from metricsync.exchange.fused import FusedReducer
from metricsync.tools import check, launch

ALL_WELL = "20 passed, 0 failed, 12 skipped"


@pytest.mark.slow
def test_two_torchrun_nodes():
    job = [*TORCHRUN, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = ["-m", "metricsync", "check", "--backend", "gloo"]
    output = run_together(*([*job, "--node-rank", node, *command] for node in (0, 1)))
    assert "2 ranks on gloo" in output and f"torch {torch.__version__}" in output and ALL_WELL in output
    assert "out of memory fails every rank: skipped (no accelerator)" in output


@pytest.mark.slow
def test_without_torchrun_it_starts_its_own_ranks(ranks, monkeypatch):
    monkeypatch.setattr(launch, "RankPool", lambda: contextlib.nullcontext(ranks))
    monkeypatch.setattr(sys, "argv", ["metricsync", "check"])
    assert main() == 0


@pytest.mark.skipif(accelerator_type() != "cpu", reason="needs a machine without an accelerator")
def test_a_backend_without_its_accelerator_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["metricsync", "check", "--backend", "nccl"])
    assert main() == 1 and "needs torchrun" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main() == 1 and "needs an accelerator" in capsys.readouterr().err


def check_with_sums_that_are_wrong_between_two_ranks():
    reduce = FusedReducer.reduce

    def faulty(self, bodies):
        return reduce(self, bytes(len(bodies)) if len(bodies) == 2 * self._size else bodies)

    with (
        mock.patch.object(FusedReducer, "reduce", faulty),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return check.run(torch.device("cpu"), 30), output.getvalue()


def test_a_fault_in_a_subgroup_fails_every_rank(ranks):
    codes, outputs = zip(*ranks.run(check_with_sums_that_are_wrong_between_two_ranks, world=3))
    on_all_ranks, on_subgroups = outputs[0].split("On subgroups")
    assert codes == (1, 1, 1)
    assert "FAILED" not in on_all_ranks and "reordered computes: FAILED\n  ranks 1" in on_subgroups
