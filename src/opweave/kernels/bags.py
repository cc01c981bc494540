"""Combining the rows of a table in bags, without gathering them first.

A bag is the run of `index` between two neighbours in `bounds`.
"""

from __future__ import annotations

import numpy as np

from opweave import native
from opweave.kernels.indexing import Array, DType, checked
from opweave.kernels.memory import empty
from opweave.kernels.rows import compute_dtype, contiguous, require_shape, row_sum
from opweave.native import (
    Value,
    array_arg,
    current_target,
    i64,
    kernel,
    loop,
    parallel,
    require,
    select,
    value_type,
    vectors,
)

_GRAIN = 16384


def _row(table: native.Array, number: Value) -> native.Pointer:
    require((number >= 0) & (number < table.shape[0]), "an index is out of bounds", IndexError)
    return table.at(number)


@kernel
def _bag_loop(dtype: DType, keeps_largest: bool) -> None:
    """Fill `out`, which starts as zeros. The last array is the factors, or the maxima's rows."""
    real = compute_dtype(dtype)
    out = array_arg("out", real, 2, writable=True, contiguous=True)
    table = array_arg("table", dtype, 2, contiguous=True)
    index, bounds = array_arg("index", i64, 1), array_arg("bounds", i64, 1)
    (bags, width), (count,) = out.shape, index.shape
    require((table.shape[1] == width) & (bounds.shape[0] > bags), "the sizes do not match")
    if keeps_largest:
        require_shape(
            sources := array_arg("sources", i64, 2, writable=True, contiguous=True), bags, width
        )
    else:
        require_shape(factors := array_arg("factors", dtype, 1), count)
    lanes = current_target().lanes(real)
    for bag in parallel(bags, _GRAIN * bags // (count * width + 1) + 1):
        first, last = bounds.at(bag).load(), bounds.at(bag + 1).load()
        require((first >= 0) & (last <= count), "a bag is out of bounds")
        for k in loop(first, last):
            row = _row(table, number := index.at(k).load())
            for column, mask in vectors(width, lanes):
                to, value = out.at(bag) + column, (row + column).load(lanes, mask)
                held = to.load(lanes, mask)
                if keeps_largest:
                    wins = (~(value <= held) & (held == held)) | (k == first)
                    to.store(select(wins, value, held), mask)
                    origin = sources.at(bag) + column
                    origin.store(select(wins, number, origin.load(lanes, mask)), mask)
                else:
                    to.store(held + value * factors.at(k).load(), mask)


@kernel
def _dot_loop(dtype: DType) -> None:
    out = array_arg("out", dtype, 1, writable=True)
    first, second = (array_arg(name, dtype, 2, contiguous=True) for name in ("first", "second"))
    of_first, of_second = (array_arg(name, i64, 1) for name in ("of_first", "of_second"))
    (count,), width, real = out.shape, first.shape[1], value_type(compute_dtype(dtype))
    require_shape(of_first, count)
    require_shape(of_second, count)
    require(second.shape[1] == width, "the sizes do not match")
    lanes = current_target().lanes(real)
    for k in parallel(count, _GRAIN // (width + 1) + 1):
        x, y = _row(first, of_first.at(k).load()), _row(second, of_second.at(k).load())

        def term(
            at: Value, mask: Value | None, x: native.Pointer = x, y: native.Pointer = y
        ) -> Value:
            return (x + at).load(lanes, mask) * (y + at).load(lanes, mask)

        out.at(k).store(row_sum(width, real, term))


def _readable(table: Array, index: Array) -> tuple[Array, Array]:
    """A contiguous table and an index into it. Of any other, at most the rows in use are copied."""
    index = checked(index, len(table), 0)
    if table.flags.c_contiguous or len(index) >= len(table):
        return table if table.flags.c_contiguous else contiguous(table), index
    return contiguous(table[index]), np.arange(len(index))


def sums(table: Array, index: Array, bounds: Array, factors: Array) -> Array:
    """Each bag's sum of its rows times their `factors`, in at least single precision."""
    out = np.zeros((len(bounds) - 1, table.shape[1]), compute_dtype(table.dtype))
    _bag_loop(table.dtype, False)(out, *_readable(table, index), bounds, factors)
    return out


def maxima(table: Array, index: Array, bounds: Array) -> tuple[Array, Array]:
    """Each bag's largest elements and the first rows that have them, or zeros if it is empty."""
    out = np.zeros((len(bounds) - 1, table.shape[1]), compute_dtype(table.dtype))
    sources, (rows, places) = np.zeros(out.shape, np.int64), _readable(table, index)
    _bag_loop(table.dtype, True)(out, rows, places, bounds, sources)
    if len(rows) != len(table) and len(index):
        sources = index[sources] * (np.diff(bounds) > 0)[:, None]
    return out, sources


def dots(first: Array, of_first: Array, second: Array, of_second: Array) -> Array:
    """The products of pairs of rows, which two indices choose from two tables."""
    (first, of_first), (second, of_second) = (
        _readable(first, of_first),
        _readable(second, of_second),
    )
    out = empty(of_first.shape, first.dtype)
    _dot_loop(first.dtype)(out, first, second, of_first, of_second)
    return out
