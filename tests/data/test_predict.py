import collections
import dataclasses
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from data_helpers import Stream, Wrapper, rounded_up
from helpers import exactly, group_works, on_ranks, ours, rank, refusal, world
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchmetrics import SumMetric

from metricsync import MismatchError, ShardSampler, StateError, SyncError, predict

DATA = torch.arange(13)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Output:
    scores: torch.Tensor
    parts: dict
    loss: None = None


def model(batch):
    lists = {
        "text": [f"row {row}" for row in batch],
        "boxes": [{"xy": torch.ones(row % 3, 2)} for row in batch],
    }
    arrays = Pair(batch.numpy()[:, None], (batch > 3, [row.expand(row % 3) for row in batch]))
    return Output(batch[:, None] * torch.ones(2, requires_grad=True), {**lists, "arrays": arrays})


def check(found, ids):
    expected = model(ids)
    assert type(found) is Output and type(found.parts["arrays"]) is Pair and found.loss is None
    assert found.parts.pop("text") == expected.parts.pop("text") and not found.scores.requires_grad
    exactly((found.scores, found.parts), (expected.scores.detach(), expected.parts))


def sharded(data, batch_size=2, **options):
    return DataLoader(data, batch_size, sampler=DistributedSampler(data, shuffle=False), **options)


@on_ranks(world=3)
def test_the_result_is_that_of_one_process_on_one_batch():
    def collective_model(batch):
        assert not torch.is_grad_enabled()
        dist.all_reduce(torch.ones(1))
        return model(batch)

    for data in (DATA[:1], DATA):
        unseeded = random.SystemRandom().sample(rounded_up(12), 4) + [12] * (rank() == 1)
        for sampler in (DistributedSampler(data), ShardSampler(data, shuffle=True), unseeded)[
            : len(data) + 1
        ]:
            check(predict(collective_model, DataLoader(data, 2, sampler=sampler)), data)
    found = predict(model, sharded(DATA[:2]), dst=2)  # which has no sample of its own
    check(found, DATA[:2]) if rank() == 2 else exactly(found, None)
    assert predict(model, sharded(DATA[:0])) == []


def test_one_process_puts_a_shuffled_loader_in_order():
    check(predict(model, DataLoader(DATA, 4, shuffle=True)), DATA)
    assert "the function, then the loader" in refusal(TypeError, predict, [DATA], model)
    assert "give a number" in refusal(TypeError, predict, model, [DATA], pad_value="0")
    assert "the only rank" in refusal(ValueError, predict, model, [DATA], dst=1)


class ByPair(list):
    def __getitem__(self, key):
        return key[1]


