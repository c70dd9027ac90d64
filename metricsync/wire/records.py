"""The named tuples and enums of our own protocol, which arrive as the types that they were sent as.

A peer can name only a class that is listed here, and building one runs none of the peer's code.
"""

from __future__ import annotations

import enum
from typing import TypeVar

_Class = TypeVar("_Class", bound=type[tuple[object, ...]] | type[enum.Enum])

RECORDS: dict[str, type] = {}


def record(cls: _Class) -> _Class:
    """A class decorator that lets a NamedTuple or an Enum travel. Its name must be unique in the package."""
    if RECORDS.setdefault(cls.__name__, cls).__module__ != cls.__module__:
        raise TypeError(f"Two records are called {cls.__name__}.")
    return cls


def is_record(cls: type) -> bool:
    return RECORDS.get(cls.__name__) is cls


def build_record(name: str, *fields: object) -> object:
    return RECORDS[name](*fields)
