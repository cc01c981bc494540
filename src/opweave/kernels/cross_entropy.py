"""Cross-entropy from logits, without storing the log-probabilities.

`rows` lists the rows of the logits that count, once each, and `classes` gives their targets.
"""

from __future__ import annotations

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import (
    DType,
    contiguous,
    exp_below,
    require_shape,
    row_peak,
    row_sum,
    rows_per_task,
)
from opweave.native import (
    Pointer,
    Value,
    array_arg,
    cast,
    current_target,
    kernel,
    math,
    parallel,
    require,
    value_type,
    vectors,
)


def _one_row(
    x: Pointer, out: Pointer | None, length: Value, target: Value, number: Pointer
) -> None:
    type, lanes = value_type(x.dtype), current_target().lanes(x.dtype)
    peak = row_peak(length, type, lambda index, mask: (x + index).load(lanes, mask))
    keeps_weights = x.dtype.itemsize >= 4  # 16 bits would round them twice

    def weight(index: Value, mask: Value | None) -> Value:
        values = exp_below((x + index).load(lanes, mask), peak)
        if out is not None and keeps_weights:
            (out + index).store(values, mask)
        return values

    total = row_sum(length, type, weight)
    if out is None:
        number.store(x[target] - peak - math.log(total))
        return
    slope = cast(number.load(), type)
    for index, mask in vectors(length, lanes):
        weights = (out + index).load(lanes, mask) if keeps_weights else weight(index, mask)
        (out + index).store(weights * (slope / total), mask)
    out[target] = (exp_below(x[target], peak) / total - 1) * slope


@kernel
def cross_entropy_kernel(dtype: DType, backward: bool) -> None:
    """`run(logits, rows, classes, numbers, [out])`.

    Forward, `numbers` receives the log-probability of each target. Backward, it holds the
    gradient of each loss, and the listed rows of `out` receive those of the logits.
    """
    logits = array_arg("logits", dtype, 2, contiguous=True)
    rows, classes = (array_arg(name, np.int64, 1) for name in ("rows", "classes"))
    numbers = array_arg("numbers", np.float64, 1, writable=not backward)
    require_shape(classes, *rows.shape)
    require_shape(numbers, *rows.shape)
    if backward:
        out = array_arg("out", dtype, 2, writable=True, contiguous=True)
        require_shape(out, *logits.shape)
    length = logits.shape[1]
    for sample in parallel(rows.shape[0], rows_per_task(length)):
        row, target = rows.at(sample).load(), classes.at(sample).load()
        is_inside = (row >= 0) & (row < logits.shape[0]) & (target >= 0) & (target < length)
        require(is_inside, "a row or class is out of bounds", IndexError)
        _one_row(
            logits.at(row), out.at(row) if backward else None, length, target, numbers.at(sample)
        )


def log_likelihoods(logits: np.ndarray, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`log_softmax(logits, 1)[rows, classes]`, in float64."""
    out = np.empty(len(rows))
    cross_entropy_kernel(logits.dtype, False)(contiguous(logits), rows, classes, out)
    return out


def logit_gradients(
    logits: np.ndarray, rows: np.ndarray, classes: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    """The gradient of `-(slopes * log_likelihoods(logits, rows, classes)).sum()`."""
    out = empty(logits.shape, logits.dtype)
    if len(rows) < len(logits):
        is_ignored = np.ones(len(logits), bool)
        is_ignored[rows] = False
        out[is_ignored] = 0
    cross_entropy_kernel(logits.dtype, True)(contiguous(logits), rows, classes, slopes, out)
    return out
