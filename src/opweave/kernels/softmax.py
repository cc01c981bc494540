"""Softmax and its logarithm along any axis, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf, prod
from operator import add
from typing import Literal, NamedTuple

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import (
    DType,
    Term,
    contiguous,
    exp_below,
    fold,
    larger,
    require_shape,
    rows_per_task,
)
from opweave.native import (
    Array,
    Type,
    Value,
    Var,
    array_arg,
    current_target,
    first_lanes,
    kernel,
    loop,
    math,
    parallel,
    select,
    value_type,
    vectors,
)

# "safe" is "plain", except that a slice of nothing but -inf gives zeros instead of NaN.
Form = Literal["plain", "log", "safe"]


class _Row(NamedTuple):
    """One slice along the innermost axis, taken a vector at a time."""

    start: Value
    length: Value
    type: Type

    def load(self, array: Array, index: Value, mask: Value | None) -> Value:
        return (array.data + self.start + index).load(current_target().lanes(self.type), mask)

    def store(self, array: Array, index: Value, mask: Value | None, values: Value) -> None:
        (array.data + self.start + index).store(values, mask)

    def steps(self) -> Iterator[tuple[Value, Value | None]]:
        return vectors(self.length, current_target().lanes(self.type))

    def reduce(self, term: Term, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
        return fold(self.length, self.type, term, combine, neutral)


class _Columns(NamedTuple):
    """Neighbouring slices along an outer axis, one in each lane."""

    start: Value
    length: Value
    type: Type
    stride: Value
    active: Value

    def load(self, array: Array, index: Value, mask: Value | None) -> Value:
        return (array.data + self.start + index * self.stride).load(self.active.lanes, mask)

    def store(self, array: Array, index: Value, mask: Value | None, values: Value) -> None:
        (array.data + self.start + index * self.stride).store(values, mask)

    def steps(self) -> Iterator[tuple[Value, Value | None]]:
        return ((index, self.active) for index in loop(self.length))

    def reduce(self, term: Term, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
        result = Var(neutral, self.type.vector(self.active.lanes))
        # Partial results keep the rounding error of a long sum small.
        for first in loop(0, self.length, 128):
            partial = Var(neutral, self.type.vector(self.active.lanes))
            for index in loop(first, math.minimum(first + 128, self.length)):
                partial.value = combine(term(index, self.active), partial.value)
            result.value = combine(partial.value, result.value)
        return result.value


def _slices(array: Array, innermost: bool) -> Iterator[_Row | _Columns]:
    """The slices along the middle axis of a contiguous array, shared among the threads."""
    outer, length, inner = array.shape
    type = value_type(array.data.dtype)
    if innermost:
        require_shape(array, outer, length, 1)
        for row in parallel(select(length > 0, outer, 0), rows_per_task(length)):
            yield _Row(row * length, length, type)
        return
    lanes = current_target().lanes(type)
    groups = select(length > 0, (inner + lanes - 1) // lanes, 0)
    for task in parallel(outer * groups, rows_per_task(length * lanes)):
        column = task % groups * lanes
        start = task // groups * length * inner + column
        yield _Columns(start, length, type, inner, first_lanes(inner - column, lanes))


@kernel
def softmax_kernel(dtype: DType, form: Form, innermost: bool) -> None:
    """`run(out, x)` normalises along the middle axis of three."""
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    x = array_arg("x", dtype, 3, contiguous=True)
    require_shape(out, *x.shape)
    # A 16-bit output would round the exponentials twice, so they are computed again instead.
    keeps_weights = form != "log" and dtype.itemsize >= 4

    def normalise(line: _Row | _Columns) -> None:
        peak = line.reduce(lambda index, mask: line.load(x, index, mask), larger, -inf)
        if form == "safe":
            peak = select(peak == -inf, 0, peak)

        def weight(index: Value, mask: Value | None) -> Value:
            values = exp_below(line.load(x, index, mask), peak)
            if keeps_weights:
                line.store(out, index, mask, values)
            return values

        total = line.reduce(weight, add, 0.0)
        factor = math.log(total) if form == "log" else select(total == 0, 0, 1 / total)
        for index, mask in line.steps():
            if form == "log":
                values = line.load(x, index, mask) - peak - factor
            else:
                values = (
                    line.load(out, index, mask) if keeps_weights else weight(index, mask)
                ) * factor
            line.store(out, index, mask, values)

    for line in _slices(x, innermost):
        normalise(line)


@kernel
def softmax_backward_kernel(dtype: DType, log: bool, innermost: bool) -> None:
    """`run(out, grad, result)` gives the gradient of the input from the forward result."""
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    grad = array_arg("grad", dtype, 3, contiguous=True)
    result = array_arg("result", dtype, 3, contiguous=True)
    require_shape(out, *result.shape)
    require_shape(grad, *result.shape)

    def differentiate(line: _Row | _Columns) -> None:
        def term(index: Value, mask: Value | None) -> Value:
            values = line.load(grad, index, mask)
            return values if log else values * line.load(result, index, mask)

        total = line.reduce(term, add, 0.0)
        for index, mask in line.steps():
            given, y = line.load(grad, index, mask), line.load(result, index, mask)
            line.store(
                out, index, mask, given - math.exp(y) * total if log else y * (given - total)
            )

    for line in _slices(result, innermost):
        differentiate(line)


def _around(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    return (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])) if shape else (1, 1, 1)


def softmax(x: np.ndarray, axis: int, form: Form = "plain") -> np.ndarray:
    """The softmax of `x` along a non-negative `axis`, in C order."""
    out, shape = empty(x.shape, x.dtype), _around(x.shape, axis)
    softmax_kernel(x.dtype, form, shape[2] == 1)(out.reshape(shape), contiguous(x).reshape(shape))
    return out


def softmax_backward(grad: np.ndarray, result: np.ndarray, axis: int, *, log: bool) -> np.ndarray:
    """The gradient of the input, given that of `result`."""
    out, shape = empty(result.shape, result.dtype), _around(result.shape, axis)
    softmax_backward_kernel(result.dtype, log, shape[2] == 1)(
        out.reshape(shape), contiguous(grad).reshape(shape), contiguous(result).reshape(shape)
    )
    return out
