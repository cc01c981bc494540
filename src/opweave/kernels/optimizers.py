"""What optimizers do to each of many small arrays, in one pass and with little Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from opweave.kernels.elementwise import copy
from opweave.kernels.rows import DType, contiguous, elements_arg, flat_arg, row_sum
from opweave.native import (
    Pointer,
    Value,
    Var,
    cast,
    current_target,
    f64,
    fma,
    kernel,
    loop,
    math,
    parallel,
    parallel_ranges,
    scalar_arg,
    scratch,
    value_type,
    vectors,
)

_GRAIN = 16384
_SUMMED_AT_ONCE = 4096


class AdamSettings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float
    maximize: bool
    # Whether the decay shrinks the parameter, as in AdamW, instead of joining the gradient.
    decoupled: bool


class _Arrays:
    """Declares contiguous arrays of one size, all writable but "grad", and then some numbers."""

    def __init__(self, dtype: DType, names: Sequence[str], numbers: int) -> None:
        first, self.size = elements_arg(names[0], dtype, writable=True)
        self.starts = [
            first,
            *(flat_arg(n, dtype, self.size, writable=n != "grad") for n in names[1:]),
        ]
        self.numbers = [scalar_arg(f"coefficient{n}", value_type(dtype)) for n in range(numbers)]
        self.lanes = current_target().lanes(dtype)

    def vectors(self) -> Iterator[tuple[list[Pointer], list[Value], Value | None]]:
        """The places of a vector in each array, its values, and its mask."""
        for start, stop in parallel_ranges(self.size, _GRAIN):
            for index, mask in vectors(stop - start, self.lanes):
                places = [each + (start + index) for each in self.starts]
                yield places, [each.load(self.lanes, mask) for each in places], mask


@kernel
def adam_kernel(dtype: DType, amsgrad: bool, penalized: bool) -> None:
    """`run(param, grad, mean, square, [peak], *coefficients)`."""
    arrays = _Arrays(dtype, ("param", "grad", "mean", "square", "peak")[: 4 + amsgrad], 9)
    sign, penalty, shrink, gain1, beta2, gain2, root_bias2, eps, rate = arrays.numbers
    for at, (param, grad, mean, square, *peak), mask in arrays.vectors():
        grad = grad * sign + param * penalty if penalized else grad * sign
        mean = mean + (grad - mean) * gain1
        square = square * beta2 + gain2 * grad * grad
        at[2].store(mean, mask)
        at[3].store(square, mask)
        if amsgrad:
            square = math.maximum(peak[0], square)
            at[4].store(square, mask)
        change = rate * mean / (math.sqrt(square) / root_bias2 + eps)
        at[0].store(param * shrink - change, mask)


@kernel
def sgd_kernel(
    dtype: DType, has_velocity: bool, is_first: bool, nesterov: bool, penalized: bool
) -> None:
    """`run(param, grad, [velocity], sign, weight_decay, momentum, 1 - dampening, lr)`."""
    arrays = _Arrays(dtype, ("param", "grad", "velocity")[: 2 + has_velocity], 5)
    sign, penalty, momentum, gain, rate = arrays.numbers
    for at, (param, grad, *earlier), mask in arrays.vectors():
        grad = fma(param, penalty, grad * sign) if penalized else grad * sign
        if has_velocity:
            velocity = grad if is_first else fma(grad, gain, earlier[0] * momentum)
            at[2].store(velocity, mask)
            grad = fma(velocity, momentum, grad) if nesterov else velocity
        at[0].store(fma(grad, -rate, param), mask)


@kernel
def affine_kernel(dtype: DType) -> None:
    """`run(x, scale, shift)` replaces `x` with `x * scale + shift`."""
    arrays = _Arrays(dtype, ("x",), 2)
    for at, (x,), mask in arrays.vectors():
        at[0].store(fma(x, *arrays.numbers), mask)


@kernel
def norm_kernel(dtype: DType) -> Value:
    """`run(x)` gives the Euclidean norm."""
    (x, size), lanes = elements_arg("x", dtype), current_target().lanes(dtype)
    blocks = (size + _SUMMED_AT_ONCE - 1) // _SUMMED_AT_ONCE
    sums, total = scratch(f64, blocks), Var(0.0)
    for block in parallel(blocks, 2 * _GRAIN // _SUMMED_AT_ONCE):
        start = block * _SUMMED_AT_ONCE

        def square(index: Value, mask: Value | None, start: Value = start) -> Value:
            values = (x + (start + index)).load(lanes, mask)
            return values * values

        count = math.minimum(size - start, _SUMMED_AT_ONCE)
        sums[block] = cast(row_sum(count, value_type(dtype), square), f64)
    for block in loop(blocks):
        total.value += sums[block]
    norm: Value = math.sqrt(total.value)
    return norm


def update(
    run: Callable[..., None], arrays: Sequence[np.ndarray], numbers: Sequence[float]
) -> None:
    """Call a kernel on a parameter, its gradient and its state, which may have any strides."""
    for each in arrays:
        if not each.flags.c_contiguous:
            break
    else:
        return run(*arrays, *numbers)
    # Follow the parameter's order in memory, which its state shares.
    order = np.argsort(arrays[0].strides)[::-1]
    arrays = [each.transpose(order) for each in arrays]
    dense = [contiguous(each) for each in arrays]
    run(*dense, *numbers)
    for position, (array, updated) in enumerate(zip(arrays, dense, strict=True)):
        if updated is not array and position != 1:
            copy(array, updated)
    return None


def adam_coefficients(step: float, settings: AdamSettings) -> tuple[float, ...]:
    lr, beta1, beta2, decay, eps, maximize, decoupled = settings
    return (
        *(-1.0 if maximize else 1.0, decay, 1 - lr * decay if decoupled else 1.0),
        *(1 - beta1, beta2, 1 - beta2, sqrt(1 - beta2**step), eps, lr / (1 - beta1**step)),
    )
