"""Values of an ONNX graph, with Python's operators and `native.math`'s functions.

So a pointwise operator's formula, given these, writes its own lowering.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf, log, pi
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.native import math


def _binary(op_type: str, dtype: dtypes.dtype | None = None, reflected: bool = False) -> Any:
    def method(self: Value, other: Any) -> Any:
        if isinstance(other, Complex | complex):
            return NotImplemented
        operands = (self, self.like(other))
        return self.graph.op(op_type, *(operands[::-1] if reflected else operands), dtype=dtype)

    return method


def _bitwise(op_type: str) -> Any:
    def method(self: Value, *others: Any) -> Any:
        if self.dtype is dtypes.bool:
            return self.graph.op(op_type, self, *map(self.like, others))
        self.graph.require(18)
        return self.graph.op(f"Bitwise{op_type}", self, *map(self.like, others))

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: function(self.like(other), self)


class Value(math.Foreign):
    """A tensor in the graph. `shape` is known for an operator's arguments, and may be symbolic."""

    def __init__(self, graph: Any, dtype: dtypes.dtype, name: str | None = None) -> None:
        self.graph, self.dtype, self.element, self.name = graph, dtype, dtype.numpy, name
        self.node: Any = None
        self.shape: Any = None
        # What the file stores for it, and its elements if they may be folded into other values.
        self.stored: np.ndarray | None = None
        self.constant: np.ndarray | None = None
        # For a quantized tensor: the scale, the zero point, and the axis if there is one.
        self.quantizer: Any = None
        # Whether it waits for a check, so that its node must not be bypassed.
        self.is_checked = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def like(self, other: Any) -> Value:
        return self.graph.tensor(other, self.dtype)

    def to(self, dtype: dtypes.dtype) -> Value:
        if dtype.numpy == self.element:
            return self
        cast: Value = self.graph.op("Cast", self, to=dtype, dtype=dtype)
        cast.shape = self.shape if cast.shape is None else cast.shape
        return cast

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __lt__, __le__ = _binary("Less", dtypes.bool), _binary("LessOrEqual", dtypes.bool)
    __gt__, __ge__ = _binary("Greater", dtypes.bool), _binary("GreaterOrEqual", dtypes.bool)
    __eq__ = _binary("Equal", dtypes.bool)
    __hash__ = object.__hash__
    __and__ = __rand__ = _bitwise("And")
    __or__ = __ror__ = _bitwise("Or")
    __xor__ = __rxor__ = _bitwise("Xor")
    __invert__ = _bitwise("Not")
    __rfloordiv__, __rmod__ = _reflected(operator.floordiv), _reflected(operator.mod)
    __array_ufunc__ = None

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __bool__(self) -> bool:
        raise NotImplementedError("its formula branches on values")

    def __neg__(self) -> Any:
        return self.graph.op("Neg", self)

    def __abs__(self) -> Any:
        return self.graph.op("Abs", self)

    def __mod__(self, other: Any) -> Any:
        if self.dtype.kind != "f":
            return self.graph.op("Mod", self, self.like(other))
        rest = math.fmod(self, other := self.like(other))
        return math.where((rest != 0) & ((rest < 0) ^ (other < 0)), rest + other, rest)

    def __floordiv__(self, other: Any) -> Any:
        quotient = (self - self % other) / other
        if self.dtype.kind != "f":
            return quotient
        return math.where(self.like(other) == 0, self / other, math.rint(quotient))

    def __lshift__(self, count: Any) -> Any:
        bits, count = self.to(dtypes.uint64), self.like(count).to(dtypes.uint64)
        shifted = self.graph.op("BitShift", bits, count, direction="LEFT")
        return self.like(shifted) * (count < 64)

    def __rshift__(self, count: Any) -> Any:
        count = math.minimum(self.like(count).to(dtypes.int64), 62)
        return self.like(self.to(dtypes.int64) // (2 ** count.to(dtypes.float64)))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if function is math.cast_like:
            return self.to(dtypes.from_numpy(operands[1]))
        if function is math.where:
            return _where(*operands)
        if (op_type := _OPERATORS.get(function)) is not None:
            is_kept = function in _ROUNDINGS and self.dtype.kind != "f"
            return self if is_kept else self.graph.op(op_type, *map(self.like, operands))
        if function not in _FORMULAS:
            raise NotImplementedError("ONNX lacks a function in its formula")
        return _FORMULAS[function](*map(self.like, operands))


def _where(condition: Any, x: Any, y: Any) -> Any:
    if isinstance(x, Complex) or isinstance(y, Complex):
        x, y = map((x if isinstance(x, Complex) else y).like, (x, y))
        return Complex(_where(condition, x.real, y.real), _where(condition, x.imag, y.imag))
    model = x if isinstance(x, Value) else y
    if not isinstance(model, Value):
        model = condition.graph.constant(x + y)
    graph = model.graph
    operands = graph.tensor(condition, dtypes.bool), model.like(x), model.like(y)
    return graph.op("Where", *operands, dtype=model.dtype)


def _on_floats(formula: Callable[[Value], Any]) -> Callable[[Value], Any]:
    return lambda x: formula(x) if x.dtype.kind == "f" else x != x


def _log1p(x: Value) -> Any:
    # The quotient makes up for the rounding of the sum.
    total = x + 1
    return math.where((total == 1) | (x == inf), x, math.log(total) * (x / (total - 1)))


def _atan2(y: Value, x: Value) -> Any:
    ratio = math.where(
        y == 0, y, math.where(abs(x) == abs(y), math.copysign(x.like(1), x * y), y / x)
    )
    return math.atan(ratio) + math.where(math.signbit(x), math.copysign(x.like(pi), y), 0)


def _tan(x: Value) -> Any:
    return math.sin(x) / math.cos(x) if x.dtype is dtypes.float64 else x.graph.op("Tan", x)


def _lgamma(x: Value) -> Any:
    """Stirling's series from 8 steps further up, reflected for negative arguments."""
    wide = x.to(dtypes.float64)
    near = math.where(wide < 0, 1 - wide, wide)
    far, square = near + 8, (near + 8) * (near + 8)
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / square) / square) / square) / far
    value = (far - 0.5) * math.log(far) - far + log(2 * pi) / 2 + series
    for step in range(8):
        value = value - math.log(near + step)
    mirrored = log(pi) - math.log(abs(math.sin((wide - math.rint(wide)) * pi))) - value
    return x.like(math.where(abs(wide) == inf, inf, math.where(wide < 0, mirrored, value)))


