"""The distance from each of some points to each of others, and its gradient.

Points are the rows of matrices, in float32 or float64, whose batch dimensions broadcast. No loop
stores a difference, so memory is that of the points and the distances.
"""

from __future__ import annotations

from math import inf, prod

import numpy as np

from opweave import native
from opweave.kernels.matmul import matmul
from opweave.kernels.memory import empty
from opweave.kernels.rows import DType, contiguous, fold, require_shape, row_sum
from opweave.native import (
    Value,
    array_arg,
    cast,
    check_interrupt,
    current_target,
    i64,
    kernel,
    loop,
    math,
    parallel,
    require,
    scalar_arg,
    select,
    value_type,
    vectors,
    when,
)

_GRAIN = 16384
_BLOCK = 8  # points that share one pass over the others
_PLAIN_ORDERS = (0, 1, 2, inf)
# A square from |a|² + |b|² - 2ab is off by a rounding of the first two terms. Below this share of
# them, it has lost too many digits.
_LEAST_TRUSTED = 1 / 32


def _power(size: Value, exponent: Value) -> Value:
    return math.exp(math.log(size) * exponent)


def _matrix(stack: native.Array, number: Value) -> Value:
    require((number >= 0) & (number < stack.shape[0]), "a matrix is out of range")
    return number


