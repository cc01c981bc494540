"""Orders in which to visit a dataset. A seed gives the same order as in PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import opweave
from opweave.core.generator import Generator

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def draw_seed(generator: Generator | None = None) -> int:
    return int(opweave.empty((), dtype=opweave.int64, device="cpu").random_(generator=generator))


def permutation(count: int, generator: Generator | None) -> list[int]:
    return opweave.randperm(count, generator=generator, device="cpu").tolist()


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value <= 0:
        raise ValueError(f"{name} should be a positive integer value, but got {name}={value!r}")


def _check_flag(name: str, value: Any, error: type[Exception] = ValueError) -> None:
    if not isinstance(value, bool):
        raise error(f"{name} should be a boolean value, but got {name}={value!r}")


class Sampler(Generic[T_co]):
    """An order of indices. Subclasses define `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` random indices. Without `replacement`, none repeats until all have come."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self._num_samples, self.generator = num_samples, generator
        _check_flag("replacement", replacement, TypeError)
        _check_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size = len(self.data_source)
        generator = self.generator or Generator().manual_seed(draw_seed())
        # The last draw is made even if none of it is used: that decides the next epoch's order.
        chunk = 32 if self.replacement else size
        whole, rest = divmod(self.num_samples, chunk)
        for count in itertools.chain(itertools.repeat(chunk, whole), [rest]):
            if self.replacement:
                yield from opweave.randint(
                    size, (count,), generator=generator, device="cpu"
                ).tolist()
            else:
                yield from permutation(size, generator)[:count]

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, shuffled."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        for position in permutation(len(self.indices), self.generator):
            yield self.indices[position]

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, with chances in proportion to `weights`."""

    def __init__(
        self,
        weights: Sequence[float],
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _check_count("num_samples", num_samples)
        _check_flag("replacement", replacement)
        self.weights = opweave.as_tensor(weights, dtype=opweave.float64)
        if self.weights.ndim != 1:
            raise ValueError(f"weights must be 1-d, not of sizes {list(self.weights.shape)}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        count, generator = self.num_samples, self.generator
        yield from self.weights.multinomial(count, self.replacement, generator=generator).tolist()

    def __len__(self) -> int:
        return self.num_samples


def until_exhausted(iterator: Iterator[T]) -> Iterator[T]:
    """What `next(iterator)` gives up to its first `StopIteration`. Other errors don't end it.

    A user's iterator may rewind in `__iter__`, or lack one, so it never meets `for` or `islice`.
    """
    return itertools.chain(map(next, itertools.repeat(iterator)))


class Batches(Iterator[list[T]]):
    """Items in lists of `size`. An error costs one batch, where it would end a generator."""

    def __init__(self, items: Iterator[T], size: int, drop_last: bool) -> None:
        self._items, self._size, self._fewest = items, size, size if drop_last else 1

    def __next__(self) -> list[T]:
        if len(batch := list(itertools.islice(self._items, self._size))) < self._fewest:
            raise StopIteration
        return batch


def count_batches(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else -(-count // size)


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        _check_count("batch_size", batch_size)
        _check_flag("drop_last", drop_last)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        # The sampler starts with the first batch, so that it draws after the loader's seed.
        started = (until_exhausted(iter(each)) for each in [self.sampler])
        return Batches(itertools.chain.from_iterable(started), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)
