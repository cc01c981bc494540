"""Powers, roots, exponentials and logarithms."""

from __future__ import annotations

from math import log as _ln
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.promotion import result_type
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value, conjugate
from opweave.operators.declare import composite, pointwise, unary

LN2, LN10 = _ln(2), _ln(10)

exp = unary("exp", math.exp)
exp.derivatives(self=lambda grad, result: grad * conjugate(result))

exp2 = unary("exp2", math.exp2, prefers_numpy=True)
exp2.derivatives(self=lambda grad, result: grad * conjugate(result) * LN2)

expm1 = unary("expm1", math.expm1, prefers_numpy=True)
expm1.derivatives(self=lambda grad, result: grad * conjugate(result + 1))

log = unary("log", math.log)
log.derivatives(self=lambda grad, self: grad / conjugate(self))

log2 = unary("log2", math.log2, prefers_numpy=True)
log2.derivatives(self=lambda grad, self: grad / conjugate(self * LN2))

log10 = unary("log10", math.log10, prefers_numpy=True)
log10.derivatives(self=lambda grad, self: grad / conjugate(self * LN10))

log1p = unary("log1p", math.log1p, prefers_numpy=True)
log1p.derivatives(self=lambda grad, self: grad / conjugate(self + 1))

sqrt = unary("sqrt", math.sqrt)
sqrt.derivatives(self=lambda grad, result: grad / conjugate(2 * result))

rsqrt = unary("rsqrt", lambda x: 1 / math.sqrt(x))
rsqrt.derivatives(self=lambda grad, result: -0.5 * grad * conjugate(result**3))

_SHORT_CUTS = (-2, -1, -0.5, 0.5, 1, 2, 3)


@pointwise(
    "pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
    "pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor",
    "pow.Scalar(Scalar self, Tensor exponent) -> Tensor",
    inplace=("Tensor", "Scalar", False),
    constants={"exponent": _SHORT_CUTS},
    prefers_numpy=True,
)
def pow_(x: Value, exponent: Value) -> Value:
    if type(exponent) not in (int, float):
        return math.pow(x, exponent)
    size = abs(exponent)
    power = math.sqrt(x) if size == 0.5 else x if size == 1 else x * x if size == 2 else x * x * x
    return power if exponent > 0 else 1 / power


@pow_.check
def _(dtype: dtypes.dtype, x: Any, exponent: Any) -> None:
    if type(exponent) is int and exponent < 0 and dtype.kind in "iu":
        raise RuntimeError(f"integers can't be raised to the negative power {exponent}")


@pow_.derivative("self")
def _(grad: Tensor, self: Tensor, exponent: Any) -> Any:
    if isinstance(exponent, Tensor):
        exponent = exponent.to(grad._dtype)
        return aten.where(exponent == 0, 0, grad * conjugate(exponent * self ** (exponent - 1)))
    if exponent == 0:
        return aten.zeros_like(grad)
    return grad * conjugate(exponent * (self if exponent == 2 else self ** (exponent - 1)))


@pow_.derivative("exponent")
def _(grad: Tensor, self: Any, exponent: Tensor, result: Tensor) -> Any:
    base = self.to(result._dtype) if isinstance(self, Tensor) else result.new_full((), self)
    # Zero to any such power is constant, although its logarithm is infinite.
    is_flat = (base == 0) & (aten.real(exponent) >= 0)
    return grad * conjugate(aten.where(is_flat, 0, result * base.log()))


@composite("square(Tensor self) -> Tensor", inplace=True)
def square(self: Tensor) -> Any:
    return aten.pow.Tensor_Scalar(self, 2)


def _widest_dtype(*operands: Any) -> dtypes.dtype:
    return dtypes.complex128 if result_type(*operands).is_complex else dtypes.float64


@composite(
    "float_power.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
    "float_power.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor",
    "float_power.Scalar(Scalar self, Tensor exponent) -> Tensor",
)
def float_power(*operands: Any) -> Any:
    dtype = _widest_dtype(*operands)
    return aten.pow(*[each.to(dtype) if isinstance(each, Tensor) else each for each in operands])


@tensor_method
@overridable
def float_power_(self: Tensor, exponent: Any) -> Tensor:
    if self._dtype is not (dtype := _widest_dtype(self, exponent)):
        raise RuntimeError(f"float_power_: a result of {dtype} can't be written to {self._dtype}")
    return self.pow_(exponent)


def log1p_exp(x: Value) -> Value:
    """log(1 + exp(x)) for x <= 0, from functions that compile inline."""
    small = math.exp(x)
    total = 1 + small
    return math.log(total) + (small - (total - 1)) / total  # restores what the sum rounded away


def _sorted_pair(x: Value, y: Value) -> tuple[Value, Value]:
    """The larger operand, and how far the other is below it: zero for equal infinities too."""
    is_larger = x.real > y.real if math.kind(x) == "c" else x > y
    return math.where(is_larger, x, y), math.where(x == y, 0, math.where(is_larger, y - x, x - y))


@pointwise("logaddexp(Tensor self, Tensor other) -> Tensor", accepts="fc")
def logaddexp(x: Value, y: Value) -> Value:
    larger, gap = _sorted_pair(x, y)
    return larger + log1p_exp(gap)


logaddexp.derivatives(
    self=lambda grad, self, other: grad * conjugate((self - other).sigmoid()),
    other=lambda grad, self, other: grad * conjugate((other - self).sigmoid()),
)


@pointwise("logaddexp2(Tensor self, Tensor other) -> Tensor", accepts="f")
def logaddexp2(x: Value, y: Value) -> Value:
    larger, gap = _sorted_pair(x, y)
    return larger + log1p_exp(gap * LN2) / LN2


logaddexp2.derivatives(
    self=lambda grad, self, other: grad * ((self - other) * LN2).sigmoid(),
    other=lambda grad, self, other: grad * ((other - self) * LN2).sigmoid(),
)
