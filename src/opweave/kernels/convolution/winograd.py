"""3x3 convolution by Winograd's F(2x2, 3x3), which needs 16 multiplications in place of 36.

The transforms only add and halve. Where their sums cancel, a direct sum replaces them.
A tile is 2x2 outputs. Each of its 16 terms is a matrix product over the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import isqrt
from typing import Any

import numpy as np

from opweave.kernels.convolution.cancellation import is_doubtful, magnitude, magnitude_type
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
    cast,
    current_target,
    first_lanes,
    fma,
    i64,
    kernel,
    loop,
    loop_while,
    otherwise,
    parallel,
    reduce_max,
    release_gil,
    require,
    scratch,
    select,
    shuffle,
    thread_count,
    vectors,
    when,
)
from opweave.native.math import maximum, minimum

TERMS = 16
_CHANNELS_AT_ONCE = 32
_FILTERS_AT_ONCE = 8 * ROWS
_PEAKS = 8  # of a tile: for each of its pixels, the largest result and the largest term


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


def _squares(patches: Patches, left: Value, tiles: Value) -> Iterator[tuple[Value, Value, Matrix]]:
    """Runs of channels: the first, their number, and a row of tiles for each of their pixels."""
    dtype = patches.images.data.dtype
    width = padded(tiles, current_target().lanes(dtype))
    raw = Matrix.of_rows(scratch(dtype, _CHANNELS_AT_ONCE * TERMS * width), width)
    for first in loop(0, patches.channels, _CHANNELS_AT_ONCE):
        channels = minimum(patches.channels - first, _CHANNELS_AT_ONCE)
        pack_patches(raw, patches, first * TERMS, channels * TERMS, left, tiles)
        yield first, channels, raw


def _transform_inputs(panels: Matrix, patches: Patches, left: Value, tiles: Value) -> None:
    """Fill a packed panel for each term."""
    lanes = current_target().lanes(panels.data.dtype)
    for first, channels, raw in _squares(patches, left, tiles):
        for channel in loop(channels):
            for tile in loop(0, raw.row_stride, lanes):
                square = [raw.at(channel * TERMS + i, tile).load(lanes) for i in range(TERMS)]
                for term, values in enumerate(on_both_axes(_of_inputs, square)):
                    panels.at(term, (first + channel) * raw.row_stride + tile).store(values)


def _interleave(lines: Matrix, row: Value, tile: Value, pixels: list[Value], bias: Pointer) -> None:
    """Give a filter two lines of pixels."""
    lanes = current_target().lanes(bias.dtype)
    alternating = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for line in range(2):
        values = shuffle(pixels[2 * line], alternating, pixels[2 * line + 1])
        lines.at(2 * row + line, 2 * tile).store(values + bias[row])


def _largest_terms(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    shared = maximum(b, c)
    return maximum(a, shared), maximum(shared, d)


def _transform_sums(
    lines: Matrix, peaks: Matrix, sums: Matrix, bias: Pointer, rows: Value, tiles: Value
) -> None:
    """Also raises `peaks` to the magnitudes of the four pixels, and then of their terms."""
    lanes, width = current_target().lanes(bias.dtype), panel_width(bias.dtype)
    for tile in loop(0, tiles, lanes):
        highest = [Var(peaks.at(each, tile).load(lanes)) for each in range(_PEAKS)]
        for row in loop(rows):
            square = [sums.at(term, row * width + tile).load(lanes) for term in range(TERMS)]
            pixels = on_both_axes(_of_terms, square)
            _interleave(lines, row, tile, pixels, bias)
            terms = on_both_axes(_largest_terms, list(map(magnitude, square)))
            for peak, found in zip(highest, [*map(magnitude, pixels), *terms], strict=True):
                peak.value = maximum(peak.value, found)
        for each, peak in enumerate(highest):
            peaks.at(each, tile).store(peak.value)


def _has_doubts(peaks: Matrix, shares: Value, tiles: Value, dtype: np.dtype[Any]) -> Value:
    """`peaks` has the rows that `_transform_sums` raised, for each share of the filters."""
    lanes, found = current_target().lanes(dtype), Var(False)
    for tile, mask in vectors(tiles, lanes):
        highest = [Var(0, magnitude_type(dtype).vector(lanes)) for _ in range(_PEAKS)]
        for share in loop(shares):
            for each, peak in enumerate(highest):
                more = peaks.at(share * _PEAKS + each, tile).load(lanes, mask)
                peak.value = maximum(peak.value, more)
        for pixel, term in zip(highest[:4], highest[4:], strict=True):
            found.value |= reduce_max(is_doubtful(pixel.value, term.value, dtype))
    return found.value


def _sum_directly(
    out: Array, weight: Array, bias: Array, patches: Patches, left: Value, tiles: Value
) -> None:
    dtype, filters = out.data.dtype, out.shape[1]
    lanes, width = current_target().lanes(dtype), panel_width(dtype)
    sums = Matrix.of_rows(scratch(dtype, 4 * filters * width), width)
    lines = Matrix.of_rows(scratch(dtype, 4 * filters * width), 2 * width)
    for first, channels, raw in _squares(patches, left, tiles):
        for row in loop(filters):
            for tile in loop(0, tiles, lanes):
                places = [sums.at(4 * row + pixel, tile) for pixel in range(4)]
                totals = [Var(select(first == 0, 0, place.load(lanes))) for place in places]
                for channel in loop(channels):
                    for y, x in product(range(3), repeat=2):
                        tap = broadcast(weight.at(row, first + channel, y, x).load(), lanes)
                        for total, shift in zip(totals, (0, 1, 4, 5), strict=True):
                            pixel = raw.at(channel * TERMS + (4 * y + x + shift), tile)
                            total.value = fma(tap, pixel.load(lanes), total.value)
                for place, total in zip(places, totals, strict=True):
                    place.store(total.value)
                _interleave(lines, row, tile, [total.value for total in totals], bias.data)
    _store(out, lines, index(0), filters, left, tiles)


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

    Panels with a doubtful tile are summed directly, and their number is returned.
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
    shares, doubtful = ceil_divide(filters, share), Var(0)
    peaks = Matrix.of_rows(scratch(magnitude_type(dtype), across * shares * _PEAKS * width), width)

    def by_term(length: Value | int) -> Matrix:
        # The extra line spreads the terms over the sets of the cache.
        return Matrix.of_rows(scratch(dtype, TERMS * (length + line)), length + line)

    for tasks in workers(shares * across, threads):
        panels, sums = by_term(channels * width), by_term(_FILTERS_AT_ONCE * width)
        lines = Matrix.of_rows(scratch(dtype, 4 * _FILTERS_AT_ONCE * width), 2 * width)
        zeros = Matrix.of_rows(scratch(dtype, width), 0)
        zeros.data.store(broadcast(0.0, width))
        for task in tasks:
            first, left = task // across * share, task % across * width
            last, tiles = minimum(first + share, filters), minimum(patches.columns - left, width)
            own = peaks.starting_at((task % across * shares + task // across) * _PEAKS)
            for each in range(_PEAKS):
                own.at(each).store(cast(0, magnitude_type(dtype).vector(width)))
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
                _transform_sums(lines, own, sums, bias.at(top), rows, tiles)
                _store(out, lines, top, rows, left, tiles)
    # Only now, so that the verdict does not depend on how threads shared the filters.
    panels_to_redo = scratch(i64, across)
    for panel in loop(across):
        tiles = minimum(patches.columns - panel * width, width)
        with when(_has_doubts(peaks.starting_at(panel * shares * _PEAKS), shares, tiles, dtype)):
            panels_to_redo[doubtful.value] = panel * width
            doubtful.value += 1
    count = doubtful.value
    for task in parallel(count, 1):
        left = panels_to_redo[task]
        _sum_directly(out, weight, bias, patches, left, minimum(patches.columns - left, width))
    return count
