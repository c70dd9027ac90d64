"""`async_compute` gives what `compute` would have given at the moment of the call."""

import contextlib
import gc
import logging
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    Holder,
    alone,
    binary,
    feed,
    logged,
    on_ranks,
    ours,
    rank,
    refusal,
    same,
    same_error,
    short_waits,
    world,
)
from torch import nn
from torchmetrics import CatMetric, MaxMetric, Metric, MetricCollection, SumMetric, wrappers
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryF1Score,
    BinaryROC,
    MulticlassRecall,
)
from torchmetrics.image.kid import KernelInceptionDistance

import metricsync
from metricsync import async_compute, background
from metricsync.adapter import bound_of
from metricsync.comm import WorkerThread
from metricsync.testing import collectives_started


@on_ranks(world=3)
def test_each_future_has_the_states_of_its_call_and_waits_for_no_rank():
    metrics, buffer = (
        {"rows": CatMetric(), "sums": MetricCollection([SumMetric(), MaxMetric()])},
        torch.ones(1),
    )
    futures, finished = [], []
    if rank():
        dist.barrier()
    for step in range(9):
        for metric in metrics.values() if rank() != step % 3 else ():
            metric.update(buffer.fill_(10 * step + rank()))
        futures.append(async_compute(metrics, reset=True))
        futures[-1].add_done_callback(lambda _, step=step: finished.append(step))
    if not rank():
        assert not any(future.done() or future.cancel() for future in futures)
        dist.barrier()
    for step, future in enumerate(futures):
        rows = torch.tensor([10.0 * step + owner for owner in range(3) if owner != step % 3])
        same(future.result(), {"rows": rows, "sums": {"SumMetric": rows.sum(), "MaxMetric": rows.max()}})
    assert finished[:8] == list(range(8))


def test_an_item_is_copied_again_only_if_it_has_been_written_to():
    rows = metricsync.wrap(Holder([], "cat"))
    rows.update(buffer := torch.ones(2))
    first, second = (async_compute(rows) for _ in range(2))
    (copied,) = bound_of(rows).item_copies.values()
    async_compute(rows)
    assert [pair is copied for pair in bound_of(rows).item_copies.values()] == [True]
    buffer += 1
    third = async_compute(rows)
    assert [future.result()[0].tolist() for future in (first, second, third)] == [[1, 1], [1, 1], [2, 2]]


class Terms(Metric):
    def __init__(self, make):
        super().__init__()
        self.terms = {"area": make(BinaryAUROC)}

    def update(self, *batch):
        self.terms["area"].update(*batch)

    def compute(self):
        return self.terms["area"].compute()


BUILDS = {
    "shards": lambda make: MetricCollection([make(cls) for cls in (BinaryAUROC, BinaryROC, BinaryF1Score)]),
    "extremes": lambda make: wrappers.MinMaxMetric(make(BinaryAccuracy)),
    "window": lambda make: wrappers.Running(make(BinaryAccuracy), window=9),
    "quotient": lambda make: make(BinaryAccuracy) / make(BinaryF1Score),
    "plain members": Terms,
}


@pytest.mark.parametrize("name", BUILDS)
@on_ranks()
def test_wrappers_and_large_states_never_touch_the_group(name):
    metric, reference = BUILDS[name](lambda cls: cls()), BUILDS[name](alone)
    vars(reference)["compute_with_cache"], before, pairs = False, collectives_started(), []
    for step in range(3):
        feed(metric, reference, [[binary(2 * step + owner, 60_000 - 20_000 * step)] for owner in range(2)])
        pairs.append((async_compute(metric), reference.compute()))
    for future, expected in pairs:
        same(future.result(), expected)
    assert collectives_started() == before
    same(metric.compute(), pairs[-1][1])


@on_ranks(world=3)
def test_subgroups_dst_and_blocking_computes_in_any_order():
    group, total, rows = dist.new_group([0, 2]), ours(SumMetric), ours(CatMetric)
    total.update(1)
    rows.update(torch.full((100_000,), float(rank())))
    calls = [lambda: async_compute(rows, dst=1), total.compute]
    future, value = [call() for call in calls[:: -1 if rank() else 1]][:: -1 if rank() else 1]
    assert value == 3 and (future.result().sum() == 300_000 if rank() == 1 else future.result() is None)
    if rank() != 1:
        assert async_compute(metricsync.wrap(total, group=group)).result() == 2


@on_ranks()
def test_look_alikes_go_by_their_keys():
    totals = {key: ours(SumMetric) for key in [1, 100][:: -1 if rank() else 1]}
    for key, total in totals.items():
        total.update(key)
    assert [async_compute(totals[key]).result() for key in (1, 100)] == [2, 200]
    assert async_compute(totals).result() == {1: 2, 100: 200}


