"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

from math import inf

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value, conjugate
from opweave.operators.declare import Promotion, pointwise, unary

sin = unary("sin", math.sin)
sin.derivatives(self=lambda grad, self: grad * conjugate(self.cos()))

cos = unary("cos", math.cos)
cos.derivatives(self=lambda grad, self: -grad * conjugate(self.sin()))

tan = unary("tan", math.tan)
tan.derivatives(self=lambda grad, result: grad * conjugate(1 + result * result))

asin = unary("asin", math.asin, aliases=("arcsin",))
asin.derivatives(self=lambda grad, self: grad * conjugate((1 - self * self).rsqrt()))

acos = unary("acos", math.acos, aliases=("arccos",))
acos.derivatives(self=lambda grad, self: -grad * conjugate((1 - self * self).rsqrt()))

atan = unary("atan", math.atan, aliases=("arctan",))
atan.derivatives(self=lambda grad, self: grad / conjugate(1 + self * self))

sinh = unary("sinh", math.sinh)
sinh.derivatives(self=lambda grad, self: grad * conjugate(self.cosh()))

cosh = unary("cosh", math.cosh)
cosh.derivatives(self=lambda grad, self: grad * conjugate(self.sinh()))

tanh = unary("tanh", math.tanh)
tanh.derivatives(self=lambda grad, result: aten.tanh_backward(grad, result))

asinh = unary("asinh", math.asinh, aliases=("arcsinh",))
asinh.derivatives(self=lambda grad, self: grad * conjugate((self * self + 1).rsqrt()))

acosh = unary("acosh", math.acosh, aliases=("arccosh",))
# Two roots, since the root of the product takes the wrong branch for some complex numbers.
acosh.derivatives(self=lambda grad, self: grad * conjugate((self + 1).rsqrt() * (self - 1).rsqrt()))

atanh = unary("atanh", math.atanh, aliases=("arctanh",))
atanh.derivatives(self=lambda grad, self: grad / conjugate(1 - self * self))


@pointwise(
    "atan2(Tensor self, Tensor other) -> Tensor",
    aliases=("arctan2",),
    inplace=True,
    promote=Promotion.FLOAT,
    accepts="buif",
)
def atan2(y: Value, x: Value) -> Value:
    return math.atan2(y, x)


@atan2.derivative("self", "other")
def _(grad: Tensor, self: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    square = self * self + other * other
    scaled = grad / aten.where(square == 0, inf, square)
    return scaled * other, -scaled * self
