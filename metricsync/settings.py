"""The two settings, and `configure`, which checks them."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

_LONGEST_TIMEOUT = 1_000_000  # the store counts milliseconds in 32 bits
_LARGEST_CHUNK = 2**30  # gloo counts a message's elements in 32 bits
_UNCHANGED: Any = object()


@dataclass
class Settings:
    timeout: float | None = None
    chunk_bytes: int = 64 * 2**20


current = Settings()


def configure(
    *, timeout: float | timedelta | None = _UNCHANGED, chunk_bytes: int | None = _UNCHANGED
) -> None:
    """Change this process's settings. An argument left out stays as it is; None restores the default.

    Args:
        timeout: Seconds to wait for the other ranks. By default, a little under the group's own timeout.
        chunk_bytes: The most that one collective delivers to a rank. By default, 64 MiB.
    """
    seconds = current.timeout if timeout is _UNCHANGED else _checked_timeout(timeout)
    size = current.chunk_bytes if chunk_bytes is _UNCHANGED else _checked_chunk(chunk_bytes)
    current.timeout, current.chunk_bytes = seconds, size


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _checked_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    seconds: Any = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    advice = f"timeout={timeout!r}: give seconds above 0 and up to {_LONGEST_TIMEOUT:,}, such as timeout=60."
    if not _is_number(seconds):
        raise TypeError(advice)
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ValueError(advice)
    return float(seconds)


def _checked_chunk(chunk_bytes: object) -> int:
    if chunk_bytes is None:
        return Settings.chunk_bytes
    advice = f"chunk_bytes={chunk_bytes!r}: give a whole number of bytes from 1 to 2**30, such as 2**24."
    if not _is_number(chunk_bytes):
        raise TypeError(advice)
    size: Any = chunk_bytes
    if not 1 <= size <= _LARGEST_CHUNK or size % 1:
        raise ValueError(advice)
    return int(size)
