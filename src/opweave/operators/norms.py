"""Layer normalisation and RMS normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import norms as kernels
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.softmax import check_floating, check_matches, widened

_Gradients = tuple[Tensor | None, ...]


def _moments_shape(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, bias: Tensor | None
) -> Shape:
    """The shape of the mean and the scale, after checking the arguments."""
    check_floating(input._dtype)
    axes = len(normalized_shape)
    if not axes:
        raise RuntimeError("normalized_shape must have at least one dimension")
    if input._shape[-axes:] != normalized_shape:
        raise RuntimeError(
            f"normalized_shape={list(normalized_shape)} must be the end of the input's size, "
            f"{list(input._shape)}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_floating(parameter._dtype)
            if parameter._shape != normalized_shape:
                raise RuntimeError(
                    f"expected {name} to be of same shape as normalized_shape, "
                    f"{list(normalized_shape)}, but got {list(parameter._shape)}"
                )
    return input._shape[:-axes] + (1,) * axes


def _layer_moments(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, bias: Tensor | None
) -> Spec:
    shape = _moments_shape(input, normalized_shape, weight, bias)
    dtype = (weight if weight is not None else bias if bias is not None else input)._dtype
    if bias is not None and bias._dtype is not dtype:
        raise RuntimeError(f"weight is {dtype}, but bias is {bias._dtype}")
    if dtype is not input._dtype and dtype is not dtypes.accumulator(input._dtype):
        raise RuntimeError(f"mixed dtype: the parameters are {dtype} and the input {input._dtype}")
    return Spec(shape, dtype)


def _trailing(normalized_shape: Shape) -> Shape:
    return tuple(range(-len(normalized_shape), 0))


def _normalised(x: Tensor, dims: Shape, weight: Tensor | None, eps: Any) -> tuple[Tensor, Tensor]:
    scale = ((x * x).mean(dims, True) + eps).rsqrt()
    return x * scale if weight is None else x * scale * weight, scale


def _composed_gradients(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    rstd: Tensor,
    parameters: Sequence[Tensor | None],
    output_mask: Sequence[bool],
    *,
    centred: bool,
) -> _Gradients:
    """The gradients of the input, the weight and, if there is such a parameter, the bias."""
    dims, grad, x = _trailing(normalized_shape), widened(grad_out), widened(input)
    if centred:
        x = x - x.mean(dims, True)
    # The saved scale supplies the value, since eps is not known here; `spread` its derivatives.
    spread, saved = (x * x).mean(dims, True), widened(rstd.detach())
    scale = saved * (1 + (spread - spread.detach()) * saved * saved).rsqrt()
    unit = x * scale
    weighted = grad if parameters[0] is None else grad * parameters[0]
    inner = weighted - unit * (weighted * unit).mean(dims, True)
    if centred:
        inner = inner - weighted.mean(dims, True)
    results = [(inner * scale).to(input._dtype) if output_mask[0] else None]
    for parameter, terms, wanted in zip(
        parameters, (grad * unit, grad), output_mask[1:], strict=False
    ):
        if wanted and parameter is not None:
            results.append(terms.sum_to_size(normalized_shape).to(parameter._dtype))
        else:
            results.append(None)
    return tuple(results)


def _gradient_specs(tensors: Sequence[Tensor | None], output_mask: Sequence[bool]) -> Any:
    return tuple(
        Spec(tensor._shape, tensor._dtype) if wanted and tensor is not None else None
        for tensor, wanted in zip(tensors, output_mask, strict=True)
    )


@primitive(
    "native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias,"
    " float eps) -> (Tensor, Tensor, Tensor)"
)
def native_layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Spec, Spec, Spec]:
    moments = _layer_moments(input, normalized_shape, weight, bias)
    return Spec(input._shape, input._dtype), moments, moments


@native_layer_norm.kernel
def _(
    out: Any, input: Array, shape: Shape, weight: Array | None, bias: Array | None, eps: float
) -> Any:
    return kernels.normalise(input, len(shape), weight, bias, eps, out[1].dtype.numpy, centred=True)


@native_layer_norm.decomposition
def _(
    input: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, dims, moments = widened(input), _trailing(shape), _layer_moments(input, shape, weight, bias)
    mean = x.mean(dims, True)
    out, scale = _normalised(x - mean, dims, weight, eps)
    out = out if bias is None else out + bias
    return out.to(input._dtype), mean.detach().to(moments.dtype), scale.detach().to(moments.dtype)


@native_layer_norm.derivative("input", "weight", "bias")
def _(
    grad: Tensor,
    needs: Sequence[bool],
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    result1: Tensor,
    result2: Tensor,
) -> _Gradients:
    return aten.native_layer_norm_backward(
        grad, input, normalized_shape, result1, result2, weight, bias, needs
    )


@primitive(
    "native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape,"
    " Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)",
    expose=Expose.NOWHERE,
)
def native_layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> Any:
    moments = _layer_moments(input, normalized_shape, weight, bias)
    check_matches("grad_out", grad_out, input._shape, input._dtype)
    check_matches("mean", mean, moments.shape, moments.dtype)
    check_matches("rstd", rstd, moments.shape, moments.dtype)
    return _gradient_specs((input, weight, bias), output_mask)


@native_layer_norm_backward.kernel
def _(
    out: Any,
    grad: Array,
    input: Array,
    shape: Shape,
    mean: Array,
    rstd: Array,
    weight: Any,
    *_: Any,
) -> Any:
    return kernels.normalise_backward(grad, input, len(shape), mean, rstd, weight)


@native_layer_norm_backward.decomposition
def _(
    grad: Tensor,
    input: Tensor,
    shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> _Gradients:
    return _composed_gradients(grad, input, shape, rstd, (weight, bias), output_mask, centred=True)


@composite(
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None,"
    " float eps=1e-05, bool cudnn_enable=True) -> Tensor",
    out=False,
)
def layer_norm(
    input: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    return aten.native_layer_norm.default(input, shape, weight, bias, eps)[0]


def _rms_eps(dtype: dtypes.dtype, eps: float | None) -> float:
    return float(np.finfo(dtypes.accumulator(dtype).numpy).eps) if eps is None else eps


@primitive(
    "_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps)"
    " -> (Tensor, Tensor)",
    out=False,
)
def _fused_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float | None
) -> tuple[Spec, Spec]:
    shape = _moments_shape(input, normalized_shape, weight, None)
    return Spec(input._shape, input._dtype), Spec(shape, dtypes.accumulator(input._dtype))


@_fused_rms_norm.kernel
def _(out: Any, input: Array, shape: Shape, weight: Array | None, eps: float | None) -> Any:
    dtype = out[1].dtype
    result, _, scales = kernels.normalise(
        input, len(shape), weight, None, _rms_eps(dtype, eps), dtype.numpy, centred=False
    )
    return result, scales


@_fused_rms_norm.decomposition
def _(input: Tensor, shape: Shape, weight: Tensor | None, eps: float | None) -> Any:
    out, scale = _normalised(widened(input), _trailing(shape), weight, _rms_eps(input._dtype, eps))
    return out.to(input._dtype), scale.detach()


@_fused_rms_norm.derivative("input", "weight")
def _(
    grad: Tensor,
    needs: Sequence[bool],
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    result1: Tensor,
) -> _Gradients:
    return aten._fused_rms_norm_backward(grad, input, normalized_shape, result1, weight, needs)


@primitive(
    "_fused_rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor rstd,"
    " Tensor? weight, bool[2] output_mask) -> (Tensor, Tensor)",
    expose=Expose.NOWHERE,
    out=False,
)
def _fused_rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
) -> Any:
    shape = _moments_shape(input, normalized_shape, weight, None)
    check_matches("grad_out", grad_out, input._shape, input._dtype)
    check_matches("rstd", rstd, shape, dtypes.accumulator(input._dtype))
    return _gradient_specs((input, weight), output_mask)


@_fused_rms_norm_backward.kernel
def _(out: Any, grad: Array, input: Array, shape: Shape, rstd: Array, weight: Any, _: Any) -> Any:
    return kernels.normalise_backward(grad, input, len(shape), None, rstd, weight)[:2]


@_fused_rms_norm_backward.decomposition
def _(
    grad: Tensor, input: Tensor, shape: Shape, rstd: Tensor, weight: Tensor | None, output_mask: Any
) -> _Gradients:
    return _composed_gradients(grad, input, shape, rstd, (weight,), output_mask, centred=False)


@composite(
    "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None)"
    " -> Tensor",
    out=False,
)
def rms_norm(input: Tensor, shape: Shape, weight: Tensor | None, eps: float | None) -> Tensor:
    if len(input._shape) < len(shape):
        raise ValueError(f"the input needs at least {len(shape)} dimensions, but has {input.ndim}")
    return aten._fused_rms_norm.default(input, shape, weight, eps)[0]
