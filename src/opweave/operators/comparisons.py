"""Comparisons and tests of each element, which give booleans."""

from __future__ import annotations

from opweave.core.dispatch.resolution import Kernel
from opweave.native import math
from opweave.operators.declare import Promotion, pointwise, unary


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
