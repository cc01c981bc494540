"""The entry point: checks, the result's shape, and the choice of kernel."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from opweave.kernels.elementwise import broadcast_shape
from opweave.kernels.matmul.blocked import blocked_product
from opweave.kernels.matmul.skinny import dot_product, row_sum_product
from opweave.kernels.memory import empty

DTYPE_NAMES = frozenset({"float32", "float64", "float16", "bfloat16"})

FEW = 8
_SHORTEST_RUN = 32  # below this, vectors along a line of `b` are mostly overhead


@cache
def _no_bias(dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.name not in DTYPE_NAMES:
        raise TypeError(f"matmul does not support {dtype}")
    return np.zeros((), dtype)


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {a} and {b}")
    if len(b) == 2 or a[:-2] == b[:-2]:
        return (*a[:-1], b[-1])
    return (*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1])


def _group(rows: int, for_six: int = 6) -> int:
    """How many of a few rows a kernel takes at a time."""
    if rows <= 2:
        return 1 if rows == 1 else 2
    return for_six if 4 < rows <= 6 else 4


def choose_kernel(a: Any, b: Any) -> tuple[Any, tuple[Any, ...], int | None]:
    """The kernel for two arrays, and its arguments after the bias. It reads no element.

    Also which operand, if any, must first be copied so that it is contiguous in depth.
    """
    dtype, rows = a.dtype, a.shape[-2]
    depth, columns = b.shape[-2:]
    unit, (down_a, along_a), (down_b, along_b) = dtype.itemsize, a.strides[-2:], b.strides[-2:]
    if rows <= FEW and (rows <= columns or columns > FEW):
        if down_b == unit and depth >= _SHORTEST_RUN:
            return dot_product(dtype, _group(rows)), (False,), None if along_a == unit else 0
        if along_b == unit and columns >= _SHORTEST_RUN:
            return row_sum_product(dtype, _group(rows, 3)), (False,), None
    elif columns <= FEW:
        if along_a == unit and depth >= _SHORTEST_RUN:
            return dot_product(dtype, _group(columns)), (True,), None if down_b == unit else 1
        if down_a == unit and rows >= _SHORTEST_RUN:
            return row_sum_product(dtype, _group(columns, 3)), (True,), None
    # Transposing `a` and the result can be less work than transposing `b`.
    transposed = down_b == unit and 2 * rows * (depth + columns) < depth * columns
    return blocked_product(dtype), (transposed, None), None


def _run(out: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray) -> None:
    run, options, copied = choose_kernel(a, b)
    run(out, a.copy() if copied == 0 else a, b.mT.copy().mT if copied == 1 else b, bias, *options)


def matmul(
    a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, out: np.ndarray | None = None
) -> np.ndarray:
    """`a @ b + bias`, for arrays of any strides that share a dtype in `DTYPE_NAMES`.

    Batch dimensions broadcast, as does `bias` to the result. The 16-bit floats are summed in
    float32 and rounded once. The result does not depend on the number of threads.
    """
    shape, dtype = _result_shape(a.shape, b.shape), a.dtype
    zero = _no_bias(dtype)
    if bias is None:
        bias = zero
    if out is None:
        out = empty(shape, dtype)
    elif out.shape != shape or out.dtype != dtype:
        raise ValueError(f"out must be {dtype} of shape {shape}, not {out.dtype} of {out.shape}")
    elif any(np.may_share_memory(out, operand) for operand in (a, b, bias)):
        out[...] = matmul(a, b, bias)
        return out
    if a.size and b.size:
        _run(out, a, b, bias)
    else:
        out[...] = bias
    return out
