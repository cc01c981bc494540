"""Maxima and means over windows of one to three axes, and their gradients.

A table for each axis says where its windows lie, so the same loops serve sliding and adaptive
windows. The lanes of a vector are channels: neighbours in memory, or else a stride apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import inf, prod
from typing import Any

import numpy as np

from opweave.kernels.rows import DType, require_shape, rows_per_task
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    cast,
    current_target,
    f64,
    fma,
    i64,
    kernel,
    loop,
    math,
    parallel,
    require,
    scalar_arg,
    select,
    value_type,
    vectors,
)
from opweave.native.values import truncated_divmod

# The columns of a table, which has a row for each window.
_START, _STOP, _STEP, _DIVISOR = range(4)


def _table(start: Any, stop: Any, step: Any, divisor: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(start, stop, step, divisor), 1).astype(np.int64)


@lru_cache(256)
def sliding(
    size: int, count: int, width: int, stride: int, padding: int, step: int, pad_counts: bool
) -> np.ndarray:
    """`count` windows of `width` elements that are `step` apart, cut to an axis of `size`."""
    first = np.arange(count) * stride - padding
    end = np.minimum(first + min((width - 1) * step + 1, size + 2 * padding), size + padding)
    start, stop = np.where(first < 0, first % step, first), np.minimum(end, size)
    return _table(start, stop, min(step, size), end - first if pad_counts else stop - start)


@lru_cache(256)
def adaptive(size: int, count: int) -> np.ndarray:
    """`count` windows that cover an axis of `size` as evenly as they can."""
    edges = np.arange(count + 1) * size
    start, stop = edges[:-1] // (count or 1), -(-edges[1:] // (count or 1))
    return _table(start, stop, 1, stop - start)


def _covering(table: np.ndarray, size: int) -> np.ndarray:
    """For each position of an axis, the run of windows that it lies in."""
    bounds = [np.searchsorted(table[:, each], np.arange(size), "right") for each in (_STOP, _START)]
    return _table(*bounds, 1, 1)


class _Windows:
    """The arguments `out, x, *tables`, and the loops over them."""

    def __init__(self, dtype: DType, interleaved: bool) -> None:
        self.out, self.x = array_arg("out", dtype, 5, writable=True), array_arg("x", dtype, 5)
        self.tables = [array_arg("windows", np.int64, 2, contiguous=True) for _ in range(3)]
        self.interleaved, self.lanes = interleaved, current_target().lanes(dtype)
        require_shape(self.out, *self.x.shape[:2], *(table.shape[0] for table in self.tables))
        for table, size in zip(self.tables, self.x.shape[2:], strict=True):
            require(table.shape[1] == 4, "a window takes four numbers")
            for row in loop(table.shape[0]):
                window = table.at(row)
                inside = (window[_START] >= 0) & (window[_STOP] <= size) & (window[_STEP] > 0)
                require(inside, "a window lies outside the input")

    def spacing(self, array: Array) -> Any:
        """The distance between the lanes of a vector."""
        return 1 if self.interleaved else array.strides[1]

    def results(self) -> Iterator[tuple[tuple[Value, ...], Value | None]]:
        """The position and the mask of each vector of the result."""
        samples, channels, depth, height, width = self.out.shape
        block = channels if self.interleaved else self.lanes
        blocks, rows = (channels + block - 1) // block, depth * height
        tasks = samples * blocks * rows
        work = samples * channels * prod(self.x.shape[2:]) // tasks + width * block
        for task in parallel(tasks, rows_per_task(work)):
            sample, first = task // rows // blocks, task // rows % blocks * block
            z, y = task % rows // height, task % height
            for column in loop(width):
                for channel, mask in vectors(math.minimum(block, channels - first), self.lanes):
                    yield (sample, first + channel, z, y, column), mask

    def windows(self, place: Sequence[Value]) -> list[Pointer]:
        return [table.data + 4 * at for table, at in zip(self.tables, place[2:], strict=True)]

    def members(self, place: Sequence[Value], mask: Any) -> Iterator[tuple[Value, list[Value]]]:
        """The values in a window, with their positions."""
        zs, ys, columns = ([each[field] for field in range(3)] for each in self.windows(place))
        for z in loop(*zs):
            for y in loop(*ys):
                row = self.x.at(*place[:2], z, y)
                for column in loop(*columns):
                    at = row + column * self.x.strides[4]
                    yield at.load(self.lanes, mask, 0, self.spacing(self.x)), [z, y, column]

    def store(self, array: Array, place: Sequence[Value], values: Value, mask: Any) -> None:
        array.at(*place).store(values, mask, self.spacing(array))

    def require_spacing(self, *arrays: Array) -> None:
        for array in arrays if self.interleaved else ():
            require(array.strides[1] == 1, "the channels must be neighbours")


@kernel
def max_kernel(dtype: DType, interleaved: bool) -> None:
    """`run(out, x, *tables, indices)`. The first maximum wins, or else the last NaN."""
    pool, type = _Windows(dtype, interleaved), value_type(dtype)
    indices = array_arg("indices", np.int64, 5, writable=True)
    require_shape(indices, *pool.out.shape)
    pool.require_spacing(pool.out, pool.x, indices)
    depth, height, width = pool.x.shape[2:]
    for place, mask in pool.results():
        z, y, column = (each[_START] for each in pool.windows(place))
        # A dilated window may hold nothing but padding.
        first = math.minimum((z * height + y) * width + column, depth * height * width - 1)
        best = Var(-inf if type.kind == "f" else int(np.iinfo(dtype).min), type.vector(pool.lanes))
        index = Var(first, i64.vector(pool.lanes))
        for values, (z, y, column) in pool.members(place, mask):
            wins = (values > best.value) | (values != values)
            best.value = select(wins, values, best.value)
            index.value = select(wins, (z * height + y) * width + column, index.value)
        pool.store(pool.out, place, best.value, mask)
        pool.store(indices, place, index.value, mask)


@kernel
def mean_kernel(dtype: DType, interleaved: bool) -> None:
    """`run(out, x, *tables, divisor)`. A divisor of 0 leaves it to the tables."""
    pool, type = _Windows(dtype, interleaved), value_type(dtype)
    fixed = scalar_arg("divisor", i64)
    pool.require_spacing(pool.out, pool.x)
    for place, mask in pool.results():
        total = Var(0, type.vector(pool.lanes))
        for values, _ in pool.members(place, mask):
            total.value += values
        z, y, column = (each[_DIVISOR] for each in pool.windows(place))
        divisor = cast(select(fixed == 0, z * y * column, fixed), type.vector(pool.lanes))
        whole = total.value
        mean = whole / divisor if type.kind == "f" else truncated_divmod(whole, divisor)[0]
        pool.store(pool.out, place, mean, mask)


@kernel
def weighted_kernel(dtype: DType, interleaved: bool) -> None:
    """`run(out, x, *tables, *weights)`: sums, with a weight for each position of each axis."""
    pool, type = _Windows(dtype, interleaved), value_type(dtype)
    weights = [array_arg("weights", f64.dtype, 1, contiguous=True) for _ in range(3)]
    pool.require_spacing(pool.out, pool.x)
    for axis, size in zip(weights, pool.x.shape[2:], strict=True):
        require_shape(axis, size)
    for place, mask in pool.results():
        total = Var(0, type.vector(pool.lanes))
        for values, position in pool.members(place, mask):
            z, y, column = (axis.data[at] for axis, at in zip(weights, position, strict=True))
            total.value = fma(values, cast(z * y * column, type), total.value)
        pool.store(pool.out, place, total.value, mask)


@kernel
def route_kernel(dtype: DType, interleaved: bool) -> None:
    """`run(out, grad, indices)`, each `(samples, channels, positions)`: add up by index."""
    out = array_arg("out", dtype, 3, writable=True)
    grad, indices = array_arg("grad", dtype, 3), array_arg("indices", np.int64, 3)
    samples, channels, size = out.shape
    require_shape(grad, samples, channels, indices.shape[2])
    require_shape(indices, *grad.shape)
    require(out.strides[1 if interleaved else 2] == 1, "out must be dense")
    block, lanes = 32 if interleaved else 1, current_target().lanes(dtype)
    blocks = (channels + block - 1) // block
    for task in parallel(samples * blocks, rows_per_task(size * block)):
        sample, first = task // blocks, task % blocks * block
        count = math.minimum(block, channels - first) if interleaved else 1
        for run in loop(size if interleaved else 1):
            for at, mask in vectors(count if interleaved else size, lanes):
                (out.at(sample, first, run) + at).store(
                    cast(0, value_type(dtype).vector(lanes)), mask
                )
        for position in loop(grad.shape[2]):
            for channel in loop(first, first + count):
                index = indices.at(sample, channel, position).load()
                require((index >= 0) & (index < size), "an index is out of range", RuntimeError)
                place = out.at(sample, channel, index)
                place.store(place.load() + grad.at(sample, channel, position).load())


_WHOLE_AXIS = np.array([[0, 1, 1, 1]], np.int64)


def _run(
    make: Callable[..., Any], arrays: Sequence[np.ndarray], tables: Sequence[np.ndarray], *rest: Any
) -> None:
    """Call a kernel with `out, x, *others`, each shown as a batch of volumes."""
    if not arrays[0].size:
        return
    rank, missing = len(tables), 3 - len(tables)
    axis = -rank - 1
    interleaved = all(each.strides[axis] == each.itemsize for each in arrays)
    leading = (1, *arrays[0].shape[:axis], arrays[0].shape[axis])[-2:]
    interleaved = interleaved and leading[1] > 1
    if all(each.flags.c_contiguous for each in arrays) and not interleaved:
        leading = (1, prod(leading))  # more planes to fill the lanes with
    out, x, *others = (
        each.reshape(leading + (1,) * missing + each.shape[-rank:]) for each in arrays
    )
    make(x.dtype, interleaved)(out, x, *[_WHOLE_AXIS] * missing, *tables, *others, *rest)


def maxima(
    out: np.ndarray, indices: np.ndarray, x: np.ndarray, tables: Sequence[np.ndarray]
) -> None:
    """The largest element of each window, and its position in its flattened channel."""
    _run(max_kernel, (out, x, indices), tables)


def means(out: np.ndarray, x: np.ndarray, tables: Sequence[np.ndarray], divisor: int) -> None:
    _run(mean_kernel, (out, x), tables, divisor)


def means_backward(
    out: np.ndarray, grad: np.ndarray, tables: Sequence[np.ndarray], divisor: int
) -> None:
    """Share each gradient among the members of its window."""
    if not grad.size:
        out[...] = 0
        return
    sizes = out.shape[-len(tables) :]
    weights = [np.ones(len(each)) if divisor else 1 / each[:, _DIVISOR] for each in tables]
    weights[0] /= divisor or 1
    covering = [_covering(table, size) for table, size in zip(tables, sizes, strict=True)]
    _run(weighted_kernel, (out, grad), covering, *[np.ones(1)] * (3 - len(tables)), *weights)


def maxima_backward(out: np.ndarray, grad: np.ndarray, indices: np.ndarray, rank: int) -> None:
    """Send each gradient to its index. `out` is dense, with its channels first or last."""
    if not out.size:
        return
    leading = (1, *out.shape[:-rank])[-2:]
    flat = [each.reshape(*leading, prod(each.shape[-rank:])) for each in (out, grad, indices)]
    route_kernel(out.dtype, flat[0].strides[2] != out.itemsize)(*flat)
