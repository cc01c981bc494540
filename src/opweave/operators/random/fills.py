"""Filling a tensor with random values, in place."""

from __future__ import annotations

from collections.abc import Callable
from math import log1p
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo, iinfo
from opweave.operators.declare import Expose, composite, mutation
from opweave.operators.declare.primitive import Mutation
from opweave.operators.random import draws
from opweave.operators.random.draws import GENERATOR, SEEDED, Source


def _filler(name: str, parameters: str, **options: Any) -> Callable[[Any], Mutation]:
    schema = f"{name}(Tensor(a!) self, {parameters}, *, {GENERATOR}) -> Tensor(a!)"

    def declare(checks: Callable[..., None]) -> Mutation:
        declared = mutation(schema, expose=Expose.METHOD, tags=SEEDED, **options)(checks)
        declared.derivatives(self=lambda grad: aten.zeros_like(grad))
        return declared

    return declare


def check_kind(tensor: Tensor, kinds: str) -> None:
    if tensor._dtype.kind not in kinds:
        raise NotImplementedError(f"can't draw values of {tensor._dtype} from this distribution")


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"a probability is between 0 and 1, not {p}")


def _check_positive(name: str, value: float) -> None:
    if not value > 0:
        raise RuntimeError(f"{name} must be positive, not {value}")


@_filler("uniform_", "float from=0., float to=1.")
def uniform_(self: Tensor, low: float, high: float, generator: Source) -> None:
    check_kind(self, "fc")
    largest = finfo(self._dtype).max
    if not (-largest <= low <= high <= largest and high - low <= largest):
        raise RuntimeError(f"from={low} and to={high} are not a range that {self._dtype} can hold")


@uniform_.kernel
def _(self: Array, low: float, high: float, generator: Source) -> None:
    parts = draws.real_parts(self)
    wide = parts.itemsize == 8
    if (low, high) == (0, 1) and parts.itemsize >= 4:
        return draws.fill(parts, lambda count: draws.fractions(generator, count, wide=wide))
    start, end = np.array([low, high], np.float64 if wide else np.float32)

    def draw(count: int) -> Array:
        values = draws.fractions(generator, count, wide=wide)
        values = (values * (end - start) + start).astype(parts.dtype, copy=False)
        values[values == end.astype(parts.dtype)] = start  # rounding can reach the open end
        return values

    draws.fill(parts, draw)


@_filler("normal_", "float mean=0., float std=1.")
def normal_(self: Tensor, mean: float, std: float, generator: Source) -> None:
    check_kind(self, "fc")
    if not std >= 0:
        raise RuntimeError(f"std can't be negative, but is {std}")


@normal_.kernel
def _(self: Array, mean: float, std: float, generator: Source) -> None:
    draws.fill_normal(self, mean, std, generator)


def integer_range(dtype: dtypes.dtype) -> tuple[int, int]:
    """The least and greatest integer of the unbroken run that `dtype` holds."""
    if dtype.kind == "f":
        return -int(2 / finfo(dtype).eps), int(2 / finfo(dtype).eps)
    return (0, 1) if dtype.kind == "b" else (iinfo(dtype).min, iinfo(dtype).max)


@_filler("random_.from", "int from, int? to")
def random_(self: Tensor, low: int, high: int | None, generator: Source) -> None:
    check_kind(self, "buif")
    least, greatest = integer_range(self._dtype)
    last = greatest if high is None else high - 1
    if self._dtype.kind == "f":
        greatest = min(int(finfo(self._dtype).max), iinfo(dtypes.int64).max)
        least = -greatest - 1
    if low > last:
        raise RuntimeError(f"there are no integers from {low} up to {last + 1}")
    if low < least or last > greatest:
        raise RuntimeError(f"integers from {low} to {last} are out of bounds for {self._dtype}")


@random_.kernel
def _(self: Array, low: int, high: int | None, generator: Source) -> None:
    end = integer_range(dtypes.from_numpy(self.dtype))[1] + 1 if high is None else high
    start = 0 if end - low == 1 << 64 else low
    draws.fill(self, lambda count: draws.integers(generator, count, start, end - low))


