"""The steps of a MeanAveragePrecision's compute, and its result in torchmetrics' form."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat.torchmetrics_names.detection import coco_backend_name
from metricsync.sharded.algorithm import Algorithm, Computed, NeedsWholeState, SharedStates, read_options
from metricsync.sharded.detection.images import STATES, Floats, Images, Integers, read_images, state_bytes
from metricsync.sharded.detection.matching import (
    AREA_RANGES,
    Matches,
    counted_objects,
    in_area_ranges,
    match,
    no_matches,
    order_by,
)
from metricsync.sharded.detection.summary import Options, list_statistics, summarize
from metricsync.sharded.shuffle import Peers, Rounds
from metricsync.wire import record

_MATCHING_OPTIONS = ("iou_type", "iou_thresholds", "rec_thresholds", "max_detection_thresholds")
_SAMPLED_MATCHES = 128  # from each rank, to place the cuts between the ranks' segments

# A category is a label in one of these evaluations, so that all of them share one shuffle.
_EVALUATIONS = [("bbox", "macro"), ("bbox", "micro"), ("segm", "macro"), ("segm", "micro")]


@record
class _Census(NamedTuple):
    """What a rank tells the others once it has matched its images."""

    labels: Integers
    has_detections: bool
    has_objects: bool
    categories: Integers
    objects: Integers  # by category and area range
    matches: int
    sample: Floats  # of the matches: category, negated score, rank and row


def _read_options(metric: Metric) -> Options:
    return read_options(Options, metric, backend=coco_backend_name(metric))


def _compute(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    all_options = [_read_options(metric) for metric in shared.metrics]
    first = all_options[0]
    matches, census = _match_own_images(peers, shared.metrics[0], all_options)
    everyone = yield from peers.all_gather(census)
    has_both = any(one.has_detections for one in everyone) and any(one.has_objects for one in everyone)
    labels = np.unique(np.concatenate([one.labels for one in everyone]))
    if not len(labels) or not (has_both or "bbox" in first.iou_type):
        raise NeedsWholeState("there is nothing to match")

    categories, objects = _total_objects([(one.categories, one.objects) for one in everyone])
    cuts = _choose_cuts(everyone)
    matches = yield from _shuffle(peers, matches, cuts)
    splits_a_category = any(len(cut) > 1 for cut in cuts)
    statistics = yield from summarize(peers, first, matches, categories, objects, splits_a_category)
    by_evaluation = {
        evaluation: statistics[categories % len(_EVALUATIONS) == number]
        for number, evaluation in enumerate(_EVALUATIONS)
    }
    return [Computed(functools.partial(_report, options, by_evaluation, labels)) for options in all_options]


def _averages(options: Options) -> dict[str, str]:
    """The average that torchmetrics takes for each IoU type. Once it has gone by class, it keeps to macro."""
    return {
        iou_type: "macro" if number and options.class_metrics else options.average
        for number, iou_type in enumerate(options.iou_type)
    }


def _match_own_images(peers: Peers, metric: Metric, all_options: list[Options]) -> tuple[Matches, _Census]:
    first = all_options[0]
    by_class = any(options.class_metrics for options in all_options)
    needed = {evaluation for options in all_options for evaluation in _averages(options).items()}
    needed |= {(iou_type, "macro") for iou_type in first.iou_type if by_class}
    thresholds, most_detections = first.iou_thresholds, first.max_detection_thresholds[-1]

    parts, labels = [no_matches(len(thresholds))], np.empty(0, np.int64)
    totals = labels, np.empty((0, len(AREA_RANGES)), np.int64)
    has_detections = has_objects = False
    for images in read_images(metric.metric_state, first.iou_type):
        if by_class and len(images.shapes) > 1:
            _require_ordinary_box_areas(images)
        labels, first_object = np.union1d(labels, images.labels), len(images.scores)
        has_detections |= first_object > 0
        has_objects |= first_object < len(images.labels)
        for iou_type, average in needed if len(images.labels) else ():
            number = _EVALUATIONS.index((iou_type, average))
            categories = images.labels * (len(_EVALUATIONS) if average == "macro" else 0) + number
            parts.append(match(images, iou_type, categories, thresholds, most_detections))
            counts = np.zeros((len(categories), len(AREA_RANGES)), np.int64)
            counts[first_object:] = counted_objects(images)
            totals = _total_objects([totals, (categories, counts)])
        del images  # before the next are read

    matches = Matches(*map(np.concatenate, zip(*parts)))
    count = len(matches.scores)
    rows = np.random.default_rng(peers.rank).integers(count or 1, size=min(count, _SAMPLED_MATCHES))
    sample = np.column_stack(
        [matches.categories[rows], -matches.scores[rows], np.full(len(rows), peers.rank), rows]
    )
    return matches, _Census(labels, has_detections, has_objects, *totals, count, sample)


def _require_ordinary_box_areas(images: Images) -> None:
    """Going by class, torchmetrics judges a box by its mask's area. That shows only if one is in no range."""
    if not in_area_ranges(images.shapes["bbox"].areas)[:, 0].all():
        raise NeedsWholeState("a box has a negative or huge area")


def _total_objects(parts: list[tuple[Integers, Integers]]) -> tuple[Integers, Integers]:
    """The distinct categories in order, and the sum of each one's rows."""
    categories, counts = map(np.concatenate, zip(*parts))
    distinct, numbers = np.unique(categories, return_inverse=True)
    sums = [np.bincount(numbers, column, len(distinct)) for column in counts.T]
    return distinct, np.column_stack(sums).astype(np.int64)


