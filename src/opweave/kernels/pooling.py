"""Maxima and means over windows of one to three axes, and their gradients.

A table for each axis says where its windows lie, so the same loops serve sliding and adaptive
windows. The lanes of a vector are channels, or neighbouring windows of a row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import inf, prod
from typing import Any, NamedTuple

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
    first_lanes,
    fma,
    i64,
    iota,
    kernel,
    loop,
    math,
    parallel,
    parallel_ranges,
    require,
    scalar_arg,
    select,
    shuffle,
    value_type,
    vectors,
)
from opweave.native.values import truncated_divmod

# The rows of a table, which has a column for each window.
_START, _STOP, _STEP, _DIVISOR = range(4)
# The lanes of a kernel's vectors are one of these, or else windows at that positive stride.
_NEIGHBOURING_CHANNELS, _SPACED_CHANNELS = 0, -1
_WIDEST_STRIDE, _FEWEST_WINDOWS = 4, 4


class Windows(NamedTuple):
    """The windows of one axis. If they slide, also their stride, width, padding and dilation."""

    table: np.ndarray
    stride: int = 0
    shape: tuple[int, int, int] = (0, 0, 0)


def _table(start: Any, stop: Any, step: Any, divisor: Any) -> np.ndarray:
    return np.array(np.broadcast_arrays(start, stop, step, divisor), np.int64)


@lru_cache(256)
def sliding(
    size: int, count: int, width: int, stride: int, padding: int, step: int, pad_counts: bool
) -> Windows:
    """`count` windows of `width` elements that are `step` apart, cut to an axis of `size`."""
    first = np.arange(count) * stride - padding
    end = np.minimum(first + (width - 1) * step + 1, size + padding)
    start, stop = np.where(first < 0, first % step, first), np.minimum(end, size)
    table = _table(start, stop, step, end - first if pad_counts else stop - start)
    return Windows(table, stride if width <= size else 0, (width, padding, step))


@lru_cache(256)
def adaptive(size: int, count: int) -> Windows:
    """`count` windows that cover an axis of `size` as evenly as they can."""
    edges = np.arange(count + 1) * size
    start, stop = edges[:-1] // (count or 1), -(-edges[1:] // (count or 1))
    return Windows(_table(start, stop, 1, stop - start))


def _covering(table: np.ndarray, size: int) -> Windows:
    """For each position of an axis, the run of windows that it lies in."""
    bounds = (np.searchsorted(table[row], np.arange(size), "right") for row in (_STOP, _START))
    return Windows(_table(next(bounds), next(bounds), 1, 1))


class _Loops:
    """The arguments `out, x, *tables, *shape of the last axis's windows`, and loops over them."""

    def __init__(self, dtype: DType, mode: int, registers: int) -> None:
        self.out, self.x = array_arg("out", dtype, 5, writable=True), array_arg("x", dtype, 5)
        self.tables = [array_arg("windows", np.int64, 2, contiguous=True) for _ in range(3)]
        self.shape = [scalar_arg(name, i64) for name in ("width", "padding", "dilation")]
        self.mode, self.lanes = mode, min(current_target().lanes(dtype), 16)
        if mode == _NEIGHBOURING_CHANNELS:
            self.lanes *= registers  # spreads the cost of walking a window
        require_shape(self.out, *self.x.shape[:2], *(table.shape[1] for table in self.tables))
        for table, size in zip(self.tables, self.x.shape[2:], strict=True):
            require(table.shape[0] == 4, "a window takes four numbers")
            for at in loop(table.shape[1]):
                start, stop, step = (table.at(row)[at] for row in (_START, _STOP, _STEP))
                require((start >= 0) & (stop <= size) & (step > 0), "a window is out of range")
        self.require_spacing(self.out)
        self.require_spacing(self.x)

    def require_spacing(self, array: Array) -> None:
        if self.mode != _SPACED_CHANNELS:
            require(array.strides[4 if self.mode else 1] == 1, "the lanes must be neighbours")

    def _spacing(self, array: Array) -> Any:
        return array.strides[1] if self.mode == _SPACED_CHANNELS else 1

    def results(self) -> Iterator[tuple[tuple[Value, ...], Value | None]]:
        """The position and the mask of each vector of the result."""
        samples, channels, depth, height, width = self.out.shape
        block: Any = {_NEIGHBOURING_CHANNELS: channels, _SPACED_CHANNELS: self.lanes}.get(
            self.mode, 1
        )
        blocks, planes = (channels + block - 1) // block, samples * depth
        work = block * prod(self.x.shape[2:]) // (depth * height) + width * block
        for start, stop in parallel_ranges(planes * blocks * height, rows_per_task(work)):
            for plane in loop(start // height, (stop - 1) // height + 1):
                sample, first = plane // depth // blocks, plane // depth % blocks * block
                z, base = plane % depth, plane * height
                for y in loop(math.maximum(start - base, 0), math.minimum(stop - base, height)):
                    if self.mode > 0:
                        for column, mask in vectors(width, self.lanes):
                            yield (sample, first, z, y, column), mask
                        continue
                    for column in loop(width):
                        for at, mask in vectors(math.minimum(block, channels - first), self.lanes):
                            yield (sample, first + at, z, y, column), mask

    def fields(self, row: int, place: Sequence[Value], mask: Any) -> list[Value]:
        """One row of the tables, for the windows at `place`."""
        z, y, column = (each.at(row) + at for each, at in zip(self.tables, place[2:], strict=True))
        return [
            z.load(),
            y.load(),
            column.load(self.lanes, mask, 1) if self.mode > 0 else column.load(),
        ]

    def members(
        self, place: Sequence[Value], mask: Any, padding: Any = 0
    ) -> Iterator[tuple[Value, list[Value]]]:
        """The values in the windows at `place`, with their positions."""
        zs, ys, columns = (
            [table.at(row)[at] for row in (_START, _STOP, _STEP)]
            for table, at in zip(self.tables, place[2:], strict=True)
        )
        for z in loop(*zs):
            for y in loop(*ys):
                row = self.x.at(*place[:2], z, y)
                if self.mode > 0:
                    for values, column in self._along_row(row, place[4], padding):
                        yield values, [z, y, column]
                    continue
                for column in loop(*columns):
                    at = row + column * self.x.strides[4]
                    yield at.load(self.lanes, mask, 0, self._spacing(self.x)), [z, y, column]

    def _along_row(self, row: Pointer, first: Value, padding: Any) -> Iterator[tuple[Value, Value]]:
        """Loading a whole stretch and picking from it is much faster than a gather."""
        (width, margin, dilation), stride = self.shape, self.mode
        span = self.lanes << (stride - 1).bit_length()
        for tap in loop(width):
            column = first * stride - margin + tap * dilation
            inside = first_lanes(self.x.shape[4] - column, span) & ~first_lanes(-column, span)
            stretch = (row + column).load(span, inside, padding)
            picked = shuffle(stretch, range(0, self.lanes * stride, stride))
            yield picked, iota(self.lanes, i64) * stride + column

    def store(self, array: Array, place: Sequence[Value], values: Value, mask: Any) -> None:
        array.at(*place).store(values, mask, self._spacing(array))


@kernel
def peak_kernel(dtype: DType, mode: int) -> None:
    """Floating maxima without their positions."""
    pool = _Loops(dtype, mode, 4)
    for place, mask in pool.results():
        best = Var(-inf, value_type(dtype).vector(pool.lanes))
        for values, _ in pool.members(place, mask, -inf):
            best.value = select((values > best.value) | (values != values), values, best.value)
        pool.store(pool.out, place, best.value, mask)


@kernel
def max_kernel(dtype: DType, mode: int, counter: DType) -> None:
    """`run(..., indices)`. The first maximum or last NaN wins. Positions fit `counter`."""
    pool, type = _Loops(dtype, mode, 4), value_type(dtype)
    indices = array_arg("indices", np.int64, 5, writable=True)
    require_shape(indices, *pool.out.shape)
    pool.require_spacing(indices)
    depth, height, width = pool.x.shape[2:]
    lowest = -inf if type.kind == "f" else int(np.iinfo(dtype).min)
    for place, mask in pool.results():
        z, y, column = pool.fields(_START, place, mask)
        # A dilated window may hold nothing but padding.
        first = math.minimum((z * height + y) * width + column, depth * height * width - 1)
        best, index = (
            Var(lowest, type.vector(pool.lanes)),
            Var(first, value_type(counter).vector(pool.lanes)),
        )
        for values, (z, y, column) in pool.members(place, mask, lowest):
            wins = (values > best.value) | (values != values)
            best.value = select(wins, values, best.value)
            index.value = select(
                wins, cast((z * height + y) * width + column, counter), index.value
            )
        pool.store(pool.out, place, best.value, mask)
        pool.store(indices, place, index.value, mask)


@kernel
def mean_kernel(dtype: DType, mode: int) -> None:
    """`run(..., divisor)`. A divisor of 0 leaves it to the tables."""
    pool, fixed = _Loops(dtype, mode, 4), scalar_arg("divisor", i64)
    type = value_type(dtype).vector(pool.lanes)
    for place, mask in pool.results():
        total = Var(0, type)
        for values, _ in pool.members(place, mask):
            total.value += values
        z, y, column = (cast(each, type.dtype) for each in pool.fields(_DIVISOR, place, mask))
        divisor = cast(select(fixed == 0, z * y * column, cast(fixed, type.dtype)), type)
        whole = total.value
        mean = whole / divisor if type.kind == "f" else truncated_divmod(whole, divisor)[0]
        pool.store(pool.out, place, mean, mask)


@kernel
def weighted_kernel(dtype: DType, mode: int) -> None:
    """`run(..., *weights)`: sums, with a weight for each position of each axis."""
    pool, type = _Loops(dtype, mode, 4), value_type(dtype)
    weights = [array_arg("weights", f64.dtype, 1, contiguous=True) for _ in range(3)]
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


_SINGLE = np.array([[0], [1], [1], [1]], np.int64)


def arrange(
    shape: Sequence[int], axes: Sequence[Windows], channels_last: bool, is_contiguous: bool
) -> tuple[int, tuple[int, ...], list[np.ndarray]]:
    """For a result of `shape`: the mode, the first sizes of a batch of volumes, and the tables.

    The two truths are of all the arrays.
    """
    missing, last = 3 - len(axes), axes[-1]
    leading, mode = (1, *shape[: -len(axes)])[-2:], _SPACED_CHANNELS
    if leading[1] > 1 and channels_last:
        mode = _NEIGHBOURING_CHANNELS
    elif is_contiguous:
        leading = (1, prod(leading))  # more planes to fill the lanes with
        if 0 < last.stride <= _WIDEST_STRIDE and shape[-1] >= _FEWEST_WINDOWS:
            mode = last.stride
    return mode, leading + (1,) * missing, [_SINGLE] * missing + [axis.table for axis in axes]


def _run(
    make: Callable[..., Any], arrays: Sequence[np.ndarray], axes: Sequence[Windows], *rest: Any
) -> None:
    """Call a kernel on `out, x, *others`, each shown as a batch of volumes."""
    if not arrays[0].size:
        return
    rank = len(axes)
    channels_last = all(x.ndim > rank and x.strides[-rank - 1] == x.itemsize for x in arrays)
    is_contiguous = all(each.flags.c_contiguous for each in arrays)
    mode, leading, tables = arrange(arrays[0].shape, axes, channels_last, is_contiguous)
    out, x, *others = (each.reshape(leading + each.shape[-rank:]) for each in arrays)
    if mode != _SPACED_CHANNELS and x.strides[4 if mode else 1] != x.itemsize:
        mode = _SPACED_CHANNELS  # an axis of one element may have any stride
    make(x.dtype, mode)(out, x, *tables, *axes[-1].shape, *others, *rest)


def maxima(out: np.ndarray, indices: np.ndarray, x: np.ndarray, axes: Sequence[Windows]) -> None:
    """The largest element of each window, and its position in its flattened channel."""
    counter = np.dtype(np.int32 if x.size < 1 << 31 else np.int64)
    _run(lambda dtype, mode: max_kernel(dtype, mode, counter), (out, x, indices), axes)


def means(out: np.ndarray, x: np.ndarray, axes: Sequence[Windows], divisor: int) -> None:
    _run(mean_kernel, (out, x), axes, divisor)


def transposed(
    shape: Sequence[int], axes: Sequence[Windows], divisor: int
) -> tuple[list[Windows], list[np.ndarray]]:
    """The windows and weights with which `weighted_kernel` reverses the means of an array."""
    tables = [axis.table for axis in axes]
    weights = [np.ones(each.shape[1]) if divisor else 1 / each[_DIVISOR] for each in tables]
    weights[0] /= divisor or 1
    covering = list(map(_covering, tables, map(int, shape[-len(axes) :])))
    return covering, [np.ones(1)] * (3 - len(axes)) + weights


def means_backward(
    out: np.ndarray, grad: np.ndarray, axes: Sequence[Windows], divisor: int
) -> None:
    """Share each gradient among the members of its window."""
    if not grad.size:
        out[...] = 0
        return
    covering, weights = transposed(out.shape, axes, divisor)
    _run(weighted_kernel, (out, grad), covering, *weights)


def maxima_backward(out: np.ndarray, grad: np.ndarray, indices: np.ndarray, rank: int) -> None:
    """Send each gradient to its index. `out` is dense, with its channels first or last."""
    if not out.size:
        return
    leading = (1, *out.shape[:-rank])[-2:]
    flat = [each.reshape(*leading, prod(each.shape[-rank:])) for each in (out, grad, indices)]
    route_kernel(out.dtype, flat[0].strides[2] != out.itemsize)(*flat)
