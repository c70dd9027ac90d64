"""Train a classifier with DDP, then evaluate it on shards of unequal length, in another order on each rank.

    python docs/example.py [picture.png]

The data is the Wisconsin diagnostic breast cancer set (Wolberg, Street and Mangasarian), from scikit-learn.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score, BinaryROC

import metricsync
from metricsync.testing import collectives_started, run

SHARD_ENDS = [0, 31, 95, 228]  # of the 228 held-out samples


def build_metrics(**options: Any) -> dict[str, Metric]:
    return {
        "roc": BinaryROC(**options),
        "accuracy": BinaryAccuracy(**options),
        "f1": BinaryF1Score(**options),
        "auroc": BinaryAUROC(**options),
    }


def train(features: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(features.shape[1], 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    mine = list(metricsync.ShardSampler(features))
    for _ in range(30):
        optimizer.zero_grad()
        logits = model(features[mine]).squeeze(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[mine].float()).backward()
        optimizer.step()
    return model.module


def on_each_rank(*arrays: np.ndarray) -> dict[str, Any]:
    train_x, test_x, train_y, test_y = map(torch.from_numpy, arrays)
    rank = dist.get_rank()
    model = train(train_x, train_y)
    scores = model(test_x).squeeze(1).sigmoid().detach()
    shard = slice(SHARD_ENDS[rank], SHARD_ENDS[rank + 1])

    ours = build_metrics(dist_sync_fn=metricsync.dist_sync_fn)
    stock = MetricCollection(build_metrics())
    for metric in (*ours.values(), stock):
        metric.update(scores[shard], test_y[shard])

    start = collectives_started()
    order = [*list(ours)[rank:], *list(ours)[:rank]]
    values = {name: ours[name].compute() for name in order}
    middle = collectives_started()
    stock.compute()  # in one order on all ranks: any other would crash it
    counts = {"metricsync": middle - start, "stock torchmetrics": collectives_started() - middle}
    return {"values": values, "order": order, "scores": scores.numpy(), "collectives": counts}


def load_data() -> list[np.ndarray]:
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    features, labels = load_breast_cancer(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        features, labels, test_size=SHARD_ENDS[-1], random_state=0
    )
    scaled = [((part - train_x.mean(0)) / train_x.std(0)).astype("float32") for part in (train_x, test_x)]
    return [*scaled, train_y, test_y]


def reference(labels: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    from sklearn import metrics

    return {
        "roc": np.stack(metrics.roc_curve(labels, scores, drop_intermediate=False)[:2]),
        "accuracy": np.array(metrics.accuracy_score(labels, scores > 0.5)),
        "f1": np.array(metrics.f1_score(labels, scores > 0.5)),
        "auroc": np.array(metrics.roc_auc_score(labels, scores)),
    }


def draw(ours: np.ndarray, expected: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), layout="tight")
    axes = figure.subplots()
    axes.plot(*expected, linewidth=6, color="lightgray", label="scikit-learn, whole set")
    axes.plot(*ours, label="metricsync, three uneven shards")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title="ROC on held-out samples")
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def show(value: np.ndarray) -> str:
    return f"{value.shape[1]} points" if value.ndim else f"{value:.6f}"


def main() -> int:
    data = load_data()
    reports = run(on_each_rank, *data, world=len(SHARD_ENDS) - 1, deadline=120)
    expected = reference(data[-1], reports[0]["scores"])
    for rank, report in enumerate(reports):
        size = SHARD_ENDS[rank + 1] - SHARD_ENDS[rank]
        print(f"rank {rank}: {size} samples, computed {', '.join(report['order'])}")
        report["values"]["roc"] = torch.stack(report["values"]["roc"][:2])

    print(f"\n{'':10}{'metricsync':>12}{'scikit-learn':>14}  on every rank")
    differences = 0
    for name, wanted in expected.items():
        found = [report["values"][name].numpy() for report in reports]
        same = all(
            value.shape == wanted.shape and np.allclose(value, wanted, rtol=0, atol=1e-6) for value in found
        )
        print(f"{name:10}{show(found[0]):>12}{show(wanted):>14}  {'same' if same else 'DIFFERENT'}")
        differences += not same

    print("\ncollectives: " + ", ".join(f"{who} {count}" for who, count in reports[0]["collectives"].items()))
    picture = Path(sys.argv[1] if len(sys.argv) > 1 else "roc.png")
    draw(reports[0]["values"]["roc"].numpy(), expected["roc"], picture)
    print(f"The curve is in {picture}.")
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
