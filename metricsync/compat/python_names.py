"""CPython's private names."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

_Object = TypeVar("_Object")


def thread_frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None


def copy_with(original: _Object, **attributes: object) -> _Object:
    """A shallow copy with some attributes replaced. Loaders refuse assignment, and some defeat `copy`."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Give an object other attributes for the length of a block, even if it refuses assignment."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
