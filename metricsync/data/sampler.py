"""A sampler for evaluation, which neither pads nor drops."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from metricsync.comm import Group, rank_and_size


# Lightning and Fabric shard any other kind of sampler a second time.
class ShardSampler(DistributedSampler[int]):
    """Gives each rank one contiguous shard, so that every sample is seen exactly once.

    Shards differ in length by one at most, and joining them in rank order restores the data set's order.

    Args:
        num_replicas, rank: By default those of `group`, looked up on use, so the sampler may be built before
            the process group.
        shuffle, seed: As in `DistributedSampler`, but off by default.
        group: A process group or a DeviceMesh.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        *,
        group: Group = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"ShardSampler needs a data set with a length, and {type(dataset).__name__} has none."
            )
        if (num_replicas is None) != (rank is None) or not 0 <= (rank or 0) < (
            1 if num_replicas is None else num_replicas
        ):
            raise ValueError(
                f"num_replicas={num_replicas}, rank={rank}: give neither, or 0 <= rank < num_replicas."
            )
        self.dataset, self.shuffle, self.seed, self.epoch, self.drop_last = dataset, shuffle, seed, 0, False  # type: ignore[assignment]
        self._given = None if num_replicas is None or rank is None else (rank, num_replicas)
        self._group = group

    def _position(self) -> tuple[int, int]:
        return self._given or rank_and_size(self._group)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._position()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._position()[1]

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self._shard())

    def _shard(self) -> range:
        rank, world = self._position()
        length, spare = divmod(self.total_size, world)
        start = rank * length + min(rank, spare)
        return range(start, start + length + (rank < spare))

    def __iter__(self) -> Iterator[int]:
        shard = self._shard()
        if not self.shuffle:
            return iter(shard)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self.total_size, generator=generator, device="cpu")
        return iter(order[shard.start : shard.stop].tolist())
