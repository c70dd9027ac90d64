"""Which metric is which: an identity that comes out equal on every rank, and the register of live ones."""

from __future__ import annotations

import hashlib
import inspect
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple, Protocol

_FRAMES = 4  # enough to see past a factory, and few enough to stop short of the launcher
_PLUMBING = frozenset({
    "concurrent", "contextlib", "copy", "importlib", "lightning", "lightning_fabric", "lightning_utilities",
    "metricsync", "multiprocessing", "pickle", "pytorch_lightning", "runpy", "threading", "torch",
    "torchmetrics",
})  # fmt: skip


class Origin(NamedTuple):
    """Where a metric comes from: the name it was given, or the lines that built it, innermost first."""

    name: str = ""
    frames: tuple[str, ...] = ()
    place: str = ""  # for messages only: file names may differ by rank


@dataclass
class Run:
    """Siblings created one after another, before any of them saw data."""

    start: int
    length: int = 0


@dataclass(frozen=True)
class Identity:
    """Metrics with equal origin, path and class are siblings. The ordinal counts their creations."""

    origin: Origin
    path: tuple[str, ...]
    cls: str
    ordinal: int = 0
    run: Run = field(default_factory=lambda: Run(0))

    @cached_property
    def family(self) -> str:
        text = ascii((self.origin.name, self.origin.frames, self.path, self.cls))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    @cached_property
    def key(self) -> str:
        return f"{self.family}#{self.ordinal}"

    @property
    def label(self) -> str:
        name = ".".join(filter(None, (self.origin.name, *self.path)))
        notes = [f"created at {self.origin.place}"] if self.origin.place else []
        notes += [f"number {self.ordinal + 1} of its kind"] if self.ordinal else []
        return self.cls + (f" {name!r}" if name else "") + (f" ({', '.join(notes)})" if notes else "")


class Identified(Protocol):
    identity: Identity

    @property
    def used(self) -> bool:
        """Whether the metric has ever been updated or synced."""


@dataclass
class _Family:
    born: int = 0
    run: Run = field(default_factory=lambda: Run(0))


class Register:
    """The live metrics of one process."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._live: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._live.values()))

    def __len__(self) -> int:
        return len(self._live)

    def born(self, family: str) -> int:
        return self._families[family].born if family in self._families else 0

    def enrol(self, member: Identified, origin: Origin, path: tuple[str, ...], cls: str) -> None:
        """Give the member the next identity of its family, in place of any that it had."""
        if hasattr(member, "identity"):
            self._live.pop(member.identity.key, None)
        name = Identity(origin, path, cls).family
        family = self._families.setdefault(name, _Family())
        previous = self._live.get(f"{name}#{family.born - 1}")
        if previous is None or previous.used:
            family.run = Run(family.born)
        family.run.length += 1
        member.identity = Identity(origin, path, cls, family.born, family.run)
        family.born += 1
        self._live[member.identity.key] = member

    def readmit(self, member: Identified, identity: Identity) -> bool:
        """Give an unpickled member its stored identity, unless a live metric has it."""
        if identity.key in self._live:
            return False
        family = self._families.setdefault(identity.family, _Family())
        if identity.ordinal >= family.born:
            family.born, family.run = identity.ordinal + 1, identity.run
        member.identity = identity
        self._live[identity.key] = member
        return True


register = Register()


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        yield frame


def find_origin(metric: object = None) -> Origin:
    """The user's lines that led here, leaving out the constructors of `metric` itself."""
    frames, places = [], []
    for frame in callers():
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.partition(".")[0] in _PLUMBING:
            continue
        if metric is not None and code.co_name == "__init__" and frame.f_locals.get("self") is metric:
            continue
        frames.append(f"{module.replace('__mp_main__', '__main__')}.{code.co_name}:{frame.f_lineno}")
        places.append(f"{os.path.basename(code.co_filename)}:{frame.f_lineno}")
        if len(frames) == _FRAMES:
            break
    return Origin("", tuple(frames), " from ".join(list(dict.fromkeys(places))[:2]))
