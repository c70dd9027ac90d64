"""Every family on seeded random data, against one process and against an independent library."""

import contextlib
import importlib
import io
import random
from functools import partial

import numpy as np
import pytest
import torch
from helpers import on_ranks, rank, same, world
from sharded_helpers import box_precision, check, deal, seeded
from torchmetrics import SpearmanCorrCoef, retrieval
from torchmetrics import classification as classify

from metricsync.compat.torchmetrics_names import computes as names

AVERAGES = ("macro", "weighted", "none")


def draw_sizes(pick, most):
    """Each rank's rows. Some ranks are idle, or nearly."""
    sizes = [pick.choice([0, 1, pick.randint(2, most), most]) for _ in range(world())]
    sizes[pick.randrange(world())] += 4
    return sizes


def draw_scores(pick, rng, *shape):
    levels = pick.choice([0, 1, 3, 20, 10**6])
    return torch.randint(levels + 1, shape, generator=rng) / max(levels, 1)


def draw_labels(pick, rng, *shape):
    return (torch.rand(shape, generator=rng) < pick.choice([0, 0.1, 0.3, 0.5, 0.5, 0.9, 1])).long()


def ignore_some(rng, target):
    ignored = torch.rand(target.shape, generator=rng) < 0.2
    ignored[0] = False
    return target.masked_fill(ignored, -1)


