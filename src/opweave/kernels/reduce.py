"""Reductions of arrays over any dimensions, which are given in rising order.

A result is new memory, and may keep the reduced dimensions as 1 or drop them.
"""

from __future__ import annotations

from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from opweave.kernels.folds import NOWHERE, Array, Dims, DType, partial_results

# Below this many elements NumPy is about as fast, and needs neither LLVM nor a compile.
NATIVE_FROM = 16384
# NumPy adds along outer axes one element at a time, so longer sums get double precision.
_LONGEST_PLAIN_SUM = 128
# From this length on, NumPy's own vector loop finds an extreme's index in a single pass.
_LONG_ROW = 256
_FEW_PARTIALS = 16  # which are added as they are

_F32, _F64 = np.dtype(np.float32), np.dtype(np.float64)
_DOUBLED = {_F32: _F64, np.dtype(np.complex64): np.dtype(np.complex128)}
_COMPUTED_IN: dict[DType, DType] = {
    np.dtype(np.float16): _F32,
    np.dtype(ml_dtypes.bfloat16): _F32,
    _F32: _F32,
    _F64: _F64,
}


def widened(x: Array) -> Array:
    """`x` with floats of less than 32 bits, on which NumPy is slow or inexact, as float32."""
    return x.astype(_F32) if x.itemsize < 4 and x.dtype.kind not in "biu" else x


def _is_reduced(x: Array, dims: Dims) -> bool:
    return max(map(x.shape.__getitem__, dims), default=1) == 1


def is_large_float(x: Array) -> bool:
    return x.size >= NATIVE_FROM and x.dtype in _COMPUTED_IN


def _is_native(x: Array, dims: Dims) -> bool:
    return is_large_float(x) and not _is_reduced(x, dims)


def _beside(result: Any, x: Array, dims: Dims) -> Any:
    return result.reshape([1 if axis in dims else size for axis, size in enumerate(x.shape)])


def _summed(partials: Array, dims: Dims) -> Any:
    count = prod([partials.shape[each] for each in dims])
    if count > _FEW_PARTIALS:
        return total(partials, dims, partials.dtype)
    return partials if count == 1 else np.add.reduce(partials, dims)


def total(x: Array, dims: Dims, compute: DType) -> Any:
    """The sum, accumulated in `compute` or better."""
    if x.size > _LONGEST_PLAIN_SUM:
        if _is_native(x, dims) and compute.kind == "f":
            return _summed(partial_results("sum", x, dims, compute), dims)
        compute = _DOUBLED.get(compute, compute)
    return np.add.reduce(x, dims, compute)


def squares(x: Array, dims: Dims, compute: DType, center: Any = None) -> Any:
    """The sum of squared distances from zero, or from `center`, which is shaped like a result."""
    if center is not None:
        center = _beside(center, x, dims)
    if _is_native(x, dims):
        name = "squares" if center is None else "deviations"
        return _summed(partial_results(name, x, dims, compute, center), dims)
    x = x if x.dtype.kind == "c" else x.astype(compute, copy=False)
    x = x if center is None else x - center
    return total((x * x.conj()).real, dims, compute)


def extreme(x: Array, dims: Dims, largest: bool) -> Any:
    """The largest or smallest element, and NaN if there is one."""
    if not _is_native(x, dims):
        return (np.maximum if largest else np.minimum).reduce(widened(x), dims)
    partials = partial_results("max" if largest else "min", x, dims, _COMPUTED_IN[x.dtype])
    return partials if _is_reduced(partials, dims) else extreme(partials, dims, largest)


def extreme_index(x: Array, dims: Dims, largest: bool) -> Any:
    """Where `extreme` first occurs along one dimension, or among all the elements."""
    if len(dims) != 1:
        x, dims = x.reshape(-1), (0,)
    axis, length = dims[0], x.shape[dims[0]]
    if _is_native(x, dims) and length < NOWHERE:
        has_long_rows = length >= _LONG_ROW and x.strides[axis] == x.itemsize >= 4
        if not (has_long_rows and x.flags.c_contiguous):
            found = _beside(extreme(x, dims, largest), x, dims)
            return partial_results("find", x, dims, _COMPUTED_IN[x.dtype], found).min(axis)
    return widened(x).argmax(axis) if largest else widened(x).argmin(axis)
