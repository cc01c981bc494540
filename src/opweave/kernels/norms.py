"""Layer normalisation and RMS normalisation over trailing axes, and their gradients."""

from __future__ import annotations

from math import prod

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import (
    DType,
    compute_dtype,
    contiguous,
    require_shape,
    row_sum,
    rows_per_task,
)
from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    cast,
    current_target,
    fma,
    i64,
    kernel,
    loop,
    math,
    parallel,
    require,
    scalar_arg,
    value_type,
    vectors,
)

_MOST_PARTIAL_SUMS = 32
_LEAST_ROWS_PER_SUM = 32


def _flat_arg(name: str, dtype: DType, count: Value, *, writable: bool = False) -> Pointer:
    """Declare a contiguous array of `count` elements, whatever its shape."""
    array = array_arg(name, dtype, writable=writable, contiguous=True)
    size = Var(1)
    for axis in loop(array.ndim):
        size.value *= array.size(axis)
    require(size.value == count, f"{name} has the wrong number of elements")
    return array.data


def normalise_row(
    out: Pointer,
    x: Pointer,
    length: Value,
    weight: Pointer | None,
    bias: Pointer | None,
    eps: Value,
    centred: bool,
) -> tuple[Value, Value]:
    """Kernel code for one row. It gives the mean, or 0 if not `centred`, and the scale."""
    type = value_type(x.dtype)
    lanes, count = current_target().lanes(type), cast(length, type)

    def load(index: Value, mask: Value | None) -> Value:
        return (x + index).load(lanes, mask)

    # A mean that dwarfs the spread must not swamp it. So the sum is taken relative to the first
    # element, and the variance has a pass of its own.
    mean = cast(0, type)
    if centred:
        first = x.load(1, length > 0)
        mean = first + row_sum(length, type, lambda index, mask: load(index, mask) - first) / count

    def square(index: Value, mask: Value | None) -> Value:
        deviation = load(index, mask) - mean
        return deviation * deviation

    scale = 1 / math.sqrt(row_sum(length, type, square) / count + eps)
    for index, mask in vectors(length, lanes):
        values = (load(index, mask) - mean) * scale
        if weight is not None:
            values *= cast((weight + index).load(lanes, mask), type)
        if bias is not None:
            values += cast((bias + index).load(lanes, mask), type)
        (out + index).store(values, mask)
    return mean, scale


@kernel
def norm_kernel(
    dtype: DType,
    weight_dtype: DType | None,
    bias_dtype: DType | None,
    moments: DType,
    centred: bool,
) -> None:
    """`run(rows, length, eps, out, means, scales, x, [weight], [bias])`."""
    rows, length = _sizes()
    eps = scalar_arg("eps", value_type(dtype))
    out = _flat_arg("out", dtype, rows * length, writable=True)
    means = _flat_arg("means", moments, rows, writable=True)
    scales = _flat_arg("scales", moments, rows, writable=True)
    x = _flat_arg("x", dtype, rows * length)
    weight = None if weight_dtype is None else _flat_arg("weight", weight_dtype, length)
    bias = None if bias_dtype is None else _flat_arg("bias", bias_dtype, length)
    for row in parallel(rows, rows_per_task(length)):
        start = row * length
        means[row], scales[row] = normalise_row(
            out + start, x + start, length, weight, bias, eps, centred
        )


def _sizes() -> tuple[Value, Value]:
    rows, length = scalar_arg("rows", i64), scalar_arg("length", i64)
    require((rows >= 0) & (length >= 0), "sizes must not be negative")
    return rows, length


