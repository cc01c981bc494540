"""Convolution and its weight gradient as products with the matrix of patches."""

from __future__ import annotations

from math import isqrt
from typing import Any

import numpy as np

from opweave.kernels.convolution.patches import Patches, image_runs, pack_patches
from opweave.kernels.convolution.window import declare_window, unravel
from opweave.kernels.matmul.blocked import MatrixChoice, even_part, store_block
from opweave.kernels.matmul.packing import Matrix, copy_block, index, pack_panel, padded
from opweave.kernels.matmul.scheduling import ceil_divide, useful_threads, workers
from opweave.kernels.matmul.tile import ROWS, Lookahead, line_length, multiply_tile, panel_width
from opweave.native import (
    Array,
    Value,
    array_arg,
    broadcast,
    call_step,
    current_target,
    i64,
    kernel,
    loop,
    release_gil,
    require,
    scalar_arg,
    scratch,
    select,
    step_arg,
    when,
)
from opweave.native.math import clamp, maximum, minimum

_WORK_PER_THREAD = 1 << 17
_LONG_WORK = 1 << 22
_MOST_FILTERS = 88 * ROWS
_MOST_PANELS = 8
_FINISHED_AT_ONCE = 4 * ROWS


def _declare_patches(planes: Array, weight: Array) -> tuple[Patches, Value]:
    """Declare and check the arguments that both kernels end with. Also gives the thread count."""
    images = array_arg("images", planes.data.dtype, 5)
    taps_first, window = scalar_arg("taps_first", i64) != 0, declare_window()
    groups, filters, depth = weight.shape
    patches = Patches.of(images, window, groups, taps_first)
    expected = (images.shape[0], groups * filters, window.pixels)
    for size, wanted in zip((*planes.shape, depth), (*expected, patches.rows), strict=True):
        require((size == wanted) & (size > 0), "the shapes do not form a convolution")
    work = groups * filters * depth * patches.columns
    release_gil(work > _LONG_WORK)
    return patches, useful_threads(work, _WORK_PER_THREAD)


def _next_strip(rows: Matrix) -> Lookahead:
    return Lookahead(rows.starting_at(ROWS), rows, index(0))


def _store(out: Array, sums: Matrix, rows: Value, left: Value, columns: Value) -> None:
    for planes, done, length in image_runs(out, left, columns):
        store_block(planes, sums.starting_at(0, done), rows, length)


def _finish(
    epilogue: Value, out: Array, channel: Value, rows: Value, left: Value, columns: Value
) -> None:
    for _, done, length in image_runs(out, left, columns):
        image, pixel = unravel(left + done, out.shape[2:])
        call_step(epilogue, image * out.shape[1] + channel, rows, pixel, length)


def _from_channel(planes: Array, channel: Value) -> Array:
    return planes._replace(data=planes.at(0, channel))


