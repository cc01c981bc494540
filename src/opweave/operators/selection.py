"""Operators whose result is, at each position, one of their operands."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.arithmetic import Value
from opweave.operators.declare import composite, pointwise
from opweave.operators.factories import element


@pointwise(
    "where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
    "where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor",
    "where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor",
    "where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor",
    out=(True, False, False, False),
    conditions=("condition",),
)
def where(condition: Value, x: Value, y: Value) -> Value:
    return math.where(condition, x, y)


where.derivatives(
    self=lambda grad, condition: aten.where(condition, grad, 0),
    other=lambda grad, condition: aten.where(condition, 0, grad),
)


@pointwise(
    "masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor",
    inplace=True,
    conditions=("mask",),
    parameters=("value",),
)
def masked_fill(x: Value, mask: Value, value: Value) -> Value:
    return math.where(mask, value, x)


@masked_fill.check
def _(dtype: dtypes.dtype, x: Tensor, mask: Tensor, value: Any) -> None:
    if type(value) in (int, float, complex):
        element(value, dtype)


masked_fill.derivatives(self=lambda grad, mask: aten.where(mask, 0, grad))


@composite("masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor", inplace=True)
def masked_fill_tensor(self: Tensor, mask: Tensor, value: Tensor) -> Any:
    if value._shape:
        raise RuntimeError(f"value must have no dimensions, but has sizes {list(value._shape)}")
    if value._dtype.is_complex and not self._dtype.is_complex:
        raise RuntimeError(f"a value of {value._dtype} can't be converted to {self._dtype}")
    return aten.where(mask, value.to(self._dtype), self)


@pointwise(
    "clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor",
    "clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor",
    aliases=("clip",),
    inplace=True,
    accepts="buif",
)
def clamp(x: Value, low: Value, high: Value) -> Value:
    return math.clamp(x, low, high)


@clamp.check
def _(dtype: dtypes.dtype, x: Tensor, low: Any, high: Any) -> None:
    if low is None and high is None:
        raise RuntimeError("at least one of 'min' or 'max' must not be None")
    if dtype.kind in "iu":
        for bound in (low, high):
            if type(bound) is int:
                element(bound, dtype)


@clamp.derivative("self")
def _(grad: Tensor, self: Tensor, min: Any, max: Any) -> Any:
    if min is None or max is None:
        return aten.where(self <= max if min is None else self >= min, grad, 0)
    return aten.where((self >= min) & (self <= max), grad, 0)


clamp.derivatives(
    min=lambda grad, self, min, max: aten.where(
        self < min if max is None else (self < min) & (min < max), grad, 0
    ),
    max=lambda grad, self, min, max: aten.where(
        self > max if min is None else (self > max) | (max < min), grad, 0
    ),
)


@composite(
    "clamp_min(Tensor self, Scalar min) -> Tensor",
    "clamp_min.Tensor(Tensor self, Tensor min) -> Tensor",
    inplace=True,
)
def clamp_min(self: Tensor, low: Any) -> Any:
    return aten.clamp(self, low, None)


@composite(
    "clamp_max(Tensor self, Scalar max) -> Tensor",
    "clamp_max.Tensor(Tensor self, Tensor max) -> Tensor",
    inplace=True,
)
def clamp_max(self: Tensor, high: Any) -> Any:
    return aten.clamp(self, None, high)


def _share(grad: Tensor, loses: Tensor, ties: Tensor) -> Any:
    return aten.where(loses, 0, aten.where(ties, grad / 2, grad))


@pointwise("maximum(Tensor self, Tensor other) -> Tensor", accepts="buif")
def maximum(x: Value, y: Value) -> Value:
    return math.maximum(x, y)


maximum.derivatives(
    self=lambda grad, self, other: _share(grad, self < other, self == other),
    other=lambda grad, self, other: _share(grad, self > other, self == other),
)


@pointwise("minimum(Tensor self, Tensor other) -> Tensor", accepts="buif")
def minimum(x: Value, y: Value) -> Value:
    return math.minimum(x, y)


minimum.derivatives(
    self=lambda grad, self, other: _share(grad, self > other, self == other),
    other=lambda grad, self, other: _share(grad, self < other, self == other),
)


@composite("fmax(Tensor self, Tensor other) -> Tensor")
def fmax(self: Tensor, other: Tensor) -> Any:
    return aten.where((self >= other) | other.isnan(), self, other)


@composite("fmin(Tensor self, Tensor other) -> Tensor")
def fmin(self: Tensor, other: Tensor) -> Any:
    return aten.where((self <= other) | other.isnan(), self, other)


@composite("heaviside(Tensor self, Tensor values) -> Tensor", inplace=True)
def heaviside(self: Tensor, values: Tensor) -> Any:
    if values._dtype is not self._dtype:
        raise RuntimeError(f"expected one dtype, not {self._dtype} and {values._dtype}")
    return aten.where(self == 0, values, (self > 0).to(self._dtype))
