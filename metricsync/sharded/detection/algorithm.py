"""The steps of a MeanAveragePrecision's compute that involve the other ranks, and its result.

`_compute` has each rank match its own images, and then shuffles the matches into order of category and score.
Each rank then holds one segment of that order, so only its first and its last category can continue on other
ranks. `summarize` turns the segments into COCO's twelve numbers. Each is a sum over the true positives, and a
rank adds up its own. Its tables have a cell for each precision-recall curve: by selection, IoU threshold and
category.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat.torchmetrics_names import coco_backend_name
from metricsync.sharded.algorithm import Algorithm, Computed, NeedsWholeState, SharedStates, read_options
from metricsync.sharded.detection.images import (
    STATES,
    Flags,
    Floats,
    Images,
    Integers,
    ranges,
    read_images,
    state_bytes,
)
from metricsync.sharded.detection.matching import (
    AREA_RANGES,
    Matches,
    bits_of,
    counted_objects,
    in_area_ranges,
    match,
    no_matches,
    order_by,
    unpack,
)
from metricsync.sharded.shuffle import Peers, Rounds
from metricsync.wire import record

_Number = TypeVar("_Number", np.int64, np.float64)


@dataclass(frozen=True)
class Options:
    """The options of a MeanAveragePrecision."""

    backend: str
    iou_type: tuple[str, ...]
    iou_thresholds: list[float]
    rec_thresholds: list[float]
    max_detection_thresholds: list[int]
    average: str
    class_metrics: bool
    extended_summary: bool


class Selection(NamedTuple):
    """Which objects and detections a curve is about."""

    area_range: int
    limit: int  # of the detections in each image and category


class Statistic(NamedTuple):
    name: str
    is_precision: bool  # or else recall
    selection: Selection
    thresholds: Flags  # those that it is the mean over


def list_statistics(options: Options) -> list[Statistic]:
    """In the order of torchmetrics' result."""
    limits, thresholds = options.max_detection_thresholds, np.array(options.iou_thresholds)
    every, whole = np.ones(len(thresholds), bool), Selection(0, limits[-1])
    sizes = {name: Selection(number, limits[-1]) for number, name in enumerate(AREA_RANGES) if name != "all"}
    main = Statistic("map", True, whole, every)
    if options.backend == "pycocotools":  # it reports mAP at 100 detections, or else not at all
        main = (
            main._replace(selection=Selection(0, 100)) if 100 in limits else main._replace(thresholds=~every)
        )
    return [
        main,
        Statistic("map_50", True, whole, thresholds == 0.5),
        Statistic("map_75", True, whole, thresholds == 0.75),
        *(Statistic(f"map_{name}", True, selection, every) for name, selection in sizes.items()),
        *(Statistic(f"mar_{limit}", False, Selection(0, limit), every) for limit in limits),
        *(Statistic(f"mar_{name}", False, selection, every) for name, selection in sizes.items()),
    ]


def summarize(
    peers: Peers,
    options: Options,
    matches: Matches,
    categories: Integers,
    objects: Integers,
    splits_a_category: bool,
) -> Rounds[Floats]:
    """Each category's statistics, with nan for those that it lacks.

    Args:
        matches: This rank's segment.
        categories: Those of all ranks, in order.
        objects: How many count on all ranks, by category and area range.
        splits_a_category: Whether any category continues from one rank's segment into the next.
    """
    statistics = list_statistics(options)
    selections = list(dict.fromkeys(statistic.selection for statistic in statistics))
    mine, starts = np.unique(categories.searchsorted(matches.categories), return_index=True)
    for_precision = {statistic.selection for statistic in statistics if statistic.is_precision}
    only_right = matches._replace(is_counted=matches.is_right)  # all that recall depends on
    tables, positions = zip(
        *(
            _count(
                matches if selection in for_precision else only_right,
                starts,
                selection,
                len(options.iou_thresholds),
            )
            for selection in selections
        )
    )
    counts, seen = np.stack(tables, axis=1), np.concatenate(positions)
    wanted = objects[mine].T[[selection.area_range for selection in selections], None].clip(1)
    neighbours = peers if splits_a_category else Peers(None)
    precision = yield from _average_precisions(neighbours, options, mine, counts, seen, wanted)
    recall = counts[0] / wanted

    shares = np.full((len(mine), len(statistics)), np.nan)
    for column, (_, is_precision, selection, thresholds) in enumerate(statistics):
        if thresholds.any():
            table = (precision if is_precision else recall)[selections.index(selection)]
            shares[:, column] = table[thresholds].mean(0)
    totals = np.zeros((len(categories), len(statistics)))
    for theirs, their_shares in (yield from peers.all_gather((mine, shares))):
        totals[theirs] += their_shares
    has_objects = objects[:, [statistic.selection.area_range for statistic in statistics]] > 0
    return np.where(has_objects & [statistic.thresholds.any() for statistic in statistics], totals, np.nan)


