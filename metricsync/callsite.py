"""Finds the lines of the user's program on a thread's stack, skipping those of libraries.

A `CallSite` says where a metric was created, and is part of its identity. A `CallStack` says where `compute`
was called, which tells the next step of a loop from a second read of the same value.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_MOST_FRAMES = 4  # enough to see past a factory, and few enough to stop short of the launcher
_MOST_STACKS = 1024
_LIBRARIES = frozenset({
    "accelerate", "concurrent", "contextlib", "copy", "importlib", "lightning", "lightning_fabric",
    "lightning_utilities", "metricsync", "multiprocessing", "pickle", "pytorch_lightning", "runpy",
    "threading", "torch", "torchmetrics", "transformers",
})  # fmt: skip


class CallSite(NamedTuple):
    """The user's lines that led to a call, innermost first."""

    frames: tuple[str, ...]  # equal on ranks that run the same lines
    location: str  # such as "train.py:12"; for messages only, because file names may differ by rank


class CallStack(NamedTuple):
    """All the user's frames that led to a call, by their exact positions."""

    digest: bytes  # with the files' names, so it means something on this rank only
    frames: str  # a short word for each frame, innermost first, which is equal on ranks that run that line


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


def packed_library_arguments() -> set[int]:
    """The ids of the `*args` tuples of the library functions that this thread is in."""
    return {
        id(frame.f_locals.get(inspect.getargs(frame.f_code).varargs or ""))
        for frame in stack()
        if frame.f_code.co_flags & inspect.CO_VARARGS and _is_library(frame.f_globals.get("__name__"))
    }


def find_call_site(skip_constructors_of: object = None) -> CallSite:
    """The innermost lines of the user's program, without any in the given object's own constructors."""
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
    locations = dict.fromkeys(f"{os.path.basename(file)}:{line}" for _, _, file, line in lines)
    return CallSite(frames, " from ".join(list(locations)[:2]))


_call_stacks: dict[tuple[int, ...], tuple[CallStack, list[CodeType]]] = {}


def find_call_stack() -> CallStack:
    """The user's frames that led here. Every compute asks, so the answer is cached."""
    key: list[int] = []
    frame = inspect.currentframe()
    while frame:
        key += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    if (known := _call_stacks.get(tuple(key))) is None:
        if len(_call_stacks) >= _MOST_STACKS:
            _call_stacks.clear()
        frames = list(user_frames())
        words = " ".join(_digest(_position(frame)).hex()[:6] for frame in frames) or "none"
        digest = _digest((words, [frame.f_code.co_filename for frame in frames]))
        # The code is kept so that no other takes its ids.
        known = _call_stacks[tuple(key)] = CallStack(digest, words), [frame.f_code for frame in stack()]
    return known[0]


def _position(frame: FrameType) -> tuple[object, ...]:
    code, module = frame.f_code, str(frame.f_globals.get("__name__")).replace("__mp_main__", "__main__")
    if sys.version_info >= (3, 11):  # there `f_lasti` moves when the interpreter specialises a call
        where: object = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    else:
        where = frame.f_lineno, frame.f_lasti
    return module, code.co_name, code.co_names, where  # the names tell a notebook's cells apart


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()


def is_in_trainer_without_callback() -> bool:
    """True inside a Lightning Trainer that lacks `MetricSyncCallback`.

    The trainer is found on the stack, so that Lightning need not be imported.
    """
    for frame in stack():
        if str(frame.f_globals.get("__name__")).startswith(("lightning.pytorch.", "pytorch_lightning.")):
            callbacks = getattr(frame.f_locals.get("trainer"), "callbacks", None)
            if callbacks is not None:
                classes = (cls for callback in callbacks for cls in type(callback).__mro__)
                return all(cls.__name__ != "MetricSyncCallback" for cls in classes)
    return False
