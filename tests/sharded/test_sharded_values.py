"""Every algorithm on seeded random data, against one process and against an independent library."""

import importlib
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from helpers import on_ranks, rank, same, world
from sharded_helpers import check, deal, seeded
from torchmetrics import KendallRankCorrCoef, SpearmanCorrCoef, retrieval
from torchmetrics import classification as classify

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


def curve_metrics(pick, form, *args, **options):
    """One of each class that returns a curve or a point on it. The installed release may lack some."""
    limit = pick.choice([0.0, 0.25, 1 / 3, 0.5, 0.9, 1.0])
    averaged = {"average": pick.choice([None, "macro"])} if form == "Multiclass" else {}
    log_average = {} if form == "Binary" else {"average": pick.choice(["none", "macro"])}
    kinds = {
        "ROC": averaged,
        "PrecisionRecallCurve": averaged,
        "RecallAtFixedPrecision": {"min_precision": limit},
        "PrecisionAtFixedRecall": {"min_recall": limit},
        "SensitivityAtSpecificity": {"min_specificity": limit},
        "SpecificityAtSensitivity": {"min_sensitivity": limit},
        "EER": averaged,
        "LogAUC": {"fpr_range": pick.choice([(0.001, 0.1), (0.05, 0.5), (0.25, 1.0)]), **log_average},
    }
    return [
        partial(getattr(classify, form + kind), *args, **own, **options)
        for kind, own in kinds.items()
        if hasattr(classify, form + kind)
    ]