def _count(
    matches: Matches, starts: Integers, selection: Selection, thresholds: int
) -> tuple[Integers, Integers]:
    """The true positives and all that count in each cell, and each true positive's position among those."""
    right_bits, counted_bits = (
        bits_of(bits, selection.area_range) for bits in (matches.is_right, matches.is_counted)
    )
    (rows,) = (counted_bits.any(0) & (matches.positions < selection.limit)).nonzero()
    (counted,) = unpack(counted_bits.take(rows, 1), thresholds).ravel().nonzero()
    (right,) = unpack(right_bits.take(rows, 1), thresholds).take(counted).nonzero()
    # Where the cells start and end among the rows of all thresholds, among those counted, and those right.
    cell_starts = len(rows) * np.arange(thresholds)[:, None] + rows.searchsorted(starts)
    counted_bounds = counted.searchsorted(np.append(cell_starts, len(rows) * thresholds))
    bounds = np.stack([right.searchsorted(counted_bounds), counted_bounds])
    sizes = bounds[:, 1:] - bounds[:, :-1]
    return sizes.reshape(2, *cell_starts.shape), right + 1 - counted_bounds[:-1].repeat(sizes[0])


def _average_precisions(
    peers: Peers, options: Options, mine: Integers, counts: Integers, seen: Integers, wanted: Integers
) -> Rounds[Floats]:
    """This rank's share of each curve's mean precision at the recall thresholds."""
    above, below = yield from _from_neighbours(peers, mine, counts, np.add)
    sizes = counts[0].ravel()
    cells = np.arange(len(sizes)).repeat(sizes)
    found = ranges(above[0].ravel() + 1, sizes)
    precision = found / (seen + above[1].ravel()[cells])

    # Each point takes the best precision from there on. Taking off the cell's number keeps the curves apart.
    precision = np.maximum.accumulate((precision - cells)[::-1])[::-1] + cells
    best = np.zeros(len(sizes))
    best[sizes > 0] = precision[(sizes.cumsum() - sizes)[sizes > 0]]
    _, best_below = yield from _from_neighbours(peers, mine, best.reshape(counts[0].shape), np.maximum)
    precision = np.maximum(precision, best_below.ravel()[cells])

    # A recall threshold takes the precision of the first point that reaches it.
    wanted_here = np.broadcast_to(wanted, counts[0].shape).ravel()[cells]
    recall, recall_before = found / wanted_here, np.where(found > 1, (found - 1) / wanted_here, -np.inf)
    levels = np.array(options.rec_thresholds, np.float64)
    ascending = np.sort(levels)
    reached = ascending.searchsorted(recall, "right") - ascending.searchsorted(recall_before, "right")
    # pycocotools stops at the first threshold that is missed, even if lower ones follow.
    if options.backend == "pycocotools":
        final_recall = ((above + counts + below)[0] / wanted).ravel()
        for level, highest_so_far in zip(levels, np.maximum.accumulate(levels)):
            if level < highest_so_far:
                reached -= (
                    (recall_before < level) & (level <= recall) & (final_recall < highest_so_far)[cells]
                )
    return np.bincount(cells, precision * reached, len(sizes)).reshape(counts[0].shape) / len(levels)


