"""3x3 convolution by Winograd's F(2x2, 3x3) or F(4x4, 3x3), with weights transformed beforehand.

The channels are last. A tile is `side` by `side` outputs, and each of its `(side + 2) ** 2` terms
is a matrix product over the channels. The terms are a polynomial's values at 0, at pairs of
opposite points and at infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from operator import or_

import numpy as np

from opweave.kernels.convolution.cancellation import is_doubtful, magnitude, magnitude_type
from opweave.kernels.convolution.window import is_within, unravel
from opweave.kernels.convolution.winograd import on_both_axes
from opweave.kernels.matmul import matmul
from opweave.kernels.matmul.blocked import even_part
from opweave.kernels.matmul.packing import Matrix, index
from opweave.kernels.matmul.prepacked import (
    FLOAT,
    Results,
    Rows,
    declare_packed,
    multiply_packed,
    pack,
)
from opweave.kernels.matmul.scheduling import ceil_divide
from opweave.kernels.matmul.tile import ROWS, line_length
from opweave.kernels.rows import tree
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    call_step,
    current_target,
    f32,
    fma,
    i64,
    kernel,
    loop,
    parallel_ranges,
    reduce_max,
    release_gil,
    require,
    scalar_arg,
    scratch,
    select,
    stack,
    step_arg,
    when,
)
from opweave.native.math import maximum, minimum
from opweave.native.pointers import pointer_from

CHANNEL_MULTIPLE = 16

# These are exact in binary, and their rounding errors are a fraction of those of 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_CHUNK_BYTES = 4 << 20  # of transformed inputs and sums, which should stay in the cache
_FEWEST_TILES = 8 * ROWS  # in a chunk, since each chunk reads all the weights
_TRANSFORMED_PER_TASK = 8192


def choose_side(batch: int, height: int, width: int, channels: int, filters: int) -> int | None:
    """The side of the tiles that takes least time, or None if a direct sum does."""
    if channels % CHANNEL_MULTIPLE or filters % CHANNEL_MULTIPLE:
        return None

    def cost(side: int | None) -> float:
        # In multiplications. Reading a weight from memory takes as long as 8 to 16.
        if side is None:
            return 9 * channels * filters * max(batch * height * width, 16)
        tiles = batch * -(-height // side) * -(-width // side)
        transforms = 24 * tiles * (channels + filters)
        return (side + 2) ** 2 * (channels * filters * (tiles + 8) + transforms)

    return min((None, 2, 4), key=cost) if min(channels, filters) >= 32 else None


def pack_terms(weight: np.ndarray, side: int) -> np.ndarray:
    points = [0.0, *(sign * point for point in _POINTS[side] for sign in (1, -1))]
    rows = [np.array([1, p, p * p]) / prod(p - q for q in points if q != p) for p in points]
    of_taps = np.array([*rows, [0, 0, 1]])
    terms = matmul(np.kron(of_taps, of_taps).astype(FLOAT), weight.reshape(-1, 9).T)
    return pack(terms.reshape(-1, *weight.shape[:2]).mT)


def _of_inputs(*d: Value) -> Sequence[Value]:
    if len(d) == 4:
        return d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]
    a, b = _POINTS[4]
    first, last = (
        fma(d[i], (a * b) ** 2, fma(d[i + 2], -(a * a + b * b), d[i + 4])) for i in (0, 1)
    )
    middle: list[Value] = []
    for point, other in ((a, b), (b, a)):
        even, odd = (fma(d[i], -other * other, d[i + 2]) for i in (2, 1))
        middle += fma(odd, point, even), fma(odd, -point, even)
    return first, *middle, last


def _of_terms(*m: Value) -> Sequence[Value]:
    if len(m) == 4:
        return m[0] + m[1] + m[2], m[1] - m[2] + m[3]
    a, b = _POINTS[4]
    (even_a, odd_a), (even_b, odd_b) = ((m[i] + m[i + 1], m[i] - m[i + 1]) for i in (1, 3))
    return (
        m[0] + even_a + even_b,
        fma(odd_a, a, odd_b * b),
        fma(even_a, a**2, even_b * b**2),
        fma(odd_a, a**3, fma(odd_b, b**3, m[5])),
    )


def _pixels(images: Array, corner: Sequence[Value], side: int, outside: Pointer) -> Pointer:
    """The addresses of a square of pixels, with `outside` for those that the image lacks."""
    (image, top, left), table = corner, stack(i64, side * side)
    for y in loop(side):
        for x in loop(side):
            is_inside = is_within(top + y, images.shape[1]) & is_within(left + x, images.shape[2])
            pixel = images.at(image, top + y, left + x).as_integer()
            table[y * side + x] = select(is_inside, pixel, outside.as_integer())
    return table


def _transform_input(terms: Matrix, pixels: Pointer, channels: Value, side: int) -> None:
    lanes = current_target().lanes(FLOAT)
    for channel in loop(0, channels, lanes):
        places = [pointer_from(pixels[i], FLOAT) + channel for i in range((side + 2) ** 2)]
        for term, values in enumerate(on_both_axes(_of_inputs, [p.load(lanes) for p in places])):
            (terms.at(term) + channel).store(values)


def _transform_sums(
    pixels: Pointer, unwanted: Pointer, terms: Matrix, bias: Array, side: int
) -> Value:
    """Returns whether any pixel is doubtful, other than those that are `unwanted`."""
    lanes = current_target().lanes(FLOAT)
    largest, *peaks = (Var(0, magnitude_type(FLOAT).vector(lanes)) for _ in range(1 + side * side))
    for channel in loop(0, bias.shape[0], lanes):
        sums = [(terms.at(term) + channel).load(lanes) for term in range((side + 2) ** 2)]
        largest.value = maximum(largest.value, tree(list(map(magnitude, sums)), maximum))
        added = bias.at(channel).load(lanes)
        for pixel, values in enumerate(on_both_axes(_of_terms, sums)):
            (pointer_from(pixels[pixel], FLOAT) + channel).store(values + added)
            peaks[pixel].value = maximum(peaks[pixel].value, magnitude(values))
    term = reduce_max(largest.value)
    doubts = [
        is_doubtful(reduce_max(peak.value), term, FLOAT) & (pixels[pixel] != unwanted.as_integer())
        for pixel, peak in enumerate(peaks)
    ]
    return tree(doubts, or_)


def _sum_directly(
    results: Pointer, pixels: Pointer, weights: Array, filters: Value, side: int
) -> None:
    """A tile, two lines at a time, from its pixels' addresses and what `pack_filters` made."""
    lanes, width, channels = current_target().lanes(FLOAT), weights.shape[3], weights.shape[2] // 9
    places = list(product(range(2), range(side)))
    for first in loop(0, filters, lanes):
        panel = Matrix.of_rows(weights.at(0, first // width, 0, first % width), width)
        for top in loop(0, side, 2):
            sums = [Var(0.0, f32.vector(lanes)) for _ in places]
            for tap in loop(9):
                corner = pixels + ((top + tap // 3) * (side + 2) + tap % 3)
                sources = [pointer_from(corner[y * (side + 2) + x], FLOAT) for y, x in places]
                for channel in loop(channels):
                    factors = panel.at(tap * channels + channel).load(lanes)
                    for total, source in zip(sums, sources, strict=True):
                        total.value = fma(broadcast(source[channel], lanes), factors, total.value)
            bias = panel.at(9 * channels).load(lanes)
            for total, (y, x) in zip(sums, places, strict=True):
                pixel = pointer_from(results[(top + y) * side + x], FLOAT)
                (pixel + first).store(total.value + bias)


@kernel
def packed_winograd(vectors: int, side: int) -> Value:
    """`run(out, images, terms, taps, bias, *padding, epilogue)`, for (batch, y, x, channel) arrays.

    `terms` is from `pack_terms`. Doubtful tiles are summed directly with `taps`, which is from
    `pack_filters`, and their number is returned.
    """
    out, images = array_arg("out", FLOAT, 4, writable=True), array_arg("images", FLOAT, 4)
    weights, taps = declare_packed("terms", vectors), declare_packed("taps", vectors)
    bias = array_arg("bias", FLOAT, 1, contiguous=True)
    above, before = scalar_arg("padding", i64), scalar_arg("padding", i64)
    epilogue, (batch, height, width, filters) = step_arg("epilogue"), out.shape
    channels, count, lanes = images.shape[3], (side + 2) ** 2, current_target().lanes(FLOAT)
    given = (images.shape[0], weights.shape[0], bias.shape[0], (channels | filters) % lanes)
    for size, wanted in zip(given, (batch, count, filters, 0), strict=True):
        require(size == wanted, "the shapes do not form a convolution")
    has_taps = (taps.shape[0] == 1) & (taps.shape[2] == 9 * channels + 1)
    require(has_taps & (taps.shape[1] * taps.shape[3] >= filters), "the taps do not fit")
    require((out.strides[3] == 1) & (images.strides[3] == 1), "the channels must be adjacent")
    release_gil()
    grid = ceil_divide(height, side), ceil_divide(width, side)
    tiles, per_tile = batch * prod(grid), count * (channels + filters)
    chunk = even_part(tiles, maximum(_CHUNK_BYTES // FLOAT.itemsize // per_tile, _FEWEST_TILES), 1)
    grain = ceil_divide(index(_TRANSFORMED_PER_TASK), per_tile)

    def by_term(length: Value) -> Matrix:
        # The extra line spreads the terms over the sets of the cache.
        stride = chunk * length + line_length(FLOAT)
        return Matrix.of_rows(scratch(FLOAT, count * stride), stride)

    def corner(tile: Value, up: Value | int = 0, back: Value | int = 0) -> list[Value]:
        image, y, x = unravel(tile, grid)
        return [image, y * side - up, x * side - back]

    inputs, sums, zeros = by_term(channels), by_term(filters), scratch(FLOAT, channels)
    for channel in loop(0, channels, lanes):
        (zeros + channel).store(broadcast(0.0, lanes))
    doubtful = scratch(i64, 1)
    doubtful[0] = 0
    for first in loop(0, tiles, chunk):
        rows = minimum(tiles - first, chunk)
        for start, stop in parallel_ranges(rows, grain):
            for tile in loop(start, stop):
                pixels = _pixels(images, corner(first + tile, above, before), side + 2, zeros)
                _transform_input(inputs.starting_at(0, tile * channels), pixels, channels, side)
        multiply_packed(
            Results(Matrix.of_rows(sums.data, filters), sums.row_stride, rows, filters),
            Rows.whole(lambda term, row: inputs.at(term, row * channels), channels),
            weights,
            vectors,
        )
        for start, stop in parallel_ranges(rows, grain):
            unwanted = scratch(FLOAT, filters)
            for tile in loop(start, stop):
                image, top, left = place = corner(first + tile)
                terms = sums.starting_at(0, tile * filters)
                results = _pixels(out, place, side, unwanted)
                with when(_transform_sums(results, unwanted, terms, bias, side)):
                    pixels = _pixels(images, corner(first + tile, above, before), side + 2, zeros)
                    _sum_directly(results, pixels, taps, filters, side)
                    doubtful.atomic_add(1)
                with when((left + side >= width) | (tile + 1 == stop)):
                    begun = maximum(left - (tile - start) * side, 0)
                    length = minimum(left + side, width) - begun
                    for y in loop(top, minimum(top + side, height)):
                        row = (image * height + y) * width + begun
                        call_step(epilogue, row, length, 0, filters)
    return doubtful[0]
