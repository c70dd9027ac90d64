"""`lockstep` on torch's own loaders: what is counted, what is refused, and what is left as it was."""

import collections
import dataclasses
import io
import itertools
import multiprocessing
import os
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from data_helpers import Stream, Wrapper, counted, no_warnings, own_samples, refused, rounded_up
from helpers import group_works, on_ranks, rank, refusal, world
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    get_worker_info,
)
from torchmetrics import SumMetric

import metricsync
from metricsync import ShardSampler, lockstep
from metricsync.comm import channel_for
from metricsync.data import Epoch, count_padding

DATA = list(range(13))
WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}


class OddsFirst(BatchSampler):
    def __iter__(self):
        return iter(BatchSampler(sorted(self.sampler, key=lambda key: -(key % 2)), self.batch_size, False))


@on_ranks(world=3)
def test_every_sample_is_counted_once():
    for size in (0, 1, 2, 12, 13):
        data = torch.arange(size)
        for sampler in (DistributedSampler(data), ShardSampler(data)):
            indices = list(sampler)
            for loader in (
                DataLoader(data, 4, sampler=sampler),
                DataLoader(data, batch_sampler=OddsFirst(sampler, 2, False)),
                DataLoader(data, None, sampler=BatchSampler(sampler, 4, False)),
                DataLoader(data[:, None], None, sampler=sampler),
            ):
                with no_warnings():
                    assert counted(loader) == data.tolist(), (size, sampler, vars(loader))
                assert sum(map(len, loader)) == len(indices) and list(sampler) == indices


@dataclasses.dataclass
class Request:
    index: int


class ByAnyKey:
    def __init__(self, index_of):
        self.index_of = index_of

    def __len__(self):
        return len(DATA)

    def __getitem__(self, key):
        return self.index_of(key)


@on_ranks(world=3)
def test_keys_of_any_type_from_a_sampler_that_can_be_read_only_once():
    for key_of, index_of in (
        (str, int),
        (np.int64, lambda key: key.item()),
        (torch.tensor, lambda key: key.item()),
        (Request, lambda key: key.index),
        (lambda index: index + 2**70, lambda key: key - 2**70),
        (lambda index: (224 + random.random(), 300 + rank(), index), lambda key: key[2]),
    ):
        assert counted(DataLoader(ByAnyKey(index_of), 2, sampler=map(key_of, rounded_up(13)))) == DATA
    to_whole_batches = [(random.random(), index % 13) for index in range(rank(), 18, 3)]
    assert counted(DataLoader(ByAnyKey(lambda key: key[1]), 3, sampler=to_whole_batches)) == DATA
    assert counted(DataLoader(DATA, batch_sampler=torch.tensor(rounded_up(13)).split(4))) == DATA


class Noisy:
    """Its augmentation has a generator of its own, and a sample also says where it was read."""

    def __init__(self, samples):
        self.samples, self.noise = samples, np.random.default_rng()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        where = {"process": os.getpid(), "file": f"/scratch/{rank()}/{index}.png"}
        return {"id": self.samples[index], "noise": self.noise.random(), "flip": random.random(), **where}


@on_ranks(world=3)
def test_samples_tell_one_data_set_from_one_for_each_rank():
    def ids(batch):
        return batch["id"]

    own = Noisy(range(rank(), 12, 3))
    assert counted(DataLoader(own, 2), ids) == DATA[:12]
    assert counted(DataLoader(Noisy(DATA), 2, sampler=DistributedSampler(DATA)), ids) == DATA
    assert "sharded twice" in refused(DataLoader(own, 2, sampler=DistributedSampler(own)))
    assert "Nothing shards the data" in refused(DataLoader(DATA, 2, shuffle=True))
    in_collate = DataLoader(range(4), 2, collate_fn=lambda keys: [4 * rank() + key for key in keys])
    assert counted(in_collate) == DATA[:12]


class Endless:
    def __iter__(self):
        return itertools.cycle(DATA[rank() :: world()])


@on_ranks(world=3)
def test_loaders_that_would_miscount_are_refused_before_the_first_step():
    for loader, words in (
        (DataLoader(DATA, 2, sampler=DistributedSampler(DATA, seed=rank())), "same seed and epoch"),
        (DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 3, 0)), "ranks 0-2: shard 0"),
        (DataLoader(DATA, 2, sampler=Endless()), "Endless does not end"),
        (DataLoader(Stream(DATA), 2), "reads the same batches"),
        (DataLoader(DATA, 2, **WORKER), "Nothing shards the data"),
    ):
        assert words in refused(loader)
    assert "reads the same batches" in refusal(metricsync.MismatchError, counted, DataLoader(Stream(DATA)))
    assert counted(DataLoader(Stream([7, 7, 7, 7, rank()]), 2)) == [0, 1, 2] + [7] * 12


