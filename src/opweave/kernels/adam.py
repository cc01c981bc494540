"""A step of Adam in one pass over a parameter, its gradient and its moments."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from opweave.kernels.elementwise import copy
from opweave.kernels.rows import DType, contiguous, require_shape
from opweave.native import (
    array_arg,
    current_target,
    kernel,
    math,
    parallel_ranges,
    scalar_arg,
    value_type,
    vectors,
)

_GRAIN = 16384


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float
    maximize: bool
    # Whether the decay shrinks the parameter, as in AdamW, instead of joining the gradient.
    decoupled: bool


@kernel
def adam_kernel(dtype: DType, amsgrad: bool, penalized: bool) -> None:
    """`run(param, grad, mean, square, [peak], *coefficients)` on flat arrays."""
    names = ("param", "grad", "mean", "square", "peak")[: 4 + amsgrad]
    arrays = [array_arg(each, dtype, 1, writable=each != "grad", contiguous=True) for each in names]
    sign, penalty, shrink, gain1, beta2, gain2, root_bias2, eps, rate = (
        scalar_arg(f"coefficient{index}", value_type(dtype)) for index in range(9)
    )
    for array in arrays[1:]:
        require_shape(array, *arrays[0].shape)
    lanes = current_target().lanes(dtype)
    for start, stop in parallel_ranges(arrays[0].shape[0], _GRAIN):
        for index, mask in vectors(stop - start, lanes):
            at = [array.data + (start + index) for array in arrays]
            param, grad, mean, square = (each.load(lanes, mask) for each in at[:4])
            grad = grad * sign + param * penalty if penalized else grad * sign
            mean = mean + (grad - mean) * gain1
            square = square * beta2 + gain2 * grad * grad
            at[2].store(mean, mask)
            at[3].store(square, mask)
            if amsgrad:
                square = math.maximum(at[4].load(lanes, mask), square)
                at[4].store(square, mask)
            change = rate * mean / (math.sqrt(square) / root_bias2 + eps)
            at[0].store(param * shrink - change, mask)


def adam_step(arrays: Sequence[np.ndarray], step: float, settings: Settings) -> None:
    """Update `param, grad, mean, square, [peak]`, which share a shape and a dtype, in place."""
    lr, beta1, beta2, decay, eps, maximize, decoupled = settings
    if not arrays[0].flags.c_contiguous:
        # Follow the parameter's order in memory, which its moments share.
        order = np.argsort(arrays[0].strides)[::-1]
        arrays = [each.transpose(order) for each in arrays]
    dense = [contiguous(each) for each in arrays]
    adam_kernel(arrays[0].dtype, len(arrays) == 5, bool(decay) and not decoupled)(
        *[each.reshape(-1) for each in dense],
        *(-1.0 if maximize else 1.0, decay, 1 - lr * decay if decoupled else 1.0),
        *(1 - beta1, beta2, 1 - beta2, sqrt(1 - beta2**step), eps, lr / (1 - beta1**step)),
    )
    for position, (array, updated) in enumerate(zip(arrays, dense, strict=True)):
        if updated is not array and position != 1:
            copy(array, updated)
