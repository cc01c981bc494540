"""Sums, products and quotients, element by element."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.declare import Expose, Promotion, composite, pointwise

Value = Any


def conjugate(value: Any) -> Any:
    """The conjugate of a tensor or a number, which gradients of complex operators need."""
    if isinstance(value, Tensor):
        return aten.conj_physical(value) if value._dtype.is_complex else value
    return value.conjugate() if isinstance(value, complex) else value


def _times(value: Any, alpha: Any) -> Any:
    return value if type(alpha) is int and alpha == 1 else value * alpha


@pointwise(
    "add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    "add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor",
    inplace=True,
    out="out",
    numbers=("self", "other"),
    constants={"alpha": (1,)},
)
def add(x: Value, y: Value, alpha: Value) -> Value:
    return x + _times(y, alpha)


add.derivatives(self=lambda grad: grad, other=lambda grad, alpha: _times(grad, conjugate(alpha)))


@pointwise(
    "sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    "sub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor",
    aliases=("subtract",),
    inplace=True,
    out="out",
    numbers=("self", "other"),
    constants={"alpha": (1,)},
)
def sub(x: Value, y: Value, alpha: Value) -> Value:
    return x - _times(y, alpha)


@sub.check
def _(dtype: dtypes.dtype, x: Any, y: Any, alpha: Any) -> None:
    for operand in (x, y):
        if type(operand) is bool or getattr(operand, "_dtype", None) is dtypes.bool:
            raise NotImplementedError("bools can't be subtracted: use ^, ~ or logical_not()")


sub.derivatives(self=lambda grad: grad, other=lambda grad, alpha: -_times(grad, conjugate(alpha)))


@composite(
    "rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    "rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor",
    expose=Expose.FUNCTION,
)
def rsub(self: Tensor, other: Any, alpha: Any) -> Any:
    return aten.sub.Tensor(other, self, alpha=alpha)


@pointwise(
    "mul.Tensor(Tensor self, Tensor other) -> Tensor",
    "mul.Scalar(Tensor self, Scalar other) -> Tensor",
    aliases=("multiply",),
    inplace=True,
    out="out",
    numbers=("self", "other"),
)
def mul(x: Value, y: Value) -> Value:
    return x * y


mul.derivatives(
    self=lambda grad, other: grad * conjugate(other),
    other=lambda grad, self: grad * conjugate(self),
)


@pointwise(
    "div.Tensor(Tensor self, Tensor other) -> Tensor",
    "div.Scalar(Tensor self, Scalar other) -> Tensor",
    aliases=("divide", "true_divide"),
    inplace=True,
    out="out",
    numbers=("self", "other"),
    promote=Promotion.FLOAT,
)
def div(x: Value, y: Value) -> Value:
    return x / y


div.derivatives(
    self=lambda grad, other: grad / conjugate(other),
    other=lambda grad, self, other: -grad * conjugate(self / other / other),
)


@pointwise("neg(Tensor self) -> Tensor", aliases=("negative",), inplace=True, accepts="uifc")
def neg(x: Value) -> Value:
    return -x


neg.derivatives(self=lambda grad: -grad)


@pointwise("exp(Tensor self) -> Tensor", inplace=True, promote=Promotion.FLOAT)
def exp(x: Value) -> Value:
    return math.exp(x)


exp.derivatives(self=lambda grad, result: grad * conjugate(result))