def _hypot(x: Value, y: Value) -> Any:
    large, small = math.maximum(abs(x), abs(y)), math.minimum(abs(x), abs(y))
    ratio = math.where(large == small, 1, small / large)
    return large * math.sqrt(1 + ratio * ratio)


_SAME_NAMES = (
    *("abs", "sqrt", "exp", "log", "erf", "pow", "sin", "cos", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_ROUNDINGS = {math.floor: "Floor", math.ceil: "Ceil", math.rint: "Round"}
_OPERATORS: dict[Any, str] = {
    **_ROUNDINGS,
    **{getattr(math, name): name.capitalize() for name in _SAME_NAMES},
    math.exp_nonpositive: "Exp",
    math.minimum: "Min",
    math.maximum: "Max",
}
_FORMULAS: dict[Any, Callable[..., Any]] = {
    math.trunc: lambda x: math.where(x < 0, math.ceil(x), math.floor(x)),
    math.tan: _tan,
    math.lgamma: _lgamma,
    math.exp2: lambda x: 2**x,
    math.expm1: lambda x: math.tanh(x * 0.5) * (math.exp(x) + 1),
    math.log2: lambda x: math.log(x) / log(2),
    math.log10: lambda x: math.log(x) / log(10),
    math.log1p: _log1p,
    math.erfc: lambda x: 1 - math.erf(x),
    math.atan2: _atan2,
    math.hypot: _hypot,
    math.fmod: lambda x, y: x.graph.op("Mod", x, y, fmod=1),
    math.signbit: lambda x: (x < 0) | (1 / x < 0) if x.dtype.kind == "f" else x < 0,
    math.copysign: lambda x, y: abs(x) * math.where(math.signbit(y), x.like(-1), 1),
    math.isnan: _on_floats(lambda x: x.graph.op("IsNaN", x, dtype=dtypes.bool)),
    math.isinf: _on_floats(lambda x: abs(x) == inf),
    math.isfinite: lambda x: abs(x) < inf if x.dtype.kind == "f" else x == x,
}


class Complex(math.Foreign):
    """A complex tensor as its two parts, since ONNX has no operators for one."""

    __array_ufunc__ = None

    def __init__(self, real: Value, imag: Value) -> None:
        self.real, self.imag, self.graph = real, imag, real.graph
        self.dtype = real.dtype.to_complex()
        self.element = self.dtype.numpy

    @property
    def shape(self) -> Any:
        return self.real.shape

    def like(self, other: Any) -> Complex:
        return self.graph.tensor(other, self.dtype)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Any:
        return math.sqrt(self.real * self.real + self.imag * self.imag)

    def __add__(self, other: Any) -> Complex:
        other = self.like(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> Complex:
        return self + -self.like(other)

    def __mul__(self, other: Any) -> Complex:
        a, b = self, self.like(other)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)

    def __truediv__(self, other: Any) -> Complex:
        other = self.like(other)
        top, size = self * other.conjugate(), other.real * other.real + other.imag * other.imag
        return Complex(top.real / size, top.imag / size)

    def __eq__(self, other: Any) -> Any:
        other = self.like(other)
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    __hash__ = object.__hash__
    __radd__, __rmul__ = __add__, __mul__
    __rsub__, __rtruediv__ = _reflected(operator.sub), _reflected(operator.truediv)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if function is math.where:
            return _where(*operands)
        if function is math.abs:
            return abs(self)
        if function is math.exp:
            size = math.exp(self.real)
            return Complex(size * math.cos(self.imag), size * math.sin(self.imag))
        if function is math.log:
            return Complex(math.log(abs(self)), math.atan2(self.imag, self.real))
        raise NotImplementedError("it is not supported for complex tensors")
