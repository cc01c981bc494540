"""Products with a float32 matrix that was packed beforehand, in the order in which tiles read it.

A packed matrix is (group, panel, depth + 1, width). The last row of a panel is its bias.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opweave.kernels.matmul.blocked import MatrixChoice, even_part
from opweave.kernels.matmul.packing import Matrix, copy_block, index, padded
from opweave.kernels.matmul.scheduling import ceil_divide, useful_threads, workers
from opweave.kernels.matmul.tile import (
    ROWS,
    accumulate,
    line_length,
    mirrored,
    widest_tile,
    zero_sums,
)
from opweave.kernels.memory import empty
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
    stack,
    step_arg,
    subroutine,
    when,
)
from opweave.native.math import clamp, maximum, minimum
from opweave.native.pointers import pointer_from

FLOAT = np.dtype(np.float32)

_FEWEST_ROWS = 4  # in a tile: fewer sums would wait for each other
_MOST_ROWS = 88 * ROWS
_BAND = 8 * ROWS  # rows that an epilogue finishes at once
_MOST_COLUMNS = 256
_WORK_PER_THREAD = 1 << 17


def panel_vectors(columns: int) -> int:
    """The width of panels, in vectors, that wastes least. Narrow tiles need more loads."""
    lanes, widest = current_target().lanes(FLOAT), widest_tile()

    def cost(vectors: int) -> float:
        panels = -(-columns // (vectors * lanes))
        shared = panels + panels % 2 / 2 if panels > 4 else panels  # threads like even numbers
        return shared * max(vectors + 0.15, 1.6)

    return min(range(widest, 0, -1), key=cost)


def packed_shape(groups: int, depth: int, columns: int) -> tuple[int, int, int, int]:
    width = panel_vectors(columns) * current_target().lanes(FLOAT)
    return groups, -(-columns // width), depth + 1, width


@kernel
def _fill_panels() -> None:
    out = array_arg("out", FLOAT, 4, writable=True, contiguous=True)
    source, bias = array_arg("source", FLOAT, 3), array_arg("bias", FLOAT, 2)
    (groups, depth, columns), width = source.shape, out.shape[3]
    lanes, panels = current_target().lanes(FLOAT), ceil_divide(columns, width)
    given = (*out.shape[:3], *bias.shape, width % lanes)
    for size, wanted in zip(given, (groups, panels, depth + 1, groups, columns, 0), strict=True):
        require(size == wanted, "the shapes do not form a packed matrix")
    for task in parallel(groups * panels, 16384 // (depth * width + 1) + 1):
        group, left = task // panels, task % panels * width
        panel = Matrix.of_rows(out.at(group, task % panels), width)
        count = minimum(columns - left, width)
        for offset in loop(0, select(count < width, (depth + 1) * width, 0), lanes):
            (panel.data + offset).store(broadcast(0.0, lanes))
        copy_block(panel, Matrix(source.at(group, 0, left), *source.strides[1:]), depth, count)
        row = Matrix(bias.at(group, left), index(0), bias.strides[1])
        copy_block(panel.starting_at(depth), row, index(1), count)


def pack(matrices: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """`matrices` is (group, depth, column), and `bias` has the columns of all groups."""
    groups, _, columns = matrices.shape
    out = empty(packed_shape(*matrices.shape), FLOAT)
    rows = np.zeros((groups, columns), FLOAT) if bias is None else bias.reshape(groups, columns)
    _fill_panels()(out, matrices, rows)
    return out


class Rows(NamedTuple):
    """The left operand. A row is `runs` stretches of `length` neighbouring elements.

    `start(group, row)` is a row's address, and `offsets` has each stretch's distance from that.
    """

    start: Callable[[Value, Value], Pointer]
    offsets: Pointer
    runs: Value
    length: Value

    @staticmethod
    def whole(start: Callable[[Value, Value], Pointer], length: Value) -> Rows:
        offsets = stack(i64, 1)
        offsets[0] = 0
        return Rows(start, offsets, index(1), length)


class Results(NamedTuple):
    """A matrix of contiguous rows for each group, `apart` elements from the one before."""

    first: Matrix
    apart: Value
    rows: Value
    columns: Value


class _Step(NamedTuple):
    """The part of the depth that a tile covers: `length` elements from `skipped` in some runs."""

    offsets: Pointer
    runs: Value
    skipped: Value
    length: Value


@subroutine
def _tile(
    size: tuple[int, int],
    out: Matrix,
    addend: Matrix,
    starts: Pointer,
    rows: Value,
    step: _Step,
    panel: Pointer,
    later: Pointer,
    pace: Value,
) -> None:
    """Each line of depth fetches the next strip's, and `pace` lines of the weights at `later`."""
    (height, vectors), lanes, line = size, current_target().lanes(FLOAT), line_length(FLOAT)
    places = [minimum(rows - 1, row) if height == _FEWEST_ROWS else row for row in range(height)]
    sums, wanted = zero_sums(FLOAT, height, vectors), Var(later)
    for place in places:
        for column in range(0, vectors * lanes, line):
            (out.at(place) + column).prefetch(2, write=True)
    for run in loop(step.runs):
        offset = step.offsets[run] + step.skipped

        def prefetch(k: Value, offset: Value = offset) -> None:
            place = offset + mirrored(k, step.length)
            for row in range(ROWS):
                (pointer_from(starts[rows + row], FLOAT) + place).prefetch(2)
            for _ in loop(pace):
                wanted.value.prefetch(2)
                wanted.value += line

        strip = [pointer_from(starts[place], FLOAT) + offset for place in places]
        weights = panel + run * step.length * (vectors * lanes)
        accumulate(strip, weights, step.length, vectors, sums, prefetch)
    # A row may come twice, so all are read before any is written.
    totals = [
        [total.value + (addend.at(place) + i * lanes).load(lanes) for i, total in enumerate(row)]
        for place, row in zip(places, sums, strict=True)
    ]
    for place, values in zip(places, totals, strict=True):
        for vector, value in enumerate(values):
            (out.at(place) + vector * lanes).store(value)


