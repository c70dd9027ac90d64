"""The docs' examples run, and their tables match the code."""

import ast
import contextlib
import inspect
import io
import logging
import operator
import os
import re
import runpy
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from commands import ROOT
from helpers import rank

import metricsync
from metricsync.compat import TESTED_WITH
from metricsync.testing import RankPool

DOCS, SOURCE = ROOT / "docs", ROOT / "metricsync"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run_page(page):
    os.environ.update(LOCAL_RANK=str(rank()), NODE_RANK="0", WORLD_SIZE="2")  # Lightning then starts no ranks
    with mock.patch.object(dist, "init_process_group"):  # the pool has done that
        exec(compile(code_of(page), str(page), "exec"), {"__name__": "page"})
    logging.getLogger("metricsync").setLevel(logging.NOTSET)


# Each recipe is a program of its own, which tests/data/test_recipes.py runs.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page.name != "frameworks.md"],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs_on_two_ranks(ranks, page):
    ranks.run(run_page, page)


def run_readmes_first_program(cured):
    program = code_of(PAGES[0]).partition("\n\nimport metricsync")[0]
    cure = re.search(r"cures it: `(.*?)`", PAGES[0].read_text())[1]
    printed = []
    with mock.patch.object(dist, "init_process_group"), contextlib.ExitStack() as stack:
        install = metricsync.install
        stack.enter_context(mock.patch.object(metricsync, "install", lambda: stack.enter_context(install())))
        exec(f"{cure * cured}\n{program}", {"__name__": "page", "print": printed.append})
    return sorted(printed)


def test_the_readmes_first_program_goes_wrong_on_stock_and_is_cured(ranks):
    assert ranks.run(run_readmes_first_program, False) == [[101, 101]] * 2
    assert ranks.run(run_readmes_first_program, True) == [[2, 200]] * 2


def run_as_a_program(folder, function, *args):
    """What it prints. It has no process group, and its ranks fork from it, which spares them the imports."""
    dist.destroy_process_group()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["program"])
        patch.setattr(RankPool.__init__, "__defaults__", ("fork",))
        function(*args)
    return output.getvalue()


@pytest.mark.slow
def test_the_guides_test_passes_with_the_plugin(ranks, tmp_path):
    code = code_of(DOCS / "guide.md")
    imports = "import metricsync\nfrom torchmetrics import SumMetric\n"
    (tmp_path / "test_own.py").write_text(imports + code[code.index("def count_ranks") :])
    options = ["-p", "metricsync.testing", "--assert=plain", "test_own.py"]
    assert "1 passed" in ranks.run(run_as_a_program, tmp_path, pytest.main, options, world=1)[0]
    ranks.close()  # pytest leaves a good deal behind


@pytest.mark.slow
def test_the_example(ranks, tmp_path):
    (output,) = ranks.run(
        run_as_a_program, tmp_path, runpy.run_path, str(DOCS / "example.py"), {}, "__main__", world=1
    )
    assert output.count(" same\n") == 4 and re.search(r"metricsync 0, stock torchmetrics \d\d", output)
    assert (tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_comparison_of_two_models_prints_what_the_docs_quote(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["compare_models.py", str(tmp_path / "comparison.png")])
    runpy.run_path(str(DOCS / "compare_models.py"))
    assert f"```text\n{capsys.readouterr().out}```" in (DOCS / "evaluation.md").read_text()


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"[`.](\w+)[`(]", (DOCS / "api.md").read_text()))
    modules = metricsync, metricsync.testing, metricsync.lightning, metricsync.transformers
    assert {name for module in modules for name in module.__all__} - listed == set()


def test_the_api_page_gives_each_functions_arguments():
    signatures = re.findall(r"(?:^\| |`, )`([\w.]+)\((.*?)\)`", (DOCS / "api.md").read_text(), re.MULTILINE)
    for name, arguments in signatures:
        if "..." not in arguments:
            owner = metricsync.testing if name.startswith("RankPool") else metricsync
            actual = inspect.signature(operator.attrgetter(name)(owner)).parameters
            assert re.findall(r"(?:^|, )\**(\w+)", arguments) == [one for one in actual if one != "self"], (
                name
            )
    assert len(signatures) > 20


def messages_quoted_in(text):
    first_cells = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE)
    return re.findall(r"`([^`]+)`", " ".join(first_cells))


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # strings that continue on the next line
    quoted = messages_quoted_in((DOCS / "troubleshooting.md").read_text())
    assert len(quoted) > 20 and [text for text in quoted if text not in source] == []


def test_troubleshooting_lists_a_message_under_the_error_that_is_raised_with_it():
    sections = re.findall(
        r"^## (\w+Error)\n(.*?)(?=^## )", (DOCS / "troubleshooting.md").read_text(), re.S | re.M
    )
    errors = {"TypeError", "ValueError", *(error for error, _ in sections)}
    nodes = (node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    raised = [
        (call.func.id, text.value)
        for call in nodes
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in errors
        for text in ast.walk(call)
        if isinstance(text, ast.Constant) and isinstance(text.value, str)
    ]
    for error, section in sections:
        for quote in messages_quoted_in(section):
            classes = {name for name, text in raised if quote in text}
            # Some texts are built apart from their error, and a TypeError may be passed on as a StateError.
            assert error in classes or classes <= {"TypeError"}, quote


def find_path(name):
    """Pages name a file from the repository's root, or from the package's."""
    return next((root / name for root in (ROOT, SOURCE) if (root / name).exists()), None)


def test_every_source_path_that_a_page_names_exists():
    pattern = r"(?:`|python )((?:[\w.]+/)+(?:\w+(?:\.py)?)?|\w+\.py)[` \n]"
    named = {name for page in PAGES for name in re.findall(pattern, page.read_text())}
    users_own = {"conftest.py"}
    assert len(named) > 30 and {name for name in named if not find_path(name)} == users_own


def test_internals_names_the_file_that_defines_each_function():
    text = " ".join((DOCS / "internals.md").read_text().split())
    places = re.findall(r"`(?:\w+\.)?(\w+)`,? in `([\w/]+\.py)`", text)
    misplaced = [
        (name, file)
        for name, file in places
        if not re.search(rf"^( *def | *class |){name}\b", find_path(file).read_text(), re.MULTILINE)
    ]
    assert len(places) > 10 and misplaced == []


def test_the_docs_name_the_versions_that_errors_do():
    assert TESTED_WITH in (DOCS / "internals.md").read_text()


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_page_and_a_heading_that_exist():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
