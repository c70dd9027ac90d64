"""A script that launches itself with Fabric, and then syncs in swapped orders."""

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torchmetrics import CatMetric, SumMetric

import metricsync


def evaluate():
    metricsync.configure(timeout=60)
    metrics = [metricsync.wrap(cls()) for cls in (CatMetric, SumMetric)]
    for sample in metricsync.ShardSampler(range(5)):
        for metric in metrics:
            metric.update(sample)
    found = {type(metric): metric.compute() for metric in metrics[:: -1 if dist.get_rank() else 1]}
    torch.testing.assert_close(found, {CatMetric: torch.arange(5.0), SumMetric: torch.tensor(10.0)})
    print("exact\n", end="", flush=True)


if __name__ == "__main__":
    Fabric(accelerator="cpu", devices=2).launch()
    evaluate()
    dist.destroy_process_group()
