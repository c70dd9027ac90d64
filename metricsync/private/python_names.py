"""CPython's private names."""

from __future__ import annotations

import sys
import threading
from types import FrameType


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)
