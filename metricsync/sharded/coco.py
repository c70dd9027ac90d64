"""COCO's evaluation of boxes, cut into steps that different ranks can take.

The backend matches detections to ground truth image by image, and writes the summary. The step between them,
from a class's matches to its precision and recall, is here. Like the backend, all of it runs on the CPU.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metricsync.compat.torchmetrics_names import computes as names

AREA_RANGES = 4  # all, small, medium and large
_FALSE_POSITIVE, _TRUE_POSITIVE, _IGNORED = 0, 1, 2
_IMAGES_AT_ONCE = 16  # the backend keeps several Python objects for each box, class and area range

Annotation = dict[str, Any]
Counts = NDArray[np.int64]  # by area range


class Matches(NamedTuple):
    """One class's detections, image by image and within an image by descending score."""

    scores: NDArray[np.float64]
    positions: NDArray[np.int32]  # among the class's detections in the same image
    verdicts: NDArray[np.int8]  # by detection, area range and IoU threshold


def match_images(metric: Any, category_of: Callable[[int], int]) -> Iterator[tuple[int, Matches, Counts]]:
    """For each image and category in it: the category, its matches, and its objects in each area range."""
    images = len(metric.groundtruth_labels)
    for first in range(0, images, _IMAGES_AT_ONCE):
        numbers = range(first, min(first + _IMAGES_AT_ONCE, images))
        truths = [box for image in numbers for box in _read_truths(metric, image, category_of)]
        detections = [box for image in numbers for box in _read_detections(metric, image, category_of)]
        yield from _match_boxes(metric, numbers, truths, detections)


def _match_boxes(
    metric: Any, images: range, truths: list[Annotation], detections: list[Annotation]
) -> Iterator[tuple[int, Matches, Counts]]:
    categories = sorted({box["category_id"] for box in truths + detections})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = _evaluator(
            metric, *(_data_set(metric, images, categories, one) for one in (truths, detections))
        )
        area_ranges = evaluator.params.areaRng
        evaluator.params.areaRng = area_ranges[:1]
        evaluator.evaluate()

    # What each match is worth, by area range and id. A detection without one is judged by its own area.
    is_crowd = np.array([False, *(bool(box["iscrowd"]) for box in truths)])
    is_ignored = _is_outside(truths, area_ranges) | is_crowd
    if_matched = np.where(is_ignored, _IGNORED, _TRUE_POSITIVE).astype(np.int8)
    if_unmatched = np.where(_is_outside(detections, area_ranges), _IGNORED, _FALSE_POSITIVE).astype(np.int8)
    areas = np.arange(AREA_RANGES)[:, None, None]

    for result in filter(None, evaluator.evalImgs):
        ignored = is_ignored[:, result["gtIds"]]
        matched = _match_each_area(evaluator, result, area_ranges, ignored.tolist())
        verdicts = np.where(matched, if_matched[areas, matched], if_unmatched[:, None, result["dtIds"]])
        scores = np.array(result["dtScores"], np.float64)
        matches = Matches(scores, np.arange(len(scores), dtype=np.int32), verdicts.transpose(2, 0, 1))
        yield int(result["category_id"]), matches, (~ignored).sum(1)


def _match_each_area(
    evaluator: Any, first: dict[str, Any], area_ranges: list[Any], ignored: list[list[bool]]
) -> NDArray[np.int64]:
    """The id of the object that each detection matches, or 0, by area range, IoU threshold and detection.

    An area range affects the matching only by putting the objects that it ignores behind the others. Ranges
    that ignore the same ones, or all, or none, match alike, which spares most calls to the backend.
    """
    keys = [tuple(flags) if any(flags) and not all(flags) else () for flags in ignored]
    results = {keys[0]: first}
    for key, area_range in zip(keys, area_ranges):
        if key not in results:
            results[key] = evaluator.evaluateImg(
                first["image_id"], first["category_id"], area_range, first["maxDet"]
            )
    return np.array([results[key]["dtMatches"] for key in keys], np.int64)


