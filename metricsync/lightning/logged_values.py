"""Syncs the values given to `self.log` by key. Afterwards every rank has every key, and reads it on its own.

An epoch's values are synced by `sync_epoch_values`, which every rank calls at the same moments.

A step's values, if logged with `sync_dist=True`, are held back and synced in one exchange. That can happen at
a few points of a step, which are numbered in order:

    0           The step method has returned.
    1, 2, ...   The next callback's `on_*_batch_end` is about to run.
    infinity    The step ends.

A rank syncs at a point if it holds unsynced values, so a run that logs none never syncs. Once any rank has
synced at a point, every rank syncs there in later steps, whether or not it has values.

Ranks may still enter an exchange from different points, as when one of them reads its values straight after
logging them. The rank at the earliest point then continues with its result, and the others repeat the
exchange until it has caught up.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchmetrics import Metric

from metricsync.adapter import fetch_by_key, is_uncounted, metrics_computed_with, prefetch
from metricsync.comm import Channel, channel_for, group_sort_key
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import LogOptions, Results, Trainer, data_parallel_group
from metricsync.compat.python_names import Patches, replaced
from metricsync.errors import MismatchError, StateError, by_rank, name_ranks
from metricsync.keyed import ErrorBars, Estimate
from metricsync.matching import share
from metricsync.state import reduction_for
from metricsync.tensors import CPU
from metricsync.wire import record

record(LogOptions)


@record
class LoggedValues(NamedTuple):
    """What one rank has logged for a step or an epoch. A Metric's states have an exchange of their own."""

    options: dict[str, LogOptions]  # in a step, only those of the keys that no rank has sent before
    numbers: dict[str, tuple[float, float]]  # of each tensor: its value, and its weight in a mean


def _merge(values_by_rank: Mapping[int, LoggedValues], options: Mapping[str, LogOptions]) -> dict[str, float]:
    """One value for each key, from the ranks that have it. A mean is weighted, as on one process."""
    merged = {}
    for key in sorted({key for own in values_by_rank.values() for key in own.numbers} & options.keys()):
        rule = options[key].reduce_fx
        pairs = [own.numbers[key] for own in values_by_rank.values() if key in own.numbers]
        # The mean of no samples may be NaN, and must not spoil the others.
        pairs = [(value, weight) for value, weight in pairs if weight or rule != "mean"]
        values = torch.tensor([value for value, _ in pairs], dtype=torch.float64, device=CPU).unbind()
        weights = [weight for _, weight in pairs]
        merged[key] = float(reduction_for(rule).combine(values, weights)) if pairs else math.nan  # type: ignore[arg-type]
    return merged


def _agree_on_options(values_by_rank: Mapping[int, LoggedValues]) -> dict[str, LogOptions]:
    """Each key's options. Refuses a key under which the ranks have logged different kinds of things."""
    agreed = {}
    for key in sorted({key for own in values_by_rank.values() for key in own.options}):
        options = {rank: own.options[key] for rank, own in values_by_rank.items() if key in own.options}
        agreed[key] = next(iter(options.values()))
        kinds = {
            rank: f"a {own.reduce_fx} of tensors" if own.is_tensor else f"the metric {own.metric_attribute!r}"
            for rank, own in options.items()
        }
        if len(set(kinds.values())) > 1:
            raise MismatchError(
                f"The ranks logged different things as {agreed[key].name!r}:\n"
                f"{by_rank(kinds.items())}\nPass self.log the same arguments on every rank."
            )
    return agreed


def sync_epoch_values(trainer: Trainer, moment: str) -> None:
    """Sync the values logged for the epoch. Every rank must call this at the same moments, even with none."""
    channel, results = channel_for(data_parallel_group(trainer)), Results(trainer)
    label = f"Lightning's logged values {moment}"
    if results.dataloader is not None:
        label += f" (dataloader {results.dataloader})"
    groups = results.synced_for_the_epoch()
    keys = [key for key, group in groups.items() if group is None]
    changed = share(channel, label, lambda: list(filter(results.is_pending, keys)))
    if pending := {key for own in changed.values() for key in own}:
        _sync_keys(channel, label, results, [key for key in keys if key in pending])
    for key in sorted(key for key, group in groups.items() if group is not None and results.is_pending(key)):
        _sync_keys(channel_for(groups[key]), f"{label}: {key}", results, [key])


def refuse_synced_values(trainer: Trainer, absent: list[int]) -> None:
    """Raise if a logged value needs the `absent` ranks, on which Lightning has skipped the loop."""
    results, common_groups = Results(trainer), (None, data_parallel_group(trainer))
    for key, group in results.synced_for_the_epoch().items():
        options = results.options(key)
        needs_all = group is None and options.sync_dist
        if not options.is_tensor:
            members = metrics_computed_with(results.metric(key, options))
            needs_all = any(
                bound.would_sync() and bound.metric.process_group in common_groups for bound in members
            )
        if needs_all:
            raise _skipped_ranks_error(absent, options)


