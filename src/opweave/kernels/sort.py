"""Stable orders along the last axis. NaN counts as larger than every number."""

from __future__ import annotations

import numpy as np

from opweave.kernels.reduce import Array, widened

_SHORTEST_PACKED = 256
_SHORTEST_FILTERED = 512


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
    if x.size < _SHORTEST_PACKED and not descending:
        return widened(x).argsort(kind="stable")
    keys = _keys(x, descending)
    if keys.dtype != np.int32 or x.size < _SHORTEST_PACKED or x.shape[-1] >> 32:
        return keys.argsort(kind="stable")
    # With its index in the low half no key ties, so NumPy's vectorised unstable sort will do.
    packed = keys.astype(np.int64, order="C")
    packed <<= 32
    packed |= np.arange(x.shape[-1])
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


def leading(x: Array, count: int, descending: bool) -> Array:
    """The first `count` indices of `order`, without sorting the rest of a long row."""
    length = x.shape[-1]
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
        last = np.take_along_axis(rows, trial - 1, -1)
        counts = np.where(last <= values if right else last < values, trial, counts)
    return counts