def _choose_cuts(everyone: list[_Census]) -> list[list[float]]:
    """Where each segment but the first begins, so that they are about equally long.

    A cut is a sampled match or, if that match's category is small enough to stay whole, only the category.
    """
    world, sample = len(everyone), np.concatenate([one.sample for one in everyone])
    if not len(sample):
        return [[0.0]] * (world - 1)
    weights = np.concatenate(
        [[one.matches / len(one.sample)] * len(one.sample) for one in everyone if one.matches]
    )
    order, segment = np.lexsort(sample.T[::-1]), weights.sum() / world
    cuts = sample[order[weights[order].cumsum().searchsorted(segment * np.arange(1, world))]].tolist()
    return [cut if weights[sample[:, 0] == cut[0]].sum() > segment / 2 else cut[:1] for cut in cuts]


def _shuffle(peers: Peers, matches: Matches, cuts: list[list[float]]) -> Rounds[Matches]:
    """This rank's segment of all the matches. Tied scores go by rank and then by image, as in one process."""
    order = order_by(matches.categories, matches.scores)

    def key(row: int) -> list[float]:
        return [matches.categories[row], -matches.scores[row], peers.rank, row]

    counts = np.diff([0, *(bisect.bisect_left(order, cut, key=key) for cut in cuts), len(order)]).tolist()
    # One table travels faster than five columns.
    sent = np.column_stack(matches._replace(scores=matches.scores.view(np.int64))).take(order, 0)
    (received,) = yield from peers.all_to_all([torch.from_numpy(sent)], counts)
    del sent
    table: Integers = received.numpy()
    table = table.take(order_by(table[:, 0], table[:, 1].view(np.float64)), 0)
    is_right, is_counted = map(np.ascontiguousarray, np.split(table[:, 3:], 2, axis=1))
    return Matches(table[:, 0].copy(), table[:, 1].view(np.float64), table[:, 2].copy(), is_right, is_counted)


def _report(
    options: Options, by_evaluation: dict[tuple[str, str], Floats], labels: Integers
) -> dict[str, Tensor]:
    """As in COCO, a statistic is the mean over the categories that have it, or else -1."""
    report: dict[str, Tensor] = {}
    names = [statistic.name for statistic in list_statistics(options)]
    for iou_type, average in _averages(options).items():
        table = by_evaluation[iou_type, average]
        defined = np.count_nonzero(~np.isnan(table), axis=0)
        means = np.where(defined, np.nansum(table, 0) / defined.clip(1), -1)
        values = dict(zip(names, means[:, None].tolist()))
        for name in ("map", f"mar_{options.max_detection_thresholds[-1]}"):
            by_class = by_evaluation[iou_type, "macro"][:, names.index(name)]
            values[f"{name}_per_class"] = (
                np.nan_to_num(by_class, nan=-1).tolist() if options.class_metrics else [-1]
            )
        prefix = f"{iou_type}_" if len(options.iou_type) > 1 else ""
        report |= {prefix + name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()}
    return report | {"classes": torch.tensor(labels.tolist(), dtype=torch.int32)}


def _why_not(metric: Metric) -> str | None:
    options = _read_options(metric)
    limits = options.max_detection_thresholds
    if options.extended_summary:
        return "extended_summary returns values for every image"
    if limits != sorted(limits) or limits[0] < 1:
        return f"max_detection_thresholds={limits} is not covered"
    if len(set(options.iou_type)) < len(options.iou_type):
        return f"iou_type={options.iou_type} is not covered"
    return None


def _shuffle_key(metric: Metric) -> str:
    return repr([coco_backend_name(metric), *(getattr(metric, option) for option in _MATCHING_OPTIONS)])


def _samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    """Objects of every size, a crowd, a given area, tied scores, and an image without objects."""
    vars(probe).update(box_format="xywh", warn_on_many_detections=False)
    if (
        _read_options(probe).max_detection_thresholds[-1] != 100
    ):  # the backends then differ, which small limits show
        vars(probe).update(max_detection_thresholds=[1, 2, 3])
    boxes = torch.tensor(
        [[4.0, 4, 24, 28], [10, 20, 60, 50], [0, 0, 110, 105], [8, 16, 64, 60], [60, 60, 40, 40]]
    )
    labels, axis = torch.tensor([3, 3, 3, 3, 5]), torch.arange(112.0)

    def shapes(boxes: Tensor) -> dict[str, Tensor]:
        left, top, width, height = boxes[..., None, None].unbind(1)
        masks = ((axis - left) / width - 0.5) ** 4 + ((axis[:, None] - top) / height - 0.5) ** 4 < 0.5**4
        return {"boxes": boxes, "masks": masks}

    detections, truths = [], []
    for objects in (5, 0, 3):
        guesses = boxes.repeat(3, 1) + torch.randint(9, (15, 4), generator=generator)
        scores = torch.randint(5, (15,), generator=generator) / 4
        detections.append(shapes(guesses) | {"labels": labels.repeat(3), "scores": scores})
        truths.append(shapes(boxes[:objects]) | {"labels": labels[:objects]})
    truths[0] |= {"iscrowd": torch.tensor([0, 0, 0, 1, 0]), "area": torch.tensor([0, 0, 0, 0, 500])}
    yield detections, truths


ALGORITHM = Algorithm(
    options={"MeanAveragePrecision": (*_MATCHING_OPTIONS, "average", "class_metrics")},
    compute=_compute,
    samples=_samples,
    break_even_bytes=0,
    item_states=STATES,
    item_bytes=lambda metric: state_bytes(metric.metric_state),
    why_not=_why_not,
    shuffle_key=_shuffle_key,
)
