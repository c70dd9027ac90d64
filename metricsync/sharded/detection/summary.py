"""COCO's twelve summary numbers, from the precision-recall curve of each category and IoU threshold.

A rank holds a segment of the matches, in order of category and score, so only its first and its last category
can go on in other ranks. Every number is a sum over the true positives, and a rank adds up its own.
Tables here have a cell for each curve: by selection, IoU threshold and category.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metricsync.sharded.detection.images import Flags, Floats, Integers, ranges
from metricsync.sharded.detection.matching import AREA_RANGES, Matches, bits_of, unpack
from metricsync.sharded.shuffle import Peers, Rounds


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
        splits_a_category: Whether any category goes on from one rank's segment into the next.
    """
    statistics = list_statistics(options)
    selections = list(dict.fromkeys(statistic.selection for statistic in statistics))
    mine, starts = np.unique(categories.searchsorted(matches.categories), return_index=True)
    for_precision = {statistic.selection for statistic in statistics if statistic.is_precision}
    only_right = matches._replace(is_counted=matches.is_right)  # all that recall depends on
    tables, positions = zip(
        *(
            _count(matches if one in for_precision else only_right, starts, one, len(options.iou_thresholds))
            for one in selections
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
        bits_of(one, selection.area_range) for one in (matches.is_right, matches.is_counted)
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
    reached = np.sort(levels).searchsorted(recall, "right") - np.sort(levels).searchsorted(
        recall_before, "right"
    )
    if (
        options.backend == "pycocotools"
    ):  # it stops at the first threshold that is missed, even if lower ones follow
        final_recall = ((above + counts + below)[0] / wanted).ravel()
        for level, highest_so_far in zip(levels, np.maximum.accumulate(levels)):
            if level < highest_so_far:
                reached -= (
                    (recall_before < level) & (level <= recall) & (final_recall < highest_so_far)[cells]
                )
    return np.bincount(cells, precision * reached, len(sizes)).reshape(counts[0].shape) / len(levels)


def _from_neighbours(
    peers: Peers, mine: Integers, table: NDArray[Any], combine: np.ufunc
) -> Rounds[NDArray[Any]]:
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
