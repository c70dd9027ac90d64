"""Matches detections to true objects by COCO's rules, for many images at once.

Within an image and class, detections choose in order of score. Each takes the free object that it overlaps
most, and prefers one that counts to one that is ignored. This is repeated for each area range and IoU
threshold, so each of those combinations is a bit of an integer, and one operation serves them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from metricsync.sharded import arrays
from metricsync.sharded.detection.images import Images
from metricsync.sharded.detection.shapes import Boxes, Floats, Integers, Masks, blocks, ranges

Flags = NDArray[np.bool_]
Bits = NDArray[np.int64]  # 16 IoU thresholds for each of the four area ranges

AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_THRESHOLDS_IN_A_WORD = 16
_PAIRS_AT_ONCE = 2**15


class Matches(NamedTuple):
    """A row for each detection. Those with equal categories and scores are in the order of their images."""

    categories: Integers
    scores: Floats
    places: Integers  # by score, among the detections of the same image and category
    is_right: Bits  # a true positive; a column for every 16 thresholds
    is_counted: Bits  # a true or a false positive, and not ignored


class _Pairs(NamedTuple):
    """Detections and the objects that they could match, each detection's in the order that it prefers."""

    detections: Integers
    objects: Integers
    ious: Floats


def match(
    images: Images, iou_type: str, categories: Integers, thresholds: Sequence[float], most_detections: int
) -> Matches:
    """`categories` has one for each row of the images. Rows can match only if theirs are equal."""
    shapes, first_object = images.shapes[iou_type], len(images.scores)
    groups = images.image_numbers * (np.ptp(categories) + 1) + categories
    rows = order_by(groups[:first_object], images.scores)
    if "bbox" not in images.shapes:  # torchmetrics then leaves out the images that have no object
        rows = rows[np.isin(images.image_numbers[rows], images.image_numbers[first_object:])]
    places = _places_in_runs(groups[rows])
    rows, places = rows[places < most_detections], places[places < most_detections]

    least_ious = np.minimum(thresholds, 1 - 1e-10)
    pairs = _find_pairs(images, shapes, groups, rows, least_ious.min())
    object_counts = _for_every_threshold(counted_objects(images))
    is_right, is_matched = np.stack(
        [
            _choose(pairs, _passed(pairs.ious, some), groups[rows], object_counts, images.is_crowd)
            for some in np.split(least_ious, range(0, len(least_ious), _THRESHOLDS_IN_A_WORD)[1:])
        ],
        axis=-1,
    )
    # A detection without a match is a false positive only in the ranges of its own area.
    is_wrong = ~is_matched & _for_every_threshold(in_area_ranges(shapes.areas[rows]))[:, None]
    return Matches(categories[rows], images.scores[rows], places, is_right, is_right | is_wrong)