@on_ranks(world=4)
def test_tensor_parallel_ranks_treat_their_shard_alike():
    for shards in (1, 2):
        data, shard = DATA[: 1 + 12 * (shards > 1)], rank() % shards
        loader = DataLoader(data, 2, sampler=DistributedSampler(data, shards, shard))
        every = metricsync.all_gather(own_samples(lockstep(loader)))
        assert sorted(itertools.chain(*every[:shards])) == data and every == every[:shards] * (4 // shards)


class CountsEpochs(DistributedSampler):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


@on_ranks()
def test_an_epoch_advances_samplers_and_random_states_as_a_plain_loop_does():
    def two_epochs(read, **options):
        torch.manual_seed(rank()), random.seed(0), np.random.seed(0)
        own = Subset(Noisy(range(20)), range(rank(), 20, 2))
        loader = DataLoader(own, 4, sampler=RandomSampler(own), **options)
        batches = [batch["id"].tolist() for _ in range(2) for batch in read(loader)]
        return batches, torch.rand(1), random.random(), np.random.rand()

    for options in ({}, {**WORKER, "persistent_workers": True}):
        ours = two_epochs(lambda loader: (batch for batch, _ in lockstep(loader)), **options)
        assert ours == two_epochs(iter, **options)
    loader = DataLoader(DATA, 2, sampler=CountsEpochs(DATA))
    batch_sampler = loader.batch_sampler
    assert all(loader.batch_sampler is batch_sampler for _ in lockstep(loader)) and loader.sampler.epoch == 1
    assert counted(Wrapper(loader), abs) == DATA and loader.sampler.epoch == 2


class NeedsAWorker(list):
    def __getitem__(self, index):
        return self.opened[index]


def open_in_worker(_):
    dataset = get_worker_info().dataset
    dataset.opened = list(dataset)


def in_columns(samples):
    return {"tokens": torch.tensor(samples).expand(5, -1), "worker": os.getpid()}


@on_ranks()
def test_workers_persist_and_epochs_reshuffle_and_rows_may_lie_along_any_dimension():
    sampler, workers, orders = DistributedSampler(DATA), set(), []
    options = {"collate_fn": in_columns, "worker_init_fn": open_in_worker, **WORKER}
    loader = DataLoader(NeedsAWorker(DATA), 5, sampler=sampler, persistent_workers=True, **options)

    def rows(batch):
        workers.add(batch["worker"])
        return batch["tokens"][0].tolist()

    for epoch in range(2):
        sampler.set_epoch(epoch)
        orders.append([row for batch in loader for row in rows(batch)])
        assert len(orders[-1]) == 7 and own_samples(lockstep(loader), rows) == orders[-1][: 7 - rank()]
    assert len(workers) == 1 and os.getpid() not in workers and orders[0] != orders[1]
    assert counted(DataLoader(NeedsAWorker(range(rank(), 8, 2)), 2, **options), rows) == DATA[:8]


@on_ranks()
def test_workers_end_with_their_loop_or_their_loader():
    before = multiprocessing.active_children()
    for persistent in (False, True):
        options = {"sampler": DistributedSampler(DATA), "persistent_workers": persistent, **WORKER}
        own_samples(lockstep(DataLoader(DATA, 1, **options)), stop=1)
        assert multiprocessing.active_children() == before


class OnAThread(DataLoader):
    def __iter__(self):
        batches = []
        thread = threading.Thread(target=lambda: batches.extend(DataLoader.__iter__(self)))
        thread.start(), thread.join()
        return iter(batches)


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsItsIterator(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
        self.endless = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.endless, len(self))


class StartsEarly(Wrapper):
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __iter__(self):
        return self.batches


@on_ranks(world=3)
def test_a_wrapper_is_exact_if_it_has_not_started_its_loader_and_is_otherwise_refused_if_that_pads():
    def loader(sampler=DistributedSampler, cls=DataLoader):
        return cls(DATA, 2, sampler=sampler(DATA))

    def generator(*loaders):
        for one in loaders:
            yield from one

    assert counted(Wrapper(Wrapper(loader()))) == counted(loader(cls=OnAThread)) == DATA
    assert counted(generator(loader(), loader())) == sorted(DATA * 2)
    assert counted(DataLoader(Stream(loader()), None)) == DATA
    assert "reads a loader that pads" in refused(DataLoader(Stream(DistributedSampler(DATA))))
    assert "Nothing shards" in refused(Wrapper(DataLoader(DATA, 2)))
    assert counted(itertools.islice(DataLoader(DATA, 2), rank(), None, 3)) == DATA
    for start in (
        lambda sampler: iter(loader(sampler)),
        lambda sampler: map(abs, (-batch for batch in loader(sampler))),
        lambda sampler: StartsEarly(loader(sampler)),
        lambda sampler: loader(sampler, KeepsItsIterator),
        lambda sampler: generator(BatchSampler(sampler(DATA), 2, False)),
    ):
        assert "reads a loader that pads" in refused(start(DistributedSampler))
        assert counted(start(ShardSampler)) == DATA


@on_ranks()
def test_a_progress_bar_is_seen_through_and_moves():
    auto = pytest.importorskip("tqdm.auto")
    text = io.StringIO()
    assert counted(auto.tqdm(DataLoader(DATA, 2, sampler=DistributedSampler(DATA)), file=text)) == DATA
    assert f"{4 - rank()}/4" in text.getvalue()


class NoLength(list):
    def __len__(self):
        raise ValueError("the length is not known")


@on_ranks(world=3)
def test_streams_and_lists_of_any_length():
    own = [range(0), range(3), range(3, 12)][rank()]
    batches = [torch.tensor([sample]) for sample in own]
    for loader in (
        DataLoader(Stream(own), 2),
        iter(batches),
        batches,
        NoLength(batches),
        batches if rank() else iter(batches),
        DataLoader(own, 2) if rank() else [],
        DataLoader(DATA, batch_sampler=NoLength([sample] for sample in own)),
    ):
        with no_warnings():
            assert counted(loader) == DATA[:12]
    assert len(lockstep(batches)) == 9
    assert "no length" in refusal(TypeError, len, lockstep(NoLength(batches)))


class WrongLength(list):
    def __len__(self):
        return 3


@on_ranks()
def test_a_wrong_length_loses_nothing():
    own = WrongLength(torch.arange(7).split(1)[:1] if rank() else torch.arange(7).split(1)[1:])
    assert counted(own) == counted(DataLoader(DATA, batch_sampler=own)) == DATA[:7]


@on_ranks(world=3)
def test_a_subgroup():
    group = dist.new_group([1, 2])
    if rank():
        assert (
            counted(DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 2, rank() - 1)), group=group) == DATA
        )
        assert counted(Wrapper(DataLoader(DATA, sampler=ShardSampler(DATA, group=group))), abs, group) == DATA


