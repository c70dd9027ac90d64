"""Loads a checkpoint, which more or fewer ranks may have saved, into the live metrics.

Everything is checked and built before any live state is replaced. A part is what one rank saved for one
metric, and `own_share` works out what this rank gets of them:

1. `_partition` gives each rank a run of neighbouring parts. With enough ranks, that is one part or none.
2. `_fold` turns a run of several into the state of one rank that had seen all their data. For most metrics
   that is each state's `Reduction.fold`, in `state/reductions.py`.

A folded state can go on being updated. A synced one cannot, since it may have a row for each rank.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker, Running

from metricsync.adapter import bound_of
from metricsync.checkpoint.format import (
    Containers,
    Saveable,
    SavedMetric,
    SavedPart,
    decode,
    format_1_paths,
    label_of,
    metrics_by_path,
    read_checkpoint,
    stored_state,
)
from metricsync.checkpoint.save import default_shapes, group_of, reductions_of
from metricsync.comm import resolve_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import MismatchError, StateError, SyncError, name_some
from metricsync.search import find_metrics, metrics_in
from metricsync.state import layout_of, quirks_of, reduction_for
from metricsync.state.keyed import KeyedMetric
from metricsync.tensors import CPU

_Value = TypeVar("_Value")


class StagedLoad:
    """Loads a checkpoint into metrics that may come into being at different times, as under Lightning.

    It needs no other rank.
    """

    def __init__(self, checkpoint: object) -> None:
        self._version, self._saved = read_checkpoint(checkpoint)
        self._waiting = dict(self._saved)

    def load_into(self, containers: Containers, only: Collection[int] | None = None) -> None:
        """Load the metrics that the containers have by now, or `only` those with these ids, each once."""
        with self._trackers_as_saved(containers, only):
            live = self._by_path(containers, only)
            self._load(containers, {path: module for path, module in live.items() if path in self._waiting})

    def load_all(self, containers: Containers) -> None:
        """Load every metric of the containers, and refuse a checkpoint that has other ones."""
        with self._trackers_as_saved(containers, None):
            live = self._by_path(containers, None)
            missing = _labels({path: module for path, module in live.items() if path not in self._saved})
            unexpected = [
                label_of(path, saved.cls)
                for path, saved in self._saved.items()
                if path not in live and not is_for_other_ranks(saved)
            ]
            if missing or unexpected:
                facts = [f"it lacks {name_some(missing)}"] * bool(missing)
                facts += [f"it holds {name_some(unexpected)}, which the module lacks"] * bool(unexpected)
                raise _of_other_metrics(", and ".join(facts))
            self._load(containers, live)
        if unseen := self._not_in(live, containers, None):  # only format 1 has missed any
            for metric in unseen.values():
                if isinstance(metric, Metric):
                    _replace(metric, SavedPart(0, {}, {}, {}))
            warnings.warn(
                f"The checkpoint is from a release that did not save {name_some(_labels(unseen))}, which "
                "starts empty.",
                stacklevel=3,
            )

    def unclaimed(self) -> list[str]:
        """The saved metrics that had data, and have not been loaded."""
        return [
            label_of(path, saved.cls)
            for path, saved in self._waiting.items()
            if any(part and part.states for part in saved.parts) and not is_for_other_ranks(saved)
        ]

    def unsaved(self, containers: Containers, only: Collection[int] | None = None) -> list[str]:
        """The live metrics that the checkpoint lacks."""
        saved = {
            path: module for path, module in self._by_path(containers, only).items() if path in self._saved
        }
        return _labels(self._not_in(saved, containers, only))

    def _by_path(self, containers: Containers, only: Collection[int] | None) -> dict[str, Saveable]:
        if self._version > 1:
            return metrics_by_path(containers, only)
        metrics, _ = format_1_paths(containers)
        return {path: m for path, m in metrics.items() if only is None or id(m) in only}

    @staticmethod
    def _not_in(
        some: Mapping[str, Saveable], containers: Containers, only: Collection[int] | None
    ) -> dict[str, Saveable]:
        known = set(map(id, some.values()))
        found = (
            (path, module) for path, module, _ in find_metrics(containers) if isinstance(module, Saveable)
        )
        return {path: m for path, m in found if id(m) not in known and (only is None or id(m) in only)}

    def _trackers_as_saved(
        self, containers: Containers, only: Collection[int] | None
    ) -> contextlib.ExitStack:
        """Give each tracker its saved number of steps, each of which has a copy of its metric to load.

        An error inside the returned context puts the trackers back as they were.
        """
        with contextlib.ExitStack() as stack:
            for path, module in self._by_path(containers, only).items():
                saved = self._waiting.get(path)
                if isinstance(module, MetricTracker) and saved and saved.cls == type(module).__name__:
                    steps = max(part.updates for part in saved.parts if part)
                    stack.enter_context(tm.resized(module, steps))
            return stack.pop_all()

    def _load(self, containers: Containers, live: Mapping[str, Saveable]) -> None:
        for path, module in live.items():
            _require_same_metric(path, module, self._saved[path])
        metrics = {path: module for path, module in live.items() if isinstance(module, Metric)}
        shares = {path: own_share(path, metric, self._saved) for path, metric in metrics.items()}
        _, guessed = format_1_paths(containers) if self._version == 1 else ({}, [])
        if guessed := [path for path in guessed if path in live]:
            warnings.warn(
                f"The checkpoint is from a release that knew {name_some(list(map(repr, guessed)))} by their "
                "positions in a dict, not by their keys. Fill that dict in the order that it had then.",
                stacklevel=4,
            )
        for path, metric in metrics.items():
            _replace(metric, shares[path])
        loaded = set(map(id, metrics.values()))
        for _, found, _ in find_metrics(containers):
            if isinstance(found, MetricCollection) and not loaded.isdisjoint(map(id, metrics_in(found))):
                tm.forget_compute_groups(found)
        self._waiting = {path: saved for path, saved in self._waiting.items() if path not in live}


def _replace(metric: Metric, share: SavedPart) -> None:
    tm.replace_state(metric, share.states, share.attributes, share.updates)
    if bound := bound_of(metric):
        bound.history.note_load()


def _labels(modules: Mapping[str, Saveable]) -> list[str]:
    return [label_of(path, type(module).__name__) for path, module in modules.items()]


def _of_other_metrics(fact: str) -> MismatchError:
    return MismatchError(
        f"The checkpoint is of other metrics: {fact}. Build the metrics as they were when it was saved. No "
        "state has been changed."
    )


def _require_same_metric(path: str, module: Saveable, saved: SavedMetric) -> None:
    attributes = quirks_of(module).attributes if isinstance(module, Metric) else ()

    def compare(what: str, then: Mapping[str, _Value], now: Mapping[str, _Value]) -> None:
        # An attribute may be a state in another release of torchmetrics. It loads as an attribute.
        then, now = ({key: states[key] for key in states if key not in attributes} for states in (then, now))
        if then != now:
            raise _of_other_metrics(f"{name} was saved with {what} {then}, and now has {now}")

    name, cls = repr(path) if path else "it", type(module).__name__
    if saved.cls != cls:
        raise _of_other_metrics(f"{name} was saved with the class {saved.cls}, and now has {cls}")
    compare("the states", saved.reductions, reductions_of(module))
    if isinstance(module, Metric) and not tm.awaits_its_size(module):
        for part in saved.parts:
            if part and part.states:
                compare("states of the shapes", part.default_shapes, default_shapes(module))


def own_share(path: str, metric: Metric, checkpoint: Mapping[str, SavedMetric]) -> SavedPart:
    """What this rank's metric is to hold, decoded."""
    saved = checkpoint[path]
    label, (runs, own_run) = label_of(path, saved.cls), _partition(len(saved.parts), group_of(metric))
    names = saved.reductions.keys() - set(quirks_of(metric).attributes)
    with_data = {index for index, part in enumerate(saved.parts) if part and part.states and names}
    # Every rank folds every run, so that a failure reaches all of them. With nothing to fold, none can fail.
    if all(len(with_data.intersection(run)) < 2 for run in runs):
        runs = [own_run]
    parts = {i: _decoded(metric, checkpoint, path, i) for run in runs for i in run if i in with_data}
    try:
        if any(len(parts.keys() & run) > 1 for run in runs):
            _require_foldable(label, metric, list(parts.values()))
        folded = [_fold(label, metric, [parts[i] for i in run if i in parts]) for run in runs]
    except SyncError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise MismatchError(
            f"{label} cannot resume on fewer ranks than saved it, because their states do not merge: {error}"
        ) from error
    updates, states = folded[runs.index(own_run)]
    own = [part for index in own_run if (part := saved.parts[index])]
    attributes = {
        name: decode(part.attributes[name], metric.device)
        for part in (*filter(None, saved.parts), *own)  # a rank with no part of its own needs them too
        for name in quirks_of(metric).attributes
        if name in part.attributes
    }
    # A wrapper has a count of updates, and no states.
    return SavedPart(updates if names else sum(part.updates for part in own), states, attributes, {})