@kernel
def _distance_loop(dtype: DType, order: float | None, from_products: bool) -> None:
    """`order` is None where only `p` says it. With `from_products`, `out` starts as `x @ y.T`."""
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    x, y = (array_arg(name, dtype, 3, contiguous=True) for name in "xy")
    x_numbers, y_numbers = (array_arg(name, i64, 1) for name in ("x_numbers", "y_numbers"))
    x_squares, y_squares = (array_arg(name, dtype, 2) for name in ("x_squares", "y_squares"))
    real = value_type(dtype)
    p, lanes = scalar_arg("p", real), current_target().lanes(dtype)
    (batch, rows, others), width = out.shape, x.shape[2]
    for points, numbers, squares, count in (
        (x, x_numbers, x_squares, rows),
        (y, y_numbers, y_squares, others),
    ):
        require_shape(points, points.shape[0], count, width)
        require_shape(numbers, batch)
        if from_products:
            require_shape(squares, points.shape[0], count)

    def distance(a: native.Pointer, b: native.Pointer) -> Value:
        def term(column: Value, mask: Value | None) -> Value:
            gap = (a + column).load(lanes, mask) - (b + column).load(lanes, mask)
            if order is None:
                return _power(abs(gap), p)
            return cast(gap != 0, real) if order == 0 else gap * gap if order == 2 else abs(gap)

        if order == inf:
            return fold(width, real, term, math.maximum, 0.0)
        total = row_sum(width, real, term)
        return (
            math.pow(total, 1 / p) if order is None else math.sqrt(total) if order == 2 else total
        )

    blocks = (rows + _BLOCK - 1) // _BLOCK
    for task in parallel(batch * blocks, _GRAIN // (_BLOCK * others * width + 1) + 1):
        n, first = task // blocks, task % blocks * _BLOCK
        own, other = _matrix(x, x_numbers.at(n).load()), _matrix(y, y_numbers.at(n).load())
        check_interrupt()
        for j in loop(others):
            for i in loop(first, math.minimum(first + _BLOCK, rows)):
                to, a, b = out.at(n, i, j), x.at(own, i), y.at(other, j)
                if from_products:
                    lengths = x_squares.at(own, i).load() + y_squares.at(other, j).load()
                    square = lengths - 2 * to.load()
                    to.store(math.sqrt(square))
                    with when(~(square > lengths * _LEAST_TRUSTED)):  # also if either is not finite
                        to.store(distance(a, b))
                else:
                    to.store(distance(a, b))


@kernel
def _gradient_loop(dtype: DType, order: float | None) -> None:
    """Add to `out`. Each row of `uses` lists the examples that one matrix of `x` served."""
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    x, y = (array_arg(name, dtype, 3, contiguous=True) for name in "xy")
    grad, found = (array_arg(name, dtype, 3) for name in ("grad", "distances"))
    uses, y_numbers = array_arg("uses", i64, 2), array_arg("y_numbers", i64, 1)
    real = value_type(dtype)
    p, lanes = scalar_arg("p", real), current_target().lanes(dtype)
    (count, rows, width), others, (batch,) = x.shape, y.shape[1], y_numbers.shape
    require_shape(out, count, rows, width)
    require_shape(y, y.shape[0], others, width)
    require_shape(grad, batch, rows, others)
    require_shape(found, batch, rows, others)
    require_shape(uses, count, uses.shape[1])

    def slope(gap: Value, distance: Value) -> Value:
        if order == 2:
            return gap
        sign = cast(gap > 0, real) - cast(gap < 0, real)
        if order is None:
            return select(gap == 0, 0, sign * _power(abs(gap) / distance, p - 1))
        return sign if order == 1 else select(abs(gap) == distance, sign, 0)

    blocks, work = (rows + _BLOCK - 1) // _BLOCK, uses.shape[1] * _BLOCK * others * width
    for task in parallel(count * blocks, _GRAIN // (work + 1) + 1):
        own, first = task // blocks, task % blocks * _BLOCK
        for use in loop(uses.shape[1]):
            n = _matrix(grad, uses.at(own, use).load())
            other = _matrix(y, y_numbers.at(n).load())
            check_interrupt()
            for j in loop(others):
                for i in loop(first, math.minimum(first + _BLOCK, rows)):
                    weight, distance = grad.at(n, i, j).load(), found.at(n, i, j).load()
                    if order == 2:
                        weight = select(distance == 0, 0, weight / distance)
                    to, a, b = out.at(own, i), x.at(own, i), y.at(other, j)
                    for column, mask in vectors(width, lanes):
                        gap = (a + column).load(lanes, mask) - (b + column).load(lanes, mask)
                        total = (to + column).load(lanes, mask) + weight * slope(gap, distance)
                        (to + column).store(total, mask)


def _stacked(matrices: np.ndarray) -> np.ndarray:
    return matrices.reshape(prod(matrices.shape[:-2]), *matrices.shape[-2:])


def _numbers(matrices: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    """Which of the stacked `matrices` each example of the batch has."""
    own = matrices.shape[:-2]
    return np.broadcast_to(np.arange(prod(own)).reshape(own), batch).reshape(-1)


def _order(p: float) -> float | None:
    return p if p in _PLAIN_ORDERS else None


def distances(
    x: np.ndarray, y: np.ndarray, shape: tuple[int, ...], p: float, by_products: bool
) -> np.ndarray:
    """The distances, of `shape`. With `by_products`, a matrix product gives most Euclidean ones."""
    x, y = contiguous(x), contiguous(y)
    points = _stacked(x), _stacked(y)
    if by_products:
        out, squares = matmul(x, y.mT), [np.einsum("nij,nij->ni", each, each) for each in points]
    else:
        out, squares = empty(shape, x.dtype), [np.empty((0, 0), x.dtype)] * 2
    numbers = _numbers(x, shape[:-2]), _numbers(y, shape[:-2])
    _distance_loop(x.dtype, _order(p), by_products)(_stacked(out), *points, *numbers, *squares, p)
    return out


def gradient(
    grad: np.ndarray, x: np.ndarray, y: np.ndarray, p: float, found: np.ndarray
) -> np.ndarray:
    """The gradient of `x`, given that of the distances `found`."""
    out, batch = np.zeros(x.shape, x.dtype), grad.shape[:-2]
    if p and grad.size and x.size:
        uses = _numbers(x, batch).argsort(kind="stable").reshape(prod(x.shape[:-2]), -1)
        arrays = map(_stacked, (out, contiguous(x), contiguous(y), grad, found))
        _gradient_loop(x.dtype, _order(p))(*arrays, uses, _numbers(y, batch), p)
    return out
