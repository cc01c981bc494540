"""Element types."""

from __future__ import annotations

import builtins
from typing import Any

import ml_dtypes
import numpy as np


class dtype:
    """The type of a tensor's elements. There is one instance of each, so compare with `is`."""

    __slots__ = ("name", "numpy", "kind", "itemsize", "is_floating_point", "is_complex")

    def __init__(self, name: str, element: Any, kind: str) -> None:
        self.name = name
        self.numpy: np.dtype[Any] = np.dtype(element)
        # NumPy's letters, but "f" for the floats of ml_dtypes too, and "q" for quantized types.
        self.kind = kind
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = kind == "f"
        self.is_complex = kind == "c"

    @property
    def is_signed(self) -> builtins.bool:
        return self.kind in "ifc" and self is not float8_e8m0fnu

    def to_real(self) -> dtype:
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> dtype:
        if self.kind not in "fc":
            raise RuntimeError(f"{self} has no complex counterpart")
        return complex128 if self in (float64, complex128) else complex64

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> str:
        return self.name


bool = dtype("bool", np.bool_, "b")
uint8 = dtype("uint8", np.uint8, "u")
uint16 = dtype("uint16", np.uint16, "u")
uint32 = dtype("uint32", np.uint32, "u")
uint64 = dtype("uint64", np.uint64, "u")
int8 = dtype("int8", np.int8, "i")
int16 = dtype("int16", np.int16, "i")
int32 = dtype("int32", np.int32, "i")
int64 = dtype("int64", np.int64, "i")
float8_e4m3fn = dtype("float8_e4m3fn", ml_dtypes.float8_e4m3fn, "f")
float8_e4m3fnuz = dtype("float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, "f")
float8_e5m2 = dtype("float8_e5m2", ml_dtypes.float8_e5m2, "f")
float8_e5m2fnuz = dtype("float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, "f")
float8_e8m0fnu = dtype("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu, "f")
float16 = dtype("float16", np.float16, "f")
bfloat16 = dtype("bfloat16", ml_dtypes.bfloat16, "f")
float32 = dtype("float32", np.float32, "f")
float64 = dtype("float64", np.float64, "f")
complex64 = dtype("complex64", np.complex64, "c")
complex128 = dtype("complex128", np.complex128, "c")
quint8 = dtype("quint8", np.uint8, "q")
qint8 = dtype("qint8", np.int8, "q")
qint32 = dtype("qint32", np.int32, "q")

ALL = tuple(value for value in list(globals().values()) if isinstance(value, dtype))
BY_NAME = {each.name: each for each in ALL} | {
    "short": int16,
    "int": int32,
    "long": int64,
    "half": float16,
    "float": float32,
    "double": float64,
    "cfloat": complex64,
    "cdouble": complex128,
}
_BY_NUMPY = {each.numpy: each for each in ALL if each.kind != "q"}
_default = float32


def from_numpy(element: np.dtype[Any]) -> dtype:
    if (found := _BY_NUMPY.get(element)) is None:
        supported = ", ".join(each.name for each in _BY_NUMPY.values())
        raise TypeError(f"can't convert NumPy's {element}: the supported types are {supported}")
    return found


def get_default_dtype() -> dtype:
    """The dtype of tensors made from Python floats."""
    return _default


def set_default_dtype(d: dtype) -> None:
    """Choose the dtype of tensors made from Python floats, for the whole process."""
    global _default
    if d not in (float16, bfloat16, float32, float64):
        raise TypeError(f"the default dtype must be a floating point dtype, not {d!r}")
    _default = d


def accumulator(element: dtype) -> dtype:
    """The type that arithmetic on `element` is done in: float32 for the narrower floats."""
    return float32 if element.is_floating_point and element.itemsize < 4 else element