def binary(pick, rng):
    sizes = draw_sizes(pick, 400)
    preds, target = draw_scores(pick, rng, sum(sizes)), draw_labels(pick, rng, sum(sizes))
    if pick.random() < 0.3:  # shards sorted by label
        target = target.sort().values
    preds = preds.to(pick.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
    target = ignore_some(rng, target)
    forms = [classify.BinaryAUROC, classify.BinaryAveragePrecision, partial(classify.BinaryAUROC, 0.3)]
    values = check([partial(form, ignore_index=-1) for form in forms], deal(rng, (preds, target), sizes))
    truth, scores = target[target >= 0].numpy(), preds[target >= 0].double().numpy()
    if 0 < truth.mean() < 1:
        return values, lambda sk: [
            sk.roc_auc_score(truth, scores),
            sk.average_precision_score(truth, scores),
            sk.roc_auc_score(truth, scores, max_fpr=0.3),
        ]


def by_class(pick, rng):
    sizes, count = draw_sizes(pick, 90), pick.choice([2, 3, 7, 14])
    preds = draw_scores(pick, rng, sum(sizes), count).to(pick.choice([torch.float32, torch.float64]))
    target = torch.randint(pick.choice([1, count - 1, count, count]), (sum(sizes),), generator=rng)
    forms = classify.MulticlassAUROC, classify.MulticlassAveragePrecision
    builders = [partial(form, count, average) for form in forms for average in AVERAGES]
    is_logit = pick.random() < 0.3
    values = check(builders, deal(rng, (preds - 2 * is_logit, target), sizes))
    truth = torch.nn.functional.one_hot(target, count).numpy()
    if truth.any(0).all() and not is_logit:
        return values, partial(score_columns, truth, preds.numpy(), AVERAGES)


def by_label(pick, rng):
    sizes, count = draw_sizes(pick, 90), pick.choice([2, 5, 13])
    preds, target = draw_scores(pick, rng, sum(sizes), count), draw_labels(pick, rng, sum(sizes), count)
    if pick.random() < 0.5:
        target = ignore_some(rng, target)
    forms, averages = (classify.MultilabelAUROC, classify.MultilabelAveragePrecision), (*AVERAGES, "micro")
    builders = [partial(form, count, average, ignore_index=-1) for form in forms for average in averages]
    values = check(builders, deal(rng, (preds, target), sizes))
    if (target.amin(0) == 0).all() and (target.amax(0) == 1).all():
        return values, partial(score_columns, target.numpy(), preds.numpy(), averages)


def score_columns(truth, scores, averages, sk):
    forms = sk.roc_auc_score, sk.average_precision_score
    return [form(truth, scores, average=None if one == "none" else one) for form in forms for one in averages]


def by_query(pick, rng):
    sizes = draw_sizes(pick, 60)
    ids = torch.randint(pick.choice([1, 4, 12]), (sum(sizes),), generator=rng) * pick.choice([1, -3, 1000])
    preds = torch.randperm(sum(sizes), generator=rng) / 8 - pick.choice([0, 5])  # no ties, and some below 0
    target = draw_labels(pick, rng, sum(sizes)).to(pick.choice([torch.long, torch.bool, torch.float32]))
    options = {
        "empty_target_action": pick.choice(["neg", "pos", "skip", "error"]),
        "aggregation": pick.choice(["mean", "mean", "median", "min", "max", lambda values, dim: values]),
    }
    kinds = "AUROC", "FallOut", "HitRate", "MAP", "MRR", "NormalizedDCG", "Precision", "Recall"
    forms = [getattr(retrieval, f"Retrieval{kind}") for kind in kinds]
    forms.append(partial(retrieval.RetrievalPrecision, adaptive_k=True))
    builders = [partial(form, top_k=pick.choice([None, 1, 3, 50]), **options) for form in forms]
    builders += [partial(retrieval.RetrievalRPrecision, **options)]
    check(builders, deal(rng, (preds, target, ids), sizes))

    tied, grades = draw_scores(pick, rng, sum(sizes)), torch.randint(4, (sum(sizes),), generator=rng)
    graded = partial(retrieval.RetrievalNormalizedDCG, top_k=5)
    values = check([graded], deal(rng, (tied, grades, ids), sizes))
    queries = [(grades[None, ids == one].numpy(), tied[None, ids == one].numpy()) for one in ids.unique()]
    if all(truth.size > 1 for truth, _ in queries):
        return values, lambda sk: [np.mean([sk.ndcg_score(*query, k=5) for query in queries])]


def rank_correlation(pick, rng):
    sizes, outputs = draw_sizes(pick, 300), pick.choice([(), (), (1,), (2,), (7,)])
    x = draw_scores(pick, rng, sum(sizes), *outputs) - 0.5
    y = draw_scores(pick, rng, sum(sizes), *outputs) + pick.choice([-1, 0, 1]) * x
    x[0] = pick.choice([0.0, -0.0, torch.inf, -torch.inf])
    build = partial(SpearmanCorrCoef, num_outputs=outputs[0] if outputs else 1)
    values = check([build], deal(rng, (x, y), sizes))
    pairs = list(zip(x.view(len(x), -1).T, y.view(len(y), -1).T))
    if all(len(one.unique()) > 1 for pair in pairs for one in pair):
        return values, lambda stats: [np.reshape([stats.spearmanr(*pair)[0] for pair in pairs], outputs)]


def draw_image(pick, rng):
    objects, guesses = pick.choice([0, 1, 4]), pick.choice([0, 1, 3])
    boxes = (5 + 130 * torch.rand(objects + 1, 4, generator=rng)).round()
    labels = 3 * torch.randint(3, (objects + 1,), generator=rng)
    found = boxes.repeat(guesses, 1) + torch.randint(12, (guesses * len(boxes), 4), generator=rng)
    scores = torch.randint(1, 5, (len(found),), generator=rng) / 4  # ties go by the order of the images
    truth = {"boxes": boxes[:objects] if objects else torch.empty(0), "labels": labels[:objects]}
    if pick.random() < 0.5:
        truth["iscrowd"] = (torch.rand(objects, generator=rng) < 0.3).long()
        truth["area"] = 5000.0 * torch.randint(3, (objects,), generator=rng)
    return [{"boxes": found, "scores": scores, "labels": labels.repeat(guesses) + (scores == 1)}], [truth]


def boxes(pick, rng):
    shards = [[draw_image(pick, rng) for _ in range(size)] for size in draw_sizes(pick, 17)]
    options = pick.choice(
        [
            {},
            {},
            {
                "max_detection_thresholds": [1, 2, 3],
                "iou_thresholds": [0.3, 0.75],
                "rec_thresholds": [0, 0.7, 0.2],
            },
        ]
    )
    with box_precision() as build:
        forms = [partial(build, **options), partial(build, average="micro", class_metrics=True, **options)]
        value, _ = check(forms, shards)
    if not options:
        summary = [one[0] for one in list(value.values())[:12]]
        return summary, partial(score_images, [image for shard in shards for image in shard])


def score_images(images, cocoeval):
    from pycocotools.coco import COCO

    sets = COCO(), COCO()
    for side, data in enumerate(sets):
        boxes = []
        for number, image in enumerate(images):
            item = {key: value.tolist() for key, value in image[side][0].items()}
            for values in zip(*item.values()):
                box = dict(zip(item, values))
                area = box.get("area") or box["boxes"][2] * box["boxes"][3]
                boxes.append(
                    {
                        "id": len(boxes) + 1,
                        "image_id": number,
                        "category_id": box["labels"],
                        "bbox": box["boxes"],
                    }
                    | {"area": area, "score": box.get("scores"), "iscrowd": box.get("iscrowd", 0)}
                )
        ids = [{"id": number} for number in range(max(8, len(images)))]
        data.dataset = {"images": ids, "categories": ids[:8], "annotations": boxes}
        data.createIndex()
    evaluator = cocoeval.COCOeval(sets[1], sets[0], "bbox")
    # torchmetrics makes its default thresholds in float32.
    evaluator.params.iouThrs = torch.linspace(0.5, 0.95, 10).double().numpy()
    evaluator.params.recThrs = torch.linspace(0, 1, 101).double().numpy()
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats


FAMILIES = {
    binary: ("sklearn.metrics", 12),
    by_class: ("sklearn.metrics", 7),
    by_label: ("sklearn.metrics", 5),
    by_query: ("sklearn.metrics", 7),
    rank_correlation: ("scipy.stats", 10),
    boxes: ("pycocotools.cocoeval", 3),
}


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(world=3)
def test_a_family_gives_one_process_s_values_and_another_library_s(family):
    if family is boxes and names.release() not in names.CHECKED_DETECTION_RELEASES:
        return
    library, trials = FAMILIES[family]
    # A trial returns None if the library defines no value for its data.
    comparable = list(filter(None, [family(random.Random(seed), seeded(seed)) for seed in range(trials)]))
    assert comparable
    for values, compute in comparable if rank() == 0 else ():
        with contextlib.redirect_stdout(io.StringIO()):
            expected = [torch.tensor(one).double() for one in compute(importlib.import_module(library))]
        same([value.double() for value in values], expected, rtol=0, atol=1e-6)
