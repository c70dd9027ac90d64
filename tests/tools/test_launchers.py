"""A launcher that starts new interpreters. The self-test covers torchrun, and the recipes Accelerate."""

import pytest
from commands import PYTHON, ROOT, free_port, run_together

SCRIPT = ROOT / "tests" / "tools" / "launched.py"


@pytest.mark.slow
def test_fabric():
    pytest.importorskip("lightning")
    assert run_together([PYTHON, SCRIPT], MASTER_PORT=str(free_port())).count("exact\n") == 2
