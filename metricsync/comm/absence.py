"""Finds out about ranks that have not come: whether they have gone, and if not, where they are."""

from __future__ import annotations

import json
from collections.abc import Sequence

from metricsync import settings
from metricsync.comm.generation import Generation
from metricsync.comm.group import Transport
from metricsync.comm.responder import farewell_key, question_key
from metricsync.comm.store import JobStore
from metricsync.errors import by_rank

_ANSWER_SECONDS = 0.5
_POLL_SECONDS = 0.02
_NO_ANSWER = "did not say where it is. It may be frozen, hold the interpreter lock, or have no metric yet."


class Absence:
    """All ranks here are global ranks. Silence is never taken as a sign that a rank has gone."""

    def __init__(self, store: JobStore, generation: Generation, info: Transport) -> None:
        self.ranks = info.ranks
        self._store, self._generation, self._info = store, generation, info

    @property
    def others(self) -> list[int]:
        return [rank for member, rank in enumerate(self.ranks) if member != self._info.rank]

    def find_gone(self, ranks: Sequence[int]) -> list[int]:
        """On gloo, a closed connection shows any death. Elsewhere only a rank's own farewell does."""
        if self._info.can_probe:
            return [rank for rank in ranks if not self._info.is_connected_to(rank)]
        # A farewell lists the rank's generations, so that one from an earlier life of the job is ignored.
        prefix = self._generation.prefix.encode()
        return [
            rank for rank in ranks if prefix in (self._store.read(farewell_key(self._store, rank)) or b"")
        ]

    def locate(self, ranks: Sequence[int], round_prefix: str) -> str:
        """Lines to add to a message, with the innermost frames of the user's code on each of these ranks."""
        if not settings.current.stacks:
            return ""
        store = self._store
        key, deadline = f"{round_prefix}stacks {store.now()}", store.now() + _ANSWER_SECONDS
        for rank in ranks:
            store.append(question_key(store, rank), key.encode() + b"\n")
        store.delete_later(key)
        answers: dict[int, str] = {}
        while len(answers) < len(ranks) and store.now() < deadline:
            store.sleep(_POLL_SECONDS * (1 + len(ranks) / 200))
            answers = dict(map(json.loads, (store.read(key) or b"").splitlines()))
        return "\n" + by_rank((rank, answers.get(rank, _NO_ANSWER)) for rank in ranks)
