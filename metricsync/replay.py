"""Replays a lone metric's `compute` while nothing but its numbers changes.

With small states, the layers between stock's wrapper and the roll call take a tenth of a sync. A replay skips
them, under a guard on all that they would have looked at. Ranks need not agree on whether to replay: the
record that a rank posts is the same either way.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from metricsync import repeats, settings
from metricsync.channel import Channel, channel_for
from metricsync.errors import SyncError
from metricsync.exchange import is_watched
from metricsync.participant import Participant
from metricsync.private import torchmetrics_names as tm
from metricsync.repeats import Repeat, traits_of

_SKIPPED = ("sync_context", "sync", "unsync", "dist_sync_fn")
_skipped_of = operator.itemgetter(*_SKIPPED)


class _Recording(NamedTuple):
    guard: tuple[Any, ...]
    channel: weakref.ref[Channel]  # weak, as it holds the store
    repeat: Repeat


def replaying(member: Participant, stock: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of `stock`, the metric's `compute` as torchmetrics has wrapped it."""
    metric = member.metric
    own = tm.unwrapped_compute(metric, stock)
    if own is None or member.overrides_sync or not vars(metric).keys() >= set(_SKIPPED):
        return stock
    ours = _skipped_of(vars(metric))
    recording: _Recording | None = None

    @functools.wraps(own)
    def compute(*args: Any, **kwargs: Any) -> Any:
        nonlocal recording
        if is_compiling() or member.prefetched or not tm.compute_syncs_now(metric) or is_watched():
            return stock(*args, **kwargs)
        channel = channel_for(metric.process_group)
        local: list[Any] = list(map(vars(metric).get, member.names))
        if not (channel and channel.ledger.is_clear and (guard := _guard(member, local, ours))):
            return stock(*args, **kwargs)
        if not (recording and recording.guard == guard and recording.channel() is channel):
            key, tensors = repeats.describe([member])
            repeat = channel.repeats.get(key) if len(tensors) == len(local) else None
            recording = repeat and _Recording(guard, weakref.ref(channel), repeat)
            return stock(*args, **kwargs)

        repeat, link = recording.repeat, channel.link
        try:
            records, alike = link.rollcall.call(repeat.request, repeat.record(local), link.timeout)
        except SyncError:
            member.note_failure(everywhere=False)
            raise
        if not (alike and (totals := repeat.reduce(records))):
            with channel.resuming(records, alike):
                return stock(*args, **kwargs)
        member.epochs.note_exchange(metric.update_count, False)
        return tm.compute_on(metric, totals[0].merge(), dict(zip(member.names, local)), own, args, kwargs)

    return compute


def _guard(member: Participant, local: list[Any], ours: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All that a replay depends on. None if there can be none, as when the user has replaced a method."""
    try:
        if _skipped_of(vars(member.metric)) != ours:
            return None
        context = member.identity, member.nesting, member.epochs.flags, settings.current.chunk_bytes
        return *context, *tm.declared(member.metric).items(), *map(traits_of, local)
    except (KeyError, AttributeError, RuntimeError):  # a deleted method, a list state, a nested tensor
        return None
