"""Matrix products, convolution, softmax and the norms."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.symbolic import Symbolic
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.lowerings.pointwise import fits_attributes
from opweave.onnx.lowerings.sums import LONGEST_ROW, average, is_float_dot
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value

_PRODUCTS = ("matmul", "mm", "bmm", "_broadcast_bmm")
# Products, softmax and norms lose speed in float64, so only sums longer than this get it.
_LONGEST_IN_FLOAT32 = 2**18


def per_axis(sizes: Shape, rank: int) -> list[int]:
    return [int(each) for each in sizes] * (rank if len(sizes) == 1 else 1)


def _summing(graph: Builder, count: int, compute: Callable[..., Value], *operands: Value) -> Any:
    """`compute`, whose sums have `count` terms, in float64 where they are long."""
    first = operands[0]
    if first.dtype.kind != "f" or first.dtype is dtypes.float64:
        return compute(*operands)

    def in_float64() -> list[Value]:
        return [first.like(compute(*(each.to(dtypes.float64) for each in operands)))]

    return graph.branch(count <= _LONGEST_IN_FLOAT32, lambda: [compute(*operands)], in_float64)[0]


@lowering(*_PRODUCTS, when=lambda x, y: not is_float_dot(x, y))
def _(graph: Builder, x: Value, y: Value) -> Any:
    return _summing(graph, x.shape[-1], partial(graph.op, "MatMul"), x, y)


@rewrite(*_PRODUCTS)
def _(x: Tensor, y: Tensor) -> Any:
    if not x.is_complex():
        return NotImplemented
    return aten.complex(x.real @ y.real - x.imag @ y.imag, x.real @ y.imag + x.imag @ y.real)


@lowering("linear")
def _(graph: Builder, x: Value, weight: Value, bias: Value | None) -> Any:
    if x.ndim == weight.ndim == 2 and x.dtype.kind == "f":
        gemm, rest = partial(graph.op, "Gemm", transB=1), [] if bias is None else [bias]
        return _summing(graph, x.shape[-1], gemm, x, weight, *rest)
    columns = graph.transpose(weight, range(weight.ndim)[::-1])
    product = _summing(graph, x.shape[-1], partial(graph.op, "MatMul"), x, columns)
    return product if bias is None else product + bias


@lowering(
    "addmm",
    when=lambda x, a, b, *factors: (
        fits_attributes(x, *factors)
        or (x._dtype.kind == "f" and all(known(n == 1) for n in factors))
    ),
)
def _(graph: Builder, x: Value, first: Value, second: Value, beta: float, alpha: float) -> Any:
    gemm = partial(graph.op, "Gemm", alpha=float(alpha), beta=float(beta))
    return _summing(graph, first.shape[-1], gemm, first, second, *[x][: beta != 0])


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


@lowering("_softmax", when=lambda x, *_: x.ndim)
def _(graph: Builder, x: Value, dim: int, _: bool) -> Any:
    dim = wrap_dim(dim, x.ndim)
    softmax = partial(graph.op, "Softmax", axis=dim)
    return _summing(graph, x.shape[dim], softmax, x.to(graph.result._dtype))


@lowering("_log_softmax", when=lambda x, *_: x.ndim)
def _(graph: Builder, x: Value, dim: int, _: bool) -> Any:
    dim = wrap_dim(dim, x.ndim)

    def log_softmax(scores: Value) -> Any:
        if scores.dtype is not dtypes.float64:
            return graph.op("LogSoftmax", scores, axis=dim)
        # In float64, the runtime's operator loses NaN.
        shifted = scores - graph.reduce("ReduceMax", scores, [dim], True)
        return shifted - math.log(graph.reduce("ReduceSum", math.exp(shifted), [dim], True))

    return _summing(graph, x.shape[dim], log_softmax, x.to(graph.result._dtype))


def or_filled(graph: Builder, given: Value | None, number: int, x: Value, shape: Shape) -> Any:
    if given is not None:
        return given.to(x.dtype)
    if any(isinstance(size, Symbolic) for size in shape):
        return graph.expand(x.like(number), shape)
    return graph.constant(np.full(shape, number), x.dtype)


def _scaled(unit: Value, weight: Value | None, bias: Value | None) -> Any:
    unit = unit if weight is None else unit * weight
    return unit if bias is None else unit + bias


def _normalised(
    graph: Builder, x: Value, shape: Shape, rank: int, eps: float, *, centred: bool = True
) -> Any:
    """`x`, of `shape`, divided by the root mean square over its last `rank` dimensions."""
    dims = range(len(shape) - rank, len(shape))
    x = x - average(graph, x, shape, dims) if centred else x
    # Runtimes fuse the form with a power into an operator whose epsilon has 32 bits.
    squares = x * x if x.dtype is dtypes.float64 else x**2
    return x / math.sqrt(average(graph, squares, shape, dims) + eps)


def _fits_norm(x: Value, eps: float) -> bool:
    return x.dtype is not dtypes.float64 and not isinstance(eps, Symbolic)


@lowering("layer_norm")
def _(graph: Builder, x: Value, shape: Shape, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    if graph.opset >= 17 and _fits_norm(x, eps):
        scale, rest = or_filled(graph, weight, 1, x, shape), [] if bias is None else [x.like(bias)]
        return graph.op("LayerNormalization", x, scale, *rest, axis=-len(shape), epsilon=float(eps))
    wide = x.to(dtypes.accumulator(x.dtype))
    return _scaled(_normalised(graph, wide, x.shape, len(shape), eps), weight, bias)


@lowering("rms_norm")
def _(graph: Builder, x: Value, shape: Shape, weight: Any, eps: float | None) -> Any:
    wide = dtypes.accumulator(x.dtype)
    eps = float(np.finfo(wide.numpy).eps) if eps is None else eps
    if graph.opset >= 23 and _fits_norm(x, eps) and known(prod(shape) <= LONGEST_ROW):
        scale = or_filled(graph, weight, 1, x, shape)
        return graph.op("RMSNormalization", x, scale, axis=-len(shape), epsilon=float(eps))
    unit = _normalised(graph, x.to(wide), x.shape, len(shape), eps, centred=False)
    return _scaled(unit, weight, None)


@lowering("group_norm")
def _(graph: Builder, x: Value, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    shape = x.shape[0], groups, x.shape[1] // groups * prod(x.shape[2:])
    grouped = graph.op("Reshape", x, graph.ints(shape), allowzero=1)

    def by_operator() -> list[Value]:
        neutral = (or_filled(graph, None, number, x, (groups,)) for number in (1, 0))
        return [graph.op("InstanceNormalization", grouped, *neutral, epsilon=float(eps))]

    def in_float64() -> list[Value]:
        return [x.like(_normalised(graph, grouped.to(dtypes.float64), shape, 1, eps))]

    def if_short() -> Any:
        return graph.branch(graph.has_finite("ReduceSumSquare", x), by_operator, in_float64)

    is_short = _fits_norm(x, eps) and (shape[2] > 0) & (shape[2] <= _LONGEST_IN_FLOAT32)
    unit = graph.reshape(graph.branch(is_short, if_short, in_float64)[0], x.shape)
    across = (
        None if each is None else graph.unsqueeze(each, *range(1, x.ndim - 1))
        for each in (weight, bias)
    )
    return _scaled(unit, *across)


@lowering(
    "batch_norm",
    when=lambda x, weight, bias, mean, *rest: mean is not None and fits_attributes(x, *rest[2:4]),
    results=lambda x, *_: aten.empty_like(x),
)
def batch_norm(
    graph: Builder, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, *options: Any
) -> Any:
    training, momentum, eps, _ = options
    shape, x, channels = x.shape, x.to(mean.dtype), x.shape[1:2]
    operands = or_filled(graph, weight, 1, x, channels), or_filled(graph, bias, 0, x, channels)
    attributes: Any = {
        "epsilon": float(eps),
        "momentum": 1.0 - momentum,
        "training_mode": int(training),
    }
    if training:
        # Runtimes update the statistics in place, and may have merged them with equal weights.
        zero = graph.reduce("ReduceMean", x, range(len(shape)), False) * 0
        mean, variance = mean + zero, variance - zero
    results = [x.dtype] * (3 if training else 1)
    result = graph.op(
        "BatchNormalization", x, *operands, mean, variance, dtype=results, **attributes
    )[0]

    def in_float64() -> list[Value]:
        order = [1, 0, *range(2, len(shape))]
        wide, sizes = graph.transpose(x.to(dtypes.float64), order), tuple(shape[i] for i in order)
        unit = graph.transpose(_normalised(graph, wide, sizes, len(shape) - 1, eps), order)
        across = (graph.unsqueeze(each, *range(1, len(shape) - 1)) for each in operands)
        return [x.like(_scaled(unit, *across))]

    if not training:
        return result
    is_short = graph.tensor(shape[0] * prod(shape[2:]) <= _LONGEST_IN_FLOAT32, dtypes.bool)
    fits = is_short & graph.has_finite("ReduceSumSquare", x)
    return graph.branch(fits, lambda: [result], in_float64)[0]


def _in_float64(name: str, x: Tensor, *args: Any) -> Any:
    """As in eager calls, squares and weighted sums must not overflow where the result fits."""
    if x._dtype is dtypes.float64:
        return NotImplemented
    op = getattr(aten, name).default
    wide = [y.double() if isinstance(y, Tensor) and y._dtype.kind == "f" else y for y in (x, *args)]
    specs = op.declaration.rule(x, *args)
    return tuple(y.to(spec.dtype) for y, spec in zip(op(*wide), specs, strict=True))


for _name in ("_batch_norm_by_batch", "native_group_norm", "nll_loss_forward"):
    rewrite(f"{_name}.default")(partial(_in_float64, _name))
