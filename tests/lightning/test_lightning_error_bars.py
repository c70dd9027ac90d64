"""An ErrorBars that is given to `self.log`."""

import pytest
import torch
from helpers import binary, on_ranks, same
from lightning_models import make_trainer
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy

import metricsync

pl = pytest.importorskip("lightning.pytorch")
DATA = TensorDataset(*binary(0, 61), torch.arange(61))  # an odd number, so that the sampler pads


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.shared = (metricsync.ErrorBars(BinaryAccuracy()) for _ in range(2))
        self.local = metricsync.ErrorBars(BinaryAccuracy(), sync_on_compute=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch):
        self.latest = self.trained(*batch[:2], ids=batch[2])
        self.log("train", self.trained, on_step=True, on_epoch=True, prog_bar=True)
        return self.weight.square()

    def validation_step(self, batch):
        for name in ("shared", "local"):
            getattr(self, name).update(*batch[:2], ids=batch[2])
            self.log(name, getattr(self, name))


@on_ranks()
def test_the_value_and_its_standard_error_are_logged_after_a_sanity_check_with_few_ids():
    trainer, model = make_trainer(pl, [metricsync.lightning.MetricSyncCallback(timeout=20)]), Model()
    trainer.fit(model, DataLoader(TensorDataset(*DATA[:60]), 8), DataLoader(DATA, 3))
    logged = trainer.callback_metrics
    for size, names in [(61, ["shared", "shared_stderr"]), (60, ["train_epoch", "train_stderr_epoch"])]:
        whole = metricsync.ErrorBars(BinaryAccuracy(), sync_on_compute=False)
        whole.update(*DATA[:size][:2], ids=range(size))
        same([logged[name] for name in names], [whole.compute().value, whole.compute().stderr])
    assert logged["train_step"] == model.latest.value and "train_stderr_step" not in logged
    assert logged["local_stderr"] > 0 and not model.shared.update_count
