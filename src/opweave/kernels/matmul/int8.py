"""Products with int8 weights, which become floats only in registers."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.kernels.matmul.packing import padded
from opweave.kernels.matmul.scheduling import ceil_divide, useful_threads, workers
from opweave.kernels.matmul.tile import LINE_BYTES, zero_sums
from opweave.kernels.rows import require_shape
from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    cast,
    current_target,
    fma,
    i8,
    kernel,
    loop,
    reduce_sum,
    require,
    value_type,
    vectors,
)
from opweave.native.math import maximum, minimum

_WORK_PER_THREAD = 1 << 15
_STREAM_BYTES = 64 << 10
_PREFETCH_BYTES = 512
_STREAMS = 6


def _sums(rows: list[Pointer], lines: list[Pointer], depth: Value) -> list[list[Var[Value]]]:
    """For each row and line of weights, a vector whose lanes add up to their product."""
    dtype = rows[0].dtype
    lanes, sums = current_target().lanes(dtype), zero_sums(dtype, len(rows), len(lines))

    def add(k: Value, mask: Value | None) -> None:
        weights = [cast((line + k).load(lanes, mask), value_type(dtype)) for line in lines]
        for row, totals in zip(rows, sums, strict=True):
            inputs = (row + k).load(lanes, mask)
            for weight, total in zip(weights, totals, strict=True):
                total.value = fma(inputs, weight, total.value)

    whole = depth & -LINE_BYTES if len(rows) == 1 else 0
    if len(rows) == 1:
        for k in loop(0, whole, LINE_BYTES):
            for line in lines:
                (line + k + _PREFETCH_BYTES).prefetch(1)
            for offset in range(0, LINE_BYTES, lanes):
                add(k + offset, None)
    for k, mask in vectors(depth - whole, lanes):
        add(whole + k, mask)
    return sums


@kernel
def int8_product(dtype: np.dtype[Any], is_single: bool) -> None:
    """`run(out, x, weight, scales)` stores `x @ weight.T * scales`. `is_single` suits one row."""
    out, x = array_arg("out", dtype, 2, writable=True), array_arg("x", dtype, 2)
    weight, scales = array_arg("weight", i8, 2), array_arg("scales", dtype, 1)
    (rows, depth), columns, target = x.shape, weight.shape[0], current_target()
    for array, shape in ((out, (rows, columns)), (weight, (columns, depth)), (scales, (columns,))):
        require_shape(array, *shape)
    is_contiguous = (x.strides[1] == 1) & (weight.strides[1] == 1)
    require(is_contiguous | (depth <= 1), "the depth must be contiguous")
    group = 1 if is_single else 4
    streams = _STREAMS if is_single else (target.registers - 1) // (group + 1)
    # A task takes rows that stay in the cache, and several long runs of the weight side by side.
    height = padded(maximum(target.l2_bytes // 2 // dtype.itemsize // (depth + 1), 1), group)
    down = ceil_divide(rows, height)
    threads = useful_threads(rows * columns * depth, _WORK_PER_THREAD)
    longest = streams * (_STREAM_BYTES // (depth + 1) + 1)
    span = ceil_divide(columns, padded(ceil_divide(columns, longest), threads) * streams)
    across = ceil_divide(columns, span * streams)
    for tasks in workers(down * across, threads):
        for task in tasks:
            first_row, start = task // across * height, task % across * span * streams
            for first in loop(start, minimum(start + span, columns)):
                # Past the edge, the last row or column is computed again.
                chosen = [minimum(first + n * span, columns - 1) for n in range(streams)]
                lines = [weight.at(column) for column in chosen]
                for top in loop(first_row, minimum(first_row + height, rows), group):
                    taken = [minimum(top + n, rows - 1) for n in range(group)]
                    sums = _sums([x.at(row) for row in taken], lines, depth)
                    for row, totals in zip(taken, sums, strict=True):
                        for column, total in zip(chosen, totals, strict=True):
                            scale = scales.at(column).load()
                            out.at(row, column).store(reduce_sum(total.value) * scale)
