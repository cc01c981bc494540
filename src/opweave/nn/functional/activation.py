"""Activation functions."""

from __future__ import annotations

import warnings
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch import public
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor

celu_ = public.function("celu_")
elu_ = public.function("elu_")
gelu = public.function("gelu")
hardshrink = public.function("hardshrink")
hardtanh_ = public.function("hardtanh_")
leaky_relu_ = public.function("leaky_relu_")
logsigmoid = public.function("log_sigmoid")
prelu = public.function("prelu")
relu_ = public.function("relu_")
rrelu_ = public.function("rrelu_")
selu_ = public.function("selu_")
softplus = public.function("softplus")
softshrink = public.function("softshrink")
threshold_ = public.function("threshold_")


@overridable
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return (aten.relu_ if inplace else aten.relu)(input)


@overridable
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(x, 0, 6)`."""
    return (aten.relu6_ if inplace else aten.relu6)(input)


@overridable
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return (aten.silu_ if inplace else aten.silu)(input)


@overridable
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return (aten.mish_ if inplace else aten.mish)(input)


@overridable
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it preserves zero mean and unit variance."""
    return (aten.selu_ if inplace else aten.selu)(input)


@overridable
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return (aten.hardsigmoid_ if inplace else aten.hardsigmoid)(input)


@overridable
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return (aten.hardswish_ if inplace else aten.hardswish)(input)


@overridable
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where positive, otherwise `alpha * expm1(x)`."""
    return (aten.elu_ if inplace else aten.elu)(input, alpha)


@overridable
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where positive, otherwise `alpha * expm1(x / alpha)`."""
    return (aten.celu_ if inplace else aten.celu)(input, alpha)


@overridable
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where positive, otherwise `negative_slope * x`."""
    return (aten.leaky_relu_ if inplace else aten.leaky_relu)(input, negative_slope)


@overridable
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu` with random slopes while training, and their mean otherwise."""
    return (aten.rrelu_ if inplace else aten.rrelu)(input, lower, upper, training)


@overridable
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`clamp(x, min_val, max_val)`."""
    if min_val > max_val:
        raise ValueError(f"min_val ({min_val}) cannot be greater than max_val ({max_val})")
    return (aten.hardtanh_ if inplace else aten.hardtanh)(input, min_val, max_val)


@overridable
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` where it exceeds `threshold`, otherwise `value`."""
    return (aten.threshold_ if inplace else aten.threshold)(input, threshold, value)


@overridable
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim` times the sigmoid of the second."""
    return aten.glu(input, dim)


@overridable
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return input / (input.abs() + 1)


@overridable
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return input - input.tanh()


def tanh(input: Tensor) -> Tensor:
    return input.tanh()


def sigmoid(input: Tensor) -> Tensor:
    return input.sigmoid()


def _softmax_dim(input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is not None:
        return dim
    warnings.warn("Implicit dimension choice for softmax is deprecated", stacklevel=stacklevel + 1)
    return 0 if input.ndim in (0, 1, 3) else 1


@overridable
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """`exp(x)`, scaled to sum to one along `dim`."""
    return input.softmax(_softmax_dim(input, dim, _stacklevel), dtype)


@overridable
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """`softmax(-x)`."""
    return (-input).softmax(_softmax_dim(input, dim, _stacklevel), dtype)


@overridable
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """`log(softmax(x))`, without its overflow."""
    return input.log_softmax(_softmax_dim(input, dim, _stacklevel), dtype)


@overridable
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable sample of a category. If `hard`, one-hot with the soft one's gradient."""
    if eps != 1e-10:
        warnings.warn("`eps` is deprecated and has no effect", stacklevel=3)
    waits = logits.new_empty(logits.shape).exponential_()
    if waits.dtype is dtypes.float16:  # the shortest would round to zero, and give NaN
        waits = waits.clamp_min(2**-24)
    soft = ((logits - waits.log()) / tau).softmax(dim)
    if not hard:
        return soft
    one_hot = aten.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return one_hot + (soft - soft.detach())