@kernel
def dense_convolution(dtype: np.dtype[Any]) -> None:
    """`out = weight @ patches + bias`. The weights are read in place, and the patches packed.

    `out` is (batch, channel, pixel) and `weight` is (group, filter, row of the patches).
    The last argument is an epilogue, as in `blocked_product`, whose columns are the pixels.
    """
    out = array_arg("out", dtype, 3, writable=True)
    weight, bias = array_arg("weight", dtype, 3, contiguous=True), array_arg("bias", dtype, 1)
    require(bias.shape[0] == out.shape[1], "the bias must have one element for each filter")
    patches, threads = _declare_patches(out, weight)
    epilogue, (groups, filters, all_depth) = step_arg("epilogue"), weight.shape
    require((epilogue == 0) | (out.strides[2] == 1), "an epilogue needs contiguous pixels")
    width, lanes = panel_width(dtype), current_target().lanes(dtype)

    # Only the depth affects rounding, so it must not depend on the number of threads.
    capacity = current_target().l2_bytes // dtype.itemsize
    step = even_part(all_depth, capacity // 4 // width, line_length(dtype))
    most = clamp(capacity // 4 // (step * width), 1, _MOST_PANELS) * width
    # A last, lone vector joins the block before it, which saves a pass over the weights.
    shared = maximum(patches.columns - lanes, 1)
    block_columns = even_part(shared, most, width)
    across, room = ceil_divide(shared, block_columns), block_columns + lanes
    shares = select(groups * across < 4 * threads, threads, 1)
    has_rows = out.strides[2] == 1
    # Sums that wait for a later step, or to be transposed, must stay in the cache.
    tallest = select(has_rows & (step >= all_depth), 4 * _MOST_FILTERS, _MOST_FILTERS)
    block_rows = even_part(filters, minimum(ceil_divide(filters, shares), tallest), ROWS)
    down = ceil_divide(filters, block_rows)

    for tasks in workers(groups * down * across, threads):
        panels = scratch(dtype, step * room)
        sums = Matrix.of_rows(scratch(dtype, block_rows * room), room)
        biases = Matrix.of_rows(scratch(dtype, ROWS * width), width)
        for task in tasks:
            group, top, left = unravel(task, (down, across))
            top, left = top * block_rows, left * block_columns
            rows, rest = minimum(filters - top, block_rows), patches.columns - left
            columns = select(rest <= room, rest, block_columns)
            channel = group * filters + top
            for start in loop(0, all_depth, step):
                depth = minimum(all_depth - start, step)
                is_final = has_rows & (start + depth == all_depth)
                for column in loop(0, columns, width):
                    count = minimum(columns - column, width)
                    panel = Matrix.of_rows(panels + column * depth, padded(count, lanes))
                    pack_patches(panel, patches.of_group(group), start, depth, left + column, count)
                for row in loop(0, rows, ROWS):
                    height = minimum(rows - row, ROWS)
                    strip = Matrix.of_rows(weight.at(group, top + row, start), all_depth)
                    planes = _from_channel(out, channel + row)
                    for each in loop(select(start == 0, height, 0)):
                        biases.at(each).store(
                            broadcast(bias.at(channel + row + each).load(), width)
                        )
                    for column in loop(0, columns, width):
                        count, partial = (
                            minimum(columns - column, width),
                            sums.starting_at(row, column),
                        )
                        image, pixel = unravel(left + column, out.shape[2:])
                        fits = (height == ROWS) & (pixel + padded(count, lanes) <= out.shape[2])
                        written, addend = MatrixChoice(partial), MatrixChoice(partial)
                        with when(start == 0):
                            addend.choose(biases)
                        with when(is_final & fits):
                            written.choose(
                                Matrix.of_rows(planes.at(image, 0, pixel), out.strides[1])
                            )
                        multiply_tile(
                            written.chosen,
                            addend.chosen,
                            strip,
                            height,
                            panels + column * depth,
                            count,
                            depth,
                            _next_strip(strip),
                        )
                        with when(is_final & ~fits):
                            _store(planes, partial, height, left + column, count)
                    done, first = row + height, row - row % _FINISHED_AT_ONCE
                    with when(is_final & ((done == rows) | (done == first + _FINISHED_AT_ONCE))):
                        _finish(epilogue, out, channel + first, done - first, left, columns)
            with when(~has_rows):
                _store(_from_channel(out, channel), sums, rows, left, columns)


@kernel
def dense_weight_gradient(dtype: np.dtype[Any]) -> None:
    """`out.T = patches @ grad.T`, with `out` and `grad` laid out as a weight and a result."""
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    grad = array_arg("grad", dtype, 3)
    patches, threads = _declare_patches(grad, out)
    groups, filters, all_rows = out.shape
    width, lanes = panel_width(dtype), current_target().lanes(dtype)

    # Three squares of this side fill most of the L2 cache.
    side = isqrt(current_target().l2_bytes // dtype.itemsize // 4) // width * width or width
    block_columns = even_part(filters, side, width)
    across = ceil_divide(filters, block_columns)
    shares = ceil_divide(threads, groups * across)
    block_rows = even_part(all_rows, minimum(ceil_divide(all_rows, shares), side), ROWS)
    down = ceil_divide(all_rows, block_rows)
    stride = side + line_length(dtype)  # the extra line spreads rows over the sets of the cache

    for tasks in workers(groups * across * down, threads):
        band = Matrix.of_rows(scratch(dtype, block_rows * stride), stride)
        panels = scratch(dtype, side * block_columns)
        sums = Matrix.of_rows(scratch(dtype, block_rows * block_columns), block_columns)
        for task in tasks:
            group, left, top = unravel(task, (across, down))
            top, left = top * block_rows, left * block_columns
            rows = minimum(all_rows - top, block_rows)
            columns = minimum(filters - left, block_columns)
            for offset in loop(0, block_rows * block_columns, lanes):
                (sums.data + offset).store(broadcast(0.0, lanes))
            for start in loop(0, patches.columns, side):
                depth = minimum(patches.columns - start, side)
                pack_patches(band, patches.of_group(group), top, rows, start, depth)
                for column in loop(0, columns, width):
                    count = minimum(columns - column, width)
                    planes = _from_channel(grad, group * filters + left + column)
                    for part, done, length in image_runs(planes, start, depth):
                        panel = panels + column * depth + done * padded(count, lanes)
                        pack_panel(panel, part.transposed(), length, count)
                for row in loop(0, rows, ROWS):
                    for column in loop(0, columns, width):
                        partial, strip = sums.starting_at(row, column), band.starting_at(row)
                        multiply_tile(
                            partial,
                            partial,
                            strip,
                            minimum(rows - row, ROWS),
                            panels + column * depth,
                            minimum(columns - column, width),
                            depth,
                            _next_strip(strip),
                        )
            written = Matrix.of_rows(out.at(group, left, top), all_rows)
            copy_block(written, sums.transposed(), columns, rows)