@composite(
    f"random_.to(Tensor(a!) self, int to, *, {GENERATOR}) -> Tensor(a!)",
    expose=Expose.METHOD,
    tags=SEEDED,
)
def random_below(self: Tensor, to: int, generator: Source) -> Tensor:
    return self.random_(0, to, generator=generator)


@mutation(
    f"random_(Tensor(a!) self, *, {GENERATOR}) -> Tensor(a!)", expose=Expose.METHOD, tags=SEEDED
)
def random_any(self: Tensor, generator: Source) -> None:
    check_kind(self, "buif")


@random_any.kernel
def _(self: Array, generator: Source) -> None:
    span = integer_range(dtypes.from_numpy(self.dtype))[1] + 1

    def draw(count: int) -> Array:
        words = draws.bits(generator, count, wide=self.itemsize == 8)
        return words if span >> 8 * words.itemsize else words % span

    draws.fill(self, draw)


random_any.derivatives(self=lambda grad: aten.zeros_like(grad))


@_filler("bernoulli_.Tensor", "Tensor p")
def bernoulli_each(self: Tensor, p: Tensor, generator: Source) -> None:
    check_kind(self, "buif")
    check_kind(p, "f")
    geometry.check_expands_to(p._shape, self._shape)


@bernoulli_each.kernel
def _(self: Array, p: Array, generator: Source) -> None:
    if not ((p >= 0) & (p <= 1)).all():
        raise RuntimeError(f"probabilities are between 0 and 1, not from {p.min()} to {p.max()}")
    chances = draws.in_memory_order(np.broadcast_to(p, self.shape), self)
    drawn = draws.fractions(generator, self.size, wide=p.itemsize == 8)
    draws.in_memory_order(self, self)[...] = drawn.reshape(chances.shape) < chances


bernoulli_each.derivatives(p=lambda grad: aten.zeros_like(grad))


@_filler("bernoulli_.float", "float p=0.5")
def bernoulli_(self: Tensor, p: float, generator: Source) -> None:
    check_kind(self, "buif")
    check_probability(p)


@bernoulli_.kernel
def _(self: Array, p: float, generator: Source) -> None:
    draws.fill(self, lambda count: draws.fractions(generator, count) < p)


@_filler("exponential_", "float lambd=1.")
def exponential_(self: Tensor, lambd: float, generator: Source) -> None:
    if self._dtype.kind != "f":
        raise RuntimeError(f"the distribution is continuous, so it can't fill {self._dtype}")
    _check_positive("lambd", lambd)


@exponential_.kernel
def _(self: Array, lambd: float, generator: Source) -> None:
    draws.fill(self, lambda count: np.log1p(-draws.fractions(generator, count)) / -lambd)


@_filler("cauchy_", "float median=0., float sigma=1.")
def cauchy_(self: Tensor, median: float, sigma: float, generator: Source) -> None:
    check_kind(self, "f")
    _check_positive("sigma", sigma)


@cauchy_.kernel
def _(self: Array, median: float, sigma: float, generator: Source) -> None:
    def draw(count: int) -> Array:
        return median + sigma * np.tan(np.pi * (draws.fractions(generator, count) - 0.5))

    draws.fill(self, draw)


@_filler("log_normal_", "float mean=1., float std=2.")
def log_normal_(self: Tensor, mean: float, std: float, generator: Source) -> None:
    check_kind(self, "f")
    _check_positive("std", std)


@log_normal_.kernel
def _(self: Array, mean: float, std: float, generator: Source) -> None:
    draws.fill(self, lambda count: np.exp(draws.normals(generator, count) * std + mean))


@_filler("geometric_", "float p")
def geometric_(self: Tensor, p: float, generator: Source) -> None:
    check_kind(self, "uif")
    if not 0 < p < 1:
        raise RuntimeError(f"p must lie strictly between 0 and 1, not {p}")


@geometric_.kernel
def _(self: Array, p: float, generator: Source) -> None:
    draws.fill(self, lambda count: np.ceil(np.log(draws.fractions(generator, count)) / log1p(-p)))
