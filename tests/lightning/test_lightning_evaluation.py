"""Validation and test on loaders that are padded, unequal or empty."""

import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import on_ranks, rank, refusal
from lightning_models import check_logged, make_trainer
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, SumMetric

import metricsync

pl = pytest.importorskip("lightning.pytorch")


def trainer_with(options=None, **trainer_options):
    callback = metricsync.lightning.MetricSyncCallback(**{"timeout": 20, **(options or {})})
    return make_trainer(pl, [callback], **{"max_epochs": 1, "enable_progress_bar": False, **trainer_options})


def numbers(size, **options):
    return DataLoader(torch.arange(float(size)), 2, **options)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(torch.tensor(self.samples, dtype=torch.float))


class Underestimated(Stream):
    def __len__(self):
        return 1


class Trains(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("offset", torch.zeros(()))  # DDP broadcasts it in the first validation step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch):
        return self.weight.square()


class Counts(Trains):
    def __init__(self):
        super().__init__()
        self.samples = SumMetric()
        self.together = MetricCollection({"mean": MeanMetric(), "twin": MeanMetric(), "max": MaxMetric()})

    def on_validation_epoch_start(self):
        self.on_demand, self.outputs = {}, []

    def validation_step(self, batch):
        dist.all_reduce(torch.ones(1))  # each step needs every rank, as under FSDP
        self.samples(len(batch))
        self.together.update(batch)
        self.on_demand.setdefault("rows", CatMetric()).update(batch)
        self.log_dict({"samples": self.samples, **self.together})
        self.log("plain", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("total", batch.sum(), sync_dist=True, reduce_fx="sum")
        if not self.trainer.callbacks[0].in_filler_step:
            self.outputs += batch.tolist()

    def on_validation_epoch_end(self):
        self.rows = sorted(self.on_demand["rows"].compute().view(-1).tolist())

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step
    on_test_epoch_end = on_validation_epoch_end


def check_exact(model, size):
    middle = (size - 1) / 2
    expected = {"samples": size, "mean": middle, "twin": middle, "max": size - 1, "total": middle * size}
    check_logged(model.trainer.callback_metrics, {**expected, "plain_epoch": middle})
    assert model.rows == sorted(metricsync.all_cat(torch.tensor(model.outputs)).tolist()) == list(range(size))


@on_ranks()
def test_each_sample_counts_once():
    trainer, model = trainer_with(max_epochs=2), Counts()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="metricsync")
        trainer.fit(model, numbers(4), numbers(5))
    check_exact(model, 5)
    assert type(trainer.val_dataloaders) is DataLoader
    for size, loader in (
        (1, numbers(1)),
        (7, numbers(7, sampler=range(6, -1, -1))),  # Lightning wraps this sampler in one of its own
        (1, numbers(1, sampler=metricsync.ShardSampler(range(1)))),
        (5, DataLoader(Stream(range(5 * rank())), 2)),
        (9, DataLoader(Underestimated(range(rank(), 9, 2)), 2)),
    ):
        trainer.test(model, loader, verbose=False)
        check_exact(model, size)


class Watches(Trains):
    """Keeps what a user's own collectives and lists would see."""

    def __init__(self, outside):
        super().__init__()
        self.total, self.outside = SumMetric(), lambda: outside  # out of the search's sight

    def on_validation_epoch_start(self):
        self.batches, self.running, self.lasts = [], [], []
        for metric in (self.total, self.outside()):
            metric.reset()

    def validation_step(self, batch, batch_idx):
        self.batches.append(batch.tolist())
        self.lasts.append(batch_idx + 1 == self.trainer.num_val_batches[0])
        self.total.update(batch)
        self.outside().update(batch)
        self.running.append(self.total.compute().item())


@on_ranks(world=3)
def test_the_module_sees_stocks_samples_in_equal_shapes_and_counts_each_once():
    outside = metricsync.wrap(SumMetric())
    model = Watches(outside)
    for size, batch_size, limit in (
        (2, 2, 1.0),
        (7, 2, 1.0),
        (10, 4, 1.0),
        (12, 3, 1.0),
        (13, 2, 2),
        (10, 2, 2),
    ):
        data = torch.arange(1.0, size + 1)
        trainer_with(limit_val_batches=limit).validate(model, DataLoader(data, batch_size), verbose=False)
        seen = None if limit == 1.0 else limit * batch_size
        on_stock = data[list(DistributedSampler(data, shuffle=False))[:seen]]
        assert model.batches == [batch.tolist() for batch in on_stock.split(batch_size)]
        assert model.lasts == [False] * (len(model.batches) - 1) + [True]
        total = data[: seen and 3 * seen].sum()
        assert model.running[-1] == model.total.compute() == outside.compute() == total


class SyncsOnItsOwn(Trains):
    def __init__(self):
        super().__init__()
        self.samples = SumMetric(dist_sync_fn=lambda tensor, group: metricsync.all_gather(tensor))

    def validation_step(self, batch):
        self.samples.update(len(batch))


@on_ranks()
def test_a_metric_with_its_own_sync_function_leaves_fillers_out_too():
    with pytest.warns(UserWarning, match="leaves it alone"):
        trainer_with().validate(model := SyncsOnItsOwn(), numbers(3), verbose=False)
    assert model.samples.compute() == 3


class Parallel(Counts):
    def __init__(self):
        super().__init__()
        self.everywhere = SumMetric(process_group=dist.group.WORLD)

    def configure_model(self):
        pass

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        for metric in (self.everywhere, passing := SumMetric()):
            metric.update(1)
        self.ranks_counted = self.everywhere.compute(), passing.compute()

    def predict_step(self, batch):
        return batch


@pytest.mark.parametrize("world", [4, 2])
def test_tensor_parallel_ranks_count_their_batch_once(ranks, world):
    ranks.run(tensor_parallel, world // 2, world=world)


def tensor_parallel(data_parallel_size):
    def trainer():
        return trainer_with(strategy=pl.strategies.ModelParallelStrategy(data_parallel_size, 2))

    model = Parallel()
    (logged,) = trainer().validate(model, numbers(7), verbose=False)
    check_logged(logged, {"samples": 7, "mean": 3, "total": 21, "plain_epoch": 3})
    assert model.rows == list(range(7))
    assert model.ranks_counted == (2 * data_parallel_size, data_parallel_size)
    outputs = metricsync.lightning.predict(trainer(), model, numbers(7), dst=1)
    assert outputs.tolist() == list(range(7)) if rank() == 1 else outputs is None


@on_ranks()
def test_a_loaders_error_reaches_every_rank_within_the_batch_limit():
    def collate(samples):
        if 3 in samples:
            raise OSError("a damaged file")
        return torch.stack(samples)

    trainer = trainer_with(limit_val_batches=4)
    loader = DataLoader(torch.arange(20.0), collate_fn=collate)
    message = refusal(metricsync.StateError, trainer.validate, Counts(), loader)
    assert "a damaged file" in message


@on_ranks()
def test_padding_that_is_counted_is_warned_of_once():
    for size, limit, expected in ((5, 1.0, 1), (6, 1.0, 0), (5, 1, 0)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = trainer_with({"drop_padding": False}, max_epochs=2, limit_val_batches=limit)
            trainer.fit(Counts(), numbers(2), numbers(size))
        assert sum("drop_padding=False" in str(one.message) for one in caught) == expected * (rank() == 0)


@on_ranks()
def test_a_loader_that_every_rank_reads_whole_is_refused_unless_asked_for():
    def validate(**options):
        return trainer_with(options, use_distributed_sampler=False).validate(
            Counts(), numbers(4), verbose=False
        )

    assert "drop_padding=False" in refusal(metricsync.MismatchError, validate)
    assert validate(drop_padding=False)[0]["samples"] == 8


class TakesAnIterator(Trains):
    def validation_step(self, dataloader_iter):
        self.log("samples", float(len(next(dataloader_iter)[0])), reduce_fx="sum", sync_dist=True)


class TakesBothLoaders(Trains):
    def validation_step(self, batch):
        self.log("samples", float(len(batch[0])), reduce_fx="sum", sync_dist=True)


@on_ranks()
def test_loops_that_cannot_leave_padding_out_are_refused_if_they_would_reach_it():
    def counted(model, loader, **options):
        return trainer_with(options).validate(model, loader, verbose=False)[0]["samples"]

    def both(first, second, mode):
        return pl.utilities.CombinedLoader([numbers(first), numbers(second)], mode)

    for model, loader, cause in (
        (TakesAnIterator(), numbers(5), "dataloader_iter"),
        (TakesBothLoaders(), both(4, 9, "max_size_cycle"), "max_size_cycle"),
    ):
        message = refusal(metricsync.StateError, counted, model, loader)
        assert cause in message and "ShardSampler" in message
    assert counted(TakesAnIterator(), numbers(6)) == 6
    assert counted(TakesAnIterator(), numbers(5, sampler=metricsync.ShardSampler(range(5)))) == 5
    assert counted(TakesBothLoaders(), both(4, 9, "min_size")) == 4
    assert counted(TakesAnIterator(), numbers(5), drop_padding=False) == 6


class SeveralLoaders(Trains):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self.samples = SumMetric()  # shared, so each loader's value includes the earlier ones

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.samples.update(len(batch))
        self.log("samples", self.samples)
        self.log("mean", batch.mean(), sync_dist=True)


@pytest.mark.parametrize("drop_padding", [False, True])
@pytest.mark.parametrize("kind", ["lists", "streams"])
@on_ranks()
def test_loaders_that_are_empty_on_one_rank(kind, drop_padding):
    own = [[[1.0, 2.0], [3.0], []], [[], [5.0], [7.0, 8.0, 9.0]]][rank()]
    loaders = [DataLoader(Stream(one) if kind == "streams" else torch.tensor(one)) for one in own]
    trainer = trainer_with(
        {"drop_padding": drop_padding}, use_distributed_sampler=False, num_sanity_val_steps=0
    )
    model = SeveralLoaders()
    trainer.fit(model, numbers(2), loaders)
    expected = [
        {f"samples/dataloader_idx_{index}": samples, f"mean/dataloader_idx_{index}": mean}
        for index, (samples, mean) in enumerate([(2, 1.5), (4, 4), (7, 8)])
    ]
    check_logged(trainer.callback_metrics, expected[0] | expected[1] | expected[2])
    assert trainer.validate(model, loaders, verbose=False) == expected


class OnRankZero(Trains):
    def __init__(self, sync_dist):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices, self.sync_dist = True, sync_dist
        self.samples = SumMetric(sync_on_compute=False)
        del self.offset

    def validation_step(self, batch):
        self.samples.update(len(batch))
        self.log("samples", self.samples)
        self.log("mean", batch.mean(), sync_dist=self.sync_dist)


@on_ranks()
def test_validation_on_rank_0_alone():
    loader = numbers(0 if rank() else 5)
    options = {"use_distributed_sampler": False, "max_epochs": 2, "enable_progress_bar": True}
    trainer = trainer_with({"drop_padding": False}, **options)
    trainer.fit(OnRankZero(sync_dist=False), numbers(2), loader)
    assert trainer.callback_metrics == ({} if rank() else {"samples": 5, "mean": 2})
    if rank():
        assert trainer.validate(OnRankZero(sync_dist=True), loader) == []
    else:
        message = refusal(metricsync.StateError, trainer.validate, OnRankZero(sync_dist=True), loader)
        assert "'mean'" in message and "rank 1" in message and "drop_padding=True" in message


class Averages(Trains):
    def __init__(self):
        super().__init__()
        self.early = MeanMetric()

    def configure_model(self):
        self.late = MeanMetric()

    def validation_step(self, batch):
        self.early.update(batch)
        self.late.update(batch)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_running_sums_go_on_growing_under_true_half_precision(precision):
    data = torch.tensor([4096.0] + [1.0] * 7)
    trainer_with(precision=precision).validate(model := Averages(), DataLoader(data), verbose=False)
    assert model.early.compute() == model.late.compute() == data.mean()
    assert model.weight.dtype != torch.float32


class Waits(Trains):
    def validation_step(self, batch):
        if rank() == 0:
            self.total.compute()


@on_ranks()
def test_the_timeout_lasts_for_the_run():
    metricsync.configure(timeout=50)
    model = Waits()
    model.total = SumMetric()
    if rank():
        model.on_validation_batch_start = lambda *_: 1 / 0
    error = ZeroDivisionError if rank() else metricsync.SyncTimeoutError
    message = refusal(error, trainer_with({"timeout": 0.5}).validate, model, numbers(2))
    assert (rank() or "0.5 s" in message) and metricsync.settings.current.timeout == 50


def test_bad_arguments_are_refused_at_once():
    assert "timeout=-1" in refusal(ValueError, metricsync.lightning.MetricSyncCallback, timeout=-1)
    assert "drop_padding=60" in refusal(TypeError, metricsync.lightning.MetricSyncCallback, 60)
