"""One direction of one LSTM layer: the product of the state and the gates, fused, for all steps."""

from __future__ import annotations

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import DType, contiguous, require_shape
from opweave.native import (
    Value,
    Var,
    array_arg,
    current_target,
    first_lanes,
    fma,
    kernel,
    loop,
    math,
    parallel,
    value_type,
)

_GATES = 4
_PRODUCTS_PER_TASK = 1 << 16


def _sigmoid(x: Value) -> Value:
    result: Value = 1 / (1 + math.exp(-x))
    return result


@kernel
def lstm_kernel(dtype: DType, rows: int) -> None:
    """`run(hidden, cells, inputs, panels)`, for `rows` samples at a time.

    `hidden` and `cells` are `(steps + 1, samples, size)` and start with the initial state. A panel
    holds the weights of all four gates for one vector of hidden units.
    """
    hidden, cells = (array_arg(n, dtype, 3, writable=True, contiguous=True) for n in "hc")
    inputs = array_arg("inputs", dtype, 3, contiguous=True)
    panels = array_arg("panels", dtype, 4, contiguous=True)
    steps, samples, size = inputs.shape[0], *hidden.shape[1:]
    lanes = current_target().lanes(dtype)
    type, blocks = value_type(dtype).vector(lanes), (size + lanes - 1) // lanes
    require_shape(hidden, steps + 1, samples, size)
    require_shape(cells, *hidden.shape)
    require_shape(inputs, steps, samples, _GATES * size)
    require_shape(panels, blocks, size, _GATES, lanes)
    grain = _PRODUCTS_PER_TASK // (samples * size * _GATES * lanes + 1) + 1
    for step in loop(steps):
        for block in parallel(blocks, grain):
            unit = block * lanes
            mask = first_lanes(size - unit, lanes)
            for first in loop(0, samples, rows):
                # A short last group repeats its last sample.
                group = [math.minimum(first + row, samples - 1) for row in range(rows)]
                states = [hidden.at(step, sample) for sample in group]
                sums = [[Var(0.0, type) for _ in range(_GATES)] for _ in group]
                for depth in loop(size):
                    place = panels.data + (block * size + depth) * (_GATES * lanes)
                    weights = [(place + gate * lanes).load(lanes) for gate in range(_GATES)]
                    for state, totals in zip(states, sums, strict=True):
                        for weight, total in zip(weights, totals, strict=True):
                            total.value = fma(state[depth], weight, total.value)
                for sample, totals in zip(group, sums, strict=True):
                    given = inputs.at(step, sample, unit)
                    admit, keep, fresh, emit = (
                        total.value + (given + gate * size).load(lanes, mask)
                        for gate, total in enumerate(totals)
                    )
                    cell = cells.at(step, sample, unit).load(lanes, mask) * _sigmoid(keep)
                    cell = fma(_sigmoid(admit), math.tanh(fresh), cell)
                    cells.at(step + 1, sample, unit).store(cell, mask)
                    hidden.at(step + 1, sample, unit).store(_sigmoid(emit) * math.tanh(cell), mask)


def sweep(
    inputs: np.ndarray, hidden: np.ndarray, cell: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The hidden and the cell states, before the first step and after each."""
    (samples, size), dtype, target = hidden.shape, inputs.dtype, current_target()
    lanes = target.lanes(dtype)
    gates = weight.reshape(_GATES, size, size)
    if size % lanes:
        gates = np.pad(gates, ((0, 0), (0, -size % lanes), (0, 0)))
    blocks = gates.reshape(_GATES, -(-size // lanes), lanes, size)
    states = [empty((len(inputs) + 1, samples, size), dtype) for _ in range(2)]
    states[0][0], states[1][0] = hidden, cell
    rows = 1 if samples < 3 else target.registers // (2 * _GATES)
    lstm_kernel(dtype, rows)(*states, contiguous(inputs), contiguous(blocks.transpose(1, 3, 0, 2)))
    return states[0], states[1]
