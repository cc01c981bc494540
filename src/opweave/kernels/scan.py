"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from operator import add, mul
from typing import Any

import numpy as np

from opweave.kernels.folds import Array, DType
from opweave.kernels.memory import empty
from opweave.kernels.reduce import is_large_float
from opweave.native import Var, array_arg, cast, f64, kernel, loop, math, parallel, require, vectors

_GRAIN = 16384
_LANES = 16  # a cache line of float32, which is all that is read from each row at a time
_STEPS: dict[np.ufunc, Callable[[Any, Any], Any]] = {np.add: add, np.multiply: mul}


@kernel
def scan_columns(
    step: Callable[[Any, Any], Any], identity: float, element: DType, lanes: int
) -> None:
    """Accumulate along the middle axis in double precision, `lanes` columns at a time."""
    out = array_arg("out", element, 3, writable=True, contiguous=True)
    x = array_arg("x", element, 3, contiguous=True)
    for size, wanted in zip(out.shape, x.shape, strict=True):
        require(size == wanted, "a scan's result must have the shape of its input")
    outer, length, inner = x.shape
    tiles = (inner + lanes - 1) // lanes
    for task in parallel(outer * tiles, _GRAIN // (length * lanes + 1) + 1):
        left = task % tiles * lanes
        first = task // tiles * length * inner + left
        for _, mask in vectors(math.minimum(inner - left, lanes), lanes):
            running = Var(identity, f64.vector(lanes))
            for row in loop(length):
                offset = first + row * inner
                running.value = step(running.value, cast((x.data + offset).load(lanes, mask), f64))
                (out.data + offset).store(cast(running.value, element), mask)


def accumulate(combine: np.ufunc, x: Array, axis: int, result: DType) -> Array:
    """`combine.accumulate`. Rounding errors pile up along a scan, so floats run as doubles."""
    if combine in _STEPS and x.dtype == result and is_large_float(x):
        axis %= x.ndim
        grouped = (prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))
        out, lanes = empty(x.shape, result), 1 if grouped[2] == 1 else _LANES
        run = scan_columns(_STEPS[combine], float(combine.identity), result, lanes)
        run(out.reshape(grouped), np.ascontiguousarray(x).reshape(grouped))
        return out
    running = (
        result if result.kind in "biu" else np.complex128 if result.kind == "c" else np.float64
    )
    return combine.accumulate(x, axis, running)
