import copy
import io
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import Holder, binary, on_ranks, rank, refusal, same, world
from torch import nn
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, MinMetric, SumMetric
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryF1Score,
    BinaryROC,
    MulticlassConfusionMatrix,
)
from torchmetrics.regression import PearsonCorrCoef, R2Score
from torchmetrics.wrappers import ClasswiseWrapper, MetricTracker, MinMaxMetric, Running

import metricsync
from metricsync import MismatchError, Resumable, StateError, VersionError
from metricsync.checkpoint import StagedLoad
from metricsync.matching import negotiation
from metricsync.state import Reduction

SAMPLE = Path(__file__).with_name("checkpoint_format_1.pt")


class Several(nn.Module):
    """One metric for each way in which states fold."""

    def __init__(self):
        super().__init__()
        self.classes = MetricCollection([BinaryAccuracy(), BinaryF1Score(), BinaryAUROC(), BinaryROC()])
        self.pairs = MetricCollection([PearsonCorrCoef(), R2Score()])
        self.values = MetricCollection([MinMetric(), MaxMetric(), MeanMetric()], compute_groups=False)
        self.window = Running(SumMetric(), window=8)
        self.tracker = MetricTracker(SumMetric(), maximize=True)
        self.loose = {"total": SumMetric()}

    def feed(self, *seeds):
        for seed in seeds:
            scores, labels = binary(seed, 10 + seed)
            self.classes.update(scores, labels)
            for half in (slice(5), slice(5, None)):
                self.pairs.update(scores[half], (scores + labels)[half])
            for metric in (self.values, self.window, self.tracker, self.loose["total"]):
                metric.update(scores)
        return self

    def results(self):
        return {name: child.compute() for name, child in [*self.named_children(), *self.loose.items()]}


def several(steps=1):
    metrics = metricsync.wrap(Several())
    metricsync.wrap(metrics.loose["total"])
    for _ in range(steps):
        metrics.tracker.increment()
    return metrics


def one_process(*seeds):
    reference = Several()
    reference.tracker.increment()
    for module in (*reference.modules(), reference.loose["total"]):
        module.distributed_available_fn = lambda: False
    return reference.feed(*seeds).results()


