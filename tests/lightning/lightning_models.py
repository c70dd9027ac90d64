"""LightningModules for the tests, built for either of Lightning's two packages."""

import importlib
import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric
from torchmetrics.classification import BinaryROC

import metricsync

SCORES = (torch.arange(25) * 11 % 32 + 1) / 64  # these add up without rounding
LABELS = torch.arange(25) % 2


def make_trainer(pl, callbacks=(), **options):
    """A Trainer on the ranks that already exist."""
    if dist.is_initialized():
        world = dist.get_world_size()
        os.environ.update(LOCAL_RANK=str(dist.get_rank()), NODE_RANK="0", WORLD_SIZE=str(world))
        environment = importlib.import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment()
        options = {"devices": world, "strategy": "ddp", "plugins": [environment], **options}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "max_epochs": 2}
    return pl.Trainer(accelerator="cpu", callbacks=list(callbacks), **{**quiet, **options})


def loader(size):
    samples = TensorDataset(SCORES[:size], LABELS[:size])
    return DataLoader(samples, 4, sampler=metricsync.ShardSampler(samples))


class Base:
    """Learns nothing. Mix it with a package's LightningModule."""

    def __init__(self, **options):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.roc = BinaryROC(**options)
        self.scores = SumMetric(**options)
        self.labels = SumMetric(**options)
        self.curves = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def train_dataloader(self):
        return loader(24)

    def training_step(self, batch):
        self.roc.update(*batch)
        for name, column in zip(("scores", "labels"), batch):
            getattr(self, name).update(column)
            self.log(name, getattr(self, name), on_step=False, on_epoch=True)
        self.log_more(*batch)
        return self.weight.square()

    def log_more(self, scores, labels):
        pass

    def on_train_epoch_end(self):
        self.curves.append(self.roc.compute())
        self.roc.reset()


class Evaluating(Base):
    """Also has two evaluation loaders with uneven shards, and keys that one rank alone logs."""

    def setup(self, stage):
        self.seen = torch.nn.ModuleList([SumMetric(), SumMetric()])
        self.rare = SumMetric()

    def log_more(self, scores, labels):
        self.log("loss", scores.mean(), sync_dist=True, on_epoch=True, prog_bar=True, batch_size=len(scores))

    def val_dataloader(self):
        return [loader(25), loader(9)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        scores, _ = batch
        self.seen[dataloader_idx].update(len(scores))
        self.log("seen", self.seen[dataloader_idx])
        for rule in ("mean", "sum", "min", "max"):
            self.log(rule, getattr(scores, rule)(), reduce_fx=rule, sync_dist=True, batch_size=len(scores))
        # The rank that logs these changes from epoch to epoch.
        if (
            dataloader_idx == batch_idx == 0
            and self.global_rank == self.current_epoch % self.trainer.world_size
        ):
            self.rare.update(5)
            self.log("rare", self.rare, add_dataloader_idx=False)
            self.log("lone", 3.0, sync_dist=True, add_dataloader_idx=False, batch_size=1)

    def on_validation_epoch_end(self):
        self.log(
            "afterwards",
            float(self.global_rank + 1 == self.trainer.world_size),
            sync_dist=True,
            reduce_fx="sum",
        )

    test_dataloader, test_step, on_test_epoch_end = val_dataloader, validation_step, on_validation_epoch_end


EVALUATED = {"rare": 5, "lone": 3, "afterwards": 1}
for _index, _size in enumerate((25, 9)):
    EVALUATED[f"seen/dataloader_idx_{_index}"] = _size
    for _rule in ("mean", "sum", "min", "max"):
        EVALUATED[f"{_rule}/dataloader_idx_{_index}"] = getattr(SCORES[:_size], _rule)().item()
TRAINED = {"scores": SCORES[:24].sum().item(), "labels": 12}


def build(pl, mixin, **options):
    return type("Model", (mixin, pl.LightningModule), {})(**options)


def check_logged(logged, expected):
    torch.testing.assert_close(
        {key: float(logged[key]) for key in expected},
        {k: float(v) for k, v in expected.items()},
        rtol=0,
        atol=1e-6,
    )
