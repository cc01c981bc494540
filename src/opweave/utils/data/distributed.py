"""Sharing a dataset out among processes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from opweave import distributed
from opweave.core.generator import Generator
from opweave.utils.data.sampler import Sampler, count_batches, permutation

T_co = TypeVar("T_co", covariant=True)


class DistributedSampler(Sampler[T_co]):
    """One process's share of the indices. Call `set_epoch` to get each epoch's shuffle.

    The shares are made equal by repeating the first indices, or with `drop_last` by dropping.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None:
            if not distributed.is_initialized():
                raise ValueError("without a process group, give both num_replicas and rank")
            num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
            rank = distributed.get_rank() if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise ValueError(f"Invalid rank {rank}: it must be from 0 to {num_replicas - 1}")
        self.dataset, self.num_replicas, self.rank = dataset, num_replicas, rank
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self.num_samples = count_batches(len(dataset), num_replicas, drop_last)
        self.total_size = self.num_samples * num_replicas

    def __iter__(self) -> Iterator[T_co]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order: Any = permutation(size, generator) if self.shuffle else range(size)
        endless = itertools.cycle(order)
        return iter(list(itertools.islice(endless, self.rank, self.total_size, self.num_replicas)))

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
