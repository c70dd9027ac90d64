"""Synced metrics and logged values count each sample once, and everything else ends as on a stock Trainer."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import on_ranks, rank, world
from lightning_models import check_logged, make_trainer
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import CatMetric, MaxMetric, MetricCollection, SumMetric

import metricsync

pl = pytest.importorskip("lightning.pytorch")


def validate(module, loader, *callbacks, ours=True, **options):
    callbacks = [*callbacks, metricsync.lightning.MetricSyncCallback(timeout=20)] if ours else callbacks
    trainer = make_trainer(pl, callbacks, enable_progress_bar=False, use_distributed_sampler=False, **options)
    return trainer.validate(module, loader, verbose=False)[0]


def padded(size, batch_size, **options):
    return DataLoader(
        range(size), batch_size, sampler=DistributedSampler(range(size), shuffle=False), **options
    )


@dataclasses.dataclass(slots=True)
class Tally:
    rows: int = 0


class Keeper(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append((batch_idx, trainer.num_val_batches[0], outputs))


class Rows(pl.loggers.Logger):
    name, version, log_hyperparams = "rows", 0, lambda *_: None

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step):
        if "own_step" in metrics:
            self.rows.append((step, metrics["own_step"]))


class Keeps(pl.LightningModule):
    """Keeps things in every usual way. `kind` says when a step needs the other ranks."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.rows, self.tally, self.latest = kind, [], Tally(), collections.deque(maxlen=2)
        self.by_parity, self.distinct = collections.defaultdict(list), set()
        self.sums, self.plain = {"all": torch.zeros(())}, types.SimpleNamespace(counts=np.zeros(64))
        self.register_buffer("added", torch.zeros(()))
        self.register_buffer("assigned", torch.zeros(()))
        self.generator, self.draws = torch.Generator().manual_seed(0), []
        self.local = SumMetric(sync_on_compute=False)
        self.counted = CatMetric()

    def validation_step(self, batch, batch_idx):
        is_last = batch_idx + 1 == self.trainer.num_val_batches[0]
        if self.kind == "gathers" or (self.kind == "gathers last" and is_last):
            sizes = [None] * world()
            dist.all_gather_object(sizes, len(batch))
            self.sizes = sizes
        if self.kind == "resets first" and batch_idx == 0:
            self.counted.reset()
        if self.kind == "makes first" and batch_idx == 0:
            self.counted = CatMetric()
        self.rows.append(batch.tolist())
        self.tally.rows += len(batch)
        self.latest.append(batch.tolist())
        self.by_parity[batch_idx % 2] += batch.tolist()
        self.distinct.add(len(batch))
        self.sums["all"] += batch.sum()
        self.plain.counts[batch.numpy()] += 1
        self.added += batch.sum()
        self.assigned = self.assigned + batch.sum()
        self.draws += [torch.rand(()).item(), torch.rand((), generator=self.generator).item()]
        self.local(batch)
        self.counted.update(batch)
        self.log("own", float(batch.sum()), reduce_fx="sum", on_step=True)
        self.log("mean", batch.double().mean())
        self.log("least", float(batch.min()), reduce_fx="min")
        self.log("total", float(batch.sum()), reduce_fx="sum", sync_dist=True)
        if self.kind == "ends last" and is_last:
            self.final = self.counted.compute()
            self.counted.reset()
        return batch.tolist()

    def kept(self):
        tensors = self.sums["all"], self.added, self.assigned, self.local.compute(), self.plain.counts
        plain = self.rows, self.tally, self.latest, self.by_parity, self.distinct, self.draws
        return [tensor.tolist() for tensor in tensors], plain, getattr(self, "sizes", None)


KINDS = ["alone", "gathers", "gathers last", "resets first", "makes first", "ends last"]


def compare_with_stock(seed, rounds):
    draw = random.Random(seed)
    for kind in KINDS * rounds:
        size, batch_size = draw.randint(world(), 30), draw.randint(1, 6)
        is_uneven = kind != "gathers" and draw.random() < 0.3
        sampler = DistributedSampler(range(size), shuffle=draw.random() < 0.5, seed=seed)
        loader = DataLoader(
            range(size), batch_size, sampler=range(rank(), size, world()) if is_uneven else sampler
        )
        ends = []
        for ours in (False, True):
            torch.manual_seed(seed)
            module, keeper, logger = Keeps(kind), Keeper(), Rows()
            logged = validate(module, loader, keeper, ours=ours, logger=logger)
            ends.append((module.kept(), keeper.seen, logger.rows, logged["own_epoch"], torch.rand(()).item()))
        case = kind, size, batch_size, is_uneven
        assert ends[1] == ends[0], case
        counted = module.final if kind == "ends last" else module.counted.compute()
        assert sorted(counted.view(-1).tolist()) == list(range(size)), case
        expected = {"mean": (size - 1) / 2, "least": 0, "total": sum(range(size))}
        assert {key: logged[key] for key in expected} == pytest.approx(expected), case


