"""Layer normalisation and RMS normalisation over trailing axes, and their gradients."""

from __future__ import annotations

from math import prod

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import (
    DType,
    compute_dtype,
    contiguous,
    flat_arg,
    row_sum,
    rows_per_task,
)
from opweave.native import (
    Pointer,
    Value,
    Var,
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
    scratch,
    value_type,
    vectors,
)

_MOST_PARTIAL_SUMS = 32
_LEAST_ROWS_PER_SUM = 32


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
    out = flat_arg("out", dtype, rows * length, writable=True)
    means = flat_arg("means", moments, rows, writable=True)
    scales = flat_arg("scales", moments, rows, writable=True)
    x = flat_arg("x", dtype, rows * length)
    weight = None if weight_dtype is None else flat_arg("weight", weight_dtype, length)
    bias = None if bias_dtype is None else flat_arg("bias", bias_dtype, length)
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
    dtype: DType, weight_dtype: DType | None, moments: DType, totals: DType, centred: bool
) -> None:
    """`run(rows, length, out, of_weight, of_bias, grad, x, means, scales, [weight])`.

    A fixed number of parts each sum some rows' share of `of_weight` and `of_bias`, so the result
    does not depend on the number of threads.
    """
    type = value_type(dtype)
    rows, length = _sizes()
    out = flat_arg("out", dtype, rows * length, writable=True)
    results = [flat_arg(name, totals, length, writable=True) for name in ("of_weight", "of_bias")]
    grad, x = (flat_arg(name, dtype, rows * length) for name in ("grad", "x"))
    means, scales = (flat_arg(name, moments, rows) for name in ("means", "scales"))
    weight = None if weight_dtype is None else flat_arg("weight", weight_dtype, length)
    parts = math.minimum(rows // _LEAST_ROWS_PER_SUM + 1, _MOST_PARTIAL_SUMS)
    sums, lanes = scratch(type, parts * 2 * length), current_target().lanes(type)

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
        own = sums + part * 2 * length
        for index, mask in vectors(2 * length, lanes):
            (own + index).store(broadcast(cast(0, type), lanes), mask)
        for row in loop(rows * part // parts, rows * (part + 1) // parts):
            differentiate(row, own, own + length)
    for which, result in enumerate(results):
        for index, mask in vectors(length, lanes):
            total = Var(0, type.vector(lanes))
            for part in loop(parts):
                total.value += (sums + ((2 * part + which) * length + index)).load(lanes, mask)
            (result + index).store(total.value, mask)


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
    totals = compute_dtype(x.dtype)
    results = empty(x.shape, x.dtype), np.empty(trailing, totals), np.empty(trailing, totals)
    operands = (grad, x, scales if means is None else means, scales, weight)
    norm_backward_kernel(x.dtype, _dtype(weight), scales.dtype, totals, means is not None)(
        rows, length, *results, *(contiguous(array) for array in operands if array is not None)
    )
    return results


def _dtype(array: np.ndarray | None) -> DType | None:
    return None if array is None else array.dtype
