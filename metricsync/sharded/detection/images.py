"""The states of a MeanAveragePrecision, which hold an item for each image, as flat arrays.

`Boxes` and `Masks` give their areas, and how much chosen pairs of them overlap.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metricsync.sharded.algorithm import NeedsWholeState

_RUNS_AT_ONCE = 2**13  # so that the arrays stay in the cache
_BOX_STATES = ("detection_box", "groundtruth_box")
_MASK_STATES = ("detection_mask", "groundtruth_mask")
_OTHER_STATES = (
    "detection_labels",
    "detection_scores",
    "groundtruth_labels",
    "groundtruth_crowds",
    "groundtruth_area",
)
_BYTES_AT_ONCE = 2**18
_BYTES_OF_A_BOX = 28  # with its label and score

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


def blocks(costs: Integers, budget: int) -> Iterator[slice]:
    """Cut items into runs that cost about the budget each. An item is never cut."""
    spent_before = costs.cumsum() - costs
    starts = np.flatnonzero(np.diff(spent_before // budget, prepend=-1))
    return (slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(costs)]))


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each start and length, end to end."""
    numbers: Integers = (starts - lengths.cumsum() + lengths).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers


class Boxes:
    """Rows of left, top, width and height. The arithmetic is pycocotools', so that IoUs round alike."""

    def __init__(self, rows: Floats) -> None:
        left, top, width, height = np.ascontiguousarray(rows.T)
        self.areas: Floats = width * height
        self._axes = (left, left + width), (top, top + height)

    def ious(
        self, detections: Integers, counts: Integers, objects: Integers, is_crowd: Flags, least: float
    ) -> Floats:
        """Each detection's IoU with its `count` objects, end to end. One under `least` may come out as 0."""
        common = np.ones(len(objects))
        for low, high in self._axes:
            overlap = np.minimum(high[detections].repeat(counts), high.take(objects))
            overlap -= np.maximum(low[detections].repeat(counts), low.take(objects))
            common *= overlap.clip(0, out=overlap)
        return _over_union(common, self.areas[detections].repeat(counts), self.areas.take(objects), is_crowd)


def _over_union(common: Floats, own: Floats, other: Floats, is_crowd: Flags) -> Floats:
    """A crowd may be of any size, so only the detection's own area counts as the union with one."""
    union = np.where(is_crowd, own, own + other - common)
    ious: Floats = np.divide(common, union, out=common, where=common > 0)
    return ious


class Masks:
    """Masks in COCO's run-length code, which are never turned back into pixels.

    A mask's pixels, column after column, are a line on which some runs are set. The masks' lines are laid
    end to end, so that one function gives the number of set pixels before any point of any mask.
    """

    def __init__(self, codes: Sequence[bytes]) -> None:
        gaps, runs, self._run_counts = _read_runs(codes)
        # Each run has two edges, where it starts and where it stops. Edge 0 is the start of the line.
        self._edges, self._set_before = np.zeros((2, 2 * len(runs) + 1))
        self._edges[2::2] = np.cumsum(gaps + runs)
        self._edges[1::2] = self._edges[2::2] - runs
        self._set_before[2::2] = np.cumsum(runs)
        self._set_before[1::2] = self._set_before[:-1:2]
        last_runs = self._run_counts.cumsum() - 1
        self._first_edges = 2 * (last_runs - self._run_counts) + 3
        ends_with_gap = (runs[last_runs] == 0) & (self._run_counts > 1)
        self._last_edges = 2 * (last_runs - ends_with_gap) + 2
        self._origins = self._edges[self._first_edges - 1]
        self.areas: Floats = self._set_before[self._last_edges] - self._set_before[self._first_edges]

    def ious(
        self, detections: Integers, counts: Integers, objects: Integers, is_crowd: Flags, least: float
    ) -> Floats:
        """As for boxes."""
        detections = detections.repeat(counts)
        own, other = self.areas[detections], self.areas[objects]
        common = self.intersections(detections, objects, least * np.maximum(own, other * ~is_crowd))
        return _over_union(common, own, other, is_crowd)

    def intersections(self, first: Integers, second: Integers, least: Floats) -> Floats:
        """The pixels that each pair has in common. Where they are fewer than `least`, the result may be 0.

        The masks of a pair must be of one size.
        """
        most = np.minimum(self._within_span(first, second), self._within_span(second, first))
        (promising,) = (most + 1 >= least).nonzero()  # one pixel to spare, as `least` is rounded
        common = np.zeros(len(first))
        for block in blocks(self._run_counts[first[promising]], _RUNS_AT_ONCE):
            pairs = promising[block]
            common[pairs] = self._within_runs(first[pairs], second[pairs])
        return common

    def _within_span(self, first: Integers, second: Integers) -> Floats:
        """The second mask's pixels that lie between the first mask's first pixel and its last."""
        span = np.column_stack([self._first_edges[first], self._last_edges[first]])
        shifts = self._origins[second] - self._origins[first]
        before = np.interp(self._edges[span] + shifts[:, None], self._edges, self._set_before)
        return np.asarray(before[:, 1] - before[:, 0])

    def _within_runs(self, first: Integers, second: Integers) -> Floats:
        """The second mask's pixels that lie in the first mask's runs."""
        runs = self._run_counts[first]
        points = self._edges[ranges(self._first_edges[first], 2 * runs)]
        points += (self._origins[second] - self._origins[first]).repeat(2 * runs)
        before = np.interp(points, self._edges, self._set_before)
        return np.add.reduceat(before[1::2] - before[::2], runs.cumsum() - runs)


