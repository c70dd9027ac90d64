"""MeanAveragePrecision for boxes.

Each rank matches the boxes of its own images, which is most of the work. Then the verdicts go to the rank
that owns their class, in rank order, so that tied scores keep the order that they have in one process.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metricsync.compat.torchmetrics_names import computes as names
from metricsync.sharded import coco
from metricsync.sharded.coco import AREA_RANGES, Matches
from metricsync.sharded.contract import Algorithm, Computed, NeedsWholeState, SharedStates
from metricsync.sharded.peers import Peers, Rounds

_DETECTIONS = ("detection_labels", "detection_box", "detection_scores")
_TRUTHS = ("groundtruth_labels", "groundtruth_box", "groundtruth_crowds", "groundtruth_area")
_THRESHOLDS = ("iou_thresholds", "rec_thresholds", "max_detection_thresholds")
_LABEL_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MAP, _MAR_AT_LAST_LIMIT = 0, 8  # places in COCO's summary


def _why_not(metric: Any) -> str | None:
    if names.release() not in names.CHECKED_DETECTION_RELEASES:
        return f"the detection code of torchmetrics {names.release()} has not been checked"
    if tuple(metric.iou_type) != ("bbox",):
        return f"iou_type={metric.iou_type!r} is not covered"
    if metric.extended_summary:
        return "extended_summary returns values for every image"
    if (backend := names.coco_backend_name(metric)) != "pycocotools":
        return f"backend={backend!r} is not covered"
    if min(metric.max_detection_thresholds) < 1:
        return f"max_detection_thresholds={metric.max_detection_thresholds} is not covered"
    return None


def _shuffle_key(metric: Any) -> str:
    return repr([getattr(metric, option) for option in _THRESHOLDS])


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    first = shared.metrics[0]
    if not _is_well_formed(first):
        raise NeedsWholeState("an image's boxes, labels or scores have an unusual form")
    labels = Counter(label for image in first.detection_labels for label in image.tolist())
    labels.update(label for image in first.groundtruth_labels for label in image.tolist())
    boxes: Counter[int] = Counter()
    for counts in (yield from peers.all_gather(dict(labels))):
        boxes.update(counts)
    if not boxes:
        raise NeedsWholeState("no image has a box")

    classes = sorted(boxes)
    numbers = {label: number for number, label in enumerate(classes)}
    tables = {}
    if any(metric.average == "macro" or metric.class_metrics for metric in shared.metrics):
        tables["macro"] = yield from _evaluate(
            peers, first, numbers.__getitem__, [boxes[label] for label in classes]
        )
    if any(metric.average == "micro" for metric in shared.metrics):
        tables["micro"] = yield from _evaluate(peers, first, lambda label: 0, [boxes.total()])
    return [Computed(functools.partial(_report, metric, tables, classes)) for metric in shared.metrics]


def _is_well_formed(metric: Any) -> bool:
    """Whether every image is such that stock would neither raise an error nor read it in some other way."""
    if len({len(getattr(metric, name)) for name in _DETECTIONS + _TRUTHS}) > 1:
        return False
    images = [
        image for states in (_DETECTIONS, _TRUTHS) for image in zip(*(getattr(metric, one) for one in states))
    ]
    has_float_scores = all(
        scores.is_floating_point() or not scores.numel() for scores in metric.detection_scores
    )
    return has_float_scores and all(_boxes_are_well_formed(*image) for image in images)


def _boxes_are_well_formed(labels: Tensor, boxes: Tensor, *others: Tensor) -> bool:
    if labels.ndim != 1 or not boxes.ndim or any(other.shape != labels.shape for other in others):
        return False
    return not len(labels) or (labels.dtype in _LABEL_DTYPES and boxes.shape == (len(labels), 4))


def _evaluate(
    peers: Peers, metric: Any, category_of: Callable[[int], int], boxes: list[int]
) -> Rounds[NDArray[np.float64]]:
    """Each category's precision and recall. `boxes` says how many boxes each has on all ranks."""
    found: defaultdict[int, list[Matches]] = defaultdict(list)
    objects = np.zeros((len(boxes), AREA_RANGES), np.int64)
    for category, matches, counts in coco.match_images(metric, category_of):
        found[category].append(matches)
        objects[category] += counts
    objects = np.sum((yield from peers.all_gather(objects)), axis=0)

    owners = _deal_out(boxes, peers.world)
    categories, matches = yield from _shuffle(peers, found, owners, len(metric.iou_thresholds))
    mine = [category for category, owner in enumerate(owners) if owner == peers.rank]
    results = []
    for category in mine:
        (rows,) = (categories == category).nonzero()
        results.append(
            coco.accumulate(metric, Matches(*(one[rows] for one in matches)), objects[category].tolist())
        )

    tables: dict[int, NDArray[np.float64]] = {}
    for owned, stacked in (yield from peers.all_gather((mine, np.array(results)))):
        tables.update(zip(owned, stacked))
    return np.array([tables[category] for category in range(len(boxes))])


def _deal_out(sizes: list[int], world: int) -> list[int]:
    """An owner for each category: largest first, each to the rank that has the least so far."""
    owners, loads = [0] * len(sizes), [0] * world
    for category in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        owners[category] = loads.index(min(loads))
        loads[owners[category]] += sizes[category]
    return owners


def _shuffle(
    peers: Peers, found: dict[int, list[Matches]], owners: list[int], thresholds: int
) -> Rounds[tuple[NDArray[np.int32], Matches]]:
    """Send each category's matches to its owner. Returns this rank's, and the category of each."""
    order = sorted(found, key=owners.__getitem__)
    sizes = [sum(len(matches.scores) for matches in found[category]) for category in order]
    counts = [0] * peers.world
    for category, size in zip(order, sizes):
        counts[owners[category]] += size
    nothing = Matches(np.empty(0), np.empty(0, np.int32), np.empty((0, AREA_RANGES, thresholds), np.int8))
    parts = [nothing, *(matches for category in order for matches in found.pop(category))]
    columns = [np.array(order, np.int32).repeat(sizes), *map(np.concatenate, zip(*parts))]
    received = yield from peers.all_to_all(
        [torch.from_numpy(np.ascontiguousarray(one)) for one in columns], counts
    )
    categories, *fields = (one.numpy() for one in received)
    return categories, Matches(*fields)


def _report(metric: Any, tables: dict[str, NDArray[np.float64]], classes: list[int]) -> dict[str, Tensor]:
    report = names.name_coco_statistics(metric, coco.summarize(metric, tables[metric.average]))
    by_class = (
        [coco.summarize(metric, table[None]) for table in tables["macro"]] if metric.class_metrics else []
    )
    last_limit = metric.max_detection_thresholds[-1]
    for key, place in (("map_per_class", _MAP), (f"mar_{last_limit}_per_class", _MAR_AT_LAST_LIMIT)):
        report[key] = torch.tensor([summary[place] for summary in by_class] or [-1], dtype=torch.float32)
    report["classes"] = torch.tensor(classes, dtype=torch.int32)
    return report


ALGORITHM = Algorithm(
    {"MeanAveragePrecision": (*_THRESHOLDS, "average", "class_metrics")},
    _compute,
    break_even_bytes=16 * 2**10,
    item_states=_DETECTIONS + _TRUTHS,
    item_bytes=lambda metric: sum(
        one.nbytes for name in _DETECTIONS + _TRUTHS for one in getattr(metric, name)
    ),
    why_not=_why_not,
    shuffle_key=_shuffle_key,
)
