"""Reductions of arrays over any dimensions, which are given in rising order."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]
Dims = tuple[int, ...]

_F32, _F64 = np.dtype(np.float32), np.dtype(np.float64)
_DOUBLED = {_F32: _F64, np.dtype(np.complex64): np.dtype(np.complex128)}
# NumPy adds along outer axes one element at a time, so longer sums get double precision.
_LONGEST_PLAIN_SUM = 128


def widened(x: Array) -> Array:
    """`x` with floats of less than 32 bits, on which NumPy is slow or inexact, as float32."""
    return x.astype(_F32) if x.itemsize < 4 and x.dtype.kind not in "biu" else x


def total(x: Array, dims: Dims, compute: DType) -> Any:
    """The sum, accumulated in `compute` or better."""
    if x.size > _LONGEST_PLAIN_SUM:
        compute = _DOUBLED.get(compute, compute)
    return np.add.reduce(x, dims, compute)


def squares(x: Array, dims: Dims, compute: DType, center: Any = None) -> Any:
    """The sum of squared distances from zero, or from `center`, which has the result's shape."""
    x = widened(x) if center is None else widened(x) - np.expand_dims(center, dims)
    return total((x * x.conj()).real, dims, compute)


def extreme(x: Array, dims: Dims, largest: bool) -> Any:
    """The largest or smallest element, and NaN if there is one."""
    return (np.maximum if largest else np.minimum).reduce(widened(x), dims)


def extreme_index(x: Array, dims: Dims, largest: bool) -> Any:
    """Where `extreme` first occurs along one dimension, or among all the elements."""
    x, axis = (x, dims[0]) if len(dims) == 1 else (x.reshape(-1), 0)
    return widened(x).argmax(axis) if largest else widened(x).argmin(axis)
