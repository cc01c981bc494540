"""Values of an ONNX graph, with Python's operators and `native.math`'s functions.

So a pointwise operator's formula, given these, writes its own lowering.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.native import math
from opweave.onnx import formulas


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


def _computed(function: Callable[[Any, Any], Any]) -> Any:
    def method(self: Value, other: Any) -> Any:
        is_complex = isinstance(other, Complex | complex)
        return NotImplemented if is_complex else function(self, self.like(other))

    return method


def _divide(x: Value, y: Value) -> Any:
    return x.graph.op("Div", x, y) if x.dtype.kind == "f" else formulas.quotient(x, y)


def _reflected(function: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: function(self.like(other), self)


class Value(math.Foreign):
    """A tensor in the graph. `shape` is known for an operator's arguments, and may be symbolic."""

    def __init__(self, graph: Any, dtype: dtypes.dtype, name: str | None = None) -> None:
        self.graph: Any = graph
        self.dtype, self.element, self.name = dtype, dtype.numpy, name
        self.node: Any = None
        self.shape: Any = None
        # What the file stores for it, and its elements if they may be folded into other values.
        self.stored: np.ndarray | None = None
        self.constant: np.ndarray | None = None
        # For a quantized tensor: the scale, the zero point, and the axis if there is one.
        self.quantizer: Any = None
        # Whether it waits for a check, so that its node must not be bypassed.
        self.is_checked = False
        # A faster value for use as a gate, whose error is small but not relative to it.
        self.as_gate: Value | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def like(self, other: Any) -> Value:
        return self.graph.tensor(other, self.dtype)

    def to(self, dtype: dtypes.dtype) -> Value:
        if dtype.numpy == self.element:
            return self
        source, options = self, {}
        if self.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
            source = self.to(dtypes.int64)  # only a cast between integers is sure to wrap
        elif dtype.kind == "f" and dtype.itemsize == 1:
            options["saturate"] = int(dtype is dtypes.float8_e4m3fn)
        cast: Value = self.graph.op("Cast", source, to=dtype, dtype=dtype, **options)
        cast.shape = self.shape if cast.shape is None else cast.shape
        return cast

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _computed(_divide), _reflected(operator.truediv)
    __floordiv__, __mod__ = _computed(formulas.floor_quotient), _computed(formulas.remainder)
    __pow__, __rpow__ = _computed(formulas.power), _reflected(operator.pow)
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

    def __lshift__(self, count: Any) -> Any:
        bits, count = self.to(dtypes.uint64), self.like(count).to(dtypes.uint64)
        shifted = self.graph.op("BitShift", bits, count, direction="LEFT")
        return self.like(shifted) * (count < 64)

    def __rshift__(self, count: Any) -> Any:
        wide, count = self.to(dtypes.int64), self.like(count).to(dtypes.int64)
        is_past = (count < 0) | (count > 62)
        shifted = wide // (wide.like(1) << math.where(is_past, 0, count))
        return self.like(math.where(is_past, -wide.like(wide < 0), shifted))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if function is math.cast_like:
            return self.to(dtypes.from_numpy(operands[1]))
        if function is math.where:
            return _where(*operands)
        if (op_type := formulas.OPERATORS.get(function)) is not None:
            is_kept = function in formulas.ROUNDINGS and self.dtype.kind != "f"
            return self if is_kept else self.graph.op(op_type, *map(self.like, operands))
        if function not in formulas.FORMULAS:
            raise NotImplementedError("ONNX lacks a function in its formula")
        return formulas.FORMULAS[function](*map(self.like, operands))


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
        return math.hypot(self.real, self.imag)

    def __add__(self, other: Any) -> Complex:
        other = self.like(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> Complex:
        return self + -self.like(other)

    def __mul__(self, other: Any) -> Complex:
        a, b = self, self.like(other)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)

    def __truediv__(self, other: Any) -> Complex:
        # Scaled by the divisor's larger part, so that no square overflows.
        other = self.like(other)
        is_real = abs(other.real) >= abs(other.imag)
        a, b = (math.where(is_real, x, Complex(x.imag, -x.real)) for x in (self, other))
        ratio = math.where(b.real == 0, 0, b.imag / b.real)
        size = b.real + b.imag * ratio
        return Complex((a.real + a.imag * ratio) / size, (a.imag - a.real * ratio) / size)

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
            turned = Complex(size * math.cos(self.imag), size * math.sin(self.imag))
            return math.where((self.imag == 0) | (size == 0), size, turned)
        if function is math.log:
            return Complex(math.log(abs(self)), math.atan2(self.imag, self.real))
        raise NotImplementedError("it is not supported for complex tensors")
