"""A metric's identity, which comes out equal on every rank that builds the metric the same way."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from metricsync.callsite import find_call_site


class Origin(NamedTuple):
    """Where a metric comes from: the name given to `wrap`, or else the `CallSite` that built it."""

    name: str = ""
    frames: tuple[str, ...] = ()
    place: str = ""


def find_origin(metric: object = None) -> Origin:
    site = find_call_site(skip_constructors_of=metric)
    return Origin("", site.frames, site.place)


@dataclass
class CreationRun:
    """Siblings that were created one after another, before any of them saw data."""

    start: int = 0
    length: int = 0


@dataclass(frozen=True)
class Identity:
    """Metrics with equal origin, path and class are siblings in one family. The ordinal tells them apart."""

    origin: Origin
    path: tuple[str, ...]  # the attribute names and keys that lead to it in the modules that hold it
    cls: str
    ordinal: int = 0  # how many siblings were created before it
    run: CreationRun = field(default_factory=CreationRun)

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
