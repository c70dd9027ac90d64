"""The benchmarks run, and the roll call's traffic grows no faster than its ranks."""

import argparse
import json

import pytest
import torch

from metricsync.tools import bench, crowd


@pytest.mark.parametrize(("whole", "scale", "rows"), [(False, 0.005, 6), (True, 0.004, 5)])
def test_the_benchmark_times_every_workload(ranks, tmp_path, whole, scale, rows):
    file, against = tmp_path / "times.json", "peers" if whole else "stock"
    options = argparse.Namespace(
        workload=None, whole=whole, scale=scale, seconds=0.01, against=against, memory=whole, json=file
    )
    assert ranks.run(bench.run, torch.device("cpu"), options) == [0, 0]
    table = json.loads(file.read_text())
    assert len(table) == rows and all({"metricsync", "stock"} <= set(row) for row in table.values())


def test_what_a_rank_reads_and_writes_does_not_depend_on_the_number_of_ranks(ranks):
    (_, *few, few_absent), (_, *many, many_absent) = (crowd.measure(size, ranks) for size in (32, 256))
    assert many[-1].typical_bytes == few[-1].typical_bytes
    assert many[-1].bytes < 9 * few[-1].bytes and many[-1].requests < 9 * few[-1].requests
    assert many_absent.bytes < 12 * few_absent.bytes
