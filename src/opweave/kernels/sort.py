"""Stable orders along the last axis. NaN counts as larger than every number."""

from __future__ import annotations

from math import prod

import numpy as np

from opweave.kernels.folds import Array, DType
from opweave.kernels.reduce import is_large_float, widened
from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    current_target,
    i64,
    kernel,
    loop,
    loop_while,
    math,
    parallel,
    reduce_max,
    require,
    stack,
    value_type,
    vectors,
    when,
)

_SHORTEST_PACKED = 256
_SHORTEST_FILTERED = 512
_MOST_INSERTED = 128
_GRAIN = 16384
_MOST_DIMS = 32  # that NumPy sorts


def _as_matrix(x: Array) -> Array:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _keys(x: Array, descending: bool) -> Array:
    """Integers that rise in the wanted order, and are equal where the elements tie."""
    x = widened(x)
    if x.dtype.kind == "f":
        # Adding zero turns -0.0 into 0.0. Negative floats are ordered against their bits.
        bits = np.where(x != x, np.nan, x + 0).view(f"i{x.itemsize}")
        x = bits ^ ((bits >> (8 * x.itemsize - 1)) & np.iinfo(bits.dtype).max)
    return ~x if descending else x


def order(x: Array, descending: bool = False) -> Array:
    """The indices that sort each row, with ties in their original order."""
    if x.ndim > _MOST_DIMS:
        return order(_as_matrix(x), descending).reshape(x.shape)
    x = widened(x)
    if x.itemsize != 4 or x.size < _SHORTEST_PACKED or x.shape[-1] >> 32:
        if descending:
            return x.shape[-1] - 1 - x[..., ::-1].argsort(kind="stable")[..., ::-1]
        return x.argsort(kind="stable")
    # With its index in the low half no key ties, so NumPy's vectorised unstable sort will do.
    packed = _keys(x, descending).astype(np.uint64 if x.dtype.kind == "u" else np.int64, order="C")
    packed <<= 32
    packed |= np.arange(x.shape[-1], dtype=packed.dtype)
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed.view(np.int64)


@kernel
def select_leading(element: DType, descending: bool) -> None:
    """Insert each row's elements into a short sorted list, skipping vectors that can't enter it."""
    out = array_arg("out", i64, 2, writable=True, contiguous=True)
    x = array_arg("x", element, 2, contiguous=True)
    (rows, length), count = x.shape, out.shape[1]
    fits = (count >= 1) & (count <= math.minimum(length, _MOST_INSERTED))
    require(fits & (out.shape[0] == rows), "the selection does not fit the rows")
    lanes = current_target().lanes(value_type(element))

    def precedes(first: Value, second: Value) -> Value:
        high, low = (first, second) if descending else (second, first)
        return ~(high <= low) & (low == low)

    def insert(values: Pointer, indices: Pointer, value: Value, index: Value, last: Value) -> None:
        place = Var(last)
        with loop_while(
            lambda: (place.value > 0) & precedes(value, values[math.maximum(place.value - 1, 0)])
        ):
            values[place.value] = values[place.value - 1]
            indices[place.value] = indices[place.value - 1]
            place.value -= 1
        values[place.value], indices[place.value] = value, index

    for row in parallel(rows, _GRAIN // length + 1):
        values, indices, source = stack(value_type(element), _MOST_INSERTED), out.at(row), x.at(row)

        values[0] = 0
        for index in loop(count):
            insert(values, indices, source[index], index, index)
        for start, mask in vectors(length - count, lanes):
            first = count + start
            with when(reduce_max(precedes((source + first).load(lanes, mask), values[count - 1]))):
                for index in loop(first, math.minimum(first + lanes, length)):
                    with when(precedes(source[index], values[count - 1])):
                        insert(values, indices, source[index], index, count - 1)


def leading(x: Array, count: int, descending: bool) -> Array:
    """The first `count` indices of `order`, without sorting the rest of a long row."""
    length = x.shape[-1]
    if 0 < count <= _MOST_INSERTED and is_large_float(x):
        out = np.empty((*x.shape[:-1], count), np.int64)
        dense = np.ascontiguousarray(x).reshape(-1, length)
        select_leading(x.dtype, descending)(out.reshape(-1, count), dense)
        return out
    if length < max(_SHORTEST_FILTERED, 8 * count) or not (count and x.size):
        return order(x, descending)[..., :count].copy()
    rows = widened(x).reshape(-1, length)
    place = length - count if descending else count - 1
    bound = np.partition(rows, place)[:, place, None]
    chosen = np.flatnonzero(~(rows < bound if descending else rows > bound))
    row, column = np.divmod(chosen, length)
    ranked = column[np.lexsort((_keys(rows[row, column], descending), row))]
    starts = row.searchsorted(np.arange(len(rows)))
    return ranked[starts[:, None] + np.arange(count)].reshape(*x.shape[:-1], count)


def insertion_points(rows: Array, values: Array, right: bool) -> Array:
    """How many elements of its sorted row precede each value, or with `right` also equal it."""
    if rows.ndim == 1:
        return np.asarray(rows.searchsorted(values, "right" if right else "left"))
    rows, values, length = _keys(rows, False), _keys(values, False), rows.shape[-1]
    counts = np.zeros(values.shape, np.int64)
    for bit in reversed(range(length.bit_length())):
        trial = np.minimum(counts + (1 << bit), length)
        last = at_indices(rows, trial - 1)
        counts = np.where(last <= values if right else last < values, trial, counts)
    return counts


def at_indices(rows: Array, indices: Array) -> Array:
    """`np.take_along_axis` along the last axis, by flat indices where that is quicker."""
    if rows.ndim == 1 or rows.size == rows.shape[-1] > 0:
        return rows.reshape(-1).take(indices)
    if rows.ndim > _MOST_DIMS:
        return at_indices(_as_matrix(rows), _as_matrix(indices)).reshape(indices.shape)
    if not (rows.flags.c_contiguous and rows.size):
        return np.take_along_axis(rows, indices, -1)
    starts = np.arange(0, rows.size, rows.shape[-1]).reshape(*rows.shape[:-1], 1)
    return rows.take(indices + starts)
