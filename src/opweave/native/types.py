"""The types of values in registers, and the dtypes they are stored as."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    """A scalar or vector type. `kind` is NumPy's letter, or "p" for an address."""

    kind: str
    bits: int
    lanes: int = 1

    def vector(self, lanes: int) -> Type:
        """The same element type with `lanes` lanes; one lane is a scalar."""
        if lanes < 1:
            raise ValueError(f"a vector needs at least one lane, not {lanes}")
        return Type(self.kind, self.bits, lanes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{max(self.bits // 8, 1)}")

    @property
    def llvm(self) -> str:
        element = {"f32": "float", "f64": "double", "p64": "ptr"}.get(
            f"{self.kind}{self.bits}", f"i{self.bits}"
        )
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    @property
    def suffix(self) -> str:
        """How the type is spelled in the name of an LLVM intrinsic."""
        element = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __repr__(self) -> str:
        element = "boolean" if self.kind == "b" else f"{self.kind}{self.bits}"
        return element if self.lanes == 1 else f"{element}x{self.lanes}"


boolean = Type("b", 1)
i8, i16, i32, i64 = Type("i", 8), Type("i", 16), Type("i", 32), Type("i", 64)
u8, u16, u32, u64 = Type("u", 8), Type("u", 16), Type("u", 32), Type("u", 64)
f32, f64 = Type("f", 32), Type("f", 64)
address = Type("p", 64)

DTypeLike = Type | np.dtype[Any] | type | str

_REGISTER_TYPES: dict[str, Type] = {
    "bool": boolean,
    "float16": f32,
    "bfloat16": f32,
    "float32": f32,
    "float64": f64,
    **{f"int{bits}": Type("i", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": Type("u", bits) for bits in (8, 16, 32, 64)},
}


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    return dtype.dtype if isinstance(dtype, Type) else np.dtype(dtype)


def supports(dtype: np.dtype[Any]) -> bool:
    """Whether kernels can load and store `dtype`."""
    return dtype.isnative and dtype.name in _REGISTER_TYPES


def value_type(dtype: DTypeLike) -> Type:
    """The type that elements of `dtype` have once loaded: f32 for the 16-bit floats."""
    if isinstance(dtype, Type):
        return dtype
    dtype = np.dtype(dtype)
    if not supports(dtype):
        raise TypeError(f"kernels do not support dtype {dtype}")
    return _REGISTER_TYPES[dtype.name]
