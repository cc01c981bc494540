"""The sign, exponent, neighbours and special values of floating point numbers."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.promotion import result_type
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.native import math
from opweave.operators.arithmetic import Value, conjugate, no_change
from opweave.operators.declare import Promotion, Spec, composite, pointwise, primitive
from opweave.operators.exponentials import LN2

# Scaling by this power of two takes any finite number to zero or infinity.
_WIDEST_SCALING = 4096


def _check_floats(dtype: dtypes.dtype) -> None:
    if not dtype.is_floating_point:
        raise NotImplementedError(f"not implemented for {dtype}")


@pointwise(
    "copysign.Tensor(Tensor self, Tensor other) -> Tensor",
    "copysign.Scalar(Tensor self, Scalar other) -> Tensor",
    inplace=True,
    out="out",
    promote=Promotion.FLOAT,
    accepts="buif",
)
def copysign(x: Value, y: Value) -> Value:
    return math.copysign(x, y)


copysign.derivatives(
    self=lambda grad, self, result: grad * self.sign() * result.sign(), other=no_change
)


# Not a formula, which would step by the spacing of float32 in the narrower floats.
@primitive("nextafter(Tensor self, Tensor other) -> Tensor", inplace=True)
def nextafter(self: Tensor, other: Tensor) -> Spec:
    _check_floats(dtype := result_type(self, other))
    return Spec(broadcast_shapes(self._shape, other._shape), dtype)


@nextafter.kernel
def _(out: Spec, self: Array, other: Array) -> Any:
    return np.nextafter(self.astype(out.dtype.numpy), other.astype(out.dtype.numpy))


nextafter.derivatives(
    self=lambda grad, self, other: aten.where(self != other, grad, 0), other=no_change
)


@pointwise(
    "ldexp.Tensor(Tensor self, Tensor other) -> Tensor",
    inplace="default",
    out="out",
    promote=Promotion.FLOAT,
    numpy_only=True,
)
def ldexp(x: Value, exponent: Value) -> Value:
    if math.kind(x) == "c":
        return x * np.exp2(exponent)
    # The power alone may overflow where the product does not.
    fraction, whole = np.modf(np.clip(exponent, -_WIDEST_SCALING, _WIDEST_SCALING))
    return np.ldexp(x * np.exp2(fraction), whole.astype(np.int32))


ldexp.derivatives(
    self=lambda grad, other: grad.ldexp(conjugate(other)),
    other=lambda grad, result: grad * conjugate(result) * LN2,
)


@primitive(
    "frexp.Tensor(Tensor self) -> (Tensor mantissa, Tensor exponent)",
    out="Tensor_out(mantissa, exponent)",
)
def frexp(self: Tensor) -> tuple[Spec, Spec]:
    _check_floats(self._dtype)
    return Spec.like(self), Spec.like(self, dtypes.int32)


@frexp.kernel
def _(outs: tuple[Spec, Spec], self: Array) -> Any:
    return np.frexp(self.astype(dtypes.accumulator(outs[0].dtype).numpy, copy=False))


frexp.derivatives(self=lambda grad, result1: grad.ldexp(-result1))


@composite(
    "nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor",
    inplace=True,
)
def nan_to_num(self: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Any:
    if self._dtype.is_complex:
        parts = (aten.real(self), aten.imag(self))
        return aten.complex(*[part.nan_to_num(nan, posinf, neginf) for part in parts])
    if not self._dtype.is_floating_point:
        return self.clone()
    limits = finfo(self._dtype)
    result = aten.where(self.isnan(), 0.0 if nan is None else nan, self)
    result = aten.where(self == inf, limits.max if posinf is None else posinf, result)
    return aten.where(self == -inf, limits.min if neginf is None else neginf, result)
