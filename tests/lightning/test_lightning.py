import copy
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import logged, on_ranks, rank, refusal, same
from lightning_models import (
    EVALUATED,
    LABELS,
    SCORES,
    TRAINED,
    Base,
    Evaluating,
    build,
    check_logged,
    make_trainer,
)
from torchmetrics import MetricCollection, SumMetric
from torchmetrics.functional.classification import binary_roc

import metricsync

pl = pytest.importorskip("lightning.pytorch")


def callback():
    return metricsync.lightning.MetricSyncCallback()


def roc_beside_two_sums(cure):
    options = {"dist_sync_fn": metricsync.dist_sync_fn} if cure == "argument" else {}
    if cure is None:  # a short timeout, in case stock hangs instead of crashing
        options["process_group"] = dist.new_group(timeout=timedelta(seconds=5))
    model, trainer = build(pl, Base, **options), make_trainer(pl, [callback()] if cure == "callback" else [])
    trainer.fit(model)
    same(model.curves, [binary_roc(SCORES[:24], LABELS[:24])] * 2)
    check_logged(trainer.callback_metrics, TRAINED)


@pytest.mark.slow
def test_a_roc_beside_two_sums_breaks_stock(ranks):
    outcomes = ranks.attempt(roc_beside_two_sums, None)
    assert all(outcome.status != "returned" for outcome in outcomes)
    assert any(outcome.status == "crashed" or "gather_all_tensors" in outcome.detail for outcome in outcomes)


@pytest.mark.parametrize("cure", ["argument", "callback"])
def test_a_roc_beside_two_sums_is_cured(ranks, cure):
    ranks.run(roc_beside_two_sums, cure)


def fit_validate_and_test(package, bar, options):
    pl = importlib.import_module(package)
    # With "rank 0", the ranks' lists of callbacks differ.
    bars = [] if bar == "rank 0" and rank() else [getattr(pl.callbacks, bar, pl.callbacks.TQDMProgressBar)()]
    model, trainer = (
        build(pl, Evaluating),
        make_trainer(pl, [*bars, callback()], enable_progress_bar=bool(bars), **options),
    )
    trainer.fit(model)
    check_logged(trainer.callback_metrics, {**TRAINED, **EVALUATED, "loss_epoch": SCORES[:24].mean()})
    for stage in (trainer.validate, trainer.test):
        first, second = stage(model, verbose=False)
        check_logged({**first, **second}, EVALUATED)


@pytest.mark.parametrize(
    ("package", "bar", "options"),
    [
        ("lightning.pytorch", "TQDMProgressBar", {}),
        ("lightning.pytorch", "RichProgressBar", {"val_check_interval": 1, "num_sanity_val_steps": 0}),
        ("pytorch_lightning", "rank 0", {"val_check_interval": 2}),
    ],
)
def test_every_logged_value_is_exact(ranks, package, bar, options):
    ranks.run(fit_validate_and_test, package, bar, options)


def test_one_device():
    fit_validate_and_test("lightning.pytorch", "TQDMProgressBar", {})


@on_ranks()
def test_logged_metrics_take_one_exchange_an_epoch():
    with logged(10) as exchanges:
        make_trainer(pl, [callback()]).fit(build(pl, Base))
    both_sums = ["scores" in line and "labels" in line for line in exchanges]
    assert both_sums == [True, False] * 2, exchanges  # the ROC is computed by hand


class Monitored(Base):
    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        if rank() == 1:
            self.log("quality", [1.0, 3.0, 2.0, 2.5, 9.0][self.current_epoch], sync_dist=True)


def checkpoint_stop_and_resume(folder):
    def fit(epochs, path):
        saver = pl.callbacks.ModelCheckpoint(folder, monitor="quality", mode="max")
        stopper = pl.callbacks.EarlyStopping("quality", mode="max", patience=2)
        trainer = make_trainer(pl, [saver, stopper, callback()], max_epochs=epochs, enable_checkpointing=True)
        trainer.fit(build(pl, Monitored), ckpt_path=path)
        return trainer

    trainer = fit(5, fit(2, None).checkpoint_callback.best_model_path)
    check_logged(trainer.callback_metrics, TRAINED)
    assert (trainer.current_epoch, trainer.checkpoint_callback.best_model_score) == (4, 3)
    with open(trainer.checkpoint_callback.best_model_path, "rb") as file:
        assert b"metricsync" not in file.read()


def test_checkpointing_early_stopping_and_resuming(ranks, tmp_path):
    ranks.run(checkpoint_stop_and_resume, tmp_path)


class Counts(pl.Callback):
    def __init__(self):
        self.metrics = {"batches": SumMetric()}

    def on_train_batch_end(self, *_):
        if rank():
            self.metrics["batches"].update(1)


@on_ranks()
def test_a_callbacks_own_metrics_are_wrapped():
    counts = Counts()
    make_trainer(pl, [counts, callback()]).fit(build(pl, Base))
    with logged(10) as exchanges:
        assert counts.metrics["batches"].compute() == 6
    assert "Counts.metrics.batches" in exchanges[0]


class Copies(pl.Callback):
    def on_validation_end(self, trainer, module):
        assert vars(self).keys() <= {"log", "log_dict"}
        module.copies = [copy.deepcopy(module)]


