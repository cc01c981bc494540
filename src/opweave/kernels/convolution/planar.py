"""Convolution with one filter for each channel, with vectors along the lines of each plane."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.kernels.convolution.patches import load_spaced
from opweave.kernels.convolution.window import declare_window, unravel
from opweave.kernels.matmul.packing import Matrix, copy_block, index, padded
from opweave.kernels.matmul.scheduling import ceil_divide
from opweave.kernels.matmul.tile import zero_sums
from opweave.native import (
    Var,
    array_arg,
    broadcast,
    current_target,
    first_lanes,
    fma,
    i64,
    kernel,
    loop,
    parallel_ranges,
    require,
    scratch,
    select,
    when,
)
from opweave.native.math import clamp, maximum, minimum

# A block of results, with the inputs that it reads, stays in the L1 cache.
_BLOCK_PIXELS, _BLOCK_WIDTH = 2048, 512
_WORK_PER_TASK = 1 << 16
_VECTORS = 8  # enough sums at once to hide the latency of each


@kernel
def planar_convolution(dtype: np.dtype[Any], step: int) -> None:
    """In two dimensions, with a stride `step` of 1 or 2 along lines. `weight` is (channel, tap).

    The part of the image that a block reads is copied with its padding, so no load needs a mask.
    """
    out = array_arg("out", dtype, 4, writable=True, contiguous=True)
    weight, bias = array_arg("weight", dtype, 2), array_arg("bias", dtype, 1)
    images, window = array_arg("images", dtype, 4), declare_window()
    (batch, channels, *sizes), (flat, down, across) = images.shape, window.axes
    given = (*out.shape, *weight.shape, *bias.shape, flat.taps, across.stride)
    expected = (batch, channels, down.outputs, across.outputs, channels, window.taps, channels)
    for size, wanted in zip(given, (*expected, 1, step), strict=True):
        require((size == wanted) & (size > 0), "the shapes do not form a convolution")
    require(
        (down.stride > 0) & (down.dilation > 0) & (across.dilation > 0), "steps must be positive"
    )
    lanes = current_target().lanes(dtype)
    width = minimum(padded(across.outputs, lanes), _BLOCK_WIDTH)
    height = minimum(down.outputs, _BLOCK_PIXELS // width)
    read_rows = (height - 1) * down.stride + (down.taps - 1) * down.dilation + 1
    read_columns = padded((width - 1) * step + (across.taps - 1) * across.dilation + 1, lanes)
    require((read_rows < 1 << 28) & (read_columns < 1 << 28), "the window is too large")
    offsets = scratch(i64, window.taps)
    for tap in loop(window.taps):
        offsets[tap] = window.reach.at(tap)[1] * read_columns + window.reach.at(tap)[2]
    blocks = ceil_divide(down.outputs, height), ceil_divide(across.outputs, width)
    grain = ceil_divide(index(_WORK_PER_TASK), height * width * window.taps)

    for start, stop in parallel_ranges(batch * channels * blocks[0] * blocks[1], grain):
        staged = Matrix.of_rows(scratch(dtype, read_rows * read_columns), read_columns)
        cleared_for = Var(-1)
        for task in loop(start, stop):
            image, channel, top, left = unravel(task, (channels, *blocks))
            top, left = top * height, left * width
            rows, columns = minimum(down.outputs - top, height), across.outputs - left
            with when(cleared_for.value != top * across.outputs + left):
                for offset in loop(0, read_rows * read_columns, lanes):
                    (staged.data + offset).store(broadcast(0.0, lanes))
            cleared_for.value = top * across.outputs + left
            y, x = down.origin(top), across.origin(left)
            low_y, low_x = maximum(y, 0), maximum(x, 0)
            copy_block(
                staged.starting_at(low_y - y, low_x - x),
                Matrix(images.at(image, channel, low_y, low_x), *images.strides[2:]),
                clamp(y + read_rows, 0, sizes[0]) - low_y,
                clamp(x + read_columns, 0, sizes[1]) - low_x,
            )
            results = Matrix.of_rows(out.at(image, channel, top, left), across.outputs)
            row, column, end = Var(0), Var(0), minimum(columns, width)
            for _ in loop(0, rows * ceil_divide(end, lanes), _VECTORS):
                places = []
                for _slot in range(_VECTORS):  # past the last line, that line is done again
                    places.append((minimum(row.value, rows - 1), column.value))
                    wraps = column.value + lanes >= end
                    row.value += select(wraps, 1, 0)
                    column.value = select(wraps, 0, column.value + lanes)
                sources = [staged.at(r * down.stride, c * step) for r, c in places]
                (sums,) = zero_sums(dtype, 1, _VECTORS)
                for tap in loop(window.taps):
                    factor, offset = weight.at(channel, tap).load(), offsets[tap]
                    for source, total in zip(sources, sums, strict=True):
                        values = load_spaced(source + offset, lanes, None, step)
                        total.value = fma(values, factor, total.value)
                added = bias.at(channel).load()
                for (r, c), total in zip(places, sums, strict=True):
                    results.at(r, c).store(total.value + added, first_lanes(columns - c, lanes))