@pytest.mark.parametrize(
    ("size", "seed", "rounds"),
    [(3, 1, 1), pytest.param(2, 0, 2, marks=pytest.mark.slow), pytest.param(3, 1, 2, marks=pytest.mark.slow)],
)
def test_random_runs_end_as_on_stock_and_count_as_one_process(ranks, size, seed, rounds):
    ranks.run(compare_with_stock, seed, rounds, world=size, deadline=120)


class Runs(pl.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.step, self.total = step, SumMetric()

    def validation_step(self, batch, batch_idx):
        self.step(self, batch, batch_idx)
        self.log("total", float(batch.sum()), reduce_fx="sum", sync_dist=True)


@on_ranks()
def test_a_first_batch_that_resets_or_makes_the_metrics_loses_nothing():
    def resets(self, batch, index):
        if index == 0:
            self.together.reset()
        self.together.update(batch)

    def makes(self, batch, index):
        if index == 0:
            self.together = MetricCollection({"sum": SumMetric(), "twin": SumMetric(), "max": MaxMetric()})
        self.together.update(batch)

    for size in (5, 11):  # the one batch holds the repeat; the first of two holds its original
        module = Runs(makes)
        for module.step in (makes, resets, resets):
            validate(module, padded(size, 4))
            check_logged(module.together.compute(), {"sum": sum(range(size)), "twin": sum(range(size))})


@on_ranks()
def test_a_tensor_that_grows_in_place_ends_as_on_stock():
    def step(self, batch, index):
        self.rows.data = torch.cat([self.rows, batch])

    ends = []
    for ours in (False, True):
        module = Runs(step)
        module.rows = torch.tensor([-1, -2])
        validate(module, padded(11, 4), ours=ours)
        ends.append(module.rows.tolist())
    assert ends[1] == ends[0] and len(ends[0]) == 8


@on_ranks()
def test_fillers_are_skipped_unless_the_steps_communicate():
    def step(self, batch, index):
        calls.append(index)
        if communicates:
            dist.barrier()

    for communicates in (False, True):
        calls, loader = [], DataLoader(range(4), sampler=[1, 2, 3] if rank() else [0])
        validate(Runs(step), loader)
        assert calls == ([0, 1, 2] if communicates or rank() else [0])


class Fits(Runs):
    def __init__(self):
        super().__init__(lambda self, batch, index: self.sizes.append(len(batch)))
        self.sizes, self.layer = [], torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@on_ranks()
def test_the_sanity_check_takes_lightnings_batches():
    trainer = make_trainer(pl, [metricsync.lightning.MetricSyncCallback(timeout=20)], max_epochs=1)
    trainer.fit(module := Fits(), DataLoader(range(2)), DataLoader(range(13), 4))
    assert module.sizes == [4, 3, 4, 3] and trainer.callback_metrics["total"] == sum(range(13))
    assert trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.completed == 2


@on_ranks()
def test_drop_last_keeps_its_shapes():
    def step(self, batch, index):
        sizes.append(len(batch))

    sizes = []
    assert validate(Runs(step), padded(7, 1, drop_last=True))["total"] == 21
    validate(Runs(step), padded(7, 4, drop_last=True))
    assert sizes == [1, 1, 1, 1, 4]


@on_ranks()
def test_a_program_that_asks_for_fillers_keeps_each_sample_once():
    def step(self, batch, index):
        self.local.update(batch)
        if not self.trainer.callbacks[0].in_filler_step:
            self.rows += batch.tolist()
            self.log("own", float(len(batch)), reduce_fx="sum")

    module = Runs(step)
    module.rows, module.local = [], SumMetric(sync_on_compute=False)
    logged = validate(module, padded(13, 4))
    assert sorted(metricsync.all_cat(torch.tensor(module.rows)).tolist()) == list(range(13))
    assert module.local.compute() == sum(module.rows) and logged["own"] == len(module.rows)


@on_ranks()
def test_the_synced_value_of_a_padded_step_covers_all_its_real_rows():
    def step(self, batch, index):
        self.log("rows", float(len(batch)), reduce_fx="sum", sync_dist=True, on_step=True)

    class Reads(pl.Callback):
        def on_validation_batch_end(self, trainer, *_):
            self.latest = trainer.logged_metrics["rows_step"]

    validate(Runs(step), padded(5, 4), reads := Reads())
    assert reads.latest == 5
