"""Convolution with one filter for each channel. Vectors run along the channels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.convolution.window import Window, declare_window, is_within, unravel
from opweave.kernels.matmul.packing import index
from opweave.kernels.matmul.scheduling import ceil_divide
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    boolean,
    broadcast,
    current_target,
    fma,
    i64,
    kernel,
    loop,
    parallel,
    require,
    scratch,
    select,
    vectors,
    when,
)
from opweave.native.math import minimum

_WORK_PER_TASK = 1 << 16
_UNROLLED = 4
_PIXELS_PER_PIECE = 256


class _Pixel(NamedTuple):
    """An output pixel, and those of its taps that fall inside the image."""

    result: Pointer
    origin: Pointer
    tap_count: Value
    table: Pointer

    def taps(self) -> Iterator[tuple[Value, Pointer]]:
        for number in loop(self.tap_count):
            yield self.table[2 * number], self.origin + self.table[2 * number + 1]


class _Problem(NamedTuple):
    """Results and images are (batch, three axes, channel). A piece is part of a result's line."""

    results: Array
    images: Array
    window: Window

    @property
    def pieces_per_line(self) -> Value:
        return ceil_divide(self.results.shape[3], _PIXELS_PER_PIECE)

    @property
    def pieces(self) -> Value:
        batch, depth, height = self.results.shape[:3]
        return batch * depth * height * self.pieces_per_line

    def pixels(self, piece: Value) -> Iterator[_Pixel]:
        results, images, (axes, _, taps, reach) = self
        image, plane, line, part = unravel(piece, (*results.shape[1:3], self.pieces_per_line))
        z, y, first = axes[0].origin(plane), axes[1].origin(line), part * _PIXELS_PER_PIECE
        table, count, was_clear = scratch(i64, 2 * taps), Var(0), Var(False, boolean)
        for column in loop(first, minimum(first + _PIXELS_PER_PIECE, results.shape[3])):
            x = axes[2].origin(column)
            is_clear = is_within(x, images.shape[3])
            is_clear &= is_within(x + reach.at(taps - 1)[2], images.shape[3])
            # Away from the ends of the line, one table serves every pixel.
            with when(~(is_clear & was_clear.value)):
                count.value = 0
                for tap in loop(taps):
                    dz, dy, dx = (reach.at(tap)[axis] for axis in range(3))
                    table[2 * count.value] = tap
                    table[2 * count.value + 1] = sum(
                        i * n for i, n in zip((dz, dy, dx), images.strides[1:4], strict=True)
                    )
                    is_inside = is_within(z + dz, images.shape[1])
                    is_inside &= is_within(y + dy, images.shape[2])
                    count.value += select(is_inside & is_within(x + dx, images.shape[3]), 1, 0)
            was_clear.value = is_clear
            result = results.at(image, plane, line, column)
            yield _Pixel(result, images.at(image, z, y, x), count.value, table)


def _declare(results: Array, weight: Array) -> _Problem:
    images, window = array_arg("images", results.data.dtype, 5), declare_window()
    channels = images.shape[4]
    outputs = (axis.outputs for axis in window.axes)
    expected = (images.shape[0], *outputs, channels, window.taps, channels)
    for size, wanted in zip((*results.shape, *weight.shape), expected, strict=True):
        require((size == wanted) & (size > 0), "the shapes do not form a convolution")
    require((images.strides[4] == 1) & (results.strides[4] == 1), "the channels must be adjacent")
    return _Problem(results, images, window)


def _channel_vectors(count: Value, lanes: int) -> Iterator[tuple[Value, int, Value | None]]:
    """The start, width and mask of each step through the channels. The first steps are wide."""
    wide = _UNROLLED * lanes
    whole = count - count % wide
    for start in loop(0, whole, wide):
        yield start, wide, None
    for start, mask in vectors(count - whole, lanes):
        yield whole + start, lanes, mask


@kernel
def depthwise_convolution(dtype: np.dtype[Any]) -> None:
    """`weight` is (tap, channel)."""
    out = array_arg("out", dtype, 5, writable=True)
    weight = array_arg("weight", dtype, 2, contiguous=True)
    bias = array_arg("bias", dtype, 1, contiguous=True)
    problem, (taps, channels) = _declare(out, weight), weight.shape
    require(bias.shape[0] == channels, "the bias must have one element for each channel")
    work = minimum(out.shape[3], _PIXELS_PER_PIECE) * taps * channels
    for piece in parallel(problem.pieces, ceil_divide(index(_WORK_PER_TASK), work)):
        for pixel in problem.pixels(piece):
            for start, lanes, mask in _channel_vectors(channels, current_target().lanes(dtype)):
                total = Var((bias.data + start).load(lanes, mask))
                for tap, source in pixel.taps():
                    factors = (weight.at(tap) + start).load(lanes, mask)
                    total.value = fma((source + start).load(lanes, mask), factors, total.value)
                (pixel.result + start).store(total.value, mask)


@kernel
def depthwise_weight_gradient(dtype: np.dtype[Any]) -> None:
    """Add the gradient to `out`, which is (tap, channel)."""
    out = array_arg("out", dtype, 2, writable=True, contiguous=True)
    grad = array_arg("grad", dtype, 5)
    problem, (taps, channels) = _declare(grad, out), out.shape
    narrow = current_target().lanes(dtype)
    width = _UNROLLED * narrow
    work = grad.shape[0] * problem.window.pixels * taps * width
    for block in parallel(ceil_divide(channels, width), ceil_divide(index(_WORK_PER_TASK), work)):
        first, count = block * width, minimum(channels - block * width, width)
        # Each piece is summed apart, which keeps the rounding errors of long sums small.
        sums = scratch(dtype, taps * width)
        for piece in loop(problem.pieces):
            for tap in loop(taps):
                (sums + tap * width).store(broadcast(0.0, width))
            for pixel in problem.pixels(piece):
                for start, lanes, mask in _channel_vectors(count, narrow):
                    factors = (pixel.result + first + start).load(lanes, mask)
                    for tap, source in pixel.taps():
                        total, values = sums + tap * width + start, source + first + start
                        total.store(fma(values.load(lanes, mask), factors, total.load(lanes)))
            for tap in loop(taps):
                for start, mask in vectors(count, narrow):
                    total, part = out.at(tap) + first + start, sums + tap * width + start
                    total.store(total.load(narrow, mask) + part.load(narrow), mask)
