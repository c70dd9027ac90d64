"""A cached value on some ranks only gives the right number or a refusal, and never a stale one."""

import pytest
import torch
import torch.distributed as dist
from helpers import Holder, exactly, on_ranks, ours, rank, refusal, same_error, warned
from torchmetrics import MaxMetric, MetricCollection, SumMetric
from torchmetrics.wrappers import BootStrapper

import metricsync
from metricsync import MismatchError

STEPS = ([1, 2], [2], [], [0], [1], [])


@pytest.mark.parametrize("container", ["alone", "collection", "swapped"])
@on_ranks(world=3)
def test_readings_in_a_loop_count_the_ranks_that_have_news(container):
    metricsync.configure(timeout=5)
    metrics = metricsync.wrap(MetricCollection({"a": SumMetric(), "b": SumMetric()}, compute_groups=False))
    keys = "ba" if container == "swapped" and rank() else "ab"
    expected = 0
    for fed in [[0, 1, 2], [], []] if container == "swapped" else STEPS:
        if rank() in fed:
            metrics.update(1)
        expected += len(fed)
        found = metrics.compute() if container == "collection" else {k: metrics[k].compute() for k in keys}
        assert found == {"a": expected, "b": expected}
        if rank() == 0:  # from another line, as plot() would
            assert metrics["a"].compute() == expected


class OwnSync(SumMetric):
    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)


@on_ranks(world=3)
def test_a_class_with_its_own_sync_follows_the_same_rule():
    metricsync.configure(timeout=5)
    total, expected = ours(OwnSync), 0
    for fed in STEPS:
        if rank() in fed:
            total.update(1)
        expected += len(fed)
        assert total.compute() == expected
        assert rank() or total.compute() == expected


class OwnGather(SumMetric):
    def _sync_dist(self, dist_sync_fn=None, process_group=None):
        self.sum_value = sum(dist_sync_fn(self.sum_value, group=process_group))


def read_stale_then_sync(cls):
    metricsync.configure(timeout=5)
    total = ours(cls)
    total.update(1)
    total.compute()

    def step(has_news):
        if has_news:
            total.update(1)
        return total.compute()

    # Rank 0 answers the first call from its cache, so its second would pair with rank 1's first.
    return refusal(MismatchError, lambda: [step(has_news) for has_news in (rank(), True)])


@pytest.mark.parametrize("cls", [SumMetric, OwnSync, OwnGather])
def test_a_stale_answer_is_found_out_whoever_does_the_syncing(ranks, cls):
    same_error(ranks, read_stale_then_sync, cls, words=["rank 0 answered from the cache"])


class Counting(Holder):
    computes = 0

    def compute(self):
        self.computes += 1
        return self.value


@on_ranks()
def test_the_cached_value_is_kept_if_no_rank_has_news():
    metric = ours(Counting, torch.tensor(0), "sum")
    metric.update(1)
    values = [metric.compute() for _ in range(3)]
    assert values[0] is values[2] and metric.computes == 1


@on_ranks()
def test_a_member_that_is_cached_on_one_rank_joins_a_call_from_a_new_place():
    metricsync.configure(timeout=5)
    metrics = metricsync.wrap(
        MetricCollection({"sum": SumMetric(), "max": MaxMetric()}, compute_groups=False)
    )
    metrics.update(1)
    metrics.compute()
    metrics["max"].update(2)
    if rank():
        metrics["sum"].update(5)
    assert metrics.compute() == {"sum": 7, "max": 2}


@on_ranks()
def test_bootstrap_copies_that_drew_no_sample_on_one_rank():
    spread = metricsync.wrap(BootStrapper(SumMetric(), num_bootstraps=8, raw=True))
    stock = BootStrapper(SumMetric(), num_bootstraps=8)
    for step in range(4):
        for bootstrap in (spread, stock):
            torch.manual_seed(2 * step + rank())
            bootstrap.update(torch.ones(1))
        expected = torch.stack([copy.sum_value for copy in stock.metrics])
        dist.all_reduce(expected)
        exactly([copy.sum_value for copy in spread.metrics], [copy.sum_value for copy in stock.metrics])
        exactly(spread.compute()["raw"], expected)


