"""Finds the lines of the user's program on a thread's stack, skipping those of libraries."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_MOST_FRAMES = 4  # enough to see past a factory, and few enough to stop short of the launcher
_LIBRARIES = frozenset({
    "concurrent", "contextlib", "copy", "importlib", "lightning", "lightning_fabric", "lightning_utilities",
    "metricsync", "multiprocessing", "pickle", "pytorch_lightning", "runpy", "threading", "torch",
    "torchmetrics",
})  # fmt: skip


class CallSite(NamedTuple):
    """The user's lines that led to a call, innermost first."""

    frames: tuple[str, ...]  # equal on ranks that run the same lines
    place: str  # for messages only, because file names may differ by rank


def stack() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        yield frame


def find_call_site(skip_constructors_of: object = None) -> CallSite:
    frames, places = [], []
    for frame in stack():
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.partition(".")[0] in _LIBRARIES:
            continue
        in_constructor = skip_constructors_of is not None and code.co_name == "__init__"
        if in_constructor and frame.f_locals.get("self") is skip_constructors_of:
            continue
        frames.append(f"{module.replace('__mp_main__', '__main__')}.{code.co_name}:{frame.f_lineno}")
        places.append(f"{os.path.basename(code.co_filename)}:{frame.f_lineno}")
        if len(frames) == _MOST_FRAMES:
            break
    return CallSite(tuple(frames), " from ".join(list(dict.fromkeys(places))[:2]))
