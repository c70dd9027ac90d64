"""One exchange for many metrics: each is handed its result, and installs it inside its own `compute`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.channel import Channel, channel_for, member_index
from metricsync.exchange import eagerly, fetch
from metricsync.loans import Loan
from metricsync.participant import Participant
from metricsync.plan import Purpose
from metricsync.private import torchmetrics_names as tm
from metricsync.private.torch_names import children

# Their `compute` computes each child as it stands. Any other parent may change a child first.
_PLAIN_WRAPPERS = frozenset({
    "BootStrapper", "ClasswiseWrapper", "CompositionalMetric", "MetricInputTransformer", "MinMaxMetric",
    "MultioutputWrapper", "MultitaskWrapper",
})  # fmt: skip

Slotted = Iterable[tuple[str, Participant]]


def participant_of(module: nn.Module) -> Participant | None:
    found = vars(module).get(tm.WRAP_COMPUTE)
    return found if isinstance(found, Participant) else None


def is_plain_wrapper(metric: Metric) -> bool:
    compute = type(metric).compute
    owner = compute.__qualname__.removesuffix(".compute")
    return compute.__module__.startswith("torchmetrics.") and owner in _PLAIN_WRAPPERS


def computed_with(module: nn.Module, slot: str = "") -> list[tuple[str, Participant]]:
    """The bound metrics that computing the module may sync, in an order that all ranks share."""
    participant, inner = participant_of(module), children(module)
    found = [(slot, participant)] if participant else []
    if inner:
        names = sorted(inner)
        if isinstance(module, MetricCollection):
            module.items(keep_base=True, copy_state=False)  # brings its compute groups up to date
        elif isinstance(module, MetricTracker):
            names = list(inner)[-1:]
        for name in names:
            if inner[name] is not None:
                found += computed_with(inner[name], slot and f"{slot}.{name}")
    return found


def can_prefetch(participant: Participant) -> bool:
    return not participant.nesting and participant.will_ask


@contextlib.contextmanager
def prefetch(
    slotted: Slotted, dst: int | None = None, keep_cache: bool = False, agreed: bool = False
) -> Iterator[None]:
    """One exchange for each process group. Members that cannot take part sync on their own, as ever."""
    served: list[Participant] = []
    try:
        eagerly(_hand_out, served, slotted, dst, keep_cache, agreed)
        yield
    finally:
        for member in served:
            member.prefetched = None


def _hand_out(
    served: list[Participant], slotted: Slotted, dst: int | None, keep_cache: bool, agreed: bool
) -> None:
    batches: dict[Channel, dict[Participant, str]] = {}
    for slot, member in slotted:
        if not can_prefetch(member) or (keep_cache and tm.has_cached_value(member.metric)):
            continue
        if member.prefetched and member.is_as_in(member.prefetched.snapshot):
            continue
        if channel := channel_for(member.metric.process_group):
            batches.setdefault(channel, {}).setdefault(member, slot)
    # Groups in one order on all ranks, or two ranks could each wait for the other on a different one.
    for channel in sorted(batches, key=lambda channel: channel.link.ranks):
        members, slots = list(batches[channel]), list(batches[channel].values())
        results = fetch(channel, members, Purpose.TOTAL, slots, member_index(channel, dst), agreed)
        served += members
        for member, result in zip(members, results):
            member.prefetched = Loan(result, member.snapshot())
            if not keep_cache:
                tm.drop_cached_value(member.metric)


def compute_together(container: nn.Module, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with prefetch(computed_with(container), keep_cache=True):
        return compute(*args, **kwargs)


def compute_collection(collection: MetricCollection, *args: Any, **kwargs: Any) -> Any:
    """A wrapped collection's `compute`. Pickles name this function."""
    if len(children(collection)) < 2:  # one member makes one exchange by itself
        return type(collection).compute(collection, *args, **kwargs)
    return compute_together(collection, type(collection).compute, collection, *args, **kwargs)
