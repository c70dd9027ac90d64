"""Metrics are bound wherever they are kept, and whenever they are made."""

import types

import pytest
import torch
from helpers import on_ranks, rank
from lightning_models import make_trainer
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import metricsync

pl = pytest.importorskip("lightning.pytorch")


def look_alikes():
    """Made in another order on each rank, so only the place where each is kept tells them apart."""
    return {key: SumMetric() for key in sorted(["small", "big"], reverse=bool(rank()))}


def check_swapped(pair):
    """On stock, each of the two gets the other's value."""
    for key, value in (("small", 1), ("big", 100)):
        pair[key].reset()
        pair[key].update(value)
    values = {key: pair[key].compute() for key in sorted(pair, reverse=bool(rank()))}
    assert values == {"small": 2, "big": 200}


class Holds(pl.Callback):
    def __init__(self):
        self.totals = nn.ModuleDict(look_alikes())


class Data(pl.LightningDataModule):
    def setup(self, stage):
        self.totals = look_alikes()

    def train_dataloader(self):
        return DataLoader(torch.arange(4.0))

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Hides(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)
        self.head.totals = [look_alikes()]
        self.helper = types.SimpleNamespace(totals=look_alikes())
        self.checks = 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def start(self):
        self.each_epoch = look_alikes()

    def step(self, batch, batch_idx):
        if batch_idx:
            self.in_a_step = look_alikes()
        else:
            check_swapped(self.each_epoch)
        return self.head(batch).sum()

    def end(self):
        holders = [*self.trainer.callbacks[:2], self.trainer.datamodule, self.helper]
        for pair in (*self.head.totals, self.in_a_step, *(holder.totals for holder in holders)):
            check_swapped(pair)
        check_swapped({"small": SumMetric(), "big": SumMetric()})  # kept nowhere
        self.checks += 1

    on_train_epoch_start = on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = start
    training_step = validation_step = test_step = predict_step = step
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = end


@pytest.mark.parametrize(("stage", "epochs"), [("fit", 5), ("test", 1), ("predict", 1)])
@on_ranks()
def test_metrics_in_odd_places(stage, epochs):
    callbacks = [Holds(), Holds(), metricsync.lightning.MetricSyncCallback(timeout=20)]
    model = Hides()
    getattr(make_trainer(pl, callbacks, enable_progress_bar=False), stage)(model, datamodule=Data())
    assert model.checks == epochs and SumMetric().dist_sync_fn is None
