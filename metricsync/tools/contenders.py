"""The ways of doing a workload that the benchmark compares. Ours come first.

Those for a training loop come last, with a loop that is busy in Python.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score
from torchmetrics.wrappers import BootStrapper

import metricsync

Array = NDArray[Any]
Values = dict[Any, Any]
Call = Callable[[], "Values | Future[Values]"]
Contenders = dict[str, Call]
Build = Callable[..., dict[str, Metric]]  # takes the options that every Metric takes


class Setup(NamedTuple):
    scale: float
    device: torch.device
    against: str  # nothing, stock or peers. Some peers unpickle what other ranks send.

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.scale))


class State(NamedTuple):
    reduction: str | None
    value: Any


States = dict[str, State]  # one metric's


def syncs(metrics: list[States], setup: Setup) -> Contenders:
    """Each call gives every metric's merged states."""
    found = {"metricsync": _sync_with_torchmetrics(metrics, metricsync.wrap)}
    if setup.against != "nothing":
        found["stock"] = _sync_with_torchmetrics(metrics, lambda collection: collection)
    if setup.against == "peers":
        found["all_gather_object"] = functools.partial(_sync_as_objects, metrics)
        if importlib.util.find_spec("torcheval"):
            from metricsync.compat.torcheval_names import sync_with_torcheval

            sync = sync_with_torcheval(metrics, _ready, _combine)
            found["torcheval"] = lambda: dict(enumerate(sync()))
        only_sums = all(state.reduction == "sum" for states in metrics for state in states.values())
        if only_sums and importlib.util.find_spec("ignite"):
            from ignite.distributed import all_reduce

            found["ignite"] = lambda: {
                number: [all_reduce(state.value.clone()) for state in states.values()]
                for number, states in enumerate(metrics)
            }
    return found


class _Holder(Metric):
    """Computes nothing, so that only the sync is timed."""

    def __init__(self, states: States) -> None:
        super().__init__(compute_with_cache=False)
        for name, (reduction, value) in states.items():
            self.add_state(name, [] if isinstance(value, list) else torch.zeros_like(value), reduction)
        self.update(states)

    def update(self, states: States) -> None:
        for name, state in states.items():
            setattr(self, name, state.value)

    def compute(self) -> None:
        vars(self)["merged"] = self.metric_state


def _sync_with_torchmetrics(metrics: list[States], adopt: Callable[[MetricCollection], Any]) -> Call:
    holders = dict(enumerate(map(_Holder, metrics)))
    collection = adopt(MetricCollection({f"m{key}": holders[key] for key in holders}, compute_groups=False))

    def sync() -> Values:
        collection.compute()
        return {number: vars(holder)["merged"] for number, holder in holders.items()}

    return sync


def _sync_as_objects(metrics: list[States]) -> Values:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [{name: _ready(one[name]) for name in one} for one in metrics])
    return {
        number: [_combine(states[name].reduction, [one[number][name] for one in everyone]) for name in states]
        for number, states in enumerate(metrics)
    }


def _ready(state: State) -> Any:
    return [torch.cat(state.value)] if state.reduction == "cat" else state.value


def _combine(reduction: str | None, values: list[Any]) -> Any:
    if reduction == "sum":
        return torch.stack([value.to(values[0].device) for value in values]).sum(0)
    items = [item.to(values[0][0].device) for value in values for item in value]
    return torch.cat(items) if reduction == "cat" else items


def computes(build: Build, batches: list[tuple[Any, ...]], setup: Setup) -> Contenders:
    """Each call gives the values of real metrics, which have been fed the batches.

    The last entry, "update", is no rival. It times that feeding, which comes on top of every compute.
    """
    ours, stock, spare = (
        MetricCollection(dict(build(compute_with_cache=False))).to(setup.device) for _ in range(3)
    )
    metricsync.wrap(ours)
    metricsync.wrap(spare)
    for batch in batches:
        for collection in (ours,) if setup.against == "nothing" else (ours, stock):
            collection.update(*batch)

    def update() -> Values:
        for batch in batches:
            spare.update(*batch)
        spare.reset()
        return {}

    found: Contenders = {"metricsync": ours.compute}
    if setup.against == "peers":
        members = dict(stock.items(copy_state=False))
        found["rank 0"] = functools.partial(_compute_on_rank_zero, stock, build, setup.device)
        if "map" in members and importlib.util.find_spec("ultrafast_pycocotools"):
            found["ultrafast-pycocotools"] = functools.partial(_evaluate_in_rust, members["map"])
        for title, (module, functions) in _LIBRARIES.items():
            has_all = all(type(member).__name__ in functions for member in members.values())
            if has_all and importlib.util.find_spec(module.partition(".")[0]):
                library = importlib.import_module(module)
                found[title] = functools.partial(_compute_with_library, members, library, functions)
    if setup.against != "nothing":
        found["stock"] = stock.compute
    return found | {"update": update}


