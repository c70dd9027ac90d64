"""Finds the lines of the user's program on a thread's stack, skipping those of libraries."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import os
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from metricsync.compat.python_names import main_thread_frame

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
    digest: str  # of `frames`


def stack(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """A thread's frames, innermost first. By default, this thread's."""
    frame = innermost or inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def user_frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    for frame in stack(innermost):
        if not _is_library(frame.f_globals.get("__name__")):
            yield frame


@functools.cache
def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def find_call_site(skip_constructors_of: object = None) -> CallSite:
    lines = []
    for frame in user_frames():
        code = frame.f_code
        in_constructor = skip_constructors_of is not None and code.co_name == "__init__"
        if not (in_constructor and frame.f_locals.get("self") is skip_constructors_of):
            lines.append(
                (str(frame.f_globals.get("__name__")), code.co_name, code.co_filename, frame.f_lineno)
            )
            if len(lines) == _MOST_FRAMES:
                break
    return _call_site(tuple(lines))


@functools.lru_cache(maxsize=1024)
def _call_site(lines: tuple[tuple[str, str, str, int], ...]) -> CallSite:
    frames = tuple(
        f"{module.replace('__mp_main__', '__main__')}.{name}:{line}" for module, name, _, line in lines
    )
    places = dict.fromkeys(f"{os.path.basename(file)}:{line}" for _, _, file, line in lines)
    digest = hashlib.blake2b(ascii(frames).encode(), digest_size=6).hexdigest()
    return CallSite(frames, " from ".join(list(places)[:2]), digest)


def describe_main_thread() -> str:
    """Where the main thread is in the user's code: file, line and function only, and never a value."""
    innermost = main_thread_frame()
    frames = itertools.islice(user_frames(innermost), _MOST_FRAMES - 1) if innermost else ()
    places = [f"{f.f_code.co_name} ({os.path.basename(f.f_code.co_filename)}:{f.f_lineno})" for f in frames]
    return "is in " + ", called from ".join(places) if places else "is in none of the program's own code."
