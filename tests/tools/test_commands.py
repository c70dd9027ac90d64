"""Real launchers, and `python -m metricsync`."""

import argparse
import contextlib
import io
import json
from unittest import mock

import pytest
import torch
from commands import PYTHON, ROOT, TORCHRUN, free_port, run_together

from metricsync.exchange.fused import FusedReducer
from metricsync.tools import bench, check, crowd

SCRIPT = ROOT / "tests" / "tools" / "launched.py"


def test_the_self_test_on_two_torchrun_nodes():
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    nodes = [
        [
            *TORCHRUN,
            "--nnodes",
            2,
            "--node-rank",
            node,
            *address,
            "-m",
            "metricsync",
            "check",
            "--backend",
            "gloo",
        ]
        for node in (0, 1)
    ]
    output = run_together(*nodes)
    assert (
        "2 ranks on gloo" in output and "reordered computes: ok" in output and "7 passed, 0 failed" in output
    )


def test_the_self_test_alone():
    output = run_together([PYTHON, "-m", "metricsync", "check", "--ranks", 2])
    assert f"torch {torch.__version__}" in output and "7 passed, 0 failed" in output


def check_with_a_broken_sum():
    reduce = FusedReducer.reduce
    with (
        mock.patch.object(FusedReducer, "reduce", lambda self, bodies: reduce(self, bytes(len(bodies)))),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return check.run(torch.device("cpu"), 30), output.getvalue()


def test_the_self_test_can_fail(ranks):
    (code, output), (other_code, _) = ranks.run(check_with_a_broken_sum)
    assert code == other_code == 1 and "reordered computes: FAILED" in output


def test_fabric():
    pytest.importorskip("lightning")
    assert run_together([PYTHON, SCRIPT, "fabric"], MASTER_PORT=str(free_port())).count("exact\n") == 2


def test_accelerate():
    pytest.importorskip("accelerate")
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    assert run_together([*launcher, SCRIPT, "accelerate"]).count("exact\n") == 2


def test_the_benchmark_times_every_workload(ranks, tmp_path):
    file = tmp_path / "times.json"
    options = argparse.Namespace(
        workload=None, scale=0.05, seconds=0.01, against="stock", memory=False, json=file
    )
    assert ranks.run(bench.run, torch.device("cpu"), options) == [0, 0]
    table = json.loads(file.read_text())
    assert len(table) == 6 and all(set(row) == {"metricsync", "stock"} for row in table.values())


def test_a_crowd_of_simulated_ranks_meets(capsys):
    assert crowd.run(48) == 0
    assert "48 ranks:" in capsys.readouterr().out