def _from_neighbours(
    peers: Peers, mine: Integers, table: NDArray[_Number], combine: np.ufunc
) -> Rounds[NDArray[_Number]]:
    """Two tables like this one: what earlier ranks have for the same categories, and what later ones have."""
    ends = sorted({0, len(mine) - 1}) if len(mine) else []
    columns = dict(zip(mine[ends].tolist(), ends))
    result = np.zeros((2, *table.shape), table.dtype)
    for rank, (theirs, tables) in enumerate((yield from peers.all_gather((list(columns), table[..., ends])))):
        for end, category in enumerate(theirs):
            if rank != peers.rank and category in columns:
                so_far = result[int(rank > peers.rank), ..., columns[category]]
                combine(so_far, tables[..., end], out=so_far)
    return result


_MATCHING_OPTIONS = ("iou_type", "iou_thresholds", "rec_thresholds", "max_detection_thresholds")
_SAMPLED_MATCHES = 128  # from each rank, to choose the boundaries between the ranks' segments

# A category is a label in one of these evaluations, so that all of them share one shuffle.
_EVALUATIONS = [("bbox", "macro"), ("bbox", "micro"), ("segm", "macro"), ("segm", "micro")]


@record
class _RankReport(NamedTuple):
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
    matches, own_report = _match_own_images(peers, shared.metrics[0], all_options)
    reports = yield from peers.all_gather(own_report)
    has_both = any(report.has_detections for report in reports) and any(
        report.has_objects for report in reports
    )
    labels = np.unique(np.concatenate([report.labels for report in reports]))
    if not len(labels) or not (has_both or "bbox" in first.iou_type):
        raise NeedsWholeState("there is nothing to match")

    categories, objects = _total_objects([(report.categories, report.objects) for report in reports])
    cuts = _choose_cuts(reports)
    matches = yield from _shuffle(peers, matches, cuts)
    splits_a_category = any(len(cut) > 1 for cut in cuts)
    statistics = yield from summarize(peers, first, matches, categories, objects, splits_a_category)
    by_evaluation = {
        evaluation: statistics[categories % len(_EVALUATIONS) == number]
        for number, evaluation in enumerate(_EVALUATIONS)
    }
    return [Computed(functools.partial(_report, options, by_evaluation, labels)) for options in all_options]


def _averages(options: Options) -> dict[str, str]:
    """The average that torchmetrics takes for each IoU type. With class_metrics, later types get macro."""
    return {
        iou_type: "macro" if number and options.class_metrics else options.average
        for number, iou_type in enumerate(options.iou_type)
    }


def _match_own_images(
    peers: Peers, metric: Metric, all_options: list[Options]
) -> tuple[Matches, _RankReport]:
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
    return matches, _RankReport(labels, has_detections, has_objects, *totals, count, sample)


def _require_ordinary_box_areas(images: Images) -> None:
    """With class_metrics and both IoU types, torchmetrics gives a detected box the area of its mask.

    That changes the result only if the box's own area is in no range, so such data is gathered instead.
    """
    if not in_area_ranges(images.shapes["bbox"].areas)[:, 0].all():
        raise NeedsWholeState("a box has a negative or huge area")


def _total_objects(parts: list[tuple[Integers, Integers]]) -> tuple[Integers, Integers]:
    """The distinct categories in order, and the sum of each one's rows."""
    categories, counts = map(np.concatenate, zip(*parts))
    distinct, numbers = np.unique(categories, return_inverse=True)
    sums = [np.bincount(numbers, column, len(distinct)) for column in counts.T]
    return distinct, np.column_stack(sums).astype(np.int64)


def _choose_cuts(reports: list[_RankReport]) -> list[list[float]]:
    """Where each segment but the first begins, so that they are about equally long.

    A cut is a sampled match or, if that match's category is small enough to stay whole, only the category.
    """
    world, sample = len(reports), np.concatenate([report.sample for report in reports])
    if not len(sample):
        return [[0.0]] * (world - 1)
    weights = np.concatenate(
        [[report.matches / len(report.sample)] * len(report.sample) for report in reports if report.matches]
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


def _samples(probe: Metric, generator: torch.Generator) -> Iterator[tuple[object, ...]]:
    """Objects of every size, a crowd, a given area, tied scores, and an image without objects."""
    vars(probe).update(box_format="xywh", warn_on_many_detections=False)
    # With a limit other than 100 the backends differ, and small limits show that on little data.
    if _read_options(probe).max_detection_thresholds[-1] != 100:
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
