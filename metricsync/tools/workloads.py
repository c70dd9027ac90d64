"""What the benchmark times. Sizes are those of one rank's share, and tensors are made on its device."""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric, MetricCollection, classification, regression, retrieval

import metricsync
from metricsync.tools import contenders
from metricsync.tools.contenders import Contenders, Setup, State, States


class Workload(NamedTuple):
    suite: str  # sync, whole or loop
    contenders: Callable[[Setup], Contenders]
    needs: str = ""  # an optional package
    steps: int = 1  # in one call of a contender. Times are for one step.


# States, for the sync alone.


def _one_sum(setup: Setup) -> list[States]:
    return [{"total": State("sum", torch.full((setup.scaled(1),), dist.get_rank() + 1.0).squeeze())}]


def _small_sums(setup: Setup) -> list[States]:
    names = "tp", "fp", "tn", "fn"
    return [
        {name: State("sum", torch.randint(1000, (10,))) for name in names} for _ in range(setup.scaled(20))
    ]


def _scores_and_labels(setup: Setup) -> list[States]:
    samples = setup.scaled(970_000 + 20_000 * (dist.get_rank() % 4))
    columns = {"preds": torch.rand(samples), "target": torch.randint(2, (samples,))}
    return [{name: State("cat", [one.clone() for one in columns[name].split(4096)]) for name in columns}]


def _detections(setup: Setup) -> list[States]:
    found = torch.randint(1, 101, (setup.scaled(100),)).tolist()
    return [
        {
            "boxes": State(None, [torch.rand(count, 4) for count in found]),
            "scores": State(None, [torch.rand(count) for count in found]),
            "labels": State(None, [torch.randint(80, (count,)) for count in found]),
        }
    ]


def _confusion_matrix(setup: Setup) -> list[States]:
    classes, samples = max(2, round(1000 * setup.scale**0.5)), setup.scaled(250_000)
    truth, noise = torch.randint(classes, (2, samples))
    cells = truth * classes + torch.where(torch.rand(samples) < 0.8, truth, noise)
    return [{"confmat": State("sum", cells.bincount(minlength=classes**2).view(classes, classes))}]


def _dense_floats(setup: Setup) -> list[States]:
    return [{"moments": State("sum", torch.rand(setup.scaled(1_000_000)))}]


def _sync(draw_states: Callable[[Setup], list[States]]) -> Workload:
    def prepare(setup: Setup) -> Contenders:
        with setup.device:
            metrics = draw_states(setup)
        return contenders.syncs(metrics, setup)

    return Workload("sync", prepare)


# Batches, for whole computes.


def _clicks(_: Setup) -> tuple[Tensor, Tensor]:
    chance = torch.rand(20_000) ** 12
    return chance, torch.bernoulli(chance).long()


def _hundred_classes(_: Setup) -> tuple[Tensor, Tensor]:
    probabilities = (2 * torch.randn(1000, 100)).softmax(1)
    return probabilities, probabilities.multinomial(1).squeeze(1)


def _search_results(setup: Setup) -> tuple[Tensor, Tensor, Tensor]:
    relevance = torch.rand(4000)
    return relevance, torch.bernoulli(relevance / 4).long(), torch.randint(setup.scaled(6000), (4000,))


def _correlated(_: Setup, pairs: int = 10_000) -> tuple[Tensor, Tensor]:
    signal, noise = torch.randn(2, pairs)
    return signal + noise, signal.clone()


def _images(_: Setup, with_masks: bool = False) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """Ten images of eight objects, each of which is detected five times. A mask is an ellipse in its box."""
    truths = [{"boxes": 20 + 100 * torch.rand(8, 4), "labels": torch.randint(40, (8,))} for _ in range(10)]
    found = [
        {
            "boxes": truth["boxes"].repeat_interleave(5, 0) * (0.85 + 0.3 * torch.rand(40, 4)),
            "labels": truth["labels"].repeat_interleave(5),
            "scores": torch.rand(40),
        }
        for truth in truths
    ]
    for image in found + truths if with_masks else ():
        left, top, width, height = image["boxes"][:, :, None].unbind(1)
        across, down = (
            (2 * (torch.arange(240) - left) / width - 1),
            (2 * (torch.arange(240) - top) / height - 1),
        )
        image["masks"] = (across[:, :, None] ** 2 < 1 - down[:, None] ** 2).mT  # the encoder reads columns
    return found, truths


def _mean_average_precision(**options: Any) -> Metric:
    """Boxes given as xywh need no conversion, so the benchmark can do without torchvision."""
    from torchmetrics.detection import mean_ap

    if not importlib.util.find_spec("torchvision"):
        sys.modules["torchvision.ops"] = types.ModuleType("torchvision.ops")
        vars(sys.modules["torchvision.ops"])["box_convert"] = lambda boxes, **_: boxes
        vars(mean_ap).update({name: True for name in vars(mean_ap) if name.startswith("_TORCHVISION")})
    return mean_ap.MeanAveragePrecision(box_format="xywh", **options)


