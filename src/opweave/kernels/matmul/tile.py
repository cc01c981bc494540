"""The register tile: a few rows, read where they lie, times a packed panel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.matmul.packing import Matrix
from opweave.native import (
    Pointer,
    Value,
    Var,
    current_target,
    fma,
    loop,
    subroutine,
    value_type,
    when,
)
from opweave.native.math import minimum

LINE_BYTES = 64
ROWS = 6


def widest_tile() -> int:
    """Vectors across a tile. Each takes a register in every row, and one for the panel."""
    return (current_target().registers - 1) // (ROWS + 1)


def panel_width(dtype: np.dtype[Any]) -> int:
    return widest_tile() * current_target().lanes(dtype)


def line_length(dtype: np.dtype[Any]) -> int:
    return LINE_BYTES // dtype.itemsize


def accumulate(
    rows: Sequence[Pointer],
    panel: Pointer,
    depth: Value,
    vectors: int,
    sums: Sequence[Sequence[Var[Value]]],
    each_line: Callable[[Value], None] | None = None,
) -> None:
    """Add `rows[r][k] * panel[k, v]` to `sums[r][v]` for each `k` below `depth`.

    The panel's rows are `vectors` vectors long. `each_line(k)` runs once for each cache line's
    worth of `k`, which is the place to prefetch.
    """
    lanes, line = current_target().lanes(panel.dtype), line_length(panel.dtype)

    def step(k: Value) -> None:
        across = panel + k * (vectors * lanes)
        columns = [(across + vector * lanes).load(lanes) for vector in range(vectors)]
        for row, totals in zip(rows, sums, strict=True):
            element = row[k]
            for column, total in zip(columns, totals, strict=True):
                total.value = fma(element, column, total.value)

    # Arm keeps each row's element in a register of its own, so more steps at once would spill.
    unrolled = 4 if vectors == 1 else 1 if current_target().name == "neon" else 2
    whole = depth & -line
    for start in loop(0, whole, line):
        if each_line is not None:
            each_line(start)
        for k in loop(start, start + line, unrolled):
            for offset in range(unrolled):
                step(k + offset)
    for k in loop(whole, depth):
        step(k)


def mirrored(k: Value, depth: Value) -> Value:
    """Where to fetch the next strip while reading at `k`.

    Rows that are whole pages apart share a set of L1, which can't hold a line of both strips.
    """
    return depth - 1 - k


def zero_sums(dtype: np.dtype[Any], rows: int, vectors: int) -> list[list[Var[Value]]]:
    type = value_type(dtype).vector(current_target().lanes(dtype))
    return [[Var(0.0, type) for _ in range(vectors)] for _ in range(rows)]


class Lookahead(NamedTuple):
    """Memory that a tile fetches for later while it computes. Any addresses are safe.

    `rows` is the next strip. Each line of depth also fetches the next `pace` rows of `panel`,
    which has a column for each cache line across the tile.
    """

    rows: Matrix
    panel: Matrix
    pace: Value


@subroutine
def _multiply(
    vectors: int,
    out: Matrix,
    addend: Matrix,
    a: Matrix,
    rows: Value,
    panel: Pointer,
    depth: Value,
    ahead: Lookahead,
) -> None:
    lanes, line = current_target().lanes(panel.dtype), line_length(panel.dtype)

    def prefetch(k: Value) -> None:
        for row in range(ROWS):
            (ahead.rows.at(row) + mirrored(k, depth)).prefetch(2)
        for _ in loop(ahead.pace):
            for part in range(vectors * lanes // line):
                (wanted.value + part * ahead.panel.column_stride).prefetch(2)
            wanted.value += ahead.panel.row_stride

    for below in loop(ROWS, 2 * ROWS):
        for column in range(0, vectors * lanes, line):
            (out.at(below) + column).prefetch(2, write=True)
    wanted = Var(ahead.panel.data)
    sums = zero_sums(panel.dtype, ROWS, vectors)
    strip = [a.at(minimum(rows - 1, row)) for row in range(ROWS)]
    accumulate(strip, panel, depth, vectors, sums, prefetch)
    for row, totals in enumerate(sums):
        written, added = out.at(row), addend.at(row)
        for vector, total in enumerate(totals):
            (written + vector * lanes).store(total.value + (added + vector * lanes).load(lanes))


def multiply_tile(
    out: Matrix,
    addend: Matrix,
    a: Matrix,
    rows: Value,
    panel: Pointer,
    columns: Value,
    depth: Value,
    ahead: Lookahead,
) -> None:
    """`out = addend + a @ panel`, for up to `ROWS` rows and a panel from `pack_panel`.

    All rows are contiguous. `out` and `addend`, which may be the same, have room for `ROWS` rows
    of whole vectors, however few `rows` and `columns` are.
    """
    lanes = current_target().lanes(panel.dtype)
    needed = (columns + (lanes - 1)) // lanes
    for vectors in range(1, widest_tile() + 1):
        with when(needed == vectors):
            _multiply(vectors, out, addend, a, rows, panel, depth, ahead)
