"""Sums, products and quotients, element by element."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.promotion import result_type
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.declare import Expose, Promotion, composite, pointwise, unary

Value = Any


def conjugate(value: Any) -> Any:
    """The conjugate of a tensor or a number, which gradients of complex operators need."""
    if isinstance(value, Tensor):
        return aten.conj_physical(value) if value._dtype.is_complex else value
    return value.conjugate() if isinstance(value, complex) else value


def no_change(grad: Tensor) -> Any:
    """The gradient of a function that is constant between its jumps."""
    return aten.zeros_like(grad)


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


@composite("positive(Tensor(a) self) -> Tensor(a)")
def positive(self: Tensor) -> Tensor:
    if self._dtype is dtypes.bool:
        raise RuntimeError("unary + is not defined for bools")
    return self


reciprocal = unary("reciprocal", lambda x: 1 / x)
reciprocal.derivatives(self=lambda grad, result: -grad * conjugate(result * result))

abs_ = unary("abs", math.abs, aliases=("absolute",), promote=Promotion.REAL, accepts="uifc")
abs_.derivatives(self=lambda grad, self: grad * self.sgn())


def _sign(x: Value) -> Value:
    if math.kind(x) == "c":
        return math.where(x == 0, 0, x / abs(x))
    positive = math.cast_like(x > 0, x)
    return positive if math.kind(x) in "bu" else positive - math.cast_like(x < 0, x)


sign = unary("sign", _sign, promote=Promotion.SAME, accepts="buif")
sign.derivatives(self=no_change)

sgn = unary("sgn", _sign, promote=Promotion.SAME)


@sgn.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor) -> Any:
    if not self._dtype.is_complex:
        return no_change(grad)
    turn = aten.imag(grad * conjugate(result))
    return aten.where(self == 0, 0, result * 1j * turn / self.abs())


@pointwise(
    "addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    inplace=True,
    accepts="uifc",
    constants={"value": (1,)},
)
def addcmul(x: Value, first: Value, second: Value, value: Value) -> Value:
    return x + _times(first, value) * second


addcmul.derivatives(
    self=lambda grad: grad,
    tensor1=lambda grad, tensor2, value: grad * conjugate(_times(tensor2, value)),
    tensor2=lambda grad, tensor1, value: grad * conjugate(_times(tensor1, value)),
)


@pointwise(
    "addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    inplace=True,
    accepts="fc",
    constants={"value": (1,)},
)
def addcdiv(x: Value, dividend: Value, divisor: Value, value: Value) -> Value:
    return x + _times(dividend, value) / divisor


@addcdiv.check
def _(dtype: dtypes.dtype, x: Tensor, dividend: Tensor, divisor: Tensor, value: Any) -> None:
    if dividend._dtype.kind not in "fc" and divisor._dtype.kind not in "fc":
        raise RuntimeError(
            f"can't divide {dividend._dtype} by {divisor._dtype}: convert one of them to a float"
        )


addcdiv.derivatives(
    self=lambda grad: grad,
    tensor1=lambda grad, tensor2, value: grad * conjugate(value / tensor2),
    tensor2=lambda grad, tensor1, tensor2, value: (
        -grad * conjugate(_times(tensor1, value) / tensor2 / tensor2)
    ),
)


@pointwise(
    "lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor",
    "lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor",
    inplace=True,
    accepts="fc",
    parameters=("weight",),
)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    # Measuring from the nearer end makes the weights 0 and 1 exact.
    is_near_start = abs(weight) < 0.5
    step = math.where(is_near_start, weight, weight - 1)
    return math.where(is_near_start, start, end) + step * (end - start)


@lerp.check
def _(dtype: dtypes.dtype, start: Tensor, end: Tensor, weight: Any) -> None:
    if end._dtype is not start._dtype:
        raise RuntimeError(f"expected dtype {start._dtype} for end, but got {end._dtype}")
    if isinstance(weight, Tensor) and weight._shape and weight._dtype is not start._dtype:
        raise RuntimeError(f"expected dtype {start._dtype} for weight, but got {weight._dtype}")
    if not dtype.is_complex and result_type(weight).is_complex:
        raise RuntimeError(f"weight can't be complex for tensors of {dtype}")


lerp.derivatives(
    self=lambda grad, weight: grad * conjugate(1 - weight),
    end=lambda grad, weight: grad * conjugate(weight),
    weight=lambda grad, self, end: grad * conjugate(end - self),
)
