"""Convolution with one filter for each channel, with vectors along the channels.

Results and images are (batch, three axes, channel), and weights are (tap, channel).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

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
    broadcast,
    call_step,
    current_target,
    fma,
    kernel,
    loop,
    parallel,
    require,
    select,
    select_pointer,
    stack,
    step_arg,
    value_type,
    vectors,
    when,
)
from opweave.native.math import minimum

_WORK_PER_TASK = 1 << 16
_PIXELS = 4  # neighbours that share each load of the weights
_SEGMENT = 64 * _PIXELS  # of a line: the most that one task, or one partial sum, covers


def _declare(results: Array, weight: Array) -> tuple[Array, Window]:
    images, window = array_arg("images", results.data.dtype, 5), declare_window()
    channels = images.shape[4]
    outputs = (axis.outputs for axis in window.axes)
    expected = (images.shape[0], *outputs, channels, window.taps, channels)
    for size, wanted in zip((*results.shape, *weight.shape), expected, strict=True):
        require((size == wanted) & (size > 0), "the shapes do not form a convolution")
    require((images.strides[4] == 1) & (results.strides[4] == 1), "the channels must be adjacent")
    return images, window


def _segments(results: Array) -> Value:
    batch, depth, height, width, _ = results.shape
    return batch * depth * height * ceil_divide(width, _SEGMENT)


def _locate(results: Array, segment: Value) -> tuple[list[Value], Value, Value]:
    """The indices of a segment's line, and where in it the segment starts and stops."""
    _, depth, height, width, _ = results.shape
    *line, part = unravel(segment, (depth, height, ceil_divide(width, _SEGMENT)))
    return line, part * _SEGMENT, minimum((part + 1) * _SEGMENT, width)


def _taps(
    images: Array, window: Window, line: list[Value]
) -> Iterator[tuple[Value, Pointer, Value, Value]]:
    """Each tap, with its line of the image, that line's length, and the tap's reach along it.

    A line of padding has no length. It is not skipped, since a weight may be infinite.
    """
    deep, down, across = window.axes
    for first in loop(0, window.taps, across.taps):
        z = deep.origin(line[1]) + window.reach.at(first)[0]
        y = down.origin(line[2]) + window.reach.at(first)[1]
        is_inside = is_within(z, images.shape[1]) & is_within(y, images.shape[2])
        source, length = images.at(line[0], z, y), select(is_inside, images.shape[3], 0)
        for tap in loop(across.taps):
            yield first + tap, source, length, tap * across.dilation


@kernel
def depthwise_convolution(dtype: np.dtype[Any]) -> None:
    """The last argument is an epilogue, as in `blocked_product`, whose rows are the pixels."""
    out = array_arg("out", dtype, 5, writable=True)
    weight = array_arg("weight", dtype, 2, contiguous=True)
    bias = array_arg("bias", dtype, 1, contiguous=True)
    (images, window), (taps, channels) = _declare(out, weight), weight.shape
    epilogue = step_arg("epilogue")
    require(bias.shape[0] == channels, "the bias must have one element for each channel")
    lanes, across = 2 * current_target().lanes(dtype), window.axes[2]
    zeros = stack(dtype, lanes)
    zeros.store(broadcast(0.0, lanes))

    def read(source: Pointer, length: Value, x: Value, mask: Value | None) -> Value:
        place = source + x * images.strides[3]
        return select_pointer(is_within(x, length), place, zeros).load(lanes, mask)

    work = minimum(across.outputs, _SEGMENT) * taps * channels
    for segment in parallel(_segments(out), ceil_divide(index(_WORK_PER_TASK), work)):
        line, start, stop = _locate(out, segment)
        for channel, mask in vectors(channels, lanes):
            for column in loop(start, stop, _PIXELS):
                sums = [Var((bias.data + channel).load(lanes, mask)) for _ in range(_PIXELS)]
                for tap, source, length, reach in _taps(images, window, line):
                    factors = (weight.at(tap) + channel).load(lanes, mask)
                    for pixel, total in enumerate(sums):
                        x = across.origin(column + pixel) + reach
                        values = read(source + channel, length, x, mask)
                        total.value = fma(values, factors, total.value)
                for pixel, total in enumerate(sums):
                    with when(column + pixel < stop):
                        (out.at(*line, column + pixel) + channel).store(total.value, mask)
        above = segment // ceil_divide(across.outputs, _SEGMENT) * across.outputs
        call_step(epilogue, above + start, stop - start, 0, channels)


@kernel
def depthwise_weight_gradient(dtype: np.dtype[Any]) -> None:
    """Add the gradient to `out`."""
    out = array_arg("out", dtype, 2, writable=True, contiguous=True)
    grad = array_arg("grad", dtype, 5)
    (images, window), (taps, channels) = _declare(grad, out), out.shape
    lanes, across = 2 * current_target().lanes(dtype), window.axes[2]
    work = grad.shape[0] * window.pixels * taps * lanes
    for block in parallel(ceil_divide(channels, lanes), ceil_divide(index(_WORK_PER_TASK), work)):
        channel = block * lanes
        for _, mask in vectors(minimum(channels - channel, lanes), lanes):
            for segment in loop(_segments(grad)):
                line, start, stop = _locate(grad, segment)
                for tap, source, length, reach in _taps(images, window, line):
                    total = Var(0.0, value_type(dtype).vector(lanes))
                    for column in loop(start, stop):
                        x = across.origin(column) + reach
                        with when(is_within(x, length)):
                            values = (source + x * images.strides[3] + channel).load(lanes, mask)
                            factors = (grad.at(*line, column) + channel).load(lanes, mask)
                            total.value = fma(values, factors, total.value)
                    written = out.at(tap) + channel
                    written.store(written.load(lanes, mask) + total.value, mask)