def cached_on_rank_zero_alone(how):
    total = ours(SumMetric)

    def step():
        total.update(1)
        if how == "dst":
            metricsync.compute(total, dst=0)
        else:
            with metricsync.synced(total):
                assert rank() or total.compute()
        assert total.compute() == 2

    return refusal(MismatchError, lambda: [step() for _ in range(2)])


@pytest.mark.parametrize("how", ["dst", "synced"])
def test_a_call_that_one_rank_answered_from_its_cache_pairs_with_no_later_one(ranks, how):
    words = ["SumMetric", "rank 0 answered from the cache", "rank 1 came to sync", "compute_with_cache=False"]
    same_error(ranks, cached_on_rank_zero_alone, how, words=words)


@on_ranks()
def test_a_loop_of_one_statement_joins_at_every_step():
    metricsync.configure(timeout=5)
    total, seen = ours(SumMetric), []

    def step(number):
        return total.update(1) if rank() or number % 2 == 0 else None

    for number in range(40):  # long enough for the interpreter to specialise the call
        seen.append((step(number), total.compute().item())[1])
    assert seen == [number + 2 + number // 2 for number in range(40)]


def through_frames(metric, depth=8):
    return through_frames(metric, depth - 1) if depth else metric.compute()


@on_ranks()
def test_rank_zero_reads_again_through_shared_frames_on_one_line_and_in_another_cell():
    metricsync.configure(timeout=5)
    total = ours(SumMetric)
    cells = [compile("value = total.compute()", f"<cell {number}>", "exec") for number in range(2)]
    for step in range(1, 4):
        total.update(1)
        assert through_frames(total) == 2 * step
        assert rank() or through_frames(total) == 2 * step
    for step in range(4, 7):
        total.update(1)
        assert total.compute() == 2 * step and (rank() or total.compute() == 2 * step)
    total.update(1)
    for cell in cells[: 1 if rank() else 2]:
        exec(cell, names := {"total": total, "__name__": "__main__"})
        assert names["value"] == 14
    dist.barrier()


def test_a_stale_answer_is_found_out_whatever_launched_each_rank(ranks):
    same_error(ranks, launch_in_two_ways, words=["rank 0 answered from the cache"])


def launch_in_two_ways():
    if rank():
        return (lambda: read_stale_then_sync(SumMetric))()
    return read_stale_then_sync(SumMetric)


@pytest.mark.parametrize("cls", [SumMetric, OwnSync])
@on_ranks()
def test_a_value_that_was_cached_among_other_ranks_is_not_the_answer(cls):
    metricsync.configure(timeout=5)
    own_group, available = dist.new_subgroups(1)[0], []
    total = metricsync.wrap(cls(distributed_available_fn=lambda: bool(available)))
    total.update(1)
    assert total.compute() == 1  # as before init_process_group
    available.append(True)
    assert total.compute() == 2
    assert metricsync.wrap(total, group=own_group).compute() == 1
    assert metricsync.wrap(total, group=dist.group.WORLD).compute() == 2
    assert rank() or total.clone().compute() == 2


@on_ranks()
def test_a_loop_over_metrics_is_no_reread():
    metricsync.configure(timeout=5)
    metrics, values = [ours(SumMetric)], []
    for step in range(2):
        if step <= rank():
            metrics[0].update(1)
        for metric in metrics:
            values.append(metric.compute().item())
    assert values == [2, 3]


class Guarded(SumMetric):
    def compute(self):
        return super().compute()[None] if self.update_called else torch.tensor([-1.0])


@pytest.mark.parametrize("how", ["compute", "collection", "sync"])
@on_ranks()
def test_an_idle_rank_is_not_told_that_nothing_was_updated(how):
    metric = ours(Guarded)
    whole = metricsync.wrap(MetricCollection({"total": metric}))
    if rank() == 1:
        metric.update(5)
    with warned() as texts:
        if how == "sync":
            with metric.sync_context():
                assert metric.update_called
        else:
            assert (whole.compute()["total"] if how == "collection" else metric.compute()) == 5
            assert metric.compute() == 5  # from the cache
    assert texts == [] and metric.update_count == rank()
    metric.reset()
    with warned() as texts:
        assert metric.compute() == -1
    assert rank() or "before the ``update``" in texts[0]
