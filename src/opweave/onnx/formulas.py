"""The element functions that ONNX lacks, or that runtimes get wrong, in terms of the others."""

from __future__ import annotations

import math as numbers
from collections.abc import Callable, Sequence
from functools import cache
from math import inf, log, pi
from typing import TYPE_CHECKING, Any

import numpy as np

from opweave.core import dtypes
from opweave.native import math

if TYPE_CHECKING:
    from opweave.onnx.values import Value

# From here on, erfc is below the smallest normal float64.
_END_OF_TAIL = 26.6


def is_plain_divisor(y: Value) -> bool:
    return y.constant is not None and bool((y.constant > 0).all())


def quotient(x: Value, y: Value) -> Any:
    """Of integers, towards zero. Dividing by 0, or the lowest by -1, would kill the runtime."""
    graph = x.graph
    if is_plain_divisor(y):
        return graph.op("Div", x, y)
    y = graph.checked(y, y != 0, "integer division by zero")
    if y.dtype.kind != "i":
        return graph.op("Div", x, y)
    sign = math.where(y == -1, y, 1)
    return graph.op("Div", x, y * sign) * sign


def fmod(x: Value, y: Value) -> Any:
    # For integers, runtimes round the operands of this operator to floats.
    return x.graph.op("Mod", x, y, fmod=1) if x.dtype.kind == "f" else x - quotient(x, y) * y


def _overshoots(rest: Value, y: Value) -> Any:
    """Whether a quotient that was truncated, leaving `rest`, is above its floor."""
    return rest < 0 if is_plain_divisor(y) else (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(x: Value, y: Value) -> Any:
    if x.dtype.kind != "f" and is_plain_divisor(y):
        return x.graph.op("Mod", x, y)
    rest = fmod(x, y)
    return math.where(_overshoots(rest, y), rest + y, rest)


def floor_quotient(x: Value, y: Value) -> Any:
    rest = fmod(x, y)
    if x.dtype.kind != "f":
        return quotient(x, y) - _overshoots(rest, y)
    return math.where(y == 0, x / y, math.rint((x - rest) / y - _overshoots(rest, y)))


def power(x: Value, exponent: Value) -> Any:
    """Integers are squared and multiplied, since runtimes would round them to floats."""
    if x.dtype.kind == "f":
        return x.graph.op("Pow", x, exponent)
    base, wide = x.to(dtypes.int64), exponent.to(dtypes.int64)
    steps = 63
    if wide.constant is not None:
        steps = max(int(wide.constant.max(initial=0)).bit_length(), 1)

    def step(_: Value, result: Value, square: Value, bits: Value) -> list[Value]:
        return [math.where(bits % 2 == 1, result * square, result), square * square, bits / 2]

    start = base * wide * 0 + 1, base, math.where(wide < 0, wide % 2, wide)
    result = x.graph.repeat(steps, step, *start)[0]
    return x.like(math.where((wide < 0) & (abs(base) != 1), 0, result))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    """The coefficients start with the constant one."""
    total: Any = coefficients[-1]
    for each in coefficients[-2::-1]:
        total = x * total + each
    return total


@cache
def _tail_fit(degree: int) -> tuple[Sequence[float], float, float]:
    """erfc(x) exp(x²) / t is smooth in t = 2 / (2 + x): its polynomial in `offset + scale * t`."""

    def smooth(t: float) -> float:
        x = 2 / t - 2
        return numbers.erfc(x) * numbers.exp(x * x) / t

    span = 2 / (2 + _END_OF_TAIL), 1
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), degree, span)
    return list(np.polynomial.chebyshev.cheb2poly(fit.coef)), *fit.mapparms()


def _erfc(x: Value) -> Any:
    coefficients, offset, scale = _tail_fit(22 if x.dtype is dtypes.float64 else 10)
    t = 2 / (2 + abs(x))
    tail = _polynomial(t * scale + offset, coefficients) * t * math.exp(-x * x)
    return math.where(x < 0, 2 - tail, tail)


def _erf(x: Value) -> Any:
    if x.dtype is not dtypes.float64:
        return x.graph.op("Erf", x)
    series = [(-1) ** n * 2 / pi**0.5 / numbers.factorial(n) / (2 * n + 1) for n in range(12)]
    return math.where(abs(x) < 0.5, _polynomial(x * x, series) * x, 1 - _erfc(x))


