"""Convolution of batches of small images, and its weight gradient, with no matrix of patches.

Short lines make patches costly to pack. Here the lanes are filters, and each number of a padded
copy of the image is read where it lies: at a pixel's offset plus a tap's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from opweave.kernels.convolution.window import Axis, Window, declare_window, unravel
from opweave.kernels.matmul.blocked import MatrixChoice, store_block
from opweave.kernels.matmul.packing import Matrix, index, pack_panel, padded
from opweave.kernels.matmul.scheduling import useful_threads, workers
from opweave.kernels.matmul.tile import ROWS, panel_width, widest_tile, zero_sums
from opweave.kernels.rows import DType, require_shape
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    call_step,
    current_target,
    first_lanes,
    fma,
    i64,
    kernel,
    loop,
    otherwise,
    parallel,
    release_gil,
    require,
    scratch,
    select,
    step_arg,
    subroutine,
    when,
)
from opweave.native.math import maximum, minimum

_WORK_PER_THREAD = 1 << 17
_LONG_WORK = 1 << 22
_MOST_PARTS = 16
_FEWEST_IMAGES, _FEWEST_FILTERS = 4, 8
_FEWEST_PIXELS, _MOST_PIXELS = 24, 4096
_MOST_ELEMENTS = 1 << 17  # of a padded image, and of the weight: both must stay in the cache


def suits_direct(out: Sequence[int], channels: int, axes: Sequence[Axis], groups: int) -> bool:
    """Whether these kernels are the fastest for a convolution whose result has the shape `out`."""
    taps = prod(axis.taps for axis in axes)
    extents = ((a.outputs - 1) * a.stride + (a.taps - 1) * abs(a.dilation) + 1 for a in axes)
    return (
        groups == 1
        and out[0] >= _FEWEST_IMAGES
        and out[1] >= _FEWEST_FILTERS
        and _FEWEST_PIXELS <= prod(axis.outputs for axis in axes) <= _MOST_PIXELS
        and channels * max(prod(extents), out[1] * taps) <= _MOST_ELEMENTS
    )


@subroutine
def _multiply(
    vectors: int,
    out: Matrix,
    addend: Matrix,
    image: Pointer,
    rows: Pointer,
    count: Value,
    steps: Pointer,
    depth: Value,
    panel: Pointer,
) -> None:
    """`out[r] = addend[r] + sum(image[rows[r] + steps[k]] * panel[k])`, in whole tiles."""
    lanes = current_target().lanes(panel.dtype)
    for first in loop(0, count, ROWS):
        starts = [image + rows[minimum(first + row, count - 1)] for row in range(ROWS)]
        sums = zero_sums(panel.dtype, ROWS, vectors)
        for k in loop(depth):
            step, across = steps[k], panel + k * (vectors * lanes)
            columns = [(across + vector * lanes).load(lanes) for vector in range(vectors)]
            for start, totals in zip(starts, sums, strict=True):
                element = start[step]
                for column, total in zip(columns, totals, strict=True):
                    total.value = fma(element, column, total.value)
        for row, totals in enumerate(sums):
            written, added = out.at(first + row), addend.at(first + row)
            for at, total in zip(range(0, vectors * lanes, lanes), totals, strict=True):
                (written + at).store(total.value + (added + at).load(lanes))


def _multiply_panel(columns: Value, out: Matrix, *operands: Any) -> None:
    lanes = current_target().lanes(out.data.dtype)
    for vectors in range(1, widest_tile() + 1):
        with when(padded(columns, lanes) == vectors * lanes):
            _multiply(vectors, out, *operands)


def _panels(filters: Value, dtype: DType) -> Iterator[tuple[Value, Value]]:
    for left in loop(0, filters, panel_width(dtype)):
        yield left, minimum(filters - left, panel_width(dtype))


def _zeroed(dtype: DType, count: Value) -> Pointer:
    lanes = current_target().lanes(dtype)
    memory = scratch(dtype, count + lanes)
    for at in loop(0, count, lanes):
        (memory + at).store(broadcast(0.0, lanes))
    return memory


def _runs(planes: Array) -> Iterator[tuple[Pointer, Value, Value]]:
    """Split the last three axes into evenly spaced runs: start, number, length."""
    (depth, height, width), steps = planes.shape[2:], planes.strides[2:]
    is_flat = (height == 1) | (steps[1] == width * steps[2])
    is_flat &= (depth == 1) | (steps[0] == height * width * steps[2])
    length = select(is_flat, depth * height * width, width)
    for run in loop(select(is_flat, 1, depth * height)):
        z, y = unravel(run, (height,))
        yield planes.data + (z * steps[0] + y * steps[1]), run * length, length


class _Padded:
    """The layout of the part of an image that the windows cover, zeros included."""

    def __init__(self, images: Array, window: Window) -> None:
        self.images, axes = images, window.axes
        for axis in axes:
            require(axis.stride > 0, "strides must be positive")
        behind = [minimum((axis.taps - 1) * axis.dilation, 0) for axis in axes]
        self.corner = [back - axis.padding for back, axis in zip(behind, axes, strict=True)]
        self.extents = [
            (axis.outputs - 1) * axis.stride + abs((axis.taps - 1) * axis.dilation) + 1
            for axis in axes
        ]
        self.plane, self.depth = prod(self.extents), images.shape[1] * window.taps
        self.of_pixels, self.of_taps = scratch(i64, window.pixels), scratch(i64, self.depth)
        for line in loop(axes[0].outputs * axes[1].outputs):
            z, y = unravel(line, (axes[1].outputs,))
            start = self._offset(z * axes[0].stride, y * axes[1].stride, index(0))
            for x in loop(axes[2].outputs):
                self.of_pixels[line * axes[2].outputs + x] = start + x * axes[2].stride
        for tap in loop(window.taps):
            offset = self._offset(*(window.reach.at(tap)[n] - behind[n] for n in range(3)))
            for channel in loop(images.shape[1]):
                self.of_taps[channel * window.taps + tap] = channel * self.plane + offset

    def _offset(self, *place: Value) -> Value:
        return (place[0] * self.extents[1] + place[1]) * self.extents[2] + place[2]

    def memory(self) -> Pointer:
        return _zeroed(self.images.data.dtype, self.images.shape[1] * self.plane)

    def load(self, memory: Pointer, image: Value) -> None:
        images, lanes = self.images, current_target().lanes(memory.dtype)
        zs, ys, (left, right) = (
            (maximum(corner, 0), minimum(corner + extent, size))
            for corner, extent, size in zip(
                self.corner, self.extents, images.shape[2:], strict=True
            )
        )
        origin = memory + -self._offset(*self.corner)
        for channel in loop(images.shape[1]):
            for z in loop(*zs):
                for y in loop(*ys):
                    written = origin + (channel * self.plane + self._offset(z, y, index(0)))
                    read = images.at(image, channel, z, y)
                    with when(images.strides[4] == 1):
                        # The spare lanes put zeros on padding, or on what is written later.
                        for x in loop(left, right, lanes):
                            inside = first_lanes(right - x, lanes)
                            (written + x).store((read + x).load(lanes, inside))
                    with otherwise():
                        for x in loop(left, right):
                            written[x] = read[x * images.strides[4]]


def _declare_images(planes: Array, weight: Array) -> tuple[_Padded, Window, Value]:
    """Declare and check the arguments that both kernels share. Also gives the thread count."""
    images, window = array_arg("images", planes.data.dtype, 5), declare_window()
    require_shape(planes, images.shape[0], weight.shape[0], *(a.outputs for a in window.axes))
    require_shape(weight, planes.shape[1], images.shape[1], *(a.taps for a in window.axes))
    work = prod(planes.shape) * images.shape[1] * window.taps
    require(work > 0, "the arrays must not be empty")
    release_gil(work > _LONG_WORK)
    return _Padded(images, window), window, useful_threads(work, _WORK_PER_THREAD)


@kernel
def direct_convolution(dtype: DType) -> None:
    """`run(out, weight, bias, images, *window, epilogue)`, on volumes of any strides."""
    out = array_arg("out", dtype, 5, writable=True)
    weight, bias = array_arg("weight", dtype, 5), array_arg("bias", dtype, 1)
    layout, window, threads = _declare_images(out, weight)
    epilogue, filters, lanes = step_arg("epilogue"), out.shape[1], current_target().lanes(dtype)
    require_shape(bias, filters)
    width, depth = panel_width(dtype), layout.depth
    panels = _zeroed(dtype, padded(filters, lanes) * depth)
    biases = _zeroed(dtype, padded(filters, lanes))
    for each in loop(filters):
        biases[each] = bias.at(each).load()
    for left, count in _panels(filters, dtype):
        for tap in loop(window.taps):
            source = weight.at(left, 0, *unravel(tap, weight.shape[3:]))
            rows = Matrix.of_rows(panels + left * depth, padded(count, lanes)).starting_at(tap)
            for channel in loop(weight.shape[1]):
                written, read = rows.at(channel * window.taps), source + channel * weight.strides[1]
                for each in loop(count):
                    written[each] = read[each * weight.strides[0]]

    for tasks in workers(out.shape[0], threads):
        memory = layout.memory()
        sums = Matrix.of_rows(scratch(dtype, padded(window.pixels, ROWS) * width), width)
        for image in tasks:
            layout.load(memory, image)
            for left, count in _panels(filters, dtype):
                _multiply_panel(
                    count,
                    sums,
                    Matrix.of_rows(biases + left, 0),
                    *(memory, layout.of_pixels, window.pixels, layout.of_taps, depth),
                    panels + left * depth,
                )
                for start, done, length in _runs(out._replace(data=out.at(image, left))):
                    planes = Matrix(start, out.strides[1], out.strides[4])
                    store_block(planes, sums.starting_at(done).transposed(), count, length)
                call_step(epilogue, image * filters + left, count, 0, window.pixels)


@kernel
def direct_weight_gradient(dtype: DType) -> None:
    """`run(out, grad, images, *window)`. Each of a fixed number of parts sums some images."""
    out = array_arg("out", dtype, 5, writable=True, contiguous=True)
    grad = array_arg("grad", dtype, 5)
    layout, window, threads = _declare_images(grad, out)
    (batch, filters, *_), lanes = grad.shape, current_target().lanes(dtype)
    parts, room = minimum((batch + 1) // 2, _MOST_PARTS), padded(filters, lanes)
    size = padded(layout.depth, ROWS) * room
    partials, nothing = scratch(dtype, parts * size), Matrix.of_rows(_zeroed(dtype, room), 0)

    for tasks in workers(parts, threads):
        memory, panel = layout.memory(), scratch(dtype, window.pixels * panel_width(dtype))
        for part in tasks:
            first, sums = batch * part // parts, Matrix.of_rows(partials + part * size, room)
            for image in loop(first, batch * (part + 1) // parts):
                layout.load(memory, image)
                earlier = MatrixChoice(sums)
                with when(image == first):
                    earlier.choose(nothing)
                for left, count in _panels(filters, dtype):
                    for start, done, length in _runs(grad._replace(data=grad.at(image, left))):
                        source = Matrix(start, grad.strides[4], grad.strides[1])
                        pack_panel(panel + done * padded(count, lanes), source, length, count)
                    _multiply_panel(
                        count,
                        sums.starting_at(0, left),
                        earlier.chosen.starting_at(0, left),
                        *(memory, layout.of_taps, layout.depth, layout.of_pixels, window.pixels),
                        panel,
                    )

    for row in parallel(layout.depth, _WORK_PER_THREAD // (4 * parts * room) + 1):
        for at in loop(row * room, (row + 1) * room, lanes):
            total = Var((partials + at).load(lanes))
            for part in loop(1, parts):
                total.value += (partials + (part * size + at)).load(lanes)
            (partials + at).store(total.value)
    totals = Matrix.of_rows(partials, room).transposed()
    store_block(Matrix.of_rows(out.data, layout.depth), totals, filters, layout.depth)
