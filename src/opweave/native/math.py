"""Element functions for Values, which NumPy computes when given arrays or numbers instead.

A pointwise formula written with these and the arithmetic operators serves both.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opweave.native import approximations
from opweave.native.arguments import array_arg
from opweave.native.control import Var, loop_while, require, vectors
from opweave.native.jit import kernel
from opweave.native.lanes import reduce_max
from opweave.native.targets import current_target
from opweave.native.tasks import parallel_ranges
from opweave.native.types import Type, f32, f64
from opweave.native.values import (
    Value,
    bitcast,
    cast,
    constant,
    extremum,
    intrinsic,
    select,
    truncated_divmod,
    unify,
)

_Function = Callable[..., Any]
_NUMBERS = (bool, int, float, complex)


class Foreign:
    """A third kind of operand, such as a value in an exported graph, which computes for itself."""

    element: np.dtype[Any]

    def apply(self, function: _Function, *operands: Any) -> Any:
        """The result of one of this module's functions, for operands that include this one."""
        raise NotImplementedError


def _element(x: Any) -> np.dtype[Any]:
    return x.element if isinstance(x, Foreign) else np.asarray(x).dtype


def kind(x: Any) -> str:
    """One of "b", "i", "u", "f" and "c": boolean, signed, unsigned, floating or complex."""
    if isinstance(x, Value):
        return x.type.kind
    letter = _element(x).kind
    return "f" if letter == "V" else letter  # NumPy does not know that bfloat16 is a float


def cast_like(value: Any, like: Any) -> Any:
    """`value` converted to the element type of `like`."""
    if isinstance(like, Value):
        return cast(value, like.type.vector(1))
    if isinstance(value, Value):
        return cast(value, np.asarray(like).dtype)
    if isinstance(value, Foreign):
        return value.apply(cast_like, value, _element(like))
    return np.asarray(value).astype(_element(like), copy=False)


def _twin(native: _Function, numpy: _Function) -> _Function:
    def function(*operands: Any) -> Any:
        for operand in operands:
            if isinstance(operand, Value):
                return native(*operands)
            if isinstance(operand, Foreign):
                return operand.apply(function, *operands)
        result = numpy(*operands)
        for operand in operands:
            if type(operand) not in _NUMBERS:
                return result
        # A NumPy scalar would widen the arrays that it meets; a Python number adapts to them.
        return result.item()

    return function


def _floats(*operands: Any) -> list[Value]:
    values = unify(*operands)
    if values[0].type.kind == "f":
        return values
    return [cast(value, f32 if value.type.bits <= 16 else f64) for value in values]


def _libm(name: str, numpy: _Function, inline: _Function | None = None) -> _Function:
    def native(*operands: Any) -> Value:
        values = _floats(*operands)
        if inline is not None and values[0].type.bits == 32:
            return inline(*values)
        return approximations.call_libm(name, *values)

    return _twin(native, numpy)


def _instruction(name: str, numpy: _Function) -> _Function:
    return _twin(lambda *operands: intrinsic(name, *_floats(*operands)), numpy)


def _rounding(name: str, numpy: _Function) -> _Function:
    return _twin(
        lambda x: intrinsic(name, x) if kind(x) == "f" else x,
        lambda x: numpy(x) if kind(x) in "fc" else np.array(x),
    )


@kernel
def _special_function(name: str, dtype: np.dtype[Any]) -> None:
    out = array_arg("out", dtype, 1, writable=True, contiguous=True)
    x = array_arg("x", dtype, 1, contiguous=True)
    require(out.shape[0] == x.shape[0], "out and x must have the same size")
    function = {"erf": erf, "erfc": erfc, "lgamma": lgamma}[name]
    lanes = current_target().lanes(dtype)
    for start, stop in parallel_ranges(x.shape[0], 4096):
        for index, mask in vectors(stop - start, lanes):
            values = (x.data + start + index).load(lanes, mask)
            (out.data + start + index).store(function(values), mask)


def _through_kernel(name: str, x: Any) -> Any:
    """Compute a function that NumPy lacks."""
    array = np.asarray(x)
    if kind(array) == "c":
        raise TypeError(f"{name} is not defined for complex numbers")
    working = np.dtype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    flat = np.array(array, working, order="C").reshape(-1)
    _special_function(name, working)(flat, flat)
    return flat.reshape(array.shape).astype(
        array.dtype if kind(array) == "f" else working, copy=False
    )


