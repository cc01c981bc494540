"""Random values whose distribution is given by tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.factories import OPTIONS
from opweave.operators.random import draws
from opweave.operators.random.draws import GENERATOR, SEEDED, Source
from opweave.operators.random.fills import check_kind


def _no_change(grad: Tensor) -> Any:
    """Samples are constants to autograd."""
    return aten.zeros_like(grad)


@composite(f"bernoulli(Tensor self, *, {GENERATOR}) -> Tensor", tags=SEEDED)
def bernoulli(self: Tensor, generator: Source) -> Tensor:
    return self.new_empty(self._shape).bernoulli_(self, generator=generator)


@composite(f"bernoulli.p(Tensor self, float p, *, {GENERATOR}) -> Tensor", tags=SEEDED, out=False)
def bernoulli_with(self: Tensor, p: float, generator: Source) -> Tensor:
    return self.new_empty(self._shape).bernoulli_(p, generator=generator)


bernoulli.derivatives(self=_no_change)
bernoulli_with.derivatives(self=_no_change)


@composite(f"normal.Tensor_float(Tensor mean, float std=1., *, {GENERATOR}) -> Tensor", tags=SEEDED)
def normal_around(mean: Tensor, std: float, generator: Source) -> Tensor:
    return mean.new_empty(mean._shape).normal_(0, std, generator=generator) + mean


@primitive(
    f"normal.Tensor_Tensor(Tensor mean, Tensor std, *, {GENERATOR}) -> Tensor",
    f"normal.float_Tensor(float mean, Tensor std, *, {GENERATOR}) -> Tensor",
    tags=SEEDED,
)
def normal(mean: Tensor | float, std: Tensor, generator: Source) -> Spec:
    centre = mean if isinstance(mean, Tensor) else std
    if std._dtype.kind == "c" or centre._dtype.kind not in "fc":
        raise RuntimeError(f"can't draw {centre._dtype} with a std of {std._dtype}")
    return Spec(geometry.broadcast_shapes(centre._shape, std._shape), centre._dtype)


@normal.kernel
def _(out: Spec, mean: Array | float, std: Array, generator: Source) -> Array:
    if not (std >= 0).all():
        raise RuntimeError(f"std can't be negative, but has {std.min()}")
    noise = out.allocate()
    draws.fill_normal(noise, 0, 1, generator)
    return noise * std + mean


normal_around.derivatives(mean=_no_change)
normal.derivatives(mean=_no_change, std=_no_change)


@composite(
    f"normal.float_float(float mean, float std, SymInt[] size, *, {GENERATOR}, {OPTIONS})"
    " -> Tensor",
    tags=SEEDED,
)
def normal_sized(mean: float, std: float, size: Shape, generator: Source, *options: Any) -> Any:
    empty = aten.empty.memory_format.call((size, *options, None))
    return empty.normal_(mean, std, generator=generator)


@primitive(
    f"multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, {GENERATOR})"
    " -> Tensor",
    tags=SEEDED,
    casts=False,
)
def multinomial(self: Tensor, num_samples: int, replacement: bool, generator: Source) -> Spec:
    if self.ndim not in (1, 2) or self._dtype.kind != "f":
        raise RuntimeError(
            f"the weights must be floats in 1 or 2 dimensions, not {self._dtype} of {self.shape}"
        )
    categories = self._shape[-1]
    if num_samples <= 0 or categories == 0 or (not replacement and num_samples > categories):
        manner = "with" if replacement else "without"
        raise RuntimeError(f"can't draw {num_samples} of {categories} items {manner} replacement")
    return Spec((*self._shape[:-1], num_samples), dtypes.int64)


@multinomial.kernel
def _(out: Spec, self: Array, num_samples: int, replacement: bool, generator: Source) -> Array:
    weights: Array = np.atleast_2d(self).astype(np.float64 if self.itemsize == 8 else np.float32)
    largest = weights.max(-1)
    if not (weights.min(initial=0) >= 0 and np.isfinite(largest).all()):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if not largest.all():
        raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement and num_samples > 1:
        bounds = np.cumsum(weights / largest[:, None], -1, np.float64)
        points = draws.fractions(generator, len(weights) * num_samples).reshape(-1, num_samples)
        result = np.empty(points.shape, np.int64)
        for row, (edges, where) in enumerate(zip(bounds, points, strict=True)):
            result[row] = np.searchsorted(edges / edges[-1], where, side="right")
        return result
    # A race: each item arrives after an exponential wait, at a rate that is its weight.
    waits = np.empty_like(weights)
    draws.fill(waits, lambda count: -np.log1p(-draws.fractions(generator, count)))
    speeds = np.where(weights > 0, weights / waits, -1)
    if num_samples == 1:
        return speeds.argmax(-1)
    return np.argsort(-speeds, -1, kind="stable")[:, :num_samples]


@primitive(f"poisson(Tensor self, {GENERATOR}) -> Tensor", expose=Expose.FUNCTION, tags=SEEDED)
def poisson(self: Tensor, generator: Source) -> Spec:
    check_kind(self, "f")
    return Spec(self._shape, self._dtype)


poisson.derivatives(self=_no_change)


@poisson.kernel
def _(out: Spec, self: Array, generator: Source) -> Array:
    rates = self.astype(np.float64).ravel()
    if not ((rates >= 0) & (rates < 2.0**62)).all():
        raise RuntimeError(f"rates lie in [0, 2**62), not from {rates.min()} to {rates.max()}")
    return draws.numpy_sampler(generator).poisson(rates)


@primitive(f"binomial(Tensor count, Tensor prob, {GENERATOR}) -> Tensor", tags=SEEDED)
def binomial(count: Tensor, prob: Tensor, generator: Source) -> Spec:
    if count._dtype.kind != "f" or prob._dtype.kind != "f":
        raise ValueError(f"count and prob must be floats, not {count._dtype} and {prob._dtype}")
    return Spec(geometry.broadcast_shapes(count._shape, prob._shape), count._dtype)


@binomial.kernel
def _(out: Spec, count: Array, prob: Array, generator: Source) -> Array:
    trials, chances = (np.broadcast_to(x, out.shape).astype(float).ravel() for x in (count, prob))
    is_valid = (trials < 2.0**62) & ~np.isnan(chances)
    whole = np.where(is_valid, trials.clip(0), 0).astype(np.int64)
    drawn = draws.numpy_sampler(generator).binomial(
        whole, np.where(is_valid, chances.clip(0, 1), 0)
    )
    return np.where(is_valid, drawn, np.nan)


binomial.derivatives()
