"""Rounding to whole numbers, and division with a whole quotient."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave import native
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dtypes import accumulator
from opweave.core.promotion import result_type
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value, no_change
from opweave.operators.declare import Expose, Promotion, composite, pointwise, unary


def _rounding(name: str, formula: Kernel, *aliases: str) -> None:
    declared = unary(name, formula, aliases=aliases, promote=Promotion.SAME, accepts="uif")
    declared.derivatives(self=no_change)


_rounding("floor", math.floor)
_rounding("ceil", math.ceil)
_rounding("trunc", math.trunc, "fix")
_rounding("round", math.rint)


@pointwise("round.decimals(Tensor self, *, int decimals) -> Tensor", inplace=True, accepts="f")
def round_decimals(x: Value, decimals: int) -> Value:
    scale = float(f"1e{abs(decimals)}")
    return math.rint(x * scale) / scale if decimals >= 0 else math.rint(x / scale) * scale


round_decimals.derivatives(self=no_change)

frac = unary("frac", lambda x: x - math.trunc(x), promote=Promotion.SAME, accepts="f")
frac.derivatives(self=lambda grad: grad)


def _divisor(x: Value, y: Value) -> Value:
    """`y`, unless it holds an integer zero. Only arrays can be checked: a loop can't raise."""
    if math.kind(y) != "f" and not isinstance(y, native.Value) and np.size(x) and not y.all():
        raise RuntimeError("ZeroDivisionError: integer division by zero")
    return y


@pointwise(
    "floor_divide(Tensor self, Tensor other) -> Tensor",
    "floor_divide.Scalar(Tensor self, Scalar other) -> Tensor",
    inplace="Tensor",
    numbers=("self", "other"),
    accepts="uif",
)
def floor_divide(x: Value, y: Value) -> Value:
    return x // _divisor(x, y)


floor_divide.derivatives(self=no_change, other=no_change)


@pointwise(
    "remainder.Tensor(Tensor self, Tensor other) -> Tensor",
    "remainder.Scalar(Tensor self, Scalar other) -> Tensor",
    "remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor",
    inplace=True,
    accepts="uif",
)
def remainder(x: Value, y: Value) -> Value:
    return x % _divisor(x, y)


remainder.derivatives(
    self=lambda grad: grad, other=lambda grad, self, other: -grad * (self // other)
)


@pointwise(
    "fmod.Tensor(Tensor self, Tensor other) -> Tensor",
    "fmod.Scalar(Tensor self, Scalar other) -> Tensor",
    inplace=True,
    accepts="uif",
)
def fmod(x: Value, y: Value) -> Value:
    return math.fmod(x, _divisor(x, y))


fmod.derivatives(
    self=lambda grad: grad, other=lambda grad, self, other: -grad * (self / other).trunc()
)


@pointwise(
    "_trunc_divide(Tensor self, Tensor other) -> Tensor",
    expose=Expose.NOWHERE,
    numbers=("self", "other"),
    accepts="uif",
)
def _trunc_divide(x: Value, y: Value) -> Value:
    if math.kind(x) == "f":
        return math.trunc(x / y)
    return (x - math.fmod(x, _divisor(x, y))) // y


_trunc_divide.derivatives(self=no_change, other=no_change)


@composite(
    "div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor",
    "div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor",
    inplace=True,
    out="out_mode",
    numbers=("self", "other"),
)
def div_rounded(self: Any, other: Any, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return aten.div(self, other)
    if rounding_mode == "floor":
        return aten.floor_divide(self, other)
    if rounding_mode != "trunc":
        raise RuntimeError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    dtype = result_type(self, other)
    if dtype is not accumulator(dtype) and isinstance(other, Tensor) and other._shape:
        # As in PyTorch, a quotient of narrow floats is rounded to their precision first.
        return aten.div(self, other).trunc()
    return aten._trunc_divide(self, other)


@pointwise("gcd(Tensor self, Tensor other) -> Tensor", inplace=True, accepts="ui", numpy_only=True)
def gcd(x: Value, y: Value) -> Value:
    return np.gcd(x, y)


@pointwise("lcm(Tensor self, Tensor other) -> Tensor", inplace=True, accepts="ui", numpy_only=True)
def lcm(x: Value, y: Value) -> Value:
    return np.lcm(x, y)
