import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

DTYPES = (torch.float32, torch.float64)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_cell(x, state, w_ih, w_hh, b_ih=0, b_hh=0):
    i, f, g, o = np.split(x @ w_ih.T + b_ih + state[0] @ w_hh.T + b_hh, 4, 1)
    cell = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(cell), cell


def gru_cell(x, h, w_ih, w_hh, b_ih=0, b_hh=0):
    (xr, xz, xn), (hr, hz, hn) = (
        np.split(x @ w_ih.T + b_ih, 3, 1),
        np.split(h @ w_hh.T + b_hh, 3, 1),
    )
    z = sigmoid(xz + hz)
    return (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h


def simple_cell(activation):
    return lambda x, h, w_ih, w_hh: activation(x @ w_ih.T + h @ w_hh.T)


def bidirectional_gru(x, h, params, *options):
    outputs, finals = np.zeros((2, len(x), *h.shape[1:])), []
    for way, steps in enumerate((range(len(x)), reversed(range(len(x))))):
        state = h[way]
        for t in steps:
            outputs[way, t] = state = gru_cell(x[t], state, *params[4 * way : 4 * way + 4])
        finals.append(state)
    return np.concatenate(outputs, -1), np.stack(finals)


def projected_lstm(x, hx, params, *options):
    """Two layers without biases, batch first."""
    finals = []
    for layer in range(2):
        (w_ih, w_hh, w_hr), outputs = params[3 * layer : 3 * layer + 3], []
        h, c = hx[0][layer], hx[1][layer]
        for step in x.swapaxes(0, 1):
            h, c = lstm_cell(step, (h, c), w_ih, w_hh)
            outputs.append(h := h @ w_hr.T)
        x = np.stack(outputs, 1)
        finals.append((h, c))
    return x, *map(np.stack, zip(*finals, strict=True))


def lstm_sweep(inputs, h, c, weight):
    states = [(h, c)]
    for x in inputs:
        states.append(lstm_cell(x, states[-1], np.eye(len(weight)), weight))
    return tuple(map(np.stack, zip(*states, strict=True)))


def W(*shape):
    return T(*shape, low=-0.7, high=0.7)


def weights(gates):
    return [W(2 * gates, 3), W(2 * gates, 2), W(2 * gates), W(2 * gates)]


PROJECTED = [W(12, 2), W(12, 2), W(2, 3)] * 2
ENTRIES = [
    Entry(
        "ops.aten._lstm_sweep",
        lstm_sweep,
        [
            call(T(3, 5, 8), T(5, 2), T(5, 2), W(8, 2)),
            call(T(2, 1, 68), T(1, 17), T(1, 17), W(68, 17)),
        ],
        DTYPES,
    ),
    Entry("lstm_cell", lstm_cell, [call(T(4, 3), [T(4, 2), T(4, 2)], *weights(4))], DTYPES),
    Entry(
        "gru_cell",
        gru_cell,
        [call(T(4, 3), T(4, 2), *weights(3))],
        DTYPES,
        errors=[
            (RuntimeError, call(T(4, 3), T(1, 2), *weights(3))),
            (RuntimeError, call(T(4, 5), T(4, 2), *weights(3))),
        ],
    ),
    *(
        Entry(name, simple_cell(activation), [call(T(4, 3), T(4, 2), *weights(1)[:2])], DTYPES)
        for name, activation in (("rnn_tanh_cell", np.tanh), ("rnn_relu_cell", lambda x: x.clip(0)))
    ),
    Entry(
        "gru",
        bidirectional_gru,
        [call(T(3, 2, 3), T(2, 2, 2), weights(3) * 2, True, 1, 0.0, False, True, False)],
        DTYPES,
    ),
    Entry(
        "lstm",
        projected_lstm,
        [call(T(1, 3, 2), [T(2, 1, 2), T(2, 1, 3)], PROJECTED, False, 2, 0.5, False, False, True)],
        DTYPES,
    ),
]
