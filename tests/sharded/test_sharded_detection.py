"""MeanAveragePrecision in shards gives what torchmetrics gives in one process, and what pycocotools gives."""

import contextlib
import importlib.util
import io
import logging
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torchmetrics
from helpers import alone, feed, logged, on_ranks, rank, same, warned, world
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sharded_helpers import box_precision, check, fed, in_shards, seeded, stock_compute

import metricsync
from metricsync.compat.torchmetrics_names import coco_backend_name
from metricsync.sharded import why_not_shardable
from metricsync.sharded.computing import compute_whole
from metricsync.sharded.detection import algorithm, images, matching

BACKENDS = [name for name in ("pycocotools", "faster_coco_eval") if importlib.util.find_spec(name)]
BOTH = ("bbox", "segm")
# Earlier releases give -1 for the micro average unless there is a label 0, so the fast path is not admitted.
AVERAGES = ("macro", "micro") if torchmetrics.__version__.split(".")[:2] >= ["1", "7"] else ("macro",)
FEW_THRESHOLDS = {"iou_thresholds": [0.3, 0.5], "rec_thresholds": [0, 0.3, 0.5, 1]}


def with_masks(boxes):
    left, top, width, height = boxes[..., None, None].unbind(1)
    x, y = torch.arange(140.0), torch.arange(130.0)[:, None]
    masks = ((x - left) / width - 0.5) ** 2 + ((y - top) / height - 0.5) ** 2 < 0.3
    return {"boxes": boxes if len(boxes) else torch.empty(0), "masks": masks}


def draw_image(pick, rng):
    """Boxes are on a coarse grid, so that IoUs tie, and equal thresholds, and areas are on the borders."""
    objects, guesses, sides = (
        pick.choice([0, 1, 3, 6]),
        pick.choice([0, 1, 3]),
        torch.tensor([16, 32, 64, 96, 112]),
    )
    corners = 8 * torch.randint(3, (objects + 1, 2), generator=rng)
    boxes = torch.cat([corners, sides[torch.randint(5, (objects + 1, 2), generator=rng)]], 1)
    labels = (
        3 * torch.randint(-1, 2, (objects + 1,), generator=rng)
        if pick.random() < 0.6
        else 3 + 0 * boxes[:, 0]
    )
    found = boxes.repeat(guesses, 1) + 8 * torch.randint(-1, 2, (guesses * len(boxes), 4), generator=rng)
    scores = torch.randint(1, 5, (len(found),), generator=rng) / 4  # ties go by the order of the images
    if pick.random() < 0.2:
        scores = scores.double() + 1e-12 * torch.rand(len(found), generator=rng).double()
    truth = with_masks(boxes[:objects].float()) | {"labels": labels[:objects]}
    if pick.random() < 0.5:
        truth["iscrowd"] = torch.rand(objects, generator=rng) < 0.3
        truth["area"] = 5000.0 * torch.randint(3, (objects,), generator=rng)
    labels = labels.repeat(guesses) + (scores == 0.25)
    return [
        with_masks(found.to(pick.choice([torch.int64, torch.half]))) | {"scores": scores, "labels": labels}
    ], [truth]


def draw_shards(pick, rng):
    sizes = pick.choice([(4, 4, 4), (0, 1, 11), (9, 0, 2), (0, 10, 0)])
    return [[draw_image(pick, rng) for _ in range(size)] for size in sizes]


def draw_options(pick):
    return {
        "backend": pick.choice(BACKENDS),
        "iou_type": pick.choice(["bbox", "segm", BOTH, BOTH[::-1]]),
        "max_detection_thresholds": pick.choice([None, [1, 2, 3], [2, 100, 300], [2, 2, 100]]),
        "iou_thresholds": pick.choice(
            [[0.75, 0.25, 0.5], [0.0, 0.4, 1.0], [step / 20 for step in range(1, 19)]]
        ),
        "rec_thresholds": pick.choice(
            [[0, 0.25, 0.5, 1], [0.1, 0.7, 0.2, 0.2, 0], [step / 10 for step in range(11)]]
        ),
    }


