"""Keeps the ranks together through Lightning's validation or test loop, however unequal their loaders are."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

from metricsync.comm import channel_for
from metricsync.compat import lightning_names as names
from metricsync.data import Lockstep, count_batches, count_padding
from metricsync.errors import MismatchError, by_rank
from metricsync.lightning.discovery import bind_new_metrics
from metricsync.lightning.logged import refuse_synced_values, settle
from metricsync.lightning.padding import LoaderInLockstep, uncounted
from metricsync.lightning.shadows import Shadows
from metricsync.matching import share


class EvaluationSync:
    """Shadows the methods of one evaluation loop, for one run of the Trainer on several ranks."""

    def __init__(
        self, trainer: Any, loop: names.EvaluationLoop, drop_padding: bool, warned: set[str]
    ) -> None:
        self._trainer, self._loop, self._drop_padding, self._warned = trainer, loop, drop_padding, warned
        self._absent: list[int] = []  # ranks with no batch at all, on which Lightning skips the loop
        self._may_be_empty = False  # some rank may have no batch from some loader
        self._lengths: list[int | None] = []  # of each loader, on the rank where it is longest
        self._in_lockstep: list[LoaderInLockstep] = []
        self._finished = 0  # how many loaders have been settled in this pass
        self._visited: set[int] = set()
        self._store_outputs = loop.store_outputs_method()
        self.in_filler_step = False

    def attach(self, shadows: Shadows) -> None:
        loop = self._loop.raw
        shadows.around(loop, names.SET_UP_LOADERS, self._set_up_loaders)
        shadows.around(loop, names.OPEN_LOADERS, self._open_loaders)
        shadows.around(loop, names.START_PASS, self._start_pass)
        shadows.around(loop, names.STEP, self._step)
        # Lightning ends only the loaders that gave this rank a batch, so we end them all ourselves.
        shadows.around(loop, names.STORE_OUTPUTS, _skip)
        shadows.before(loop, names.END_PASS, self._finish_all_loaders)

    def settle(self, moment: str) -> None:
        if self._absent:
            refuse_synced_values(self._trainer, self._absent)
        else:
            settle(self._trainer, moment)

    def _set_up_loaders(self, method: Callable[[], None]) -> None:
        before = self._loop.limits
        with names.empty_loaders_allowed(self._trainer, self._drop_padding):
            method()
        if self._loop.limits is before:
            return
        # Lightning has just met every rank in a barrier, so every rank is here.
        told = share(channel_for(None), "Lightning's evaluation loaders", self._describe_loaders)
        limits = {rank: own for rank, (own, _) in told.items()}
        if len(set(map(len, limits.values()))) > 1:
            facts = by_rank((rank, f"{len(own)} loaders") for rank, own in limits.items())
            raise MismatchError(f"The ranks' evaluation loaders differ:\n{facts}\nGive each rank as many.")
        if self._uses_lockstep():
            self._loop.limits = [max(column) for column in zip(*limits.values())]
            columns = zip(*(lengths for _, lengths in told.values()))
            self._lengths = [None if None in column else max(column) for column in columns]
            self._absent, self._may_be_empty = [], False
        else:
            self._absent = [rank for rank, own in limits.items() if not sum(own)]
            self._may_be_empty = any(None in lengths or 0 in lengths for _, lengths in told.values())

    def _describe_loaders(self) -> tuple[list[float], list[int | None]]:
        return list(self._loop.limits), [count_batches(loader) for loader in self._loop.loaders]

    def _uses_lockstep(self) -> bool:
        return self._drop_padding and self._loop.reads_one_batch_at_a_time()

    def _open_loaders(self, method: Callable[[], None]) -> None:
        self._finished, self._visited, self._in_lockstep = 0, set(), []
        if not self._uses_lockstep():
            self._warn_of_padding()
            method()
            return
        for loader, length, limit in zip(self._loop.loaders, self._lengths, self._loop.raw.max_batches):
            steps = Lockstep(loader, None, length, None if math.isinf(limit) else int(limit))
            self._in_lockstep.append(LoaderInLockstep(steps))
        with self._loop.loaders_replaced(self._in_lockstep):
            method()

    def _warn_of_padding(self) -> None:
        if self._trainer.sanity_checking or not self._trainer.is_global_zero or "padding" in self._warned:
            return
        loaders = zip(self._loop.loaders, self._loop.limits)
        # The padding is in the last batch, which a limit may cut off.
        repeats = sum(count_padding(loader) for loader, limit in loaders if limit == count_batches(loader))
        if not repeats:
            return
        self._warned.add("padding")
        remedy = "Pass MetricSyncCallback(drop_padding=True)."
        if self._drop_padding:
            remedy = (
                "drop_padding=True cannot help a step that takes dataloader_iter, or a CombinedLoader that "
                "is not sequential. Give the loaders a metricsync.ShardSampler."
            )
        warnings.warn(
            f"DistributedSampler evens out the ranks' shards with repeated samples, here {repeats}, and the "
            f"evaluation counts them. {remedy}",
            stacklevel=2,
        )

    def _start_pass(self, method: Callable[[], None]) -> None:
        method()
        if self._may_be_empty and not self._absent:
            # DDP would do this in the first step, while a rank with no batch waits to settle the loader.
            names.broadcast_buffers_now(self._trainer)

    def _step(self, method: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any) -> None:
        self._finish_loaders_before(loader)
        self._visited.add(loader)
        if not (self._in_lockstep and index in self._in_lockstep[loader].fillers):
            method(batch, index, loader, *rest)
            return
        self.in_filler_step = True
        try:
            with uncounted(self._trainer):
                method(batch, index, loader, *rest)
        finally:
            self.in_filler_step = False

    def _finish_all_loaders(self) -> None:
        self._finish_loaders_before(self._loop.count_passes())

    def _finish_loaders_before(self, stop: int) -> None:
        """Settle each loader's values and store them, in order, whether or not it gave this rank a batch."""
        for loader in range(self._finished, stop):
            self._finished, results = loader + 1, names.Results(self._trainer)
            results.dataloader = loader if self._loop.count_passes() > 1 else None
            bind_new_metrics(self._trainer)
            if not self._trainer.sanity_checking:  # then Lightning computes nothing here
                self.settle("at the end of an evaluation dataloader")
            if loader == 0 or loader in self._visited or results.has_values():
                self._store_outputs()


def _skip(method: Callable[[], None]) -> None:
    pass
