import collections
import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import group_works, on_ranks, rank, refusal, world
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import metricsync
from metricsync import ShardSampler, lockstep
from metricsync.matching import negotiation


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield


def counted(steps, rows=lambda batch: batch, group=None):
    """The samples in all ranks' real batches. Each step needs every rank, as under FSDP."""
    seen, taken = [], 0
    for batch, real in steps:
        assert len(rows(batch))
        taken += 1
        assert metricsync.all_gather(taken, group) == [taken] * dist.get_world_size(group)
        seen += rows(batch).tolist() if real else []
    with contextlib.suppress(TypeError):
        assert len(steps) == taken
    return sorted(sample for own in metricsync.all_gather(seen, group) for sample in own)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        for sample in self.samples:
            if sample is None:
                raise OSError("a damaged file")
            yield sample


class OddsFirst(BatchSampler):
    def __iter__(self):
        return iter(
            BatchSampler(sorted(self.sampler, key=lambda index: -(index % 2)), self.batch_size, False)
        )


def columns(samples):
    return {"tokens": torch.tensor(samples).expand(5, -1)}


@on_ranks(world=3)
def test_every_sample_is_counted_once():
    for size in (0, 1, 2, 12, 13, 14):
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
                    assert counted(lockstep(loader)) == data.tolist(), (size, sampler, vars(loader))
                assert sum(map(len, loader)) == len(indices) and list(sampler) == indices


def with_process_id(samples):
    return {**columns(samples), "worker": os.getpid()}


@on_ranks(world=3)
def test_workers_persist_and_epochs_reshuffle_and_rows_may_lie_along_any_dimension():
    data = list(range(14))
    sampler = DistributedSampler(data)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(data, 5, sampler=sampler, collate_fn=with_process_id, **options)
    workers, firsts = set(), []

    def rows(batch):
        workers.add(batch["worker"])
        return batch["tokens"][0]

    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert counted(lockstep(loader), rows) == data
        firsts += [rows(batch).tolist() for batch, _ in lockstep(loader)]
    assert len(workers) == 1 and os.getpid() not in workers and firsts[0] != firsts[1]


@on_ranks(world=3)
def test_streams_and_lists_of_any_length():
    own = [range(0), range(3), range(3, 12)][rank()]
    batches = [torch.tensor([sample]) for sample in own]
    for loader in (DataLoader(Stream(own), 2), iter(batches), batches, batches if rank() else iter(batches)):
        with no_warnings():
            assert counted(lockstep(loader)) == list(range(12))
    assert len(lockstep(batches)) == 9
    assert "no length" in refusal(TypeError, len, lockstep(iter(batches)))


class WrongLength(list):
    def __len__(self):
        return 3


@on_ranks()
def test_a_wrong_length_loses_nothing():
    own = WrongLength(torch.arange(7).split(1)[:1] if rank() else torch.arange(7).split(1)[1:])
    assert counted(iter(lockstep(own))) == list(range(7))


@on_ranks(world=3)
def test_a_subgroup():
    group = dist.new_group([1, 2])
    if rank():
        data = torch.arange(5)
        loader = DataLoader(data, 2, sampler=ShardSampler(data, group=group))
        assert counted(lockstep(loader, group), group=group) == data.tolist()


@on_ranks()
def test_known_lengths_need_no_exchange_for_each_step():
    def exchanges(loader):
        with mock.patch.object(
            negotiation, "post_in_call_order", wraps=negotiation.post_in_call_order
        ) as spy:
            list(lockstep(loader))
        return spy.call_count

    assert exchanges(range(3 + rank())) == exchanges(range(30 + rank())) == 4
    assert exchanges(iter(range(30))) > 30


@on_ranks()
def test_a_filler_is_whole_whatever_a_step_did_to_its_batch():
    loader = [{"inputs": torch.ones(2), "labels": torch.ones(2)} for _ in range(1 + 2 * rank())]
    reals = []
    for batch, real in lockstep(loader):
        assert batch.pop("labels").tolist() == [1, 1] and batch["inputs"].mul_(2).tolist() == [2, 2]
        reals.append(real)
    assert reals == [True, bool(rank()), bool(rank())]


Pair = collections.namedtuple("Pair", "inputs count")


@on_ranks()
def test_a_batch_that_cannot_travel_is_made_locally_or_refused():
    loader = DataLoader([7], sampler=ShardSampler([7]), collate_fn=lambda samples: Pair(samples, 1))
    assert list(lockstep(loader)) == [(Pair([7], 1), rank() == 0)]
    message = refusal(metricsync.StateError, list, lockstep([] if rank() else [object()]))
    assert "empty on rank 1" in message and "type object" in message


class Damaged(list):
    def __getitem__(self, index):
        return next(iter(Stream([super().__getitem__(index)])))