def _skipped_ranks_error(absent: list[int], options: LogOptions) -> StateError:
    return StateError(
        f"{options.name!r} is synced across all ranks, but Lightning skips the evaluation on "
        f"{name_ranks(absent)}, whose loaders are empty. Give every rank a batch, or log a value that is not "
        "synced. With drop_padding=True, and one loader read at a time, such a rank takes fillers."
    )


def _sync_keys(channel: Channel | None, label: str, results: Results, keys: list[str]) -> None:
    def describe() -> LoggedValues:
        options = {key: results.options(key) for key in keys}
        return LoggedValues(
            options, {key: results.epoch_value(key) for key in keys if options[key].is_tensor}
        )

    values_by_rank = share(channel, label, describe)
    options = _agree_on_options(values_by_rank)
    some_rank_lacks_a_key = any(len(own.options) < len(options) for own in values_by_rank.values())
    with channel.confirming(lambda: label) if channel and some_rank_lacks_a_key else contextlib.nullcontext():
        metrics = {key: _metric(results, key, own) for key, own in options.items() if not own.is_tensor}
    members = {
        bound: name for key in metrics for bound, name in metrics_computed_with(metrics[key], key).items()
    }
    merged = _merge(values_by_rank, options)
    with prefetch(members, fetch_with=fetch_by_key):
        for key in options:
            results.set_epoch_value(
                key,
                options[key],
                metrics[key] if key in metrics else merged[key],
                functools.partial(_compute, results.trainer),
            )


def _compute(trainer: Trainer, metric: Metric) -> object:
    """A trial of a batch or two may have too few ids for an error bar, which must not end the run."""
    try:
        return metric.compute()
    except ValueError:
        if isinstance(metric, ErrorBars) and (trainer.sanity_checking or trainer.fast_dev_run):
            return torch.tensor(math.nan, device=metric.device)
        raise


def _split_estimate(on_step: bool, value: object) -> dict[str, object]:
    """What to log for an ErrorBars, by the suffix for its name. One step's value has no standard error."""
    if not isinstance(value, Estimate):
        return {"": value}
    return {"": value.value} if on_step else {"": value.value, "_stderr": value.stderr}


def _metric(results: Results, key: str, options: LogOptions) -> Metric:
    try:
        return results.metric(key, options)
    except AttributeError:
        raise StateError(
            f"has no metric {options.metric_attribute!r}, which another rank logged as {options.name!r}. "
            "Create it on every rank, in __init__ or setup."
        ) from None


_STEP_END = math.inf  # the last point of a step
_AFTER_THE_LAST_STEP = math.inf


@record
class StepReport(NamedTuple):
    """What a rank sends in an exchange of step values."""

    step: float
    point: float  # halfway between two points if the rank syncs because its values are being read
    logged: LoggedValues  # all that it has logged in this step


