"""What a rank comes to a roll call for."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

Label = Callable[[], str]  # says in words what a rank came for; called only if something goes wrong


class Topic(NamedTuple):
    tag: bytes  # equal on ranks that came for the same thing
    label: Label


def make_topic(text: str, label: Label) -> Topic:
    return Topic(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest(), label)
