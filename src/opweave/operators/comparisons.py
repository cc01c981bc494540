"""Comparisons and tests of each element, which give booleans."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.tags import Tag
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.operators.declare import Promotion, composite, pointwise, unary


def _comparison(name: str, formula: Kernel, accepts: str, *aliases: str) -> None:
    pointwise(
        f"{name}.Tensor(Tensor self, Tensor other) -> Tensor",
        f"{name}.Scalar(Tensor self, Scalar other) -> Tensor",
        aliases=aliases,
        inplace=True,
        promote=Promotion.BOOL,
        accepts=accepts,
    )(formula).derivatives()


_comparison("eq", lambda x, y: x == y, "buifc")
_comparison("ne", lambda x, y: x != y, "buifc", "not_equal")
_comparison("lt", lambda x, y: x < y, "buif", "less")
_comparison("le", lambda x, y: x <= y, "buif", "less_equal")
_comparison("gt", lambda x, y: x > y, "buif", "greater")
_comparison("ge", lambda x, y: x >= y, "buif", "greater_equal")


def _predicate(name: str, formula: Kernel, accepts: str = "buifc") -> None:
    unary(name, formula, inplace=False, promote=Promotion.BOOL, accepts=accepts).derivatives()


_predicate("isnan", math.isnan)
_predicate("isinf", math.isinf)
_predicate("isfinite", math.isfinite)
_predicate("signbit", math.signbit, "buif")
_predicate("isposinf", lambda x: math.isinf(x) & (x > 0), "buif")
_predicate("isneginf", lambda x: math.isinf(x) & (x < 0), "buif")


@composite("isreal(Tensor self) -> Tensor")
def isreal(self: Tensor) -> Any:
    if self._dtype.is_complex:
        return aten.imag(self) == 0
    return aten.ones_like(self, dtype=dtypes.bool)


_CLOSE = "Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False"


@composite(f"isclose({_CLOSE}) -> Tensor")
def isclose(self: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Any:
    if self._dtype is not other._dtype:
        raise RuntimeError(f"{self._dtype} did not match {other._dtype}")
    if not (rtol >= 0 and atol >= 0):
        raise RuntimeError(f"rtol and atol must not be negative, but are {rtol} and {atol}")
    close = self == other
    if equal_nan:
        close = close | (self.isnan() & other.isnan())
    if rtol == 0 and atol == 0:
        return close
    if self._dtype.kind not in "fc":
        exact = dtypes.float32 if self._dtype.itemsize < 4 else dtypes.float64
        self, other = self.to(exact), other.to(exact)
    error = (self - other).abs()
    return close | (error.isfinite() & (error <= (other * rtol).abs() + atol))


@composite(f"allclose({_CLOSE}) -> bool", tags=(Tag.data_dependent_output,))
def allclose(*args: Any) -> Any:
    return aten.all(aten.isclose(*args)).item()