class StepValues:
    """The step values of one of Lightning's loops. `name` is 'train', 'validation' or 'test'."""

    def __init__(self, trainer: Trainer, loop: object, name: str) -> None:
        self._trainer, self._results, self._name = trainer, Results(trainer, loop), name
        self._step, self._point = 0, -1.0  # the latest point that this rank has passed
        self._common = _GroupValues(self._results, name, None, data_parallel_group(trainer))
        self._by_group: dict[ProcessGroup | None, _GroupValues] = {None: self._common}  # by sync_dist_group
        self.absent: list[int] = []  # ranks on which Lightning skips the loop, so that they will not come
        self._is_short_step = False
        self._counts_locally: Callable[[], bool] = lambda: True

    def attach(self, patches: Patches) -> None:
        trainer, results = self._trainer, self._results.raw
        patches.around(results, names.LOG, torch.compiler.disable(self._log))
        patches.around(results, names.ADD_VALUE, self._add_value)
        patches.around(results, names.READ_VALUES, torch.compiler.disable(self._read))
        step_method = "training_step" if self._name == "train" else f"{self._name}_step"
        patches.after(trainer.strategy, step_method, self._reach, 0)
        names.watch_hooks(trainer, patches, f"on_{self._name}_batch_end", before=self._start_hook)
        patches.before(names.logger_connector(trainer), names.BATCH_END, self._end_step)

    @contextlib.contextmanager
    def filler_or_short_step(self, is_short: bool, counts_locally: Callable[[], bool]) -> Iterator[None]:
        """For a filler or a short step. `counts_locally` says whether values that are not synced count."""
        with replaced(self, _is_short_step=is_short, _counts_locally=counts_locally):
            yield

    def finish(self) -> None:
        """Every rank calls this after a loader's last step, and joins the syncs of those with steps left."""
        for values in self._in_order():
            if not self.absent and (values is self._common or values.sync_points):
                values.sync(_AFTER_THE_LAST_STEP, _STEP_END)
            values.clear()
        self._step, self._point = 0, -1

    def _log(self, log: Callable[..., None], /, *args: object, **options: object) -> None:
        if not options.get("on_epoch", True) and options.get("batch_size") is None:
            options["batch_size"] = 1  # or it would be whatever Lightning has inferred for some other key
        log(*args, **options)

    def _add_value(self, add_value: Callable[..., None], key: str, value: Tensor | Metric, size: int) -> None:
        results = self._results
        if isinstance(value, Metric):
            add_value(key, value, size)
            return
        is_synced = results.is_synced_tensor(key)
        if is_synced or results.is_synced_unasked(key):
            is_left_out = is_uncounted()
        else:  # a rank with nothing but fillers keeps the first, or a monitor would miss its key
            is_left_out = not self._counts_locally() and (self._is_short_step or results.has_data(key))
        if is_left_out and not results.has_data(key):
            results.hide(key)
        if is_synced and results.is_logged_on_step(key):
            values = self._values_for(key)
            values.is_pending = True
            if not is_left_out:
                own = results.add_unsynced(add_value, key, value, size)
                values.logged[key] = own, size
        elif not is_left_out:
            add_value(key, value, size)

    def _values_for(self, key: str) -> _GroupValues:
        group = self._results.group(key)
        if group is None and self.absent:
            raise _skipped_ranks_error(self.absent, self._results.options(key))
        if group not in self._by_group:
            self._by_group[group] = _GroupValues(self._results, self._name, group, group)
        return self._by_group[group]

    def _in_order(self) -> list[_GroupValues]:
        return sorted(self._by_group.values(), key=lambda values: values.sort_key)

    def _start_hook(self, callback_key: str | None) -> None:
        if callback_key is not None:
            self._reach(max(self._point, 0) + 1)

    def _reach(self, point: float) -> None:
        self._point = point
        for values in self._in_order():
            if values.is_pending or point in values.sync_points:
                values.sync(self._step, point)

    def _end_step(self) -> None:
        if Results(self._trainer).raw is self._results.raw:  # the loops have one logger connector
            self._reach(_STEP_END)
            self._step, self._point = self._step + 1, -1
            if not self._is_short_step:  # a short step's values are kept for the filler that follows
                for values in self._by_group.values():
                    values.clear()

    def _read(self, read: Callable[[bool], object], on_step: bool) -> object:
        for values in self._in_order():
            if values.is_pending:
                values.sync(self._step, self._point + 0.5)
        compute, split = (
            functools.partial(_compute, self._trainer),
            functools.partial(_split_estimate, on_step),
        )
        with self._results.split_values(ErrorBars, on_step, compute, split):
            return read(on_step)


class _GroupValues:
    """The values that are synced on one process group."""

    def __init__(
        self, results: Results, loop: str, sync_dist_group: ProcessGroup | None, group: ProcessGroup | None
    ) -> None:
        self._results, self._sync_dist_group, self._group = results, sync_dist_group, group
        self._label = f"the values logged with sync_dist=True in a {loop} step"
        self._options: dict[str, LogOptions] = {}
        self.sort_key = group_sort_key(sync_dist_group)
        self.sync_points: set[float] = set()  # the points at which every rank syncs
        self.logged: dict[str, tuple[Tensor, int]] = {}  # this step's values, with their batch sizes
        self.is_pending = False

    def clear(self) -> None:
        self.logged, self.is_pending = {}, False

    def sync(self, step: float, point: float) -> None:
        self.is_pending = False
        while True:
            gathered = share(channel_for(self._group), self._label, lambda: self._report(step, point))
            positions = {(report.step, report.point) for report in gathered.values()}
            self._options |= _agree_on_options({rank: own.logged for rank, own in gathered.items()})
            self._learn_sync_points(positions)
            earliest = {rank: own.logged for rank, own in gathered.items() if own.step == min(positions)[0]}
            for key, value in _merge(earliest, self._options).items():
                self._results.set_step_value(key, self._options[key], value, self._sync_dist_group)
            if min(positions) == (step, point):
                return

    def _report(self, step: float, point: float) -> StepReport:
        tensors = [tensor.detach() for tensor, _ in self.logged.values()]
        # One copy from the accelerator for all the keys.
        numbers = (
            torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else []
        )
        weights = [float(size) for _, size in self.logged.values()]  # a size may be a tensor
        new_keys = {key: self._results.options(key) for key in self.logged if key not in self._options}
        return StepReport(step, point, LoggedValues(new_keys, dict(zip(self.logged, zip(numbers, weights)))))

    def _learn_sync_points(self, positions: set[tuple[float, float]]) -> None:
        points = {point for step, point in positions if step != _AFTER_THE_LAST_STEP}
        self.sync_points |= {point if point == _STEP_END else math.ceil(point) for point in points}
        if len(points) > 1 or not points <= self.sync_points:
            self.sync_points.add(_STEP_END)  # the one point that a rank with fewer callbacks is sure to reach
