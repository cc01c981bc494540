"""Conversion between values in registers and their form in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.native.targets import current_target
from opweave.native.types import DTypeLike, Type, as_dtype, f32, u8, u16, u32, value_type
from opweave.native.values import Operand, Value, bitcast, cast, emit, intrinsic, select

_FLOAT32_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16


def stored_type(dtype: np.dtype[Any]) -> Type:
    type = value_type(dtype)
    return u8 if type.kind == "b" else u16 if type.kind == "f" and dtype.itemsize == 2 else type


def decode(stored: Value, dtype: np.dtype[Any]) -> Value:
    if dtype.name == "bfloat16":
        return bitcast(cast(stored, u32) << 16, f32)
    if dtype.name == "float16":
        return _from_float16(stored)
    return cast(stored, dtype)


def encode(operand: Operand, dtype: np.dtype[Any]) -> Value:
    value = cast(operand, dtype)
    if dtype.name == "bfloat16":
        bits = bitcast(value, u32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return cast(select(value != value, bits | 0x400000, rounded) >> 16, u16)
    if dtype.name == "float16":
        return _to_float16(value)
    return cast(value, stored_type(dtype))


def round_to(operand: Operand, dtype: DTypeLike) -> Value:
    """What storing `operand` as `dtype` and loading it again would give."""
    dtype = as_dtype(dtype)
    return decode(encode(operand, dtype), dtype)


def _half(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _from_float16(stored: Value) -> Value:
    type, half = f32.vector(stored.lanes), _half(stored.lanes)
    if current_target().converts_float16:
        narrow = emit(stored.type, f"bitcast {stored.typed} to {half}")
        return _fenced(emit(type, f"fpext {half} {narrow.ref} to {type.llvm}"))
    bits = cast(stored, u32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = bitcast(bitcast(magnitude | 0x3F000000, f32) - 0.5, u32)
    wide = select(magnitude < 0x400, subnormal, normal)
    wide = select(magnitude >= 0x7C00, normal | _FLOAT32_INFINITY, wide)
    return bitcast(wide | ((bits & 0x8000) << 16), f32)


def _to_float16(value: Value) -> Value:
    type, half = u16.vector(value.lanes), _half(value.lanes)
    if current_target().converts_float16:
        narrow = emit(type, f"fptrunc {_fenced(value).typed} to {half}")
        return emit(type, f"bitcast {half} {narrow.ref} to {type.llvm}")
    magnitude = bitcast(abs(value), u32)
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # The spacing of float32 just above 0.5 is that of float16's subnormals.
    subnormal = bitcast(abs(value) + 0.5, u32) - 0x3F000000
    narrow = select(abs(value) < 2.0**-14, subnormal, normal)
    narrow = select(abs(value) >= 65536.0, 0x7C00, narrow)
    narrow = select(value != value, 0x7E00, narrow)
    return cast(narrow | ((bitcast(value, u32) >> 16) & 0x8000), u16)


def _fenced(value: Value) -> Value:
    """Stop LLVM from moving arithmetic into half precision, where it may need library calls."""
    return intrinsic("arithmetic.fence", value)
