"""Gives this rank its share of a checkpoint. All is checked and built before any live state is replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.adapter import bound_of
from metricsync.checkpoint import format as stored
from metricsync.checkpoint import reshard
from metricsync.checkpoint.format import Entry, Part
from metricsync.checkpoint.save import default_shapes, group_of, label_of, reductions_of
from metricsync.comm import resolve_group
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.errors import MismatchError, SyncError, name_some
from metricsync.search import find_metrics, metrics_in
from metricsync.state import quirks_of

_REMEDY = "Build the metrics as they were when it was saved. No state has been changed."


def load_states(holders: Mapping[str, Any], checkpoint: Any) -> None:
    """Load a checkpoint that has exactly the holders' metrics. It needs no other rank."""
    entries = stored.from_checkpoint(checkpoint)
    with _trackers_as_saved(holders, entries):
        live = _by_path(holders)
        unsaved = _unsaved(live, entries)
        absent = [
            label_of(path, entry.cls)
            for path, entry in entries.items()
            if path not in live and not _is_for_other_ranks(entry)
        ]
        if unsaved or absent:
            facts = [f"it lacks {name_some(unsaved)}"] * bool(unsaved)
            facts += [f"it holds {name_some(absent)}, which the module lacks"] * bool(absent)
            raise MismatchError(f"The checkpoint is of other metrics: {', and '.join(facts)}. {_REMEDY}")
        _load(holders, live, entries)


class StagedLoad:
    """Loads a checkpoint into metrics that come into being at different times, as they do under Lightning."""

    def __init__(self, checkpoint: Any) -> None:
        self._entries = stored.from_checkpoint(checkpoint)
        self._waiting = dict(self._entries)

    def load_into(self, holders: Mapping[str, Any]) -> None:
        """Load the metrics that the holders have by now, each of them once."""
        with _trackers_as_saved(holders, self._waiting):
            live = {path: module for path, module in _by_path(holders).items() if path in self._waiting}
            _load(holders, live, self._entries)
        self._waiting = {path: entry for path, entry in self._waiting.items() if path not in live}

    def unclaimed(self) -> list[str]:
        """The saved metrics that had data, and have not been loaded."""
        return [
            label_of(path, entry.cls)
            for path, entry in self._waiting.items()
            if any(part and part.states for part in entry.parts) and not _is_for_other_ranks(entry)
        ]

    def unsaved(self, holders: Mapping[str, Any]) -> list[str]:
        return _unsaved(_by_path(holders), self._entries)


def _unsaved(live: dict[str, nn.Module], entries: dict[str, Entry]) -> list[str]:
    return [label_of(path, type(module).__name__) for path, module in live.items() if path not in entries]


def _by_path(holders: Mapping[str, Any]) -> dict[str, nn.Module]:
    found = find_metrics(holders)
    return {path: module for path, module, _ in found if not isinstance(module, MetricCollection)}


def _trackers_as_saved(holders: Mapping[str, Any], entries: dict[str, Entry]) -> contextlib.ExitStack:
    """A tracker has one copy of its metric for each step, and a new tracker has none yet."""
    with contextlib.ExitStack() as stack:
        for path, module in _by_path(holders).items():
            entry = entries.get(path)
            if isinstance(module, MetricTracker) and entry and entry.cls == type(module).__name__:
                steps = max(part.updates for part in entry.parts if part)
                stack.enter_context(tm_state.resized(module, steps))
        return stack.pop_all()


def _is_for_other_ranks(entry: Entry) -> bool:
    """Whether only some ranks had this metric, and none of their parts falls to this rank."""
    rank, ranks = _position(resolve_group(None))
    return None in entry.parts and not any(reshard.deal(entry.parts, ranks)[rank])


def _position(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


def _load(holders: Mapping[str, Any], live: dict[str, nn.Module], entries: dict[str, Entry]) -> None:
    for path, module in live.items():
        _require_same_metric(path, module, entries[path])
    metrics = {path: module for path, module in live.items() if isinstance(module, Metric)}
    shares = [(metric, _own_share(path, metric, entries)) for path, metric in metrics.items()]
    for metric, share in shares:
        tm_state.replace_state(metric, share.states, share.attributes, share.updates)
        if bound := bound_of(metric):
            bound.history.note_load()
    loaded = set(map(id, metrics.values()))
    for _, module, _ in find_metrics(holders):
        if isinstance(module, MetricCollection) and not loaded.isdisjoint(map(id, metrics_in(module))):
            tm_state.forget_compute_groups(module)


def _require_same_metric(path: str, module: nn.Module, entry: Entry) -> None:
    def refuse(saved: object, live: object) -> MismatchError:
        change = f"{repr(path) if path else 'it'} was saved with {saved}, and now has {live}"
        return MismatchError(f"The checkpoint is of other metrics: {change}. {_REMEDY}")

    if entry.cls != type(module).__name__:
        raise refuse(f"the class {entry.cls}", type(module).__name__)
    if entry.reductions != reductions_of(module):
        raise refuse(f"the states {entry.reductions}", reductions_of(module))
    if isinstance(module, Metric) and not tm_state.awaits_its_size(module):
        shapes = default_shapes(module)
        for part in entry.parts:
            if part and part.states and part.default_shapes != shapes:
                raise refuse(f"states of the shapes {part.default_shapes}", shapes)


def _own_share(path: str, metric: Metric, entries: dict[str, Entry]) -> Part:
    entry, (rank, ranks) = entries[path], _position(group_of(metric))
    label = label_of(path, entry.cls)
    hands = reshard.deal(range(len(entry.parts)), ranks)
    with_data = {index for index, part in enumerate(entry.parts) if part and part.states}
    must_fold = any(len(with_data.intersection(hand)) > 1 for hand in hands)
    needed = with_data if must_fold else with_data.intersection(hands[rank])
    parts = {index: _decode_part(path, metric, index, entries) for index in sorted(needed)}
    try:
        if must_fold:
            reshard.require_foldable(label, metric, list(parts.values()))
        # The other ranks' hands too, so that what fails on one rank fails on all.
        folded = [reshard.fold(label, metric, [parts[i] for i in hand if i in parts]) for hand in hands]
    except SyncError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise MismatchError(
            f"{label} cannot resume on fewer ranks than saved it, because their states do not merge: {error}"
        ) from error
    updates, states = folded[rank]
    own = [part for index in hands[rank] if (part := entry.parts[index])]
    if not entry.reductions:  # a wrapper, which has a count and no states
        updates = sum(part.updates for part in own)
    attributes = {
        name: stored.decode(part.attributes[name], metric.device)
        for part in (*filter(None, entry.parts), *own)  # a rank with no part of its own needs them too
        for name in quirks_of(metric).attributes
        if name in part.attributes
    }
    return Part(updates, states, attributes, {})


def _decode_part(path: str, metric: Metric, index: int, entries: dict[str, Entry]) -> Part:
    part = entries[path].parts[index]
    assert part is not None
    states = {}
    for name, value in part.states.items():
        if not isinstance(value, Tensor) and value and value[0] == "same as":
            holder = entries[value[1]].parts[index]
            assert holder is not None
            value = holder.states[value[2]]
        on_cpu = metric.compute_on_cpu and not isinstance(value, Tensor)
        states[name] = stored.decode(value, torch.device("cpu") if on_cpu else metric.device)
    return part._replace(states=states)