@on_ranks()
def test_known_lengths_need_no_exchange_for_each_step():
    def exchanges(loader):
        before = channel_for(None).roll_call.commits
        list(lockstep(loader))
        return channel_for(None).roll_call.commits - before

    assert exchanges(DataLoader(range(3 + rank()))) == exchanges(DataLoader(range(30 + rank())))
    assert exchanges(range(3 + rank())) == exchanges(range(30 + rank())) < 30 < exchanges(iter(range(30)))


@on_ranks(world=3)
def test_a_padded_batch_is_whole_and_follows_a_short_version_of_itself():
    for size, batch_size, limit, sizes in (
        (16, 3, None, [3, 2, 3]),
        (13, 3, None, [2, 3, 2]),  # the first occurrences are left out, or a step would have one row
        (13, 3, 2, [2, 3, 2]),
        (13, 3, 1, [3]),  # the repeats are never reached
        (13, 4, None, [4, 1]),
        (13, 3, 0, []),
    ):
        loader = DataLoader(range(size), batch_size, sampler=DistributedSampler(range(size)))
        epoch = Epoch(loader, limit=limit, whole_batches=True)
        steps, plain = list(epoch), [batch.tolist() for batch in loader][:limit]
        assert [len(step.batch) for step in steps] == sizes and epoch.length == len(sizes)
        assert [step.batch.tolist() for step in steps if not step.is_short] == plain
        counted = metricsync.all_gather([int(row) for step in steps if step.real for row in step.batch])
        seen = {row for own in metricsync.all_gather(plain) for batch in own for row in batch}
        assert sorted(row for own in counted for row in own) == sorted(seen)
        assert count_padding(loader, limit=limit) == 2 * (len(sizes) > 1)
    assert count_padding(DataLoader(DATA)) == count_padding(DataLoader(Stream(DATA))) == 0


@dataclasses.dataclass
class Nested:
    inputs: dict
    lock: object = dataclasses.field(default_factory=threading.Lock)


