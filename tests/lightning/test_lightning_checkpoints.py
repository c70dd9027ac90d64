"""What the callback puts in checkpoints, and what it keeps out of them."""

import contextlib
import copy
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import rank, warned
from lightning_models import check_logged, make_trainer
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MetricCollection, SumMetric

import metricsync
from metricsync.comm import channel_for

pl = pytest.importorskip("lightning.pytorch")
DATA = torch.arange(8.0)  # its sum is 28
resumes_after_the_last_batch = pytest.mark.skipif(
    pl.__version__.startswith("2.4."), reason="it takes the last batch again on resuming"
)


def trainer_with(*callbacks, save_states=True, timeout=None, **options):
    ours = metricsync.lightning.MetricSyncCallback(save_states=save_states, timeout=timeout)
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, "enable_checkpointing": saves, **options}
    return make_trainer(pl, [ours, *callbacks], enable_progress_bar=False, **options)


class Totals(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.whole_run, self.trained, self.validated = SumMetric(), SumMetric(), SumMetric()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def on_train_start(self):
        self.late = {"total": SumMetric()}

    def training_step(self, batch):
        for metric in (self.whole_run, self.trained, self.late["total"]):
            metric.update(batch)
        self.log("trained", self.trained, on_step=False, on_epoch=True)
        return self.weight.square()

    def validation_step(self, batch):
        self.validated.update(batch)
        self.log("validated", self.validated)


def fit_and_save(folder):
    savers = [
        pl.callbacks.ModelCheckpoint(folder, "epoch's end", save_on_train_epoch_end=True),
        pl.callbacks.ModelCheckpoint(folder, "validation's end", "validated", save_on_train_epoch_end=False),
        pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
    ]
    trainer_with(*savers).fit(Totals(), DataLoader(DATA, 2), DataLoader(DATA, 2))


def resume(folder, names):
    for name in names:
        model, trainer = Totals(), trainer_with(max_epochs=2)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="metricsync")
            trainer.fit(model, DataLoader(DATA, 2), DataLoader(DATA, 2), ckpt_path=folder / f"{name}.ckpt")
        assert (model.whole_run.compute(), model.late["total"].compute()) == (56, 56), name
        check_logged(trainer.callback_metrics, {"trained": 28, "validated": 28})
    trainer.validate(model := Totals(), DataLoader(DATA, 2), ckpt_path=folder / f"{name}.ckpt", verbose=False)
    assert model.whole_run.update_count == 0


def test_totals_survive_a_restart_and_finished_epochs_do_not(ranks, tmp_path):
    ranks.run(fit_and_save, tmp_path)
    ranks.run(resume, tmp_path, ["epoch's end", "validation's end"])
    resume(tmp_path, ["epoch's end"])  # on one device

    in_mid_epoch = torch.load(tmp_path / "step=1.ckpt", weights_only=True)["metric_states"]
    model = Totals()
    model.on_train_start()
    metricsync.Resumable(model).load_state_dict(in_mid_epoch)
    assert model.trained.compute() == model.whole_run.compute() > 0

    other = Totals()
    other.on_train_start = lambda: setattr(other, "late", {"added": SumMetric()})
    other.training_step = lambda batch: other.weight.square()
    with pytest.warns(UserWarning, match="'late.total' are dropped.*no state for SumMetric 'late.added'"):
        trainer_with(max_epochs=2).fit(other, DataLoader(DATA, 8), ckpt_path=tmp_path / "epoch's end.ckpt")
    other.whole_run = MaxMetric()
    with pytest.raises(metricsync.MismatchError, match="'whole_run'"):
        trainer_with().fit(other, DataLoader(DATA, 8), ckpt_path=tmp_path / "epoch's end.ckpt")


class ByKey(Totals):
    def __init__(self):
        super().__init__()
        del self.trained, self.validated
        self.by_key = {key: SumMetric() for key in (7, "3", "a.b")}

    def on_train_start(self):
        pass

    def training_step(self, batch):
        return self.weight.square()


def resume_format_1():
    """Two ranks saved it after one epoch, in which the keys had 2, 3 and 4 times the data."""
    model, path = ByKey(), Path(__file__).with_name("states_format_1.ckpt")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="metricsync")
        trainer_with(max_epochs=2).fit(model, DataLoader(DATA, 8), ckpt_path=path)
    assert [metric.compute() for metric in (model.whole_run, *model.by_key.values())] == [28, 56, 84, 112]


def test_a_checkpoint_of_an_earlier_release_resumes(ranks):
    ranks.run(resume_format_1)


