"""Products of a few rows, which take as long as reading `b` once from memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.kernels.matmul.operands import declare_products
from opweave.kernels.matmul.packing import Matrix, padded
from opweave.kernels.matmul.scheduling import ceil_divide, useful_threads, workers
from opweave.kernels.matmul.tile import line_length, zero_sums
from opweave.native import (
    Pointer,
    Value,
    Var,
    broadcast,
    current_target,
    first_lanes,
    fma,
    kernel,
    loop,
    parallel,
    reduce_sum,
    require,
    scratch,
    select,
    value_type,
    vectors,
    when,
)
from opweave.native.math import clamp, maximum, minimum

_SUMS_PER_THREAD = 1 << 16
_WORK_PER_THREAD = 1 << 15
# Parts of `b` that are read side by side. Each must be one long run of memory: interleaving
# neighbouring lines instead halves the bandwidth.
_STREAMS = 4
_STREAM_BYTES = 256 << 10
_MOST_SLICES = 16
_SHALLOWEST_SLICE = 96


def lookahead(dtype: np.dtype[Any]) -> tuple[int, int]:
    """How many elements ahead of a stream to prefetch, and into which cache.

    Far ahead was best on the AVX-512 processor that was measured. On Zen 3 that costs an eighth.
    """
    distance, level = (2048, 2) if current_target().name == "avx512" else (320, 1)
    return distance // dtype.itemsize, level


def _read(lines: list[Pointer], offset: Value, mask: Value | None) -> list[Value]:
    dtype = lines[0].dtype
    distance, level = lookahead(dtype)
    for line in lines:
        (line + offset + distance).prefetch(level)
    return [(line + offset).load(current_target().lanes(dtype), mask) for line in lines]


def _dots(rows: list[Pointer], lines: list[Pointer], depth: Value, ahead: Any) -> Any:
    """For each row and line, a vector whose lanes add up to their product."""
    dtype = rows[0].dtype
    lanes, sums = current_target().lanes(dtype), zero_sums(dtype, len(rows), len(lines))

    def add(k: Value, mask: Value | None) -> None:
        weights = [(line + k).load(lanes, mask) for line in lines]
        for row, totals in zip(rows, sums, strict=True):
            inputs = (row + k).load(lanes, mask)
            for weight, total in zip(weights, totals, strict=True):
                total.value = fma(inputs, weight, total.value)

    whole = depth & -line_length(dtype)
    for k in loop(0, whole, line_length(dtype)):
        for line in lines:
            (line + ahead(k)).prefetch(lookahead(dtype)[1])
        for offset in range(0, line_length(dtype), lanes):
            add(k + offset, None)
    for k in loop(whole, depth, lanes):
        add(k, first_lanes(depth - k, lanes))
    return sums


@kernel
def dot_product(dtype: np.dtype[Any], group: int) -> None:
    """For `a` and `b` that are both contiguous in depth. Takes `group` rows at a time."""
    products, target = declare_products(dtype), current_target()
    _, a, b, _ = products.first
    is_contiguous = (a.column_stride == 1) & (b.row_stride == 1)
    require(is_contiguous | (products.depth == 1), "the depth must be contiguous")
    streams, depth = min(_STREAMS, (target.registers - 1) // (group + 1)), products.depth
    # If each line is used twice, the next is fetched during both turns.
    is_twice = (products.rows > group) * 1 if group == 4 else 0
    threads = useful_threads(products.work, _WORK_PER_THREAD)
    longest = streams * (_STREAM_BYTES // dtype.itemsize // products.depth + 1)
    parts = padded(ceil_divide(products.columns, longest), ceil_divide(threads, products.batch))
    span = ceil_divide(products.columns, parts * streams)
    across = ceil_divide(products.columns, span * streams)
    for tasks in workers(products.batch * across, threads):
        for task in tasks:
            out, a, b, bias = products.operands(task // across)
            start = task % across * span * streams
            for first in loop(start, minimum(start + span, products.columns)):
                # Past the edge, the last row or column is computed again.
                columns = [minimum(first + n * span, products.columns - 1) for n in range(streams)]
                lines = [b.at(0, column) for column in columns]
                for top in loop(0, products.rows, group):
                    rows = [minimum(top + n, products.rows - 1) for n in range(group)]
                    lead = select(is_twice, depth + top * depth // 8, lookahead(dtype)[0])
                    starts = [a.at(row) for row in rows]
                    sums = _dots(starts, lines, depth, lambda k, lead=lead: lead + (k >> is_twice))
                    for row, totals in zip(rows, sums, strict=True):
                        for column, total in zip(columns, totals, strict=True):
                            result = reduce_sum(total.value) + bias.at(row, column).load()
                            out.at(row, column).store(result)


def _add_rows(
    sums: Matrix, a: Matrix, b: Matrix, rows: Value, columns: Value, group: int, depths: list[Value]
) -> None:
    """Add `a[:, depths] @ b[depths]` to `sums`, which is padded to groups and vectors."""
    lanes = current_target().lanes(b.data.dtype)
    lines = [b.at(k) for k in depths]
    for top in loop(0, rows, group):
        factors = [
            [a.at(minimum(top + n, rows - 1), k).load() for k in depths] for n in range(group)
        ]
        for column, mask in vectors(columns, lanes):
            weights = _read(lines, column, mask)
            for n, row in enumerate(factors):
                place = sums.at(top + n) + column
                total = place.load(lanes)
                for factor, weight in zip(row, weights, strict=True):
                    total = fma(factor, weight, total)
                place.store(total)


@kernel
def row_sum_product(dtype: np.dtype[Any], group: int) -> None:
    """For `b` with contiguous rows. Threads take slices of the depth, which are then added up."""
    products, target = declare_products(dtype), current_target()
    count, rows, columns, depth = products[:4]
    require((products.first.b.column_stride == 1) | (columns == 1), "b must have contiguous rows")
    compute, lanes = value_type(dtype).dtype, target.lanes(dtype)
    height, stride = padded(rows, group), padded(columns, lanes)
    widest = maximum(target.l2_bytes // 4 // compute.itemsize // height, lanes)
    width = padded(ceil_divide(columns, ceil_divide(columns, widest)), lanes)
    across = ceil_divide(columns, width)
    # The slices decide the rounding, so they must not depend on the number of threads.
    wanted = clamp(minimum(depth // _SHALLOWEST_SLICE, _MOST_SLICES // (count * across)), 1)
    thickness = padded(ceil_divide(depth, wanted), _STREAMS)
    slices = ceil_divide(depth, thickness)
    partial = Matrix.of_rows(scratch(compute, count * slices * height * stride), stride)

    threads = useful_threads(products.work, _WORK_PER_THREAD)
    for tasks in workers(count * slices * across, threads):
        for task in tasks:
            layer, column = task // across, task % across * width
            _, a, b, _ = products.operands(layer // slices)
            sums, length = partial.starting_at(layer * height, column), columns - column
            length = minimum(length, width)
            for row in loop(height):
                for offset in loop(0, length, lanes):
                    (sums.at(row) + offset).store(broadcast(0.0, lanes))
            start = layer % slices * thickness
            stop = minimum(start + thickness, depth)
            span, b = (stop - start) // _STREAMS, b.starting_at(0, column)
            for k in loop(start, start + span):
                _add_rows(sums, a, b, rows, length, group, [k + n * span for n in range(_STREAMS)])
            for k in loop(start + span * _STREAMS, stop):
                _add_rows(sums, a, b, rows, length, group, [k])

    for line in parallel(count * rows, _SUMS_PER_THREAD // (slices * stride)):
        number, row = line // rows, line % rows
        out, _, _, bias = products.operands(number)
        first_slice = partial.at(number * slices * height + row)
        is_plain = (out.column_stride == 1) & ((bias.column_stride | 1) == 1)
        for column, mask in vectors(columns, lanes):
            total = Var((first_slice + column).load(lanes))
            for later in loop(1, slices):
                total.value += (first_slice + (later * height * stride + column)).load(lanes)
            with when(is_plain):
                added = Var(broadcast(bias.at(row).load(), lanes))
                with when(bias.column_stride == 1):
                    added.value = bias.at(row, column).load(lanes, mask)
                out.at(row, column).store(total.value + added.value, mask)
            (first_slice + column).store(total.value)
        with when(~is_plain):
            for column in loop(columns):
                out.at(row, column).store(first_slice[column] + bias.at(row, column).load())