@on_ranks()
def test_a_filler_is_whole_whatever_a_step_did_to_its_batch():
    def batch():
        return Nested({"view": torch.ones(1000)[:2] * torch.ones(1, requires_grad=True), "labels": [[1]]})

    loader = [
        {"nested": batch(), "row": torch.ones(9)[:2], "lock": threading.Lock()} for _ in range(1 + 2 * rank())
    ]
    reals = []
    for given, real in lockstep(loader):
        inputs = given.pop("nested").inputs
        assert inputs["labels"][0].pop() == 1 and inputs.pop("view").detach().mul_(2).tolist() == [2, 2]
        assert real or given["row"].untyped_storage().nbytes() == 8
        reals.append(real)
    assert reals == [True, bool(rank()), bool(rank())]


Pair = collections.namedtuple("Pair", "inputs count")


@on_ranks()
def test_a_batch_that_cannot_travel_is_made_locally_or_refused():
    for sampler in (ShardSampler([7]), DistributedSampler([7])):
        loader = DataLoader([7], sampler=sampler, collate_fn=lambda samples: Pair(samples, 1))
        assert list(lockstep(loader)) == [(Pair([7], 1), rank() == 0)]
    message = refusal(metricsync.StateError, list, lockstep([] if rank() else [object()]))
    assert "empty on rank 1" in message and "type object" in message


class Damaged(list):
    def __getitem__(self, index):
        return next(iter(Stream([super().__getitem__(index)])))


@pytest.mark.parametrize("kind", [Stream, Damaged, "sampler"])
@on_ranks()
def test_one_ranks_error_reaches_all(kind):
    for position in (0, 2, 4):
        own = [None if rank() == 1 and index == position else index + 5 * rank() for index in range(5)]
        loader = DataLoader(DATA, sampler=Stream(own)) if kind == "sampler" else DataLoader(kind(own))
        if kind is Damaged:
            loader = DataLoader(kind(own + [0] * rank()), sampler=range(5))
        with (
            pytest.raises(OSError if rank() else metricsync.SyncError) as caught,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            for _ in lockstep(loader):
                group_works()
        assert "a damaged file" in str(caught.value) and (rank() or "rank 1" in str(caught.value))
        # With known lengths the error waits for the last step.
        assert bool(warned) == (kind is Damaged and rank() == 1 and position == 2)
    group_works()


@pytest.mark.parametrize("how", ["blocking", "on another group", "in the background"])
@on_ranks()
def test_a_failure_before_a_break_is_raised_by_the_next_sync(how):
    total = metricsync.wrap(SumMetric(), group=dist.new_group() if how == "on another group" else None)
    own = Damaged([1, 1, None if rank() else 1, 1, 1, 1] + [1] * rank())
    with warnings.catch_warnings(record=True):
        for batch, real in itertools.islice(lockstep(DataLoader(own, sampler=range(6))), 4):
            total.update(batch * real)
    if how == "in the background":
        assert "a damaged file" in str(metricsync.async_compute(total).exception())
    message = refusal(metricsync.StateError, total.compute)
    assert "failed on rank 1" in message and "a damaged file" in message
    total.reset()
    total.update(1)
    assert total.compute() == 2


@on_ranks()
def test_a_rank_that_leaves_the_loop_is_named():
    steps = iter(lockstep(iter(range(3))))
    next(steps)
    message = refusal(metricsync.OrderError, metricsync.all_gather if rank() else lambda _: next(steps), 1)
    assert "lockstep" in message


@on_ranks()
def test_drop_last_gets_a_warning_if_it_drops_a_sample():
    batching_stream = Stream(range(rank(), 9, 2))
    batching_stream.drop_last = True
    for loader, size in (
        (DataLoader(DATA, 2, sampler=DistributedSampler(DATA), drop_last=True), 12),
        (DataLoader(DATA, 2, sampler=DistributedSampler(DATA, drop_last=True)), 12),
        (DataLoader(Stream(range(rank(), 9, 2)), 2, drop_last=True), 8),
        (DataLoader(batching_stream), 9),
    ):
        with pytest.warns(UserWarning, match="drops samples on ranks 0-1"):
            assert len(set(counted(loader))) == size
    with no_warnings():
        assert counted(DataLoader(DATA, 7, sampler=DistributedSampler(DATA), drop_last=True)) == DATA


def test_with_no_group_the_batches_pass_through():
    batches = [object(), object()]
    assert list(lockstep(batches)) == [(batch, True) for batch in batches] and len(lockstep(batches)) == 2
    assert "got a int" in refusal(TypeError, lockstep, 3)
    assert "already" in refusal(TypeError, lockstep, lockstep(batches))
