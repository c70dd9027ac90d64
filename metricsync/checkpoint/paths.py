"""The path under which a checkpoint keeps each metric. It must name the same metric in every run."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import MetricTracker

from metricsync.compat.torch_names import children
from metricsync.errors import StateError
from metricsync.search import CONTAINERS, MODULE_ATTRIBUTES, Link, may_hold_metrics, walk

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


class Format1Paths:
    """The search that wrote format 1. It must go on finding just what it found then, in the same order.

    It did not look in a metric's plain attributes or in slots. It named a dict's item by `str(key)`, or by
    its position where the key was of another type than the usual ones, as a numpy integer is.
    """

    _UNNAMED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")

    def __init__(self, holders: Holders) -> None:
        self.metrics: dict[str, Saveable] = {}
        self.by_position: list[str] = []  # the paths that end in a position in place of a key
        self._seen: set[int] = set()
        self._waiting: deque[tuple[object, tuple[str, ...]]] = deque()
        for name, holder in holders.items():
            self._enter(holder, (name,) if name else ())
        while self._waiting:
            holder, path = self._waiting.popleft()
            self._look_in(self._items(holder, path, is_outermost=True), path, depth=4)

    def _enter(self, holder: object, path: tuple[str, ...], is_inner: bool = False) -> None:
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        if isinstance(holder, Saveable):
            self.metrics[".".join(path)] = holder
        if not (is_inner := is_inner or isinstance(holder, Saveable | MetricCollection)):
            self._waiting.append((holder, path))
        is_parallel = isinstance(holder, (nn.DataParallel, nn.parallel.DistributedDataParallel))
        inner = children(holder) if isinstance(holder, nn.Module) else {}
        for name in sorted(name for name, child in inner.items() if child is not None):
            is_unnamed = is_parallel or name in self._UNNAMED_CHILDREN
            self._enter(inner[name], path if is_unnamed else (*path, name), is_inner)

    def _look_in(self, items: Iterable[tuple[str, object]], path: tuple[str, ...], depth: int) -> None:
        for name, item in items:
            if isinstance(item, nn.Module):
                self._enter(item, (*path, name))
            elif (
                depth
                and not isinstance(item, Tensor)
                and may_hold_metrics(item)
                and id(item) not in self._seen
            ):
                self._seen.add(id(item))
                self._look_in(self._items(item, (*path, name)), (*path, name), depth - 1)

    def _items(
        self, holder: object, path: tuple[str, ...], is_outermost: bool = False
    ) -> Iterator[tuple[str, object]]:
        if not isinstance(holder, CONTAINERS):
            attributes = getattr(holder, "__dict__", {})
            yield from ((name, attributes[name]) for name in sorted(attributes.keys() - MODULE_ATTRIBUTES))
            return
        found_before = len(self.metrics)
        for position, (key, item) in enumerate(
            holder.items() if isinstance(holder, dict) else enumerate(holder)
        ):
            if position == 100 and len(self.metrics) == found_before and not is_outermost:
                return
            if is_outermost or isinstance(key, (str, int, float, tuple, enum.Enum)):
                yield str(key), item
                continue
            found = len(self.metrics)
            yield str(position), item
            if len(self.metrics) > found and len(holder) > 1:
                self.by_position.append(".".join((*path, str(position))))
