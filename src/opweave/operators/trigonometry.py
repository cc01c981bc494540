"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

from math import inf, pi
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value, conjugate
from opweave.operators.declare import Promotion, composite, pointwise, unary

sin = unary("sin", math.sin)
sin.derivatives(self=lambda grad, self: grad * conjugate(self.cos()))

cos = unary("cos", math.cos)
cos.derivatives(self=lambda grad, self: -grad * conjugate(self.sin()))

tan = unary("tan", math.tan, prefers_numpy=True)
tan.derivatives(self=lambda grad, result: grad * conjugate(1 + result * result))

asin = unary("asin", math.asin, aliases=("arcsin",), prefers_numpy=True)
asin.derivatives(self=lambda grad, self: grad * conjugate((1 - self * self).rsqrt()))

acos = unary("acos", math.acos, aliases=("arccos",), prefers_numpy=True)
acos.derivatives(self=lambda grad, self: -grad * conjugate((1 - self * self).rsqrt()))

atan = unary("atan", math.atan, aliases=("arctan",), prefers_numpy=True)
atan.derivatives(self=lambda grad, self: grad / conjugate(1 + self * self))

sinh = unary("sinh", math.sinh, prefers_numpy=True)
sinh.derivatives(self=lambda grad, self: grad * conjugate(self.cosh()))

cosh = unary("cosh", math.cosh, prefers_numpy=True)
cosh.derivatives(self=lambda grad, self: grad * conjugate(self.sinh()))

tanh = unary("tanh", math.tanh)
tanh.derivatives(self=lambda grad, result: aten.tanh_backward(grad, result))

asinh = unary("asinh", math.asinh, aliases=("arcsinh",), prefers_numpy=True)
asinh.derivatives(self=lambda grad, self: grad * conjugate((self * self + 1).rsqrt()))

acosh = unary("acosh", math.acosh, aliases=("arccosh",), prefers_numpy=True)
# Two roots, since the root of the product takes the wrong branch for some complex numbers.
acosh.derivatives(self=lambda grad, self: grad * conjugate((self + 1).rsqrt() * (self - 1).rsqrt()))

atanh = unary("atanh", math.atanh, aliases=("arctanh",), prefers_numpy=True)
atanh.derivatives(self=lambda grad, self: grad / conjugate(1 - self * self))


@pointwise(
    "atan2(Tensor self, Tensor other) -> Tensor",
    aliases=("arctan2",),
    inplace=True,
    promote=Promotion.FLOAT,
    accepts="buif",
    prefers_numpy=True,
)
def atan2(y: Value, x: Value) -> Value:
    return math.atan2(y, x)


@atan2.derivative("self", "other")
def _(grad: Tensor, self: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    square = self * self + other * other
    scaled = grad / aten.where(square == 0, inf, square)
    return scaled * other, -scaled * self


@pointwise("hypot(Tensor self, Tensor other) -> Tensor", inplace=True, accepts="f")
def hypot(x: Value, y: Value) -> Value:
    return math.hypot(x, y)


hypot.derivatives(
    self=lambda grad, self, result: grad * (self / result),
    other=lambda grad, other, result: grad * (other / result),
)

sinc = unary("sinc", lambda x: math.where(x == 0, 1, math.sin(pi * x) / (pi * x)))


@sinc.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor) -> Any:
    is_zero = self == 0
    slope = ((pi * self).cos() - result) / aten.where(is_zero, 1, self)
    return grad * conjugate(aten.where(is_zero, self * (-pi * pi / 3), slope))


def _convert_angle(self: Tensor, factor: float) -> Any:
    if self._dtype.is_complex:
        raise RuntimeError(f"angles must be real, not {self._dtype}")
    return self * factor


@composite("deg2rad(Tensor self) -> Tensor", inplace=True)
def deg2rad(self: Tensor) -> Any:
    return _convert_angle(self, pi / 180)


@composite("rad2deg(Tensor self) -> Tensor", inplace=True)
def rad2deg(self: Tensor) -> Any:
    return _convert_angle(self, 180 / pi)
