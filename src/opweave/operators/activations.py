"""Activations. Those that models spend their time in have a fused backward step."""

from __future__ import annotations

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.resolution import Kernel
from opweave.core.geometry import wrap_dim
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.native import math
from opweave.operators.arithmetic import Value, conjugate, no_change
from opweave.operators.declare import Expose, Promotion, composite, pointwise, unary
from opweave.operators.declare.pointwise import Pointwise
from opweave.operators.exponentials import log1p_exp

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_NORMAL_PEAK = 1 / sqrt(2 * pi)
# The approximate GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * sqrt(2 / pi)
_CUBIC = _LINEAR * 0.044715


def _backward(schema: str, accepts: str = "f", **options: Any) -> Callable[[Kernel], Pointwise]:
    out = "grad_input(grad_input)"
    return pointwise(schema, expose=Expose.NOWHERE, out=out, accepts=accepts, **options)


def _activation(schema: str, **options: Any) -> Callable[[Kernel], Pointwise]:
    """By default for floats, with an in-place variant, and public only through `nn.functional`."""
    defaults: Any = {"expose": Expose.NOWHERE, "inplace": True, "accepts": "f"}
    return pointwise(schema, **defaults | options)


def _conjugate_value(x: Value) -> Value:
    return x.conjugate() if math.kind(x) == "c" else x


def _logistic(x: Value) -> Value:
    return 1 / (1 + math.exp(-x))


sigmoid = unary("sigmoid", _logistic)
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


@_activation("silu(Tensor self) -> Tensor", accepts="fc")
def silu(x: Value) -> Value:
    return x / (1 + math.exp(-x))


silu.derivatives(self=lambda grad, self: aten.silu_backward(grad, self))


@_backward("silu_backward(Tensor grad_output, Tensor self) -> Tensor", "fc")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = _logistic(x)
    return grad * _conjugate_value(gate * (1 + x * (1 - gate)))


silu_backward.derivatives(grad_output=lambda grad, self: aten.silu_backward(grad, conjugate(self)))


@silu_backward.derivative("self")
def _(grad: Tensor, grad_output: Tensor, self: Tensor) -> Any:
    gate = self.sigmoid()
    return aten.sigmoid_backward(grad_output, gate) * conjugate(grad * (2 + self * (1 - 2 * gate)))


@_activation('gelu(Tensor self, *, str approximate="none") -> Tensor')
def gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x / (1 + math.exp(x * (-_LINEAR - _CUBIC * x * x)))
    return x * math.normal_cdf(x)


gelu.derivatives(
    self=lambda grad, self, approximate: aten.gelu_backward(grad, self, approximate=approximate)
)


@_backward('gelu_backward(Tensor grad_output, Tensor self, *, str approximate="none") -> Tensor')
def gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    square = x * x
    if approximate == "tanh":
        gate = _logistic(x * (_LINEAR + _CUBIC * square))
        return grad * gate * (1 + x * (1 - gate) * (_LINEAR + 3 * _CUBIC * square))
    density = _NORMAL_PEAK * math.exp_nonpositive(-0.5 * square)
    return grad * (math.normal_cdf(x) + x * density)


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


@_activation(
    "threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor",
    expose=Expose.FUNCTION,
    accepts="uif",
    parameters=("threshold", "value"),
)
def threshold_(x: Value, threshold: Value, value: Value) -> Value:
    return math.where(x <= threshold, value, x)


threshold_.derivatives(
    self=lambda grad, self, threshold: aten.threshold_backward(grad, self, threshold)
)


@_activation(
    "hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor",
    accepts="uif",
    parameters=("min_val", "max_val"),
)
def hardtanh(x: Value, low: Value, high: Value) -> Value:
    return math.clamp(x, low, high)


@hardtanh.check
def _(dtype: dtypes.dtype, x: Tensor, low: Any, high: Any) -> None:
    if dtype.kind == "u" and (low < 0 or high < 0):
        raise RuntimeError(f"the limits {low} and {high} can't be negative for {dtype}")


@hardtanh.derivative("self")
def _(grad: Tensor, self: Tensor, min_val: Any, max_val: Any) -> Any:
    return aten.where((self <= min_val) | (self >= max_val), 0, grad)


@composite("relu6(Tensor self) -> Tensor", expose=Expose.NOWHERE, inplace=True)
def relu6(self: Tensor) -> Any:
    return aten.hardtanh(self, 0, 6)


@_activation("hardsigmoid(Tensor self) -> Tensor")
def hardsigmoid(x: Value) -> Value:
    return math.clamp(x + 3, 0, 6) / 6


hardsigmoid.derivatives(self=lambda grad, self: aten.where(self.abs() < 3, grad / 6, 0))


@_activation("hardswish(Tensor self) -> Tensor")
def hardswish(x: Value) -> Value:
    return x * math.clamp(x + 3, 0, 6) / 6