class Persistent(Totals):
    def __init__(self):
        super().__init__()
        self.whole_run.persistent(True)
        self.partly = SumMetric()
        self.partly.add_state("passing", torch.tensor(0.0), "sum")
        self.partly.add_state("lasting", torch.tensor(0.0), "sum", persistent=True)

    def on_train_batch_end(self, *_):
        self.partly.passing, self.partly.lasting = self.partly.passing + 1, self.partly.lasting + 1


def save_persistent(folder):
    trainer = trainer_with(save_states=False)
    trainer.fit(Persistent(), DataLoader(DATA, 2))
    trainer.save_checkpoint(folder / "saved.ckpt")
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)


def resume_persistent(folder):
    model, trainer = Persistent(), trainer_with(save_states=False, max_epochs=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="metricsync")
        trainer.fit(model, DataLoader(DATA, 2), ckpt_path=folder / "saved.ckpt")
    assert (model.whole_run.compute(), model.late["total"].compute()) == (56, 28)
    with model.partly.sync_context():
        assert (model.partly.lasting, model.partly.passing) == (8, 4)
    trainer.validate(
        model := Persistent(), DataLoader(DATA), ckpt_path=folder / "weights.ckpt", verbose=False
    )
    assert model.whole_run.compute() == 28


def test_persistent_states_resume_from_every_rank_by_default(ranks, tmp_path):
    ranks.run(save_persistent, tmp_path)
    assert b"metricsync" not in (tmp_path / "saved.ckpt").read_bytes()
    ranks.run(resume_persistent, tmp_path)
    resume_persistent(tmp_path)  # on one device


class ResetsByHand(Totals):
    def __init__(self):
        super().__init__()
        self.at_end, self.at_start = SumMetric(), SumMetric()

    def on_train_epoch_start(self):
        self.at_start.reset()

    def on_train_batch_start(self, batch, batch_idx):
        self.at_start.update(batch)
        self.at_end.update(batch)

    def on_train_epoch_end(self):
        self.totals.append(
            [metric.compute().item() for metric in (self.at_end, self.at_start, self.whole_run)]
        )
        self.at_end.reset()


def save_on_last_batches(folder):
    def fit(epochs, path=None):
        model = ResetsByHand()
        model.totals = []
        savers = [
            pl.callbacks.ModelCheckpoint(folder, "batch {epoch}", every_n_train_steps=2, save_top_k=-1),
            pl.callbacks.ModelCheckpoint(folder, "val {epoch}", save_on_train_epoch_end=False, save_top_k=-1),
            pl.callbacks.ModelCheckpoint(
                folder, "end {epoch}", save_on_train_epoch_end=True, save_top_k=2, monitor="trained"
            ),
        ]
        with warned() as texts:
            trainer = trainer_with(*savers, max_epochs=epochs)
            trainer.fit(model, DataLoader(DATA, 2), DataLoader(DATA, 8), ckpt_path=path)
        return model.totals, [text for text in texts if "reset afterwards" in text]

    _, (warning,) = fit(2)  # nothing tells in the first epoch what its end will reset
    assert "'at_end', 'at_start'" in warning
    assert fit(3, folder / "batch epoch=1.ckpt") == ([[28, 28, 84]], [])
    # That run saw no epoch end before its own save, and took the facts from the checkpoint.
    assert fit(4, folder / "batch epoch=2.ckpt")[0][0] == [28, 28, 112]
    assert fit(3, folder / "end epoch=1.ckpt") == ([[28, 28, 84]], [])
    # A run that resumes from the validation does end that epoch, and needs its totals.
    assert fit(3, folder / "val epoch=1.ckpt")[0] == [[28, 28, 56], [28, 28, 84]]


@resumes_after_the_last_batch
def test_a_save_on_the_last_batch_does_not_carry_an_epoch_into_the_next(ranks, tmp_path):
    ranks.run(save_on_last_batches, tmp_path)


class TakesTurns(Totals):
    """The rank that has data for `rare` changes from epoch to epoch."""

    def __init__(self):
        super().__init__()
        self.rare = SumMetric()

    def on_train_batch_start(self, batch, batch_idx):
        if rank() == self.current_epoch % 2:
            self.rare.update(1)

    def on_train_epoch_end(self):
        self.latest = self.rare.compute().item()
        self.rare.reset()


def save_after_another_rank_saw_the_reset(folder):
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", every_n_train_steps=2, save_top_k=-1)
    trainer_with(saver, max_epochs=2).fit(TakesTurns(), DataLoader(DATA, 2))
    path = folder / "epoch=1.ckpt"
    trainer_with(max_epochs=3).fit(model := TakesTurns(), DataLoader(DATA, 2), ckpt_path=path)
    return model.latest


