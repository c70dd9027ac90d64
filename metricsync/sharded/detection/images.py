"""The states of a MeanAveragePrecision, which hold an item for each image, as flat arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metricsync.sharded.contract import NeedsWholeState
from metricsync.sharded.detection.shapes import Boxes, Floats, Integers, Masks, blocks

_BOX_STATES = ("detection_box", "groundtruth_box")
_MASK_STATES = ("detection_mask", "groundtruth_mask")
_OTHER_STATES = (
    "detection_labels",
    "detection_scores",
    "groundtruth_labels",
    "groundtruth_crowds",
    "groundtruth_area",
)
STATES = _BOX_STATES + _MASK_STATES + _OTHER_STATES

_LABEL_DTYPES = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_BYTES_AT_ONCE = 2**18
_BYTES_OF_A_BOX = 28  # with its label and score


class Images(NamedTuple):
    """Some images. Their detections are the first rows, and their true objects are the rest."""

    image_numbers: Integers
    labels: Integers
    shapes: dict[str, Boxes | Masks]  # by IoU type
    scores: Floats  # of the detections
    is_crowd: NDArray[np.bool_]  # of the objects
    object_areas: Floats


def state_bytes(metric: Any) -> int:
    """About the size of this rank's states."""
    labels = metric.detection_labels + metric.groundtruth_labels
    masks = metric.detection_mask + metric.groundtruth_mask
    return _BYTES_OF_A_BOX * sum(map(Tensor.numel, labels)) + sum(map(_code_bytes, masks))


def read_images(metric: Any) -> Iterator[Images]:
    """This rank's images, a few at a time, so that the work on them needs little memory.

    Raises NeedsWholeState for data that torchmetrics would refuse, or read in some other way.
    """
    in_use = _OTHER_STATES + _BOX_STATES * ("bbox" in metric.iou_type)
    in_use += _MASK_STATES * ("segm" in metric.iou_type)
    states = {name: getattr(metric, name) for name in STATES}
    count = len(metric.detection_labels)
    _require(all(len(items) == count * (name in in_use) for name, items in states.items()), "lists of images")
    types = {cls for name in in_use if name not in _MASK_STATES for cls in set(map(type, states[name]))}
    _require(all(issubclass(cls, Tensor) for cls in types), "items")

    sizes = _BYTES_OF_A_BOX * (_lengths(metric.detection_labels) + _lengths(metric.groundtruth_labels))
    for name in _MASK_STATES if "segm" in metric.iou_type else ():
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
