"""Matrix products, convolution, softmax and the norms."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value

_PRODUCTS = ("matmul", "mm", "bmm", "_broadcast_bmm")


def per_axis(sizes: Shape, rank: int) -> list[int]:
    return [int(each) for each in sizes] * (rank if len(sizes) == 1 else 1)


@lowering(*_PRODUCTS)
def _(graph: Builder, x: Value, y: Value) -> Any:
    return graph.op("MatMul", x, y)


@rewrite(*_PRODUCTS)
def _(x: Tensor, y: Tensor) -> Any:
    if not x.is_complex():
        return NotImplemented
    return aten.complex(x.real @ y.real - x.imag @ y.imag, x.real @ y.imag + x.imag @ y.real)


@lowering("linear")
def _(graph: Builder, x: Value, weight: Value, bias: Value | None) -> Any:
    if x.ndim == weight.ndim == 2 and x.dtype.kind == "f":
        return graph.op("Gemm", x, weight, *[bias][: bias is not None], transB=1)
    product = graph.op("MatMul", x, graph.transpose(weight, range(weight.ndim)[::-1]))
    return product if bias is None else product + bias


@lowering(
    "addmm",
    when=lambda x, a, b, *factors: (
        x._dtype.kind == "f" and not any(isinstance(each, Symbolic) for each in factors)
    ),
)
def _(graph: Builder, x: Value, first: Value, second: Value, beta: float, alpha: float) -> Any:
    return graph.op("Gemm", first, second, *[x][: beta != 0], alpha=float(alpha), beta=float(beta))


@lowering("linalg_det")
def _(graph: Builder, x: Value) -> Any:
    return graph.op("Det", x)


@lowering("convolution", when=lambda x, *_: x._dtype.kind == "f")
def _(graph: Builder, x: Value, weight: Value, bias: Value | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = weight.ndim - 2
    attributes: dict[str, Any] = {
        "strides": per_axis(stride, rank),
        "pads": per_axis(padding, rank) * 2,
        "dilations": per_axis(dilation, rank),
        "group": int(groups),
    }
    if transposed:
        # Runtimes want less output padding than stride, so as much as can be is cropped less.
        rows = list(zip(attributes["pads"], per_axis(output_padding, rank), strict=False))
        attributes["pads"][rank:] = [max(pad - extra, 0) for pad, extra in rows]
        attributes["output_padding"] = [max(extra - pad, 0) for pad, extra in rows]
        if any(map(operator.ge, attributes["output_padding"], attributes["strides"])):
            raise NotImplementedError("its output_padding must be less than stride + padding")
    op_type = "ConvTranspose" if transposed else "Conv"
    return graph.op(op_type, x, weight, *[bias][: bias is not None], **attributes)


for _name, _op_type in (("_softmax", "Softmax"), ("_log_softmax", "LogSoftmax")):

    @lowering(_name, when=lambda x, *_: x.ndim)
    def _(graph: Builder, x: Value, dim: int, _: bool, op_type: str = _op_type) -> Any:
        return graph.op(op_type, x.to(graph.result._dtype), axis=wrap_dim(dim, x.ndim))


def _or_filled(graph: Builder, given: Value | None, number: int, x: Value, shape: Shape) -> Any:
    if given is not None:
        return given.to(x.dtype)
    if any(isinstance(size, Symbolic) for size in shape):
        return graph.expand(x.like(number), shape)
    return graph.constant(np.full(shape, number), x.dtype)


def _scaled(unit: Value, weight: Value | None, bias: Value | None) -> Any:
    unit = unit if weight is None else unit * weight
    return unit if bias is None else unit + bias


def _by_root_mean_square(graph: Builder, x: Value, axes: Any, eps: float) -> Any:
    return x / math.sqrt(graph.reduce("ReduceMean", x**2, axes, True) + eps)


@lowering("layer_norm")
def _(graph: Builder, x: Value, shape: Shape, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    if graph.opset >= 17:
        scale, rest = _or_filled(graph, weight, 1, x, shape), [] if bias is None else [x.like(bias)]
        return graph.op("LayerNormalization", x, scale, *rest, axis=-len(shape), epsilon=float(eps))
    wide, axes = x.to(dtypes.accumulator(x.dtype)), range(-len(shape), 0)
    centred = wide - graph.reduce("ReduceMean", wide, axes, True)
    return _scaled(_by_root_mean_square(graph, centred, axes, eps), weight, bias)


@lowering("rms_norm")
def _(graph: Builder, x: Value, shape: Shape, weight: Any, eps: float | None) -> Any:
    wide = dtypes.accumulator(x.dtype)
    eps = float(np.finfo(wide.numpy).eps if eps is None else eps)
    if graph.opset >= 23:
        scale = _or_filled(graph, weight, 1, x, shape)
        return graph.op("RMSNormalization", x, scale, axis=-len(shape), epsilon=eps)
    return _scaled(
        _by_root_mean_square(graph, x.to(wide), range(-len(shape), 0), eps), weight, None
    )


@lowering("group_norm")
def _(graph: Builder, x: Value, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    neutral = (_or_filled(graph, None, number, x, (groups,)) for number in (1, 0))
    grouped = graph.op("Reshape", x, graph.ints((0, groups, -1)))
    unit = graph.reshape(
        graph.op("InstanceNormalization", grouped, *neutral, epsilon=float(eps)), x.shape
    )
    across = (
        None if each is None else graph.unsqueeze(each, *range(1, x.ndim - 1))
        for each in (weight, bias)
    )
    return _scaled(unit, *across)


@lowering(
    "batch_norm",
    when=lambda x, weight, bias, mean, *_: mean is not None,
    results=lambda x, *_: aten.empty_like(x),
)
def _(
    graph: Builder, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, *options: Any
) -> Any:
    training, momentum, eps, _ = options
    x, channels = x.to(mean.dtype), mean.shape
    operands = _or_filled(graph, weight, 1, x, channels), _or_filled(graph, bias, 0, x, channels)
    attributes: Any = {
        "epsilon": float(eps),
        "momentum": 1.0 - momentum,
        "training_mode": int(training),
    }
    if training:
        # Runtimes update the statistics in place, and may have merged them with equal weights.
        zero = graph.reduce("ReduceMean", x, range(len(graph.result._shape)), False) * 0
        mean, variance = mean + zero, variance - zero
    results = [x.dtype] * (3 if training else 1)
    return graph.op(
        "BatchNormalization", x, *operands, mean, variance, dtype=results, **attributes
    )[0]
