"""The matrix that turns a convolution into a product. It exists only a block at a time.

It has a row for each channel and tap, and a column for each output pixel of the whole batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from opweave.kernels.convolution.window import Window, is_within, unravel
from opweave.kernels.matmul.packing import Matrix
from opweave.kernels.matmul.scheduling import ceil_divide
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    broadcast,
    current_target,
    i64,
    iota,
    loop,
    loop_while,
    otherwise,
    reduce_min,
    scratch,
    select,
    shuffle,
    subroutine,
    when,
)
from opweave.native.math import maximum, minimum


class Patches(NamedTuple):
    """The patches of one group. Row `channel * channel_rows + tap * tap_rows` has that pair."""

    images: Array  # batch, channel, and three axes
    window: Window
    channels: Value
    channel_rows: Value
    tap_rows: Value

    @staticmethod
    def of(images: Array, window: Window, groups: Value, taps_first: Value) -> Patches:
        channels = images.shape[1] // groups
        steps = select(taps_first, 1, window.taps), select(taps_first, channels, 1)
        return Patches(images, window, channels, *steps)

    @property
    def rows(self) -> Value:
        return self.channels * self.window.taps

    @property
    def columns(self) -> Value:
        return self.images.shape[0] * self.window.pixels

    def of_group(self, group: Value) -> Patches:
        return self._replace(
            images=self.images._replace(data=self.images.at(0, group * self.channels))
        )


def image_runs(planes: Array, first: Value, count: Value) -> Iterator[tuple[Matrix, Value, Value]]:
    """Split some columns of `planes` (batch, channel, pixel) where a new image begins.

    Gives each part's matrix of channels by pixels, its distance from `first` and its length.
    """
    pixels, done = planes.shape[2], Var(0)
    with loop_while(lambda: done.value < count):
        image, pixel = unravel(first + done.value, (pixels,))
        length = minimum(pixels - pixel, count - done.value)
        yield Matrix(planes.at(image, 0, pixel), *planes.strides[1:]), done.value, length
        done.value += length


def load_spaced(source: Pointer, lanes: int, mask: Value | None, step: int) -> Value:
    """Load elements that are 1 or 2 apart, touching nothing beyond the first and the last."""
    if step == 1:
        return source.load(lanes, mask)
    masks: list[Value | None] = [None, None]
    if mask is not None:
        masks = [
            shuffle(mask, [half * lanes // 2 + lane // 2 for lane in range(lanes)])
            & (iota(lanes) & 1 == half)
            for half in range(2)
        ]
    order = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
    return shuffle(source.load(lanes, masks[0]), order, (source + lanes - 1).load(lanes, masks[1]))


def _copy_run(
    out: Matrix, source: Matrix, rows: Value, mask: Value, is_first: Value, step: int
) -> None:
    """Fill the lanes `mask` of one vector in each row. The first run in it zeroes the others."""
    lanes = mask.lanes

    def copy(mask: Value | None) -> None:
        for row in loop(rows):
            out.at(row).store(load_spaced(source.at(row), lanes, mask, step))

    with when(is_first):
        if current_target().name == "avx512":  # where a mask costs nothing
            copy(mask)
        else:
            with when(reduce_min(mask)):
                copy(None)
            with otherwise():
                copy(mask)
    with otherwise():
        for row in loop(rows):
            values = load_spaced(source.at(row), lanes, mask, step)
            out.at(row).store(select(mask, values, out.at(row).load(lanes)))


def _pack(
    out: Matrix,
    patches: Patches,
    top: Value,
    rows: Value,
    left: Value,
    columns: Value,
    step: int | Value,
) -> None:
    images, window, channels, channel_rows, tap_rows = patches
    lanes, sizes = current_target().lanes(out.data.dtype), [axis.outputs for axis in window.axes]
    # Rows `top` to `top + rows` hold a run of channels for each of these taps.
    first_tap = top // tap_rows
    taps = minimum((top + rows - 1) // tap_rows - first_tap + 1, window.taps)
    plan = Matrix.of_rows(scratch(i64, taps * 6), 6)
    for number in loop(taps):
        tap = (first_tap + number) % window.taps
        above = top - tap * tap_rows
        low = maximum(ceil_divide(above, channel_rows), 0)
        high = minimum(ceil_divide(above + rows, channel_rows), channels)
        reach = [window.reach.at(tap)[axis] for axis in range(3)]
        offset = sum(i * n for i, n in zip((low, *reach), images.strides[1:], strict=True))
        row = (low * channel_rows - above) * out.row_stride
        for field, value in enumerate((*reach, offset, row, high - low)):
            plan.at(number)[field] = value

    done, position = Var(0), [Var(each) for each in unravel(left, sizes)]
    with loop_while(lambda: done.value < columns):
        # A run is the pixels that share both a line of the result and a vector.
        image, *pixel = (each.value for each in position)
        lane = done.value & lanes - 1
        length = minimum(minimum(lanes - lane, sizes[2] - pixel[2]), columns - done.value)
        pixel[2] -= lane
        z, y, x = (axis.origin(index) for axis, index in zip(window.axes, pixel, strict=True))
        corner, vector = images.at(image, 0, z, y, x), out.data + (done.value - lane)
        in_run = is_within(iota(lanes, i64) - lane, length)
        across = x + iota(lanes, i64) * window.axes[2].stride
        for number in loop(taps):
            dz, dy, dx, offset, row, count = (plan.at(number)[field] for field in range(6))
            has_line = is_within(z + dz, images.shape[2]) & is_within(y + dy, images.shape[3])
            limit = select(has_line, images.shape[4], 0)
            written = Matrix.of_rows(vector + row, channel_rows * out.row_stride)
            source = Matrix.of_rows(corner + offset, images.strides[1])
            if isinstance(step, int):
                mask = in_run & is_within(across + dx, limit)
                _copy_run(written, source, count, mask, lane == 0, step)
            else:  # one at a time, which is faster than a gather
                for each in loop(select(lane == 0, count, 0)):
                    written.at(each).store(broadcast(0.0, lanes))
                for each in loop(count):
                    for i in loop(lane, lane + length):
                        with when(is_within(x + dx + i * window.axes[2].stride, limit)):
                            written.at(each)[i] = source.at(each)[i * step]
        done.value += length
        position[3].value += length
        for inner in (3, 2, 1):
            with when(position[inner].value == sizes[inner - 1]):
                position[inner].value = 0
                position[inner - 1].value += 1


@subroutine
def pack_patches(
    out: Matrix, patches: Patches, top: Value, rows: Value, left: Value, columns: Value
) -> None:
    """Copy a block of the patches to `out`, padding its rows with zeros to whole vectors."""
    step = patches.window.axes[2].stride * patches.images.strides[4]
    for usual in (1, 2):
        with when(step == usual):
            _pack(out, patches, top, rows, left, columns, usual)
    with when((step != 1) & (step != 2)):
        _pack(out, patches, top, rows, left, columns, step)