def binary(pick, rng):
    sizes = draw_sizes(pick, 400)
    preds, target = draw_scores(pick, rng, sum(sizes)), draw_labels(pick, rng, sum(sizes))
    if pick.random() < 0.3:  # shards sorted by label
        target = target.sort().values
    preds = preds.to(pick.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
    target = ignore_some(rng, target)
    forms = [classify.BinaryAUROC, classify.BinaryAveragePrecision, partial(classify.BinaryAUROC, 0.3)]
    builders = [partial(form, ignore_index=-1) for form in forms + curve_metrics(pick, "Binary")]
    auroc, precision, partial_auroc, roc, curve, *_ = check(builders, deal(rng, (preds, target), sizes))
    truth, scores = target[target >= 0].numpy(), preds[target >= 0].double().numpy()
    if 0 < truth.mean() < 1:
        return [auroc, precision, partial_auroc, *roc[:2], *curve], lambda sk: [
            sk.roc_auc_score(truth, scores),
            sk.average_precision_score(truth, scores),
            sk.roc_auc_score(truth, scores, max_fpr=0.3),
            *sk.roc_curve(truth, scores, drop_intermediate=False)[:2],
            *map(np.copy, sk.precision_recall_curve(truth, scores)),
        ]


def by_class(pick, rng):
    sizes, count = draw_sizes(pick, 90), pick.choice([12, 3, 5, 2])
    preds = draw_scores(pick, rng, sum(sizes), count).to(pick.choice([torch.float32, torch.float64]))
    present = [count, 1, count - 1][rng.initial_seed() % 3]
    target = torch.randperm(sum(sizes), generator=rng) % present
    forms = classify.MulticlassAUROC, classify.MulticlassAveragePrecision
    builders = [partial(form, count, average) for form in forms for average in AVERAGES]
    is_logit = present < count and pick.random() < 0.5
    shards = deal(rng, (preds - 2 * is_logit, target), sizes)
    values = check(builders + curve_metrics(pick, "Multiclass", count), shards)[: len(builders)]
    check([partial(classify.MulticlassROC, count, average="micro")], shards)
    truth = torch.nn.functional.one_hot(target, count).numpy()
    if truth.any(0).all() and not is_logit:
        return values, partial(score_columns, truth, preds.numpy(), AVERAGES)


def by_label(pick, rng):
    sizes, count = draw_sizes(pick, 90), pick.choice([2, 4, 12])
    preds, target = draw_scores(pick, rng, sum(sizes), count), draw_labels(pick, rng, sum(sizes), count)
    if pick.random() < 0.5:
        target = ignore_some(rng, target)
    forms, averages = (classify.MultilabelAUROC, classify.MultilabelAveragePrecision), (*AVERAGES, "micro")
    builders = [partial(form, count, average, ignore_index=-1) for form in forms for average in averages]
    others = curve_metrics(pick, "Multilabel", count, ignore_index=-1)
    values = check(builders + others, deal(rng, (preds, target), sizes))[: len(builders)]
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
    forms.append(partial(retrieval.RetrievalAUROC, max_fpr=0.4))
    builders = [partial(form, top_k=pick.choice([None, 1, 3, 50]), **options) for form in forms]
    builders += [partial(retrieval.RetrievalRPrecision, **options)]
    check(builders, deal(rng, (preds, target, ids), sizes))

    tied, grades = draw_scores(pick, rng, sum(sizes)), torch.randint(4, (sum(sizes),), generator=rng)
    graded = partial(retrieval.RetrievalNormalizedDCG, top_k=5)
    values = check([graded], deal(rng, (tied, grades, ids), sizes))
    queries = [(grades[None, ids == one].numpy(), tied[None, ids == one].numpy()) for one in ids.unique()]
    if all(truth.size > 1 for truth, _ in queries):
        return values, lambda sk: [np.mean([sk.ndcg_score(*query, k=5) for query in queries])]


def auroc_by_query(pick, rng):
    sizes = draw_sizes(pick, 150)
    ids, target = torch.randint(30, (sum(sizes),), generator=rng), draw_labels(pick, rng, sum(sizes))
    are_logits, max_fpr = pick.random() < 0.3, pick.choice([None, 0.3])
    preds = draw_scores(pick, rng, sum(sizes))
    preds = (preds * 3).round() * 20 - 20 if are_logits else preds  # the sigmoids of 20 and of 40 are equal
    build = partial(retrieval.RetrievalAUROC, max_fpr=max_fpr)
    values = check([build], deal(rng, (preds, target, ids), sizes))
    scores = preds.sigmoid() if are_logits else preds
    queries = [(target[ids == one].numpy(), scores[ids == one].numpy()) for one in ids.unique()]
    return values, lambda sk: [
        np.mean([sk.roc_auc_score(*one, max_fpr=max_fpr) if 0 < one[0].mean() < 1 else 0 for one in queries])
    ]


def calibration(pick, rng):
    sizes, bins = draw_sizes(pick, 300), pick.choice([1, 3, 10, 15])
    preds = draw_scores(pick, rng, sum(sizes), 3).to(pick.choice([torch.float32, torch.float64]))
    target = draw_labels(pick, rng, sum(sizes))
    for cls, scores in (
        (classify.BinaryCalibrationError, preds[:, 0]),
        (partial(classify.MulticlassCalibrationError, 3), preds),
    ):
        builders = [partial(cls, n_bins=bins, norm=norm) for norm in ("l1", "l2", "max")]
        check(builders, deal(rng, (scores, target), sizes))
    scores = torch.rand(sum(sizes), generator=rng)  # scikit-learn bins a score on an edge differently
    values = check(
        [partial(classify.BinaryCalibrationError, bins, "max")], deal(rng, (scores, target), sizes)
    )
    return values, lambda sk: [abs(np.subtract(*sk.calibration_curve(target, scores, n_bins=bins))).max()]


def kendall(pick, rng):
    sizes, outputs = draw_sizes(pick, 50), pick.choice([(), (), (3,)])
    x = draw_scores(pick, rng, sum(sizes), *outputs) - 0.5
    y = draw_scores(pick, rng, sum(sizes), *outputs) + pick.choice([-1, 0, 1]) * x
    if pick.random() < 0.3:
        x, y = (9 * x).long(), (9 * y).to(pick.choice([torch.long, torch.float64]))
    x[0], y[1] = 20, -20  # stock's p-value for a constant variable is whatever its rounding leaves
    side = pick.choice(["two-sided", "less", "greater"])
    forms = [("b", True, side), ("c", True, side), ("a", True, side), ("b", False, None)]
    builders = [partial(KendallRankCorrCoef, *form, num_outputs=math.prod(outputs)) for form in forms]
    (tau_b, p_value), (tau_c, _), *_ = check(builders, deal(rng, (x, y), sizes))
    if not outputs:
        return [tau_b, p_value, tau_c], lambda stats: [
            *stats.kendalltau(x, y, method="asymptotic", alternative=side),
            stats.kendalltau(x, y, variant="c")[0],
        ]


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


# The library to compare with, the seeds of the short run, and the number of seeds in the full run.
KINDS_OF_DATA = {
    binary: ("sklearn.metrics", (0, 1, 2), 8),
    by_class: ("sklearn.metrics", (0, 2), 4),
    by_label: ("sklearn.metrics", (0,), 3),
    by_query: ("sklearn.metrics", (0, 1), 5),
    auroc_by_query: ("sklearn.metrics", range(4), 4),
    calibration: ("sklearn.calibration", range(4), 4),
    kendall: ("scipy.stats", range(3), 5),
    rank_correlation: ("scipy.stats", range(8), 8),
}


@pytest.mark.parametrize("run", ["short", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS_OF_DATA)
@on_ranks(world=3)
def test_shards_give_one_process_s_values_and_another_library_s(kind, run):
    library, few_seeds, trials = KINDS_OF_DATA[kind]
    seeds = few_seeds if run == "short" else range(trials)
    # A trial returns None if the library defines no value for its data.
    comparable = [one for seed in seeds if (one := kind(random.Random(seed), seeded(seed)))]
    assert comparable
    for values, compute in comparable if rank() == 0 else ():
        expected = [torch.tensor(one).double() for one in compute(importlib.import_module(library))]
        same([value.double() for value in values], expected, rtol=0, atol=1e-6)