@on_ranks(world=4)
def test_the_order_under_every_kind_of_sharding():
    keys, own = list(DistributedSampler(DATA)), DATA[:12].chunk(4)[rank()]
    named = {f"sample {index}": index for index in range(13)}
    for loader, expected in (
        (DataLoader(own, 2, sampler=RandomSampler(own)), DATA[:12]),
        (DataLoader(Stream(DATA.tensor_split([0, 1, 9])[rank()]), 2), DATA),
        (DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 2, rank() // 2)), DATA),
        (DataLoader(DATA, 2, sampler=[*range(rank(), 9, 4)] * 2), DATA[:9].repeat_interleave(2)),
        (DataLoader(named, 2, sampler=[f"sample {key}" for key in keys]), DATA),
        (DataLoader(ByPair(DATA), 2, sampler=[(random.random(), key) for key in keys]), DATA),
        (DataLoader(DATA.split(3), None, sampler=DistributedSampler(range(5))), DATA),
        (Wrapper(sharded(DATA)), DATA),
    ):
        exactly(predict(abs, loader), expected)


@on_ranks()
def test_loaders_whose_order_cannot_be_known_are_refused():
    class Halves(Wrapper):
        def __iter__(self):
            return (half for batch in self.loader for half in (batch, batch))

    assert "cannot tell which samples" in refusal(MismatchError, predict, abs, iter(sharded(DATA[:12])))
    assert "more batches" in refusal(MismatchError, predict, abs, Halves(sharded(DATA[:12])))
    if torch.__version__ >= "2.6":
        loader = sharded(DATA, num_workers=1, in_order=False)
        assert "in_order=False" in refusal(MismatchError, predict, abs, loader)


@on_ranks()
def test_rows_of_unequal_width():
    for width in (lambda batch: 1 + int(batch[0]) // 4, lambda batch: 1 + 3 * rank()):

        def generate(batch, width=width):
            tokens = batch[:, None].expand(-1, width(batch))
            return tokens, tokens.numpy()

        message = refusal(SyncError, predict, generate, sharded(DATA))
        assert "pad_value" in message and "output[0]" in message
        expected = torch.full((13, 4), -100)
        for shard in range(world()):
            for batch in DATA[shard::2].split(2):
                expected[batch, : 1 + 3 * shard if width(DATA[4:]) != 2 else width(batch)] = batch[:, None]
        exactly(predict(generate, sharded(DATA), pad_value=-100), (expected, expected.numpy()))
        assert "cannot hold pad_value" in refusal(SyncError, predict, generate, sharded(DATA), pad_value=0.5)


@on_ranks()
def test_a_fault_on_one_rank_is_raised_at_once_on_all_and_names_the_place():
    for bad, words in (
        (lambda batch: {"boxes": batch[:1]}, "output['boxes'] has 1 rows, but the batch has 2 samples"),
        (lambda batch: {"boxes": batch.sum()}, "output['boxes'] is a scalar"),
        (lambda batch: {"boxes": batch, "more": batch}, "output['more'] is a tensor, and was missing"),
        (lambda batch: None, "no rows"),
        (lambda batch: 1 / 0, "ZeroDivisionError"),
    ):
        calls = []

        def function(batch, bad=bad, calls=calls):
            calls.append(batch)
            return bad(batch) if 5 in batch else {"boxes": batch}

        message = refusal(StateError, predict, function, sharded(DATA))
        assert "rank 1 in step 1 (samples 5, 7)" in message and words in message and len(calls) == 2
    assert "type object" in refusal(
        StateError, predict, lambda batch: [object() for _ in batch], sharded(DATA)
    )
    message = refusal(MismatchError, predict, lambda batch: {rank(): batch}, sharded(DATA))
    assert "output[0]" in message and "rank 1: missing" in message
    assert "output[1] has 1 rows" in refusal(StateError, predict, lambda batch: (batch, batch[:1]), [DATA])
    group_works()


@on_ranks()
def test_each_batchs_output_is_copied_and_let_go():
    buffer, outputs = torch.zeros(2, dtype=torch.long), []

    def function(batch):
        assert all(output() is None for output in outputs)
        view = buffer[: len(batch)].copy_(batch)
        outputs.append(weakref.ref(view))
        return view, view.numpy(), tuple(map(str, batch.tolist())), np.array([f"{row}" for row in batch])

    tensor, array, strings, more = predict(function, sharded(DATA))
    assert tensor.tolist() == array.tolist() == DATA.tolist() and strings == more == list(map(str, range(13)))


@on_ranks()
def test_a_metric_that_the_function_updates_leaves_out_the_fillers():
    total = ours(SumMetric)
    predict(lambda batch: total.update(batch) or batch, sharded(DATA + 1, batch_size=1))
    assert total.compute() == 91


def test_a_transformers_output_comes_back_as_one():
    outputs = pytest.importorskip("transformers.modeling_outputs")

    def function(batch):
        return outputs.SequenceClassifierOutput(logits=batch[:, None], hidden_states=(batch, -batch))

    found = predict(function, DataLoader(DATA, 4, shuffle=True))
    assert type(found) is outputs.SequenceClassifierOutput and found.loss is None
    exactly((found.logits, found["hidden_states"]), (DATA[:, None], (DATA, -DATA)))
