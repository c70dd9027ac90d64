"""Real launchers."""

import pytest
from commands import PYTHON, ROOT, TORCHRUN, free_port, run_together

SCRIPT = ROOT / "tests" / "tools" / "launched.py"


def test_fabric():
    pytest.importorskip("lightning")
    assert run_together([PYTHON, SCRIPT, "fabric"], MASTER_PORT=str(free_port())).count("exact\n") == 2


def test_accelerate():
    pytest.importorskip("accelerate")
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    assert run_together([*launcher, SCRIPT, "accelerate"]).count("exact\n") == 2
