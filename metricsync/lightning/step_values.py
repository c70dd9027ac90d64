"""Values logged in a step with `sync_dist=True`: held back, and settled by key in one exchange.

A step passes a few points, numbered in order: the step method's return, the start of each callback's hook
for the batch's end, and the step's end. A rank stops at a point if it holds values, so a run that logs none
never meets. Once any rank has stopped at a point, every rank stops there in later steps, with values or not.

Ranks may yet arrive from different positions, as when one of them reads its values straight after logging
them. The earliest then goes on with its result, and the others meet again until it has caught up.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks
from torchmetrics import Metric

from metricsync.adapter import is_uncounted
from metricsync.comm import channel_for
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import LogOptions, Results, Trainer
from metricsync.compat.python_names import Patches, replaced
from metricsync.lightning.discovery import data_parallel_group
from metricsync.lightning.epoch_values import absence_error, merge, require_same_kind
from metricsync.matching import share
from metricsync.wire import record

_STEP_END = math.inf  # the last point of a step
_AFTER_THE_LAST_STEP = math.inf


@record
class StepArrival(NamedTuple):
    """What a rank brings to an exchange."""

    step: float
    point: float  # halfway between two points for a rank that has come to read
    values: dict[str, float]  # all that it has logged in this step
    weights: dict[str, float]
    new_keys: dict[str, LogOptions]  # those that no rank has told of before


class StepValues:
    """The step values of one of Lightning's loops. `name` is 'train', 'validation' or 'test'."""

    def __init__(self, trainer: Trainer, loop: object, name: str) -> None:
        self._trainer, self._results, self._name = trainer, Results(trainer, loop), name
        self._step, self._point = 0, -1.0  # the latest point that this rank has passed
        self._common = _GroupValues(self._results, name, None, data_parallel_group(trainer))
        self._by_group = {None: self._common}  # by `sync_dist_group`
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
    def unusual_step(self, is_short: bool, counts_locally: Callable[[], bool]) -> Iterator[None]:
        """For a filler or a short step. `counts_locally` says whether values that are not synced count."""
        with replaced(self, _is_short_step=is_short, _counts_locally=counts_locally):
            yield

    def finish(self) -> None:
        """Every rank calls this after a loader's last step, and serves those that have steps left."""
        for values in self._in_order():
            if not self.absent and (values is self._common or values.stops):
                values.settle(_AFTER_THE_LAST_STEP, _STEP_END)
            values.clear()
        self._step, self._point = 0, -1

    def _log(self, log: Callable[..., None], /, *args: Any, **options: Any) -> None:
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
            raise absence_error(self.absent, self._results.options(key))
        if group not in self._by_group:
            self._by_group[group] = _GroupValues(self._results, self._name, group, group)
        return self._by_group[group]

    def _in_order(self) -> list[_GroupValues]:
        """Groups in one order on all ranks, or two ranks could each wait for the other on a different one."""
        return sorted(self._by_group.values(), key=lambda values: values.ranks)

    def _start_hook(self, callback_key: str | None) -> None:
        if callback_key is not None:
            self._reach(max(self._point, 0) + 1)

    def _reach(self, point: float) -> None:
        self._point = point
        for values in self._in_order():
            if values.is_pending or point in values.stops:
                values.settle(self._step, point)

    def _end_step(self) -> None:
        if Results(self._trainer).raw is self._results.raw:  # the loops have one logger connector
            self._reach(_STEP_END)
            self._step, self._point = self._step + 1, -1
            if not self._is_short_step:  # its values stand in for those of the filler that follows
                for values in self._by_group.values():
                    values.clear()

    def _read(self, read: Callable[[bool], object], on_step: bool) -> object:
        for values in self._in_order():
            if values.is_pending:
                values.settle(self._step, self._point + 0.5)
        return read(on_step)


class _GroupValues:
    """The values that are synced on one process group."""

    def __init__(
        self, results: Results, loop: str, sync_dist_group: ProcessGroup | None, group: ProcessGroup | None
    ) -> None:
        self._results, self._sync_dist_group, self._group = results, sync_dist_group, group
        self._label = f"the values logged with sync_dist=True in a {loop} step"
        self._options: dict[str, LogOptions] = {}
        self.ranks = get_process_group_ranks(sync_dist_group) if sync_dist_group else []
        self.stops: set[float] = set()  # the points at which every rank stops
        self.logged: dict[str, tuple[Tensor, int]] = {}  # this step's values, with their batch sizes
        self.is_pending = False

    def clear(self) -> None:
        self.logged, self.is_pending = {}, False

    def settle(self, step: float, point: float) -> None:
        self.is_pending = False
        while True:
            told = share(channel_for(self._group), self._label, lambda: self._arrival(step, point))
            positions = {(arrival.step, arrival.point) for arrival in told.values()}
            self._learn_keys(told)
            self._learn_stops(positions)
            self._set_values([arrival for arrival in told.values() if arrival.step == min(positions)[0]])
            if min(positions) == (step, point):
                return

    def _arrival(self, step: float, point: float) -> StepArrival:
        tensors = [tensor.detach() for tensor, _ in self.logged.values()]
        # One copy from the accelerator for all the keys.
        numbers = torch.stack([one.to(tensors[0].device) for one in tensors]).tolist() if tensors else []
        weights = {key: float(size) for key, (_, size) in self.logged.items()}  # it may be a tensor
        new_keys = {key: self._results.options(key) for key in self.logged if key not in self._options}
        return StepArrival(step, point, dict(zip(self.logged, numbers)), weights, new_keys)

    def _learn_keys(self, told: dict[int, StepArrival]) -> None:
        for key in sorted({key for arrival in told.values() for key in arrival.new_keys}):
            options = {rank: one.new_keys[key] for rank, one in told.items() if key in one.new_keys}
            require_same_kind(options)
            self._options[key] = next(iter(options.values()))

    def _learn_stops(self, positions: set[tuple[float, float]]) -> None:
        points = {point for step, point in positions if step != _AFTER_THE_LAST_STEP}
        self.stops |= {point if point == _STEP_END else math.ceil(point) for point in points}
        if len(points) > 1 or not points <= self.stops:
            self.stops.add(_STEP_END)  # the one point that a rank with fewer callbacks is sure to reach

    def _set_values(self, arrivals: list[StepArrival]) -> None:
        for key in sorted({key for arrival in arrivals for key in arrival.values}):
            holders, options = [one for one in arrivals if key in one.values], self._options[key]
            value = merge(
                options, [one.values[key] for one in holders], [one.weights[key] for one in holders]
            )
            self._results.set_step_value(key, options, value, self._sync_dist_group)
