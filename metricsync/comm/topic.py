"""What a rank comes to a roll call for."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

Label = Callable[[], str]  # says in words what a rank came for; called only if something goes wrong


class CallKind(enum.Enum):
    """How a call pairs with the other ranks' calls. The value is a mark in the rank's record."""

    IN_ORDER = b"+"  # every rank must make it next, as with a gather
    ANY_ORDER = b"~"  # every rank must make it, but may first come for something else
    OPTIONAL = b"="  # this rank has an answer already, which stands if the others do not make the call


def is_optional(record: bytes) -> bool:
    """A channel starts each record with the kind of its round, and then the kind of its call."""
    return record[1:2] == CallKind.OPTIONAL.value


class OthersHaveGonePast(Exception):
    """Ends an optional call that the other ranks will not make. It never reaches the user."""


class Tag(NamedTuple):
    digest: bytes  # equal on ranks that came for the same thing
    label: Label
    advice: Callable[[], str] = str  # further likely causes of a timeout, one to a line
    kind: CallKind = CallKind.IN_ORDER


def make_tag(subject: Hashable, label: Label, advice: Callable[[], str] = str) -> Tag:
    """The subject is text, or a tuple of values that print alike on every rank."""
    return Tag(_digest_of(subject), label, advice)


@functools.lru_cache(maxsize=256)
def _digest_of(subject: Hashable) -> bytes:
    return hashlib.blake2b(ascii(subject).encode(), digest_size=8).digest()