def declare_packed(name: str, vectors: int) -> Array:
    weights = array_arg(name, FLOAT, 4, contiguous=True)
    width = vectors * current_target().lanes(FLOAT)
    require(weights.shape[3] == width, "the weights were packed for other tiles")
    return weights


def multiply_packed(
    out: Results,
    a: Rows,
    weights: Array,
    vectors: int,
    finish: Callable[[Value, Value, Value, Value, Value], None] | None = None,
) -> None:
    """`out = a @ weights + bias`. `finish(group, top, rows, left, columns)` gets each block.

    A block of panels stays in L2 while strips of `a` pass by, and the next block is on its way.
    """
    target, line = current_target(), line_length(FLOAT)
    (groups, panels, _, _), width = weights.shape, vectors * target.lanes(FLOAT)
    depth, room = a.runs * a.length, target.l2_bytes // 4 // FLOAT.itemsize
    fits = (weights.shape[2] == depth + 1) & (panels == ceil_divide(out.columns, width))
    require(fits & (depth > 0) & (out.rows * out.columns * groups > 0), "the shapes do not fit")
    threads = useful_threads(groups * out.rows * out.columns * depth, _WORK_PER_THREAD)

    # Only the steps through the depth affect rounding, so they must not depend on the threads.
    deepest = room // (2 * width)
    length = even_part(a.length, deepest, line)
    together = even_part(a.runs, maximum(deepest // a.length, 1), 1)
    piece = together * minimum(length, a.length) * width
    across = ceil_divide(panels, clamp(room // piece, 1, _MOST_COLUMNS // width))
    is_resident = (across == 1) & (piece == depth * width) & (groups == 1)
    down = ceil_divide(out.rows, select(is_resident, _BAND, _MOST_ROWS))
    by_columns = minimum(padded(across, ceil_divide(threads, groups * down)), panels)
    across = select(is_resident & (down > 1), 1, by_columns)
    is_uneven = (groups * across * down % threads != 0) & (groups * across * down < 8 * threads)
    down = select(is_uneven, clamp(out.rows // (2 * ROWS), down, padded(down, threads)), down)
    tallest = minimum(padded(ceil_divide(out.rows, down), ROWS), out.rows)
    down = ceil_divide(out.rows, tallest)

    for tasks in workers(groups * down * across, threads):
        starts = scratch(i64, tallest + ROWS)
        edge = Matrix.of_rows(scratch(FLOAT, tallest * width), width)
        for task in tasks:
            group, top = task // across // down, task // across % down * tallest
            first, last = (panels * (task % across + each) // across for each in (0, 1))
            rows, right = minimum(out.rows - top, tallest), minimum(last * width, out.columns)
            block = out.first._replace(data=out.first.at(top) + group * out.apart)
            for row in loop(rows + ROWS):
                starts[row] = a.start(group, minimum(top + row, out.rows - 1)).as_integer()
            strips = ceil_divide(rows, ROWS)
            pace = select(is_resident, 0, ceil_divide(index(width), strips))
            for run in loop(0, a.runs, together):
                for skipped in loop(0, a.length, length):
                    runs, count = minimum(a.runs - run, together), a.length - skipped
                    step = _Step(a.offsets + run, runs, skipped, minimum(count, length))
                    done, covered = run * a.length + skipped, runs * step.length
                    is_last = done + covered == depth
                    onward = select(is_last, (last - first) * weights.strides[1], done * width)
                    onward += select(is_last, 0, covered * width)
                    next_row, finished = Var(0), Var(0)
                    for remaining in loop(strips - 1, -1, -1):
                        row = next_row.value
                        height = minimum((rows - row) // (remaining + 1), ROWS)
                        share = minimum(remaining * pace, width)  # fetched by later strips
                        for number in loop(first, last):
                            panel, left = weights.at(group, number), number * width
                            final, partial = block.starting_at(row, left), edge.starting_at(row)
                            written, is_edge = MatrixChoice(final), left + width > right
                            with when(is_edge):
                                written.choose(partial)
                            addend = MatrixChoice(written.chosen)
                            with when(done == 0):
                                addend.choose(Matrix.of_rows(panel + depth * width, 0))
                            later = panel + (onward + (width - share - pace) * covered)
                            for each in range(_FEWEST_ROWS, ROWS + 1):
                                with when(maximum(height, _FEWEST_ROWS) == each):
                                    _tile(
                                        (each, vectors),
                                        written.chosen,
                                        addend.chosen,
                                        starts + row,
                                        height,
                                        step,
                                        panel + done * width,
                                        later,
                                        select(share < width, pace, 0),
                                    )
                            with when(is_edge & is_last):
                                copy_block(final, partial, height, right - left)
                        next_row.value = row + height
                        if finish is not None:
                            ready, left = row + height - finished.value, first * width
                            with when(is_last & ((ready >= _BAND) | (remaining == 0))):
                                finish(group, top + finished.value, ready, left, right - left)
                                finished.value = row + height


@kernel
def packed_product(vectors: int) -> None:
    """`run(out, a, packed, epilogue)`, for matrices of contiguous rows."""
    out, a = array_arg("out", FLOAT, 2, writable=True), array_arg("a", FLOAT, 2)
    weights, epilogue = declare_packed("weights", vectors), step_arg("epilogue")
    require((out.shape[0] == a.shape[0]) & (weights.shape[0] == 1), "the shapes do not fit")
    for each in (out, a):
        require((each.strides[1] == 1) | (each.shape[1] == 1), "the rows must be contiguous")
    release_gil()
    multiply_packed(
        Results(Matrix.of_rows(out.data, out.strides[0]), index(0), *out.shape),
        Rows.whole(lambda _, row: a.at(row), a.shape[1]),
        weights,
        vectors,
        lambda _, *block: call_step(epilogue, *block),
    )
