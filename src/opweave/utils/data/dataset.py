"""Datasets, and ways to join and split them."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import opweave
from opweave.core.generator import Generator, default_generator
from opweave.core.tensor import Tensor

T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """Samples by index. Subclasses define `__getitem__`, and usually `__len__`.

    One that defines `__getitems__(indices)` is asked for a whole batch at once.
    """

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __add__(self, other: Any) -> Dataset[T_co]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T_co], Iterable[T_co]):
    """A stream of samples. Each worker iterates a copy: see `get_worker_info` to share it out."""

    def __add__(self, other: Any) -> Dataset[T_co]:
        return ChainDataset([self, other])


def fetch_samples(dataset: Any, indices: Sequence[Any]) -> Any:
    if fetch := getattr(dataset, "__getitems__", None):
        return fetch(indices)
    return [dataset[index] for index in indices]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of some tensors, side by side."""

    def __init__(self, *tensors: Tensor) -> None:
        if len(set(sizes := [each.size(0) for each in tensors])) > 1:
            raise AssertionError(f"Size mismatch between tensors: they have {sizes} rows")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].size(0)


class StackDataset(Dataset[Any]):
    """Datasets side by side: samples are tuples, or dicts if the datasets are given by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("give some datasets, either all by position or all by name")
        self.datasets, self._parts = args or kwargs, args or tuple(kwargs.values())
        if len(set(sizes := [len(each) for each in self._parts])) > 1:
            raise ValueError(f"Size mismatch between datasets: they have {sizes} samples")

    def _sample(self, values: Iterable[Any]) -> Any:
        is_named = isinstance(self.datasets, dict)
        return dict(zip(self.datasets, values, strict=True)) if is_named else tuple(values)

    def __getitem__(self, index: Any) -> Any:
        return self._sample([each[index] for each in self._parts])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        columns = [fetch_samples(each, indices) for each in self._parts]
        return [self._sample(row) for _, *row in zip(indices, *columns, strict=True)]

    def __len__(self) -> int:
        return len(self._parts[0])


class ConcatDataset(Dataset[T_co]):
    """Indexed datasets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(each, IterableDataset) for each in self.datasets):
            raise AssertionError("ConcatDataset needs at least one dataset, and no IterableDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> T_co:
        if not -len(self) <= index < len(self):
            error = ValueError if index < 0 else IndexError
            raise error(f"index {index} is out of range for {len(self)} samples")
        index = index % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


class ChainDataset(IterableDataset[Any]):
    """Streams, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def _streams(self) -> Iterator[Any]:
        for each in self.datasets:
            if not isinstance(each, IterableDataset):
                raise AssertionError(f"ChainDataset takes IterableDatasets, not {type(each)}")
            yield each

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._streams())

    def __len__(self) -> int:
        return sum(map(len, self._streams()))


class Subset(Dataset[T_co]):
    """The samples of a dataset at some indices."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T_co:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> list[T_co]:
        if type(self).__getitem__ is not Subset.__getitem__:  # a subclass changes its samples
            return [self[each] for each in indices]
        return fetch_samples(self.dataset, [self.indices[each] for each in indices])

    def __len__(self) -> int:
        return len(self.indices)


def gather_rows(dataset: Any, indices: Any) -> list[Tensor] | None:
    """A stacked batch in one step for each tensor, if the samples are plainly rows of tensors."""
    if type(indices) is not list or set(map(type, indices)) != {int}:
        return None
    if type(dataset) is Subset:
        return gather_rows(dataset.dataset, [dataset.indices[each] for each in indices])
    if type(dataset) is not TensorDataset or set(map(type, dataset.tensors)) != {Tensor}:
        return None
    rows = opweave.tensor(indices, device="cpu")
    return [each[rows].contiguous() for each in dataset.tensors]


def _counts(fractions: Sequence[float], total: int) -> list[int]:
    """Round the shares down, then deal out what is left, one each from the first."""
    if not all(0 <= each <= 1 for each in fractions):
        raise ValueError(f"fractions must be between 0 and 1, but are {list(fractions)}")
    counts = [math.floor(total * each) for each in fractions]
    for extra in range(total - sum(counts)):
        counts[extra % len(counts)] += 1
    if 0 in counts:
        warnings.warn(f"split {counts.index(0)} of {total} samples is empty", stacklevel=3)
    return counts


def random_split(
    dataset: Any, lengths: Sequence[Any], generator: Generator | None = default_generator
) -> list[Subset[Any]]:
    """Shuffle a dataset into subsets of the given lengths, or fractions that add up to 1."""
    total = len(dataset)
    if math.isclose(sum(lengths), 1) and sum(lengths) <= 1:
        lengths = _counts(lengths, total)
    if sum(lengths) != total or any(each < 0 for each in lengths):
        raise ValueError(f"the lengths {list(lengths)} don't split a dataset of {total} samples")
    order = opweave.randperm(total, generator=generator).tolist()
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [Subset(dataset, order[start:stop]) for start, stop in bounds]
