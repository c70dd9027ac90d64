"""Unusual data, the sharing of shuffles, and failures, on real ranks."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    Holder,
    alone,
    binary,
    exactly,
    group_works,
    on_ranks,
    rank,
    refusal,
    same,
    same_error,
    world,
)
from sharded_helpers import check, deal, fed, in_shards, observe, seeded
from torchmetrics import KendallRankCorrCoef, Metric, SpearmanCorrCoef, retrieval
from torchmetrics import classification as classify
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

import metricsync
from metricsync.comm import channel_for, communication_count
from metricsync.sharded import Algorithm, Computed, Peers, arrays, corrected_compute

CURVES = [BinaryAUROC, BinaryAveragePrecision]


@contextlib.contextmanager
def rows_received(method="all_to_all"):
    """How many rows each call of that method brings to this rank."""
    counts, original = [], getattr(Peers, method)

    def counting(self, *args):
        received = yield from original(self, *args)
        counts.extend([len(received[0])] if self.world > 1 else [])
        return received

    with mock.patch.object(Peers, method, counting):
        yield counts


def correlation_of_opposites(metric):
    """Stock is no reference: rounding in torchmetrics 1.4 gives constant scores a correlation of 0.19."""
    return torch.tensor(-1.0 if torch.cat(metric.preds).std() else 0.0)


@on_ranks(world=3)
def test_no_rank_receives_much_more_than_its_share_of_lopsided_data():
    preds, target = binary(0, 9000)
    mostly_tied = preds.masked_fill(binary(1, 9000)[0] < 0.9, 0.5)
    cases = [
        (preds.sort().values, [3000, 3000, 3000], 3600),
        (preds, [0, 9000, 0], 3600),
        (torch.full((9000,), 0.5), [3000, 3000, 3000], 0),
        (mostly_tied, [3000, 3000, 3000], 1000),
    ]
    for scores, sizes, most in cases:
        with rows_received() as counts:
            check(CURVES, deal(seeded(0), (scores, target.sort().values), sizes))
            opposites = deal(seeded(0), (scores, 1 - scores), sizes)
            check([SpearmanCorrCoef], opposites, compute_reference=correlation_of_opposites)
        assert counts[0] <= most and counts[1] <= 2 * most, counts


@on_ranks(world=3)
def test_metrics_share_a_shuffle_only_if_they_share_states_on_every_rank_with_data():
    shards = [[binary(0, 30)], [], [binary(2, 40)]]
    metrics, references = fed(CURVES, shards)
    with rows_received() as counts:
        in_shards(*metrics)
    assert len(counts) == 1

    extra = binary(3, 20)
    for metric in (references[1], metrics[1]) if rank() == 2 else (references[1],):
        metric.preds, metric.target = [*metric.preds, extra[0]], [*metric.target, extra[1]]
    with rows_received() as counts:
        values = [outcome.replay() for outcome in in_shards(*metrics)]
    assert len(counts) == 2
    same(values, [reference.compute() for reference in references])


@on_ranks(world=3)
def test_many_computes_take_no_more_rounds_than_one():
    channel_for(
        None
    ).transport.can_probe = False  # gloo would count the probe for a slow rank as a collective

    def communications(count, with_nan=False):
        pairs = [
            fed([BinaryAUROC], [[binary(3 * n + owner, 30)] for owner in range(3)]) for n in range(count)
        ]
        if with_nan and rank() == 1:
            pairs[0][0][0].preds = [torch.full((30,), torch.nan)]
        before = communication_count()
        results = in_shards(*(metrics[0] for metrics, _ in pairs))
        used = communication_count() - before
        same([one.replay() for one in results[1:]], [references[0].compute() for _, references in pairs[1:]])
        return used

    assert communications(12) == communications(1) < communications(12, with_nan=True)


@on_ranks(world=3)
def test_every_reading_of_a_curve_shares_one_shuffle_and_only_dst_receives_the_curve():
    builders = [BinaryAUROC, classify.BinaryROC, partial(classify.BinaryRecallAtFixedPrecision, 0.6)]
    metrics, references = fed(builders, [[binary(owner, 50)] for owner in range(3)])
    with rows_received() as shuffled, rows_received("collect") as collected:
        results = in_shards(*metrics, dst=1)
    assert len(shuffled) == 1 and collected == [150 if rank() == 1 else 0]
    if rank() == 1:
        same([one.replay() for one in results], [reference.compute() for reference in references])


@pytest.mark.skipif(not hasattr(classify, "BinaryEER"), reason="this release lacks the class")
@on_ranks(world=3)
def test_a_long_curve_is_read_without_being_gathered():
    preds, target = binary(0, 60_000)
    builders = [
        classify.BinaryEER,
        partial(classify.BinaryLogAUC, (0.05, 0.5)),
        partial(classify.BinarySensitivityAtSpecificity, 0.8),
    ]
    with rows_received("collect") as collected:
        check(builders, deal(seeded(0), (preds, target), [45_000, 0, 15_000]))
    assert not collected


@pytest.mark.parametrize(("rows", "is_sharded"), [(200_000, False), (300_000, True)])
@on_ranks(world=2)
def test_by_default_a_curve_is_sharded_only_above_its_break_even(rows, is_sharded):
    metricsync.configure(shard_above=None)
    metric = metricsync.wrap(classify.BinaryROC())
    metric.update(*binary(rank(), rows))
    with rows_received() as shuffles:
        metric.compute()
    assert bool(shuffles) == is_sharded


@on_ranks(world=2)
def test_an_area_adds_up_over_several_blocks_of_tied_positives():
    preds, target = binary(0, 3000)
    with mock.patch.object(arrays, "_BLOCK_ELEMENTS", 16):
        check(CURVES, deal(seeded(0), (preds.round(decimals=2), target), [2000, 1000]))


@on_ranks(world=3)
def test_kendall_is_scipy_s_where_stock_overflows():
    from scipy.stats import kendalltau

    x, noise = torch.randint(7, (2, 90_000), generator=seeded(0)).float()
    y = noise + (x == 6) * (torch.arange(len(x)) % 30 == 0)
    metrics, references = fed(
        [partial(KendallRankCorrCoef, t_test=True)], deal(seeded(0), (x, y), [80_000, 0, 10_000])
    )
    expected = tuple(torch.tensor(list(kendalltau(x, y))).float())
    same(in_shards(*metrics)[0].replay(), expected)
    same(corrected_compute(references[0])(), expected)


def mean_length(peers, shared):
    lengths = yield from peers.all_gather(shared.metrics[0].length)
    return [Computed(lambda: sum(lengths) / peers.world)]


class OurOwn(Holder):
    sharded_algorithm = Algorithm({"OurOwn": ()}, mean_length, break_even_bytes=0, item_bytes=lambda one: 1)
    compute, update = Metric.forward, Metric.reset  # the library's own code, as it would be in the package


@on_ranks(world=3)
def test_a_class_may_bring_its_own_algorithm():
    metrics = [alone(OurOwn, [], None) for _ in range(2)]
    metrics[0].length, metrics[1].length = rank(), 10 * rank()
    assert [one.replay() for one in in_shards(*metrics)] == [1, 10]


@on_ranks(world=3)
def test_a_compute_changes_nothing_that_the_whole_process_shares():
    preds, target = binary(0, 60)
    with_nan, _ = fed([BinaryAUROC], [[(preds.masked_fill(preds > 0.9, torch.nan), target)]] * 3)
    queries = partial(retrieval.RetrievalMAP, aggregation=lambda values, dim: values.sum())
    metrics = with_nan + fed([queries], [[(preds + n, target, torch.arange(60) % 4)] for n in range(3)])[0]
    state = torch.get_rng_state()
    in_shards(*metrics)  # this admits the classes
    with mock.patch.object(warnings, "catch_warnings", side_effect=AssertionError):
        assert all(one.replay() > 0 for one in in_shards(*metrics))
    exactly(torch.get_rng_state(), state)


@on_ranks(world=3)
def test_dtypes_may_differ_by_rank_and_chunks_may_be_tiny():
    metricsync.configure(chunk_bytes=200 + rank())
    kinds = (torch.float16, torch.bool), (torch.float64, torch.int64), (torch.bfloat16, torch.uint8)
    shards = [[tuple(map(torch.Tensor.to, binary(seed, 200), kind))] for seed, kind in enumerate(kinds)]
    with torch.inference_mode():
        check(CURVES, shards)
    metricsync.configure(chunk_bytes=None)


@on_ranks(world=3)
def test_batches_may_be_empty_or_scalars():
    nothing, pairs = (torch.empty(0), torch.empty(0)), torch.rand(2, 9, 1, generator=seeded(0))
    check([SpearmanCorrCoef], [[nothing], [pairs], []])
    check([SpearmanCorrCoef], [[nothing], list(pairs.transpose(0, 1)), []])
    check(
        [partial(BinaryAUROC, ignore_index=-1)],
        [[(torch.ones(2), -torch.ones(2).long())], [binary(0, 9)], []],
    )


@on_ranks(world=3)
def test_a_subgroup_computes_on_its_own_data():
    group = dist.new_group([1, 2])
    metrics, references = fed([BinaryAUROC], [[], [binary(1, 30)], [binary(2, 40)]])
    if rank():
        same(in_shards(*metrics, group=group)[0].replay(), references[0].compute())


@on_ranks(world=3)
def test_data_that_only_stock_can_be_sure_of_is_gathered():
    preds, target = binary(0, 60)
    three = partial(deal, seeded(0), sizes=[20, 0, 40])
    check(CURVES, three((preds.masked_fill(preds > 0.9, torch.nan), target)), gathered=True)
    check([partial(BinaryAveragePrecision, validate_args=False)], three((preds, 2 * target)), gathered=True)
    check([partial(BinaryAUROC, ignore_index=-1)], three((preds, target * 0 - 1)), gathered=True)
    one_ignored = preds.view(-1, 1).repeat(1, 2), torch.stack([target, target * 0 - 1], 1)
    check([partial(classify.MultilabelAUROC, 2, ignore_index=-1)], three(one_ignored), gathered=True)
    with_nan = preds.masked_fill(preds > 0.9, torch.nan)
    check([KendallRankCorrCoef], three((with_nan, preds.flip(0))), gathered=True)
    check([classify.BinaryCalibrationError], three((preds.half(), target)), gathered=True)
    tied = (preds * 3).round(), target, torch.arange(60) % 2
    check([partial(retrieval.RetrievalMAP, top_k=5)], three(tied), gathered=True)


@pytest.mark.parametrize("queries", [2, 24])  # long ones, which are scored one by one, and short ones
@on_ranks(world=3)
def test_tied_documents_keep_one_process_s_order(queries):
    rng, rows = seeded(0), 2**15
    preds = torch.randint(40, (rows,), generator=rng) / 40
    preds[::5000] = torch.nan
    columns = preds, torch.randint(2, (rows,), generator=rng), torch.randint(queries, (rows,), generator=rng)
    kinds = "AUROC", "MAP", "MRR", "NormalizedDCG", "Precision", "FallOut"
    each_value = {"top_k": 7, "aggregation": lambda values, dim: values}
    builders = [partial(getattr(retrieval, f"Retrieval{kind}"), **each_value) for kind in kinds]
    check(builders, deal(rng, columns, [rows - 9000, 0, 9000]))


@on_ranks(world=3)
def test_unusual_targets_go_to_the_metric_s_own_code():
    preds, ids = binary(0, 60)[0], torch.arange(60) % 6
    sizes, fractions = [10, 20, 30], (binary(1, 60)[0] * 4).round() / 4
    check(
        [retrieval.RetrievalMAP, retrieval.RetrievalFallOut], deal(seeded(0), (preds, fractions, ids), sizes)
    )
    graded = deal(seeded(0), (preds, fractions * 4 - 2, ids), sizes)
    _, error = check([retrieval.RetrievalNormalizedDCG, retrieval.RetrievalMRR], graded)
    assert error == (ValueError, "`target` must contain `binary` values")


@on_ranks(world=3)
def test_spearman_is_scipy_s_on_tied_data_and_on_nan():
    from scipy.stats import spearmanr

    x = torch.randint(2, (150_000, 2), generator=seeded(0)).float()
    y = x + torch.randint(3, x.shape, generator=seeded(1))
    y[7, 1] = torch.nan
    metrics, references = fed([partial(SpearmanCorrCoef, 2)], deal(seeded(0), (x, y), [50_000, 0, 100_000]))
    expected = torch.tensor([spearmanr(x[:, 0], y[:, 0])[0], torch.nan], dtype=torch.float32)
    same(in_shards(*metrics)[0].replay(), expected)
    same(corrected_compute(references[0])(), expected)


@on_ranks(world=2)
def test_each_replay_warns():
    metrics, references = fed([BinaryAUROC], [[(torch.rand(3), torch.ones(3).long())], []])
    (outcome,) = in_shards(*metrics)
    for _ in range(2):
        value, warned = observe(outcome.replay)
        assert warned == observe(lambda: BinaryAUROC.compute(references[0]))[1] and (warned or rank())
        exactly(value, torch.tensor(0.0))


def differing_shapes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metric = alone(SpearmanCorrCoef)
    metric.update(*torch.rand((2, 5, 1) if rank() else (2, 4)))
    return refusal(metricsync.MismatchError, in_shards, metric)


def test_shapes_that_differ_are_refused_on_every_rank(ranks):
    words = ["SpearmanCorrCoef", "'preds'", "rank 0: shape (4,)", "rank 1: shape (5, 1)"]
    same_error(ranks, differing_shapes, words=words)


@pytest.mark.parametrize("step", ["by_column", "join", "run_bounds", "unsort"])
@on_ranks(world=3)
def test_one_rank_s_lack_of_memory_is_raised_on_all(step):
    preds, target = binary(0, 300)
    metrics, references = fed([SpearmanCorrCoef], deal(seeded(0), (preds, preds + target), [100] * world()))
    in_shards(*metrics)
    with (
        mock.patch.object(arrays, step, side_effect=MemoryError("full"))
        if rank() == 1
        else contextlib.nullcontext()
    ):
        message = refusal(metricsync.SyncError, in_shards, *metrics)
    assert "rank 1" in message and "MemoryError" in message, message
    group_works()
    same(in_shards(*metrics)[0].replay(), references[0].compute())
