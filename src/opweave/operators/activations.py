"""The activations that models spend their time in, each with a fused backward step."""

from __future__ import annotations

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.resolution import Kernel
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value, conjugate, no_change
from opweave.operators.declare import Expose, Promotion, pointwise, unary
from opweave.operators.declare.pointwise import Pointwise

_NORMAL_PEAK = 1 / sqrt(2 * pi)
# The approximate GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * sqrt(2 / pi)
_CUBIC = _LINEAR * 0.044715


def _backward(schema: str, accepts: str = "f", **options: Any) -> Callable[[Kernel], Pointwise]:
    out = "grad_input(grad_input)"
    return pointwise(schema, expose=Expose.NOWHERE, out=out, accepts=accepts, **options)


def _conjugate_value(x: Value) -> Value:
    return x.conjugate() if math.kind(x) == "c" else x


def logistic(x: Value) -> Value:
    return 1 / (1 + math.exp(-x))


sigmoid = unary("sigmoid", logistic)
sigmoid.derivatives(self=lambda grad, result: aten.sigmoid_backward(grad, result))


@_backward("sigmoid_backward(Tensor grad_output, Tensor output) -> Tensor", "fc")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * _conjugate_value((1 - y) * y)


sigmoid_backward.derivatives(
    grad_output=lambda grad, output: aten.sigmoid_backward(grad, conjugate(output)),
    output=lambda grad, grad_output, output: conjugate(grad * (1 - 2 * output)) * grad_output,
)


@_backward("tanh_backward(Tensor grad_output, Tensor output) -> Tensor", "fc")
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * _conjugate_value(1 - y * y)


tanh_backward.derivatives(
    grad_output=lambda grad, output: aten.tanh_backward(grad, conjugate(output)),
    output=lambda grad, grad_output, output: conjugate(grad * -2 * output) * grad_output,
)

relu = unary("relu", lambda x: math.maximum(x, 0), promote=Promotion.SAME, accepts="uif")
relu.derivatives(self=lambda grad, result: aten.threshold_backward(grad, result, 0))


@_backward(
    "threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor",
    "uif",
    parameters=("threshold",),
)
def threshold_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return math.where(x <= threshold, 0, grad)


threshold_backward.derivatives(
    grad_output=lambda grad, self, threshold: aten.threshold_backward(grad, self, threshold),
    self=no_change,
)

silu = unary(
    "silu",
    lambda x: x / (1 + math.exp(-x)),
    expose=Expose.NOWHERE,
    promote=Promotion.SAME,
    accepts="fc",
)
silu.derivatives(self=lambda grad, self: aten.silu_backward(grad, self))


@_backward("silu_backward(Tensor grad_output, Tensor self) -> Tensor")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = logistic(x)
    return grad * gate * (1 + x * (1 - gate))


silu_backward.derivatives(grad_output=lambda grad, self: aten.silu_backward(grad, self))


@silu_backward.derivative("self")
def _(grad: Tensor, grad_output: Tensor, self: Tensor) -> Any:
    gate = self.sigmoid()
    return aten.sigmoid_backward(grad * grad_output, gate) * (2 + self * (1 - 2 * gate))


@pointwise(
    'gelu(Tensor self, *, str approximate="none") -> Tensor',
    expose=Expose.NOWHERE,
    inplace=True,
    accepts="f",
)
def gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x / (1 + math.exp(x * (-_LINEAR - _CUBIC * x * x)))
    return 0.5 * x * (1 + math.erf(x * sqrt(0.5)))


gelu.derivatives(
    self=lambda grad, self, approximate: aten.gelu_backward(grad, self, approximate=approximate)
)


@_backward('gelu_backward(Tensor grad_output, Tensor self, *, str approximate="none") -> Tensor')
def gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    square = x * x
    if approximate == "tanh":
        gate = logistic(x * (_LINEAR + _CUBIC * square))
        return grad * gate * (1 + x * (1 - gate) * (_LINEAR + 3 * _CUBIC * square))
    density = _NORMAL_PEAK * math.exp_nonpositive(-0.5 * square)
    return grad * (0.5 * (1 + math.erf(x * sqrt(0.5))) + x * density)


@gelu.check
@gelu_backward.check
def _(dtype: dtypes.dtype, *args: Any) -> None:
    if args[-1] not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', not {args[-1]!r}")


@gelu_backward.derivative("grad_output")
def _(grad: Tensor, self: Tensor, approximate: str) -> Any:
    return aten.gelu_backward(grad, self, approximate=approximate)


@gelu_backward.derivative("self")
def _(grad: Tensor, grad_output: Tensor, self: Tensor, approximate: str) -> Any:
    square = self * self
    if approximate == "none":
        return grad * grad_output * _NORMAL_PEAK * (-0.5 * square).exp() * (2 - square)
    gate = (self * (_LINEAR + _CUBIC * square)).sigmoid()
    slope = _LINEAR + 3 * _CUBIC * square
    bend = 2 * slope + 6 * _CUBIC * square + self * (1 - 2 * gate) * slope * slope
    return aten.sigmoid_backward(grad * grad_output, gate) * bend


erf = unary("erf", math.erf, accepts="buif")
erf.derivatives(self=lambda grad, self: grad * (2 / sqrt(pi)) * (-self * self).exp())