def _whole(
    draw_batch: Callable[[Setup], tuple[Any, ...]], batches: int, **members: Callable[..., Metric]
) -> Workload:
    def build(**options: Any) -> dict[str, Metric]:
        return {name: member(**options) for name, member in members.items()}

    def draw(setup: Setup) -> tuple[Any, ...]:
        with setup.device:
            return draw_batch(setup)

    def prepare(setup: Setup) -> Contenders:
        return contenders.computes(build, [draw(setup) for _ in range(setup.scaled(batches))], setup)

    return Workload("whole", prepare, needs="pycocotools" if "map" in members else "")


_AREAS = {"auroc": classification.BinaryAUROC, "precision": classification.BinaryAveragePrecision}
_REPORT: dict[str, Callable[..., Metric]] = {
    **_AREAS,
    "recall": partial(classification.BinaryRecallAtFixedPrecision, 0.5),
    "sensitivity": partial(classification.BinarySensitivityAtSpecificity, 0.9),
    "specificity": partial(classification.BinarySpecificityAtSensitivity, 0.9),
    "calibration": classification.BinaryCalibrationError,
}


# What a training loop asks for.


def _log_scalars(setup: Setup) -> Contenders:
    numbers = {f"loss/{key}": torch.rand((), device=setup.device) for key in range(setup.scaled(50))}
    return contenders.scalars(numbers, setup)


def _log_slices(setup: Setup) -> Contenders:
    keys = torch.arange(setup.scaled(200), device=setup.device).repeat(20)
    scores = torch.rand(len(keys), device=setup.device)
    return contenders.slices(keys, scores, torch.bernoulli(scores).long(), setup)


def _epoch(setup: Setup) -> list[contenders.Batch]:
    rows = 256 * setup.scaled(200)
    ids = torch.randperm(rows) + rows * dist.get_rank()
    scores = torch.rand(rows, device=setup.device)
    return list(zip(ids.split(256), scores.split(256), torch.bernoulli(scores).long().split(256)))


def _log_collection(setup: Setup) -> Contenders:
    members = {
        f"f1 {one}": classification.BinaryF1Score(one / 21, compute_with_cache=False) for one in range(1, 21)
    }
    metrics = metricsync.wrap(MetricCollection(dict(members), compute_groups=False)).to(setup.device)
    metrics.update(*(column.to(setup.device) for column in _clicks(setup)))
    return contenders.reads(metrics)


def _log_auroc(setup: Setup) -> Contenders:
    members = {name: build(compute_with_cache=False) for name, build in _AREAS.items()}
    metrics = metricsync.wrap(MetricCollection(dict(members))).to(setup.device)
    for _ in range(setup.scaled(100)):
        metrics.update(*(column.to(setup.device) for column in _clicks(setup)))
    return contenders.reads(metrics)


def _steps(log: Callable[[Setup], Contenders], every: int) -> Workload:
    return Workload(
        "loop", lambda setup: contenders.busy_loops(log(setup), every, setup), steps=contenders.STEPS
    )


WORKLOADS = {
    "scalar": _sync(_one_sum),
    "collection": _sync(_small_sums),
    "scores": _sync(_scores_and_labels),
    "detection": _sync(_detections),
    "matrix": _sync(_confusion_matrix),
    "floats": _sync(_dense_floats),
    "auroc": _whole(_clicks, 100, **_AREAS),
    "classes": _whole(_hundred_classes, 20, auroc=partial(classification.MulticlassAUROC, 100)),
    "retrieval": _whole(_search_results, 20, ndcg=partial(retrieval.RetrievalNormalizedDCG, top_k=10)),
    "spearman": _whole(_correlated, 50, rho=regression.SpearmanCorrCoef),
    "roc": _whole(_clicks, 50, roc=classification.BinaryROC),
    "report": _whole(_clicks, 25, **_REPORT),
    "users": _whole(_search_results, 20, auroc=partial(retrieval.RetrievalAUROC, "skip")),
    "kendall": _whole(partial(_correlated, pairs=400), 20, tau=regression.KendallRankCorrCoef),
    "boxes": _whole(_images, 20, map=_mean_average_precision),
    "masks": _whole(
        partial(_images, with_masks=True), 6, map=partial(_mean_average_precision, iou_type="segm")
    ),
    "log-scalars": Workload("loop", _log_scalars),
    "log-slices": Workload("loop", _log_slices),
    "log-collection": Workload("loop", _log_collection),
    "log-auroc": Workload("loop", _log_auroc),
    "epoch-slices": Workload("loop", lambda setup: contenders.sliced_epoch(_epoch(setup), setup)),
    "epoch-error-bars": Workload("loop", lambda setup: contenders.error_bars_epoch(_epoch(setup), setup)),
    "step-scalars": _steps(_log_scalars, every=1),
    "step-auroc": _steps(_log_auroc, every=contenders.STEPS),
}
