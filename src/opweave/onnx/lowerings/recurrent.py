"""Recurrent layers, by ONNX's operators or, where those fall short, by a loop over time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.pytree import tree_map
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.lowerings.creation import dropout
from opweave.onnx.registry import lowering
from opweave.onnx.values import Value

# ONNX's operator, the order in which it wants the gates, and its attributes.
_CELLS: dict[str, tuple[str, Sequence[int], dict[str, int]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {}),
    "rnn_relu": ("RNN", (0,), {}),
}


class _Layer(NamedTuple):
    """The weights have a first dimension for the directions, and gates in ONNX's order."""

    cell: str
    directions: int
    size: int
    input: Value
    hidden: Value
    biases: Value | None
    projection: Value | None


def _layer(
    cell: str, graph: Builder, params: Sequence[Value], directions: int, has_biases: bool
) -> _Layer:
    gates, each = _CELLS[cell][1], len(params) // directions
    size, basic = int(params[0].shape[0]) // len(gates), 4 if has_biases else 2
    order = np.concatenate([np.arange(size) + gate * size for gate in gates])

    def stacked(kind: int) -> Any:
        own = (graph.gather(w, order, 0) if kind < basic else w for w in params[kind::each])
        return graph.concat([graph.unsqueeze(w, 0) for w in own], 0)

    biases = graph.concat([stacked(2), stacked(3)], 1) if has_biases else None
    projection = stacked(basic) if each > basic else None
    return _Layer(cell, directions, size, stacked(0), stacked(1), biases, projection)


def _step(graph: Builder, layer: _Layer, x: Value, state: Sequence[Value]) -> list[Value]:
    """Values are (direction, feature, sample), so that the weights serve as they are stored."""

    def part(value: Value, index: int, size: int = layer.size) -> Any:
        return graph.slice(value, 1, index * size, (index + 1) * size)

    def gate(index: int) -> Any:
        return graph.op("Sigmoid", part(total, index))

    inputs, hidden = graph.op("MatMul", layer.input, x), graph.op("MatMul", layer.hidden, state[0])
    if layer.biases is not None:
        biases, rows = graph.unsqueeze(layer.biases, 2), layer.size * len(_CELLS[layer.cell][1])
        inputs, hidden = inputs + part(biases, 0, rows), hidden + part(biases, 1, rows)
    total = inputs + hidden
    if layer.cell == "gru":
        fresh = math.tanh(part(inputs, 2) + gate(1) * part(hidden, 2))
        return [fresh + gate(0) * (state[0] - fresh)]
    if layer.cell != "lstm":
        return [graph.op("Relu" if layer.cell == "rnn_relu" else "Tanh", total)]
    memory = gate(2) * state[1] + gate(0) * math.tanh(part(total, 3))
    out = gate(1) * math.tanh(memory)
    return [out if layer.projection is None else graph.op("MatMul", layer.projection, out), memory]


def _by_loop(
    graph: Builder, layer: _Layer, x: Value, steps: Any, lengths: Value | None, *start: Value
) -> list[Value]:
    def advance(index: Value, *state: Value) -> list[Value]:
        both = index, index.like(steps) - 1 - index
        times = graph.concat([graph.unsqueeze(each, 0) for each in both[: layer.directions]], 0)
        new = _step(graph, layer, graph.transpose(graph.gather(x, times, 0), (0, 2, 1)), state)
        if lengths is not None:
            is_live = graph.unsqueeze(times, 1, 2) < lengths
            new = [math.where(is_live, *pair) for pair in zip(new, state, strict=True)]
        return [*new, new[0]]

    *final, out = graph.repeat(steps, advance, *(graph.transpose(s, (0, 2, 1)) for s in start))
    if layer.directions == 2:
        backward = graph.slice(graph.slice(out, 1, 1, 2), 0, -1, -(2**62), -1)
        out = graph.concat([graph.slice(out, 1, 0, 1), backward], 1)
    return [graph.transpose(out, (0, 1, 3, 2)), *(graph.transpose(s, (0, 2, 1)) for s in final)]


def _sweep(
    graph: Builder, layer: _Layer, x: Value, steps: Any, lengths: Value | None, *start: Value
) -> Sequence[Value]:
    """The outputs as (time, direction, sample, feature), and the last states."""
    loop = partial(_by_loop, graph, layer, x, steps, lengths, *start)
    if layer.projection is not None or x.dtype is dtypes.float64:
        return loop()
    op_type, _, attributes = _CELLS[layer.cell]
    relu = {"activations": ["Relu"] * layer.directions} if layer.cell == "rnn_relu" else {}
    results = graph.op(
        op_type,
        *(x, layer.input, layer.hidden, layer.biases),
        *(None if lengths is None else lengths.to(dtypes.int32), *start),
        dtype=[x.dtype] * (1 + len(start)),
        hidden_size=layer.size,
        direction="bidirectional" if layer.directions == 2 else "forward",
        **attributes,
        **relu,
    )
    # Runtimes clip the inputs of gates, which turns NaN into a number.
    return graph.branch(graph.has_finite("ReduceSum", x, *start), lambda: results, loop)


