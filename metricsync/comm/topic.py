"""What a rank comes to a roll call for."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

Label = Callable[[], str]  # says in words what a rank came for; called only if something goes wrong


class Topic(NamedTuple):
    tag: bytes  # equal on ranks that came for the same thing
    label: Label
    advice: Callable[[], str] = str  # further likely causes of a timeout, one to a line


def make_topic(subject: Hashable, label: Label, advice: Callable[[], str] = str) -> Topic:
    """The subject is text, or a tuple of values that print alike on every rank."""
    return Topic(_tag_of(subject), label, advice)


@functools.lru_cache(maxsize=256)
def _tag_of(subject: Hashable) -> bytes:
    return hashlib.blake2b(ascii(subject).encode(), digest_size=8).digest()
