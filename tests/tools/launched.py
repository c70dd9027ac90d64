"""A script for real launchers. It joins the job the way its argument says, then syncs in swapped orders."""

import sys

import torch
import torch.distributed as dist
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
    if sys.argv[1] == "fabric":
        from lightning.fabric import Fabric

        Fabric(accelerator="cpu", devices=2).launch()
    elif sys.argv[1] == "accelerate":
        from accelerate import Accelerator

        Accelerator(cpu=True)
    else:
        dist.init_process_group("gloo")
    evaluate()
    dist.destroy_process_group()
