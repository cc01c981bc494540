"""Register tiles for attention.

Scores are held transposed, with a key in each row and a query in each lane. Softmax then needs
no reduction across lanes, and keys and values are read one number at a time, so that they need
no transposing and any head size fills the vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opweave.kernels.attention.problem import Matrix
from opweave.native import (
    Operand,
    Pointer,
    Type,
    Value,
    Var,
    boolean,
    broadcast,
    cast,
    current_target,
    fma,
    i64,
    loop,
    scratch,
    select,
    subroutine,
    transpose,
)


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators. A panel is a matrix as wide as the tile."""

    type: Type
    lanes: int
    rows: int
    vectors: int

    @classmethod
    def for_target(cls, type: Type) -> Tile:
        target = current_target()
        rows = target.registers // 4
        # Four rows of two vectors would leave the multiply-add units waiting on each other.
        return cls(type, target.lanes(type), rows, 3 if rows == 4 and target.has_fma else 2)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def offsets(self) -> range:
        return range(0, self.width, self.lanes)

    def padded(self, size: Value) -> Value:
        """`size` rounded up to whole tiles of rows and whole vectors."""
        step = max(self.rows, self.lanes)
        return (size + step - 1) & -step

    def load(self, row: Pointer) -> list[Value]:
        return [(row + offset).load(self.lanes) for offset in self.offsets]

    def store(self, row: Pointer, values: list[Value]) -> None:
        for offset, value in zip(self.offsets, values, strict=True):
            (row + offset).store(value)

    def pad(self, panel: Matrix, rows: Value, number: float) -> None:
        """Fill the rest of the last tile of `rows` rows."""
        for row in loop(rows, round_up(rows, self.rows)):
            self.store(panel.at(row), [cast(number, self.type.vector(self.lanes))] * self.vectors)

    def multiply(
        self,
        out: Matrix,
        left: Matrix,
        right: Matrix,
        rows: Value,
        depth: Value,
        keep: Callable[[int, Value], Value] | None = None,
    ) -> None:
        """Store `left @ right` in `out`, plus `keep(vector number, old value)` if given.

        The number of rows is rounded up to whole tiles.
        """
        for first in loop(0, rows, self.rows):
            zeros = self.type.vector(self.lanes)
            sums = [[Var(0, zeros) for _ in self.offsets] for _ in range(self.rows)]
            block = left.moved(first)
            for step in loop(depth):
                vectors = self.load(right.at(step))
                for row, totals in enumerate(sums):
                    scalar = broadcast(block.at(row, step).load(), self.lanes)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = fma(scalar, vector, total.value)
            for row, totals in enumerate(sums):
                place, values = out.at(first + row), [total.value for total in totals]
                if keep is not None:
                    old = self.load(place)
                    values = [value + keep(n, old[n]) for n, value in enumerate(values)]
                self.store(place, values)


def round_up(size: Value, step: Value | int) -> Value:
    return (size + step - 1) // step * step


@subroutine
def fill(start: Pointer, count: Value, number: Value) -> None:
    """Set `count` elements, rounded up to whole vectors."""
    lanes = current_target().lanes(start.dtype)
    for index in loop(0, count, lanes):
        (start + index).store(broadcast(number, lanes))


def zeroed(type: Type, count: Value) -> Pointer:
    """Scratch memory whose padding can be computed with: stale subnormals would be slow."""
    memory = scratch(type, count + current_target().lanes(type))
    fill(memory, count, cast(0, type))
    return memory


def transpose_into(
    target: Matrix, source: Matrix, rows: Operand, columns: Operand, *, adds: bool = False
) -> None:
    """Transpose between scratch matrices, rounding the source's sizes up to whole vectors."""
    sizes = (target.row_stride, source.row_stride, rows, columns)
    _transpose_into(target.data, source.data, cast(adds, boolean), *(cast(n, i64) for n in sizes))


@subroutine
def _transpose_into(target_data: Pointer, source_data: Pointer, adds: Value, *sizes: Value) -> None:
    target, source = Matrix(target_data, sizes[0]), Matrix(source_data, sizes[1])
    lanes = current_target().lanes(source_data.dtype)
    for row in loop(0, sizes[2], lanes):
        for column in loop(0, sizes[3], lanes):
            square = transpose([source.at(row + n, column).load(lanes) for n in range(lanes)])
            for n, values in enumerate(square):
                place = target.at(column + n, row)
                place.store(select(adds, place.load(lanes) + values, values))
