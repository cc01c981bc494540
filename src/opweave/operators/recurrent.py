"""Recurrent cells, and stacks of them over dense or packed sequences.

The inputs of all time steps go through their weights in one product, so a step costs only the
product of the hidden state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import expect_true
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators import lstm, predicates
from opweave.operators.declare import composite

# Below this, packing the weights costs more than a fused loop saves.
_FEWEST_FUSED_STEPS = 4

State = Sequence[Tensor]
# From the projected input, the projected hidden state and the state, to the next state.
Step = Callable[[Tensor, Tensor, State], State]


def _gru_step(inputs: Tensor, hidden: Tensor, state: State) -> State:
    size = state[0]._shape[1]
    reset, keep, _ = (inputs + hidden).sigmoid().split(size, 1)
    fresh = inputs.narrow(1, 2 * size, size).addcmul(reset, hidden.narrow(1, 2 * size, size)).tanh()
    return (fresh.addcmul(keep, state[0] - fresh),)


class _Cell(NamedTuple):
    step: Step
    gates: int
    states: int = 1


_CELLS = {
    "rnn_tanh": _Cell(lambda inputs, hidden, state: ((inputs + hidden).tanh(),), 1),
    "rnn_relu": _Cell(lambda inputs, hidden, state: ((inputs + hidden).relu(),), 1),
    "gru": _Cell(_gru_step, 3),
    "lstm": _Cell(lstm.step, 4, 2),
}


class _Weights(NamedTuple):
    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _check(cell: _Cell, input: Tensor, samples: int, state: State, weights: _Weights) -> None:
    if len(state) != cell.states or any(each.ndim != 2 for each in (input, *state, *weights[:2])):
        raise RuntimeError(f"expected a batch of inputs, and {cell.states} batches of states")
    gates, width = weights.hidden._shape
    if weights.input._shape != (gates, input._shape[1]) or gates % cell.gates != 0:
        raise RuntimeError(
            f"an input of {input._shape[1]} features does not suit weights of size "
            f"{list(weights.input._shape)} and {list(weights.hidden._shape)}"
        )
    size = gates // cell.gates
    widths = (width if weights.projection is not None else size, size)
    for each, expected in zip(state, widths, strict=False):
        if each._shape != (samples, expected):
            raise RuntimeError(
                f"expected hidden size {[samples, expected]}, got {list(each._shape)}"
            )


def _advance(cell: _Cell, inputs: Tensor, state: State, weights: _Weights) -> State:
    hidden = aten.linear.default(state[0], weights.hidden, weights.hidden_bias)
    state = cell.step(inputs, hidden, state)
    if weights.projection is None:
        return state
    return aten.linear.default(state[0], weights.projection), *state[1:]


def _one_step(cell: _Cell, input: Tensor, hx: Any, *parameters: Any) -> Any:
    state, weights = hx if cell.states > 1 else [hx], _Weights(*parameters)
    _check(cell, input, input.size(0), state, weights)
    state = _advance(cell, aten.linear(input, weights.input, weights.input_bias), state, weights)
    return tuple(state) if cell.states > 1 else state[0]


def _fused_sweep(
    inputs: Tensor, steps: int, state: State, weights: _Weights, reverse: bool
) -> tuple[Tensor, State]:
    inputs = inputs.view(steps, state[0]._shape[0], inputs._shape[1])
    hidden, cells = aten._lstm_sweep(inputs.flip(0) if reverse else inputs, *state, weights.hidden)
    # A copy, because the backward pass needs the states even if the caller writes to the output.
    outputs = hidden[1:].flip(0) if reverse else hidden[1:].clone()
    return aten._unsafe_view(outputs, (steps * inputs._shape[1], hidden._shape[2])), (
        hidden[-1],
        cells[-1],
    )


def _sweep(
    cell: _Cell, data: Tensor, counts: list[int], state: State, weights: _Weights, reverse: bool
) -> tuple[Tensor, State]:
    """One layer in one direction. Step `t` has the first `counts[t]` sequences."""
    _check(cell, data, counts[0], state, weights)
    bias = weights.input_bias
    if cell.step is lstm.step and bias is not None:
        bias, weights = bias + weights.hidden_bias, weights._replace(hidden_bias=None)
    projected = aten.linear(data, weights.input, bias)
    if (
        cell.step is lstm.step
        and weights.projection is None
        and projected._dtype in lstm.FUSED_DTYPES
        and len(counts) >= _FEWEST_FUSED_STEPS
        and counts[-1] == counts[0]
    ):
        return _fused_sweep(projected, len(counts), state, weights, reverse)
    steps = projected.split_with_sizes(counts)
    outputs, order = [], slice(None, None, -1 if reverse else 1)
    for inputs, count in zip(steps[order], counts[order], strict=True):
        if count == counts[0]:
            state = _advance(cell, inputs, state, weights)
            outputs.append(state[0])
        else:
            # The other sequences are over, or have not begun.
            live = _advance(cell, inputs, [each[:count] for each in state], weights)
            state = [aten.cat([new, old[count:]]) for new, old in zip(live, state, strict=True)]
            outputs.append(live[0])
    return aten.cat(outputs[order]), state


def _stack(cell: _Cell, data: Tensor, counts: list[int], hx: Any, *options: Any) -> Any:
    params, has_biases, layers, dropout, train, bidirectional = options
    initial, directions = hx if cell.states > 1 else [hx], 1 + bidirectional
    sweeps, basic = layers * directions, 4 if has_biases else 2
    if not counts:
        raise RuntimeError("expected a sequence of at least one step")
    if layers < 1 or len(params) not in (sweeps * basic, sweeps * (basic + cell.states - 1)):
        raise RuntimeError(f"{len(params)} parameters do not make {layers} layers")
    if any(each.ndim != 3 or each._shape[0] != sweeps for each in initial):
        sizes = [list(each._shape) for each in initial]
        raise RuntimeError(f"expected hidden size [{sweeps}, batch, features], got {sizes}")
    finals, size = [], len(params) // sweeps
    for layer in range(layers):
        if layer and train and dropout:
            data = aten.dropout(data, dropout, True)
        outputs = []
        for reverse, index in enumerate(range(layer * directions, (layer + 1) * directions)):
            own = params[index * size : (index + 1) * size]
            weights = _Weights(*own[:basic])._replace(projection=own[-1] if size > basic else None)
            state = [each[index] for each in initial]
            output, final = _sweep(cell, data, counts, state, weights, bool(reverse))
            outputs.append(output)
            finals.append(final)
        data = aten.cat(outputs, 1) if bidirectional else outputs[0]
    return data, *(aten.stack(each) for each in zip(*finals, strict=True))


def _dense(cell: _Cell, input: Tensor, hx: Any, *options: Any) -> Any:
    if input.ndim != 3:
        raise RuntimeError(f"expected a 3D input, but got size {list(input._shape)}")
    batch_first = options[-1]
    input = input.transpose(0, 1) if batch_first else input
    length, samples, _ = input._shape
    data, *finals = _stack(cell, input.flatten(0, 1), [samples] * int(length), hx, *options[:-1])
    output = aten._unsafe_view(data, (length, samples, data._shape[1]))
    return output.transpose(0, 1) if batch_first else output, *finals


def _check_descending(name: str, counts: Tensor) -> None:
    """Lengths or batch sizes. Their values are not read, so that a trace can keep them free."""
    if counts.ndim != 1 or counts._dtype is not dtypes.int64 or known(counts.numel() == 0):
        raise RuntimeError(f"{name} must be a 1D int64 tensor with elements, not {counts.shape}")
    aten._assert_async(counts.amin() > 0, f"{name} must all be greater than 0")
    message = f"{name} must be sorted in decreasing order: see enforce_sorted"
    aten._assert_async((counts[1:] <= counts[:-1]).all(), message)


def _first_count(counts: Tensor) -> Any:
    """The longest of sorted lengths, or the number of sequences that batch sizes describe."""
    predicates._check((count := counts[0].item()) > 0, lambda: "a count must be greater than 0")
    return count


def _packed(cell: _Cell, data: Tensor, batch_sizes: Tensor, hx: Any, *options: Any) -> Any:
    _check_descending("batch_sizes", batch_sizes)
    return _stack(cell, data, batch_sizes.tolist(), hx, *options)


for _name, _cell in _CELLS.items():
    _state = "Tensor[] hx" if _cell.states > 1 else "Tensor hx"
    _options = (
        f"{_state}, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
        " bool bidirectional"
    )
    _returns = f"(Tensor{', Tensor' * _cell.states})"
    composite(
        f"{_name}.input(Tensor input, {_options}, bool batch_first) -> {_returns}", out=False
    )(partial(_dense, _cell))
    composite(
        f"{_name}.data(Tensor data, Tensor batch_sizes, {_options}) -> {_returns}", out=False
    )(partial(_packed, _cell))
    composite(
        f"{_name}_cell(Tensor input, {_state}, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None,"
        f" Tensor? b_hh=None) -> {'(Tensor, Tensor)' if _cell.states > 1 else 'Tensor'}",
        out=False,
    )(partial(_one_step, _cell))


def _presence(counts: Tensor, largest: int) -> Any:
    """A row for each count, which is true that many times."""
    return aten.arange(largest, device=counts.device) < counts.unsqueeze(1)


@composite(
    "_pack_padded_sequence(Tensor input, Tensor lengths, bool batch_first) -> (Tensor, Tensor)"
)
def _pack_padded_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    _check_descending("lengths", lengths)
    input, longest = input.transpose(0, 1) if batch_first else input, _first_count(lengths)
    if not (
        expect_true(input.size(1) == lengths.size(0)) and expect_true(input.size(0) >= longest)
    ):
        raise RuntimeError(
            f"{input.size(1)} sequences of {input.size(0)} steps can't have "
            f"{lengths.size(0)} lengths of up to {longest}"
        )
    present = _presence(lengths, longest).t()
    places = present.flatten().nonzero().squeeze(1).to(input.device)
    return input.flatten(0, 1).index_select(0, places), present.sum(1)


@composite(
    "_pad_packed_sequence(Tensor data, Tensor batch_sizes, bool batch_first, Scalar padding_value,"
    " int total_length) -> (Tensor, Tensor)",
    out=False,
)
def _pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, total_length: int
) -> Any:
    _check_descending("batch_sizes", batch_sizes)
    steps, samples, features = batch_sizes.size(0), _first_count(batch_sizes), data._shape[1:]
    present = _presence(batch_sizes, samples)
    places = present.flatten().nonzero().squeeze(1).to(data.device)
    if not expect_true(places.size(0) == data.size(0)) or (
        total_length > 0 and not expect_true(total_length >= steps)
    ):
        raise RuntimeError(
            f"batch_sizes of {steps} steps and {places.size(0)} rows do not suit "
            f"{data.size(0)} rows and {total_length=}"
        )
    length = total_length if total_length > 0 else steps
    rows = data.new_full((length * samples, *features), padding).index_copy(0, places, data)
    padded = aten._unsafe_view(rows, (length, samples, *features))
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)
