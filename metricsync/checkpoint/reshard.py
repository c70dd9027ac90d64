"""Works out this rank's share of a checkpoint, which more or fewer ranks may have saved.

A part is what one rank saved for one metric.

1. `_partition` gives each rank a run of neighbouring parts. With enough ranks, that is one part or none.
2. `_fold` turns a run of several into the state of one rank that had seen all their data. For most metrics
   that is each state's `Reduction.fold`, in `state/reductions.py`.

A folded state can go on being updated. A synced one cannot: it may have a row for each rank.
"""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import Running

from metricsync.checkpoint.format import SavedMetric, SavedPart, decode, label_of, stored_state
from metricsync.checkpoint.save import group_of
from metricsync.comm import resolve_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.errors import MismatchError, StateError, SyncError
from metricsync.state import layout_of, quirks_of
from metricsync.state.keyed import KeyedMetric
from metricsync.tensors import CPU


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
        is_keyed = getattr(tm.declared(metric).get(name), "is_keyed", False)
        on_cpu = is_keyed or (metric.compute_on_cpu and not isinstance(value, Tensor))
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
    tm_state.replace_state(total, parts[0].states, {}, parts[0].updates)
    for part in parts[1:]:
        tm_state.replace_state(incoming, part.states, {}, part.updates)
        total.merge_state(incoming)
    return {name: getattr(total, name) for name in tm.declared(metric)}


def _fold_windows(label: str, running: Running, parts: Sequence[SavedPart]) -> tuple[int, dict[str, object]]:
    """Put the batches of all the windows in one, oldest first, as far as they fit."""
    slots, window = tm_state.window_slots(running), running.window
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
