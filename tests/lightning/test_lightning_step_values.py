"""Values that a step logs with `sync_dist=True`."""

import importlib
import random

import pytest
import torch
import torch.distributed as dist
from helpers import on_ranks, rank, refusal, world
from lightning_models import build, check_logged, make_trainer
from torch.utils.data import DataLoader

import metricsync
from metricsync.comm import channel_for

pl = pytest.importorskip("lightning.pytorch")


class Logs:
    """Runs `in_step(self, step)` in each step, and keeps what a logger would get."""

    def __init__(self, in_step, after_backward=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.in_step, self.after_backward, self.seen = in_step, after_backward, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch, batch_idx):
        self.batch = batch
        self.in_step(self, batch_idx)
        return self.weight.square()

    def on_after_backward(self):
        if self.after_backward:
            self.after_backward(self)

    def on_train_batch_end(self, *_):
        self.seen.append({key: float(value) for key, value in self.trainer.logged_metrics.items()})

    validation_step, on_validation_batch_end = training_step, on_train_batch_end


def trainer_with(*callbacks, pl=pl, ours=None, **options):
    callback = metricsync.lightning.MetricSyncCallback(**{"timeout": 20, **(ours or {})})
    return make_trainer(pl, [*callbacks, callback], **{"max_epochs": 1, **options})


def steps(count):
    return DataLoader(torch.arange(float(count * world())))


def draw(seed, owner, step):
    """Some keys in some order, each with a value and a batch size. The first step has at least one."""
    generator = random.Random(f"{seed} {owner} {step}")
    keys = generator.sample(["mean", "sum", "min", "max"], generator.randint(step == 0, 4))
    return {key: (generator.randint(-64, 64) / 8, generator.randint(1, 5)) for key in keys}


def one_process(key, drawn):
    values, sizes = zip(*drawn)
    if key == "mean":
        return sum(value * size for value, size in drawn) / sum(sizes)
    return {"sum": sum, "min": min, "max": max}[key](values)


@pytest.mark.parametrize(("package", "seed"), [("lightning.pytorch", 0), ("pytorch_lightning", 1)])
@on_ranks(world=3)
def test_keys_may_differ_by_rank_and_by_step(package, seed):
    def in_step(module, step):
        for key, (value, size) in draw(seed, rank(), step).items():
            module.log(key, value, reduce_fx=key, batch_size=size, sync_dist=True, on_epoch=True)

    pl = importlib.import_module(package)
    model, trainer = build(pl, Logs, in_step=in_step), trainer_with(pl=pl)
    trainer.fit(model, steps(30))
    whole_epoch = {}
    for step, seen in enumerate(model.seen):
        by_key = {}
        for owner in range(3):
            for key, drawn in draw(seed, owner, step).items():
                by_key.setdefault(key, []).append(drawn)
                whole_epoch.setdefault(key, []).append(drawn)
        check_logged(seen, {f"{key}_step": one_process(key, drawn) for key, drawn in by_key.items()})
    expected = {f"{key}_epoch": one_process(key, drawn) for key, drawn in whole_epoch.items()}
    assert len(model.seen) == 30 and len(expected) == 4
    check_logged(trainer.callback_metrics, expected)


@on_ranks()
def test_a_step_takes_one_roll_call_for_all_its_keys_and_none_without_any():
    def roll_calls(keys, count):
        def in_step(module, step):
            module.log("local", 1.0)
            module.log_dict(dict.fromkeys(keys, 1.0), sync_dist=True, prog_bar=True)

        before = channel_for(None).roll_call.commits
        trainer_with().fit(build(pl, Logs, in_step=in_step), steps(count))
        return channel_for(None).roll_call.commits - before

    assert roll_calls("", 7) == roll_calls("", 2)
    assert roll_calls("abcd", 7) == roll_calls("abcd", 2) + 5


class ReadsOnRankZero(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if rank() == 0:
            assert trainer.callback_metrics["norm"] == 0.5
        dist.barrier()
        module.log("late", 4.0 * rank(), sync_dist=True, prog_bar=True)


@on_ranks()
def test_a_rank_may_read_on_its_own_whenever_the_values_were_logged():
    def in_step(module, step):
        module.log("first", 2.0 * rank() + step, sync_dist=True)
        if rank() == step % 2:
            assert module.trainer.callback_metrics["first"] == 1 + step
        module.log("second", 6.0 * rank(), sync_dist=True)

    def after_backward(module):
        module.log("norm", float(rank()), sync_dist=True)

    model = build(pl, Logs, in_step=in_step, after_backward=after_backward)
    trainer_with(ReadsOnRankZero()).fit(model, steps(3))
    assert model.seen == [{"first": 1 + step, "second": 3, "norm": 0.5, "late": 2} for step in range(3)]


@pytest.mark.parametrize("drop_padding", [True, False])
@on_ranks()
def test_a_rank_that_has_run_out_adds_nothing_to_a_step(drop_padding):
    def in_step(module, step):
        module.log("mean", module.batch.mean(), sync_dist=True, on_step=True)

    data, model = torch.tensor([1.0, 2, 9, 5, 6]), build(pl, Logs, in_step=in_step)
    loader = DataLoader(data, sampler=metricsync.ShardSampler(data))
    logged = trainer_with(ours={"drop_padding": drop_padding}).validate(model, loader, verbose=False)
    assert [seen["mean_step"] for seen in model.seen] == [3, 4, 9][: 3 - rank()]
    check_logged(logged[0], {"mean_epoch": data.mean()})


@on_ranks(world=3)
def test_a_key_with_a_group_of_its_own():
    pair = dist.new_group([0, 2])

    def in_step(module, step):
        module.log("all", float(rank()), sync_dist=True, reduce_fx="sum")
        if rank() != 1:
            module.log(f"pair {rank()}", float(rank()), sync_dist=True, sync_dist_group=pair)

    model = build(pl, Logs, in_step=in_step)
    trainer_with().fit(model, steps(2))
    assert model.seen == [{"all": 3} | ({} if rank() == 1 else {"pair 0": 0, "pair 2": 2})] * 2


@on_ranks()
def test_the_mean_of_no_samples_does_not_spoil_the_others():
    def in_step(module, step):
        losses = torch.tensor([1.0, 3.0] if rank() else [])
        module.log("loss", losses.mean(), batch_size=len(losses), sync_dist=True, on_epoch=True)

    trainer = trainer_with()
    trainer.fit(build(pl, Logs, in_step=in_step), steps(2))
    check_logged(trainer.callback_metrics, {"loss_step": 2, "loss_epoch": 2})


@on_ranks()
def test_unequal_reductions_are_refused():
    def in_step(module, step):
        module.log("loss", 1.0, sync_dist=True, reduce_fx=["sum", "max"][rank()])

    message = refusal(
        metricsync.MismatchError, trainer_with().fit, build(pl, Logs, in_step=in_step), steps(1)
    )
    assert "'loss'" in message and "rank 1: a max" in message


@on_ranks()
def test_a_rank_that_does_not_come_is_named():
    def in_step(module, step):
        if rank():
            raise OSError
        metricsync.configure(timeout=0.3)
        module.log("loss", 1.0, sync_dist=True)

    error = OSError if rank() else metricsync.SyncTimeoutError
    message = refusal(error, trainer_with().fit, build(pl, Logs, in_step=in_step), steps(1))
    assert rank() or ("rank 1" in message and "sync_dist=True in a train step" in message)
