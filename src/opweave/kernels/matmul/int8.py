"""Products with int8 weights.

Turning each weight into a float takes longer than reading it from memory. So the input becomes
16-bit integers instead, with a scale for each block of 64, and the blocks are multiplied as those.
"""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.matmul.packing import padded
from opweave.kernels.matmul.scheduling import ceil_divide, useful_threads, workers
from opweave.kernels.matmul.skinny import lookahead
from opweave.kernels.matmul.tile import zero_sums
from opweave.kernels.rows import require_shape
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    bitcast,
    cast,
    current_target,
    f32,
    fma,
    i8,
    i16,
    i32,
    kernel,
    loop,
    parallel,
    reduce_max,
    reduce_sum,
    require,
    scratch,
    shuffle,
    vectors,
)
from opweave.native.math import maximum, minimum

DTYPE_NAMES = frozenset({"float32", "float16", "bfloat16"})

_BLOCK, _LARGEST = 64, 32767.0
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
_WORK_PER_THREAD = 1 << 15
_STREAM_BYTES = 64 << 10
# Lines of the weight, by the rows that are taken at a time. More would spill narrow registers.
_STREAMS = {1: 6, 2: 2, 4: 1}


class _Row(NamedTuple):
    """Its whole blocks as integers, their scales, and the floats for what is left over."""

    integers: Pointer
    scales: Pointer
    floats: Pointer


def _round(row: _Row, blocks: Value) -> None:
    lanes = current_target().lanes(f32)
    for block in loop(blocks):
        places = [block * _BLOCK + offset for offset in range(0, _BLOCK, lanes)]
        parts = [(row.floats + place).load(lanes) for place in places]
        # Magnitudes are ordered as their bits are, with NaN on top.
        bits = reduce_max(reduce(maximum, [bitcast(abs(part), i32) for part in parts]))
        peak = maximum(bitcast(bits, f32), 1e-33)
        row.scales[block], factor = peak / _LARGEST, _LARGEST / peak
        for place, part in zip(places, parts, strict=True):
            (row.integers + place).store(cast(bitcast(fma(part, factor, _ROUNDER), i32), i16))


def _pairs(left: Value, right: Value) -> Value:
    """The sums of neighbouring products, which is one instruction on x86."""
    products = cast(left, i32) * cast(right, i32)
    even, odd = (shuffle(products, range(start, products.lanes, 2)) for start in (0, 1))
    return even + odd


def _sums(rows: list[_Row], lines: list[Pointer], depth: Value) -> list[list[Var[Value]]]:
    """For each row and line of weights, a vector whose lanes add up to their product."""
    lanes, blocks = current_target().lanes(f32), depth >> 6
    sums = zero_sums(np.dtype(np.float32), len(rows), len(lines))
    distance, level = lookahead(lines[0].dtype)
    for block in loop(blocks):
        places = [block * _BLOCK + offset for offset in range(0, _BLOCK, 2 * lanes)]
        for number, line in enumerate(lines):
            (line + places[0] + distance).prefetch(level)
            weights = [cast((line + place).load(2 * lanes), i16) for place in places]
            for row, totals in zip(rows, sums, strict=True):
                inputs = [(row.integers + place).load(2 * lanes) for place in places]
                exact = cast(reduce(add, map(_pairs, inputs, weights)), f32)
                totals[number].value = fma(exact, row.scales[block], totals[number].value)
    done = blocks * _BLOCK
    for k, mask in vectors(depth - done, lanes):
        weights = [cast((line + done + k).load(lanes, mask), f32) for line in lines]
        for row, totals in zip(rows, sums, strict=True):
            left = (row.floats + done + k).load(lanes, mask)
            for weight, total in zip(weights, totals, strict=True):
                total.value = fma(left, weight, total.value)
    return sums


def _rounded(x: Array) -> Any:
    """A function that gives each `_Row`."""
    (rows, depth), blocks = x.shape, x.shape[1] >> 6
    integers, scales = scratch(i16, rows * blocks * _BLOCK), scratch(f32, rows * blocks)

    def row_at(number: Value) -> _Row:
        return _Row(integers + number * blocks * _BLOCK, scales + number * blocks, x.at(number))

    for number in parallel(rows, _WORK_PER_THREAD // (depth + 1) + 1):
        _round(row_at(number), blocks)
    return row_at


def int8_product(dtype: np.dtype[Any], rows: int) -> Any:
    """`run(out, x, weight, scales)` stores `x @ weight.T * scales`. It suits this many rows."""
    return _int8_product(dtype, 1 if rows == 1 else 2 if rows == 2 else 4)


@kernel
def _int8_product(dtype: np.dtype[Any], group: int) -> None:
    out, x = array_arg("out", dtype, 2, writable=True), array_arg("x", dtype, 2)
    weight, scales = array_arg("weight", i8, 2), array_arg("scales", dtype, 1)
    (rows, depth), columns, target = x.shape, weight.shape[0], current_target()
    for array, shape in ((out, (rows, columns)), (weight, (columns, depth)), (scales, (columns,))):
        require_shape(array, *shape)
    is_contiguous = (x.strides[1] == 1) & (weight.strides[1] == 1)
    require(is_contiguous | (depth <= 1), "the depth must be contiguous")
    row_at = _rounded(x)
    streams = 4 if target.vector_bytes >= _BLOCK else _STREAMS[group]
    # A task takes rows that stay in the cache, and several long runs of the weight side by side.
    height = padded(target.l2_bytes // 4 // (depth + 1) + 1, group)
    down = ceil_divide(rows, height)
    threads = useful_threads(rows * columns * depth, _WORK_PER_THREAD)
    longest = streams * (_STREAM_BYTES // (depth + 1) + 1)
    span = ceil_divide(columns, padded(ceil_divide(columns, longest), threads) * streams)
    across = ceil_divide(columns, span * streams)
    for tasks in workers(down * across, threads):
        for task in tasks:
            first_row, start = task // across * height, task % across * span * streams
            for top in loop(first_row, minimum(first_row + height, rows), group):
                # Past the edge, the last row or column is computed again.
                taken = [minimum(top + n, rows - 1) for n in range(group)]
                inputs = list(map(row_at, taken))
                for first in loop(start, minimum(start + span, columns)):
                    chosen = [minimum(first + n * span, columns - 1) for n in range(streams)]
                    sums = _sums(inputs, [weight.at(column) for column in chosen], depth)
                    for row, totals in zip(taken, sums, strict=True):
                        for column, total in zip(chosen, totals, strict=True):
                            scale = scales.at(column).load()
                            out.at(row, column).store(reduce_sum(total.value) * scale)