def _native_pow(x: Any, y: Any) -> Value:
    base, exponent = unify(x, y)
    if not isinstance(y, Value) and y in (1, 2, 3):
        return base if y == 1 else base * base if y == 2 else base * base * base
    if kind(base) == "f":
        return approximations.call_libm("pow", base, exponent)
    if kind(base) == "b":
        return base | ~exponent
    result, square = Var(constant(1, base.type)), Var(base)
    bits = Var(select(exponent < 0, exponent & 1, exponent))
    with loop_while(lambda: reduce_max(bits.value != 0)):
        result.value = select(bits.value & 1, result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
    return select((exponent < 0) & (builtins.abs(base) != 1), 0, result.value)


def _numpy_pow(x: Any, y: Any) -> Any:
    if kind(x) in "fc" or kind(y) != "i":
        return np.power(x, y)
    # NumPy refuses negative integer exponents; here the result is truncated towards zero.
    power = np.power(x, y * (y >= 0) + (y & 1) * (y < 0))
    return power * ((y >= 0) | (np.abs(x) == 1))


def softmax_weight(x: Value) -> Value:
    """`exp_nonpositive`, faster in float32, where its relative error is below 3e-7 - 1e-7 * x."""
    return approximations.softmax_weight(x) if x.type.bits == 32 else exp_nonpositive(x)


def normal_cdf(x: Any) -> Any:
    """The standard normal distribution function. Its error is small, but not relative to it."""
    if isinstance(x, Value) and (x.type.kind, x.type.bits) == ("f", 32):
        return approximations.normal_cdf(x)
    return 0.5 * (1 + erf(x * 0.5**0.5))


def _native_fmod(x: Any, y: Any) -> Value:
    a, b = unify(x, y)
    return approximations.call_libm("fmod", a, b) if kind(a) == "f" else truncated_divmod(a, b)[1]


def _native_signbit(x: Value) -> Value:
    return (bitcast(x, Type("i", x.type.bits)) if kind(x) == "f" else x) < 0


def _native_isinf(x: Value) -> Value:
    return builtins.abs(x) == np.inf if kind(x) == "f" else x != x


def clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """Limit `x` from below, then from above. A bound may be None; NaN anywhere gives NaN."""
    if low is not None:
        x = maximum(x, low)
    return x if high is None else minimum(x, high)


where = _twin(select, np.where)
abs = _twin(builtins.abs, np.abs)
minimum = _twin(partial(extremum, largest=False), np.minimum)
maximum = _twin(partial(extremum, largest=True), np.maximum)
floor = _rounding("floor", np.floor)
ceil = _rounding("ceil", np.ceil)
trunc = _rounding("trunc", np.trunc)
rint = _rounding("rint", np.rint)
sqrt = _instruction("sqrt", np.sqrt)
copysign = _instruction("copysign", np.copysign)
exp = _libm("exp", np.exp, approximations.exp)
# For arguments <= 0 only. Results below the smallest normal number may be 0.
exp_nonpositive = _twin(lambda x: approximations.exp_nonpositive(*_floats(x)), np.exp)
exp2 = _libm("exp2", np.exp2)
expm1 = _libm("expm1", np.expm1)
log = _libm("log", np.log, approximations.log)
log2 = _libm("log2", np.log2)
log10 = _libm("log10", np.log10)
log1p = _libm("log1p", np.log1p)
sin = _libm("sin", np.sin, approximations.sin)
cos = _libm("cos", np.cos, approximations.cos)
tan = _libm("tan", np.tan)
asin = _libm("asin", np.arcsin)
acos = _libm("acos", np.arccos)
atan = _libm("atan", np.arctan)
atan2 = _libm("atan2", np.arctan2)
sinh = _libm("sinh", np.sinh)
cosh = _libm("cosh", np.cosh)
tanh = _libm("tanh", np.tanh, approximations.tanh)
asinh = _libm("asinh", np.arcsinh)
acosh = _libm("acosh", np.arccosh)
atanh = _libm("atanh", np.arctanh)
erf = _libm("erf", partial(_through_kernel, "erf"), approximations.erf)
erfc = _libm("erfc", partial(_through_kernel, "erfc"))
lgamma = _libm("lgamma", partial(_through_kernel, "lgamma"))
pow = _twin(_native_pow, _numpy_pow)
fmod = _twin(_native_fmod, np.fmod)
hypot = _libm("hypot", np.hypot)
nextafter = _libm("nextafter", np.nextafter)
signbit = _twin(_native_signbit, np.signbit)
isnan = _twin(lambda x: x != x, np.isnan)
isinf = _twin(_native_isinf, np.isinf)
isfinite = _twin(lambda x: (x == x) & ~_native_isinf(x), np.isfinite)
