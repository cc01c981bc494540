"""Strided matrices, and copies that change their layout and dtype."""

from __future__ import annotations

from typing import NamedTuple

from opweave.native import (
    Operand,
    Pointer,
    Value,
    broadcast,
    constant,
    current_target,
    i64,
    loop,
    otherwise,
    stack,
    subroutine,
    transpose,
    vectors,
    when,
)
from opweave.native.math import minimum


def index(number: Operand) -> Value:
    """`number` as a run-time value, so that a subroutine is not specialised on it."""
    return number if isinstance(number, Value) else constant(number, i64)


class Matrix(NamedTuple):
    """The first element of a matrix and its strides, in elements."""

    data: Pointer
    row_stride: Value
    column_stride: Value

    @staticmethod
    def of_rows(data: Pointer, row_stride: Operand) -> Matrix:
        return Matrix(data, index(row_stride), index(1))

    def at(self, row: Operand, column: Operand = 0) -> Pointer:
        return self.data + (row * self.row_stride + column * self.column_stride)

    def starting_at(self, row: Operand, column: Operand = 0) -> Matrix:
        return self._replace(data=self.at(row, column))

    def transposed(self) -> Matrix:
        return Matrix(self.data, self.column_stride, self.row_stride)


@subroutine
def _copy_rows(out: Matrix, source: Matrix, rows: Value, columns: Value) -> None:
    """Copy between matrices whose rows are contiguous."""
    lanes = current_target().lanes(source.data.dtype)
    for row in loop(rows):
        written, read = out.at(row), source.at(row)
        for column, mask in vectors(columns, lanes):
            (written + column).store((read + column).load(lanes, mask), mask)


@subroutine
def _transpose_square(out: Pointer, out_stride: Value, source: Pointer, stride: Value) -> None:
    lanes = current_target().lanes(source.dtype)
    lines = transpose([(source + line * stride).load(lanes) for line in range(lanes)])
    for line, values in enumerate(lines):
        (out + line * out_stride).store(values)


def _copy_columns(out: Matrix, source: Matrix, rows: Value, columns: Value) -> None:
    """Copy contiguous columns to contiguous rows, a square of vectors at a time."""
    lanes = current_target().lanes(source.data.dtype)
    before = Matrix.of_rows(stack(source.data.dtype, lanes * lanes), lanes)
    after = Matrix.of_rows(stack(out.data.dtype, lanes * lanes), lanes)
    for column in loop(0, columns, lanes):
        for row in loop(0, rows, lanes):
            height, width = minimum(rows - row, lanes), minimum(columns - column, lanes)
            written, read = out.starting_at(row, column), source.starting_at(row, column)
            with when((height == lanes) & (width == lanes)):
                _transpose_square(written.data, out.row_stride, read.data, source.column_stride)
            with otherwise():
                _copy_rows(before, read.transposed(), width, height)
                _transpose_square(after.data, after.row_stride, before.data, before.row_stride)
                _copy_rows(written, after, height, width)


@subroutine
def copy_block(out: Matrix, source: Matrix, rows: Value, columns: Value) -> None:
    """Copy and convert `rows` by `columns` elements. Fast where `out` has contiguous rows."""
    lanes = current_target().lanes(source.data.dtype)
    has_rows = out.column_stride == 1
    with when(has_rows & (source.column_stride == 1)):
        _copy_rows(out, source, rows, columns)
    with otherwise():
        with when(has_rows & (source.column_stride == 0) & (columns > 0)):
            for row in loop(rows):
                repeated = broadcast(source.at(row).load(), lanes)
                for column, mask in vectors(columns, lanes):
                    (out.at(row) + column).store(repeated, mask)
        with otherwise():
            with when(has_rows & (source.row_stride == 1)):
                _copy_columns(out, source, rows, columns)
            with otherwise():
                for row in loop(rows):
                    for column in loop(columns):
                        out.at(row, column).store(source.at(row, column).load())


def padded(count: Value, multiple: Operand) -> Value:
    return (count + (multiple - 1)) // multiple * multiple


def pack_panel(panel: Pointer, source: Matrix, depth: Value, columns: Value) -> None:
    """Lay out `depth` rows one after another, each padded with zeros to whole vectors."""
    lanes = current_target().lanes(panel.dtype)
    width = padded(columns, lanes)
    with when(width != columns):
        for row in loop(depth):
            (panel + ((row + 1) * width - lanes)).store(broadcast(0.0, lanes))
    copy_block(Matrix.of_rows(panel, width), source, depth, columns)
