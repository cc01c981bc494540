"""The error, gamma and entropy functions that models and distributions use. None needs SciPy."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, log, nan, pi, sqrt
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.promotion import result_type
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value
from opweave.operators.declare import Expose, Promotion, composite, pointwise, unary
from opweave.operators.rare_functions import scipy_function

_REAL: dict[str, Any] = {"promote": Promotion.FLOAT, "accepts": "buif"}
_ERF_SLOPE = 2 / sqrt(pi)
# The Bernoulli numbers B2, B4, ..., whose series reach double precision from `_SERIES_FROM` on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SERIES_FROM = 10

erf = unary("erf", math.erf, **_REAL)
erf.derivatives(self=lambda grad, self: grad * _ERF_SLOPE * (-self * self).exp())

erfc = unary("erfc", math.erfc, **_REAL)
erfc.derivatives(self=lambda grad, self: grad * -_ERF_SLOPE * (-self * self).exp())


@pointwise("erfinv(Tensor self) -> Tensor", inplace=True, **_REAL)
def erfinv(y: Value) -> Value:
    size = abs(y)
    # Winitzki's estimate is good to three digits, and each step of Halley's method triples them.
    depth = -math.log((1 - size) * (1 + size))
    middle, spread = 2 / (pi * 0.147) - depth / 2, depth / 0.147
    x = math.sqrt(abs(spread / (math.sqrt(middle * middle + spread) + middle)))
    for _ in range(2):
        miss = math.where(size < 0.5, math.erf(x) - size, (1 - size) - math.erfc(x))
        x = x - miss / (_ERF_SLOPE * math.exp(-x * x) + x * miss)
    return math.copysign(math.where(size == 1, inf, x), y)


erfinv.derivatives(self=lambda grad, result: grad / _ERF_SLOPE * (result * result).exp())

special_ndtr = unary(
    "special_ndtr",
    lambda x: 0.5 * math.erfc(x * -sqrt(0.5)),
    expose=Expose.NOWHERE,
    inplace=False,
    **_REAL,
)
special_ndtr.derivatives(self=lambda grad, self: grad * (-0.5 * self * self).exp() / sqrt(2 * pi))

lgamma = unary("lgamma", math.lgamma, **_REAL)
lgamma.derivatives(self=lambda grad, self: grad * self.digamma())


def _digamma(x: Value) -> Value:
    x = math.cast_like(x, np.float64(0))
    mirrored = math.where(x < 0, 1 - x, x)
    far = mirrored + _SERIES_FROM
    series: Value = 0.0
    for order, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + number / (2 * order)) / (far * far)
    steps = sum(1 / (mirrored + step) for step in range(1, _SERIES_FROM)) + 1 / mirrored
    value = math.log(far) - 0.5 / far - series - steps
    offset = x - math.rint(x)
    reflected = math.where(offset == 0, nan, value - pi / math.tan(pi * offset))
    return math.where(x < 0, reflected, value)


digamma = unary("digamma", _digamma, **_REAL)
digamma.derivatives(self=lambda grad, self: grad * self.polygamma(1))


def _trigamma(x: Value) -> Value:
    mirrored = np.where(x < 0, 1 - x, x)
    far = mirrored + _SERIES_FROM
    series = np.polyval([*reversed(_BERNOULLI), 1], 1 / (far * far))
    value = (series + 0.5 / far) / far + sum((mirrored + k) ** -2 for k in range(_SERIES_FROM))
    return np.where(x < 0, (pi / np.sin(pi * (x - np.rint(x)))) ** 2 - value, value)


@pointwise("polygamma(int n, Tensor self) -> Tensor", numpy_only=True, **_REAL)
def polygamma(n: int, x: Value) -> Value:
    if n < 2:
        return (_trigamma if n else _digamma)(x.astype(np.float64))
    return scipy_function("polygamma")(n, x)


@polygamma.check
def _(dtype: dtypes.dtype, n: int, x: Tensor) -> None:
    if n < 0:
        raise RuntimeError(f"the order n must not be negative, but is {n}")


polygamma.derivatives(self=lambda grad, n, self: grad * self.polygamma(n + 1))


# No variant can be generated for an operator whose `self` comes second.
@tensor_method
@overridable
def polygamma_(self: Tensor, n: int) -> Tensor:
    if not self._dtype.is_floating_point:
        raise RuntimeError(f"polygamma_: a float result can't be written to {self._dtype}")
    return self.copy_(self.clone().polygamma(n))


@composite("mvlgamma(Tensor self, int p) -> Tensor", inplace=True)
def mvlgamma(self: Tensor, p: int) -> Any:
    if p < 1:
        raise RuntimeError(f"p must be at least 1, but is {p}")
    if self._dtype is dtypes.bool:
        raise RuntimeError(f"not implemented for {self._dtype}")
    dtype = result_type(self, 1.0)
    wide = self.to(dtypes.accumulator(dtype))
    terms = (
        wide.unsqueeze(-1) - aten.arange(p, dtype=wide._dtype, device=self.device) / 2
    ).lgamma()
    return (terms.sum(-1) + p * (p - 1) / 4 * log(pi)).to(dtype)


@pointwise(
    "logit(Tensor self, float? eps=None) -> Tensor", inplace=True, parameters=("eps",), **_REAL
)
def logit(x: Value, eps: Value) -> Value:
    if eps is not None:
        x = math.where(x < eps, eps, math.where(x > 1 - eps, 1 - eps, x))
    return math.log(x / (1 - x))


@logit.derivative("self")
def _(grad: Tensor, self: Tensor, eps: float | None) -> Any:
    margin, outside = (0, nan) if eps is None or eps < 0 else (eps, 0)
    return aten.where((self < margin) | (self > 1 - margin), outside, grad / (self * (1 - self)))


@pointwise("special_entr(Tensor self) -> Tensor", expose=Expose.NOWHERE, **_REAL)
def special_entr(x: Value) -> Value:
    return math.where(x < 0, -inf, math.where(x == 0, 0, -x * math.log(x)))


special_entr.derivatives(self=lambda grad, self: -grad * (1 + self.log()))


def _times_logarithm(
    name: str, logarithm: Callable[..., Any], pole: int, *overloads: str, **options: Any
) -> None:
    """Declare `x * logarithm(y)`, which is zero where `x` is, even at the logarithm's pole."""
    tensors, number_last, number_first = overloads

    @pointwise(
        f"{name}{tensors}(Tensor self, Tensor other) -> Tensor",
        f"{name}{number_last}(Tensor self, Scalar other) -> Tensor",
        f"{name}{number_first}(Scalar self, Tensor other) -> Tensor",
        **_REAL,
        **options,
    )
    def product(x: Value, y: Value) -> Value:
        return math.where((x == 0) & (y == y), 0, x * logarithm(y))

    @product.derivative("self")
    def _(grad: Tensor, self: Tensor, other: Any) -> Any:
        slope = getattr(aten, name)(aten.ones_like(grad), other)
        return grad * aten.where((self == 0) & (other <= pole), 0, slope)

    product.derivatives(other=lambda grad, self, other: grad * self / (other - pole))


_times_logarithm(
    "xlogy",
    math.log,
    0,
    ".Tensor",
    ".Scalar_Other",
    ".Scalar_Self",
    inplace=True,
    out=("OutTensor", "OutScalar_Other", "OutScalar_Self"),
)
_times_logarithm(
    "special_xlog1py", math.log1p, -1, "", ".other_scalar", ".self_scalar", expose=Expose.NOWHERE
)
