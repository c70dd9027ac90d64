"""One round of a roll call, as keys on the store.

| Key | What it holds |
|---|---|
| `log` | The ranks' arrivals, and perhaps an abort. Only the last to arrive need read it. |
| `arrived` | A count, which tells a rank that it is the last. |
| `result` | The summary of the log, for which the other ranks wait. |
| `left` | A count of those who have read the result. The last of them deletes these keys. |
| `all left` | Set for the store's host, which must not exit before the others have read the result. |
"""

from __future__ import annotations

from metricsync.comm.store import JobStore
from metricsync.comm.verdict import ABORT, Entry, Log, RoundResult, encode_result, parse_log, parse_result

_HOST_STAY_SECONDS = 1.5  # how long the store's host waits for a reader that may have died


class Round:
    """One rank's view of a round. `host` is the member whose process serves the store, if any is."""

    def __init__(self, store: JobStore, prefix: str, rank: int, world: int, host: int | None) -> None:
        self.prefix = prefix
        self.position = 0  # how many ranks had arrived once this one had
        self.result: RoundResult | None = None
        self._store, self._rank, self._world, self._host = store, rank, world, host

    def append(self, kind: bytes, digest: bytes, content: bytes) -> None:
        self._store.append(self.prefix + "log", Entry(kind, digest, self._rank, content).encode())

    def count_in(self) -> None:
        self.position = self._store.count(self.prefix + "arrived")
        if self.position >= self._world:
            self.read_log()

    def read_log(self) -> Log:
        """If the log has decided the round, this also publishes the result."""
        log = parse_log(self._store.read(self.prefix + "log") or b"", self._world)
        if encoded := encode_result(log, self._world):
            self._store.set(self.prefix + "verdict", encoded)
            self.result = parse_result(encoded)
        return log

    def abort(self, digest: bytes, reason: str) -> None:
        """The round commits all the same if the last rank has arrived meanwhile."""
        self.append(ABORT, digest, reason.encode(errors="backslashreplace"))
        self.read_log()

    def lacks_a_rank(self) -> bool:
        """Whether a rank has yet to come to this round. Once all have come and left, the count is deleted."""
        arrived = self._store.read(self.prefix + "arrived")
        return arrived is not None and int(arrived) < self._world

    def wait(self, seconds: float) -> None:
        """Wait that long at most for another rank to publish the result."""
        key = self.prefix + "verdict"
        if self._store.wait(key, seconds) and (encoded := self._store.read(key)):
            self.result = parse_result(encoded)

    def leave(self) -> None:
        """Say that this rank has read the result. Every rank does so once, however late it comes."""
        if self.result is None:
            return
        store, all_left = self._store, self.prefix + "all left"
        left = store.count(self.prefix + "left")
        if left == self._world:
            store.delete_later(*[self.prefix + name for name in ("log", "arrived", "verdict", "left")])
        if self._rank == self._host and left != self.result.arrived:
            if left < self.result.arrived and not store.wait(all_left, _HOST_STAY_SECONDS):
                store.set(all_left, b"1")
            store.delete_later(all_left)
        elif self._host not in (None, self._rank) and left == self.result.arrived:
            store.set(all_left, b"1")
