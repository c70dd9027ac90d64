"""Keeps the ranks together through Lightning's validation or test loop, however unequal their loaders are.

Synced metrics and logged values count each sample once. Everything else in the module and its callbacks ends
as it would without us, because every rank runs Lightning's own batches, and any other step is undone.

    The step                                  It counts                    Afterwards
    Lightning's own                           Unless it holds padding      It is kept
    The same batch without its padding        On a rank that has padding   It is undone
    A filler on a rank that is out of data    Never                        It is undone, or was skipped
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torchmetrics import Metric

from metricsync.adapter import bound_of, uncounted
from metricsync.comm import channel_for, communication_count
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import Trainer, containers_of, data_parallel_group
from metricsync.compat.python_names import Patches
from metricsync.compat.torchmetrics_names import updates_undone
from metricsync.data import Epoch, Step, count_padding, is_stream, length_of, random_states_kept
from metricsync.errors import MismatchError, StateError, by_rank
from metricsync.lightning.logged_values import StepValues, refuse_synced_values, sync_epoch_values
from metricsync.lightning.rollback import PaddedBatch, SavedAttributes, local_metrics
from metricsync.matching import share
from metricsync.search import find_metrics
from metricsync.wire import record


@record
class LoaderLength(NamedTuple):
    """One loader on one rank."""

    batches: float  # how many Lightning means to take, or infinity if it cannot tell
    is_stream: bool  # its length, if it has one, is only an estimate


class EvaluationSync:
    """Patches the methods of one evaluation loop, for one run of the Trainer on several ranks."""

    def __init__(
        self, trainer: Trainer, stage: str, drop_padding: bool, bind_metrics: Callable[[Trainer], None]
    ) -> None:
        self._trainer, self._drop_padding, self._bind_metrics = trainer, drop_padding, bind_metrics
        self._loop, self._group = names.EvaluationLoop(trainer, stage), data_parallel_group(trainer)
        self._step_values = StepValues(trainer, self._loop.raw, self._loop.name)
        self._store_outputs: Callable[[], None] = getattr(self._loop.raw, names.STORE_OUTPUTS)
        self._longest: list[float] = []  # each loader's batches, on the rank that has most
        self._absent: list[int] = []  # ranks with no batch at all, on which Lightning skips the loop
        self._has_warned = False
        self.user_skips_fillers = False  # the program reads `in_filler_step`, so its state is not restored
        # These are about the running pass.
        self._next, self._index, self._is_last_step = Step(None), 0, False  # of the latest batch
        self._has_communicated = False  # in a step of the running loader
        self._snapshot: SavedAttributes | None = None  # of the state after the last of Lightning's own steps
        self._padded_batch: PaddedBatch | None = None
        self._finished = 0  # how many loaders' values have been synced and stored
        self._visited: set[int] = set()

    def attach(self, patches: Patches) -> None:
        loop = self._loop.raw
        self._step_values.attach(patches)
        patches.around(loop, names.SET_UP_LOADERS, self._set_up_loaders)
        patches.around(loop, names.OPEN_LOADERS, self._open_loaders)
        patches.after(loop, names.START_PASS, self._start_pass)
        patches.around(loop, names.STEP, self._step)
        # Lightning ends only the loaders that gave this rank a batch, so we end them all ourselves.
        patches.replace(loop, names.STORE_OUTPUTS, lambda: None)
        patches.before(loop, names.END_PASS, self._finish_all_loaders)

    def sync_epoch_values(self, moment: str) -> None:
        if self._absent:
            refuse_synced_values(self._trainer, self._absent)
        else:
            sync_epoch_values(self._trainer, moment)

    def _set_up_loaders(self, method: Callable[[], None]) -> None:
        before = self._loop.limits
        with Patches() as patches:
            if self._drop_padding:
                patches.replace(self._trainer.lightning_module, names.ALLOW_EMPTY_LOADERS, True)
            method()
        if self._loop.limits is before:
            return
        # Lightning has just run a barrier, so every rank reaches this point.
        gathered = share(channel_for(self._group), "Lightning's evaluation loaders", self._describe_loaders)
        if len(set(map(len, gathered.values()))) > 1:
            facts = by_rank((rank, f"{len(own)} loaders") for rank, own in gathered.items())
            raise MismatchError(f"The ranks' evaluation loaders differ:\n{facts}\nGive each rank as many.")
        by_loader = list(zip(*gathered.values()))
        self._longest = [max(length.batches for length in lengths) for lengths in by_loader]
        if self._uses_lockstep():
            # Lightning must not skip an empty shard, or a stream that only claims to be empty.
            self._loop.limits = [
                own or longest or (math.inf if any(length.is_stream for length in lengths) else 0)
                for own, longest, lengths in zip(self._loop.limits, self._longest, by_loader)
            ]
            self._absent = []
        else:
            self._check_padding()
            self._absent = [
                rank for rank, own in gathered.items() if not any(length.batches for length in own)
            ]
        self._step_values.absent = self._absent

    def _describe_loaders(self) -> list[LoaderLength]:
        return [
            LoaderLength(limit, is_stream(loader) or length_of(loader) is None)
            for loader, limit in zip(self._loop.loaders, self._loop.limits)
        ]

    def _uses_lockstep(self) -> bool:
        return self._drop_padding and self._loop.mode == "sequential" and not self._loop.takes_iterator()

    def _check_padding(self) -> None:
        """Refuse, or warn of, the padding in a loop that reads its loaders unchanged.

        Padding comes at a loader's end, so it does not count if a limit stops the loop earlier.
        """
        limits, mode = self._longest, self._loop.mode
        if mode != "sequential":
            limits = [(min if mode == "min_size" else max)(limits)] * len(limits)
        repeats = sum(
            count_padding(loader, self._group, _finite(limit))
            for loader, limit in zip(self._loop.loaders, limits)
        )
        fact = f"The sampler evens out the ranks' shards with repeated samples, here {repeats}"
        if repeats and self._drop_padding:
            cause = "a step that takes dataloader_iter" if mode == "sequential" else f"the mode {mode!r}"
            raise StateError(
                f"{fact}, and with {cause} they cannot be left out. Give the loaders a "
                "metricsync.ShardSampler, read them one batch at a time, or pass drop_padding=False to count "
                "the repeats."
            )
        if repeats and self._trainer.is_global_zero and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{fact}, and the evaluation counts them. Remove drop_padding=False.", stacklevel=2)

    def _open_loaders(self, method: Callable[[], None]) -> None:
        self._finished, self._visited = 0, set()
        self._is_last_step = False
        if not self._uses_lockstep():
            method()
            return
        loaders = [
            _LoaderProxy(loader, self._read(number, loader, self._limit(self._longest[number])))
            for number, loader in enumerate(self._loop.loaders)
        ]
        # Each loader ends by itself. The limits are then left for the progress bar and the user to read.
        with self._loop.reading(loaders) as patches:
            patches.replace(self._loop.raw, names.LIMITS, [math.inf] * len(loaders))
            patches.replace(self._trainer, "num_sanity_val_steps", math.inf)
            method()

    def _read(self, number: int, loader: Iterable[object], limit: int | None) -> Iterator[object]:
        try:
            epoch = Epoch(loader, self._group, limit, whole_batches=True)
            self._index, self._has_communicated, self._snapshot = 0, False, None
            for taken, step in enumerate(epoch, start=1):
                # A filler is needed only if the module's steps communicate, which the first one shows. A
                # short step is never skipped, because a module may communicate in its last batch alone.
                if step.is_past_the_end and taken > 1 and not self._has_communicated:
                    continue
                self._next = step._replace(batch=None)
                self._is_last_step = taken == epoch.length and number + 1 == len(self._longest)
                yield step.batch
                self._index += not step.is_short
            self._snapshot = None
        except MismatchError as error:
            remedy = "To read the loader as it is, pass MetricSyncCallback(drop_padding=False)."
            raise MismatchError(f"{error} {remedy}") from None

    def _limit(self, longest: float) -> int | None:
        """How many of a loader's batches the user has asked for. A stream's own length sets no limit."""
        trainer = self._trainer
        asked = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        if isinstance(asked, float):  # a fraction
            asked = math.inf if asked == 1 else longest
        return _finite(min(asked, trainer.num_sanity_val_steps) if trainer.sanity_checking else asked)

    def _start_pass(self) -> None:
        if not self._absent:
            # DDP would do this in the first step. A rank with no batch does not take that step, and on the
            # others the broadcast would make it look as if the module's steps communicate.
            names.broadcast_buffers_now(self._trainer)

    def _step(
        self, method: Callable[..., None], batch: object, index: int, loader: int, *rest: object
    ) -> None:
        self._finish_loaders_before(loader)
        self._visited.add(loader)
        if self._is_last_step:
            self._loop.mark_last_step()
        if not self._uses_lockstep():
            method(batch, index, loader, *rest)
            return
        step, before = self._next, communication_count()
        is_extra = step.is_short or step.is_past_the_end
        if step.real and not is_extra and self._padded_batch is None:
            method(batch, self._index, loader, *rest)
        else:
            with self._counting_once(step, is_extra):
                method(batch, self._index, loader, *rest)
        self._has_communicated |= communication_count() != before

    @contextlib.contextmanager
    def _counting_once(self, step: Step, is_extra: bool) -> Iterator[None]:
        """Wraps a filler, and each step of a padded batch, so that every sample counts exactly once.

        `is_extra` says that Lightning would not have taken this step, so its side effects are undone.
        """
        trainer, containers = self._trainer, containers_of(self._trainer)
        found = find_metrics(containers)
        local = local_metrics(found)
        local_states = SavedAttributes(() if step.real else local)
        if is_extra and self._snapshot is None and not self.user_skips_fillers:
            self._snapshot = SavedAttributes(
                [trainer.lightning_module, *names.user_callbacks(trainer), *local]
            )
        if step.is_short and self._padded_batch is None:
            self._padded_batch = PaddedBatch()
        padded = self._padded_batch

        def counts_locally() -> bool:
            return step.real if self.user_skips_fillers else not is_extra

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._step_values.filler_or_short_step(step.is_short, counts_locally))
            if is_extra:
                stack.enter_context(self._loop.step_not_recorded())
                stack.enter_context(_random_states_kept(trainer.strategy.root_device))
            if not step.real:
                metrics = (module for _, module, _ in found if isinstance(module, Metric))
                # These have a `dist_sync_fn` of their own, so `uncounted` does not reach them.
                unbound = [metric for metric in metrics if metric.sync_on_compute and not bound_of(metric)]
                stack.enter_context(updates_undone(unbound))
                stack.enter_context(uncounted(count_local=True))
            if padded:
                stack.enter_context(padded.step(step.is_short, local))
            yield
        if padded and step.is_short and step.real:
            padded.note_counted(find_metrics(containers))
        elif padded and not step.is_short:
            padded.transfer_states(find_metrics(containers))
            self._padded_batch = None
        if self.user_skips_fillers:
            local_states.restore()
        elif is_extra and self._snapshot:
            self._snapshot.restore()
        if not is_extra:
            self._snapshot = None

    def _finish_all_loaders(self) -> None:
        self._loop.mark_last_step()  # a stream's is known only now
        self._finish_loaders_before(self._loop.count_passes())

    def _finish_loaders_before(self, stop: int) -> None:
        """Sync each loader's values and store them, in order, whether or not it gave this rank a batch."""
        for loader in range(self._finished, stop):
            self._finished, results = loader + 1, names.Results(self._trainer)
            self._step_values.finish()
            results.dataloader = loader if self._loop.count_passes() > 1 else None
            self._bind_metrics(self._trainer)
            if not self._trainer.sanity_checking:  # then Lightning computes nothing here
                self.sync_epoch_values("at the end of an evaluation dataloader")
            if loader == 0 or loader in self._visited or results.has_values():
                self._store_outputs()


class _LoaderProxy:
    """What Lightning reads instead of a loader."""

    def __init__(self, loader: object, batches: Iterator[object]) -> None:
        self._batches = batches
        # Lightning sets the epoch on these.
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __len__(self) -> int:
        """The steps are not known until the loader starts. Without a length, Lightning would read ahead."""
        return 2**40

    def __iter__(self) -> Iterator[object]:
        return self._batches


@contextlib.contextmanager
def _random_states_kept(device: torch.device) -> Iterator[None]:
    on_device = torch.random.fork_rng([device], enabled=device.type == "cuda")
    with random_states_kept(), on_device:
        yield


def _finite(limit: float) -> int | None:
    return None if math.isinf(limit) else int(limit)