def _is_outside(boxes: list[Annotation], area_ranges: list[Any]) -> NDArray[np.bool_]:
    """By area range and id, whether a box's area is outside the range."""
    areas, (low, high) = np.array([0, *(box["area"] for box in boxes)], np.float64), np.array(area_ranges).T
    return np.asarray((areas < low[:, None]) | (areas > high[:, None]))


def _read_detections(metric: Any, image: int, category_of: Callable[[int], int]) -> list[Annotation]:
    states = metric.detection_labels, metric.detection_box, metric.detection_scores
    return [
        {
            "image_id": image,
            "category_id": category_of(label),
            "bbox": box,
            "area": box[2] * box[3],
            "score": score,
        }
        for label, box, score in zip(*(state[image].tolist() for state in states))
    ]


def _read_truths(metric: Any, image: int, category_of: Callable[[int], int]) -> list[Annotation]:
    states = (
        metric.groundtruth_labels,
        metric.groundtruth_box,
        metric.groundtruth_area,
        metric.groundtruth_crowds,
    )
    return [
        {
            "image_id": image,
            "category_id": category_of(label),
            "bbox": box,
            "area": area if area > 0 else box[2] * box[3],
            "iscrowd": is_crowd,
        }
        for label, box, area, is_crowd in zip(*(state[image].tolist() for state in states))
    ]


def _data_set(metric: Any, images: range, categories: list[int], boxes: list[Annotation]) -> Any:
    data_set = names.coco_classes(metric)[0]()
    for number, box in enumerate(boxes, start=1):  # the backend takes an id of 0 for "no match"
        box["id"] = number
    data_set.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": category} for category in categories],
        "annotations": boxes,
    }
    data_set.createIndex()
    return data_set


def _evaluator(metric: Any, truths: Any = None, detections: Any = None) -> Any:
    evaluator = names.coco_classes(metric)[1](truths, detections, iouType="bbox")
    evaluator.params.iouThrs = np.array(metric.iou_thresholds, np.float64)
    evaluator.params.maxDets = list(metric.max_detection_thresholds)
    return evaluator


def accumulate(metric: Any, matches: Matches, objects: list[int]) -> NDArray[np.float64]:
    """One class's mean precision and its recall, each by IoU threshold, area range and detection limit.

    As in the backend, an area range without objects gets -1.
    """
    order = np.argsort(-matches.scores, kind="stable")  # tied scores stay in the order of their images
    positions, limits = matches.positions[order], sorted(metric.max_detection_thresholds)
    recall_levels = np.array(metric.rec_thresholds, np.float64)
    table = np.full((2, len(metric.iou_thresholds), AREA_RANGES, len(limits)), -1.0)
    for limit_number, limit in enumerate(limits):
        kept = order[positions < limit]
        for area in filter(objects.__getitem__, range(AREA_RANGES)):
            for threshold, verdicts in enumerate(matches.verdicts[kept, area].T):
                table[:, threshold, area, limit_number] = _read_curve(verdicts, objects[area], recall_levels)
    return table


def _read_curve(
    verdicts: NDArray[np.int8], objects: int, recall_levels: NDArray[np.float64]
) -> tuple[float, float]:
    """The mean interpolated precision at the recall levels, and the final recall."""
    # Precision peaks at the true positives, so they are the only points that interpolation can pick.
    seen = (verdicts[verdicts != _IGNORED] == _TRUE_POSITIVE).nonzero()[0] + 1
    found = np.arange(1, len(seen) + 1)
    best_from_here = np.maximum.accumulate((found / seen)[::-1])[::-1]
    points = np.searchsorted(found / objects, recall_levels)
    reached = points[np.logical_and.accumulate(points < len(seen))]  # the backend stops at the first miss
    return best_from_here[reached].sum() / len(recall_levels), len(seen) / objects


def summarize(metric: Any, tables: NDArray[np.float64]) -> Any:
    """COCO's twelve summary numbers, from some classes' results of `accumulate`."""
    precision, recall = tables.transpose(1, 2, 0, 3, 4)
    evaluator = _evaluator(metric)
    evaluator.eval = {"precision": precision[:, None], "recall": recall}
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.summarize()
    return evaluator.stats
