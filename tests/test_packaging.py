"""Installed outside the checkout, the package syncs a metric. And its source keeps to a few rules."""

import ast
import collections
import graphlib
import re
import shutil

import pytest
from commands import PYTHON, ROOT, run_together

SOURCES = sorted((ROOT / "metricsync").rglob("*.py"))
SCRIPT = """
import sys
import torchmetrics

sys.modules["resource"] = None  # as on Windows
import metricsync

assert not {"lightning", "pytorch_lightning", "pytest"} & set(sys.modules)
import metricsync.__main__
del sys.modules["resource"]

def total():
    metric = torchmetrics.SumMetric(dist_sync_fn=metricsync.dist_sync_fn)
    metric.update(21)
    return metric.compute().item(), metricsync.__file__

with metricsync.testing.RankPool("fork") as pool:
    print(pool.run(total))
"""


@pytest.mark.slow
def test_a_wheel_built_from_a_clone_syncs(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "metricsync", source / "metricsync", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        run_together(["git", *step], cwd=source)
    requirement = f"git+{source.as_uri()}"
    run_together([PYTHON, "-m", "pip", "install", "--no-deps", "--target", target, requirement])
    (tmp_path / "script.py").write_text(SCRIPT)
    output = run_together([PYTHON, "script.py"], cwd=tmp_path, PYTHONPATH=str(target))
    assert output.count(f"(42.0, '{target}") == 2 and (target / "metricsync" / "py.typed").exists()


def test_other_libraries_private_names_stay_in_one_place():
    foreign = []
    for path in (path for path in SOURCES if "compat" not in path.parts[-3:]):
        text = path.read_text()
        own = {"_replace", "_fields", "_make", "_exit", *re.findall(r"(?:def |self\.)(_\w+)", text)}
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr):
                foreign += [f"{path}:{node.lineno}"] * (node.attr not in own)
    assert foreign == []


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_import_closes_a_circle():
    """Those under TYPE_CHECKING and inside functions count too."""
    trees = {module_name(path): ast.parse(path.read_text()) for path in SOURCES}
    imports = collections.defaultdict(set)
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[name] |= {member if member in trees else node.module for member in members}
    graphlib.TopologicalSorter(imports).prepare()  # its error lists the circle
