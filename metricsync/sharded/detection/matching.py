"""Matches detections to true objects by COCO's rules, for many images at once.

Within an image and class, detections choose in order of score. Each takes the free object that it overlaps
most, and prefers one that counts to one that is ignored. This is repeated for each area range and IoU
threshold, so each of those combinations is a bit of an integer, and one operation serves them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from metricsync.sharded import arrays
from metricsync.sharded.detection.images import Boxes, Flags, Floats, Images, Integers, Masks, blocks, ranges

Bits = NDArray[np.int64]  # 16 IoU thresholds for each of the four area ranges

AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_THRESHOLDS_IN_A_WORD = 16
_PAIRS_AT_ONCE = 2**15


class Matches(NamedTuple):
    """A row for each detection. Those with equal categories and scores are in the order of their images."""

    categories: Integers
    scores: Floats
    positions: Integers  # by score, among the detections of the same image and category
    is_right: Bits  # a true positive; a column for every 16 thresholds
    is_counted: Bits  # a true or a false positive, and not ignored


class _Pairs(NamedTuple):
    """The objects that each detection could match: one detection after another, and the best first."""

    counts: Integers  # of each detection's pairs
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
    positions = _positions_in_runs(groups[rows])
    rows, positions = rows[positions < most_detections], positions[positions < most_detections]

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
    return Matches(categories[rows], images.scores[rows], positions, is_right, is_right | is_wrong)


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
    order = thresholds.argsort()
    words = np.append(0, (1 << order).cumsum()).astype(np.uint16)  # by the number of thresholds reached
    bits: Bits = words.repeat(len(AREA_RANGES)).view(np.int64)
    return bits.take(thresholds[order].searchsorted(ious, "right"))


def _positions_in_runs(keys: Integers) -> Integers:
    """How many equal keys stand just before each one."""
    positions = np.arange(len(keys))
    return positions - np.maximum.accumulate(positions * (keys != np.roll(keys, 1)))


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
        objects = by_group.take(ranges(starts[block], counts[block]))
        is_crowd = images.is_crowd.take(objects)
        ious = shapes.ious(rows[block], counts[block], objects + first_object, is_crowd, least_iou)
        (kept,) = (ious >= least_iou).nonzero()
        sizes = np.diff(kept.searchsorted(counts[block].cumsum()), prepend=0)
        kept = kept.take(_best_first(np.arange(len(sizes)).repeat(sizes), ious.take(kept)))
        found.append(_Pairs(sizes, objects.take(kept), ious.take(kept)))
    return _Pairs(*map(np.concatenate, zip(*found)))


def _best_first(detections: Integers, ious: Floats) -> Integers:
    """The order that sorts each detection's pairs by descending IoU. `detections` is sorted already.

    Of objects with equal IoUs, COCO takes the last, so that one comes first.
    """
    if not len(ious):
        return detections
    # numpy sorts integers ten times as fast as it finds a stable order of floats. So each pair becomes one
    # integer: its detection, then its IoU rounded to the bits that are left, then its own index.
    index_bits = len(ious).bit_length()
    iou_bits = 63 - index_bits - int(detections[-1]).bit_length()
    keys = (ious * (2.0 ** (iou_bits - 1) / max(ious.max(), 1))).astype(np.int64)
    keys -= detections << iou_bits
    keys <<= index_bits
    keys += np.arange(len(keys))
    keys.sort()
    order: Integers = keys[::-1] & (2**index_bits - 1)
    ordered = ious.take(order)
    if ((ordered[1:] > ordered[:-1]) & (detections[1:] == detections[:-1])).any():  # two were rounded alike
        return np.lexsort((ious, -detections))[::-1]
    return order


def _choose(pairs: _Pairs, passed: Bits, groups: Integers, object_counts: Bits, is_crowd: Flags) -> Bits:
    """Two rows of bits: where each detection matches an object that counts, and where it matches any.

    In each turn, the next detection of every group chooses, so no two of them want the same object. A
    detection's free objects are listed twice, first with the bits in which the object counts, and then with
    all their bits. Each bit goes to the first entry of that list that has it.
    """
    is_right, is_matched = result = np.zeros((2, len(groups)), np.int64)
    is_free = np.full(len(is_crowd), -1, np.int64)
    can_be_used_up = np.where(is_crowd, 0, -1)
    starts = pairs.counts.cumsum() - pairs.counts
    lasts = starts + pairs.counts - 1
    for detections, width in _turns(pairs.counts, groups):
        # A short list is padded with its last pair, which cannot win a bit a second time.
        table = np.minimum(starts[detections, None] + np.arange(width), lasts[detections, None])
        objects = pairs.objects.take(table)
        offers = passed.take(table) & is_free.take(objects)
        counted = offers & object_counts.take(objects)
        nothing = np.zeros((len(detections), 1), np.int64)
        so_far = np.bitwise_or.accumulate(np.concatenate([nothing, counted, offers], axis=1), axis=1)
        is_right[detections], is_matched[detections] = so_far[:, width], so_far[:, -1]
        changes = so_far[:, 1:] ^ so_far[:, :-1]
        won = (changes[:, :width] | changes[:, width:]).ravel()
        (winners,) = (won != 0).nonzero()
        taken = objects.take(winners)
        is_free[taken] ^= won.take(winners) & can_be_used_up.take(taken)
    return result


def _turns(counts: Integers, groups: Integers) -> Iterator[tuple[Integers, int]]:
    """The detections that choose together, and the most pairs that one of them has.

    Those with far more pairs than the others get a turn of their own, so that little padding is needed.
    """
    (detections,) = counts.nonzero()
    size_classes = np.log2(counts[detections]).astype(np.int64) // 3
    turns = _positions_in_runs(groups[detections]) * (size_classes.max(initial=0) + 1) + size_classes
    order = turns.argsort()
    detections, (starts,) = detections[order], np.diff(turns[order], prepend=-1).nonzero()
    widths = np.maximum.reduceat(counts[detections], starts)
    return zip(np.split(detections, starts[1:]), widths.tolist())