def _read_runs(codes: Sequence[bytes]) -> tuple[Integers, Integers, Integers]:
    """The gap before each run of set pixels, that run's length, and how many runs each mask has.

    A code lists the lengths of gaps and runs in turn. From the fourth on, it gives each as the change from
    the last of its kind. A mask that ends with a gap gets an empty run after it.
    """
    numbers, counts = _read_numbers(codes)
    ends_with_gap = counts % 2 == 1
    numbers = np.insert(numbers, counts.cumsum()[ends_with_gap], 0)
    run_counts = (counts + 1) // 2
    first_runs = run_counts.cumsum() - run_counts
    whole_gaps = np.sort(np.concatenate([first_runs, first_runs[run_counts > 1] + 1]))
    gaps, runs = _add_up(numbers[::2], whole_gaps), _add_up(numbers[1::2], first_runs)
    runs[(first_runs + run_counts - 1)[ends_with_gap]] = 0
    return gaps, runs, run_counts


def _read_numbers(codes: Sequence[bytes]) -> tuple[NDArray[np.int32], Integers]:
    """The numbers in the codes, and how many each code has.

    A character is 48, plus five bits of a signed number, lowest first, plus 32 if the number goes on.
    """
    digits = np.frombuffer(b"".join(codes), np.int8) - 48
    goes_on = digits >= 32
    numbers = ((digits[~goes_on] ^ 16) - 16).astype(np.int32)  # each one's highest digit, which has the sign
    (lower,) = goes_on.nonzero()
    owners = lower - np.arange(len(lower))
    below_highest = owners.searchsorted(owners, "right") - np.arange(len(lower))
    for depth in range(1, below_highest.max(initial=0) + 1):
        (now,) = (below_highest == depth).nonzero()
        numbers[owners[now]] = 32 * numbers[owners[now]] + (digits[lower[now]] & 31)
    code_ends = np.fromiter(map(len, codes), np.int64).cumsum()
    return numbers, np.diff(code_ends - lower.searchsorted(code_ends), prepend=0)


def _add_up(changes: NDArray[np.int32], restarts: Integers) -> Integers:
    """Running sums, which start anew at the given indices."""
    sums = changes.astype(np.int64)
    sums[restarts[1:]] -= np.add.reduceat(sums, restarts)[:-1]
    return sums.cumsum(out=sums)


STATES = _BOX_STATES + _MASK_STATES + _OTHER_STATES

_LABEL_DTYPES = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


class Images(NamedTuple):
    """Some images. Their detections are the first rows, and their true objects are the rest."""

    image_numbers: Integers
    labels: Integers
    shapes: dict[str, Boxes | Masks]  # by IoU type
    scores: Floats  # of the detections
    is_crowd: NDArray[np.bool_]  # of the objects
    object_areas: Floats


def state_bytes(states: Mapping[str, Any]) -> int:
    """About the size of this rank's states."""
    labels = states["detection_labels"] + states["groundtruth_labels"]
    masks = states["detection_mask"] + states["groundtruth_mask"]
    return _BYTES_OF_A_BOX * sum(map(Tensor.numel, labels)) + sum(map(_code_bytes, masks))


