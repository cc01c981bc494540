"""Register tiles for attention.

Scores are held transposed, with a key in each row and a query in each lane. Softmax then needs
no reduction across lanes, and keys and values are read one number at a time, so that they need
no transposing and any head size fills the vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opweave.kernels.matmul.packing import Matrix, padded
from opweave.kernels.matmul.tile import line_length, zero_sums
from opweave.native import (
    Operand,
    Pointer,
    Type,
    Value,
    broadcast,
    cast,
    current_target,
    fma,
    loop,
    scratch,
    subroutine,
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

    def load(self, row: Pointer) -> list[Value]:
        return [(row + offset).load(self.lanes) for offset in self.offsets]

    def store(self, row: Pointer, values: list[Value]) -> None:
        for offset, value in zip(self.offsets, values, strict=True):
            (row + offset).store(value)

    def pad(self, panel: Matrix, rows: Value, number: float) -> None:
        """Fill the rest of the last tile of `rows` rows."""
        for row in loop(rows, padded(rows, self.rows)):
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
            sums = zero_sums(self.type.dtype, self.rows, self.vectors)
            block = left.starting_at(first)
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


def prefetch_rows(matrix: Matrix, rows: Operand, columns: Value, level: int) -> None:
    """Hint at rows that will be needed. They need not exist."""
    for row in loop(rows):
        for column in loop(0, columns, line_length(matrix.data.dtype)):
            (matrix.at(row) + column).prefetch(level)
