"""Pieces of kernel code for loops that reduce along a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from operator import add
from typing import Any, TypeAlias

import numpy as np

from opweave.kernels.elementwise import copy
from opweave.kernels.memory import empty
from opweave.native import (
    Array,
    Operand,
    Pointer,
    Type,
    Value,
    Var,
    array_arg,
    current_target,
    loop,
    math,
    reduce_lanes,
    require,
    select,
    vectors,
)

DType: TypeAlias = np.dtype[Any]
# The vector of a row that starts at an index. Lanes that are off in the mask must not be read.
Term: TypeAlias = Callable[[Value, Value | None], Value]

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_CHAINS = 4  # independent accumulators, to hide the latency of an addition
_GRAIN = 16384


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on a floating `dtype` is done."""
    return _FLOAT64 if dtype.itemsize == 8 else _FLOAT32


def contiguous(x: np.ndarray) -> np.ndarray:
    """`x`, or a copy of it, aligned and in C order."""
    flags = x.flags
    if flags.c_contiguous and flags.aligned:
        return x
    out = empty(x.shape, x.dtype)
    copy(out, x)
    return out


def rows_per_task(length: Value) -> Value:
    return _GRAIN // (length + 16) + 1


def require_shape(array: Array, *shape: Operand) -> None:
    for size, wanted in zip(array.shape, shape, strict=True):
        require(size == wanted, "the shapes of the arrays do not agree")


def elements_arg(name: str, dtype: DType, *, writable: bool = False) -> tuple[Pointer, Value]:
    """Declare a contiguous array of any shape. Gives its first element, and their number."""
    array = array_arg(name, dtype, writable=writable, contiguous=True)
    size = Var(1)
    for axis in loop(array.ndim):
        size.value *= array.size(axis)
    return array.data, size.value


def flat_arg(name: str, dtype: DType, count: Value, *, writable: bool = False) -> Pointer:
    """The same, for an array of `count` elements."""
    data, size = elements_arg(name, dtype, writable=writable)
    require(size == count, f"{name} has the wrong number of elements")
    return data


def larger(x: Value, y: Value) -> Value:
    """The maximum in one instruction: `y` if either is NaN."""
    return select(x > y, x, y)


def tree(values: Sequence[Value], combine: Callable[[Value, Value], Value] = add) -> Value:
    """Combine values in pairs, which keeps the chain of dependent operations short."""
    half = len(values) // 2
    return (
        combine(tree(values[:half], combine), tree(values[half:], combine)) if half else values[0]
    )


def fold(
    count: Value, type: Type, term: Term, combine: Callable[[Value, Value], Value], neutral: float
) -> Value:
    """Reduce the `count` elements that `term` gives to a scalar of `type`."""
    lanes = current_target().lanes(type)
    chains = [Var(neutral, type.vector(lanes)) for _ in range(_CHAINS)]
    unrolled = count & -(_CHAINS * lanes)
    for start in loop(0, unrolled, _CHAINS * lanes):
        for number, chain in enumerate(chains):
            chain.value = combine(term(start + number * lanes, None), chain.value)
    result = Var(tree([chain.value for chain in chains], combine))
    for start, mask in vectors(count - unrolled, lanes):
        values = term(unrolled + start, mask)
        result.value = combine(
            values if mask is None else select(mask, values, neutral), result.value
        )
    return reduce_lanes(result.value, combine)


def row_sum(count: Value, type: Type, term: Term) -> Value:
    return fold(count, type, term, add, 0.0)


def row_peak(count: Value, type: Type, term: Term) -> Value:
    """The largest element that is not NaN."""
    return fold(count, type, term, larger, -inf)


def exp_below(x: Value, peak: Value) -> Value:
    """exp(x - peak), where `peak` is at least `x`."""
    return math.exp_nonpositive(x - peak)
