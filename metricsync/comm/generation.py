"""Gives a group's rounds a prefix on the store that no other group or earlier job has used.

Under torchrun the store outlives restarts, and nothing that the ranks know in common tells two lives of a job
apart. So the first rank to come writes a random name, the run id, under a well-known key, and each rank
takes a slot in it. A rank that finds its slot taken has found a dead job's run id, and replaces it.

A run_id is trusted after two rounds have committed in it. A dead rank's arrival can count towards the
first, but not towards the second, which no rank enters before it has seen the first commit.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from torch.distributed import Store

from metricsync.comm.store import JobStore, random_prefix, read_key

_COMMITS_TO_TRUST = 2


class RunId:
    """The well-known key lies in `group_store`. If that has no prefix for this group, give a `name`."""

    def __init__(
        self, store: JobStore, group_store: Store, rank: int, ranks: Sequence[int], name: str = ""
    ) -> None:
        self.prefix = ""  # until this rank has a slot
        self._store, self._group_store, self._rank = store, group_store, rank
        # Some torch releases give sibling groups one store prefix, so the key names the members too.
        members = hashlib.blake2b(str(list(ranks)).encode(), digest_size=8).hexdigest()
        self._pointer = f"{name}metricsync/generation/{members}"
        self._commits = 0

    @property
    def is_trusted(self) -> bool:
        return self._commits >= _COMMITS_TO_TRUST

    def take_slot(self) -> None:
        stale = ""
        while True:
            prefix = self._group_store.compare_set(self._pointer, stale, random_prefix()).decode()
            if prefix == stale:  # the pointer has been deleted since
                stale = ""
            elif self._store.count(f"{prefix}seat {self._rank}") > 1:
                stale = prefix
            else:
                self.prefix, self._commits = prefix, 0
                self._store.run_ids.append(prefix)
                return

    def was_replaced(self) -> bool:
        return read_key(self._group_store, self._pointer) not in (None, self.prefix.encode())

    def note_commit(self) -> None:
        self._commits += 1
        if self.is_trusted:
            self._group_store.delete_key(self._pointer)  # first, or a later job could find a free slot
            self._store.delete_later(f"{self.prefix}seat {self._rank}")
