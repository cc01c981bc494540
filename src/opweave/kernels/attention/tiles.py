"""Register tiles for attention.

Scores are held transposed, with a key in each row and a query in each lane. Softmax then needs
no reduction across lanes, and keys and values are read one number at a time, so that they need
no transposing and any head size fills the vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opweave.kernels.matmul.packing import Matrix, index, padded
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
    select,
    subroutine,
)

FEWEST_ROWS = 4  # of a tile. Any multiple of it is a sum of such tiles and whole ones


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators. A panel is a matrix as wide as the tile."""

    type: Type
    lanes: int
    rows: int
    vectors: int

    @classmethod
    def for_target(cls, type: Type) -> Tile:
        target = current_target()
        # Two vectors divide the usual lengths and head sizes.
        rows = 8 if target.registers > 16 else 6 if target.has_fma else FEWEST_ROWS
        return cls(type, target.lanes(type), rows, 2)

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
        for row in loop(rows, padded(rows, FEWEST_ROWS)):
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

        The number of rows is rounded up to a multiple of `FEWEST_ROWS`.
        """
        count = padded(rows, FEWEST_ROWS)
        whole = count // self.rows * self.rows
        whole -= select((count - whole) % FEWEST_ROWS == 0, 0, self.rows)
        parts = [(index(0), whole, self.rows), (whole, count, FEWEST_ROWS)]
        for start, stop, height in parts[: 1 + (self.rows > FEWEST_ROWS)]:
            for first in loop(start, stop, height):
                places = [out.at(first + row) for row in range(height)]
                sums = zero_sums(self.type.dtype, height, self.vectors)
                for place, totals in zip(places, sums if keep else (), strict=False):
                    for n, (total, old) in enumerate(zip(totals, self.load(place), strict=True)):
                        total.value = keep(n, old) if keep else old
                block = left.starting_at(first)
                for step in loop(depth):
                    vectors = self.load(right.at(step))
                    for row, totals in enumerate(sums):
                        scalar = broadcast(block.at(row, step).load(), self.lanes)
                        for total, vector in zip(totals, vectors, strict=True):
                            total.value = fma(scalar, vector, total.value)
                for place, totals in zip(places, sums, strict=True):
                    self.store(place, [total.value for total in totals])


@subroutine
def fill(start: Pointer, count: Value, number: Value) -> None:
    """Set `count` elements, rounded up to whole vectors."""
    lanes = current_target().lanes(start.dtype)
    for at in loop(0, count, lanes):
        (start + at).store(broadcast(number, lanes))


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
