"""The general product. Blocks of `b` are packed to stay in L2 while strips of `a` pass by."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.matmul.operands import Operands, Products, declare_products
from opweave.kernels.matmul.packing import Matrix, copy_block, index, pack_panel, padded
from opweave.kernels.matmul.scheduling import ceil_divide, useful_threads, workers
from opweave.kernels.matmul.tile import ROWS, Lookahead, line_length, multiply_tile, panel_width
from opweave.native import (
    Pointer,
    Value,
    Var,
    call_step,
    current_target,
    kernel,
    loop,
    otherwise,
    scratch,
    select,
    step_arg,
    value_type,
    when,
)
from opweave.native.math import clamp, minimum

_BAND = 48  # rows that make both whole strips and whole squares to transpose
_MOST_REPACKED_ROWS = 11 * _BAND
_MOST_PANELS = 8
_WIDEST_BLOCK = 256
_LEAST_SLAB = 8 * _BAND
_WORK_PER_THREAD = 1 << 17


class _Blocking(NamedTuple):
    """The size of a task, and of each step through the depth."""

    rows: Value
    columns: Value
    depth: Value


class _Buffers(NamedTuple):
    panels: Pointer
    packed_from: Var[Value]  # the address of the block of `b` that is in `panels`
    band: Matrix  # rows of `a`, where they cannot be read in place
    sums: Matrix
    bias_row: Matrix


def even_part(total: Value, most: Value | int, multiple: int) -> Value:
    """The size of the fewest equal parts of about `most` at most."""
    return padded(ceil_divide(total, ceil_divide(total, most)), multiple)


def _blocking(products: Products, threads: Value, compute: np.dtype[Any]) -> _Blocking:
    target, width = current_target(), panel_width(compute)
    capacity = target.l2_bytes // compute.itemsize
    # Only the depth affects rounding, so it must not depend on the number of threads.
    narrowest = minimum(padded(products.columns, target.lanes(compute)), width)
    # A transposed `a`, as in a weight's gradient, is copied for each block of `b`: widen those.
    is_copied = (products.first.a.column_stride != 1) & (products.columns > width)
    widest = minimum(padded(products.columns, width), _WIDEST_BLOCK)
    deepest = select(is_copied, capacity * 3 // 8 // widest, capacity * 3 // 8 // narrowest)
    depth = even_part(products.depth, deepest, line_length(compute))
    panels = clamp(capacity // 4 // (depth * width), 1, _MOST_PANELS)
    panels = select(is_copied, ceil_divide(widest, width), panels)
    shares = ceil_divide(threads, products.batch)
    all_panels = ceil_divide(products.columns, width)
    blocks = padded(ceil_divide(all_panels, panels), shares)
    # Threads that share a block each pack it, which matters little only if it has many rows.
    splits_columns = products.rows < select(is_copied, products.columns, 16 * _BAND)
    blocks = select(splits_columns, blocks, ceil_divide(all_panels, panels))
    is_even = splits_columns | is_copied
    panels = select(is_even, ceil_divide(all_panels, blocks), panels)
    columns = minimum(panels * width, padded(products.columns, target.lanes(compute)))
    # A block of the whole depth stays packed between tasks, so these can be small.
    row_shares = ceil_divide(shares, ceil_divide(products.columns, columns))
    tall = minimum(ceil_divide(products.rows, row_shares), _MOST_REPACKED_ROWS)
    rows = select(depth < products.depth, even_part(products.rows, tall, _BAND), _BAND)
    return _Blocking(rows, columns, depth)


def _buffers(blocking: _Blocking, compute: np.dtype[Any]) -> _Buffers:
    # An extra line between rows spreads them over the sets of the cache.
    band_stride = blocking.depth + line_length(compute)
    panels = scratch(compute, blocking.depth * blocking.columns)
    band = Matrix.of_rows(scratch(compute, _BAND * band_stride), band_stride)
    room = scratch(compute, (blocking.rows + 1) * blocking.columns)
    sums = Matrix.of_rows(room, blocking.columns)
    return _Buffers(panels, Var(0), band, sums, Matrix.of_rows(sums.at(blocking.rows), 0))


class MatrixChoice:
    """A matrix of contiguous rows that is chosen at run time."""

    def __init__(self, default: Matrix) -> None:
        self._data, self._stride = Var(default.data), Var(default.row_stride)

    def choose(self, matrix: Matrix) -> None:
        self._data.value, self._stride.value = matrix.data, matrix.row_stride

    @property
    def chosen(self) -> Matrix:
        return Matrix.of_rows(self._data.value, self._stride.value)


def _readable_rows(a: Matrix, rows: Value, depth: Value, band: Matrix) -> Matrix:
    if a.data.dtype != band.data.dtype:
        copy_block(band, a, rows, depth)
        return band
    choice = MatrixChoice(a)
    with when(a.column_stride != 1):
        copy_block(band, a, rows, depth)
        choice.choose(band)
    return choice.chosen


def store_block(out: Matrix, sums: Matrix, rows: Value, columns: Value) -> None:
    with when(out.row_stride == 1):
        copy_block(out.transposed(), sums.transposed(), columns, rows)
    with otherwise():
        copy_block(out, sums, rows, columns)


def _lookahead(
    a: Matrix, b: Matrix, strips: Value, remaining: Value, depth: Value, compute: np.dtype[Any]
) -> Lookahead:
    """Fetch the strip `a` and, over the last of the `strips` before it is packed, the panel `b`."""
    line = line_length(compute)
    pace = ceil_divide(index(line), strips)
    part = remaining * pace  # of as many as there are elements in a line
    is_by_row = b.column_stride == 1
    row = select(is_by_row, part * (depth // line), 0)
    column = select(is_by_row, 0, part * (panel_width(compute) // line))
    along = select(is_by_row, b.row_stride, b.row_stride * line)
    panel = Matrix(b.at(row, column), along, select(is_by_row, line, b.column_stride))
    return Lookahead(a, panel, minimum(pace, line - part))


def _run_task(
    task: Operands,
    size: _Blocking,
    rows_left: Value,
    all_rows: Value,
    blocking: _Blocking,
    buffers: _Buffers,
) -> None:
    """Compute one block of the result. `rows_left` counts from its first row to the last of all."""
    out, a, b, bias = task
    compute, sums = buffers.panels.dtype, buffers.sums
    width, lanes = panel_width(compute), current_target().lanes(compute)
    is_direct = (out.column_stride == 1) & (out.data.dtype == compute)
    read_at_once = ROWS if a.data.dtype == compute else _BAND
    is_one_step = size.depth <= blocking.depth

    addend = MatrixChoice(sums)
    with when(bias.row_stride == 0):
        addend.choose(buffers.bias_row)
    copy_block(addend.chosen, bias, select(bias.row_stride == 0, 1, size.rows), size.columns)

    for start in loop(0, size.depth, blocking.depth):
        depth = minimum(size.depth - start, blocking.depth)
        is_last = start + depth == size.depth
        with when(buffers.packed_from.value == 0):
            for column in loop(0, size.columns, width):
                panel, columns = buffers.panels + column * depth, size.columns - column
                pack_panel(panel, b.starting_at(start, column), depth, minimum(columns, width))
        buffers.packed_from.value = select(is_one_step, b.data.as_integer(), 0)
        next_b = b.starting_at(select(is_last, 0, start + depth), select(is_last, size.columns, 0))
        rows_to_next_b = select(is_one_step, rows_left, size.rows)
        strips = ceil_divide(select(is_one_step, all_rows, size.rows), ROWS)

        for band in loop(0, size.rows, _BAND):
            band_rows = minimum(size.rows - band, _BAND)
            source = _readable_rows(a.starting_at(band, start), band_rows, depth, buffers.band)
            for row in loop(band, band + band_rows, ROWS):
                rows, strip = minimum(size.rows - row, ROWS), source.starting_at(row - band)
                remaining = (rows_to_next_b - row - 1) // ROWS
                for column in loop(0, size.columns, width):
                    columns = minimum(size.columns - column, width)
                    is_whole = (rows == ROWS) & (columns % lanes == 0)
                    final, partial = out.starting_at(row, column), sums.starting_at(row, column)
                    written = MatrixChoice(partial)
                    if out.data.dtype == compute:
                        with when(is_last & is_direct & is_whole):
                            written.choose(final)
                    later = a.starting_at(row + read_at_once, start), next_b.starting_at(0, column)
                    multiply_tile(
                        written.chosen,
                        addend.chosen.starting_at(row, column),
                        strip,
                        rows,
                        buffers.panels + column * depth,
                        columns,
                        depth,
                        _lookahead(*later, strips, remaining, depth, compute),
                    )
                    with when(is_last & is_direct & ~is_whole):
                        copy_block(final, partial, rows, columns)
        addend.choose(sums)
    with when(~is_direct):
        store_block(out, sums, size.rows, size.columns)


@kernel
def blocked_product(dtype: np.dtype[Any]) -> None:
    """Any strides. It is `b` that gets packed, so transpose the product if `a` is the smaller.

    The last argument is an epilogue, which gets `(top, rows, left, columns)` for each finished
    block of `out` while that is still in the cache. Its rows are counted through the batch.
    """
    products, compute = declare_products(dtype), value_type(dtype).dtype
    epilogue, flip = step_arg("epilogue"), products.is_transposed
    threads = useful_threads(products.work, _WORK_PER_THREAD)
    blocking = _blocking(products, threads, compute)
    down = ceil_divide(products.rows, blocking.rows)
    across = ceil_divide(products.columns, blocking.columns)
    # Threads that write parts of the same rows slow each other down, so a tall product is cut
    # into slabs of rows first, though each slab then packs all of `b`.
    slabs = clamp(products.rows // _LEAST_SLAB, 1, ceil_divide(threads, products.batch))
    down = ceil_divide(down, slabs)
    slabs = ceil_divide(products.rows, down * blocking.rows)
    for tasks in workers(products.batch * slabs * across * down, threads):
        buffers, packed_column = _buffers(blocking, compute), Var(0)
        for task in tasks:
            block = task // down
            number, slab = block // across // slabs, block // across % slabs
            row = minimum((slab * down + task % down) * blocking.rows, products.rows)
            column, end = block % across * blocking.columns, (slab + 1) * down * blocking.rows
            out, a, b, bias = products.operands(number)
            b = b.starting_at(0, column)
            is_packed = buffers.packed_from.value == b.data.as_integer()
            with when(~is_packed | (packed_column.value != column)):
                buffers.packed_from.value = 0
            packed_column.value = column
            size = _Blocking(
                minimum(products.rows - row, blocking.rows),
                minimum(products.columns - column, blocking.columns),
                products.depth,
            )
            out, bias = out.starting_at(row, column), bias.starting_at(row, column)
            operands = Operands(out, a.starting_at(row), b, bias)
            with when(size.rows > 0):  # the last slab may be shorter
                rows_left = minimum(end, products.rows) - row
                all_rows = minimum(down * blocking.rows, products.rows)
                _run_task(operands, size, rows_left, all_rows, blocking, buffers)
                above = number * select(flip, products.columns, products.rows)
                call_step(
                    epilogue,
                    above + select(flip, column, row),
                    select(flip, size.columns, size.rows),
                    select(flip, row, column),
                    select(flip, size.rows, size.columns),
                )