def in_different_orders():
    small, big = metricsync.wrap(SumMetric(), "small"), metricsync.wrap(SumMetric(), "big")
    small.update(1)
    big.update(100)
    futures = [async_compute(metric) for metric in [small, big][:: -1 if rank() else 1]]
    assert async_compute(big).result() == 200
    return "".join(refusal(metricsync.OrderError, future.result) for future in futures)


def test_calls_in_different_orders_get_one_error_and_later_ones_work(ranks):
    same_error(ranks, in_different_orders, words=["'small'", "'big'", "same order"])


@on_ranks()
def test_a_reset_on_one_rank_is_refused_until_all_reset():
    total = ours(SumMetric)
    total(1.0)
    async_compute(total, reset=bool(rank())).result()
    for _ in range(2):
        total(1.0)
        assert "two epochs" in refusal(metricsync.MismatchError, async_compute(total).result)
    total.reset()
    total(1.0)
    assert async_compute(total).result() == 2


@on_ranks()
def test_a_load_between_two_calls_counts_as_it_does_between_blocking_ones():
    """After a load on every rank, an earlier reset on one rank no longer means that epochs are mixed."""
    total = ours(SumMetric)
    total.persistent(True)
    total.update(1)
    assert async_compute(total, reset=bool(rank())).result() == 2
    total.load_state_dict({"sum_value": torch.tensor(10.0)})
    total.update(1)
    assert async_compute(total).result() == 22


class OwnSync(SumMetric):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)


class Computes(SumMetric):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def compute(self):
        return self.function(self.sum_value)


@on_ranks()
def test_a_class_that_runs_collectives_is_refused_by_name():
    own = OwnSync()
    own.update(1)
    assert "OwnSync has its own sync" in refusal(metricsync.StateError, async_compute, own, reset=True)
    assert own.sum_value == 1
    before = collectives_started()
    assert "training" in refusal(metricsync.StateError, async_compute(Computes(metricsync.all_gather)).result)
    if hasattr(dist.distributed_c10d, "has_torch_function"):
        message = refusal(metricsync.StateError, async_compute(Computes(dist.all_reduce)).result)
        assert "Computes calls torch.distributed.all_reduce" in message
    assert collectives_started() == before


def test_the_loops_random_numbers_are_left_alone():
    state = torch.get_rng_state()
    draws = async_compute(Computes(lambda _: torch.randperm(9) + torch.rand(9))).result()
    assert draws.floor().sum() == 36 and torch.get_rng_state().equal(state)


class Features(nn.Linear):
    num_features = 4


@pytest.mark.parametrize("size", [1, 2])
def test_a_class_that_shuffles_draws_as_at_the_call(ranks, size):
    ranks.run(shuffle_in_the_background, world=size)


def shuffle_in_the_background():
    torch.manual_seed(0)
    network, gate = Features(4, 4), threading.Event()
    kid = ours(KernelInceptionDistance, network, subsets=3, subset_size=5)
    torch.manual_seed(rank())
    for is_real in (True, False):
        kid.update(torch.randn(20, 4), real=is_real)
    async_compute(Computes(lambda _: gate.wait(30)))
    future, expected = async_compute(kid), kid.compute()
    gate.set()
    same(future.result(), expected)


class Projected(SumMetric):
    def __init__(self):
        super().__init__()
        self.head, self.activation, self.scale = nn.Linear(1, 1), nn.ReLU(), nn.Parameter(torch.tensor(2.0))
        self.heads = {"spare": [nn.BatchNorm1d(1, affine=False)]}

    def update(self, value):
        super().update(value + 0 * self.head.bias.item())

    def compute(self):
        values = {}
        values.update(total=self.activation(super().compute() * self.scale))
        return values


class UsesItsLayer(Projected):
    def compute(self):
        return self.head(self.sum_value[None])


class InheritsTheUse(UsesItsLayer):
    def compute(self):
        return -super().compute()


class UsesItInAProperty(Projected):
    @property
    def means(self):
        return [self.heads[name][0].running_mean for name in ["spare"]]

    def compute(self):
        return self.means


class HidesItsUse(Projected):
    def compute(self):
        return self.use(self)


@pytest.mark.parametrize("cls", [UsesItsLayer, InheritsTheUse, UsesItInAProperty])
@pytest.mark.parametrize("around", [lambda metric: metric, wrappers.MinMaxMetric, metricsync.ByKey])
def test_a_compute_that_names_its_layer_is_refused_at_the_call(cls, around):
    message = refusal(metricsync.StateError, async_compute, around(cls()))
    assert f"{cls.__name__} uses a network or a layer" in message


