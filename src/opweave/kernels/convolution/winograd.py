"""3x3 convolution by Winograd's F(2x2, 3x3), which needs 16 multiplications in place of 36.

The transforms only add and halve, so rounding errors stay close to those of a direct sum.
A tile is 2x2 outputs. Each of its 16 terms is a matrix product over the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isqrt
from typing import Any

import numpy as np

from opweave.kernels.convolution.patches import Patches, pack_patches
from opweave.kernels.convolution.window import declare_window, unravel
from opweave.kernels.matmul.blocked import even_part, store_block
from opweave.kernels.matmul.packing import Matrix, index, padded
from opweave.kernels.matmul.scheduling import ceil_divide, workers
from opweave.kernels.matmul.tile import ROWS, Lookahead, line_length, multiply_tile, panel_width
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    current_target,
    first_lanes,
    i64,
    kernel,
    loop,
    loop_while,
    otherwise,
    parallel,
    reduce_sum,
    release_gil,
    require,
    scratch,
    select,
    shuffle,
    thread_count,
    value_type,
    vectors,
    when,
)
from opweave.native.math import minimum

TERMS = 16
_CHANNELS_AT_ONCE = 32
_FILTERS_AT_ONCE = 8 * ROWS


def _of_taps(a: Value, b: Value, c: Value) -> Sequence[Value]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


def _of_inputs(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a - c, b + c, c - b, b - d


def _of_terms(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + b + c, b - c - d


def on_both_axes(transform: Callable[..., Sequence[Value]], square: list[Value]) -> list[Value]:
    side = isqrt(len(square))
    lines = [transform(*square[start : start + side]) for start in range(0, len(square), side)]
    columns = [transform(*column) for column in zip(*lines, strict=True)]
    return [value for line in zip(*columns, strict=True) for value in line]


def _transform_weight(weight: Array) -> Matrix:
    """The 16 matrices of filters by channels, each flattened into a row."""
    (filters, channels, *_), dtype = weight.shape, weight.data.dtype
    lanes, stride = current_target().lanes(dtype), filters * channels + line_length(dtype)
    terms = Matrix.of_rows(scratch(dtype, TERMS * stride), stride)
    has_lines = weight.strides[1] == 1
    is_dense = (weight.strides[1] == 9) & (weight.strides[2] == 3) & (weight.strides[3] == 1)
    require(has_lines | is_dense, "the weight must have adjacent channels or be contiguous")

    def store(first: Value, taps: list[Value], mask: Value | None) -> None:
        for term, values in enumerate(on_both_axes(_of_taps, taps)):
            (terms.at(term) + first).store(values, mask)

    for each in parallel(filters, 4096 // channels + 1):
        for channel, mask in vectors(channels, lanes):
            first = each * channels + channel
            with when(has_lines):
                places = [weight.at(each, channel, *divmod(tap, 3)) for tap in range(9)]
                store(first, [place.load(lanes, mask) for place in places], mask)
            with otherwise():
                wide = None if mask is None else first_lanes(9 * (channels - channel), 9 * lanes)
                mixed = weight.at(each, channel).load(9 * lanes, wide)
                store(first, [shuffle(mixed, range(tap, 9 * lanes, 9)) for tap in range(9)], mask)
    return terms


def _transform_inputs(panels: Matrix, patches: Patches, left: Value, tiles: Value) -> None:
    """Fill a packed panel for each term."""
    lanes, dtype = current_target().lanes(panels.data.dtype), panels.data.dtype
    width = padded(tiles, lanes)
    raw = Matrix.of_rows(scratch(dtype, _CHANNELS_AT_ONCE * TERMS * width), width)
    for first in loop(0, patches.channels, _CHANNELS_AT_ONCE):
        channels = minimum(patches.channels - first, _CHANNELS_AT_ONCE)
        pack_patches(raw, patches, first * TERMS, channels * TERMS, left, tiles)
        for channel in loop(channels):
            for tile in loop(0, width, lanes):
                square = [raw.at(channel * TERMS + i, tile).load(lanes) for i in range(TERMS)]
                for term, values in enumerate(on_both_axes(_of_inputs, square)):
                    panels.at(term, (first + channel) * width + tile).store(values)


def _transform_sums(lines: Matrix, sums: Matrix, bias: Pointer, rows: Value, tiles: Value) -> Value:
    """Give each filter two lines of pixels. Returns NaN if any pixel is not finite, or else 0."""
    lanes, width = current_target().lanes(bias.dtype), panel_width(bias.dtype)
    poison = Var(0.0, value_type(bias.dtype).vector(2 * lanes))
    alternating = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for row in loop(rows):
        for tile in loop(0, tiles, lanes):
            square = [sums.at(term, row * width + tile).load(lanes) for term in range(TERMS)]
            pixels = on_both_axes(_of_terms, square)
            for line in range(2):
                values = shuffle(pixels[2 * line], alternating, pixels[2 * line + 1])
                lines.at(2 * row + line, 2 * tile).store(values + bias[row])
                poison.value += values - values
    return reduce_sum(poison.value)


def _store(out: Array, lines: Matrix, top: Value, rows: Value, left: Value, tiles: Value) -> None:
    down, across = (ceil_divide(size, 2) for size in out.shape[2:])
    done = Var(0)
    with loop_while(lambda: done.value < tiles):
        image, y, x = unravel(left + done.value, (down, across))
        length = minimum(across - x, tiles - done.value)
        for line in loop(minimum(out.shape[2] - 2 * y, 2)):
            planes = Matrix(out.at(image, top, 2 * y + line, 2 * x), *out.strides[1::2])
            source = Matrix.of_rows(lines.at(line, 2 * done.value), 2 * lines.row_stride)
            store_block(planes, source, rows, minimum(out.shape[3] - 2 * x, 2 * length))
        done.value += length


@kernel
def winograd_convolution(dtype: np.dtype[Any]) -> Value:
    """The window is that of the tiles: 4x4 taps, two apart.

    Returns whether the result is finite. If not, it may have NaN where a direct sum has infinity.
    """
    out, weight = array_arg("out", dtype, 4, writable=True), array_arg("weight", dtype, 4)
    bias, images = array_arg("bias", dtype, 1, contiguous=True), array_arg("images", dtype, 5)
    window, (batch, filters, height, breadth) = declare_window(), out.shape
    patches, channels = Patches.of(images, window, index(1), index(0) != 0), images.shape[1]
    given = (*weight.shape, bias.shape[0], images.shape[0], window.taps, window.pixels)
    expected = (filters, channels, 3, 3, filters, batch, TERMS)
    tiles_per_image = ceil_divide(height, 2) * ceil_divide(breadth, 2)
    for size, wanted in zip(given, (*expected, tiles_per_image), strict=True):
        require((size == wanted) & (size > 0), "the shapes do not form a convolution")
    release_gil()
    terms, width, line = _transform_weight(weight), panel_width(dtype), line_length(dtype)
    across, threads = ceil_divide(patches.columns, width), thread_count()
    share = even_part(filters, ceil_divide(filters, select(across < 4 * threads, threads, 1)), ROWS)
    failures = scratch(i64, 1)
    failures[0] = 0

    def by_term(length: Value | int) -> Matrix:
        # The extra line spreads the terms over the sets of the cache.
        return Matrix.of_rows(scratch(dtype, TERMS * (length + line)), length + line)

    for tasks in workers(ceil_divide(filters, share) * across, threads):
        panels, sums = by_term(channels * width), by_term(_FILTERS_AT_ONCE * width)
        lines = Matrix.of_rows(scratch(dtype, 4 * _FILTERS_AT_ONCE * width), 2 * width)
        zeros = Matrix.of_rows(scratch(dtype, width), 0)
        zeros.data.store(broadcast(0.0, width))
        for task in tasks:
            first, left = task // across * share, task % across * width
            last, tiles = minimum(first + share, filters), minimum(patches.columns - left, width)
            _transform_inputs(panels, patches, left, tiles)
            for top in loop(first, last, _FILTERS_AT_ONCE):
                rows = minimum(last - top, _FILTERS_AT_ONCE)
                for term in loop(TERMS):
                    for row in loop(0, rows, ROWS):
                        strip = Matrix.of_rows(terms.at(term, (top + row) * channels), channels)
                        is_last = row + ROWS >= rows
                        onward = select(is_last, terms.row_stride - row * channels, ROWS * channels)
                        later = strip._replace(data=strip.data + onward)
                        multiply_tile(
                            Matrix.of_rows(sums.at(term, row * width), width),
                            zeros,
                            strip,
                            minimum(rows - row, ROWS),
                            panels.at(term),
                            tiles,
                            channels,
                            Lookahead(later, later, index(0)),
                        )
                with when(_transform_sums(lines, sums, bias.at(top), rows, tiles) != 0):
                    failures.atomic_add(1)
                _store(out, lines, top, rows, left, tiles)
    return failures[0] == 0
