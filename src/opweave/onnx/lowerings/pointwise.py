"""Pointwise operators. Most need no lowering: their formulas run on the graph's values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import pi, sqrt
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.overload import OpOverload
from opweave.core.symbolic import Symbolic
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering
from opweave.onnx.values import Complex, Value

# These round once, so they lose nothing by working in a 16-bit float.
_ONE_STEP = {
    *("add", "sub", "mul", "div", "neg", "abs"),
    *("where", "masked_fill", "clamp", "maximum", "minimum"),
}


def by_formula(graph: Builder, op: OpOverload, fakes: Sequence[Any], args: Sequence[Any]) -> Any:
    declared = op.declaration
    if declared.numpy_only:
        raise NotImplementedError("it has no lowering")
    plan, values = declared.plan(op._schema.arguments, fakes), list(args)
    stays_narrow = declared.name in _ONE_STEP and plan.dtype.kind == "f"
    for index, dtype in plan.operands.items():
        values[index] = graph.tensor(
            args[index], plan.dtype if stays_narrow and dtype.kind == "f" else dtype
        )
    return declared.formula(*values)


def _is_float(x: Any, *_: Any) -> bool:
    return x._dtype.kind == "f"


def _has_fixed_options(x: Any, *options: Any) -> bool:
    return _is_float(x) and not any(isinstance(each, Symbolic) for each in options)


def _activation(name: str, op_type: str, *attributes: str, **fixed: float) -> None:
    @lowering(name, when=_has_fixed_options)
    def lower(graph: Builder, x: Value, *options: float) -> Any:
        given = dict(zip(attributes, map(float, options), strict=True))
        return graph.op(op_type, x, **given, **fixed)


_activation("relu", "Relu")
_activation("sigmoid", "Sigmoid")
_activation("hardswish", "HardSwish")
_activation("hardsigmoid", "HardSigmoid", alpha=1 / 6, beta=0.5)
_activation("leaky_relu", "LeakyRelu", "alpha")


@lowering("elu", when=lambda x, *options: _has_fixed_options(x, *options) and options[2] == 1)
def _(graph: Builder, x: Value, alpha: float, scale: float, _: float) -> Any:
    if scale == 1:
        return graph.op("Elu", x, alpha=float(alpha))
    return graph.op("Selu", x, alpha=float(alpha), gamma=float(scale))


@lowering("silu")
def _(graph: Builder, x: Value) -> Any:
    return x * graph.op("Sigmoid", x)


@lowering("gelu")
def _(graph: Builder, x: Value, approximate: str) -> Any:
    if graph.opset >= 20:
        return graph.op("Gelu", x, approximate=approximate)
    # Spelled as runtimes expect it, so that they fuse it again.
    if approximate == "tanh":
        return x * 0.5 * (math.tanh((x + x**3 * 0.044715) * sqrt(2 / pi)) + 1)
    return x * (math.erf(x / sqrt(2)) + 1) * 0.5


@lowering("hardtanh", "clamp.default", when=_is_float)
def _(graph: Builder, x: Value, *bounds: Any) -> Any:
    return graph.op("Clip", x, *(None if each is None else x.like(each) for each in bounds))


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
    x = x.to(graph.result._dtype)
    return x * math.exp2(x.like(exponent))


@lowering("complex")
def _(graph: Builder, real: Value, imag: Value) -> Any:
    return Complex(graph.expand(real, graph.result._shape), graph.expand(imag, graph.result._shape))


@lowering("_conj_physical", complex="whole")
def _(graph: Builder, x: Any) -> Any:
    return x.conjugate() if isinstance(x, Complex) else x