def _roc_curve(metrics: ModuleType, scores: Array, labels: Array) -> tuple[Array, ...]:
    *rates, thresholds = metrics.roc_curve(labels, scores, drop_intermediate=False)
    return *rates, thresholds.clip(max=1)  # it starts at infinity, and torchmetrics at 1


# By the class that each replaces: a function of the library's module, the predictions and the targets.
Functions = dict[str, Callable[[ModuleType, Array, Array], Any]]
_LIBRARIES: dict[str, tuple[str, Functions]] = {
    "scipy": (
        "scipy.stats",
        {
            "SpearmanCorrCoef": lambda stats, x, y: stats.spearmanr(x, y).statistic,
            "KendallRankCorrCoef": lambda stats, x, y: stats.kendalltau(x, y).statistic,
        },
    ),
    "scikit-learn": (
        "sklearn.metrics",
        {
            "BinaryAUROC": lambda metrics, x, y: metrics.roc_auc_score(y, x),
            "BinaryAveragePrecision": lambda metrics, x, y: metrics.average_precision_score(y, x),
            "BinaryROC": _roc_curve,
            "MulticlassAUROC": lambda metrics, x, y: metrics.roc_auc_score(y, x, multi_class="ovr"),
        },
    ),
}


def _compute_with_library(members: dict[str, Metric], library: ModuleType, functions: Functions) -> Values:
    def compute(*columns: Array) -> Values:
        return {key: functions[type(member).__name__](library, *columns) for key, member in members.items()}

    states: dict[str, Any] = next(iter(members.values())).metric_state
    return on_joined_columns([states["preds"], states["target"]], compute)


def on_joined_columns(columns: Iterable[Sequence[Tensor]], compute: Callable[..., Values]) -> Values:
    """Rank 0 calls `compute` with an array for each column, which has all ranks' batches."""
    own = [torch.cat(list(batches)).cpu().numpy() for batches in columns]
    return _on_rank_zero(own, lambda everyone: compute(*map(np.concatenate, zip(*everyone))))


def _on_rank_zero(own: object, compute: Callable[[list[Any]], Values]) -> Values:
    """What users write by hand: gather to rank 0, compute there, and broadcast the values."""
    everyone: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(own, everyone)
    values = [compute(everyone) if everyone else {}]
    dist.broadcast_object_list(values)
    return values[0]


def _compute_on_rank_zero(local: MetricCollection, build: Build, device: torch.device) -> Values:
    members, groups = dict(local.items(copy_state=False)), list(local.compute_groups.values())
    own: list[dict[str, Any]] = [members[first].metric_state for first, *_ in groups]
    if "map" not in members:  # which needs its images apart
        own = [{name: [torch.cat(batches)] for name, batches in states.items()} for states in own]

    def compute(everyone: list[Any]) -> Values:
        whole = build(sync_on_compute=False)
        for group, *parts in zip(groups, *everyone):
            for name in parts[0]:
                items = [item for part in parts for item in part[name]]
                items = [item.to(device) if isinstance(item, Tensor) else item for item in items]
                for member in group:
                    setattr(whole[member], name, items)
        # Each class's own method is used, as the instance's would warn that it has seen no update.
        results = {key: type(metric).compute(metric) for key, metric in whole.items()}
        return dict(results["map"]) if "map" in results else results

    return _on_rank_zero(own, compute)


