"""Pointwise operators. Most need no lowering: their formulas run on the graph's values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, pi, sqrt
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.overload import OpOverload
from opweave.core.symbolic import Symbolic
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering
from opweave.onnx.values import Complex, Value

# These lose nothing by working in a 16-bit float: the first round once, the others only choose.
_ONE_STEP = {"add", "sub", "mul", "div"}
_CHOICES = {"neg", "abs", "where", "masked_fill", "clamp", "maximum", "minimum"}


def _is_exact_in(dtype: dtypes.dtype, operand: Any) -> bool:
    if isinstance(operand, Value):
        return operand.dtype in (dtype, dtypes.bool)
    with np.errstate(all="ignore"):
        return isinstance(operand, int | float) and float(dtype.numpy.type(operand)) == operand


def _holding(dtype: dtypes.dtype, operands: Sequence[Any]) -> dtypes.dtype:
    """A type in which integers compare exactly with Python's, which must not wrap."""
    for each in (dtype, dtypes.int64):
        limits = np.iinfo(each.numpy)
        if all(limits.min <= x <= limits.max for x in operands if type(x) is int):
            return dtypes.int64 if any(isinstance(x, Symbolic) for x in operands) else each
    raise NotImplementedError("it compares with an integer of more than 64 bits")


def _as_factor(operand: Any) -> Any:
    return (
        operand.as_gate if isinstance(operand, Value) and operand.as_gate is not None else operand
    )


def by_formula(graph: Builder, op: OpOverload, fakes: Sequence[Any], args: Sequence[Any]) -> Any:
    declared = op.declaration
    if declared.numpy_only:
        raise NotImplementedError("it has no lowering")
    plan, values = declared.plan(op._schema.arguments, fakes), list(args)
    if declared.name == "mul":
        values = [_as_factor(each) for each in values]
    stays_narrow = plan.dtype.kind == "f" and (
        declared.name in _CHOICES
        or (
            declared.name in _ONE_STEP
            and len(plan.operands) == 2
            and all(_is_exact_in(plan.dtype, args[index]) for index in plan.operands)
        )
    )
    for index, dtype in plan.operands.items():
        if plan.compared and dtype.kind in "iu":
            dtype = _holding(dtype, args)
        values[index] = graph.tensor(
            values[index], plan.dtype if stays_narrow and dtype.kind == "f" else dtype
        )
    return declared.formula(*values)


def _is_float(x: Any, *_: Any) -> bool:
    return x._dtype.kind == "f"


def _has_fixed_options(x: Any, *options: Any) -> bool:
    return _is_float(x) and not any(isinstance(each, Symbolic) for each in options)


def fits_attributes(x: Any, *options: Any) -> bool:
    """Whether a node's attributes can hold the options. They are fixed, and have 32 bits."""
    return _has_fixed_options(x, *options) and x._dtype is not dtypes.float64


def _activation(name: str, op_type: str, *attributes: str, **fixed: float) -> None:
    @lowering(name, when=fits_attributes)
    def lower(graph: Builder, x: Value, *options: float) -> Any:
        given = dict(zip(attributes, map(float, options), strict=True))
        return graph.op(op_type, x, **given, **fixed)


lowering("relu", when=_is_float)(lambda graph, x: graph.op("Relu", x))
_activation("hardswish", "HardSwish")
_activation("hardsigmoid", "HardSigmoid", alpha=1 / 6, beta=0.5)
_activation("leaky_relu", "LeakyRelu", "alpha")


@lowering("elu", when=lambda x, *options: fits_attributes(x, *options) and options[2] == 1)
def _(graph: Builder, x: Value, alpha: float, scale: float, _: float) -> Any:
    if scale == 1:
        return graph.op("Elu", x, alpha=float(alpha))
    return graph.op("Selu", x, alpha=float(alpha), gamma=float(scale))


@lowering("sigmoid", when=fits_attributes)
def _(graph: Builder, x: Value) -> Any:
    # Runtimes round the operator's small results to 0, whose logarithm is infinite.
    result = x.like(1 / (1 + math.exp(-x.to(dtypes.float32))))
    result.as_gate = graph.op("Sigmoid", x)
    return result


@lowering("silu", when=fits_attributes)
def _(graph: Builder, x: Value) -> Any:
    return x * graph.op("Sigmoid", x)


@lowering("gelu", when=fits_attributes)
def _(graph: Builder, x: Value, approximate: str) -> Any:
    if graph.opset >= 20:
        return graph.op("Gelu", x, approximate=approximate)
    # Spelled as runtimes expect it, so that they fuse it again.
    if approximate == "tanh":
        return x * 0.5 * (math.tanh((x + x**3 * 0.044715) * sqrt(2 / pi)) + 1)
    return x * (math.erf(x / sqrt(2)) + 1) * 0.5


def _has_ordered_bounds(x: Any, *bounds: Any) -> bool:
    return _is_float(x) and not any(isinstance(each, float) and each != each for each in bounds)


@lowering("hardtanh", "clamp.default", when=_has_ordered_bounds)
def _(graph: Builder, x: Value, low: Any, high: Any) -> Any:
    # A missing bound would be the largest finite number.
    bounds = -inf if low is None else low, inf if high is None else high
    return graph.op("Clip", x, *map(x.like, bounds))


@lowering(
    "pow.Tensor_Scalar", when=lambda x, power: _has_fixed_options(x, power) and power in (2, 3)
)
def _(graph: Builder, x: Value, exponent: float) -> Any:
    return x**exponent  # and no product, which would hide a norm or a GELU from runtimes


def _division(name: str, formula: Callable[[Value, Value], Any]) -> None:
    # Their own formulas read the divisor, to refuse a zero.
    @lowering(name)
    def lower(graph: Builder, *operands: Any) -> Any:
        dtype = dtypes.accumulator(graph.result._dtype)
        return formula(*(graph.tensor(each, dtype) for each in operands))


_division("floor_divide", Value.__floordiv__)
_division("remainder", Value.__mod__)
_division("fmod", math.fmod)
_division("_trunc_divide", lambda x, y: math.trunc(x / y))


@lowering("ldexp")
def _(graph: Builder, x: Value, exponent: Value) -> Any:
    # In three steps, because the power alone may overflow where the product does not.
    x = graph.tensor(x, dtypes.accumulator(graph.result._dtype))
    widest = 3 * (np.finfo(x.element).maxexp - 4)
    exponent = math.clamp(x.like(exponent), -widest, widest)
    third = math.trunc(exponent / 3)
    return x * math.exp2(third) * math.exp2(third) * math.exp2(exponent - 2 * third)


@lowering("complex")
def _(graph: Builder, real: Value, imag: Value) -> Any:
    return Complex(graph.expand(real, graph.result._shape), graph.expand(imag, graph.result._shape))


@lowering("_neg_view", complex="whole")
def _(graph: Builder, x: Any) -> Any:
    return -x


@lowering("_conj_physical", "_conj", complex="whole")
def _(graph: Builder, x: Any) -> Any:
    return x.conjugate() if isinstance(x, Complex) else x
