"""The benchmarks run, and the roll call's traffic grows no faster than its ranks."""

import importlib.util
import json
import runpy
from unittest import mock

import pytest
import torch
from commands import ROOT
from helpers import on_ranks, rank

from metricsync.__main__ import _parser
from metricsync.tools import bench, crowd
from metricsync.tools.workloads import WORKLOADS, Workload

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
PEERS = [
    ("kendall x0.004", "scipy", "scipy"),
    ("auroc x0.004", "scikit-learn", "sklearn"),
    ("epoch-error-bars x0.004", "scipy", "scipy"),
]


def options(*arguments):
    return _parser().parse_args(["bench", "--seconds", "0.01", *map(str, arguments)])


@pytest.mark.parametrize(
    ("flags", "rows"),
    [([], 6), (["--whole", "--against", "peers", "--memory"], 10), (["--loop", "--against", "peers"], 8)],
)
def test_the_benchmark_times_every_workload(ranks, tmp_path, flags, rows):
    file = tmp_path / "times.json"
    assert ranks.run(bench.run, CPU, options(*flags, "--scale", 0.004, "--json", file)) == [0, 0]
    table = json.loads(file.read_text())
    assert len(table) == rows and all(len(row) > 1 and min(row.values()) > 0 for row in table.values())
    if "--whole" in flags:
        assert all("update" in row for row in table.values())
    for name, peer, package in PEERS:
        assert name not in table or (peer in table[name]) == bool(importlib.util.find_spec(package))


def test_the_chart_is_drawn_from_a_run_of_one_process_at_two_scales(ranks, tmp_path):
    file, picture = tmp_path / "times.json", tmp_path / "times.png"
    arguments = options("--workload", "scalar", "floats", "--scale", 0.1, 1, "--ranks", 1, "--json", file)
    assert ranks.run(bench.run, CPU, arguments, world=arguments.ranks) == [0]
    table = json.loads(file.read_text())
    assert list(table) == ["scalar x0.1", "scalar", "floats x0.1", "floats"]
    runpy.run_path(str(ROOT / "docs" / "chart.py"))["draw"](table, picture)
    assert picture.read_bytes().startswith(b"\x89PNG")


@on_ranks()
def test_a_value_that_differs_on_one_rank_fails_the_benchmark_on_all():
    calls = {"ours": lambda: {"value": torch.zeros(1)}, "theirs": lambda: {"value": torch.tensor(rank())}}
    with mock.patch.dict(WORKLOADS, scalar=Workload("sync", lambda setup: calls)):
        assert bench.run(CPU, options("--workload", "scalar")) == 1


def test_what_a_rank_reads_and_writes_does_not_depend_on_the_number_of_ranks(ranks):
    (_, *few, few_absent), (_, *many, many_absent) = (crowd.measure(size, ranks) for size in (32, 256))
    assert many[-1].typical_bytes == few[-1].typical_bytes
    assert many[-1].bytes < 9 * few[-1].bytes and many[-1].requests < 9 * few[-1].requests
    assert many_absent.bytes < 12 * few_absent.bytes