def check_seed(seed):
    pick = random.Random(seed)
    shards, options = draw_shards(pick, seeded(seed)), draw_options(pick)
    with box_precision() as build, contextlib.ExitStack() as stack:
        # Admitting each set of options would take longer than all the rest.
        stack.enter_context(mock.patch("sharded_helpers.why_not_shardable", return_value=None))
        if seed % 2:  # as for large data
            stack.enter_context(mock.patch.object(images, "_BYTES_AT_ONCE", 600))
            stack.enter_context(mock.patch.object(matching, "_PAIRS_AT_ONCE", 7))
            stack.enter_context(mock.patch.object(images, "_RUNS_AT_ONCE", 200))
        forms = [
            partial(build, average=one, class_metrics=pick.random() < 0.4, **options) for one in AVERAGES
        ]
        metrics, references = fed(forms, shards)
        with logged(logging.DEBUG) as lines:
            values = [computed.replay() for computed in in_shards(*metrics)]
    assert not any("gathered after all" in line for line in lines), seed
    everyone = metricsync.all_gather(values)
    for number, reference in enumerate(references):
        if (seed + number) % world() == rank():  # the reference is slow, so the ranks take turns
            expected = stock_compute(reference)
            assert list(values[number]) == list(expected)
            same([one[number] for one in everyone], [expected] * world(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("seeds", [6, pytest.param(14, marks=pytest.mark.slow)])
@on_ranks(world=3)
def test_drawn_images_and_options_give_one_process_s_values(seeds):
    for seed in range(seeds):
        check_seed(seed)


def score_with_pycocotools(all_images, iou_type):
    detections, truths = COCO(), COCO()
    for side, data in enumerate((detections, truths)):
        rows = []
        for number, image in enumerate(all_images):
            for values in zip(*image[side][0].values()):
                one = dict(zip(image[side][0], values))
                box, code = (
                    one["boxes"].tolist(),
                    mask_tools.encode(np.asfortranarray(one["masks"], np.uint8)),
                )
                own_area = box[2] * box[3] if iou_type == "bbox" else int(one["masks"].sum())
                row = {"id": len(rows) + 1, "image_id": number, "category_id": int(one["labels"])}
                row |= {"bbox": box, "segmentation": code, "area": float(one.get("area", 0)) or own_area}
                rows.append(
                    row | {"score": float(one.get("scores", 0)), "iscrowd": int(one.get("iscrowd", 0))}
                )
        pictures = [{"id": number, "height": 130, "width": 140} for number in range(len(all_images))]
        data.dataset = {
            "images": pictures,
            "categories": [{"id": one} for one in range(-3, 5)],
            "annotations": rows,
        }
        data.createIndex()
    evaluator = COCOeval(truths, detections, iou_type)
    # torchmetrics makes its default thresholds in float32.
    evaluator.params.iouThrs = torch.linspace(0.5, 0.95, 10).double().numpy()
    evaluator.params.recThrs = torch.linspace(0, 1, 101).double().numpy()
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return torch.tensor(evaluator.stats).float()


@pytest.mark.parametrize("iou_type", BOTH)
@on_ranks(world=3)
def test_the_default_options_give_the_summary_of_pycocotools(iou_type):
    shards = draw_shards(random.Random(1), seeded(1))
    shards = [[image for image in shard if len(image[1][0]["labels"])] for shard in shards]
    with box_precision() as build:
        (value,) = check([partial(build, iou_type=iou_type)], shards)
    with contextlib.redirect_stdout(io.StringIO()):
        expected = score_with_pycocotools([image for shard in shards for image in shard], iou_type)
    assert (expected > 0).all()
    same(torch.cat(list(value.values())[:12]), expected, rtol=0, atol=1e-6)


def test_masks_have_the_areas_and_intersections_of_their_pixels():
    rng = np.random.default_rng(0)
    first, second = np.divmod(np.arange(36), 6)
    for size in [(1, 1), (300, 200), *rng.integers(1, 60, (40, 2))]:
        pixels = rng.random((*size, 6)) < rng.choice([0, 0.0001, 0.01, 0.5, 0.9999, 1], 6)
        masks = images.Masks(
            [one["counts"] for one in mask_tools.encode(np.asfortranarray(pixels, np.uint8))]
        )
        common = (pixels[..., first] & pixels[..., second]).sum((0, 1))
        assert masks.areas.tolist() == pixels.sum((0, 1)).tolist()
        assert masks.intersections(first, second, least=common).tolist() == common.tolist()


def one_image(detected=None, true=None):
    truth = with_masks(torch.tensor([[4.0, 4, 40, 40], [50, 50, 20, 20]])) | {"labels": torch.tensor([0, 0])}
    return [truth | {"scores": torch.tensor([0.5, 0.5])} | (detected or {})], [truth | (true or {})]


@on_ranks(world=3)
def test_one_class_of_tied_scores_on_one_rank_is_spread_over_all():
    with box_precision() as build:
        metrics, _ = fed([partial(build, **FEW_THRESHOLDS)], [[], [one_image()] * 300, []])
        assert why_not_shardable(metrics[0]) is None
        with mock.patch.object(algorithm, "summarize", wraps=algorithm.summarize) as summarize:
            assert in_shards(*metrics)[0].replay()["map"] == 1
    assert 120 < len(summarize.call_args.args[2].scores) < 280, rank()


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(world=3)
def test_the_backends_differ_on_a_match_after_the_hundredth_detection(backend):
    boxes = torch.tensor([[90.0, 90, 9, 9]] * 100 + [[4, 4, 40, 40]])
    image = one_image({"boxes": boxes, "scores": torch.ones(101), "labels": torch.zeros(101).long()})
    with box_precision() as build:
        form = partial(build, backend=backend, max_detection_thresholds=[1, 100, 300], **FEW_THRESHOLDS)
        (value,) = check([form], [[], [image], []])
    assert value["map_50"] > 0 and (value["map"] == 0) == (backend == "pycocotools")


NOTHING = with_masks(torch.empty(0, 4)) | {"labels": torch.empty(0), "scores": torch.empty(0)}


@on_ranks(world=3)
def test_images_without_detections_or_objects_give_one_process_s_result():
    with box_precision() as build:
        for iou_type in ("bbox", "segm"):
            forms = [partial(build, iou_type=iou_type, class_metrics=True, **FEW_THRESHOLDS)]
            check(forms, [[one_image(detected=NOTHING)], [], []], gathered=iou_type == "segm")
            check(forms, [[], [one_image(true=NOTHING)], []], gathered=iou_type == "segm")
            check(forms, [[], [], [one_image(NOTHING, NOTHING)]], gathered=True)
            check(forms, [[one_image(NOTHING, NOTHING)], [one_image(true=NOTHING)], [one_image()]])


@on_ranks(world=3)
def test_unusual_data_on_one_rank_gives_torchmetrics_own_result_or_error():
    unusual = [
        one_image({"labels": torch.zeros(2)}),
        one_image({"labels": torch.tensor([0, 2**40])}),
        one_image({"scores": torch.tensor([1, 0])}),
        one_image({"scores": torch.tensor([torch.nan, 1])}),
        one_image({"boxes": torch.ones(2, 5)}),
        one_image({"boxes": torch.full((2, 4), torch.nan)}),
        one_image({"boxes": torch.tensor([[4.0, 4, -40, 40], [50, 50, 20, 20]])}),
        one_image({"masks": torch.ones(2, 9, 9, dtype=torch.bool)}),
        one_image(true={"iscrowd": torch.tensor([0.5, 0])}),
        one_image(true={"area": torch.ones(1)}),
    ]
    with box_precision() as build:
        form = partial(build, iou_type=BOTH, class_metrics=True, **FEW_THRESHOLDS)
        results = [check([form], [[one_image()], [image], []], gathered=True)[0] for image in unusual]
    assert "Invalid input class" in results[0][1]


def test_only_options_whose_result_is_not_a_summary_are_gathered():
    with box_precision() as build, warned() as texts:
        assert "extended_summary" in why_not_shardable(build(extended_summary=True))
        for backend in BACKENDS:
            metric = build(iou_type=BOTH, backend=backend, **FEW_THRESHOLDS)
            assert coco_backend_name(metric) == backend and why_not_shardable(metric) is None
    assert not texts


@on_ranks(world=3)
def test_a_bound_metric_needs_no_backend_for_a_batch_a_compute_or_one_destination():
    shards = [
        [one_image({"scores": torch.tensor([0.5, 0.1]) * one, "labels": torch.tensor([one, 0])})]
        for one in range(3)
    ]
    with box_precision() as build:
        form = partial(build, iou_type=BOTH, compute_with_cache=False, **FEW_THRESHOLDS)
        metric, own, whole = metricsync.wrap(form()), alone(form), alone(form)
        feed(own, whole, shards)
        expected_here, expected = own.compute(), whole.compute()
        assert why_not_shardable(metric) is None
        with mock.patch.object(COCOeval, "evaluate", side_effect=AssertionError):
            same(metric(*shards[rank()][0]), expected_here)
            same(metric.compute(), expected)
            same(metricsync.compute(metric, dst=1), expected if rank() == 1 else None)


@pytest.mark.parametrize("jitter", [0, 1e-12, 30])
def test_a_crowded_image_takes_one_turn_for_each_detection(jitter):
    """The boxes are all equal, differ by less than the rounding of a sort's keys, or overlap by degrees."""
    rng = seeded(0)
    boxes = torch.tensor([5.0, 5, 70, 70]) + jitter * torch.rand(2, 70, 4, generator=rng).double()
    truth = {"boxes": boxes[0], "labels": torch.zeros(70).long(), "iscrowd": torch.arange(70) == 9}
    truth["area"] = 300.0 * torch.randint(50, (70,), generator=rng)
    found = {"boxes": boxes[1], "labels": truth["labels"], "scores": torch.rand(70, generator=rng)}
    with box_precision() as build:
        metric = build(**FEW_THRESHOLDS)
        metric.update([found], [truth])
        same(compute_whole(metric), stock_compute(metric), rtol=0, atol=1e-6)
    assert len(list(matching._turns(np.full(70, 70), np.zeros(70, np.int64)))) == 70


@pytest.mark.parametrize("step", [0, 2**-52, 0.01])
def test_pairs_are_ordered_by_their_exact_ious_and_ties_go_to_the_last(step):
    rng = np.random.default_rng(0)
    detections, ious = np.sort(rng.integers(40, size=900)), 0.5 + step * rng.integers(20, size=900)
    expected = sorted(range(900), key=lambda pair: (detections[pair], -ious[pair], -pair))
    assert matching._best_first(detections, ious).tolist() == expected