def _stack(
    cell: str, graph: Builder, x: Value, steps: Any, lengths: Value | None, hx: Any, *options: Any
) -> list[Value]:
    params, has_biases, layers, chance, train, bidirectional = options
    states, directions, finals = hx if cell == "lstm" else [hx], 1 + bidirectional, []
    each, width = len(params) // layers, directions * states[0].shape[2]
    for index in range(layers):
        if index and train and chance:
            x = dropout(graph, x, chance) if chance < 1 else x * 0
        own = params[index * each : (index + 1) * each]
        span = index * directions, (index + 1) * directions
        start = [state if layers == 1 else graph.slice(state, 0, *span) for state in states]
        layer = _layer(cell, graph, own, directions, has_biases)
        x, *final = _sweep(graph, layer, x, steps, lengths, *start)
        x = graph.op("Reshape", graph.transpose(x, (0, 2, 1, 3)), graph.ints((0, 0, width)))
        finals.append(final)
    return [x, *(graph.concat(column, 0) for column in zip(*finals, strict=True))]


def _dense(cell: str, graph: Builder, x: Value, hx: Any, *options: Any) -> Any:
    order = (1, 0, 2) if options[-1] else (0, 1, 2)
    steps, samples = (x.shape[each] for each in order[:2])
    if not known(steps > 0):
        x = graph.checked(x, graph.tensor(steps > 0, dtypes.bool), "a sequence needs a step")

    def filled(value: Value) -> Any:
        """With a sample, since an empty batch aborts the runtime."""
        if known(samples > 0):
            return value
        result = graph.op("Pad", value, graph.ints([0, 0, 0, 0, sym_max(1 - samples, 0), 0]))
        result.shape = value.shape and (value.shape[0], sym_max(samples, 1), value.shape[2])
        return result

    x, hx = filled(graph.transpose(x, order)), tree_map(filled, hx)
    results = _stack(cell, graph, x, steps, None, hx, *options[:-1])
    out, *finals = (y if known(samples > 0) else graph.slice(y, 1, 0, samples) for y in results)
    return graph.transpose(out, order), *finals


def _packed(cell: str, graph: Builder, data: Value, batch_sizes: Value, *options: Any) -> Any:
    """The rows are padded with copies of others, which the lengths keep from being used."""
    steps, samples = batch_sizes.shape[0], graph.result[1]._shape[1]
    is_present = graph.arange(samples) < graph.unsqueeze(batch_sizes, 1)
    counts = is_present.to(dtypes.int64)
    rows = graph.op("CumSum", graph.reshape(counts, (-1,)), graph.constant(0)) - 1
    padded = graph.gather(data, graph.reshape(rows, (steps, samples)), 0)
    lengths = graph.reduce("ReduceSum", counts, [0], False)
    out, *finals = _stack(cell, graph, padded, steps, lengths, *options)
    out = graph.reshape(out, (-1, graph.result[0]._shape[1]))
    return graph.op("Compress", out, graph.reshape(is_present, (-1,)), axis=0), *finals


def _one_step(cell: str, x: Tensor, samples: int, hx: Any, *options: Any) -> tuple[int, Any]:
    """The width of the outputs, and the fake states. Running all steps would fix the length."""
    step = x.new_empty((1, samples, x._shape[-1]))
    output, *states = getattr(aten, cell).input(step, hx, *options, False)
    return output._shape[2], [x.new_empty(each._shape) for each in states]


def _dense_results(cell: str, x: Tensor, *options: Any) -> Any:
    length, samples = x._shape[1::-1] if options[-1] else x._shape[:2]
    width, states = _one_step(cell, x, samples, *options[:-1])
    output = x.new_empty((length, samples, width))
    return output.transpose(0, 1) if options[-1] else output, *states


def _packed_results(cell: str, data: Tensor, _: Tensor, hx: Any, *options: Any) -> Any:
    samples = (hx[0] if cell == "lstm" else hx).size(1)
    width, states = _one_step(cell, data, samples, hx, *options)
    return data.new_empty((data._shape[0], width)), *states


for _cell in _CELLS:
    lowering(
        f"{_cell}.input", when=lambda x, *_: x.ndim == 3, results=partial(_dense_results, _cell)
    )(partial(_dense, _cell))
    lowering(
        f"{_cell}.data", when=lambda x, *_: x.ndim == 2, results=partial(_packed_results, _cell)
    )(partial(_packed, _cell))
