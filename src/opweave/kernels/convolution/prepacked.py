"""Convolution with the channels last and the weights packed beforehand."""

from __future__ import annotations

import numpy as np

from opweave.kernels.convolution.window import Window, declare_window, is_within, unravel
from opweave.kernels.matmul.packing import Matrix, copy_block
from opweave.kernels.matmul.prepacked import (
    FLOAT,
    Results,
    Rows,
    declare_packed,
    multiply_packed,
    pack,
)
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    call_step,
    current_target,
    i64,
    kernel,
    loop,
    parallel,
    release_gil,
    require,
    scratch,
    select,
    step_arg,
    vectors,
    when,
)
from opweave.native.math import clamp

_COPIED_PER_TASK = 16384


def pack_filters(weight: np.ndarray, bias: np.ndarray | None, groups: int) -> np.ndarray:
    """A matrix for each group, whose depth counts the taps and then the channels."""
    by_tap = np.moveaxis(weight, 1, -1)
    return pack(by_tap.reshape(groups, len(weight) // groups, -1).mT, bias)


def _zero(start: Pointer, count: Value) -> None:
    lanes = current_target().lanes(FLOAT)
    for offset, mask in vectors(count, lanes):
        (start + offset).store(broadcast(0.0, lanes), mask)


def _padded(images: Array, window: Window) -> tuple[Pointer, list[Value]]:
    """The address and strides of images with adjacent channels and all that the window reads."""
    batch, *sizes, channels = images.shape
    spans = [(a.outputs - 1) * a.stride + (a.taps - 1) * a.dilation + 1 for a in window.axes]
    is_copied = (images.strides[4] != 1) | (images.strides[3] != channels)
    for axis, span, size in zip(window.axes, spans, sizes, strict=True):
        require((axis.stride > 0) & (axis.dilation > 0), "the window must move forwards")
        is_copied |= (axis.padding != 0) | (span > size)
    line, (deep, down, across) = spans[2] * channels, window.axes
    lines = select(is_copied, batch * spans[0] * spans[1], 0)
    copy = scratch(FLOAT, lines * line)
    for number in parallel(lines, _COPIED_PER_TASK // line + 1):
        image, z, y = unravel(number, spans[:2])
        z, y, written = z - deep.padding, y - down.padding, copy + number * line
        start = clamp(across.padding, 0, spans[2])
        stop = clamp(across.padding + sizes[2], start, spans[2])
        stop = select(is_within(z, sizes[0]) & is_within(y, sizes[1]), stop, start)
        source = Matrix(images.at(image, z, y, start - across.padding), *images.strides[3:])
        _zero(written, start * channels)
        inside = Matrix.of_rows(written + start * channels, channels)
        copy_block(inside, source, stop - start, channels)
        _zero(written + stop * channels, line - stop * channels)
    data = Var(images.data)
    with when(is_copied):
        data.value = copy
    strides = (spans[0] * spans[1] * line, spans[1] * line, line, channels)
    pairs = zip(strides, images.strides[:4], strict=True)
    return data.value, [select(is_copied, *pair) for pair in pairs]


@kernel
def packed_convolution(vectors: int) -> None:
    """`run(out, images, packed, *window, epilogue)`, with an epilogue as in `blocked_product`.

    `out` is (pixel of the batch, filter), and `images` is (batch, three axes, channel).
    """
    out, images = array_arg("out", FLOAT, 2, writable=True), array_arg("images", FLOAT, 5)
    weights, window = declare_packed("weights", vectors), declare_window()
    epilogue, groups = step_arg("epilogue"), weights.shape[0]
    filters, channels = out.shape[1] // groups, images.shape[4] // groups
    fits = (out.shape[0] == images.shape[0] * window.pixels) & (channels > 0)
    require(fits & (out.shape[1] == groups * filters), "the shapes do not form a convolution")
    require((out.strides[1] == 1) | (out.shape[1] == 1), "the filters must be adjacent")
    release_gil()
    (data, strides), (deep, down, across) = _padded(images, window), window.axes

    corners, count = scratch(i64, out.shape[0]), Var(0)
    for image in loop(images.shape[0]):
        for z in loop(0, deep.outputs * deep.stride, deep.stride):
            for y in loop(0, down.outputs * down.stride, down.stride):
                line = image * strides[0] + z * strides[1] + y * strides[2]
                for x in loop(across.outputs):
                    corners[count.value + x] = line + x * across.stride * strides[3]
                count.value += across.outputs
    # Without groups or gaps, a line of taps is one stretch of memory.
    joined = select((groups == 1) & (across.dilation == 1), across.taps, 1)
    offsets, runs = scratch(i64, window.taps), window.taps // joined
    for run in loop(runs):
        offsets[run] = sum(window.reach.at(run * joined)[i] * strides[i + 1] for i in range(3))

    def start(group: Value, row: Value) -> Pointer:
        return data + (corners[row] + group * channels)

    def finish(group: Value, top: Value, rows: Value, left: Value, columns: Value) -> None:
        call_step(epilogue, top, rows, group * filters + left, columns)

    results = Results(Matrix.of_rows(out.data, out.strides[0]), filters, out.shape[0], filters)
    patches = Rows(start, offsets, runs, joined * channels)
    multiply_packed(results, patches, weights, vectors, finish)