@pytest.mark.parametrize("kind", [Stream, Damaged])
@on_ranks()
def test_one_ranks_error_reaches_all(kind):
    for position in (0, 2, 4):
        samples = [None if rank() == 1 and index == position else index for index in range(5)]
        with (
            pytest.raises(OSError if rank() else metricsync.SyncError) as caught,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            counted(lockstep(DataLoader(kind(samples))))
        assert "a damaged file" in str(caught.value) and (rank() or "rank 1" in str(caught.value))
        # With known lengths the error waits for the last step, which a loop that breaks never reaches.
        assert bool(warned) == (kind is Damaged and rank() == 1 and position == 2)
    group_works()


@on_ranks()
def test_a_rank_that_leaves_the_loop_is_named():
    steps = iter(lockstep(iter(range(3))))
    next(steps)
    message = refusal(metricsync.OrderError, metricsync.all_gather if rank() else lambda _: next(steps), 1)
    assert "lockstep" in message


class Repeats(DistributedSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__()))


@on_ranks()
def test_loaders_that_miscount_get_a_warning():
    data = torch.arange(9)
    for loader, words in (
        (DataLoader(data, 2, sampler=DistributedSampler(data), drop_last=True), "drops samples on rank 0,"),
        (DataLoader(data, 2, sampler=DistributedSampler(data, drop_last=True)), "drop_last=False"),
        (DataLoader(Stream(range(rank(), 9, 2)), 2, drop_last=True), "drop_last=False"),
        (DataLoader(data, 2, sampler=Repeats(data)), "padding of Repeats.* 10 samples from a data set of 9"),
        (DataLoader(data, batch_sampler=[[rank()], [2, 3, 4, 5]]), "padding of list"),
        (DataLoader(data, 2, sampler=DistributedSampler(data, seed=rank())), "split the data differently"),
        (DataLoader(data, 2), "starts with the same batch"),
    ):
        with pytest.warns(UserWarning, match=words):
            list(lockstep(loader))
    with no_warnings():
        whole = DataLoader(data[:8], 2, sampler=DistributedSampler(data[:8]), drop_last=True)
        assert counted(lockstep(whole)) == list(range(8))
        assert counted(lockstep(DataLoader(data, 2, sampler=range(rank(), 9, 2)))) == list(range(9))


def test_with_no_group_the_batches_pass_through():
    batches = [object(), object()]
    assert list(lockstep(batches)) == [(batch, True) for batch in batches] and len(lockstep(batches)) == 2
    assert "got a int" in refusal(TypeError, lockstep, 3)
    assert "already" in refusal(TypeError, lockstep, lockstep(batches))


@contextlib.contextmanager
def accelerator_here():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    place = {"RANK": rank(), "LOCAL_RANK": rank(), "WORLD_SIZE": world(), "LOCAL_WORLD_SIZE": world()}
    os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
    try:
        yield Accelerator(cpu=True)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def prepared_loaders():
    from accelerate import DataLoaderConfiguration

    with accelerator_here() as accelerator, no_warnings():
        for options in (
            {},
            {"even_batches": False},
            {"split_batches": True},
            {"dispatch_batches": True},
            {"dispatch_batches": True, "split_batches": True},
            {"dispatch_batches": False},
            {"dispatch_batches": False, "split_batches": True},
        ):
            accelerator.dataloader_config = DataLoaderConfiguration(**options)
            for size in (1, 9, 13):
                data = list(range(size))
                for loader in (DataLoader(data, 3, shuffle=True), DataLoader(Stream(data), 3)):
                    assert counted(lockstep(accelerator.prepare(loader))) == data, (options, size, loader)

        accelerator.dataloader_config = DataLoaderConfiguration()
        for sampler in (ShardSampler(data), DistributedSampler(data)):
            assert counted(lockstep(accelerator.prepare(DataLoader(data, 2, sampler=sampler)))) == data
        twice = accelerator.prepare(DataLoader(data, 2, sampler=ShardSampler(data, 2, 0)))
        assert "sharded twice, by its ShardSampler" in refusal(ValueError, lockstep, twice)
        rest = accelerator.skip_first_batches(accelerator.prepare(DataLoader(data, 2)), 1)
        assert counted(lockstep(rest)) == data[6:]
        with pytest.warns(UserWarning, match="drops samples"):
            list(lockstep(accelerator.prepare(DataLoader(data[:8], 2, drop_last=True))))

        on_device = accelerator.prepare(DataLoader(data[:2], 2))
        on_device.device = torch.device("meta")
        assert [batch.is_meta for batch, _ in lockstep(on_device)] == [True]

        broken = lockstep(accelerator.prepare(DataLoader(Stream([*range(7), None]))))
        assert "a damaged file" in refusal(metricsync.SyncError if rank() else OSError, counted, broken)


def test_loaders_that_accelerate_prepared(ranks):
    pytest.importorskip("accelerate")
    ranks.run(prepared_loaders, world=3)