def is_for_other_ranks(saved: SavedMetric) -> bool:
    """Whether only some ranks had this metric, and none of their parts falls to this rank."""
    _, own_run = _partition(len(saved.parts), resolve_group(None))
    return None in saved.parts and not any(saved.parts[index] for index in own_run)


def _partition(parts: int, group: dist.ProcessGroup | None) -> tuple[list[range], range]:
    """Each rank's run of parts, and this rank's. Neighbours stay together, so that rows keep their order."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    share, spare = divmod(parts, ranks)
    starts = [index * share + min(index, spare) for index in range(ranks + 1)]
    runs = list(itertools.starmap(range, itertools.pairwise(starts)))
    return runs, runs[rank]


def _decoded(metric: Metric, checkpoint: Mapping[str, SavedMetric], path: str, index: int) -> SavedPart:
    part, states = checkpoint[path].parts[index], {}
    assert part is not None
    for name in part.states:
        value = stored_state(checkpoint, path, index, name)
        reduction = reduction_for(tm.rule_of(tm.declared(metric).get(name)))
        on_cpu = reduction.loads_on_cpu or (metric.compute_on_cpu and not isinstance(value, Tensor))
        states[name] = decode(value, CPU if on_cpu else metric.device)
    return part._replace(states=states)


def _require_foldable(label: str, metric: Metric, parts: Sequence[SavedPart]) -> None:
    layout = layout_of(metric)
    folds_as_a_whole = isinstance(metric, Running) or _has_own_merge(metric) or layout.quirks.pool
    if folds_as_a_whole:  # and not state by state
        return
    for name, reduction in layout.reductions.items():
        if not reduction.can_fold([part.states[name] for part in parts]):
            raise StateError(
                f"{label} cannot resume on fewer ranks than saved it: the dist_reduce_fx of its state "
                f"{name!r} is None, or is a function that cannot be applied in stages. Resume on as many "
                "ranks, or give the class a merge_state method."
            )


def _fold(label: str, metric: Metric, parts: Sequence[SavedPart]) -> tuple[int, dict[str, object]]:
    """The update count and the states of one rank that had seen the data of all these parts."""
    updates = sum(part.updates for part in parts)
    if len(parts) < 2:
        return updates, parts[0].states if parts else {}
    if isinstance(metric, Running):
        return _fold_windows(label, metric, parts)
    if _has_own_merge(metric):
        return updates, _fold_with_own_merge(metric, parts)
    layout, counts = layout_of(metric), [max(part.updates, 1) for part in parts]
    states = {
        name: reduction.fold([layout.quirks.as_sent(name, part.states[name]) for part in parts], counts)
        for name, reduction in layout.reductions.items()
    }
    # Pearson's states and the like now have a row for each part, which `pool` turns into one process's.
    return updates, states | (layout.quirks.pool(states) if layout.quirks.pool else {})


def _has_own_merge(metric: Metric) -> bool:
    by_reductions = getattr(Metric, "merge_state", None), KeyedMetric.merge_state
    return getattr(type(metric), "merge_state", None) not in by_reductions


def _fold_with_own_merge(metric: Metric, parts: Sequence[SavedPart]) -> dict[str, object]:
    total, incoming = copy.copy(metric), copy.copy(metric)
    tm.replace_state(total, parts[0].states, {}, parts[0].updates)
    for part in parts[1:]:
        tm.replace_state(incoming, part.states, {}, part.updates)
        total.merge_state(incoming)
    return {name: getattr(total, name) for name in tm.declared(metric)}


def _fold_windows(label: str, running: Running, parts: Sequence[SavedPart]) -> tuple[int, dict[str, object]]:
    """Put the batches of all the windows in one, oldest first, as far as they fit."""
    slots, window = tm.window_slots(running), running.window
    batches = [
        {name: part.states[state] for name, state in slots[(part.updates - age) % window].items()}
        for age in range(window, 0, -1)
        for part in parts
        if age <= part.updates
    ]
    if len(batches) > window:
        warnings.warn(
            f"{label} resumes on fewer ranks, so it keeps the newest {window} of {len(batches)} batches.",
            stacklevel=2,
        )
    kept = batches[-window:]
    return len(kept), {slot[name]: value for slot, batch in zip(slots, kept) for name, value in batch.items()}
