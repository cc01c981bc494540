"""`DataLoader`: batches from a dataset, optionally made ahead in other processes."""

from __future__ import annotations

import itertools
import multiprocessing
import multiprocessing.context
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from opweave.core.generator import Generator
from opweave.utils.data.collation import default_collate, default_convert
from opweave.utils.data.dataset import IterableDataset
from opweave.utils.data.pool import WorkerPool
from opweave.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    count_batches,
    draw_seed,
    until_exhausted,
)
from opweave.utils.data.worker import Recipe, get_worker_info

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

T_co = TypeVar("T_co", covariant=True)
_FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers")


def _context(choice: Any) -> Any:
    if isinstance(choice, str):
        return multiprocessing.get_context(choice)
    if choice is not None and not isinstance(choice, multiprocessing.context.BaseContext):
        raise TypeError(f"multiprocessing_context is a start method or a context, not {choice!r}")
    return choice


class DataLoader(Generic[T_co]):
    """Iterates over a dataset in batches.

    With `num_workers`, that many processes each keep `prefetch_factor` batches ready.
    `pin_memory` does nothing, since there is no accelerator to copy to.
    """

    __initialized = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if num_workers < 0 or timeout < 0:
            raise ValueError(
                f"num_workers ({num_workers}) and timeout ({timeout}) can't be negative"
            )
        if prefetch_factor is not None and prefetch_factor < 1:
            raise ValueError(f"prefetch_factor must be at least 1, not {prefetch_factor}")
        if not num_workers and (prefetch_factor or persistent_workers or multiprocessing_context):
            raise ValueError(
                "prefetch_factor, persistent_workers and multiprocessing_context need "
                "num_workers > 0"
            )
        is_stream, has_sampler = isinstance(dataset, IterableDataset), sampler is not None
        if is_stream and (shuffle or has_sampler or batch_sampler is not None):
            raise ValueError("an IterableDataset takes no shuffle, sampler or batch_sampler")
        if has_sampler and shuffle:
            raise ValueError("sampler option is mutually exclusive with shuffle")
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or has_sampler or drop_last:
                raise ValueError(
                    "batch_sampler option is mutually exclusive with batch_size, shuffle, "
                    "sampler and drop_last"
                )
            batch_size = None
        elif batch_size is None and drop_last:
            raise ValueError("drop_last needs a batch_size")

        if is_stream:
            sampler = _Endless()
        elif shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None:
            sampler = SequentialSampler(dataset)
        if batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate

        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.collate_fn = batch_size, drop_last, collate_fn
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.multiprocessing_context = multiprocessing_context
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.generator = generator
        self._iterator: _BaseDataLoaderIter | None = None
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"{name} can't be set after a {type(self).__name__} is initialized")
        super().__setattr__(name, _context(value) if name == "multiprocessing_context" else value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        dataset: Any = self.dataset
        if not isinstance(self.dataset, IterableDataset):
            return len(self._index_sampler)
        return count_batches(len(dataset), self.batch_size or 1, self.drop_last)

    def _get_iterator(self) -> _BaseDataLoaderIter:
        return _BaseDataLoaderIter(self)

    def __iter__(self) -> Iterator[Any]:
        if not self.persistent_workers:
            return self._get_iterator()
        if self._iterator is None or not self._iterator._restart():
            self._iterator = self._get_iterator()
        return self._iterator


class _Endless:
    """The sampler of a stream, which has no indices and finds its own end."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


class _BaseDataLoaderIter:
    """One pass over a loader, or with persistent workers, each of its passes."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._index_sampler = loader._index_sampler
        self._items = until_exhausted(iter(self._index_sampler))
        # Drawn with or without workers, so that their number doesn't change later random numbers.
        seed = draw_seed(loader.generator)
        recipe = Recipe(
            loader.dataset,
            loader.collate_fn,
            isinstance(loader.dataset, IterableDataset),
            loader.batch_sampler is not None,
            loader.batch_size or 1,
            loader.drop_last,
        )
        self._pool = WorkerPool(loader, recipe, seed) if loader.num_workers else None
        if self._pool is not None:
            self._pool.start_epoch(self._items)
        elif loader.timeout:
            raise AssertionError("a timeout needs num_workers > 0")
        else:
            self._fetch = recipe.start_epoch()

    def _restart(self) -> bool:
        """Begin another epoch with the same workers, if they are still there."""
        if self._pool is None or not self._pool.is_usable:
            return False
        self._pool.start_epoch(until_exhausted(iter(self._index_sampler)))
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._fetch(next(self._items)) if self._pool is None else next(self._pool)

    def __len__(self) -> int:
        return len(self._index_sampler)
