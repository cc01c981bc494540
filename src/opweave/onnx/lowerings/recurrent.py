"""Recurrent layers. With projections, or in double precision, they are unrolled instead."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.onnx.builder import Builder
from opweave.onnx.lowerings.creation import dropout
from opweave.onnx.registry import lowering
from opweave.onnx.values import Value

# ONNX's operator, and the order in which it wants the gates.
_CELLS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


def _fits(
    x: Tensor, hx: Any, params: list[Tensor], has_biases: bool, layers: int, *rest: Any
) -> bool:
    count = layers * (1 + rest[2]) * (4 if has_biases else 2)
    return x.ndim == 3 and len(params) == count and x._dtype is not dtypes.float64


def _results(name: str, x: Tensor, hx: Any, params: list[Tensor], *options: Any) -> Any:
    """Found from one step, since running them all would fix the length."""
    states, batch_first = hx if name == "lstm" else [hx], options[-1]
    step = x.new_empty((x._shape[0], 1, x._shape[2]) if batch_first else (1, *x._shape[1:]))
    output = getattr(aten, name).input(step, hx, params, *options)[0]
    length, batch = x._shape[1::-1] if batch_first else x._shape[:2]
    output = x.new_empty((length, batch, output._shape[2]))
    return output.transpose(0, 1) if batch_first else output, *(
        x.new_empty(each._shape) for each in states
    )


def _lower(
    name: str, graph: Builder, x: Value, hx: Any, params: Sequence[Value], *options: Any
) -> Any:
    has_biases, layers, chance, train, bidirectional, batch_first = options
    (op_type, gates), directions = _CELLS[name], 1 + bidirectional
    states, size, each = (
        hx if name == "lstm" else [hx],
        int(params[1].shape[1]),
        4 if has_biases else 2,
    )
    order = np.concatenate([np.arange(size) + gate * size for gate in gates])
    attributes: dict[str, Any] = {
        "hidden_size": size,
        "direction": "bidirectional" if bidirectional else "forward",
    }
    if name == "gru":
        attributes["linear_before_reset"] = 1
    if name == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    x, finals = graph.transpose(x, (1, 0, 2)) if batch_first else x, []
    for layer in range(layers):
        if layer and train and chance:
            x = dropout(graph, x, chance) if chance < 1 else x * 0
        first, last = layer * directions, (layer + 1) * directions
        own = [
            graph.unsqueeze(graph.gather(w, order, 0), 0)
            for w in params[first * each : last * each]
        ]
        weights = [graph.concat(own[kind::each], 0) for kind in range(each)]
        bias = graph.concat(weights[2:], 1) if has_biases else None
        starts = [state if layers == 1 else graph.slice(state, 0, first, last) for state in states]
        results = [x.dtype] * (1 + len(states))
        x, *final = graph.op(
            op_type, x, *weights[:2], bias, None, *starts, dtype=results, **attributes
        )
        x = graph.op(
            "Reshape", graph.transpose(x, (0, 2, 1, 3)), graph.ints((0, 0, directions * size))
        )
        finals.append(final)
    x = graph.transpose(x, (1, 0, 2)) if batch_first else x
    return x, *(graph.concat(column, 0) for column in zip(*finals, strict=True))


for _name in _CELLS:
    lowering(f"{_name}.input", when=_fits, results=partial(_results, _name))(partial(_lower, _name))