def no_matches(thresholds: int) -> Matches:
    bits = np.empty((0, -(-thresholds // _THRESHOLDS_IN_A_WORD)), np.int64)
    return Matches(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), bits, bits)


def in_area_ranges(areas: Floats) -> Flags:
    """By row and area range."""
    return np.column_stack([(low <= areas) & (areas <= high) for low, high in AREA_RANGES.values()])


def counted_objects(images: Images) -> Flags:
    """By object and area range, whether it should be found. A detection that matches another is ignored."""
    return in_area_ranges(images.object_areas) & ~images.is_crowd[:, None]


def order_by(keys: Integers, scores: Floats) -> Integers:
    """The rows in order of their keys, then from the highest score down, and then as they are given."""
    exact = torch.from_numpy(-scores)
    narrow = exact.float()  # sorts several times as fast
    by_score = arrays.stable_order(narrow if np.array_equal(narrow.numpy(), exact.numpy()) else exact).numpy()
    return np.asarray(by_score[arrays.stable_order(torch.from_numpy(keys[by_score])).numpy()])


def bits_of(bits: Bits, area_range: int) -> NDArray[np.uint16]:
    """One area range's bits, by word and row."""
    return bits.view(np.uint16)[:, area_range :: len(AREA_RANGES)].T


def unpack(words: NDArray[np.uint16], thresholds: int) -> Flags:
    """The same bits, by threshold and row."""
    word, bit = np.divmod(np.arange(thresholds, dtype=np.uint16), _THRESHOLDS_IN_A_WORD)
    return np.asarray(words[word] & (1 << bit)[:, None] != 0)


def _for_every_threshold(by_area_range: Flags) -> Bits:
    return (by_area_range * np.uint16(0xFFFF)).view(np.int64).ravel()


def _passed(ious: Floats, thresholds: Floats) -> Bits:
    """The bits of the thresholds that each IoU reaches, in every area range."""
    word = (1 << np.arange(len(thresholds))) @ (ious >= thresholds[:, None])
    return np.asarray(word.astype(np.uint16).repeat(len(AREA_RANGES)).view(np.int64))


def _places_in_runs(keys: Integers) -> Integers:
    """How many equal keys stand just before each one."""
    places = np.arange(len(keys))
    return places - np.maximum.accumulate(places * (keys != np.roll(keys, 1)))


def _find_pairs(
    images: Images, shapes: Boxes | Masks, groups: Integers, rows: Integers, least_iou: float
) -> _Pairs:
    """Each of the rows, with each object of its group that it overlaps by at least the IoU."""
    first_object = len(images.scores)
    by_group = groups[first_object:].argsort(kind="stable")
    object_groups = groups[first_object:][by_group]
    starts, stops = (object_groups.searchsorted(groups[rows], side) for side in ("left", "right"))
    counts = stops - starts

    found = [_Pairs(rows[:0], rows[:0], np.empty(0))]
    for block in blocks(counts, _PAIRS_AT_ONCE):
        detections = np.arange(block.start, block.stop).repeat(counts[block])
        objects = by_group[ranges(starts[block], counts[block])]
        first, second, is_crowd = rows[detections], objects + first_object, images.is_crowd[objects]
        # A crowd may be of any size, so only the detection's own area counts as the union.
        own, other = shapes.areas[first], shapes.areas[second]
        common = shapes.intersections(first, second, least_iou * np.maximum(own, other * ~is_crowd))
        union = np.where(is_crowd, own, own + other - common)
        ious = np.divide(common, union, out=np.zeros(len(common)), where=common > 0)
        (kept,) = (ious >= least_iou).nonzero()
        kept = kept[::-1]  # of objects with equal IoUs, COCO takes the last
        kept = kept[order_by(detections[kept], ious[kept])]
        found.append(_Pairs(detections[kept], objects[kept], ious[kept]))
    return _Pairs(*map(np.concatenate, zip(*found)))


def _choose(pairs: _Pairs, passed: Bits, groups: Integers, object_counts: Bits, is_crowd: Flags) -> Bits:
    """Two rows of bits: where each detection matches an object that counts, and where it matches any.

    A detection goes through its pairs twice, first for the bits in which the object counts, and then for the
    rest. A turn takes the next such offer of every group, so no detection or object is in it twice.
    """
    first_turns = 2 * _places_in_runs(groups[pairs.detections]) - _places_in_runs(pairs.detections)
    turns = np.concatenate([first_turns, first_turns + np.bincount(pairs.detections)[pairs.detections]])
    counts = object_counts[pairs.objects]
    order = turns.argsort()
    offers = np.concatenate([passed & counts, passed & ~counts])[order]
    detections, objects = np.tile(pairs.detections, 2)[order], np.tile(pairs.objects, 2)[order]
    can_be_used_up = np.where(is_crowd[objects], 0, -1)

    is_right, is_matched = result = np.zeros((2, len(groups)), np.int64)
    is_taken = np.zeros(len(is_crowd), np.int64)
    for start, stop in pairwise([0, *np.bincount(turns).cumsum().tolist()]):
        detection, target = detections[start:stop], objects[start:stop]
        won = offers[start:stop] & ~(is_matched[detection] | is_taken[target])
        is_matched[detection] |= won
        is_right[detection] |= won & object_counts[target]
        is_taken[target] |= won & can_be_used_up[start:stop]
    return result
