"""Runs commands under a deadline, and leaves none of their processes behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_together(*commands, cwd=None, code=0, **variables):
    """The commands' output, joined. Each must exit with `code`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    processes = [
        subprocess.Popen(list(map(str, one)), cwd=cwd, env=environment, **options) for one in commands
    ]
    try:
        output = "".join(process.communicate(timeout=240)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()  # torchrun then stops its workers, which have sessions of their own
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert [process.returncode for process in processes] == [code] * len(processes), output
    return output
