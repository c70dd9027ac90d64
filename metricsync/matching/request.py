"""What goes into an exchange, which is each metric's states as a value, and what comes out of it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.callsite import is_in_trainer_without_callback
from metricsync.comm import Tag, make_tag
from metricsync.errors import name_some
from metricsync.matching.identity import Identity
from metricsync.state import Layout, Replica, holds_no_data
from metricsync.tensors import CPU
from metricsync.wire import record

_Metric_co = TypeVar("_Metric_co", covariant=True)  # whatever the caller knows its metrics by


@record
class Purpose(enum.Enum):
    """Why a rank came to an exchange."""

    TOTAL = "total"  # compute() or sync(): the value of all the updates so far
    STEP = "step"  # forward() with dist_sync_on_step
    GATHER = "gather"  # a gather function, or Lightning's logged values


@record
class History(NamedTuple):
    """What a rank tells the others about the time since the metric's last exchange."""

    holds_old_data: bool = False  # it had data then, and has not been reset
    was_reset: bool = False
    failed: bool = False  # an exchange raised on this rank, and perhaps not on the others
    resets: int = 0
    # An interrupted rank can be one exchange behind. This count shows which rank that is, so that resets are
    # compared from the last exchange that all made. It wraps round, or no manifest could be used twice.
    exchanges_modulo_3: int = 0
    resets_before_exchange: int = 0  # what `resets` was when the latest exchange set it to zero
    call_stack: str = ""  # the frames of the `compute` that asks now, if its value would be cached
    # How often `compute` answered from the cache, by the frames in which that call differs from this one.
    cached_reads: tuple[tuple[str, int], ...] = ()


class Shardable(NamedTuple):
    """What it takes to compute a metric in shards."""

    metric: Metric  # an unbound copy, with the captured states
    description: str  # the class and its options, which must be equal on every rank
    size: int  # of this rank's states, in bytes
    limit: float  # this rank's `shard_above`


class Captured(NamedTuple):
    """One metric's states at one moment, held by reference. The defaults make a capture without states."""

    identity: Identity
    history: History
    layout: Layout = Layout()
    values: Sequence[object] = ()  # in the layout's order
    defaults: Mapping[str, object] = {}
    updates: int = 0
    device: torch.device = CPU  # where a merged state goes if this rank's is an empty list
    attributes: Mapping[str, object] = {}  # those that the layout's quirks name
    is_windowed: bool = False  # Running has filled it
    has_cached_value: bool = False  # that will do, unless another rank has news
    shardable: Shardable | str = "it has no states"  # or the reason why it is not
    dict_key: str = ""  # its key in the dict given to `metricsync.compute`, if any
    generator_state: Tensor | None = None  # the process's, if the class's `compute` draws random numbers
    replica: Replica | None = None  # if a BootStrapper has updated it

    def is_idle(self) -> bool:
        """True if it has had no update, and its states equal their defaults. This may wait for a device."""
        return not self.updates and holds_no_data(zip(self.layout.reductions, self.values), self.defaults)

    def device_of(self, value: object) -> torch.device:
        """Where the merged form of this value belongs."""
        first = value[0] if isinstance(value, list) and value else value
        return first.device if isinstance(first, Tensor) else self.device


@dataclass(frozen=True)
class Request(Generic[_Metric_co]):
    """The metrics that this rank asks for in one call."""

    metrics: Mapping[_Metric_co, Captured]
    purpose: Purpose = Purpose.TOTAL
    dst: int | None = None  # the one member of the group that needs the result
    cached: frozenset[_Metric_co] = frozenset()  # part of the same call, but needed only if a rank asks

    def label(self) -> str:
        names = name_some([captured.identity.label for captured in self.metrics.values()])
        return f"one step of {names}" if self.purpose is Purpose.STEP else names

    def tag(self) -> Tag:
        names = [captured.identity.text + captured.dict_key for captured in self.metrics.values()]
        return make_tag((self.purpose.value, self.dst, *names), self.label, _causes_of_absence)


class Merged(NamedTuple):
    """All ranks' states. They are built only when needed, so that one metric's are in memory at a time."""

    build: Callable[[], dict[str, object]]
    sums: Mapping[str, Tensor] = {}  # large float sums, which the exchange has added up already
    plain_states: tuple[str, ...] = ()  # those that hold Python items, which stock would not gather
    window_updates: Sequence[int] = ()  # under Running, those of each rank that has data
    generator_state: Tensor | None = None  # the first rank's, from which every rank's `compute` draws

    def states(self) -> dict[str, object]:
        return {**self.build(), **self.sums}

    def reusable(self) -> Merged:
        """A `compute` may write to the states that it is given, so each of many needs copies of the sums."""
        build, sums = self.build, self.sums
        return self._replace(build=lambda: build() | {name: sums[name].clone() for name in sums}, sums={})


class Value(NamedTuple):
    """A metric that was computed in shards. `replay` warns, raises or returns as its `compute` would."""

    replay: Callable[[], object]


class Unchanged(NamedTuple):
    """No rank has new data, so the cached value still holds."""


Result = Merged | Value | Unchanged


def _causes_of_absence() -> str:
    causes = [
        "It wants only its own value. Pass sync_on_compute=False.",
        "It had no new data, and answered from its cache. Pass compute_with_cache=False.",
        "It goes round a loop less often. Compute once, before the loop.",
    ]
    if is_in_trainer_without_callback():
        causes.append(
            "Lightning's progress bar reorders its own reductions on rank 0. "
            "Add metricsync.lightning.MetricSyncCallback() to the Trainer's callbacks."
        )
    return "\n".join(causes)
