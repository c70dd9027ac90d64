"""CPython's private names."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any, TypeVar

_Object = TypeVar("_Object")


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def copy_with(original: _Object, **attributes: Any) -> _Object:
    """A shallow copy with some attributes replaced. Loaders refuse assignment, and some defeat `copy`."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy
