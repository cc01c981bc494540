"""Compiled loops that fold an axis of a float array into one partial result for each block.

Blocks have fixed lengths. So rounding errors grow with the logarithm of the axis's length once
the partial results are folded in turn, and do not depend on how threads share the blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce
from math import inf, prod
from operator import add
from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.memory import empty
from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    cast,
    current_target,
    i32,
    iota,
    kernel,
    loop,
    math,
    parallel,
    reduce_lanes,
    require,
    select,
    value_type,
    vectors,
    when,
)

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]
Dims = tuple[int, ...]

POSITION = np.dtype(np.int32)
NOWHERE = (1 << 31) - 1
_GRAIN = 32768
ROW_BLOCK = 4096
_CHAINS = 4  # accumulators that hide the latency of an addition
COLUMN_BLOCK = 128
_STREAMS = 8  # rows that are read side by side, few enough for the prefetcher to follow
_TILE = 512


class _Fold(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: float
    # What an element contributes, given the center of its row or column and its position.
    term: Callable[[Any, Any, Any], Any] = lambda x, center, position: x
    centered: bool = False
    gives_position: bool = False


_FOLDS = {
    "sum": _Fold(add, 0.0),
    "max": _Fold(math.maximum, -inf),
    "min": _Fold(math.minimum, inf),
    "squares": _Fold(add, 0.0, lambda x, center, position: x * x),
    "deviations": _Fold(add, 0.0, lambda x, center, position: (x - center) * (x - center), True),
    "find": _Fold(
        math.minimum,
        NOWHERE,
        lambda x, center, position: select((x == center) | (x != x), position, NOWHERE),
        centered=True,
        gives_position=True,
    ),
}


class _Operands:
    """Both kernels' arguments: `out[o, block, i]`, `x[o, n, i]` and perhaps `center[o, 1, i]`."""

    def __init__(self, name: str, element: DType, compute: DType, block: int) -> None:
        self.fold, self.compute = _FOLDS[name], compute
        self.lanes = current_target().lanes(compute)
        result = POSITION if self.fold.gives_position else compute
        self.type = value_type(result).vector(self.lanes)
        self.out = array_arg("out", result, 3, writable=True, contiguous=True)
        self.x = array_arg("x", element, 3)
        outer, length, inner = self.x.shape
        self.blocks = (length + block - 1) // block
        expected: list[tuple[Any, Value | int]] = [(self.out, self.blocks)]
        if self.fold.centered:
            self.center = array_arg("center", compute, 3, contiguous=True)
            expected.append((self.center, 1))
        for array, middle in expected:
            sizes = array.shape
            fits = (sizes[0] == outer) & (sizes[1] == middle) & (sizes[2] == inner)
            require(fits, "the shapes of a reduction's arrays do not agree")

    def accumulator(self) -> Var[Value]:
        return Var(self.fold.identity, self.type)

    def term(
        self, first: Pointer, step: Any, mask: Value | None, center: Any, position: Any
    ) -> Any:
        values = cast(first.load(self.lanes, mask, 0, step), self.compute)
        term = self.fold.term(values, center, position)
        return term if mask is None else select(mask, term, self.fold.identity)


