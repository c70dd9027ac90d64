"""Train a classifier with DDP, then evaluate it through `lockstep`, in another order on each rank.

    python docs/example.py [--ranks 3] [picture.png]

It prints the same values on any number of ranks.
The data is the Wisconsin diagnostic breast cancer set (Wolberg, Street and Mangasarian), from scikit-learn.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score, BinaryROC

import metricsync
from metricsync.testing import collectives_started, run

HELD_OUT = 229  # neither two ranks nor three share these evenly, so DistributedSampler pads them


def build_metrics(**options: Any) -> dict[str, Metric]:
    return {
        "roc": BinaryROC(**options),
        "accuracy": BinaryAccuracy(**options),
        "f1": BinaryF1Score(**options),
        "auroc": BinaryAUROC(**options),
    }


def train(features: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(features.shape[1], 1).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    own = list(metricsync.ShardSampler(features))
    for _ in range(30):
        optimizer.zero_grad()
        logits = model(features[own]).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[own].double())
        # DDP averages the ranks' gradients. Weighted by its shard, each gives what one process would.
        (loss * len(own) * dist.get_world_size() / len(features)).backward()
        optimizer.step()
    return model.module


def on_each_rank(*arrays: np.ndarray) -> dict[str, Any]:
    train_x, test_x, train_y, test_y = map(torch.from_numpy, arrays)
    model = train(train_x, train_y).requires_grad_(False)
    held_out = TensorDataset(test_x, test_y)
    loader = DataLoader(held_out, batch_size=19, sampler=DistributedSampler(held_out, shuffle=False))

    ours = build_metrics(dist_sync_fn=metricsync.dist_sync_fn)
    stock = MetricCollection(build_metrics())
    samples = 0
    for (features, labels), real in metricsync.lockstep(loader):
        scores = model(features).squeeze(1).sigmoid()
        if real:
            samples += len(labels)
            for metric in (*ours.values(), stock):
                metric.update(scores, labels)

    start, first = collectives_started(), dist.get_rank() % len(ours)
    order = [*list(ours)[first:], *list(ours)[:first]]
    values = {name: ours[name].compute() for name in order}
    middle = collectives_started()
    stock.compute()  # in one order on all ranks: any other would crash it
    return {
        "values": values,
        "order": order,
        "samples": samples,
        "scores": model(test_x).squeeze(1).sigmoid().numpy(),
        "collectives": {"metricsync": middle - start, "stock torchmetrics": collectives_started() - middle},
    }


def load_data() -> list[np.ndarray]:
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    features, labels = load_breast_cancer(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(features, labels, test_size=HELD_OUT, random_state=0)
    scaled = [(part - train_x.mean(0)) / train_x.std(0) for part in (train_x, test_x)]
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
    axes.plot(*ours, label="metricsync, from the ranks' shards")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title="ROC on held-out samples")
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def show(value: np.ndarray) -> str:
    return f"{value.shape[1]} points" if value.ndim else f"{value:.6f}"


def report(reports: list[dict[str, Any]], labels: np.ndarray, picture: Path) -> int:
    """Print the ranks' values beside scikit-learn's, and return 1 if any differs."""
    expected = reference(labels, reports[0]["scores"])
    for rank, own in enumerate(reports):
        print(f"rank {rank}: {own['samples']} samples, computed {', '.join(own['order'])}")
        own["values"]["roc"] = torch.stack(own["values"]["roc"][:2])

    print(f"\n{'':10}{'metricsync':>12}{'scikit-learn':>14}  on every rank")
    differences = 0
    for name, wanted in expected.items():
        found = [own["values"][name].numpy() for own in reports]
        same = all(
            value.shape == wanted.shape and np.allclose(value, wanted, rtol=0, atol=1e-6) for value in found
        )
        print(f"{name:10}{show(found[0]):>12}{show(wanted):>14}  {'same' if same else 'DIFFERENT'}")
        differences += not same

    print("\ncollectives: " + ", ".join(f"{who} {count}" for who, count in reports[0]["collectives"].items()))
    draw(reports[0]["values"]["roc"].numpy(), expected["roc"], picture)
    print(f"The curve is in {picture}.")
    return 1 if differences else 0


def main() -> int:
    parser = argparse.ArgumentParser(description="Evaluate a classifier on several ranks.")
    parser.add_argument("picture", nargs="?", type=Path, default="roc.png", help="where to draw the ROC")
    parser.add_argument("--ranks", type=int, default=3, choices=range(1, 9), help="by default, 3")
    arguments = parser.parse_args()
    data = load_data()
    reports = run(on_each_rank, *data, world=arguments.ranks, deadline=120)
    return report(reports, data[-1], arguments.picture)


if __name__ == "__main__":
    sys.exit(main())