def _evaluate_in_rust(metric: Any) -> Values:
    """The fastest COCO evaluator that we know. It uses every core of rank 0's machine."""
    coco, (iou_type,) = importlib.import_module("ultrafast_pycocotools"), metric.iou_type

    def columns(side: str) -> dict[str, Any]:
        labels, boxes, masks = (getattr(metric, f"{side}_{name}") for name in ("labels", "box", "mask"))
        first_image = dist.get_rank() * len(labels)  # ranks have equally many
        return {
            "images": first_image + np.arange(len(labels)).repeat([len(one) for one in labels]),
            "labels": torch.cat(labels).cpu().numpy(),
            "scores": torch.cat(metric.detection_scores).cpu().numpy() if side == "detection" else (),
            "boxes": torch.cat(boxes).cpu().numpy() if boxes else (),
            "masks": [{"size": size, "counts": code} for image in masks for size, code in image],
        }

    def evaluate(everyone: list[Any]) -> Values:
        found, true = (
            {key: np.concatenate([one[key] for one in side]) for key in side[0]} for side in zip(*everyone)
        )
        if iou_type == "bbox":  # it takes these fastest as one array
            results = np.column_stack([found[key] for key in ("images", "boxes", "scores", "labels")])
            objects = as_records(true, bbox=true["boxes"], area=true["boxes"][:, 2:].prod(1))
        else:
            results = as_records(found, segmentation=found["masks"], score=found["scores"])
            objects = as_records(true, segmentation=true["masks"], area=coco.mask.area(list(true["masks"])))
        height, width = true["masks"][0]["size"] if iou_type == "segm" else (0, 0)
        data_set = {
            "images": [{"id": one, "height": height, "width": width} for one in set(true["images"].tolist())],
            "categories": [{"id": one} for one in set(true["labels"].tolist())],
            "annotations": [one | {"id": number, "iscrowd": 0} for number, one in enumerate(objects, 1)],
        }
        with contextlib.redirect_stdout(io.StringIO()):
            truth = coco.COCO(data_set)
            evaluator = coco.COCOeval(truth, truth.loadRes(results), iou_type)
            evaluator.params.iouThrs = np.array(metric.iou_thresholds)
            evaluator.params.recThrs = np.array(metric.rec_thresholds)
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        return dict(zip(("map", "map_50", "map_75"), torch.tensor(evaluator.stats[:3])))

    def as_records(side: dict[str, Any], **more: Any) -> Any:
        fields = {"image_id": side["images"], "category_id": side["labels"], **more}
        return [dict(zip(fields, row)) for row in zip(*(column.tolist() for column in fields.values()))]

    return _on_rank_zero((columns("detection"), columns("groundtruth")), evaluate)


Batch = tuple[Tensor, Tensor, Tensor]  # ids, scores and labels
_SLICES, _RESAMPLES = 200, 100
STEPS = 50  # in one run of the busy loop
_WORK_IN_A_STEP = 100_000  # turns of a loop in Python, which take several milliseconds


def scalars(numbers: dict[str, Tensor], setup: Setup) -> Contenders:
    """Each call records the numbers, and gives their means over the ranks."""

    def all_reduce_each() -> Values:
        totals = {key: number.clone() for key, number in numbers.items()}
        for total in totals.values():
            dist.all_reduce(total)
        return {key: total / dist.get_world_size() for key, total in totals.items()}

    def all_reduce_once() -> Values:
        dist.all_reduce(totals := torch.stack(list(numbers.values())))
        return dict(zip(numbers, totals / dist.get_world_size()))

    found = _both_ways(lambda: metricsync.Scalars().to(setup.device), numbers)
    if setup.against == "peers":
        found |= {"an all-reduce for each": all_reduce_each, "one all-reduce": all_reduce_once}
    if setup.against != "nothing":
        means = {key: MeanMetric().to(setup.device) for key in numbers}
        found["stock"] = lambda: {key: _value_of(means[key], numbers[key]) for key in numbers}
    return found


def slices(keys: Tensor, scores: Tensor, labels: Tensor, setup: Setup) -> Contenders:
    """Each call takes in the batch, and gives the accuracy of each slice."""
    found = _both_ways(lambda: metricsync.ByKey(BinaryAccuracy()).to(setup.device), keys, scores, labels)
    if setup.against != "nothing":
        each = {key: BinaryAccuracy().to(setup.device) for key in keys.unique().tolist()}
        found["stock"] = lambda: {
            key: _value_of(metric, scores[keys == key], labels[keys == key]) for key, metric in each.items()
        }
    return found