def read_images(states: Mapping[str, Any], iou_types: Sequence[str]) -> Iterator[Images]:
    """This rank's images, a few at a time, so that the work on them needs little memory.

    Raises NeedsWholeState for data that torchmetrics would refuse, or read in some other way.
    """
    in_use = _OTHER_STATES + _BOX_STATES * ("bbox" in iou_types)
    in_use += _MASK_STATES * ("segm" in iou_types)
    states = {name: states[name] for name in STATES}
    count = len(states["detection_labels"])
    _require(all(len(items) == count * (name in in_use) for name, items in states.items()), "lists of images")
    types = {cls for name in in_use if name not in _MASK_STATES for cls in set(map(type, states[name]))}
    _require(all(issubclass(cls, Tensor) for cls in types), "items")

    sizes = _BYTES_OF_A_BOX * (_lengths(states["detection_labels"]) + _lengths(states["groundtruth_labels"]))
    for name in _MASK_STATES if "segm" in iou_types else ():
        sizes += np.fromiter(map(_code_bytes, states[name]), np.int64)
    for block in blocks(sizes, _BYTES_AT_ONCE):
        yield _read_block({name: items[block] for name, items in states.items()})


def _read_block(states: dict[str, list[Any]]) -> Images:
    labels = states["detection_labels"] + states["groundtruth_labels"]
    counts = _lengths(labels)
    detections, objects = np.split(counts, 2)
    image_numbers = np.tile(np.arange(len(objects)), 2).repeat(counts)

    flat_labels = _join(labels, counts, "labels", _LABEL_DTYPES)
    _require((abs(flat_labels) < 2**31).all(), "labels")
    float_dtypes = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    scores = _join(states["detection_scores"], detections, "scores", float_dtypes)
    _require(not np.isnan(scores).any(), "scores")
    crowds = _join(states["groundtruth_crowds"], objects, "iscrowd")
    _require(((crowds == 0) | (crowds == 1)).all(), "iscrowd")

    shapes: dict[str, Boxes | Masks] = {}
    if boxes := states["detection_box"] + states["groundtruth_box"]:
        rows = _join(boxes, counts, "boxes", row_shape=(4,))
        _require((abs(rows) < 1e150).all(), "boxes")  # not nan, and no area overflows
        shapes["bbox"] = Boxes(rows)
    if masks := states["detection_mask"] + states["groundtruth_mask"]:
        _require(list(map(len, masks)) == counts.tolist(), "masks")
        for detected, true in zip(states["detection_mask"], states["groundtruth_mask"]):
            _require(len({size for size, _ in (*detected, *true)}) <= 1, "sizes of masks")
        shapes["segm"] = Masks([code for image in masks for _, code in image])

    # With both IoU types, torchmetrics gives an object the area of its mask, also when it matches boxes.
    own_areas = shapes["segm" if masks else "bbox"].areas[len(scores) :]
    given_areas = _join(states["groundtruth_area"], objects, "areas")
    areas = np.where(given_areas > 0, given_areas, own_areas)
    return Images(image_numbers, flat_labels.astype(np.int64), shapes, scores, crowds == 1, areas)


def _join(
    items: list[Tensor],
    counts: Integers,
    what: str,
    dtypes: set[torch.dtype] | None = None,
    row_shape: tuple[int, ...] = (),
) -> Floats:
    """The images' rows end to end. An image without any may have a tensor of any shape and dtype."""
    items = list(itertools.compress(items, counts.tolist()))
    _require([item.shape for item in items] == [(n, *row_shape) for n in counts.tolist() if n], what)
    kinds = {(item.dtype, item.device) for item in items}
    _require(dtypes is None or all(dtype in dtypes for dtype, _ in kinds), what)
    if len(kinds) > 1:  # joined as they are, integers could be rounded to a narrow float
        items = [item.cpu().double() for item in items]
    return torch.cat(items).detach().cpu().double().numpy() if items else np.empty((0, *row_shape))


def _lengths(labels: list[Tensor]) -> Integers:
    return np.fromiter(map(Tensor.numel, labels), np.int64)


def _code_bytes(masks: tuple[tuple[tuple[int, int], bytes], ...]) -> int:
    return sum([len(code) for _, code in masks])


def _require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise NeedsWholeState(f"it holds unusual {what}")