def to_bytes(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def from_bytes(saved):
    return torch.load(io.BytesIO(saved), weights_only=True)


def save(shards):
    metrics = several().feed(*shards[rank()])
    with mock.patch.object(negotiation, "post_in_call_order", wraps=negotiation.post_in_call_order) as spy:
        state = Resumable(metrics).state_dict()
    assert spy.call_count == (world() > 1)
    assert len(set(metricsync.all_gather(state["checksum"]))) == 1
    same(metrics.results(), one_process(*(seed for shard in shards for seed in shard)))
    metrics.feed(50)  # the checkpoint is a copy, and must not see this
    return to_bytes(state)


def resume(saved, seeds):
    state, fresh, used = from_bytes(saved), several(steps=0), several(steps=3).feed(99)
    used.results()
    for metrics in (fresh, used):
        Resumable(metrics).load_state_dict(state)
        assert metrics.tracker.n_steps == 1
        same(metrics.results(), one_process(*seeds))
        same(metrics.feed(10 + rank()).results(), one_process(*seeds, *range(10, 10 + world())))


@pytest.mark.parametrize("shards", [[[0, 1], [2], [3]], [[], [1]], [[0]]], ids=str)
def test_a_checkpoint_resumes_on_any_number_of_ranks(ranks, shards):
    saved = ranks.run(save, shards, world=len(shards))[-1]
    assert b"metricsync" not in saved
    for size in (1, 2, 3):
        ranks.run(resume, saved, [seed for shard in shards for seed in shard], world=size)


def stored_sample_metrics():
    members = {"mean": MeanMetric(), "masks": Holder([], None), "rows": Holder([], "cat")}
    return nn.ModuleDict({**members, "extremes": MinMaxMetric(SumMetric())})


def test_the_stored_sample_of_format_1_loads():
    """Two ranks saved it. Rank r had seen r + 1 and, in `masks`, (r, b"mask")."""
    metrics = stored_sample_metrics()
    Resumable(metrics).load_state_dict(torch.load(SAMPLE, weights_only=True))
    assert metrics["mean"].compute() == 1.5 and metrics["mean"].update_count == 2
    assert metrics["masks"].value == [(0, b"mask"), (1, b"mask")]
    same(metrics["rows"].value, [torch.tensor([1.0]), torch.tensor([2.0])])
    metrics["extremes"].update(-1)
    assert metrics["extremes"].compute() == {"raw": 2, "min": 2, "max": 3}


def distributed_checkpoint(folder, seeds):
    metrics, model = several(steps=not seeds), nn.Linear(1, 1)
    state = {"metrics": Resumable(metrics), "model": model}
    if seeds:
        dcp.load(state, checkpoint_id=folder)
        same(metrics.results(), one_process(*seeds))
    else:
        metrics.feed(*range(rank(), 2 * rank()))
        dcp.save(state, checkpoint_id=folder)


def test_a_distributed_checkpoint_loads_into_fresh_metrics(ranks, tmp_path):
    ranks.run(distributed_checkpoint, tmp_path, [], world=3)
    ranks.run(distributed_checkpoint, tmp_path, [1, 2, 3], world=2)


@on_ranks()
def test_a_running_job_rolls_back():
    metrics = several().feed(rank())
    state = Resumable(metrics).state_dict()
    metrics.feed(5).results()
    if rank():
        metrics.classes.reset()
    Resumable(metrics).load_state_dict(state)
    same(metrics.results(), one_process(0, 1))


@on_ranks(world=3)
def test_groups_are_saved_in_one_order_however_each_rank_lists_its_metrics():
    metricsync.configure(timeout=5)
    pairs = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
    # In the order of the paths, each rank would wait for the next one, all round the circle.
    groups = {f"a{rank()}": pairs[rank()], f"b{rank()}": pairs[rank() - 1]}
    before, after = ({path: SumMetric(process_group=group) for path, group in groups.items()} for _ in "12")
    for metric in before.values():
        metric.update(rank() + 1)
    StagedLoad(Resumable(before).state_dict()).load_into({"": after})
    assert [metric.sum_value for metric in after.values()] == [rank() + 1] * 2


@on_ranks(world=3)
def test_each_metric_is_saved_on_its_own_group():
    groups = [dist.new_group([0, 1]), dist.new_group([2])]

    def build():
        own = MinMaxMetric(SumMetric(process_group=groups[rank() // 2]))
        private = {"private": SumMetric(sync_on_compute=False)} if rank() == 1 else {}
        return metricsync.wrap(nn.ModuleDict({"own": own, "all": SumMetric(), **private}))

    before, after = build(), build()
    for metric in before.values():
        metric.update(rank() + 1)
    with before["all"].sync_context():  # what is saved is still this rank's own share
        state = Resumable(before).state_dict()
    Resumable(after).load_state_dict(state)
    assert (after["own"].compute()["raw"], after["all"].compute()) == (3, 6)
    assert rank() != 1 or after["private"].compute() == 2


@on_ranks()
def test_paths_ignore_ddp():
    def build():
        return metricsync.wrap(nn.ModuleDict({"layer": nn.Linear(1, 1), "total": SumMetric()}))

    before, after = build(), build()
    before["total"].update(2)
    Resumable(after).load_state_dict(Resumable(nn.parallel.DistributedDataParallel(before)).state_dict())
    assert after["total"].compute() == 4


class Merges(Holder):
    def merge_state(self, incoming_state):
        self.value = self.value + incoming_state.value


def largest(stack):
    return stack.amax(0)


class LeastTwo(Reduction):
    """A new kind of state, with no more than the docstring of `Reduction` asks for."""

    name = "least two"

    def combine(self, tensors, updates=None):
        return torch.cat(list(tensors)).sort().values[:2]


@on_ranks()
def test_a_new_kind_of_state_is_synced_sliced_and_folded():
    plain, sliced = metricsync.wrap(Holder(torch.zeros(2), LeastTwo())), Holder(torch.zeros(2), LeastTwo())
    sliced, alone = metricsync.ByKey(sliced), Holder(torch.zeros(2), LeastTwo())
    plain.update(own := torch.tensor([1.0, 5.0]) + rank())
    sliced.update("key", own)
    saved = Resumable(plain).state_dict()
    alone.process_group = dist.new_subgroups(1)[0]
    Resumable(alone).load_state_dict(saved)
    assert plain.compute().tolist() == sliced.compute()["key"].tolist() == alone.value.tolist() == [1, 2]


def custom_states():
    zero = torch.zeros(())
    return {
        "merges": Merges(zero, None),
        "largest": Holder(zero, largest),
        "mean": Holder(zero, "mean"),
        "stacked": Holder(zero, None),
        "median": Holder(zero, lambda stack: stack.median(0).values),
        "short window": Running(SumMetric(), window=2),
    }


def save_custom_states():
    metrics = custom_states()
    for metric in metrics.values():
        metric.update(torch.tensor([1.0, 2.0, 6.0][rank()]))
    return {name: Resumable(metric).state_dict() for name, metric in metrics.items()}


def refuse_unfoldable_states(saved):
    for name in ("stacked", "median"):
        message = refusal(StateError, Resumable(custom_states()[name]).load_state_dict, saved[name])
        assert "fewer ranks" in message and "'value'" in message and "merge_state" in message


def refuse_a_mean_of_uneven_folds(saved):
    mean = metricsync.wrap(custom_states()["mean"])
    Resumable(mean).load_state_dict(saved)
    assert "2 updates" in refusal(MismatchError, mean.compute)


def test_custom_states_fold_or_are_refused_on_every_rank(ranks):
    saved, metrics = ranks.run(save_custom_states, world=3)[0], custom_states()
    ranks.run(refuse_unfoldable_states, saved)
    ranks.run(refuse_a_mean_of_uneven_folds, saved["mean"])
    for name, expected in {"merges": 9, "largest": 6, "mean": 3}.items():
        Resumable(metrics[name]).load_state_dict(saved[name])
        assert metrics[name].compute() == expected
    with pytest.warns(UserWarning, match="newest 2 of 3 batches"):
        Resumable(metrics["short window"]).load_state_dict(saved["short window"])
    assert metrics["short window"].compute() == 8


def round_trip(before, after):
    Resumable(after).load_state_dict(from_bytes(to_bytes(Resumable(before).state_dict())))
    return after


def test_plain_items_keep_their_types():
    items = [None, "text", b"", b"\xff", 2**70, 1j, {1: {2}}, (torch.Size([2]), torch.int8), np.float32(2)]
    before = Holder([], None)
    for item in (*items, np.eye(2), torch.ones((), dtype=torch.bfloat16)):
        before.update(item)
    assert repr(round_trip(before, Holder([], None)).value) == repr(before.value)


def test_a_compute_groups_state_is_stored_once():
    def size(*members):
        metrics = MetricCollection(list(members))
        metrics.update(*binary(0, 10_000))
        return len(to_bytes(Resumable(metrics).state_dict()))

    assert size(BinaryAUROC(), BinaryROC()) < 1.1 * size(BinaryAUROC())


def test_compute_groups_that_were_guessed_before_loading_are_forgotten():
    before, after = [
        MetricCollection({"low": BinaryAccuracy(0.2), "high": BinaryAccuracy(0.8)}) for _ in range(2)
    ]
    before.update(torch.tensor([0.5]), torch.tensor([1]))
    after.update(torch.tensor([0.9]), torch.tensor([1]))  # the two states are equal by chance
    assert round_trip(before, after).compute() == {"low": 1, "high": 0}


def test_a_wrapper_that_shows_its_childs_states():
    def build():
        return ClasswiseWrapper(MulticlassConfusionMatrix(2))

    before = build()
    before.update(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]))
    same(round_trip(before, build()).compute(), before.compute())


def test_a_metric_that_sizes_itself_in_its_first_update():
    segmentation = pytest.importorskip("torchmetrics.segmentation")
    try:
        before, after = (segmentation.MeanIoU(per_class=True) for _ in range(2))
    except TypeError:
        pytest.skip("this torchmetrics needs num_classes")
    masks = torch.eye(3, dtype=torch.long)[None, :, :, None]
    before.update(masks, masks)
    for metric in (round_trip(before, after), before):
        metric.update(masks, 1 - masks)
    same(after.compute(), before.compute())


def damage(state, change):
    state = copy.deepcopy(state)
    change(state)
    return state


def test_a_refused_checkpoint_changes_nothing():
    state = Resumable(several(steps=2).feed(1)).state_dict()
    live = several().feed(2)
    other, fewer, more = several(), several(), several()
    other.window = SumMetric()
    other.window.base_metric = SumMetric()
    del fewer.pairs
    more.extra = MaxMetric()
    for wrong, error, words in (
        (Resumable(other).state_dict(), MismatchError, "'window' was saved with the class SumMetric"),
        (Resumable(fewer).state_dict(), MismatchError, "lacks PearsonCorrCoef 'pairs.PearsonCorrCoef'"),
        (Resumable(more).state_dict(), MismatchError, "holds MaxMetric 'extra'"),
        ({**state, "format_version": 3}, VersionError, "format version 3"),
        ({**state, "format_version": "1"}, StateError, "damaged"),
        ({**state, "metrics": state["metrics"][:-1]}, StateError, "damaged"),
        (damage(state, lambda state: state.pop("checksum")), StateError, "lacks 'checksum'"),
        (damage(state, lambda s: s["metrics"][1]["parts"][0]["states"]["tp"].add_(1)), StateError, "damaged"),
        (nn.Linear(1, 1).state_dict(), StateError, "not a checkpoint of Resumable"),
        (None, StateError, "NoneType"),
    ):
        assert words in refusal(error, Resumable(live).load_state_dict, wrong)
    assert live.tracker.n_steps == 1
    same(live.results(), one_process(2))


def test_other_arguments_are_refused():
    before = MulticlassConfusionMatrix(2)
    before.update(torch.tensor([0]), torch.tensor([0]))
    assert "[3, 3]" in refusal(MismatchError, round_trip, before, MulticlassConfusionMatrix(3))
    windows = Running(SumMetric(), 2), Running(SumMetric(), 3)
    assert "sum_value_2" in refusal(MismatchError, round_trip, *windows)
    assert "got a list" in refusal(TypeError, Resumable, [before])


@on_ranks()
def test_what_cannot_be_saved_is_refused_on_every_rank():
    holder = Holder([], None)
    holder.update(object() if rank() else 1)
    message = refusal(StateError, Resumable({"odd": holder}).state_dict)
    assert "Holder 'odd' cannot be saved: its state 'value' holds a value of type object" in message
    message = refusal(MismatchError, Resumable({"odd": MaxMetric() if rank() else SumMetric()}).state_dict)
    assert "rank 0: SumMetric" in message and "rank 1: MaxMetric" in message


def sums():
    starts = {"from ten": torch.tensor(10), "short": torch.zeros((), dtype=torch.int32)}
    return {name: metricsync.wrap(Holder(start, "sum")) for name, start in starts.items()}


def save_sums(holders):
    metrics = sums()
    if rank() in holders:
        metrics["from ten"].update(1)
        metrics["short"].update(1_500_000_000)
    return Resumable(metrics).state_dict(), metricsync.compute(metrics)


def resume_sums(state, synced):
    Resumable(metrics := sums()).load_state_dict(state)
    same(metricsync.compute(metrics), synced)  # the dtypes too
    metrics["from ten"].update(100)
    assert metrics["from ten"].compute() == synced["from ten"] + 100 * world()


@pytest.mark.parametrize("holders", [[0, 1, 2], [0, 1], [2]], ids=str)
def test_a_folded_sum_counts_its_default_once_and_widens(ranks, holders):
    state, synced = ranks.run(save_sums, holders, world=3)[0]
    assert synced == {"from ten": 10 + len(holders), "short": 1_500_000_000 * len(holders)}
    for size in (1, 2, 3):
        ranks.run(resume_sums, state, synced, world=size)


def save_means():
    metric = metricsync.wrap(Holder(torch.tensor(0.0), "mean"))
    for value in [1.0, 1.0, 0.0] if rank() else [10.0]:
        metric.update(value)
    return Resumable(metric).state_dict()


def test_a_folded_mean_weights_each_rank_by_its_updates(ranks):
    Resumable(metric := Holder(torch.tensor(0.0), "mean")).load_state_dict(ranks.run(save_means)[0])
    assert metric.compute() == (1 * 10 + 3 * 2) / 4


def keyed_metrics(*seeds, **options):
    metrics = {"log": metricsync.Scalars(**options), "sliced": metricsync.ByKey(PearsonCorrCoef(), **options)}
    return feed_keyed(metrics, *seeds)


def feed_keyed(metrics, *seeds):
    for seed in seeds:
        scores, labels = binary(seed, 12)
        metrics["log"].update({"all": scores, f"from {seed}": scores}, reduce="std")
        metrics["sliced"].update([-1, seed] * 6, scores, scores + labels)
    return metrics


def save_keyed():
    return to_bytes(Resumable(keyed_metrics(rank())).state_dict())


def resume_keyed(saved, seeds):
    metrics, later = keyed_metrics(99), range(1, 1 + world())
    Resumable(metrics).load_state_dict(from_bytes(saved))
    same(metricsync.compute(metrics), metricsync.compute(keyed_metrics(*seeds, sync_on_compute=False)))
    feed_keyed(metrics, later[rank()])
    same(
        metricsync.compute(metrics), metricsync.compute(keyed_metrics(*seeds, *later, sync_on_compute=False))
    )
    return to_bytes(Resumable(metrics).state_dict()), [*seeds, *later]


def test_loading_creates_the_keys_on_any_number_of_ranks(ranks):
    saved, seeds = ranks.run(save_keyed, world=2)[0], [0, 1]
    for size in (3, 2, 1):
        saved, seeds = ranks.run(resume_keyed, saved, seeds, world=size)[0]
    other = {"log": metricsync.Scalars(), "sliced": metricsync.ByKey(R2Score())}
    assert "slices of R2Score" in refusal(MismatchError, Resumable(other).load_state_dict, from_bytes(saved))
