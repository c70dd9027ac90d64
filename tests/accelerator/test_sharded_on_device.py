"""Sharded computes on the stand-in accelerator."""

from functools import partial
from unittest import mock

import pytest
import torch
from helpers import binary, on_ranks, ours, rank, same, warned
from sharded_helpers import box_precision, fed, in_shards, seeded
from standin_backend import join
from standin_device import map_tensors, needs_support, runtime
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import KendallRankCorrCoef, SpearmanCorrCoef, retrieval
from torchmetrics import classification as classify

import metricsync
from metricsync.sharded import break_even_bytes, corrected_compute, eligibility, why_not_shardable

pytestmark = needs_support


class ShapesFromData(TorchDispatchMode):
    """Counts the operators that wait for a real accelerator, because their output's shape depends on data."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.dynamic_output_shape in op.tags and not args[0].is_cpu:
            by_number = op is torch.ops.aten.index.Tensor and all(one.dtype is torch.long for one in args[1])
            self.count += not by_number
        return op(*args, **(kwargs or {}))


def moved(value, device):
    return map_tensors(lambda tensor: tensor.to(device), value)


def waits_in_compute(device, group, builders, make_batch):
    """Also asserts one process's values, on the device."""
    shards = [[make_batch(seeded(owner))] for owner in range(2)]
    expected = [type(one).compute(one) for one in fed(builders, shards)[1]]
    metrics, _ = fed([lambda build=build, **options: build(**options).to(device) for build in builders], [])
    source = fed(builders[:1], shards)[0][0].metric_state
    states = moved(source, device)
    for metric in metrics:
        vars(metric).update(states)
        why_not_shardable(metric)
    runtime.copies.clear()
    with ShapesFromData() as shapes:
        values = [one.replay() for one in in_shards(*metrics, group=group)]
    waits = shapes.count + runtime.copies.total()
    map_tensors(lambda tensor: same(tensor.device.index, device.index), values)
    same(moved(values, "cpu"), expected, rtol=0, atol=1e-5)
    return waits


@pytest.mark.parametrize("form", ["Multiclass", "Multilabel"])
@on_ranks()
def test_the_host_waits_no_more_often_for_more_classes(form):
    def waits(count):
        def make_batch(rng):
            labels = torch.arange(40 * count).view(40, count) % 7 % 3 - 1
            target = torch.arange(40) % count if form == "Multiclass" else labels
            return torch.randint(30, (40, count), generator=rng) / 30, target

        kinds = {"AUROC": (), "ROC": (), "RecallAtFixedPrecision": (0.2,), "EER": ()}
        builders = [
            partial(getattr(classify, form + kind), count, *limit, ignore_index=-1)
            for kind, limit in kinds.items()
            if hasattr(classify, form + kind)
        ]
        return waits_in_compute(*where, builders, make_batch)

    where = join()
    assert waits(8) == waits(13)  # whole classes
    assert waits(2) == waits(4)  # classes that are cut into ranges


@on_ranks()
def test_the_other_algorithms_give_one_process_s_values():
    def labelled(rng):
        return binary(rng.initial_seed(), 40)

    where = join()
    waits_in_compute(*where, [classify.BinaryCalibrationError], labelled)
    waits_in_compute(*where, [KendallRankCorrCoef], lambda rng: torch.randint(9, (2, 30), generator=rng))
    waits_in_compute(*where, [retrieval.RetrievalAUROC], lambda rng: (*labelled(rng), torch.arange(40) % 5))


@on_ranks()
def test_a_device_is_asked_whether_it_float64_by_device():
    device, _ = join()
    ones, x = torch.ones, torch.arange(3000.0)

    def ones_but_no_doubles(*args, **options):
        if options.get("dtype") is torch.float64:
            raise TypeError("This device has no float64.")
        return ones(*args, **options)

    with warned():
        metric = SpearmanCorrCoef().to(device)
    metric.update(x.to(device), -x.to(device))
    assert why_not_shardable(metric) is None
    with (
        mock.patch.dict(eligibility._float64_by_device),
        mock.patch.object(torch, "ones", ones_but_no_doubles),
    ):
        del eligibility._float64_by_device[metric.preds[0].device]
        assert why_not_shardable(metric) == "the standin device lacks float64"
        value = corrected_compute(metric)()
    assert value.device == metric.preds[0].device and value.item() == -1


def one_box(seed):
    image = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([seed])}
    return [image | {"scores": torch.ones(1), "boxes": image["boxes"] + seed}], [image]


@pytest.mark.parametrize(
    ("shard_above", "limit", "has_all_to_all"), [(None, 2**28, False), (None, 0, True), (0, 2**28, True)]
)
@on_ranks()
def test_few_rows_are_shuffled_without_an_all_to_all_unless_the_user_asks(shard_above, limit, has_all_to_all):
    device, group = join()
    metricsync.configure(shard_above=shard_above)
    with (
        box_precision() as build,
        mock.patch("metricsync.comm.collectives._ACCELERATOR_ALL_TO_ALL_BYTES", limit),
    ):
        metric, reference = metricsync.wrap(build(process_group=group)).to(device), build()
        metric.update(*moved(one_box(rank()), device))
        for seed in range(2):
            reference.update(*one_box(seed))
        with mock.patch.object(eligibility, "compute_whole", side_effect=AssertionError("it was gathered")):
            value = metric.compute()
        same(value["map"].cpu(), type(reference).compute(reference)["map"].squeeze())
    assert ("all_to_all" in group.started) == has_all_to_all


@on_ranks()
def test_states_that_an_accelerator_sorts_are_sharded_later_than_those_on_the_host():
    device, group = join()
    for cls in (classify.BinaryAUROC, retrieval.RetrievalMAP, SpearmanCorrCoef, KendallRankCorrCoef):
        with warned():
            assert break_even_bytes(cls().to(device)) >= 2**28
            assert break_even_bytes(cls(compute_on_cpu=True).to(device)) == break_even_bytes(cls()) < 2**23

    metric, reference = (
        ours(classify.BinaryROC, process_group=group, compute_on_cpu=True),
        classify.BinaryROC(),
    )
    metric.to(device).update(*moved(binary(rank(), 300_000), device))
    for seed in range(2):
        reference.update(*binary(seed, 300_000))
    with mock.patch.object(eligibility, "compute_whole", side_effect=AssertionError("it was gathered")):
        same(metric.compute(), type(reference).compute(reference))
    assert set(group.started) == {"all_gather"}


class NoSortsOfBools(TorchDispatchMode):
    """As on CUDA before torch 2.6."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not (op.overloadpacket.__name__ in ("sort", "argsort") and args[0].dtype is torch.bool)
        return op(*args, **(kwargs or {}))


@on_ranks()
def test_kendall_sorts_no_bools():
    device, _ = join()
    metric, x = KendallRankCorrCoef().to(device), torch.arange(20.0).to(device)
    metric.update(x, -x)
    assert why_not_shardable(metric) is None
    with NoSortsOfBools():
        assert corrected_compute(metric)().item() == -1


@on_ranks()
def test_a_curve_of_many_classes_takes_few_bytes_for_each_score():
    device, _ = join()
    scores, classes = torch.rand(4000, 64, generator=seeded(0)).half(), torch.arange(4000) % 64
    metric = classify.MulticlassAUROC(64).to(device)
    metric.update(scores.to(device), classes.to(device))
    runtime.reset_peak_memory_stats(device)
    before = runtime.allocated
    eligibility.compute_whole(metric)
    assert runtime.peak - before < 7 * scores.numel()