def _on_floats(formula: Callable[[Value], Any]) -> Callable[[Value], Any]:
    return lambda x: formula(x) if x.dtype.kind == "f" else x != x


def _extreme(op_type: str, x: Value, y: Value) -> Any:
    if x.dtype is not dtypes.int64:
        return x.graph.op(op_type, x, y)
    # Before 1.32, ONNX Runtime takes the lower half of an int64 to have a sign.
    return math.where(x < y if op_type == "Min" else x > y, x, y)


def _log1p(x: Value) -> Any:
    # The quotient makes up for the rounding of the sum.
    total = x + 1
    return math.where((total == 1) | (x == inf), x, math.log(total) * (x / (total - 1)))


def _atan2(y: Value, x: Value) -> Any:
    ratio = math.where(
        (y == 0) & (x == 0), y, math.where(abs(x) == abs(y), math.copysign(x.like(1), x * y), y / x)
    )
    return math.atan(ratio) + math.where(math.signbit(x), math.copysign(x.like(pi), y), 0)


def _tan(x: Value) -> Any:
    return math.sin(x) / math.cos(x) if x.dtype is dtypes.float64 else x.graph.op("Tan", x)


def _lgamma(x: Value) -> Any:
    """Stirling's series from 8 steps further up, reflected for negative arguments."""
    wide = x.to(dtypes.float64)
    near = math.where(wide < 0, 1 - wide, wide)
    far = near + 8
    terms = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156
    series = _polynomial(1 / (far * far), terms) / far
    value = (far - 0.5) * math.log(far) - far + log(2 * pi) / 2 + series
    for step in range(8):
        value = value - math.log(near + step)
    value = math.where((near == 1) | (near == 2), 0, value)
    mirrored = log(pi) - math.log(abs(math.sin((wide - math.rint(wide)) * pi))) - value
    return x.like(math.where(abs(wide) == inf, inf, math.where(wide < 0, mirrored, value)))


def _hypot(x: Value, y: Value) -> Any:
    large, small = math.maximum(abs(x), abs(y)), math.minimum(abs(x), abs(y))
    ratio = math.where(large == small, 1, small / large)
    is_infinite = (abs(x) == inf) | (abs(y) == inf)
    return math.where(is_infinite, inf, large * math.sqrt(1 + ratio * ratio))


_SAME_NAMES = (
    *("abs", "sqrt", "exp", "log", "sin", "cos", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
ROUNDINGS = {math.floor: "Floor", math.ceil: "Ceil", math.rint: "Round"}
OPERATORS: dict[Any, str] = {
    **ROUNDINGS,
    **{getattr(math, name): name.capitalize() for name in _SAME_NAMES},
    math.exp_nonpositive: "Exp",
}
FORMULAS: dict[Any, Callable[..., Any]] = {
    math.trunc: lambda x: math.where(x < 0, math.ceil(x), math.floor(x)),
    math.minimum: lambda x, y: _extreme("Min", x, y),
    math.maximum: lambda x, y: _extreme("Max", x, y),
    math.tan: _tan,
    math.lgamma: _lgamma,
    math.exp2: lambda x: 2**x,
    math.expm1: lambda x: math.tanh(x * 0.5) * (math.exp(x) + 1),
    math.log2: lambda x: math.log(x) / log(2),
    math.log10: lambda x: math.log(x) / log(10),
    math.log1p: _log1p,
    math.erf: _erf,
    math.erfc: _erfc,
    math.pow: power,
    math.atan2: _atan2,
    math.hypot: _hypot,
    math.fmod: fmod,
    math.signbit: lambda x: (x < 0) | (1 / x < 0) if x.dtype.kind == "f" else x < 0,
    math.copysign: lambda x, y: abs(x) * math.where(math.signbit(y), x.like(-1), 1),
    math.isnan: _on_floats(lambda x: x.graph.op("IsNaN", x, dtype=dtypes.bool)),
    math.isinf: _on_floats(lambda x: abs(x) == inf),
    math.isfinite: lambda x: abs(x) < inf if x.dtype.kind == "f" else x == x,
}
