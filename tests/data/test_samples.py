"""Reading samples to compare the ranks' data sets leaves each data set as it was."""

import functools
import itertools
import random

import numpy as np
import torch
from data_helpers import own_samples, refused
from helpers import on_ranks, rank
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, Subset, random_split

from metricsync import ShardSampler, lockstep

MODULE_GENERATOR = random.Random()


class Draws(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return 1000 * index + int(1000 * self.draw())


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {"generators": [torch.Generator().manual_seed(1)]}

    def forward(self):
        return torch.rand((), generator=self.options["generators"][0])


class MakesItsGenerator:
    def __init__(self):
        self.is_seeded, self.seeds = False, [3]

    def __call__(self):
        if not self.is_seeded:
            self.generator, self.is_seeded = np.random.default_rng(self.seeds), True
        return self.generator.random()


class SeedsEachCall:
    calls = 0

    def __call__(self):
        self.calls += 1
        return random.Random(self.calls).random()


class OnItsClass:
    __slots__ = ()
    generator = random.Random()

    def __call__(self):
        return self.generator.random() * MODULE_GENERATOR.random()


class FromAnIterator:
    def __init__(self):
        self.numbers = itertools.cycle([0.1, 0.2, 0.3, 0.4, 0.5])

    def __call__(self):
        return next(self.numbers)


def in_a_closure():
    generator = np.random.Generator(np.random.Philox(0))
    return lambda: generator.random()


DRAWS = (
    lambda: np.random.default_rng(0).random,
    lambda: np.random.RandomState(0).rand,
    lambda: random.Random(0).random,
    lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
    lambda: lambda: random.random() * np.random.rand() * torch.rand(()),
    Jitter,
    MakesItsGenerator,
    SeedsEachCall,
    OnItsClass,
    FromAnIterator,
    in_a_closure,
)


def seed_shared_generators():
    for seed in (
        torch.manual_seed,
        np.random.seed,
        random.seed,
        MODULE_GENERATOR.seed,
        OnItsClass.generator.seed,
    ):
        seed(5)


@on_ranks()
def test_generators_of_every_kind_give_what_they_give_in_a_plain_loop():
    def loader(make_draw):
        seed_shared_generators()
        data, noise = Subset(ConcatDataset([Draws(make_draw())]), range(8)), random.Random(0)
        return DataLoader(
            data,
            2,
            sampler=ShardSampler(data),
            collate_fn=lambda rows: [row + noise.randrange(9) for row in rows],
        )

    for number, make_draw in enumerate(DRAWS):
        expected = [row for batch in loader(make_draw) for row in batch]
        assert own_samples(lockstep(loader(make_draw))) == expected, number


@on_ranks()
def test_making_a_filler_for_an_empty_shard_draws_nothing():
    generator = random.Random(0)
    list(lockstep(DataLoader(Draws(generator.random), sampler=[] if rank() else [0])))
    assert (generator.getstate() == random.Random(0).getstate()) == (rank() == 1)


class ScalesOnFirstUse(Dataset):
    def __init__(self):
        self.rows, self.is_scaled = np.arange(8), False

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if not self.is_scaled:
            self.rows *= 10
            self.is_scaled = True
        return self.rows[index]


@on_ranks()
def test_work_that_a_data_set_does_once_is_not_done_again():
    data = ScalesOnFirstUse()
    assert own_samples(lockstep(DataLoader(data, sampler=range(rank(), 8, 2)))) == list(
        range(10 * rank(), 80, 20)
    )


@on_ranks()
def test_a_split_that_differs_by_rank_is_refused_though_the_data_set_has_a_generator():
    class WithNoise(Draws):
        def __getitem__(self, index):
            return index, self.draw()

    data = WithNoise(np.random.default_rng(rank()).random)
    part = random_split(data, [4, 4], torch.Generator().manual_seed(rank()))[0]
    assert "same seed" in refused(DataLoader(part, sampler=DistributedSampler(part)))
    assert (
        len(own_samples(lockstep(DataLoader(data, sampler=DistributedSampler(data))), lambda batch: batch[0]))
        == 4
    )