@hardswish.derivative("self")
def _(grad: Tensor, self: Tensor) -> Any:
    return aten.where(self <= -3, 0, aten.where(self < 3, grad * (self / 3 + 0.5), grad))


@_activation("leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor")
def leaky_relu(x: Value, slope: Value) -> Value:
    return math.where(x > 0, x, x * slope)


leaky_relu.derivatives(
    self=lambda grad, self, negative_slope: aten.where(self > 0, grad, grad * negative_slope)
)


@composite("prelu(Tensor self, Tensor weight) -> Tensor")
def prelu(self: Tensor, weight: Tensor) -> Any:
    if weight._dtype is not self._dtype or not self._dtype.is_floating_point:
        raise RuntimeError(f"expected floats of one dtype, not {self._dtype} and {weight._dtype}")
    channels = self._shape[1] if self.ndim > 1 else 1
    if weight.ndim > 1 or (weight.numel() != 1 and weight.numel() != channels):
        raise RuntimeError(
            f"weight must hold one slope, or one for each of {channels} channels, but has sizes "
            f"{list(weight._shape)}"
        )
    slopes = weight.reshape([weight.numel(), *[1] * (self.ndim - 2)] if self.ndim else [])
    return aten.where(self > 0, self, self * slopes)


@_activation("elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor")
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    # This is expm1, from functions that compile inline.
    curve = math.tanh(x * (0.5 * input_scale)) * (math.exp(x * input_scale) + 1)
    return math.where(x > 0, x * scale, curve * (alpha * scale))


@elu.derivative("self")
def _(grad: Tensor, self: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Any:
    # Without the clamp, an overflow in the unused branch would make the next derivative NaN.
    curve = (self.clamp(max=0) * input_scale).exp() * (alpha * scale * input_scale)
    return grad * aten.where(self <= 0, curve, scale)


@composite("selu(Tensor self) -> Tensor", expose=Expose.FUNCTION, inplace=True)
def selu(self: Tensor) -> Any:
    return aten.elu(self, _SELU_ALPHA, _SELU_SCALE)


@composite("celu(Tensor self, Scalar alpha=1.0) -> Tensor", expose=Expose.FUNCTION, inplace=True)
def celu(self: Tensor, alpha: Any) -> Any:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha can't be 0")
    return aten.elu(self, alpha, 1, 1 / alpha)


def _softplus(x: Value) -> Value:
    return math.maximum(x, 0) + log1p_exp(-abs(x))


@_activation("softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor", inplace=False)
def softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return math.where(x * beta > threshold, x, _softplus(x * beta) / beta)


@softplus.derivative("self")
def _(grad: Tensor, self: Tensor, beta: Any, threshold: Any) -> Any:
    scaled = self * beta
    return aten.where(scaled > threshold, grad, grad * scaled.sigmoid())


@_activation("log_sigmoid(Tensor self) -> Tensor", inplace=False)
def log_sigmoid(x: Value) -> Value:
    return -_softplus(-x)


log_sigmoid.derivatives(self=lambda grad, self: grad * (-self).sigmoid())


@_activation("mish(Tensor self) -> Tensor")
def mish(x: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2), and has reached 1 long before x = 30.
    growth = math.exp(math.minimum(x, 30))
    excess = growth * (growth + 2)
    return x * (excess / (excess + 2))


@mish.derivative("self")
def _(grad: Tensor, self: Tensor) -> Any:
    gate = aten.softplus(self).tanh()
    return grad * (gate + aten.tanh_backward(self * self.sigmoid(), gate))


@_activation(
    "hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor", expose=Expose.BOTH, inplace=False
)
def hardshrink(x: Value, radius: Value) -> Value:
    return math.where(abs(x) <= radius, 0, x)


@_activation("softshrink(Tensor self, Scalar lambd=0.5) -> Tensor", inplace=False)
def softshrink(x: Value, radius: Value) -> Value:
    return x - math.clamp(x, -radius, radius)


@softshrink.check
def _(dtype: dtypes.dtype, x: Tensor, radius: Any) -> None:
    if not 0 <= radius <= finfo(dtype).max:
        raise RuntimeError(f"lambd must be from 0 to {finfo(dtype).max} for {dtype}, not {radius}")


@hardshrink.derivative("self")
@softshrink.derivative("self")
def _(grad: Tensor, self: Tensor, lambd: Any) -> Any:
    return aten.where(self.abs() <= lambd, 0, grad)


@composite("glu(Tensor self, int dim=-1) -> Tensor", expose=Expose.NOWHERE)
def glu(self: Tensor, dim: int) -> Any:
    if not self._shape or not self._dtype.is_floating_point:
        raise RuntimeError(f"expected floats with a dimension, not {self._dtype} of {self.shape}")
    size = self._shape[wrap_dim(dim, self.ndim)]
    if size % 2 != 0:
        raise RuntimeError(f"dimension {dim} can't be halved, since its size is {size}")
    return aten.slice(self, dim, 0, size // 2) * aten.slice(self, dim, size // 2).sigmoid()