@pytest.mark.parametrize(
    "use", [lambda own: own.head.weight, lambda own: own.head.to("cpu"), lambda own: list(own.parameters())]
)
def test_a_hidden_use_of_a_layer_is_refused_through_the_future(use):
    metric = HidesItsUse()
    metric.use = use
    metric.update(1)
    assert "HidesItsUse uses a network" in refusal(metricsync.StateError, async_compute(metric).result)


def test_a_layer_for_updates_is_no_obstacle_and_parameters_are_as_at_the_call():
    metric, gate = Projected(), threading.Event()
    metric.update(3)
    async_compute(Computes(lambda _: gate.wait(30)))
    future = async_compute(metric)
    metric.scale.data += 1
    gate.set()
    assert future.result() == {"total": 6}


@pytest.mark.parametrize("precision", ["bf16-true", "64-true", "bf16-mixed"])
@pytest.mark.filterwarnings("ignore")
def test_a_trainer_that_switches_the_default_dtype_allows_only_computes_that_ignore_it(precision):
    pl, outcomes = pytest.importorskip("lightning.pytorch"), []
    log, accuracy = metricsync.Scalars(), BinaryAccuracy()
    log.update({"loss": torch.tensor([257.0, 2.0])})
    accuracy.update(torch.ones(1), torch.ones(1))

    class Module(pl.LightningModule):
        def validation_step(self, *_):
            outcomes.append(async_compute(log).result()["loss"].item())
            self.on_validation_end()

        def on_validation_end(self):  # between steps, the default dtype is the usual one
            try:
                outcomes.append(async_compute(accuracy).result().item())
            except metricsync.StateError as error:
                outcomes.append("BinaryAccuracy may round" in str(error) and "refused")

    trainer = pl.Trainer(accelerator="cpu", precision=precision, barebones=True)
    trainer.validate(Module(), [torch.ones(1)], verbose=False)
    assert outcomes == [129.5] + [1 if precision == "bf16-mixed" else "refused"] * 2


def test_a_default_dtype_that_changes_while_the_call_is_pending_is_an_error():
    gate, log, accuracy = threading.Event(), metricsync.Scalars(), BinaryAccuracy()
    log.update({"loss": torch.tensor([257.0, 2.0])})
    accuracy.update(torch.ones(1), torch.ones(1))
    async_compute(Computes(lambda _: gate.wait(30)))
    futures = async_compute(accuracy), async_compute(log)
    torch.set_default_dtype(torch.bfloat16)
    try:
        gate.set()
        assert "default dtype" in refusal(metricsync.StateError, futures[0].result)
        assert futures[1].result()["loss"].item() == 129.5
    finally:
        torch.set_default_dtype(torch.float32)


class AddsToItsLastItem(Holder):
    def update(self, item):
        self.value.append(item.clone()) if not self.value else self.value[-1].add_(item)


@torch.inference_mode()
def test_an_item_from_inference_mode_is_copied_again_only_for_a_users_update():
    built_in, own = CatMetric(), AddsToItsLastItem([], "cat")
    futures, copies = [], []
    for _ in range(2):
        for metric in (built_in, own):
            metric.update(torch.ones(1))
        futures.append(async_compute({"built in": built_in, "own": own}))
        copies.append([duplicate for _, duplicate in bound_of(built_in).item_copies.values()])
    assert [len(items) for items in copies] == [1, 2] and copies[0][0] is copies[1][0]
    assert [future.result()["own"][0].item() for future in futures] == [1, 2]


def test_an_error_is_logged_only_if_nobody_reads_it():
    with logged(logging.ERROR) as lines:
        read = async_compute(Computes(lambda _: 1 / 0))
        async_compute(Computes(lambda _: {}["unread"]))
        async_compute(Computes(lambda _: SystemExit)).result()
        refusal(ZeroDivisionError, read.result)
        del read
        gc.collect()
    assert len(lines) == 1 and "KeyError: 'unread'" in lines[0]


def test_a_full_queue_makes_the_call_wait():
    gate, total = threading.Event(), SumMetric()
    total.update(1)
    futures = [async_compute(Computes(lambda _: gate.wait(30)))]
    futures += [async_compute(total) for _ in range(background.MOST_PENDING - 1)]
    threading.Timer(0.2, gate.set).start()
    async_compute(total)
    assert futures[0].done() and futures[-1].result() == 1


def worker_threads():
    return [thread for thread in threading.enumerate() if isinstance(thread, WorkerThread)]


@on_ranks()
def test_pending_work_is_finished_before_the_group_is_destroyed():
    total = ours(SumMetric)
    total.update(1)
    assert total.compute() == 2 and not worker_threads()
    time.sleep(0.3 * rank())
    futures = [async_compute(total) for _ in range(3)]
    dist.destroy_process_group()
    assert [future.result(0) for future in futures] == [2] * 3 and not worker_threads()


