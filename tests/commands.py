"""Runs commands under a deadline, and leaves none of their processes behind."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def _without_transformers():
    """A folder that hides transformers. torchmetrics would import it, which doubles the time of a start."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "transformers.py").write_text("raise ImportError")
    Path(folder.name, "transformers-0.dist-info").mkdir()
    Path(folder.name, "transformers-0.dist-info", "METADATA").write_text("Name: transformers\nVersion: 0\n")
    return folder


def run_together(*commands, cwd=None, code=0, **variables):
    """The commands' output, joined. Each must exit with `code`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [environment.get("PYTHONPATH"), _without_transformers().name])
    )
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