def sliced_epoch(batches: list[Batch], setup: Setup) -> Contenders:
    """Each call takes in all the batches, and gives the accuracy of each of 200 slices.

    "no slices" is what one plain accuracy costs, which the others cannot beat.
    """
    sliced = metricsync.ByKey(BinaryAccuracy()).to(setup.device)
    plain = metricsync.wrap(BinaryAccuracy()).to(setup.device)
    found: Contenders = {
        "metricsync": lambda: _run_epoch(
            sliced, batches, lambda ids, *rows: sliced.update(ids % _SLICES, *rows)
        ),
        "no slices": lambda: _run_unchecked(plain, batches),
    }
    if setup.against != "nothing":
        each = {key: BinaryAccuracy().to(setup.device) for key in range(_SLICES)}

        def one_metric_for_each_slice() -> Values:
            for ids, scores, labels in batches:
                for key in (keys := ids % _SLICES).unique().tolist():
                    each[key].update(scores[rows := keys == key], labels[rows])
            return {key: _compute_and_reset(metric) for key, metric in each.items()}

        found["stock"] = one_metric_for_each_slice
    return found


def error_bars_epoch(batches: list[Batch], setup: Setup) -> Contenders:
    """Each call takes in all the batches, and works out the error bar of an F1 score.

    Only the scores are compared, since the error bars are equal only on average.
    """
    bars = metricsync.ErrorBars(BinaryF1Score()).to(setup.device)

    def jackknife() -> Values:
        estimate = _run_epoch(bars, batches, lambda ids, *rows: bars.update(*rows, ids=ids))
        estimate.interval()
        return {"f1": estimate.value}

    found: Contenders = {"metricsync": jackknife}
    if setup.against == "peers" and importlib.util.find_spec("scipy"):
        _, *columns = zip(*batches)
        found["scipy"] = functools.partial(on_joined_columns, columns, _bootstrap_with_scipy)
    if setup.against != "nothing":
        bootstrapper = BootStrapper(BinaryF1Score(), _RESAMPLES).to(setup.device)
        found["stock"] = lambda: _run_unchecked(bootstrapper, batches)
    return found


def _bootstrap_with_scipy(scores: Array, labels: Array) -> Values:
    def f1(predicted: Array, true: Array, axis: int = -1) -> Array:
        return np.asarray(2 * (predicted & true).sum(axis) / (predicted.sum(axis) + true.sum(axis)))

    columns = scores > 0.5, labels == 1
    bootstrap = importlib.import_module("scipy.stats").bootstrap
    bootstrap(columns, f1, paired=True, n_resamples=_RESAMPLES, batch=10, method="percentile")
    return {"f1": f1(*columns)}


def _run_epoch(metric: Metric, batches: list[Batch], update: Callable[..., None]) -> Any:
    for batch in batches:
        update(*batch)
    return _compute_and_reset(metric)


def _run_unchecked(metric: Metric, batches: list[Batch]) -> Values:
    """For a metric that takes no ids, and whose value is not the one that the others give."""
    _run_epoch(metric, batches, lambda ids, *rows: metric.update(*rows))
    return {}


def _both_ways(build: Callable[[], Metric], *batch: object) -> Contenders:
    blocking, background = build(), build()

    def in_background() -> Future[Values]:
        background.update(*batch)
        return metricsync.async_compute(background, reset=True)

    return {"blocking": functools.partial(_value_of, blocking, *batch), "async": in_background}


def _value_of(metric: Metric, *batch: object) -> Any:
    metric.update(*batch)
    return _compute_and_reset(metric)


def _compute_and_reset(metric: Metric) -> Any:
    value = metric.compute()
    metric.reset()
    return value


def reads(metrics: MetricCollection) -> Contenders:
    """Each call gives the values of metrics that have been fed."""
    return {"blocking": metrics.compute, "async": functools.partial(metricsync.async_compute, metrics)}


def busy_loops(ways: Contenders, every: int, setup: Setup) -> Contenders:
    """Each call is a run of steps that asks for the metrics every so often, and ends when all have come.

    A step holds the interpreter lock throughout, which is the worst case for a compute in the background.
    It ends with an all-reduce, so that the ranks keep pace as they do in training.
    """
    gradients = torch.zeros(1000, device=setup.device)

    def run(ask: Call) -> Values:
        answers = []
        for step in range(STEPS):
            if step % every == 0:
                answers.append(ask())
            sum(number % 7 for number in range(setup.scaled(_WORK_IN_A_STEP)))
            dist.all_reduce(gradients)
        return [answer.result() if isinstance(answer, Future) else answer for answer in answers][-1]

    asks: Contenders = {"blocking": ways["blocking"], "async": ways["async"], "no metrics": dict}
    return {name: functools.partial(run, ask) for name, ask in asks.items()}