@on_ranks()
@short_waits()
def test_a_slow_rank_that_is_destroying_the_group_is_not_taken_for_dead():
    total, group = SumMetric(), dist.new_group()
    total.update(1)
    seconds = 0.3 * rank()
    async_compute(Computes(lambda _: time.sleep(seconds)))
    future = async_compute(metricsync.wrap(total, group=group))
    del group
    dist.destroy_process_group()
    assert future.result(0) == 2


@short_waits()
def lose_a_rank(is_first_call):
    total = ours(SumMetric)
    total.update(1)
    assert is_first_call or async_compute(total).result() == world()
    dist.barrier()
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    futures = [async_compute(total) for _ in range(20)]
    dist.destroy_process_group()
    return [str(future.exception(0)) for future in futures]


@pytest.mark.parametrize("is_first_call", [False, True])
def test_a_killed_rank_is_named_long_before_the_timeout(ranks, is_first_call):
    errors = ranks.attempt(lose_a_rank, is_first_call, deadline=15)[0].value
    assert ["rank 1, which has died" in error for error in errors] == [True] * 20


@pytest.mark.parametrize("ending", [KeyboardInterrupt(), FloatingPointError(), SystemExit(1), SystemExit(0)])
@on_ranks(deadline=20)
@short_waits()
def test_only_a_rank_that_ends_well_waits_for_its_pending_calls(ending):
    total, ends_well = ours(SumMetric), getattr(ending, "code", None) == 0
    total.update(1)
    assert async_compute(total).result() == 2
    if rank() == 0:
        time.sleep(0.6)
        if ends_well:
            assert async_compute(total).result() == 2
        return
    future = async_compute(total)
    with mock.patch.object(background, "_GRACE_SECONDS", 0.2), contextlib.suppress(type(ending)):
        try:
            raise ending
        finally:
            dist.destroy_process_group()
    assert future.result(0) == 2 if ends_well else "The job ended before" in str(future.exception(0))
    for thread in worker_threads():
        thread.join(5)
    assert not worker_threads()


@pytest.mark.parametrize("is_first_call", [False, True])
@on_ranks(world=3, deadline=20)
@short_waits()
def test_ranks_wait_out_one_timeout_for_a_late_rank_and_stay_in_step_with_it(is_first_call):
    total, calls = ours(SumMetric), 2 * background.MOST_PENDING

    def window(step):
        total.update(step)
        return async_compute(total, reset=True)

    assert is_first_call or window(1).result() == 3
    metricsync.configure(timeout=0.5)
    if rank() == 2:
        dist.barrier()
    futures = [window(step) for step in range(calls)]
    assert all("rank 2" in refusal(metricsync.SyncTimeoutError, future.result) for future in futures)
    if rank() < 2:
        dist.barrier()
    metricsync.configure(timeout=20)
    dist.barrier()
    time.sleep(0.1 * rank())
    assert [future.result() for future in map(window, (5, 7))] == [15, 21]


def test_a_callback_may_not_ask_again_or_wait_for_a_later_future():
    gate, total, messages = threading.Event(), SumMetric(), []
    total.update(1)

    def ask_again(_):
        messages.append(refusal(metricsync.StateError, async_compute, total))

    first = async_compute(Computes(lambda _: gate.wait(30)))
    later = [async_compute(total) for _ in range(background.MOST_PENDING - 1)]
    first.add_done_callback(ask_again)
    first.add_done_callback(lambda _: messages.append(refusal(metricsync.StateError, later[0].result)))
    gate.set()
    assert later[-1].result(30) == 1
    first.add_done_callback(ask_again)  # on this thread, as the future is done
    assert "in the training loop" in messages[0] == messages[2] and "a later async_compute" in messages[1]
    assert async_compute(total).result() == 1


@on_ranks()
def test_a_wrapper_that_shows_its_childs_states_can_be_sliced():
    sliced = metricsync.ByKey(wrappers.ClasswiseWrapper(MulticlassRecall(2, average=None), prefix="of "))
    sliced.update("a", torch.tensor([0, rank()]), torch.tensor([0, 1]))
    same(async_compute(sliced).result(), {"a": {"of 0": torch.tensor(1.0), "of 1": torch.tensor(0.5)}})


@on_ranks()
def test_an_extreme_that_the_loop_sets_while_a_call_is_pending_is_kept():
    extremes = metricsync.wrap(wrappers.MinMaxMetric(SumMetric()))
    extremes.update(1)
    async_compute(extremes).result()
    extremes.update(1)
    if rank():
        dist.barrier()  # rank 0's call stays pending until this rank makes its own
    future = async_compute(extremes)
    extremes.max_val = torch.tensor(-1.0)
    if rank() == 0:
        dist.barrier()
    assert future.result()["max"] == 4
    assert rank() or extremes.max_val == -1
