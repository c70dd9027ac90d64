"""Matches a checkpoint with the live metrics. All is checked and built before any live state is replaced."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Mapping
from typing import TypeVar

from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.adapter import bound_of
from metricsync.checkpoint.format import (
    Containers,
    Saveable,
    SavedMetric,
    SavedPart,
    format_1_paths,
    label_of,
    metrics_by_path,
    read_checkpoint,
)
from metricsync.checkpoint.reshard import is_for_other_ranks, own_share
from metricsync.checkpoint.save import default_shapes, reductions_of
from metricsync.compat.torchmetrics_names import states as tm_state
from metricsync.errors import MismatchError, name_some
from metricsync.search import find_metrics, metrics_in
from metricsync.state import quirks_of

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
                    stack.enter_context(tm_state.resized(module, steps))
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
                tm_state.forget_compute_groups(found)
        self._waiting = {path: saved for path, saved in self._waiting.items() if path not in live}


def _replace(metric: Metric, share: SavedPart) -> None:
    tm_state.replace_state(metric, share.states, share.attributes, share.updates)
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
    if isinstance(module, Metric) and not tm_state.awaits_its_size(module):
        for part in saved.parts:
            if part and part.states:
                compare("states of the shapes", part.default_shapes, default_shapes(module))
