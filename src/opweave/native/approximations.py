"""Inline float32 code for the transcendental functions that models spend their time in.

Each table is a weighted minimax fit, lowest power first, to the expression named above it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opweave.native.control import Var, loop, when
from opweave.native.lanes import reduce_max
from opweave.native.pointers import stack
from opweave.native.types import f32, f64, i32, i64
from opweave.native.values import Value, bitcast, call, cast, fma, intrinsic, select, unify

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.16666521, 0.041668266, 0.0083686765, 0.0013820757)
# (tanh(x) - x) / x**3, in x**2, for |x| <= 0.625
_TANH = (-0.3333328, 0.1333141, -0.053737137, 0.020630803, -0.00569578)
# erf(x) / x - 1, in x**2, for |x| <= 0.92
_ERF_NEAR = (0.12837915, -0.376125, 0.11281877, -0.026768582, 0.004995859, -0.00060038414)
# log(erfc(x)) / x + 1 for 0.92 <= x <= 4
_ERF_FAR = (
    -0.12865213,
    -0.63513607,
    -0.10626288,
    0.023785105,
    -0.003653644,
    0.0003256217,
    -1.1519052e-05,
)
# log2 of the normal distribution's tail beyond x, for 0 <= x <= 6
_TAIL = (
    -1.0, -1.1511089, -0.4591672, -0.052643407, 0.0073016067,
    -0.00033385874, -0.000100293764, 2.0681518e-05, -1.2438044e-06,
)  # fmt: skip
# 2**r for |r| <= 1/2
_EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671517, 0.0013264739)
# (log(1 + f) - f + f**2 / 2) / f**3 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (
    0.3333333,
    -0.25000823,
    0.20001248,
    -0.1662332,
    0.14201386,
    -0.13160238,
    0.12763733,
    -0.0763662,
)
# (sin(r) - r) / r**3 and (cos(r) - 1) / r**2, in r**2, for |r| <= pi / 4
_SIN = (-0.16666655, 0.008332189, -0.00019518282)
_COS = (-0.5, 0.041666646, -0.0013887311, 2.4432562e-05)

# The high parts end in zeros, so their products with small integers are exact without FMA.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_WIDE_LN2_HIGH = round(math.log(2) * 2**32) / 2**32
_WIDE_LN2_LOW = -4.2009150726810846e-11
_HALF_PI_HIGH = round(math.pi * 2**31) / 2**32
_HALF_PI_LOW = math.pi / 2 - _HALF_PI_HIGH + math.cos(math.pi / 2)
_LARGEST_REDUCED_ANGLE = 2.0**20

# Adding one of these rounds to a whole number and leaves it in the low bits.
_ROUNDER = 1.5 * 2**23
_WIDE_ROUNDER = 1.5 * 2**52
_SQRT_HALF_BITS = 0x3F3504F3


def call_libm(name: str, *operands: Value) -> Value:
    """Apply the C library's function lane by lane."""
    values = unify(*operands)
    element, lanes = values[0].type.vector(1), values[0].lanes
    name += "f" if element == f32 else ""
    if lanes == 1:
        return call(name, element, *values)
    buffers = [stack(element, lanes) for _ in values]
    for buffer, value in zip(buffers, values, strict=True):
        buffer.store(value)
    for lane in loop(lanes):
        buffers[0][lane] = call(name, element, *(buffer[lane] for buffer in buffers))
    return buffers[0].load(lanes)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _split_exp(x: Value) -> tuple[Value, Value]:
    """m and n such that exp(x) = m * 2**(n - 127). Only the low bits of n are meaningful."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER + 127)
    whole = rounded - (_ROUNDER + 127)
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return _polynomial(rest, (1.0, 1.0, *_EXP)), bitcast(rounded, i32)


def _wide_exp_nonpositive(x: Value) -> Value:
    x = select(x < -709.0, -709.0, x)  # where the exponent field, and so the result, is zero
    rounded = fma(x, 1 / math.log(2), _WIDE_ROUNDER + 1023)
    whole = rounded - (_WIDE_ROUNDER + 1023)
    rest = fma(whole, -_WIDE_LN2_LOW, fma(whole, -_WIDE_LN2_HIGH, x))
    series = [1 / math.factorial(power) for power in range(14)]
    return _polynomial(rest, series) * bitcast(bitcast(rounded, i64) << 52, f64)


def exp_nonpositive(x: Value) -> Value:
    if x.type.bits == 64:
        return _wide_exp_nonpositive(x)
    # At -88 the exponent field below is zero, which makes the product exactly zero.
    mantissa, exponent = _split_exp(select(x < -88.0, -88.0, x))
    return mantissa * bitcast(exponent << 23, f32)


def softmax_weight(x: Value) -> Value:
    """exp(x) for x <= 0, in fewer steps. Its error grows with -x, where the weight counts less."""
    x = select(x < -88.0, -88.0, x)
    rounded = fma(x, 1 / math.log(2), _ROUNDER + 127)
    rest = fma(x, 1 / math.log(2), (_ROUNDER + 127) - rounded)
    return _polynomial(rest, _EXP2) * bitcast(bitcast(rounded, i32) << 23, f32)


def exp(x: Value) -> Value:
    x = select(x < -105.0, -105.0, x)
    mantissa, exponent = _split_exp(select(x > 89.0, 89.0, x))
    # Two factors reach the subnormals and infinity, which one exponent field cannot.
    first = (exponent + 127) >> 1
    return mantissa * bitcast(first << 23, f32) * bitcast((exponent + 127 - first) << 23, f32)


def tanh(x: Value) -> Value:
    size, square = abs(x), x * x
    near = fma(size * square, _polynomial(square, _TANH), size)
    decay = exp_nonpositive(select(size > 10.0, 10.0, size) * -2.0)
    far = 1.0 - (decay + decay) / (1.0 + decay)
    return intrinsic("copysign", select(size < 0.625, near, far), x)


def erf(x: Value) -> Value:
    size = select(abs(x) > 4.0, 4.0, abs(x))
    near = fma(size, _polynomial(size * size, _ERF_NEAR), size)
    mantissa, exponent = _split_exp(fma(size, _polynomial(size, _ERF_FAR), -size))
    far = fma(-mantissa, bitcast(exponent << 23, f32), 1.0)
    return intrinsic("copysign", select(size < 0.92, near, far), x)


def normal_cdf(x: Value) -> Value:
    """Within 1.5e-7, as `(1 + erf(x / sqrt(2))) / 2` is, at half the cost."""
    size = abs(x)
    power = _polynomial(size, _TAIL)
    rounded = power + (_ROUNDER + 127)
    mantissa = _polynomial(power - (rounded - (_ROUNDER + 127)), _EXP2)
    tail = select(size > 6.0, 0.0, mantissa * bitcast(bitcast(rounded, i32) << 23, f32))
    return select(x > 0, 1.0 - tail, tail)


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    offset = bitcast(select(is_subnormal, x * 2.0**23, x), i32) - _SQRT_HALF_BITS
    exponent = cast(offset >> 23, f32)
    exponent = select(is_subnormal, exponent - 23.0, exponent)
    rest = bitcast((offset & 0x7FFFFF) + _SQRT_HALF_BITS, f32) - 1.0
    correction = fma(rest * rest, _polynomial(rest, (-0.5, *_LOG)), exponent * _LN2_LOW)
    result = fma(exponent, _LN2_HIGH, rest + correction)
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def _sine(x: Value, name: str, quarter_turns: int) -> Value:
    wide = cast(x, f64)
    turns = fma(wide, 2 / math.pi, _WIDE_ROUNDER) - _WIDE_ROUNDER
    rest = cast(fma(turns, -_HALF_PI_LOW, fma(turns, -_HALF_PI_HIGH, wide)), f32)
    quadrant = bitcast(cast(turns, f32) + _ROUNDER, i32) + quarter_turns
    square = rest * rest
    sine = select(x == 0, x, fma(rest * square, _polynomial(square, _SIN), rest))
    value = select(quadrant & 1, _polynomial(square, (1.0, *_COS)), sine)
    result = Var(select(quadrant & 2, -value, value))
    is_huge = abs(x) > _LARGEST_REDUCED_ANGLE
    with when(reduce_max(is_huge)):
        result.value = select(is_huge, call_libm(name, x), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _sine(x, "sin", 0)


def cos(x: Value) -> Value:
    return _sine(x, "cos", 1)
