"""Register tiles for attention.

Scores are held transposed, with a key in each row and a query in each lane. Softmax then needs
no reduction across lanes, and keys and values are read one number at a time, so that they need
no transposing and any head size fills the vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from opweave.kernels.attention.problem import Matrix, Problem, copy_matrix, head_of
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
    first_lanes,
    fma,
    i64,
    loop,
    math,
    reduce_max,
    scratch,
    select,
    subroutine,
    transpose,
    when,
)

KEY_BLOCK = 64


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


class Scorer:
    """Masked scores of one panel of queries against one block of keys."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        self.problem, self.tile = problem, tile
        self.scores = Matrix(scratch(tile.type, (KEY_BLOCK + tile.rows) * tile.width), tile.width)
        if problem.mask is not None:
            self.bias = zeroed(tile.type, cast(tile.width * KEY_BLOCK, i64))

    def spans(
        self, batch: Value, head: Value, query: Value, key: Value, threshold: Value
    ) -> Iterator[Span]:
        """Trace the body if the panel at `query` sees any key of the block at `key`.

        Keys at either end of the block are left out where the mask is at most `threshold`.
        """
        problem, lanes = self.problem, self.tile.lanes
        queries = math.minimum(problem.queries - query, self.tile.width)
        visible = select(problem.causal, math.minimum(query + queries, problem.keys), problem.keys)
        count = math.minimum(visible - key, KEY_BLOCK)
        first, stop, biased = Var(0), Var(count, i64), Var(0)
        bias = None
        if problem.mask is not None:
            mask = head_of(problem.mask, batch, head).moved(query, key)
            is_shared = problem.mask.strides[2] == 0
            bias = Matrix(self.bias, select(is_shared, 0, KEY_BLOCK))
            distinct = select(is_shared, 1, queries)
            copy_matrix(bias, mask, distinct, count)
            first.value, stop.value = KEY_BLOCK, 0
            for column in loop(0, count, lanes):
                shows, shifts = (Var(False, boolean.vector(lanes)) for _ in range(2))
                for row in loop(distinct):
                    values = bias.at(row, column).load(lanes)
                    shows.value |= ~(values <= threshold)
                    shifts.value |= values != 0
                inside = first_lanes(count - column, lanes)
                biased.value |= cast(reduce_max(shifts.value & inside), i64) << column // lanes
                with when(reduce_max(shows.value & inside)):
                    first.value = math.minimum(first.value, column)
                    stop.value = math.minimum(column + lanes, count)
        with when(first.value < stop.value):
            yield Span(query, key, first.value, stop.value - first.value, bias, biased.value)

    def compute(self, tile: Tile, span: Span, keys: Matrix, queries: Matrix) -> Matrix:
        """Row n holds the scores of key `span.first + n`; -inf pads them to whole tiles."""
        problem, scores, lanes = self.problem, self.scores, tile.lanes
        tile.multiply(scores, keys.moved(span.first), queries, span.length, problem.features)
        if span.bias is not None:
            for row in loop(0, span.length, lanes):
                column = span.first + row
                with when(span.biased >> column // lanes & 1):
                    bias = span.bias.moved(0, column)
                    transpose_into(scores.moved(row), bias, tile.width, lanes, adds=True)
        with when(problem.causal):
            lead = span.key + span.first - span.query
            for row in loop(math.maximum(1 - lead, 0), span.length):
                values = zip(tile.offsets, tile.load(scores.at(row)), strict=True)
                hidden = [select(first_lanes(lead + row - o, lanes), -inf, v) for o, v in values]
                tile.store(scores.at(row), hidden)
        for row in loop(span.length, round_up(span.length, tile.rows)):
            tile.store(scores.at(row), [cast(-inf, tile.type.vector(lanes))] * tile.vectors)
        return scores


class Span(NamedTuple):
    """The `length` keys from `first` on, in the block at `key`, that the panel at `query` sees.

    Bit n of `biased` says whether the nth vector of the staged mask holds anything but zeros.
    """

    query: Value
    key: Value
    first: Value
    length: Value
    bias: Matrix | None
    biased: Value
