"""docs/example.py, on the ranks of the pool. tests/test_docs.py runs it as a command."""

import importlib

import pytest
from commands import ROOT

pytest.importorskip("sklearn")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")  # the ranks take their path from this process
    return importlib.import_module("example")


def test_it_prints_the_same_values_on_one_two_and_three_ranks(ranks, example, tmp_path, capsys):
    data, tables = example.load_data(), []
    for world in (1, 2, 3):
        reports = ranks.run(example.on_each_rank, *data, world=world)
        assert sum(report["samples"] for report in reports) == example.HELD_OUT
        assert example.report(reports, data[-1], tmp_path / "roc.png") == 0
        tables.append(capsys.readouterr().out.split("\n\n")[1])
    assert len(set(tables)) == 1 and tables[0].count(" same") == 4


def test_it_fails_if_a_value_differs(ranks, example, tmp_path, capsys):
    data = example.load_data()
    reports = ranks.run(example.on_each_rank, *data)
    reports[1]["values"]["f1"] += 0.001
    assert example.report(reports, data[-1], tmp_path / "roc.png") == 1
    assert capsys.readouterr().out.count("DIFFERENT") == 1
