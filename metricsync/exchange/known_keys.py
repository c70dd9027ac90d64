"""Keeps the keys of a keyed state from travelling again while they stay the same.

Every rank reads every manifest, so all ranks of a channel have seen the same lists of keys, and a rank sends
a digest for a list that is known. One that was interrupted may have missed some. So each payload carries the
version of what its rank knows, and if the versions differ, all ranks forget everything and send again.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import TypeGuard

from metricsync.exchange.payload import Metadata, Payload
from metricsync.state import Form, Keyed

_MOST_BYTES = 4 * 2**20
_BYTES_PER_LIST = 200  # beside its text


class KnownKeys:
    """The lists of keys that have travelled on one channel, which keeps this as its `state(KnownKeys)`."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._texts: dict[str, str] = {}  # by digest
        self._bytes, self._version = 0, ""

    def shorten(self, payload: Payload) -> Payload:
        """The payload of a metric with a keyed state, as it is sent."""
        short = _with_keys(payload, lambda text: digest if (digest := _digest(text)) in self._texts else text)
        return short._replace(known_keys=self._version)

    def learn(self, metadata: Metadata) -> bool:
        """Take note of the new lists in every rank's payloads. False if the ranks know different lists."""
        keyed = [payload for payloads in metadata for payload in payloads if payload.known_keys is not None]
        if len({payload.known_keys for payload in keyed}) > 1:
            self.forget()
            return False
        sent = [
            block.keys for payload in keyed for form in filter(_is_keyed, payload.forms) for block in form
        ]
        texts = [self._texts.get(text, text) for text in dict.fromkeys(sent)]
        if self._bytes > _MOST_BYTES and any(text not in self._texts for text in sent):
            self.forget()
        for text in texts:
            if (digest := _digest(text)) not in self._texts:
                self._version = _digest.__wrapped__(self._version + digest)
                self._texts[digest] = text
                self._bytes += len(text) + _BYTES_PER_LIST
        return True

    def expand(self, metadata: Metadata) -> Metadata:
        """The payloads of the exchange that was learnt last, with their keys in full."""
        return [
            payloads
            if payloads[0].known_keys is None
            else [_with_keys(payload, lambda text: self._texts.get(text, text)) for payload in payloads]
            for payloads in metadata
        ]


@functools.lru_cache(maxsize=64)
def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _is_keyed(form: object) -> TypeGuard[list[Keyed]]:
    return type(form) is list and bool(form) and type(form[0]) is Keyed


def _with_keys(payload: Payload, change: Callable[[str], str]) -> Payload:
    def changed(form: Form) -> Form:
        return [Keyed(change(keys), kind, values) for keys, kind, values in form] if _is_keyed(form) else form

    return payload._replace(forms=list(map(changed, payload.forms)))