class Picklable(Evaluating, pl.LightningModule):
    def setup(self, stage):
        if not hasattr(self, "together"):
            super().setup(stage)
            self.together = MetricCollection([SumMetric()])


@on_ranks()
def test_modules_and_callbacks_can_be_copied_and_pickled_during_a_run():
    model, stock_gather = Picklable(), pl.LightningModule.all_gather
    model.stopping, ours = pl.callbacks.EarlyStopping("none", strict=False), callback()
    pickles = []
    saver = pl.callbacks.LambdaCallback(
        on_train_end=lambda *_: pickles.extend(map(pickle.dumps, (model.stopping, ours)))
    )
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, "enable_progress_bar": False}
    make_trainer(pl, [Copies(), model.stopping, saver, ours], **options).fit(model)
    assert pl.LightningModule.all_gather is stock_gather
    assert b"metricsync" not in pickles[0] + pickle.dumps(model)  # Lightning gives a callback its module
    loaded = pickle.loads(pickle.dumps(model))
    loaded.scores.update(1)
    assert loaded.scores.compute() == 2 and loaded.scores.dist_sync_fn is None
    assert model.copies[0].scores.dist_sync_fn is metricsync.dist_sync_fn
    for module in (model.copies[0], loaded):
        module._metric_attributes = None  # on stock too, a copy has the ids of the original's metrics
        logged = make_trainer(pl, [pickle.loads(pickles[1])], **options).validate(module, verbose=False)
        assert logged[0]["max/dataloader_idx_0"] == SCORES.max()


class Times(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        dist.barrier()
        module.log("seconds", 2.0 * rank(), sync_dist=True)

    on_validation_epoch_end = on_train_epoch_end


class Prints(pl.Callback):
    reads = 0

    def on_train_epoch_end(self, trainer, module):
        if rank() == 0:
            assert trainer.callback_metrics["seconds"] == 1
            self.reads += 1

    on_validation_epoch_end = on_train_epoch_end


@on_ranks()
def test_one_callback_logs_and_the_next_reads_on_rank_0():
    metricsync.configure(timeout=10)
    prints, only_here = (
        Prints(),
        [] if rank() else [pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: None)],
    )
    callbacks = [*only_here, Times(), prints, callback()]
    make_trainer(pl, callbacks, max_epochs=1, num_sanity_val_steps=0).fit(build(pl, Evaluating))
    assert prints.reads == (0 if rank() else 2)


def test_the_callback_imports_no_package_that_the_program_has_not():
    other = importlib.import_module("pytorch_lightning")
    with mock.patch.dict(sys.modules):
        del sys.modules["lightning.pytorch"]
        assert isinstance(made := callback(), other.Callback) and not isinstance(made, pl.Callback)
        assert "lightning.pytorch" not in sys.modules
    assert isinstance(callback(), pl.Callback)


@pytest.mark.slow
def test_only_the_package_that_the_program_uses_is_imported():
    program = """
import sys
from metricsync.lightning import MetricSyncCallback
import pytorch_lightning as pl
assert isinstance(MetricSyncCallback(), pl.Callback) and "lightning" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


class Lazy(Base):
    def log_more(self, scores, labels):
        if rank() == 0:
            self.extra = SumMetric()
            self.log("extra", self.extra, on_step=False, on_epoch=True, metric_attribute="extra")


@on_ranks()
def test_a_logged_metric_that_a_rank_lacks_is_named():
    message = refusal(metricsync.StateError, make_trainer(pl, [callback()]).fit, build(pl, Lazy))
    assert "rank 1: has no metric 'extra'" in message


class WithSyncedLoss(Base):
    log_more = Evaluating.log_more

    def training_step(self, batch):
        self.log_more(*batch)
        return super().training_step(batch)


def without_the_callback():
    metricsync.configure(timeout=1)
    make_trainer(pl).fit(build(pl, WithSyncedLoss, dist_sync_fn=metricsync.dist_sync_fn))


def test_without_the_callback_a_timeout_names_it(ranks):
    detail = ranks.attempt(without_the_callback)[1].detail
    assert "SyncTimeoutError" in detail and "MetricSyncCallback()" in detail


class Spawned(Base, pl.LightningModule):
    def on_train_end(self):
        same(self.curves, [binary_roc(SCORES[:24], LABELS[:24])] * 2)
        check_logged(self.trainer.callback_metrics, TRAINED)


def test_ranks_that_lightning_spawns(ranks):
    """Like spawn, the pool's fork server takes a pickled Trainer, whose tensors go into shared memory."""
    trainer = make_trainer(
        pl, [callback()], devices=2, strategy=pl.strategies.DDPStrategy(start_method="forkserver")
    )
    deadline = threading.Timer(120, lambda: trainer.strategy.launcher.kill(signal.SIGKILL))
    deadline.start()
    try:
        with mock.patch.dict(os.environ):
            trainer.fit(Spawned())
    finally:
        deadline.cancel()
    assert torch.equal(trainer.callback_metrics["labels"], torch.tensor(12.0))


def test_a_missing_private_name_fails_at_setup(monkeypatch):
    trainer = make_trainer(pl, [callback()])
    monkeypatch.delattr(type(trainer._logger_connector), "epoch_end_reached")
    with pytest.raises(metricsync.VersionError, match=f"lightning {pl.__version__}"):
        trainer.fit(build(pl, Base))
