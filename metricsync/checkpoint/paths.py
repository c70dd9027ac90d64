"""The path under which a checkpoint keeps each metric. It must name the same metric in every run."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import MetricTracker

from metricsync.errors import StateError
from metricsync.search import NO_KEY, Link, find_metrics, items_of, walk

Holders = Mapping[str, object]
Saveable = Metric | MetricTracker  # a collection has no state but its members'


def metrics_by_path(holders: Holders, only: Collection[int] | None = None) -> dict[str, Saveable]:
    """Every metric and tracker in the holders, or `only` those with these ids."""
    places = walk(holders)
    paths = {id(place.module): place.path for place in places if not any(map(_is_nameless, place.links))}

    def text_of(link: Link) -> str:
        if isinstance(link.key, Tensor):  # as stored checkpoints have it
            return repr(link.key)
        # A key that is a layer of the model goes by that layer's path. A position never stands in for a key.
        return f"<{paths.get(id(link.key), '?')}>" if _is_nameless(link) else str(link)

    found: dict[str, Saveable] = {}
    for module, links in ((place.module, place.links) for place in places):
        if not isinstance(module, Saveable) or (only is not None and id(module) not in only):
            continue
        if found.setdefault(path := ".".join(map(text_of, links)), module) is not module:
            raise StateError(
                f"A checkpoint cannot tell the metrics at {path!r} apart, because their dict keys have no "
                "names that last from one run to the next. Use strings, numbers, enums or tuples as keys."
            )
    return found


def _is_nameless(link: Link) -> bool:
    return link.key is not None and link.name is None


def label_of(path: str, cls: str) -> str:
    return f"{cls} {path!r}" if path else cls


@dataclass(repr=False)
class _Format1Key:
    """A key as format 1 spelt it. It has no text for `walk` to sort by, so a dict keeps its own order."""

    text: str
    is_guessed: bool = False  # it is a position among several keys


def format_1_paths(holders: Holders) -> tuple[dict[str, Saveable], list[str]]:
    """The metrics that format 1 saved, by the paths that it gave them, and the paths with a guessed key.

    It did not look in slots, or in the plain attributes of anything inside a metric. It named a dict's item
    by `str(key)`, or by its position if the key had an unusual type, as a numpy integer has.
    """
    inside_metrics = {id(module) for found in find_metrics(holders) for module in found.module.modules()}

    def items(holder: object) -> Iterator[tuple[object, object]]:
        is_outermost = any(holder is outermost for outermost in holders.values())
        for position, (key, item) in enumerate(() if id(holder) in inside_metrics else items_of(holder)):
            if isinstance(holder, dict):
                has_text = is_outermost or isinstance(key, (str, int, float, tuple, enum.Enum))
                yield _Format1Key(str(key if has_text else position), not has_text and len(holder) > 1), item
            elif key is NO_KEY or key in getattr(holder, "__dict__", ()):
                yield key, item

    metrics, guessed = {}, []
    for place in walk(holders, items=items):
        if isinstance(place.module, Saveable):
            keys = [
                link.key if isinstance(link.key, _Format1Key) else _Format1Key(str(link))
                for link in place.links
            ]
            metrics[path := ".".join(key.text for key in keys)] = place.module
            if any(key.is_guessed for key in keys):
                guessed.append(path)
    return metrics, guessed
