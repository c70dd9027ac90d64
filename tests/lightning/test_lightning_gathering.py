"""`self.all_gather`, and `predict`."""

import copy
import dataclasses
import importlib
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import exactly, on_ranks, rank, refusal
from lightning_models import build, make_trainer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics import SumMetric

import metricsync

pl = pytest.importorskip("lightning.pytorch")


def during_a_run(check):
    class Runs(pl.Callback):
        def on_validation_start(self, trainer, module):
            with torch.enable_grad():
                check(module)
            self.has_run = True

    callbacks = [metricsync.lightning.MetricSyncCallback(timeout=20), Runs()]
    trainer = make_trainer(pl, callbacks, inference_mode=False, enable_progress_bar=False)
    trainer.validate(Empty(), DataLoader(range(2)), verbose=False)
    assert callbacks[1].has_run


class Empty(pl.LightningModule):
    def validation_step(self, batch):
        pass


@dataclasses.dataclass
class Box:
    corners: object


@on_ranks()
def test_equal_shapes_give_stocks_values_and_gradients():
    def gather(module):
        rows = torch.full((2, 3), rank() + 1.0, requires_grad=True)
        data = {
            "rows": rows.T,
            "plain": [rank(), 0.5, True],
            "array": np.arange(2) + rank(),
            "box": Box(rows),
        }
        gathered = module.all_gather({**data, "text": "kept"}, sync_grads=True)
        (gathered["rows"].square().sum() * (rank() + 1)).backward()
        assert gathered.pop("text") == "kept" and not module.all_gather(rows).requires_grad
        return {**gathered, "box": gathered["box"].corners}, rows.grad

    results, stock = [], Empty()
    during_a_run(lambda module: results.append(gather(module)))
    (trainer := make_trainer(pl)).validate(stock, DataLoader(range(2)), verbose=False)
    assert stock.trainer is trainer
    exactly(results[0], gather(stock))


@on_ranks()
def test_unequal_rows_are_joined_and_anything_else_is_refused():
    def check(module):
        rows = torch.full((rank() + 1, 3), rank() + 1.0, requires_grad=True)
        data = {"rows": rows, "ids": torch.ones(2, 3, dtype=torch.long) if rank() else torch.tensor([])}
        gathered = module.all_gather(dict(sorted(data.items(), reverse=bool(rank()))), sync_grads=True)
        exactly(gathered["rows"], torch.tensor([[[1.0] * 3, [2.0] * 3, [2.0] * 3]]))
        exactly(gathered["ids"], torch.ones(1, 2, 3, dtype=torch.long))
        gathered["rows"].sum().backward()
        exactly(rows.grad, torch.full_like(rows, 2))
        assert module.trainer.strategy.all_gather(rows).shape == (1, 3, 3)
        for data, words in (
            ({"logits": torch.ones(2, 3 + rank())}, "data['logits']"),
            (torch.ones(2, dtype=[torch.float32, torch.int32][rank()]), "int32"),
            (torch.ones([(), (1,)][rank()]), "Only dim 0"),
            ([1.0] * (rank() + 1), "rank 0: lacks data[1]"),
        ):
            assert words in refusal(metricsync.MismatchError, module.all_gather, data)
        assert b"metricsync" not in pickle.dumps(module)
        assert "all_gather" not in vars(copy.deepcopy(module))

    during_a_run(check)


class Predicts:
    def __init__(self):
        super().__init__()
        self.scale, self.samples = torch.nn.Parameter(torch.ones(())), SumMetric()

    def predict_step(self, batch):
        torch.distributed.all_reduce(torch.ones(1))  # each step needs every rank, as under FSDP
        self.samples.update(len(batch))
        tokens = batch[:, None].expand(-1, 1 + int(batch.max()) % 2)
        return {"scaled": batch * self.scale, "text": [f"row {row}" for row in batch], "tokens": tokens}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5) if rank() == 1 else ())


def predict_in_order(package, folder):
    pl = importlib.import_module(package)
    trainer = make_trainer(pl, [metricsync.lightning.MetricSyncCallback(timeout=20)])
    if rank() == 0:
        weights = {"state_dict": {"scale": torch.tensor(2.0)}, "pytorch-lightning_version": pl.__version__}
        torch.save(weights, folder / "weights.ckpt")
    options = {"pad_value": -1, "ckpt_path": folder / "weights.ckpt"}
    for size, loader in (
        (2, DataLoader(range(2), 4)),
        (14, DataLoader(range(14), 4)),
        (7, DataLoader(range(7), 2, sampler=DistributedSampler(range(7)))),
        (5, DataLoader(Stream(), 2)),
    ):
        model = build(pl, Predicts)
        outputs = metricsync.lightning.predict(trainer, model, loader, **options)
        assert outputs["scaled"].tolist() == [2 * row for row in range(size)]
        assert outputs["text"] == [f"row {row}" for row in range(size)]
        assert outputs["tokens"][:, 0].tolist() == list(range(size)) and model.samples.compute() == size
    outputs = metricsync.lightning.predict(trainer, model, DataLoader(range(4)), dst=2, pad_value=-1)
    assert (
        outputs["tokens"].tolist() == [[0, -1], [1, 1], [2, -1], [3, 3]] if rank() == 2 else outputs is None
    )


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_predictions_come_in_the_data_sets_order(ranks, tmp_path, package):
    ranks.run(predict_in_order, package, tmp_path, world=3)


class Echoes(pl.LightningModule):
    def predict_step(self, batch):
        return batch


@on_ranks()
def test_a_trainer_on_one_device_predicts_without_the_other_ranks():
    if rank():
        trainer = pl.Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
        with mock.patch.object(torch.distributed, "new_group", side_effect=AssertionError):
            for dst in (None, 0, 1):
                outputs = metricsync.lightning.predict(trainer, Echoes(), DataLoader(range(3), 2), dst=dst)
                assert outputs.tolist() == [0, 1, 2]


def test_what_predict_cannot_do_is_refused_with_the_remedy():
    def refused(loader, *callbacks, **options):
        trainer = make_trainer(pl, callbacks, **options)
        return refusal(ValueError, metricsync.lightning.predict, trainer, Echoes(), loader)

    loader = DataLoader(range(3))
    assert "strategy='ddp'" in refused(loader, devices=2, strategy="ddp_spawn")
    assert "Subset" in refused(loader, limit_predict_batches=1)
    assert "once for each" in refused([loader, loader])
    assert "write what predict returns" in refused(loader, pl.callbacks.BasePredictionWriter())
