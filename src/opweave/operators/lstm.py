"""The loop of an LSTM over time as one operator, so that its weights are packed only once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels.lstm import sweep
from opweave.operators.declare import Expose, Spec, primitive
from opweave.operators.softmax import check_floating, check_matches

FUSED_DTYPES = (dtypes.float32, dtypes.float64)


def _activated(gates: Tensor) -> tuple[Tensor, ...]:
    admit, keep, _, emit = gates.sigmoid().chunk(4, -1)
    size = admit._shape[-1]
    return admit, keep, gates.narrow(-1, 2 * size, size).tanh(), emit


def step(inputs: Tensor, hidden: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    """The next hidden and cell state, from the projections of the input and the hidden state."""
    admit, keep, fresh, emit = _activated(inputs + hidden)
    cell = (keep * state[1]).addcmul(admit, fresh)
    return emit * cell.tanh(), cell


@primitive(
    "_lstm_sweep(Tensor inputs, Tensor hidden, Tensor cell, Tensor weight) -> (Tensor, Tensor)",
    expose=Expose.NOWHERE,
    out=False,
)
def _lstm_sweep(inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> tuple[Spec, Spec]:
    """The hidden and cell states before the first step and after each. `inputs` are projected."""
    check_floating(dtype := inputs._dtype)
    steps, samples, size = inputs.size(0), inputs.size(1), hidden.size(1)
    check_matches("inputs", inputs, (steps, samples, 4 * size), dtype)
    check_matches("hidden", hidden, (samples, size), dtype)
    check_matches("cell", cell, (samples, size), dtype)
    check_matches("weight", weight, (4 * size, size), dtype)
    states = Spec((steps + 1, samples, size), dtype)
    return states, states


@_lstm_sweep.kernel
def _(out: Any, *arrays: Array) -> Any:
    return sweep(*arrays) if out[0].dtype in FUSED_DTYPES else NotImplemented


@_lstm_sweep.decomposition
def _(inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> Any:
    states: list[Sequence[Tensor]] = [(hidden, cell)]
    for each in inputs.unbind():
        states.append(step(each, aten.linear(states[-1][0], weight), states[-1]))
    return tuple(aten.stack(each) for each in zip(*states, strict=True))


@_lstm_sweep.derivative("inputs", "hidden", "cell", "weight")
def _(
    grads: Any, needs: Any, inputs: Tensor, weight: Tensor, result: Tensor, result1: Tensor
) -> Any:
    # Whatever does not depend on the gradient is worked out for all steps at once.
    before = result[:-1]
    admit, keep, fresh, emit = _activated(inputs + aten.linear(before, weight))
    squashed = result1[1:].tanh()
    slopes = [
        aten.sigmoid_backward(fresh, admit),
        aten.sigmoid_backward(result1[:-1], keep),
        aten.tanh_backward(admit, fresh),
        aten.sigmoid_backward(squashed, emit),
    ]
    terms = (
        aten.cat(slopes, 2),
        aten.tanh_backward(emit, squashed),
        keep,
        *(g[:-1] for g in grads),
    )
    of_hidden, of_cell, of_gates = grads[0][-1], grads[1][-1], []
    rows = list(zip(*(each.unbind() for each in terms), strict=True))
    for slope, into_cell, kept, given_hidden, given_cell in reversed(rows):
        of_cell = of_cell.addcmul(of_hidden, into_cell)
        of_gates.append(aten.cat([of_cell, of_cell, of_cell, of_hidden], 1) * slope)
        of_hidden = given_hidden.addmm(of_gates[-1], weight)
        of_cell = given_cell.addcmul(of_cell, kept)
    of_inputs = aten.stack(of_gates[::-1])
    of_weight = of_inputs.flatten(0, 1).t() @ before.flatten(0, 1) if needs[3] else None
    return of_inputs, of_hidden, of_cell, of_weight