@kernel
def fold_rows(name: str, element: DType, compute: DType, dense: bool) -> None:
    """For an innermost axis, which is folded with the lanes along it."""
    given = _Operands(name, element, compute, ROW_BLOCK)
    x, lanes, combine = given.x, given.lanes, given.fold.combine
    rows, length, inner = x.shape
    require(inner == 1, "rows must be the innermost axis")
    step = 1 if dense else x.strides[1]
    require(x.strides[1] == step, "the rows must be contiguous")
    for task in parallel(rows * given.blocks, _GRAIN // math.minimum(length + 16, ROW_BLOCK)):
        row, start = task // given.blocks, task % given.blocks * ROW_BLOCK
        stop = math.minimum(start + ROW_BLOCK, length)
        center = given.center.data[row] if given.fold.centered else None

        def take(
            into: Var[Value], at: Value, mask: Value | None, row: Value = row, center: Any = center
        ) -> None:
            term = given.term(x.at(row, at), step, mask, center, iota(lanes) + cast(at, i32))
            into.value = combine(into.value, term)

        chains = [given.accumulator() for _ in range(_CHAINS)]
        unrolled = stop - (stop - start) % (_CHAINS * lanes)
        for index in loop(start, unrolled, _CHAINS * lanes):
            for offset, chain in enumerate(chains):
                take(chain, index + offset * lanes, None)
        for index, mask in vectors(stop - unrolled, lanes):
            take(chains[0], unrolled + index, mask)
        given.out.data[task] = reduce_lanes(reduce(combine, [c.value for c in chains]), combine)


@kernel
def fold_columns(name: str, element: DType, compute: DType, dense: bool) -> None:
    """For any other axis, which is folded with the lanes across it."""
    given = _Operands(name, element, compute, COLUMN_BLOCK)
    x, lanes, combine = given.x, given.lanes, given.fold.combine
    outer, length, inner = x.shape
    step = 1 if dense else x.strides[2]
    require(x.strides[2] == step, "the innermost axis must be contiguous")
    tiles = (inner + _TILE - 1) // _TILE
    work = math.minimum(length, COLUMN_BLOCK) * math.minimum(inner + lanes, _TILE)
    for task in parallel(outer * given.blocks * tiles, _GRAIN // (work + 1) + 1):
        slab, left = task // tiles, task % tiles * _TILE
        plane, start = slab // given.blocks, slab % given.blocks * COLUMN_BLOCK
        stop = math.minimum(start + COLUMN_BLOCK, length)
        for top in loop(start, stop, _STREAMS):
            for index, mask in vectors(math.minimum(inner - left, _TILE), lanes):
                column, center, partial = left + index, None, given.accumulator()
                if given.fold.centered:
                    center = given.center.at(plane, 0, column).load(lanes, mask)
                for row in loop(top, math.minimum(top + _STREAMS, stop)):
                    term = given.term(x.at(plane, row, column), step, mask, center, cast(row, i32))
                    partial.value = combine(partial.value, term)
                place = given.out.data + (slab * inner + column)
                with when(top != start):
                    partial.value = combine(partial.value, place.load(lanes, mask))
                place.store(partial.value, mask)


class _Plan(NamedTuple):
    order: Dims  # the axes from outermost to innermost in memory
    restored: Dims  # the inverse of that order
    grouped: Dims  # sizes outside, along and inside the folded axes
    out: Dims
    center: Dims  # the shape of one center for each run of folded elements, in `order`
    result: Dims  # `out` with the axes apart again, in `order`


@lru_cache(256)
def _plan(shape: Dims, strides: Dims, dims: Dims) -> _Plan:
    """Choose the innermost of `dims`, with those that continue it in memory."""
    axes = range(len(shape))
    order = sorted(axes, key=lambda axis: (shape[axis] > 1, -abs(strides[axis] or inf)))
    sizes, steps = [shape[axis] for axis in order], [strides[axis] for axis in order]
    first = last = max(place for place in axes if order[place] in dims)
    while first and order[first - 1] in dims and steps[first - 1] == steps[first] * sizes[first]:
        first -= 1
    before, folded, after = sizes[:first], sizes[first : last + 1], sizes[last + 1 :]
    outer, length, inner = prod(before), prod(folded), prod(after)
    blocks = -(-length // (ROW_BLOCK if inner == 1 else COLUMN_BLOCK))
    ones = [1] * len(folded)
    return _Plan(
        tuple(order),
        tuple([order.index(axis) for axis in axes]),
        (outer, length, inner),
        (outer, blocks, inner),
        (*before, *ones, *after),
        (*before, blocks, *ones[1:], *after),
    )


def partial_results(name: str, x: Array, dims: Dims, compute: DType, center: Any = None) -> Array:
    """`x` with some of `dims`, of which one must be longer than 1, folded to fewer elements.

    `center` has the shape of `x` with all of `dims` as 1.
    """
    plan = _plan(x.shape, x.strides, dims)
    outer, _, inner = plan.grouped
    operands = [x.transpose(plan.order).reshape(plan.grouped)]
    if center is not None:
        centers = np.empty(plan.center, compute)
        centers[...] = center.transpose(plan.order)
        operands.append(centers.reshape(outer, 1, inner))
    out = empty(plan.out, POSITION if _FOLDS[name].gives_position else compute)
    loops, axis = (fold_rows, 1) if inner == 1 else (fold_columns, 2)
    loops(name, x.dtype, compute, operands[0].strides[axis] == x.itemsize)(out, *operands)
    return out.reshape(plan.result).transpose(plan.restored)