@resumes_after_the_last_batch
def test_a_reset_that_one_rank_has_seen_holds_for_every_ranks_saved_state(ranks, tmp_path):
    assert ranks.run(save_after_another_rank_saw_the_reset, tmp_path) == [2, 2]


def wait_for_a_slow_rank(folder):
    trainer, timeouts = trainer_with(), []
    trainer.fit(Totals(), DataLoader(DATA, 2))
    metricsync.configure(timeout=45)

    def save_states(*args):
        timeouts.append(channel_for(None).timeout())
        return metricsync.checkpoint.save_states(*args)

    with mock.patch("metricsync.lightning.checkpoints.save_states", save_states):
        trainer.save_checkpoint(folder / "saved.ckpt")
    assert timeouts == [45]


def test_a_healthy_save_waits_for_the_whole_timeout(ranks, tmp_path):
    ranks.run(wait_for_a_slow_rank, tmp_path)


class Fails(Totals):
    failing = ()

    def on_train_batch_end(self, *_):
        if rank() in self.failing:
            raise OSError("the disk is full")
        dist.barrier()  # as if in DDP's next collective; Lightning's barrier after the save releases it
        raise OSError("a peer has gone")


def save_after_an_exception(folder, failing):
    model = Fails()
    model.failing = failing
    savers = [pl.callbacks.OnExceptionCheckpoint(folder)] if rank() in failing else []
    alone = failing == [0]
    trainer = trainer_with(*savers, timeout=0.5 if alone else None)
    warns = pytest.warns(UserWarning, match="without the metrics' states")
    with warns if alone and rank() == 0 else contextlib.nullcontext(), pytest.raises(OSError):
        trainer.fit(model, DataLoader(DATA, 2))
    assert ("metric_states" in torch.load(folder / "on_exception.ckpt", weights_only=True)) != alone


@pytest.mark.parametrize("failing", [[0], [0, 1]], ids=str)
def test_a_save_after_an_exception_does_not_hang(ranks, tmp_path, failing):
    ranks.run(save_after_an_exception, tmp_path, failing)


def save_on_rank_0_alone(folder):
    model, trainer = Totals(), trainer_with()
    trainer.fit(model, DataLoader(DATA, 2))
    metricsync.configure(timeout=0.3)
    if rank():
        dist.barrier()
    else:
        with pytest.warns(UserWarning, match="without the metrics' states.*rank 1"):
            trainer.save_checkpoint(folder / "alone.ckpt")
    metricsync.configure(timeout=None)
    assert model.whole_run.compute() == 28
    with pytest.warns(UserWarning, match="has no metric states"):
        trainer_with().fit(Totals(), DataLoader(DATA, 2), ckpt_path=folder / "alone.ckpt")


def test_a_save_by_one_rank_goes_on_without_the_states(ranks, tmp_path):
    ranks.run(save_on_rank_0_alone, tmp_path)


class GivenMetrics(Totals):
    def __init__(self, score, others):
        super().__init__()
        self.save_hyperparameters()
        self.score, self.others = score, others


@pytest.mark.parametrize("weights_only", [False, True])
def test_metrics_among_the_hyperparameters_are_saved_as_stock(tmp_path, weights_only):
    others = {"list": [MetricCollection([SumMetric(), MaxMetric()])], "head": nn.Sequential(SumMetric() + 1)}
    model, trainer = GivenMetrics(SumMetric(), others), trainer_with()
    trainer.fit(model, DataLoader(DATA, 8))
    model.score.update(3)
    copy.deepcopy(trainer).save_checkpoint(tmp_path / "copied.ckpt")
    trainer.save_checkpoint(tmp_path / "saved.ckpt", weights_only=weights_only)
    assert not any(b"metricsync" in path.read_bytes() for path in tmp_path.iterdir())

    loaded = torch.load(tmp_path / "saved.ckpt", weights_only=False)["hyper_parameters"]
    for metric in (loaded["score"], loaded["others"]["list"][0], loaded["others"]["head"][0]):
        metric.update(2)
    assert loaded["score"].compute() == 5 and loaded["others"]["head"][0].compute() == 3
    assert loaded["others"]["list"][0].compute() == {"SumMetric": 2, "MaxMetric": 2}
    assert model.score.compute() == 3
    assert model.score.dist_sync_fn is others["list"][0]["SumMetric"].dist_sync_fn is metricsync.dist_sync_fn