@kernel
def norm_backward_kernel(
    dtype: DType, weight_dtype: DType | None, moments: DType, centred: bool
) -> None:
    """`run(rows, length, out, sums, grad, x, means, scales, [weight])`.

    The rows are split into `len(sums)` parts. `sums[part]` receives that part's share of the
    gradients of the weight and the bias, so the result does not depend on the number of threads.
    """
    type = value_type(dtype)
    rows, length = _sizes()
    out = _flat_arg("out", dtype, rows * length, writable=True)
    sums = array_arg("sums", compute_dtype(dtype), 3, writable=True, contiguous=True)
    grad, x = (_flat_arg(name, dtype, rows * length) for name in ("grad", "x"))
    means, scales = (_flat_arg(name, moments, rows) for name in ("means", "scales"))
    weight = None if weight_dtype is None else _flat_arg("weight", weight_dtype, length)
    parts, lanes = sums.shape[0], current_target().lanes(type)
    require_shape(sums, parts, 2, length)

    def differentiate(row: Value, weight_sum: Pointer, bias_sum: Pointer) -> None:
        start, scale = row * length, cast(scales[row], type)
        mean = cast(means[row] if centred else 0, type)

        def normalised(index: Value, mask: Value | None) -> Value:
            return ((x + start + index).load(lanes, mask) - mean) * scale

        def weighted(index: Value, mask: Value | None) -> Value:
            values = (grad + start + index).load(lanes, mask)
            if weight is None:
                return values
            return values * cast((weight + index).load(lanes, mask), type)

        count = cast(length, type)
        slope = row_sum(length, type, lambda i, m: weighted(i, m) * normalised(i, m)) / count
        offset = row_sum(length, type, weighted) / count if centred else 0
        for index, mask in vectors(length, lanes):
            given, unit = (grad + start + index).load(lanes, mask), normalised(index, mask)
            (out + start + index).store(
                (weighted(index, mask) - offset - unit * slope) * scale, mask
            )
            to_weight, to_bias = weight_sum + index, bias_sum + index
            to_weight.store(fma(given, unit, to_weight.load(lanes, mask)), mask)
            to_bias.store(given + to_bias.load(lanes, mask), mask)

    for part in parallel(parts, rows_per_task(rows // parts * length)):
        for index, mask in vectors(2 * length, lanes):
            (sums.at(part) + index).store(broadcast(cast(0, type), lanes), mask)
        for row in loop(rows * part // parts, rows * (part + 1) // parts):
            differentiate(row, sums.at(part, 0), sums.at(part, 1))


def normalise(
    x: np.ndarray,
    axes: int,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    eps: float,
    moments: DType,
    *,
    centred: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Layer norm over the last `axes` axes, or RMS norm if not `centred`.

    Returns the result, the mean and the reciprocal of the deviation. The last two have the
    dtype `moments` and keep the reduced axes.
    """
    shape = x.shape
    leading = shape[: len(shape) - axes]
    kept = leading + (1,) * axes
    out, means, scales = empty(shape, x.dtype), np.empty(kept, moments), np.empty(kept, moments)
    run = norm_kernel(x.dtype, _dtype(weight), _dtype(bias), moments, centred)
    operands = [contiguous(array) for array in (x, weight, bias) if array is not None]
    run(means.size, prod(shape[len(leading) :]), eps, out, means, scales, *operands)
    return out, means, scales


def normalise_backward(
    grad: np.ndarray,
    x: np.ndarray,
    axes: int,
    means: np.ndarray | None,
    scales: np.ndarray,
    weight: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of the input, weight and bias; the last two in the dtype of computation.

    `means` is None for RMS norm.
    """
    trailing = x.shape[x.ndim - axes :]
    rows, length = prod(x.shape[: x.ndim - axes]), prod(trailing)
    parts = min(rows // _LEAST_ROWS_PER_SUM + 1, _MOST_PARTIAL_SUMS)
    out, sums = empty(x.shape, x.dtype), empty((parts, 2, length), compute_dtype(x.dtype))
    operands = (grad, x, scales if means is None else means, scales, weight)
    norm_backward_kernel(x.dtype, _dtype(weight), scales.dtype, means is not None)(
        rows, length, out, sums, *(contiguous(array) for array in operands if array is not None)
    )
    with np.errstate(all="ignore"):
        return out, sums[:, 0].sum(0).reshape(trailing), sums[:, 1].sum(0).reshape(trailing)


def _dtype(array: np.ndarray | None) -> DType | None:
    return None if array is None else array.dtype
