"""The checks and composed formulas that batch and group normalisation share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor
from opweave.operators.declare import Spec
from opweave.operators.softmax import check_floating, check_matches, widened
from opweave.operators.spatial.layout import spec_like


def parameter_dtype(input: Tensor, **parameters: Tensor | None) -> dtypes.dtype:
    """Check the tensors that hold a value for each channel, and give their common dtype."""
    check_floating(input._dtype)
    if len(input._shape) < 2:
        raise RuntimeError(f"expected an input with channels, but got size {list(input._shape)}")
    dtype, shape = None, input._shape[1:2]
    for name, parameter in parameters.items():
        if parameter is not None:
            dtype = dtype or parameter._dtype
            check_matches(name, parameter, shape, dtype)
    if dtype is input._dtype:
        return dtype
    if dtype not in (None, dtypes.accumulator(input._dtype)):
        raise RuntimeError(f"mixed dtype: the parameters are {dtype} and the input {input._dtype}")
    return dtype or input._dtype


def gradient_specs(grad: Tensor, input: Tensor, dtype: dtypes.dtype, mask: Sequence[bool]) -> Any:
    check_matches("grad_out", grad, input._shape, input._dtype)
    channels = Spec(input._shape[1:2], dtype)
    specs = (spec_like(input, input._shape), channels, channels)
    return tuple(spec if wanted else None for spec, wanted in zip(specs, mask, strict=True))


def across(values: Tensor, input: Tensor) -> Tensor:
    """A value for each channel, ready to broadcast against `input`."""
    return widened(values).reshape(values._shape + (1,) * (input.ndim - 2))


def other_dims(input: Tensor) -> Shape:
    return (0, *range(2, input.ndim))


def rescaled(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    unit = unit if weight is None else unit * across(weight, unit)
    return unit if bias is None else unit + across(bias, unit)


def standardised(x: Tensor, dims: Shape, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance, and its mean, inverse deviation and variance."""
    x = widened(x)
    mean = x.mean(dims, True)
    centred = x - mean
    variance = (centred * centred).mean(dims, True)
    scale = (variance + eps).rsqrt()
    return centred * scale, mean, scale, variance


def through_standardising(
    grad: Tensor, x: Tensor, dims: Shape, saved_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, given that of `standardised(x)`; and `standardised(x)` itself."""
    x, saved = widened(x), widened(saved_scale.detach())
    x = x - x.mean(dims, True)
    # The saved scale supplies the value, since eps is not known here; `spread` its derivatives.
    spread = (x * x).mean(dims, True)
    scale = saved * (1 + (spread - spread.detach()) * saved * saved).rsqrt()
    unit = x * scale
    return (grad - grad.mean(dims, True) - unit * (grad * unit).mean(dims, True)) * scale, unit


def composed_gradients(specs: Any, of_input: Tensor, grad: Tensor, unit: Tensor) -> Any:
    """The gradients of the input, weight and bias that `specs` asks for."""
    dims = other_dims(grad)
    results = (of_input, (grad * unit).sum(dims), widened(grad).sum(dims))
    return tuple(spec and each.to(spec.dtype) for spec, each in zip(specs, results, strict=True))
