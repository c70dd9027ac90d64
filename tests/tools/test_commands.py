"""Real launchers, and `python -m metricsync`."""

import argparse
import json

import pytest
import torch
from commands import PYTHON, ROOT, TORCHRUN, free_port, run_together

from metricsync.tools import bench, crowd

SCRIPT = ROOT / "tests" / "tools" / "launched.py"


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
