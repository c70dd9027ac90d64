"""The settings, and `configure`, which checks them."""

from __future__ import annotations

import dataclasses
import numbers
from datetime import timedelta
from typing import Any

_LONGEST_TIMEOUT = 1_000_000  # the store counts milliseconds in 32 bits
_LARGEST_CHUNK = 2**30  # gloo counts a message's elements in 32 bits
_UNCHANGED: Any = object()


@dataclasses.dataclass
class Settings:
    timeout: float | None = None
    chunk_bytes: int = 64 * 2**20
    shard_above: float | None = None
    stacks: bool = True


current = Settings()


def configure(
    *,
    timeout: float | timedelta | None = _UNCHANGED,
    chunk_bytes: int | None = _UNCHANGED,
    shard_above: float | None = _UNCHANGED,
    stacks: bool | None = _UNCHANGED,
) -> None:
    """Change this process's settings. An argument left out stays as it is; None restores the default.

    Args:
        timeout: Seconds to wait for the other ranks. By default, a little under the group's own timeout.
        chunk_bytes: The most that one collective delivers to a rank. By default, 64 MiB.
        shard_above: The size in bytes, over all ranks, above which a metric that can be computed in shards
            is. 0 always shards, and `math.inf` never does. By default, a size for each family of metrics
            and kind of device. Once it is set, rows are shuffled in an all-to-all however few they are,
            which on NCCL takes device memory for the rest of the job.
        stacks: Whether waiting ranks ask absent ones where they are, and whether this rank answers.
    """
    arguments = [
        ("timeout", timeout, checked_timeout),
        ("chunk_bytes", chunk_bytes, _checked_chunk),
        ("shard_above", shard_above, _checked_shard_size),
        ("stacks", stacks, _checked_stacks),
    ]
    changes = {
        name: getattr(Settings, name) if value is None else check(value)
        for name, value, check in arguments
        if value is not _UNCHANGED
    }
    vars(current).update(changes)


def _number(value: Any, advice: str) -> Any:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(advice)
    return value


def checked_timeout(timeout: object) -> float:
    advice = f"timeout={timeout!r}: give seconds above 0 and up to {_LONGEST_TIMEOUT:,}, such as timeout=60."
    seconds = _number(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout, advice)
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ValueError(advice)
    return float(seconds)


def _checked_chunk(chunk_bytes: object) -> int:
    advice = f"chunk_bytes={chunk_bytes!r}: give a whole number of bytes from 1 to 2**30, such as 2**24."
    size = _number(chunk_bytes, advice)
    if not 1 <= size <= _LARGEST_CHUNK or size % 1:
        raise ValueError(advice)
    return int(size)


def _checked_shard_size(shard_above: object) -> float:
    advice = f"shard_above={shard_above!r}: give a number of bytes from 0 to math.inf, such as 2**20."
    size = _number(shard_above, advice)
    if not size >= 0:
        raise ValueError(advice)
    return float(size) if size < 2**63 else float("inf")


def _checked_stacks(stacks: object) -> bool:
    if not isinstance(stacks, bool):
        raise TypeError(f"stacks={stacks!r}: give True or False.")
    return stacks
