"""The whole computes that the benchmark times: real metrics, fed one rank's share of a large evaluation."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric, MetricCollection, classification, regression, retrieval

import metricsync
from metricsync.compat.torchmetrics_names.computes import box_precision

Compute = Callable[[], dict[str, Tensor]]
Batch = tuple[Any, ...]


class WholeCompute(NamedTuple):
    build: Callable[..., dict[str, Metric]]  # takes the options that every Metric takes
    draw_batch: Callable[[float], Batch]  # takes the scale
    batches: int  # on each rank, at a scale of 1


def _clicks(_: float) -> Batch:
    chance = torch.rand(20_000) ** 12
    return chance, torch.bernoulli(chance).long()


def _hundred_classes(_: float) -> Batch:
    probabilities = (2 * torch.randn(1000, 100)).softmax(1)
    return probabilities, probabilities.multinomial(1).squeeze(1)


def _search_results(scale: float) -> Batch:
    relevance = torch.rand(4000)
    return (
        relevance,
        torch.bernoulli(relevance / 4).long(),
        torch.randint(max(1, round(6000 * scale)), (4000,)),
    )


def _correlated(_: float) -> Batch:
    signal, noise = torch.randn(2, 10_000)
    return signal + noise, signal.clone()


def _images(_: float) -> Batch:
    truths = [{"boxes": 20 + 100 * torch.rand(8, 4), "labels": torch.randint(40, (8,))} for _ in range(10)]
    found = [
        {
            "boxes": truth["boxes"].repeat_interleave(5, 0) * (0.85 + 0.3 * torch.rand(40, 4)),
            "labels": truth["labels"].repeat_interleave(5),
            "scores": torch.rand(40),
        }
        for truth in truths
    ]
    return found, truths


COMPUTES = {
    "auroc": WholeCompute(
        lambda **options: {
            "auroc": classification.BinaryAUROC(**options),
            "precision": classification.BinaryAveragePrecision(**options),
        },
        _clicks,
        100,
    ),
    "classes": WholeCompute(
        lambda **options: {"auroc": classification.MulticlassAUROC(100, **options)}, _hundred_classes, 20
    ),
    "retrieval": WholeCompute(
        lambda **options: {"ndcg": retrieval.RetrievalNormalizedDCG(top_k=10, **options)}, _search_results, 20
    ),
    "spearman": WholeCompute(
        lambda **options: {"rho": regression.SpearmanCorrCoef(**options)}, _correlated, 50
    ),
    "boxes": WholeCompute(lambda **options: {"map": box_precision(**options)}, _images, 20),
}


def why_unavailable(name: str) -> str | None:
    return "needs pycocotools" if name == "boxes" and not importlib.util.find_spec("pycocotools") else None


def contenders(name: str, scale: float, device: torch.device, against: str) -> Iterator[tuple[str, Compute]]:
    """One at a time, so that each has freed its states before the next is measured."""
    workload = COMPUTES[name]

    def fed(**options: Any) -> MetricCollection:
        metrics = MetricCollection(dict(workload.build(compute_with_cache=False, **options))).to(device)
        torch.manual_seed(dist.get_rank())
        with device:
            for _ in range(max(1, round(workload.batches * scale))):
                metrics.update(*workload.draw_batch(scale))
        return metrics

    yield "metricsync", metricsync.wrap(fed()).compute
    if against == "peers":  # it unpickles what other ranks send
        yield "rank 0", _on_rank_zero(fed(sync_on_compute=False), workload.build(sync_on_compute=False))
    if against != "nothing":
        yield "stock", fed().compute


def _on_rank_zero(local: MetricCollection, whole: dict[str, Metric]) -> Compute:
    """What users write by hand: gather the states to rank 0, compute there, and broadcast the values."""

    def compute() -> dict[str, Tensor]:
        first = next(iter(local.values(copy_state=False)))  # the members hold the same states
        is_joined = {name: state.reduction == "cat" for name, state in metricsync.states(first).items()}
        own = {
            name: [torch.cat(list(items))] if is_joined[name] else items
            for name, items in first.metric_state.items()
        }
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(own, gathered if dist.get_rank() == 0 else None)
        values: list[Any] = [None]
        if dist.get_rank() == 0:
            metrics = MetricCollection(dict(whole), compute_groups=False).to(first.device)
            for metric in whole.values():
                for name in own:
                    setattr(metric, name, [item.to(first.device) for one in gathered for item in one[name]])
            values[0] = metrics.compute()
            metrics.reset()
        dist.broadcast_object_list(values)
        return dict(values[0])

    return compute
