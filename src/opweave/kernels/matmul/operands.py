"""The arguments that every product kernel takes: `(out, a, b, bias, transposed)`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.matmul.packing import Matrix
from opweave.native import (
    Array,
    Value,
    Var,
    array_arg,
    i64,
    loop,
    release_gil,
    require,
    scalar_arg,
    select,
    when,
)

_LONG_WORK = 1 << 22  # multiplications that are worth releasing the GIL for, even on one thread


def _extent(array: Array, from_end: Value | int) -> tuple[Value, Value]:
    """The size and stride of an axis counted from the end, as broadcasting sees them."""
    size, stride, axis = Var(1), Var(0), array.ndim - from_end
    with when(axis >= 0), when(array.size(axis) != 1):
        size.value, stride.value = array.size(axis), array.stride(axis)
    return size.value, stride.value


class Operands(NamedTuple):
    """The matrices of one product in a batch."""

    out: Matrix
    a: Matrix
    b: Matrix
    bias: Matrix


class Products(NamedTuple):
    """A batch of `out = a @ b + bias`, with `a` of `rows` by `depth`."""

    batch: Value
    rows: Value
    columns: Value
    depth: Value
    first: Operands
    arrays: tuple[Array, ...]
    is_transposed: Value

    @property
    def work(self) -> Value:
        return self.batch * self.rows * self.columns * self.depth

    def operands(self, number: Value) -> Operands:
        offsets, rest = [Var(0) for _ in self.arrays], Var(number)
        for from_end in loop(3, self.arrays[0].ndim + 1):
            size, _ = _extent(self.arrays[0], from_end)
            position, rest.value = rest.value % size, rest.value // size
            for offset, array in zip(offsets, self.arrays, strict=True):
                offset.value += position * _extent(array, from_end)[1]
        out, a, b, bias = (offset.value for offset in offsets)
        moves = (out, select(self.is_transposed, b, a), select(self.is_transposed, a, b), bias)
        return Operands._make(
            matrix._replace(data=matrix.data + move)
            for matrix, move in zip(self.first, moves, strict=True)
        )


def _either(condition: Value, if_true: Matrix, if_false: Matrix) -> Matrix:
    data = Var(if_false.data)
    with when(condition):
        data.value = if_true.data
    row_stride = select(condition, if_true.row_stride, if_false.row_stride)
    column_stride = select(condition, if_true.column_stride, if_false.column_stride)
    return Matrix(data.value, row_stride, column_stride)


def _matrix(array: Array) -> Matrix:
    return Matrix(array.data, _extent(array, 2)[1], _extent(array, 1)[1])


def declare_products(dtype: np.dtype[Any]) -> Products:
    """Declare and check the arguments. With `transposed`, the roles are `out.T = b.T @ a.T`."""
    out = array_arg("out", dtype, writable=True)
    a, b, bias = (array_arg(name, dtype) for name in ("a", "b", "bias"))
    flip = scalar_arg("transposed", i64) != 0
    arrays = (out, a, b, bias)
    mismatch = "the shapes do not form a matrix product"
    require((out.ndim >= a.ndim) & (out.ndim >= b.ndim) & (out.ndim >= bias.ndim), mismatch)
    require((a.ndim >= 2) & (b.ndim >= 2), mismatch)
    (rows, columns), (height, depth), (inner, width) = (
        (array.size(array.ndim - 2), array.size(array.ndim - 1)) for array in (out, a, b)
    )
    require((rows == height) & (columns == width) & (depth == inner), mismatch)
    count = Var(1)
    for from_end in loop(1, out.ndim + 1):
        size = out.size(out.ndim - from_end)
        count.value *= select(from_end > 2, size, 1)
        for array in (a, b, bias):
            own, _ = _extent(array, from_end)
            is_checked = from_end > (0 if array is bias else 2)
            require(~is_checked | (own == size) | (own == 1), mismatch)
    require((count.value * rows * columns > 0) & (depth > 0), "the matrices must not be empty")
    given = Operands._make(map(_matrix, arrays))
    mirrored = (given.out, given.b, given.a, given.bias)
    first = Operands._make(
        _either(flip, other.transposed(), own) for own, other in zip(given, mirrored, strict=True)
    )
    sizes = select(flip, columns, rows), select(flip, rows, columns), depth
    products = Products(count.value, *sizes, first, arrays, flip)
    release_gil(products.work > _LONG_WORK)
    return products
